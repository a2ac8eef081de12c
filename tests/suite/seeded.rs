//! `make bench ONLY=seeds` runs thousands of each, and `ONLY="seeds drain 17..18"` replays one. A seed that finds a bug
//! becomes a story in the engine's own tests, since it means something else once the code has changed.

use offramp_tests::storms;

#[test]
fn drain_keeps_its_promises_in_any_storm() {
    let tally = storms::DRAIN.run(0..420);
    assert!(tally["clean"] > 250, "{tally:?}");
    let traits =
        ["by hand", "spot", "guarded", "in an outage", "with an override", "with a pod that came back"];
    for seen in traits.into_iter().chain(["forced", "interrupted"]) {
        assert!(tally.get(seen).is_some_and(|count| *count >= 5), "too few were {seen}: {tally:?}");
    }
}

#[test]
fn no_hold_outlasts_its_cap_or_is_stored_for_a_node_that_stays() {
    let tally = storms::GATE.run(0..50);
    for seen in ["finished", "hold_capped", "hold_lapsed", "last_target", "called_off"] {
        assert!(tally.get(seen).is_some_and(|count| *count >= 3), "too few were {seen}: {tally:?}");
    }
}

#[test]
fn sweep_never_deletes_a_live_owners_eni() {
    assert!(storms::SWEEP.run(0..200)["deleted"] > 500);
}
