//! One queue: who may leave when, and no wait that protects nobody.

use offramp_model::node::{KARPENTERS_TAINT, PodKind};

use super::*;

const NODES: [&str; 12] = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l"];

/// A `Local` pod on each of the first nodes, under `maxUnavailable: 1`, and four nodes more.
fn budgeted(replicas: usize, delay: u32) -> World {
    let world = World::new(&NODES[..replicas + 4]).service("web", delay);
    NODES[..replicas]
        .iter()
        .fold(world, |world, node| world.pod("web", node))
        .budget("web", replicas as u32 - 1)
}

#[test]
fn a_budget_shows_no_room_from_when_its_pod_is_out_of_service_until_it_has_stopped() {
    let mut world = budgeted(2, 30);
    world.delete_node("a").until(|it| !it.groups["web"].has("a"));
    while world.stopped("web-a").is_none() {
        assert_eq!(world.cluster.room("web"), 0, "at {}", world.second());
        world.wait(1);
    }
    assert_eq!(world.count(|it| matches!(it, Action::Evict { .. })), 1, "drain evicts it, and not Karpenter");
    assert_eq!((world.rest().reason("a"), world.cut()), (CLEAN, vec![]));
}

#[test]
fn a_pod_that_is_not_to_be_disrupted_is_left_to_karpenter() {
    let mut world = budgeted(2, 30);
    world.cluster.pods[0].do_not_disrupt = true;
    assert_eq!(world.delete_node("a").rest().count(|it| matches!(it, Action::Evict { .. })), 0);
}

#[test]
fn a_budget_gets_its_room_back_however_the_departure_ends() {
    type End = fn(&mut World);
    let ends: [(End, u32); 3] = [
        (|world| _ = world.restore("a"), 1),
        (|world| _ = world.press_ctrl_c(), 1),
        (|world| _ = world.lose_the_terminal(), 120),
    ];
    for (end, within) in ends {
        let mut world = budgeted(2, 300);
        assert_eq!(world.drain_by_hand("a", false).wait(200).cluster.room("web"), 0);
        end(&mut world);
        assert_eq!(world.wait(within).cluster.room("web"), 1);
    }
    let mut world = budgeted(2, 300);
    assert_eq!(world.scale_down("a", 120).wait(10).cluster.room("web"), 0);
    assert_eq!(world.uncordon("a").wait(7).cluster.room("web"), 1);
}

#[test]
fn two_pods_on_one_node_and_a_crash_block_no_eviction() {
    for crash_at in [5, 29, 99] {
        let mut world = budgeted(2, 30).pod("web", "a").budget("web", 2);
        world.scale_in("a").wait(crash_at).crash().rest();
        assert_eq!((world.reason("a"), world.cut()), (CLEAN, vec![]), "at {crash_at}");
        assert!(world.released("a") < Some(130) && world.cluster.disrupted.is_empty());
    }
}

#[test]
fn in_a_cluster_of_three_the_second_hold_does_not_let_go_into_the_first_ones_gap() {
    for has_budget in [true, false] {
        let world = World::new(&["a", "b", "c"]).service("web", 30).pod("web", "a").pod("web", "b");
        let mut world = if has_budget { world.budget("web", 1) } else { world };
        world.cordon("b").kubectl_drain("a").wait(2).kubectl_drain("b").rest();
        assert!(world.dark("web") == 0 && world.stopped("web-b").is_some(), "budget: {has_budget}");
    }
}

#[test]
fn two_nodes_under_one_budget_take_turns_in_whichever_order_they_come_and_with_no_right_to_spend() {
    let ways: [fn(&mut World) -> &mut World; 4] = [
        |world| world.drain_together(&["b", "a"], false),
        |world| world.drain_by_hand("b", false).drain_by_hand("a", false),
        |world| world.drain_by_hand("a", false).scale_in("b"),
        |world| world.scale_in("a").scale_in("b"),
    ];
    for (index, leave) in ways.into_iter().enumerate() {
        for denies_spending in [false, true] {
            let mut world = budgeted(4, 30);
            world.cluster.denies_spending = denies_spending;
            leave(&mut world).wait(20);
            let out = ["a", "b"].iter().filter(|node| !world.groups["web"].has(node)).count();
            assert_eq!(out, 1, "way {index}, denied: {denies_spending}");
            assert_eq!([world.rest().reason("a"), world.reason("b")], [CLEAN; 2]);
            assert!(world.second() < 130);
        }
    }
}

