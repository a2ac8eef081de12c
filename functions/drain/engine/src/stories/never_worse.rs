//! No request fails with Offramp that would have succeeded without it, and `clean` says that none was at risk.

use offramp_model::{
    marks::EXCLUDE_LABEL,
    node::{AUTOSCALERS_TAINT, KARPENTERS_TAINT},
};

use super::*;
use crate::{cases::by_hand, world::cluster::ZONE};

/// `web` is an NLB that does not cross zones. Its targets are `a`, in a zone of its own, and `b`.
fn zonal() -> World {
    let mut world = World::new(&["a", "b", "c"]).target_group("web", 5, &["a", "b"]);
    for (node, zone) in [("a", "east"), ("b", "west"), ("c", "east")] {
        world.cluster.host(node).node.labels.insert(ZONE.into(), zone.into());
    }
    world.with_group("web", |it| (it.settles, it.crosses_zones) = (true, false))
}

#[test]
fn one_of_two_tied_replicas_always_serves_however_close_together_their_nodes_leave() {
    let ways: [fn(&mut World, &str); 2] =
        [|it, node| _ = it.scale_in(node), |it, node| _ = it.kubectl_drain(node)];
    for (leave, has_budget) in ways.into_iter().flat_map(|way| [(way, true), (way, false)]) {
        // The last comes when the first has ended, and only the cluster knows of its replacement.
        for gap in [0, 10, 35, 45] {
            let mut world = if has_budget { World::web(30).budget("web", 1) } else { World::web(30) };
            // So that the replacement does not land there.
            leave(world.taint("b", "busy"), "a");
            leave(world.wait(gap), "b");
            world.rest();
            let seen = (world.dark("web"), world.cut(), world.reason("a"), world.reason("b"));
            assert_eq!(seen, (0, vec![], CLEAN, CLEAN), "{gap} s apart, budget: {has_budget}");
        }
    }
}

fn ten_replicas() -> World {
    let nodes = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j"];
    nodes.iter().fold(World::new(&nodes).service("web", 30), |it, node| it.pod("web", node)).budget("web", 9)
}

fn out_of_service(world: &World) -> usize {
    let is_out =
        |node: &&&str| !world.groups["web"].has(node) && world.stopped(&format!("web-{node}")).is_none();
    ["a", "b", "c", "d", "e"].iter().filter(is_out).count()
}

#[test]
fn nodes_with_tied_pods_take_turns_under_their_budget_first_come_first_served() {
    let mut world = ten_replicas();
    ["e", "d", "c", "b", "a"].iter().for_each(|node| _ = world.scale_in(node).wait(1));
    while world.released("a").is_none() {
        assert!(out_of_service(world.wait(1)) <= 1, "at {}", world.second());
    }
    assert!(["e", "d", "c", "b", "a"].map(|node| world.released(node)).is_sorted());
    assert_eq!((world.rest().reason("a"), world.cut()), (CLEAN, vec![]));
}

#[test]
fn the_deadline_wins_over_a_turn_in_time_for_the_delay() {
    let mut world = ten_replicas().budget("web", 10).set(|it| it.max_drain = seconds(200));
    assert!(world.scale_in("a").wait(100).groups["web"].has("a"));
    assert!(world.record("a").blockers[0].contains("its turn"), "{:?}", world.record("a").blockers);
    assert_eq!((world.rest().cut(), world.released_while_in("a")), (vec![], &[][..]));
}

#[test]
fn nobody_waits_for_a_turn_who_has_no_tied_pod_is_out_already_or_has_two_minutes() {
    let mut forwarded = forwarding(ten_replicas());
    assert_eq!(out_of_service(forwarded.scale_in("a").scale_in("b").wait(5)), 2);
    let mut world = ten_replicas();
    world.scale_in("a").wait(5).taint("b", KARPENTERS_TAINT).scale_in("b").spot_warning("c").wait(3);
    assert!(world.node("b").has(Mark::Exclude) && world.node("c").has(Mark::Exclude));
}

