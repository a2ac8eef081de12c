//! Has the node wait until each PodDisruptionBudget has room for its tied pods, which leave service with it.

use std::collections::BTreeSet;

use offramp_model::{
    drain::{BalancerId, Stage, Step},
    ids::InstanceId,
    marks::Mark,
    node::{Pod, PodState},
};

use crate::{
    blocker::Blocker,
    departure::{Context, Journal, LOOK_AGAIN, Leaver},
    inventory::{Query, TiedPod},
    rules::turn,
    wait::{Need, Progress, Wait, together},
};

#[derive(Debug, Default)]
pub(super) struct Turn {
    was_kept_waiting: bool,
}

impl Turn {
    pub(super) fn advance(&mut self, leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
        let node = &leaver.node;
        let is_out = leaver.exclusion.is_resolved()
            || node.has(Mark::Exclude)
            || node.is_taken_out()
            || node.is_dead();
        if is_out || node.is_absent() || leaver.policy().is_urgent() {
            return Ok(());
        }
        let (inventory, joined) = (cx.inventory, leaver.journal.joined());
        let candidates =
            Vec::from_iter(leaver.pods.residents().into_iter().filter(|pod| may_be_tied(pod, cx)));
        let budgeted = candidates
            .iter()
            .filter(|pod| inventory.budgets.answer().iter().any(|budget| budget.covers(pod)));
        let namespaces = BTreeSet::from_iter(budgeted.map(|pod| pod.id.namespace.clone()));
        let is_budgeted = !namespaces.is_empty();
        let needs = needs(!candidates.is_empty(), &namespaces, &leaver.journal, cx);

        let lacks_budgets = !candidates.is_empty() && !inventory.budgets.call().succeeded_since(joined);
        let oldest = joined.max(cx.now - LOOK_AGAIN * 2);
        let lacks_pods = |namespace| {
            let listed = inventory.pods.get(namespace).and_then(|pods| pods.call().fresh());
            // A pod that has just been evicted must show in one of the two listings.
            listed.is_none_or(|at| at < oldest || !inventory.budgets.call().succeeded_since(at))
        };
        let is_unsure = !leaver.ties.is_current()
            || lacks_budgets
            || (is_budgeted && inventory.tied.is_any_unknown())
            || namespaces.iter().any(lacks_pods);
        let must_go = must_go(leaver, cx);
        if is_budgeted && !leaver.record().reached(Step::Found) && cx.now < leaver.times().search_until() {
            return together([
                leaver.search.progress(cx),
                Wait::on(Blocker::TurnUnknown(None)).needing(needs).pause(),
            ]);
        }
        // A pod that is known to have a budget is worth waiting for, even if the cluster is silent.
        if is_unsure && (leaver.is_patient(cx.now) || is_budgeted) && !must_go {
            let failure = inventory.budgets.call().failure().cloned();
            return Wait::on(Blocker::TurnUnknown(failure)).needing(needs).pause();
        }
        let is_bound = is_budgeted && !must_go;
        if let (true, Some(budget)) = (is_bound, without_room(leaver, cx).into_iter().next()) {
            self.was_kept_waiting = true;
            return Wait::on(Blocker::Turn(budget)).needing(needs).pause();
        }
        if std::mem::take(&mut self.was_kept_waiting) {
            // The guard must not rest on reads from before the wait.
            for id in leaver.ties.balancers(&leaver.pods) {
                leaver.search.read_again(id);
            }
        }
        // A long list, so it is asked for again only when nothing else stands in the way.
        let nodes = inventory.nodes.listing();
        if is_bound && !nodes.succeeded_since(oldest) && !nodes.is_failing() {
            return Wait::on(Blocker::TurnUnknown(None))
                .needing(needs)
                .for_lookup(Query::Nodes, oldest)
                .pause();
        }
        Ok(())
    }
}

fn may_be_tied(pod: &Pod, cx: &Context<'_>) -> bool {
    let services = cx.inventory.services.answer().selecting(pod);
    let is_local = services.iter().any(|service| !service.forwards && !service.node_ports.is_empty());
    counts(pod) && (is_local || !pod.host_ports.is_empty())
}

fn needs(
    has_candidates: bool,
    namespaces: &BTreeSet<String>,
    journal: &Journal,
    cx: &Context<'_>,
) -> Vec<Need> {
    let again = journal.joined().max(cx.now - LOOK_AGAIN);
    let mut needs = Vec::new();
    if has_candidates {
        needs.push(Need::Lookup(Query::Budgets, journal.joined()));
    }
    for namespace in namespaces {
        let listed = cx.inventory.pods.get(namespace).and_then(|pods| pods.call().fresh());
        needs.push(Need::Lookup(Query::Pods(namespace.clone()), again));
        needs.push(Need::Lookup(Query::Budgets, listed.map_or(again, |listed| listed.max(again))));
    }
    needs
}

