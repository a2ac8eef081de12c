//! What the seeded storms have found. A seed means something else once the code has changed, and these do not.

use offramp_model::{
    marks::{EXCLUDE_LABEL, KARPENTERS_EXCLUSION},
    node::PodKind,
};

use super::*;

/// `proxy-a` is a DaemonSet's pod, and a target by its address.
fn daemon_target() -> World {
    let world = ["a", "b"].iter().fold(World::new(&["a", "b"]), |it, node| {
        it.pod_that("proxy", node, |it| (it.kind, it.grace_seconds) = (PodKind::DaemonSet, 30))
    });
    world.ip_group("proxy", 60)
}

#[test]
fn a_target_pod_that_stops_while_the_table_the_cluster_or_ec2_is_silent_is_owned_up_to() {
    let outages: [fn(&Action) -> bool; 3] = [
        |it| matches!(it, Action::Save { .. }),
        |it| matches!(it, Action::Inspect { .. }),
        |it| matches!(it, Action::Look(Query::Addresses(_))),
    ];
    for (index, outage) in outages.into_iter().enumerate() {
        let mut world = daemon_target();
        world.scale_in("a").fail(outage).wait(30).delete_pod("proxy-a").wait(1).heal().rest();
        assert_eq!(world.reason("a"), Some(Reason::TrafficAtRisk), "outage {index}");
    }
}

#[test]
fn pods_that_a_crashed_invocation_stopped_with_the_table_down_are_owned_up_to() {
    let mut world = World::web(60);
    world.spot_warning("a").fail(|it| matches!(it, Action::Save { .. })).wait(5).crash().heal().rest();
    assert!(world.reason("a") == UNPROVED && world.warns("a", &["web-a"]));
}

#[test]
fn a_node_that_has_gone_does_not_count_among_the_excluded_half() {
    let mut world =
        World::new(&["a", "b", "c"]).target_group("web", 60, &["a", "b", "c"]).pod("db", "a").pod("db", "b");
    world.delete_node("a").wait(5).cluster.host("a").ends_at = Some(world.now);
    assert!(world.wait(10).kubectl_drain("b").wait(5).node("b").has(Mark::Exclude));
}

#[test]
fn a_node_that_left_before_it_could_be_labelled_is_looked_for_again_before_its_pods_go() {
    let mut world = World::web(30);
    world.fail(|it| matches!(it, Action::Inspect { .. } | Action::Mark { .. })).scale_in("a").wait(100);
    assert!(!world.groups["web"].has("a"));
    world.groups.get_mut("web").unwrap().register("a", world.now);
    assert_eq!(world.wait(20).heal().rest().cut(), [""; 0]);
}

#[test]
fn a_node_that_left_before_its_label_went_on_is_read_again_whoever_took_it_out() {
    let mut world = World::web(5).with_group("web", |it| it.is_neglected = true);
    world.groups.get_mut("web").unwrap().deregister("a", world.now);
    world.fail(|it| matches!(it, Action::Inspect { .. })).scale_in("a");
    let now = world.wait(60).now;
    world.groups.get_mut("web").unwrap().register("a", now);
    assert_eq!(world.wait(20).heal().rest().cut(), [""; 0]);
}

#[test]
fn a_hold_that_had_no_time_to_wait_for_its_guard_still_lets_go_once_nothing_serves() {
    let world = World::new(&["a", "b"]).service("web", 60).pod("web", "a");
    let mut world = world.target_group("legacy", 300, &["a", "b"]);
    world.fail(|it| matches!(it, Action::Look(Query::Services))).scale_down("a", 120).wait(5).heal();
    assert_between(world.rest().stopped("web-a"), 10..26);
}

#[test]
fn a_hold_for_an_eviction_that_finds_no_pod_has_had_one_get_past_the_gate() {
    let ways: [fn(&mut World) -> &mut World; 2] = [
        |it| it.kubectl_drain("a"),
        |it| {
            it.cluster.host("a").node.labels.insert(EXCLUDE_LABEL.into(), KARPENTERS_EXCLUSION.into());
            it.delete_node("a")
        },
    ];
    for leave in ways {
        let mut world = World::web(30);
        leave(world.fail(|it| matches!(it, Action::Inspect { .. }))).evict_past_the_gate("web-a");
        assert_eq!(world.wait(3).heal().rest().reason("a"), UNPROVED);
    }
    assert_eq!(World::web(30).delete_node("c").rest().reason("c"), Some(Reason::Finished));
}

#[test]
fn a_spot_node_that_its_label_took_out_while_reads_failed_is_not_called_clean() {
    let thens: [fn(&mut World) -> &mut World; 2] = [|it| it.wait(20), World::crash];
    for then in thens {
        let mut world = World::web(10);
        then(world.fail(|it| matches!(it, Action::Read { .. })).spot_warning("a").wait(20)).heal().rest();
        assert_eq!(world.cut(), ["web-a"]);
        assert!(world.reason("a") == UNPROVED && world.warns("a", &["web-a", "had yet to be read"]));
    }
}
