//! For this pod: wait, evict, delete, or do not await?
//!
//! Unlike `kubectl drain`, this waits for the load balancers before it evicts, and takes pods with no controller
//! or with local storage without being asked. If the instance is going either way, it deletes in the end a pod
//! whose eviction is refused.

use jiff::Timestamp;
use offramp_model::{
    drain::DisruptionBudget,
    node::{Pod, PodState},
};

use crate::policy::{Evictions, Policy};

/// Of a pod that has not finished.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Facts {
    pub stopping: bool,
    pub refused: bool,
    /// It was created here after eviction began, so its next copy would be too.
    pub came_back: bool,
    /// The node cannot leave some load balancer until this pod has stopped.
    pub goes_first: bool,
    /// It is critical, and pods that are not, and whose turn has come, have yet to go.
    pub goes_later: bool,
    pub unready: bool,
    /// With no kubelet, a pod never finishes stopping.
    pub node_not_ready: bool,
    /// It should have ended long ago.
    pub stuck: bool,
    /// It has no address of its own.
    pub on_host: bool,
    /// Our taint would not keep a DaemonSet from making it again.
    pub tolerates_taint: bool,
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
pub(crate) enum Next {
    Wait,
    Evict,
    /// Against its refusal.
    Delete,
    /// It is neither asked nor awaited.
    Skip,
}

pub(crate) fn next(pod: Facts, phase: Phase, policy: &Policy, stop_by: Timestamp, now: Timestamp) -> Next {
    let out_of_time = policy.doomed && now >= stop_by;
    let its_turn = phase >= Phase::TrafficMoved || policy.evictions == Evictions::AtOnce;
    let serves_nobody = pod.unready && pod.node_not_ready;
    match pod {
        Facts { came_back: true, stopping: false, refused: false, .. } if phase == Phase::Ending => {
            Next::Evict
        }
        Facts { came_back: true, .. }
        | Facts { stuck: true, .. }
        | Facts { stopping: true, node_not_ready: true, .. } => Next::Skip,
        Facts { stopping: true, .. } => Next::Wait,
        Facts { refused: true, .. } if serves_nobody => Next::Skip,
        Facts { refused: true, .. } if out_of_time => Next::Delete,
        _ if out_of_time || ((its_turn || pod.goes_first) && !pod.goes_later) => Next::Evict,
        _ => Next::Wait,
    }
}

/// The budgets that would hold a drain up for this pod now, as the API server judges them.
pub(crate) fn blocking<'a>(
    it: &Pod,
    node_ready: bool,
    budgets: &'a [DisruptionBudget],
) -> Vec<&'a DisruptionBudget> {
    let covering: Vec<_> = budgets.iter().filter(|budget| budget.covers(it)).collect();
    let blocked = match covering[..] {
        _ if it.pending || it.state != PodState::Live || !(it.ready || node_ready) => false,
        [only] => !(only.allows_disruption || (only.lets_unready_go && !it.ready)),
        _ => true,
    };
    if blocked { covering } else { Vec::new() }
}

#[cfg(test)]
mod tests {
    use offramp_model::{node::Pod, selector::Requirement};

    use super::*;
    use crate::cases::{at, spot_policy};

    #[test]
    fn a_pod_goes_when_traffic_has_moved_or_its_time_has_come() {
        use Next::*;
        use Phase::*;
        let pod = Facts::default();
        let refused = Facts { refused: true, ..pod };
        let dead = Facts { unready: true, node_not_ready: true, ..pod };
        let (hook, by_hand, spot) = (Policy::HOOK, Policy::BY_HAND, spot_policy());
        for (facts, phase, policy, now, expected) in [
            (pod, Serving, hook, 99, Wait),
            (pod, Serving, hook, 100, Evict),
            (pod, Serving, by_hand, 100, Wait),
            (pod, Serving, spot, 0, Evict),
            (pod, TrafficMoved, hook, 0, Evict),
            (Facts { goes_first: true, ..pod }, Serving, hook, 0, Evict),
            (Facts { goes_later: true, ..pod }, TrafficMoved, hook, 99, Wait),
            (Facts { goes_later: true, ..pod }, TrafficMoved, hook, 100, Evict),
            (refused, TrafficMoved, hook, 99, Evict),
            (refused, TrafficMoved, hook, 100, Delete),
            (refused, Serving, spot, 100, Delete),
            (refused, TrafficMoved, by_hand, 9999, Evict),
            (Facts { stopping: true, ..refused }, TrafficMoved, hook, 100, Wait),
            (Facts { stopping: true, node_not_ready: true, ..pod }, TrafficMoved, hook, 0, Skip),
            (dead, TrafficMoved, hook, 0, Evict),
            (Facts { refused: true, ..dead }, TrafficMoved, hook, 100, Skip),
            (Facts { node_not_ready: true, ..refused }, TrafficMoved, hook, 0, Evict),
            (Facts { came_back: true, ..pod }, Emptied, hook, 100, Skip),
            (Facts { came_back: true, ..pod }, Ending, hook, 0, Evict),
            (Facts { came_back: true, ..refused }, Ending, hook, 100, Skip),
        ] {
            assert_eq!(
                next(facts, phase, &policy, at(100), at(now)),
                expected,
                "{facts:?} {phase:?} at {now}"
            );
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
            assert_eq!(blocking(pod, node_ready, &budgets).len(), expected, "{pod:?} {budgets:?}");
        }
    }
}
