//! The steps on a Node: Cordon, Exclude, Evict and Retire.
//!
//! Unlike `kubectl drain`, this waits for the load balancers before it evicts, takes pods with no controller
//! or with local storage without being asked, and in the end deletes a pod that its budget still protects:
//! the instance is going either way.

use jiff::{SignedDuration, Timestamp};

use super::{
    Action, Change, Failure, NodeView, Refusal, Step, Trigger,
    blocker::Blocker,
    board::Shared,
    departure::{Departure, NodeState},
    record::MOST_REMARKS,
    steps::DEADLINE_MARGIN,
};
use crate::{
    marks::{LEAVING_TAINT, Mark},
    node::{Pod, PodId, PodKind, PodState},
    seconds,
};

/// EBS usually detaches within seconds, and does so anyway once the instance is gone.
const LONGEST_VOLUME_WAIT: SignedDuration = seconds(60);
const CORDON_TAINT: &str = "node.kubernetes.io/unschedulable";

impl Departure {
    /// The changes that the Node needs now. `left`: it has left its load balancers. `held`: the guard holds it.
    pub(super) fn empty_node(
        &mut self,
        shared: &Shared,
        left: bool,
        held: bool,
        now: Timestamp,
    ) -> Vec<Change> {
        // A view from before our last change would only have us make it again.
        let fresh = self.inspect.since(self.changed_at) && self.change.is_free(now);
        let Some(view) = self.view().filter(|_| fresh).cloned() else { return Vec::new() };
        let mut marks = vec![Mark::Cordon];
        if !view.node.has(Mark::Cordon) {
            marks.extend(self.label_wanted.map(|_| Mark::Exclude));
            return vec![Change::Mark(marks, self.why())];
        }
        self.reach(Step::Cordoned, now);

        if self.label_wanted.is_some() {
            marks.push(Mark::Exclude);
            if view.node.has(Mark::Exclude) && !self.record.reached(Step::Excluded) {
                self.reach(Step::Excluded, now);
                // Removals that the controller undid for want of the label do not count.
                self.record.balancers.values_mut().for_each(|membership| membership.removals = 0);
            }
        }

        let mut changes = self.evict(&view, left, held, now);
        let emptied = left && self.awaited_pods(&view).next().is_none();
        if emptied {
            self.reach(Step::Evicted, now);
            self.await_volumes(&view, shared, now);
        }

        let last_moment = now + self.margin(DEADLINE_MARGIN) / 2 >= self.record.deadline && !self.is_manual();
        if (emptied && self.record.reached(Step::VolumesDetached)) || last_moment {
            marks.push(Mark::Taint);
            // Only once the taint shows, or the DaemonSet controller makes each pod again.
            if view.node.has(Mark::Taint) {
                let retiring: Vec<_> = view.pods.iter().filter(|pod| retires(pod)).collect();
                if retiring.is_empty() {
                    self.reach(Step::Retired, now);
                }
                changes.extend(retiring.into_iter().map(|pod| Change::Delete(Box::new(pod.clone()))));
            }
        }

        let relabelled = view.node.marks().is_some_and(|ours| ours.why != self.why());
        if relabelled || marks.iter().any(|mark| !view.node.has(*mark)) {
            changes.insert(0, Change::Mark(marks, self.why()));
        }
        changes
    }

    pub(super) fn change_node(&mut self, changes: Vec<Change>) -> Option<Action> {
        let node = Box::new(self.view().filter(|_| !changes.is_empty())?.node.clone());
        self.change.busy = true;
        Some(Action::Change { instance: self.record.instance.clone(), node, changes })
    }

    fn evict(&mut self, view: &NodeView, left: bool, held: bool, now: Timestamp) -> Vec<Change> {
        let may_start = left || held || self.is_spot();
        let others_remain = self.awaited_pods(view).any(|pod| !pod.critical);
        let mut changes = Vec::new();
        for pod in self.awaited_pods(view).filter(|pod| pod.state == PodState::Live) {
            // A drain by hand ends in no termination, so its deadline forces nothing.
            let out_of_time =
                !self.is_manual() && now + pod.grace() + self.margin(DEADLINE_MARGIN) >= self.record.deadline;
            if out_of_time && self.refusals.contains_key(&pod.id) {
                changes.push(Change::Delete(Box::new(pod.clone())));
            } else if out_of_time || (may_start && !(pod.critical && others_remain)) {
                changes.push(Change::Evict(Box::new(pod.clone())));
            }
        }
        if changes.is_empty() {
            // A budget may allow by the next try what it refused at the last.
            self.refusals.clear();
        } else {
            self.reach(Step::Evicting, now);
            if !may_start {
                self.record
                    .warn("the deadline had pods evicted before the node left its load balancers".into());
            }
        }
        changes
    }

