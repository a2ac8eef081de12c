//! What becomes of the requests. It reads the load balancers, the instances and the pods, and no record.
//!
//! Requests are a steady flow, shared out evenly at each hop, so a run has no luck in it. The flows change only
//! when the world does, so there is no step of time: each is counted to the millisecond. The model also makes the
//! load balancers' health checks.

mod behind;
mod flights;
mod front;
mod health;

use std::collections::BTreeMap;

use self::front::Front;
use crate::{kubernetes::paused::State, sim::World, storms::HealthChecks};

/// To each load balancer.
pub const REQUESTS_A_SECOND: f64 = 100.0;
/// This share of the requests takes so many seconds. The others take none.
const SLOW_SHARE: f64 = 0.1;
pub const SLOW: f64 = 5.0;
/// How long kube-proxy goes on choosing a pod that was told to stop.
const PROXY_LAG: f64 = 1.0;
/// How long clients keep the address of a zone that has left DNS.
const DNS_LIFE: f64 = 60.0;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// The target's instance had ended.
    InstanceEnded,
    /// The target stopped draining with the request in flight.
    Cut,
    /// No pod answered behind a `Local` Service or a host port.
    TiedPod,
    /// The pod that is the `ip` target did not answer.
    TargetPod,
    /// The pod that kube-proxy chose for a `Cluster` Service did not answer, or it had none to choose.
    ForwardedPod,
    /// The load balancer had no healthy target.
    NoHealthyTarget,
    /// One zone of a load balancer that does not cross zones had none.
    EmptyZone,
}

/// Why requests fail, and through whom.
#[derive(Debug, Clone, PartialEq)]
pub struct Blame {
    pub cause: Cause,
    /// Where they failed. If nothing was left to serve, the instances that had the last.
    pub instances: Vec<String>,
}

impl Blame {
    fn on(instance: &str, cause: Cause) -> Self {
        Self { cause, instances: vec![instance.into()] }
    }
}

/// A stretch of time in which requests failed for one cause.
#[derive(Debug, Clone)]
pub struct Loss {
    pub from: f64,
    pub until: f64,
    pub balancer: String,
    pub blame: Blame,
    pub requests: f64,
}

/// A target's id and port.
type Key = (String, u16);

pub struct Requests {
    health_checks: HealthChecks,
    fronts: BTreeMap<String, Front>,
    losses: Vec<Loss>,
}

impl Requests {
    pub fn new(health_checks: HealthChecks) -> Self {
        Self { health_checks, fronts: BTreeMap::new(), losses: Vec::new() }
    }

    /// Counts what has failed since the last look. Call it whenever the world changes, and at the time that it gives.
    pub fn look(&mut self, cluster: &State, world: &mut World) -> Option<f64> {
        let mut turning_points = Vec::new();
        for name in Vec::from_iter(world.balancers.keys().cloned()) {
            let front =
                self.fronts.entry(name.clone()).or_insert_with(|| Front::new(&name, self.health_checks));
            let losses = front.look(cluster, world);
            turning_points.extend(front.turning_points(world));
            for loss in losses {
                self.note(loss);
            }
        }
        for pod in cluster.pods() {
            if let Some(stop) = &pod.stop {
                turning_points.push(stop.at + PROXY_LAG);
            }
            turning_points.extend(pod.stops_answering());
        }
        turning_points.into_iter().filter(|at| *at > cluster.now()).reduce(f64::min)
    }

    pub fn losses(&self) -> &[Loss] {
        &self.losses
    }

    pub fn lost(&self) -> f64 {
        self.losses.iter().fold(0.0, |sum, loss| sum + loss.requests)
    }

    /// Whether any were failing at the last look.
    pub fn are_failing(&self) -> bool {
        self.fronts.values().any(Front::is_failing)
    }

    /// The seconds in which the load balancer answered no request at all.
    pub fn dark(&self, balancer: &str) -> f64 {
        self.fronts[balancer].dark()
    }

    fn note(&mut self, loss: Loss) {
        let goes_on = |earlier: &&mut Loss| {
            earlier.until >= loss.from && earlier.balancer == loss.balancer && earlier.blame == loss.blame
        };
        match self.losses.iter_mut().rfind(goes_on) {
            Some(earlier) => {
                earlier.until = loss.until;
                earlier.requests += loss.requests;
            }
            None => self.losses.push(loss),
        }
    }
}
