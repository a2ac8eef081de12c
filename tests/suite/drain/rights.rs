//! Every right that `deploy/rbac.yaml` grants is one that a function's own work needs.

use offramp_tests::{
    gate::{Gate, eviction},
    kubernetes::rbac,
    sim::Kind,
    stack::scheduled,
    until,
};
use serde_json::{Value, json};

use super::left_clean;
use crate::stack_with_cluster;

fn words(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// The API server's audit log must show each right being granted to its function. With a rule taken out, RBAC
/// refuses the request that needs it; with one added, no request shows it.
#[tokio::test]
async fn each_rule_of_each_role_is_needed() {
    let (stack, cluster) = stack_with_cluster().await;
    let ((leaving, node), (dead, dead_node)) = (cluster.add_node().await, cluster.add_node().await);
    let (other, _) = cluster.add_node().await;
    cluster.start_controller_manager();
    cluster.start_kubelets();
    cluster.set_cni(&[("AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG", "true")]).await;
    let logs = json!({"volumes": [{"name": "it", "persistentVolumeClaim": {"claimName": "logs"}}]});
    cluster.add_daemon_set("agent", logs, &node).await;
    until("it runs on both", async || !cluster.live_pods("agent", &dead_node).await.is_empty()).await;
    cluster.add_pod("web", &node, json!({})).await;
    cluster.add_budget("web", "web", 0).await;
    let ports = json!([{"port": 80, "nodePort": 30_080}]);
    cluster
        .add_service("web", json!({"type": "NodePort", "externalTrafficPolicy": "Local", "ports": ports}))
        .await;
    stack.world().add_balancer("web", Kind::Alb, 1).register(&leaving, 30_080).register(&other, 30_080);
    stack.route_events("drain");
    stack.route_events("reap");

    stack.world().scale_in(&leaving);
    left_clean(&stack, &leaving).await;
    stack.world().terminate(&dead);
    until("the dead Node is gone", async || cluster.node(&dead_node).await.is_null()).await;
    let (_, held_node) =
        cluster.add_node_with(json!({"metadata": {"finalizers": ["karpenter.sh/termination"]}})).await;
    cluster.add_node_claim(&held_node, json!({"metadata": {"name": "claim"}})).await;
    cluster.add_pod("held", &held_node, json!({})).await;
    cluster.send("DELETE", &format!("/api/v1/nodes/{held_node}"), Value::Null).await;
    Gate::deploy(&stack, "observe").review(&eviction("held")).await;
    stack.invoke("audit", scheduled()).await.unwrap();
    stack.set("GATE_MODE", "act").invoke("drain", scheduled()).await.unwrap();
    until("the functions are idle", async || stack.is_idle()).await;

    let mut granted = 0;
    for role in rbac().iter().filter(|it| it["rules"].is_array()) {
        let function = role["metadata"]["name"].as_str().unwrap().trim_start_matches("offramp-");
        for rule in role["rules"].as_array().unwrap() {
            for (verb, path) in
                words(&rule["verbs"]).flat_map(|verb| words(&rule["resources"]).map(move |it| (verb, it)))
            {
                let (resource, subresource) = path.split_once('/').unwrap_or((path, ""));
                let is_its = |it: &Value| {
                    it["user"]["username"] == function
                        && it["objectRef"]["subresource"].as_str().unwrap_or("") == subresource
                };
                assert!(
                    cluster.requests(verb, resource).iter().any(is_its),
                    "{function} never needed to {verb} {path}"
                );
                granted += 1;
            }
        }
    }
    assert!(granted >= 20, "{granted}");
    let log = std::fs::read_to_string(cluster.folder().join("audit.log")).unwrap();
    assert_eq!(log.lines().find(|line| line.contains(r#""authorization.k8s.io/decision":"forbid""#)), None);
}
