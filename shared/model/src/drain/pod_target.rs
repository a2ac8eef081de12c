//! A workload's pod as an `ip` target.

use jiff::SignedDuration;
use serde::{Deserialize, Serialize};

use super::{BalancerId, Target};
use crate::seconds;

/// An NLB needs all of its settle time from the deregistration on, so only a prompt one is in time.
const PROMPTLY: SignedDuration = seconds(2);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodTarget {
    pub balancer: BalancerId,
    pub target: Target,
    /// How long the pod goes on serving once it is told to stop. `None` for a preStop that we cannot read.
    pub delay_seconds: Option<u32>,
    pub needs_seconds: u32,
    /// It has begun to drain, or its address is another pod's now.
    #[serde(default)]
    pub is_out: bool,
    /// By the last read, it was registered and no target that stays was healthy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_uncovered: bool,
}

impl PodTarget {
    pub fn is_short(&self) -> bool {
        self.delay_seconds.is_some_and(|it| it < self.needs_seconds)
    }

    /// How long after its pod is told to stop it may stay registered. The rest of the delay is for the load balancer.
    pub fn spare(&self, settles: bool) -> SignedDuration {
        let needs = seconds(self.needs_seconds);
        self.delay() - needs + if settles { PROMPTLY } else { needs / 2 }
    }

    /// How long the pod is taken to go on serving.
    pub fn delay(&self) -> SignedDuration {
        seconds(self.delay_seconds.unwrap_or(self.needs_seconds))
    }
}
