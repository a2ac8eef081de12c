//! A workload's pod as an `ip` target.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{BalancerId, Cover, Target};
use crate::{
    routes::{Coverage, coverage},
    seconds,
    stop_delay::StopDelay,
};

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
    /// It is an NLB's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub settles: bool,
    /// It began to drain between these two times.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub in_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub out_at: Option<Timestamp>,
    /// The latest read which showed that nobody had registered it again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub still_out_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Cover::is_empty")]
    pub cover: Cover,
}

impl PodTarget {
    pub fn new(
        balancer: BalancerId,
        target: Target,
        delay: StopDelay,
        needs: SignedDuration,
        settles: bool,
    ) -> Self {
        Self {
            balancer,
            target,
            delay_seconds: delay.seconds(),
            needs_seconds: needs.as_secs().try_into().unwrap_or(u32::MAX),
            is_out: false,
            is_uncovered: false,
            settles,
            in_at: None,
            out_at: None,
            still_out_at: None,
            cover: Cover::default(),
        }
    }

    pub fn coverage(&self) -> Coverage {
        coverage(StopDelay::of_seconds(self.delay_seconds), self.needs())
    }

    pub fn is_short(&self) -> bool {
        matches!(self.coverage(), Coverage::TooShort { .. })
    }

    pub fn needs(&self) -> SignedDuration {
        seconds(self.needs_seconds)
    }

    /// How long the pod is taken to go on serving.
    pub fn delay(&self) -> SignedDuration {
        seconds(self.delay_seconds.unwrap_or(self.needs_seconds))
    }

    /// How long the load balancer goes on sending it requests once it is draining. The rest of what the pod needs is
    /// the controller's time to take it out.
    pub fn tail(&self) -> SignedDuration {
        if self.settles { (self.needs() - PROMPTLY).max(SignedDuration::ZERO) } else { self.needs() / 2 }
    }

    /// How long after its pod is told to stop it may stay registered.
    pub fn spare(&self) -> SignedDuration {
        self.delay() - self.tail()
    }

    pub(super) fn times(&self) -> impl Iterator<Item = Timestamp> + use<> {
        [self.in_at, self.out_at, self.still_out_at].into_iter().flatten()
    }
}