#[test]
fn a_lone_replica_on_a_tainted_node_is_let_go_or_evicted_at_once() {
    assert_between(lone(60).scale_down("a", 120).rest().stopped("web-a"), 5..11);
    assert_between(
        lone(60).taint("a", KARPENTERS_TAINT).wait(5).delete_node("a").rest().stopped("web-a"),
        5..11,
    );
    let mut hooked = lone(60);
    assert_between(hooked.taint("a", AUTOSCALERS_TAINT).wait(5).scale_in("a").rest().stopped("web-a"), 5..8);
    assert_eq!(hooked.reason("a"), AT_RISK);
}

#[test]
fn a_load_balancer_that_is_dark_for_reasons_of_its_own_does_not_end_a_hold() {
    let mut world = World::web(30).service("unused", 30);
    assert_eq!((world.scale_down("a", 120).rest().cut(), world.reason("a")), (vec![], CLEAN));
}

#[test]
fn a_load_balancers_only_node_is_held_until_its_replacement_is_healthy() {
    let mut world = forwarding(World::new(&["a"]).service("web", 0).pod("db", "a"));
    world.cluster.add_node("b");
    world.wait(1).delete_node("a").wait(8);
    assert!(world.groups["web"].has("a") && world.stopped("db-a").is_none());
    assert_eq!((world.rest().reason("a"), world.dark("web")), (CLEAN, 0));
}

#[test]
fn an_nlb_that_a_taint_took_the_node_out_of_gets_its_settle_time() {
    for taint in [AUTOSCALERS_TAINT, KARPENTERS_TAINT] {
        let scene = || {
            let mut world =
                World::web(8).with_group("web", |it| it.settles = true).set(|it| it.nlb_settle = seconds(40));
            world.wait(1).taint("a", taint).wait(10);
            world
        };
        assert_eq!(scene().scale_in("a").rest().cut(), [""; 0]);
        assert_eq!(scene().delete_node("a").rest().cut(), [""; 0]);
    }
}

#[test]
fn a_taint_costs_no_settle_time_for_an_nlb_that_no_controller_manages() {
    let mut world =
        World::web(8).target_group("other", 0, &["b"]).with_group("other", |it| it.settles = true);
    assert_between(world.scale_down("a", 120).rest().released("a"), 10..30);
}

#[test]
fn our_label_comes_off_a_cordoned_node_when_nothing_else_serves_and_stays_off() {
    let mut world = World::web(5).set(|it| it.exclude_cordoned = false);
    world.cordon("a").cordon("b").evict("web-a");
    assert!(world.rest().wait(120).node("a").has(Mark::Exclude));
    world.cluster.pods.retain(|it| it.id.name != "web-b");
    world.settings.exclude_cordoned = true;
    world.cluster.add_node("e");
    assert!(!world.wait(180).node("a").has(Mark::Exclude) && world.dark("web") < 75, "{}", world.dark("web"));
}

#[test]
fn a_label_whose_cordon_has_gone_comes_off_and_does_not_count_against_the_next_node() {
    let mut world =
        forwarding(World::new(&["a", "b", "c"]).service("web", 5).pod("web", "a").pod("web", "b"));
    world.kubectl_drain("a").rest().wait(15).uncordon("a").wait(5).kubectl_drain("b").wait(3);
    assert!(!world.node("a").has(Mark::Exclude));
    assert_eq!(world.rest().reason("b"), CLEAN);
}

