//! Single requests to the gate's binary, through a real API server and straight to its URL.

use offramp_gate_rules::MOST_BYTES;
use offramp_model::{marks::EXCLUDE_LABEL, settings::Mode};
use offramp_tests::{
    gate::{Gate, LiveCluster, Party::Kubectl, TOKEN, eviction, update},
    kubernetes::merge,
    process::free_port,
    sim::Fault,
    stack::{Stack, scheduled},
    until,
};
use serde_json::{Value, json};

use crate::assert_has;

fn failures(stack: &Stack) -> f64 {
    stack.log().iter().filter_map(|line| line["GateFailures"].as_f64()).sum()
}

fn assert_token_is_in_no_log(stack: &Stack) {
    assert!(!stack.log().is_empty() && !json!(stack.log()).to_string().contains(&TOKEN[..20]));
}

#[tokio::test]
async fn what_need_not_wait_is_allowed_with_nothing_stored_or_labelled() {
    let it = LiveCluster::start(2, 300).await;
    let (staying, cordoned) = (&it.nodes[0].1, &it.nodes[1].1);
    it.install_webhook().await;
    let asked = it.gate.usage().requests;
    it.drainer(Kubectl, 1).give_sign().await;
    it.cluster.patch_node(staying, json!({"metadata": {"labels": {EXCLUDE_LABEL: "karpenter"}}})).await;
    it.cluster.patch_node(staying, json!({"metadata": {"labels": {EXCLUDE_LABEL: null}}})).await;
    assert_eq!(it.gate.usage().requests, asked, "an ordinary update of a Node reached the gate");

    let mut nodes = vec![staying.clone()];
    for patch in [
        json!({"spec": {"taints": [{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]}}),
        json!({"spec": {"unschedulable": true}, "status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}),
        json!({"spec": {"unschedulable": true, "providerID": "aws:///us-east-1a/0f3e/fargate-ip-10-0-0-1"}}),
    ] {
        nodes.push(it.cluster.add_node_with(patch).await.1);
    }
    for (index, node) in nodes.iter().enumerate() {
        it.cluster.add_pod(&format!("free-{index}"), node, json!({})).await;
        it.drainer(Kubectl, 0).evict(&format!("free-{index}")).await.unwrap();
    }
    assert_eq!(it.drainer(Kubectl, 0).evict("absent").await.unwrap_err().0, 404);

    it.cluster.add_pod("held", cordoned, json!({})).await;
    let (path, object) =
        ("/api/v1/namespaces/default/pods/held/eviction", &eviction("held")["request"]["object"]);
    it.cluster.create(&format!("{path}?dryRun=All"), object.clone()).await;
    it.cluster.create(path, merge(object.clone(), json!({"deleteOptions": {"dryRun": ["All"]}}))).await;
    assert_eq!(it.gate.usage().requests, asked + 7);

    let lie = json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z", "labels": {EXCLUDE_LABEL: "karpenter"}}});
    for name in [staying, cordoned] {
        let response = it.gate.review(&update(&merge(it.cluster.node(name).await, lie.clone()))).await;
        assert_eq!(response["allowed"], true);
    }
    assert!(it.stack.world().table.is_empty());
    it.stack.set("GATE_MODE", "observe");
    it.drainer(Kubectl, 1).evict("held").await.unwrap();
    assert_eq!(it.stack.logged("would hold")[0]["node"], *cordoned);

    assert_eq!(Vec::from_iter(it.stack.world().table.keys().map(|(pk, _)| pk.clone())), ["observation"]);
    assert!(it.cluster.requests("patch", "nodes").is_empty());
    assert!(failures(&it.stack) == 0.0 && it.stack.log().iter().any(|line| line["GateFailures"] == 0.0));
    assert_eq!(it.stack.world().count("elasticloadbalancing"), 0);
    assert_token_is_in_no_log(&it.stack);
}

#[tokio::test]
async fn an_eviction_goes_through_when_the_table_the_cluster_or_the_gate_is_down() {
    let it = LiveCluster::start(2, 300).await;
    let kubectl = it.drainer(Kubectl, 0);
    it.install_webhook().await;
    kubectl.give_sign().await;
    let evict = async |pod: &str| {
        it.cluster.add_pod(pod, &it.nodes[0].1, json!({})).await;
        kubectl.evict(pod).await
    };
    for (index, (call, fault)) in
        [("GetItem", Fault::Hang), ("PutItem", Fault::Denied), ("DescribeCluster", Fault::ServerError)]
            .into_iter()
            .enumerate()
    {
        it.stack.set("GATE_MODE", "act").world().fail(call, "", fault);
        evict(&format!("pod-{index}")).await.unwrap();
        until("it has counted the failure", async || failures(&it.stack) == 1.0 + index as f64).await;
        it.stack.world().heal();
    }
    assert_has(&it.stack.logged("allowed after a failure")[1]["error"], "dynamodb:PutItem");
    it.gate.reserve(0);
    evict("throttled").await.unwrap();
    it.gate.reserve(50);
    it.stack.set("GATE_TOKEN", &TOKEN[..25]);
    evict("crashed").await.unwrap();
    assert_has(it.stack.errors(), "OFFRAMP_GATE_TOKEN");
    it.stack.set("GATE_TOKEN", TOKEN);
    assert_eq!(evict("held").await.unwrap_err().0, 429);

    assert_eq!(it.cluster.kubectl("delete validatingwebhookconfiguration offramp-gate").await.code, 0);
    until("the emergency switch works", async || kubectl.evict("held").await.is_ok()).await;
    assert!(it.gate.holds()[0].is_in_force(jiff::Timestamp::now()));
    assert_token_is_in_no_log(&it.stack);
}

#[tokio::test]
async fn a_wrong_token_junk_and_a_huge_review_are_answered_before_any_call() {
    let stack = Stack::of_binaries().await;
    let (gate, review, path) =
        (Gate::deploy(&stack, "act"), eviction("web").to_string(), format!("/{TOKEN}"));
    assert_has(stack.invoke("gate", scheduled()).await.unwrap_err(), "OFFRAMP_CLUSTER_NAME is not set");
    stack.set("CLUSTER_NAME", "prod");
    assert_has(stack.invoke("gate", scheduled()).await.unwrap_err(), "takes requests to its function URL");
    for wrong in ["/", &path[..path.len() - 1], &format!("{path}/x")] {
        assert_eq!(gate.post(wrong, &review).await.0, 404);
    }
    for junk in ["", "{", "[]", &json!({"request": TOKEN}).to_string()] {
        assert_eq!(gate.post(&path, junk).await.0, 400);
    }
    let huge = format!(r#"{{"kind":"AdmissionReview","request":{{"uid":"7",{}"#, "x".repeat(MOST_BYTES));
    let (status, body) = gate.post(&path, &huge).await;
    let response = &serde_json::from_str::<Value>(&body).unwrap()["response"];
    assert_eq!(json!([status, response["uid"], response["allowed"]]), json!([200, "7", true]));
    assert_eq!((stack.world().calls.len(), failures(&stack)), (0, 1.0));
    assert_token_is_in_no_log(&stack);
}

#[tokio::test]
async fn doctor_says_whether_the_webhook_is_installed_is_called_and_works() {
    let it = LiveCluster::start(0, 0).await;
    let finds = async |mode, part: &str| {
        until(part, async || matches!(&it.doctor(mode).await[..], [only] if only.detail.contains(part)))
            .await;
    };
    let on = Some(Mode::Act);
    finds(on, "not installed").await;
    assert_eq!(it.doctor(None).await, []);

    let (url, authority) = it.gate.serve().await;
    it.apply_manifests(&format!("{url}an-earlier-token"), &authority).await;
    until("the gate is called", async || it.doctor(on).await.len() == 1 && it.gate.usage().requests > 0)
        .await;
    finds(on, "no gate answered").await;
    it.apply_manifests(&format!("https://127.0.0.1:{}/{TOKEN}", free_port()), &authority).await;
    finds(None, "the gate is off").await;

    it.install_webhook().await;
    let other = it.stack.set("TABLE", "staging").offramp("operator");
    it.stack.set("TABLE", "offramp");
    assert_has(offramp_gate::examine(&other, on).await.unwrap(), "points at the stack offramp");
    it.stack.world().fail("GetItem", "", Fault::Denied);
    finds(on, "dynamodb:GetItem").await;
    it.stack.world().heal();
    assert_eq!(it.cluster.kubectl("delete clusterrolebinding offramp-gate").await.code, 0);
    finds(on, r#"User "gate" cannot get"#).await;
    assert!(it.stack.world().table.is_empty());
}
