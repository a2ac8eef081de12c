//! Whole drains that spend a PodDisruptionBudget, on the real disruption controller.

use jiff::Timestamp;
use offramp_model::drain::{Outcome, Record, Step};
use offramp_tests::{gate::LiveCluster, sim::Kind, sleep, until};
use serde_json::{Value, json};

use crate::assert_has;

const PORT: u16 = 30_080;

/// Four nodes behind a `Local` Service. `pods` are how many each of the first two has, under a budget that has room for one.
async fn under_a_budget(pods: [usize; 2], delay: i64) -> LiveCluster {
    let live = LiveCluster::start(4, delay).await;
    let LiveCluster { stack, cluster, nodes, .. } = &live;
    stack.world().add_balancer("web", Kind::Alb, delay).tagged();
    nodes.iter().for_each(|(instance, _)| _ = stack.world().balancer("web").register(instance, PORT));
    let ports = json!([{"port": 80, "nodePort": PORT}]);
    cluster
        .add_service("web", json!({"type": "NodePort", "externalTrafficPolicy": "Local", "ports": ports}))
        .await;
    cluster.start_controller_manager();
    cluster.add_replica_set("web", 0).await;

    let open_only = async |open: &[usize]| {
        for (index, (_, name)) in nodes.iter().enumerate() {
            cluster
                .patch_node(
                    name,
                    json!({"spec": {"unschedulable": (!open.contains(&index)).then_some(true)}}),
                )
                .await;
        }
        // The scheduler's stand-in may be in the middle of a round.
        sleep(1.0).await;
    };
    let mut replicas = 0;
    for (node, count) in pods.into_iter().enumerate() {
        open_only(&[node]).await;
        replicas += count;
        cluster
            .send(
                "PATCH",
                "/apis/apps/v1/namespaces/default/replicasets/web",
                json!({"spec": {"replicas": replicas}}),
            )
            .await;
        until("its pods run", async || cluster.live_pods("web", &nodes[node].1).await.len() == count).await;
    }
    open_only(&[0, 1, 2, 3]).await;
    cluster.add_budget("web", "web", replicas as u32 - 1).await;
    until("the budget has room", async || status(&live).await["disruptionsAllowed"] == 1).await;
    live
}

async fn status(live: &LiveCluster) -> Value {
    live.cluster.get("/apis/policy/v1/namespaces/default/poddisruptionbudgets/web").await["status"].take()
}

fn is_draining(live: &LiveCluster, node: usize) -> bool {
    live.stack.world().balancer("web").of(&live.nodes[node].0).all(|target| target.deregistered.is_some())
}

#[tokio::test]
async fn a_budget_has_no_room_while_its_pod_is_out_and_gets_it_back_from_a_drain_that_is_called_off_or_killed()
 {
    let live = under_a_budget([1, 1], 300).await;
    let sees_it_spent = async |node: usize| {
        until("it is draining", async || is_draining(&live, node)).await;
        let pod = live.cluster.live_pods("web", &live.nodes[node].1).await.remove(0);
        let status = status(&live).await;
        assert!(
            status["disruptionsAllowed"] == 0
                && status["disruptedPods"][pod["metadata"]["name"].as_str().unwrap()].is_string(),
            "{status}"
        );
    };

    let called_off = live.stack.drain_by_hand(&live.nodes[0].0);
    sees_it_spent(0).await;
    let restored =
        offramp_drain::by_hand::restore(&live.stack.offramp("operator"), &live.nodes[0].0.parse().unwrap())
            .await;
    assert_eq!(restored.unwrap().failures, [""; 0]);
    called_off.await.unwrap().unwrap();
    assert_eq!(status(&live).await["disruptionsAllowed"], 1);

    let doomed = live.stack.drain_by_hand(&live.nodes[1].0);
    sees_it_spent(1).await;
    doomed.abort();
    let killed = Timestamp::now();
    until("the entry has lapsed", async || status(&live).await["disruptionsAllowed"] == 1).await;
    assert!(Timestamp::now().duration_since(killed).as_secs() <= 125);
}

/// Gives the two records, the earlier to leave first.
async fn both_leave(live: &LiveCluster) -> [Record; 2] {
    let [first, second] = [0, 1].map(|node| &live.nodes[node].0);
    live.stack.world().scale_in(first);
    live.stack.world().scale_in(second);
    let mut records = [live.stack.departed(first).await.1, live.stack.departed(second).await.1];
    records.sort_by_key(|record| record.at(Step::Excluded));
    assert!(records.iter().all(|record| record.outcome == Some(Outcome::Clean)), "{records:#?}");
    assert!(records[0].at(Step::Evicting) < records[1].at(Step::Excluded), "{records:#?}");
    records
}

#[tokio::test]
async fn two_nodes_and_two_pods_on_one_never_block_each_others_evictions() {
    let live = under_a_budget([2, 1], 4).await;
    both_leave(&live).await;
    let spends = live.cluster.requests("patch", "poddisruptionbudgets");
    assert!(spends.iter().any(|request| request["responseStatus"]["code"] == 200));
    assert!(
        live.cluster.requests("delete", "pods").is_empty() && status(&live).await["disruptedPods"].is_null()
    );
}

#[tokio::test]
async fn without_the_right_nodes_still_leave_one_at_a_time_and_doctor_names_it() {
    let live = under_a_budget([1, 1], 4).await;
    let path = "/apis/rbac.authorization.k8s.io/v1/clusterroles/offramp-drain";
    let mut rules = live.cluster.get(path).await["rules"].take();
    rules.as_array_mut().unwrap().retain(|rule| rule["resources"][0] != "poddisruptionbudgets/status");
    live.cluster.send("PATCH", path, json!({"rules": rules})).await;

    both_leave(&live).await;
    let spends = live.cluster.requests("patch", "poddisruptionbudgets");
    assert!(!spends.is_empty() && spends.iter().all(|request| request["responseStatus"]["code"] == 403));
    assert_has(
        live.stack.invoke("drain", crate::sample("doctor")).await,
        "patch poddisruptionbudgets/status",
    );
}
