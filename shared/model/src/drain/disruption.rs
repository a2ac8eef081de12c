//! PodDisruptionBudgets. The API server enforces them on evictions. We read them to name them, and to take turns.

use std::{collections::BTreeMap, fmt};

use jiff::Timestamp;

use crate::{node::Pod, selector::Requirement};

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct BudgetId {
    pub namespace: String,
    pub name: String,
}

impl fmt::Display for BudgetId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct DisruptionBudget {
    pub namespace: String,
    pub name: String,
    pub selector: Vec<Requirement>,
    pub allows_disruption: bool,
    /// It has `maxUnavailable: 0` or `minAvailable: 100%`, by which its owner asks that no pod is ever evicted.
    pub forbids_all: bool,
    /// Its policy is `AlwaysAllow`, or it has all the healthy pods that it wants.
    pub lets_unready_go: bool,
    /// How many disruptions it allows now, and with every pod healthy.
    pub room: u32,
    pub most_room: u32,
    /// The pods that it counts as gone though they still run, by name, each with the time of its entry.
    pub disrupted: BTreeMap<String, Timestamp>,
}

impl DisruptionBudget {
    pub fn id(&self) -> BudgetId {
        BudgetId { namespace: self.namespace.clone(), name: self.name.clone() }
    }
    pub fn covers(&self, pod: &Pod) -> bool {
        self.namespace == pod.id.namespace
            && self.selector.iter().all(|term| term.is_met_by(&pod.id.name, &pod.labels))
    }
}

impl fmt::Display for DisruptionBudget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}
