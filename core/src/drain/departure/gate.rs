//! The gate's hold on the node: renewed while traffic is moving, then released.

use jiff::{SignedDuration, Timestamp};

use super::Journal;
use crate::{
    drain::model::{Action, Failure, Recurring, Timing},
    seconds,
};

/// Leaves 90 s of each term for a handover between two invocations.
const RENEW_EVERY: SignedDuration = seconds(30);

#[derive(Debug, Default)]
pub(crate) struct Gate {
    renewal: Recurring,
    release: Recurring,
    releasing: bool,
    /// It was released, or has lapsed.
    ended: bool,
}

impl Gate {
    /// Whether we have seen for ourselves that it is in force. Nothing is changed for one that has lapsed.
    pub fn is_confirmed(&self) -> bool {
        self.renewal.fresh().is_some() && !self.ended
    }

    pub fn has_let_go(&self, journal: &Journal) -> bool {
        self.ended || journal.record().hold().is_none()
    }

    pub fn let_go(&mut self) {
        self.releasing = true;
    }

    pub fn tend(&mut self, journal: &Journal, now: Timestamp) -> Option<Action> {
        let notice = journal.record().hold().filter(|_| !self.ended)?;
        if self.releasing || journal.is_settled(now) {
            return self.release.start(true, now).then(|| Action::ReleaseHold { notice: notice.clone() });
        }
        let due = journal.is_working() && self.renewal.is_older_than(RENEW_EVERY, now);
        self.renewal.start(due, now).then(|| Action::RenewHold { instance: notice.instance.clone() })
    }

    /// Says whether it has lapsed.
    pub fn take_renewal(&mut self, result: Result<bool, Failure>, timing: Timing) -> bool {
        self.releasing |= result == Ok(false);
        let lapsed = self.renewal.finish(result, timing) == Some(false);
        if lapsed {
            self.renewal = Recurring::default();
        }
        lapsed
    }

    pub fn take_release(&mut self, result: Result<(), Failure>, timing: Timing) {
        self.ended |= self.release.finish(result, timing).is_some();
    }

    pub fn release_failure(&self) -> Option<&Failure> {
        self.release.failure()
    }
}
