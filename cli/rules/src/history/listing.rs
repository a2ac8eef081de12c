//! The drains to print. Of the others it keeps only a count, so its memory follows what is printed.

use std::collections::BTreeMap;

use jiff::Timestamp;
use offramp_model::drain::State;

use super::Summary;

#[derive(Debug)]
pub struct Listing {
    most_past: usize,
    running: BTreeMap<Key, Summary>,
    past: BTreeMap<Key, Summary>,
    /// In the order of [`State::ALL`].
    counts: [usize; State::ALL.len()],
}

/// When it started, and a number that tells apart those of one instant.
type Key = (Timestamp, usize);

impl Listing {
    /// It keeps every drain that is running, and the newest `most_past` of the others.
    pub fn new(most_past: usize) -> Self {
        Self { most_past, running: BTreeMap::new(), past: BTreeMap::new(), counts: Default::default() }
    }

    pub fn add(&mut self, drain: Summary) {
        let key = (drain.started, self.total());
        let counts = State::ALL.iter().zip(&mut self.counts);
        counts.filter(|(state, _)| **state == drain.state).for_each(|(_, count)| *count += 1);
        let kept = if drain.state == State::Running { &mut self.running } else { &mut self.past };
        kept.insert(key, drain);
        if self.past.len() > self.most_past {
            self.past.pop_first();
        }
    }

    /// Newest first.
    pub fn running(&self) -> impl ExactSizeIterator<Item = &Summary> {
        self.running.values().rev()
    }

    /// Newest first.
    pub fn past(&self) -> impl ExactSizeIterator<Item = &Summary> {
        self.past.values().rev()
    }

    /// Newest first.
    pub fn all(&self) -> Vec<&Summary> {
        let mut all = Vec::from_iter(self.running().chain(self.past()));
        all.sort_by_key(|drain| std::cmp::Reverse(drain.started));
        all
    }

    /// Of all that were added, kept or not.
    pub fn total(&self) -> usize {
        self.counts.iter().sum()
    }

    pub fn left_out(&self) -> usize {
        self.total() - self.running.len() - self.past.len()
    }

    /// Each state that occurs, among all that were added.
    pub fn counts(&self) -> impl Iterator<Item = (State, usize)> {
        State::ALL.into_iter().zip(self.counts).filter(|(_, count)| *count > 0)
    }
}

#[cfg(test)]
mod tests {
    use offramp_model::drain::{ByHand, Reason};

    use super::*;
    use crate::cases::*;

    #[test]
    fn keeps_the_running_and_the_newest_and_counts_all() {
        let mut listing = Listing::new(2);
        let past =
            [(5, Reason::Finished), (1, Reason::Deadline), (5, Reason::Finished), (3, Reason::Finished)];
        for record in
            past.map(|(from, reason)| ended(from, 9, reason)).into_iter().chain([running(hook(), 0)])
        {
            listing.add(Summary::new(record, &ByHand::default(), at(10)));
        }
        assert_eq!(Vec::from_iter(listing.all().iter().map(|it| it.started)), [5, 5, 0].map(at));
        let counts = Vec::from_iter(listing.counts().map(|(state, count)| format!("{count} {state}")));
        assert_eq!((listing.left_out(), counts.join(", ").as_str()), (2, "3 clean, 1 forced, 1 running"));
    }
}
