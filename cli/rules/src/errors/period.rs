//! The whole minutes that are looked at.

use jiff::{SignedDuration, Timestamp, civil::Weekday, tz::Offset};
use offramp_model::shell::BadInput;

use crate::times::Window;

pub(super) const DAY: usize = 24 * 60;
const USUAL: SignedDuration = SignedDuration::from_hours(14 * 24);
/// CloudWatch keeps minutes for 15 days. The last hour is left, as it could expire while we read.
const KEPT: SignedDuration = SignedDuration::from_hours(15 * 24 - 1);
/// The newest minutes have no points yet, and would read as free of errors.
const LATE: SignedDuration = SignedDuration::from_mins(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Period {
    start: Timestamp,
    minutes: usize,
    is_cut: bool,
}

impl Period {
    /// As much of the window as CloudWatch has by the minute. With no start, it is 14 days long.
    pub fn new(window: Window, now: Timestamp) -> Result<Self, BadInput> {
        let (until, oldest) = (window.until().unwrap_or(now).min(now), now - KEPT);
        if until <= oldest {
            return Err(BadInput::new(format!(
                "CloudWatch keeps errors by the minute for 15 days, and --until ({until:.0}) is before that"
            )));
        }
        let since = window.since().unwrap_or(until - USUAL);
        let minute = |time: Timestamp| time.as_second().div_euclid(60);
        let (first, end) = (minute(since.max(oldest)), minute(until.min(now - LATE)));
        match (Timestamp::from_second(first * 60), usize::try_from(end - first)) {
            (Ok(start), Ok(minutes @ 1..)) => Ok(Self { start, minutes, is_cut: since < oldest }),
            _ => Err(BadInput::new(format!(
                "--since ({since:.0}) leaves no whole minute to look at; the last five have no metrics yet"
            ))),
        }
    }

    pub fn start(self) -> Timestamp {
        self.start
    }

    pub fn end(self) -> Timestamp {
        self.time(self.minutes)
    }

    pub fn minutes(self) -> usize {
        self.minutes
    }

    /// Whether more was asked for than CloudWatch keeps.
    pub fn is_cut(self) -> bool {
        self.is_cut
    }

    pub(super) fn time(self, minute: usize) -> Timestamp {
        self.start + SignedDuration::from_mins(minute as i64)
    }

    pub(super) fn minute_of(self, time: Timestamp) -> Option<usize> {
        let seconds = usize::try_from(time.as_second() - self.start.as_second()).ok()?;
        Some(seconds / 60).filter(|minute| *minute < self.minutes)
    }

    pub(super) fn is_weekend(self, minute: usize) -> bool {
        matches!(Offset::UTC.to_datetime(self.time(minute)).weekday(), Weekday::Saturday | Weekday::Sunday)
    }
}

#[cfg(test)]
mod tests {
    use super::{super::cases::at, *};

    const NOW: usize = 40 * DAY;

    fn period(since: &str, until: &str) -> Result<Period, BadInput> {
        let when = |text: &str| (!text.is_empty()).then(|| text.parse().unwrap());
        Period::new(Window::new(when(since), when(until), at(NOW))?, at(NOW))
    }

    #[test]
    fn covers_what_cloudwatch_has_by_the_minute_and_says_when_that_is_less() {
        for (since, until, start, end, is_cut) in [
            ("", "", 14 * DAY, 5, false),
            ("2d", "1d", 2 * DAY, DAY, false),
            ("2d", "2999-01-01", 2 * DAY, 5, false),
            ("30d", "", 15 * DAY - 60, 5, true),
            ("", "3d", 15 * DAY - 60, 3 * DAY, true),
        ] {
            let it = period(since, until).unwrap();
            assert_eq!((it.start(), it.end(), it.is_cut()), (at(NOW - start), at(NOW - end), is_cut));
        }
    }

    #[test]
    fn refuses_a_window_with_no_such_minute() {
        for (since, until, cause) in
            [("30d", "20d", "15 days"), ("2m", "", "no whole minute"), ("2999-01-01", "", "no whole minute")]
        {
            assert!(period(since, until).unwrap_err().to_string().contains(cause), "{since} to {until}");
        }
    }
}
