//! What is left to do in this load balancer?

use jiff::{SignedDuration, Timestamp};
use offramp_model::{drain::Membership, seconds};

use super::deadline::{Timetable, patience};
use crate::policy::Policy;

/// A controller that has taken no target out for this long has finished, or is not there.
pub(crate) const CONTROLLER_QUIET: SignedDuration = seconds(30);

/// Of a load balancer that the instance is still registered with.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Facts {
    /// The guard or the turn keeps it there.
    pub held: bool,
    /// The Node is labelled, there is none, or our patience with the cluster has run out.
    pub past_label: bool,
    /// The table has these targets.
    pub stored: bool,
    /// While a controller is taking labelled Nodes out of such groups: by when it should have reached this one.
    pub controller_due: Option<Timestamp>,
    pub settle: SignedDuration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Next {
    Deregister,
    /// An unlabelled Node would only be registered again.
    AwaitLabel,
    AwaitStore,
    AwaitReplacement,
    AwaitController,
    /// It keeps coming back.
    GiveUp,
}

pub(crate) fn next(
    membership: &Membership,
    facts: Facts,
    policy: &Policy,
    times: &Timetable,
    now: Timestamp,
) -> Next {
    let in_time = || now < times.deregister_by(membership.wait(facts.settle));
    // `restore` needs every target. Where there is nothing to undo, the record matters only if a crash would
    // leave no trace of the wait, and then not at the price of the wait itself.
    let store_matters = || {
        let patient = now < membership.since + times.patience(patience::TABLE) && in_time();
        !policy.doomed || (membership.settles && patient)
    };
    match () {
        () if facts.held => Next::AwaitReplacement,
        () if !facts.past_label => Next::AwaitLabel,
        () if membership.keeps_returning() => Next::GiveUp,
        () if !policy.deregisters => Next::AwaitController,
        () if facts.controller_due.is_some_and(|due| now < due) && in_time() => Next::AwaitController,
        () if !facts.stored && store_matters() => Next::AwaitStore,
        () => Next::Deregister,
    }
}

#[cfg(test)]
mod tests {
    use offramp_model::node::Sign;

    use super::*;
    use crate::cases::{at, until};

    const READY: Facts =
        Facts { held: false, past_label: true, stored: true, controller_due: None, settle: seconds(120) };

    #[test]
    fn deregisters_unless_something_better_is_worth_waiting_for() {
        use Next::*;
        let web = Membership::new(false, Some(20), at(0));
        let nlb = Membership::new(true, Some(0), at(0));

        let returning = Membership { removals: 3, ..web.clone() };
        let unstored = Facts { stored: false, ..READY };
        let controlled = Facts { controller_due: Some(at(200)), ..READY };
        for (membership, facts, policy, deadline, now, expected) in [
            (&web, READY, Policy::HOOK, 1800, 0, Deregister),
            (&web, Facts { past_label: false, ..READY }, Policy::HOOK, 1800, 0, AwaitLabel),
            (&web, Facts { held: true, ..READY }, Policy::HOOK, 1800, 0, AwaitReplacement),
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
