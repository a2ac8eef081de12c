//! Where the steps meet, told in an operator's words.

mod ip_targets;
mod never_worse;
mod orders;
mod pools;
mod proof;
mod queue;
mod steady;
mod storms;
mod survives;

use offramp_model::{
    drain::{Outcome, Reason, Step},
    marks::Mark,
    node::Pod,
    seconds,
    stop_delay::{StopDelay, StopDelays},
};

use crate::{
    action::{Action, Query},
    world::World,
};

const CLEAN: Option<Reason> = Some(Reason::Finished);
const AT_RISK: Option<Reason> = Some(Reason::TrafficAtRisk);
const UNPROVED: Option<Reason> = Some(Reason::Unproved);

/// The pod says that it has that delay, and ends after so many seconds.
fn delayed(delay: StopDelay, lives: u32) -> impl Fn(&mut Pod) + Copy {
    move |pod| (pod.stop_delays, pod.grace_seconds) = (StopDelays::uniform(delay, seconds(600)), lives)
}

fn sleeps(length: u32) -> impl Fn(&mut Pod) + Copy {
    delayed(StopDelay::Known(seconds(length)), length)
}

/// Nodes `a` to `c`, and the target group `api` of a pod on each of `nodes`.
fn api(nodes: &[&str], each: impl Fn(&mut Pod) + Copy) -> World {
    let world =
        nodes.iter().fold(World::new(&["a", "b", "c"]), |world, node| world.pod_that("api", node, each));
    world.ip_group("api", 300)
}

/// Makes each Service a `Cluster` one, and gives each pod the stop delay that it then needs.
fn forwarding(mut world: World) -> World {
    world.cluster.services.iter_mut().for_each(|service| service.forwards = true);
    world.cluster.pods.iter_mut().for_each(sleeps(5));
    world
}

/// One replica of `web`, on `a`.
fn lone(delay: u32) -> World {
    World::new(&["a", "b", "c"]).service("web", delay).pod("web", "a")
}

#[track_caller]
fn assert_between(second: Option<i64>, range: std::ops::Range<i64>) {
    assert!(second.is_some_and(|it| range.contains(&it)), "{second:?} is not in {range:?}");
}
