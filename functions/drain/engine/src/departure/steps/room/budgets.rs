//! Has the node wait until each PodDisruptionBudget has room for its tied pods, which leave service with it.
//!
//! Kubernetes counts such a pod as Ready after its node has left the load balancer. So we enter it in the budget's status,
//! and count for ourselves those that are out of service with no entry.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{BudgetId, DisruptionBudget, Step},
    node::Pod,
    seconds,
};

use crate::{
    blocker::Blocker,
    departure::{Context, LOOK_AGAIN, Leaver, Supply, entries::Share},
    inventory::Query,
    rules::{
        cordoned::may_be_tied,
        queue::{Admit, Pool, Stock, admit},
    },
    wait::{Need, Progress, Wait, together},
};

/// Every turn in a queue is late by about this much.
const RELIST_BUDGETS: SignedDuration = seconds(2);

#[derive(Debug, Default)]
pub(super) struct Budgets {
    /// No older listing of the budgets will do.
    oldest: Timestamp,
    count: Option<OwnCount>,
    was_kept_waiting: bool,
}

/// One round of the listings that our own count rests on. It ages from its end, since a listing can be slow.
#[derive(Debug, Clone, Copy)]
struct OwnCount {
    began: Timestamp,
    ended: Option<Timestamp>,
}

impl Budgets {
    /// Our write found less room than the listing showed.
    pub(super) fn look_again(&mut self, now: Timestamp) {
        self.oldest = now;
        self.count = None;
    }

    pub(super) fn advance(&mut self, leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
        if leaver.is_out() {
            return Ok(());
        }
        self.oldest = self.oldest.max(leaver.journal.joined());
        if !must_go(leaver, cx) {
            self.wait_for_facts(leaver, cx)?;
            let shares = tied_pods(leaver, cx);
            if !shares.is_empty() {
                self.wait_for_room(&shares, leaver, cx)?;
            }
        }
        if std::mem::take(&mut self.was_kept_waiting) {
            // The load balancers' answers must not rest on reads from before the wait.
            for id in leaver.ties.balancers(&leaver.pods) {
                leaver.search.read_again(id);
            }
        }
        Ok(())
    }

    /// Done once it is known which budgets cover its tied pods.
    fn wait_for_facts(&self, leaver: &Leaver, cx: &Context<'_>) -> Progress {
        let (budgets, services) = (&cx.inventory.budgets, cx.inventory.services.answer());
        let mut candidates = leaver.pods.residents();
        candidates.retain(|pod| pod.is_evictable() && may_be_tied(pod, services));
        let is_budgeted =
            candidates.iter().any(|pod| budgets.answer().iter().any(|budget| budget.covers(pod)));
        let mut wait = Wait::on(Blocker::TurnUnknown(budgets.call().failure().cloned()));
        if !candidates.is_empty() {
            wait = wait.for_lookup(Query::Budgets, self.oldest);
        }
        if is_budgeted && !leaver.record().reached(Step::Found) && cx.now < leaver.times().search_until() {
            return together([leaver.search.progress(cx), wait.pause()]);
        }
        let lacks_budgets = !candidates.is_empty() && !budgets.call().succeeded_since(self.oldest);
        // A silent cluster is done without only if the instance is going anyway, and no pod is known to have a budget.
        let is_worth_waiting = is_budgeted || leaver.is_patient(cx.now) || !leaver.policy().doomed;
        if (lacks_budgets || !leaver.ties.is_current()) && is_worth_waiting {
            return wait.pause();
        }
        Ok(())
    }

    /// The long listings are asked for only when nothing else stands in the way.
    fn wait_for_room(&mut self, shares: &[Share], leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
        let mut full = without_room(shares, &[], leaver, cx);
        let mut needs = Vec::new();
        if full.is_empty() {
            needs = self.missing_listings(shares, leaver, cx);
            full = without_room(shares, &out_of_service(leaver, cx), leaver, cx);
        } else {
            self.count = None;
        }
        let why = match full.first() {
            Some(budget) => Blocker::Turn(budget.to_string()),
            None if needs.is_empty() => return Ok(()),
            None => Blocker::TurnUnknown(cx.inventory.budgets.call().failure().cloned()),
        };
        self.was_kept_waiting |= !full.is_empty();
        leaver.awaits.extend(full.into_iter().map(Pool::Budget));
        Wait::on(why).needing(needs).for_lookup(Query::Budgets, cx.now - RELIST_BUDGETS).pause()
    }

