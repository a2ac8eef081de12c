//! What a departure is called: its one record, its reason, and a stack that is set up wrong.

use offramp_model::{
    drain::{Outcome, Trigger},
    marks::MARKS_ANNOTATION,
};
use offramp_tests::{
    kubernetes::paused::Pod,
    sim::{CLUSTER, Kind},
    sleep,
};
use serde_json::json;

use super::{drains_clean, is_forced, scene::*, two_nodes};
use crate::{assert_has, assert_within};

const ANOTHER_VPC: &str = "vpc-0fedcba9876543210";

#[tokio::test(start_paused = true)]
async fn the_reason_says_how_a_drain_ended() {
    let (stack, quick, other) = two_nodes();
    let [slow, spot, released] = [(); 3].map(|()| stack.world().launch());
    stack.set("MAX_DRAIN_SECONDS", 200);
    stack.world().add_balancer("uploads", Kind::Alb, 3600).with(&[&slow, &spot, &released, &other]);
    [&quick, &slow, &released].iter().for_each(|it| drop(stack.world().scale_in(it)));
    stack.world().warn_of_spot_interruption(&spot);
    sleep(10.0).await;
    stack.world().complete_by_hand(&released);
    sleep(200.0).await;
    assert_ended(&stack, &quick, Outcome::Clean, "finished");
    assert_ended(&stack, &slow, Outcome::Forced, "deadline");
    assert_ended(&stack, &spot, Outcome::Interrupted, "spot_reclaim");
    assert_ended(&stack, &released, Outcome::Gone, "action_ended");
}

#[tokio::test(start_paused = true)]
async fn a_hook_after_a_spot_drains_two_minutes_adds_no_record_and_keeps_the_outcome() {
    for (delay, outcome) in [(10, Outcome::Clean), (3600, Outcome::Interrupted)] {
        for (after, event_is_lost) in [(125.0, false), (400.0, false), (140.0, true)] {
            let (stack, cluster, node, other) = two_kubernetes_nodes();
            cluster.add_pod(&node, Pod { pre_stop: 5, ..Pod::new("web") });
            cluster.add_pod(&other, Pod { app: "web".into(), ..Pod::new("other") });
            cluster.state().add_cluster_service("web", 80);
            stack.world().add_balancer("front", Kind::Alb, delay).with(&[&node, &other]);
            stack.world().warn_of_spot_interruption(&node);
            sleep(after).await;
            stack.world().scale_in(&node);
            stack.world().outbox.retain(|_| !event_is_lost);
            let (release, _) = stack.departed(&node).await;
            let record = only_record(&stack, &node).await;
            assert_eq!((record.trigger(), record.outcome), (Trigger::Spot, Some(outcome)));
            assert_within(release.seconds, 0.0..if event_is_lost { 65.0 } else { 5.0 });
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_instance_in_another_vpc_is_released_promptly_and_the_setting_is_named() {
    let (stack, node, other) = two_nodes();
    stack.set("VPC_ID", ANOTHER_VPC).world().add_balancer("front", Kind::Alb, 10).with(&[&node, &other]);
    let (release, record) = is_forced(&stack, &node).await;
    assert_within(release.seconds, 0.0..30.0);
    assert_has(record.blockers, "VpcId");
    assert_ended(&stack, &node, Outcome::Forced, "wrong_setup");
}

#[tokio::test(start_paused = true)]
async fn a_spot_drain_in_another_vpc_is_not_clean() {
    let (stack, node, _) = two_nodes();
    stack.set("VPC_ID", ANOTHER_VPC).world().warn_of_spot_interruption(&node);
    sleep(130.0).await;
    assert_has(only_record(&stack, &node).await.blockers, "VpcId");
    assert_ended(&stack, &node, Outcome::Forced, "wrong_setup");
}

#[tokio::test(start_paused = true)]
async fn a_mistyped_cluster_is_named_and_the_instance_still_leaves_its_groups() {
    for (key, value) in [("eks:cluster-name", CLUSTER), ("kubernetes.io/cluster/prod", "owned")] {
        let (stack, _cluster, node, other) = two_kubernetes_nodes();
        stack.set("CLUSTER_NAME", "prdo").world().instance(&node).tags.insert(key.into(), value.into());
        stack.world().add_balancer("front", Kind::Alb, 10).with(&[&node, &other]);
        let (release, record) = is_forced(&stack, &node).await;
        assert_within(release.seconds, 10.0..40.0);
        assert_eq!(release.still_serving, [""; 0]);
        assert_has(record.blockers, "ClusterName");
        assert_ended(&stack, &node, Outcome::Forced, "wrong_setup");
    }
}

#[tokio::test(start_paused = true)]
async fn the_instance_of_a_cluster_that_was_really_deleted_is_clean() {
    let (stack, node, _) = two_nodes();
    stack
        .set("CLUSTER_NAME", CLUSTER)
        .world()
        .instance(&node)
        .tags
        .insert("eks:cluster-name".into(), CLUSTER.into());
    assert_within(drains_clean(&stack, &node).await.0.seconds, 0.0..10.0);
}

#[tokio::test(start_paused = true)]
async fn an_annotation_from_a_newer_version_is_kept_whole() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    let newer =
        json!({"format": 99, "instance": node, "why": "hibernating", "marks": ["quarantine"]}).to_string();
    let metadata = json!({"annotations": {MARKS_ANNOTATION: newer}, "labels": {"offramp/marked": "true"}});
    cluster.state().patch_node(&node, json!({"metadata": metadata}));
    cluster.add_pod(&node, Pod::new("web"));
    stack.world().scale_in(&node);
    assert_within(stack.departed(&node).await.0.seconds, 2.0..40.0);
    sleep(120.0).await;
    assert_eq!(cluster.state().node(&node)["metadata"]["annotations"][MARKS_ANNOTATION], newer);
    assert!(cluster.pod("web").ended.is_some());
}

#[tokio::test(start_paused = true)]
async fn the_record_warns_that_an_instance_which_is_kept_is_not_registered_again() {
    for (field, value, warns) in [
        ("Action", "ReplaceRootVolume", true),
        ("Destination", "WarmPool", true),
        ("Destination", "EC2", false),
    ] {
        let (stack, node, other) = two_nodes();
        stack.world().add_balancer("web", Kind::Alb, 10).with(&[&node, &other]);
        let mut event = stack.world().scale_in(&node).remove(0);
        stack.world().outbox.clear();
        event["detail"][field] = json!(value);
        stack.deliver("drain", event);
        let (_, record) = super::left_clean(&stack, &node).await;
        assert_eq!(remarks(&record).contains("the instance is kept"), warns, "{value}");
    }
}
