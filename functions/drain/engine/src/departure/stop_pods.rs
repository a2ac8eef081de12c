//! Asks each pod to stop when its time has come.
//!
//! That is mostly when the steps get there. But a pod may have to go first, and the deadline waits for no step. So
//! this runs beside the steps, in every decision.

use jiff::SignedDuration;
use offramp_model::{
    drain::{BalancerId, PodEntry, Step},
    marks::Mark,
    node::{Pod, PodKind},
    rate::Urgency,
};

use super::{
    Context, Journal, Leaver, Phase, PodAction, Surroundings, Throttle, WatchedNode, WatchedPod, cues,
    entries::Entries, pod_pools,
};
use crate::{
    action::Action,
    blocker::Blocker,
    policy::AtLastTarget,
    rules::{deadline::patience, queue::Admit},
    wait::{Progress, wait_on_any},
};

pub(super) fn calls(leaver: &mut Leaver, throttle: &mut Throttle, cx: &Context<'_>) -> Vec<Action> {
    cues::update(leaver, cx);
    if !leaver.policy().empties_the_node() {
        return evict_under_a_hold(leaver, throttle, cx);
    }
    let is_last_moment = leaver.policy().doomed && cx.now >= leaver.times().retire_by(SignedDuration::ZERO);
    let around = leaver.surroundings(if is_last_moment { Phase::Ending } else { leaver.phase }, cx.now);
    let mut calls = evict_workloads(leaver, around, throttle, cx);
    calls.extend(delete_daemons(leaver, around, throttle));
    if around.phase == Phase::Ending {
        leaver.pods.note_ending();
    }
    calls
}

/// The few pods that we evict for the other tool. It is left to ask again for any that is refused.
fn evict_under_a_hold(leaver: &mut Leaver, throttle: &mut Throttle, cx: &Context<'_>) -> Vec<Action> {
    let Leaver { journal, pods, entries, gate, .. } = leaver;
    let mut calls = Vec::new();
    if !gate.is_confirmed(journal) {
        return calls;
    }
    for pod in pods.all_mut().iter_mut().filter(|pod| pod.is_cued_and_unanswered()) {
        journal.press_for_eviction(cx.now);
        if journal.may_evict(cx.now) && is_entry_given_back(pod, entries, journal, cx) {
            calls.extend(pod.evict(Urgency::Ordinary, journal, throttle));
        }
    }
    calls
}

fn evict_workloads(
    leaver: &mut Leaver,
    around: Surroundings,
    throttle: &mut Throttle,
    cx: &Context<'_>,
) -> Vec<Action> {
    let mut calls = Vec::new();
    // Those that have pools, and are asked in this decision.
    let mut going = Vec::new();
    for index in 0..leaver.pods.all().len() {
        let watched = &leaver.pods.all()[index];
        let action = watched.next(around);
        if watched.pod().kind != PodKind::Workload || matches!(action, PodAction::Wait | PodAction::Skip) {
            continue;
        }
        let has_time = cx.now < around.times.stop_by(watched.pod().grace());
        if !prepare(index, has_time, leaver, cx) {
            continue;
        }
        if !throttle.allows_round(&paced_groups(&leaver.pods.all()[index], has_time, &leaver.journal)) {
            continue;
        }
        let has_pools = leaver
            .record()
            .pods
            .get(leaver.pods.all()[index].uid())
            .is_some_and(PodEntry::needs_a_stop_delay);
        let may_wait = has_time || !leaver.policy().doomed;
        if has_pools && may_wait && is_kept_by_a_pool(index, &going, leaver, cx) {
            continue;
        }
        if let Some(call) = ask(index, action, has_time, leaver, throttle, cx) {
            calls.push(call);
            if has_pools {
                going.push(leaver.pods.all()[index].pod().clone());
            }
        }
    }
    calls
}

/// Has the Node marked and the record stored. Says whether both are done, or have had their time.
fn prepare(index: usize, has_time: bool, leaver: &mut Leaver, cx: &Context<'_>) -> bool {
    let Leaver { journal, node, pods, .. } = leaver;
    node.announce_evictions(cx.now);
    if !node.is_ready_for_evictions(journal, cx.now) {
        return false;
    }
    if has_time && !is_safe_to_lose(&pods.all()[index], node, journal, cx) {
        return false;
    }
    journal.press_for_eviction(cx.now);
    journal.may_evict(cx.now)
}

