//! A Node that is a load balancer's last healthy target.

use offramp_tests::{
    kubernetes::paused::{ApiServer, Pod},
    sim::{Fault, Kind},
    sleep,
    stack::Stack,
};

use super::{left_at_risk, scene::*};
use crate::{assert_has, assert_within};

/// The Node is the last target of `lonely`, on port 30001, and one of two in `shared`, which leads to `bystander`.
fn last_target(kind: Kind) -> (Stack, ApiServer, String, String) {
    let (stack, cluster, node, other) = two_kubernetes_nodes();
    stack.world().add_balancer("lonely", kind, 10).tagged().register(&node, 30_001).instance_port = 30_001;
    stack
        .world()
        .add_balancer("shared", Kind::Alb, 20)
        .tagged()
        .register(&node, 30_002)
        .register(&other, 30_002);
    cluster.add_pod(&node, Pod::new("bystander"));
    cluster.state().add_service("bystander", 30_002);
    cluster.start_controller();
    (stack, cluster, node, other)
}

async fn evicts_only_the_held_pod_early(stack: &Stack, cluster: &ApiServer, node: &str, other: &str) {
    stack.world().scale_in(node);
    sleep(50.0).await;
    assert_within(stop_of(cluster, "held").at, 0.0..10.0);
    stack.world().balancer("lonely").register(other, 30_001);
    let (_, record) = left_at_risk(stack, node).await;
    assert_eq!(stop_of(cluster, "bystander").in_traffic, [""; 0]);
    assert_owns_up(&record, &["default/held", "lonely"]);
}

#[tokio::test(start_paused = true)]
async fn only_the_pods_of_the_held_service_are_evicted_early() {
    let (stack, cluster, node, other) = last_target(Kind::Alb);
    cluster.add_pod(&node, Pod::new("held"));
    cluster.state().add_service("held", 30_001);
    evicts_only_the_held_pod_early(&stack, &cluster, &node, &other).await;
}

