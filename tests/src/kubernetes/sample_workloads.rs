//! Workloads as most clusters have them, for `doctor` to judge.

use serde_json::{Value, json};

use super::{Kubernetes, merge, objects::PODS};
use crate::{sim::Kind, stack::Stack};

const NODE_PORT: u16 = 30_443;
const REPLICA_SETS: &str = "/apis/apps/v1/namespaces/default/replicasets";

/// A container that sleeps so long before it stops.
pub fn app(sleep: u32) -> Value {
    let container = json!({"name": "app", "image": "none", "ports": [{"containerPort": 80}]});
    match sleep {
        0 => container,
        _ => merge(container, json!({"lifecycle": {"preStop": {"sleep": {"seconds": sleep}}}})),
    }
}

/// As its chart has it.
pub fn ingress_nginx() -> Value {
    json!({
        "name": "controller", "image": "none", "ports": [{"containerPort": 80}],
        "args": ["/nginx-ingress-controller", "--election-id=ingress-nginx-leader"],
        "lifecycle": {"preStop": {"exec": {"command": ["/wait-shutdown"]}}},
    })
}

/// Runs a pod on each node, as the Deployment `name` would, and gives their addresses. `nodes` are instances, each
/// with its Node's name. Call it before the controller manager starts, which would make pods of its own.
pub async fn add_replicas(
    cluster: &Kubernetes,
    name: &str,
    nodes: &[(String, String)],
    container: Value,
) -> Vec<String> {
    let (set, labels) = (format!("{name}-5d8f"), json!({"app": name, "pod-template-hash": "5d8f"}));
    let gates = json!([{"conditionType": format!("target-health.elbv2.k8s.aws/{name}")}]);
    let template =
        json!({"metadata": {"labels": labels}, "spec": {"containers": [container], "readinessGates": gates}});
    let spec = json!({"replicas": nodes.len(), "selector": {"matchLabels": labels}, "template": template});
    // The garbage collector deletes a pod whose owner does not exist.
    let made = cluster.create(REPLICA_SETS, json!({"metadata": {"name": set}, "spec": spec})).await;
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": set, "uid": made["metadata"]["uid"], "controller": true});
    let mut addresses = Vec::new();
    for (index, (instance, node)) in nodes.iter().enumerate() {
        let pod = format!("{set}-{index}");
        let placed =
            json!({"metadata": {"name": pod, "ownerReferences": [owner]}, "spec": {"nodeName": node}});
        let object = merge(template.clone(), placed);
        cluster.create(PODS, object).await;
        let address = cluster.stack.world().assign_address(instance, None);
        cluster.run_pod(&pod, &address).await.expect("the pod runs");
        addresses.push(address);
    }
    addresses
}

/// Stock ingress-nginx behind a `Cluster` Service and an NLB, with a backend that has no preStop; `ip` targets with a
/// stop delay and without; and a lone replica. It takes two nodes or more.
pub async fn add(stack: &Stack, cluster: &Kubernetes, nodes: &[(String, String)]) {
    add_replicas(cluster, "ingress-nginx-controller", nodes, ingress_nginx()).await;
    let balanced = json!({"type": "LoadBalancer", "ports": [{"port": 80, "nodePort": NODE_PORT}]});
    cluster.add_service("ingress-nginx-controller", balanced).await;
    stack.world().add_balancer("edge", Kind::Nlb, 10);
    for (instance, _) in nodes {
        stack.world().balancer("edge").register(instance, NODE_PORT);
    }

    add_replicas(cluster, "backend", nodes, app(0)).await;
    cluster.add_service("backend", json!({})).await;
    let backend = json!({"service": {"name": "backend", "port": {"number": 80}}});
    let ingress = json!({"metadata": {"name": "shop"}, "spec": {"defaultBackend": backend}});
    cluster.create("/apis/networking.k8s.io/v1/namespaces/default/ingresses", ingress).await;

    for (name, nodes, sleep) in [("checkout", nodes, 15), ("search", nodes, 0), ("admin", &nodes[..1], 15)] {
        let addresses = add_replicas(cluster, name, nodes, app(sleep)).await;
        stack
            .world()
            .add_balancer(name, Kind::Alb, 10)
            .with(&Vec::from_iter(addresses.iter().map(String::as_str)));
    }
}
