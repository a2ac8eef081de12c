//! The instance's Node: finding it, watching it, and our marks on it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use offramp_model::{
    drain::NodeView,
    marks::{Mark, Why},
    node::{Pod, Sign},
};

use super::{Journal, Pods, Throttle};
use crate::{
    action::{Action, Failure},
    blocker::Blocker,
    inventory::Nodes,
    recurring::{Recurring, Timing},
    rules::{addresses::Host, deadline::patience},
};

/// A view reads the Node, and lists its pods.
const REQUESTS_IN_A_VIEW: u32 = 2;

pub(super) type Inspection = Result<Option<Box<NodeView>>, Failure>;

#[derive(Debug)]
pub(super) enum Viewed {
    Failed,
    /// The Node of that name is gone, or another instance's.
    Gone,
    Pods(Vec<Pod>),
}

#[derive(Debug, Default)]
enum State {
    /// Not looked up yet, or the cluster does not answer. This is not "no such Node".
    #[default]
    Unknown,
    Absent,
    /// The record has its name.
    Named,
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
    pub(crate) fn is_absent(&self) -> bool {
        matches!(self.state, State::Absent)
    }

    pub(crate) fn is_unknown(&self) -> bool {
        matches!(self.state, State::Unknown)
    }

    pub(crate) fn view(&self) -> Option<&NodeView> {
        match &self.state {
            State::Seen(view) => Some(view),
            _ => None,
        }
    }

