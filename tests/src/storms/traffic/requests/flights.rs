//! The slow requests that are under way.

use super::{Blame, Cause, Key, SLOW, SLOW_SHARE, behind::runs};
use crate::{
    kubernetes::paused::State,
    sim::{Balancer, Kind, World},
};

/// The way that a request takes: through one target to one pod, or to the instance itself.
#[derive(Clone)]
pub(super) struct Path {
    pub target: Key,
    pub via: String,
    pub pod: Option<usize>,
    /// Of a request that the pod drops.
    pub cause: Cause,
}

/// The requests that took one path at one rate.
pub(super) struct Flight {
    pub path: Path,
    pub from: f64,
    pub until: f64,
    pub a_second: f64,
}

impl Flight {
    /// How many are still waiting for their answer.
    pub(super) fn under_way(&self, now: f64) -> f64 {
        let sent_for = self.until - self.from.max(now - SLOW);
        self.a_second * SLOW_SHARE * sent_for.max(0.0)
    }
}

impl Path {
    /// `None` while an answer can still come back.
    pub(super) fn breakage(&self, balancer: &Balancer, cluster: &State, world: &World) -> Option<Blame> {
        if !runs(world, &self.via) {
            return Some(Blame::on(&self.via, Cause::InstanceEnded));
        }
        if let Some(pod) = self.pod.map(|index| &cluster.pods()[index])
            && (pod.ended.is_some() || !runs(world, &pod.instance))
        {
            return Some(Blame::on(&pod.instance, self.cause));
        }
        // An NLB leaves open connections alone.
        if balancer.kind != Kind::Nlb && !balancer.holds(&balancer.targets[&self.target], world.now) {
            return Some(Blame::on(&self.via, Cause::Cut));
        }
        None
    }
}
