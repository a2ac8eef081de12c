//! What a drain would do.

use serde::Serialize;

use super::{PodTarget, Stage, Target};
use crate::ids::InstanceId;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Plan {
    pub instance: InstanceId,
    pub node: Option<String>,
    pub balancers: Vec<PlannedBalancer>,
    pub pods: Vec<PlannedPod>,
    /// If no budget blocks, every pod takes its whole grace, and the guard its whole wait.
    pub estimated_seconds: i64,
    pub deadline_seconds: i64,
    pub warnings: Vec<String>,
    /// Why requests would be at risk.
    pub risks: Vec<String>,
    /// What could not be read. If there is any, the plan is partial.
    pub failures: Vec<String>,
    /// What a person should know before agreeing to it: the pods that `kubectl drain` would ask about.
    pub cautions: Vec<String>,
    /// Its pods that are `ip` targets, each with its name.
    #[serde(skip)]
    pub pod_targets: Vec<(String, PodTarget)>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct PlannedBalancer {
    pub name: String,
    pub id: String,
    pub targets: Vec<Target>,
    pub stage: Stage,
    pub wait_seconds: i64,
    pub last_healthy: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct PlannedPod {
    pub name: String,
    /// `evict`, `evict last`, `retire` or `stay`.
    pub action: &'static str,
    pub grace_seconds: u32,
    pub blocking_budgets: Vec<String>,
}
