//! Pods that are targets by their own addresses.

use std::net::IpAddr;

use jiff::Timestamp;
use offramp_cli_rules::history::Summary;
use offramp_model::{
    drain::ByHand,
    node::{PodKind, Taint},
};

use super::*;
use crate::cases::by_hand;

fn stand_ins(world: &World) -> usize {
    world.count(|it| format!("{it:?}").starts_with("Deregister"))
}

#[test]
fn plan_shows_the_target_group_the_pod_and_its_delay_against_what_it_needs() {
    let preview = api(&["a", "b"], sleeps(5)).plan(by_hand(crate::world::START));
    assert_eq!(
        preview.warnings,
        ["pod /api-a is a target of api, and needs a stop delay of 15 s but has 5 s"]
    );
}

#[test]
fn a_pod_with_too_short_a_delay_is_at_risk_however_its_node_leaves_and_one_with_enough_is_not() {
    let ways: [fn(&mut World) -> &mut World; 3] =
        [|it| it.scale_in("a"), |it| it.drain_by_hand("a", false), |it| it.delete_node("a")];
    for (leave, (delay, expected)) in
        ways.into_iter().flat_map(|way| [(0, AT_RISK), (14, AT_RISK), (15, CLEAN)].map(|it| (way, it)))
    {
        let mut world = api(&["a", "b"], sleeps(delay));
        assert_eq!(
            leave(&mut world).rest().reason("a"),
            expected,
            "{delay} s: {:?}",
            world.record("a").warnings
        );
        assert_eq!(world.warns("a", &["api-a", "of api"]), expected == AT_RISK);
        let summary = Summary::new(world.record("a").clone(), &ByHand::default(), world.now);
        assert_eq!(summary.balancers, ["api".into()]);
        assert!(stand_ins(&world) == 0 && world.second() < 40, "its draining target is not awaited");
    }
}

#[test]
fn behind_an_nlb_a_pod_needs_the_settle_time() {
    let mut world = api(&["a", "b"], sleeps(15)).with_group("api", |it| it.settles = true);
    assert_eq!(world.scale_in("a").rest().reason("a"), AT_RISK);
}

#[test]
fn an_ipv6_address_is_a_target_like_any_other() {
    let world = World::new(&["a", "b"]).pod_that("api", "b", sleeps(15));
    let world = world.pod_that("api", "a", |it| it.addresses = vec!["2001:db8::7".parse().unwrap()]);
    assert_eq!(world.ip_group("api", 30).scale_in("a").rest().reason("a"), AT_RISK);
}

#[test]
fn a_pre_stop_that_cannot_be_read_is_not_proved_by_how_long_the_pod_lived() {
    for (lives, expected) in [(3, AT_RISK), (16, UNPROVED)] {
        let mut world = api(&["a", "b"], delayed(StopDelay::Unknown, lives));
        assert_eq!(world.scale_in("a").rest().reason("a"), expected, "{lives} s");
    }
}

#[test]
fn a_target_groups_only_pods_are_evicted_one_after_the_other() {
    for (nodes, second) in [(["a", "a"], "api-a+"), (["a", "b"], "api-b")] {
        let mut world = api(&nodes, sleeps(15));
        world.scale_in("a").scale_in("b").rest();
        let mut stops = ["api-a", second].map(|it| world.stopped(it).unwrap());
        stops.sort();
        assert_between(Some(stops[1] - stops[0]), 30..40);
        assert_eq!((world.dark("api"), world.reason("a")), (0, CLEAN));
    }
}

#[test]
fn the_next_goes_once_a_listing_shows_that_no_replacement_is_coming_and_the_record_says_so() {
    let mut world = api(&["a", "a"], |it| (sleeps(15)(it), it.uncontrolled = true).0);
    assert_between(world.scale_in("a").rest().stopped("api-a+"), 15..25);
    assert!(world.reason("a") == AT_RISK && world.warns("a", &["api was left"]));
}

#[test]
fn with_the_controller_down_we_deregister_a_pod_as_it_stops_and_never_before() {
    for (delay, expected) in [(15, CLEAN), (0, AT_RISK)] {
        let mut world =
            api(&["a", "b"], sleeps(delay)).with_group("api", |it| it.is_neglected = true).budget("api", 2);
        assert_eq!(stand_ins(world.scale_in("a").wait(60)), 0);
        world.cluster.budgets.clear();
        world.until(|it| it.released("a").is_some());
        assert_eq!((world.groups["api"].has("10.0.1.1"), stand_ins(&world)), (false, 1));
        assert_eq!(world.rest().reason("a"), expected);
    }
}

