//! The minutes near a source's departures, and the minutes that they are compared with.

use std::ops::Range;

use super::{Departure, Period, period::DAY};

/// Where, around the moment that AWS remembers, a departure's errors are looked for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Look {
    /// From the minute before, as whoever drains a node stops its pods first, to two after, by when a health check
    /// has found that a target is dead.
    AtTheEnd,
    /// The five minutes before those. EKS waits a minute after its drain, a spot handler evicts at the warning, and
    /// a slow pod holds up the termination long after the others have stopped.
    Earlier,
}

impl Look {
    pub(super) const BOTH: [Self; 2] = [Self::AtTheEnd, Self::Earlier];

    fn minutes(self, departure: usize, period: Period) -> Range<usize> {
        match self {
            Self::AtTheEnd => departure.saturating_sub(1)..period.minutes().min(departure + 3),
            Self::Earlier => departure.saturating_sub(6)..departure.saturating_sub(1),
        }
    }
}

/// For each minute of the period, whether it is near a departure.
#[derive(Debug, Clone)]
pub(super) struct Near(Vec<bool>);

impl Near {
    pub(super) fn new(departures: &[Departure], look: Look, period: Period) -> Self {
        let mut near = vec![false; period.minutes()];
        for minute in departures.iter().flat_map(|departure| departure.minutes(period)) {
            near[look.minutes(minute, period)].fill(true);
        }
        Self(near)
    }

    /// The minutes of any of these.
    pub(super) fn of_episodes<'a>(episodes: impl IntoIterator<Item = &'a Episode>, period: Period) -> Self {
        let mut near = vec![false; period.minutes()];
        for episode in episodes {
            near[episode.minutes()].fill(true);
        }
        Self(near)
    }

    fn touches(&self, minutes: &Range<usize>) -> bool {
        self.0[minutes.clone()].contains(&true)
    }

    pub(super) fn episodes(&self, period: Period) -> Vec<Episode> {
        let mut end = 0;
        let runs = self.0.chunk_by(|a, b| a == b).filter_map(|run| {
            end += run.len();
            run[0].then_some(end - run.len()..end)
        });
        runs.map(|minutes| Episode::new(minutes, self, period)).collect()
    }
}

/// A run of minutes near departures. A burst is one episode, since one coincidence would explain all of it.
#[derive(Debug, Clone)]
pub(super) struct Episode {
    minutes: Range<usize>,
    /// The same minutes on the other weekdays, or the other days of a weekend. Each says whether it is quiet:
    /// near none of this source's departures.
    other_days: Vec<(Range<usize>, bool)>,
}

impl Episode {
    fn new(minutes: Range<usize>, near: &Near, period: Period) -> Self {
        let other_days = (minutes.start % DAY..=period.minutes() - minutes.len())
            .step_by(DAY)
            .filter(|start| *start != minutes.start)
            .filter(|start| period.is_weekend(*start) == period.is_weekend(minutes.start))
            .map(|start| start..start + minutes.len())
            .map(|day| (day.clone(), !near.touches(&day)))
            .collect();
        Self { minutes, other_days }
    }

    pub(super) fn minutes(&self) -> Range<usize> {
        self.minutes.clone()
    }

    pub(super) fn other_days(&self) -> impl Iterator<Item = Range<usize>> {
        self.other_days.iter().map(|(minutes, _)| minutes.clone())
    }

    pub(super) fn quiet_days(&self) -> impl Iterator<Item = Range<usize>> {
        self.other_days.iter().filter(|(_, is_quiet)| *is_quiet).map(|(minutes, _)| minutes.clone())
    }

    /// Whether most other days have departures then too, so that they cannot show what happens without any.
    pub(super) fn is_crowded(&self) -> bool {
        self.minutes.len() >= DAY || 2 * self.quiet_days().count() < self.other_days.len()
    }

    pub(super) fn is_comparable(&self) -> bool {
        !self.other_days.is_empty() && !self.is_crowded()
    }

    /// What is left of it where no rival's departure is near.
    pub(super) fn apart_from(&self, rivals: &Near) -> Option<Self> {
        let other_days = self.other_days.iter().filter(|(day, _)| !rivals.touches(day)).cloned().collect();
        (!rivals.touches(&self.minutes)).then(|| Self { minutes: self.minutes(), other_days })
    }
}

#[cfg(test)]
mod tests {
    use super::{super::cases::*, Episode, Look, Near};

    fn episodes(minutes: &[usize]) -> Vec<Episode> {
        Near::new(&leaving("web", minutes), Look::AtTheEnd, days(14)).episodes(days(14))
    }

    #[test]
    fn a_burst_is_one_episode_and_none_leaves_the_period() {
        let found = episodes(&[0, 100, 102, 106, 200, 14 * DAY - 1]);
        let minutes = Vec::from_iter(found.iter().map(Episode::minutes));
        assert_eq!(minutes, [0..3, 99..109, 199..203, 14 * DAY - 2..14 * DAY]);
    }

    #[test]
    fn compares_a_weekday_with_weekdays_and_a_weekend_with_weekends() {
        let found = episodes(&[DAY + 100, 5 * DAY + 100]);
        let days = |it: &Episode| Vec::from_iter(it.other_days().map(|minutes| minutes.start / DAY));
        assert_eq!((days(&found[0]), days(&found[1])), (vec![0, 2, 3, 4, 7, 8, 9, 10, 11], vec![6, 12, 13]));
    }
}