#[test]
fn half_counts_only_nodes_that_would_serve_and_spares_none_that_is_out_already() {
    let scene = |labelled: &[&str]| {
        let mut world = forwarding(
            World::new(&["a", "b", "c", "d", "e"]).service("web", 20).pod("web", "a").pod("web", "b"),
        );
        labelled.iter().for_each(|it| {
            _ = world.cluster.host(it).node.labels.insert(EXCLUDE_LABEL.into(), "true".into())
        });
        world
    };
    assert_eq!(scene(&["c", "d", "e"]).kubectl_drain("a").rest().reason("a"), CLEAN);
    let crowded = || {
        let mut world = scene(&[]);
        world.taint("d", KARPENTERS_TAINT).taint("e", AUTOSCALERS_TAINT);
        world
    };
    assert_eq!(crowded().kubectl_drain("a").wait(5).reason("a"), Some(Reason::HalfExcluded));
    assert_between(crowded().scale_down("a", 120).rest().stopped("web-a"), 20..36);
}

#[test]
fn a_last_target_that_nothing_explains_has_no_pod_evicted_that_serves_another_load_balancer() {
    let mut world = World::web(30).target_group("legacy", 30, &["a"]).pod("db", "a");
    world.scale_in("a").rest();
    assert_between(world.stopped("db-a"), 0..10);
    assert!(world.stopped("web-a") > Some(300) && world.warns("a", &["explains legacy"]));
}

#[test]
fn an_emptied_zone_is_not_forgotten_if_the_target_is_back_before_our_next_read() {
    let (mut world, is_out) = (zonal(), std::cell::Cell::new(false));
    world.fail(move |action| {
        is_out.set(is_out.get() || matches!(action, Action::Deregister { .. }));
        is_out.get() && matches!(action, Action::Read { .. })
    });
    let now = world.scale_in("a").until(|it| !it.groups["web"].has("a")).wait(5).now;
    for node in ["a", "c"] {
        world.groups.get_mut("web").unwrap().register(node, now);
    }
    assert_eq!(world.wait(30).heal().rest().reason("a"), AT_RISK);
    assert!(world.warns("a", &["web", "east"]));
}

#[test]
fn a_zone_that_loses_its_only_healthy_target_is_named() {
    let mut world = zonal();
    assert_eq!(world.scale_in("a").rest().reason("a"), AT_RISK);
    assert!(world.warns("a", &["web", "east"]));
    assert_eq!(
        zonal().with_group("web", |it| it.crosses_zones = true).scale_in("a").rest().reason("a"),
        CLEAN
    );
}

#[test]
fn a_zones_last_target_waits_for_one_that_is_starting_there_and_evicts_nothing() {
    let mut world = zonal().pod("db", "a");
    world.groups.get_mut("web").unwrap().register("c", world.now);
    assert!(world.scale_in("a").wait(9).groups["web"].has("a") && world.stopped("db-a").is_none());
    assert_eq!(world.rest().reason("a"), CLEAN);
}

#[test]
fn a_deleted_node_is_cordoned_and_gets_karpenters_taint_while_it_is_held() {
    let mut world = World::web(60);
    let node = world.delete_node("a").wait(3).node("a");
    assert!(node.cordoned && node.taints.iter().any(|it| it.key == KARPENTERS_TAINT));
}

#[test]
fn a_hold_ends_in_time_for_the_pods_grace_before_a_node_claims_deadline() {
    let mut world = World::web(90).pod_that("db", "a", |it| it.grace_seconds = 30);
    world.cluster.host("a").deadline = Some(world.now + seconds(45));
    assert_between(world.delete_node("a").rest().stopped("db-a"), 3..16);
}

#[test]
fn a_capped_hold_that_a_hook_follows_is_clean_only_if_no_tied_pod_went_before_the_short_wait() {
    assert_eq!(World::web(200).scale_down("a", 120).rest().reason("a"), CLEAN);
    let mut world = World::web(200).with_group("web", |it| it.settles = true);
    assert_eq!(world.scale_down("a", 120).rest().reason("a"), AT_RISK);
    assert!(world.warns("a", &["web-a", "web could"]));
    assert_eq!(forwarding(World::web(200)).scale_down("a", 120).rest().reason("a"), CLEAN);
}

