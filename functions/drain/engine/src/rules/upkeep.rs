//! Which marks and holds have outlived their reason?

use jiff::Timestamp;
use offramp_model::{
    drain::{
        Api, BalancerId, Health, Hold, HoldState, NodeView, Notice, Reason, Record, Role, Sighting, Warning,
    },
    marks::{self, Fate, Mark, Marks, Why},
    node::{Node, PodState, Sign},
    routes::{self, Entry, Services},
    scaling::Lifecycle,
    verdict::Gap,
};

/// What must be known before a Node's marks can be judged.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Question {
    /// A departure is at work on it, or the marks follow a cordon by the operator's setting.
    None,
    /// Whether the sign that a hold was made for is still there.
    Sign,
    /// What became of the instance.
    Fate,
}

pub fn question(marks: &Marks, notices: &[Notice]) -> Question {
    match marks.why.sign() {
        _ if notices.iter().any(|notice| Some(&notice.instance) == marks.instance.as_ref()) => Question::None,
        Some(_) => Question::Sign,
        None if marks.why == Why::Cordoned => Question::None,
        None => Question::Fate,
    }
}

/// `None`: only a look for a successor at the Node's name and addresses can tell.
pub fn fate(state: Option<Lifecycle>) -> Option<Fate> {
    match state {
        Some(Lifecycle::InService) => Some(Fate::InService),
        None | Some(Lifecycle::Released) => None,
        Some(_) => Some(Fate::Other),
    }
}

/// Whether a hold's label has outlived the sign that brought it.
pub fn has_lost_its_sign(node: &Node, marks: &Marks, now: Timestamp) -> bool {
    Sign::on(node).is_none() || marks::outlived(node, marks, Fate::Other, now)
}

/// Whether our label on this Node follows a cordon alone, with no departure at work on it.
pub fn is_parked(node: &Node, is_leaving: bool) -> bool {
    let is_ours =
        node.marks().is_some_and(|ours| ours.why.follows_another() && ours.marks == [Mark::Exclude].into());
    is_ours && node.ready && !is_leaving && !node.is_taken_out() && Sign::on(node) == Some(Sign::Cordon)
}

/// What a node's target leads to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Behind {
    /// A Ready pod on that node, which the other targets may lack.
    ItsPod,
    /// The same as every other node's does.
    AnyPod,
}

/// The load balancers that a parked node served and could serve again, those with a pod on it first.
pub fn could_serve<'a>(
    record: &'a Record,
    view: &NodeView,
    services: &Services,
) -> Vec<(&'a BalancerId, Behind)> {
    let ready = Vec::from_iter(view.pods.iter().filter(|pod| pod.ready && pod.state == PodState::Live));
    let (mut with_pod, mut forwarding) = (Vec::new(), Vec::new());
    for (id, membership) in record.balancers.iter() {
        if membership.is_by_address() || membership.role == Role::Idle {
            continue;
        }
        let entries = Vec::from_iter(membership.targets.iter().flat_map(|target| Entry::of(target, &[])));
        let is_local = |entry: &Entry| entry.service(services).is_some_and(|service| !service.forwards);
        if routes::behind(&entries, &ready, services).is_some_and(|pods| !pods.is_empty()) {
            with_pod.push((id, Behind::ItsPod));
        } else if !entries.iter().any(is_local) {
            forwarding.push((id, Behind::AnyPod));
        }
    }
    [with_pod, forwarding].concat()
}

/// Whether a load balancer would be better off with the node back.
pub fn has_nothing_serving(id: &BalancerId, behind: Behind, sightings: &[Sighting]) -> bool {
    // With no healthy target a target group fails open, and its unhealthy ones then do as well as this node would.
    let fails_open = id.api() == Api::V2 && behind == Behind::AnyPod;
    let serves = |target: &Sighting| match target.health {
        Health::Healthy => !target.shifted,
        Health::Registered => fails_open && !target.starting,
        Health::Draining => false,
    };
    !sightings.iter().any(serves)
}

/// The record of a hold whose node goes back into that load balancer, with a pod that the other tool is still to evict.
pub fn put_back(record: &Record, id: &BalancerId) -> Option<Record> {
    let mut amended = record.clone();
    if amended.reason == Some(Reason::Finished) {
        amended.decide(Reason::Unproved);
    }
    amended.warn(Warning::Gap(Gap::PutBack(id.clone()))).then_some(amended)
}

/// The Node without the note that lets evictions past the gate, if a command that was killed has left that on it.
pub fn guarded_again(node: &Node, is_by_hand: bool, now: Timestamp) -> Option<Node> {
    let was_left = !is_by_hand && node.marks()?.why == Why::ManualEvicting;
    if was_left { Some(node.marked(&[], Why::Manual, now)) } else { None }
}

/// Whether the gate may hold the node again. `seen` is the Node of that name.
pub fn is_spent(hold: &Hold, seen: Option<&Node>) -> bool {
    let is_still_leaving =
        |node: &Node| node.instance.as_ref() == Some(hold.instance()) && Sign::on(node).is_some();
    hold.state() == HoldState::Released && !seen.is_some_and(is_still_leaving)
}

/// The record of a hold whose Node has lost its sign. `None` if there is nothing to add to it.
pub fn called_off(record: &Record, now: Timestamp) -> Option<Record> {
    record.called_off(now).filter(Record::is_hold_only)
}

#[cfg(test)]
mod tests {
    use offramp_model::{drain::Reason, marks::Why};

    use super::*;
    use crate::cases::{at, hold, hook, instance, record};

    fn node(cordoned: bool) -> Node {
        Node { instance: Some(instance(1)), cordoned, ..Node::default() }
    }

    #[test]
    fn marks_are_judged_by_what_they_were_made_for() {
        for (why, notices, expected) in [
            (Why::Leaving, vec![], Question::Fate),
            (Why::Leaving, vec![hook("a", 0)], Question::None),
            (Why::Cordoned, vec![], Question::None),
            (Why::Held(Sign::Autoscaler), vec![], Question::Sign),
        ] {
            let marks = node(false).marked(&[Mark::Exclude], why, at(0)).marks().unwrap();
            assert_eq!(question(&marks, &notices), expected, "{why:?}");
        }
    }

    #[test]
    fn a_holds_label_and_the_hold_itself_stay_for_as_long_as_any_sign_does() {
        let hold = Hold::new(instance(1), "node".into(), Sign::Cordon, at(420), at(0));
        for (cordoned, deleted, gone) in [(true, false, false), (false, true, false), (false, false, true)] {
            let node =
                Node { deleted, ..node(cordoned) }.marked(&[Mark::Exclude], Why::Held(Sign::Cordon), at(0));
            assert_eq!(has_lost_its_sign(&node, &node.marks().unwrap(), at(9)), gone);
            assert_eq!(is_spent(&hold.released(), Some(&node)), gone);
        }
        assert!(is_spent(&hold.released(), None) && !is_spent(&hold, None));
    }

    #[test]
    fn only_a_holds_unfinished_record_is_called_off() {
        let closed = called_off(&record(hold(Sign::Cordon, 0)), at(9)).unwrap();
        assert_eq!(closed.reason, Some(Reason::CalledOff));
        assert_eq!([closed, record(hook("a", 0))].map(|it| called_off(&it, at(10))), [None, None]);
    }
}
