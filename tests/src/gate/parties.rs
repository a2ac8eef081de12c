//! Stand-ins for those who drain nodes. Each makes the requests that the real one makes, at its pace.

use std::sync::Mutex;

use futures::future::join_all;
use jiff::Timestamp;
use offramp_model::{
    marks::{EXCLUDE_LABEL, KARPENTERS_EXCLUSION},
    seconds,
};
use serde_json::{Value, json};

use super::choice::{
    is_daemon, is_not_to_be_disrupted, is_stopping, karpenters_round, keeps, tolerates_karpenters_taint,
};
use crate::{
    kubernetes::{AUTOSCALERS_TAINT, CLAIMS_DEADLINE, KARPENTERS_TAINT, merge, send},
    sim::Sim,
    sleep,
};

/// Cluster Autoscaler's `--max-pod-eviction-time`.
const AUTOSCALERS_PATIENCE: u32 = 120;
/// From its taint to its first eviction.
const AUTOSCALERS_PAUSE: f64 = 5.0;
/// From giving a node up to choosing it again.
const AUTOSCALERS_REST: f64 = 13.0;
/// The real one goes on for as long as the node is not needed.
const AUTOSCALERS_TRIES: usize = 5;
/// How often either autoscaler looks for a node to remove.
const SCAN_GAP: f64 = 10.0;
/// The least time from Karpenter's update to its `TerminateInstances`.
const KARPENTERS_SHORTEST_DRAIN: u32 = 5;
/// With the time that a listing takes, a tool learns within a second that the last pod has gone.
const POLL_GAP: f64 = 0.9;
const PODS: &str = "/api/v1/namespaces/default/pods";
const BUDGETS: &str = "/apis/policy/v1/namespaces/default/poddisruptionbudgets";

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
            sleep(AUTOSCALERS_REST).await;
            seen = Sequence { earlier_tries: seen.earlier_tries + 1, ..self.try_once().await };
        }
        seen
    }

    async fn try_once(&self) -> Sequence {
        let seen = Mutex::default();
        match self.party {
            Party::Kubectl => self.drain_as_kubectl(&seen).await,
            Party::Autoscaler => self.drain_as_autoscaler(&seen).await,
            Party::Karpenter => self.drain_as_karpenter(&seen).await,
        }
        let mut seen: Sequence = seen.into_inner().expect("the sequence");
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
        self.wait_for_budgets().await;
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

    async fn drain_as_kubectl(&self, seen: &Mutex<Sequence>) {
        self.give_sign().await;
        let mut pods = self.pods().await;
        pods.retain(|pod| !is_daemon(pod));
        self.evict_all(&pods, None, seen).await;
        self.wait_until_gone(&pods).await;
    }

    /// It asks a DaemonSet's pods too, but only once.
    async fn drain_as_autoscaler(&self, seen: &Mutex<Sequence>) {
        self.wait_for_budgets().await;
        self.give_sign().await;
        sleep(AUTOSCALERS_PAUSE).await;
        let gives_up = self.now() + seconds(self.patience);
        let (daemons, pods): (Vec<_>, Vec<_>) = self.pods().await.into_iter().partition(is_daemon);
        let ask_once = join_all(daemons.iter().map(async |pod| self.evict(&name_of(pod)).await));
        tokio::join!(biased; self.evict_all(&pods, Some(gives_up), seen), ask_once);
        if !seen.lock().expect("the sequence").gave_up {
            self.wait_until_gone(&pods).await;
        }
    }

    async fn drain_as_karpenter(&self, seen: &Mutex<Sequence>) {
        self.give_sign().await;
        let label = json!({"metadata": {"labels": {EXCLUDE_LABEL: KARPENTERS_EXCLUSION}}});
        let refusals = self.update(|node| merge(karpenters_taint(node), label.clone())).await;
        seen.lock().expect("the sequence").refusals = refusals;
        let earliest_end = self.now() + seconds(KARPENTERS_SHORTEST_DRAIN);
        match self.claims_deadline().await {
            None => self.evict_in_rounds(seen).await,
            Some(deadline) => tokio::select! {
                biased;
                () = self.delete_in_time_for(deadline, seen) => {}
                () = self.evict_in_rounds(seen) => {}
            },
        }
        self.sleep_until(earliest_end).await;
    }

    /// Either autoscaler passes over a node while one of its pods is under a budget that allows no eviction.
    async fn wait_for_budgets(&self) {
        loop {
            let (budgets, pods) = (self.list(BUDGETS).await, self.pods().await);
            if !budgets.iter().any(|budget| pods.iter().any(|pod| keeps(budget, pod))) {
                return;
            }
            sleep(SCAN_GAP).await;
        }
    }

    async fn evict_in_rounds(&self, seen: &Mutex<Sequence>) {
        loop {
            let mut round = karpenters_round(self.pods().await, self.now());
            if round.is_empty() {
                return;
            }
            round.retain(|pod| !is_stopping(pod) && !is_not_to_be_disrupted(pod, self.now()));
            self.evict_all(&round, None, seen).await;
            sleep(POLL_GAP).await;
        }
    }

    /// Karpenter deletes each pod when only its grace is left, whatever keeps it. This ends at the deadline.
    async fn delete_in_time_for(&self, deadline: Timestamp, seen: &Mutex<Sequence>) {
        let delete = async |pod: &Value| {
            let grace = pod["spec"]["terminationGracePeriodSeconds"].as_u64().unwrap_or(30);
            self.sleep_until(deadline - seconds(grace as u32)).await;
            let options = json!({"gracePeriodSeconds": deadline.duration_since(self.now()).as_secs().max(1)});
            if self.send("DELETE", &format!("{PODS}/{}", name_of(pod)), options).await.is_ok() {
                note_stopped(&name_of(pod), seen);
            }
        };
        let pods = self.pods().await;
        join_all(pods.iter().filter(|pod| !tolerates_karpenters_taint(pod)).map(delete)).await;
        self.sleep_until(deadline).await;
    }

    /// Asks for them all at once, and again for each that is refused.
    async fn evict_all(&self, pods: &[Value], gives_up: Option<Timestamp>, seen: &Mutex<Sequence>) {
        let evict = async |name: String| {
            for attempt in 0.. {
                let asked = self.now();
                match self.evict(&name).await {
                    Ok(()) | Err((404, _)) => return note_stopped(&name, seen),
                    Err((429, message)) => seen.lock().expect("the sequence").refusals.push((asked, message)),
                    Err(_) => {}
                }
                sleep(self.party.pause(attempt)).await;
                if gives_up.is_some_and(|at| self.now() >= at) {
                    seen.lock().expect("the sequence").gave_up = true;
                    return;
                }
            }
        };
        join_all(pods.iter().map(name_of).map(evict)).await;
    }

    async fn wait_until_gone(&self, evicted: &[Value]) {
        let names = Vec::from_iter(evicted.iter().map(name_of));
        while self.pods().await.iter().any(|pod| names.contains(&name_of(pod))) {
            sleep(POLL_GAP).await;
        }
    }

    async fn sleep_until(&self, time: Timestamp) {
        sleep(time.duration_since(self.now()).as_secs_f64().max(0.0)).await;
    }

    async fn pods(&self) -> Vec<Value> {
        self.list(&format!("{PODS}?fieldSelector=spec.nodeName%3D{}", self.node)).await
    }

    async fn list(&self, path: &str) -> Vec<Value> {
        match self.insist("GET", path).await["items"].take() {
            Value::Array(items) => items,
            _ => Vec::new(),
        }
    }

    async fn claims_deadline(&self) -> Option<Timestamp> {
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

fn note_stopped(pod: &str, seen: &Mutex<Sequence>) {
    let evicted = &mut seen.lock().expect("the sequence").evicted;
    if !evicted.iter().any(|name| name == pod) {
        evicted.push(pod.into());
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
