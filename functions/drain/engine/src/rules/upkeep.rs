//! Which marks and holds have outlived their reason?

use std::collections::BTreeSet;

use jiff::Timestamp;
use offramp_model::{
    drain::{BalancerId, Health, Hold, HoldState, NodeView, Notice, Record, Service, Sighting},
    marks::{self, Fate, Mark, Marks, Why},
    node::{Node, PodState, Sign},
    scaling::Lifecycle,
};

use super::routes::{self, Route};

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
        node.marks().is_some_and(|it| it.why.follows_another() && it.marks == [Mark::Exclude].into());
    is_ours && node.ready && !is_leaving && !node.is_taken_out() && Sign::on(node) == Some(Sign::Cordon)
}

/// The load balancers that a parked node has left and could serve, those with a pod on it first.
pub fn could_serve<'a>(record: &'a Record, view: &NodeView, services: &[Service]) -> Vec<&'a BalancerId> {
    let services = routes::by_port(services);
    let ready = Vec::from_iter(view.pods.iter().filter(|it| it.ready && it.state == PodState::Live));
    let ranked = record.balancers.iter().filter_map(|(id, membership)| {
        let routes = Vec::from_iter(membership.targets.iter().flat_map(|it| Route::of(it, &[])));
        let has_pod = routes::behind(&routes, &ready, &services).is_some_and(|pods| !pods.is_empty());
        let needs_pod = routes.iter().any(|it| it.service(&services).is_some_and(|it| !it.forwards));
        (!membership.is_by_address() && (has_pod || !needs_pod)).then_some((!has_pod, id))
    });
    BTreeSet::from_iter(ranked).into_iter().map(|(_, id)| id).collect()
}

/// Whether a load balancer would be better off with the node back.
pub fn is_dark(sightings: &[Sighting]) -> bool {
    sightings.iter().all(|it| it.health != Health::Healthy)
}

/// The Node without the note that lets evictions past the gate, if a command that was killed has left that on it.
pub fn guarded_again(node: &Node, is_by_hand: bool, now: Timestamp) -> Option<Node> {
    let was_left = !is_by_hand && node.marks()?.why == Why::ManualEvicting;
    was_left.then(|| node.marked(&[], Why::Manual, now))
}

/// Whether the gate may hold the node again. `seen` is the Node of that name.
pub fn is_spent(hold: &Hold, seen: Option<&Node>) -> bool {
    let is_its = |node: &&Node| node.instance.as_ref() == Some(hold.instance());
    hold.state() == HoldState::Released && seen.filter(is_its).is_none_or(|node| Sign::on(node).is_none())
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
