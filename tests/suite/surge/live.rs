//! On the real controllers, under live traffic.

use offramp_model::{drain::Outcome, surge::Surged};
use offramp_tests::{
    gate::{LiveCluster, Party},
    lone_apps::{APPS, LoneApps, ask_for_surges, install_surge},
    sleep, until,
};
use serde_json::{Value, json};

/// All three apps are on node 0, which leaves with no label. They move to node 1, which leaves with it.
async fn loses_requests_only_without_the_label(leave: impl AsyncFn(&LiveCluster, usize)) {
    let live = LiveCluster::start(3, 0).await;
    live.stack.world().balancers.remove("web");
    live.cluster.start_controller_manager();
    live.install_webhook().await;
    install_surge(&live.cluster).await;
    let apps = LoneApps::deploy(&live, &[0, 1, 2]).await;

    apps.cordon(1, false).await;
    let ((), without) = apps.under_traffic(leave(&live, 0)).await;
    // Nothing here dates a cordon or a deletion, so a pod from the minute before may have got past the gate.
    sleep(61.0).await;
    ask_for_surges(&live.cluster, true).await;
    apps.cordon(2, false).await;
    let ((), with) = apps.under_traffic(leave(&live, 1)).await;
    println!("{without:?} without the label, {with:?} with it");

    let latest = async || live.stack.records(&live.nodes[1].0).await.pop().unwrap();
    until("its record has an outcome", async || latest().await.outcome.is_some()).await;
    let record = latest().await;
    assert!(without.iter().all(|tally| tally.failed > 0), "{without:?}");
    assert!(with.iter().all(|tally| tally.failed == 0 && tally.sent > 100), "{with:?} {record:#?}");
    assert_eq!(
        (record.outcome, super::surged(&record)),
        (Some(Outcome::Clean), vec![Surged::Replaced; 3]),
        "{record:#?}"
    );
    for app in APPS {
        let pods = apps.pods(app).await;
        assert_eq!(
            (pods.len(), &pods[0]["metadata"]["ownerReferences"][0]["kind"]),
            (1, &json!("ReplicaSet"))
        );
    }
}

#[tokio::test]
async fn a_hook_loses_a_lone_replicas_requests_only_without_the_label() {
    loses_requests_only_without_the_label(async |live, node| {
        let (instance, name) = &live.nodes[node];
        live.stack.world().scale_in(instance);
        live.stack.departed(instance).await;
        live.cluster.send("DELETE", &format!("/api/v1/nodes/{name}"), Value::Null).await;
    })
    .await;
}

#[tokio::test]
async fn a_drain_by_hand_loses_a_lone_replicas_requests_only_without_the_label() {
    loses_requests_only_without_the_label(async |live, node| {
        live.stack.drain_by_hand(&live.nodes[node].0).await.unwrap().unwrap();
    })
    .await;
}

#[tokio::test]
async fn kubectl_drain_loses_a_lone_replicas_requests_only_without_the_label() {
    loses_requests_only_without_the_label(async |live, node| _ = live.drain(Party::Kubectl, node).await)
        .await;
}

#[tokio::test]
async fn karpenter_loses_a_lone_replicas_requests_only_without_the_label() {
    loses_requests_only_without_the_label(async |live, node| _ = live.drain(Party::Karpenter, node).await)
        .await;
}
