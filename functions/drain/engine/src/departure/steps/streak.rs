//! Since when something has held in every decision.

use jiff::Timestamp;

/// A decision that does not come as far as its step breaks it, so no earlier step has to.
#[derive(Debug, Default)]
pub(super) struct Streak {
    /// When it began, and the latest decision in which it held.
    running: Option<(Timestamp, u64)>,
}

impl Streak {
    /// Notes that it holds in this decision, and gives since when it has.
    pub(super) fn extend(&mut self, decision: u64, now: Timestamp) -> Timestamp {
        let since = match self.running {
            Some((since, latest)) if latest + 1 >= decision => since,
            _ => now,
        };
        self.running = Some((since, decision));
        since
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cases::at;

    #[test]
    fn begins_anew_after_a_decision_that_did_not_extend_it() {
        let mut streak = Streak::default();
        let since = [1, 2, 4, 5].map(|decision| streak.extend(decision.into(), at(decision * 10)));
        assert_eq!(since, [10, 10, 40, 40].map(at));
    }
}
