//! Errors and departures as lines of text, which need no colour.

use std::ops::Range;

use super::{Departure, ErrorCounts, Period};

const HEIGHT: usize = 4;
const EIGHTHS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// A period cut into columns.
#[derive(Debug, Clone, Copy)]
pub struct Chart {
    period: Period,
    columns: usize,
}

impl Chart {
    pub fn new(period: Period, most_columns: usize) -> Self {
        Self { period, columns: most_columns.clamp(1, period.minutes()) }
    }

    fn column(self, index: usize) -> Range<usize> {
        let edge = |index: usize| index * self.period.minutes() / self.columns;
        edge(index)..edge(index + 1)
    }

    /// The errors of the worst minute, and the rows from the top. A column shows its own worst minute, since a
    /// sum over hours would hide a departure's two.
    pub fn bars(self, errors: &ErrorCounts) -> (u64, [String; HEIGHT]) {
        let worst =
            |index| errors.by_minute()[self.column(index)].iter().max().map_or(0, |it| u64::from(*it));
        let peaks = Vec::from_iter((0..self.columns).map(worst));
        let top = peaks.iter().copied().max().unwrap_or(0);
        let cell = |row: usize, peak: u64| {
            let eighths = (peak * 8 * HEIGHT as u64).div_ceil(top.max(1)) as usize;
            EIGHTHS[eighths.saturating_sub(8 * (HEIGHT - 1 - row)).min(8)]
        };
        (top, std::array::from_fn(|row| peaks.iter().map(|peak| cell(row, *peak)).collect()))
    }

    /// A mark under each column in which any of them left.
    pub fn marks(self, departures: &[Departure]) -> String {
        let minutes = Vec::from_iter(departures.iter().filter_map(|it| it.minutes(self.period).last()));
        let has_one = |column: Range<usize>| minutes.iter().any(|minute| column.contains(minute));
        (0..self.columns).map(|index| if has_one(self.column(index)) { '^' } else { ' ' }).collect()
    }

    /// The period's two ends.
    pub fn axis(self) -> String {
        let [start, end] =
            [self.period.start(), self.period.end()].map(|it| it.strftime("%b %-d %H:%M").to_string());
        format!("{start} {:>1$}", format!("{end} UTC"), self.columns.saturating_sub(start.len() + 1))
    }
}

#[cfg(test)]
mod tests {
    use super::{super::cases::*, *};

    #[test]
    fn a_spike_stands_over_its_departure_and_one_error_still_shows() {
        let chart = Chart::new(days(1), 4);
        let errors = counts(days(1), |minute| {
            [(0, 1), (800, 1000), (1439, 500)].iter().filter(|it| it.0 == minute).map(|it| it.1).sum()
        });
        assert_eq!(chart.bars(&errors), (1000, ["  █ ", "  █ ", "  ██", "▁ ██"].map(String::from)));
        assert_eq!(chart.marks(&leaving("web", &[800])), "  ^ ");
        assert_eq!(Chart::new(days(1), 32).axis(), "Nov 16 00:00    Nov 17 00:00 UTC");
    }
}