    /// The pods that must go before the instance does.
    fn awaited_pods<'a>(&'a self, view: &'a NodeView) -> impl Iterator<Item = &'a Pod> {
        let evicting = self.record.at(Step::Evicting);
        view.pods.iter().filter(move |pod| {
            // Its replacement would land here again, for ever.
            let returned = pod.tolerates(CORDON_TAINT)
                && evicting.is_some_and(|since| pod.created.as_second() > since.as_second());
            // With no kubelet, a pod never finishes terminating.
            let stuck = pod.state == PodState::Terminating && !view.node.ready;
            pod.is_evictable() && !returned && !stuck
        })
    }

    fn await_volumes(&mut self, view: &NodeView, shared: &Shared, now: Timestamp) {
        let since = self.record.at(Step::Evicted).unwrap_or(now);
        let mut attached = shared.attached.get(&view.node.name).into_iter().flatten();
        let detached =
            shared.attachments.since(since) && attached.all(|it| view.staying_volumes.contains(it));
        let bound = (since + LONGEST_VOLUME_WAIT.min(self.record.span() / 4))
            .min(self.record.deadline - self.margin(DEADLINE_MARGIN));
        let gives_up = !view.node.ready || (now >= bound && !shared.attachments.busy);
        if !detached && view.node.ready && gives_up && !self.record.reached(Step::VolumesDetached) {
            let cause = shared.attachments.failure.as_deref().unwrap_or("they were still attached");
            self.record.warn(format!("stopped waiting for its volumes: {cause}"));
        }
        if detached || gives_up {
            self.reach(Step::VolumesDetached, now);
        }
    }

    pub(super) fn node_blockers<'a>(&'a self, shared: &'a Shared) -> Vec<Blocker<'a>> {
        let failure = self.inspect.failure.as_ref().or(self.change.failure.as_ref());
        let view = match &self.node {
            NodeState::Absent => return Vec::new(),
            NodeState::Unknown => return vec![Blocker::Cluster(shared.nodes.failure.as_ref())],
            NodeState::Named(_) => return vec![Blocker::Cluster(failure)],
            NodeState::Seen(view) => view,
        };
        let pod = |pod: &'a Pod| match self.refusals.get(&pod.id) {
            Some(refusal) if pod.state == PodState::Live => Blocker::Refused(&pod.id, refusal),
            _ => Blocker::Pod(&pod.id),
        };
        let mut blockers: Vec<_> = failure.map(|it| Blocker::Cluster(Some(it))).into_iter().collect();
        blockers.extend(self.awaited_pods(view).map(pod));
        if self.record.reached(Step::Evicted) && !self.record.reached(Step::VolumesDetached) {
            blockers.push(Blocker::Volumes);
        }
        let steps = [(Step::Cordoned, "cordoned"), (Step::Excluded, "labelled"), (Step::Retired, "retired")];
        blockers
            .extend(steps.iter().find(|(step, _)| !self.record.reached(*step)).map(|it| Blocker::Node(it.1)));
        blockers
    }

    pub(super) fn take_changes(
        &mut self,
        refused: Vec<(PodId, Refusal)>,
        deleted: &[PodId],
        failure: Option<Failure>,
        began: Timestamp,
        now: Timestamp,
    ) {
        self.change.finish(failure.map_or(Ok(()), Err), began, now);
        self.changed_at = now;
        self.refusals.extend(refused);
        for pod in deleted {
            if let Some(refusal @ Refusal::Budgets(_)) = self.refusals.remove(pod)
                && self.record.overridden.len() < MOST_REMARKS
            {
                self.record.overridden.insert(format!("pod {pod} was deleted although {refusal}"));
                self.touch_and_await();
            }
        }
    }

    fn is_manual(&self) -> bool {
        self.record.trigger() == Trigger::Manual
    }
}

impl Pod {
    pub fn is_evictable(&self) -> bool {
        self.kind == PodKind::Workload && self.state != PodState::Finished
    }
}

/// Left alone, such a pod would outlive its node while its address went to another.
pub(super) fn retires(pod: &Pod) -> bool {
    pod.kind == PodKind::DaemonSet && pod.holds_own_address() && !pod.tolerates(LEAVING_TAINT)
}