#[test]
fn a_gone_pods_address_that_another_pod_has_now_is_left_registered() {
    let mut world = api(&["a", "b"], sleeps(0)).with_group("api", |it| it.is_neglected = true);
    world.scale_in("a").until(|it| it.stopped("api-a").is_some());
    world.cluster.pods.last_mut().unwrap().addresses = vec![IpAddr::from([10, 0, 1, 1])];
    assert!(world.rest().released("a").is_some() && stand_ins(&world) == 0);
}

#[test]
fn an_address_whose_owner_cannot_be_looked_up_is_neither_deregistered_nor_called_left() {
    let world = api(&["a", "b"], sleeps(0)).with_group("api", |it| it.is_neglected = true);
    let mut world = world.set(|it| it.max_drain = seconds(100));
    world.fail(|it| matches!(it, Action::Look(Query::Holders(_))));
    assert_eq!((world.scale_in("a").rest().reason("a"), stand_ins(&world)), (Some(Reason::Deadline), 0));
}

#[test]
fn a_target_that_is_not_seen_draining_within_the_delay_is_at_risk() {
    let mut world = api(&["a", "b"], sleeps(15)).with_group("api", |it| it.is_neglected = true);
    world.scale_in("a").until(|it| it.stopped("api-a").is_some()).crash();
    assert_eq!((world.rest().reason("a"), world.groups["api"].has("10.0.1.1")), (AT_RISK, false));
}

#[test]
fn a_daemon_sets_pod_is_deregistered_before_it_stops_and_restore_registers_it_again() {
    let mut world = api(&["a", "b"], |it| it.kind = PodKind::DaemonSet);
    world.drain_by_hand("a", false).wait(10).press_ctrl_c();
    assert!(!world.groups["api"].has("10.0.1.1") && world.stopped("api-a").is_none());
    assert!(world.restore("a") && world.groups["api"].has("10.0.1.1"));
}

#[test]
fn a_host_network_pods_target_is_the_nodes_and_is_deregistered_first() {
    let on_host = |it: &mut Pod| {
        let last = if it.node.as_deref() == Some("a") { 1 } else { 2 };
        (it.host_network, it.addresses, it.host_ports) = (true, vec![[10, 0, 0, last].into()], vec![30_000]);
    };
    let mut world = api(&["a", "b"], on_host).with_group("api", |it| it.delay = 30);
    assert_between(world.drain_by_hand("a", false).rest().stopped("api-a"), 30..36);
    assert!(world.reason("a") == CLEAN && world.restore("a") && !world.groups["api"].has("10.0.0.1"));
}

#[test]
fn a_hold_lets_go_at_once_and_then_sees_its_pods_out() {
    let mut lone = api(&["a"], sleeps(15));
    assert_between(lone.kubectl_drain("a").rest().stopped("api-a"), 0..11);
    assert!(lone.reason("a") == AT_RISK && lone.warns("a", &["api was left"]));

    let mut neglected = api(&["a", "b"], sleeps(15)).with_group("api", |it| it.is_neglected = true);
    assert_eq!((neglected.kubectl_drain("a").rest().reason("a"), stand_ins(&neglected)), (CLEAN, 1));
}

#[test]
fn a_hold_that_stops_watching_a_pod_before_its_eviction_is_not_clean_and_a_hook_after_it_can_be() {
    let ends: [fn(&mut World) -> &mut World; 2] = [|it| it.wait(445), |it| it.wait(20).end_invocation()];
    for end in ends {
        let mut world = api(&["a", "b"], sleeps(15)).budget("api", 2);
        assert_eq!((end(world.kubectl_drain("a")).reason("a"), stand_ins(&world)), (UNPROVED, 0));
        assert!(world.record("a").blockers[0].contains("api-a"), "{:?}", world.record("a").blockers);
        world.cluster.host("a").drainer = None;
        world.cluster.budgets.clear();
        assert_eq!(world.scale_in("a").rest().reason("a"), CLEAN);
    }
}

#[test]
fn a_pod_that_was_evicted_between_two_holds_is_not_taken_to_have_drained_in_time() {
    let mut world =
        api(&["a", "b"], sleeps(15)).budget("api", 2).with_group("api", |it| it.is_neglected = true);
    world.kubectl_drain("a").wait(445).delete_pod("api-a").wait(20);
    assert_eq!(world.pod("db", "a").delete_node("a").rest().reason("a"), UNPROVED);
}

