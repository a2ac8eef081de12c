//! Stand-ins for those who drain nodes. Each makes the requests that the real one makes, at its pace.

use futures::future::join_all;
use jiff::Timestamp;
use offramp_model::{
    marks::{EXCLUDE_LABEL, KARPENTERS_EXCLUSION},
    seconds,
};
use serde_json::{Value, json};

use crate::{
    kubernetes::{AUTOSCALERS_TAINT, CLAIMS_DEADLINE, KARPENTERS_TAINT, merge, send},
    sim::Sim,
    sleep,
};

/// Cluster Autoscaler's `--max-pod-eviction-time`.
const AUTOSCALERS_PATIENCE: u32 = 120;
/// From its taint to its first eviction, and from giving a node up to tainting it again.
const AUTOSCALERS_PAUSES: [f64; 2] = [5.0, 20.0];
/// The real one goes on for as long as the node is not needed.
const AUTOSCALERS_TRIES: usize = 5;
/// From the end of the last pod to Karpenter's `TerminateInstances`.
const KARPENTERS_PAUSE: f64 = 5.0;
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

/// What came of a party's drain. Of Cluster Autoscaler's tries, it tells the last.
#[derive(Debug, Clone, Default)]
pub struct Sequence {
    /// Each answer of 429 or 409: when it was asked for, and its message.
    pub refusals: Vec<(Timestamp, String)>,
    pub evicted: Vec<String>,
    /// Cluster Autoscaler took its taint back.
    pub gave_up: bool,
    /// How often it had done so before.
    pub earlier_tries: usize,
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
    patience: u32,
    cordons: bool,
}

impl Drainer {
    pub fn new(party: Party, client: kube::Client, sim: &Sim, instance: &str) -> Self {
        let node = sim.world().instance(instance).dns_name();
        let (sim, instance) = (sim.clone(), instance.into());
        Self { party, client, sim, instance, node, patience: AUTOSCALERS_PATIENCE, cordons: true }
    }

    /// Cluster Autoscaler's `--max-pod-eviction-time`, in seconds.
    pub fn with_patience(self, patience: u32) -> Self {
        Self { patience, ..self }
    }

    /// Cluster Autoscaler's `--cordon-node-before-terminating=false`.
    pub fn without_cordon(self) -> Self {
        Self { cordons: false, ..self }
    }

    pub async fn run(self) -> Sequence {
        let mut seen = self.try_once().await;
        while seen.gave_up && seen.earlier_tries + 1 < AUTOSCALERS_TRIES {
            sleep(AUTOSCALERS_PAUSES[1]).await;
            seen = Sequence { earlier_tries: seen.earlier_tries + 1, ..self.try_once().await };
        }
        seen
    }

    async fn try_once(&self) -> Sequence {
        let mut seen = Sequence::default();
        self.give_sign().await;
        match self.party {
            Party::Kubectl => {}
            Party::Autoscaler => sleep(AUTOSCALERS_PAUSES[0]).await,
            Party::Karpenter => {
                let label = json!({"metadata": {"labels": {EXCLUDE_LABEL: KARPENTERS_EXCLUSION}}});
                seen.refusals = self.update(|node| merge(karpenters_taint(node), label.clone())).await;
            }
        }
        self.empty(&mut seen).await;
        if seen.gave_up {
            self.take_sign_back().await;
            return seen;
        }
        if self.party == Party::Karpenter {
            sleep(KARPENTERS_PAUSE).await;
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
            Party::Autoscaler => {
                let taint = json!({"effect": "NoSchedule", "value": self.now().as_second().to_string()});
                let cordon = if self.cordons { json!({"spec": {"unschedulable": true}}) } else { json!({}) };
                self.update(|node| {
                    merge(tainted(node, AUTOSCALERS_TAINT, Some(taint.clone())), cordon.clone())
                })
                .await;
            }
            Party::Karpenter => {
                self.update(|_| json!({"metadata": {"finalizers": ["karpenter.sh/termination"]}})).await;
                self.insist("DELETE", &self.path()).await;
            }
        }
    }

