//! May this party go on? First the Node alone is asked, so that most reviews need no table.

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    caps::Caps,
    drain::{Hold, Notice},
    ids::InstanceId,
    marks::{EXCLUDE_LABEL, KARPENTERS_EXCLUSION, Why},
    node::{Node, Sign},
};

use crate::Ask;

/// A NodeClaim's deadline that is further away than this cuts no pod's grace short.
const FAR_OFF: SignedDuration = SignedDuration::from_hours(24 * 365);

/// Why a request is allowed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pass {
    TooLarge,
    DryRun,
    /// It is drain's own.
    Drains,
    OtherRequest,
    /// The Node has no sign that the request could be held for.
    Stays,
    NoInstance,
    /// It serves nobody.
    NotReady,
    /// A drain by hand has reached its evictions, which it makes with its operator's credentials.
    ByHand,
    /// Its pods need what is left of the two minutes.
    Spot,
    KarpentersDeadline,
    /// It was released, has lapsed or has reached its cap.
    HoldOver,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict {
    Allow(Pass),
    Wait(Hold),
    /// Store this hold in place of any other, and wait if it is in force.
    Store(Hold),
}

/// A Node that another party is draining.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Leaving {
    instance: InstanceId,
    node: String,
    sign: Sign,
    signed: Option<Timestamp>,
}

impl Leaving {
    /// `node` is as we read it ourselves. `deleted`: it has a deletion timestamp.
    pub fn of(node: &Node, ask: Ask, now: Timestamp) -> Result<Self, Pass> {
        let terminating = node.labels.get(EXCLUDE_LABEL).is_some_and(|value| value == KARPENTERS_EXCLUSION);
        let is_held_for = |sign: &Sign| ask == Ask::Evict || (sign.is_final() && !terminating);
        let sign = Sign::on(node).filter(is_held_for).ok_or(Pass::Stays)?;
        let instance = node.instance.clone().ok_or(Pass::NoInstance)?;
        let ours = node.marks().filter(|marks| marks.instance == node.instance);
        match ours.map(|marks| (marks.why, marks.why == Why::ManualEvicting)) {
            _ if !node.ready => Err(Pass::NotReady),
            Some((_, true)) => Err(Pass::ByHand),
            Some((Why::SpotUntil(until), _)) if now <= until => Err(Pass::Spot),
            _ => Ok(Self { instance, node: node.name.clone(), sign, signed: sign.given(node) }),
        }
    }

    pub fn instance(&self) -> &InstanceId {
        &self.instance
    }