#[test]
fn a_budget_with_no_room_keeps_no_other_pod_from_being_asked_in_the_first_half() {
    let world = budgeted(2, 30).budget("web", 2).pod("db", "a").pod("db", "b").budget("db", 1);
    let mut world = world.pod_that("dns", "a", |pod| pod.critical = true);
    assert_between(world.scale_in("a").wait(100).stopped("db-a"), 0..10);
    assert!(world.stopped("dns-a").is_none() && world.groups["web"].has("a"));
}

#[test]
fn a_node_that_is_stuck_on_another_budget_keeps_its_place_and_holds_up_nobody() {
    let ways: [fn(&mut World) -> &mut World; 2] = [
        |world| world.scale_in("a").wait(5).scale_in("b"),
        |world| world.drain_by_hand("a", false).wait(5).drain_by_hand("b", false),
    ];
    for leave in ways {
        let mut world =
            budgeted(4, 30).service("shop", 30).pod("shop", "a").pod("shop", "c").budget("shop", 2);
        assert_between(leave(&mut world).wait(100).stopped("web-b"), 30..45);
        assert!(world.groups["web"].has("a") && world.cluster.disrupted.is_empty());
    }
}

#[test]
fn an_unready_tied_pod_that_uses_up_its_own_nodes_budget_is_evicted() {
    let ways: [fn(&mut World) -> &mut World; 3] = [
        |world| world.scale_in("a"),
        |world| world.drain_by_hand("a", false),
        |world| world.kubectl_drain("a"),
    ];
    for leave in ways {
        let mut world = budgeted(2, 30).pod_that("web", "a", |pod| pod.ready = false).budget("web", 2);
        assert_between(leave(&mut world).rest().stopped("web-a+"), 0..10);
        assert_eq!((world.reason("a"), world.cut()), (CLEAN, vec![]));
    }
}

#[test]
fn the_next_node_leaves_once_the_one_ahead_is_restored() {
    let mut world = budgeted(4, 300);
    assert!(world.drain_by_hand("a", false).wait(5).scale_in("b").wait(30).groups["web"].has("b"));
    assert!(world.restore("a") && !world.wait(15).groups["web"].has("b"));
}

#[test]
fn a_turn_comes_although_listing_the_pods_is_slow() {
    let mut world = budgeted(4, 30);
    world.pods_take = 11;
    world.scale_in("a").scale_in("b").rest();
    assert!([world.reason("a"), world.reason("b")] == [CLEAN; 2] && world.second() < 150);
}

#[test]
fn eight_nodes_take_turns_at_the_default_delay_with_the_short_wait_and_the_last_waits_it_all() {
    let mut world = budgeted(8, 300);
    for node in &NODES[..8] {
        world.scale_in(node);
    }
    world.rest();
    assert!(
        NODES[..8].iter().all(|node| world.reason(node) == CLEAN && world.released_while_in(node).is_empty())
    );
    assert_between(world.stopped("web-a"), 75..80);
    assert_between(world.stopped("web-h"), 7 * 95 + 300..7 * 100 + 305);
}

#[test]
fn a_tied_pod_whose_whole_wait_would_not_fit_gets_the_short_one_and_its_instance_the_rest() {
    let mut hooked = World::web(300).set(|it| it.max_drain = seconds(310));
    assert_between(hooked.scale_in("a").rest().stopped("web-a"), 75..80);
    assert_eq!(hooked.reason("a"), CLEAN);
    let mut held = World::web(300);
    assert_between(held.scale_down("a", 120).rest().stopped("web-a"), 80..87);
    assert!(held.reason("a") == CLEAN && held.released_while_in("a").is_empty());
}

