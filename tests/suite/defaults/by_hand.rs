//! `offramp drain` with no flag empties no load balancer and destroys no pod, and exits 0 only for `clean`.

use offramp_tests::{
    sim::Kind,
    stack::{Stack, scheduled},
};
use serde_json::json;

use super::assert_says;
use crate::stack_with_cluster;

const STACK: &str = "--stack offramp --last-target-wait-seconds 0";

async fn targets_of_web(count: usize) -> (Stack, Vec<String>) {
    let stack = Stack::of_binaries().await;
    let nodes = Vec::from_iter((0..count).map(|_| stack.world().launch()));
    stack.world().add_balancer("web", Kind::Alb, 0).with(&Vec::from_iter(nodes.iter().map(String::as_str)));
    stack.invoke("drain", scheduled()).await.unwrap();
    (stack, nodes)
}

fn still_in_web(stack: &Stack) -> usize {
    stack.world().balancer("web").targets.values().filter(|target| target.deregistered.is_none()).count()
}

#[tokio::test]
async fn a_last_target_is_refused_before_any_change_unless_it_is_given_up_and_then_the_status_is_1() {
    let (stack, nodes) = targets_of_web(1).await;
    let drain = async |flags: &str| stack.cli(&format!("drain {} {STACK} {flags}", nodes[0])).await;
    for flags in ["", "--keep-last"] {
        assert_says(&drain(flags).await, 1, &["web", "nothing was changed", "--keep-last=false"]);
    }
    assert!(stack.world().writes().is_empty() && stack.records(&nodes[0]).await.is_empty());

    assert_says(&drain("--keep-last=false --json").await, 1, &["traffic_at_risk"]);
    assert_eq!(still_in_web(&stack), 0);
    assert_eq!(stack.cli(&format!("restore {} --stack offramp", nodes[0])).await.code, 0);
    assert_says(&drain("--keep-last=false --strict=false --json").await, 0, &["traffic_at_risk"]);
}

#[tokio::test]
async fn a_last_target_waits_for_a_replacement_that_is_on_its_way() {
    let (stack, nodes) = targets_of_web(1).await;
    let (replacement, now) = (stack.world().launch(), jiff::Timestamp::now());
    stack.world().balancer("web").warm_up = 8;
    stack.world().balancer("web").enroll(&replacement, 80, now);
    assert_says(&stack.cli(&format!("drain {} --stack offramp", nodes[0])).await, 0, &["clean"]);
}

#[tokio::test]
async fn a_target_groups_only_pod_is_not_evicted() {
    let (stack, cluster) = stack_with_cluster().await;
    let (instance, node) = cluster.add_node().await;
    cluster.start_kubelets();
    let address = cluster.add_pod("shop", &node, json!({})).await;
    stack.world().add_balancer("shop", Kind::Alb, 1).with(&[&address]);
    stack.invoke("drain", scheduled()).await.unwrap();
    let refused = stack.cli(&format!("drain {instance} {STACK} --force")).await;
    assert_says(&refused, 1, &["default/shop", "--keep-last=false"]);
    assert!(cluster.is_live("shop").await && cluster.node(&node).await["spec"]["unschedulable"].is_null());
}

#[tokio::test]
async fn several_nodes_leave_half_of_each_load_balancer_unless_told_otherwise() {
    for (flags, code, left) in
        [("", 1, 3), ("--keep-healthy 1", 0, 1), ("--max-unavailable 2", 1, 3), ("--keep-last=false", 0, 1)]
    {
        let (stack, nodes) = targets_of_web(6).await;
        let words = format!("{} {STACK} {flags}", nodes[..5].join(" "));
        assert_says(&stack.cli(&format!("plan {words}")).await, code, &[]);
        assert_says(&stack.cli(&format!("drain {words}")).await, code, &[]);
        assert_eq!(still_in_web(&stack), left, "{flags}");
    }
}

#[tokio::test]
async fn pods_that_would_be_lost_need_the_flags_that_kubectl_needs() {
    let (stack, cluster) = stack_with_cluster().await;
    let ((instance, node), (empty, _)) = (cluster.add_node().await, cluster.add_node().await);
    cluster.start_kubelets();
    stack.invoke("drain", scheduled()).await.unwrap();
    let owners = json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "app", "uid": "app", "controller": true}]);
    for (name, spec, metadata) in [
        ("bare", json!({}), json!({})),
        ("cache", json!({"volumes": [{"name": "data", "emptyDir": {}}]}), json!({"ownerReferences": owners})),
        (
            "job",
            json!({}),
            json!({"ownerReferences": owners, "annotations": {"karpenter.sh/do-not-disrupt": "true"}}),
        ),
    ] {
        cluster.add_pod(name, &node, spec).await;
        let path = format!("/api/v1/namespaces/default/pods/{name}");
        cluster.send("PATCH", &path, json!({"metadata": metadata})).await;
    }
    let drain = async |flags: &str| stack.cli(&format!("drain {instance} {STACK} {flags}")).await;
    assert_says(
        &drain(&empty).await,
        1,
        &["default/bare", "default/cache", "default/job", "nothing was changed"],
    );
    assert_says(&drain("--yes --force").await, 1, &["default/cache", "--delete-emptydir-data"]);
    assert_says(&drain("--delete-emptydir-data").await, 1, &["default/bare", "default/job", "--force"]);
    assert!(stack.records(&instance).await.is_empty() && stack.records(&empty).await.is_empty());
    assert!(cluster.node(&node).await["spec"]["unschedulable"].is_null());
    assert_says(&drain("--force --delete-emptydir-data").await, 0, &["clean"]);
}

#[tokio::test]
async fn a_bare_pod_that_comes_while_its_node_waits_for_its_turn_keeps_that_node() {
    let (stack, cluster) = stack_with_cluster().await;
    let ((first, _), (second, node)) = (cluster.add_node().await, cluster.add_node().await);
    let (staying, _) = cluster.add_node().await;
    cluster.start_kubelets();
    stack.world().add_balancer("web", Kind::Alb, 8).with(&[&first, &staying]);
    stack.invoke("drain", scheduled()).await.unwrap();
    let comes = async {
        offramp_tests::until("the first has begun", async || !stack.stored_record(&first).is_null()).await;
        cluster.add_pod("bare", &node, json!({})).await;
    };
    let words = format!("drain {first} {second} {STACK} --max-unavailable 1");
    let (printed, ()) = tokio::join!(stack.cli(&words), comes);
    assert_says(&printed, 1, &[&format!("{second} was not touched"), "default/bare"]);
    assert!(cluster.is_live("bare").await);
}
