//! Lets the other tool evict, and sees out the pods that are `ip` targets.

use std::collections::BTreeSet;

use offramp_model::drain::{BalancerId, PodProgress, Reason, Warning};

use crate::{
    blocker::Blocker,
    departure::{Context, Leaver},
    wait::{Pause, Progress, together, wait_on_any},
};

pub(super) fn advance(leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
    warn_of_pods_in_traffic(leaver);
    if leaver.node.is_absent() {
        return Ok(());
    }
    let watched = BTreeSet::from_iter(leaver.ip_targets.watched(leaver.record(), cx));
    let watching = watched.iter().map(|pod| Blocker::Watching((*pod).to_owned()));
    let progress = together([
        leaver.ip_targets.progress(leaver.record(), cx),
        wait_on_any(Blocker::first_of(watching, watched.len())),
    ]);
    let Err(Pause::Wait(wait)) = &progress else { return progress };
    leaver.gate.let_go();
    if leaver.record().is_hold_only() && cx.now >= leaver.times().deadline() {
        return Err(Pause::Stop(Reason::TrafficAtRisk, wait.why().to_vec()));
    }
    progress
}

/// The other party is about to evict the pods, and some are still behind a target that nobody took out.
fn warn_of_pods_in_traffic(leaver: &mut Leaver) {
    let mut warnings = Vec::new();
    for pod in leaver.record().pods.values().filter(|pod| pod.progress == PodProgress::Running) {
        let is_tied = |id: &&BalancerId| pod.tied_to.as_ref().is_none_or(|ids| ids.contains(id));
        if let Some(balancer) = leaver.memberships.serving().find(is_tied) {
            warnings.push(Warning::LetGoEarly { pod: pod.name.clone(), balancer: balancer.clone() });
        }
    }
    for warning in warnings {
        leaver.journal.warn(warning);
    }
}
