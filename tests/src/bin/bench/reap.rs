//! How long a dead node's DaemonSet pod stays Running with no deletion timestamp, on the real control plane.

use std::time::Instant;

use offramp_tests::{kubernetes::Kubernetes, sleep, stack::Stack};
use serde_json::{Value, json};

use crate::{conclude, header};

const TARGET_SECONDS: f64 = 2.0;

pub(crate) async fn table() -> bool {
    header("A dead node's pods", &["Case", "Time"]);
    let stack = Stack::of_binaries().await;
    let cluster = Kubernetes::start(&stack).await;
    cluster.start_controller_manager();
    cluster.start_kubelets();
    let nodes = [cluster.add_node().await, cluster.add_node().await, cluster.add_node().await];
    cluster.add_daemon_set("agent", json!({}), &nodes[2].1).await;
    sleep(2.0).await;
    let stale_for = async |node: &str| {
        let started = Instant::now();
        while !cluster.live_pods("agent", node).await.is_empty() {
            sleep(0.01).await;
        }
        started.elapsed().as_secs_f64()
    };

    let (instance, node) = &nodes[0];
    assert!(!cluster.live_pods("agent", node).await.is_empty());
    stack.world().set_state(instance, "terminated");
    cluster.send("DELETE", &format!("/api/v1/nodes/{node}"), Value::Null).await;
    println!("| Kubernetes alone, from the Node's deletion | {:.0} s |", stale_for(node).await);

    stack.world().outbox.clear();
    stack.route_events("reap");
    let mut missed = Vec::new();
    for ((instance, node), state) in nodes[1..].iter().zip(["shutting-down", "terminated"]) {
        assert!(!cluster.live_pods("agent", node).await.is_empty());
        // Each from a cold start.
        stack.set("MODE", "act").world().set_state(instance, state);
        let seconds = stale_for(node).await;
        println!("| With reap, from the `{state}` event | {seconds:.2} s |");
        if seconds >= TARGET_SECONDS {
            missed.push(state.to_owned());
        }
        sleep(1.0).await;
    }
    conclude(&missed)
}
