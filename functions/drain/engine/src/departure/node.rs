//! The instance's Node: finding it, watching it, and our marks on it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use offramp_model::{
    drain::{NodeView, Reason, Step},
    marks::{Mark, Why},
    node::Sign,
};

use super::{Journal, Pace, Pods};
use crate::{
    action::{Action, Failure},
    blocker::Blocker,
    inventory::Nodes,
    recurring::{Recurring, Timing},
    rules::{addresses::Host, deadline::patience},
};

pub(super) type Inspection = Result<Option<Box<NodeView>>, Failure>;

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
        if let State::Seen(view) = &self.state { Some(view) } else { None }
    }

    /// `None` while the cluster may yet say.
    pub(crate) fn host<'a>(&self, pods: &'a Pods, patient: bool) -> Option<Host<'a>> {
        match self.state {
            State::Seen(_) => Some(Host::Node(pods.staying())),
            State::Absent => Some(Host::Plain),
            State::Unknown | State::Named => (!patient).then_some(Host::Unknown),
        }
    }

    pub(crate) fn inspection(&self) -> &Recurring {
        &self.inspection
    }

    /// Whether the view is from after our latest change.
    pub(crate) fn is_current(&self) -> bool {
        self.view().is_some() && self.inspection.succeeded_since(self.changed_at) && !self.patch.is_busy()
    }

    pub(crate) fn outdate(&mut self, since: Timestamp) {
        self.changed_at = self.changed_at.max(since);
    }

    /// It is found by its provider id, in a listing from this invocation. Having none is normal.
    pub(crate) fn locate(&mut self, nodes: &Nodes, journal: &mut Journal) {
        let joined = journal.joined();
        match (&self.state, nodes.name(journal.instance())) {
            _ if !nodes.has_cluster() => self.state = State::Absent,
            (State::Unknown | State::Absent, Some(name)) => {
                journal.name_node(name);
                self.state = State::Named;
            }
            (State::Unknown, None) if nodes.listing().succeeded_since(joined) => self.state = State::Absent,
            _ => {}
        }
    }

    pub(crate) fn want(&mut self, mark: Mark, now: Timestamp) {
        self.wanted.entry(mark).or_insert(now);
    }

    /// Wants the mark, and says whether the steps that follow it may go on.
    pub(crate) fn require(&mut self, mark: Mark, journal: &Journal, now: Timestamp) -> bool {
        self.want(mark, now);
        self.is_past(mark, journal, now)
    }

    /// Ours to do, or another party's. A hold is over once that has taken its sign back.
    pub(crate) fn cordon(&mut self, journal: &mut Journal, now: Timestamp) -> Result<(), Reason> {
        // Nothing else keeps new pods off a deleted Node while the gate holds Karpenter's first update.
        if journal.policy().empties_the_node() || journal.policy().why.sign().is_some_and(Sign::is_final) {
            self.want(Mark::Cordon, now);
            self.has(Mark::Cordon).then(|| journal.reach(Step::Cordoned, now));
        }
        let is_gone =
            |sign: Sign| self.view().map_or(self.is_absent() && !sign.is_final(), |it| it.sign().is_none());
        if journal.policy().why.sign().is_some_and(is_gone) { Err(Reason::CalledOff) } else { Ok(()) }
    }

    pub(crate) fn is_dead(&self) -> bool {
        self.view().is_some_and(|it| !it.node.ready)
    }

    /// Whether a controller has had cause to take it out, other than our label.
    pub(crate) fn is_taken_out(&self) -> bool {
        self.view().is_some_and(|it| it.node.is_taken_out())
    }

    /// Whether Karpenter has ended the instance, or is about to.
    pub(crate) fn may_have_ended(&self, pods: &Pods, journal: &Journal) -> bool {
        let is_empty = || !pods.all().iter().any(|it| it.pod().is_evictable());
        let ends = |it: &NodeView| {
            it.node.deleted && (!it.node.ready || (it.node.is_ended_by_karpenter() && is_empty()))
        };
        self.view().map_or(self.is_absent() && journal.record().node.is_some(), ends)
    }

    pub(crate) fn has(&self, mark: Mark) -> bool {
        self.view().is_some_and(|view| view.node.has(mark))
    }

    /// Whether the steps that follow a mark may go on: it shows, or our patience with the cluster has run out.
    pub(crate) fn is_past(&self, mark: Mark, journal: &Journal, now: Timestamp) -> bool {
        let patience = journal.times().patience(patience::CLUSTER);
        self.is_absent()
            || self.wanted.get(&mark).is_some_and(|since| self.has(mark) || now >= *since + patience)
    }

    /// Has the Node say that we are evicting, if the gate needs that. Says whether evictions may go on.
    pub(crate) fn announce_evictions(&mut self, journal: &Journal, now: Timestamp) -> bool {
        let since = *self.evicting.get_or_insert(now);
        let unannounced = self.purpose(journal) == Why::ManualEvicting && self.has_other_purpose(journal);
        self.is_past(Mark::Cordon, journal, now)
            && (!unannounced || now >= since + journal.times().patience(patience::CLUSTER))
    }

    /// Once a drain by hand has ended, the gate must guard its node again. The minute's run makes up for a failure.
    pub(crate) fn end_evictions(&mut self, journal: &Journal) -> Option<Action> {
        let has_ended = !journal.is_working() && self.purpose(journal) == Why::ManualEvicting;
        self.evicting.take_if(|_| has_ended).and_then(|_| self.patch_with(Vec::new(), journal))
    }

    fn purpose(&self, journal: &Journal) -> Why {
        let why = journal.policy().why;
        if self.evicting.is_some() { why.evicting() } else { why }
    }

    fn has_other_purpose(&self, journal: &Journal) -> bool {
        let (Some(view), why) = (self.view(), self.purpose(journal)) else { return false };
        let unlisted = why == Why::ManualEvicting && !view.node.has_foreign_marks();
        // A hold leaves the marks of anything else as they are.
        journal.policy().empties_the_node() && view.node.marks().map_or(unlisted, |ours| ours.why != why)
    }

    fn missing(&self) -> impl Iterator<Item = Mark> {
        self.wanted.keys().copied().filter(|mark| self.view().is_some() && !self.has(*mark))
    }

    pub(crate) fn lacks_a_mark(&self) -> bool {
        self.missing().next().is_some()
    }

    /// Whether each mark is on, or has been refused for as long as our patience lasts.
    pub(crate) fn is_marked_as_far_as_it_can_be(&self, journal: &Journal, now: Timestamp) -> bool {
        let refused = |mark| self.patch.failure().is_some() && self.is_past(mark, journal, now);
        self.is_absent() || (self.view().is_some() && self.missing().all(refused))
    }

    pub(crate) fn mark(&mut self, journal: &Journal, pace: &mut Pace) -> Option<Action> {
        let mut marks: Vec<Mark> = self.missing().collect();
        // An outdated view would only have us make the same change again.
        let lacks_taint = self.view().is_some_and(|it| it.node.lacks_karpenters_taint(self.purpose(journal)));
        let due = self.is_current() && (!marks.is_empty() || lacks_taint || self.has_other_purpose(journal));
        if self.patch.failure().is_some() && !marks.is_empty() {
            // A policy may refuse just one of them.
            marks = vec![marks[self.patch.failures() as usize % marks.len()]];
        }
        due.then(|| pace.start(&mut self.patch, 1, journal.policy().urgency))??;
        self.patch_with(marks, journal)
    }

    fn patch_with(&self, marks: Vec<Mark>, journal: &Journal) -> Option<Action> {
        let (instance, node) = (journal.instance().clone(), Box::new(self.view()?.node.clone()));
        Some(Action::Mark { instance, node, marks, why: self.purpose(journal) })
    }

    pub(crate) fn on_patch(&mut self, result: Result<(), Failure>, timing: Timing) {
        self.patch.finish(result, timing);
        self.outdate(timing.now);
    }

    /// `stale`: the departure could do with a new view, even if we have changed nothing.
    pub(crate) fn inspect(&mut self, journal: &Journal, stale: bool, pace: &mut Pace) -> Option<Action> {
        let due = matches!(self.state, State::Named | State::Seen(_)) && (stale || !self.is_current());
        let node = journal.record().node.as_ref().filter(|_| due && !self.patch.is_busy())?;
        pace.start(&mut self.inspection, 2, journal.policy().urgency)?;
        Some(Action::Inspect { instance: journal.instance().clone(), node: node.clone() })
    }

    /// `None` if the inspection failed. Otherwise the view, if the Node is still the instance's.
    pub(crate) fn on_view(
        &mut self,
        result: Inspection,
        journal: &Journal,
        timing: Timing,
    ) -> Option<Option<&mut NodeView>> {
        let view = self.inspection.finish(result, timing)?;
        let view = view.filter(|view| view.node.instance.as_ref() == Some(journal.instance()));
        self.state = view.map_or(State::Unknown, State::Seen);
        Some(if let State::Seen(view) = &mut self.state { Some(view) } else { None })
    }

    pub(crate) fn blockers<'a>(&'a self, nodes: &'a Nodes) -> Vec<Blocker<'a>> {
        let failure = self.inspection.failure();
        match self.state {
            State::Absent => Vec::new(),
            State::Unknown => vec![Blocker::Cluster(nodes.listing().failure())],
            State::Named => vec![Blocker::Cluster(failure)],
            State::Seen(_) => (failure.map(|it| Blocker::Cluster(Some(it))).into_iter())
                .chain(self.missing().map(|mark| Blocker::Unmarked { mark, failure: self.patch.failure() }))
                .collect(),
        }
    }
}
