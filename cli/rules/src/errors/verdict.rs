//! What the scores allow us to say of each source.

use std::fmt;

use serde::Serialize;

use super::{
    ErrorCounts, Period, Source, Sources,
    balancer::Totals,
    episodes::{Episode, Look, Near},
    period::DAY,
    score::Chance,
};

/// The probability that a run names any innocent source. Every look that is judged takes an equal share of it.
const FALSE_ALARM: f64 = 0.01;
/// Errors that chance gives more rarely than this are not called unrelated, even if they convict nobody.
const SUSPICIOUS: f64 = 0.02;
/// In episodes. To find nothing means little until there were enough to find something.
const ENOUGH_TO_NAME: usize = 4;
pub(super) const ENOUGH_TO_CLEAR: usize = 10;
const SHORTEST_PERIOD: usize = 4 * DAY;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(tag = "verdict", content = "reason", rename_all = "snake_case")]
pub enum Verdict {
    Follows,
    Unrelated,
    CannotTell(Doubt),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Doubt {
    TooFewDepartures,
    /// They fill the same minutes of most other days.
    TooManyDepartures,
    TooFewDays,
    /// Errors follow, but another source's departures in the same minutes could be why.
    SharedMinutes,
    NoTraffic,
    Unreadable,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Follows => "follows",
            Self::Unrelated => "unrelated",
            Self::CannotTell(_) => "cannot tell",
        })
    }
}

impl fmt::Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::TooFewDepartures => "too few separate departures",
            Self::TooManyDepartures => "too many departures to find quiet days",
            Self::TooFewDays => "too few days; try a longer --since",
            Self::SharedMinutes => "it leaves together with another source",
            Self::NoTraffic => "CloudWatch shows no traffic when they left",
            Self::Unreadable => "a read failed",
        })
    }
}

/// Of one load balancer and one source.
#[derive(Debug, Clone, PartialEq)]
pub struct Finding<'a> {
    pub source: &'a Source,
    pub departures: usize,
    pub errors_near: u64,
    /// What the same minutes held, on average, on like days when the source was quiet.
    pub errors_expected: f64,
    pub verdict: Verdict,
}

/// The errors beyond chance for each departure, without Offramp and with it. Where errors follow some sources
/// without it, the innocent ones are left out, as they would only thin the figure.
pub fn excess_per_departure(findings: &[Finding<'_>]) -> [Option<f64>; 2] {
    let (with, mut without): (Vec<_>, Vec<_>) = findings.iter().partition(|it| it.source.is_ours());
    if without.iter().any(|it| it.verdict == Verdict::Follows) {
        without.retain(|it| it.verdict == Verdict::Follows);
    }
    [without, with].map(|all| {
        let excess: f64 = all.iter().map(|it| it.errors_near as f64 - it.errors_expected).sum();
        let departures: usize = all.iter().map(|it| it.departures).sum();
        (departures > 0).then(|| excess.max(0.0) / departures as f64)
    })
}

struct Suspect<'a> {
    source: &'a Source,
    departures: usize,
    /// The episodes of each of [`Look::BOTH`].
    looks: [Vec<Episode>; 2],
}

/// One load balancer's figures.
struct Evidence<'a> {
    counts: &'a ErrorCounts,
    totals: Totals,
}

/// An account's departures, ready to be laid over each load balancer's errors.
pub struct Comparison<'a> {
    period: Period,
    suspects: Vec<Suspect<'a>>,
    /// How unlikely errors must be, to follow.
    threshold: f64,
}

impl<'a> Comparison<'a> {
    /// The more `balancers` are to be judged, the more it takes to convict on any one.
    pub fn new(sources: &'a Sources, period: Period, balancers: usize) -> Self {
        let suspects = Vec::from_iter(sources.iter().map(|(source, departures)| Suspect {
            source,
            departures: departures.len(),
            looks: Look::BOTH.map(|look| Near::new(departures, look, period).episodes(period)),
        }));
        let looks = suspects.iter().flat_map(|suspect| &suspect.looks);
        let nameable = looks.filter(|episodes| comparable(episodes).count() >= ENOUGH_TO_NAME).count();
        Self { period, suspects, threshold: FALSE_ALARM / (balancers * nameable).max(1) as f64 }
    }

    /// Each with its number of departures.
    pub fn sources(&self) -> impl Iterator<Item = (&'a Source, usize)> {
        self.suspects.iter().map(|suspect| (suspect.source, suspect.departures))
    }

    /// One for each source, in their order.
    pub fn judge(&self, counts: &ErrorCounts) -> Vec<Finding<'a>> {
        let evidence = Evidence { counts, totals: counts.totals() };
        let weigh = |episodes: &Vec<Episode>| self.weigh(episodes, &evidence, self.threshold);
        let alone = Vec::from_iter(self.suspects.iter().map(|suspect| suspect.looks.each_ref().map(weigh)));