#[test]
fn a_tied_pod_that_gets_past_the_gate_makes_the_hold_at_risk_and_another_pod_does_not() {
    for (pod, expected) in [("web-a", AT_RISK), ("db-a", CLEAN)] {
        let mut world = World::web(30).pod("db", "a");
        world.kubectl_drain("a").wait(10).evict_past_the_gate(pod);
        assert_eq!(world.rest().reason("a"), expected, "{pod}");
    }
}

#[test]
fn an_instance_that_karpenter_ends_while_it_drains_is_not_clean() {
    let mut world = forwarding(World::web(60));
    world.delete_node("a").wait(10).cluster.host("a").ends_at = Some(world.now);
    assert_eq!(world.rest().reason("a"), UNPROVED);
}

#[test]
fn a_hold_that_lets_a_tied_pod_go_behind_a_target_that_nobody_took_out_is_at_risk() {
    let mut world = World::web(5).with_group("web", |it| it.is_neglected = true);
    assert_eq!(world.kubectl_drain("a").rest().reason("a"), AT_RISK);
}

#[test]
fn a_node_that_cluster_autoscaler_gave_up_is_removed_on_its_second_try() {
    let mut world = World::web(60);
    assert_eq!(world.scale_down("a", 25).rest().reason("a"), Some(Reason::CalledOff));
    assert!(world.wait(15).scale_down("a", 25).rest().released("a").is_some());
    assert!(world.warns("a", &["GateAutoscalerHoldSeconds", "--max-pod-eviction-time"]));
}

#[test]
fn a_dead_node_waits_only_the_lag_for_a_target_that_was_unhealthy_already() {
    let mut world = World::new(&["a", "b"]).target_group("web", 300, &["a", "b"]).pod("db", "a");
    world.cluster.host("a").node.ready = false;
    assert_between(world.scale_in("a").rest().released("a"), 15..20);
    assert_eq!((world.reason("a"), world.groups["web"].has("a")), (CLEAN, false));
}

#[test]
fn a_pod_that_stays_terminating_is_let_go_a_minute_past_its_grace() {
    let mut world = World::web(0).pod("stuck", "a");
    assert_between(world.scale_in("a").rest().released("a"), 62..72);
    assert!(world.reason("a") == CLEAN && world.warns("a", &["stuck-a", "is stuck"]));
}

#[test]
fn an_eviction_that_stopped_nothing_is_asked_again() {
    assert_between(World::web(0).pod("dry", "a").scale_in("a").rest().stopped("dry-a"), 1..15);
}

#[test]
fn a_hold_that_gives_way_names_only_the_load_balancer_that_caused_it() {
    let mut world = lone(30).target_group("other", 30, &["a", "b"]);
    assert_eq!(world.kubectl_drain("a").rest().record("a").blockers, ["web has no other healthy target"]);
}

#[test]
fn plan_foretells_each_wait_and_each_risk() {
    let starting = |mut world: World| {
        world.groups.get_mut("web").unwrap().register("c", world.now);
        world
    };
    for (mut world, expected) in [
        (World::web(30), None),
        (World::web(30).budget("web", 2), Some("wait for its turn, until the budget /web")),
        (lone(30), Some("web has no other healthy target")),
        (zonal(), Some("no healthy target in east")),
        (starting(zonal()), Some("a replacement that is on its way in web")),
    ] {
        let cautions = world.plan(by_hand(crate::world::START)).cautions;
        assert!(expected.map_or(cautions.is_empty(), |it| cautions[0].contains(it)), "{cautions:?}");
    }
}

#[test]
fn a_lone_replica_whose_target_was_gone_before_we_heard_of_its_node_is_at_risk() {
    let mut world = lone(5);
    world.wait(1).taint("a", KARPENTERS_TAINT).wait(60).delete_node("a").rest();
    assert!(world.reason("a") != CLEAN && world.warns("a", &["web was left"]));
    assert_between(world.stopped("web-a"), 61..72);
}

