//! When to read the table's hints, Auto Scaling, EC2 and Kubernetes. One listing serves every departure.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use offramp_model::ids::InstanceId;

use crate::{
    action::Action,
    departure::{Context, Wants},
    recurring::Recurring,
};

/// Each takes a call, and the first answers of a longer lookup would be stale by its end.
const MOST_ADDRESSES: usize = 40;

type Oldest<'a> = fn(&Wants<'a>) -> Option<Timestamp>;

pub(super) fn due<'a>(wants: &[(&InstanceId, Wants<'a>)], cx: &Context<'_>) -> Vec<Action> {
    let (inventory, now) = (cx.inventory, cx.now);
    let (balancers, nodes) = (&inventory.balancers, &inventory.nodes);
    let is_due = |call: &Recurring, oldest| call.is_free(now) && !call.succeeded_since(oldest);
    let mut calls = Vec::from_iter(is_due(balancers.hints(), Timestamp::MIN).then_some(Action::ReadHints));
    for (group, oldest) in BTreeMap::from_iter(wants.iter().filter_map(|(_, it)| it.terms)) {
        let due = inventory.terms.get(group).is_none_or(|it| is_due(it.call(), oldest));
        calls.extend(due.then(|| Action::ReadTerms { group: group.to_owned() }));
    }

    // Who wants the call, if it is due for any of them.
    let wanting = |call: &Recurring, oldest: Oldest<'a>| {
        let wanting = wants.iter().filter_map(move |(instance, it)| Some((*instance, oldest(it)?)));
        let due = wanting.clone().any(|(_, oldest)| is_due(call, oldest));
        due.then(|| wanting.map(|(instance, _)| instance.clone()).collect())
    };
    let instances = wanting(inventory.instances.call(), |it| it.instance);
    calls.extend(instances.map(|instances| Action::ReadInstances { instances }));
    let instances = wanting(&inventory.addresses, |it| it.addresses);
    calls.extend(instances.map(|instances| Action::ReadAddresses { instances }));

    calls.extend(wanting(inventory.zones.call(), |it| it.zones).map(|_| Action::ListZones));
    let addresses =
        BTreeSet::from_iter(wants.iter().flat_map(|(_, it)| &it.holders).take(MOST_ADDRESSES).copied());
    let due = !addresses.is_empty() && inventory.holders.call().is_free(now);
    calls.extend(due.then_some(Action::FindAddresses(addresses)));
    let mut namespaces = BTreeSet::from_iter(wants.iter().flat_map(|(_, it)| &it.pods));
    namespaces.retain(|(name, oldest)| inventory.pods.get(*name).is_none_or(|it| is_due(it.call(), *oldest)));
    for namespace in BTreeSet::from_iter(namespaces.into_iter().map(|(name, _)| (*name).to_owned())) {
        calls.push(Action::ListPods { namespace });
    }

    let listings: [(_, Oldest<'a>, _); _] = [
        (nodes.listing(), |it| it.nodes, Action::ListNodes),
        (balancers.bindings(), |it| it.bindings, Action::ListBindings),
        (inventory.services.call(), |it| it.services, Action::ListServices),
        (inventory.budgets.call(), |it| it.budgets, Action::ListBudgets),
        (inventory.attachments.call(), |it| it.attachments, Action::ListAttachments),
    ];
    let listings = listings.into_iter().filter(|_| nodes.has_cluster());
    calls.extend(listings.filter_map(|(call, oldest, action)| wanting(call, oldest).and(Some(action))));
    calls
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        action::Observation,
        cases::{at, instance},
        departure::fixture::Shared,
    };

    #[test]
    fn one_listing_serves_all_who_want_it_and_is_made_again_only_for_one_that_needs_it_fresher() {
        let (mut shared, both) = (Shared::new(&[]), [instance(1), instance(2)]);
        let mut calls = |oldest: [u32; 2], answer: Option<Observation>, second| {
            answer.into_iter().for_each(|it| shared.observe(it, second));
            let wants =
                [0, 1].map(|it| (&both[it], Wants { budgets: Some(at(oldest[it])), ..Wants::default() }));
            let calls = due(&wants, &shared.at(second));
            calls.iter().for_each(|call| shared.inventory.begin(call, at(second)));
            format!("{calls:?}")
        };
        assert_eq!(calls([0, 0], None, 1), "[ReadHints]");
        assert_eq!([calls([1, 2], None, 2), calls([1, 2], None, 3)], ["[ListBudgets]", "[]"]);
        let failed = Some(Observation::Budgets(Err("denied".into())));
        assert_eq!([calls([1, 2], failed, 4), calls([1, 2], None, 5)], ["[]", "[ListBudgets]"]);
        assert_eq!(calls([1, 2], Some(Observation::Budgets(Ok(Vec::new()))), 6), "[]");
    }
}