    /// `None` while the cluster may yet say.
    pub(super) fn host<'a>(&self, pods: &'a Pods, is_patient: bool) -> Option<Host<'a>> {
        match self.state {
            State::Seen(_) => Some(Host::Node(pods.staying())),
            State::Absent => Some(Host::Plain),
            State::Unknown | State::Named if is_patient => None,
            State::Unknown | State::Named => Some(Host::Unknown),
        }
    }

    pub(crate) fn inspection(&self) -> &Recurring {
        &self.inspection
    }

    pub(super) fn was_seen_since(&self, time: Timestamp) -> bool {
        self.view().is_some() && self.inspection.succeeded_since(time)
    }

    /// Whether the view is from after our latest change.
    fn is_current(&self) -> bool {
        self.was_seen_since(self.changed_at) && !self.patch.is_busy()
    }

    pub(super) fn outdate(&mut self, since: Timestamp) {
        self.changed_at = self.changed_at.max(since);
    }

    /// It is found by its provider id, in a listing from this invocation. Having none is normal.
    pub(super) fn locate(&mut self, nodes: &Nodes, journal: &mut Journal) {
        if !nodes.has_cluster() {
            self.state = State::Absent;
            return;
        }
        match (&self.state, nodes.name(journal.instance())) {
            (State::Unknown | State::Absent, Some(name)) => {
                journal.name_node(name);
                self.state = State::Named;
            }
            (State::Unknown, None) if nodes.listing().succeeded_since(journal.joined()) => {
                self.state = State::Absent;
            }
            _ => {}
        }
    }

    /// Whether the other tool has taken its cordon or taint back.
    pub(super) fn has_lost(&self, sign: Sign) -> bool {
        match self.view() {
            Some(view) => view.sign().is_none(),
            None => self.is_absent() && !sign.is_final(),
        }
    }

    pub(super) fn is_dead(&self) -> bool {
        self.view().is_some_and(|view| !view.node.ready)
    }

    /// Whether a controller has had cause to take it out, other than our label.
    pub(super) fn is_taken_out(&self) -> bool {
        self.view().is_some_and(|view| view.node.is_taken_out())
    }

    pub(super) fn want(&mut self, mark: Mark, now: Timestamp) {
        self.wanted.entry(mark).or_insert(now);
    }

    pub(super) fn has(&self, mark: Mark) -> bool {
        self.view().is_some_and(|view| view.node.has(mark))
    }

    /// Whether the steps that follow a mark may go on: it shows, or our patience with the cluster has run out.
    pub(crate) fn is_past(&self, mark: Mark, journal: &Journal, now: Timestamp) -> bool {
        if self.is_absent() {
            return true;
        }
        let Some(since) = self.wanted.get(&mark) else { return false };
        self.has(mark) || now >= *since + journal.times().patience(patience::CLUSTER)
    }

    /// Has the Node say that we are evicting, if the gate needs that.
    pub(super) fn announce_evictions(&mut self, now: Timestamp) {
        self.evicting.get_or_insert(now);
    }

    pub(super) fn is_ready_for_evictions(&self, journal: &Journal, now: Timestamp) -> bool {
        let Some(since) = self.evicting else { return false };
        let is_unannounced = self.purpose(journal) == Why::ManualEvicting && self.has_other_purpose(journal);
        let is_overdue = now >= since + journal.times().patience(patience::CLUSTER);
        self.is_past(Mark::Cordon, journal, now) && (!is_unannounced || is_overdue)
    }

    /// Once a drain by hand has ended, the gate must guard its node again. The minute's run makes up for a failure.
    pub(super) fn end_evictions(&mut self, journal: &Journal) -> Option<Action> {
        if journal.is_working() || self.purpose(journal) != Why::ManualEvicting {
            return None;
        }
        self.evicting = None;
        self.patch_with(Vec::new(), journal)
    }

    fn purpose(&self, journal: &Journal) -> Why {
        let why = journal.policy().why;
        if self.evicting.is_some() { why.evicting() } else { why }
    }

    fn has_other_purpose(&self, journal: &Journal) -> bool {
        let Some(view) = self.view() else { return false };
        if !journal.policy().empties_the_node() {
            // A hold leaves the marks of anything else as they are.
            return false;
        }
        let purpose = self.purpose(journal);
        match view.node.marks() {
            Some(ours) => ours.why != purpose,
            None => purpose == Why::ManualEvicting && !view.node.has_foreign_marks(),
        }
    }

    fn missing(&self) -> Vec<Mark> {
        let Some(view) = self.view() else { return Vec::new() };
        self.wanted.keys().copied().filter(|mark| !view.node.has(*mark)).collect()
    }

    pub(super) fn lacks_a_mark(&self) -> bool {
        !self.missing().is_empty()
    }

    /// Whether each mark is on, or has been refused for as long as our patience lasts.
    pub(super) fn is_marked_as_far_as_it_can_be(&self, journal: &Journal, now: Timestamp) -> bool {
        let is_refused = |mark| self.patch.is_failing() && self.is_past(mark, journal, now);
        self.is_absent() || (self.view().is_some() && self.missing().into_iter().all(is_refused))
    }

    pub(super) fn mark(&mut self, journal: &Journal, throttle: &mut Throttle) -> Option<Action> {
        // An outdated view would only have us make the same change again.
        if !self.is_current() {
            return None;
        }
        let mut marks = self.missing();
        let lacks_taint = self.view()?.node.lacks_karpenters_taint(self.purpose(journal));
        if marks.is_empty() && !lacks_taint && !self.has_other_purpose(journal) {
            return None;
        }
        if self.patch.is_failing() && !marks.is_empty() {
            // A policy may refuse just one of them.
            marks = vec![marks[self.patch.failures() as usize % marks.len()]];
        }
        throttle.start(&mut self.patch, 1, journal.policy().urgency).ok()?;
        self.patch_with(marks, journal)
    }

    fn patch_with(&self, marks: Vec<Mark>, journal: &Journal) -> Option<Action> {
        let node = Box::new(self.view()?.node.clone());
        Some(Action::Mark { instance: journal.instance().clone(), node, marks, why: self.purpose(journal) })
    }

    pub(super) fn on_patch(&mut self, result: Result<(), Failure>, timing: Timing) {
        self.patch.finish(result, timing);
        self.outdate(timing.now);
    }

    /// `is_stale`: the departure could do with a new view, even if we have changed nothing.
    pub(super) fn inspect(
        &mut self,
        journal: &Journal,
        is_stale: bool,
        throttle: &mut Throttle,
    ) -> Option<Action> {
        let is_named = matches!(self.state, State::Named | State::Seen(_));
        if !is_named || self.patch.is_busy() || (self.is_current() && !is_stale) {
            return None;
        }
        let node = journal.record().node.clone()?;
        throttle.start(&mut self.inspection, REQUESTS_IN_A_VIEW, journal.policy().urgency).ok()?;
        Some(Action::Inspect { instance: journal.instance().clone(), node })
    }

    pub(super) fn on_view(&mut self, result: Inspection, journal: &Journal, timing: Timing) -> Viewed {
        match self.inspection.finish(result, timing) {
            None => Viewed::Failed,
            Some(Some(mut view)) if view.node.instance.as_ref() == Some(journal.instance()) => {
                let pods = std::mem::take(&mut view.pods);
                self.state = State::Seen(view);
                Viewed::Pods(pods)
            }
            Some(_) => {
                self.state = State::Unknown;
                Viewed::Gone
            }
        }
    }

    /// Why it cannot be seen.
    pub(super) fn failure<'a>(&'a self, nodes: &'a Nodes) -> Option<&'a Failure> {
        if self.is_unknown() { nodes.listing().failure() } else { self.inspection.failure() }
    }

    pub(super) fn unmarked(&self, mark: Mark) -> Blocker {
        Blocker::Unmarked { mark, failure: self.patch.failure().cloned() }
    }

    pub(super) fn blockers(&self, nodes: &Nodes) -> Vec<Blocker> {
        if self.is_absent() {
            return Vec::new();
        }
        let mut blockers = Vec::new();
        let failure = self.failure(nodes);
        if self.view().is_none() || failure.is_some() {
            blockers.push(Blocker::Cluster(failure.cloned()));
        }
        blockers.extend(self.missing().into_iter().map(|mark| self.unmarked(mark)));
        blockers
    }
}
