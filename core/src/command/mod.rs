//! The decisions that only the `offramp` command makes.

mod deployment;
pub mod errors;
mod history;
mod names;
pub mod observed;
mod stalled;
mod times;

pub use deployment::Deployment;
pub use history::{Filter, Hold, Listing, Moment, Pod, Summary};
pub use names::NodeName;
pub use stalled::{Stalled, Trace};
pub use times::{When, Window, duration, spoken};

/// What is wrong with something that was typed. Whoever shows it names the flag and the text.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct BadInput(String);

impl BadInput {
    pub fn new(why: impl ToString) -> Self {
        Self(why.to_string())
    }
}

/// The text as one word of a shell's command line.
pub fn shell_word(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-./:@".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) {
        text.to_owned()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

/// Adds `flags` to each command between backticks that runs `program`, so that it reaches the same account and
/// stack when it is pasted.
pub fn with_flags(advice: &str, program: &str, flags: &str) -> String {
    let runs_it = |part: &str| part.strip_prefix(program).is_some_and(|rest| rest.starts_with(' '));
    let parts = advice.split('`').enumerate().map(|(index, part)| {
        if index % 2 == 1 && runs_it(part) && !flags.is_empty() {
            format!("{part} {flags}")
        } else {
            part.to_owned()
        }
    });
    Vec::from_iter(parts).join("`")
}

#[cfg(test)]
mod cases {
    use jiff::{SignedDuration, Timestamp};

    use crate::{
        drain::model::{Cause, HookAction, Notice, Reason, Record},
        ids::InstanceId,
    };

    /// Minutes after 14:00.
    pub(super) fn at(minute: i64) -> Timestamp {
        "2026-12-01T14:00:00Z".parse::<Timestamp>().unwrap() + SignedDuration::from_mins(minute)
    }

    pub(super) fn instance(number: u8) -> InstanceId {
        format!("i-{number:08x}").parse().unwrap()
    }

    pub(super) fn hook() -> Cause {
        Cause::Hook(HookAction { group: "workers".into(), token: None })
    }

    /// Its deadline is half an hour on.
    pub(super) fn running(cause: Cause, minute: i64) -> Record {
        Record::new(Notice::new(instance(1), at(minute), cause), None, at(minute + 30))
    }

    pub(super) fn ended(from: i64, to: i64, reason: Reason) -> Record {
        let mut record = running(hook(), from);
        record.close(reason, at(to));
        record
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn adds_flags_only_to_the_programs_own_commands() {
        let advice = "aws says: run `aws logs tail x`, not `awsx y` or `kubectl aws z`";
        assert_eq!(
            super::with_flags(advice, "aws", "--region r"),
            advice.replace("tail x", "tail x --region r")
        );
        assert_eq!(super::with_flags(advice, "aws", ""), advice);
    }

    #[test]
    fn quotes_only_what_a_shell_would_read_as_more_than_text() {
        for (text, word) in [("prod-1", "prod-1"), ("", "''"), ("a b", "'a b'"), ("$(it's)", r"'$(it'\''s)'")]
        {
            assert_eq!(super::shell_word(text), word);
        }
    }
}
