//! What an operator edits to change a pod.

use std::fmt;

use crate::{node::Pod, text::clip};

/// Each of these kinds names its ReplicaSets for itself and for this label.
const OWNERS_OF_REPLICA_SETS: [(&str, &str); 2] =
    [("Rollout", "rollouts-pod-template-hash"), ("Deployment", "pod-template-hash")];

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Workload {
    pub namespace: String,
    /// `None` for a pod that has no controller.
    pub kind: Option<String>,
    pub name: String,
}

impl Workload {
    /// `controller` is the kind and the name of the pod's controlling owner.
    pub fn of(pod: &Pod, controller: Option<(&str, &str)>) -> Self {
        let namespace = pod.id.namespace.clone();
        let Some((kind, name)) = controller else {
            return Self { namespace, kind: None, name: pod.id.name.clone() };
        };
        if kind == "ReplicaSet" {
            for (owner, label) in OWNERS_OF_REPLICA_SETS {
                let hash = pod.labels.get(label);
                if let Some(name) = hash.and_then(|hash| name.strip_suffix(hash.as_str())?.strip_suffix('-'))
                {
                    return Self { namespace, kind: Some(owner.into()), name: clip(name) };
                }
            }
        }
        Self { namespace, kind: Some(clip(kind)), name: clip(name) }
    }

    /// Whether Kustomize knows how to merge a patch into it. An owner's name can be any text, and only a plain one
    /// goes into a patch or a file's name.
    pub fn can_be_patched(&self) -> bool {
        let is_plain = |text: &str| {
            text.starts_with(|c: char| c.is_ascii_alphanumeric())
                && text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '.'))
        };
        matches!(self.kind.as_deref(), Some("Deployment" | "StatefulSet" | "DaemonSet"))
            && is_plain(&self.namespace)
            && is_plain(&self.name)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Some(kind) => write!(f, "{}/{}/{}", self.namespace, kind.to_lowercase(), self.name),
            None => write!(f, "{}/{}", self.namespace, self.name),
        }
    }
}

/// A pod, with what only `doctor` asks of it.
#[derive(Debug, Clone)]
pub struct Replica {
    pub pod: Pod,
    pub workload: Workload,
    /// The load balancer controller's.
    pub has_readiness_gate: bool,
    pub always_restarts: bool,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::PodId;

    #[test]
    fn a_replica_set_stands_for_its_owner_and_only_a_known_kind_with_a_plain_name_is_patched() {
        let id = PodId { namespace: "shop".into(), name: "bare".into(), ..PodId::default() };
        let labels = [("pod-template-hash", "5d8f"), ("rollouts-pod-template-hash", "77c")];
        let labels = labels.map(|(key, value)| (key.into(), value.into())).into();
        let pod = Pod { id, labels, ..Pod::default() };
        for (controller, name, is_patched) in [
            (Some(("ReplicaSet", "web-5d8f")), "shop/deployment/web", true),
            (Some(("ReplicaSet", "web-77c")), "shop/rollout/web", false),
            (Some(("ReplicaSet", "web")), "shop/replicaset/web", false),
            (Some(("StatefulSet", "db-5d8f")), "shop/statefulset/db-5d8f", true),
            (Some(("StatefulSet", "db\nkind: Secret")), r"shop/statefulset/db\nkind: Secret", false),
            (Some(("StatefulSet", "..")), "shop/statefulset/..", false),
            (None, "shop/bare", false),
        ] {
            let workload = Workload::of(&pod, controller);
            assert_eq!((workload.to_string().as_str(), workload.can_be_patched()), (name, is_patched));
        }
    }
}