#[test]
fn a_pod_that_went_before_the_target_groups_could_be_searched_for_it_is_not_called_clean() {
    let mut world = api(&["a", "b"], sleeps(2)).with_group("api", |it| it.delay = 5);
    world.fail(|it| matches!(it, Action::Read { .. })).spot_warning("a").wait(20).heal();
    assert!(world.rest().reason("a") == UNPROVED && world.warns("a", &["api-a"]));
}

#[test]
fn a_pod_that_is_evicted_just_as_it_becomes_ready_is_searched_for() {
    let world = World::new(&["a", "b"]).pod_that("api", "a", |it| it.ready = false);
    let mut world = world.ip_group("api", 30);
    world.fail(|it| matches!(it, Action::Evict { .. })).scale_in("a").wait(20);
    world.fail(|it| matches!(it, Action::Inspect { .. })).cluster.pods[0].ready = true;
    world.until(|it| it.stopped("api-a").is_some()).heal();
    assert_eq!(world.rest().reason("a"), AT_RISK);
}

#[test]
fn behind_an_nlb_a_late_deregistration_needs_a_delay_with_time_to_spare() {
    for (delay, expected) in [(120, AT_RISK), (130, CLEAN)] {
        let world = api(&["a", "b"], sleeps(delay));
        let mut world = world.with_group("api", |it| (it.settles, it.is_neglected) = (true, true));
        world.fail(|it| matches!(it, Action::DeregisterPods { .. })).scale_in("a");
        world.until(|it| stand_ins(it) > 0).heal();
        assert_eq!(world.rest().reason("a"), expected, "{delay} s");
    }
}

#[test]
fn a_deregistration_that_failed_is_not_repeated_on_an_old_look_at_the_address() {
    for lives in [0, 15] {
        let mut world = api(&["a", "b"], sleeps(lives)).with_group("api", |it| it.is_neglected = true);
        world
            .fail(|it| matches!(it, Action::DeregisterPods { .. }))
            .scale_in("a")
            .until(|it| stand_ins(it) > 0);
        world.fail(|it| {
            matches!(
                it,
                Action::DeregisterPods { .. }
                    | Action::Inspect { .. }
                    | Action::Look(Query::Holders(_))
                    | Action::Read { .. }
            )
        });
        world.wait(20).cluster.pods.last_mut().unwrap().addresses = vec![IpAddr::from([10, 0, 1, 1])];
        world.fail(|it| matches!(it, Action::Inspect { .. } | Action::Look(Query::Holders(_)))).wait(40);
        assert!(world.heal().rest().groups["api"].has("10.0.1.1"), "{lives} s");
    }
}

#[test]
fn a_last_pod_whose_target_group_could_not_be_read_until_its_replacement_served_is_not_called_clean() {
    let mut world = api(&["a"], sleeps(60)).budget("api", 1);
    world.scale_in("a").wait(10).fail(|it| matches!(it, Action::Read { .. })).cluster.budgets.clear();
    assert_eq!(world.wait(40).heal().rest().reason("a"), UNPROVED);
}

#[test]
fn a_hold_searches_again_for_a_new_pod_that_its_controller_had_yet_to_register() {
    let mut world = api(&["b"], sleeps(15)).with_group("api", |it| it.is_neglected = true).budget("api", 2);
    world.cluster.add_pod("api", "a", world.now - seconds(30));

    world.kubectl_drain("a").wait(4).groups.get_mut("api").unwrap().is_neglected = false;
    world.wait(30).cluster.budgets.clear();
    assert!(world.rest().warns("a", &["api-a", "stop delay"]));
}

#[test]
fn an_address_that_a_pod_of_one_leaving_node_took_over_from_anothers_is_the_new_pods() {
    let mut world = api(&["c"], sleeps(15)).pod("db", "a").pod_that("slow", "a", |it| it.grace_seconds = 200);
    let address = world.cluster.pods[1].addresses.clone();
    world.scale_in("a").wait(20).cluster.add_pod("api", "b", Timestamp::UNIX_EPOCH).addresses = address;
    assert!(world.wait(20).scale_in("b").rest().warns("b", &["api-b", "stop delay"]));
}

#[test]
fn a_target_that_is_first_seen_draining_is_judged_once_a_view_shows_that_its_pod_had_stopped() {
    for (delay, expected) in [(2, AT_RISK), (60, UNPROVED)] {
        let mut world = api(&["a", "b"], sleeps(delay));
        world.fail(|it| matches!(it, Action::Read { .. })).scale_in("a").wait(3);
        world.fail(|it| matches!(it, Action::Inspect { .. } | Action::Evict { .. })).delete_pod("api-a");
        assert_eq!(world.wait(20).heal().rest().reason("a"), expected, "{delay} s");
    }
}

