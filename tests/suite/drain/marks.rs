//! Undoing our marks, and excluding cordoned Nodes.

use offramp_model::drain::Reason;
use offramp_tests::{
    kubernetes::{Kubernetes, is_excluded},
    stack::scheduled,
};
use serde_json::{Value, json};

use crate::stack_with_cluster;

async fn visible(cluster: &Kubernetes, node: &str) -> Value {
    let node = cluster.node(node).await;
    json!([node["metadata"]["labels"], node["metadata"]["annotations"], node["spec"]])
}

#[tokio::test]
async fn undoes_our_marks_on_a_node_that_returns_or_is_adopted_and_keeps_the_operators() {
    let (stack, cluster) = stack_with_cluster().await;
    let theirs = json!({"spec": {"unschedulable": true, "taints": [{"key": "gpu", "value": "yes", "effect": "NoSchedule"}]}});
    let nodes = [cluster.add_node().await, cluster.add_node_with(theirs).await, cluster.add_node().await];
    stack.route_events("drain");
    let mut before = Vec::new();
    for (index, (instance, node)) in nodes.iter().enumerate() {
        stack.world().workers().reuses_instances = index < 2;
        before.push(visible(&cluster, node).await);
        stack.world().scale_in(instance);
        // Whoever cordoned the second may have evicted its pods.
        let expected = if index == 1 { Reason::Unproved } else { Reason::Finished };
        assert_eq!(stack.departed(instance).await.1.reason, Some(expected));
    }
    stack.world().set_state(&nodes[2].0, "terminated");
    stack.invoke("drain", scheduled()).await.unwrap();
    for (_, node) in &nodes {
        let marked = cluster.node(node).await;
        assert!(
            is_excluded(&marked)
                && marked["spec"]["unschedulable"] == true
                && marked["spec"].to_string().contains("offramp/leaving")
        );
    }

    nodes[..2].iter().for_each(|(instance, _)| stack.world().return_from_warm_pool(instance));
    let (heir, address) = {
        let mut world = stack.world();
        (world.launch(), world.instance(&nodes[2].0).address.clone())
    };
    stack.world().instance(&heir).address = address;
    stack.invoke("drain", scheduled()).await.unwrap();
    for ((_, node), before) in nodes.iter().zip(before) {
        assert_eq!(visible(&cluster, node).await, before);
    }
}

#[tokio::test]
async fn excludes_cordoned_nodes_unless_half_the_cluster_is() {
    let (stack, cluster) = stack_with_cluster().await;
    let mut nodes = Vec::new();
    for _ in 0..4 {
        nodes.push(cluster.add_node().await.1);
    }
    let excluded_with = async |cordoned: usize| {
        for (index, node) in nodes.iter().enumerate() {
            cluster.patch_node(node, json!({"spec": {"unschedulable": index < cordoned}})).await;
        }
        stack.invoke("drain", scheduled()).await.unwrap();
        cluster.list("/api/v1/nodes").await.iter().filter(|node| is_excluded(node)).count()
    };
    assert_eq!(excluded_with(1).await, 0);
    stack.set("EXCLUDE_CORDONED", true);
    for (cordoned, excluded) in [(1, 1), (0, 0), (1, 1), (2, 0), (1, 1)] {
        assert_eq!(excluded_with(cordoned).await, excluded);
    }
    stack.set("EXCLUDE_CORDONED", false);
    assert_eq!(excluded_with(1).await, 0);
    assert_eq!(cluster.node(&nodes[0]).await["spec"]["unschedulable"], true);
}
