//! A departure's record, and how much of it the table has.

use jiff::{SignedDuration, Timestamp};

use crate::{
    drain::{
        model::{Action, Failure, Notice, Policy, Reason, Record, Recurring, Step, Terms, Timing},
        rules::deadline::{self, Timetable, patience},
    },
    ids::InstanceId,
    rate::Urgency,
    seconds,
    settings::Settings,
};

/// Progress that nothing waits for is stored this often. A store is also how we learn of `offramp extend`.
const CHECKPOINT: SignedDuration = seconds(15);
/// And of `offramp restore`, which someone is waiting for.
const CHECKPOINT_BY_HAND: SignedDuration = seconds(4);

#[derive(Debug)]
pub(crate) struct Journal {
    record: Record,
    keep_last: bool,
    policy: Policy,
    /// The revision in the table when it was loaded.
    loaded: u64,
    /// Counts changes to the record; `saved` is the count that the table has.
    version: u32,
    saved: u32,
    /// The version that a step is waiting to see stored, and the one that cannot wait for others to gather.
    awaited: u32,
    pressing: u32,
    save: Recurring,
    checkpoint: Timestamp,
    decided_at: Option<Timestamp>,
}

impl Journal {
    pub fn new(record: Record, loaded: u64, keep_last: bool, now: Timestamp) -> Self {
        Self {
            keep_last,
            policy: Policy::of(&record.notices, record.deadline, keep_last),
            loaded,
            version: 1,
            saved: 0,
            awaited: 1,
            pressing: 0,
            save: Recurring::default(),
            checkpoint: now,
            decided_at: record.outcome.map(|_| now),
            record,
        }
    }

    pub fn record(&self) -> &Record {
        &self.record
    }

    pub fn into_record(self) -> Record {
        self.record
    }

    pub fn instance(&self) -> &InstanceId {
        &self.record.instance
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn times(&self) -> Timetable {
        Timetable::of(&self.record)
    }

    /// Orders departures: those of spot warnings first, and then those that have waited longest.
    pub fn turn(&self) -> (Urgency, Timestamp) {
        (self.policy.urgency, self.record.noticed())
    }

    pub fn is_working(&self) -> bool {
        self.record.outcome.is_none()
    }

    /// The change will be stored before long.
    pub fn edit(&mut self) -> &mut Record {
        self.version += 1;
        &mut self.record
    }

    /// Has the changes so far stored soon. Gives the version to look for with [`Self::has_stored`].
    pub fn store_soon(&mut self) -> u32 {
        self.awaited = self.version;
        self.version
    }

    pub fn store_now(&mut self) -> u32 {
        self.pressing = self.version;
        self.version
    }

    pub fn has_stored(&self, version: u32) -> bool {
        self.saved >= version
    }

    pub fn is_stored(&self) -> bool {
        self.has_stored(self.version)
    }

    pub fn saving(&self) -> &Recurring {
        &self.save
    }

    pub fn reach(&mut self, step: Step, now: Timestamp) {
        if !self.record.reached(step) {
            self.edit().steps.insert(step, now);
        }
    }

    pub fn warn(&mut self, warning: String) {
        self.version += u32::from(self.record.warn(warning));
    }

    pub fn warn_of_one(&mut self, warning: String) {
        self.version += u32::from(self.record.warn_of_one(warning));
    }

    /// An outcome that was already decided stands.
    pub fn decide(&mut self, reason: Reason, now: Timestamp) {
        if self.is_working() {
            self.edit().decide(reason);
            self.decided_at = Some(now);
        }
    }

    /// Whether the outcome is decided, and safe from a crash. A table that is down must not hold a hook.
    pub fn is_settled(&self, now: Timestamp) -> bool {
        self.decided_at
            .is_some_and(|at| self.is_stored() || now >= at + self.times().patience(patience::TABLE))
    }

    pub fn decided_at(&self) -> Option<Timestamp> {
        self.decided_at
    }

    pub fn take_notice(&mut self, notice: Notice, settings: &Settings) {
        let was_hold_only = self.record.is_hold_only();
        let record = self.edit();
        let (reclaim_at, has_group) = (notice.reclaim_at(), notice.group().is_some());
        record.notices.push(notice);
        if was_hold_only {
            record.deadline = deadline::of(&record.notices, &Terms::default(), settings);
            record.terms_pending = has_group;
        }
        record.deadline = record.deadline.min(reclaim_at.unwrap_or(Timestamp::MAX));
        self.store_soon();
        self.policy = Policy::of(&self.record.notices, self.record.deadline, self.keep_last);
    }

    pub fn take_terms(&mut self, terms: &Terms, settings: &Settings) {
        if self.record.terms_pending {
            let record = self.edit();
            (record.deadline, record.terms_pending) = (deadline::of(&record.notices, terms, settings), false);
            deadline::bad_tag(terms).into_iter().for_each(|warning| self.warn(warning));
            self.store_soon();
            self.policy = Policy::of(&self.record.notices, self.record.deadline, self.keep_last);
        }
    }

    /// Says whether it is time for a checkpoint, and if so has one made. `gap` is the board's least.
    pub fn pass_checkpoint(&mut self, gap: SignedDuration, now: Timestamp) -> bool {
        let every = if self.policy.doomed { CHECKPOINT } else { CHECKPOINT_BY_HAND };
        let due = self.is_working() && now >= self.checkpoint + gap.max(self.times().patience(every));
        if due {
            self.checkpoint = now;
            self.edit();
            self.store_soon();
        }
        due
    }

    /// `gap` is the least time between two stores of a record on this board.
    pub fn store(&mut self, gap: SignedDuration, closing: bool, now: Timestamp) -> Option<Action> {
        let gap = if self.policy.is_urgent() { gap.min(seconds(1)) } else { gap };
        let due = match () {
            () if closing || !self.is_working() => !self.is_stored(),
            () => {
                !self.has_stored(self.pressing)
                    || (!self.has_stored(self.awaited) && self.save.is_older_than(gap, now))
            }
        };
        let (loaded, version) = (self.loaded, self.version);
        self.save.start(due, now).then(|| Action::Save {
            record: Box::new(self.record.clone()),
            loaded,
            version,
        })
    }

    pub fn take_save(&mut self, version: u32, result: Result<(), Failure>, timing: Timing) {
        if self.save.finish(result, timing).is_some() {
            self.saved = version;
        }
    }
}
