//! How often the method is right, with no AWS in between.

use std::ops::Range;

use jiff::{SignedDuration, Timestamp};
use offramp_cli_rules::{
    errors::{Comparison, Departure, ErrorCounts, Period, Source, Sources, Verdict},
    times::{When, Window},
};

use super::{Fortnight, fortnight::between};
use crate::process::cpu_seconds;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trial {
    /// One load balancer, with from one error in hours to dozens a minute, and one source that causes none.
    Innocent,
    /// 20 to 60 departures, each of which doubles a rate that is 5 to 20 a minute at its lowest.
    Guilty,
    /// 20 departures, and a rate that is 5 at its lowest.
    BarelyGuilty,
    /// As `Guilty`, and judged as one of 100 load balancers.
    GuiltyAmongMany,
    /// 100 load balancers as in `Innocent`, and three sources.
    InnocentAccount,
    /// As `Guilty`, beside an innocent source with the same hours, a quarter of whose departures are in the
    /// same minutes as the guilty one's.
    SharedClock,
}

/// In how many histories.
#[derive(Debug, Default)]
pub struct Tally {
    pub guilty_named: usize,
    pub innocent_named: usize,
}

impl Trial {
    pub fn run(self, seeds: Range<u64>) -> Tally {
        let mut tally = Tally::default();
        for seed in seeds {
            let named = self.named(seed);
            tally.guilty_named += usize::from(named.iter().any(|it| it == "asg/guilty"));
            tally.innocent_named += usize::from(named.iter().any(|it| it != "asg/guilty"));
        }
        tally
    }

    fn named(self, seed: u64) -> Vec<String> {
        // At any hour of the week.
        let end = "2026-12-01T00:00:00Z".parse::<Timestamp>().expect("a time") + hours(seed * 5 % 168);
        let mut weeks = Fortnight::ending(end, seed * 8 + self as u64);
        let period = period(&weeks, end);

        let (guilty, innocents, balancers) = match self {
            Self::Innocent => (0, 1, 1),
            Self::InnocentAccount => (0, 3, 100),
            Self::BarelyGuilty => (20, 0, 1),
            Self::Guilty | Self::GuiltyAmongMany => (weeks.rng().usize(20..=60), 0, 1),
            Self::SharedClock => (weeks.rng().usize(20..=60), 1, 1),
        };
        let guilty = weeks.departures(guilty);
        let mut all = Vec::from_iter(guilty.iter().map(|at| ("guilty".to_owned(), *at)));
        for index in 0..innocents {
            let count = weeks.rng().usize(20..=if guilty.is_empty() { 300 } else { 60 });
            let shared = guilty.iter().copied().take(count / 4);
            let own = weeks.departures(count - shared.len());
            all.extend(shared.chain(own).map(|at| (format!("innocent-{index}"), at)));
        }
        let sources = sources(all, &weeks, period);
        let judged = if self == Self::GuiltyAmongMany { 100 } else { balancers };
        let (comparison, mut named) = (Comparison::new(&sources, period, judged), Vec::new());
        for _ in 0..balancers {
            let least = match self {
                Self::Innocent | Self::InnocentAccount => 10_f64.powf(between(weeks.rng(), -2.5..1.5)),
                Self::BarelyGuilty => 5.0,
                _ => between(weeks.rng(), 5.0..20.0),
            };
            let counts = counts(weeks.errors(least, &guilty, 1.0), &weeks, period);
            let found = comparison.judge(&counts).into_iter().filter(|it| it.verdict == Verdict::Follows);
            named.extend(found.map(|it| it.source.to_string()));
        }
        named
    }
}

/// The CPU seconds that it takes to judge so many load balancers, for so many sources with `departures` each. The
/// first source is guilty.
pub fn cost_of_judging(balancers: usize, source_count: usize, departures: usize) -> f64 {
    let end = "2026-12-01T00:00:00Z".parse::<Timestamp>().expect("a time");
    let mut weeks = Fortnight::ending(end, 0);
    let period = period(&weeks, end);
    let times = Vec::from_iter((0..source_count).map(|_| weeks.departures(departures)));
    let all = times
        .iter()
        .enumerate()
        .flat_map(|(index, own)| own.iter().map(move |at| (format!("pool-{index}"), *at)));
    let sources = sources(all.collect(), &weeks, period);
    let errors =
        Vec::from_iter((0..balancers).map(|_| counts(weeks.errors(10.0, &times[0], 1.0), &weeks, period)));

    let cpu = || cpu_seconds().expect("Linux's counters");
    let before = cpu();
    let comparison = Comparison::new(&sources, period, balancers);
    for counts in &errors {
        std::hint::black_box(comparison.judge(counts));
    }
    cpu() - before
}

fn period(weeks: &Fortnight, end: Timestamp) -> Period {
    let window = Window::new(Some(When::At(weeks.start())), Some(When::At(end)), end).expect("a window");
    Period::new(window, end + hours(1)).expect("a period")
}

/// From each departure's Auto Scaling group and minute.
fn sources(all: Vec<(String, f64)>, weeks: &Fortnight, period: Period) -> Sources {
    let departures = all.into_iter().enumerate().map(|(index, (group, at))| {
        Departure::new(Source::Group(group), format!("i-{index:08x}").parse().expect("an id"), weeks.time(at))
    });
    Sources::new(departures.collect(), period)
}

fn counts(by_minute: Vec<u32>, weeks: &Fortnight, period: Period) -> ErrorCounts {
    let mut counts = ErrorCounts::new(period);
    for (minute, errors) in by_minute.into_iter().enumerate().filter(|(_, errors)| *errors > 0) {
        counts.add(weeks.time(minute as f64), errors.into());
    }
    counts
}

fn hours(count: u64) -> SignedDuration {
    SignedDuration::from_hours(count as i64)
}
