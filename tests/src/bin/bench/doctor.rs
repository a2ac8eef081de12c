//! `offramp doctor` on a large cluster, with the real command and a real API server.

use futures::{StreamExt, stream};
use offramp_tests::{
    kubernetes::{Kubernetes, sample_workloads},
    sim::{Kind, VPC},
    stack::Stack,
};
use serde_json::{Value, json};

use crate::{grouped, header, status::measure, verdict};

const NODES: usize = 500;
const WORKLOADS: usize = 1_000;
const REPLICAS: usize = 20;
/// Of the workloads, so many are `ip` targets, and as many are behind node ports. An Ingress names all the rest.
const BALANCED: usize = 25;
const AT_ONCE: usize = 16;
const MOST_SECONDS: f64 = 60.0;
const MOST_MEBIBYTES: f64 = 300.0;

pub(crate) async fn table() -> bool {
    let stack = Stack::of_binaries().await;
    stack.world().subnets.clear();
    stack.world().add_subnet("10.0.0.0/16", "us-east-1a");
    let cluster = Kubernetes::start(&stack).await;
    let nodes: Vec<_> = stream::iter(0..NODES).map(|_| cluster.add_node()).buffered(AT_ONCE).collect().await;
    let added = stream::iter(0..WORKLOADS).map(|index| add_workload(&stack, &cluster, &nodes, index));
    added.buffer_unordered(AT_ONCE).count().await;

    let (output, seconds, mebibytes) =
        measure(&stack, &format!("doctor --vpc {VPC} --cluster prod --json")).await;
    let answer: Value = serde_json::from_slice(&output.stdout).expect("JSON");
    assert_eq!(answer["failures"], json!([]));
    assert_eq!(answer["workloads"].as_array().map(Vec::len), Some(WORKLOADS));
    let met = seconds < MOST_SECONDS && mebibytes < MOST_MEBIBYTES;
    let sizes = [NODES, WORKLOADS * REPLICAS, WORKLOADS, 2 * BALANCED].map(|count| grouped(count as f64));
    header("doctor", &["Nodes", "Pods", "Workloads", "Target groups", "Time", "Memory"]);
    println!("| {} | {seconds:.0} s | {mebibytes:.0} MiB |", sizes.join(" | "));
    println!("\nUnder {MOST_SECONDS} s, rate limits included, and {MOST_MEBIBYTES} MiB: {}", verdict(met));
    met
}

/// One in three has no stop delay.
async fn add_workload(stack: &Stack, cluster: &Kubernetes, nodes: &[(String, String)], index: usize) {
    let (name, first) = (format!("app-{index}"), index * REPLICAS % NODES);
    let container = sample_workloads::app(if index.is_multiple_of(3) { 0 } else { 15 });
    let addresses =
        sample_workloads::add_replicas(cluster, &name, &nodes[first..first + REPLICAS], container).await;
    if index < BALANCED {
        stack
            .world()
            .add_balancer(&name, Kind::Alb, 30)
            .with(&Vec::from_iter(addresses.iter().map(String::as_str)));
    } else if index < 2 * BALANCED {
        let (port, policy) =
            (30_000 + index as u16, if index.is_multiple_of(2) { "Local" } else { "Cluster" });
        let ports = json!([{"port": 80, "nodePort": port}]);
        cluster
            .add_service(&name, json!({"type": "NodePort", "externalTrafficPolicy": policy, "ports": ports}))
            .await;
        let mut world = stack.world();
        let balancer = world.add_balancer(&name, Kind::Alb, 30);
        nodes.iter().for_each(|(instance, _)| _ = balancer.register(instance, port));
    } else {
        // Headless, since the test cluster has few Service addresses.
        cluster.add_service(&name, json!({"clusterIP": "None"})).await;
        let backend = json!({"service": {"name": name, "port": {"number": 80}}});
        let ingress = json!({"metadata": {"name": name}, "spec": {"defaultBackend": backend}});
        cluster.create("/apis/networking.k8s.io/v1/namespaces/default/ingresses", ingress).await;
    }
}
