//! PodDisruptionBudgets. The API server enforces them on evictions. We read them to name them, and to take turns.

use std::fmt;

use crate::{node::Pod, selector::Requirement};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct DisruptionBudget {
    pub namespace: String,
    pub name: String,
    pub selector: Vec<Requirement>,
    pub allows_disruption: bool,
    /// Its policy is `AlwaysAllow`, or it has all the healthy pods that it wants.
    pub lets_unready_go: bool,
    /// How many disruptions it allows now, and with every pod healthy.
    pub room: u32,
    pub most_room: u32,
}

impl DisruptionBudget {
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