/// Nobody waits for a replacement that only this very eviction can start, unless the last pod is to be kept.
fn is_kept_by_a_pool(index: usize, going: &[Pod], leaver: &mut Leaver, cx: &Context<'_>) -> bool {
    let pod = leaver.pods.all()[index].pod();
    let due = leaver.pod_pools.note_due(pod, cx.now);
    let Some(shortage) = pod_pools::shortage(pod, &Vec::from_iter(going), due, leaver, cx) else {
        return false;
    };
    if shortage.admit == Admit::Short {
        if leaver.policy().at_last_target != AtLastTarget::WaitThenStop {
            return false;
        }
        if cx.now >= due + cx.settings.last_target_wait {
            leaver.last_pod_kept = Some(shortage.blocker());
        }
    }
    leaver.pod_pools.keep(shortage);
    true
}

fn ask(
    index: usize,
    action: PodAction,
    has_time: bool,
    leaver: &mut Leaver,
    throttle: &mut Throttle,
    cx: &Context<'_>,
) -> Option<Action> {
    let Leaver { journal, pods, hook, entries, ties, .. } = leaver;
    let pod = &mut pods.all_mut()[index];
    if action == PodAction::Delete {
        pod.prepare_override(hook, journal, cx);
        if pod.may_be_overridden(hook, journal, cx.now) {
            return pod.delete(journal, throttle);
        }
    }
    journal.reach(Step::Evicting, cx.now);
    if !pod.may_be_asked(journal.times().patience(cx.retry_gap() * 4) / 4, cx.now) {
        return None;
    }
    if ties.of(pod.pod()).is_some() && !is_entry_given_back(pod, entries, journal, cx) {
        return None;
    }
    let mut urgency = journal.policy().urgency;
    if urgency == Urgency::Ordinary && has_time {
        throttle.join_round(&paced_groups(pod, has_time, journal));
        // It has time to spare, so it leaves room for other nodes' marks, and for pods that may have to wait.
        pod.check_budgets(&cx.inventory.budgets);
        if !pod.may_be_kept_waiting() {
            urgency = Urgency::Spare;
        }
    }
    pod.evict(urgency, journal, throttle)
}

/// The `ip` target groups whose rounds the pod must keep to. A budget sets the pace of one that it has refused.
fn paced_groups(pod: &WatchedPod, has_time: bool, journal: &Journal) -> Vec<BalancerId> {
    if journal.policy().urgency != Urgency::Ordinary || !has_time || pod.is_refused() {
        return Vec::new();
    }
    let targets = journal.record().pods.get(pod.uid()).into_iter().flat_map(|entry| &entry.targets);
    targets.filter(|target| !target.is_out).map(|target| target.balancer.clone()).collect()
}

fn is_entry_given_back(pod: &WatchedPod, entries: &mut Entries, journal: &Journal, cx: &Context<'_>) -> bool {
    let waiting_since = entries.before_eviction(&pod.pod().id, cx.now);
    waiting_since.is_none_or(|since| cx.now >= since + journal.times().patience(patience::TABLE))
}

/// Whether the pod's going would leave us blind: to its routes, or after a crash to its having been there.
fn is_safe_to_lose(pod: &WatchedPod, node: &WatchedNode, journal: &Journal, cx: &Context<'_>) -> bool {
    let lacks_routes = journal.record().pods.get(pod.uid()).is_some_and(|entry| entry.searched_at.is_none());
    let is_early = cx.now < journal.joined() + journal.times().patience(patience::QUICK_SEARCH);
    let leaves_a_trace = node.has(Mark::Cordon) || journal.has_stored_list();
    leaves_a_trace && !(lacks_routes && is_early)
}

