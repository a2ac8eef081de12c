//! Asks each pod to stop when its time has come.
//!
//! That is mostly when the steps get there. But a pod may have to go first, and the deadline waits for no step. So
//! this runs beside the steps, in every decision.

use jiff::SignedDuration;
use offramp_model::{drain::Step, marks::Mark, node::PodKind, rate::Urgency, seconds};

use super::{Context, Journal, Leaver, Phase, PodAction, Surroundings, Throttle, WatchedNode, WatchedPod};
use crate::{
    action::Action,
    blocker::Blocker,
    wait::{Progress, wait_on_any},
};

/// How long even a pod that is to go at once waits for the search. In a small account that is all of it.
const SEARCH_FIRST: SignedDuration = seconds(3);

pub(super) fn calls(leaver: &mut Leaver, throttle: &mut Throttle, cx: &Context<'_>) -> Vec<Action> {
    leaver.ip_targets.tell(&leaver.pods, leaver.record(), throttle, cx.now);
    if !leaver.policy().empties_the_node() {
        return Vec::new();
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

fn evict_workloads(
    leaver: &mut Leaver,
    around: Surroundings,
    throttle: &mut Throttle,
    cx: &Context<'_>,
) -> Vec<Action> {
    let Leaver { journal, node, pods, hook, ip_targets, .. } = leaver;
    let mut calls = Vec::new();
    for pod in pods.all_mut().iter_mut().filter(|pod| pod.pod().kind == PodKind::Workload) {
        let action = pod.next(around);
        if matches!(action, PodAction::Wait | PodAction::Skip) {
            continue;
        }
        node.announce_evictions(cx.now);
        if !node.is_ready_for_evictions(journal, cx.now) {
            continue;
        }
        let has_time = cx.now < around.times.stop_by(pod.pod().grace());
        if has_time && !is_safe_to_lose(pod, node, journal, cx) {
            continue;
        }
        journal.press_for_eviction(cx.now);
        if !journal.may_evict(cx.now) {
            continue;
        }
        if action == PodAction::Delete {
            pod.prepare_override(hook, journal, cx);
            if pod.may_be_overridden(hook, journal, cx.now) {
                calls.extend(pod.delete(journal, throttle));
                continue;
            }
        }
        journal.reach(Step::Evicting, cx.now);
        if !pod.may_be_asked(around.times.patience(cx.retry_gap() * 4) / 4, cx.now) {
            continue;
        }
        let mut urgency = journal.policy().urgency;
        let groups = ip_targets.groups(pod.uid(), journal.record());
        if urgency == Urgency::Ordinary && has_time {
            let is_admitted = throttle.admit(&groups, pod.is_refused());
            if !is_admitted {
                continue;
            }
            // It has time to spare, so it leaves room for other nodes' marks, and for pods that may have to wait.
            pod.check_budgets(&cx.inventory.budgets);
            if !pod.may_be_kept_waiting() {
                urgency = Urgency::Spare;
            }
        }
        let Some(call) = pod.evict(urgency, journal, throttle) else { continue };
        for (id, _) in &groups {
            throttle.note_request(id, cx.now);
        }
        calls.push(call);
    }
    calls
}

/// Whether the pod's going would leave us blind: to its routes, or after a crash to its having been there.
fn is_safe_to_lose(pod: &WatchedPod, node: &WatchedNode, journal: &Journal, cx: &Context<'_>) -> bool {
    let lacks_routes = journal.record().pods.get(pod.uid()).is_some_and(|entry| entry.searched_at.is_none());
    let is_early = cx.now < journal.joined() + journal.times().patience(SEARCH_FIRST);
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
    use offramp_model::{
        marks::Why,
        node::{Node, Pod},
    };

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
