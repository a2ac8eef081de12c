//! What goes wrong during a storm.

use fastrand::Rng;
use jiff::Timestamp;
use offramp_model::seconds;
use serde_json::Value;

use super::{Scene, scene::NOTICES_BEFORE_OUTAGE};
use crate::{
    kubernetes::paused::{Pod, Webhook},
    sim::{Fault, Request},
    sleep,
    stack::{Stack, scheduled},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Weather {
    /// Only events are lost, late and repeated. The checks on timing are at their strictest.
    Fair,
    /// That, and failing calls, kills, two holders, and groups that come and go.
    Faults,
    /// One thing that a drain can do without is down for as long as the drains last, and all else is well.
    Outage(Outage),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Outage {
    /// From when every departure has begun.
    Table,
    /// No record can be stored.
    Records,
    /// Those of Auto Scaling groups and of target groups.
    Tags,
    SlowEvictions,
}

impl Outage {
    fn hits(self, request: &Request, departures_began: bool) -> bool {
        match self {
            Self::Table => departures_began && request.action.starts_with("dynamodb:"),
            Self::Records => request.operation == "PutItem" && request.mentions("revision"),
            Self::Tags => ["DescribeAutoScalingGroups", "DescribeTags"].contains(&request.operation.as_str()),
            Self::SlowEvictions => false,
        }
    }
}

impl Weather {
    pub(super) fn pick(rng: &mut Rng) -> Self {
        match rng.u8(..8) {
            0 => Self::Outage(
                [Outage::Table, Outage::Records, Outage::Tags, Outage::SlowEvictions][rng.usize(..4)],
            ),
            1 | 2 => Self::Fair,
            _ => Self::Faults,
        }
    }

    pub(super) fn begin(self, scene: &Scene, mut rng: Rng, calm: Timestamp) {
        match (self, &scene.cluster) {
            (Self::Fair, _) => {}
            (Self::Faults, _) => scene.stage.disturb(&mut rng, scene.length),
            (Self::Outage(Outage::SlowEvictions), Some(cluster)) => {
                for index in 0..12 {
                    let pod = Pod {
                        webhook: Some(Webhook::dead()),
                        ..Pod::slow(&format!("covered-{index:02}"), 5)
                    };
                    cluster.add_pod(&scene.leavers[0].instance, pod);
                }
            }
            (Self::Outage(outage), _) => {
                let fault = [Fault::Throttled, Fault::Hang][rng.usize(..2)];
                // The holder finds a notice within 2 s.
                let began = scene.stack.world().now + seconds(NOTICES_BEFORE_OUTAGE + 3);
                scene.stack.world().intercept(move |world, request| {
                    (world.now < calm && outage.hits(request, world.now >= began)).then_some(fault)
                });
            }
        }
    }

    /// Up to three times, on time or late, and to us even if it is another hook's.
    pub(super) fn deliver(self, stack: &Stack, event: Value, rng: &mut Rng) {
        if matches!(self, Self::Outage(_)) {
            return stack.deliver("drain", event);
        }
        for _ in 0..rng.u8(0..4) {
            let (stack, event) = (stack.clone(), event.clone());
            let late = if rng.bool() { 0.0 } else { rng.f64() * 250.0 };
            tokio::spawn(async move {
                sleep(late).await;
                stack.deliver("drain", event);
            });
        }
    }

    /// What happens in one second of the storm.
    pub(super) fn gust(self, scene: &mut Scene, second: u32, rng: &mut Rng, calm: Timestamp) {
        if self != Self::Faults {
            return;
        }
        let stack = scene.stack.clone();
        let any_group = |rng: &mut Rng| rng.choice(stack.world().balancers.keys().cloned());
        match rng.u8(..100) {
            // At once, or just before or after the effect of a call: any call, or one of those that matter most.
            0 => stack.kill_all(),
            1..=3 => {
                let (operation, within) = [("", 12), ("Deregister", 2), ("Complete", 1)][rng.usize(..3)];
                let mut kill = kill_at(&stack, rng, within);
                stack.world().intercept(move |world, it| {
                    kill(it.operation.starts_with(operation) && world.now < calm)
                });
            }
            4 => {
                let mut kill = kill_at(&stack, rng, 2);
                let calm = stack.seconds(calm);
                if let Some(cluster) = &scene.cluster {
                    cluster.state().intercept(move |state, it| {
                        kill((it.deletes_a_pod() || it.is_eviction()) && state.now() < calm)
                    });
                }
            }
            // A holder that stalls past its lease makes two.
            5 | 6 => {
                stack.world().table.remove(&("lease".into(), "lease".into()));
                stack.deliver("drain", scheduled());
            }
            7 => scene.add_group(Some(second)),
            8 => _ = any_group(rng).map(|name| stack.world().balancers.remove(&name)),
            // Whatever we have read of its tags is stale now.
            9 => _ = any_group(rng).map(|name| stack.world().balancer(&name).tags.clear()),
            _ => {}
        }
    }
}

/// Kills every invocation at one of the next `within` calls that count.
fn kill_at(stack: &Stack, rng: &mut Rng, within: i32) -> impl FnMut(bool) -> Option<Fault> + use<> {
    let (victim, mut countdown) = (stack.clone(), rng.i32(0..within));
    let fault = [Fault::Hang, Fault::HangAfter][rng.usize(..2)];
    move |counts| {
        countdown -= i32::from(counts);
        (counts && countdown == -1).then(|| victim.kill_all()).map(|()| fault)
    }
}
