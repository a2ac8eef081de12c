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
    /// `is_stored`: the record comes from the table, so its steps have been reported.
    pub(super) fn new(record: &Record, is_stored: bool) -> Self {
        let logged = if is_stored { record.steps.keys().copied().collect() } else { BTreeSet::new() };
        let told = if record.node.is_some() { logged.clone() } else { BTreeSet::new() };
        Self { logged, told, overdue_at: None }
    }

    pub(super) fn of_new_steps(&mut self, record: &Record, now: Timestamp) -> Vec<Report> {
        let mut reports = Vec::new();
        for (&step, &at) in &record.steps {
            if !self.logged.contains(&step) {
                self.logged.insert(step);
                reports.push(match (step, record.outcome) {
                    (Step::Completed, Some(outcome)) => Report::Finished(finished(record, outcome, now)),
                    _ => Report::Step { instance: record.instance.clone(), step },
                });
            }
            if let (Some(node), false) = (&record.node, self.told.contains(&step)) {
                self.told.insert(step);
                reports.push(Report::Event(event(record, node, step, at)));
            }
        }
        reports
    }

    /// Whether to report now that it is past half its deadline. That is normal for a spot drain or a hold.
    pub(super) fn is_overdue(&self, journal: &Journal, now: Timestamp) -> bool {
        let policy = journal.policy();
        let alarms =
            journal.is_working() && !policy.is_urgent() && policy.out_of_time.outcome() == Outcome::Forced;
        alarms
            && now >= journal.times().halfway()
            && self.overdue_at.is_none_or(|last| now >= last + OVERDUE_GAP)
    }

    pub(super) fn note_overdue(&mut self, now: Timestamp) {
        self.overdue_at = Some(now);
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
        counts_as_at_risk: record.has_a_risk()
            && !record.risk_counted
            && record.reclaim_at().is_none()
            && !record.is_teardown,
    }
}

fn event(record: &Record, node: &str, step: Step, at: Timestamp) -> NodeEvent {
    let ending = if step == Step::Completed { record.outcome } else { None };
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
