//! `make bench ONLY=seeds` runs thousands of each, and `ONLY="seeds 17"` replays one.

use offramp_tests::chaos;

#[test]
fn drain_keeps_its_promises_in_any_storm() {
    let tally = chaos::run(0..300, chaos::drain);
    assert!(tally["clean"] > 250, "{tally:?}");
    let traits =
        ["by hand", "spot", "guarded", "in an outage", "with an override", "with a pod that came back"];
    for seen in traits.into_iter().chain(["forced", "interrupted"]) {
        assert!(tally.get(seen).is_some_and(|count| *count >= 5), "too few were {seen}: {tally:?}");
    }
}

/// A DaemonSet's pod is a target, and stops while the table, the cluster or EC2 is not answering.
#[test]
fn a_target_pod_that_stops_unseen_is_waited_for_or_owned_up_to() {
    assert!(chaos::run([6471, 7262, 7282], chaos::drain)["clean"] > 0);
}

#[test]
fn no_hold_outlasts_its_cap_or_is_stored_for_a_node_that_stays() {
    let tally = chaos::run(0..50, chaos::gate);
    for seen in ["finished", "hold_capped", "hold_lapsed", "last_target", "called_off"] {
        assert!(tally.get(seen).is_some_and(|count| *count >= 3), "too few were {seen}: {tally:?}");
    }
}

#[test]
fn a_node_that_has_gone_does_not_count_among_the_excluded_half() {
    assert!(chaos::run([877, 1821], chaos::gate)["finished"] > 0);
}

#[test]
fn sweep_never_deletes_a_live_owners_eni() {
    assert!(chaos::run(0..200, chaos::sweep)["deleted"] > 500);
}
