//! What `doctor` prints for people: the workloads first, and then all that their rows do not say.

use offramp_cli_rules::wrap::wrap;
use offramp_model::{
    finding::{Finding, Severity},
    protection::{self, Assessment, Ground, Verdict},
};
use offramp_shared::doctor::Examination;

use crate::{
    commands::audit::{print_finding, print_no_problem},
    output::{BAD, GOOD, HEADING, NOTE, WIDTH, labelled, line, styled},
};

/// Of the longest verdict, and a space.
const VERDICT_WIDTH: usize = 10;
/// A longer name pushes what it is behind onto the next line.
const WIDEST_NAME: usize = 50;
/// Of the workloads that have the same grounds.
const MOST_ALIKE: usize = 10;

pub(super) fn print(Examination { workloads, findings, failures, .. }: &Examination) {
    if !workloads.is_empty() {
        print_table(workloads);
    }
    let is_told = |finding: &Finding| {
        let mut grounds = workloads.iter().flat_map(|row| &row.grounds);
        protection::CHECKS.contains(&finding.check) || grounds.any(|ground| ground.why == finding.detail)
    };
    findings.iter().filter(|finding| !is_told(finding)).for_each(print_finding);

    let count = |verdict| workloads.iter().filter(|row| row.verdict == verdict).count();
    let (at_risk, unknown) = (count(Verdict::AtRisk), count(Verdict::Unknown));
    if at_risk + unknown > 0 {
        let style = if at_risk > 0 { BAD } else { NOTE };
        let protected = count(Verdict::Protected);
        styled(style, format!("Workloads: {at_risk} at risk, {unknown} unknown, {protected} protected."));
    } else if failures.is_empty() && findings.iter().all(|finding| finding.severity == Severity::Note) {
        print_no_problem(findings);
    }
}

fn print_table(workloads: &[Assessment]) {
    let names = workloads.iter().map(|row| row.workload.to_string().len());
    let width = names.filter(|length| *length <= WIDEST_NAME).fold("WORKLOAD".len(), usize::max);
    styled(HEADING, format!("{:VERDICT_WIDTH$} {:width$}  BEHIND", "VERDICT", "WORKLOAD"));
    for alike in workloads.chunk_by(|a, b| a.grounds == b.grounds) {
        alike.iter().take(MOST_ALIKE).for_each(|row| print_row(row, width));
        if alike.len() > MOST_ALIKE {
            line(format!("{:VERDICT_WIDTH$} and {} more, which --json lists", "", alike.len() - MOST_ALIKE));
        }
        alike[0].grounds.iter().for_each(print_ground);
        line("");
    }
}

fn print_row(row: &Assessment, width: usize) {
    let style = match row.verdict {
        Verdict::AtRisk => BAD,
        Verdict::Unknown => NOTE,
        Verdict::Protected => GOOD,
    };
    let verdict = format!("{:VERDICT_WIDTH$}", <&str>::from(row.verdict));
    let (name, behind) = (row.workload.to_string(), behind(row));
    if VERDICT_WIDTH + 1 + name.len().max(width) + 2 + behind.len() <= WIDTH {
        labelled(style, &verdict, format!("{name:width$}  {behind}").trim_end());
    } else {
        labelled(style, &verdict, name);
        line(format!("{behind:>WIDTH$}"));
    }
}

/// The first load balancer, Ingress or HTTPRoute, and how many more there are.
fn behind(row: &Assessment) -> String {
    let mut all = row.balancers.iter().chain(&row.referrers);
    match (all.next(), all.count()) {
        (None, _) => String::new(),
        (Some(first), 0) => first.clone(),
        (Some(first), more) => format!("{first} +{more}"),
    }
}

fn print_ground(Ground { why, remedy }: &Ground) {
    match remedy {
        Some((check, fix)) => {
            print_wrapped("  why:", &format!("{why} [{check}]"));
            print_wrapped("  fix:", fix);
        }
        None => print_wrapped("  why:", why),
    }
}

fn print_wrapped(label: &str, text: &str) {
    let indent = " ".repeat(label.len());
    for (index, part) in wrap(text, WIDTH - label.len() - 1).iter().enumerate() {
        labelled(HEADING, if index == 0 { label } else { &indent }, part);
    }
}
