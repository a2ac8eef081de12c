//! What a drain would do, from the same observations and rules as a real one.

use jiff::SignedDuration;
use offramp_model::{
    drain::{Api, MOST_REMARKS, Plan, PlannedBalancer, PlannedPod},
    node::{Pod, PodKind},
    rate::Budget,
};

use super::rules::evict;
use crate::{
    blocker::Blocker,
    departure::{Demand, WatchedPod},
    recurring::Recurring,
    rules::{
        evict::{Next, Phase},
        guard::Stand,
        setup::Setup,
    },
};

/// Whether each read that its plan needs has been tried.
pub(super) fn is_surveyed(it: &Demand<'_>) -> bool {
    let inventory = it.cx.inventory;
    let tried = |call: &Recurring| call.fresh().is_some() || call.failure().is_some();
    let node = match it.node.view() {
        Some(_) => {
            (it.pods.all().is_empty() || tried(inventory.budgets.call())) && tried(inventory.services.call())
        }
        None if it.node.is_unknown() => inventory.nodes.listing().failure().is_some(),
        None => it.node.is_absent() || it.node.inspection().failure().is_some(),
    };
    let terms =
        !it.record().terms_pending || inventory.terms.values().any(|terms| terms.call().failure().is_some());
    let unplaced = it.setup().contains(&Setup::Unknown);
    let searched = it.search.has_tried_all(it.cx)
        || (unplaced && it.search.has_read_all_that_it_can(&inventory.balancers));
    let delay_tried = |id| inventory.balancers.get(id).is_none_or(|known| tried(known.delay_read()));
    let zones_tried = |id| inventory.balancers.get(id).is_none_or(|known| tried(known.crossing()));
    node && it.guard.zoned().all(zones_tried)
        && terms
        && searched
        && (!unplaced || tried(inventory.instances.call()))
        && it.record().balancers.keys().all(delay_tried)
}

pub(super) fn preview(it: &Demand<'_>) -> Plan {
    let (record, settings, inventory) = (it.record(), it.cx.settings, it.cx.inventory);
    let planned =
        |(id, membership): (&offramp_model::drain::BalancerId, &offramp_model::drain::Membership)| {
            PlannedBalancer {
                name: id.name().to_owned(),
                id: id.as_str().to_owned(),
                targets: membership.targets.to_vec(),
                stage: membership.stage,
                wait_seconds: membership.wait(settings.nlb_settle).as_secs(),
                last_healthy: membership.last_healthy,
            }
        };
    let mut balancers: Vec<_> = record.balancers.iter().map(planned).collect();
    balancers.sort_by(|a, b| a.name.cmp(&b.name));
    let pods: Vec<_> = it.pods.all().iter().map(|pod| planned_pod(pod, it)).collect();

    let guard = if it.memberships.last_healthy().is_empty() {
        SignedDuration::ZERO
    } else {
        settings.last_target_wait
    };
    let calls =
        Budget::elb(settings.api_share_percent).time_for(inventory.balancers.all().len(), balancers.len());
    let wait = balancers.iter().map(|it| it.wait_seconds).max().unwrap_or(0);
    let grace =
        |action| pods.iter().filter(|pod| pod.action == action).map(|pod| i64::from(pod.grace_seconds)).max();
    let graces: i64 = ["evict", "evict last", "retire"].into_iter().filter_map(grace).sum();

    let of_pods =
        record.pods.values().flat_map(|pod| pod.targets.iter().map(|it| (pod.name.clone(), it.clone())));
    let mut pod_targets = Vec::from_iter(of_pods);
    pod_targets.sort_by(|(a, its), (b, others)| (its.balancer.name(), a).cmp(&(others.balancer.name(), b)));
    let cautions = it.pods.residents().into_iter().flat_map(cautions).chain(forecasts(it)).collect();
    Plan {
        instance: record.instance.clone(),
        node: record.node.clone(),
        balancers,
        pods,
        estimated_seconds: (calls + guard).as_secs() + wait + graces,
        deadline_seconds: record.span().as_secs(),
        warnings: record.warnings.iter().cloned().collect(),
        failures: failures(it),
        cautions,
        pod_targets,
    }
}

