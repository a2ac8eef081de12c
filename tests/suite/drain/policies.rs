//! How the real API server refuses: admission policies, and `AlwaysAllow`.

use offramp_tests::{kubernetes::Kubernetes, until};
use serde_json::{Value, json};

use super::{
    is_forced,
    plans::{blocked, plan},
};
use crate::{assert_has, stack_with_cluster};

const WORDS: &str = "frozen until the audit is over";

/// Refuses every such request, and waits until `probe`, a dry run, shows that the server has loaded the policy.
async fn forbid(
    cluster: &Kubernetes,
    operation: &str,
    resource: &str,
    (method, path, body): (&str, &str, Value),
) {
    let api = "/apis/admissionregistration.k8s.io/v1";
    let rule =
        json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": [resource]});
    let policy = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": "false", "message": WORDS}]});
    let binding = json!({"policyName": "freeze", "validationActions": ["Deny"]});
    for (kind, spec) in
        [("validatingadmissionpolicies", policy), ("validatingadmissionpolicybindings", binding)]
    {
        cluster.create(&format!("{api}/{kind}"), json!({"metadata": {"name": "freeze"}, "spec": spec})).await;
    }
    until("the policy is in force", async || {
        let answer = cluster.try_send(method, &format!("{path}?dryRun=All"), body.clone()).await;
        answer.is_err_and(|error| error.to_string().contains(WORDS))
    })
    .await;
}

#[tokio::test]
async fn a_pod_that_an_admission_policy_keeps_is_deleted_in_time() {
    let (stack, cluster) = stack_with_cluster().await;
    let (instance, node) = cluster.add_node().await;
    cluster.add_pod("checkout", &node, json!({})).await;
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "checkout"}});
    forbid(
        &cluster,
        "CREATE",
        "pods/eviction",
        ("POST", "/api/v1/namespaces/default/pods/checkout/eviction", eviction),
    )
    .await;
    cluster.start_kubelets();
    stack.set("MAX_DRAIN_SECONDS", 20).route_events("drain");
    let (_, record) = is_forced(&stack, &instance).await;
    assert!(!cluster.is_live("checkout").await, "it was never asked to stop");
    assert_has(record.blockers, WORDS);
}

#[tokio::test]
async fn a_node_that_an_admission_policy_freezes_loses_its_pods_all_the_same() {
    let (stack, cluster) = stack_with_cluster().await;
    let (instance, node) = cluster.add_node().await;
    cluster.add_pod("web", &node, json!({})).await;
    let cordon = json!({"spec": {"unschedulable": true}});
    forbid(&cluster, "UPDATE", "nodes", ("PATCH", &format!("/api/v1/nodes/{node}"), cordon)).await;
    cluster.start_kubelets();
    stack.set("MAX_DRAIN_SECONDS", 15).route_events("drain");
    let (_, record) = is_forced(&stack, &instance).await;
    assert!(!cluster.is_live("web").await, "it was never asked to stop");
    assert_has(record.blockers, WORDS);
}

#[tokio::test]
async fn a_plan_blocks_the_same_pods_that_the_api_server_does() {
    let (stack, cluster) = stack_with_cluster().await;
    let (instance, node) = cluster.add_node().await;
    cluster.start_controller_manager();
    let namespace = "namespaces/default";
    let mut refused = Vec::new();
    for (name, ready, policy) in [
        ("crashing", "False", "AlwaysAllow"),
        ("ready", "True", "AlwaysAllow"),
        ("strict", "False", "IfHealthyBudget"),
    ] {
        cluster.add_pod(name, &node, json!({})).await;
        let status = json!({"status": {"conditions": [{"type": "Ready", "status": ready}]}});
        cluster.send("PATCH", &format!("/api/v1/{namespace}/pods/{name}/status"), status).await;
        cluster.add_budget(name, name, 1).await;
        let budget = format!("/apis/policy/v1/{namespace}/poddisruptionbudgets/{name}");
        cluster.send("PATCH", &budget, json!({"spec": {"unhealthyPodEvictionPolicy": policy}})).await;
        until("the budget is observed", async || {
            cluster.get(&budget).await["status"]["observedGeneration"] == 2
        })
        .await;

        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
        let path = format!("/api/v1/{namespace}/pods/{name}/eviction?dryRun=All");
        refused
            .extend(cluster.try_send("POST", &path, eviction).await.err().map(|_| format!("default/{name}")));
    }
    assert_eq!(refused, ["default/ready", "default/strict"]);
    assert_eq!(blocked(&plan(&stack, &instance).await), refused);
}