    /// `stored` is the table's hold on this instance, `notices` are all of drain's, and `deadline` is Karpenter's.
    pub fn verdict(
        &self,
        stored: Option<&Hold>,
        notices: &[Notice],
        deadline: Option<Timestamp>,
        caps: Caps,
        now: Timestamp,
    ) -> Verdict {
        let Self { instance, node, sign, signed } = self;
        let warns = |it: &Notice| it.instance == *instance && it.reclaim_at().is_some_and(|at| now <= at);
        let store =
            |hold: Hold| Verdict::Store(hold.ending_pods_at(deadline.filter(|at| *at < now + FAR_OFF)));
        let deadline = deadline.unwrap_or(Timestamp::MAX);
        let cap = |since: Timestamp| deadline.min(since + caps.of(*sign));
        match stored.filter(|hold| !hold.is_outdated(*signed, now)) {
            _ if notices.iter().any(warns) => Verdict::Allow(Pass::Spot),
            _ if now >= deadline => Verdict::Allow(Pass::KarpentersDeadline),
            None => store(Hold::new(instance.clone(), node.clone(), *sign, cap(now), now)),
            Some(hold) => match hold.followed_by(*sign, cap, now) {
                Some(next) => store(next),
                None if hold.is_in_force(now) => Verdict::Wait(hold.clone()),
                None => Verdict::Allow(Pass::HoldOver),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use offramp_model::{
        cases::{at, hook, instance, settings, spot},
        marks::{Mark, Why},
        node::Taint,
    };

    use super::*;

    fn serving() -> Node {
        Node { name: "a".into(), instance: Some(instance(1)), ready: true, ..Node::default() }
    }

    fn tainted(key: &str) -> Node {
        Node {
            taints: vec![Taint {
                key: key.into(),
                effect: "NoSchedule".into(),
                value: None,
                time_added: None,
            }],
            ..serving()
        }
    }

    #[test]
    fn only_a_ready_instance_with_a_sign_can_be_held() {
        use Ask::*;
        use Pass::*;
        use Sign::*;
        let cordoned = || Node { cordoned: true, ..serving() };
        let marked = |why| serving().marked(&[Mark::Cordon], why, at(0));
        let by_hand = Why::Manual;
        let terminating =
            Node { labels: [(EXCLUDE_LABEL.into(), KARPENTERS_EXCLUSION.into())].into(), ..serving() };
        for (node, deleted, ask, expected) in [
            (serving(), false, Evict, Err(Stays)),
            (tainted("karpenter.sh/disrupted"), false, Evict, Err(Stays)),
            (cordoned(), false, Evict, Ok(Cordon)),
            (tainted("ToBeDeletedByClusterAutoscaler"), false, Evict, Ok(Autoscaler)),
            (terminating.clone(), true, Evict, Ok(Deletion)),
            (serving(), true, Terminate, Ok(Deletion)),
            (cordoned(), false, Terminate, Err(Stays)),
            (terminating, true, Terminate, Err(Stays)),
            (Node { ready: false, ..cordoned() }, false, Evict, Err(NotReady)),
            (Node { instance: None, ..cordoned() }, false, Evict, Err(NoInstance)),
            (marked(Why::Leaving), false, Evict, Ok(Cordon)),
            (marked(by_hand), false, Evict, Ok(Cordon)),
            (marked(by_hand.evicting()), false, Evict, Err(ByHand)),
            (Node { instance: Some(instance(2)), ..marked(by_hand.evicting()) }, false, Evict, Ok(Cordon)),
            (marked(Why::SpotUntil(at(100))), true, Terminate, Err(Spot)),
            (marked(Why::SpotUntil(at(99))), false, Evict, Ok(Cordon)),
        ] {
            let node = Node { deleted, ..node };
            assert_eq!(Leaving::of(&node, ask, at(100)).map(|it| it.sign), expected, "{ask:?} {node:?}");
        }
    }

    #[test]
    fn a_node_is_held_once_for_a_sign_and_only_while_that_can_help() {
        use Pass::*;
        use Sign::*;
        let hold = Hold::new(instance(1), "a".into(), Cordon, at(420), at(0));
        let renewed = hold.renewed(at(20)).unwrap();
        let anothers_spot = Notice::new(instance(2), at(0), spot(0).cause);
        let said = |verdict| match verdict {
            Verdict::Allow(pass) => Err(pass),
            Verdict::Wait(hold) => Ok(("wait", hold.cap().as_second())),
            Verdict::Store(hold) => Ok(("store", hold.cap().as_second())),
        };
        for (sign, stored, notices, deadline, now, expected) in [
            (Cordon, None, vec![], None, 10, Ok(("store", 430))),
            (Autoscaler, None, vec![], None, 10, Ok(("store", 100))),
            (Deletion, None, vec![], Some(70), 10, Ok(("store", 70))),
            (Deletion, None, vec![], Some(10), 10, Err(KarpentersDeadline)),
            (Cordon, Some(&hold), vec![], None, 29, Ok(("wait", 420))),
            (Cordon, Some(&hold), vec![], None, 30, Err(HoldOver)),
            (Cordon, Some(&hold.released()), vec![], None, 1, Err(HoldOver)),
            (Autoscaler, Some(&renewed), vec![], None, 50, Ok(("store", 90))),
            (Deletion, Some(&hold.released()), vec![], None, 50, Ok(("store", 470))),
            (Cordon, Some(&hold), vec![spot(0)], None, 10, Err(Spot)),
            (Cordon, None, vec![spot(0)], None, 121, Ok(("store", 541))),
            (Cordon, None, vec![hook("a", 0), anothers_spot], None, 10, Ok(("store", 430))),
        ] {
            let leaving = Leaving { instance: instance(1), node: "a".into(), sign, signed: None };
            let verdict =
                leaving.verdict(stored, &notices, deadline.map(at), settings().gate_caps(), at(now));
            assert_eq!(said(verdict), expected, "{sign:?} {stored:?} {notices:?} at {now}");
        }
    }
}