/// The waits and the risks that the steps would meet, by their own rules.
fn forecasts(it: &Demand<'_>) -> Vec<String> {
    let (inventory, record) = (it.cx.inventory, it.record());
    let turns = it
        .budgets_without_room()
        .map(|name| format!("it would wait for its turn, until the budget {name} has room"));
    let stands = it.guard.stands().filter_map(|(id, stand)| match stand {
        Stand::Leave => None,
        Stand::Await => Some(format!("it would wait for a replacement that is on its way in {id}")),
        Stand::Provoke | Stand::Abandon => {
            Some(format!("{id} has no other healthy target, so requests would be at risk"))
        }
    });
    let zones =
        it.guard.zoned().filter(|id| inventory.balancers.get(id).is_some_and(|it| !it.crosses_zones()));
    let zone = inventory.zone(&record.instance).unwrap_or_default();
    let zones =
        zones.map(|id| format!("{id} does not cross zones, and would have no healthy target in {zone}"));
    let paced = it
        .targets
        .blockers(record, it.cx)
        .filter(|it| matches!(it, Blocker::Paced(_)))
        .map(|it| it.to_string());
    turns.chain(stands).chain(zones).chain(paced).filter(|_| it.dry_run).take(MOST_REMARKS).collect()
}

fn planned_pod(it: &WatchedPod, departure: &Demand<'_>) -> PlannedPod {
    let (pod, around) =
        (it.pod(), departure.pods.surroundings(Phase::Emptied, departure.journal, departure.cx.now));
    let action = match pod.kind {
        _ if pod.is_evictable() && pod.critical => "evict last",
        _ if pod.is_evictable() => "evict",
        PodKind::DaemonSet if it.next(around) == Next::Delete => "retire",
        _ => "stay",
    };
    let budgets = if pod.is_evictable() { &departure.cx.inventory.budgets.answer()[..] } else { &[] };
    let blocking_budgets =
        evict::blocking(it.pod(), around.node_ready, budgets).iter().map(ToString::to_string).collect();
    PlannedPod { name: pod.id.to_string(), action, grace_seconds: pod.grace_seconds, blocking_budgets }
}

fn cautions(it: &Pod) -> impl Iterator<Item = String> {
    let all = [
        (it.uncontrolled, "has no controller, so nothing will start it again"),
        (it.local_data, "keeps data in an emptyDir volume, which will be lost"),
        (it.do_not_disrupt, "is marked not to be disrupted, and will be evicted all the same"),
    ];
    all.into_iter()
        .filter(|(applies, _)| *applies && it.is_evictable())
        .map(|(_, why)| format!("pod {} {why}", it.id))
}

/// The hints, tags and bindings only order the search, so a plan is whole without them.
fn failures(it: &Demand<'_>) -> Vec<String> {
    let inventory = it.cx.inventory;
    let setup = it.setup();
    let shared =
        [&inventory.addresses, inventory.nodes.listing(), inventory.budgets.call(), it.node.inspection()];
    let calls = (shared.into_iter().chain(Api::BOTH.map(|api| inventory.balancers.listing(api))))
        .chain(setup.contains(&Setup::Unknown).then(|| inventory.instances.call()))
        .chain(inventory.terms.values().map(|terms| terms.call()))
        .chain(inventory.balancers.all().flat_map(|known| [known.read(), known.delay_read()]));
    let wrong = setup.iter().filter_map(Setup::why_wrong);
    let failures: std::collections::BTreeSet<_> =
        calls.filter_map(Recurring::failure).chain(wrong).cloned().collect();
    failures.into_iter().collect()
}
