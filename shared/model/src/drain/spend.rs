//! Spending a PodDisruptionBudget where everyone can see it.
//!
//! A pod that we take out of service stays Ready, so its budget would go on showing room. We enter the pod in the
//! budget's `status.disruptedPods`, as the API server does for an eviction, and the budget counts it as gone.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};

use super::BudgetId;
use crate::node::{Pod, PodId, PodState};

/// The disruption controller drops an entry this long after its time.
pub const ENTRIES_LAPSE: SignedDuration = SignedDuration::from_mins(2);
/// Several renewals can fail before an entry lapses.
pub const RENEW_ENTRIES: SignedDuration = SignedDuration::from_secs(20);

/// One change to one budget, for the pods of one node. It is safe to repeat.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Spend {
    pub budget: BudgetId,
    pub node: String,
    /// The pods to enter or to renew. The first get the room that there is.
    pub wanted: Vec<PodId>,
    pub give_back: Vec<PodId>,
    /// No pod is entered unless this many of the wanted would then have an entry, or all that need one.
    pub at_least: usize,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Spent {
    /// The wanted pods that now have an entry.
    Entered(BTreeSet<PodId>),
    /// No pod was entered. The renewing and the giving back were done.
    NoRoom,
    /// The controller has yet to see a change to the budget, so nothing was done.
    Stale,
    /// We may not write a budget's status.
    Denied,
    /// There is no such budget.
    Gone,
}

/// The part of a budget's status that spending reads and writes.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Ledger {
    /// The controller has seen the budget's latest spec.
    pub is_current: bool,
    pub allowed: u32,
    /// The healthy pods less those required, as the controller last counted them.
    pub surplus: i32,
    pub disrupted: BTreeMap<String, Timestamp>,
}

impl Ledger {
    /// `on_node` are the pods that the node has now, and `now` is by the API server's clock.
    pub fn spend(&mut self, spend: &Spend, on_node: &[Pod], now: Timestamp) -> Spent {
        if !self.is_current {
            return Spent::Stale;
        }
        // An entry holds only a name. That of a pod which has left may now stand for its namesake's eviction.
        let live = |id: &PodId| on_node.iter().find(|pod| pod.id == *id && pod.state == PodState::Live);
        self.give_back(spend.give_back.iter().filter_map(live));

        let (mut entered, mut missing) = (BTreeSet::new(), Vec::new());
        for pod in spend.wanted.iter().filter_map(live) {
            if self.disrupted.contains_key(&pod.id.name) {
                entered.insert(pod.id.clone());
            } else if pod.ready && !missing.contains(&pod.id) {
                missing.push(pod.id.clone());
            }
        }
        let needed = spend.at_least.min(entered.len() + missing.len());
        missing.truncate(self.allowed as usize);
        let has_room = entered.len() + missing.len() >= needed;
        if has_room {
            for pod in missing {
                self.allowed -= 1;
                entered.insert(pod);
            }
        }
        for pod in &entered {
            self.disrupted.insert(pod.name.clone(), now);
        }
        if has_room { Spent::Entered(entered) } else { Spent::NoRoom }
    }

