//! Changes pods for a surge, and sees to the released pods that no departure is looking after.

use std::collections::BTreeSet;

use futures::future::join_all;
use offramp_engine::action::{OwnResult, PodChange};
use offramp_model::{
    drain::{NodeEvent, Previous, Record},
    ids::InstanceId,
    node::{Pod, PodState, Sign},
    rate::Urgency,
    surge::{self, Abandoned, Changed, Never, Standing, Surged},
};
use offramp_shared::{
    Error, Offramp,
    cluster::{Cluster, ClusterError, Surges, Workloads, unless_gone},
    error::note,
};
use tracing::info;

use crate::{
    inbox::Inbox,
    runner::{counted, logged},
};

/// `None` if no cluster is named, and the board then asks for nothing.
pub(super) async fn change_pods(offramp: &Offramp, changes: Vec<PodChange>) -> Option<OwnResult> {
    let cluster = offramp.cluster.as_ref()?;
    let results = join_all(changes.iter().map(|change| apply(offramp, cluster, change))).await;
    Some(OwnResult::PodsChanged(changes.into_iter().zip(results.into_iter().map(logged)).collect()))
}

async fn apply(offramp: &Offramp, cluster: &Cluster, wanted: &PodChange) -> Result<Changed, ClusterError> {
    let PodChange { pod, change, why } = wanted;
    let changed = Surges(cluster).change(pod, change, offramp.clock.now()).await?;
    if changed == Changed::Done {
        info!(pod = %pod.id, uid = pod.id.uid, node = pod.node, why, "{change}");
    }
    Ok(changed)
}

/// On that Node, or on all. It only undoes our own work, so it acts in observe mode too.
pub(super) async fn undo_abandoned(offramp: &Offramp, node: Option<&str>, failures: &mut Vec<String>) {
    let Some(cluster) = &offramp.cluster else { return };
    // An unreachable cluster has an alarm of its own.
    let Ok(Some(mut pods)) = counted(offramp, unless_gone(Surges(cluster).released().await)) else { return };
    pods.retain(|pod| {
        pod.state == PodState::Live && node.is_none_or(|node| pod.node.as_deref() == Some(node))
    });
    for pod in pods {
        note(failures, undo_if_abandoned(offramp, cluster, pod).await);
    }
}

/// The pod was read first, so the departure that released it shows in the table if it is still at work.
async fn undo_if_abandoned(offramp: &Offramp, cluster: &Cluster, pod: Pod) -> Result<(), Error> {
    let (Some(release), Some(name), store) = (&pod.release, &pod.node, offramp.store()?) else {
        return Ok(());
    };
    // Kubernetes removes the pods of a Node that has gone.
    let Some(node) = cluster.node(name).await? else { return Ok(()) };
    let Some(instance) = &node.instance else { return Ok(()) };
    if Inbox::read(store).await?.is_leaving(instance) {
        return Ok(());
    }
    let cannot = |why: &str| Error::Refused(format!("cannot undo the surge of the pod {}: {why}", pod.id));
    let record = match store.records().latest(instance).await? {
        Previous::Record { record, .. } => Some(record),
        Previous::None | Previous::Unreadable { .. } => None,
    };
    let last_step = record.as_ref().and_then(|record| record.steps.values().max().copied());
    let abandoned = Abandoned {
        is_node_leaving: Sign::on(&node).is_some() || node.is_taken_out(),
        since: last_step.map_or(release.at, |step| step.max(release.at)),
        is_needed: is_needed(offramp, &pod, instance, record.as_deref()).await?,
    };
    let owners = Surges(cluster).owners(&pod.id.namespace).await?;
    let owners = owners.ok_or_else(|| cannot(&Never::NoRights.to_string()))?;
    let standing = Standing::of(&pod, &Workloads(cluster).pods_of(&pod.id.namespace).await?, &owners);
    let Some((change, why)) = abandoned.remedy(&standing, offramp.clock.now()) else { return Ok(()) };

    let message = format!("pod {}: its surge is undone, since {why}", pod.id);
    if let Changed::Refused(refusal) =
        apply(offramp, cluster, &PodChange { pod: pod.clone(), change, why }).await?
    {
        return Err(cannot(&refusal));
    }
    let reason = Surged::Undone.event_reason().into();
    let event = NodeEvent { node: node.name, at: offramp.clock.now(), reason, message, warning: true };
    logged(Workloads(cluster).tell(&event).await).ok();
    Ok(())
}

/// Whether one of the load balancers that its departure found has nothing else that serves.
async fn is_needed(
    offramp: &Offramp,
    pod: &Pod,
    instance: &InstanceId,
    record: Option<&Record>,
) -> Result<bool, Error> {
    let Some(entry) = record.and_then(|record| record.pods.get(&pod.id.uid)) else { return Ok(false) };
    let by_address = entry.targets.iter().map(|target| &target.balancer);
    for id in BTreeSet::from_iter(entry.tied_to.iter().flatten().chain(by_address)) {
        let targets = offramp.elb.read(id, &[], Urgency::Ordinary).await?.unwrap_or_default();
        if surge::serves_only_through(pod, instance, &targets) {
            return Ok(true);
        }
    }
    Ok(false)
}
