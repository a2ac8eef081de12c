//! What a drain would do, from the same observations and rules as a real one.

use std::collections::BTreeSet;

use jiff::SignedDuration;
use offramp_model::{
    drain::{
        Api, BalancerId, Look, MOST_REMARKS, Membership, Others, Plan, PlannedBalancer, PlannedPod, PodTarget,
    },
    node::{Pod, PodKind},
    rate::Budget,
    verdict::{self, Risk, Verdict},
};

use crate::{
    departure::{
        Context, Departure, LastTargetAction, Leaver, Phase, PodAction, Setup, WatchedPod, blocking_budgets,
        budgets, surge,
    },
    inventory::BalancerState,
    recurring::Recurring,
    wait::Need,
};

/// Whether all that it needs has been asked for once.
pub(super) fn has_read_enough(departure: &Departure, cx: &Context<'_>) -> bool {
    let (leaver, inventory) = (departure.leaver(), cx.inventory);
    let was_tried = |need: &Need| match need {
        Need::Lookup(query, _) if query.is_for_the_cluster() && !inventory.nodes.has_cluster() => true,
        Need::Lookup(query, _) => inventory.call(query).is_some_and(Recurring::was_tried),
        Need::Balancers(_) | Need::View(_) => true,
    };
    let node = &leaver.node;
    let has_looked_at_node = if node.is_unknown() {
        inventory.nodes.listing().is_failing()
    } else {
        node.is_absent() || node.inspection().was_tried()
    };
    let has_searched = leaver.search.has_tried_all(cx)
        || (Setup::of(leaver, cx).is_unknown()
            && leaver.search.has_read_all_that_it_can(&inventory.balancers));
    let was_read = |id: &BalancerId, call: fn(&BalancerState) -> &Recurring| {
        inventory.balancers.get(id).is_none_or(|balancer| call(balancer).was_tried())
    };
    departure.needs().iter().all(was_tried)
        && has_looked_at_node
        && has_searched
        && leaver
            .last_targets
            .zoned()
            .chain(leaver.doubts.zones())
            .all(|id| was_read(id, BalancerState::crossing))
        && leaver.record().balancers.keys().all(|id| was_read(id, BalancerState::delay_read))
}

pub(super) fn of(leaver: &Leaver, cx: &Context<'_>) -> Plan {
    let record = leaver.record();
    let mut balancers =
        Vec::from_iter(record.balancers.iter().map(|(id, member)| planned_balancer(id, member, cx)));
    balancers.sort_by(|a, b| a.name.cmp(&b.name));
    let pods = Vec::from_iter(leaver.pods.all().iter().map(|pod| planned_pod(pod, leaver, cx)));
    let (risks, warnings) = judged(leaver, cx);
    let mut cautions = Vec::from_iter(leaver.pods.residents().into_iter().flat_map(cautions));
    cautions.extend(surge::foreseen::lines(leaver).into_iter().take(MOST_REMARKS));
    cautions.extend(forecasts(leaver, cx).into_iter().take(MOST_REMARKS));
    Plan {
        instance: record.instance.clone(),
        node: record.node.clone(),
        estimated_seconds: estimate(&balancers, &pods, leaver, cx),
        balancers,
        pods,
        deadline_seconds: record.span().as_secs(),
        warnings: warnings.into_iter().collect(),
        risks,
        failures: failures(leaver, cx),
        cautions,
        pod_targets: pod_targets(leaver),
    }
}

/// The risks that the judge foresees, and the record's warnings with what it adds to them.
fn judged(leaver: &Leaver, cx: &Context<'_>) -> (Vec<String>, BTreeSet<String>) {
    let mut record = leaver.record().clone();
    for (id, action) in leaver.last_targets.actions() {
        let Some(membership) = record.balancers.get_mut(id) else { continue };
        let zone = membership.cover.before.map_or(Others::Staying, |look| look.zone);
        match action {
            LastTargetAction::Leave | LastTargetAction::Undecided => {}
            LastTargetAction::AwaitReplacement(_) | LastTargetAction::AwaitInZone => {
                membership.cover.after = Some(Look::COVERED)
            }
            LastTargetAction::EvictToGetReplacement | LastTargetAction::Abandon => {
                membership.cover.after = Some(Look { all: Others::Nothing, zone });
            }
        }
    }
    surge::foreseen::suppose_replaced(leaver, &mut record);
    let mut warnings = record.warnings.clone();
    let mut lines = Vec::new();
    match verdict::foresee(record, leaver.journal.lags(), cx.now) {
        Verdict::Clean => {}
        Verdict::Unproved(gaps) => warnings.extend(gaps.iter().take(MOST_REMARKS).map(ToString::to_string)),
        Verdict::AtRisk(risks) => {
            for risk in risks.iter().take(MOST_REMARKS * 2) {
                lines.push(risk.forecast());
                // The cautions have these.
                if !matches!(risk, Risk::LastTarget(_) | Risk::LastInZone { .. }) {
                    warnings.insert(risk.forecast());
                }
            }
        }
    }
    (lines, warnings)
}

fn planned_balancer(id: &BalancerId, membership: &Membership, cx: &Context<'_>) -> PlannedBalancer {
    PlannedBalancer {
        name: id.name().to_owned(),
        id: id.as_str().to_owned(),
        targets: membership.targets.to_vec(),
        stage: membership.stage,
        wait_seconds: membership.wait(cx.settings.nlb_settle).as_secs(),
        last_healthy: membership.last_healthy,
    }
}

