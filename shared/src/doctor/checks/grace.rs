//! The check on pods' grace periods. A workload's pods are alike and are mended together, so they make one finding.

use std::collections::BTreeMap;

use jiff::SignedDuration;
use offramp_model::{
    finding::Finding,
    node::{PodKind, PodState},
    protection::{Replica, Workload},
    scaling::MAX_DRAIN_TAG,
};

/// Takes pods one at a time, so that memory follows the number of workloads.
#[derive(Debug, Default)]
pub struct LongGraces(BTreeMap<Workload, Finding>);

impl LongGraces {
    /// `deadline` is that of a drain of the pod's node, which keeps at most half of it for a pod's grace.
    pub fn check(&mut self, Replica { pod, workload, .. }: &Replica, deadline: SignedDuration) {
        let (grace, deadline) = (pod.grace().as_secs(), deadline.as_secs());
        let enough = grace * 2;
        if pod.state == PodState::Live && pod.kind != PodKind::Mirror && enough > deadline {
            let detail = format!(
                "its grace period of {grace} s is more than half of the drain's {deadline} s, so a slow drain can cut it short"
            );
            let fix = format!(
                "raise MaxDrainSeconds to {enough}, or tag its Auto Scaling group {MAX_DRAIN_TAG}={enough}"
            );
            self.0
                .entry(workload.clone())
                .or_insert(Finding::problem("long-grace", workload, detail, fix).note());
        }
    }

    pub fn findings(self) -> impl Iterator<Item = Finding> {
        self.0.into_values()
    }
}
