//! Taints the Node, and waits for the DaemonSet pods that would otherwise outlive it. `stop_pods.rs` deletes them.

use offramp_model::{drain::Step, marks::Mark, node::PodKind};

use crate::{
    departure::{Context, Leaver, Phase, stop_pods},
    wait::{Progress, Wait},
};

pub(super) fn advance(leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
    leaver.phase = Phase::Emptied;
    leaver.node.want(Mark::Taint, cx.now);
    if !leaver.node.is_past(Mark::Taint, &leaver.journal, cx.now) {
        return Wait::on(leaver.node.unmarked(Mark::Taint)).pause();
    }
    stop_pods::wait_for(PodKind::DaemonSet, leaver, cx)?;
    leaver.journal.reach(Step::Retired, cx.now);
    Ok(())
}
