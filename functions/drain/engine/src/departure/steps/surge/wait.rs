//! Which pods to release, and for how long the departure waits.

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Stage, Step},
    marks::Mark,
    node::Pod,
    seconds,
    surge::{Change, Standing, Surged},
};

use super::{Outlook, PodChange, outlook};
use crate::{
    blocker::Blocker,
    departure::{Context, LOOK_AGAIN, Leaver},
    rules::deadline::patience,
    wait::{Progress, Wait, wait_on_any},
};

/// Most clusters have no namespace that asks, so a listing that keeps failing is soon done without.
const MOST_FAILURES: u32 = 3;
/// For a ReplicaSet to adopt a pod that was put back, and so to stop backing off.
const ADOPTION: SignedDuration = seconds(2);

pub(super) fn for_replacements(leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
    if is_too_late(leaver) {
        return Ok(());
    }
    let asking = &cx.inventory.surge_namespaces;
    let is_unread = asking.known().is_none() && asking.call().failures() < MOST_FAILURES;
    let is_unviewed = !asking.answer().is_empty() && !leaver.pods.has_viewed();
    if (is_unread || is_unviewed) && leaver.is_patient(cx.now) {
        return Wait::on(Blocker::Cluster(asking.call().failure().cloned())).pause();
    }
    if leaver.surge.pods.is_empty() || would_prolong_an_outage(leaver, cx) {
        return Ok(());
    }

    let limit = last_moment(leaver, cx);
    let (mut blockers, mut changes) = (Vec::new(), Vec::<PodChange>::new());
    for (pod, outlook) in &leaver.surge.pods {
        let (blocker, change) = next(pod, outlook, limit, leaver, cx);
        // Such a pod is released only so that it loses nothing by the others' wait.
        if !outlook::is_out(pod, leaver) {
            blockers.extend(blocker);
        }
        let is_alike = |other: &PodChange| {
            matches!(other.change, Change::Release(_)) && other.pod.controller == pod.controller
        };
        if !changes.iter().any(is_alike) {
            changes.extend(change);
        }
    }
    leaver.surge.wanted.extend(changes);
    if !blockers.is_empty() {
        read_balancers_again(leaver, cx);
    }
    let count = blockers.len();
    wait_on_any(Blocker::first_of(blockers.into_iter(), count))
}

fn is_too_late(leaver: &Leaver) -> bool {
    let Leaver { node, gate, journal, .. } = leaver;
    let is_evicting = journal.record().reached(Step::Evicting) || gate.is_letting_go();
    leaver.policy().is_urgent() || node.is_absent() || node.is_dead() || is_evicting
}

/// Whether a load balancer is dark until one of the node's pods has been evicted, since we cannot release that pod.
fn would_prolong_an_outage(leaver: &Leaver, cx: &Context<'_>) -> bool {
    let surge = &leaver.surge;
    let is_dark = |pod: &Pod| {
        let mut balancers = outlook::balancers(pod, leaver, cx).into_iter();
        pod.is_evictable()
            && outlook::is_out(pod, leaver)
            && balancers.any(|id| surge.is_covered(id) == Some(false))
    };
    let gets_its_replacement = |pod: &Pod| {
        let outlook = surge.pods.iter().find(|(other, _)| other.id == pod.id).map(|(_, outlook)| outlook);
        let has_failed = matches!(surge.state(pod, leaver.record()), Some(Surged::Undone | Surged::Refused));
        !has_failed && !matches!(outlook, None | Some(Outlook::Never(_)))
    };
    leaver.ties.live(&leaver.pods).any(|(pod, _)| is_dark(pod) && !gets_its_replacement(pod))
}

/// It leaves the later steps the time that they need, unless that is more than half.
fn last_moment(leaver: &Leaver, cx: &Context<'_>) -> Timestamp {
    let (record, times) = (leaver.record(), leaver.times());
    let mut needed = SignedDuration::ZERO;
    if !leaver.node.is_taken_out() {
        let registered = record.balancers.values().filter(|membership| membership.stage == Stage::Registered);
        needed +=
            registered.map(|membership| membership.wait(cx.settings.nlb_settle)).max().unwrap_or_default();
    }
    if leaver.policy().empties_the_node() {
        needed += leaver.surge.pods.iter().map(|(pod, _)| pod.grace()).max().unwrap_or_default();
    }
    times.deregister_by(needed).max(times.halfway())
}