    /// The controller would give the room back in a moment. Doing it here lets an eviction follow at once.
    fn give_back<'a>(&mut self, pods: impl Iterator<Item = &'a Pod>) {
        let mut healthy_again = 0;
        for pod in pods {
            if self.disrupted.remove(&pod.id.name).is_some() && pod.ready {
                healthy_again += 1;
            }
        }
        let most = u32::try_from(self.surplus.saturating_add_unsigned(healthy_again)).unwrap_or(0);
        self.allowed = self.allowed.saturating_add(healthy_again).min(most).max(self.allowed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn id(name: &str) -> PodId {
        PodId { namespace: "default".into(), name: name.into(), uid: format!("uid-{name}") }
    }

    fn pod(name: &str) -> Pod {
        Pod { id: id(name), ready: true, ..Pod::default() }
    }

    fn ledger(surplus: i32, entries: &[&str]) -> Ledger {
        let disrupted = entries.iter().map(|name| (name.to_string(), at(0))).collect();
        Ledger { is_current: true, allowed: surplus.try_into().unwrap_or(0), surplus, disrupted }
    }

    fn wanting(names: &[&str], at_least: usize) -> Spend {
        Spend { wanted: names.iter().map(|name| id(name)).collect(), at_least, ..Spend::default() }
    }

    fn giving_back(name: &str) -> Spend {
        Spend { give_back: vec![id(name)], ..Spend::default() }
    }

    fn entered(names: &[&str]) -> Spent {
        Spent::Entered(names.iter().map(|name| id(name)).collect())
    }

    #[test]
    fn pods_are_entered_only_while_there_is_room_and_only_if_enough_fit() {
        for (room, at_least, expected, room_left) in [
            (3, 2, entered(&["a", "b"]), 1),
            (1, 2, Spent::NoRoom, 1),
            (1, 1, entered(&["b"]), 0),
            (0, 1, Spent::NoRoom, 0),
            (0, 0, entered(&[]), 0),
        ] {
            let mut ledger = ledger(room, &[]);
            let spent = ledger.spend(&wanting(&["b", "a"], at_least), &[pod("a"), pod("b")], at(5));
            assert_eq!((&spent, ledger.allowed), (&expected, room_left), "{room} {at_least}");
            assert_eq!(ledger.disrupted.len() as i32, room - room_left as i32);
        }
    }

    #[test]
    fn an_entry_is_renewed_with_no_room_and_even_if_another_pod_does_not_fit() {
        for (at_least, expected) in [(1, entered(&["a"])), (2, Spent::NoRoom)] {
            let mut ledger = ledger(0, &["a", "other"]);
            let spent = ledger.spend(&wanting(&["a", "b"], at_least), &[pod("a"), pod("b")], at(20));
            assert_eq!(spent, expected);
            assert_eq!(ledger.disrupted, [("a".into(), at(20)), ("other".into(), at(0))].into());
        }
    }

    #[test]
    fn the_entry_of_a_pod_that_has_left_is_neither_renewed_nor_removed() {
        let namesake = Pod { id: PodId { uid: "another".into(), ..id("a") }, ..pod("a") };
        for on_node in [vec![], vec![namesake], vec![Pod { state: PodState::Terminating, ..pod("a") }]] {
            for spend in [wanting(&["a"], 1), giving_back("a")] {
                let mut changed = ledger(0, &["a"]);
                assert_eq!(changed.spend(&spend, &on_node, at(20)), entered(&[]));
                assert_eq!(changed, ledger(0, &["a"]));
            }
        }
    }

    #[test]
    fn an_unready_pod_takes_no_room_and_holds_up_no_other() {
        let on_node = [Pod { ready: false, ..pod("a") }, pod("b")];
        assert_eq!(ledger(1, &[]).spend(&wanting(&["a", "b"], 2), &on_node, at(0)), entered(&["b"]));
    }

    #[test]
    fn giving_back_makes_no_more_room_than_the_controller_would() {
        for (mut ledger, ready, expected) in [
            (ledger(0, &["a"]), true, 1),
            (ledger(0, &["a"]), false, 0),
            (ledger(-1, &["a"]), true, 0),
            (ledger(0, &[]), true, 0),
            // The controller has yet to count our entry, or someone's eviction.
            (Ledger { allowed: 0, ..ledger(1, &["a"]) }, true, 1),
        ] {
            ledger.spend(&giving_back("a"), &[Pod { ready, ..pod("a") }], at(0));
            assert_eq!((ledger.allowed, ledger.disrupted.len()), (expected, 0));
        }
    }

    #[test]
    fn a_stale_status_is_left_alone() {
        let stale = Ledger { is_current: false, ..ledger(2, &["b"]) };
        let (mut changed, spend) = (stale.clone(), Spend { give_back: vec![id("b")], ..wanting(&["a"], 1) });
        assert_eq!(changed.spend(&spend, &[pod("a"), pod("b")], at(9)), Spent::Stale);
        assert_eq!(changed, stale);
    }
}
