//! One departure of each kind, with nothing in its way but what it is there for.

use offramp_model::node::PodKind;

use super::*;

#[test]
fn a_hook_labels_waits_evicts_retires_and_completes_in_that_order() {
    let mut world = World::web(30).pod_that("logs", "a", |it| it.kind = PodKind::DaemonSet);
    world.scale_in("a").rest();
    assert_between(world.stopped("web-a"), 30..36);
    assert!(
        world.stopped("web-a") < world.stopped("logs-a") && world.stopped("logs-a") < world.released("a")
    );
    assert_eq!((world.reason("a"), world.cut(), world.dark("web")), (Some(Reason::Finished), vec![], 0));
    assert!([Mark::Cordon, Mark::Exclude, Mark::Taint].iter().all(|mark| world.node("a").has(*mark)));
}

#[test]
fn an_nlb_is_given_its_settle_time_whatever_its_delay() {
    let mut world = World::web(5).with_group("web", |it| it.settles = true);
    world.scale_in("a").rest();
    assert_between(world.stopped("web-a"), 120..126);
}

#[test]
fn a_crash_at_any_moment_costs_only_time() {
    for second in 0..16 {
        let mut world = World::web(10).target_group("legacy", 10, &["a", "b"]);
        world.scale_in("a").wait(second).crash().rest();
        assert_eq!((world.reason("a"), world.cut()), (Some(Reason::Finished), vec![]), "at {second}");
        assert!(world.released_while_in("a").is_empty() && world.records("a").len() == 1);
    }
}

#[test]
fn a_last_healthy_target_stays_until_its_pods_replacement_serves() {
    let mut world = World::new(&["a", "b"]).service("web", 30).pod("web", "a").pod("web", "a").pod("db", "a");
    world.scale_in("a").wait(25);
    assert!(
        world.stopped("web-a").is_some()
            && world.stopped("web-a+").is_none()
            && world.stopped("db-a").is_none()
    );
    assert!(world.groups["web"].has("a"));
    assert_between(world.rest().stopped("db-a"), 60..75);
    assert_eq!(world.dark("web"), 0);
}

#[test]
fn a_budget_that_never_yields_is_overridden_at_the_last_moment_but_not_by_hand() {
    let scene = || World::web(5).pod("db", "a").budget("db", 1).set(|it| it.max_drain = seconds(100));
    let (mut hooked, mut by_hand) = (scene(), scene());
    assert_between(hooked.scale_in("a").rest().stopped("db-a"), 88..91);
    assert_eq!(hooked.reason("a"), Some(Reason::Overridden));
    by_hand.drain_by_hand("a", false).rest();
    assert_eq!((by_hand.stopped("db-a"), by_hand.reason("a")), (None, Some(Reason::Unfinished)));
}

#[test]
fn a_spot_warning_evicts_at_once_and_its_hook_is_completed() {
    let mut world = World::web(30).pod("db", "a");
    world.spot_warning("a").wait(10).scale_in("a").rest();
    assert_between(world.stopped("db-a"), 0..3);
    assert!(world.released("a").is_some() && world.records("a").len() == 1);
}

#[test]
fn the_gate_has_each_tool_wait_until_traffic_has_moved() {
    let tools: [fn(&mut World) -> &mut World; 3] =
        [|it| it.kubectl_drain("a"), |it| it.scale_down("a", 120), |it| it.delete_node("a")];
    for drain in tools {
        let mut world = World::web(30);
        assert_between(drain(&mut world).rest().stopped("web-a"), 30..46);
        assert_eq!((world.reason("a"), world.cut()), (Some(Reason::Finished), vec![]));
    }
}

#[test]
fn restore_undoes_a_drain_by_hand() {
    let mut world = World::web(30).target_group("legacy", 30, &["a", "b"]);
    assert!(world.drain_by_hand("a", false).wait(10).restore("a"));
    assert!(world.wait(1).groups.values().all(|it| it.has("a")) && world.node("a").marks().is_none());
    assert_eq!((world.reason("a"), world.stopped("web-a")), (Some(Reason::CalledOff), None));
}

#[test]
fn a_load_balancer_that_cannot_be_read_is_never_called_left() {
    let mut world =
        World::web(5).target_group("legacy", 5, &["a", "b"]).set(|it| it.max_drain = seconds(100));
    world.fail(|it| matches!(it, Action::Read { balancer, .. } if balancer.name() == "legacy"));
    assert_eq!(world.scale_in("a").rest().reason("a"), Some(Reason::Deadline));
    assert!(!world.record("a").reached(Step::LeftBalancers));
}
