//! For this pod: wait, evict, delete, or do not await?
//!
//! Unlike `kubectl drain`, this waits for the load balancers before it evicts, and takes pods with no controller
//! or with local storage without being asked. If the instance is going either way, it deletes in the end a pod
//! whose eviction is refused. It also deletes a DaemonSet's pod that has an address of its own, which would otherwise
//! outlive its node while the address went to another pod.

use jiff::Timestamp;
use offramp_model::{
    drain::DisruptionBudget,
    node::{Pod, PodState},
};

use crate::policy::{Evictions, Policy};

/// Of a pod that has not finished.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct PodFacts {
    pub stop: Stop,
    pub turn: PodTurn,
    /// It was created here after eviction began, so its next copy would be too.
    pub came_back: bool,
    pub unready: bool,
    /// With no kubelet, a pod never finishes stopping.
    pub node_not_ready: bool,
}

/// How far a pod's stopping has come.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Stop {
    #[default]
    NotAsked,
    Refused,
    UnderWay,
    /// It should have ended long ago.
    Stuck,
}

/// What sets a pod apart from the rest, in one decision.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Cue {
    #[default]
    Usual,
    /// It need not wait for the node to leave its load balancers.
    Early,
    /// It stays while there is time, for that reason.
    Kept(&'static str),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum PodTurn {
    /// It goes before the node has left its load balancers.
    First,
    #[default]
    WithTheRest,
    /// Something keeps it. Or it is critical, and pods that are not, and whose turn has come, have yet to go.
    Later,
}

/// How far the rest of the drain has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Serving,
    TrafficMoved,
    /// The pods and their volumes are gone.
    Emptied,
    Ending,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum PodAction {
    Wait,
    Evict,
    /// Against its refusal.
    Delete,
    /// It is neither asked nor awaited.
    Skip,
}

pub(super) fn for_workload(
    pod: PodFacts,
    phase: Phase,
    policy: &Policy,
    stop_by: Timestamp,
    now: Timestamp,
) -> PodAction {
    if pod.came_back {
        // It is asked once, at the end.
        let is_due = pod.stop == Stop::NotAsked && phase == Phase::Ending;
        return if is_due { PodAction::Evict } else { PodAction::Skip };
    }
    let is_out_of_time = policy.doomed && now >= stop_by;
    let is_its_turn = match pod.turn {
        PodTurn::First => true,
        PodTurn::WithTheRest => phase >= Phase::TrafficMoved || policy.evictions == Evictions::AtOnce,
        PodTurn::Later => false,
    };
    match pod.stop {
        Stop::Stuck => PodAction::Skip,
        Stop::UnderWay if pod.node_not_ready => PodAction::Skip,
        Stop::UnderWay => PodAction::Wait,
        // It serves nobody.
        Stop::Refused if pod.unready && pod.node_not_ready => PodAction::Skip,
        Stop::Refused if is_out_of_time => PodAction::Delete,
        _ if is_out_of_time || is_its_turn => PodAction::Evict,
        _ => PodAction::Wait,
    }
}

/// For one that has to go, and that our taint keeps from being made again.
pub(super) fn for_daemon(
    pod: PodFacts,
    phase: Phase,
    policy: &Policy,
    retire_by: Timestamp,
    now: Timestamp,
) -> PodAction {
    let is_due = pod.turn == PodTurn::First || phase >= Phase::Emptied || (policy.doomed && now >= retire_by);
    match pod.stop {
        _ if pod.came_back => PodAction::Skip,
        Stop::Stuck => PodAction::Skip,
        Stop::UnderWay if pod.node_not_ready => PodAction::Skip,
        Stop::UnderWay => PodAction::Wait,
        _ if is_due => PodAction::Delete,
        _ => PodAction::Wait,
    }
}

/// The budgets that would hold a drain up for this pod now, as the API server judges them.
pub(crate) fn blocking_budgets<'a>(
    pod: &Pod,
    node_ready: bool,
    budgets: &'a [DisruptionBudget],
) -> Vec<&'a DisruptionBudget> {
    let is_awaited = pod.ready || node_ready;
    if pod.pending || pod.state != PodState::Live || !is_awaited {
        return Vec::new();
    }
    let covering: Vec<_> = budgets.iter().filter(|budget| budget.covers(pod)).collect();
    match covering[..] {
        [only] if only.allows_disruption || (only.lets_unready_go && !pod.ready) => Vec::new(),
        _ => covering,
    }
}

#[cfg(test)]
mod tests {
    use offramp_model::selector::Requirement;

    use super::{Phase::*, PodAction::*, *};
    use crate::cases::{at, spot_policy};

