//! One instance's notices, from the table until they are deleted from it.

use std::collections::BTreeSet;

use jiff::Timestamp;
use offramp_model::{
    drain::{Notice, Previous, Record, Spend, Terms, Warning},
    ids::InstanceId,
    settings::Settings,
};

use crate::{
    action::{Action, Checked, Failure},
    policy::Policy,
    recurring::{Recurring, Timing},
    resume::{Beginning, carry},
    rules::{
        deadline::{self, Timetable, patience},
        intake::{self, Sorted},
    },
};

#[derive(Debug, Default)]
pub(super) struct Inbox {
    notices: Vec<Notice>,
    /// Keys of the notices that only await deletion.
    spent: BTreeSet<String>,
    call: Recurring,
    /// When its last departure left the board. A check from before then saw a world that is gone.
    vacated: Option<Timestamp>,
    /// The record that we could not store, because another writer had moved on.
    outvoted: Option<Box<Record>>,
    /// That departure's entries in budgets. They are given back unless it goes on.
    refunds: Vec<Spend>,
}

/// What a check comes to.
pub(super) struct Intake {
    pub notices: Sorted,
    /// The record to put on the board, and its revision in the table.
    pub opened: Option<(Record, u64)>,
}

impl Inbox {
    pub(super) fn is_empty(&self) -> bool {
        self.notices.is_empty() && self.refunds.is_empty()
    }

    /// Why a notice could not be taken on, if one is waiting for that.
    pub(super) fn failure(&self) -> Option<&Failure> {
        if self.is_empty() { None } else { self.call.failure() }
    }

    pub(super) fn clear(&mut self) {
        self.notices.clear();
    }

    pub(super) fn deliver(&mut self, notice: Notice) {
        self.notices.push(notice);
    }

    fn times(notices: &[Notice], settings: &Settings) -> (Timetable, Policy) {
        let deadline = deadline::of(notices, &Terms::default(), settings);
        let began = notices.iter().map(|notice| notice.at).min().unwrap_or(deadline);
        (Timetable::new(began, deadline), Policy::of(notices, deadline, false))
    }

    pub(super) fn next_call(
        &mut self,
        instance: &InstanceId,
        departure: Option<&Record>,
        settings: &Settings,
        now: Timestamp,
    ) -> Option<Action> {
        let is_settled = self.notices.iter().all(|notice| self.spent.contains(&notice.key()));
        if is_settled && let Some(spend) = self.refunds.pop() {
            return Some(Action::Spend { instance: instance.clone(), spend });
        }
        if self.is_empty() || !self.call.is_free(now) {
            return None;
        }
        let unheld = |notice: &&Notice| departure.is_none_or(|record| !record.holds(notice));
        let (spent, new): (Vec<_>, Vec<_>) = self
            .notices
            .iter()
            .filter(unheld)
            .cloned()
            .partition(|notice| self.spent.contains(&notice.key()));
        let instance = instance.clone();
        let call = if !new.is_empty() && departure.is_none_or(|record| record.outcome.is_none()) {
            let (times, _) = Self::times(&new, settings);
            Action::Check { instance, notices: new, patience: times.timeout(patience::TABLE) }
        } else if !spent.is_empty() {
            Action::Discard { instance, notices: spent }
        } else {
            return None;
        };
        self.call.start();
        Some(call)
    }

    /// `is_on_board`: the instance has a departure on the board.
    pub(super) fn on_check(
        &mut self,
        checked: Checked,
        is_on_board: bool,
        settings: &Settings,
        timing: Timing,
    ) -> Option<Intake> {
        let (Checked { previous, proofs }, now) = (checked, timing.now);
        let mut notices = intake::sort(proofs, settings.max_drain, now);
        let (times, policy) = Self::times(&notices.live, settings);
        let patience = times.patience(if policy.is_urgent() { patience::TABLE } else { patience::RECORD });
        let out_of_patience = now >= self.call.failing_since().unwrap_or(timing.began) + patience;
        let mut unread = None;
        let previous = match previous {
            Ok(previous) => previous,
            Err(_) if is_on_board => Previous::None,
            // If it has a record after all, our first store will lose to that, and we then go on from there.
            Err(failure) if policy.doomed && out_of_patience && !notices.live.is_empty() => {
                unread = Some(failure);
                Previous::None
            }
            Err(failure) => return self.call.finish(Err(failure), timing),
        };
        let result = match &notices.failure {
            Some(failure) if !notices.unproved.is_empty() => Err(failure.clone()),
            _ => Ok(()),
        };
        self.call.finish(result, timing);
        if self.vacated.is_some_and(|vacated| vacated >= timing.began) {
            return None;
        }

        if let (Previous::Record { record, .. }, false) = (&previous, is_on_board) {
            let repeated = notices.live.extract_if(.., |notice| intake::repeats(record, notice));
            self.spent.extend(repeated.map(|notice| notice.key()));
        }
        self.spent.extend(notices.ended.iter().chain(&notices.dropped).map(Notice::key));
        let deadline =
            |notice: &Notice| deadline::of(std::slice::from_ref(notice), &Terms::default(), settings);
        let opened = if is_on_board { None } else { intake::open(previous, &notices, deadline, now) };
        let opened = opened.map(|(mut record, revision)| {
            if let Some(failure) = unread {
                record.blind_since = Some(now);
                record.warn(Warning::Other(format!("went on without its record: {failure}")));
            }
            if record.outcome.is_none() {
                self.refunds.clear();
            }
            if let Some(ours) = self.outvoted.take() {
                record = carry(*ours, record, Beginning::Outvoted);
            }
            (record, revision)
        });
        Some(Intake { notices, opened })
    }

    pub(super) fn on_discard(&mut self, timing: Timing) {
        // If the deletion failed, the next look at the table brings them back.
        self.call.finish(Ok(()), timing);
        self.notices.retain(|notice| !self.spent.contains(&notice.key()));
    }

    /// Its departure is over.
    pub(super) fn close(&mut self, record: &Record, now: Timestamp) {
        self.vacated = Some(now);
        self.spent.extend(record.notices.iter().map(Notice::key));
    }

    /// Its departure is to be taken on again, from the record that another writer stored.
    pub(super) fn start_over(&mut self, record: Record, refunds: Vec<Spend>, now: Timestamp) {
        self.vacated = Some(now);
        self.refunds = refunds;
        self.outvoted = Some(Box::new(record));
    }
}
