//! Each decision's round of the departures: advance each one, keep its hook alive, store it, report on it.

use jiff::{SignedDuration, Timestamp};

use super::{Action, Board, Finished, Report, Step, board::Shared, departure::Departure};
use crate::{seconds, settings::Settings};

/// A table that is down must not hold a hook.
const LONGEST_WAIT_FOR_TABLE: SignedDuration = seconds(5);
/// Progress that nothing waits for is stored this often.
const CHECKPOINT: SignedDuration = seconds(15);
const OVERDUE_REPORT_GAP: SignedDuration = seconds(60);
/// Each store in flight holds a copy of its record.
const MOST_STORES: usize = 25;

impl Board {
    pub(super) fn plan_steps(&mut self, now: Timestamp, actions: &mut Vec<Action>) {
        let store_gap = store_gap(self.sum(|it| it.record.balancers.len()));
        let mut table_room =
            MOST_STORES.saturating_sub(self.departures.values().filter(|it| it.save.busy).count());
        let mut closed = Vec::new();

        // Whoever has waited longest for the table goes first.
        let mut queue: Vec<&mut Departure> = self.departures.values_mut().collect();
        queue.sort_by_key(|it| (it.urgency(), it.save.fresh));
        for departure in queue {
            if departure.is_working() && (self.leaving_since.is_none() || now >= departure.record.deadline) {
                let changes = departure.advance(&self.shared, &self.settings, self.has_cluster, now);
                actions.extend(departure.change_node(changes));
            }
            actions.extend(departure.tend_hook(self.leaving_since, now));
            departure.report(&self.shared, &self.settings, now, actions);

            let checkpoint = store_gap.max(departure.margin(CHECKPOINT));
            if departure.is_working() && now >= departure.described + checkpoint {
                departure.note_blockers(&self.shared, &self.settings, now);
            }
            let gap = match departure.saved < departure.awaited {
                _ if self.leaving_since.is_some() || !departure.is_working() => SignedDuration::ZERO,
                true if departure.is_spot() => store_gap.min(seconds(1)),
                true => store_gap,
                false => checkpoint,
            };
            let unsaved = departure.saved < departure.version;
            if departure.save.start(table_room > 0 && unsaved && departure.save.is_older_than(gap, now), now)
            {
                table_room -= 1;
                let (loaded, version) = (departure.loaded, departure.version);
                actions.push(Action::Save { record: Box::new(departure.record.clone()), loaded, version });
            }
            if departure.record.reached(Step::Completed) && !unsaved {
                closed.push(departure.record.instance.clone());
            }
        }
        closed.iter().for_each(|instance| self.vacate(instance, now));
    }
}

/// The least time between two stores of a record. A small board stores at once. A busy one lets a few
/// seconds' finds gather, and a huge one keeps to 5,000 memberships a second.
fn store_gap(memberships: i32) -> SignedDuration {
    let gathering = (SignedDuration::from_millis(2) * memberships).min(seconds(3));
    gathering.max(SignedDuration::from_micros(200) * memberships)
}

impl Departure {
    /// Keeps the record's blockers current, for `offramp status`.
    pub(super) fn note_blockers(&mut self, shared: &Shared, settings: &Settings, now: Timestamp) {
        let blockers = self.describe(shared, settings, now);
        self.described = now;
        if blockers != self.record.blockers {
            self.record.blockers = blockers;
            self.touch();
        }
    }

    /// Heartbeats while we work, then Complete. The outcome is stored first, so that a crash cannot lose it.
    fn tend_hook(&mut self, leaving_since: Option<Timestamp>, now: Timestamp) -> Option<Action> {
        let (instance, action) = (self.record.instance.clone(), self.record.action().cloned());
        let Some(decided_at) = self.decided_at else {
            let action = action?;
            let unproved =
                self.done_since.or(leaving_since).is_some_and(|since| !self.heartbeat.since(since));
            let due = unproved || self.heartbeat.is_older_than(self.heartbeat_every, now);
            return self.heartbeat.start(due, now).then_some(Action::Heartbeat { instance, action });
        };
        let (Some(action), None) = (action, self.complete.fresh) else {
            self.reach(Step::Completed, now);
            return None;
        };
        let stored = self.saved == self.version || now >= decided_at + LONGEST_WAIT_FOR_TABLE;
        let due = stored && !self.record.reached(Step::Completed);
        self.complete.start(due, now).then_some(Action::Complete { instance, action })
    }

    fn report(&mut self, shared: &Shared, settings: &Settings, now: Timestamp, actions: &mut Vec<Action>) {
        for &step in self.record.steps.keys().filter(|step| self.reported.insert(**step)) {
            actions.push(Action::Report(match (step, self.record.outcome) {
                (Step::Completed, Some(outcome)) => Report::Finished(Finished {
                    instance: self.record.instance.clone(),
                    outcome,
                    trigger: self.record.trigger(),
                    seconds: now.duration_since(self.record.noticed()).as_secs_f64(),
                    balancers: self.record.balancers.len(),
                    blockers: self.record.blockers.clone(),
                    warnings: self.record.warnings.clone(),
                }),
                _ => Report::Step { instance: self.record.instance.clone(), step },
            }));
        }
        let overdue =
            now >= self.record.noticed() + self.record.span() / 2 && self.is_working() && !self.is_spot();
        if overdue && self.overdue_reported.is_none_or(|at| now >= at + OVERDUE_REPORT_GAP) {
            self.overdue_reported = Some(now);
            let (instance, blockers) = (self.record.instance.clone(), self.describe(shared, settings, now));
            actions.push(Action::Report(Report::PastHalfItsDeadline { instance, blockers }));
        }
    }
}
