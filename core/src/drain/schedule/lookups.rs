//! When to read the table's hints, Auto Scaling, EC2 and Kubernetes. One listing serves every departure.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};

use crate::{
    drain::{
        departure::{Context, Standing, TERMS_LIFE},
        model::{Action, Notice, Recurring, Step},
        rules::{guard, setup::Setup},
    },
    ids::InstanceId,
    seconds,
};

/// For a Node that was not there, in case it was about to join.
const RELIST_NODES: SignedDuration = seconds(60);
/// For an instance that EC2 does not show yet, and for volumes that are detaching.
const ASK_AGAIN: SignedDuration = seconds(1);
/// Until a guard needs them fresh, Services only tell which pods deserve a warning.
const RELIST_SERVICES: SignedDuration = seconds(300);

pub(super) fn due(departures: &[Standing<'_>], cx: &Context<'_>) -> Vec<Action> {
    let (inventory, now) = (cx.inventory, cx.now);
    let (balancers, nodes) = (&inventory.balancers, &inventory.nodes);
    let any = |wants: &dyn Fn(&Standing<'_>) -> bool| departures.iter().any(wants);
    let those = |wants: &dyn Fn(&Standing<'_>) -> bool| -> Vec<InstanceId> {
        departures.iter().filter(|it| wants(it)).map(|it| it.journal.instance().clone()).collect()
    };
    let mut calls = Vec::new();
    let mut ask = |call: &Recurring, wanted: bool, action: Action| {
        calls.extend((wanted && call.is_free(now)).then_some(action))
    };

    ask(balancers.hints(), balancers.hints().fresh().is_none(), Action::ReadHints);

    let lacks_terms = departures.iter().filter(|it| !it.knows_terms || it.record().terms_pending);
    let groups: BTreeSet<&str> =
        lacks_terms.filter_map(|it| it.record().notices.iter().find_map(Notice::group)).collect();
    for group in groups {
        let call = inventory.terms.get(group).map(|it| it.call().clone()).unwrap_or_default();
        ask(&call, call.is_older_than(TERMS_LIFE, now), Action::ReadTerms { group: group.to_owned() });
    }

    let instances = those(&|it| it.setup().contains(&Setup::Unknown));
    let call = inventory.instances.call();
    let is_new = any(&|it| !call.since(it.search.joined()));
    ask(
        call,
        !instances.is_empty() && (is_new || call.is_older_than(ASK_AGAIN, now)),
        Action::ReadInstances { instances },
    );

    let instances = those(&|it| {
        let mut sighted = it.exits.by_address().intersection(it.exits.registered());
        let checked = it.claims.read_at();
        balancers.any_is_by_address()
            && (checked.is_none() || sighted.any(|id| Some(it.record().balancers[id].read) > checked))
    });
    ask(&inventory.addresses, !instances.is_empty(), Action::ReadAddresses { instances });

    if nodes.has_cluster() {
        // A cluster that was deleted shows here too.
        let uncounted = |it: &Standing<'_>| {
            it.awaits_label() && !nodes.listing().since(it.search.joined()) && it.record().is_hold_only()
        };
        let wanted = any(&|it| {
            it.node.is_unknown()
                || uncounted(it)
                || (it.node.is_absent() && nodes.listing().is_older_than(RELIST_NODES, now))
        });
        ask(nodes.listing(), wanted, Action::ListNodes);

        let wanted = any(&|it| it.awaits_label() && !balancers.bindings().since(it.search.joined()));
        ask(balancers.bindings(), wanted, Action::ListBindings);

        let services = inventory.services.call();
        let wanted = any(&|it| {
            let held = matches!(it.guard, Some(guard::Verdict::HoldUntil(_)));
            let serving = !it.supposed && !it.pods.all().is_empty() && !it.pods.has_traffic_moved();
            (held && !services.since(it.search.joined()))
                || (serving && services.is_older_than(RELIST_SERVICES, now))
        });
        ask(services, wanted, Action::ListServices);

        let budgets = inventory.budgets.call();
        let wanted = any(&|it| {
            let names = || it.supposed || it.pods.all().iter().any(|pod| pod.is_refused_by_a_budget());
            // Before a refusal, they only tell which evictions to ask for first.
            let needed = if names() { it.search.joined() } else { Timestamp::MIN };
            !it.pods.all().is_empty() && !it.record().is_hold_only() && !budgets.since(needed)
        });
        ask(budgets, wanted, Action::ListBudgets);

        let attachments = inventory.attachments.call();
        let wanted = any(&|it| {
            let since = it.record().at(Step::Evicted).filter(|_| !it.record().reached(Step::VolumesDetached));
            since.is_some_and(|since| !attachments.since(since) || attachments.is_older_than(ASK_AGAIN, now))
        });
        ask(attachments, wanted, Action::ListAttachments);
    }

    if any(&|it| !it.supposed && it.record().reached(Step::Found)) {
        calls.extend(balancers.new_hints().map(Action::SaveHints));
    }
    calls
}
