//! Waits until the workloads' pods have gone. `stop_pods.rs` asks each of them, now that their traffic has moved.

use offramp_model::{drain::Step, node::PodKind};

use crate::{
    departure::{Context, Leaver, Phase, stop_pods},
    wait::Progress,
};

pub(super) fn advance(leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
    leaver.phase = Phase::TrafficMoved;
    stop_pods::wait_for(PodKind::Workload, leaver, cx)?;
    leaver.journal.reach(Step::Evicted, cx.now);
    Ok(())
}
