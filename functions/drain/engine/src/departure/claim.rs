//! What a departure tells the others of what it has taken.

use offramp_model::{
    drain::PodProgress,
    node::{Pod, PodId},
};

use super::{Context, Leaver, WatchedPod, pod_pools, steps::room::budgets};
use crate::{
    inventory::{Claim, Standing, TakenPod},
    rules::queue::Pool,
};

pub(super) fn of(leaver: &Leaver, cx: &Context<'_>) -> (Claim, Vec<TakenPod>) {
    let is_working = leaver.journal.is_working();
    let standing = standing(leaver);
    let mut claim = Claim {
        standing,
        is_reclaimed: leaver.policy().is_urgent(),
        lacks_ties: is_working
            && !leaver.ties.is_current()
            && !leaver.node.is_absent()
            && leaver.is_patient(cx.now),
        ..Claim::default()
    };
    let shares = budgets::tied_pods(leaver, cx);
    if is_working {
        claim.awaits = leaver.awaits.clone();
        // It is out of service already, and the room that it needs is another's entry.
        let is_refused = |id: &PodId| {
            leaver
                .pods
                .all()
                .iter()
                .any(|watched| watched.is_refused_by_a_budget() && watched.pod().id == *id)
        };
        let refused = shares.iter().filter(|share| share.pods.iter().any(is_refused));
        claim.awaits.extend(refused.map(|share| Pool::Budget(share.budget.clone())));
    }
    let mut pods = Vec::new();
    if standing != Standing::Waiting {
        let leaves =
            leaver.last_targets.actions().map(|(id, _)| id).filter(|id| !leaver.last_targets.holds(id));
        claim.leaves = leaves.cloned().collect();
    }
    for (pod, ids) in leaver.ties.live(&leaver.pods).filter(|(pod, _)| pod.ready && pod.is_evictable()) {
        if standing == Standing::Waiting && !is_going(pod, leaver) {
            continue;
        }
        let covering = shares.iter().filter(|share| share.pods.contains(&pod.id));
        let left = ids.iter().filter(|id| !leaver.last_targets.holds(id) || is_going(pod, leaver));
        pods.push(TakenPod {
            id: pod.id.clone(),
            pools: covering.map(|share| Pool::Budget(share.budget.clone())).collect(),
            owes: left.cloned().map(Pool::Balancer).collect(),
            ran_at: cx.now,
        });
    }
    pods.extend(leaver.pods.all().iter().filter_map(|watched| untied(watched, leaver, cx)));
    (claim, pods)
}

fn standing(leaver: &Leaver) -> Standing {
    if leaver.is_out() && !leaver.node.is_absent() {
        Standing::Labelled
    } else if leaver.is_admitted || leaver.has_begun_to_leave() {
        Standing::Admitted
    } else {
        Standing::Waiting
    }
}

/// Whether it has been told to stop, or the gate has let the other tool at it.
fn is_going(pod: &Pod, leaver: &Leaver) -> bool {
    let is_let_go =
        !leaver.policy().empties_the_node() && leaver.gate.is_letting_go() && leaver.policy().will_stop(pod);
    is_let_go || leaver.record().pods.get(&pod.id.uid).is_some_and(|entry| entry.has_stopped())
}

fn untied(watched: &WatchedPod, leaver: &Leaver, cx: &Context<'_>) -> Option<TakenPod> {
    let pod = watched.pod();
    let entry = leaver
        .record()
        .pods
        .get(&pod.id.uid)
        .filter(|entry| entry.needs_a_stop_delay() && entry.progress != PodProgress::Gone)?;
    if leaver.ties.of(pod).is_some() || !(watched.is_being_asked() || is_going(pod, leaver)) {
        return None;
    }
    let mut owes = Vec::from_iter(entry.live_targets().map(|target| Pool::Balancer(target.balancer.clone())));
    owes.extend(entry.services.iter().map(|service| Pool::Service(service.name.clone())));
    let pools = pod_pools::pools_of(&pod.id.uid, entry, leaver);
    Some(TakenPod { id: pod.id.clone(), pools, owes, ran_at: entry.stopped_at.unwrap_or(cx.now) })
}
