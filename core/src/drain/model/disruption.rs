//! PodDisruptionBudgets. Only the API server enforces them: we read them to name them, and for `plan`.

use std::fmt;

use crate::node::{Labels, Pod};

/// One term of a label selector.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Requirement {
    In(String, Vec<String>),
    NotIn(String, Vec<String>),
    Exists(String),
    DoesNotExist(String),
}

impl Requirement {
    fn holds(&self, labels: &Labels) -> bool {
        match self {
            Self::In(key, values) => labels.get(key).is_some_and(|value| values.contains(value)),
            Self::NotIn(key, values) => labels.get(key).is_none_or(|value| !values.contains(value)),
            Self::Exists(key) => labels.contains_key(key),
            Self::DoesNotExist(key) => !labels.contains_key(key),
        }
    }
}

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
        self.namespace == pod.id.namespace && self.selector.iter().all(|term| term.holds(&pod.labels))
    }
}

impl fmt::Display for DisruptionBudget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}
