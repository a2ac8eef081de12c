//! The gate's hold on the node: renewed while traffic is moving, then released.

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Notice, Reason},
    seconds,
};

use super::Journal;
use crate::{
    action::{Action, Failure},
    recurring::{Recurring, Timing},
};

/// Leaves 90 s of each term for a handover between two invocations.
const RENEW_EVERY: SignedDuration = seconds(30);
/// After giving way, for the evictions that were waiting to go through. No party retries less often than every 10 s.
const GIVE_WAY_FOR: SignedDuration = seconds(30);

#[derive(Debug, Default)]
pub(crate) struct Gate {
    renewal: Recurring,
    release: Recurring,
    releasing: bool,
    /// It was released, or has lapsed.
    ended: bool,
}

impl Gate {
    /// Nothing is changed for a hold alone until we have seen for ourselves that it has not lapsed.
    pub(super) fn is_confirmed(&self, journal: &Journal) -> bool {
        !journal.record().is_hold_only() || (self.renewal.fresh().is_some() && !self.ended)
    }

    pub(super) fn has_let_go(&self, journal: &Journal) -> bool {
        self.ended || journal.record().hold().is_none()
    }

    pub(super) fn is_letting_go(&self) -> bool {
        self.releasing
    }

    pub(super) fn let_go(&mut self) {
        self.releasing = true;
    }

    pub(super) fn tend(&mut self, journal: &Journal, now: Timestamp) -> Option<Action> {
        let notice = journal.record().hold().filter(|_| !self.ended)?;
        if self.releasing || journal.is_settled(now) {
            let anew_at = match journal.record().reason {
                Some(Reason::CalledOff) => Some(now),
                Some(Reason::LastTarget | Reason::HalfExcluded) => Some(now + GIVE_WAY_FOR),
                _ => None,
            };
            let notice = Notice { anew_at, ..notice.clone() };
            return self.release.start(true, now).then_some(Action::ReleaseHold { notice });
        }
        let due = journal.is_working() && self.renewal.is_older_than(RENEW_EVERY, now);
        self.renewal.start(due, now).then(|| Action::RenewHold { instance: notice.instance.clone() })
    }

    pub(super) fn on_renewal(
        &mut self,
        result: Result<bool, Failure>,
        journal: &mut Journal,
        timing: Timing,
    ) {
        if self.renewal.finish(result, timing) == Some(false) && !self.releasing {
            (self.renewal, self.releasing) = (Recurring::default(), true);
            let capped = timing.now >= journal.times().deadline();
            let reason = if capped { Reason::HoldCapped } else { Reason::HoldLapsed };
            journal.record().is_hold_only().then(|| journal.decide(reason, timing.now));
        }
    }

    pub(super) fn on_release(&mut self, result: Result<(), Failure>, timing: Timing) {
        self.ended |= self.release.finish(result, timing).is_some();
    }

    pub(super) fn release_failure(&self) -> Option<&Failure> {
        self.release.failure()
    }
}
