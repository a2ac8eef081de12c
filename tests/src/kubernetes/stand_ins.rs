//! Stand-ins for what a control plane lacks: the scheduler, kubelets and the load balancer controller.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use offramp_core::marks::EXCLUDE_LABEL;
use serde_json::{Value, json};

use super::{Kubernetes, is_excluded, objects::PODS};
use crate::{sleep, traffic::Serves};

const GAP: f64 = 0.2;

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn instance_of(node: &Value) -> &str {
    text(&node["spec"]["providerID"]).rsplit('/').next().unwrap_or_default()
}

impl Kubernetes {
    /// Binds and runs new pods, and finishes deletions, on the Nodes that are ready and whose instance runs.
    pub fn start_kubelets(&self) {
        self.forever(async |this| {
            let mut nodes = this.list("/api/v1/nodes").await;
            nodes.retain(|node| {
                let runs = this
                    .stack
                    .world()
                    .instances
                    .get(instance_of(node))
                    .is_some_and(|it| it.state == "running");
                runs && node["status"]["conditions"][0]["status"] == "True"
            });
            let mut pods = this.list(PODS).await;
            for index in 0..pods.len() {
                let pod = pods[index].clone();
                let (name, node) = (text(&pod["metadata"]["name"]), &pod["spec"]["nodeName"]);
                if node.is_null() {
                    let Some(node) = schedule(&pod, &nodes, &pods) else { continue };
                    let binding =
                        json!({"metadata": {"name": name}, "target": {"kind": "Node", "name": node}});
                    this.try_send("POST", &format!("{PODS}/{name}/binding"), binding).await.ok();
                    pods[index]["spec"]["nodeName"] = node;
                } else if !nodes.iter().any(|it| it["metadata"]["name"] == *node) {
                    continue;
                } else if !pod["metadata"]["deletionTimestamp"].is_null() {
                    let options =
                        json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}});
                    this.try_send("DELETE", &format!("{PODS}/{name}"), options).await.ok();
                } else if pod["status"]["phase"] == "Pending" && pod["metadata"]["ownerReferences"].is_array()
                {
                    let address = this.stack.world().next_address().to_string();
                    this.run_pod(name, &address).await.ok();
                }
            }
        });
    }

    /// Registers every unlabelled Node with every instance balancer, cordoned or not. It leaves labelled ones alone.
    pub fn start_load_balancer_controller(&self) {
        // A real controller has a watch. With a listing, ours could act on a label that is out of date.
        let suspects = Arc::new(Mutex::new(BTreeSet::<(String, String)>::new()));
        self.forever(move |this| {
            let suspects = suspects.clone();
            async move {
                let nodes = this.list("/api/v1/nodes").await;
                let (mut suspects, mut world) = (suspects.lock().expect("the suspects"), this.stack.world());
                let earlier = std::mem::take(&mut *suspects);
                for instance in nodes.iter().filter(|node| !is_excluded(node)).map(instance_of) {
                    let runs = world.instances[instance].state == "running";
                    for balancer in world.balancers.values_mut().filter(|it| runs && !it.by_ip) {
                        let pair = (balancer.name.clone(), instance.to_owned());
                        if balancer.of(instance).any(|target| target.deregistered.is_none()) {
                            continue;
                        }
                        if earlier.contains(&pair) {
                            _ = balancer.register(instance, 80)
                        } else {
                            _ = suspects.insert(pair)
                        }
                    }
                }
            }
        });
    }

    /// Keeps the target groups that are tagged for the cluster to the Nodes that have no exclusion label.
    pub fn start_controller_of_tagged_groups(&self) {
        self.forever(async |this| {
            let nodes = this.list("/api/v1/nodes").await;
            let mut world = this.stack.world();
            for node in &nodes {
                let (instance, now) = (instance_of(node), world.now);
                let runs = world.instances.get(instance).is_some_and(|it| it.state == "running");
                for group in world.balancers.values_mut().filter(|it| runs && it.is_tagged() && !it.by_ip) {
                    match node["metadata"]["labels"].get(EXCLUDE_LABEL) {
                        Some(_) => group.deregister(instance, now),
                        None => _ = group.register(instance, 80),
                    }
                }
            }
        });
    }

    /// As with `externalTrafficPolicy: Local`: an instance answers only while a live pod of `app` is on it.
    pub fn serves_locally(&self, app: &'static str) -> Serves {
        let serving = Arc::new(Mutex::new(BTreeSet::<String>::new()));
        let written = serving.clone();
        self.forever(move |this| {
            let written = written.clone();
            async move {
                let mut instances = BTreeSet::new();
                for node in this.list("/api/v1/nodes").await {
                    if !this.live_pods(app, text(&node["metadata"]["name"])).await.is_empty() {
                        instances.insert(instance_of(&node).to_owned());
                    }
                }
                *written.lock().expect("the instances") = instances;
            }
        });
        Arc::new(move |instance| serving.lock().expect("the instances").contains(instance))
    }

    fn forever<F: Future<Output = ()> + Send>(&self, step: impl Fn(Self) -> F + Send + 'static) {
        let this = self.clone();
        tokio::spawn(async move {
            loop {
                step(this.clone()).await;
                sleep(GAP).await;
            }
        });
    }
}

/// A DaemonSet's pod goes to the Node that it names, and any other to the emptiest that is not cordoned or tainted.
fn schedule(pod: &Value, nodes: &[Value], pods: &[Value]) -> Option<Value> {
    let terms = &pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"];
    let open = nodes
        .iter()
        .filter(|node| node["spec"]["unschedulable"] != true && node["spec"]["taints"][0].is_null())
        .map(|node| &node["metadata"]["name"]);
    let emptiest =
        open.min_by_key(|name| pods.iter().filter(|pod| pod["spec"]["nodeName"] == **name).count());
    terms[0]["matchFields"][0]["values"].get(0).or(emptiest).cloned()
}
