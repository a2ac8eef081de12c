//! The calls on one departure's Node and pods. Each gives `None` if no cluster is named, and the board then makes none.

use offramp_engine::{action::OwnResult, rules::upkeep};
use offramp_model::{
    drain::{Answer, Spend},
    ids::InstanceId,
    marks::{Mark, Why},
    node::{Node, Pod},
};
use offramp_shared::{
    Offramp,
    cluster::{Workloads, unless_gone},
};
use tracing::{debug, info};

use super::{counted, logged};

pub(super) async fn inspect(offramp: &Offramp, node: &str) -> Option<OwnResult> {
    let view = Workloads(offramp.cluster.as_ref()?).inspect(node).await;
    Some(OwnResult::Inspected(counted(offramp, unless_gone(view).map(Option::flatten))))
}

pub(super) async fn mark(offramp: &Offramp, node: &Node, marks: &[Mark], why: Why) -> Option<OwnResult> {
    let now = offramp.clock.now();
    let marked = offramp.cluster.as_ref()?.change_node(node, |node| node.marked(marks, why, now)).await;
    Some(OwnResult::Marked(logged(marked)))
}

pub(super) async fn unmark(offramp: &Offramp, instance: &InstanceId, node: &str) {
    let (Some(cluster), now) = (&offramp.cluster, offramp.clock.now()) else { return };
    let Ok(Some(node)) = logged(cluster.node(node).await) else { return };
    info!(%instance, node = node.name, "undoing our label: its departure was called off");
    let change = |node: &Node| match node.marks() {
        Some(marks) if upkeep::has_lost_its_sign(node, &marks, now) => node.unmarked(),
        _ => node.clone(),
    };
    logged(cluster.change_node(&node, change).await).ok();
}

pub(super) async fn evict(offramp: &Offramp, instance: &InstanceId, pod: Pod) -> Option<OwnResult> {
    let answer = logged(Workloads(offramp.cluster.as_ref()?).evict(&pod).await);
    if answer == Ok(Answer::Accepted) {
        info!(%instance, pod = %pod.id, "evicted");
    }
    Some(OwnResult::Evicted(pod.id, answer))
}

pub(super) async fn spend(offramp: &Offramp, instance: &InstanceId, spend: Spend) -> Option<OwnResult> {
    let spent = logged(Workloads(offramp.cluster.as_ref()?).spend(&spend).await);
    debug!(%instance, budget = %spend.budget, ?spent, "wrote to a budget's status");
    Some(OwnResult::Spent(spend, spent))
}

pub(super) async fn delete(
    offramp: &Offramp,
    instance: &InstanceId,
    pod: Pod,
    evidence: &str,
) -> Option<OwnResult> {
    let was_there = logged(offramp.cluster.as_ref()?.delete_gracefully(&pod).await);
    if was_there == Ok(true) {
        info!(%instance, pod = %pod.id, uid = pod.id.uid, evidence, "deleted a pod gracefully");
    }
    Some(OwnResult::Deleted(pod.id, was_there.map(drop)))
}
