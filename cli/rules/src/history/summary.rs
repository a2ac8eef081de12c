//! A record as people and programs see it. The stored form is free to change; this only gains fields.

use std::collections::BTreeSet;

use jiff::Timestamp;
use offramp_model::{
    drain::{ByHand, Cause, Outcome, PodProgress, Reason, Record, State, Step, Trigger},
    ids::InstanceId,
    node::Sign,
    surge::Surged,
};
use serde::Serialize;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Summary {
    pub instance: InstanceId,
    pub node: Option<String>,
    pub trigger: Trigger,
    pub state: State,
    pub outcome: Option<Outcome>,
    pub reason: Option<Reason>,
    pub started: Timestamp,
    /// `None` unless it has an outcome.
    pub ended: Option<Timestamp>,
    pub deadline: Timestamp,
    pub timeline: Vec<Moment>,
    /// Their names, in order.
    pub balancers: Vec<Box<str>>,
    pub pods: Vec<Pod>,
    /// The gate's latest hold on the node.
    pub hold: Option<Hold>,
    pub blockers: Vec<String>,
    pub warnings: BTreeSet<String>,
    #[serde(skip)]
    pub has_hook: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Moment {
    pub at: Timestamp,
    pub step: Step,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Pod {
    pub name: String,
    pub progress: PodProgress,
    /// When it will be deleted, while its eviction is being refused.
    pub delete_at: Option<Timestamp>,
    /// The names of the target groups that have it by its own address.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub target_groups: BTreeSet<String>,
    /// If its replacement was to start first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub surge: Option<Surged>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Hold {
    pub sign: Sign,
    /// The latest that it can end.
    pub until: Timestamp,
}

impl Summary {
    pub fn new(record: Record, by_hand: &ByHand, now: Timestamp) -> Self {
        let state = State::of(&record, by_hand, now);
        let mut timeline: Vec<_> = record.steps.iter().map(|(&step, &at)| Moment { at, step }).collect();
        timeline.sort_by_key(|moment| moment.at);
        let last = record.at(Step::Completed).or(timeline.last().map(|moment| moment.at));
        let hold = record.notices.iter().rev().find_map(|notice| match notice.cause {
            Cause::Hold { sign, cap } => Some(Hold { sign, until: cap }),
            _ => None,
        });
        let mut pods = Vec::from_iter(record.pods.values().map(|it| Pod {
            name: it.name.clone(),
            progress: it.progress,
            surge: record.surges.get(&it.name).copied(),
            target_groups: it.targets.iter().map(|it| it.balancer.to_string()).collect(),
            delete_at:
                it.delete_at.filter(|_| state == State::Running && it.progress == PodProgress::Running),
        }));
        pods.sort_by(|a, b| a.name.cmp(&b.name));
        let of_pods = record.pods.values().flat_map(|it| &it.targets).map(|it| &it.balancer);
        let names = BTreeSet::from_iter(record.balancers.keys().chain(of_pods).map(|id| id.name()));
        Self {
            trigger: record.trigger(),
            state,
            started: record.noticed(),
            ended: record.outcome.and(last),
            has_hook: record.action().is_some() || record.reclaim_at().is_some(),
            balancers: names.into_iter().map(Box::from).collect(),
            timeline,
            pods,
            hold,
            instance: record.instance,
            node: record.node,
            outcome: record.outcome,
            reason: record.reason,
            deadline: record.deadline,
            blockers: record.blockers,
            warnings: record.warnings,
        }
    }

    /// When it ended, or was last heard of. For one that is running, `now`.
    pub fn last_active(&self, now: Timestamp) -> Timestamp {
        let last_step = self.timeline.last().map_or(self.started, |moment| moment.at);
        if self.state == State::Running { now.max(last_step) } else { self.ended.unwrap_or(last_step) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cases::*;

    #[test]
    fn a_drain_runs_only_while_something_can_be_working_on_it() {
        let manual = || running(Cause::Manual { group: None }, 0);
        for (record, by_hand, minute, expected) in [
            (running(hook(), 0), ByHand::seen([], at(39)), 39, State::Running),
            (running(hook(), 0), ByHand::default(), 40, State::Unfinished),
            (manual(), ByHand::seen([instance(1)], at(5)), 5, State::Running),
            (manual(), ByHand::seen([instance(2)], at(5)), 5, State::Unfinished),
            (manual(), ByHand::seen([], at(0)), 5, State::Running),
            (manual(), ByHand::default(), 5, State::Running),
            (ended(0, 1, Reason::Cancelled), ByHand::default(), 5, State::Ended(Outcome::Interrupted)),
        ] {
            assert_eq!(Summary::new(record, &by_hand, at(minute)).state, expected, "{by_hand:?} at {minute}");
        }
    }

    #[test]
    fn a_restore_does_not_move_the_end() {
        let mut record = ended(0, 2, Reason::Finished);
        record.steps.insert(Step::Restored, at(50));
        let summary = Summary::new(record, &ByHand::default(), at(60));
        assert_eq!(
            (summary.started, summary.ended, summary.last_active(at(60))),
            (at(0), Some(at(2)), at(2))
        );
    }
}
