//! `offramp drain` and `offramp restore`.

use offramp_drain::by_hand;
use offramp_model::drain::Outcome;
use offramp_tests::{
    kubernetes::paused::{ApiServer, Budget, Pod, Webhook},
    sim::{Fault, Kind},
    sleep,
    stack::Stack,
};

use super::scene::*;
use crate::assert_has;

/// The Node is in the group `front`, whose controller acts on our label.
fn serving(delay: i64) -> (Stack, ApiServer, String) {
    let (stack, cluster, node, other) = two_kubernetes_nodes();
    stack.world().add_balancer("front", Kind::Alb, delay).tagged().with(&[&node, &other]);
    cluster.start_controller();
    (stack, cluster, node)
}

async fn restore(stack: &Stack, instance: &str) {
    let restored = by_hand::restore(&stack.offramp("operator"), &instance.parse().unwrap()).await;
    assert_eq!(restored.unwrap().failures, [""; 0]);
}

#[track_caller]
fn assert_serves(stack: &Stack, cluster: &ApiServer, instance: &str) {
    let node = cluster.state().node(instance).clone();
    assert!(!node.to_string().contains("offramp/") && node["spec"]["unschedulable"] != true, "{node}");
    assert_eq!(cluster.excluded(), [""; 0]);
    assert!(
        stack.world().balancer("front").of(instance).all(|it| it.deregistered.is_none()),
        "it is no target"
    );
}

#[tokio::test(start_paused = true)]
async fn restore_ends_a_drain_that_waits_for_its_group_and_can_be_repeated() {
    let (stack, cluster, node) = serving(300);
    cluster.add_pod(&node, Pod::new("web"));
    let drain = stack.drain_by_hand(&node);
    sleep(20.0).await;
    restore(&stack, &node).await;
    sleep(8.0).await;
    assert!(drain.is_finished(), "the drain goes on");
    sleep(400.0).await;
    assert_serves(&stack, &cluster, &node);
    restore(&stack, &node).await;
    assert_serves(&stack, &cluster, &node);
    assert!(cluster.pod("web").is_live());
    only_record(&stack, &node).await;
    assert_ended(&stack, &node, Outcome::Interrupted, "called_off");
}

#[tokio::test(start_paused = true)]
async fn restore_ends_a_drain_that_waits_for_a_budget() {
    let (stack, cluster, node) = serving(5);
    cluster.add_pod(&node, Pod::new("postgres"));
    cluster.state().budgets.push(Budget::until("postgres", 60.0));
    stack.drain_by_hand(&node);
    sleep(40.0).await;
    restore(&stack, &node).await;
    sleep(200.0).await;
    assert_eq!(cluster.pod("postgres").stop, None);
    assert_serves(&stack, &cluster, &node);
}

#[tokio::test(start_paused = true)]
async fn restore_ends_a_drain_that_the_guard_holds() {
    let (stack, cluster, node) = serving(5);
    stack.world().balancer("front").targets.retain(|(id, _), _| *id == node);
    stack.drain_by_hand(&node);
    sleep(40.0).await;
    restore(&stack, &node).await;
    sleep(400.0).await;
    assert_serves(&stack, &cluster, &node);
}

#[tokio::test(start_paused = true)]
async fn restore_after_a_finished_drain_can_be_repeated_and_leaves_its_outcome() {
    let (stack, cluster, node) = serving(5);
    stack.drain_by_hand(&node).await.unwrap().unwrap();
    for _ in 0..2 {
        restore(&stack, &node).await;
        assert_serves(&stack, &cluster, &node);
    }
    assert_ended(&stack, &node, Outcome::Clean, "finished");
}

#[tokio::test(start_paused = true)]
async fn a_drain_by_hand_never_deletes_a_refused_pod_and_says_that_it_did_not_finish() {
    let (stack, cluster, node) = serving(5);
    stack.set("MAX_DRAIN_SECONDS", 100);
    cluster.add_pod(&node, Pod::new("postgres"));
    cluster.state().budgets.push(Budget::over("postgres"));
    cluster
        .add_pod(&node, Pod { webhook: Some(Webhook::refusing(500, "not today")), ..Pod::new("checkout") });
    let record = stack.drain_by_hand(&node).await.unwrap().unwrap();
    assert_eq!(deletions(&cluster), 0);
    ["default/postgres", "default/checkout", "not today"]
        .iter()
        .for_each(|it| assert_has(&record.blockers, it));
    assert_ended(&stack, &node, Outcome::Forced, "unfinished");
}

#[tokio::test(start_paused = true)]
async fn the_deadline_of_a_drain_by_hand_stops_no_pod_in_traffic() {
    let (stack, cluster, node) = serving(3600);
    stack.set("MAX_DRAIN_SECONDS", 100);
    cluster.add_pod(&node, Pod::new("web"));
    cluster.add_pod(&node, Pod::daemon("agent"));
    assert_eq!(stack.drain_by_hand(&node).await.unwrap().unwrap().outcome, Some(Outcome::Forced));
    assert!(cluster.state().pods().iter().all(Pod::is_live));
}

#[tokio::test(start_paused = true)]
async fn a_drain_by_hand_of_a_node_with_no_volumes_has_no_warning() {
    let (stack, cluster, node) = serving(5);
    cluster.add_pod(&node, Pod::new("web"));
    let record = stack.drain_by_hand(&node).await.unwrap().unwrap();
    assert_eq!((record.outcome, remarks(&record)), (Some(Outcome::Clean), "[] {}".into()));
}

#[tokio::test(start_paused = true)]
async fn a_drain_by_hand_deregisters_nothing_that_it_could_not_record() {
    let (stack, node, other) = super::two_nodes();
    stack.set("MAX_DRAIN_SECONDS", 40);
    stack.world().add_balancer("front", Kind::Alb, 15).with(&[&node, &other]);
    stack.world().fail("PutItem", "revision", Fault::Throttled);
    stack.drain_by_hand(&node);
    sleep(100.0).await;
    assert!(stack.world().count("DescribeTargetGroups") > 0);
    assert_eq!(stack.world().balancer("front").removals(&node), 0);
}