    fn missing_listings(&mut self, shares: &[Share], leaver: &Leaver, cx: &Context<'_>) -> Vec<Need> {
        let is_current = |count: &OwnCount| count.ended.is_none_or(|ended| cx.now < ended + LOOK_AGAIN);
        let new = OwnCount { began: self.oldest.max(cx.now - LOOK_AGAIN), ended: None };
        let count = self.count.insert(self.count.filter(is_current).unwrap_or(new));
        let inventory = cx.inventory;
        let mut wanted = Vec::new();
        for namespace in BTreeSet::from_iter(shares.iter().map(|share| &share.budget.namespace)) {
            wanted.push((Query::Pods(namespace.clone()), count.began));
            // A pod that has just been evicted must show in one of the two listings.
            let listed = inventory.pods.get(namespace).and_then(|pods| pods.call().fresh());
            wanted.extend(listed.map(|listed| (Query::Budgets, listed)));
        }
        if !inventory.nodes.listing().is_failing() || !leaver.is_patient(cx.now) {
            wanted.push((Query::Nodes, count.began));
        }
        wanted.retain(|(query, oldest)| {
            !inventory.call(query).is_some_and(|call| call.succeeded_since(*oldest))
        });
        if wanted.is_empty() {
            count.ended.get_or_insert(cx.now);
        }
        wanted.into_iter().map(|(query, oldest)| Need::Lookup(query, oldest)).collect()
    }
}

/// Whether waiting for room is of no use, or its longest delay must begin. A hold that runs out leaves the pod in service, and its budget then guards it as it
/// would without us.
pub(super) fn must_go(leaver: &Leaver, cx: &Context<'_>) -> bool {
    let record = leaver.record();
    if leaver.policy().is_urgent() || leaver.journal.supply() == Supply::ClusterClosed {
        return true;
    }
    if !leaver.policy().doomed || record.is_hold_only() {
        return false;
    }
    let mut longest = None;
    for (pod, ids) in leaver.ties.live(&leaver.pods).filter(|(pod, _)| counts(pod)) {
        for membership in ids.iter().map(|id| &record.balancers[id]) {
            if membership.delay.is_none() && leaver.is_patient(cx.now) {
                return false;
            }
            longest = longest.max(Some(membership.wait(cx.settings.nlb_settle) + pod.grace()));
        }
    }
    longest.is_some_and(|wait| cx.now >= leaver.times().deregister_by(wait))
}

/// The node's tied pods that still serve, by their budgets, in the order of those budgets' names.
pub(crate) fn tied_pods(leaver: &Leaver, cx: &Context<'_>) -> Vec<Share> {
    let mut tied =
        Vec::from_iter(leaver.ties.live(&leaver.pods).map(|(pod, _)| pod).filter(|pod| counts(pod)));
    tied.retain(|pod| leaver.record().pods.get(&pod.id.uid).is_none_or(|entry| !entry.has_stopped()));
    let mut shares = Vec::new();
    if tied.is_empty() {
        return shares;
    }
    for budget in cx.inventory.budgets.answer() {
        let pods = Vec::from_iter(tied.iter().filter(|pod| budget.covers(pod)).map(|pod| pod.id.clone()));
        if !pods.is_empty() {
            shares.push(Share { budget: budget.id(), at_least: needed(budget, pods.len()), pods });
        }
    }
    shares.sort_by(|one, other| one.budget.cmp(&other.budget));
    shares
}

/// If the budget could never allow them all, room for one will do.
fn needed(budget: &DisruptionBudget, pods: usize) -> usize {
    if pods > room(budget).max(budget.most_room as usize) { 1 } else { pods }
}

fn room(budget: &DisruptionBudget) -> usize {
    budget.room.max(budget.allows_disruption.into()) as usize
}

/// For a plan: the budgets that it would wait for.
pub(crate) fn awaited(leaver: &Leaver, cx: &Context<'_>) -> Vec<BudgetId> {
    if leaver.is_out() {
        return Vec::new();
    }
    without_room(&tied_pods(leaver, cx), &out_of_service(leaver, cx), leaver, cx)
}

