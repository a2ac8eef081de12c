//! Stops the workloads' pods, once their traffic has moved.

use jiff::Timestamp;
use offramp_model::{
    drain::{Record, Step},
    node::PodKind,
    rate::Urgency,
};

use super::{Progress, targets::PodTargets};
use crate::{
    action::Action,
    departure::{Context, HookKeeper, Journal, Pace, Pods, Surroundings, WatchedNode},
    rules::evict::Next,
};

#[derive(Debug)]
pub(crate) struct Evict {
    /// A view has shown the pods as they were once the node had left its load balancers. Whichever stop from
    /// then on, by our doing or another's, drop no request.
    traffic_moved: bool,
}

impl Evict {
    pub(crate) fn new(record: &Record) -> Self {
        Self { traffic_moved: record.reached(Step::LeftBalancers) }
    }

    pub(crate) fn has_traffic_moved(&self) -> bool {
        self.traffic_moved
    }

    /// The node turns out to be a target after all.
    pub(crate) fn on_traffic(&mut self) {
        self.traffic_moved = false;
    }

    /// `left`: since when the node has been out of every load balancer.
    pub(crate) fn await_view(&mut self, left: Timestamp, node: &mut WatchedNode) -> Progress {
        // Whatever stopped before this view may have dropped requests, and is named for it.
        node.outdate(left);
        let is_current = node.view().is_some() && node.inspection().succeeded_since(left);
        self.traffic_moved |= is_current;
        if is_current { Progress::Done } else { Progress::Wait }
    }

    pub(crate) fn advance(around: Surroundings, pods: &Pods, journal: &mut Journal) -> Progress {
        if pods.awaits(PodKind::Workload, around) {
            return Progress::Wait;
        }
        journal.reach(Step::Evicted, around.now);
        Progress::Done
    }

    pub(crate) fn calls(
        around: Surroundings,
        (node, pods, hook, targets): (&mut WatchedNode, &mut Pods, &mut HookKeeper, &PodTargets),
        journal: &mut Journal,
        pace: &mut Pace,
        cx: &Context<'_>,
    ) -> Vec<Action> {
        let (mut calls, budgets, now) = (Vec::new(), &cx.inventory.budgets, cx.now);
        for pod in pods.all_mut().iter_mut().filter(|it| it.pod().kind == PodKind::Workload) {
            let (next, urgency) = (pod.next(around), journal.policy().urgency);
            if matches!(next, Next::Wait | Next::Skip) || !node.announce_evictions(journal, now) {
                continue;
            }
            if !journal.secure_targets(&pod.pod().id.uid, now) {
                continue;
            }
            if next == Next::Delete && pod.arm_override(hook, journal, cx) {
                calls.extend(pod.delete(journal, pace));
                continue;
            }
            journal.reach(Step::Evicting, now);
            // One with time to spare leaves room for other nodes' marks, and for those that may have to wait.
            let has_time = now < around.times.stop_by(pod.pod().grace()) && urgency == Urgency::Ordinary;
            let urgency =
                if has_time && !pod.may_be_kept_waiting(budgets) { Urgency::Spare } else { urgency };
            let groups = targets.groups(&pod.pod().id.uid, journal.record());
            let is_rested =
                !pod.is_being_asked() && pod.has_rested(around.times.patience(cx.retry_gap() * 4) / 4, now);
            let is_due = is_rested && (!has_time || pace.admit(&groups, pod.is_refused()));
            if let Some(call) = is_due.then(|| pod.evict(urgency, journal, pace)).flatten() {
                groups.iter().for_each(|(id, _)| pace.note_request(id, now));
                calls.push(call);
            }
        }
        calls
    }
}

#[cfg(test)]
mod tests {
    use offramp_model::{marks::Mark, node::Node};

    use super::*;
    use crate::{
        cases::{at, hook},
        departure::fixture::{Own, Shared, pod},
        rules::evict::Phase,
    };

    #[test]
    fn traffic_has_moved_only_by_a_view_from_after_the_node_left() {
        let mut it = Own::new(hook("a", 0), &Shared::new(&[]));
        let mut evict = Evict::new(it.journal.record());
        let moved = [9, 10].map(|second| {
            it.view(Node::default(), Vec::new(), second);
            (evict.await_view(at(10), &mut it.node), evict.has_traffic_moved())
        });
        assert_eq!(moved, [(Progress::Wait, false), (Progress::Done, true)]);
    }

    #[test]
    fn asks_each_pod_once_when_traffic_has_moved_and_the_node_is_cordoned() {
        let shared = Shared::new(&[]);
        let mut it = Own::new(hook("a", 0), &shared);
        it.node.want(Mark::Cordon, at(0));
        let asked = [
            (Phase::Serving, true),
            (Phase::TrafficMoved, false),
            (Phase::TrafficMoved, true),
            (Phase::TrafficMoved, true),
        ]
        .map(|(phase, cordoned)| {
            it.view(Node { cordoned, ..Node::default() }, vec![pod("web")], 1);
            let around = it.pods.surroundings(phase, &it.journal, at(1));
            let own = (&mut it.node, &mut it.pods, &mut HookKeeper::default(), &PodTargets::default());
            Evict::calls(around, own, &mut it.journal, &mut shared.pace(1), &shared.at(1)).len()
        });
        assert_eq!(asked, [0, 0, 1, 0]);
    }
}
