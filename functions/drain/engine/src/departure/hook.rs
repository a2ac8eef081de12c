//! The lifecycle action that holds the instance: heartbeats while we work, then Complete.

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Reason, Record, Terms},
    seconds,
};

use super::{Context, Journal};
use crate::{
    action::{Action, Failure},
    recurring::{Recurring, Timing},
};

/// A heartbeat is also how we learn that an action ended without us.
const LONGEST_GAP: SignedDuration = seconds(60);

#[derive(Debug, Default)]
pub(crate) struct HookKeeper {
    knows_terms: bool,
    /// Between heartbeats, once the hook's timeout is known.
    gap: Option<SignedDuration>,
    heartbeat: Recurring,
    /// A step wants a heartbeat from this time or later.
    proof_wanted: Option<Timestamp>,
    complete: Recurring,
    ended: bool,
}

impl HookKeeper {
    pub(crate) fn lacks_terms(&self, record: &Record) -> bool {
        !self.knows_terms || record.terms_pending
    }

    pub(crate) fn on_terms(&mut self, terms: &Terms) {
        self.knows_terms = true;
        self.gap = terms.hook.map(|hook| (seconds(hook.heartbeat_seconds) / 4).min(LONGEST_GAP));
    }

    /// Whether the action, if there is one, was live at `since` or later. If not, a heartbeat will find out.
    pub(crate) fn prove(&mut self, journal: &Journal, since: Timestamp) -> bool {
        let proved = journal.record().action().is_none() || self.heartbeat.succeeded_since(since);
        if !proved {
            self.proof_wanted = self.proof_wanted.max(Some(since));
        }
        proved
    }

    pub(crate) fn tend(&mut self, journal: &Journal, cx: &Context<'_>) -> Option<Action> {
        let (now, gap) = (cx.now, self.gap.unwrap_or(cx.first_heartbeat_gap()));
        let (instance, action) = (journal.instance(), journal.record().action().filter(|_| !self.ended)?);
        let named = || (instance.clone(), action.clone());
        if journal.is_working() {
            let due = self.is_unproved() || self.heartbeat.is_older_than(gap, now);
            let (instance, action) = self.heartbeat.start(due, now).then(named)?;
            return Some(Action::Heartbeat { instance, action });
        }
        let (instance, action) = self.complete.start(journal.is_settled(now), now).then(named)?;
        Some(Action::Complete { instance, action })
    }

    fn is_unproved(&self) -> bool {
        self.proof_wanted.is_some_and(|since| !self.heartbeat.succeeded_since(since))
    }

    /// Whether nothing of ours holds the instance any more.
    pub(crate) fn has_let_go(&self, journal: &Journal) -> bool {
        self.ended || journal.record().action().is_none()
    }

    /// The check that brought a live notice began with a heartbeat.
    pub(crate) fn on_check(&mut self, timing: Timing) {
        if !self.heartbeat.is_busy() {
            self.heartbeat.finish(Ok(()), timing);
        }
    }

    pub(crate) fn on_heartbeat(
        &mut self,
        result: Result<bool, Failure>,
        journal: &mut Journal,
        timing: Timing,
    ) {
        if self.heartbeat.finish(result, timing) == Some(false) {
            self.ended = true;
            journal.decide(Reason::ActionEnded, timing.now);
        }
    }

    pub(crate) fn on_completion(&mut self, result: Result<(), Failure>, timing: Timing) {
        self.ended |= self.complete.finish(result, timing).is_some();
    }

    /// Why a step has waited in vain for its heartbeat.
    pub(crate) fn proof_failure(&self) -> Option<&Failure> {
        self.heartbeat.failure().filter(|_| self.is_unproved())
    }

    pub(crate) fn completion(&self) -> &Recurring {
        &self.complete
    }
}
