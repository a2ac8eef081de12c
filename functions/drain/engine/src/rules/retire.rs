//! For this DaemonSet pod: wait, delete, or do not await?
//!
//! `kubectl drain` leaves such pods alone. One with an address of its own would then outlive its node, while the
//! address went to another pod.

use jiff::Timestamp;

use super::evict::{Facts, Next, Phase};
use crate::policy::Policy;

pub(crate) fn next(pod: Facts, phase: Phase, policy: &Policy, retire_by: Timestamp, now: Timestamp) -> Next {
    match pod {
        Facts { on_host: true, goes_first: false, .. }
        | Facts { tolerates_taint: true, .. }
        | Facts { came_back: true, .. }
        | Facts { stuck: true, .. }
        | Facts { stopping: true, node_not_ready: true, .. } => Next::Skip,
        Facts { stopping: true, .. } => Next::Wait,
        _ if pod.goes_first || phase >= Phase::Emptied || (policy.doomed && now >= retire_by) => Next::Delete,
        _ => Next::Wait,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cases::at;

    #[test]
    fn a_pod_with_its_own_address_goes_last_and_is_awaited() {
        use Next::*;
        use Phase::*;
        let pod = Facts::default();
        for (facts, phase, policy, now, expected) in [
            (pod, TrafficMoved, Policy::HOOK, 99, Wait),
            (pod, Emptied, Policy::HOOK, 0, Delete),
            (pod, Serving, Policy::HOOK, 100, Delete),
            (pod, Serving, Policy::BY_HAND, 100, Wait),
            (Facts { goes_first: true, ..pod }, Serving, Policy::BY_HAND, 0, Delete),
            (Facts { goes_first: true, on_host: true, ..pod }, Serving, Policy::HOOK, 0, Delete),
            (Facts { on_host: true, ..pod }, Emptied, Policy::HOOK, 100, Skip),
            (Facts { tolerates_taint: true, goes_first: true, ..pod }, Emptied, Policy::HOOK, 100, Skip),
            (Facts { came_back: true, ..pod }, Emptied, Policy::HOOK, 100, Skip),
            (Facts { stopping: true, ..pod }, Emptied, Policy::HOOK, 100, Wait),
            (Facts { stopping: true, node_not_ready: true, ..pod }, Emptied, Policy::HOOK, 0, Skip),
        ] {
            assert_eq!(
                next(facts, phase, &policy, at(100), at(now)),
                expected,
                "{facts:?} {phase:?} at {now}"
            );
        }
    }
}
