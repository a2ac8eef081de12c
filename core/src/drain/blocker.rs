//! What a departure waits for.

use jiff::Timestamp;

use super::{Api, BalancerId, Failure, Refusal};
use crate::node::PodId;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Blocker<'a> {
    #[error("the {api} are yet to be listed{}", because(*.failure))]
    Unlisted { api: Api, failure: Option<&'a Failure> },
    #[error("{balancer} is yet to be read{}", because(*.failure))]
    Unread { balancer: &'a BalancerId, failure: Option<&'a Failure> },
    #[error("{0} has no other healthy target")]
    LastHealthy(&'a BalancerId),
    #[error("it is still registered with {balancer}{}", because(*.failure))]
    Registered { balancer: &'a BalancerId, failure: Option<&'a Failure> },
    #[error("something keeps registering it with {0} again")]
    KeepsReturning(&'a BalancerId),
    #[error("it is leaving {balancer}, due at {due:.0}{}", because(*.failure))]
    Leaving { balancer: &'a BalancerId, due: Timestamp, failure: Option<&'a Failure> },
    #[error("an unreadable record may have listed an NLB group, which settles at {0:.0}")]
    Blind(Timestamp),
    #[error("the cluster has yet to answer{}", because(*.0))]
    Cluster(Option<&'a Failure>),
    #[error("its Node is yet to be {0}")]
    Node(&'static str),
    #[error("pod {0} is yet to go")]
    Pod(&'a PodId),
    #[error("pod {0} cannot be evicted: {1}")]
    Refused(&'a PodId, &'a Refusal),
    #[error("its volumes are yet to detach")]
    Volumes,
}

fn because(failure: Option<&Failure>) -> String {
    failure.map(|failure| format!(": {failure}")).unwrap_or_default()
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Budgets(names) => match names.as_slice() {
                [] => f.write_str("a disruption budget forbids it"),
                [name] => write!(f, "the budget {name} forbids it"),
                names => write!(f, "it is under more than one budget ({})", names.join(", ")),
            },
            Self::NamespaceTerminating => f.write_str("its namespace is being deleted"),
        }
    }
}
