//! Which instances are Nodes, and how many of those are excluded from load balancers.

use std::collections::BTreeSet;

use jiff::Timestamp;

use crate::{
    drain::model::{Failure, NodeIndex, Recurring, Timing},
    ids::InstanceId,
};

#[derive(Debug)]
pub(crate) struct Nodes {
    /// One is named, and EKS has not said that it is gone.
    has_cluster: bool,
    listing: Recurring,
    index: NodeIndex,
    /// Those that we have resolved to label, which a listing may not show yet.
    labelled: BTreeSet<InstanceId>,
}

impl Nodes {
    pub fn new(has_cluster: bool) -> Self {
        Self {
            has_cluster,
            listing: Recurring::default(),
            index: NodeIndex::default(),
            labelled: BTreeSet::new(),
        }
    }

    pub fn has_cluster(&self) -> bool {
        self.has_cluster
    }

    pub fn listing(&self) -> &Recurring {
        &self.listing
    }

    pub fn name(&self, instance: &InstanceId) -> Option<&str> {
        self.index.name(instance)
    }

    /// How many Nodes would be excluded with this one, of how many, by a listing from `since` or later.
    pub fn census(&self, with: &InstanceId, since: Timestamp) -> Option<(usize, usize)> {
        let excluded = self.index.excluded();
        // It costs nothing to label a Node that is labelled.
        let count = match excluded.contains(with) || self.labelled.contains(with) {
            true => 0,
            false => excluded.union(&self.labelled).count() + 1,
        };
        self.listing.since(since).then_some((count, self.index.len()))
    }

    pub fn note_label(&mut self, instance: &InstanceId) {
        self.labelled.insert(instance.clone());
    }

    /// The Node of that name is gone, or another instance's.
    pub fn forget(&mut self, instance: &InstanceId) {
        self.index.remove(instance);
    }

    pub fn begin(&mut self, now: Timestamp) {
        self.listing.start(true, now);
    }

    pub fn take(&mut self, result: Result<Option<NodeIndex>, Failure>, timing: Timing) {
        match self.listing.finish(result, timing) {
            Some(Some(index)) => self.index = index,
            Some(None) => self.has_cluster = false,
            None => {}
        }
    }
}
