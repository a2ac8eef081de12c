//! Keeps our hook on the Auto Scaling groups, and counts the nodes that nothing of ours would hold.

use std::collections::BTreeSet;

use jiff::SignedDuration;
use offramp_engine::unprotected::{self, Tally};
use offramp_model::{
    drain::{Api, TargetType},
    ids::InstanceId,
    rate::Urgency,
    seconds,
    settings::Mode,
};
use offramp_shared::{Error, Offramp, cluster::Workloads, error::note, hooks, telemetry};
use tracing::warn;

/// A group may be left without the hook for good, so the count must stay a small part of the account's rate limit.
const MOST_READS: usize = 200;
/// Another minute's run has begun by then.
const LONGEST_COUNT: SignedDuration = seconds(60);
const MOST_LOGGED: usize = 20;

/// `has_reached_cluster` is false if there is a cluster and it did not answer. A hook would then hold each node to its
/// deadline, and move none of its pods.
pub(super) async fn keep(offramp: &Offramp, has_reached_cluster: bool, failures: &mut Vec<String>) {
    let Offramp { scaling, settings, clock, .. } = offramp;
    let installs = settings.install_hooks && has_reached_cluster;
    let counts = settings.mode == Mode::Act && scaling.plan().advance(clock.now()).take_count();
    if !installs && !counts {
        return;
    }
    let earlier_failures = failures.len();
    let groups = note(failures, hooks::wanted(offramp).await).unwrap_or_default();
    let checked = hooks::check(offramp, groups, installs).await;
    failures.extend(checked.failures);
    if !counts {
        return;
    }

    let mut suspects = BTreeSet::from_iter(checked.unhooked.into_iter().flat_map(|group| group.instances));
    let gate_acts = settings.gate_mode() == Some(Mode::Act);
    if gate_acts && has_reached_cluster {
        suspects.extend(note(failures, nodes_with_no_webhook(offramp).await).unwrap_or_default());
    }
    let Some((targets, read_all)) = note(failures, targets_among(offramp, suspects).await) else { return };
    if !targets.is_empty() {
        let some = Vec::from_iter(targets.iter().take(MOST_LOGGED).map(InstanceId::as_str));
        warn!(count = targets.len(), instances = some.join(" "), "found unprotected nodes");
    }
    let saw_everything =
        read_all && failures.len() == earlier_failures && (has_reached_cluster || !gate_acts);
    if let Some(count) = unprotected::metric(targets.len(), saw_everything) {
        telemetry::metrics(clock.now(), &[("UnprotectedNodes", count as f64)]);
    }
}

async fn nodes_with_no_webhook(offramp: &Offramp) -> Result<Vec<InstanceId>, Error> {
    let Some(cluster) = &offramp.cluster else { return Ok(Vec::new()) };
    if cluster.has_gate_webhook().await? {
        return Ok(Vec::new());
    }
    Ok(Workloads(cluster).index().await?.into_names().into_keys().collect())
}

/// Also says whether it read every load balancer that could matter. With no suspects it makes no call.
async fn targets_among(
    Offramp { ec2, elb, settings, clock, .. }: &Offramp,
    suspects: BTreeSet<InstanceId>,
) -> Result<(BTreeSet<InstanceId>, bool), Error> {
    let mut tally = Tally::new(&ec2.instances_by_id(&Vec::from_iter(suspects)).await?);
    let mut balancers = Vec::new();
    if !tally.is_settled() {
        for api in Api::BOTH {
            balancers.extend(elb.list(api, settings.vpc()?, Urgency::Spare).await?);
        }
    }
    // Where there are too many, each count reads others, and the likeliest first.
    fastrand::shuffle(&mut balancers);
    balancers.sort_by_key(|balancer| balancer.targets == TargetType::Ip);

    let closing = clock.now() + LONGEST_COUNT;
    for (reads, balancer) in balancers.iter().enumerate() {
        if tally.is_settled() {
            break;
        }
        if reads == MOST_READS || clock.now() >= closing {
            return Ok((tally.into_targets(), false));
        }
        tally.add(&elb.read(&balancer.id, &[], Urgency::Spare).await?.unwrap_or_default());
    }
    Ok((tally.into_targets(), true))
}
