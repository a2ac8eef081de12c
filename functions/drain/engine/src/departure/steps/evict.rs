//! Waits until the workloads' pods have gone. `stop_pods.rs` asks each of them, now that their traffic has moved.

use offramp_model::{
    drain::{Before, Listing, PodEntry, Reason, Step},
    node::PodKind,
};

use crate::{
    departure::{Context, Leaver, Phase, stop_pods},
    wait::{Pause, Progress},
};

pub(super) fn advance(leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
    leaver.phase = Phase::TrafficMoved;
    if let Some(kept) = leaver.last_pod_kept.take() {
        return Err(Pause::Stop(Reason::KeptLastTarget, vec![kept]));
    }
    stop_pods::wait_for(PodKind::Workload, leaver, cx)?;
    let record = leaver.record();
    // Another tool may have emptied the node before we looked, at a time that we do not know.
    let was_untouched = matches!(record.seen.listing, Some(Listing::Pods { before: Before::Nobody, .. }));
    if was_untouched || record.pods.values().any(PodEntry::has_stopped) {
        leaver.journal.reach(Step::Evicted, cx.now);
    }
    Ok(())
}
