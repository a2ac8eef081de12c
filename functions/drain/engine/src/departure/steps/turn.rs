//! Has the node wait until each PodDisruptionBudget has room for its tied pods, which leave service with it.

use std::collections::BTreeSet;

use offramp_model::{
    drain::{BalancerId, Stage, Step},
    ids::InstanceId,
    node::{Pod, PodState},
};

use super::Progress;
use crate::{
    departure::{Context, Journal, LOOK_AGAIN, Pods, Search, Ties},
    inventory::TiedPod,
    rules::{deadline::patience, turn},
};

#[derive(Debug, Default)]
pub(crate) struct Turn {
    /// Some pod may be tied, so the budgets matter.
    needs_budgets: bool,
    /// The budget that has no room.
    awaited: Option<String>,
    /// Those of the pods that may be tied, and have a budget.
    namespaces: BTreeSet<String>,
}

/// What the node has at stake.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Stake<'a> {
    pub pods: &'a Pods,
    pub ties: &'a Ties,
}

impl Turn {
    pub(crate) fn needs_budgets(&self) -> bool {
        self.needs_budgets
    }

    pub(crate) fn awaited(&self) -> Option<&str> {
        self.awaited.as_deref()
    }

    pub(crate) fn namespaces(&self) -> impl Iterator<Item = &str> {
        self.namespaces.iter().map(String::as_str)
    }

    /// For a Ready Node that nobody has taken out yet, and that has time to wait.
    pub(crate) fn advance(
        &mut self,
        stake: Stake<'_>,
        search: &mut Search,
        journal: &Journal,
        cx: &Context<'_>,
    ) -> Progress {
        let (inventory, times, record) = (cx.inventory, journal.times(), journal.record());
        let may_be_tied = |it: &&Pod| {
            let is_local =
                || inventory.services.answer().values().any(|its| !its.forwards && its.selects(it));
            counts(it) && (!it.host_ports.is_empty() || is_local())
        };
        let candidates = Vec::from_iter(stake.pods.residents().into_iter().filter(may_be_tied));
        self.needs_budgets = !candidates.is_empty();
        let budgeted =
            candidates.iter().filter(|it| inventory.budgets.answer().iter().any(|its| its.covers(it)));
        self.namespaces = budgeted.map(|it| it.id.namespace.clone()).collect();
        let is_budgeted = !self.namespaces.is_empty();

        let lacks_budgets = self.needs_budgets && !inventory.budgets.call().succeeded_since(journal.joined());
        let oldest = journal.joined().max(cx.now - LOOK_AGAIN * 2);
        let lacks_pods = |namespace| {
            let listed = inventory.pods.get(namespace).and_then(|it| it.call().fresh());
            // A pod that has just been evicted must show in one of the two listings.
            listed.is_none_or(|at| at < oldest || !inventory.budgets.call().succeeded_since(at))
        };
        let is_early = cx.now < journal.joined() + times.patience(patience::CLUSTER);
        let is_unsure = !stake.ties.is_current()
            || lacks_budgets
            || (is_budgeted && inventory.tied.is_any_unknown())
            || self.namespaces.iter().any(lacks_pods);
        let is_searching = is_budgeted && !record.reached(Step::Found) && cx.now < times.search_until();
        let tied = || stake.ties.live(stake.pods).filter(|(it, _)| counts(it));
        let waits = tied().flat_map(|(it, ids)| {
            ids.iter().map(|id| record.balancers[id].wait(cx.settings.nlb_settle) + it.grace())
        });
        // A hold that runs out leaves the pod in service, and its budget then guards it as it would without us.
        let must_go = journal.policy().doomed
            && !(is_early && tied().flat_map(|(_, ids)| ids).any(|id| record.balancers[id].delay.is_none()))
            && !record.is_hold_only()
            && waits.max().is_some_and(|it| cx.now >= times.deregister_by(it));
        // A pod that is known to have a budget is worth waiting for, even if the cluster is silent.
        if (is_unsure && (is_early || is_budgeted) && !must_go) || is_searching {
            return Progress::Wait;
        }
        let awaited =
            (is_budgeted && !must_go).then(|| Self::without_room(stake, journal, cx).next()).flatten();
        if std::mem::replace(&mut self.awaited, awaited).is_some() && self.awaited.is_none() {
            // The guard must not rest on reads from before the wait.
            tied().flat_map(|(_, ids)| ids).for_each(|id| search.read_again(id));
        }
        // A long list, so it is asked for again only when nothing else stands in the way.
        let nodes = inventory.nodes.listing();
        let lacks_nodes =
            is_budgeted && !must_go && !nodes.succeeded_since(oldest) && nodes.failure().is_none();
        if self.awaited.is_some() || lacks_nodes { Progress::Wait } else { Progress::Done }
    }