#[test]
fn on_a_deleted_node_the_hold_goes_on_for_the_instance_after_the_short_wait() {
    let mut world = budgeted(4, 300);
    world.delete_node("a").wait(5).scale_in("b").wait(200);
    assert_between(world.stopped("web-a"), 75..80);
    assert!(world.cluster.hosts["a"].ends_at.is_none());
    assert_eq!([world.rest().reason("a"), world.reason("b")], [CLEAN; 2]);
}

#[test]
fn exclude_cordoned_leaves_one_node_of_an_ingress_group_in_service() {
    let world = World::new(&NODES[..6]).service("web", 30).pod("web", "a").pod("web", "b");
    let mut world = world.set(|it| it.exclude_cordoned = true);
    world.cordon("a").cordon("b").wait(200);
    assert_eq!(
        (["a", "b"].map(|node| world.node(node).has(Mark::Exclude)), world.dark("web")),
        ([true, false], 0)
    );
}

#[test]
fn a_drained_node_stays_out_although_another_of_its_target_groups_has_always_been_unhealthy() {
    let mut world = World::web(5).service("broken", 5).with_group("broken", |it| it.fails_checks = true);
    world.cluster.services[1].forwards = true;
    assert!(world.kubectl_drain("a").rest().wait(200).node("a").has(Mark::Exclude));
}

#[test]
fn pods_wait_for_nothing_in_a_target_group_that_has_no_load_balancer_or_fails_open() {
    let detached = api(&["a", "a"], sleeps(15)).with_group("api", |it| it.is_detached = true);
    let failing = api(&["a", "a", "b", "c"], sleeps(15)).with_group("api", |it| it.fails_checks = true);
    for mut world in [detached, failing] {
        assert_between(world.scale_in("a").rest().stopped("api-a+"), 0..5);
        assert!(world.reason("a") == CLEAN && world.record("a").warnings.is_empty());
    }
}

#[test]
fn a_node_whose_target_is_unhealthy_by_design_is_held_only_for_the_lag() {
    let mut world = World::web(300).pod("db", "c");
    assert_between(world.delete_node("c").rest().stopped("db-c"), 15..26);
    assert_eq!(world.reason("c"), CLEAN);
}

#[test]
fn a_group_that_is_being_deleted_waits_for_no_replacement_or_budget_and_raises_no_alarm() {
    let plain = World::new(&["a", "b"]).target_group("web", 30, &["a", "b"]).set(|it| it.cluster = None);
    let cluster = World::new(&["a", "b"]).service("web", 30).pod("web", "a").pod("web", "b").budget("web", 1);
    for mut world in [plain, cluster.pod("db", "a").budget("db", 1)] {
        world.terms.is_closed = true;
        world.scale_in("a").scale_in("b").rest();
        assert!(world.second() < 50, "{}", world.second());
        assert!(world.finished.iter().all(|it| !it.counts_as_at_risk && it.outcome != Outcome::Forced));
    }
}

#[test]
fn the_only_nodes_pods_wait_for_the_node_that_is_coming_but_not_for_ever() {
    for (joins_at, expected) in [(100, 100..107), (400, 300..305)] {
        let mut world = World::new(&["a"]).pod("db", "a");
        world.terms.active = vec![crate::cases::instance(2)];
        world.scale_in("a").wait(joins_at).cluster.add_node("b");
        assert_between(world.rest().stopped("db-a"), expected);
    }
}

#[test]
fn a_hook_lets_a_job_finish_that_is_marked_not_to_be_disrupted() {
    for (runs_to_an_end, is_evicted) in [(true, false), (false, true)] {
        let mut world = World::new(&["a", "b"]);
        let job = world.cluster.add_pod("job", "a", world.now);
        (job.do_not_disrupt, job.runs_to_an_end) = (true, runs_to_an_end);
        assert_eq!(world.scale_in("a").rest().stopped("job-a").is_some(), is_evicted);
        assert!(world.reason("a") == CLEAN && world.released("a") < Some(35));
    }
}

