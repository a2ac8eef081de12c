//! `status`.

use std::collections::BTreeSet;

use jiff::Timestamp;
use offramp_core::{
    drain::{Outcome, Previous, Record, Step, Trigger},
    ids::InstanceId,
};
use offramp_shared::{Error, Offramp};
use serde::Serialize;

use crate::output::{BAD, GOOD, HEADING, NOTE, Output, labelled, line, styled, table};

/// Of past drains, in the table for people.
const MOST_SHOWN: usize = 30;

/// A record as programs see it. The stored form is free to change; this is not.
#[derive(Serialize)]
pub struct Summary<'a> {
    instance: &'a InstanceId,
    node: Option<&'a str>,
    trigger: Trigger,
    /// `null` while it is under way.
    outcome: Option<Outcome>,
    deadline: Timestamp,
    timeline: Vec<Moment>,
    balancers: BTreeSet<&'a str>,
    blockers: &'a [String],
    warnings: &'a BTreeSet<String>,
}

#[derive(Serialize)]
struct Moment {
    at: Timestamp,
    step: Step,
}

impl<'a> Summary<'a> {
    pub fn of(record: &'a Record) -> Self {
        let mut timeline: Vec<_> = record.steps.iter().map(|(&step, &at)| Moment { at, step }).collect();
        timeline.sort_by_key(|moment| moment.at);
        Self {
            instance: &record.instance,
            node: record.node.as_deref(),
            trigger: record.trigger(),
            outcome: record.outcome,
            deadline: record.deadline,
            timeline,
            balancers: record.balancers.keys().map(|id| id.name()).collect(),
            blockers: &record.blockers,
            warnings: &record.warnings,
        }
    }
}

pub async fn show(offramp: &Offramp, out: &Output, instance: Option<&InstanceId>) -> Result<bool, Error> {
    out.progress("reading the table");
    let (mut records, mut failures) = (Vec::new(), Vec::new());
    for (instance, stored) in offramp.table()?.history(instance).await? {
        match stored {
            Previous::Record { record, .. } => records.push(*record),
            Previous::Unreadable { id, why } => {
                failures.push(format!("cannot read the record {id} of {instance}: {why}"))
            }
            Previous::None => {}
        }
    }
    if let Some(instance) = instance.filter(|_| records.is_empty() && failures.is_empty()) {
        return Err(Error::Refused(format!(
            "{instance} has no drain on record; records are kept for 30 days"
        )));
    }
    records.sort_by_key(|record| std::cmp::Reverse(record.noticed()));
    let summaries: Vec<_> = records.iter().map(Summary::of).collect();
    Ok(out.result(&summaries, &failures, || match instance {
        Some(_) => records.iter().for_each(timeline),
        None => overview(&records, offramp.clock.now()),
    }))
}

fn overview(records: &[Record], now: Timestamp) {
    // A drain by hand that was interrupted has no outcome, and never will.
    let is_open = |record: &&Record| {
        record.outcome.is_none()
            && !record.reached(Step::Restored)
            && now < record.deadline + offramp_core::seconds(600)
    };
    let (open, past): (Vec<&Record>, Vec<&Record>) = records.iter().partition(is_open);
    if open.is_empty() {
        line("No drain is under way.");
    }
    for record in open {
        let (age, left) =
            (now.duration_since(record.noticed()).as_secs(), record.deadline.duration_since(now).as_secs());
        styled(
            HEADING,
            format!(
                "{} ({}): under way for {age} s, {left} s to its deadline",
                record.instance,
                record.trigger()
            ),
        );
        record.blockers.iter().for_each(|blocker| labelled(NOTE, "  waits:", blocker));
    }
    if !past.is_empty() {
        line("");
        let rows = past.iter().take(MOST_SHOWN).map(|record| {
            [
                format!("{:.0}", record.noticed()),
                record.instance.to_string(),
                record.trigger().to_string(),
                record.outcome.map_or("unfinished".to_owned(), |outcome| outcome.to_string()),
                format!("{} s", duration(record)),
                record.blockers.first().cloned().unwrap_or_default(),
            ]
        });
        table(["NOTICED", "INSTANCE", "TRIGGER", "OUTCOME", "TOOK", "FIRST BLOCKER"], rows);
    }
    if past.len() > MOST_SHOWN {
        line(format!("and {} older; --json has them all", past.len() - MOST_SHOWN));
    }
}

fn duration(record: &Record) -> i64 {
    let end = record.at(Step::Completed).or_else(|| record.steps.values().max().copied());
    end.map_or(0, |end| end.duration_since(record.noticed()).as_secs())
}

fn timeline(record: &Record) {
    let Summary { instance, trigger, timeline, balancers, .. } = Summary::of(record);
    styled(HEADING, format!("{instance} ({trigger}), {:.0}", record.noticed()));
    for Moment { at, step } in timeline {
        line(format!("{:>8.1} s  {step}", at.duration_since(record.noticed()).as_secs_f64()));
    }
    if !balancers.is_empty() {
        line(format!("load balancers: {}", Vec::from_iter(balancers).join(", ")));
    }
    conclusion(record);
    line("");
}

pub fn conclusion(record: &Record) {
    match record.outcome {
        Some(Outcome::Clean) => labelled(GOOD, "clean", format!("in {} s", duration(record))),
        Some(outcome) => labelled(BAD, &outcome.to_string(), format!("after {} s", duration(record))),
        None => labelled(NOTE, "unfinished,", format!("with its deadline at {:.0}", record.deadline)),
    }
    record.blockers.iter().for_each(|blocker| labelled(BAD, "blocker:", blocker));
    record.warnings.iter().for_each(|warning| labelled(NOTE, "warning:", warning));
}