    /// Its turn no longer matters.
    pub(crate) fn skip(&mut self) {
        *self = Self::default();
    }

    /// The budgets that it must wait for.
    pub(crate) fn without_room<'a>(
        stake: Stake<'_>,
        journal: &Journal,
        cx: &Context<'a>,
    ) -> impl Iterator<Item = String> + use<'a> {
        let (inventory, arrival) = (cx.inventory, journal.arrival());
        let ours = Self::tied_pods(stake, false, journal, cx);
        let ahead =
            inventory.nodes.excluded().chain(go_first(journal, cx)).filter(|it| *it != journal.instance());
        let ahead = BTreeSet::from_iter(ahead.filter_map(|it| inventory.nodes.name(it)));
        let count = |all: usize| all.try_into().unwrap_or(u32::MAX);
        inventory.budgets.answer().iter().filter_map(move |budget| {
            let (name, listed) = (budget.to_string(), inventory.budgets.call().fresh()?);
            let tied = ours.iter().filter(|(_, it)| !it.is_out && it.budgets.contains(&name)).count();
            let mut taken = inventory.tied.taken(&name, &arrival, listed);
            let is_ahead = |it: &&Pod| {
                counts(it) && budget.covers(it) && it.node.as_deref().is_some_and(|it| ahead.contains(it))
            };
            let pods = inventory.pods.values().flat_map(|it| it.answer()).filter(|_| !ahead.is_empty());
            taken.extend(pods.filter(is_ahead).map(|it| &*it.id.uid));
            (!turn::has_room(budget, count(tied), count(taken.len()))).then_some(name)
        })
    }

    /// What the other departures must know, by UID. `is_out`: the node has begun to leave.
    pub(crate) fn tied_pods(
        stake: Stake<'_>,
        is_out: bool,
        journal: &Journal,
        cx: &Context<'_>,
    ) -> Vec<(String, TiedPod)> {
        let tied = |(it, ids): (&Pod, &BTreeSet<BalancerId>)| {
            let budgets = cx.inventory.budgets.answer().iter().filter(|its| its.covers(it));
            let is_out =
                is_out || ids.iter().all(|id| journal.record().balancers[id].stage != Stage::Registered);
            let pod = TiedPod {
                budgets: budgets.map(ToString::to_string).collect(),
                balancers: ids.clone(),
                is_out,
            };
            (it.id.uid.clone(), pod)
        };
        stake.ties.live(stake.pods).filter(|(it, _)| counts(it)).map(tied).collect()
    }
}

/// Those that a drain by hand lets go first, whichever process drains them: the function's, which have deadlines to
/// meet, and the earlier drains by hand.
fn go_first<'a>(journal: &Journal, cx: &Context<'a>) -> impl Iterator<Item = &'a InstanceId> + use<'a> {
    let leaving = cx.inventory.balancers.leaving();
    let ours = leaving.get(journal.instance()).copied().flatten();
    leaving.iter().filter(move |(_, turn)| **turn < ours).map(|(instance, _)| instance)
}

/// Whether its budget counts it, and its eviction would bring a replacement.
fn counts(it: &Pod) -> bool {
    it.ready && it.state == PodState::Live && it.is_evictable()
}

#[cfg(test)]
mod tests {
    use offramp_model::{
        drain::{DisruptionBudget, Health},
        node::{Node, Sign},
    };

    use super::*;
    use crate::{
        action::Observation,
        cases::{by_hand, hold, hook},
        departure::fixture::{Own, Shared, id, pod},
    };

    #[test]
    fn only_a_hook_goes_out_of_turn_and_only_when_its_delay_must_begin() {
        let mut shared = Shared::new(&["web"]);

        for (notice, second, expected) in [
            (hook("a", 0), 1469, Progress::Wait),
            (hook("a", 0), 1470, Progress::Done),
            (by_hand(0), 1799, Progress::Wait),
            (hold(Sign::Deletion, 0), 419, Progress::Wait),
        ] {
            let (mut turn, mut it) = (Turn::default(), Own::new(notice, &shared));
            it.view(Node::default(), vec![pod("web")], 0);
            it.read("web", Some(Health::Healthy), true, &shared, 0);
            it.search.advance(&mut it.journal, &shared.at(0));
            let stake = Stake { pods: &it.pods, ties: &it.ties };
            let seen = [1, second].map(|second| {
                shared.observe(Observation::Pods(String::new(), Ok(Vec::new())), second);
                shared.observe(Observation::Budgets(Ok(vec![DisruptionBudget::default()])), second);
                turn.advance(stake, &mut it.search, &it.journal, &shared.at(second))
            });
            assert_eq!(
                (seen, it.search.unread().contains(&id("web"))),
                ([Progress::Wait, expected], expected == Progress::Done)
            );
        }
    }
}
