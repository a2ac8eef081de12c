//! The results for people, in 80 columns.

use std::collections::BTreeSet;

use offramp_cli_rules::errors::{Chart, Finding, Period, Source, Sources, Verdict, excess_per_departure};
use offramp_model::drain::TargetType;

use super::report::{Judged, Row};
use crate::{
    output::{BAD, GOOD, HEADING, NOTE, labelled, line, styled, table},
    session::Session,
};

const CHART_COLUMNS: usize = 70;
/// Left of the chart, for its scale and the sources' numbers.
const MARGIN: usize = 8;
/// In characters. JSON has a source's whole name.
const LONGEST_SOURCE: usize = 30;

pub(super) fn no_balancers(is_sure: bool) {
    if is_sure {
        line("The VPC has no ALB, NLB or Classic ELB.");
    }
}

pub(super) fn show(session: &Session, period: Period, sources: &Sources, judged: &[Judged<'_>]) {
    if judged.iter().all(|it| it.rows.is_empty()) {
        return line(format!("No instance left between {:.0} and {:.0}.", period.start(), period.end()));
    }
    let (shown, others): (Vec<_>, Vec<_>) = judged.iter().partition(|it| it.follows() || judged.len() == 1);
    for it in &shown {
        styled(HEADING, format!("{}: {}", it.balancer.name, it.balancer.metrics().errors.join(" + ")));
        chart(it, Chart::new(period, CHART_COLUMNS), sources);
        figures(&it.rows);
        before_and_after(&it.findings);
        next_steps(it, session);
        line("");
    }
    if !others.is_empty() {
        overview(&others);
        line("");
    }
    line("This shows a correlation, not a cause.");
    if sources.iter().any(|(source, _)| matches!(source, Source::Caller(_) | Source::Spot)) {
        line("CloudTrail names no VPC, so callers and spot count the whole region's instances.");
    }
}

fn chart(it: &Judged<'_>, chart: Chart, sources: &Sources) {
    let Some(errors) = &it.errors else { return };
    let draw = |label: &str, text: &str| line(format!("{label:>MARGIN$} {text}").trim_end());
    let (top, bars) = chart.bars(errors);
    for (index, row) in bars.iter().enumerate() {
        draw(&if index == 0 { format!("{top}/min") } else { String::new() }, row);
    }
    for (number, (_, departures)) in (1..).zip(sources.iter()) {
        draw(&format!("#{number}"), &chart.marks(departures));
    }
    draw("", &chart.axis());
}

fn figures(rows: &[Row<'_>]) {
    let shown = |figure: Option<String>| figure.unwrap_or("?".into());
    let cells = (1..).zip(rows).map(|(number, it)| {
        [
            format!("#{number}"),
            shortened(&it.source),
            shown(it.departures.map(|count| count.to_string())),
            shown(it.errors_near.map(|count| count.to_string())),
            shown(it.errors_expected.map(|count| format!("{count:.0}"))),
            it.verdict.to_string(),
        ]
    });
    table(["", "SOURCE", "LEFT", "ERRORS NEAR", "BY CHANCE", "VERDICT"], cells);
    doubts(rows);
}

/// The load balancers that have no chart.
fn overview(others: &[&Judged<'_>]) {
    let cells = others.iter().map(|it| {
        let unrelated = it.rows.iter().filter(|row| row.verdict == Verdict::Unrelated).count();
        let of_all = |count: usize| format!("{count} of {} sources", it.rows.len());
        [it.balancer.name.clone(), of_all(unrelated), of_all(it.rows.len() - unrelated)]
    });
    table(["LOAD BALANCER", "UNRELATED TO", "CANNOT TELL FOR"], cells);
    doubts(others.iter().flat_map(|it| &it.rows));
    line("--balancer NAME shows one's chart and figures.");
}

fn doubts<'a>(rows: impl IntoIterator<Item = &'a Row<'a>>) {
    let doubts = rows.into_iter().filter_map(|it| match it.verdict {
        Verdict::CannotTell(doubt) => Some((&it.source, doubt.to_string())),
        _ => None,
    });
    for (source, doubt) in BTreeSet::from_iter(doubts) {
        labelled(NOTE, "note:", format!("{}: {doubt}", shortened(source)));
    }
}

fn before_and_after(findings: &[Finding<'_>]) {
    if let [Some(without), Some(with)] = excess_per_departure(findings) {
        line(format!(
            "Extra errors for each departure: {without:.1} without Offramp, and {with:.1} with it."
        ));
    }
    match findings.iter().find(|it| it.source.is_clean()).map(|it| it.verdict) {
        Some(Verdict::Follows) => {
            styled(BAD, "Errors still follow the departures that Offramp called clean.")
        }
        Some(Verdict::Unrelated) => {
            styled(GOOD, "Errors do not follow the departures that Offramp called clean.")
        }
        _ => {}
    }
}

fn next_steps(it: &Judged<'_>, session: &Session) {
    let guilty =
        Vec::from_iter(it.findings.iter().filter(|it| it.verdict == Verdict::Follows).map(|it| it.source));
    if guilty.is_empty() {
        return;
    }
    let next = |text: &str| labelled(NOTE, "next:", text);
    if it.balancer.may_have(TargetType::Instance) {
        let status = format!("to see what those departures warned of: {}", session.suggest("status"));
        let steps = guilty.iter().map(|source| match source {
            Source::Offramp(_) => status.as_str(),
            Source::Caller(_) => "for instance targets, Offramp's gate holds Karpenter's evictions",
            _ => "for instance targets, Offramp's lifecycle hook moves traffic first",
        });
        BTreeSet::from_iter(steps).into_iter().for_each(next);
    }
    if it.balancer.may_have(TargetType::Ip) {
        next("for ip targets, each pod needs a preStop delay, to outlast its traffic");
    }
    next(&format!("to see what is missing: {}", session.suggest("doctor")));
}

/// Cut in the middle, since names that a tool makes differ at either end.
fn shortened(name: &str) -> String {
    let chars = Vec::from_iter(name.chars());
    if chars.len() <= LONGEST_SOURCE {
        return name.into();
    }
    let (head, tail) = (LONGEST_SOURCE * 2 / 3, LONGEST_SOURCE / 3 - 1);
    chars[..head].iter().chain(&['…']).chain(&chars[chars.len() - tail..]).collect()
}
