//! Webhooks that refuse, and answers that only look like refusals.

use offramp_model::drain::Outcome;
use offramp_tests::{
    kubernetes::paused::{Budget, How, Pod, Webhook},
    sim::{Fault, Kind},
    sleep,
};

use super::{drains_clean, is_forced, scene::*};
use crate::{assert_has, assert_within};

const WORDS: &str = "no evictions during the sale";

fn guarded(webhook: Webhook) -> Pod {
    Pod { webhook: Some(webhook), ..Pod::slow("checkout", 5) }
}

async fn is_deleted_in_time_when_refused_with(code: u16) {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    stack.set("MAX_DRAIN_SECONDS", 24);
    cluster.add_pod(&node, guarded(Webhook::refusing(code, WORDS)));
    let began = cluster.state().now();
    let (release, record) = is_forced(&stack, &node).await;
    let stop = stop_of(&cluster, "checkout");
    assert_within(stop.at - began, 14.6..19.0);
    assert!(stop.grace == 5 && stop.at + 5.0 <= stack.seconds(release.at), "{code}: {stop:?} {release:?}");
    assert_has(&record.blockers, WORDS);
    assert_ended(&stack, &node, Outcome::Forced, "overridden");
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_a_webhook_keeps_is_deleted_in_time_for_its_grace() {
    for code in [500, 400, 403, 422, 429, 503] {
        is_deleted_in_time_when_refused_with(code).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_webhooks_404_or_409_does_not_mean_that_the_pod_is_gone() {
    for code in [404, 409] {
        is_deleted_in_time_when_refused_with(code).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_a_webhook_keeps_is_deleted_before_a_spot_reclaim() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    cluster.add_pod(&node, guarded(Webhook::refusing(403, WORDS)));
    stack.world().warn_of_spot_interruption(&node);
    sleep(130.0).await;
    assert_within(stop_of(&cluster, "checkout").at, 101.0..115.0);
    let record = only_record(&stack, &node).await;
    assert_ne!(record.outcome, Some(Outcome::Clean));
    assert_has(&record.blockers, WORDS);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_is_quoted_while_it_lasts_and_forgotten_once_the_webhook_relents() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    cluster.add_pod(&node, guarded(Webhook { until: 200.0, ..Webhook::refusing(400, WORDS) }));
    stack.world().scale_in(&node);
    sleep(150.0).await;
    let blockers = only_record(&stack, &node).await.blockers;
    assert!(blockers.iter().any(|it| it.contains("default/checkout") && it.contains(WORDS)), "{blockers:?}");
    let (release, record) = super::left_clean(&stack, &node).await;
    assert_within(release.seconds, 205.0..240.0);
    assert_eq!((record.blockers.len(), deletions(&cluster)), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_refusal_of_any_length_is_cut_and_the_drain_ends_in_its_record() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    stack.set("MAX_DRAIN_SECONDS", 24);
    let mut rng = fastrand::Rng::with_seed(1);
    let noise: String = (0..667_000).map(|_| rng.alphanumeric()).collect();
    cluster.add_pod(&node, guarded(Webhook::refusing(500, &format!("{WORDS} é {noise}"))));
    stack.world().scale_in(&node);
    sleep(60.0).await;
    let largest = stack.world().largest_item;
    assert!(largest < 10_000, "an item of {largest} bytes");
    let record = only_record(&stack, &node).await;
    assert_eq!(record.outcome, Some(Outcome::Forced));
    assert_has(&record.blockers, WORDS);
}

#[tokio::test(start_paused = true)]
async fn load_shedding_is_no_refusal_even_past_the_pods_time() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    stack.set("MAX_DRAIN_SECONDS", 200);
    cluster.add_pod(&node, Pod { grace: 100, ..Pod::new("web") });
    cluster.state().intercept(|state, request| {
        (request.is_eviction() && state.now() < 110.0).then_some(Fault::Throttled)
    });
    drains_clean(&stack, &node).await;
    assert_eq!((stop_of(&cluster, "web").how, deletions(&cluster)), (How::Evicted, 0));
    assert!(evictions(&cluster, "web") <= 111, "it did not wait for Retry-After");
}

#[tokio::test(start_paused = true)]
async fn a_conflict_with_a_namesake_means_that_our_pod_is_gone() {
    let (stack, cluster, node, other) = two_kubernetes_nodes();
    cluster.add_pod(&node, Pod::new("redis-0"));
    let mut elsewhere = Some(other);
    cluster.state().intercept(move |state, request| {
        elsewhere.take_if(|_| request.is_eviction()).map(|other| state.move_pod("redis-0", &other)).and(None)
    });
    assert_within(drains_clean(&stack, &node).await.0.seconds, 0.0..10.0);
    assert!(cluster.state().requests.iter().any(|it| it.is_eviction() && it.code == Some(409)));
    assert!(cluster.pod("redis-0").is_live() && deletions(&cluster) == 0);
}

#[tokio::test(start_paused = true)]
async fn a_conflict_on_the_budget_is_tried_again_and_in_the_end_the_pod_is_told_to_stop() {
    for (contended_for, how, outcome) in
        [(20.0, How::Evicted, Outcome::Clean), (1e6, How::Overridden, Outcome::Forced)]
    {
        let (stack, cluster, node, _) = two_kubernetes_nodes();
        stack.set("MAX_DRAIN_SECONDS", 100);
        cluster.add_pod(&node, Pod::new("web"));
        cluster.state().budgets.push(Budget { contended_until: contended_for, ..Budget::until("web", 0.0) });
        stack.world().scale_in(&node);
        let (_, record) = stack.departed(&node).await;
        assert_eq!((stop_of(&cluster, "web").how, record.outcome), (how, Some(outcome)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_in_a_terminating_namespace_is_told_to_stop_in_time() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    stack.set("MAX_DRAIN_SECONDS", 100);
    cluster.add_pod(&node, Pod { namespace: "doomed", ..Pod::slow("web", 20) });
    cluster.state().terminating_namespaces.push("doomed");
    stack.world().scale_in(&node);
    let (release, _) = stack.departed(&node).await;
    assert!(stop_of(&cluster, "web").at + 20.0 <= stack.seconds(release.at));
}

#[tokio::test(start_paused = true)]
async fn a_node_that_cannot_be_cordoned_still_leaves_its_groups_and_then_loses_its_pods() {
    let (stack, cluster, node, other) = two_kubernetes_nodes();
    stack.set("MAX_DRAIN_SECONDS", 600);
    cluster.add_pod(&node, Pod::new("web"));
    cluster.state().add_service("web", 80);
    cluster.state().node_webhook = Some(Webhook::refusing(403, "Nodes are frozen"));
    stack.world().add_balancer("front", Kind::Alb, 20).tagged().with(&[&node, &other]);
    let (release, record) = is_forced(&stack, &node).await;
    let stop = stop_of(&cluster, "web");
    assert_within(stop.at, 20.0..70.0);
    assert_eq!((stop.how, stop.in_traffic, release.still_serving), (How::Evicted, vec![], vec![]));
    assert_has(&record.blockers, "Nodes are frozen");
}

#[tokio::test(start_paused = true)]
async fn a_node_that_cannot_be_cordoned_loses_its_pods_before_a_spot_reclaim() {
    for webhook in [Webhook::refusing(500, "Nodes are frozen"), Webhook::dead()] {
        let (stack, cluster, node, _) = two_kubernetes_nodes();
        cluster.add_pod(&node, Pod::new("web"));
        cluster.state().node_webhook = Some(webhook);
        stack.world().warn_of_spot_interruption(&node);
        sleep(130.0).await;
        assert_within(stop_of(&cluster, "web").at, 0.0..40.0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_cordon_that_is_refused_for_a_while_is_made_in_the_end() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    cluster.add_pod(&node, Pod::new("web"));
    cluster.state().node_webhook = Some(Webhook { until: 8.0, ..Webhook::refusing(500, "not yet") });
    assert_within(drains_clean(&stack, &node).await.0.seconds, 8.0..40.0);
    assert_eq!(cluster.state().node(&node)["spec"]["unschedulable"], true);
}