/// Whether its longest delay must begin. A hold that runs out leaves the pod in service, and its budget then guards it
/// as it would without us.
fn must_go(leaver: &Leaver, cx: &Context<'_>) -> bool {
    let record = leaver.record();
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

/// The budgets that it must wait for.
pub(crate) fn without_room(leaver: &Leaver, cx: &Context<'_>) -> Vec<String> {
    let (inventory, journal) = (cx.inventory, &leaver.journal);
    let arrival = journal.arrival();
    let ours = tied_pods(leaver, false, cx);
    let Some(listed) = inventory.budgets.call().fresh().filter(|_| !ours.is_empty()) else {
        return Vec::new();
    };
    let ahead =
        inventory.nodes.excluded().chain(go_first(journal, cx)).filter(|other| *other != journal.instance());
    let ahead = BTreeSet::from_iter(ahead.filter_map(|other| inventory.nodes.name(other)));
    let count = |all: usize| all.try_into().unwrap_or(u32::MAX);
    let mut full = Vec::new();
    for budget in inventory.budgets.answer() {
        let name = budget.to_string();
        let tied = ours.iter().filter(|(_, pod)| !pod.is_out && pod.budgets.contains(&name)).count();
        if tied == 0 {
            continue;
        }
        let mut taken = inventory.tied.taken(&name, &arrival, listed);
        for pod in inventory.pods.values().flat_map(|pods| pods.answer()) {
            if counts(pod)
                && budget.covers(pod)
                && pod.node.as_deref().is_some_and(|node| ahead.contains(node))
            {
                taken.insert(&pod.id.uid);
            }
        }
        if !turn::has_room(budget, count(tied), count(taken.len())) {
            full.push(name);
        }
    }
    full
}

/// What the other departures must know, by UID. `is_out`: the node has begun to leave.
pub(crate) fn tied_pods(leaver: &Leaver, is_out: bool, cx: &Context<'_>) -> Vec<(String, TiedPod)> {
    let tied = |(pod, ids): (&Pod, &BTreeSet<BalancerId>)| {
        let budgets = cx.inventory.budgets.answer().iter().filter(|budget| budget.covers(pod));
        let is_out = is_out || ids.iter().all(|id| leaver.record().balancers[id].stage != Stage::Registered);
        let tied =
            TiedPod { budgets: budgets.map(ToString::to_string).collect(), balancers: ids.clone(), is_out };
        (pod.id.uid.clone(), tied)
    };
    leaver.ties.live(&leaver.pods).filter(|(pod, _)| counts(pod)).map(tied).collect()
}

/// Those that a drain by hand lets go first, whichever process drains them: the function's, which have deadlines to
/// meet, and the earlier drains by hand.
fn go_first<'a>(journal: &Journal, cx: &Context<'a>) -> impl Iterator<Item = &'a InstanceId> + use<'a> {
    let leaving = cx.inventory.balancers.leaving();
    let ours = leaving.get(journal.instance()).copied().flatten();
    leaving.iter().filter(move |(_, turn)| **turn < ours).map(|(instance, _)| instance)
}

/// Whether its budget counts it, and its eviction would bring a replacement.
fn counts(pod: &Pod) -> bool {
    pod.ready && pod.state == PodState::Live && pod.is_evictable()
}

#[cfg(test)]
mod tests {
    use offramp_model::{
        drain::{DisruptionBudget, Health},
        node::{Node, Sign},
    };

    use super::*;
    use crate::{
        cases::{by_hand, hold, hook},
        departure::fixture::{Scene, id, pod},
        inventory::Reply,
    };

    #[test]
    fn only_a_hook_goes_out_of_turn_and_only_when_its_delay_must_begin() {
        let mut scene = Scene::new(&["web"]);

        for (notice, second, expected) in [
            (hook("a", 0), 1469, false),
            (hook("a", 0), 1470, true),
            (by_hand(0), 1799, false),
            (hold(Sign::Deletion, 0), 419, false),
        ] {
            let (mut turn, mut leaver) = (Turn::default(), scene.leaver(notice));
            scene.view(&mut leaver, Node::default(), vec![pod("web")], 0);
            scene.read(&mut leaver, "web", Some(Health::Healthy), true, 0);
            leaver.search.note_progress(&mut leaver.journal, &scene.at(0));

            let seen = [1, second].map(|second| {
                scene.reply(Reply::Pods(String::new(), Ok(Vec::new())), second);
                scene.reply(Reply::Budgets(Ok(vec![DisruptionBudget::default()])), second);
                scene.reply(Reply::Nodes(Ok(Some(Default::default()))), second);
                turn.advance(&mut leaver, &scene.at(second)).is_ok()
            });
            assert_eq!((seen, leaver.search.unread().contains(&id("web"))), ([false, expected], expected));
        }
    }
}
