//! An API server that sheds load, drops connections or answers oddly, and an EKS that is slow.

use futures::future::join_all;
use offramp_model::node::{Pod, PodId};
use offramp_shared::cluster::{ClusterError, Workloads};
use offramp_tests::{
    sim::{ApiFault, ApiServer, CLUSTER, Fault},
    stack::Stack,
};
use tokio::time::Instant;

use crate::{assert_has, assert_within};

/// Lists Nodes against these faults. Gives the result, and the seconds that it took.
async fn list_despite(faults: Vec<ApiFault>) -> (Result<usize, ClusterError>, f64) {
    let stack = Stack::in_process();
    ApiServer::serve(&stack).state().faults = faults.into();
    let (cluster, began) = (stack.offramp("reap").cluster.unwrap(), Instant::now());
    (cluster.nodes(None).await.map(|nodes| nodes.len()), began.elapsed().as_secs_f64())
}

#[tokio::test(start_paused = true)]
async fn a_passing_fault_is_retried_after_the_wait_that_the_server_asks_for() {
    for (fault, seconds) in [
        (ApiFault::Sheds(3), 3.0..4.0),
        (ApiFault::Refuses(503, "shutting down".into()), 0.0..2.0),
        (ApiFault::Drops, 0.0..2.0),
        (ApiFault::Hangs, 10.0..12.0),
    ] {
        let (listed, took) = list_despite(vec![fault]).await;
        listed.unwrap();
        assert_within(took, seconds);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lasting_fault_fails_within_a_bound_and_keeps_its_cause() {
    for (fault, cause) in [
        (ApiFault::Sheds(1), "429"),
        (ApiFault::Sheds(u32::MAX), "429"),
        (ApiFault::Drops, "connection reset"),
        (ApiFault::Hangs, "no answer"),
        (ApiFault::RepeatsToken, "same page token"),
    ] {
        let (listed, took) = list_despite(vec![fault; 50]).await;
        assert_has(listed.unwrap_err().to_string(), cause);
        assert_within(took, 0.0..23.0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_refusal_is_cut_and_is_not_blamed_on_our_rbac() {
    let refusal = ApiFault::Refuses(403, "admission webhook denied\u{1b}[2J".repeat(25_000));
    let error = list_despite(vec![refusal]).await.0.unwrap_err().to_string();
    assert!(
        error.len() < 1100 && !error.contains('\u{1b}') && !error.contains("rbac"),
        "{} bytes",
        error.len()
    );
}

#[tokio::test(start_paused = true)]
async fn an_evictions_429_is_an_answer_and_comes_back_at_once() {
    let stack = Stack::in_process();
    let server = ApiServer::serve(&stack);
    server.state().faults.push_back(ApiFault::Refuses(429, "it would violate the disruption budget".into()));
    let id = PodId { namespace: "default".into(), name: "db".into(), uid: "1".into() };
    let cluster = stack.offramp("drain").cluster.unwrap();
    Workloads(&cluster).evict(&Pod { id, ..Pod::default() }).await.unwrap();
    assert_eq!(server.state().requests, ["POST /api/v1/namespaces/default/pods/db/eviction"]);
}

#[tokio::test(start_paused = true)]
async fn callers_do_not_queue_for_an_eks_that_hangs() {
    let stack = Stack::in_process();
    stack.set("CLUSTER_NAME", CLUSTER).world().fail("DescribeCluster", "", Fault::Hang);
    let (cluster, began) = (stack.offramp("drain").cluster.unwrap(), Instant::now());
    assert!(join_all((0..8).map(|_| cluster.reach())).await.iter().all(Result::is_err));
    assert_within(began.elapsed().as_secs_f64(), 0.0..25.0);
}
