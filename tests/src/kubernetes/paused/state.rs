//! The cluster's objects, and what its kubelets and workload controllers do as time passes.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::{Budget, How, Owner, Pod, ReplicaSet, Request, Stop, Webhook, controllers, eviction};
use crate::{
    kubernetes::{CLAIMS_DEADLINE, CORDONS_TAINT, has_taint, is_excluded, is_ready, merge, node_object},
    sim::{Balancer, Fault, Instance, World},
};

/// How long a controller takes to replace a pod that was asked to stop.
const REPLACEMENT: f64 = 1.0;

/// A Service of type `LoadBalancer`.
#[derive(Debug, Clone)]
pub struct Service {
    pub app: String,
    pub node_port: u16,
    /// Its `externalTrafficPolicy` is `Local`, and not `Cluster`.
    pub local: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Due {
    End,
    Copy,
    /// Nothing is done, but whoever watches the cluster has something new to see.
    Look,
}

/// Sees each request first. It may change the cluster, as a race would, or fail the request.
type Interceptor = Box<dyn FnMut(&mut State, &Request) -> Option<Fault> + Send>;

#[derive(Default)]
pub struct State {
    pub budgets: Vec<Budget>,
    pub services: Vec<Service>,
    /// The apps that have a Service of type `ClusterIP`, and those of them that an Ingress names.
    pub inner_services: BTreeSet<String>,
    /// The ReplicaSet controller is down.
    pub makes_no_pods: bool,
    /// The pods that no Node has room for.
    pub(super) unplaced: Vec<Pod>,
    pub ingresses: BTreeSet<String>,
    /// Those that an HTTPRoute names. `None` if there is no such resource.
    pub http_routes: Option<BTreeSet<String>>,
    /// The ARNs that TargetGroupBindings name. `None` if there is no such resource.
    pub bindings: Option<BTreeSet<String>>,
    /// Those of them that are in another account, each with the app whose Service it binds.
    pub foreign_bindings: BTreeMap<String, String>,
    /// Sees every update of a Node.
    pub node_webhook: Option<Webhook>,
    /// Someone has deleted the gate's webhook configuration.
    pub gate_webhook_removed: bool,
    pub terminating_namespaces: Vec<&'static str>,
    /// The namespace `default` has the label `offramp/surge=true`.
    pub asks_for_surges: bool,
    /// The instances that have no room for another pod.
    pub full: BTreeSet<String>,

    pub requests: Vec<Request>,
    pub events: Vec<Value>,
    /// When each of those came.
    pub event_times: Vec<f64>,

    pub(super) replica_sets: Vec<ReplicaSet>,
    /// Those whose pods a controller keeps in a target group.
    pub(super) bound_apps: BTreeSet<String>,

    pub(super) origin: Timestamp,
    now: f64,
    /// Of the latest change to a Node or a pod.
    version: u64,
    changed_at: f64,
    changed: Arc<Notify>,
    node_claims: BTreeMap<String, Value>,
    nodes: BTreeMap<String, Value>,
    /// By instance.
    node_names: BTreeMap<String, String>,
    /// Those that have ended stay here, as history. The other fields point into it.
    pods: Vec<Pod>,
    by_name: HashMap<String, usize>,
    by_node: BTreeMap<String, BTreeSet<usize>>,
    /// Listings are most of a large run's work.
    rendered: HashMap<usize, String>,
    /// By the millisecond.
    agenda: BTreeSet<(u64, Due, usize)>,
    interceptors: Vec<Interceptor>,
}

impl State {
    pub(super) fn new(origin: Timestamp, changed: Arc<Notify>) -> Self {
        Self { origin, changed, ..Self::default() }
    }

    pub fn now(&self) -> f64 {
        self.now
    }

    pub fn intercept(
        &mut self,
        interceptor: impl FnMut(&mut Self, &Request) -> Option<Fault> + Send + 'static,
    ) {
        self.interceptors.push(Box::new(interceptor));
    }

    pub fn heal(&mut self) {
        self.interceptors.clear();
    }

    /// Logs the request. Gives its place in the log, and the fault that it meets.
    pub(super) fn receive(&mut self, request: &Request) -> (usize, Option<Fault>) {
        let mut interceptors = std::mem::take(&mut self.interceptors);
        let fault = interceptors.iter_mut().fold(None, |fault, it| fault.or(it(self, request)));
        self.interceptors.extend(interceptors);
        self.requests.push(request.logged_at(self.now));
        (self.requests.len() - 1, fault)
    }

    /// With `externalTrafficPolicy: Local`.
    pub fn add_service(&mut self, app: &str, node_port: u16) {
        self.services.push(Service { app: app.into(), node_port, local: true });
    }

