//! Whether a record's drain is running, has ended, or never will.

use std::{collections::BTreeSet, fmt, str::FromStr};

use jiff::{SignedDuration, Timestamp};
use serde::{Serialize, Serializer};

use super::{Outcome, Record, Step, Trigger};
use crate::{ids::InstanceId, seconds, shell::BadInput};

/// A drain that is still open this long after its deadline has nobody working on it.
const ABANDONED_AFTER: SignedDuration = seconds(600);

/// Between the clocks of two operators' machines.
const CLOCK_SKEW: SignedDuration = seconds(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Running,
    /// It has no outcome and never will, as when its command was killed.
    Unfinished,
    Ended(Outcome),
}

impl State {
    pub const ALL: [Self; 6] = [
        Self::Ended(Outcome::Clean),
        Self::Ended(Outcome::Forced),
        Self::Ended(Outcome::Interrupted),
        Self::Ended(Outcome::Gone),
        Self::Unfinished,
        Self::Running,
    ];

    pub fn of(record: &Record, by_hand: &ByHand, now: Timestamp) -> Self {
        let is_by_hand = record.trigger() == Trigger::Manual && record.action().is_none();
        match record.outcome {
            Some(outcome) => Self::Ended(outcome),
            None if record.reached(Step::Restored) || now >= record.deadline + ABANDONED_AFTER => {
                Self::Unfinished
            }
            None if is_by_hand && by_hand.has_lost(record) => Self::Unfinished,
            None => Self::Running,
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Running => f.pad("running"),
            Self::Unfinished => f.pad("unfinished"),
            Self::Ended(outcome) => outcome.fmt(f),
        }
    }
}

impl FromStr for State {
    type Err = BadInput;

    fn from_str(text: &str) -> Result<Self, BadInput> {
        let known = Self::ALL.into_iter().find(|state| text.trim().eq_ignore_ascii_case(&state.to_string()));
        known.ok_or_else(|| {
            BadInput::new(format!("expected one of {}", Self::ALL.map(|it| it.to_string()).join(", ")))
        })
    }
}

impl Serialize for State {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// The drains by hand whose commands are alive. By default that is unknown, and any may be.
#[derive(Debug, Clone, Default)]
pub struct ByHand(Option<(BTreeSet<InstanceId>, Timestamp)>);

impl ByHand {
    pub fn seen(alive: impl IntoIterator<Item = InstanceId>, at: Timestamp) -> Self {
        Self(Some((alive.into_iter().collect(), at)))
    }

    /// Says nothing of a drain that began after the look.
    fn has_lost(&self, record: &Record) -> bool {
        self.0.as_ref().is_some_and(|(alive, at)| {
            record.noticed() + CLOCK_SKEW < *at && !alive.contains(&record.instance)
        })
    }
}
