//! The node's tied pods in their budgets' `status.disruptedPods`, so that every tool sees the room as spent.
//!
//! An entry refuses its own pod's eviction too, so it is given back just before that, and however the departure ends. One
//! that we cannot give back lapses in two minutes.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use offramp_model::{
    drain::{BudgetId, DisruptionBudget, RENEW_ENTRIES, Spend, Spent},
    node::PodId,
};

use crate::{
    action::Failure,
    inventory::Lookup,
    recurring::{Recurring, Timing},
};

/// What a node takes from one budget.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Share {
    pub budget: BudgetId,
    pub pods: Vec<PodId>,
    /// How many of them must fit for the node to leave.
    pub at_least: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Written {
    Pending,
    Entered,
    /// A budget had no room after all, or we have just learned that we may not write it.
    Refused,
}

/// What we know of our entries in one budget.
#[derive(Debug, Default)]
struct Account {
    /// Those that have an entry, or may have.
    entered: BTreeSet<PodId>,
    /// Those that the last answered call asked for, and when.
    asked: Vec<PodId>,
    asked_at: Timestamp,
}

#[derive(Debug, Default)]
pub(crate) struct Entries {
    accounts: BTreeMap<BudgetId, Account>,
    wanted: Vec<Share>,
    /// Those that are about to be evicted, and since when.
    evicting: BTreeMap<PodId, Timestamp>,
    /// Every pod that has had an entry.
    spent_on: BTreeSet<PodId>,
    is_refused: bool,
    is_denied: bool,
    call: Recurring,
    /// The last call that was answered. No older listing says anything of our entries.
    answered_at: Timestamp,
}

impl Entries {
    pub(super) fn is_denied(&self) -> bool {
        self.is_denied
    }

    pub(super) fn failure(&self) -> Option<&Failure> {
        self.call.failure()
    }

    pub(super) fn failing_since(&self) -> Option<Timestamp> {
        self.call.failing_since()
    }

    pub(super) fn was_spent_on(&self, pod: &PodId) -> bool {
        self.spent_on.contains(pod)
    }

    /// Whether the shares have been entered. A refusal is told once.
    pub(super) fn insist_on(&mut self, shares: &[Share]) -> Written {
        if std::mem::take(&mut self.is_refused) {
            return Written::Refused;
        }
        let was_asked =
            |share: &Share| self.accounts.get(&share.budget).is_some_and(|account| !account.asked.is_empty());
        if self.is_denied || shares.iter().all(was_asked) { Written::Entered } else { Written::Pending }
    }

    /// From now on, only these should have entries.
    pub(super) fn want(&mut self, mut shares: Vec<Share>) {
        for share in &mut shares {
            share.pods.retain(|pod| !self.evicting.contains_key(pod));
        }
        shares.retain(|share| !share.pods.is_empty());
        for (budget, account) in &mut self.accounts {
            if !shares.iter().any(|share| share.budget == *budget) {
                account.asked.clear();
            }
        }
        self.wanted = shares;
    }

    /// An earlier invocation may have entered these.
    pub(super) fn adopt(&mut self, shares: &[Share], budgets: &Lookup<Vec<DisruptionBudget>>) {
        if self.call.is_busy() || shares.is_empty() {
            return;
        }
        for budget in budgets
            .newer_than(self.answered_at)
            .into_iter()
            .flatten()
            .filter(|budget| !budget.disrupted.is_empty())
        {
            let Some(share) = shares.iter().find(|share| share.budget == budget.id()) else { continue };
            for pod in share.pods.iter().filter(|pod| budget.disrupted.contains_key(&pod.name)) {
                self.accounts.entry(share.budget.clone()).or_default().entered.insert(pod.clone());
            }
        }
    }

    /// Has the pod's entry given back. Gives since when it has waited for that, if it still must: another pod's entry could
    /// refuse it as well as its own.
    pub(super) fn before_eviction(&mut self, pod: &PodId, now: Timestamp) -> Option<Timestamp> {
        if self.accounts.is_empty() && !self.call.is_busy() {
            return None;
        }
        let since = *self.evicting.entry(pod.clone()).or_insert(now);
        let is_entered =
            |account: &Account| account.entered.iter().any(|pod| self.evicting.contains_key(pod));
        if self.call.is_busy() || self.accounts.values().any(is_entered) { Some(since) } else { None }
    }

    /// If it was refused, it is entered again while there is room.
    pub(super) fn on_eviction(&mut self, pod: &PodId) {
        self.evicting.remove(pod);
    }

    /// Whether no entry is left, as far as we can tell.
    pub(super) fn are_given_back(&self) -> bool {
        !self.call.is_busy() && self.accounts.values().all(|account| account.entered.is_empty())
    }