    /// With `externalTrafficPolicy: Cluster`.
    pub fn add_cluster_service(&mut self, app: &str, node_port: u16) {
        self.services.push(Service { app: app.into(), node_port, local: false });
    }

    /// A Service with no node port, and an Ingress that names it.
    pub fn add_ingress(&mut self, app: &str) {
        self.inner_services.insert(app.into());
        self.ingresses.insert(app.into());
    }

    /// A Service with no node port, and an HTTPRoute that names it.
    pub fn add_http_route(&mut self, app: &str) {
        self.inner_services.insert(app.into());
        self.http_routes.get_or_insert_default().insert(app.into());
    }

    /// Makes the Node Karpenter's. At `deadline`, Karpenter ends it whatever its pods are doing.
    pub fn add_node_claim(&mut self, instance: &str, deadline: Option<f64>) {
        let (name, version) = (format!("claim-of-{instance}"), "karpenter.sh/v1");
        let mut claim =
            json!({"apiVersion": version, "kind": "NodeClaim", "metadata": {"name": name}, "spec": {}});
        if let Some(deadline) = deadline {
            let at = self.origin + SignedDuration::from_secs(deadline as i64);
            claim["metadata"]["annotations"] = json!({CLAIMS_DEADLINE: at});
        }
        let metadata = json!({
            "ownerReferences": [{"apiVersion": version, "kind": "NodeClaim", "name": name, "uid": name}],
            "labels": {"karpenter.sh/nodepool": "default"},
            "finalizers": ["karpenter.sh/termination"],
        });
        self.patch_node(instance, json!({"metadata": metadata}));
        self.node_claims.insert(name, claim);
    }

    pub(super) fn node_claim(&self, name: &str) -> Option<&Value> {
        self.node_claims.get(name)
    }

    pub(super) fn changes(&self) -> u64 {
        self.version
    }

    pub(super) fn changed_at(&self) -> Timestamp {
        self.origin + SignedDuration::from_secs_f64(self.changed_at)
    }

    fn note_change(&mut self) {
        self.version += 1;
        self.changed_at = self.now;
        self.changed.notify_waiters();
    }

    pub fn bind(&mut self, arn: &str) {
        self.bindings.get_or_insert_default().insert(arn.into());
    }

    pub fn manages(&self, balancer: &Balancer) -> bool {
        balancer.is_tagged() || self.bindings.as_ref().is_some_and(|arns| arns.contains(&balancer.arn()))
    }

    pub fn join(&mut self, instance: &Instance) {
        self.join_aged(instance, 0.0);
    }

    /// As if it had joined `age` seconds ago.
    pub(super) fn join_aged(&mut self, instance: &Instance, age: f64) {
        let (name, created) = (instance.dns_name(), self.timestamp(self.now - age));
        let metadata = json!({"uid": format!("node-of-{}", instance.id), "creationTimestamp": created});
        self.nodes.insert(name.clone(), merge(node_object(instance), json!({"metadata": metadata})));
        self.node_names.insert(instance.id.clone(), name);
        self.patch_node(&instance.id, json!({}));
    }

    /// The instance's Node, or `Null`.
    pub fn node(&self, instance: &str) -> &Value {
        self.node_names.get(instance).and_then(|name| self.nodes.get(name)).unwrap_or(&Value::Null)
    }

    /// A merge patch, as another client would send it.
    pub fn patch_node(&mut self, instance: &str, patch: Value) {
        self.patch_named(&self.node_names[instance].clone(), patch);
    }

