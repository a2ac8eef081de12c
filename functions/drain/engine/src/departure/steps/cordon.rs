//! Keeps new pods off the Node. Under the gate's hold that is the other tool's work, and we watch whether it goes on.

use offramp_model::{
    drain::{Reason, Step},
    marks::Mark,
    node::Sign,
};

use crate::{
    departure::{Context, Leaver},
    rules::deadline,
    wait::{Pause, Progress},
};

/// No later step waits for the cordon here: only evictions need it, and they ask for themselves.
pub(super) fn advance(leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
    let sign = leaver.policy().why.sign();
    // Nothing else keeps new pods off a deleted Node while the gate holds Karpenter's first update.
    let is_ours = leaver.policy().empties_the_node() && leaver.journal.is_past_list(cx.now);
    if is_ours || sign.is_some_and(Sign::is_final) {
        leaver.node.want(Mark::Cordon, cx.now);
        if leaver.node.has(Mark::Cordon) {
            leaver.journal.reach(Step::Cordoned, cx.now);
        }
    }
    let Some(sign) = sign else { return Ok(()) };
    if leaver.node.has_lost(sign) {
        return Err(Pause::stop(Reason::CalledOff));
    }
    if is_keeping_pods_from_their_grace(leaver, cx) {
        return Err(Pause::stop(Reason::HoldCapped));
    }

    Ok(())
}

/// Whether holding on would cut a pod's grace short at its NodeClaim's deadline.
fn is_keeping_pods_from_their_grace(leaver: &Leaver, cx: &Context<'_>) -> bool {
    let evictable = leaver.pods.residents().into_iter().filter(|pod| pod.is_evictable());
    let longest_grace = evictable.map(|pod| pod.grace()).max();
    let (Some(hold), Some(grace)) = (leaver.record().hold(), longest_grace) else { return false };
    let is_due = deadline::let_go_by(hold, grace).is_some_and(|time| cx.now >= time);
    is_due && !leaver.gate.has_let_go(&leaver.journal)
}
