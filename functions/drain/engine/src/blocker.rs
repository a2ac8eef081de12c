//! What a departure waits for, in words for the operator.

use jiff::Timestamp;
use offramp_model::{
    drain::{Api, BalancerId, MOST_REMARKS},
    marks::Mark,
};

use crate::action::Failure;

/// A pod or a budget is named as `namespace/name`.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Blocker {
    #[error("the gate's hold on it is yet to be confirmed{}", because(.0))]
    Hold(Option<Failure>),
    #[error("the {api} are yet to be listed{}", because(.failure))]
    Unlisted { api: Api, failure: Option<Failure> },
    #[error("{balancer} is yet to be read{}", because(.failure))]
    Unread { balancer: BalancerId, failure: Option<Failure> },
    #[error("{balancer} has no other healthy target{}", suffix("; waiting for one until", *.until))]
    LastHealthy { balancer: BalancerId, until: Option<Timestamp> },
    #[error("a replacement is on its way in {balancer}; waiting for it until {until:.0}")]
    Replacement { balancer: BalancerId, until: Timestamp },
    #[error(
        "it waits for its turn: the budget {0} has no room for the pods that its load balancers reach through it"
    )]
    Turn(String),
    #[error("it is yet to be known whether it must wait for its turn{}", because(.0))]
    TurnUnknown(Option<Failure>),
    #[error("pod {pod} is stopping, and is yet to be seen draining from {balancer}{}", because(.failure))]
    PodTarget { pod: String, balancer: BalancerId, failure: Option<Failure> },
    #[error("pod {pod} is the last that serves {pool}{}", if *.is_coming { ", and waits for a replacement that is on its way" } else { "" })]
    LastPod { pod: String, pool: String, is_coming: bool },
    #[error("pod {pod} is not evicted yet: {why}")]
    Kept { pod: String, why: &'static str },
    #[error("its pods' entries in their PodDisruptionBudgets are yet to be written{}", because(.0))]
    Entries(Option<Failure>),
    #[error("the gate has let go; pod {0} may get requests as it stops, and is yet to be seen out")]
    Watching(String),
    #[error("it is still registered with {balancer}{}", because(.failure))]
    Registered { balancer: BalancerId, failure: Option<Failure> },
    #[error("something keeps registering it with {0} again")]
    KeepsReturning(BalancerId),
    #[error("it is leaving {balancer}, due at {due:.0}{}", because(.failure))]
    Leaving { balancer: BalancerId, due: Timestamp, failure: Option<Failure> },
    #[error("it may have left an NLB group unseen, which settles at {0:.0}")]
    Settling(Timestamp),
    #[error("EC2 has yet to show which VPC and cluster it is in{}", because(.0))]
    Unplaced(Option<Failure>),
    #[error("the cluster has yet to answer{}", because(.0))]
    Cluster(Option<Failure>),
    #[error("its Node is yet to be {}{}", participle(*.mark), because(.failure))]
    Unmarked { mark: Mark, failure: Option<Failure> },
    #[error("pod {pod} is yet to go{}", because(.failure))]
    Pod { pod: String, failure: Option<Failure> },
    #[error("pod {pod} cannot be evicted: {why}{}", suffix("; it will be deleted at", *.delete_at))]
    Refused { pod: String, why: String, delete_at: Option<Timestamp> },
    #[error("pod {pod} is the last that serves; waiting for its replacement until {until:.0}")]
    Surge { pod: String, until: Timestamp },
    #[error("it is yet to be settled whether the replacement of pod {pod} starts first{}", because(.failure))]
    SurgeUnsettled { pod: String, failure: Option<Failure> },
    #[error("its volumes are yet to detach")]
    Volumes,
    #[error("a heartbeat has yet to show that the instance is still there{}", because(.0))]
    Heartbeat(Option<Failure>),
    #[error("a look has yet to show {0}")]
    Look(&'static str),
    #[error("and {0} more")]
    More(usize),
}

impl Blocker {
    /// The first few of `count`, and a line for the rest. Each kind is cut short apart, so that 3,000 target groups
    /// cannot hide one PodDisruptionBudget.
    pub(crate) fn first_of(blockers: impl Iterator<Item = Self>, count: usize) -> Vec<Self> {
        let mut first: Vec<Self> = blockers.take(MOST_REMARKS).collect();
        if count > first.len() {
            first.push(Self::More(count - first.len()));
        }
        first
    }
}

fn because(failure: &Option<Failure>) -> String {
    failure.as_ref().map(|failure| format!(": {failure}")).unwrap_or_default()
}

fn suffix(words: &str, time: Option<Timestamp>) -> String {
    time.map(|time| format!("{words} {time:.0}")).unwrap_or_default()
}

fn participle(mark: Mark) -> &'static str {
    match mark {
        Mark::Cordon => "cordoned",
        Mark::Exclude => "labelled",
        Mark::Taint => "tainted",
    }
}
