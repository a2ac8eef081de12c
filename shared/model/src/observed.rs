//! What observe mode would have done about a departure. It is no record of one: nothing was drained.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    drain::{
        Hold, Notice, Plan,
        stored::{self, Unreadable},
    },
    ids::InstanceId,
};

/// Both what is stored and what `--json` prints, so it only gains fields.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Observed {
    pub instance: InstanceId,
    pub node: Option<String>,
    pub trigger: String,
    pub at: Timestamp,
    pub balancers: Vec<ObservedBalancer>,
    /// Without those that would have stayed.
    pub pods: Vec<ObservedPod>,
    pub estimated_seconds: i64,
    pub warnings: Vec<String>,
    /// What could not be read. If there is any, the rest is partial.
    pub failures: Vec<String>,
    /// The gate would have held the node. It makes no plan, so the lists and the estimate are empty.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub by_gate: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObservedBalancer {
    pub name: String,
    pub wait_seconds: i64,
    pub last_healthy: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObservedPod {
    pub name: String,
    pub action: String,
    pub blocking_budgets: Vec<String>,
    /// Those that have it as an `ip` target.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub target_groups: Vec<String>,
}

impl Observed {
    pub const FORMAT: u32 = 1;

    /// From the earliest notice for the plan's instance, if there is one.
    pub fn new(plan: &Plan, notices: &[Notice]) -> Option<Self> {
        let notice = notices.iter().filter(|it| it.instance == plan.instance).min_by_key(|it| it.at)?;
        let balancers = plan.balancers.iter().map(|it| ObservedBalancer {
            name: it.name.clone(),
            wait_seconds: it.wait_seconds,
            last_healthy: it.last_healthy,
        });
        let pods = plan.pods.iter().filter(|it| it.action != "stay").map(|it| ObservedPod {
            name: it.name.clone(),
            action: it.action.into(),
            blocking_budgets: it.blocking_budgets.clone(),
            target_groups: (plan.pod_targets.iter().filter(|(pod, _)| *pod == it.name))
                .map(|(_, target)| target.balancer.name().into())
                .collect(),
        });
        Some(Self {
            instance: plan.instance.clone(),
            node: plan.node.clone(),
            trigger: notice.trigger().to_string(),
            at: notice.at,
            balancers: balancers.collect(),
            pods: pods.collect(),
            estimated_seconds: plan.estimated_seconds,
            warnings: plan.warnings.clone(),
            failures: plan.failures.clone(),
            by_gate: false,
        })
    }

    /// For a hold that the gate would have stored.
    pub fn of_hold(hold: &Hold) -> Option<Self> {
        let notice = hold.notice()?;
        Some(Self {
            instance: hold.instance().clone(),
            node: Some(hold.node().to_owned()),
            trigger: notice.trigger().to_string(),
            at: notice.at,
            balancers: Vec::new(),
            pods: Vec::new(),
            estimated_seconds: 0,
            warnings: Vec::new(),
            failures: Vec::new(),
            by_gate: true,
        })
    }

    /// Each of the gate's processes sees a node's evictions, so they all write to one key for the node and the day.
    pub fn key(&self) -> String {
        if self.by_gate {
            format!("{}#gate#{}", self.at.strftime("%F"), self.instance)
        } else {
            format!("{:.3}#{}", self.at, self.instance)
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        stored::encode(self)
    }

    pub fn decode(format: u32, body: &[u8]) -> Result<Self, Unreadable> {
        if format == Self::FORMAT { stored::decode(format, body) } else { Err(Unreadable::Format(format)) }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Never edit this file: it is what a released version wrote.
    const FORMAT_1: &str = include_str!("../fixtures/observed-format-1.json");

    #[test]
    fn opens_format_1_whole_and_no_other() {
        let sample: Value = serde_json::from_str(FORMAT_1).unwrap();
        assert_eq!(json!(Observed::decode(1, &stored::encode(&sample)).unwrap()), sample);
        assert!(
            Observed::decode(2, &stored::encode(&sample)).is_err() && Observed::decode(1, b"junk").is_err()
        );
    }
}
