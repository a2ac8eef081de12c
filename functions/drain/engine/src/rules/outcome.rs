//! Is it over, and what do we call it?

use offramp_model::drain::{Reason, Record, Warning};

use crate::policy::Policy;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Facts {
    /// Nothing is left to do. If it has a hook, a heartbeat since has shown that the instance did not simply die.
    pub done: bool,
    pub past_deadline: bool,
    pub wrong_setup: bool,
    pub overridden: bool,
    /// A cordon, label or taint never went on.
    pub unmarked: bool,
}

/// `None` while it goes on.
pub(crate) fn reason(facts: Facts, policy: &Policy) -> Option<Reason> {
    Some(match facts {
        Facts { done: false, past_deadline: false, .. } => return None,
        Facts { wrong_setup: true, .. } => Reason::WrongSetup,
        // Nobody is alarmed by what a reclaim forces.
        Facts { overridden: true, .. } if policy.out_of_time == Reason::SpotReclaim => Reason::SpotReclaim,
        Facts { overridden: true, .. } => Reason::Overridden,
        Facts { done: false, .. } => policy.out_of_time,
        Facts { unmarked: true, .. } => Reason::NodeRefused,
        Facts { done: true, .. } => Reason::Finished,
    })
}

/// A warning excuses nothing: a departure that put a request at risk is not `clean`.
pub(crate) fn judged(reason: Reason, record: &Record) -> Reason {
    let at_risk = reason == Reason::Finished && record.noted.iter().any(Warning::is_a_risk);
    if at_risk { Reason::TrafficAtRisk } else { reason }
}

#[cfg(test)]
mod tests {
    use offramp_model::node::Sign;

    use super::*;
    use crate::cases::{at, spot_policy};

    #[test]
    fn is_clean_only_if_nothing_at_all_went_wrong() {
        use Reason::*;
        let done = Facts { done: true, ..Facts::default() };
        let late = Facts { past_deadline: true, ..Facts::default() };
        for (facts, policy, expected) in [
            (Facts { overridden: true, wrong_setup: true, ..Facts::default() }, Policy::HOOK, None),
            (done, Policy::HOOK, Some(Finished)),
            (Facts { past_deadline: true, ..done }, Policy::HOOK, Some(Finished)),
            (Facts { overridden: true, ..done }, Policy::HOOK, Some(Overridden)),
            (Facts { overridden: true, ..done }, spot_policy(), Some(SpotReclaim)),
            (Facts { unmarked: true, ..done }, Policy::HOOK, Some(NodeRefused)),
            (Facts { wrong_setup: true, ..done }, spot_policy(), Some(WrongSetup)),
            (late, Policy::HOOK, Some(Deadline)),
            (late, Policy::BY_HAND, Some(Unfinished)),
            (late, spot_policy(), Some(SpotReclaim)),
            (late, Policy::spot(at(120), at(60), true), Some(Deadline)),
            (late, Policy::hold(Sign::Cordon), Some(HoldCapped)),
        ] {
            assert_eq!(reason(facts, &policy), expected, "{facts:?}");
        }
    }
}
