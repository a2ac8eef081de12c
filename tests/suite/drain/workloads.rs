//! Pods that come back, pods on dead Nodes, and DaemonSets.

use offramp_model::drain::Outcome;
use offramp_tests::{
    kubernetes::paused::{Budget, How, Owner, Pod},
    sim::{Fault, Kind},
    sleep,
};

use super::{drains_clean, scene::*};
use crate::{assert_has, assert_within};

async fn is_drained_once_and_its_copy_asked_at_the_end(pod: Pod) {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    stack.set("MAX_DRAIN_SECONDS", 300);
    cluster.add_pod(&node, Pod { owner: Owner::Pinning, ..pod });
    let (release, _) = drains_clean(&stack, &node).await;
    assert_within(release.seconds, 10.0..20.0);
    let pods = cluster.state().pods().to_vec();
    let asked = Vec::from_iter(pods.iter().filter_map(|pod| Some(pod.stop.as_ref()?.at)));
    assert_eq!(asked.len(), 2, "the pod and its first copy are each asked once: {asked:?}");
    assert!(asked[1] >= pods[0].ended.unwrap(), "the copy was chased");
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_is_pinned_to_the_node_is_not_chased() {
    is_drained_once_and_its_copy_asked_at_the_end(Pod::slow("pinned", 10)).await;
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_tolerates_the_cordon_is_not_chased() {
    is_drained_once_and_its_copy_asked_at_the_end(Pod {
        tolerates_everything: true,
        ..Pod::slow("tolerant", 10)
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_comes_back_does_not_hold_a_spot_drain_or_a_drain_by_hand() {
    for by_hand in [false, true] {
        let (stack, cluster, node, _) = two_kubernetes_nodes();
        cluster.add_pod(&node, Pod { owner: Owner::Pinning, ..Pod::slow("pinned", 10) });
        match by_hand {
            true => drop(stack.drain_by_hand(&node)),
            false => drop(stack.world().warn_of_spot_interruption(&node)),
        }
        sleep(30.0).await;
        assert_eq!(only_record(&stack, &node).await.outcome, Some(Outcome::Clean));
        assert!(evictions(&cluster, "pinned") <= 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_lands_before_eviction_begins_is_drained_like_any_other() {
    let (stack, cluster, node, other) = two_kubernetes_nodes();
    stack.world().add_balancer("front", Kind::Alb, 30).with(&[&node, &other]);
    stack.world().scale_in(&node);
    sleep(15.0).await;
    cluster.add_pod(&node, Pod::slow("latecomer", 20));
    let (release, _) = super::left_clean(&stack, &node).await;
    assert!(cluster.pod("latecomer").ended.is_some_and(|at| at <= stack.seconds(release.at)));
}

#[tokio::test(start_paused = true)]
async fn an_unready_pod_on_a_dead_node_is_tried_once_and_not_awaited() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    cluster.add_pod(&node, Pod { ready: false, ..Pod::new("postgres") });
    cluster.state().budgets.push(Budget::over("postgres"));
    cluster.state().lose_kubelet(&node);
    stack.world().scale_in(&node);
    assert_within(stack.departed(&node).await.0.seconds, 0.0..15.0);
    assert_eq!((evictions(&cluster, "postgres"), deletions(&cluster)), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_budget_still_holds_a_ready_pod_on_a_dead_node_and_an_unready_one_on_a_live_node() {
    for ready in [true, false] {
        let (stack, cluster, node, _) = two_kubernetes_nodes();
        cluster.add_pod(&node, Pod { ready, ..Pod::new("postgres") });
        cluster.state().budgets.push(Budget::until("postgres", 100.0));
        if ready {
            cluster.state().lose_kubelet(&node);
        }
        assert_within(drains_clean(&stack, &node).await.0.seconds, 100.0..135.0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_daemon_set_pod_on_a_dead_node_is_not_awaited() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    cluster.add_pod(&node, Pod { grace: 600, ..Pod::daemon("agent") });
    cluster.state().lose_kubelet(&node);
    assert_within(drains_clean(&stack, &node).await.0.seconds, 0.0..15.0);
}

#[tokio::test(start_paused = true)]
async fn a_daemon_set_pod_that_is_registered_again_is_retired_and_its_group_awaited() {
    for kind in [Kind::Alb, Kind::Nlb] {
        let (stack, cluster, node, other) = two_kubernetes_nodes();
        let address = cluster.add_pod(&node, Pod::daemon("ingress"));
        cluster.add_pod(&other, Pod { name: "ingress-elsewhere".into(), ..Pod::daemon("ingress") });
        stack.world().add_balancer("edge", kind, 20).by_ip = true;
        cluster.start_ip_controller("edge", "ingress");
        stack.world().scale_in(&node);
        let (release, record) = stack.departed(&node).await;

        let lag = stack.world().nlb_lag;
        assert!(
            !stack.world().balancer("edge").serves(&address, None, lag, release.at),
            "it is still a target"
        );
        assert_within(release.seconds, 20.0..if kind == Kind::Alb { 100.0 } else { 300.0 });
        assert_eq!(stop_of(&cluster, "ingress").how, How::Deleted);
        assert_owns_up(&record, &["default/ingress", "edge"]);
        assert!(cluster.pod("ingress-elsewhere").is_live());
    }
}

#[tokio::test(start_paused = true)]
async fn a_daemon_set_pod_that_nobody_registers_again_stops_only_once_its_traffic_has_moved() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    let address = cluster.add_pod(&node, Pod::daemon("ingress"));
    stack.world().add_balancer("edge", Kind::Alb, 20).with(&[&address, "10.0.200.1"]);
    drains_clean(&stack, &node).await;
    assert_eq!(stop_of(&cluster, "ingress").in_traffic, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_target_that_is_registered_again_and_tolerates_our_taint_is_not_passed_over_in_silence() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    stack.set("MAX_DRAIN_SECONDS", 200);
    cluster.add_pod(&node, Pod { tolerates_everything: true, ..Pod::daemon("ingress") });
    stack.world().add_balancer("edge", Kind::Alb, 20).with(&["10.0.200.1"]);
    cluster.start_ip_controller("edge", "ingress");
    stack.world().scale_in(&node);
    assert_owns_up(&stack.departed(&node).await.1, &["default/ingress", "edge"]);
}

#[tokio::test(start_paused = true)]
async fn a_retired_pod_gets_its_grace_period() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    cluster.add_pod(&node, Pod { grace: 8, stops_in: 8, ..Pod::daemon("agent") });
    let (release, _) = drains_clean(&stack, &node).await;
    assert_within(stack.seconds(release.at) - stop_of(&cluster, "agent").at, 8.0..14.0);
    assert_eq!(cluster.state().pods().len(), 1, "it came back");
}

#[tokio::test(start_paused = true)]
async fn a_retired_pod_that_stops_early_is_not_awaited_for_the_rest_of_its_grace() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    cluster.add_pod(&node, Pod { grace: 600, stops_in: 5, ..Pod::daemon("agent") });
    assert_within(drains_clean(&stack, &node).await.0.seconds, 5.0..15.0);
}

#[tokio::test(start_paused = true)]
async fn a_retired_pod_does_not_hold_the_hook_past_the_deadline() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    stack.set("MAX_DRAIN_SECONDS", 60);
    cluster.add_pod(&node, Pod { grace: 600, stops_in: 600, ..Pod::daemon("agent") });
    stack.world().scale_in(&node);
    let (release, record) = stack.departed(&node).await;
    assert_within(release.seconds, 30.0..62.0);
    assert_owns_up(&record, &["default/agent"]);
}

#[tokio::test(start_paused = true)]
async fn a_daemon_set_pod_is_retired_in_time_for_its_grace_when_the_drain_runs_out_of_time() {
    let (stack, cluster, node, other) = two_kubernetes_nodes();
    stack.set("MAX_DRAIN_SECONDS", 200);
    cluster.add_pod(&node, Pod { grace: 40, stops_in: 40, ..Pod::daemon("agent") });
    stack.world().add_balancer("uploads", Kind::Alb, 3600).with(&[&node, &other]);
    super::is_forced(&stack, &node).await;
    assert_within(stop_of(&cluster, "agent").at, 100.0..160.0);
}

#[tokio::test(start_paused = true)]
async fn the_record_names_a_daemon_set_pod_that_tolerates_our_taint() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    cluster.add_pod(&node, Pod { tolerates_everything: true, ..Pod::daemon("ebs-csi-node") });
    cluster
        .add_pod(&node, Pod { tolerates_everything: true, host_network: true, ..Pod::daemon("kube-proxy") });
    let (_, record) = drains_clean(&stack, &node).await;
    assert_has(&record.warnings, "default/ebs-csi-node");
    assert_has(&record.warnings, "reap");
    assert!(!remarks(&record).contains("kube-proxy") && deletions(&cluster) == 0);
}

#[tokio::test(start_paused = true)]
async fn a_spot_drain_that_stops_a_pod_in_traffic_says_so() {
    let (stack, cluster, node, other) = two_kubernetes_nodes();
    cluster.add_pod(&node, Pod::new("web"));
    cluster.state().add_service("web", 80);
    stack.world().add_balancer("front", Kind::Alb, 30).with(&[&node, &other]);
    stack.world().warn_of_spot_interruption(&node);
    sleep(130.0).await;
    assert_eq!(stop_of(&cluster, "web").in_traffic, ["front"]);
    assert_owns_up(&only_record(&stack, &node).await, &["default/web", "front"]);
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_the_deadline_stops_in_traffic_is_named() {
    let (stack, cluster, node, other) = two_kubernetes_nodes();
    // Its grace must begin after 60 s, when not even the short wait is over.
    stack.set("MAX_DRAIN_SECONDS", 120);
    cluster.add_pod(&node, Pod { grace: 90, ..Pod::new("web") });
    cluster.state().add_service("web", 80);
    stack.world().add_balancer("front", Kind::Alb, 100).with(&[&node, &other]);
    stack.world().scale_in(&node);
    let (_, record) = stack.departed(&node).await;
    assert_eq!(stop_of(&cluster, "web").in_traffic, ["front"]);
    assert_owns_up(&record, &["default/web", "front"]);
}

#[tokio::test(start_paused = true)]
async fn a_volume_is_awaited_until_it_has_detached() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    cluster.add_pod(&node, Pod { detaches_in: Some(20.0), ..Pod::new("postgres") });
    let (release, record) = drains_clean(&stack, &node).await;
    assert_within(release.seconds, 22.0..35.0);
    assert!(record.warnings.is_empty(), "{:?}", record.warnings);
}

#[tokio::test(start_paused = true)]
async fn the_steps_are_events_on_the_node() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    cluster.add_pod(&node, Pod::new("web"));
    let (_, record) = drains_clean(&stack, &node).await;
    let events = cluster.state().events.clone();
    assert!(events.len() >= 4, "{events:?}");
    for about in events.iter().map(|event| &event["involvedObject"]) {
        assert_eq!((about["kind"].as_str(), about["name"].as_str()), (Some("Node"), record.node.as_deref()));
    }
}

#[tokio::test(start_paused = true)]
async fn an_event_that_cannot_be_written_stops_nothing() {
    for fault in [Fault::Denied, Fault::Hang] {
        let (stack, cluster, node, _) = two_kubernetes_nodes();
        cluster.add_pod(&node, Pod::new("web"));
        cluster.state().intercept(move |_, request| (request.resource == "events").then_some(fault));
        assert_within(drains_clean(&stack, &node).await.0.seconds, 2.0..10.0);
        sleep(60.0).await;
        assert_eq!(stack.errors(), [""; 0]);
    }
}
