//! The instance's Node: finding it, watching it, and our marks on it.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::Journal;
use crate::{
    drain::{
        inventory::Nodes,
        model::{Action, Blocker, Failure, NodeView, Recurring, Timing},
        rules::deadline::patience,
    },
    marks::{Mark, Purpose},
};

#[derive(Debug, Default)]
enum State {
    /// Not looked up yet, or the cluster does not answer. This is not "no such Node".
    #[default]
    Unknown,
    Absent,
    Named(String),
    /// Without its pods, which [`super::Pods`] has.
    Seen(Box<NodeView>),
}

#[derive(Debug, Default)]
pub(crate) struct WatchedNode {
    state: State,
    inspection: Recurring,
    /// A view from before this time is outdated.
    changed_at: Timestamp,
    /// Since when each mark has been wanted.
    wanted: BTreeMap<Mark, Timestamp>,
    /// Since when we have wanted to evict.
    evicting: Option<Timestamp>,
    patch: Recurring,
}

impl WatchedNode {
    pub fn is_absent(&self) -> bool {
        matches!(self.state, State::Absent)
    }

    pub fn is_unknown(&self) -> bool {
        matches!(self.state, State::Unknown)
    }

    pub fn view(&self) -> Option<&NodeView> {
        if let State::Seen(view) = &self.state { Some(view) } else { None }
    }

    pub fn inspection(&self) -> &Recurring {
        &self.inspection
    }

    /// Whether the view is from after our latest change.
    pub fn is_current(&self) -> bool {
        self.view().is_some() && self.inspection.since(self.changed_at) && !self.patch.is_busy()
    }

    pub fn outdate(&mut self, since: Timestamp) {
        self.changed_at = self.changed_at.max(since);
    }

    /// It is found by its provider id, in a listing from `joined` or later. Having none is normal.
    pub fn locate(&mut self, nodes: &Nodes, joined: Timestamp, journal: &mut Journal) {
        match (&self.state, nodes.name(journal.instance())) {
            _ if !nodes.has_cluster() => self.state = State::Absent,
            (State::Unknown | State::Absent, Some(name)) => {
                journal.edit().node = Some(name.to_owned());
                self.state = State::Named(name.to_owned());
            }
            (State::Unknown, None) if nodes.listing().since(joined) => self.state = State::Absent,
            _ => {}
        }
    }

    pub fn want(&mut self, mark: Mark, now: Timestamp) {
        self.wanted.entry(mark).or_insert(now);
    }

    pub fn wanted_since(&self, mark: Mark) -> Option<Timestamp> {
        self.wanted.get(&mark).copied()
    }

    pub fn has(&self, mark: Mark) -> bool {
        self.view().is_some_and(|view| view.node.has(mark))
    }

    /// Whether the steps that follow a mark may go on: it shows, or our patience with the cluster has run out.
    pub fn is_past(&self, mark: Mark, journal: &Journal, now: Timestamp) -> bool {
        let patience = journal.times().patience(patience::CLUSTER);
        self.is_absent()
            || self.wanted_since(mark).is_some_and(|since| self.has(mark) || now >= since + patience)
    }

    /// Has the Node say that we are evicting, if the gate needs that. Says whether evictions may go on.
    pub fn announce_evictions(&mut self, journal: &Journal, now: Timestamp) -> bool {
        let since = *self.evicting.get_or_insert(now);
        let unannounced = self.purpose(journal).is_evicting() && self.has_other_purpose(journal);
        self.is_past(Mark::Cordon, journal, now)
            && (!unannounced || now >= since + journal.times().patience(patience::CLUSTER))
    }

    fn purpose(&self, journal: &Journal) -> Purpose {
        let purpose = journal.policy().purpose;
        if self.evicting.is_some() { purpose.evicting() } else { purpose }
    }

