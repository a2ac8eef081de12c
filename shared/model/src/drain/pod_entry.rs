//! One pod's part in a departure.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{BalancerId, Cover, PodTarget, Target};
use crate::{
    routes::{Coverage, FORWARDED_NEEDS, coverage},
    seconds,
    stop_delay::StopDelay,
};

/// A pod with just the delay that it needs is gone as that ends, so the look that shows it lasting comes this much sooner.
pub const LOOK_EARLY_BY: SignedDuration = seconds(2);

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PodEntry {
    /// `namespace/name`.
    pub name: String,
    pub progress: PodProgress,
    /// When it will be deleted, while its eviction is being refused.
    pub delete_at: Option<Timestamp>,
    /// The load balancer that the node cannot leave until this pod has stopped.
    pub goes_first_for: Option<String>,
    /// Only 0.3.0 and earlier set it: the pod began to stop while a load balancer may still have sent it traffic.
    pub stopped_early: bool,
    pub has_volumes: bool,
    /// It is reached at the node's own address.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_on_host: bool,
    /// Neither we nor the tool that drains the node will stop it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub stays: bool,
    /// It served no request that the departure answers for: it was never Ready, ran to its end, or was stopping already.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_idle: bool,

    /// The load balancers whose only way to it is this node's targets. `None` until that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tied_to: Option<BTreeSet<BalancerId>>,
    /// That list was cut short to fit the item, so any load balancer of the record may be one of them.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_more_ties: bool,
    /// The target groups that have it by its own address.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub targets: Vec<PodTarget>,
    /// The Services through which others forward requests to it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<PodService>,
    /// By when those were known to be all its routes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub searched_at: Option<Timestamp>,

    /// It was told to stop between these two times.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub running_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stopped_at: Option<Timestamp>,
    /// And it ended between these.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub present_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gone_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PodProgress {
    #[default]
    Running,
    Stopping,
    Gone,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodService {
    /// `namespace/name`.
    pub name: String,
    /// How long the pod goes on serving once it is told to stop. `None` for a preStop that we cannot read.
    pub delay_seconds: Option<u32>,
    #[serde(default, skip_serializing_if = "Cover::is_empty")]
    pub cover: Cover,
}

impl PodService {
    pub fn coverage(&self) -> Coverage {
        coverage(StopDelay::of_seconds(self.delay_seconds), FORWARDED_NEEDS)
    }
}

impl PodEntry {
    pub fn target(&self, id: &BalancerId, target: &Target) -> Option<&PodTarget> {
        self.targets.iter().find(|listed| listed.balancer == *id && listed.target == *target)
    }

    pub fn has_stopped(&self) -> bool {
        self.stopped_at.is_some() || self.progress != PodProgress::Running
    }

    /// Its `ip` targets, but for any that was out while the pod still ran: the address's last owner may have left that.
    pub fn live_targets(&self) -> impl Iterator<Item = &PodTarget> {
        self.targets.iter().filter(|target| target.out_at.is_none() || target.out_at > self.running_at)
    }

    /// Whether a request can still be on its way to it after it is told to stop.
    pub fn needs_a_stop_delay(&self) -> bool {
        !self.is_idle && (!self.services.is_empty() || self.live_targets().next().is_some())
    }

    /// From when a view that still shows it proves that it lasted. `None` if no view could change the verdict.
    pub fn look_due(&self) -> Option<Timestamp> {
        let stopped = self.stopped_at?;
        let mut until = None;
        for service in &self.services {
            if service.coverage() == Coverage::Enough {
                until = until.max(Some(stopped + FORWARDED_NEEDS));
            }
        }
        for target in self.live_targets().filter(|target| target.coverage() == Coverage::Enough) {
            let quiet = target.out_at.map(|out| (out + target.tail()).min(stopped + target.delay()));
            until = until.max(quiet).max(Some(stopped + target.needs()));
        }
        if self.is_idle { None } else { Some(until? - LOOK_EARLY_BY) }
    }

    pub fn times(&self) -> impl Iterator<Item = Timestamp> {
        let own = [self.searched_at, self.running_at, self.stopped_at, self.present_at, self.gone_at];
        own.into_iter().flatten().chain(self.targets.iter().flat_map(PodTarget::times))
    }
}