    #[test]
    fn a_pod_goes_when_traffic_has_moved_or_its_time_has_come() {
        let pod = PodFacts::default();
        let refused = PodFacts { stop: Stop::Refused, ..pod };
        let stopping = PodFacts { stop: Stop::UnderWay, ..pod };
        let dead = PodFacts { unready: true, node_not_ready: true, ..pod };
        let (hook, by_hand, spot) = (Policy::HOOK, Policy::BY_HAND, spot_policy());
        for (facts, phase, policy, now, expected) in [
            (pod, Serving, hook, 99, Wait),
            (pod, Serving, hook, 100, Evict),
            (pod, Serving, by_hand, 100, Wait),
            (pod, Serving, spot, 0, Evict),
            (pod, TrafficMoved, hook, 0, Evict),
            (PodFacts { turn: PodTurn::First, ..pod }, Serving, hook, 0, Evict),
            (PodFacts { turn: PodTurn::Later, ..pod }, TrafficMoved, hook, 99, Wait),
            (PodFacts { turn: PodTurn::Later, ..pod }, TrafficMoved, hook, 100, Evict),
            (refused, TrafficMoved, hook, 99, Evict),
            (refused, TrafficMoved, hook, 100, Delete),
            (refused, Serving, spot, 100, Delete),
            (refused, TrafficMoved, by_hand, 9999, Evict),
            (stopping, TrafficMoved, hook, 100, Wait),
            (PodFacts { node_not_ready: true, ..stopping }, TrafficMoved, hook, 0, Skip),
            (dead, TrafficMoved, hook, 0, Evict),
            (PodFacts { stop: Stop::Refused, ..dead }, TrafficMoved, hook, 100, Skip),
            (PodFacts { node_not_ready: true, ..refused }, TrafficMoved, hook, 0, Evict),
            (PodFacts { came_back: true, ..pod }, Emptied, hook, 100, Skip),
            (PodFacts { came_back: true, ..pod }, Ending, hook, 0, Evict),
            (PodFacts { came_back: true, ..refused }, Ending, hook, 100, Skip),
        ] {
            let action = for_workload(facts, phase, &policy, at(100), at(now));
            assert_eq!(action, expected, "{facts:?} {phase:?} at {now}");
        }
    }

    #[test]
    fn a_daemon_goes_last_and_is_awaited() {
        let pod = PodFacts::default();
        let stopping = PodFacts { stop: Stop::UnderWay, ..pod };
        for (facts, phase, policy, now, expected) in [
            (pod, TrafficMoved, Policy::HOOK, 99, Wait),
            (pod, Emptied, Policy::HOOK, 0, Delete),
            (pod, Serving, Policy::HOOK, 100, Delete),
            (pod, Serving, Policy::BY_HAND, 100, Wait),
            (PodFacts { turn: PodTurn::First, ..pod }, Serving, Policy::BY_HAND, 0, Delete),
            (PodFacts { came_back: true, ..pod }, Emptied, Policy::HOOK, 100, Skip),
            (stopping, Emptied, Policy::HOOK, 100, Wait),
            (PodFacts { node_not_ready: true, ..stopping }, Emptied, Policy::HOOK, 0, Skip),
        ] {
            let action = for_daemon(facts, phase, &policy, at(100), at(now));
            assert_eq!(action, expected, "{facts:?} {phase:?} at {now}");
        }
    }

    #[test]
    fn a_budget_blocks_as_the_api_server_would_have_it() {
        let budget = |allows_disruption, lets_unready_go| DisruptionBudget {
            selector: vec![Requirement::new(Some("exempt".into()), "DoesNotExist".into(), Vec::new())],
            allows_disruption,
            lets_unready_go,
            ..DisruptionBudget::default()
        };
        let ready = Pod { ready: true, ..Pod::default() };
        let unready = Pod { ready: false, ..ready.clone() };
        let exempt = Pod { labels: [("exempt".into(), String::new())].into(), ready: true, ..Pod::default() };
        for (pod, node_ready, budgets, expected) in [
            (&ready, true, vec![budget(false, true)], 1),
            (&ready, true, vec![budget(true, false)], 0),
            (&ready, true, vec![budget(true, true), budget(true, true)], 2),
            (&exempt, true, vec![budget(false, false)], 0),
            (&unready, true, vec![budget(false, true)], 0),
            (&unready, true, vec![budget(false, false)], 1),
            (&unready, false, vec![budget(false, false)], 0),
            (&Pod { pending: true, ..unready.clone() }, true, vec![budget(false, false)], 0),
        ] {
            assert_eq!(blocking_budgets(pod, node_ready, &budgets).len(), expected, "{pod:?} {budgets:?}");
        }
    }
}
