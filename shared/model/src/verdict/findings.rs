//! What the judge can find. A record stores each by its name, so no variant is ever renamed.

use serde::{Deserialize, Serialize};

use crate::drain::BalancerId;

/// A route that was seen not to close in time, or that cannot. A pod or a Service is named as `namespace/name`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum Risk {
    /// `first`: the node could not leave that load balancer while the pod ran.
    #[error("pod {pod} was stopped or evicted before the node left its load balancers{}", which(.balancer, *.first))]
    StoppedEarly { pod: String, balancer: Option<String>, first: bool },
    #[error("the gate let go while {balancer} could still send requests to pod {pod}")]
    LetGoEarly { pod: String, balancer: BalancerId },
    #[error("pod {pod} is a target of {balancer}, and needs a stop delay of {needs} s but has {has} s")]
    ShortDelay { pod: String, balancer: BalancerId, has: u32, needs: u32 },
    #[error("pod {pod} was a target of {balancer}, and was gone before the {needs} s that it needed")]
    ShortLife { pod: String, balancer: BalancerId, needs: u32 },
    #[error("pod {pod} was still registered with {balancer} too late for its stop delay")]
    DrainedLate { pod: String, balancer: BalancerId },
    #[error(
        "pod {pod} gets requests through the Service {service}, and needs a stop delay of {needs} s but has {has} s"
    )]
    ForwardedShortDelay { pod: String, service: String, has: u32, needs: u32 },
    #[error(
        "pod {pod} got requests through the Service {service}, and was gone before the {needs} s that it needed"
    )]
    ForwardedShortLife { pod: String, service: String, needs: u32 },
    #[error(
        "pod {pod} gets requests through {route}, and ends with the instance, since nothing stops it first"
    )]
    EndsWithInstance { pod: String, route: String },

    #[error("{0} was left with no other healthy target")]
    LastTarget(BalancerId),
    #[error("{balancer} does not cross zones, and was left with no healthy target in {zone}")]
    LastInZone { balancer: BalancerId, zone: String },
    #[error("the Service {0} was left with no other Ready pod")]
    LastPod(String),
    #[error("the instance may have ended while {0} could still send it requests")]
    EndedEarly(BalancerId),
    #[error("the Classic ELB {0} has connection draining off, so it cuts requests")]
    NoDraining(BalancerId),
    /// Only 0.3.0 stored it.
    #[error("it was registered with {0} again after its pods had begun to stop")]
    Returned(BalancerId),
}

impl Risk {
    /// As a plan says it.
    pub fn forecast(&self) -> String {
        match self {
            Self::LastTarget(_) | Self::LastInZone { .. } | Self::LastPod(_) => {
                self.to_string().replace("was left", "would be left")
            }
            _ => self.to_string(),
        }
    }
}

fn which(balancer: &Option<String>, first: bool) -> String {
    match balancer {
        Some(name) if first => format!(", since it could not leave {name} before that"),
        Some(name) => format!(", and {name} could still send it requests"),
        None => String::new(),
    }
}

/// What we could not see, and what would let us see it next time.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum Gap {
    #[error(
        "another tool cordoned or tainted the node before Offramp first listed its pods, and may have evicted some in traffic; the gate would make it wait"
    )]
    EvictedBeforeListing,
    #[error(
        "{0} has a pod that is newer than the node's cordon or taint, so an eviction may have got past the gate; see whether the gate was down"
    )]
    Newcomer(String),
    #[error(
        "a pod may have got past the gate, and gone before the node's pods were first listed; the Services' pods could not be listed to rule that out"
    )]
    SeenLate,
    #[error(
        "an earlier invocation stored no list of pods, and may have stopped some that were still serving; see whether the table was down"
    )]
    PodsUnlisted,
    #[error(
        "Offramp could not learn whether the instance had pods; see whether the cluster and EC2 answer it"
    )]
    ClusterUnread,
    #[error(
        "the instance is tagged for the cluster {0:?}, so it may have had pods; set ClusterName, and Offramp evicts them"
    )]
    UnnamedCluster(String),
    #[error(
        "Offramp may not read {0}, so its pods may have had routes that it could not see; run `offramp doctor`"
    )]
    Unreadable(String),
    #[error("not every load balancer was searched and seen to be left")]
    SearchUnfinished,
    #[error(
        "nothing shows that the instance ran until its traffic had moved; see whether it was terminated, or EC2 did not answer"
    )]
    LifeUnseen,
    #[error("it may have left {0} unseen, and there was no time for that to settle")]
    LeftUnseen(BalancerId),

    #[error(
        "pod {pod} stopped while a load balancer or a Service that may have led to it had yet to be read"
    )]
    Unwatched { pod: String },
    #[error(
        "pod {pod} came after eviction began, and may have been serving as the node went; it tolerates the cordon"
    )]
    Latecomer { pod: String },
    #[error(
        "Offramp stopped watching before pod {pod} was evicted, so it cannot say whether requests were lost"
    )]
    NotSeenOut { pod: String },
    #[error("nothing shows that pod {pod} ran until {balancer} had stopped sending it requests")]
    StopUnseen { pod: String, balancer: BalancerId },
    #[error(
        "pod {pod} has a preStop that Offramp does not understand; if it goes on serving for {needs} s, say so with the annotation offramp/stop-delay-seconds"
    )]
    UnknownPreStop { pod: String, needs: u32 },
    #[error(
        "Offramp did not get to look at pod {pod} as its stop delay ended, so it cannot say that the pod lasted"
    )]
    DelayUnseen { pod: String },
    #[error("pod {pod} was not seen to drain from {balancer} in time for its stop delay, and to stay out")]
    DrainingUnseen { pod: String, balancer: BalancerId },
    #[error("nothing shows that {0} had something else serving as the node left it")]
    CoverUnseen(String),

    #[error(
        "the node was put back in {0}, which had nothing else, and its pod there may be evicted in traffic"
    )]
    PutBack(BalancerId),
    #[error("an earlier release began this drain and warned of something, which may have been a loss")]
    EarlierWarning,
    /// Only 0.3.0 stored it.
    #[error("an earlier invocation may have evicted pods before the node left {0}")]
    EvictedUnlisted(BalancerId),
}