/// The taint goes first, or a DaemonSet would make its pod again.
fn delete_daemons(leaver: &mut Leaver, around: Surroundings, throttle: &mut Throttle) -> Vec<Action> {
    let Leaver { journal, node, pods, .. } = leaver;
    let mut calls = Vec::new();
    for pod in pods.all_mut().iter_mut().filter(|pod| pod.pod().kind == PodKind::DaemonSet) {
        if pod.next(around) != PodAction::Delete {
            continue;
        }
        node.want(Mark::Taint, around.now);
        journal.press_for_eviction(around.now);
        if node.is_past(Mark::Taint, journal, around.now) && journal.may_evict(around.now) {
            calls.extend(pod.delete(journal, throttle));
        }
    }
    if !calls.is_empty() && !node.has(Mark::Taint) {
        pods.note_deletion_without_taint();
    }
    calls
}

/// Done once no pod of that kind is left to wait for.
pub(super) fn wait_for(kind: PodKind, leaver: &Leaver, cx: &Context<'_>) -> Progress {
    wait_on_any(blockers_among(leaver, leaver.phase, cx, |pod| pod.pod().kind == kind))
}

/// The pods that are yet to go. A DaemonSet's is named only once its turn has come.
pub(super) fn blockers(leaver: &Leaver, cx: &Context<'_>) -> Vec<Blocker> {
    let is_retiring = leaver.record().reached(Step::VolumesDetached);
    let is_named = |pod: &WatchedPod| pod.pod().kind == PodKind::Workload || is_retiring || pod.goes_first();
    blockers_among(leaver, Phase::TrafficMoved, cx, is_named)
}

fn blockers_among(
    leaver: &Leaver,
    phase: Phase,
    cx: &Context<'_>,
    picks: impl Fn(&WatchedPod) -> bool,
) -> Vec<Blocker> {
    if !leaver.policy().empties_the_node() {
        return Vec::new();
    }
    let around = leaver.surroundings(phase, cx.now);
    let mut pods = Vec::from_iter(leaver.pods.awaited(around).filter(|pod| picks(pod)));
    pods.sort_by_key(|pod| !pod.is_refused());
    let budgets = cx.inventory.budgets.answer();
    Blocker::first_of(pods.iter().map(|pod| pod.blocker(budgets, &leaver.journal)), pods.len())
}

#[cfg(test)]
mod tests {
    use offramp_model::{marks::Why, node::Node};

    use super::*;
    use crate::{
        cases::{at, hook},
        departure::fixture::{Scene, pod},
    };

    #[test]
    fn asks_each_pod_once_when_traffic_has_moved_and_the_node_is_cordoned() {
        let scene = Scene::new(&[]);
        let mut leaver = scene.leaver(hook("a", 0));
        leaver.node.want(Mark::Cordon, at(0));
        let asked = [
            (Phase::Serving, true),
            (Phase::TrafficMoved, false),
            (Phase::TrafficMoved, true),
            (Phase::TrafficMoved, true),
        ]
        .map(|(phase, cordoned)| {
            scene.view(&mut leaver, Node { cordoned, ..Node::default() }, vec![pod("web")], 1);
            leaver.journal.note_routes("web", Vec::new(), at(1));
            leaver.journal.on_save(u32::MAX, Ok(()), crate::departure::fixture::timing(1));
            leaver.phase = phase;
            calls(&mut leaver, &mut scene.throttle(1), &scene.at(1)).len()
        });
        assert_eq!(asked, [0, 0, 1, 0]);
    }

    #[test]
    fn deletes_a_daemon_once_the_taint_shows_or_patience_has_run_out() {
        let (scene, daemon) = (Scene::new(&[]), Pod { kind: PodKind::DaemonSet, ..pod("logs") });
        for (marks, second, deletions) in [(&[][..], 14, 0), (&[], 15, 1), (&[Mark::Taint], 1, 1)] {
            let mut leaver = scene.leaver(hook("a", 0));
            scene.view(
                &mut leaver,
                Node::default().marked(marks, Why::Leaving, at(0)),
                vec![daemon.clone()],
                0,
            );
            leaver.phase = Phase::Emptied;
            leaver.node.want(Mark::Taint, at(0));
            assert_eq!(calls(&mut leaver, &mut scene.throttle(second), &scene.at(second)).len(), deletions);
        }
    }
}
