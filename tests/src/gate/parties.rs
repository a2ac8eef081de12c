//! Stand-ins for those who drain nodes. Each makes the requests that the real one makes, at its pace.

use futures::future::join_all;
use jiff::Timestamp;
use offramp_core::{
    marks::{EXCLUDE_LABEL, KARPENTERS_EXCLUSION},
    seconds,
};
use serde_json::{Value, json};

use crate::{
    kubernetes::{merge, send},
    sim::Sim,
    sleep,
};

const AUTOSCALERS_TAINT: &str = "ToBeDeletedByClusterAutoscaler";
const KARPENTERS_TAINT: &str = "karpenter.sh/disrupted";
/// Cluster Autoscaler's `--max-pod-eviction-time`.
const AUTOSCALERS_PATIENCE: u32 = 120;
const PODS: &str = "/api/v1/namespaces/default/pods";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Party {
    /// `kubectl drain`. On a real API server, the real one runs.
    Kubectl,
    Autoscaler,
    Karpenter,
}

impl Party {
    pub const ALL: [Self; 3] = [Self::Kubectl, Self::Autoscaler, Self::Karpenter];

    /// The pause after so many refusals.
    fn pause(self, refusals: i32) -> f64 {
        match self {
            Self::Kubectl => 5.0,
            Self::Autoscaler => 10.0,
            Self::Karpenter => (0.1 * 2_f64.powi(refusals)).min(10.0),
        }
    }
}

/// What came of a party's drain.
#[derive(Debug, Clone, Default)]
pub struct Sequence {
    /// Each answer of 429 or 409: when it was asked for, and its message.
    pub refusals: Vec<(Timestamp, String)>,
    pub evicted: Vec<String>,
    /// Cluster Autoscaler took its taint back.
    pub gave_up: bool,
    /// The load balancers that could still reach the instance when it was emptied, and then ended.
    pub still_serving: Vec<String>,
    /// What Cluster Autoscaler's termination made Auto Scaling send.
    pub events: Vec<Value>,
}

/// One party's drain of one Node.
#[derive(Clone)]
pub struct Drainer {
    party: Party,
    client: kube::Client,
    sim: Sim,
    instance: String,
    node: String,
}

impl Drainer {
    pub fn new(party: Party, client: kube::Client, sim: &Sim, instance: &str) -> Self {
        let node = sim.world().instance(instance).dns_name();
        Self { party, client, sim: sim.clone(), instance: instance.into(), node }
    }

    pub async fn run(self) -> Sequence {
        let mut seen = Sequence::default();
        self.give_sign().await;
        if self.party == Party::Karpenter {
            let label = json!({"metadata": {"labels": {EXCLUDE_LABEL: KARPENTERS_EXCLUSION}}});
            seen.refusals = self.update(|_| label.clone()).await;
        }
        self.empty(&mut seen).await;
        if seen.gave_up {
            self.take_sign_back().await;
            return seen;
        }
        seen.still_serving = self.sim.world().still_serving(&self.instance);
        match self.party {
            Party::Kubectl => {}
            Party::Autoscaler => seen.events = self.sim.world().scale_in(&self.instance),
            Party::Karpenter => {
                self.sim.world().terminate(&self.instance);
                let release = json!({"metadata": {"finalizers": null}});
                while !matches!(
                    self.send("PATCH", &self.path(), release.clone()).await,
                    Ok(_) | Err((404, _))
                ) {
                    sleep(1.0).await;
                }
            }
        }
        seen
    }

    /// Shows on the Node that it is leaving.
    pub async fn give_sign(&self) {
        match self.party {
            Party::Kubectl => _ = self.update(|_| json!({"spec": {"unschedulable": true}})).await,
            Party::Autoscaler => self.taint(AUTOSCALERS_TAINT, true).await,
            Party::Karpenter => {
                self.update(|_| json!({"metadata": {"finalizers": ["karpenter.sh/termination"]}})).await;
                self.taint(KARPENTERS_TAINT, true).await;
                self.insist("DELETE", &self.path()).await;
            }
        }
    }

    pub async fn take_sign_back(&self) {
        self.update(|_| json!({"spec": {"unschedulable": null}})).await;
        self.taint(AUTOSCALERS_TAINT, false).await;
    }