    fn has_other_purpose(&self, journal: &Journal) -> bool {
        let (Some(view), purpose) = (self.view(), self.purpose(journal)) else { return false };
        let unlisted = purpose.is_evicting() && !view.node.has_foreign_marks();
        // A hold leaves the marks of anything else as they are.
        journal.policy().empties_the_node()
            && view.node.marks().map_or(unlisted, |ours| ours.purpose() != purpose)
    }

    fn missing(&self) -> impl Iterator<Item = Mark> {
        self.wanted.keys().copied().filter(|mark| self.view().is_some() && !self.has(*mark))
    }

    pub fn lacks_a_mark(&self) -> bool {
        self.missing().next().is_some()
    }

    /// Whether each mark is on, or has been refused for as long as our patience lasts.
    pub fn is_marked_as_far_as_it_can_be(&self, journal: &Journal, now: Timestamp) -> bool {
        let refused = |mark| self.patch.failure().is_some() && self.is_past(mark, journal, now);
        self.is_absent() || (self.view().is_some() && self.missing().all(refused))
    }

    pub fn mark(
        &mut self,
        journal: &Journal,
        afford: impl FnOnce() -> bool,
        now: Timestamp,
    ) -> Option<Action> {
        let mut marks: Vec<Mark> = self.missing().collect();
        // An outdated view would only have us make the same change again.
        let due = self.is_current()
            && self.patch.is_free(now)
            && (!marks.is_empty() || self.has_other_purpose(journal));
        let node = Box::new(self.view().filter(|_| due && afford())?.node.clone());
        if self.patch.failure().is_some() && !marks.is_empty() {
            // A policy may refuse just one of them.
            marks = vec![marks[self.patch.failures() as usize % marks.len()]];
        }
        self.patch.start(true, now);
        Some(Action::Mark {
            instance: journal.instance().clone(),
            node,
            marks,
            purpose: self.purpose(journal),
        })
    }

    pub fn take_patch(&mut self, result: Result<(), Failure>, timing: Timing) {
        self.patch.finish(result, timing);
        self.outdate(timing.now);
    }

    /// `stale`: the departure could do with a new view, even if we have changed nothing.
    pub fn inspect(
        &mut self,
        journal: &Journal,
        stale: bool,
        afford: impl FnOnce() -> bool,
        now: Timestamp,
    ) -> Option<Action> {
        let node = match &self.state {
            State::Named(name) => name,
            State::Seen(view) => &view.node.name,
            State::Unknown | State::Absent => return None,
        };
        let due = !self.patch.is_busy() && self.inspection.is_free(now) && (stale || !self.is_current());
        self.inspection
            .start(due && afford(), now)
            .then(|| Action::Inspect { instance: journal.instance().clone(), node: node.clone() })
    }

    /// `None` if the inspection failed. Otherwise the view, if the Node is still the instance's.
    pub fn take_view(
        &mut self,
        result: Result<Option<Box<NodeView>>, Failure>,
        journal: &Journal,
        timing: Timing,
    ) -> Option<Option<&mut NodeView>> {
        let view = self.inspection.finish(result, timing)?;
        let view = view.filter(|view| view.node.instance.as_ref() == Some(journal.instance()));
        self.state = view.map_or(State::Unknown, State::Seen);
        Some(if let State::Seen(view) = &mut self.state { Some(view) } else { None })
    }

    pub fn blockers<'a>(&'a self, nodes: &'a Nodes) -> Vec<Blocker<'a>> {
        let failure = self.inspection.failure();
        match self.state {
            State::Absent => Vec::new(),
            State::Unknown => vec![Blocker::Cluster(nodes.listing().failure())],
            State::Named(_) => vec![Blocker::Cluster(failure)],
            State::Seen(_) => (failure.map(|it| Blocker::Cluster(Some(it))).into_iter())
                .chain(self.missing().map(|mark| Blocker::Unmarked { mark, failure: self.patch.failure() }))
                .collect(),
        }
    }
}
