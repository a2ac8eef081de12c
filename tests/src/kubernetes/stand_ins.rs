//! Stand-ins for what a control plane lacks: the scheduler, kubelets and the load balancer controller.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    Kubernetes,
    controller::{Controller, Endpoints},
    is_ready,
    objects::{PODS, instance_of},
};
use crate::{sim::Balancer, sleep, traffic::Serves};

const GAP: f64 = 0.2;

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

impl Kubernetes {
    /// Binds and runs new pods, and finishes deletions, on the Nodes that are ready and whose instance runs.
    /// A pod waits for its first container's `initialDelaySeconds` to run, and ends when its
    /// program would.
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
                runs && is_ready(node)
            });
            let mut pods = this.list(PODS).await;
            for index in 0..pods.len() {
                let pod = pods[index].clone();
                let (name, node) = (text(&pod["metadata"]["name"]), &pod["spec"]["nodeName"]);
                let (first, now) = (&pod["spec"]["containers"][0], this.stack.world().now);
                let [delay, grace] = [
                    &first["readinessProbe"]["initialDelaySeconds"],
                    &pod["metadata"]["deletionGracePeriodSeconds"],
                ]
                .map(|it| it.as_i64().unwrap_or(0));
                let is_past = |field: &str, seconds: i64| {
                    text(&pod["metadata"][field])
                        .parse()
                        .is_ok_and(|at: Timestamp| now.as_second() >= at.as_second() + seconds)
                };
                if node.is_null() {
                    let Some(node) = schedule(&pod, &nodes, &pods) else { continue };
                    let binding =
                        json!({"metadata": {"name": name}, "target": {"kind": "Node", "name": node}});
                    this.try_send("POST", &format!("{PODS}/{name}/binding"), binding).await.ok();
                    pods[index]["spec"]["nodeName"] = node;
                } else if !nodes.iter().any(|it| it["metadata"]["name"] == *node) {
                    continue;
                } else if is_past("deletionTimestamp", lasts(&pod).min(grace) - grace) {
                    let options =
                        json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}});
                    this.try_send("DELETE", &format!("{PODS}/{name}"), options).await.ok();
                } else if pod["status"]["phase"] == "Pending"
                    && pod["metadata"]["ownerReferences"].is_array()
                    && is_past("creationTimestamp", delay)
                {
                    let instance =
                        nodes.iter().find(|it| it["metadata"]["name"] == *node).map_or("", instance_of);
                    let address = this.stack.world().assign_address(instance, None);
                    this.run_pod(name, &address).await.ok();
                }
            }
        });
    }

    /// It manages the target groups that are tagged for the cluster. Pods come from the real EndpointSlices, each
    /// under its Service's name.
    pub fn start_controller(&self) {
        let controller = Arc::new(Mutex::new(Controller::default()));
        self.forever(move |this| {
            let controller = controller.clone();
            async move {
                let mut endpoints = Endpoints::default();
                this.list("/api/v1/nodes").await.iter().for_each(|node| endpoints.add_node(node));
                for slice in this.list("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices").await {
                    let service = text(&slice["metadata"]["labels"]["kubernetes.io/service-name"]);
                    let all = slice["endpoints"].as_array().into_iter().flatten();
                    all.filter(|it| it["conditions"]["ready"] == true)
                        .for_each(|it| endpoints.add_pod(service, text(&it["addresses"][0])));
                }
                let (mut controller, mut world) =
                    (controller.lock().expect("the controller"), this.stack.world());
                controller.observe(endpoints, world.now, &world, Balancer::is_tagged);
                controller.step(&mut world);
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

/// The seconds from when a pod is told to stop until its last container ends. The tests' image has no tools, so an
/// `exec` preStop fails at once.
fn lasts(pod: &Value) -> i64 {
    let containers = pod["spec"]["containers"].as_array().into_iter().flatten();
    let sleeps =
        containers.filter_map(|container| container["lifecycle"]["preStop"]["sleep"]["seconds"].as_i64());
    sleeps.max().unwrap_or(0)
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
