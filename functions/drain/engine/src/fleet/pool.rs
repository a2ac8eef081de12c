//! Which of the nodes that were named are there to drain, and what an earlier run made of them.

use jiff::Timestamp;
use offramp_model::{
    drain::{Cause, NodeView, Notice, Reason, Record, Step},
    ec2::{Instance, InstanceState, is_of_ecs},
    ids::InstanceId,
};

/// Why a node has no need of a drain by hand.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Absence {
    #[error("is not shown by EC2 in this account and region")]
    Unknown,
    #[error("is terminated")]
    Terminated,
    #[error("is shutting down")]
    ShuttingDown,
    #[error("is being terminated, and the function is draining it")]
    Leaving,
}

impl Absence {
    /// `found` is what EC2 shows of the instance, and `notices` are all that the function is working on.
    pub fn of(found: Option<&Instance>, notices: &[Notice]) -> Option<Self> {
        let Some(found) = found else { return Some(Self::Unknown) };
        match found.state {
            InstanceState::Terminated => Some(Self::Terminated),
            InstanceState::ShuttingDown => Some(Self::ShuttingDown),
            InstanceState::Alive => {
                notices.iter().any(|it| it.instance == found.id && !it.is_hold()).then_some(Self::Leaving)
            }
        }
    }
}

/// What a drain of the instance cannot do.
pub fn caution(instance: &Instance) -> Option<String> {
    is_of_ecs(&instance.tags).then(|| {
        format!(
            "{} is an ECS instance, and its tasks are ECS's to move: Offramp only takes their targets out, and \
             nothing replaces those until the container instance is set to DRAINING",
            instance.id
        )
    })
}

fn has_finished(record: &Record) -> bool {
    let emptied = record.node.is_none() || record.reached(Step::Retired);
    record.outcome.is_some() && record.reached(Step::LeftBalancers) && emptied
}

/// Whether an instance's latest record is of a drain by hand that stopped part of the way.
pub fn is_unfinished(latest: &Record) -> bool {
    latest.is_restorable() && !has_finished(latest)
}

/// Whether a drain by hand has finished, and its Node is still as that left it. A record alone does not say so:
/// `kubectl uncordon` writes none.
pub fn is_drained(latest: &Record, view: Option<&NodeView>) -> bool {
    let is_empty = |view: &NodeView| view.node.cordoned && !view.pods.iter().any(|it| it.is_evictable());
    latest.is_restorable() && has_finished(latest) && view.map_or(latest.node.is_none(), is_empty)
}

/// Of the records of drains by hand, those since each instance was last restored.
pub fn unrestored(mut records: Vec<Record>) -> Vec<Record> {
    records.sort_by(|a, b| (&b.instance, &b.id).cmp(&(&a.instance, &a.id)));
    let each = records.chunk_by(|a, b| a.instance == b.instance);
    each.flat_map(|its| its.iter().take_while(|it| it.is_restorable())).cloned().collect()
}

/// Stands for a node whose turn never came, so that every node has an entry in the result. It is not stored.
pub fn not_begun(
    instance: InstanceId,
    (reason, obstacle): (Reason, Option<String>),
    since: Timestamp,
    now: Timestamp,
) -> Record {
    let mut record = Record::new(Notice::new(instance, since, Cause::Manual { group: None }), None, now);
    (record.outcome, record.reason) = (Some(reason.outcome()), Some(reason));
    record.blockers.extend(obstacle);
    record.steps.insert(Step::Completed, now);
    record
}

#[cfg(test)]
mod tests {
    use offramp_model::{
        drain::Outcome,
        node::{Pod, Sign},
    };

    use super::{super::cases::*, *};

    #[test]
    fn only_a_live_instance_that_is_not_being_terminated_is_there_to_drain() {
        let instance = |state| Instance {
            id: node(1),
            state,
            vpc: None,
            addresses: Vec::new(),
            dns_name: None,
            tags: [].into(),
        };
        let spot = Cause::Spot { group: None, reclaim_at: at(120) };
        for (state, notice, expected) in [
            (None, None, Some(Absence::Unknown)),
            (Some(InstanceState::Terminated), None, Some(Absence::Terminated)),
            (Some(InstanceState::ShuttingDown), None, Some(Absence::ShuttingDown)),
            (Some(InstanceState::Alive), Some((1, spot.clone())), Some(Absence::Leaving)),
            (Some(InstanceState::Alive), Some((2, spot)), None),
            (Some(InstanceState::Alive), Some((1, Cause::Hold { sign: Sign::Cordon, cap: at(9) })), None),
        ] {
            let notice = notice.map(|(number, cause)| Notice::new(node(number), at(0), cause));
            assert_eq!(Absence::of(state.map(instance).as_ref(), notice.as_slice()), expected);
        }
    }

    #[test]
    fn a_node_is_drained_only_while_it_is_as_its_drain_left_it() {
        let mut record = by_hand(1, None);
        (record.node, record.outcome) = (Some("a".into()), Some(Outcome::Clean));
        record.steps.insert(Step::LeftBalancers, at(1));
        let mut view = NodeView::default();
        view.node.cordoned = true;
        assert!(is_unfinished(&record) && !is_drained(&record, Some(&view)));
        record.steps.insert(Step::Retired, at(2));
        assert!(!is_unfinished(&record) && is_drained(&record, Some(&view)));

        let mut occupied = view.clone();
        occupied.pods.push(Pod::default());
        for view in [None, Some(&occupied), Some(&NodeView::default())] {
            assert!(!is_drained(&record, view));
        }
        record.steps.insert(Step::Restored, at(3));
        assert!(!is_unfinished(&record) && !is_drained(&record, Some(&view)));
    }

    #[test]
    fn a_restore_undoes_every_drain_before_it() {
        let mut restored = by_hand(1, Some("00000001"));
        restored.steps.insert(Step::Restored, at(1));
        let all = vec![by_hand(1, None), restored, by_hand(1, Some("00000002")), by_hand(2, None)];
        let left = unrestored(all).into_iter().map(|it| (it.instance, it.id));
        assert_eq!(Vec::from_iter(left), [(node(2), "00000001".into()), (node(1), "00000003".into())]);
    }
}
