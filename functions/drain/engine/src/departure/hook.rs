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
/// So that three can fail in a row.
const BEATS_IN_A_TIMEOUT: i32 = 4;

#[derive(Debug, Default)]
pub(crate) struct HookKeeper {
    knows_terms: bool,
    /// Between heartbeats, once the hook's timeout is known.
    gap: Option<SignedDuration>,
    heartbeat: Recurring,
    /// A step wants a heartbeat from this time or later.
    wanted: Option<Timestamp>,
    complete: Recurring,
    ended: bool,
}

impl HookKeeper {
    pub(super) fn lacks_terms(&self, record: &Record) -> bool {
        !self.knows_terms || record.terms_pending
    }

    pub(super) fn on_terms(&mut self, terms: &Terms) {
        self.knows_terms = true;
        self.gap =
            terms.hook.map(|hook| (seconds(hook.heartbeat_seconds) / BEATS_IN_A_TIMEOUT).min(LONGEST_GAP));
    }

    /// Has a heartbeat sent, unless there has been one since.
    pub(super) fn want_heartbeat(&mut self, since: Timestamp) {
        self.wanted = self.wanted.max(Some(since));
    }

    /// When the latest that succeeded was sent.
    pub(super) fn last_heartbeat(&self) -> Option<Timestamp> {
        if self.ended { None } else { self.heartbeat.fresh() }
    }

    /// Whether the action, if there is one, was live at that time or later.
    pub(super) fn was_live_at(&self, time: Timestamp, journal: &Journal) -> bool {
        journal.record().action().is_none() || self.heartbeat.succeeded_since(time)
    }

    pub(super) fn next_call(&mut self, journal: &Journal, cx: &Context<'_>) -> Option<Action> {
        let action = journal.record().action()?;
        if self.ended {
            return None;
        }
        if journal.is_working() {
            let gap = self.gap.unwrap_or(cx.first_heartbeat_gap());
            let is_wanted = self.wanted.is_some_and(|since| !self.heartbeat.succeeded_since(since));
            if (is_wanted || self.heartbeat.is_older_than(gap, cx.now)) && self.heartbeat.is_free(cx.now) {
                self.heartbeat.start();
                return Some(Action::Heartbeat {
                    instance: journal.instance().clone(),
                    action: action.clone(),
                });
            }
        } else if journal.is_settled(cx.now) && self.complete.is_free(cx.now) {
            self.complete.start();
            return Some(Action::Complete { instance: journal.instance().clone(), action: action.clone() });
        }
        None
    }

    /// Whether nothing of ours holds the instance any more.
    pub(super) fn has_let_go(&self, journal: &Journal) -> bool {
        self.ended || journal.record().action().is_none()
    }

    /// The check that brought a live notice began with a heartbeat.
    pub(super) fn on_check(&mut self, timing: Timing) {
        if !self.heartbeat.is_busy() {
            self.heartbeat.finish(Ok(()), timing);
        }
    }

    pub(super) fn on_heartbeat(
        &mut self,
        result: Result<bool, Failure>,
        journal: &mut Journal,
        timing: Timing,
    ) {
        let is_live = self.heartbeat.finish(result, timing);
        if is_live == Some(false) {
            self.ended = true;
            journal.decide(Reason::ActionEnded, timing.now);
        }
    }

    pub(super) fn on_completion(&mut self, result: Result<(), Failure>, timing: Timing) {
        self.ended |= result.is_ok();
        self.complete.finish(result, timing);
    }

    /// Why a heartbeat that is wanted has not come.
    pub(super) fn heartbeat_failure(&self) -> Option<&Failure> {
        if self.heartbeat.succeeded_since(self.wanted?) { None } else { self.heartbeat.failure() }
    }

    pub(super) fn completion(&self) -> &Recurring {
        &self.complete
    }
}
