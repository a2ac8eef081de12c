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

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Holding,
    LettingGo,
    Released,
}

#[derive(Debug, Default)]
pub(crate) struct Gate {
    state: State,
    renewal: Recurring,
    release: Recurring,
}

impl Gate {
    /// Nothing is changed for a hold alone until we have seen for ourselves that it has not lapsed.
    pub(super) fn is_confirmed(&self, journal: &Journal) -> bool {
        !journal.record().is_hold_only() || (self.renewal.has_succeeded() && self.state != State::Released)
    }

    pub(super) fn has_let_go(&self, journal: &Journal) -> bool {
        self.state == State::Released || journal.record().hold().is_none()
    }

    pub(super) fn is_letting_go(&self) -> bool {
        self.state != State::Holding
    }

    pub(super) fn let_go(&mut self) {
        if self.state == State::Holding {
            self.state = State::LettingGo;
        }
    }

    /// `may_release`: no entry of ours in a budget would refuse the evictions that follow.
    pub(super) fn next_call(
        &mut self,
        journal: &Journal,
        may_release: bool,
        now: Timestamp,
    ) -> Option<Action> {
        let notice = journal.record().hold()?;
        if self.state == State::Released {
            return None;
        }
        if journal.record().is_hold_only() && now >= journal.times().deadline() {
            self.let_go();
        }
        if self.state == State::LettingGo || journal.is_settled(now) {
            // Our own evictions give their entries back themselves.
            let may_release = may_release || !journal.record().is_hold_only();
            return if may_release { self.release(notice, journal, now) } else { None };
        }
        let is_due = journal.is_working() && self.renewal.is_older_than(RENEW_EVERY, now);
        if !is_due || !self.renewal.is_free(now) {
            return None;
        }
        self.renewal.start();
        Some(Action::RenewHold { instance: notice.instance.clone() })
    }

    fn release(&mut self, notice: &Notice, journal: &Journal, now: Timestamp) -> Option<Action> {
        if !self.release.is_free(now) {
            return None;
        }
        let anew_at = match journal.record().reason {
            Some(Reason::CalledOff) => Some(now),
            Some(Reason::LastTarget | Reason::HalfExcluded) => Some(now + GIVE_WAY_FOR),
            _ => None,
        };
        self.release.start();
        Some(Action::ReleaseHold { notice: Notice { anew_at, ..notice.clone() } })
    }

    pub(super) fn on_renewal(
        &mut self,
        result: Result<bool, Failure>,
        journal: &mut Journal,
        timing: Timing,
    ) {
        let has_lapsed = self.renewal.finish(result, timing) == Some(false);
        if !has_lapsed || self.state != State::Holding {
            return;
        }
        self.renewal = Recurring::default();
        self.state = State::LettingGo;
        if journal.record().is_hold_only() && timing.now < journal.times().deadline() {
            journal.decide(Reason::HoldLapsed, timing.now);
        }
    }

    pub(super) fn on_release(&mut self, result: Result<(), Failure>, timing: Timing) {
        if result.is_ok() {
            self.state = State::Released;
        }
        self.release.finish(result, timing);
    }

    pub(super) fn renewal_failure(&self) -> Option<&Failure> {
        self.renewal.failure()
    }

    pub(super) fn release_failure(&self) -> Option<&Failure> {
        self.release.failure()
    }
}
