//! Whole drains on a real API server, with the webhook configuration as it is printed.

use futures::future::join_all;
use jiff::Timestamp;
use offramp_model::{marks::EXCLUDE_LABEL, seconds};
use offramp_tests::{
    gate::{
        LiveCluster,
        Party::{self, Autoscaler, Karpenter, Kubectl},
    },
    sim::{Fault, Kind},
    stack::scheduled,
    until,
};
use serde_json::json;

use super::{ending, records};
use crate::{assert_has, assert_within};

async fn gated(nodes: usize, delay: i64) -> LiveCluster {
    let it = LiveCluster::start(nodes, delay).await;
    for (index, (_, node)) in it.nodes.iter().enumerate() {
        it.cluster.add_pod(&format!("pod-{index}"), node, json!({})).await;
    }
    it.install_webhook().await;
    it
}

async fn ended(it: &LiveCluster, node: usize) -> String {
    let instance = &it.nodes[node].0;
    until("its record has an outcome", async || ending(&it.stack, instance) != "none none").await;
    ending(&it.stack, instance)
}

fn is_registered(it: &LiveCluster, node: usize) -> bool {
    it.stack.world().balancer("web").of(&it.nodes[node].0).any(|target| target.deregistered.is_none())
}

/// Drains node 0 without the webhook, and node 1 with it.
async fn loses_requests_only_without_the_gate(party: Party) -> LiveCluster {
    let it = LiveCluster::start(3, 8).await;
    let serves = it.run_app().await;
    let (_, without) = it.drain_under_traffic(party, 0, &serves).await;
    it.install_webhook().await;
    let (seen, with) = it.drain_under_traffic(party, 1, &serves).await;
    println!("{party:?}: {without:?} without the gate, {with:?} with it");
    assert!(without.failed > 0 && with.failed == 0 && with.sent > 50, "{without:?} {with:?}");
    assert!(seen.still_serving.is_empty() && !seen.evicted.is_empty(), "{seen:?}");
    assert_has(
        &seen.refusals[0],
        &format!("waiting for {} to leave its load balancers, until", it.nodes[1].1),
    );
    // The controller takes a tainted Node out before drain looks, and these Nodes are too new to have surely served by then.
    let expected = if party == Autoscaler { "interrupted unproved" } else { "clean finished" };
    assert_eq!((ended(&it, 1).await.as_str(), records(&it.stack, &it.nodes[1].0)), (expected, 1));
    assert!(
        !it.cluster.requests("create", "pods").iter().any(|it| it["objectRef"]["subresource"] == "eviction")
    );
    it
}

#[tokio::test]
async fn kubectl_drain_loses_requests_only_without_the_gate() {
    loses_requests_only_without_the_gate(Kubectl).await;
}

#[tokio::test]
async fn cluster_autoscaler_loses_requests_only_without_the_gate() {
    loses_requests_only_without_the_gate(Autoscaler).await;
}

#[tokio::test]
async fn karpenter_loses_requests_only_without_the_gate() {
    loses_requests_only_without_the_gate(Karpenter).await;
}

#[tokio::test]
async fn the_hook_after_cluster_autoscaler_leaves_only_the_group_that_no_controller_manages() {
    let it = gated(3, 5).await;
    let instance = &it.nodes[0].0;
    it.stack.set("GATE_AUTOSCALER_HOLD_SECONDS", 9);
    it.stack.world().add_balancer("unmanaged", Kind::Alb, 1).with(&[instance, &it.nodes[1].0]);
    assert_eq!(it.drain(Autoscaler, 0).await.still_serving, ["unmanaged"]);
    assert_eq!(it.stack.departed(instance).await.0.still_serving, [""; 0]);
    // Its pod was evicted while `unmanaged` could still reach it.
    assert_eq!(
        (ended(&it, 0).await.as_str(), records(&it.stack, instance)),
        ("interrupted traffic_at_risk", 1)
    );
    assert_eq!(it.stack.world().balancer("unmanaged").removals(instance), 1);
}

#[tokio::test]
async fn a_node_serves_again_when_cluster_autoscaler_takes_its_taint_back() {
    let it = gated(2, 300).await;
    let (autoscaler, before) = (it.drainer(Autoscaler, 0), it.cluster.node(&it.nodes[0].1).await);
    autoscaler.give_sign().await;
    assert_eq!(autoscaler.evict("pod-0").await.unwrap_err().0, 429);
    until("it is draining", async || !is_registered(&it, 0)).await;
    autoscaler.take_sign_back().await;
    assert_eq!(ended(&it, 0).await, "interrupted called_off");
    until("drain has ended", async || it.stack.is_idle()).await;
    it.stack.invoke("drain", scheduled()).await.unwrap();
    let after = it.cluster.node(&it.nodes[0].1).await;
    assert!(
        ["labels", "annotations"].iter().all(|it| after["metadata"][it] == before["metadata"][it]),
        "{after}"
    );
    until("it serves again", async || is_registered(&it, 0)).await;
    assert!(it.gate.holds().is_empty() && it.cluster.is_live("pod-0").await);
}

