//! What a record warns of. It keeps each as a value for programs, and as a line for people.

use serde::{Deserialize, Serialize};

use super::{BalancerId, Reason};
use crate::{
    marks::LEAVING_TAINT,
    scaling::MAX_DRAIN_TAG,
    verdict::{Gap, Risk},
};

/// A pod is named as `namespace/name`. A record stores each by its name, so no variant is ever renamed.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum Warning {
    #[error("pod {pod} is not waited for, since {why}")]
    NotAwaited { pod: String, why: String },
    #[error("pod {pod} was created after eviction began, and is not waited for")]
    CameBack { pod: String },
    #[error(
        "pod {pod} has an address of its own and tolerates the taint {LEAVING_TAINT}, so it is not retired; reap removes it once the instance has gone"
    )]
    NotRetired { pod: String },
    #[error(
        "pod {pod} has {grace} s of grace, more than half the drain's time; to be sure of it all, set MaxDrainSeconds or the Auto Scaling group's tag {MAX_DRAIN_TAG} to {needs} or more"
    )]
    LongGrace { pod: String, grace: u32, needs: i64 },
    #[error("it is still registered with {0}, since no controller took it out")]
    StillRegistered(BalancerId),
    #[error(
        "no Service or host port explains {0}, so every pod that it may lead to is evicted while it holds the node"
    )]
    Unexplained(BalancerId),
    #[error("an earlier hold on it was cut short: {0}")]
    EarlierHold(Reason),
    #[error(
        "Cluster Autoscaler gave the node up after {0} s of our last hold, so this one ends sooner; keep GateAutoscalerHoldSeconds under its --max-pod-eviction-time"
    )]
    GaveUp(i64),
    #[error("more pods or load balancers had warnings than are named here")]
    More { at_risk: bool },
    #[error("{0}")]
    Surge(String),
    #[error("{0}")]
    Other(String),

    /// Only the judge finds these two.
    #[error(transparent)]
    #[serde(untagged)]
    Risk(Risk),
    #[error(transparent)]
    #[serde(untagged)]
    Gap(Gap),
}

impl Warning {
    pub(super) fn rules_out_clean(&self) -> bool {
        matches!(self, Self::Risk(_) | Self::Gap(_) | Self::More { at_risk: true })
    }

    /// Whether a hundred pods or load balancers could each earn one.
    pub(super) fn is_one_of_many(&self) -> bool {
        !matches!(self, Self::EarlierHold(_) | Self::More { .. } | Self::Other(_))
    }
}
