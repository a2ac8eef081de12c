//! A drain that an earlier release began.

use offramp_model::drain::Reason;
use offramp_model::drain::Step;
use offramp_tests::{
    kubernetes::paused::{ApiServer, Pod},
    sim::Kind,
    sleep,
    stack::Stack,
};
use serde_json::json;

use crate::{assert_within, inherit};

/// Never edit these files: each is the table and the Node as a release left them, when killed 20 s into the drain below.
const FORMAT_1: &str = include_str!("../../fixtures/half-done-format-1.json");
const FORMAT_2: &str = include_str!("../../fixtures/half-done-format-2.json");

/// An instance with a pod, in three load balancers, that has just been scaled in to a warm pool.
fn leaving() -> (Stack, ApiServer, String) {
    let stack = Stack::in_process();
    let [node, other] = [(); 2].map(|()| stack.world().launch());
    let cluster = ApiServer::serve(&stack);
    cluster.add_pod(&node, Pod::new("web"));
    cluster.state().add_service("web", 80);
    for (name, kind, delay) in [("web", Kind::Alb, 60), ("tcp", Kind::Nlb, 0), ("legacy", Kind::Classic, 40)]
    {
        stack.world().add_balancer(name, kind, delay).tagged().with(&[&node, &other]);
    }
    stack.world().workers().reuses_instances = true;
    stack.world().scale_in(&node);
    (stack, cluster, node)
}

#[tokio::test(start_paused = true)]
async fn finishes_a_drain_of_format_1_and_undoes_its_marks() {
    // It has no list of pods, so nothing shows that none was evicted.
    finishes(FORMAT_1, Reason::Unproved).await;
}

#[tokio::test(start_paused = true)]
async fn finishes_a_drain_of_format_2_and_undoes_its_marks() {
    finishes(FORMAT_2, Reason::Finished).await;
}

async fn finishes(half_done: &str, reason: Reason) {
    let (stack, cluster, node) = leaving();
    let began = stack.world().now;
    stack.world().balancers.values_mut().for_each(|it| it.deregister(&node, began));
    sleep(20.0).await;
    inherit(&stack, &cluster, &node, half_done);
    stack.run_schedule(30.0);

    // The NLB's target is long gone, so only the record knows of its settle time.
    let (release, record) = stack.departed(&node).await;
    assert_eq!((record.reason, release.completed, release.still_serving), (Some(reason), true, Vec::new()));
    assert_within(release.seconds, 122.0..135.0);
    assert_eq!((record.noticed(), record.balancers.len(), stack.records(&node).await.len()), (began, 3, 1));
    assert_within(stack.seconds(record.at(Step::Deregistered).unwrap()), 0.0..5.0);
    assert_eq!(cluster.pod("web").stop.unwrap().in_traffic, [""; 0]);
    assert_eq!((stack.world().count("Deregister"), stack.errors()), (0, vec![]));

    stack.world().return_from_warm_pool(&node);
    sleep(65.0).await;
    let returned = cluster.state().node(&node).clone();
    assert_eq!((&returned["metadata"]["annotations"], cluster.excluded().len()), (&json!({}), 0));
    assert_ne!(returned["spec"]["unschedulable"], true);
}
