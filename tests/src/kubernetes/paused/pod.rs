//! A pod as a test describes it, and what became of it.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::Webhook;

const CRITICAL_PRIORITY: i32 = 2_000_000_000;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Owner {
    /// Its replacement goes to another Node, and is not modelled.
    #[default]
    ReplicaSet,
    /// Makes a copy with `nodeName` set, a second after the pod is asked to stop.
    Pinning,
    /// Makes a copy once the pod has ended, unless the Node has a taint that the pod does not tolerate.
    DaemonSet,
}

#[derive(Debug, Clone, Default)]
pub struct Pod {
    /// Unique in the cluster. A copy is `<app>-copy-<number>`.
    pub name: String,
    pub namespace: &'static str,
    /// Its label `app`, which budgets and Services select.
    pub app: String,
    pub owner: Owner,
    pub grace: u32,
    /// How long it takes to stop, if its grace period allows.
    pub stops_in: u32,
    pub ready: bool,
    pub critical: bool,
    pub host_network: bool,
    pub host_port: Option<u16>,
    pub tolerates_everything: bool,
    /// It has a volume, which detaches this long after the pod has ended.
    pub detaches_in: Option<f64>,
    /// Sees its evictions.
    pub webhook: Option<Webhook>,

    // The stand-in fills in the rest.
    pub instance: String,
    pub address: String,
    pub uid: String,
    pub created: f64,
    pub is_copy: bool,
    pub stop: Option<Stop>,
    pub ended: Option<f64>,
}

/// The first request to stop a pod that the server accepted.
#[derive(Debug, Clone, PartialEq)]
pub struct Stop {
    pub at: f64,
    pub how: How,
    /// The grace period that it was given.
    pub grace: u32,
    /// The load balancers that could still send it traffic, or had some in flight to it.
    pub in_traffic: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum How {
    Evicted,
    Deleted,
    /// Deleted while a budget or a webhook would have refused its eviction.
    Overridden,
}

impl Pod {
    /// A ready pod with the usual 30 s of grace, which stops in 2 s.
    pub fn new(name: &str) -> Self {
        let (name, app) = (name.to_owned(), name.to_owned());
        Self { name, app, namespace: "default", grace: 30, stops_in: 2, ready: true, ..Self::default() }
    }

    /// One that needs all of its grace period.
    pub fn slow(name: &str, grace: u32) -> Self {
        Self { grace, stops_in: grace, ..Self::new(name) }
    }

    pub fn daemon(name: &str) -> Self {
        Self { owner: Owner::DaemonSet, ..Self::new(name) }
    }

    pub fn is_live(&self) -> bool {
        self.stop.is_none() && self.ended.is_none()
    }

    pub(super) fn object(&self, node: &str, origin: Timestamp) -> Value {
        let time = |seconds: f64| (origin + SignedDuration::from_secs(seconds as i64)).to_string();
        let kind = if self.owner == Owner::DaemonSet { "DaemonSet" } else { "ReplicaSet" };
        let owner = json!({"apiVersion": "apps/v1", "kind": kind, "name": self.app, "uid": self.app, "controller": true});
        let mut pod = json!({
            "metadata": {
                "name": self.name, "namespace": self.namespace, "uid": self.uid, "labels": {"app": self.app},
                "creationTimestamp": time(self.created), "ownerReferences": [owner],
            },
            "spec": {"nodeName": node, "terminationGracePeriodSeconds": self.grace, "containers": [{"name": "it"}]},
            "status": {
                "phase": "Running", "podIP": self.address,
                "conditions": [{"type": "Ready", "status": if self.ready { "True" } else { "False" }}],
            },
        });
        if let Some(stop) = &self.stop {
            pod["metadata"]["deletionTimestamp"] = json!(time(stop.at + f64::from(stop.grace)));
            pod["metadata"]["deletionGracePeriodSeconds"] = json!(stop.grace);
        }
        let spec = &mut pod["spec"];
        if self.critical {
            spec["priority"] = json!(CRITICAL_PRIORITY);
        }
        if self.host_network {
            spec["hostNetwork"] = json!(true);
        }
        if let Some(port) = self.host_port {
            let inner = if self.host_network { port } else { 8080 };
            spec["containers"][0]["ports"] = json!([{"containerPort": inner, "hostPort": port}]);
        }
        if self.tolerates_everything {
            spec["tolerations"] = json!([{"operator": "Exists"}]);
        } else if self.owner == Owner::DaemonSet {
            spec["tolerations"] = json!([{"key": "node.kubernetes.io/unschedulable", "operator": "Exists", "effect": "NoSchedule"}]);
        }
        if self.detaches_in.is_some() {
            spec["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": self.name}}]);
        }
        pod
    }
}