fn without_room(
    shares: &[Share],
    out_of_service: &[&Pod],
    leaver: &Leaver,
    cx: &Context<'_>,
) -> Vec<BudgetId> {
    let (budgets, queue) = (&cx.inventory.budgets, &cx.inventory.queue);
    let listed = budgets.call().fresh().unwrap_or_default();
    let mut full = Vec::new();
    for share in shares {
        let is_it = |budget: &&DisruptionBudget| {
            budget.name == share.budget.name && budget.namespace == share.budget.namespace
        };
        let Some(budget) = budgets.answer().iter().find(is_it) else { continue };
        let pool = Pool::Budget(share.budget.clone());
        let on_board = queue
            .taken(&pool)
            .filter(|(instance, pod)| *instance != leaver.instance() && pod.may_be_missed_by(listed));
        let mut taken = BTreeSet::from_iter(on_board.map(|(_, pod)| &pod.id.name));
        taken.extend(out_of_service.iter().filter(|pod| budget.covers(pod)).map(|pod| &pod.id.name));
        taken.retain(|name| !budget.disrupted.contains_key(*name));
        let stock =
            Stock { serving: room(budget), floor: 0, replacement_coming: budget.room < budget.most_room };
        if admit(share.at_least, taken.len(), Some(&stock)) != Admit::Go {
            full.push(share.budget.clone());
        }
    }
    full
}

/// The Ready pods on Nodes that a label or a taint has taken out. With no right to write a budget, nothing settles a race with
/// another process, so the pods of those that go first count too.
fn out_of_service<'a>(leaver: &Leaver, cx: &Context<'a>) -> Vec<&'a Pod> {
    let (inventory, ours) = (cx.inventory, leaver.instance());
    let mut instances = Vec::from_iter(inventory.nodes.excluded().filter(|other| *other != ours));
    if leaver.entries.is_denied() {
        let is_ahead =
            |other: &&_| inventory.queue.claim(other).is_none() && inventory.goes_first(other, ours);
        instances.extend(inventory.balancers.leaving().keys().filter(is_ahead));
    }
    let nodes =
        BTreeSet::from_iter(instances.into_iter().filter_map(|instance| inventory.nodes.name(instance)));
    let is_out = |pod: &&Pod| counts(pod) && pod.node.as_deref().is_some_and(|node| nodes.contains(node));
    inventory.pods.values().flat_map(|pods| pods.answer()).filter(is_out).collect()
}

/// Whether its budget counts it, and its eviction would bring a replacement.
fn counts(pod: &Pod) -> bool {
    pod.is_serving() && pod.is_evictable()
}

#[cfg(test)]
mod tests {
    use offramp_model::{
        drain::Health,
        node::{Node, Sign},
    };

    use super::*;
    use crate::{
        cases::{by_hand, hold, hook},
        departure::fixture::{Scene, id, pod},
        inventory::Reply,
    };

    #[test]
    fn needs_room_for_all_its_tied_pods_or_for_one_if_there_never_could_be() {
        for (room, most_room, pods, expected) in [(0, 1, 1, 1), (1, 2, 2, 2), (1, 2, 3, 1), (3, 2, 3, 3)] {
            assert_eq!(
                needed(&DisruptionBudget { room, most_room, ..DisruptionBudget::default() }, pods),
                expected
            );
        }
    }

    #[test]
    fn only_a_hook_goes_out_of_turn_and_only_when_its_delay_must_begin() {
        let mut scene = Scene::new(&["web"]);
        for (notice, second, expected) in [
            (hook("a", 0), 1469, false),
            (hook("a", 0), 1470, true),
            (by_hand(0), 1799, false),
            (hold(Sign::Deletion, 0), 419, false),
        ] {
            let (mut budgets, mut leaver) = (Budgets::default(), scene.leaver(notice));
            scene.view(&mut leaver, Node::default(), vec![pod("web")], 0);
            scene.read(&mut leaver, "web", Some(Health::Healthy), true, 0);
            leaver.search.note_progress(&mut leaver.journal, &scene.at(0));
            let seen = [1, second].map(|second| {
                scene.reply(Reply::Budgets(Ok(vec![DisruptionBudget::default()])), second);
                budgets.advance(&mut leaver, &scene.at(second)).is_ok()
            });
            assert_eq!((seen, leaver.search.unread().contains(&id("web"))), ([false, expected], expected));
        }
    }
}