        let mut findings = Vec::new();
        for (index, Suspect { source, departures, looks }) in self.suspects.iter().enumerate() {
            let verdicts = [0, 1].map(|look| match alone[index][look] {
                Verdict::Follows => self.confirm(&looks[look], &self.rivals_of(index, &alone), &evidence),
                other => other,
            });
            // Either look convicts, and it takes both to clear.
            let (verdict, episodes) = match verdicts {
                [Verdict::Follows, _] => (Verdict::Follows, &looks[0]),
                [_, Verdict::Follows] => (Verdict::Follows, &looks[1]),
                [Verdict::Unrelated, verdict] | [verdict, _] => (verdict, &looks[0]),
            };
            findings.push(Finding {
                source,
                departures: *departures,
                errors_near: episodes
                    .iter()
                    .filter_map(|episode| evidence.totals.within(episode.minutes()))
                    .sum(),
                errors_expected: episodes.iter().map(|episode| expected(episode, &evidence.totals)).sum(),
                verdict,
            });
        }
        findings
    }

    fn weigh(&self, episodes: &[Episode], evidence: &Evidence<'_>, threshold: f64) -> Verdict {
        let (count, chance) =
            (comparable(episodes).count(), Chance::new(comparable(episodes), &evidence.totals));
        // A departure while nothing was asked of the load balancer could have cut nothing, so it clears nobody.
        let live = comparable(episodes).filter(|episode| evidence.counts.is_live(episode.minutes())).count();
        if count >= ENOUGH_TO_NAME && chance.is_at_most(threshold) {
            return Verdict::Follows;
        }
        if live >= ENOUGH_TO_CLEAR && !chance.is_at_most(SUSPICIOUS) {
            return Verdict::Unrelated;
        }
        let was_idle = count >= ENOUGH_TO_CLEAR && live < ENOUGH_TO_CLEAR;
        Verdict::CannotTell(if was_idle || !evidence.counts.is_live(0..self.period.minutes()) {
            Doubt::NoTraffic
        } else if self.period.minutes() < SHORTEST_PERIOD {
            Doubt::TooFewDays
        } else if episodes.iter().filter(|episode| episode.is_crowded()).count() > count {
            Doubt::TooManyDepartures
        } else {
            Doubt::TooFewDepartures
        })
    }

    /// The minutes in which another source than this one may be guilty.
    fn rivals_of(&self, index: usize, alone: &[[Verdict; 2]]) -> Near {
        let others = self.suspects.iter().zip(alone).enumerate().filter(|(other, _)| *other != index);
        let looks = others.flat_map(|(_, (rival, verdicts))| rival.looks.iter().zip(verdicts));
        let uncleared = looks.filter(|(_, verdict)| **verdict != Verdict::Unrelated);
        Near::of_episodes(uncleared.flat_map(|(episodes, _)| episodes), self.period)
    }

    /// A source is named only if errors also follow it where no rival is near.
    fn confirm(&self, episodes: &[Episode], rivals: &Near, evidence: &Evidence<'_>) -> Verdict {
        let apart = Vec::from_iter(episodes.iter().filter_map(|episode| episode.apart_from(rivals)));
        match self.weigh(&apart, evidence, FALSE_ALARM) {
            Verdict::CannotTell(_) => Verdict::CannotTell(Doubt::SharedMinutes),
            verdict => verdict,
        }
    }
}

fn comparable(episodes: &[Episode]) -> impl Iterator<Item = &Episode> {
    episodes.iter().filter(|it| it.is_comparable())
}

