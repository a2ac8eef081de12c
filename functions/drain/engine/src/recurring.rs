//! A call that is made again and again, one at a time, with a growing pause after each failure.

use jiff::{SignedDuration, Timestamp};
use offramp_model::seconds;

use crate::action::Failure;

/// Doubles with each failure in a row, at most so many times.
const FIRST_PAUSE: SignedDuration = seconds(1);
const MOST_DOUBLINGS: u32 = 8;

/// When a call was made and answered.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Timing {
    pub began: Timestamp,
    pub now: Timestamp,
    /// Before a failed call is made again. It shrinks with the shortest deadline on the board.
    pub longest_pause: SignedDuration,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Recurring {
    busy: bool,
    /// When the latest success began: its answer is at least that fresh.
    fresh: Option<Timestamp>,
    /// The latest failure, and when the first in its row began.
    failure: Option<(Failure, Timestamp)>,
    failures: u32,
    retry_at: Timestamp,
}

impl Recurring {
    pub(crate) fn is_busy(&self) -> bool {
        self.busy
    }

    /// Whether it may be made now.
    pub(crate) fn is_free(&self, now: Timestamp) -> bool {
        !self.busy && now >= self.retry_at
    }

    pub(crate) fn fresh(&self) -> Option<Timestamp> {
        self.fresh
    }

    pub(crate) fn has_succeeded(&self) -> bool {
        self.fresh.is_some()
    }

    pub(crate) fn was_tried(&self) -> bool {
        self.fresh.is_some() || self.failure.is_some()
    }

    pub(crate) fn succeeded_since(&self, time: Timestamp) -> bool {
        self.fresh.is_some_and(|fresh| fresh >= time)
    }

    pub(crate) fn is_older_than(&self, age: SignedDuration, now: Timestamp) -> bool {
        self.fresh.is_none_or(|fresh| now.duration_since(fresh) >= age)
    }

    pub(crate) fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref().map(|(failure, _)| failure)
    }

    pub(crate) fn is_failing(&self) -> bool {
        self.failure.is_some()
    }

    pub(crate) fn failing_since(&self) -> Option<Timestamp> {
        self.failure.as_ref().map(|(_, since)| *since)
    }

    /// In a row.
    pub(crate) fn failures(&self) -> u32 {
        self.failures
    }

    pub(crate) fn start(&mut self) {
        self.busy = true;
    }

    pub(crate) fn finish<T>(&mut self, result: Result<T, Failure>, timing: Timing) -> Option<T> {
        match result {
            Ok(value) => {
                *self = Self { fresh: Some(timing.began), ..Self::default() };
                Some(value)
            }
            Err(failure) => {
                let pause = FIRST_PAUSE * (1 << self.failures.min(MOST_DOUBLINGS));
                self.retry_at = timing.now + pause.min(timing.longest_pause);
                self.failure = Some((failure, self.failing_since().unwrap_or(timing.began)));
                self.failures += 1;
                self.busy = false;
                None
            }
        }
    }
}
