//! The results, one for each load balancer and source, as both people and programs get them.

use offramp_cli_rules::errors::{Comparison, Doubt, ErrorCounts, Finding, LoadBalancer, Verdict};
use serde::Serialize;

pub(super) struct Judged<'a> {
    pub balancer: &'a LoadBalancer,
    /// `None` if they could not be read.
    pub errors: Option<ErrorCounts>,
    pub findings: Vec<Finding<'a>>,
    /// One for each finding, then one for each kind of source that could not be read.
    pub rows: Vec<Row<'a>>,
}

/// A figure that could not be read is `None`, never zero.
#[derive(Serialize)]
pub(super) struct Row<'a> {
    balancer: &'a str,
    pub source: String,
    pub departures: Option<usize>,
    pub errors_near: Option<u64>,
    pub errors_expected: Option<f64>,
    /// As `verdict`, and `reason` where it cannot tell.
    #[serde(flatten)]
    pub verdict: Verdict,
}

impl<'a> Judged<'a> {
    pub(super) fn new(
        balancer: &'a LoadBalancer,
        errors: Option<ErrorCounts>,
        comparison: &Comparison<'a>,
        unread_sources: &[&str],
    ) -> Self {
        let unread = |source: String, departures| Row {
            balancer: &balancer.name,
            source,
            departures,
            errors_near: None,
            errors_expected: None,
            verdict: Verdict::CannotTell(Doubt::Unreadable),
        };
        let found = |it: &Finding<'_>| Row {
            errors_near: Some(it.errors_near),
            errors_expected: Some((it.errors_expected * 10.0).round() / 10.0),
            verdict: it.verdict,
            ..unread(it.source.to_string(), Some(it.departures))
        };
        let findings = errors.as_ref().map(|errors| comparison.judge(errors)).unwrap_or_default();
        let mut rows: Vec<Row<'a>> = match errors {
            Some(_) => findings.iter().map(found).collect(),
            None => comparison.sources().map(|(it, count)| unread(it.to_string(), Some(count))).collect(),
        };
        rows.extend(unread_sources.iter().map(|source| unread((*source).into(), None)));
        Self { balancer, errors, findings, rows }
    }

    pub(super) fn follows(&self) -> bool {
        self.findings.iter().any(|it| it.verdict == Verdict::Follows)
    }
}

#[derive(Serialize)]
pub(super) struct Report<'a> {
    results: Vec<&'a Row<'a>>,
    failures: &'a [String],
}

impl<'a> Report<'a> {
    pub(super) fn new(judged: &'a [Judged<'a>], failures: &'a [String]) -> Self {
        Self { results: judged.iter().flat_map(|it| &it.rows).collect(), failures }
    }
}
