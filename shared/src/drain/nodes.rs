//! Drain's actions on a Node.

use std::collections::BTreeSet;

use futures::{StreamExt, stream};
use jiff::Timestamp;
use offramp_core::{
    drain::{Change, Failure, NodeView, Observation, Refusal},
    ids::InstanceId,
    node::{Node, Pod, PodKind},
};
use tracing::info;

use super::perform::logged;
use crate::{
    Offramp,
    cluster::{Cluster, ClusterError, Eviction},
    telemetry,
};

const PODS_AT_ONCE: usize = 8;

pub(super) async fn inspect(cluster: &Cluster, name: &str) -> Result<Option<Box<NodeView>>, ClusterError> {
    let Some(node) = cluster.node(name).await? else { return Ok(None) };
    let pods = cluster.pods_on(name).await?;
    let mut staying_volumes = BTreeSet::new();
    for pod in pods.iter().filter(|pod| pod.kind != PodKind::Workload) {
        for claim in &pod.claims {
            staying_volumes.extend(cluster.volume_of(&pod.id.namespace, claim).await?);
        }
    }
    Ok(Some(Box::new(NodeView { node, pods, staying_volumes })))
}

/// One failure does not stop the other changes.
pub(super) async fn change(
    cluster: &Cluster,
    instance: InstanceId,
    node: &Node,
    changes: Vec<Change>,
    now: Timestamp,
) -> Observation {
    let (mut evictions, mut deletions, mut failures) = (Vec::new(), Vec::new(), Vec::new());
    for change in changes {
        match change {
            Change::Mark(marks, why) => {
                failures
                    .extend(logged(cluster.change_node(node, |it| it.marked(&marks, why, now)).await).err());
            }
            Change::Evict(pod) => evictions.push(*pod),
            Change::Delete(pod) => deletions.push(*pod),
        }
    }

    let evict = |pod: Pod| async move { (logged(cluster.evict(&pod).await), pod) };
    let answers: Vec<_> = stream::iter(evictions).map(evict).buffered(PODS_AT_ONCE).collect().await;
    let protected = answers.iter().any(|(answer, _)| *answer == Ok(Eviction::Protected));
    // Only for their names: the refusal stands without them.
    let budgets =
        if protected { logged(cluster.budgets().await).unwrap_or_default() } else { Default::default() };
    let mut refused = Vec::new();
    for (answer, pod) in answers {
        match answer {
            Ok(Eviction::Done) => info!(%instance, pod = %pod.id, "evicted"),
            Ok(Eviction::Protected) => {
                refused.push((pod.id.clone(), Refusal::Budgets(budgets.covering(&pod))))
            }
            Ok(Eviction::NamespaceTerminating) => refused.push((pod.id, Refusal::NamespaceTerminating)),
            Err(failure) => failures.push(failure),
        }
    }

    let delete = |pod: Pod| async move { (logged(cluster.delete_gracefully(&pod).await), pod) };
    let answers: Vec<_> = stream::iter(deletions).map(delete).buffered(PODS_AT_ONCE).collect().await;
    let mut deleted = Vec::new();
    for (answer, pod) in answers {
        match answer {
            Ok(true) => {
                let evidence = match pod.kind {
                    PodKind::Workload => {
                        "its eviction was refused, and only its grace period is left before the deadline"
                    }
                    _ => "it is a DaemonSet pod with an address of its own on a leaving node",
                };
                info!(%instance, pod = %pod.id, uid = pod.id.uid, evidence, "deleted a pod gracefully");
                deleted.push(pod.id);
            }
            Ok(false) => {}
            Err(failure) => failures.push(failure),
        }
    }
    Observation::Changed { instance, refused, deleted, failure: failures.into_iter().next() }
}

/// A read of the cluster, which feeds the alarm if it failed.
pub(super) fn counted<T>(offramp: &Offramp, result: Result<T, ClusterError>) -> Result<T, Failure> {
    logged(result).inspect_err(|_| telemetry::count(offramp.clock.now(), "ClusterUnreachable"))
}