    /// What Karpenter does for drift or consolidation, until the replacement is Ready and it deletes the Node.
    pub async fn disrupt(&self) {
        self.update(karpenters_taint).await;
    }

    pub async fn take_sign_back(&self) {
        let key = if self.party == Party::Karpenter { KARPENTERS_TAINT } else { AUTOSCALERS_TAINT };
        self.update(|node| merge(json!({"spec": {"unschedulable": null}}), tainted(node, key, None))).await;
    }

    /// One request. The error is its code and its message.
    pub async fn evict(&self, pod: &str) -> Result<(), (u16, String)> {
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod, "namespace": "default"}});
        self.send("POST", &format!("{PODS}/{pod}/eviction"), eviction).await.map(drop)
    }

    /// Evicts the pods all at once, and waits until they are gone. Only Cluster Autoscaler asks a DaemonSet's, and
    /// only once.
    async fn empty(&self, seen: &mut Sequence) {
        let patience = (self.party == Party::Autoscaler).then(|| self.now() + seconds(self.patience));
        let deadline = self.claims_deadline().await;
        let evict = async |pod: &Value| {
            let (name, mut refusals) = (name_of(pod), Vec::new());
            let grace = pod["spec"]["terminationGracePeriodSeconds"].as_i64().unwrap_or(30);
            for attempt in 0.. {
                let asked = self.now();
                let answer =
                    match deadline.map(|at| at.duration_since(asked).as_secs()).filter(|left| *left <= grace)
                    {
                        Some(left) => {
                            let options = json!({"gracePeriodSeconds": left.max(1)});
                            self.send("DELETE", &format!("{PODS}/{name}"), options).await.map(drop)
                        }
                        None => self.evict(&name).await,
                    };
                match answer {
                    Ok(()) | Err((404, _)) => return (Some(name), refusals),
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
        let is_daemon = |pod: &Value| pod["metadata"]["ownerReferences"][0]["kind"] == "DaemonSet";
        let (daemons, pods): (Vec<_>, Vec<_>) = self.pods().await.into_iter().partition(is_daemon);
        let daemons = daemons.iter().filter(|_| self.party == Party::Autoscaler).map(name_of);
        let asked_once = join_all(daemons.map(async |name| self.evict(&name).await));
        for (evicted, refusals) in tokio::join!(join_all(pods.iter().map(evict)), asked_once).0 {
            seen.gave_up |= evicted.is_none();
            seen.evicted.extend(evicted);
            seen.refusals.extend(refusals);
        }
        while !seen.gave_up
            && deadline.is_none_or(|at| self.now() < at)
            && self.pods().await.iter().any(|pod| seen.evicted.contains(&name_of(pod)))
        {
            sleep(1.0).await;
        }
    }

    async fn pods(&self) -> Vec<Value> {
        let list = self.insist("GET", &format!("{PODS}?fieldSelector=spec.nodeName%3D{}", self.node)).await;
        list["items"].as_array().cloned().unwrap_or_default()
    }

    async fn claims_deadline(&self) -> Option<Timestamp> {
        if self.party != Party::Karpenter {
            return None;
        }
        let node = self.insist("GET", &self.path()).await;
        let claim = node["metadata"]["ownerReferences"][0]["name"].as_str()?;
        let claim = self.insist("GET", &format!("/apis/karpenter.sh/v1/nodeclaims/{claim}")).await;
        claim["metadata"]["annotations"][CLAIMS_DEADLINE].as_str()?.parse().ok()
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

fn name_of(pod: &Value) -> String {
    pod["metadata"]["name"].as_str().expect("a name").to_owned()
}

/// The patch that puts a taint with this key and these other fields on the Node, or takes it off.
fn tainted(node: &Value, key: &str, fields: Option<Value>) -> Value {
    let others = node["spec"]["taints"].as_array().into_iter().flatten().filter(|it| it["key"] != key);
    let own = fields.map(|it| merge(it, json!({"key": key})));
    json!({"spec": {"taints": Vec::from_iter(others.cloned().chain(own))}})
}

fn karpenters_taint(node: &Value) -> Value {
    tainted(node, KARPENTERS_TAINT, Some(json!({"effect": "NoSchedule"})))
}
