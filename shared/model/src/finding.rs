//! What `audit` and `doctor` report.

use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Problem,
    /// Worth knowing, and nothing is wrong.
    Note,
}

/// Something that `audit` or `doctor` found.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub check: &'static str,
    pub subject: String,
    pub detail: String,
    pub fix: String,
}

impl Finding {
    pub const OVERCOMMITTED: &str = "overcommitted";
    pub const LOW_ADDRESSES: &str = "low-addresses";
    pub const LOW_PREFIXES: &str = "low-prefixes";
    pub const NOT_CHECKED: &str = "not-checked";

    pub fn problem(
        check: &'static str,
        subject: impl ToString,
        detail: String,
        fix: impl Into<String>,
    ) -> Self {
        Self { severity: Severity::Problem, check, subject: subject.to_string(), detail, fix: fix.into() }
    }

    /// Says what a command did not look at.
    pub fn not_checked(subject: &str, detail: String, fix: &str) -> Self {
        Self::problem(Self::NOT_CHECKED, subject, detail, fix).note()
    }

    pub fn note(self) -> Self {
        Self { severity: Severity::Note, ..self }
    }
}

/// One subject for all that share a cause.
pub fn some_of(names: &[impl AsRef<str>]) -> String {
    const MOST_NAMED: usize = 5;
    let named = Vec::from_iter(names.iter().take(MOST_NAMED).map(AsRef::as_ref)).join(", ");
    match names.len().saturating_sub(MOST_NAMED) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}
