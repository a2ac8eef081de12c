//! Which pods go before the node has left its load balancers, and which stay although it has.

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{BalancerId, Membership, Stage},
    node::{Pod, PodKind, PodState},
};

use super::{Context, Leaver, Supply, pod_action::Cue, steps::room::budgets};
use crate::rules::queue::Pool;

/// Gives each pod its cue for this decision.
pub(super) fn update(leaver: &mut Leaver, cx: &Context<'_>) {
    let cues = Vec::from_iter(leaver.pods.residents().into_iter().map(|pod| cue(pod, leaver, cx)));
    for (watched, cue) in leaver.pods.all_mut().iter_mut().zip(cues) {
        watched.set_cue(cue);
    }
}

fn cue(pod: &Pod, leaver: &Leaver, cx: &Context<'_>) -> Cue {
    if pod.kind != PodKind::Workload || pod.state != PodState::Live {
        return Cue::Usual;
    }
    let policy = leaver.policy();
    if policy.is_urgent() {
        return if awaits_the_lag(pod, leaver, cx) {
            Cue::Kept("requests are still on their way to it")
        } else {
            Cue::Usual
        };
    }
    let is_hook = policy.doomed && policy.empties_the_node();
    let is_protected = pod.is_not_to_be_disrupted(cx.now);
    if is_hook && is_protected && pod.runs_to_an_end && leaver.journal.supply() < Supply::ClusterClosed {
        return Cue::Kept("it is marked not to be disrupted, and will end by itself");
    }
    if leaver.journal.supply() == Supply::NodeComing {
        return Cue::Kept("no Node stays, and one is on its way");
    }
    let is_tied = leaver.ties.of(pod).is_some();
    // Under a hold, only a deletion makes it certain that the pod must go.
    let is_ours = policy.empties_the_node() || (policy.doomed && !is_protected && policy.will_stop(pod));
    if is_tied && is_ours && has_had_the_short_wait(pod, leaver, cx) {
        return Cue::Early;
    }
    // Karpenter could otherwise see the room that we give back, and taint the next node before it evicts this pod.
    if !policy.empties_the_node()
        && is_ours
        && leaver.pods.has_traffic_moved()
        && leaver.entries.was_spent_on(&pod.id)
    {
        return Cue::Early;
    }
    // A budget holds up only what needs it. An unready pod may be the very thing that uses it up.
    if leaver.awaits.iter().any(|pool| matches!(pool, Pool::Budget(_))) {
        let is_free = leaver
            .record()
            .pods
            .get(&pod.id.uid)
            .is_some_and(|entry| entry.tied_to.as_ref().is_some_and(|ids| ids.is_empty()));
        if (is_tied && !pod.ready && (policy.empties_the_node() || !is_protected))
            || (is_hook && is_free && !pod.critical)
        {
            return Cue::Early;
        }
    }
    Cue::Usual
}

/// Whether a hold for a cordon or a taint has nothing left to keep its tied pods for.
pub(super) fn may_let_go_early(leaver: &Leaver, cx: &Context<'_>) -> bool {
    let tied = Vec::from_iter(leaver.ties.live(&leaver.pods).map(|(pod, _)| pod));
    let is_quiet = |pod: &&Pod| {
        quiet_at(pod, leaver, |membership| leaver.journal.lags().short_wait(membership), cx)
            .is_some_and(|at| at <= cx.now)
    };
    tied.iter().any(|pod| has_had_the_short_wait(pod, leaver, cx))
        && leaver.pods.residents().iter().all(is_quiet)
}

/// While another departure waits for its place, or its whole wait would not fit, a tied pod waits only for the lag and a minute.
fn has_had_the_short_wait(pod: &Pod, leaver: &Leaver, cx: &Context<'_>) -> bool {
    let lags = leaver.journal.lags();
    let Some(quiet) = quiet_at(pod, leaver, |membership| lags.short_wait(membership), cx) else {
        return false;
    };
    if cx.now < quiet {
        return false;
    }
    let last_moment = if leaver.record().is_hold_only() {
        leaver.record().deadline
    } else {
        leaver.times().stop_by(pod.grace())
    };
    if leaver.memberships.end() > last_moment {
        return true;
    }
    let mut pools = Vec::from_iter(leaver.ties.of(pod).into_iter().flatten().cloned().map(Pool::Balancer));
    let shares = budgets::tied_pods(leaver, cx).into_iter().filter(|share| share.pods.contains(&pod.id));
    pools.extend(shares.map(|share| Pool::Budget(share.budget)));
    pools.iter().any(|pool| cx.inventory.queue.is_awaited(pool, leaver.instance()))
}

/// After a spot warning, a tied pod waits for the lag if its grace leaves room for that. One that must go for a replacement to
/// start has been picked to go first.
fn awaits_the_lag(pod: &Pod, leaver: &Leaver, cx: &Context<'_>) -> bool {
    let (Some(ids), true) = (leaver.ties.of(pod), pod.ready) else { return false };
    if leaver.last_targets.held().any(|(id, _)| ids.contains(id)) {
        return true;
    }
    let lags = leaver.journal.lags();
    let quiet = |id: &BalancerId| {
        let membership = &leaver.record().balancers[id];
        let closed = if membership.stage == Stage::Registered { cx.now } else { membership.since };
        closed + lags.lag(membership)
    };
    let fitting = ids.iter().map(quiet).filter(|quiet| *quiet <= leaver.times().deregister_by(pod.grace()));
    fitting.max().is_some_and(|quiet| cx.now < quiet)
}

/// When the tail of every route by which it is tied runs out. `None` while one may still be open.
fn quiet_at(
    pod: &Pod,
    leaver: &Leaver,
    tail: impl Fn(&Membership) -> SignedDuration,
    cx: &Context<'_>,
) -> Option<Timestamp> {
    let record = leaver.record();
    if !leaver.ties.is_current() || !leaver.search.is_complete(&cx.inventory.balancers) {
        return None;
    }
    let entry = record.pods.get(&pod.id.uid);
    let recorded = entry.and_then(|entry| entry.tied_to.as_ref());
    let unlisted =
        entry.filter(|entry| entry.has_more_ties).into_iter().flat_map(|_| record.balancers.keys());
    let mut quiet = record.blind_since.map_or(Timestamp::MIN, |blind| blind + cx.settings.nlb_settle);
    for id in recorded.into_iter().chain(leaver.ties.of(pod)).flatten().chain(unlisted) {
        let membership =
            record.balancers.get(id).filter(|membership| membership.stage != Stage::Registered)?;
        quiet = quiet.max(membership.since + tail(membership));
    }
    Some(quiet)
}
