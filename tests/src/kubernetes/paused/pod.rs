//! A pod as a test describes it, and what became of it.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{Webhook, deployments};
use crate::kubernetes::DO_NOT_DISRUPT;

const CRITICAL_PRIORITY: i32 = 2_000_000_000;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Owner {
    /// Its replacement goes to another Node, and is modelled only with a [`ReplicaSet`](super::ReplicaSet).
    #[default]
    ReplicaSet,
    /// Makes a copy with `nodeName` set, a second after the pod is asked to stop.
    Pinning,
    /// Makes a copy once the pod has ended, unless the Node has a taint that the pod does not tolerate.
    DaemonSet,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum PreStop {
    /// A native `sleep`. With 0 seconds the pod has no preStop.
    #[default]
    Sleep,
    /// It runs the image's `sleep`.
    ExecSleep,
    /// The same in an image that has none. It fails, and the container is stopped at once.
    MissingSleep,
    /// Stock ingress-nginx's, which closes the port at once and then waits for the open connections.
    WaitShutdown,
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
    /// The seconds that its preStop names.
    pub pre_stop: u32,
    pub pre_stop_kind: PreStop,
    /// How long it then takes to stop, if its grace period allows.
    pub stops_in: u32,
    /// It stays Terminating for ever.
    pub stuck: bool,
    /// A webhook turns so many of its evictions into dry runs.
    pub dry_runs: u32,
    /// Its containers are, and it answers.
    pub ready: bool,
    /// A replacement is not Ready until the controller has seen its targets healthy.
    pub readiness_gate: bool,
    pub critical: bool,
    pub host_network: bool,
    pub host_port: Option<u16>,
    pub tolerates_everything: bool,
    /// The value of Karpenter's annotation.
    pub do_not_disrupt: Option<&'static str>,
    /// It has a volume, which detaches this long after the pod has ended.
    pub detaches_in: Option<f64>,
    /// Sees its evictions.
    pub webhook: Option<Webhook>,
    /// Merged into its object last, for what no field here says.
    pub overlay: Option<Value>,
    /// Empty for a new one.
    pub address: String,

    // The stand-in fills in the rest.
    pub instance: String,
    pub pending: bool,
    /// Its readiness gate is still shut.
    pub gated: bool,
    pub uid: String,
    pub created: f64,
    /// When it got its Node.
    pub placed: f64,
    pub is_copy: bool,
    /// Its ReplicaSet no longer counts it.
    pub released: bool,
    /// Of its Deployment, if it has one.
    pub revision: Option<u32>,
    /// What a client has written to its metadata.
    pub patched: Option<Value>,
    /// Counts the changes to it.
    pub version: u32,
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

    /// As budgets and Services see it.
    pub fn is_ready(&self) -> bool {
        self.is_live() && self.ready && !self.gated
    }

    /// How long it really goes on taking new requests once it is told to stop, if its grace period allows.
    pub fn stop_delay(&self) -> u32 {
        match self.pre_stop_kind {
            PreStop::Sleep | PreStop::ExecSleep => self.pre_stop,
            PreStop::MissingSleep | PreStop::WaitShutdown => 0,
        }
    }

    /// When it takes its last new request. `None` while it is live.
    pub fn stops_answering(&self) -> Option<f64> {
        let closes = self.stop.as_ref().map(|stop| stop.at + f64::from(self.stop_delay().min(stop.grace)));
        closes.into_iter().chain(self.ended).reduce(f64::min)
    }

    /// Whether it takes a new request.
    pub fn answers(&self, now: f64) -> bool {
        self.ready && self.ended.is_none() && self.stops_answering().is_none_or(|at| now < at)
    }

    fn container(&self) -> Value {
        let mut container = json!({"name": "it"});
        let pre_stop = match self.pre_stop_kind {
            PreStop::Sleep if self.pre_stop == 0 => return container,
            PreStop::Sleep => json!({"sleep": {"seconds": self.pre_stop}}),
            PreStop::ExecSleep | PreStop::MissingSleep => {
                json!({"exec": {"command": ["sleep", self.pre_stop.to_string()]}})
            }
            PreStop::WaitShutdown => {
                container["image"] = json!("ingress-nginx/controller");
                container["args"] = json!(["/nginx-ingress-controller"]);
                json!({"exec": {"command": ["/wait-shutdown"]}})
            }
        };
        container["lifecycle"] = json!({"preStop": pre_stop});
        container
    }

    pub(super) fn object(&self, node: &str, origin: Timestamp) -> Value {
        let time = |seconds: f64| (origin + SignedDuration::from_secs(seconds as i64)).to_string();
        let kind = if self.owner == Owner::DaemonSet { "DaemonSet" } else { "ReplicaSet" };
        let hash = self.revision.map(deployments::hash);
        let owner = hash.as_ref().map_or_else(|| self.app.clone(), |hash| format!("{}-{hash}", self.app));
        let owner =
            json!({"apiVersion": "apps/v1", "kind": kind, "name": owner, "uid": owner, "controller": true});
        let mut pod = json!({
            "metadata": {
                "name": self.name, "namespace": self.namespace, "uid": self.uid, "labels": {"app": self.app},
                "creationTimestamp": time(self.created), "ownerReferences": [owner],
            },
            "spec": {"nodeName": node, "terminationGracePeriodSeconds": self.grace, "containers": [self.container()]},
            "status": {
                "phase": "Running", "podIP": self.address,
                "conditions": [{"type": "Ready", "status": if self.ready && !self.gated { "True" } else { "False" }}],
            },
        });
        if let Some(stop) = &self.stop {
            pod["metadata"]["deletionTimestamp"] = json!(time(stop.at + f64::from(stop.grace)));
            pod["metadata"]["deletionGracePeriodSeconds"] = json!(stop.grace);
        }
        if let Some(value) = self.do_not_disrupt {
            pod["metadata"]["annotations"] = json!({DO_NOT_DISRUPT: value});
        }
        if let Some(hash) = hash {
            pod["metadata"]["labels"]["pod-template-hash"] = json!(hash);
            pod["metadata"]["resourceVersion"] = json!(self.version.to_string());
        }
        if let Some(patched) = &self.patched {
            pod = crate::kubernetes::merge(pod, json!({"metadata": patched}));
        }
        if self.pending {
            pod["status"] = json!({"phase": "Pending"});
        }
        if node.is_empty() {
            pod["spec"]["nodeName"] = Value::Null;
            pod["status"]["conditions"] =
                json!([{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]);
        }
        let spec = &mut pod["spec"];
        if self.readiness_gate {
            spec["readinessGates"] =
                json!([{"conditionType": format!("target-health.elbv2.k8s.aws/{}", self.app)}]);
        }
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
        if let Some(overlay) = &self.overlay {
            pod = crate::kubernetes::merge(pod, overlay.clone());
        }
        pod
    }
}
