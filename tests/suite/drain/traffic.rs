//! Real requests through the simulated load balancers while a node leaves.

use std::sync::Arc;

use offramp_model::drain::Outcome;
use offramp_tests::{
    sim::{Kind, Selects},
    sleep,
    stack::Stack,
    traffic::Traffic,
    until,
};
use serde_json::Value;

use super::drains_clean;
use crate::stack_with_cluster;

#[tokio::test]
async fn drops_no_twenty_second_request_through_a_classic_elb_and_a_target_group() {
    let stack = Stack::of_binaries().await;
    let [node, other] = [(); 2].map(|()| stack.world().launch());
    stack.world().add_balancer("web", Kind::Alb, 22).with(&[&node, &other]);
    stack.world().add_balancer("legacy", Kind::Classic, 24).with(&[&node, &other]);
    stack.route_events("drain");
    let traffic = Traffic::start(&stack.sim, 20.0, Arc::new(|_| true)).await;
    sleep(3.0).await;
    let stop = async {
        sleep(6.0).await;
        traffic.stop().await
    };
    let (_, tally) = tokio::join!(drains_clean(&stack, &node), stop);
    assert!(tally.sent > 50 && tally.failed == 0, "{tally:?}");
}

#[tokio::test]
async fn drops_no_request_to_node_local_pods_and_some_when_eviction_comes_first() {
    let (stack, cluster) = stack_with_cluster().await;
    let nodes = [cluster.add_node().await, cluster.add_node().await, cluster.add_node().await];
    stack.world().add_balancer("web", Kind::Alb, 4).tagged().selects = Selects::EveryNode(80);
    cluster.start_controller_manager();
    cluster.start_kubelets();
    cluster.start_controller();
    cluster.add_replica_set("web", 3).await;
    let serves = cluster.serves_locally("web");
    until("every node serves", async || {
        nodes
            .iter()
            .all(|(instance, _)| serves(instance) && !stack.world().still_serving(instance).is_empty())
    })
    .await;
    stack.route_events("drain");

    let mut failed = Vec::new();
    for ((instance, node), evict_first) in nodes.iter().zip([false, true]) {
        let traffic = Traffic::start(&stack.sim, 1.5, serves.clone()).await;
        sleep(2.0).await;
        for pod in cluster.live_pods("web", node).await.iter().filter(|_| evict_first) {
            // As `kubectl drain` would.
            cluster.patch_node(node, serde_json::json!({"spec": {"unschedulable": true}})).await;
            cluster
                .send(
                    "DELETE",
                    &format!("/api/v1/namespaces/default/pods/{}", pod["metadata"]["name"].as_str().unwrap()),
                    Value::Null,
                )
                .await;
        }
        stack.world().scale_in(instance);
        let (_, record) = stack.departed(instance).await;
        assert_eq!(record.outcome == Some(Outcome::Clean), !evict_first, "{record:#?}");
        assert!(cluster.live_pods("web", node).await.is_empty());
        sleep(1.0).await;
        let tally = traffic.stop().await;
        assert!(tally.sent > 30);
        failed.push(tally.failed);
    }
    assert!(failed[0] == 0 && failed[1] > 0, "{failed:?}");
}
