//! What a departure waits for, in words for the operator.

use jiff::Timestamp;
use offramp_model::{
    drain::{Api, BalancerId, MOST_REMARKS},
    marks::Mark,
    node::PodId,
};

use crate::action::Failure;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Blocker<'a> {
    #[error("the {api} are yet to be listed{}", because(*.failure))]
    Unlisted { api: Api, failure: Option<&'a Failure> },
    #[error("{balancer} is yet to be read{}", because(*.failure))]
    Unread { balancer: &'a BalancerId, failure: Option<&'a Failure> },
    #[error("{balancer} has no other healthy target{}", suffix("; waiting for one until", *.until))]
    LastHealthy { balancer: &'a BalancerId, until: Option<Timestamp> },
    #[error("a replacement is on its way in {balancer}; waiting for it until {until:.0}")]
    Replacement { balancer: &'a BalancerId, until: Timestamp },
    #[error(
        "it waits for its turn: the budget {0} has no room for the pods that its load balancers reach through it"
    )]
    Turn(&'a str),
    #[error("pod {pod} is stopping, and is yet to be seen draining from {balancer}{}", because(*.failure))]
    PodTarget { pod: &'a str, balancer: &'a BalancerId, failure: Option<&'a Failure> },
    #[error("{0} has no healthy target that stays, so its pods are evicted one at a time")]
    Paced(&'a BalancerId),
    #[error("the gate has let go; pod {0} may be an ip target, and is yet to be seen out")]
    Watching(&'a str),
    #[error("it is still registered with {balancer}{}", because(*.failure))]
    Registered { balancer: &'a BalancerId, failure: Option<&'a Failure> },
    #[error("something keeps registering it with {0} again")]
    KeepsReturning(&'a BalancerId),
    #[error("it is leaving {balancer}, due at {due:.0}{}", because(*.failure))]
    Leaving { balancer: &'a BalancerId, due: Timestamp, failure: Option<&'a Failure> },
    #[error("it may have left an NLB group unseen, which settles at {0:.0}")]
    Settling(Timestamp),
    #[error("EC2 has yet to show which VPC and cluster it is in{}", because(*.0))]
    Unplaced(Option<&'a Failure>),
    #[error("the cluster has yet to answer{}", because(*.0))]
    Cluster(Option<&'a Failure>),
    #[error("its Node is yet to be {}{}", participle(*.mark), because(*.failure))]
    Unmarked { mark: Mark, failure: Option<&'a Failure> },
    #[error("pod {pod} is yet to go{}", because(*.failure))]
    Pod { pod: &'a PodId, failure: Option<&'a Failure> },
    #[error("pod {pod} cannot be evicted: {why}{}", suffix("; it will be deleted at", *.delete_at))]
    Refused { pod: &'a PodId, why: String, delete_at: Option<Timestamp> },
    #[error("its volumes are yet to detach")]
    Volumes,
}

impl<'a> Blocker<'a> {
    /// The first few, and a count of the rest. Each kind is cut short apart, so that 3,000 target groups
    /// cannot hide one PodDisruptionBudget.
    pub(crate) fn lines(mut blockers: impl Iterator<Item = Self>) -> Vec<String> {
        let mut lines: Vec<String> = blockers.by_ref().take(MOST_REMARKS).map(|it| it.to_string()).collect();
        lines.extend(Some(blockers.count()).filter(|rest| *rest > 0).map(|rest| format!("and {rest} more")));
        lines
    }
}

fn because(failure: Option<&Failure>) -> String {
    failure.map(|failure| format!(": {failure}")).unwrap_or_default()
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
