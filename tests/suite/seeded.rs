//! `make bench ONLY=seeds` runs 10,000 of each, and `ONLY="seeds 17"` replays one.

use offramp_tests::chaos;

#[test]
fn drain_keeps_its_promises_in_any_storm() {
    // The later seeds each hit a race that the first 300 do not.
    let tally = chaos::run((0..300).chain([1694, 2803]), chaos::drain);
    assert!(tally["clean"] > 300 && tally["forced"] > 10, "{tally:?}");
}

#[test]
fn sweep_never_deletes_a_live_owners_eni() {
    assert!(chaos::run(0..200, chaos::sweep)["deleted"] > 500);
}