    /// The calls that would give them all back.
    pub(super) fn refunds(&mut self, node: &str) -> Vec<Spend> {
        for share in std::mem::take(&mut self.wanted) {
            // A call for these may be under way.
            self.accounts.entry(share.budget).or_default().entered.extend(share.pods);
        }
        let spends = self.accounts.keys().map(|budget| self.spend(budget, node));
        spends.filter(|spend| !spend.give_back.is_empty() && !self.is_denied).collect()
    }

    /// Giving back comes first, and then each budget in the order of their names.
    pub(super) fn next_call(&mut self, node: &str, now: Timestamp) -> Option<Spend> {
        if self.is_denied || self.is_refused || !self.call.is_free(now) {
            return None;
        }
        let mut spends = Vec::from_iter(self.accounts.keys().map(|budget| self.spend(budget, node)));
        spends.retain(|spend| !spend.give_back.is_empty());
        for share in &self.wanted {
            let is_current =
                |account: &Account| account.asked == share.pods && now < account.asked_at + RENEW_ENTRIES;
            if !self.accounts.get(&share.budget).is_some_and(is_current) {
                spends.push(self.spend(&share.budget, node));
            }
        }
        let spend = spends.into_iter().next()?;
        self.call.start();
        Some(spend)
    }

    fn spend(&self, budget: &BudgetId, node: &str) -> Spend {
        let share = self.wanted.iter().find(|share| share.budget == *budget);
        let wanted = share.map(|share| share.pods.clone()).unwrap_or_default();
        let entered = self.accounts.get(budget).into_iter().flat_map(|account| &account.entered);
        Spend {
            budget: budget.clone(),
            node: node.to_owned(),
            give_back: entered.filter(|pod| !wanted.contains(pod)).cloned().collect(),
            at_least: share.map_or(0, |share| share.at_least),
            wanted,
        }
    }

    pub(super) fn on_answer(&mut self, spend: Spend, result: Result<Spent, Failure>, timing: Timing) {
        let result = match result {
            Ok(Spent::Stale) => Err(format!("the status of the budget {} is behind its spec", spend.budget)),
            result => result,
        };
        self.answered_at = timing.now;
        let account = self.accounts.entry(spend.budget).or_default();
        match self.call.finish(result, timing) {
            // It may have worked all the same.
            None | Some(Spent::Stale) => return account.entered.extend(spend.wanted),
            Some(Spent::Entered(pods)) => {
                self.spent_on.extend(pods.iter().cloned());
                account.entered = pods;
            }
            Some(Spent::Gone) => account.entered.clear(),
            Some(Spent::NoRoom) => {
                account.entered.retain(|pod| !spend.give_back.contains(pod));
                self.is_refused = true;
                return;
            }
            Some(Spent::Denied) => {
                self.accounts.clear();
                self.is_denied = true;
                self.is_refused = true;
                return;
            }
        }
        account.asked = spend.wanted;
        account.asked_at = timing.began;
    }

    /// Once the node is out, a refusal changes nothing.
    pub(super) fn forget_refusal(&mut self) {
        self.is_refused = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        cases::at,
        departure::fixture::{pod, timing},
    };

    fn share(name: &str) -> Share {
        Share {
            budget: BudgetId { namespace: String::new(), name: name.into() },
            pods: vec![pod(name).id],
            at_least: 1,
        }
    }

    fn grant(entries: &mut Entries, second: u32) -> Option<Spend> {
        let spend = entries.next_call("a", at(second))?;
        entries.on_answer(
            spend.clone(),
            Ok(Spent::Entered(spend.wanted.iter().cloned().collect())),
            timing(second),
        );
        Some(spend)
    }

    #[test]
    fn takes_budgets_in_order_and_gives_all_back_if_one_has_no_room() {
        let (mut entries, shares) = (Entries::default(), vec![share("api"), share("web")]);
        entries.want(shares.clone());
        assert_eq!(grant(&mut entries, 1).unwrap().budget.name, "api");
        assert_eq!(entries.insist_on(&shares), Written::Pending);
        let second = entries.next_call("a", at(1)).unwrap();
        entries.on_answer(second, Ok(Spent::NoRoom), timing(1));
        assert_eq!(entries.insist_on(&shares), Written::Refused);
        entries.want(Vec::new());
        assert_eq!(grant(&mut entries, 2).unwrap().give_back, [pod("api").id]);
        assert!(entries.are_given_back() && grant(&mut entries, 99).is_none());
    }

    #[test]
    fn renews_an_entry_and_gives_it_back_before_its_pods_eviction() {
        let (mut entries, web) = (Entries::default(), pod("web").id);
        entries.want(vec![share("web")]);
        assert_eq!([1, 20, 21].map(|second| grant(&mut entries, second).is_some()), [true, false, true]);
        assert_eq!(entries.before_eviction(&web, at(22)), Some(at(22)));
        entries.want(vec![share("web")]);
        assert_eq!(grant(&mut entries, 22).unwrap().give_back, std::slice::from_ref(&web));
        assert_eq!(entries.before_eviction(&web, at(22)), None);
    }
}