#[test]
fn a_draining_target_at_the_address_of_a_pod_that_lives_on_was_another_pods() {
    let mut world = api(&["b", "c"], sleeps(15));
    let address = world.cluster.pods[0].addresses.clone();
    world.cluster.host("a").node.taints.push(Taint {
        key: "busy".into(),
        effect: "NoSchedule".into(),
        value: None,
        time_added: None,
    });
    world.delete_pod("api-b").wait(40).cluster.add_pod("db", "a", Timestamp::UNIX_EPOCH).addresses = address;
    assert_eq!(world.scale_in("a").rest().reason("a"), CLEAN);
}

#[test]
fn a_last_pod_that_was_first_seen_draining_is_not_excused_by_its_replacement() {
    let mut world = api(&["a"], sleeps(90));
    world.fail(|it| matches!(it, Action::Read { .. })).scale_in("a").wait(3);
    world.fail(|it| matches!(it, Action::Inspect { .. } | Action::Evict { .. })).delete_pod("api-a");
    assert_eq!(world.wait(45).heal().rest().reason("a"), AT_RISK);
}

#[test]
fn a_last_pod_is_not_excused_by_a_replacement_that_came_up_after_a_crash() {
    for blind_for in [20, 45, 80] {
        let mut world = api(&["a"], sleeps(90));
        world.kill_after(|it| matches!(it, Action::Evict { .. })).scale_in("a");
        world.until(|it| it.stopped("api-a").is_some()).fail(|it| matches!(it, Action::Inspect { .. }));
        let reason = world.wait(blind_for).heal().rest().reason("a");
        assert!([AT_RISK, UNPROVED].contains(&reason), "blind for {blind_for} s");
    }
}

#[test]
fn a_target_that_drains_before_a_view_shows_its_pod_stopping_is_judged_by_that_read() {
    let (enough, too_short) = (delayed(StopDelay::Known(seconds(15)), 15), delayed(StopDelay::Unknown, 3));
    let cases: [(&[&str], _, _); 3] =
        [(&["a"], enough, AT_RISK), (&["a", "b"], too_short, AT_RISK), (&["a", "b"], enough, CLEAN)];
    let endings = cases.map(|(nodes, each, _)| {
        let mut world = api(nodes, each);
        world.fail(|it| matches!(it, Action::Evict { .. })).scale_in("a").wait(5);
        world.fail(|it| match it {
            Action::Inspect { node, .. } => node == "a",
            _ => matches!(it, Action::Evict { .. }),
        });
        // The search for another node reads the target group.
        world.delete_pod("api-a").wait(2).scale_in("c").wait(5).heal().rest().reason("a")
    });
    assert_eq!(endings, cases.map(|(.., expected)| expected));
}

#[test]
fn no_order_of_failed_calls_and_a_crash_hides_a_short_delay() {
    let crashes: [fn(&Action) -> bool; 3] = [
        |_| false,
        |it| matches!(it, Action::Evict { .. }),
        |it| matches!(it, Action::Save { record, .. } if record.reached(Step::Evicting)),
    ];
    let pairs = [[false, false], [false, true], [true, false], [true, true]];
    let orders = (0..64).map(|order| [order / 16, order / 4 % 4, order % 4].map(|it| pairs[it]));
    let cases = orders.flat_map(|order| (0..12).map(move |it| (order, pairs[it % 4], it / 4)));
    let is_hidden = |&(order, [is_spot, marks_fail], crash): &([[bool; 2]; 3], [bool; 2], usize)| {
        let mut world = api(&["a", "b"], sleeps(2)).with_group("api", |it| it.delay = 5);
        world.kill_after(crashes[crash]);
        if is_spot {
            world.spot_warning("a")
        } else {
            world.scale_in("a")
        };
        for ([reads_fail, views_fail], length) in order.into_iter().zip([12, 12, 60]) {
            world.fail(move |it| match it {
                Action::Read { .. } => reads_fail,
                Action::Inspect { .. } => views_fail,
                _ => marks_fail && matches!(it, Action::Mark { .. }),
            });
            world.wait(length);
        }
        world.heal().rest().reason("a") == CLEAN
    };
    assert_eq!(Vec::from_iter(cases.filter(is_hidden)), []);
}
