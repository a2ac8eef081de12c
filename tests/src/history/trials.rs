//! How often the method is right, with no AWS in between.

use std::ops::Range;

use jiff::{SignedDuration, Timestamp};
use offramp_cli_rules::{
    errors::{Comparison, Departure, ErrorCounts, Period, Source, Sources, Verdict},
    times::{When, Window},
};

use super::{Fortnight, fortnight::between};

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
        let window = Window::new(Some(When::At(weeks.start())), Some(When::At(end)), end).expect("a window");
        let period = Period::new(window, end + hours(1)).expect("a period");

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
        let departures = all.into_iter().enumerate().map(|(index, (group, at))| {
            Departure::new(
                Source::Group(group),
                format!("i-{index:08x}").parse().expect("an id"),
                weeks.time(at),
            )
        });
        let sources = Sources::new(departures.collect(), period);
        let judged = if self == Self::GuiltyAmongMany { 100 } else { balancers };
        let (comparison, mut named) = (Comparison::new(&sources, period, judged), Vec::new());
        for _ in 0..balancers {
            let least = match self {
                Self::Innocent | Self::InnocentAccount => 10_f64.powf(between(weeks.rng(), -2.5..1.5)),
                Self::BarelyGuilty => 5.0,
                _ => between(weeks.rng(), 5.0..20.0),
            };
            let mut counts = ErrorCounts::new(period);
            let by_minute = weeks.errors(least, &guilty, 1.0).into_iter().enumerate();
            for (minute, errors) in by_minute.filter(|(_, errors)| *errors > 0) {
                counts.add(weeks.time(minute as f64), errors.into());
            }
            let found = comparison.judge(&counts).into_iter().filter(|it| it.verdict == Verdict::Follows);
            named.extend(found.map(|it| it.source.to_string()));
        }
        named
    }
}

fn hours(count: u64) -> SignedDuration {
    SignedDuration::from_hours(count as i64)
}
