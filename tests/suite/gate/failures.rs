//! The gate fails open.

use offramp_tests::{
    gate::{Party::Kubectl, eviction},
    sim::Fault,
    sleep,
};

use super::{Scene, ending};
use crate::assert_within;

#[tokio::test(start_paused = true)]
async fn any_call_that_fails_or_hangs_allows_well_inside_the_webhooks_time() {
    for fault in [Fault::Denied, Fault::Throttled, Fault::ServerError, Fault::Hang] {
        for victim in ["GetItem", "Query", "PutItem", "pods", "nodes", "nothing"] {
            let it = Scene::without_drain(3, 60);
            it.drainer(Kubectl, 0).give_sign().await;
            it.stack.world().intercept(move |_, call| (call.operation == victim).then_some(fault));
            it.cluster.state().intercept(move |_, call| (call.resource == victim).then_some(fault));
            let began = it.cluster.state().now();
            let response = it.gate.review(&eviction("web-0")).await;
            assert_eq!(response["allowed"], victim != "nothing", "{fault:?} {victim}");
            assert_within(it.cluster.state().now() - began, 0.0..3.1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_hold_that_drain_never_takes_on_lapses_in_half_a_minute_and_changes_nothing_later() {
    let it = Scene::new(3, 300);
    it.stack.world().intercept(|_, call| (call.role == "drain").then_some(Fault::Denied));
    it.drain(Kubectl, 0).await;
    assert_within(it.stop(0).0, 30.0..36.0);
    it.stack.world().heal();
    sleep(200.0).await;
    assert_eq!(
        (ending(&it.stack, &it.nodes[0]).as_str(), it.cluster.excluded().len()),
        ("interrupted hold_lapsed", 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_hold_outlives_a_drain_that_dies_by_two_minutes_at_most() {
    let it = Scene::without_drain(3, 300);
    let kill = async {
        sleep(42.0).await;
        it.stack.kill_all();
    };
    tokio::join!(it.drain(Kubectl, 0), kill);
    assert_within(it.stop(0).0, 132.0..168.0);
}

#[tokio::test(start_paused = true)]
async fn a_hold_that_the_stream_does_not_deliver_is_found_by_the_schedule() {
    let it = Scene::new(3, 60);
    it.stack.world().stream = None;
    sleep(10.0).await;
    it.drain(Kubectl, 0).await;
    assert!(!it.stop(0).1);
}

#[tokio::test(start_paused = true)]
async fn a_drain_that_only_observes_releases_a_hold_at_once() {
    let it = Scene::new(3, 300);
    it.stack.set("MODE", "observe");
    it.drain(Kubectl, 0).await;
    assert!(it.stop(0).0 < 7.0 && it.cluster.excluded().is_empty());
}
