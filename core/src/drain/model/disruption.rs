//! PodDisruptionBudgets. Only the API server enforces them: we read them to name them, and for `plan`.

use std::fmt;

use crate::{node::Pod, selector::Requirement};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DisruptionBudget {
    pub namespace: String,
    pub name: String,
    pub selector: Vec<Requirement>,
    pub allows_disruption: bool,
    /// Its policy is `AlwaysAllow`, or it has all the healthy pods that it wants.
    pub lets_unready_go: bool,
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
