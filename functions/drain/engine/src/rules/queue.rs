//! May this departure take that capacity now? One rule answers for every kind of pool.
//!
//! | Pool | What it counts | Its floor |
//! |---|---|---|
//! | A load balancer | The targets that serve | 1, or `--keep-healthy` |
//! | A zone of one that does not cross zones | The targets that serve there | 1 |
//! | A Service that others forward to | Its Ready pods | 1 |
//! | A PodDisruptionBudget | The disruptions that it allows | 0 |
//! | The cluster, for a label that can be taken back | The Nodes that would serve | Half |
//!
//! The rule promises that `Go` never takes a pool below its floor, given that every departure which went before is
//! counted. What the other answers lead to depends on the pool and on what began the departure.

use offramp_model::drain::{BalancerId, BudgetId};

/// Capacity that departures draw on.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pool {
    Balancer(BalancerId),
    /// As `namespace/name`.
    Service(String),
    Budget(BudgetId),
}

/// What a read showed of a pool.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stock {
    pub serving: usize,
    pub floor: usize,
    pub replacement_coming: bool,
}

impl Stock {
    /// Of a pool that must keep one.
    pub(crate) fn keeping_one(serving: usize, replacement_coming: bool) -> Self {
        Self { serving, floor: 1, replacement_coming }
    }
}

/// From the best answer to the worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Admit {
    Go,
    /// There is no room, and none is coming unless this departure's own pods are evicted.
    Short,
    AwaitReplacement,
    Unknown,
}

/// `taken_by_others` is what the stock still counts, and other departures have taken since or may take first.
pub(crate) fn admit(takes: usize, taken_by_others: usize, stock: Option<&Stock>) -> Admit {
    if takes == 0 {
        return Admit::Go;
    }
    let Some(stock) = stock else { return Admit::Unknown };
    if stock.serving >= stock.floor + taken_by_others + takes {
        Admit::Go
    } else if stock.replacement_coming {
        Admit::AwaitReplacement
    } else {
        Admit::Short
    }
}

#[cfg(test)]
mod tests {
    use super::{Admit::*, *};

    #[test]
    fn goes_only_if_the_floor_is_left_after_all_that_is_taken() {
        for (takes, taken, serving, floor, replacement_coming, expected) in [
            (1, 0, 2, 1, false, Go),
            (1, 1, 2, 1, false, Short),
            (1, 1, 2, 1, true, AwaitReplacement),
            (2, 0, 2, 1, false, Short),
            (2, 1, 8, 5, false, Go),
            (1, 0, 1, 0, false, Go),
            (0, 9, 0, 1, false, Go),
        ] {
            let stock = Stock { serving, floor, replacement_coming };
            assert_eq!(admit(takes, taken, Some(&stock)), expected, "{takes} and {taken} of {stock:?}");
        }
        assert_eq!([admit(1, 0, None), admit(0, 0, None)], [Unknown, Go]);
    }
}
