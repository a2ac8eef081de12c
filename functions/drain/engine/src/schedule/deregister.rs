//! What is left to do in this load balancer?

use jiff::{SignedDuration, Timestamp};
use offramp_model::drain::Membership;

use crate::{
    policy::Policy,
    rules::deadline::{Timetable, patience},
};

/// Of a load balancer that the instance is still registered with.
#[derive(Debug, Clone, Copy)]
pub(super) struct Registration {
    /// It cannot do without the instance yet.
    pub is_kept: bool,
    /// The Node is labelled, there is none, or our patience with the cluster has run out.
    pub is_past_label: bool,
    /// The table has these targets.
    pub is_stored: bool,
    /// While a controller is taking labelled Nodes out of such groups: by when it should have reached this one.
    pub controller_due: Option<Timestamp>,
    pub settle: SignedDuration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum TargetAction {
    Deregister,
    /// An unlabelled Node would only be registered again.
    AwaitLabel,
    AwaitStore,
    AwaitReplacement,
    AwaitController,
    /// It keeps coming back.
    GiveUp,
}

pub(super) fn next(
    membership: &Membership,
    registration: Registration,
    policy: &Policy,
    times: &Timetable,
    now: Timestamp,
) -> TargetAction {
    if registration.is_kept {
        return TargetAction::AwaitReplacement;
    }
    if !registration.is_past_label {
        return TargetAction::AwaitLabel;
    }
    if membership.keeps_returning() {
        return TargetAction::GiveUp;
    }
    let has_time = now < times.deregister_by(membership.wait(registration.settle));
    let is_controller_coming = registration.controller_due.is_some_and(|due| now < due);
    if !policy.deregisters || (is_controller_coming && has_time) {
        return TargetAction::AwaitController;
    }
    // `restore` needs every target. Where there is nothing to undo, the record matters only if a crash would
    // leave no trace of the wait, and then not at the price of the wait itself.
    let is_patient = has_time && now < membership.since + times.patience(patience::TABLE);
    let store_matters = !policy.doomed || (membership.settles && is_patient);
    if !registration.is_stored && store_matters { TargetAction::AwaitStore } else { TargetAction::Deregister }
}

#[cfg(test)]
mod tests {
    use offramp_model::{node::Sign, seconds};

    use super::*;
    use crate::cases::{at, until};

    const READY: Registration = Registration {
        is_kept: false,
        is_past_label: true,
        is_stored: true,
        controller_due: None,
        settle: seconds(120),
    };

    #[test]
    fn deregisters_unless_something_better_is_worth_waiting_for() {
        use TargetAction::*;
        let web = Membership::new(false, Some(20), at(0));
        let nlb = Membership::new(true, Some(0), at(0));

        let returning = Membership { removals: 3, ..web.clone() };
        let unstored = Registration { is_stored: false, ..READY };
        let controlled = Registration { controller_due: Some(at(200)), ..READY };
        for (membership, facts, policy, deadline, now, expected) in [
            (&web, READY, Policy::HOOK, 1800, 0, Deregister),
            (&web, Registration { is_past_label: false, ..READY }, Policy::HOOK, 1800, 0, AwaitLabel),
            (&web, Registration { is_kept: true, ..READY }, Policy::HOOK, 1800, 0, AwaitReplacement),
            (&returning, READY, Policy::HOOK, 1800, 0, GiveUp),
            (&web, unstored, Policy::HOOK, 1800, 0, Deregister),
            (&nlb, unstored, Policy::HOOK, 1800, 4, AwaitStore),
            (&nlb, unstored, Policy::HOOK, 1800, 5, Deregister),
            (&nlb, unstored, Policy::HOOK, 125, 0, Deregister),
            (&web, unstored, Policy::BY_HAND, 1800, 1799, AwaitStore),
            (&web, controlled, Policy::HOOK, 1800, 199, AwaitController),
            (&web, controlled, Policy::HOOK, 1800, 200, Deregister),
            (&web, controlled, Policy::HOOK, 100, 70, Deregister),
            (&web, READY, Policy::hold(Sign::Cordon), 420, 400, AwaitController),
            (&web, READY, Policy::hold(Sign::Deletion), 420, 0, Deregister),
        ] {
            let next = next(membership, facts, &policy, &until(deadline), at(now));
            assert_eq!(next, expected, "{membership:?} {facts:?} at {now}");
        }
    }
}
