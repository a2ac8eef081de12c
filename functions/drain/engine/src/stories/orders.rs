//! Every order of up to four things that can befall one node, each run to rest.

use offramp_model::marks::Why;
use proptest::{
    prelude::Rng,
    test_runner::{RngAlgorithm, TestRng},
};

use super::*;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Event {
    Hold,
    Uncordon,
    Hook,
    SpotWarning,
    ByHand,
    Restore,
    Extend,
    Crash,
}

use Event::*;

const EVENTS: [Event; 8] = [Hold, Uncordon, Hook, SpotWarning, ByHand, Restore, Extend, Crash];
const DELAY: u32 = 6;
/// At once, during the wait, as it ends, and once the minute's chores have run.
const PAUSES: [u32; 5] = [0, 2, DELAY + 1, DELAY + 2, 70];

fn play(order: &[(Event, u32)], exclude_cordoned: bool) {
    let mut world = World::web(DELAY).target_group("legacy", DELAY, &["a", "b"]);
    world.settings.exclude_cordoned = exclude_cordoned;
    for (event, pause) in order {
        match event {
            // The minute's run may label it first.
            Hold => _ = world.cordon("a").wait(if exclude_cordoned { 70 } else { 0 }).kubectl_drain("a"),
            Uncordon => _ = world.uncordon("a"),
            Hook => _ = world.scale_in("a"),
            SpotWarning => _ = world.spot_warning("a"),
            ByHand => _ = world.drain_by_hand("a", false),
            Restore => _ = world.restore("a"),
            Extend => _ = world.extend("a", 60),
            Crash => _ = world.crash().lose_the_terminal(),
        }
        world.wait(*pause);
    }
    world.rest().wait(61);

    let story = || format!("{order:?}, ExcludeCordoned={exclude_cordoned}: {:#?}", world.records("a"));
    let host = &world.cluster.hosts["a"];
    assert!(host.action.is_none(), "its hook was never completed: {}", story());
    let is_clean = |it: &&&offramp_model::drain::Record| it.outcome == Some(Outcome::Clean);
    if world.records("a").iter().filter(is_clean).any(|it| it.action().is_some()) {
        assert!(world.released_while_in("a").is_empty(), "clean, and still a target: {}", story());
    }
    // Only `restore` ends a drain by hand's marks.
    let is_by_hand = host.node.marks().is_some_and(|it| it.why == Why::Manual);
    if host.ends_at.is_none() && !host.node.cordoned && !is_by_hand {
        assert!(host.node.marks().is_none() && !host.node.has(Mark::Exclude), "still marked: {}", story());
        assert!(world.table.holds.is_empty(), "still held: {}", story());
    }
}

#[test]
fn no_order_of_events_ends_clean_with_a_target_or_leaves_a_mark_on_a_node_that_stays() {
    let mut random = TestRng::from_seed(RngAlgorithm::XorShift, b"a seed for pause");
    let mut orders = vec![Vec::new()];
    for _ in 0..4 {
        let longer = |order: &Vec<Event>| EVENTS.map(|event| [&order[..], &[event]].concat());
        orders = orders.iter().flat_map(longer).collect();
        for order in &orders {
            let paused = |event: &Event| (*event, PAUSES[random.next_u32() as usize % PAUSES.len()]);
            play(&Vec::from_iter(order.iter().map(paused)), random.next_u32().is_multiple_of(2));
        }
    }
}
