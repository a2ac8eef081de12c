//! Telling the logs, the metrics and the Node's Events how a departure goes.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{NodeEvent, Outcome, Reason, Record, Step},
    seconds,
};

use super::Journal;
use crate::action::{Finished, Report};

const OVERDUE_GAP: SignedDuration = seconds(60);

#[derive(Debug)]
pub(crate) struct Reports {
    logged: BTreeSet<Step>,
    /// Those that the Node has as Events. They wait until we know which Node that is.
    told: BTreeSet<Step>,
    overdue_at: Option<Timestamp>,
}

impl Reports {
    /// `stored`: the record comes from the table, so its steps have been reported.
    pub(super) fn new(record: &Record, stored: bool) -> Self {
        let logged: BTreeSet<Step> = record.steps.keys().copied().filter(|_| stored).collect();
        Self {
            told: if record.node.is_some() { logged.clone() } else { BTreeSet::new() },
            logged,
            overdue_at: None,
        }
    }

    pub(super) fn of_new_steps(&mut self, record: &Record, now: Timestamp) -> Vec<Report> {
        let mut reports = Vec::new();
        for (&step, &at) in &record.steps {
            if self.logged.insert(step) {
                reports.push(match (step, record.outcome) {
                    (Step::Completed, Some(outcome)) => Report::Finished(finished(record, outcome, now)),
                    _ => Report::Step { instance: record.instance.clone(), step },
                });
            }
            if let Some(node) = record.node.as_ref().filter(|_| self.told.insert(step)) {
                reports.push(Report::Event(event(record, node, step, at)));
            }
        }
        reports
    }

    /// Says whether to report now that it is past half its deadline. That is normal for a spot drain or a hold.
    pub(super) fn is_overdue(&mut self, journal: &Journal, now: Timestamp) -> bool {
        let alarms = journal.is_working() && journal.policy().out_of_time.outcome() == Outcome::Forced;
        let due = alarms
            && !journal.policy().is_urgent()
            && now >= journal.times().halfway()
            && self.overdue_at.is_none_or(|at| now >= at + OVERDUE_GAP);
        self.overdue_at = if due { Some(now) } else { self.overdue_at };
        due
    }
}

fn finished(record: &Record, outcome: Outcome, now: Timestamp) -> Finished {
    Finished {
        instance: record.instance.clone(),
        outcome,
        reason: record.reason,
        trigger: record.trigger(),
        seconds: now.duration_since(record.noticed()).as_secs_f64(),
        balancers: record.balancers.len(),
        blockers: record.blockers.clone(),
        warnings: record.warnings.clone(),
        // Only `forced` raises an alarm, which no earlier outcome may silence.
        counts: !record.counted || outcome == Outcome::Forced,
    }
}

fn event(record: &Record, node: &str, step: Step, at: Timestamp) -> NodeEvent {
    let ending = record.outcome.filter(|_| step == Step::Completed);
    let message = match (step, ending) {
        (Step::Noticed, _) => format!("began to drain {} ({})", record.instance, record.trigger()),
        (_, Some(outcome)) => {
            let details = record.reason.iter().map(Reason::to_string).chain(record.blockers.first().cloned());
            format!("the drain ended {outcome}: {}", Vec::from_iter(details).join("; "))
        }
        _ => step.to_string(),
    };
    let warning = step == Step::Guarded || ending == Some(Outcome::Forced);
    NodeEvent { node: node.to_owned(), at, reason: step.event_reason().into(), message, warning }
}
