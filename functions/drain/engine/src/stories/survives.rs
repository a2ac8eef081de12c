//! What one beginning may take over from the one before it.

use offramp_model::node::Sign;

use super::*;
use crate::cases::hold;

/// `a` is all that `web` has.
fn lonely() -> World {
    World::new(&["a", "b", "c", "d"]).target_group("web", 30, &["a"]).pod("db", "a").budget("db", 1)
}

#[test]
fn a_hook_searches_afresh_after_a_hold_that_found_the_node_excluded() {
    let mut world = World::web(30).set(|it| it.exclude_cordoned = true);
    world.cordon("a").wait(100).kubectl_drain("a").rest().uncordon("a").wait(300);
    world = world.pod("web", "a");
    let began = world.second();
    assert_between(world.scale_in("a").rest().released("a"), began + 30..began + 40);
    assert_eq!((world.released_while_in("a"), world.reason("a")), (&[][..], Some(Reason::Finished)));
}

#[test]
fn a_hook_repeats_no_wait_that_a_hold_has_made() {
    let mut world = World::web(30).with_group("web", |it| it.settles = true);
    let began = world.kubectl_drain("a").rest().second();
    assert_between(world.scale_in("a").rest().released("a"), began..began + 5);
    assert_eq!((world.reason("a"), world.records("a").len()), (Some(Reason::Finished), 1));
}

#[test]
fn a_node_that_was_a_last_target_is_held_once_it_no_longer_is() {
    let mut world = lonely();
    world.cordon("a").evict("db-a");
    assert_eq!(world.rest().reason("a"), Some(Reason::LastTarget));
    world.groups.get_mut("web").unwrap().register("b", world.now);
    world.wait(60).delete_node("a").wait(10);
    assert!(!world.groups["web"].has("a") && world.reason("a").is_none());
}

#[test]
fn an_eviction_half_a_minute_after_the_gate_gave_way_is_judged_anew() {
    let mut world = World::new(&["a", "b", "c"]).service("web", 30).pod("web", "a");
    world.cordon("a").evict("web-a");
    assert_eq!(world.rest().reason("a"), Some(Reason::LastTarget));
    world = world.pod("web", "b");
    let began = world.wait(60).second();
    assert_between(world.kubectl_drain("a").rest().stopped("web-a"), began + 30..began + 45);
}

#[test]
fn a_new_cordon_is_a_new_sign_however_soon() {
    let mut world = World::web(30);
    world.kubectl_drain("a").wait(3).uncordon("a").rest();
    assert_eq!(world.reason("a"), Some(Reason::CalledOff));
    assert_eq!(world.kubectl_drain("a").rest().cut(), [""; 0]);
}

#[test]
fn a_hook_that_comes_after_a_crash_at_a_holds_end_gets_all_its_steps() {
    let mut world = World::web(600);
    world.kill_after(|it| matches!(it, Action::ReleaseHold { .. }));
    world.scale_down("a", 120).rest();
    assert_between(world.released("a"), 600..620);
}

#[test]
fn a_hook_that_comes_at_any_moment_of_a_holds_end_gets_all_its_steps() {
    for second in 85..95 {
        let mut world = World::web(200);
        world.scale_down("a", 120).wait(second).scale_in("a").rest();
        assert_eq!(world.released_while_in("a"), [""; 0], "at {second}");
    }
}

#[test]
fn a_capped_hold_and_its_hook_are_counted_once_and_the_record_tells_of_the_cap() {
    let mut world = forwarding(World::web(200));
    world.scale_down("a", 120).rest();
    assert!(world.released("a").is_some() && world.warns("a", &["cap"]), "{:?}", world.record("a").warnings);
    assert_eq!(world.finished.len(), 1);
}

#[test]
fn a_drain_by_hand_can_be_restored_after_a_hold_has_met_it() {
    for pause in [1, 100] {
        let mut world = World::web(30).target_group("legacy", 30, &["a", "b"]);
        world.drain_by_hand("a", false).wait(5).press_ctrl_c().evict("web-a");
        assert!(world.wait(pause).restore("a"), "after {pause} s");
        assert!(world.wait(100).groups.values().all(|it| it.has("a")) && world.node("a").marks().is_none());
    }
}

