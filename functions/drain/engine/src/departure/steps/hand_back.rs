//! Lets the other tool evict, and sees out the pods whose routes close only as they stop.

use offramp_model::drain::PodEntry;

use crate::{
    blocker::Blocker,
    departure::{
        Context, Leaver, cues,
        pod_pools::{self, Shortage},
    },
    policy::Label,
    rules::{deadline::patience, queue::Admit},
    wait::{Progress, wait_on_any},
};

pub(super) fn advance(leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
    if !leaver.gate.is_letting_go() {
        wait_for_own_evictions(leaver, cx)?;
        wait_for_replacements(leaver, cx)?;
        leaver.gate.let_go();
    }
    watch(leaver, cx)
}

/// A hold for a cordon or a taint lets go after the short wait, and the departure goes on for the instance.
pub(super) fn let_go_early(leaver: &mut Leaver, cx: &Context<'_>) {
    let is_revocable = leaver.policy().label == Label::Revocable && !leaver.gate.is_letting_go();
    if is_revocable && cues::may_let_go_early(leaver, cx) && wait_for_replacements(leaver, cx).is_ok() {
        leaver.gate.let_go();
    }
}

/// Each is asked once. After that it is the other tool's.
fn wait_for_own_evictions(leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
    cues::update(leaver, cx);
    let left = leaver.record().seen.left_at.unwrap_or(cx.now);
    if cx.now >= left + leaver.times().patience(patience::CLUSTER) {
        return Ok(());
    }
    wait_for_answers(leaver)
}

pub(super) fn wait_for_answers(leaver: &Leaver) -> Progress {
    let unasked = leaver.pods.all().iter().filter(|watched| watched.is_cued_and_unanswered());
    wait_on_any(
        unasked.map(|watched| Blocker::Pod { pod: watched.pod().id.to_string(), failure: None }).collect(),
    )
}

/// The other tool evicts all the pods at once. So the hold goes on while one of their pools would be left empty, and its
/// replacement is on its way. With none, only their eviction can start one.
pub(super) fn wait_for_replacements(leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
    let mut going = Vec::new();
    for watched in leaver.pods.all() {
        let has_pools = leaver.record().pods.get(watched.uid()).is_some_and(PodEntry::needs_a_stop_delay);
        if has_pools && !watched.is_stopping() && leaver.policy().will_stop(watched.pod()) {
            going.push(watched.pod());
        }
    }
    let mut shortages = Vec::new();
    for pod in &going {
        let due = leaver.pod_pools.note_due(pod, cx.now);
        shortages.extend(
            pod_pools::shortage(pod, &going, due, leaver, cx)
                .filter(|shortage| shortage.admit != Admit::Short),
        );
    }
    let why = Blocker::first_of(shortages.iter().map(Shortage::blocker), shortages.len());
    for shortage in shortages {
        leaver.pod_pools.keep(shortage);
    }
    wait_on_any(why)
}

/// Done once each such pod has been told to stop.
pub(super) fn watch(leaver: &Leaver, cx: &Context<'_>) -> Progress {
    if leaver.node.is_absent() {
        return Ok(());
    }
    let mut watched = Vec::new();
    for (uid, pod) in &leaver.record().pods {
        let may_have_a_route =
            pod.needs_a_stop_delay() || pod.searched_at.is_none() || leaver.ip_targets.is_pending(uid, cx);
        if may_have_a_route && !pod.stays && !pod.has_stopped() {
            watched.push(&pod.name);
        }
    }
    wait_on_any(Blocker::first_of(watched.iter().map(|pod| Blocker::Watching((*pod).clone())), watched.len()))
}