    /// Its kubelet stops answering, so no pod on it ever ends.
    pub fn lose_kubelet(&mut self, instance: &str) {
        self.patch_node(
            instance,
            json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}),
        );
    }

    pub fn has_kubelet(&self, instance: &str) -> bool {
        is_ready(self.node(instance))
    }

    pub(super) fn nodes(&self) -> &BTreeMap<String, Value> {
        &self.nodes
    }

    pub(super) fn node_name(&self, instance: &str) -> &str {
        &self.node_names[instance]
    }

    pub(super) fn patch_named(&mut self, name: &str, patch: Value) {
        self.note_change();
        let now = self.timestamp(self.now);
        let node = self.nodes.get_mut(name).expect("the Node exists");
        let earlier_taint = taints(node).find(|taint| taint["key"] == CORDONS_TAINT).cloned();
        *node = merge(node.take(), patch);
        let new_taint = || json!({"key": CORDONS_TAINT, "effect": "NoSchedule", "timeAdded": now});
        mirror_cordon(node, earlier_taint.unwrap_or_else(new_taint));
        node["metadata"]["resourceVersion"] = json!(self.version.to_string());
    }

    /// In whole seconds, as Kubernetes keeps its times.
    pub(super) fn timestamp(&self, seconds: f64) -> Timestamp {
        self.origin + SignedDuration::from_secs(seconds.floor() as i64)
    }

    pub(super) fn remove_node(&mut self, name: &str) {
        if self.nodes.remove(name).is_some() {
            self.note_change();
        }
    }

    pub(super) fn excluded(&self) -> Vec<String> {
        self.node_names.keys().filter(|instance| is_excluded(self.node(instance))).cloned().collect()
    }

    /// Every pod that there has been, oldest first.
    pub fn pods(&self) -> &[Pod] {
        &self.pods
    }

    /// Their places in [`Self::pods`].
    pub fn matching(&self, matches: impl Fn(&Pod) -> bool) -> Vec<usize> {
        (0..self.pods.len()).filter(|index| matches(&self.pods[*index])).collect()
    }

    /// As the app's owner would: to scale it, roll it out or give it a quota.
    pub fn change_app(&mut self, app: &str, change: impl FnOnce(&mut ReplicaSet)) {
        change(self.replica_sets.iter_mut().find(|set| set.template.app == app).expect("its ReplicaSet"));
        self.note_change();
    }

    /// As when a pod crashes, or recovers.
    pub fn set_ready(&mut self, name: &str, ready: bool) {
        self.edit(self.by_name[name], |pod| pod.ready = ready);
    }

    pub(super) fn edit(&mut self, index: usize, change: impl FnOnce(&mut Pod)) {
        change(&mut self.pods[index]);
        self.pods[index].version += 1;
        self.rendered.remove(&index);
        self.note_change();
    }

    pub(super) fn find(&self, namespace: &str, name: &str) -> Option<usize> {
        self.by_name.get(name).copied().filter(|index| self.pods[*index].namespace == namespace)
    }

    /// Those that the server still has, on one Node or on all.
    pub(super) fn present(&self, node: Option<&str>) -> Vec<usize> {
        let asked = self.by_node.iter().filter(|(name, _)| node.is_none_or(|node| node == *name));
        asked.flat_map(|(_, pods)| pods).copied().collect()
    }

    pub(super) fn render(&mut self, index: usize) -> &str {
        let pod = &self.pods[index];
        let object = || pod.object(&self.node_names[&pod.instance], self.origin).to_string();
        self.rendered.entry(index).or_insert_with(object)
    }

    pub(super) fn start(&mut self, pod: Pod) {
        let index = self.pods.len();
        self.note_change();
        self.by_name.insert(pod.name.clone(), index);
        self.by_node.entry(self.node_names[&pod.instance].clone()).or_default().insert(index);
        self.pods.push(Pod {
            uid: format!("pod-{index}"),
            created: self.now,
            placed: self.now,
            stop: None,
            ended: None,
            ..pod
        });
    }

    /// The pod ends at once, and a namesake starts on another instance, as a StatefulSet's would.
    pub fn move_pod(&mut self, name: &str, instance: &str) {
        let index = self.by_name[name];
        self.end(index);
        self.start(Pod { instance: instance.into(), is_copy: true, ..self.pods[index].clone() });
    }

    /// An eviction that takes no time and meets no fault. Says whether the pod's budget allowed it.
    pub fn evict(&mut self, index: usize, world: &World) -> bool {
        let is_allowed = eviction::budget_refusal(self, &self.pods[index]).is_none();
        if is_allowed {
            self.stop(index, How::Evicted, None, world);
        }
        is_allowed
    }

    /// The same for a pod whose eviction was refused.
    pub fn delete(&mut self, index: usize, world: &World) {
        self.stop(index, How::Overridden, None, world);
    }

    /// Starts the pod's replacement while it still runs, if a Node in `zone` has room. `None` is any zone.
    pub fn surge(&mut self, index: usize, zone: Option<&str>, world: &World) {
        let app = &self.pods[index].app;
        let set = self.replica_sets.iter().find(|set| set.template.app == *app).expect("its ReplicaSet");
        let template = set.template.clone();
        if let Some(instance) = controllers::choose_node(self, &template, zone, world) {
            self.start(Pod { instance, ..controllers::made_from(&template, self) });
            self.edit(index, |pod| pod.released = true);
        }
    }

    /// Its ReplicaSet starts another pod, as soon as any Node has room.
    pub fn release(&mut self, index: usize) {
        self.edit(index, |pod| pod.released = true);
    }

    /// Asks a pod to stop. A grace period of 0 removes it at once, whatever its containers do.
    pub(super) fn stop(&mut self, index: usize, how: How, grace: Option<u32>, world: &World) {
        let pod = &self.pods[index];
        let grace = grace.unwrap_or(pod.grace);
        let (stops_in, owner) = (grace.min(pod.stop_delay() + pod.stops_in), pod.owner);
        if pod.stop.is_none() {
            let in_traffic = self.in_traffic(pod, world);
            let stop = Stop { at: self.now, how, grace, in_traffic };
            self.edit(index, |pod| pod.stop = Some(stop));
            if owner == Owner::Pinning {
                self.plan(REPLACEMENT, Due::Copy, index);
            }
        }
        if grace == 0 {
            self.end(index);
        } else if !self.pods[index].stuck && self.has_kubelet(&self.pods[index].instance) {
            self.plan(stops_in.into(), Due::End, index);
        }
    }

    fn in_traffic(&self, pod: &Pod, world: &World) -> Vec<String> {
        let node_ports =
            self.services.iter().filter(|it| it.local && it.app == pod.app).map(|it| it.node_port);
        let ports = Vec::from_iter(node_ports.chain(pod.host_port));
        let leads_here = |balancer: &&Balancer| {
            let serves = |id, port| balancer.serves(id, port, world.nlb_lag, world.now);
            match balancer.by_ip {
                true => serves(&pod.address, None),
                false => ports.iter().any(|port| serves(&pod.instance, Some(*port))),
            }
        };
        world.balancers.values().filter(leads_here).map(|balancer| balancer.name.clone()).collect()
    }

    fn plan(&mut self, wait: f64, what: Due, pod: usize) {
        self.agenda.insert((((self.now + wait) * 1000.0).round() as u64, what, pod));
        self.changed.notify_waiters();
    }

    pub(super) fn wake(&self) {
        self.changed.notify_waiters();
    }

    pub(super) fn wake_at(&mut self, time: f64, pod: usize) {
        self.plan((time - self.now).max(0.0), Due::Look, pod);
    }

    /// The pods that the budget counts as gone, though they still run.
    pub fn disrupted(&self, budget: &str) -> Vec<String> {
        let named = self.budgets.iter().filter(|other| other.name == budget);
        named.flat_map(|budget| budget.disrupted(self)).map(|(pod, _)| pod.name.clone()).collect()
    }

    /// When a kubelet or a controller next does something of its own accord.
    pub(super) fn next_due(&self) -> Option<f64> {
        self.agenda.first().map(|(millis, ..)| *millis as f64 / 1000.0)
    }

    pub(super) fn advance(&mut self, now: f64) {
        while let Some(&(millis, what, index)) =
            self.agenda.first().filter(|due| due.0 as f64 / 1000.0 <= now)
        {
            self.agenda.pop_first();
            self.now = millis as f64 / 1000.0;
            match what {
                Due::End => self.end(index),
                Due::Copy => self.copy(index),
                Due::Look => {}
            }
        }
        self.now = now;
    }

    pub(super) fn end(&mut self, index: usize) {
        let pod = &mut self.pods[index];
        if pod.ended.is_some() {
            return;
        }
        pod.ended = Some(self.now);
        self.by_name.remove(&pod.name);
        self.by_node.entry(self.node_names[&pod.instance].clone()).or_default().remove(&index);
        self.rendered.remove(&index);
        self.note_change();

        let pod = &self.pods[index];
        let repels = |taint: &Value| taint["effect"] == "NoSchedule" && taint["key"] != CORDONS_TAINT;
        let repelled = !pod.tolerates_everything && taints(self.node(&pod.instance)).any(repels);
        if pod.owner == Owner::DaemonSet && !repelled && !self.node(&pod.instance).is_null() {
            self.copy(index);
        }
    }

    /// The CNI gives the copy the same address.
    fn copy(&mut self, index: usize) {
        let name = format!("{}-copy-{}", self.pods[index].app, self.pods.len());
        self.start(Pod { name, is_copy: true, ..self.pods[index].clone() });
    }
}

fn taints(node: &Value) -> impl Iterator<Item = &Value> {
    node["spec"]["taints"].as_array().into_iter().flatten()
}

/// The node lifecycle controller keeps this taint on a Node for as long as it is cordoned.
fn mirror_cordon(node: &mut Value, taint: Value) {
    let is_cordoned = node["spec"]["unschedulable"] == true;
    if is_cordoned == has_taint(node, CORDONS_TAINT) {
        return;
    }
    let mut kept = Vec::from_iter(taints(node).filter(|taint| taint["key"] != CORDONS_TAINT).cloned());
    if is_cordoned {
        kept.push(taint);
    }
    let kept = if kept.is_empty() { Value::Null } else { Value::Array(kept) };
    *node = merge(node.take(), json!({"spec": {"taints": kept}}));
}
