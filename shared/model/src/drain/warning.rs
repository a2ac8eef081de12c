//! What a record warns of. It keeps each as a value for programs, and as a line for people.

use serde::{Deserialize, Serialize};

use super::{BalancerId, Reason};
use crate::{marks::LEAVING_TAINT, scaling::MAX_DRAIN_TAG};

/// A pod is named as `namespace/name`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum Warning {
    /// `first`: the node could not leave that load balancer while the pod ran.
    #[error("pod {pod} was stopped or evicted before the node left its load balancers{}", which(.balancer, *.first))]
    StoppedEarly { pod: String, balancer: Option<String>, first: bool },
    #[error("the gate let go while {balancer} could still send requests to pod {pod}")]
    LetGoEarly { pod: String, balancer: BalancerId },
    #[error("pod {pod} is a target of {balancer}, and needs a stop delay of {needs} s but has {has} s")]
    ShortDelay { pod: String, balancer: BalancerId, has: u32, needs: u32 },
    #[error("pod {pod} was a target of {balancer}, and was not seen to last the {needs} s that it needed")]
    ShortLife { pod: String, balancer: BalancerId, needs: u32 },
    #[error("pod {pod} was not seen to be draining from {balancer} in time for its stop delay")]
    DrainedLate { pod: String, balancer: BalancerId },
    #[error("pod {pod} stopped while a load balancer that may have led to it had yet to be read")]
    Unwatched { pod: String },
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

    #[error("{0} was left with no other healthy target")]
    LastTarget(BalancerId),
    #[error("{balancer} does not cross zones, and was left with no healthy target in {zone}")]
    LastInZone { balancer: BalancerId, zone: String },
    #[error("the instance may have ended while {0} could still send it requests")]
    EndedEarly(BalancerId),
    #[error("it is still registered with {0}, since no controller took it out")]
    StillRegistered(BalancerId),
    #[error("it was registered with {0} again after its pods had begun to stop")]
    Returned(BalancerId),
    #[error("it may have left {0} unseen, and there was no time for that to settle")]
    LeftUnseen(BalancerId),
    #[error("an earlier invocation may have evicted pods before the node left {0}")]
    EvictedUnlisted(BalancerId),
    #[error("no Service or host port explains {0}, so every pod is evicted while it holds the node")]
    Unexplained(BalancerId),
    #[error("the Classic ELB {0} has connection draining off, so it cuts requests")]
    NoDraining(BalancerId),

    #[error(
        "an earlier invocation stored no list of pods, and may have stopped some that were still serving"
    )]
    PodsUnlisted,
    #[error("a pod may have got past the gate, and gone before the node's pods were first listed")]
    SeenLate,
    #[error("an earlier hold on it was cut short: {0}")]
    EarlierHold(Reason),
    #[error(
        "Cluster Autoscaler gave the node up after {0} s of our last hold, so this one ends sooner; keep GateAutoscalerHoldSeconds under its --max-pod-eviction-time"
    )]
    GaveUp(i64),
    #[error("more pods or load balancers had warnings than are named here")]
    More { at_risk: bool },
    #[error("{0}")]
    Other(String),
}

impl Warning {
    /// Whether it rules `clean` out.
    pub fn is_a_risk(&self) -> bool {
        use Warning::*;
        match self {
            StoppedEarly { .. }
            | LetGoEarly { .. }
            | ShortDelay { .. }
            | ShortLife { .. }
            | DrainedLate { .. }
            | Unwatched { .. } => true,
            LastTarget(_) | LastInZone { .. } | EndedEarly(_) | Returned(_) | LeftUnseen(_) => true,
            EvictedUnlisted(_) | PodsUnlisted | SeenLate => true,
            NotAwaited { .. } | CameBack { .. } | NotRetired { .. } | LongGrace { .. } => false,
            StillRegistered(_) | Unexplained(_) | NoDraining(_) | EarlierHold(_) | GaveUp(_) | Other(_) => {
                false
            }
            More { at_risk } => *at_risk,
        }
    }

    /// Whether a hundred pods or load balancers could each earn one.
    pub(super) fn is_one_of_many(&self) -> bool {
        !matches!(
            self,
            Self::PodsUnlisted | Self::SeenLate | Self::EarlierHold(_) | Self::More { .. } | Self::Other(_)
        )
    }
}

fn which(balancer: &Option<String>, first: bool) -> String {
    match balancer {
        Some(name) if first => format!(", since it could not leave {name} before that"),
        Some(name) => format!(", and {name} could still send it requests"),
        None => String::new(),
    }
}