fn planned_pod(watched: &WatchedPod, leaver: &Leaver, cx: &Context<'_>) -> PlannedPod {
    let (pod, around) = (watched.pod(), leaver.surroundings(Phase::Emptied, cx.now));
    let action = if pod.is_evictable() {
        if pod.critical { "evict last" } else { "evict" }
    } else if pod.kind == PodKind::DaemonSet && watched.next(around) == PodAction::Delete {
        "retire"
    } else {
        "stay"
    };
    let budgets = if pod.is_evictable() { &cx.inventory.budgets.answer()[..] } else { &[] };
    let blocking =
        blocking_budgets(pod, around.node_ready, budgets).iter().map(ToString::to_string).collect();
    PlannedPod {
        name: pod.id.to_string(),
        action,
        grace_seconds: pod.grace_seconds,
        blocking_budgets: blocking,
    }
}

fn pod_targets(leaver: &Leaver) -> Vec<(String, PodTarget)> {
    let mut all = Vec::new();
    for pod in leaver.record().pods.values() {
        all.extend(pod.targets.iter().map(|target| (pod.name.clone(), target.clone())));
    }
    all.sort_by_cached_key(|(pod, target)| (target.balancer.name().to_owned(), pod.clone()));
    all
}

/// In seconds: the calls, the guard's whole wait, the longest delay, and each round of pods.
fn estimate(balancers: &[PlannedBalancer], pods: &[PlannedPod], leaver: &Leaver, cx: &Context<'_>) -> i64 {
    let limit = Budget::elb(cx.settings.api_share_percent);
    let calls = limit.time_for(cx.inventory.balancers.all().len(), balancers.len());
    let is_guarded = !leaver.memberships.last_healthy().is_empty();
    let guard = if is_guarded { cx.settings.last_target_wait } else { SignedDuration::ZERO };
    let delay = balancers.iter().map(|balancer| balancer.wait_seconds).max().unwrap_or(0);
    let longest_grace =
        |action| pods.iter().filter(|pod| pod.action == action).map(|pod| i64::from(pod.grace_seconds)).max();
    let graces: i64 = ["evict", "evict last", "retire"].into_iter().filter_map(longest_grace).sum();
    (calls + guard).as_secs() + delay + graces
}

/// The waits and the risks that the steps would meet, by their own rules.
fn forecasts(leaver: &Leaver, cx: &Context<'_>) -> Vec<String> {
    let mut lines = Vec::new();
    for budget in budgets::awaited(leaver, cx) {
        lines.push(format!("it would wait for its turn, until the budget {budget} has room"));
    }
    for (id, action) in leaver.last_targets.actions() {
        match action {
            LastTargetAction::Leave | LastTargetAction::Undecided => {}
            _ if surge::foreseen::refills(id, leaver, cx) => {}
            LastTargetAction::AwaitReplacement(_) | LastTargetAction::AwaitInZone => {
                lines.push(format!("it would wait for a replacement that is on its way in {id}"));
            }
            LastTargetAction::EvictToGetReplacement | LastTargetAction::Abandon => {
                lines.push(format!("{id} has no other healthy target, so requests would be at risk"));
            }
        }
    }
    let zone = cx.inventory.zone(leaver.instance()).unwrap_or_default();
    for id in leaver.last_targets.zoned() {
        if cx.inventory.balancers.get(id).is_some_and(|balancer| !balancer.crosses_zones()) {
            lines.push(format!("{id} does not cross zones, and would have no healthy target in {zone}"));
        }
    }
    for id in leaver.ip_targets.uncovered().filter(|id| !surge::foreseen::refills(id, leaver, cx)) {
        lines.push(format!(
            "{id} has no healthy target that stays, so its last pod would wait for another's replacement"
        ));
    }
    let services = leaver.record().pods.values().flat_map(|pod| &pod.services);
    let uncovered =
        services.filter(|service| service.cover.before.is_some_and(|look| look.all == Others::Leaving));
    for name in BTreeSet::from_iter(uncovered.map(|service| &service.name)) {
        lines.push(format!(
            "the Service {name} has no Ready pod that stays, so its last would wait for another's replacement"
        ));
    }
    lines
}

/// What `kubectl drain` would ask about.
fn cautions(pod: &Pod) -> Vec<String> {
    let mut lines = Vec::new();
    for (applies, why) in [
        (pod.uncontrolled, "has no controller, so nothing will start it again"),
        (pod.local_data, "keeps data in an emptyDir volume, which will be lost"),
        (pod.do_not_disrupt, "is marked not to be disrupted, and will be evicted all the same"),
    ] {
        if applies && pod.is_evictable() {
            lines.push(format!("pod {} {why}", pod.id));
        }
    }
    lines
}

/// The hints, tags and bindings only order the search, so a plan is whole without them.
fn failures(leaver: &Leaver, cx: &Context<'_>) -> Vec<String> {
    let (inventory, setup) = (cx.inventory, Setup::of(leaver, cx));
    let mut calls = vec![
        &inventory.addresses,
        inventory.nodes.listing(),
        inventory.budgets.call(),
        leaver.node.inspection(),
    ];
    calls.extend(Api::BOTH.map(|api| inventory.balancers.listing(api)));
    if setup.is_unknown() {
        calls.push(inventory.instances.call());
    }
    calls.extend(inventory.terms.values().map(|terms| terms.call()));
    calls.extend(inventory.balancers.all().flat_map(|balancer| [balancer.read(), balancer.delay_read()]));
    let failures =
        BTreeSet::from_iter(calls.into_iter().filter_map(Recurring::failure).chain(setup.why_wrong()));
    failures.into_iter().cloned().collect()
}
