//! What we read from Kubernetes.

use std::{collections::BTreeMap, fmt, net::IpAddr};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{ids::InstanceId, stop_delay::StopDelays, surge::Release};

pub type Labels = BTreeMap<String, String>;

/// Its value is the time that it was put on.
pub const AUTOSCALERS_TAINT: &str = "ToBeDeletedByClusterAutoscaler";
pub const KARPENTERS_TAINT: &str = "karpenter.sh/disrupted";
/// Kubernetes puts it on a cordoned Node, with the time.
pub const CORDONS_TAINT: &str = "node.kubernetes.io/unschedulable";

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Node {
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub created: Timestamp,
    /// From `spec.providerID`. A name proves nothing.
    pub instance: Option<InstanceId>,
    pub addresses: Vec<IpAddr>,
    pub ready: bool,
    pub cordoned: bool,
    /// It has a deletion timestamp.
    pub deleted: bool,
    pub labels: Labels,
    pub annotations: Labels,
    pub taints: Vec<Taint>,
    pub allocatable_pods: Option<u32>,
}

/// What shows that another party is draining a Node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sign {
    /// By `kubectl drain`, or a managed node group's upgrade.
    Cordon,
    /// Cluster Autoscaler's taint.
    Autoscaler,
    /// A deletion timestamp, while Karpenter's finalizer holds the Node.
    Deletion,
}

impl Sign {
    /// The strongest that the Node has.
    pub fn on(node: &Node) -> Option<Self> {
        let tainted = node.taints.iter().any(|taint| taint.key == AUTOSCALERS_TAINT);
        let signs =
            [(node.deleted, Self::Deletion), (tainted, Self::Autoscaler), (node.cordoned, Self::Cordon)];
        signs.into_iter().find_map(|(shows, sign)| shows.then_some(sign))
    }

    /// When the Node got it, if the Node says.
    pub fn given(self, node: &Node) -> Option<Timestamp> {
        let taint = |key| node.taints.iter().find(|taint| taint.key == key);
        match self {
            Self::Cordon => taint(CORDONS_TAINT)?.time_added,
            Self::Autoscaler => {
                Timestamp::from_second(taint(AUTOSCALERS_TAINT)?.value.as_ref()?.parse().ok()?).ok()
            }
            Self::Deletion => None,
        }
    }

    /// As stored keys and the logs spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cordon => "Cordon",
            Self::Autoscaler => "Autoscaler",
            Self::Deletion => "Deletion",
        }
    }

    /// A cordon or a taint can be taken back.
    pub fn is_final(self) -> bool {
        self == Self::Deletion
    }
}

/// Keeps every field, since a patch replaces a Node's whole list.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Taint {
    pub key: String,
    pub effect: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_added: Option<Timestamp>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Toleration {
    pub key: String,
    pub operator: String,
    pub value: String,
    pub effect: String,
}

/// Names one pod for good: a StatefulSet's next pod has the same name and another UID.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodId {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl fmt::Display for PodId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum PodKind {
    #[default]
    Workload,
    DaemonSet,
    Mirror,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum PodState {
    #[default]
    Live,
    /// It has a deletion timestamp.
    Terminating,
    /// Succeeded or failed.
    Finished,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Pod {
    pub id: PodId,
    pub node: Option<String>,
    pub kind: PodKind,
    pub state: PodState,
    pub created: Timestamp,
    pub grace_seconds: u32,
    /// It has one of the two system priority classes.
    pub critical: bool,
    pub host_network: bool,
    pub addresses: Vec<IpAddr>,
    pub labels: Labels,
    pub tolerations: Vec<Toleration>,
    pub claims: Vec<String>,
    pub ready: bool,
    /// It has yet to start, so no budget counts it.
    pub pending: bool,
    /// The node's ports that lead to it. On the host's network, that is every port that it declares.
    pub host_ports: Vec<u16>,
    /// Nothing will make it again elsewhere.
    pub uncontrolled: bool,
    /// Its controller's UID.
    pub controller: Option<String>,
    /// We have taken it from its ReplicaSet, so that its replacement starts first.
    pub release: Option<Release>,
    /// It has an `emptyDir` volume.
    pub local_data: bool,
    /// An annotation asks Karpenter or Cluster Autoscaler to leave it alone.
    pub do_not_disrupt: bool,
    /// When that ends, if the annotation is a duration.
    pub do_not_disrupt_until: Option<Timestamp>,
    /// Its `restartPolicy` is not `Always`, as a Job's is not.
    pub runs_to_an_end: bool,
    pub stop_delays: StopDelays,
    /// Its deletion timestamp: when its grace period ends.
    pub due: Option<Timestamp>,
}

impl Pod {
    /// The second in which it was told to stop. Its deletion timestamp is the end of its grace.
    pub fn told_to_stop(&self) -> Option<Timestamp> {
        Some(self.due? - self.grace())
    }

    pub fn grace(&self) -> SignedDuration {
        crate::seconds(self.grace_seconds)
    }

    pub fn is_not_to_be_disrupted(&self, now: Timestamp) -> bool {
        self.do_not_disrupt && self.do_not_disrupt_until.is_none_or(|until| now < until)
    }

    pub fn is_evictable(&self) -> bool {
        self.kind == PodKind::Workload && self.state != PodState::Finished
    }

    /// Whether its Services count it as an endpoint.
    pub fn is_serving(&self) -> bool {
        self.ready && self.state == PodState::Live
    }

    /// Whether it tolerates a `NoSchedule` taint with this key and no value.
    pub fn tolerates(&self, key: &str) -> bool {
        self.tolerations.iter().any(|toleration| {
            let any_value = toleration.operator == "Exists";
            matches!(toleration.effect.as_str(), "" | "NoSchedule")
                && (toleration.key == key || (toleration.key.is_empty() && any_value))
                && (any_value || toleration.value.is_empty())
        })
    }

    /// Whether a service mesh takes it for the owner of its addresses.
    pub fn holds_own_address(&self) -> bool {
        self.state == PodState::Live && !self.host_network
    }
}
