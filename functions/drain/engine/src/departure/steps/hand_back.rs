//! Lets the other tool evict, and sees out the pods whose routes close only as they stop.

use crate::{
    blocker::Blocker,
    departure::{Context, Leaver},
    wait::{Progress, wait_on_any},
};

pub(super) fn advance(leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
    leaver.gate.let_go();
    watch(leaver, cx)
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