#[test]
fn a_hold_lets_go_once_we_have_given_up_on_a_target_that_keeps_coming_back() {
    let mut world = api(&["a", "b"], |pod| pod.kind = PodKind::DaemonSet).pod("db", "a");
    world.delete_node("a");
    while world.stopped("db-a").is_none() {
        let now = world.wait(1).now;
        world.groups.get_mut("api").unwrap().register("10.0.1.1", now);
    }
    assert_between(world.stopped("db-a"), 0..70);
    assert_eq!(world.rest().reason("a"), AT_RISK);
}

#[test]
fn after_a_spot_warning_a_tied_pod_waits_for_the_lag_if_that_fits_and_something_else_serves() {
    assert_between(World::web(300).spot_warning("a").rest().stopped("web-a"), 15..19);
    assert_between(lone(300).spot_warning("a").rest().stopped("web-a"), 0..4);
    let mut nlb = World::web(300).with_group("web", |it| it.settles = true);
    assert_between(nlb.spot_warning("a").rest().stopped("web-a"), 0..4);
}

#[test]
fn a_node_that_a_controller_has_taken_out_enters_what_there_is_room_for_and_waits_for_nothing() {
    let mut world = budgeted(4, 30);
    world.scale_in("a").wait(5).taint("b", KARPENTERS_TAINT).scale_in("b").wait(3);
    assert!(world.node("b").has(Mark::Exclude) && world.cluster.disrupted.len() == 1);
    assert_eq!([world.rest().reason("a"), world.reason("b")], [CLEAN; 2]);
}

#[test]
fn a_services_last_pod_waits_for_the_replacement_of_the_one_before_it() {
    let ways: [fn(&mut World, &str); 3] = [
        |it, node| _ = it.scale_in(node),
        |it, node| _ = it.delete_node(node),
        |it, node| _ = it.drain_by_hand(node, false),
    ];
    for leave in ways {
        for mut world in [forwarding(World::web(10)), api(&["a", "b"], sleeps(15))] {
            leave(&mut world, "a");
            leave(&mut world, "b");
            assert_eq!([world.rest().reason("a"), world.reason("b")], [CLEAN; 2]);
        }
    }
}

#[test]
fn keep_last_keeps_the_last_pod_as_well_as_its_target() {
    for (mut world, pod) in
        [(lone(5), "web-a"), (forwarding(lone(5)), "web-a"), (api(&["a"], sleeps(15)), "api-a")]
    {
        assert_eq!(world.drain_by_hand("a", true).rest().reason("a"), Some(Reason::KeptLastTarget));
        assert_eq!(world.stopped(pod), None);
    }
}

#[test]
fn a_target_whose_only_pod_has_gone_leaves_at_once_since_it_leads_nowhere() {
    let mut world = lone(30);
    assert!(!world.scale_in("a").wait(6).groups["web"].has("a") && world.stopped("web-a").is_some());
}

#[test]
fn a_hold_evicts_one_of_a_load_balancers_only_two_pods_and_keeps_the_other_serving() {
    let mut world = lone(30).pod("web", "a");
    world.delete_node("a").rest();
    assert!(world.dark("web") == 0 && world.cut() == ["web-a"]);
}

#[test]
fn a_hold_does_not_make_a_dark_load_balancer_wait_for_the_other_tools_next_try() {
    assert_between(lone(60).scale_down("a", 120).rest().stopped("web-a"), 5..8);
}

#[test]
fn a_hold_goes_on_for_its_other_pods_once_it_has_evicted_a_dark_load_balancers() {
    let mut world = lone(60).service("shop", 60).pod("shop", "a").pod("shop", "b");
    assert_eq!(world.scale_down("a", 120).rest().cut(), ["web-a"]);
}

#[test]
fn of_two_spot_nodes_that_are_all_a_load_balancer_has_one_serves_until_the_others_replacement_does() {
    for mut world in [World::web(300), api(&["a", "b"], sleeps(15))] {
        world.spot_warning("a").spot_warning("b").rest();
        assert!(world.groups.values().all(|group| group.dark == 0));
    }
}
