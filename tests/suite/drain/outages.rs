//! Nothing that a drain can do without delays what it cannot.

use offramp_tests::{
    kubernetes::paused::{Pod, Webhook},
    sim::{Fault, Kind, Release},
    sleep,
    stack::Stack,
};
use serde_json::{Value, json};

use super::{left_clean, scene::*, two_nodes};
use crate::assert_within;

/// From the first listing on, so the departure has begun and its groups are not stored.
fn lose_the_table(stack: &Stack, fault: Fault) {
    let mut lost = false;
    stack.world().intercept(move |_, request| {
        lost |= request.operation == "DescribeTargetGroups";
        (lost && request.action.starts_with("dynamodb:")).then_some(fault)
    });
}

async fn first_release(stack: &Stack) -> Release {
    while stack.world().releases.is_empty() {
        sleep(1.0).await;
    }
    stack.world().releases[0].clone()
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_is_going_anyway_is_deregistered_in_time_without_the_table() {
    for fault in [Fault::Throttled, Fault::Hang] {
        let (stack, node, other) = two_nodes();
        stack
            .set("MAX_DRAIN_SECONDS", 40)
            .world()
            .add_balancer("front", Kind::Alb, 20)
            .with(&[&node, &other]);
        lose_the_table(&stack, fault);
        stack.world().scale_in(&node);
        let release = first_release(&stack).await;
        assert_eq!(release.still_serving, [""; 0]);
        assert_within(release.seconds, 20.0..45.0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_spot_drain_deregisters_and_evicts_at_once_without_the_table() {
    let (stack, cluster, node, other) = two_kubernetes_nodes();
    cluster.add_pod(&node, Pod::new("web"));
    stack.world().add_balancer("front", Kind::Alb, 100).with(&[&node, &other]);
    lose_the_table(&stack, Fault::Hang);
    stack.world().warn_of_spot_interruption(&node);
    sleep(15.0).await;
    assert_eq!(stack.world().balancer("front").removals(&node), 1);
    assert!(!cluster.pod("web").is_live());
}

#[tokio::test(start_paused = true)]
async fn spot_warnings_do_not_wait_for_their_auto_scaling_groups_tags() {
    for fault in [Fault::Throttled, Fault::Hang] {
        let (stack, _, other) = two_nodes();
        let warned = [(); 5].map(|()| stack.world().launch());
        stack
            .world()
            .add_balancer("front", Kind::Alb, 60)
            .with(&warned.each_ref().map(String::as_str))
            .with(&[&other]);
        stack.world().fail("DescribeAutoScalingGroups", "", fault);
        warned.iter().for_each(|it| drop(stack.world().warn_of_spot_interruption(it)));
        sleep(10.0).await;
        assert_eq!(warned.map(|it| stack.world().balancer("front").removals(&it)), [1; 5], "{fault:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_wait_for_an_auto_scaling_groups_tags_shrinks_with_the_deadline() {
    for fault in [Fault::Throttled, Fault::Hang] {
        let (stack, node, other) = two_nodes();
        stack
            .set("MAX_DRAIN_SECONDS", 25)
            .world()
            .add_balancer("front", Kind::Alb, 10)
            .with(&[&node, &other]);
        stack.world().fail("DescribeAutoScalingGroups", "", fault);
        stack.world().scale_in(&node);
        let release = first_release(&stack).await;
        assert_within(release.seconds, 10.0..26.0);
        assert_eq!(release.still_serving, [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn one_failure_to_read_an_auto_scaling_group_serves_all_its_departures() {
    let (stack, _, other) = two_nodes();
    let leaving = [(); 12].map(|()| stack.world().launch());
    stack
        .world()
        .add_balancer("front", Kind::Alb, 10)
        .with(&leaving.each_ref().map(String::as_str))
        .with(&[&other]);
    stack.world().fail("DescribeAutoScalingGroups", "", Fault::Hang);
    leaving.iter().for_each(|it| drop(stack.world().scale_in(it)));
    for instance in &leaving {
        assert_within(left_clean(&stack, instance).await.0.seconds, 10.0..55.0);
    }
}

#[tokio::test(start_paused = true)]
async fn target_group_tags_that_hang_do_not_keep_a_short_drain_from_finishing() {
    let (stack, _cluster, node, other) = two_kubernetes_nodes();
    stack
        .set("MAX_DRAIN_SECONDS", 25)
        .world()
        .add_balancer("front", Kind::Alb, 10)
        .tagged()
        .with(&[&node, &other]);
    stack.world().fail("DescribeTags", "", Fault::Hang);
    super::drains_clean(&stack, &node).await;
}

#[tokio::test(start_paused = true)]
async fn forty_slow_evictions_keep_no_pod_from_being_asked_to_stop_before_a_reclaim() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    for index in 0..40 {
        cluster.add_pod(
            &node,
            Pod { webhook: Some(Webhook::dead()), ..Pod::slow(&format!("covered-{index}"), 5) },
        );
    }
    cluster.add_pod(&node, Pod::slow("uncovered", 5));
    let warning = stack.world().warn_of_spot_interruption(&node);
    stack.world().outbox.clear();
    sleep(90.0).await;
    stack.deliver("drain", warning);
    sleep(90.0).await;
    let pods = cluster.state().pods().to_vec();
    pods.iter().rev().for_each(|pod| assert_within(stop_of(&cluster, &pod.name).at, 90.0..115.0));
}

#[tokio::test(start_paused = true)]
async fn one_nodes_slow_evictions_do_not_delay_another_node() {
    let (stack, cluster, slow, quick) = two_kubernetes_nodes();
    for index in 0..100 {
        cluster
            .add_pod(&slow, Pod { webhook: Some(Webhook::dead()), ..Pod::new(&format!("covered-{index}")) });
    }
    cluster.add_pod(&quick, Pod::new("web"));
    stack.world().scale_in(&slow);
    sleep(5.0).await;
    assert_within(super::drains_clean(&stack, &quick).await.0.seconds, 2.0..12.0);
}

/// The holder dies once the group is recorded, and from then on listings skip it.
async fn leaves_a_skipped_group(edit_record: fn(&mut Value)) {
    for (kind, by_ip) in [(Kind::Alb, true), (Kind::Nlb, true), (Kind::Alb, false), (Kind::Nlb, false)] {
        let (stack, node, other) = two_nodes();
        let ids = [&node, &other]
            .map(|id| if by_ip { stack.world().instance(id).address.clone() } else { id.clone() });
        stack.world().add_balancer("front", kind, 10).with(&[&ids[0], &ids[1]]);
        let mut victim = Some(stack.clone());
        stack.world().intercept(move |world, request| {
            victim.take_if(|_| request.operation == "DeregisterTargets")?.kill_all();
            world.balancer("front").listed = false;
            Some(Fault::Hang)
        });
        stack.world().scale_in(&node);
        sleep(10.0).await;
        stack.edit_record(&node, edit_record);
        left_clean(&stack, &node).await;
        assert_eq!(stack.world().balancer("front").removals(&ids[0]), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_recorded_group_that_a_listing_skips_is_still_left() {
    leaves_a_skipped_group(|_| {}).await;
}

#[tokio::test(start_paused = true)]
async fn the_type_of_a_skipped_group_is_not_guessed_from_a_record_that_was_too_large_for_its_targets() {
    leaves_a_skipped_group(|record| {
        record["balancers"].as_object_mut().unwrap().values_mut().for_each(|it| it["targets"] = json!([]));
    })
    .await;
}
