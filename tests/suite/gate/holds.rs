//! Drain's side of a hold.

use futures::future::join_all;
use offramp_model::marks::{EXCLUDE_LABEL, MARKS_ANNOTATION};
use offramp_tests::{
    gate::{
        Flood,
        Party::{self, Autoscaler, Karpenter, Kubectl},
        flood,
    },
    kubernetes::paused::Pod,
    sim::Kind,
    sleep,
};
use serde_json::json;

use super::{Scene, ending, records};
use crate::{assert_has, assert_within};

#[tokio::test(start_paused = true)]
async fn each_party_waits_until_traffic_has_moved_and_little_longer() {
    for party in Party::ALL {
        let it = Scene::new(3, 40);
        let seen = it.drain(party, 0).await;
        let (at, in_traffic) = it.stop(0);
        assert!(
            !in_traffic && seen.still_serving.is_empty() && seen.evicted == ["web-0"],
            "{party:?} {seen:?}"
        );
        assert_within(at, 40.0..62.0);
        sleep(120.0).await;
        assert_eq!(
            (ending(&it.stack, &it.nodes[0]), records(&it.stack, &it.nodes[0])),
            ("clean finished".into(), 1)
        );
        assert_eq!(it.stack.errors(), [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hold_labels_cordons_only_a_deleted_node_and_stops_no_pod() {
    for (party, deregisters) in [(Autoscaler, false), (Karpenter, true)] {
        let it = Scene::new(3, 10);
        it.stack.world().add_balancer("unmanaged", Kind::Alb, 10).with(&[&it.nodes[0], &it.nodes[1]]);
        it.cluster.add_pod(&it.nodes[0], Pod::daemon("logs"));
        it.drainer(party, 0).without_cordon().give_sign().await;
        it.drainer(party, 0).evict("web-0").await.unwrap_err();
        sleep(200.0).await;

        let node = it.cluster.state().node(&it.nodes[0]).clone();
        let marks = if deregisters { r#"[\"cordon\",\"exclude\"]"# } else { r#"[\"exclude\"]"# };
        assert_has(&node["metadata"]["annotations"][MARKS_ANNOTATION], marks);
        assert_eq!(node["spec"]["unschedulable"] == true, deregisters);
        assert!(it.cluster.state().pods().iter().all(Pod::is_live));
        assert_eq!(it.stack.world().balancer("unmanaged").removals(&it.nodes[0]) > 0, deregisters);
        let expected = if deregisters { "clean finished" } else { "interrupted traffic_at_risk" };
        assert_eq!(ending(&it.stack, &it.nodes[0]), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_target_that_no_controller_takes_out_is_waited_for_half_a_minute_and_named() {
    let it = Scene::new(3, 0);
    it.stack.world().add_balancer("unmanaged", Kind::Alb, 300).with(&[&it.nodes[0], &it.nodes[1]]);
    assert_eq!(it.drain(Kubectl, 0).await.still_serving, ["unmanaged"]);
    assert_within(it.stop(0).0, 30.0..55.0);
    assert_has(&it.stack.stored_record(&it.nodes[0])["warnings"], "still registered with unmanaged");
}

#[tokio::test(start_paused = true)]
async fn a_hold_ends_at_its_cap_and_alarms_nobody() {
    for (party, cap) in [(Kubectl, 420.0), (Karpenter, 420.0), (Autoscaler, 90.0)] {
        let it = Scene::new(3, 600);
        // Or the short wait would fit.
        it.stack.set("STOP_DELAY_SECONDS", 600);
        let seen = it.drain(party, 0).await;
        assert_within(it.stop(0).0, cap..cap + 12.0);
        assert!(!seen.gave_up);
        sleep(10.0).await;
        if party == Autoscaler {
            // The hook waits for the rest of the delay, but the pod has gone in traffic.
            let (release, _) = it.stack.departed(&it.nodes[0]).await;
            assert_within(it.stack.seconds(release.at), 600.0..630.0);
        }
        let expected =
            if party == Autoscaler { "interrupted traffic_at_risk" } else { "interrupted hold_capped" };
        assert_eq!((ending(&it.stack, &it.nodes[0]), records(&it.stack, &it.nodes[0])), (expected.into(), 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_hold_is_renewed_from_one_invocation_to_the_next() {
    let it = Scene::new(3, 300);
    it.stack.set_timeout(70);
    it.drain(Kubectl, 0).await;
    let (at, in_traffic) = it.stop(0);
    assert!(!in_traffic && at < 380.0, "{at}");
}

#[tokio::test(start_paused = true)]
async fn a_last_healthy_target_is_let_go_at_once_and_stays_registered() {
    // For Cluster Autoscaler's taint, the controller has taken it out already.
    for party in [Kubectl, Karpenter] {
        let it = Scene::new(3, 300);
        it.stack.world().add_balancer("only", Kind::Alb, 300).tagged().with(&[&it.nodes[0]]);
        it.drainer(party, 0).give_sign().await;
        it.drainer(party, 0).evict("web-0").await.unwrap_err();
        sleep(5.0).await;
        it.drainer(party, 0).evict("web-0").await.unwrap();
        sleep(60.0).await;
        assert_eq!(ending(&it.stack, &it.nodes[0]), "interrupted last_target", "{party:?}");
        assert_eq!(it.stack.world().still_serving(&it.nodes[0]), ["only", "web"]);
        assert_eq!((it.cluster.excluded().len(), it.stack.world().count("Deregister")), (0, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn the_hook_that_follows_repeats_no_wait_and_does_what_the_hold_left_out() {
    let it = Scene::new(3, 60);
    it.stack
        .world()
        .add_balancer("unmanaged", Kind::Alb, 5)
        .register(&it.nodes[0], 81)
        .register(&it.nodes[1], 81);
    it.cluster.state().add_cluster_service("api", 81);
    it.cluster.add_pod(&it.nodes[0], Pod::daemon("logs"));
    assert_eq!(it.drain(Autoscaler, 0).await.still_serving, ["unmanaged"]);
    let (release, record) = it.stack.departed(&it.nodes[0]).await;
    assert_within(release.seconds, 5.0..25.0);
    assert!(release.still_serving.is_empty() && !it.cluster.pod("logs").is_live() && !it.stop(0).1);
    assert_eq!(
        (ending(&it.stack, &it.nodes[0]), records(&it.stack, &it.nodes[0])),
        ("clean finished".into(), 1)
    );
    assert_eq!(
        Vec::from_iter(record.warnings),
        ["it is still registered with unmanaged, since no controller took it out"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_party_that_evicts_while_our_hook_runs_waits_for_the_hooks_drain() {
    let it = Scene::new(3, 60);
    it.stack.world().scale_in(&it.nodes[0]);
    sleep(3.0).await;
    let seen = it.drain(Kubectl, 0).await;
    assert!(!seen.refusals.is_empty() && !it.stop(0).1);
    assert_within(it.stack.departed(&it.nodes[0]).await.0.seconds, 60.0..90.0);
    sleep(120.0).await;
    assert_eq!(
        (ending(&it.stack, &it.nodes[0]), records(&it.stack, &it.nodes[0])),
        ("clean finished".into(), 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_sign_that_is_taken_back_takes_our_label_with_it_and_the_node_can_be_held_again() {
    for (party, taken_back_at, first_ending) in
        [(Kubectl, 20.0, "interrupted called_off"), (Autoscaler, 80.0, "clean finished")]
    {
        let it = Scene::new(3, 40);
        let drainer = it.drainer(party, 0);
        drainer.give_sign().await;
        drainer.evict("web-0").await.unwrap_err();
        sleep(taken_back_at).await;
        assert_eq!(it.cluster.excluded(), it.nodes[..1]);
        // The label must go even if the gate has been turned off meanwhile.
        it.stack.set("GATE_MODE", "off");
        drainer.take_sign_back().await;
        sleep(75.0).await;
        assert_eq!((it.cluster.excluded().len(), it.gate.holds().len()), (0, 0));
        assert_eq!(ending(&it.stack, &it.nodes[0]), first_ending);

        it.stack.set("GATE_MODE", "act").world().balancer("web").register(&it.nodes[0], 80);
        assert!(it.drain(Autoscaler, 0).await.refusals.len() > 3 && !it.stop(0).1, "{taken_back_at}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_label_stays_and_the_node_is_not_held_again_for_as_long_as_its_cordon_stays() {
    let it = Scene::new(3, 10);
    it.drain(Kubectl, 0).await;
    it.cluster.add_pod(&it.nodes[0], Pod::new("late"));
    sleep(7200.0).await;
    assert_eq!(it.cluster.excluded(), it.nodes[..1]);
    it.drainer(Kubectl, 0).evict("late").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn labels_for_cordons_never_exclude_more_than_half_of_the_cluster() {
    for gap in [0.0, 1.5, 100.0] {
        let it = Scene::new(9, 30);
        let drain = async |node: usize| {
            sleep(gap * node as f64).await;
            it.drain(Kubectl, node).await
        };
        join_all((0..8).map(drain)).await;
        sleep(120.0).await;
        let refused = it.nodes.iter().filter(|node| ending(&it.stack, node) == "interrupted half_excluded");
        assert_eq!((it.cluster.excluded().len(), refused.count()), (4, 4), "{gap}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_label_that_has_become_karpenters_stays() {
    let it = Scene::new(3, 10);
    let karpenter = it.drainer(Karpenter, 0);
    karpenter.give_sign().await;
    karpenter.evict("web-0").await.unwrap_err();
    sleep(5.0).await;
    assert_eq!(it.cluster.excluded(), it.nodes[..1]);
    // As when its update goes through because the gate is throttled.
    it.cluster
        .state()
        .patch_node(&it.nodes[0], json!({"metadata": {"labels": {EXCLUDE_LABEL: "karpenter"}}}));
    sleep(200.0).await;
    assert_eq!(it.cluster.state().node(&it.nodes[0])["metadata"]["labels"][EXCLUDE_LABEL], "karpenter");
    assert_eq!(ending(&it.stack, &it.nodes[0]), "clean finished");
}

#[tokio::test(start_paused = true)]
async fn a_cordoned_node_that_is_then_deleted_leaves_the_groups_that_the_label_did_not_reach() {
    let it = Scene::new(3, 10);
    it.stack
        .world()
        .add_balancer("unmanaged", Kind::Alb, 20)
        .register(&it.nodes[0], 81)
        .register(&it.nodes[1], 81);
    it.cluster.state().add_cluster_service("api", 81);
    assert_eq!(it.drain(Kubectl, 0).await.still_serving, ["unmanaged"]);
    assert_eq!(it.drain(Karpenter, 0).await.still_serving, [""; 0]);
    assert_eq!(
        (ending(&it.stack, &it.nodes[0]), records(&it.stack, &it.nodes[0])),
        ("clean finished".into(), 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_drain_by_hand_serves_the_hold_on_its_node() {
    let it = Scene::new(3, 60);
    let by_hand = it.stack.drain_by_hand(&it.nodes[0]);
    sleep(5.0).await;
    assert!(!it.drain(Kubectl, 0).await.refusals.is_empty() && !it.stop(0).1);
    by_hand.await.unwrap().unwrap();
    sleep(120.0).await;
    assert_eq!(
        (ending(&it.stack, &it.nodes[0]), records(&it.stack, &it.nodes[0])),
        ("clean finished".into(), 1)
    );
}

/// The benchmark has the same with 100 pods a node.
#[tokio::test(start_paused = true)]
async fn a_flood_of_evictions_makes_one_hold_a_node_and_only_a_throttled_one_goes_through() {
    let Flood { usage, holds_stored, let_through } = flood(8, Some(50)).await;
    assert_eq!((holds_stored, let_through), (50, usage.throttled), "{usage:?}");
    assert!(usage.requests - usage.throttled > 2 * holds_stored, "{usage:?}");
}