#[tokio::test]
async fn half_of_the_nodes_stay_in_their_load_balancers_when_most_are_cordoned() {
    let it = gated(6, 1).await;
    let deschedule = async |node: usize| {
        let descheduler = it.drainer(Kubectl, node);
        descheduler.give_sign().await;
        until("it is evicted", async || descheduler.evict(&format!("pod-{node}")).await.is_ok()).await;
    };
    join_all((0..5).map(deschedule)).await;
    assert_eq!((0..6).filter(|node| is_registered(&it, *node)).count(), 3);
    assert_eq!((it.stack.logged("stored a hold").len(), it.gate.holds().len()), (5, 5));
}

#[tokio::test]
async fn karpenter_ends_an_empty_node_only_once_it_has_left_or_its_node_claim_is_due() {
    let it = LiveCluster::start(3, 2).await;
    it.install_webhook().await;
    it.stack.world().add_balancer("unmanaged", Kind::Alb, 2).with(&[&it.nodes[0].0, &it.nodes[2].0]);
    let seen = it.drain(Karpenter, 0).await;
    assert!(!seen.refusals.is_empty() && seen.still_serving.is_empty(), "{seen:?}");
    assert!(it.cluster.node(&it.nodes[0].1).await.is_null());

    it.stack.world().balancer("web").delay = 300;
    let due = Timestamp::from_second((Timestamp::now() + seconds(10)).as_second()).unwrap();
    let annotations = json!({"karpenter.sh/nodeclaim-termination-timestamp": due});
    it.cluster
        .add_node_claim(&it.nodes[1].1, json!({"metadata": {"name": "claim", "annotations": annotations}}))
        .await;
    let seen = it.drain(Karpenter, 1).await;
    assert!(seen.refusals.last().unwrap().0 < due && Timestamp::now() >= due, "{seen:?}");
    assert_eq!(seen.still_serving, ["web"]);
}

#[tokio::test]
async fn kubectl_is_let_through_at_the_cap_and_for_a_last_healthy_target() {
    let it = gated(4, 300).await;
    it.stack.set("GATE_MAX_HOLD_SECONDS", 9);
    it.stack.world().add_balancer("only", Kind::Alb, 300).with(&[&it.nodes[1].0]);
    let (capped, last) = tokio::join!(it.drain(Kubectl, 0), it.drain(Kubectl, 1));
    assert_eq!(
        [ended(&it, 0).await, ended(&it, 1).await],
        ["interrupted hold_capped", "interrupted last_target"]
    );
    assert!(capped.evicted == ["pod-0"] && capped.still_serving == ["web"], "{capped:?}");
    assert!(last.evicted == ["pod-1"] && is_registered(&it, 1), "{last:?}");
    assert!(it.cluster.node(&it.nodes[1].1).await["metadata"]["labels"][EXCLUDE_LABEL].is_null());
}

#[tokio::test]
async fn kubectl_is_let_through_after_half_a_minute_if_drain_never_wakes() {
    let it = gated(2, 300).await;
    it.stack.world().intercept(|_, call| (call.role == "drain").then_some(Fault::Denied));
    let began = Timestamp::now();
    assert_eq!(it.drain(Kubectl, 0).await.evicted, ["pod-0"]);
    assert_within(Timestamp::now().duration_since(began).as_secs_f64(), 30.0..140.0);
    assert_eq!(it.stack.logged("stored a hold").len(), 1);
}

#[tokio::test]
async fn our_own_drains_pass_by_hook_and_by_hand() {
    let it = gated(3, 1).await;
    let asked = it.gate.usage().requests;
    it.stack.world().scale_in(&it.nodes[0].0);
    it.stack.departed(&it.nodes[0].0).await;
    assert_eq!(it.gate.usage().requests, asked, "the webhook was called for drain");
    it.stack.drain_by_hand(&it.nodes[1].0).await.unwrap().unwrap();
    assert_eq!([ended(&it, 0).await, ended(&it, 1).await], ["clean finished"; 2]);
    assert!(it.gate.usage().requests > asked && it.gate.holds().is_empty());
    assert!(!it.cluster.is_live("pod-0").await && !it.cluster.is_live("pod-1").await);
}