#[tokio::test(start_paused = true)]
async fn only_the_pod_with_the_held_host_port_is_evicted_early() {
    for host_network in [false, true] {
        let (stack, cluster, node, other) = last_target(Kind::Alb);
        cluster.add_pod(&node, Pod { host_port: Some(30_001), host_network, ..Pod::new("held") });
        evicts_only_the_held_pod_early(&stack, &cluster, &node, &other).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_classic_elbs_listener_leads_to_the_pods_that_are_evicted_early() {
    let (stack, cluster, node, other) = last_target(Kind::Classic);
    cluster.add_pod(&node, Pod::new("held"));
    cluster.state().add_service("held", 30_001);
    evicts_only_the_held_pod_early(&stack, &cluster, &node, &other).await;
}

#[tokio::test(start_paused = true)]
async fn a_held_ip_target_has_no_other_pod_evicted_early() {
    let (stack, cluster, node, _) = last_target(Kind::Alb);
    let address = cluster.add_pod(&node, Pod::daemon("held"));
    stack.world().add_balancer("lonely", Kind::Alb, 10).tagged().with(&[&address]);
    stack.world().scale_in(&node);
    left_at_risk(&stack, &node).await;
    assert_eq!(stop_of(&cluster, "bystander").in_traffic, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_port_that_nothing_explains_has_the_pods_that_it_may_lead_to_evicted_with_a_warning() {
    let (stack, cluster, node, other) = last_target(Kind::Alb);
    cluster.add_pod(&node, Pod::new("suspect"));
    stack.world().scale_in(&node);
    sleep(50.0).await;
    assert_within(stop_of(&cluster, "suspect").at, 0.0..10.0);
    stack.world().balancer("lonely").register(&other, 30_001);
    assert_has(left_at_risk(&stack, &node).await.1.warnings, "lonely");
    assert_eq!(stop_of(&cluster, "bystander").in_traffic, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_drain_by_hand_evicts_only_the_held_pod_early_too() {
    let (stack, cluster, node, _) = last_target(Kind::Alb);
    cluster.add_pod(&node, Pod::new("held"));
    cluster.state().add_service("held", 30_001);
    let record = stack.drain_by_hand(&node).await.unwrap().unwrap();
    assert_within(stop_of(&cluster, "held").at, 0.0..15.0);
    assert_eq!(stop_of(&cluster, "bystander").in_traffic, [""; 0]);
    assert_has(record.warnings, "lonely");
}

#[tokio::test(start_paused = true)]
async fn the_guard_lets_go_in_time_for_the_longest_wait_of_any_group() {
    for (kind, delay, max_drain) in [(Kind::Alb, 25, 45), (Kind::Classic, 25, 45), (Kind::Nlb, 0, 200)] {
        let (stack, _cluster, node, other) = two_kubernetes_nodes();
        stack.set("MAX_DRAIN_SECONDS", max_drain);
        stack.world().add_balancer("lonely", Kind::Alb, 1).tagged().with(&[&node]);
        stack.world().add_balancer("slow", kind, delay).tagged().with(&[&node, &other]);
        stack.world().scale_in(&node);
        sleep(12.0).await;
        assert_eq!(stack.world().balancer("lonely").removals(&node), 0);
        left_at_risk(&stack, &node).await;
    }
}

async fn holds_through_six_failures(operation: &'static str, fault: Fault) {
    let (stack, cluster, node, _) = last_target(Kind::Alb);
    let mut failures = std::iter::repeat_n(fault, 6);
    stack.world().intercept(move |_, request| {
        let counts = request.operation == operation && !request.mentions("shared");
        counts.then(|| failures.next()).flatten()
    });
    stack.world().scale_in(&node);
    sleep(200.0).await;
    assert_eq!(cluster.excluded(), [""; 0]);
    assert!(stack.world().balancer("lonely").of(&node).all(|it| it.deregistered.is_none()));
}

#[tokio::test(start_paused = true)]
async fn the_guard_holds_although_the_first_listings_fail() {
    holds_through_six_failures("DescribeTargetGroups", Fault::Throttled).await;
    holds_through_six_failures("DescribeTargetGroups", Fault::ServerError).await;
}

#[tokio::test(start_paused = true)]
async fn the_guard_holds_although_the_first_reads_fail() {
    holds_through_six_failures("DescribeTargetHealth", Fault::Throttled).await;
    holds_through_six_failures("DescribeTargetHealth", Fault::ServerError).await;
}

/// Scales the instance in, and gives the seconds until its Node has the label.
async fn seconds_to_label(stack: &Stack, cluster: &ApiServer, node: &str) -> f64 {
    stack.world().scale_in(node);
    while cluster.excluded().is_empty() && stack.world().is_held(node) {
        sleep(0.25).await;
    }
    cluster.state().now()
}

#[tokio::test(start_paused = true)]
async fn reads_that_keep_failing_hold_the_label_for_a_minute_and_less_in_a_short_drain() {
    for operation in ["DescribeTargetGroups", "DescribeTargetHealth"] {
        for (max_drain, seconds) in [(1800, 58.0..70.0), (200, 18.0..30.0)] {
            let (stack, cluster, node, _) = last_target(Kind::Alb);
            stack.set("MAX_DRAIN_SECONDS", max_drain).world().fail(operation, "", Fault::ServerError);
            assert_within(seconds_to_label(&stack, &cluster, &node).await, seconds);
        }
    }
}

/// The Node is in a tagged group, and `foreign` cannot be read.
fn beside_an_unreadable_group() -> (Stack, ApiServer, String) {
    let (stack, cluster, node, other) = two_kubernetes_nodes();
    stack.world().add_balancer("ours", Kind::Alb, 10).tagged().with(&[&node, &other]);
    stack
        .world()
        .add_balancer("foreign", Kind::Alb, 10)
        .tags
        .insert("elbv2.k8s.aws/cluster".into(), "staging".into());
    stack.world().fail("DescribeTargetHealth", "foreign", Fault::Hang);
    (stack, cluster, node)
}

#[tokio::test(start_paused = true)]
async fn a_group_that_no_controller_of_ours_manages_does_not_hold_the_label() {
    let (stack, cluster, node) = beside_an_unreadable_group();
    assert_within(seconds_to_label(&stack, &cluster, &node).await, 0.0..5.0);
}

#[tokio::test(start_paused = true)]
async fn a_group_that_a_binding_names_holds_the_label() {
    let (stack, cluster, node) = beside_an_unreadable_group();
    let arn = stack.world().balancer("foreign").arn();
    cluster.state().bind(&arn);
    assert_within(seconds_to_label(&stack, &cluster, &node).await, 58.0..100.0);
}

#[tokio::test(start_paused = true)]
async fn every_group_holds_the_label_if_tags_or_bindings_cannot_be_read() {
    for tags in [true, false] {
        let (stack, cluster, node) = beside_an_unreadable_group();
        match tags {
            true => stack.world().fail("DescribeTags", "", Fault::Denied),
            false => cluster
                .state()
                .intercept(|_, it| (it.resource == "targetgroupbindings").then_some(Fault::Denied)),
        }
        assert_within(seconds_to_label(&stack, &cluster, &node).await, 58.0..100.0);
    }
}

#[tokio::test(start_paused = true)]
async fn the_last_target_of_a_group_that_no_controller_manages_is_held_too() {
    let (stack, _cluster, node, _) = last_target(Kind::Alb);
    stack.world().balancer("lonely").tags.clear();
    stack.world().scale_in(&node);
    sleep(290.0).await;
    assert_eq!(stack.world().balancer("lonely").removals(&node), 0);
    left_at_risk(&stack, &node).await;
}