/// What the pod keeps the departure waiting for, and what to do to it.
fn next(
    pod: &Pod,
    outlook: &Outlook,
    limit: Timestamp,
    leaver: &Leaver,
    cx: &Context<'_>,
) -> (Option<Blocker>, Option<PodChange>) {
    let (surge, now) = (&leaver.surge, cx.now);
    let end = |since: Timestamp| limit.min(since.min(now) + cx.settings.last_target_wait);
    let before = |end: Timestamp, blocker: Blocker| if now < end { Some(blocker) } else { None };
    let awaited = |since| before(end(since), Blocker::Surge { pod: pod.id.to_string(), until: end(since) });
    let unsettled = || Blocker::SurgeUnsettled { pod: pod.id.to_string(), failure: failure(pod, leaver, cx) };
    let order = |change, why: &str| Some(PodChange { pod: pod.clone(), change, why: why.into() });
    let released_at = pod.release.as_ref().map(|release| release.at);
    let began = released_at.or(leaver.record().at(Step::Found)).unwrap_or(now);
    // A call that is under way at the end is still worth its answer.
    let overtime = end(began) + leaver.times().patience(patience::CLUSTER) / 2;

    match (surge.state(pod, leaver.record()), outlook) {
        (Some(Surged::Undone), _) => (before(surge.changed_at + ADOPTION, unsettled()), None),
        (Some(Surged::Refused | Surged::Unfinished), _) | (_, Outlook::Covered | Outlook::Never(_)) => {
            (None, None)
        }
        (_, Outlook::Unknown | Outlook::Last) => (before(overtime, unsettled()), None),
        (_, Outlook::Coming(created)) => (awaited(*created), None),
        (None, Outlook::Release(deployment)) => {
            let is_closed = leaver.node.has(Mark::Cordon) || leaver.node.is_taken_out();
            if now >= end(now) || (!is_closed && leaver.node.is_past(Mark::Cordon, &leaver.journal, now)) {
                (None, None)
            } else if is_closed && leaver.gate.is_confirmed(&leaver.journal) {
                (Some(unsettled()), order(Change::Release(deployment.clone()), "it is the last that serves"))
            } else {
                (Some(unsettled()), None)
            }
        }
        (Some(_), Outlook::Release(_)) => (None, None),
        (_, Outlook::Released { standing, .. }) if standing.remedy().is_some() => {
            (before(overtime, unsettled()), None)
        }
        (
            _,
            Outlook::Released { is_last: false, .. } | Outlook::Released { standing: Standing::Futile, .. },
        ) => (None, None),
        (_, Outlook::Released { standing: Standing::Missing, .. }) if now >= end(began) => {
            (before(overtime, unsettled()), order(Change::PutBack, "no replacement was created in time"))
        }
        (_, Outlook::Released { .. }) => (awaited(began), None),
    }
}

fn failure(pod: &Pod, leaver: &Leaver, cx: &Context<'_>) -> Option<String> {
    let (inventory, namespace) = (cx.inventory, &pod.id.namespace);
    let calls = [
        Some(&leaver.surge.call),
        inventory.pods.get(namespace).map(|pods| pods.call()),
        inventory.owners.get(namespace).map(|owners| owners.call()),
        Some(inventory.budgets.call()),
        Some(inventory.services.call()),
    ];
    calls.into_iter().flatten().find_map(|call| call.failure()).cloned()
}

/// Only a read shows that a replacement serves, or that a pod which is out has left its load balancer dark.
fn read_balancers_again(leaver: &mut Leaver, cx: &Context<'_>) {
    let gap = leaver.times().patience(LOOK_AGAIN);
    let awaited =
        leaver.surge.pods.iter().filter(|(_, outlook)| *outlook != Outlook::Covered).map(|(pod, _)| pod);
    let out = leaver.ties.live(&leaver.pods).map(|(pod, _)| pod).filter(|pod| outlook::is_out(pod, leaver));
    let mut due = Vec::new();
    for id in awaited.chain(out).flat_map(|pod| outlook::balancers(pod, leaver, cx)) {
        let is_old =
            cx.inventory.balancers.get(id).is_some_and(|balancer| balancer.read().is_older_than(gap, cx.now));
        if is_old || leaver.surge.is_covered(id).is_none() {
            due.push(id.clone());
        }
    }
    for id in &due {
        leaver.search.read_again(id);
    }
}