/// With no quiet day to say otherwise, what happened is what was to be expected.
fn expected(episode: &Episode, errors: &Totals) -> f64 {
    match episode.quiet_days().count() {
        0 => errors.within(episode.minutes()).unwrap_or(0) as f64,
        days => episode.quiet_days().filter_map(|it| errors.within(it)).sum::<u64>() as f64 / days as f64,
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::Departure,
        super::cases::*,
        Comparison,
        Doubt::*,
        ErrorCounts, Sources,
        Verdict::{self, *},
    };

    /// Spread over two weeks, each at another time of day.
    fn scattered(count: usize, offset: usize) -> Vec<usize> {
        (0..count).map(|index| index % 14 * DAY + 100 + 41 * index + offset).collect()
    }

    fn spikes(minutes: &[usize]) -> impl Fn(usize) -> usize {
        move |minute| if minutes.contains(&minute) { 10 } else { 0 }
    }

    fn verdicts(departures: &[Vec<Departure>], errors: impl Fn(usize) -> usize) -> Vec<Verdict> {
        let sources = Sources::new(departures.concat(), days(14));
        let findings = Comparison::new(&sources, days(14), 1).judge(&counts(days(14), errors));
        findings.iter().map(|it| it.verdict).collect()
    }

    #[test]
    fn errors_at_each_departure_follow_and_are_counted_beside_what_other_days_hold() {
        let minutes = scattered(20, 0);
        let sources = Sources::new(leaving("web", &minutes), days(14));
        let errors = counts(days(14), |minute| 1 + spikes(&minutes)(minute));
        let it = Comparison::new(&sources, days(14), 100).judge(&errors).remove(0);
        assert_eq!((it.verdict, it.departures, it.errors_near, it.errors_expected), (Follows, 20, 280, 80.0));
    }

    #[test]
    fn neither_the_clock_nor_the_week_nor_a_bad_day_convicts() {
        let on_weekdays =
            Vec::from_iter((0..30).map(|index| (index % 5 + index % 2 * 7) * DAY + 30 * (index + 1)));
        let on_one_day = Vec::from_iter((1..30).map(|index| DAY + 30 * index));
        let cases: [(_, Errors); 4] = [
            (&on_weekdays, |minute| usize::from(minute % 30 == 0)),
            (&on_weekdays, |minute| usize::from(minute % 30 == 0 && minute / DAY % 7 < 5)),
            (&on_one_day, |minute| if minute / DAY == 1 { 500 } else { 0 }),
            (&on_one_day, |_| 0),
        ];
        for (minutes, errors) in cases {
            assert_eq!(verdicts(&[leaving("web", minutes)], errors), [Unrelated]);
        }
    }

    #[test]
    fn one_outage_during_a_burst_convicts_nobody() {
        let minutes = [scattered(12, 0), Vec::from_iter(3000..3040)].concat();
        let outage = |minute| if (3000..3040).contains(&minute) { 100_000 } else { 0 };
        assert_eq!(verdicts(&[leaving("web", &minutes)], outage), [Unrelated]);
    }

    #[test]
    fn a_source_that_often_leaves_with_the_guilty_one_is_not_named() {
        let guilty = scattered(24, 0);
        let innocent = [&guilty[..12], &scattered(12, 20)].concat();
        let both = [leaving("guilty", &guilty), leaving("innocent", &innocent)];
        assert_eq!(verdicts(&both, spikes(&guilty)), [Follows, Unrelated]);
        let twins = [leaving("a", &guilty), leaving("bb", &guilty)];
        assert_eq!(verdicts(&twins, spikes(&guilty)), [CannotTell(SharedMinutes); 2]);
    }

    #[test]
    fn says_why_it_cannot_tell() {
        for (minutes, doubt) in [
            (scattered(3, 0), TooFewDepartures),
            (Vec::from_iter((0..14).map(|day| day * DAY + 600)), TooManyDepartures),
            (Vec::from_iter((0..14 * DAY).step_by(3)), TooManyDepartures),
        ] {
            let errors = |minute| usize::from(minutes.binary_search(&minute).is_ok());
            assert_eq!(verdicts(&[leaving("web", &minutes)], errors), [CannotTell(doubt)]);
        }
        let minutes = Vec::from_iter((1..30).map(|index| 30 * index));
        for (errors, doubt) in
            [(counts(days(1), spikes(&minutes)), TooFewDays), (ErrorCounts::new(days(1)), NoTraffic)]
        {
            let sources = Sources::new(leaving("web", &minutes), days(1));
            assert_eq!(Comparison::new(&sources, days(1), 1).judge(&errors)[0].verdict, CannotTell(doubt));
        }
    }

    #[test]
    fn the_more_load_balancers_the_more_it_takes_to_convict() {
        let minutes = scattered(4, 0);
        let (sources, errors) =
            (Sources::new(leaving("web", &minutes), days(14)), counts(days(14), spikes(&minutes)));
        let among = |balancers| Comparison::new(&sources, days(14), balancers).judge(&errors)[0].verdict;
        assert_eq!([1, 1000].map(among), [Follows, CannotTell(TooFewDepartures)]);
    }

    #[test]
    fn errors_follow_a_drain_that_ends_up_to_six_minutes_before_the_termination() {
        for (before, expected) in [(2, Follows), (6, Follows), (7, Unrelated)] {
            let departures = leaving("web", &scattered(20, before));
            assert_eq!(verdicts(&[departures], spikes(&scattered(20, 0))), [expected], "{before}");
        }
    }

    #[test]
    fn departures_while_there_was_no_traffic_clear_nobody() {
        let minutes = scattered(20, 0);
        let sources = Sources::new(leaving("web", &minutes), days(14));
        for (with_traffic, expected) in [(9, CannotTell(NoTraffic)), (10, Unrelated)] {
            let mut counts = ErrorCounts::new(days(14));
            minutes[..with_traffic].iter().for_each(|minute| counts.add_traffic(at(minute - 5), 10, 1.0));
            assert_eq!(Comparison::new(&sources, days(14), 1).judge(&counts)[0].verdict, expected);
        }
    }
}
