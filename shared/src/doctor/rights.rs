//! What each function asks of the cluster.

use offramp_model::token::GATE_WEBHOOK;

use crate::cluster::Permission;

/// What no drain can do without.
pub(crate) const TO_DRAIN: [Permission; 10] = [
    ("get", "", "nodes"),
    ("list", "", "nodes"),
    ("patch", "", "nodes"),
    ("list", "", "pods"),
    ("delete", "", "pods"),
    ("create", "", "pods/eviction"),
    ("get", "", "persistentvolumeclaims"),
    ("list", "", "services"),
    ("list", "policy", "poddisruptionbudgets"),
    ("list", "storage.k8s.io", "volumeattachments"),
];

/// A drain goes on without these.
const TO_DRAIN_WELL: [Permission; 6] = [
    ("list", "", "namespaces"),
    ("patch", "policy", "poddisruptionbudgets/status"),
    ("create", "", "events"),
    ("list", "networking.k8s.io", "ingresses"),
    ("list", "gateway.networking.k8s.io", "httproutes"),
    ("list", "elbv2.k8s.aws", "targetgroupbindings"),
];
/// Granted for the gate's configuration alone.
const TO_SEE_THE_WEBHOOK: Permission =
    ("get", "admissionregistration.k8s.io", "validatingwebhookconfigurations");
const TO_REAP: [Permission; 6] = [
    ("get", "", "nodes"),
    ("list", "", "nodes"),
    ("patch", "", "nodes"),
    ("delete", "", "nodes"),
    ("list", "", "pods"),
    ("delete", "", "pods"),
];
const TO_AUDIT: [Permission; 2] = [("list", "", "nodes"), ("list", "crd.k8s.amazonaws.com", "eniconfigs")];

/// A right, and the namespace and name of the one object that it is for, if it is not for all.
pub(super) type Scoped = (Permission, Option<(&'static str, &'static str)>);

/// A function, as one who needs rights.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Job {
    Drain,
    Sweep,
    Reap,
    Audit,
}

impl Job {
    pub const ALL: &[Self] = &[Self::Drain, Self::Sweep, Self::Reap, Self::Audit];

    /// With what a namespace's Role grants it.
    pub(super) fn scoped_permissions(self) -> impl Iterator<Item = Scoped> {
        let cni = (self == Self::Audit)
            .then_some((("get", "apps", "daemonsets"), Some(("kube-system", "aws-node"))));
        let scoped =
            |permission| (permission, (permission == TO_SEE_THE_WEBHOOK).then_some(("", GATE_WEBHOOK)));
        self.permissions().into_iter().map(scoped).chain(cni)
    }

    /// Exactly what its ClusterRole in `deploy/rbac.yaml` grants.
    pub fn permissions(self) -> Vec<Permission> {
        match self {
            Self::Drain => [&TO_DRAIN[..], &TO_DRAIN_WELL, &[TO_SEE_THE_WEBHOOK]].concat(),
            Self::Sweep => Vec::new(),
            Self::Reap => TO_REAP.into(),
            Self::Audit => TO_AUDIT.into(),
        }
    }
}