#[test]
fn a_pod_stops_waiting_for_its_traffic_to_move_once_nothing_else_serves() {
    let mut world = World::web(300);
    world.scale_in("a").wait(20).taint("b", KARPENTERS_TAINT);
    assert_between(world.rest().stopped("web-a"), 20..30);
}

#[test]
fn a_drain_by_hand_and_the_function_take_turns_with_each_other() {
    let ways: [fn(&mut World) -> &mut World; 2] = [
        |it| it.scale_in("a").wait(5).drain_by_hand("b", false),
        |it| it.drain_by_hand("a", false).wait(5).scale_in("b"),
    ];
    for leave in ways {
        let mut world = ten_replicas();
        assert_eq!(out_of_service(leave(&mut world).wait(10)), 1);
        assert_eq!((world.rest().reason("b"), world.cut()), (CLEAN, vec![]));
    }
}

#[test]
fn a_node_that_a_controller_has_taken_out_spends_the_budget_too() {
    let mut world = ten_replicas();
    world.wait(1).taint("a", KARPENTERS_TAINT).wait(5).scale_in("b").wait(20);
    assert!(world.groups["web"].has("b"));
}

#[test]
fn a_target_that_joined_after_the_nodes_were_listed_covers_only_its_own_zone() {
    for (zone, is_listed, expected) in
        [("east", true, CLEAN), ("west", true, AT_RISK), ("east", false, UNPROVED)]
    {
        let mut world = zonal().target_group("slow", 30, &["b", "c"]);
        world.scale_in("c").wait(5).cluster.add_node("d");
        world.cluster.host("d").node.labels.insert(ZONE.into(), zone.into());
        world.groups.get_mut("web").unwrap().register("d", world.now);
        world.fail(move |it| !is_listed && matches!(it, Action::Look(Query::Zones | Query::Nodes)));
        assert_eq!(world.wait(15).scale_in("a").rest().reason("a"), expected, "{zone}, listed: {is_listed}");
    }
}

#[test]
fn a_hold_that_could_not_see_its_pods_at_first_is_clean_only_if_no_service_has_a_newer_pod() {
    for (is_replaced, expected) in [(false, CLEAN), (true, UNPROVED)] {
        let mut world = World::web(30);
        world.fail(|it| matches!(it, Action::Inspect { .. })).kubectl_drain("a").wait(5);
        if is_replaced {
            world.delete_pod("web-a");
        }
        assert_eq!(world.wait(10).heal().rest().reason("a"), expected, "replaced: {is_replaced}");
    }
}

#[test]
fn a_load_balancer_that_goes_dark_as_a_healthy_target_drains_is_named_although_the_cluster_is_silent() {
    let mut world = World::web(30);
    world
        .fail(|it| matches!(it, Action::Look(Query::Services)))
        .scale_in("a")
        .wait(20)
        .taint("b", KARPENTERS_TAINT);
    assert!(world.rest().reason("a") == AT_RISK && world.warns("a", &["web was left"]));
}

#[test]
fn a_zones_only_pod_counts_while_its_target_is_about_to_be_healthy() {
    let mut world = World::new(&["a", "b"]).service("web", 5).pod("web", "b");
    for (node, zone) in [("a", "east"), ("b", "west")] {
        world.cluster.host(node).node.labels.insert(ZONE.into(), zone.into());
    }
    world.cluster.add_pod("web", "a", world.now - seconds(25));
    let mut world = world.with_group("web", |it| it.crosses_zones = false);
    assert!(world.scale_in("a").rest().warns("a", &["web", "east"]));
}

#[test]
fn a_pod_that_went_while_its_load_balancer_could_not_be_read_is_named_although_no_target_is_left() {
    let mut world = World::web(5);
    world.fail(|it| matches!(it, Action::Read { .. })).spot_warning("a").wait(20).heal();
    assert!(world.rest().reason("a") == UNPROVED && world.warns("a", &["web-a"]));
}
