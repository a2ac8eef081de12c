mod balancers;
mod budgets;
mod by_hand;
mod deadlines;
mod events;
mod exclusion;
mod failures;
mod fleet;
mod guard;
mod hints;
mod load;
mod marks;
mod nodes;
mod outages;
mod outcomes;
mod pacing;
pub(crate) mod plans;
mod pods;
mod policies;
mod proof;
mod refusals;
mod rights;
mod scene;
mod spent;
mod traffic;
mod upgrade;
mod workloads;
mod zones;

use offramp_model::drain::{Outcome, Reason, Record};
use offramp_tests::{sim::Release, stack::Stack};

/// A running stack on the paused clock, an instance that will leave, and one that stays.
fn two_nodes() -> (Stack, String, String) {
    let stack = Stack::in_process();
    stack.route_events("drain");
    stack.run_schedule(30.0);
    let [leaving, staying] = [(); 2].map(|()| stack.world().launch());
    (stack, leaving, staying)
}

/// Scales the instance in and waits until it has left, which must be clean.
async fn drains_clean(stack: &Stack, instance: &str) -> (Release, Record) {
    stack.world().scale_in(instance);
    left_clean(stack, instance).await
}

async fn left_clean(stack: &Stack, instance: &str) -> (Release, Record) {
    let (release, record) = stack.departed(instance).await;
    assert_eq!(record.outcome, Some(Outcome::Clean), "{record:#?}");
    assert!(release.completed && release.still_serving.is_empty(), "{release:?}");
    (release, record)
}

/// Waits until the instance has left with every step taken, and a request put at risk.
async fn left_at_risk(stack: &Stack, instance: &str) -> (Release, Record) {
    let (release, record) = stack.departed(instance).await;
    assert_eq!(record.reason, Some(Reason::TrafficAtRisk), "{record:#?}");
    assert!(release.completed && release.still_serving.is_empty(), "{release:?}");
    (release, record)
}

async fn is_forced(stack: &Stack, instance: &str) -> (Release, Record) {
    stack.world().scale_in(instance);
    let (release, record) = stack.departed(instance).await;
    assert_eq!((record.outcome, release.completed), (Some(Outcome::Forced), true), "{record:#?}");
    (release, record)
}
