//! What does undoing a drain by hand take?

use offramp_model::{
    drain::{Addresses, BalancerId, NodeView, Previous, Record, Target},
    node::{Pod, PodState},
};

use super::addresses::{Host, witness};

/// Whether there is a drain by hand to undo. Undoing one again does no harm.
pub fn applies(record: &Record) -> bool {
    record.by_hand().is_some()
}

/// The record to undo, of an instance's, newest first. The holds that its cordon has brought since change nothing.
pub fn latest(records: Vec<Previous>) -> Option<Record> {
    for stored in records {
        let Previous::Record { record, .. } = stored else { return None };
        if !record.is_hold_only() {
            return applies(&record).then_some(*record);
        }
    }
    None
}

/// The targets to register again, and a note for each load balancer in which one is left out: a retired pod's
/// address may be another node's by now.
pub fn registrations<'a>(
    record: &'a Record,
    addresses: &Addresses,
    view: Option<&NodeView>,
) -> (Vec<(&'a BalancerId, Vec<Target>)>, Vec<String>) {
    let (mut registrations, mut notes) = (Vec::new(), Vec::new());
    for (id, membership) in &record.balancers {
        let (mut targets, mut first_obstacle) = (Vec::new(), None);
        for target in &membership.targets {
            match obstacle(id, target, record, addresses, view) {
                None => targets.push(target.clone()),
                why => first_obstacle = first_obstacle.or(why),
            }
        }
        if !targets.is_empty() {
            registrations.push((id, targets));
        }
        if let Some(why) = first_obstacle {
            notes.push(format!("{} was left out of {id}: {why}", record.instance));
        }
    }
    (registrations, notes)
}

/// Why the target must not be registered again.
fn obstacle(
    id: &BalancerId,
    target: &Target,
    record: &Record,
    addresses: &Addresses,
    view: Option<&NodeView>,
) -> Option<&'static str> {
    let Some(address) = target.address else {
        let is_being_removed = view.is_some_and(|view| view.node.deleted || view.node.is_taken_out());
        return is_being_removed.then_some("an autoscaler is removing the Node");
    };
    let live: Vec<&Pod> =
        view.iter().flat_map(|view| &view.pods).filter(|pod| pod.state == PodState::Live).collect();
    let host = if record.node.is_some() { Host::Unknown } else { Host::Plain };
    let is_served = if witness(address, addresses, host).is_some() {
        // It is the node's own address. If pods on the host were behind it, one of them must still be there.
        let is_behind = |uid: &str| {
            record
                .pods
                .get(uid)
                .is_some_and(|pod| pod.is_on_host && pod.tied_to.iter().any(|ids| ids.contains(id)))
        };
        let had_pods = record.pods.keys().any(|uid| is_behind(uid));
        view.is_none() || !had_pods || live.iter().any(|pod| is_behind(&pod.id.uid))
    } else {
        live.iter().any(|pod| pod.addresses.contains(&address) && record.pods.contains_key(&pod.id.uid))
    };
    if is_served { None } else { Some("the pod that was its target is gone") }
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeSet, net::IpAddr};

    use offramp_model::{
        drain::{Membership, Outcome, PodEntry},
        node::{Node, Pod, PodId},
    };

    use super::*;
    use crate::cases::{at, by_hand, hook, record};

    #[test]
    fn ends_only_a_drain_by_hand_that_is_running() {
        assert_eq!([by_hand(0), hook("a", 0)].map(|notice| applies(&record(notice))), [true, false]);
        let closed = record(by_hand(0)).called_off(at(9)).unwrap();
        assert_eq!((closed.outcome, closed.called_off(at(10))), (Some(Outcome::Interrupted), None));
    }

    #[test]
    fn registers_a_target_again_only_if_what_was_behind_it_is_still_there() {
        let (own, pods) = (IpAddr::from([10, 0, 0, 1]), IpAddr::from([10, 0, 0, 9]));
        let mut record = Record { node: Some("a".into()), ..record(by_hand(0)) };
        for (name, address) in [("by-id", None), ("host", Some(own)), ("daemon", Some(pods))] {
            let (id, targets) =
                (BalancerId::from(name.to_owned()), [Target { address, ..Target::default() }].into());
            record
                .balancers
                .insert(id.clone(), Membership { targets, ..Membership::new(false, None, at(0)) });
            record.pods.insert(
                name.into(),
                PodEntry { is_on_host: name == "host", tied_to: Some([id].into()), ..PodEntry::default() },
            );
        }
        let pod = |uid: &str, address| {
            let id = PodId { uid: uid.into(), ..PodId::default() };
            Pod { id, addresses: vec![address], ready: true, ..Pod::default() }
        };
        for (running, deleted, expected) in [
            (vec![pod("host", own), pod("daemon", pods)], false, "by-id daemon host"),
            (vec![pod("another", pods)], false, "by-id"),
            (vec![pod("daemon", pods)], true, "daemon"),
        ] {
            let view =
                NodeView { pods: running, node: Node { deleted, ..Node::default() }, ..NodeView::default() };
            let (registered, notes) = registrations(&record, &Addresses::of_own(own), Some(&view));
            let names = BTreeSet::from_iter(registered.iter().map(|(id, _)| id.name()));
            assert_eq!(
                (Vec::from_iter(names).join(" "), notes.len()),
                (expected.into(), 3 - registered.len())
            );
        }
    }

    #[test]
    fn registers_no_address_that_the_instance_has_lost() {
        let mut record = record(by_hand(0));
        for (name, address) in [("by-id", None), ("moved", Some([10, 0, 0, 9].into()))] {
            let targets = [Target { address, ..Target::default() }].into();
            record.balancers.insert(
                name.to_owned().into(),
                Membership { targets, ..Membership::new(false, None, at(0)) },
            );
        }
        let names = Vec::from_iter(
            registrations(&record, &Addresses::default(), None).0.into_iter().map(|(id, _)| id.name()),
        );
        assert_eq!(names, ["by-id"]);
    }
}
