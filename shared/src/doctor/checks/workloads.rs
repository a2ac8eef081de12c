//! The checks on pods. A workload's pods are alike and are mended together, so they make one finding.

use std::{cmp::Reverse, collections::BTreeMap, fmt};

use jiff::SignedDuration;
use offramp_model::{
    finding::Finding,
    node::{Pod, PodKind, PodState},
    scaling::MAX_DRAIN_TAG,
    text::clip,
};
use serde_json::{Value, json};

use super::{balanced_pod, examples};

const PRE_STOP_SECONDS: u32 = 20;

/// What an operator edits to change a pod.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Workload {
    namespace: String,
    /// In lower case. `None` for a pod that has no controller.
    kind: Option<String>,
    name: String,
}

impl Workload {
    /// `controller` is the kind and the name of the pod's controlling owner.
    pub fn of(pod: &Pod, controller: Option<(&str, &str)>) -> Self {
        let namespace = pod.id.namespace.clone();
        let Some((kind, name)) = controller else {
            return Self { namespace, kind: None, name: pod.id.name.clone() };
        };
        // A Deployment names each of its ReplicaSets for itself and for this label.
        let hash = pod.labels.get("pod-template-hash").filter(|_| kind == "ReplicaSet");
        let deployment = hash.and_then(|hash| name.strip_suffix(hash.as_str())?.strip_suffix('-'));
        let (kind, name) = deployment.map_or((kind, name), |name| ("Deployment", name));
        Self { namespace, kind: Some(clip(kind).to_lowercase()), name: clip(name) }
    }

    /// A command that adds the delay, and the time for it. An owner's name can be any text, so only a plain one
    /// goes into a command.
    pub(super) fn pre_stop_patch(
        &self,
        pod: &Pod,
        containers: &[String],
        hook: &Value,
        seconds: u32,
    ) -> Option<String> {
        let Self { namespace, kind, name } = self;
        let kind =
            kind.as_deref().filter(|kind| matches!(*kind, "deployment" | "statefulset" | "daemonset"))?;
        let is_plain = |text: &String| {
            !text.starts_with('-')
                && text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '.'))
        };
        let delayed = |name| json!({"name": name, "lifecycle": {"preStop": hook}});
        let patch = json!({"spec": {"template": {"spec": {
            "containers": Vec::from_iter(containers.iter().map(delayed)),
            "terminationGracePeriodSeconds": pod.grace_seconds.saturating_add(seconds),
        }}}});
        ([namespace, name].into_iter().chain(containers).all(is_plain))
            .then(|| format!("kubectl -n {namespace} patch {kind} {name} -p '{patch}'"))
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Some(kind) => write!(f, "{}/{kind}/{}", self.namespace, self.name),
            None => write!(f, "{}/{}", self.namespace, self.name),
        }
    }
}

/// Takes pods one at a time, so that memory follows the number of workloads.
#[derive(Debug, Default)]
pub struct PodSurvey {
    /// By check and workload: the first pod's finding, and how many pods have it.
    found: BTreeMap<&'static str, BTreeMap<Workload, (Finding, usize)>>,
}

impl PodSurvey {
    /// For a pod that a load balancer sends traffic to.
    pub fn check_pre_stop(&mut self, pod: &Pod, workload: &Workload, containers: &[String]) {
        if let Some(finding) = balanced_pod(pod).filter(|_| pod.state == PodState::Live) {
            let hook = json!({"sleep": {"seconds": PRE_STOP_SECONDS}});
            let fix =
                workload.pre_stop_patch(pod, containers, &hook, PRE_STOP_SECONDS).unwrap_or(finding.fix);
            self.add(workload, Finding { fix, ..finding });
        }
    }

    /// `deadline` is that of a drain of the pod's node, which keeps at most half of it for a pod's grace.
    pub fn check_grace(&mut self, pod: &Pod, workload: &Workload, deadline: SignedDuration) {
        let (grace, deadline) = (pod.grace().as_secs(), deadline.as_secs());
        let enough = grace * 2;
        if pod.state == PodState::Live && pod.kind != PodKind::Mirror && enough > deadline {
            let detail = format!(
                "its grace period of {grace} s is more than half of the drain's {deadline} s, so a slow drain can cut it short"
            );
            let fix = format!(
                "raise MaxDrainSeconds to {enough}, or tag its Auto Scaling group {MAX_DRAIN_TAG}={enough}"
            );
            self.add(workload, Finding::problem("long-grace", workload, detail, fix).note());
        }
    }

    pub fn add(&mut self, workload: &Workload, finding: Finding) {
        self.found.entry(finding.check).or_default().entry(workload.clone()).or_insert((finding, 0)).1 += 1;
    }

    /// For each check, the workloads with the most pods, and a count of them all.
    pub fn findings(self) -> Vec<Finding> {
        let mut findings = Vec::new();
        for workloads in self.found.into_values() {
            let pods: usize = workloads.values().map(|(_, pods)| pods).sum();
            let total = format!("{pods} pods in {} workloads have this finding", workloads.len());
            let mut workloads = Vec::from_iter(workloads);
            workloads.sort_by_key(|(_, (_, pods))| Reverse(*pods));
            let alike = Vec::from_iter(workloads.into_iter().map(|(workload, (finding, pods))| {
                let detail =
                    if pods > 1 { format!("{} ({pods} pods)", finding.detail) } else { finding.detail };
                Finding { subject: workload.to_string(), detail, ..finding }
            }));
            findings.extend(examples(&alike, total));
        }
        findings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_known_kind_with_a_plain_name_gets_a_command() {
        let pod = Pod { labels: [("pod-template-hash".into(), "5d8f".into())].into(), ..Pod::default() };
        for (controller, command) in [
            (Some(("ReplicaSet", "web-5d8f")), Some("patch deployment web ")),
            (Some(("StatefulSet", "db")), Some("patch statefulset db ")),
            (Some(("ReplicaSet", "web")), None),
            (Some(("StatefulSet", "db; reboot")), None),
            (Some(("StatefulSet", "--all")), None),
            (None, None),
        ] {
            let patch = Workload::of(&pod, controller).pre_stop_patch(&pod, &["web".into()], &json!({}), 20);
            assert_eq!(patch.is_some(), command.is_some(), "{controller:?}");
            assert!(patch.zip(command).is_none_or(|(patch, command)| patch.contains(command)));
        }
    }
}
