//! `--max-unavailable` and `--keep-healthy`.

use std::str::FromStr;

use offramp_model::settings::whole_number;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Amount {
    Count(u32),
    Percent(u32),
}

impl FromStr for Amount {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let amount = match text.trim().strip_suffix('%') {
            Some(number) => whole_number(number, 1).filter(|it| *it <= 100).map(Self::Percent),
            None => whole_number(text, 1).map(Self::Count),
        };
        amount.ok_or("expected a whole number from 1, or a whole percentage from 1% to 100%")
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Pace {
    max_unavailable: Option<Amount>,
    keep_healthy: Option<Amount>,
}

impl Pace {
    pub fn new(max_unavailable: Option<Amount>, keep_healthy: Option<Amount>) -> Self {
        Self { max_unavailable, keep_healthy }
    }

    pub fn is_set(self) -> bool {
        self != Self::default()
    }

    pub fn keeps_healthy(self) -> bool {
        self.keep_healthy.is_some()
    }

    /// Whether what it keeps depends on how many targets there were.
    pub fn keeps_a_share(self) -> bool {
        matches!(self.keep_healthy, Some(Amount::Percent(_)))
    }

    /// How many of a pool may be under way at once. Both roundings err towards keeping capacity.
    pub(super) fn at_once(self, pool: usize) -> usize {
        match self.max_unavailable {
            None => usize::MAX,
            Some(Amount::Count(count)) => count as usize,
            Some(Amount::Percent(percent)) => (pool * percent as usize / 100).max(1),
        }
    }

    /// How many healthy targets must stay in a load balancer that began with so many.
    pub(super) fn floor(self, at_the_start: usize) -> usize {
        match self.keep_healthy {
            None => 0,
            Some(Amount::Count(count)) => count as usize,
            Some(Amount::Percent(percent)) => (at_the_start * percent as usize).div_ceil(100),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_a_count_or_a_percentage_and_nothing_that_has_no_meaning() {
        for (text, amount) in
            [("2", Amount::Count(2)), (" 10 % ", Amount::Percent(10)), ("100%", Amount::Percent(100))]
        {
            assert_eq!(text.parse(), Ok(amount));
        }
        for bad in ["0", "0%", "-1", "-5%", "101%", "1.5", "0.5%", "half", "", "%", "5%%", "99999999999"] {
            assert!(bad.parse::<Amount>().is_err(), "{bad}");
        }
    }

    #[test]
    fn the_nodes_at_once_round_down_to_at_least_one_and_the_targets_kept_round_up() {
        for (amount, of, at_once, floor) in
            [("10%", 100, 10, 10), ("25%", 9, 2, 3), ("1%", 9, 1, 1), ("3", 2, 3, 3)]
        {
            let pace = Pace::new(amount.parse().ok(), amount.parse().ok());
            assert_eq!((pace.at_once(of), pace.floor(of)), (at_once, floor), "{amount} of {of}");
        }
    }
}
