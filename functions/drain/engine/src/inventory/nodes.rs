//! Which instances are Nodes, and how many of those are excluded from load balancers.

use std::collections::BTreeMap;

use jiff::Timestamp;
use offramp_model::{drain::NodeIndex, ids::InstanceId};

use crate::{
    action::Failure,
    recurring::{Recurring, Timing},
};

#[derive(Debug, Default)]
pub(crate) struct Nodes {
    /// One is named, and EKS has not said that it is gone.
    has_cluster: bool,
    listing: Recurring,
    index: NodeIndex,
    /// Those that we have resolved to label, which a listing may not show yet, and when each was last on the board.
    labelled: BTreeMap<InstanceId, Timestamp>,
}

impl Nodes {
    pub(crate) fn new(has_cluster: bool) -> Self {
        Self { has_cluster, ..Self::default() }
    }

    pub(crate) fn has_cluster(&self) -> bool {
        self.has_cluster
    }

    pub(crate) fn listing(&self) -> &Recurring {
        &self.listing
    }

    pub(crate) fn name(&self, instance: &InstanceId) -> Option<&str> {
        self.index.name(instance)
    }

    /// Those that a label or a taint has taken out of service.
    pub(crate) fn excluded(&self) -> impl Iterator<Item = &InstanceId> {
        self.index.excluded().chain(self.labelled.keys())
    }

    /// How many Nodes would be excluded with this one, of how many, by a listing from `since` or later.
    pub(crate) fn census(&self, with: &InstanceId, since: Timestamp) -> Option<(usize, usize)> {
        if !self.listing.succeeded_since(since) {
            return None;
        }
        Some(self.index.census(with, self.labelled.keys()))
    }

    /// Those that are Ready, with no sign that anybody is draining them.
    pub(crate) fn open(&self) -> impl Iterator<Item = &InstanceId> {
        self.index.open()
    }

    pub(crate) fn is_ready(&self, instance: &InstanceId) -> bool {
        self.index.is_ready(instance)
    }

    pub(crate) fn zone(&self, instance: &InstanceId) -> Option<&str> {
        self.index.zone(instance)
    }

    pub(crate) fn created(&self, instance: &InstanceId) -> Option<Timestamp> {
        self.index.created(instance)
    }

    /// The Nodes whose label of ours has outlived its sign, and that no departure here is about to see to.
    pub(crate) fn stale(&self) -> impl Iterator<Item = (&InstanceId, &String)> {
        self.index.stale().iter().filter(|(instance, _)| !self.labelled.contains_key(instance))
    }

    pub(crate) fn note_unmarked(&mut self, instance: &InstanceId) {
        self.index.forget_stale(instance);
    }

    pub(crate) fn note_label(&mut self, instance: &InstanceId, now: Timestamp) {
        self.labelled.insert(instance.clone(), now);
    }

    /// The Node of that name is gone, or another instance's.
    pub(crate) fn forget(&mut self, instance: &InstanceId) {
        self.index.remove(instance);
    }

    pub(crate) fn start(&mut self) {
        self.listing.start();
    }

    pub(crate) fn take(&mut self, result: Result<Option<NodeIndex>, Failure>, timing: Timing) {
        match self.listing.finish(result, timing) {
            Some(Some(index)) => {
                self.index = index;
                // It shows what has become of the labels of departures that ended before it.
                self.labelled.retain(|_, last| *last >= timing.began);
            }
            Some(None) => self.has_cluster = false,
            None => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use offramp_model::node::Node;

    use super::*;
    use crate::{
        cases::{at, instance},
        departure::fixture::timing,
    };

    #[test]
    fn a_label_that_we_resolved_on_counts_until_a_later_listing_shows_what_became_of_it() {
        let (mut nodes, mut index) = (Nodes::new(true), NodeIndex::default());
        (1..=4)
            .for_each(|it| index.add(Node { instance: Some(instance(it)), ready: true, ..Node::default() }));
        nodes.note_label(&instance(1), at(10));
        let counts = [10, 11].map(|second| {
            nodes.take(Ok(Some(index.clone())), timing(second));
            nodes.census(&instance(2), at(0))
        });
        assert_eq!((counts, nodes.census(&instance(2), at(12))), ([Some((2, 4)), Some((1, 4))], None));
    }
}
