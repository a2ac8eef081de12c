//! How likely the errors near departures are by chance.
//!
//! An episode scores up to ten points, by how its errors rank among the hour around it. That takes out whatever
//! changes slowly, such as a busy day, and lets no single outage outweigh the rest. Chance is then a draw, for
//! each episode, from the scores of the same minutes on all like days. That takes out whatever follows the clock.

use std::{cell::OnceCell, ops::Range};

use super::{balancer::Totals, episodes::Episode};

const MOST_POINTS: usize = 10;
/// An episode is ranked among this many runs of its length on either side, each a minute after the last.
const NEIGHBOURS: usize = 30;
/// A total that is less likely than this is dropped, which keeps the work in step with the square root of a long sum.
const NEGLIGIBLE: f64 = 1e-15;
/// A bell curve has this much beyond [`BELL_DEVIATIONS`].
const BELL_TAIL: f64 = 0.1;
const BELL_DEVIATIONS: f64 = 1.28;
/// Shevtsova's constant for the Berry-Esseen inequality, which bounds how far a sum is from a bell curve.
const BERRY_ESSEEN: f64 = 0.56;

/// The probability that chance would score as much as some episodes did, or more.
///
/// Working it out takes longer than in step with their number, so that is done only if two bounds leave the answer open.
pub(super) struct Chance {
    scored: usize,
    /// For each episode, the scores that chance draws one of.
    draws: Vec<Vec<usize>>,
    exact: OnceCell<f64>,
}

impl Chance {
    pub(super) fn new<'a>(episodes: impl IntoIterator<Item = &'a Episode>, errors: &Totals) -> Self {
        let (mut scored, mut draws) = (0, Vec::new());
        for episode in episodes {
            let own = points(episode.minutes(), errors);
            scored += own;
            draws.push(episode.other_days().map(|day| points(day, errors)).chain([own]).collect());
        }
        Self { scored, draws, exact: OnceCell::new() }
    }

    pub(super) fn is_at_most(&self, probability: f64) -> bool {
        let (least, most) = self.bounds();
        most <= probability || (least <= probability && self.exact() <= probability)
    }

    /// From below by Berry-Esseen, and from above by Bernstein's inequality.
    fn bounds(&self) -> (f64, f64) {
        let (mut excess, mut variance, mut third_moment) = (self.scored as f64, 0.0, 0.0);
        for scores in &self.draws {
            let count = scores.len() as f64;
            let mean = scores.iter().sum::<usize>() as f64 / count;
            excess -= mean;
            for distance in scores.iter().map(|score| (*score as f64 - mean).abs()) {
                variance += distance.powi(2) / count;
                third_moment += distance.powi(3) / count;
            }
        }
        if variance == 0.0 {
            return (1.0, 1.0);
        }
        if excess <= BELL_DEVIATIONS * variance.sqrt() {
            return (BELL_TAIL - BERRY_ESSEEN * third_moment / variance.powf(1.5), 1.0);
        }
        (0.0, (-excess.powi(2) / (2.0 * (variance + MOST_POINTS as f64 * excess / 3.0))).exp())
    }

    fn exact(&self) -> f64 {
        *self.exact.get_or_init(|| {
            let mut sum = Sum::new();
            for scores in &self.draws {
                sum.add_one_of(scores);
            }
            sum.at_least(self.scored)
        })
    }
}

/// A tie counts half, so minutes like all their neighbours score five, be they all zero or all high.
fn points(minutes: Range<usize>, errors: &Totals) -> usize {
    let (own, length) = (errors.within(minutes.clone()), minutes.len());
    let (mut halves, mut count) = (0, 0);
    for gap in 0..NEIGHBOURS {
        for start in [minutes.start.checked_sub(length + gap), Some(minutes.end + gap)] {
            if let other @ Some(_) = start.and_then(|start| errors.within(start..start + length)) {
                halves += usize::from(own > other) + usize::from(own >= other);
                count += 1;
            }
        }
    }
    (MOST_POINTS * halves + count).checked_div(2 * count).unwrap_or(MOST_POINTS / 2)
}

/// The exact distribution of a sum of draws. A bell curve would convict where errors are rare.
struct Sum {
    least: usize,
    /// Of `least`, `least + 1` and so on.
    probabilities: Vec<f64>,
}

impl Sum {
    fn new() -> Self {
        Self { least: 0, probabilities: vec![1.0] }
    }

    fn add_one_of(&mut self, scores: &[usize]) {
        let mut next = vec![0.0; self.probabilities.len() + MOST_POINTS];
        for points in 0..=MOST_POINTS {
            let share = scores.iter().filter(|it| **it == points).count() as f64 / scores.len() as f64;
            if share > 0.0 {
                next[points..].iter_mut().zip(&self.probabilities).for_each(|(sum, it)| *sum += it * share);
            }
        }
        let matters = |probability: &f64| *probability > NEGLIGIBLE;
        let (first, last) = (next.iter().position(matters).unwrap_or(0), next.iter().rposition(matters));
        self.least += first;
        self.probabilities = next[first..=last.unwrap_or(0)].to_vec();
    }

    fn at_least(&self, total: usize) -> f64 {
        self.probabilities.iter().skip(total.saturating_sub(self.least)).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::{super::cases::*, *};

    #[test]
    fn sums_draws_as_dice_do() {
        let mut dice = Sum::new();
        (0..2).for_each(|_| dice.add_one_of(&[1, 2, 3, 4, 5, 6]));
        let ways = [0, 2, 7, 12, 13].map(|total| (dice.at_least(total) * 36.0).round());
        assert_eq!(ways, [36.0, 36.0, 21.0, 1.0, 0.0]);
    }

    #[test]
    fn scores_by_rank_in_the_hour_around_whatever_the_level() {
        let cases: [(Errors, usize); 5] = [
            (|_| 0, 5),
            (|minute| minute, 5),
            (|minute| usize::from(minute == 101), 10),
            (|minute| if minute == 101 { 1_000_000 } else { 50 }, 10),
            (|minute| if minute == 101 { 0 } else { 50 }, 0),
        ];
        for (errors, expected) in cases {
            assert_eq!(points(100..104, &counts(days(1), errors).totals()), expected);
        }
    }

    #[test]
    fn the_bounds_hold_and_decide_most_long_sums() {
        let (dice, rare, skewed) =
            (vec![0, 2, 4, 6, 8, 10], vec![5, 5, 5, 5, 5, 5, 5, 10], vec![0, 0, 0, 1, 10]);
        for scores in [dice, rare, skewed] {
            for count in [4, 30, 300] {
                let (draws, mut sum) = (vec![scores.clone(); count], Sum::new());
                draws.iter().for_each(|scores| sum.add_one_of(scores));
                for scored in (0..=MOST_POINTS * count).step_by(count.div_ceil(20)) {
                    let (least, most) =
                        Chance { scored, draws: draws.clone(), exact: OnceCell::new() }.bounds();
                    let exact = sum.at_least(scored);
                    assert!(
                        least <= exact + 1e-9 && exact <= most + 1e-9,
                        "{scored} of {count} x {scores:?}"
                    );
                    assert!(count < 300 || (1e-12..0.2).contains(&exact) || least > 0.02 || most < 1e-4);
                }
            }
        }
    }
}