    /// One request. The error is its code and its message.
    pub async fn evict(&self, pod: &str) -> Result<(), (u16, String)> {
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod, "namespace": "default"}});
        self.send("POST", &format!("{PODS}/{pod}/eviction"), eviction).await.map(drop)
    }

    /// Evicts every pod but a DaemonSet's, all at once, and waits until they are gone.
    async fn empty(&self, seen: &mut Sequence) {
        let patience = (self.party == Party::Autoscaler).then(|| self.now() + seconds(AUTOSCALERS_PATIENCE));
        let evict = async |pod: String| {
            let mut refusals = Vec::new();
            for attempt in 0.. {
                let asked = self.now();
                match self.evict(&pod).await {
                    Ok(()) | Err((404, _)) => return (Some(pod), refusals),
                    Err((429, message)) => refusals.push((asked, message)),
                    Err(_) => {}
                }
                sleep(self.party.pause(attempt)).await;
                if patience.is_some_and(|end| self.now() >= end) {
                    break;
                }
            }
            (None, refusals)
        };
        for (evicted, refusals) in join_all(self.pods().await.into_iter().map(evict)).await {
            seen.gave_up |= evicted.is_none();
            seen.evicted.extend(evicted);
            seen.refusals.extend(refusals);
        }
        while !seen.gave_up && self.pods().await.iter().any(|pod| seen.evicted.contains(pod)) {
            sleep(1.0).await;
        }
    }

    async fn pods(&self) -> Vec<String> {
        let list = self.insist("GET", &format!("{PODS}?fieldSelector=spec.nodeName%3D{}", self.node)).await;
        let pods = list["items"].as_array().into_iter().flatten().map(|pod| &pod["metadata"]);
        let evictable = pods.filter(|it| it["ownerReferences"][0]["kind"] != "DaemonSet");
        evictable.filter_map(|it| Some(it["name"].as_str()?.to_owned())).collect()
    }

    async fn taint(&self, key: &str, on: bool) {
        self.update(|node| {
            let others =
                node["spec"]["taints"].as_array().into_iter().flatten().filter(|it| it["key"] != key);
            let own = on.then(|| json!({"key": key, "effect": "NoSchedule"}));
            json!({"spec": {"taints": Vec::from_iter(others.cloned().chain(own))}})
        })
        .await;
    }

    /// Reads the Node and patches it at that version, until that works. Gives the webhook's refusals.
    async fn update(&self, patch: impl Fn(&Value) -> Value) -> Vec<(Timestamp, String)> {
        let mut refusals = Vec::new();
        for attempt in 0.. {
            let node = self.insist("GET", &self.path()).await;
            let version = json!({"metadata": {"resourceVersion": node["metadata"]["resourceVersion"]}});
            let asked = self.now();
            match self.send("PATCH", &self.path(), merge(patch(&node), version)).await {
                Ok(_) => break,
                Err((409, message)) if message.contains("Offramp") => refusals.push((asked, message)),
                Err((code, message)) => assert!(matches!(code, 0 | 409 | 429 | 500..), "{code}: {message}"),
            }
            sleep(Party::Karpenter.pause(attempt)).await;
        }
        refusals
    }

    async fn insist(&self, method: &str, path: &str) -> Value {
        loop {
            match self.send(method, path, Value::Null).await {
                Ok(answer) => return answer,
                Err((code, message)) => {
                    assert!(matches!(code, 0 | 429 | 500..), "{method} {path}: {message}")
                }
            }
            sleep(1.0).await;
        }
    }

    /// The code is 0 if no answer came.
    async fn send(&self, method: &str, path: &str, body: Value) -> Result<Value, (u16, String)> {
        tokio::select! {
            biased;
            answer = send(&self.client, method, path, body) => answer.map_err(|error| match error {
                kube::Error::Api(status) => (status.code, status.message),
                other => (0, other.to_string()),
            }),
            () = sleep(15.0) => Err((0, "no answer".into())),
        }
    }

    fn path(&self) -> String {
        format!("/api/v1/nodes/{}", self.node)
    }

    fn now(&self) -> Timestamp {
        self.sim.world().now
    }
}
