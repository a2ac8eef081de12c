//! Durations and times, as people type them. A time with no offset is in UTC, like all that we print.

use std::str::FromStr;

use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp, civil, tz::Offset};
use offramp_model::{seconds, settings::whole_number, shell::BadInput};

const DAY: SignedDuration = SignedDuration::from_hours(24);
/// As in 20261226. So many seconds are longer than anything is kept.
const DIGITS_OF_A_DATE: usize = 8;
const EXPECTED: &str =
    "expected a time such as 14:00, 14:00+02:00 or 2026-12-01T14:00Z, or a duration ago such as 2h";

/// `90`, `90s`, `10m`, `1h30m` or `2d`: whole seconds, and no more than a setting can hold.
pub fn duration(text: &str) -> Result<SignedDuration, BadInput> {
    let with_units = || {
        let span: Span = text.trim().to_ascii_lowercase().parse().ok()?;
        let length = span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
        u32::try_from(length.as_secs()).ok().filter(|_| length.subsec_nanos() == 0)
    };
    let count = whole_number(text, 0).or_else(with_units);
    count
        .map(seconds)
        .ok_or_else(|| BadInput::new("expected a duration in whole seconds, such as 90, 90s, 10m or 1h"))
}

/// To the second, in a form that [`duration`] reads.
pub fn spoken(length: SignedDuration) -> String {
    format!("{:#}", SignedDuration::from_secs(length.as_secs().max(0))).replace(' ', "")
}

/// One end of a [`Window`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum When {
    Ago(SignedDuration),
    /// With no date.
    TimeOfDay(civil::Time),
    At(Timestamp),
}

impl FromStr for When {
    type Err = BadInput;

    fn from_str(text: &str) -> Result<Self, BadInput> {
        let text = text.trim().to_ascii_uppercase();
        let time = text.strip_suffix("UTC").unwrap_or(&text).trim_end();
        let ago = || duration(text.strip_suffix("AGO").unwrap_or(&text)).ok().map(Self::Ago);
        if time.len() >= DIGITS_OF_A_DATE && time.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(BadInput::new(format!(
                "that number could be a date, a time or a duration; {EXPECTED}"
            )));
        }
        let of_day = || {
            let zero = if time.find(':')? == 1 { "0" } else { "" };
            Some(Self::TimeOfDay(
                Offset::UTC.to_datetime(instant(&format!("2000-01-02T{zero}{time}"))?).time(),
            ))
        };
        let now = (text == "NOW").then_some(Self::Ago(SignedDuration::ZERO));
        // 11:14:31 is a duration too.
        now.or_else(of_day)
            .or_else(ago)
            .or_else(|| instant(time).map(Self::At))
            .ok_or_else(|| BadInput::new(EXPECTED))
    }
}

fn instant(text: &str) -> Option<Timestamp> {
    let found = match text.parse() {
        Ok(with_offset) => with_offset,
        // We have no table of zones, and the parser would pass over the name.
        Err(_) if text.contains('[') => return None,
        Err(_) => Offset::UTC.to_timestamp(text.parse().ok()?).ok()?,
    };
    // So that adding a day cannot overflow.
    (1970..3000).contains(&Offset::UTC.to_datetime(found).year()).then_some(found)
}

/// A stretch of time, both ends included. Either may be open.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Window {
    since: Option<Timestamp>,
    until: Option<Timestamp>,
}

impl Window {
    /// A time of day is the latest that has passed, except that an end follows its start.
    pub fn new(since: Option<When>, until: Option<When>, now: Timestamp) -> Result<Self, BadInput> {
        let place = |when, earliest: Timestamp| match when {
            When::Ago(length) => now - length,
            When::At(time) => time,
            When::TimeOfDay(time) => {
                let ahead = Offset::UTC.to_datetime(earliest).time().duration_until(time);
                earliest + if ahead.is_negative() { ahead + DAY } else { ahead }
            }
        };
        let since = since.map(|when| place(when, now - DAY));
        let until = until.map(|when| place(when, since.unwrap_or(now - DAY)));
        match since.zip(until) {
            Some((since, until)) if until < since => {
                Err(BadInput::new(format!("--until ({until:.0}) is before --since ({since:.0})")))
            }
            _ => Ok(Self { since, until }),
        }
    }

    pub fn since(&self) -> Option<Timestamp> {
        self.since
    }

    pub fn until(&self) -> Option<Timestamp> {
        self.until
    }

    pub fn overlaps(&self, start: Timestamp, end: Timestamp) -> bool {
        self.since.is_none_or(|since| since <= end) && self.until.is_none_or(|until| start <= until)
    }
}

#[cfg(test)]
mod tests {
    use super::{super::cases::at, *};

    #[test]
    fn reads_a_duration_with_or_without_units_and_reads_back_what_it_says() {
        for (text, count) in [
            ("90", 90),
            (" 90S ", 90),
            ("10m", 600),
            ("10 min", 600),
            ("1h30m", 5400),
            ("1.5h", 5400),
            ("2d", 172_800),
            ("0", 0),
        ] {
            assert_eq!(duration(text), Ok(seconds(count)), "{text}");
            assert_eq!(duration(&spoken(seconds(count))), Ok(seconds(count)));
        }
        for bad in ["", "m", "-5", "-5m", "5m ago", "500ms", "1.5", "1 month", "10x", "99999999999", "200y"] {
            assert!(duration(bad).is_err(), "{bad}");
        }
        assert_eq!(spoken(SignedDuration::from_millis(3_725_900)), "1h2m5s");
    }

    fn window(since: &str, until: &str) -> Result<Window, BadInput> {
        let when = |text: &str| (!text.is_empty()).then(|| text.parse().unwrap());
        Window::new(when(since), when(until), at(10))
    }

    #[test]
    fn places_each_spelling_of_a_time() {
        const YESTERDAY: i64 = -24 * 60;
        for (text, minute) in [
            ("now", 10),
            ("600", 0),
            ("2h", -110),
            ("2H ago", -110),
            ("14:00", 0),
            ("14:00:00 utc", 0),
            ("14:05:00", 5),
            ("9:00:00", -300),
            ("01:00:00 ago", -50),
            ("14:00z", 0),
            ("16:00+02:00", 0),
            ("9:00", -300),
            ("14:30", YESTERDAY + 30),
            ("2026-12-01", -14 * 60),
            ("2026-12-01 14:05", 5),
            ("2026-12-01t09:05:00-05:00", 5),
            ("2026-12-01T15:05+01:00[Europe/Berlin]", 5),
        ] {
            assert_eq!(window(text, "").unwrap().since, Some(at(minute)), "{text}");
            assert_eq!(window("", text).unwrap().until, Some(at(minute)), "{text}");
        }
        for bad in ["", "2pm", "25:00", "14:00 CET", "01/12/2026", "9999-12-30", "-5m"] {
            assert!(bad.parse::<When>().is_err(), "{bad}");
        }
        for misread in ["20261226", "1798279200", "2026-12-01T14:00[Europe/Berlin]", "14:00[Europe/Berlin]"] {
            assert!(misread.parse::<When>().is_err(), "{misread}");
        }
    }

    #[test]
    fn an_end_with_no_date_follows_its_start() {
        for (since, until, minute) in
            [("14:00", "14:30", 30), ("23:00", "01:00", -13 * 60), ("2026-11-30 14:00", "14:30", -1410)]
        {
            assert_eq!(window(since, until).unwrap().until, Some(at(minute)), "{since} to {until}");
        }
        assert!(window("1h", "2h").unwrap_err().to_string().contains("is before --since"));
    }
}