#[test]
fn nobody_carries_on_a_drain_by_hand_whose_command_has_gone() {
    let mut world = World::web(30).pod("db", "a");
    world.drain_by_hand("a", false).wait(5).evict("web-a");
    world.wait(10).lose_the_terminal().rest();
    assert_eq!((world.stopped("web-a"), world.stopped("db-a")), (None, None));
}

#[test]
fn the_gate_guards_a_node_again_once_its_drain_by_hand_has_ended() {
    let mut world = World::new(&["a"]).service("web", 30).pod("web", "a").pod("db", "a");
    world = world.set(|it| it.last_target_wait = seconds(10));
    assert_eq!(world.drain_by_hand("a", true).rest().reason("a"), Some(Reason::KeptLastTarget));
    assert_eq!(world.wait(60).delete_node("a").stopped("db-a"), None);
}

#[test]
fn the_gate_guards_a_node_again_within_a_minute_of_its_command_being_killed() {
    let mut world = World::web(5).pod("db", "a").budget("db", 1);
    world.drain_by_hand("a", false).wait(20).lose_the_terminal().wait(60).cluster.budgets.clear();
    assert!(world.stopped("web-a").is_some() && !world.evict("db-a"));
}

#[test]
fn a_capped_hold_uses_up_its_cordon_but_not_the_next_one() {
    let mut world = World::web(600);
    world.cordon("a").evict("web-a");
    assert_eq!(world.rest().reason("a"), Some(Reason::HoldCapped));
    assert!(!world.uncordon("a").wait(1).cordon("a").evict("web-a"));
}

#[test]
fn an_override_that_extend_forestalled_is_not_held_against_the_drain() {
    for second in 255..268 {
        let mut world = World::web(5).pod("db", "a").budget("db", 1).set(|it| it.max_drain = seconds(300));
        world.scale_in("a").wait(second).extend("a", 600).wait(60).cluster.budgets.clear();
        assert_eq!(world.rest().reason("a"), Some(Reason::Finished), "at {second}");
    }
}

#[test]
fn extend_does_not_make_a_guarded_drain_forget_which_pods_were_behind_its_load_balancer() {
    let mut world = World::new(&["a", "b"]).target_group("web", 60, &["a"]).pod("db", "a");
    world = world.pod_that("proxy", "a", |it| it.host_ports = vec![30_000]);
    world.fail(|it| matches!(it, Action::Save { record, .. } if !record.explained.is_empty()));
    world.scale_in("a").wait(10).extend("a", 600).heal().wait(30);
    assert!(world.stopped("proxy-a").is_some() && world.stopped("db-a").is_none());
}

#[test]
fn observe_mode_comes_to_an_end_with_a_hold_on_a_node_that_has_pods() {
    assert_eq!(World::web(30).plan(hold(Sign::Cordon, crate::world::START)).pods.len(), 1);
}

#[test]
fn a_hold_that_reaches_an_idle_drain_late_waits_for_no_nlb_that_it_was_never_in() {
    let mut world =
        World::web(8).target_group("other", 0, &["b"]).with_group("other", |it| it.settles = true);
    world.lease_free = world.now + seconds(4);
    assert_between(world.delete_node("a").rest().stopped("web-a"), 12..21);
}

#[test]
fn a_hold_keeps_the_node_until_its_cap_and_is_not_made_again_for_that_cordon() {
    let mut world = forwarding(World::web(600)).pod("db", "a").budget("db", 1);
    assert_between(world.kubectl_drain("a").wait(600).stopped("web-a"), 420..427);
    assert_eq!((world.reason("a"), world.record("a").notices.len()), (Some(Reason::HoldCapped), 1));
    assert!(world.node("a").has(Mark::Exclude) && !world.record("a").reached(Step::LeftBalancers));
}
