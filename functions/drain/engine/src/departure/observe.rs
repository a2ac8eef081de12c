//! What each observation means for a departure.

use jiff::Timestamp;
use offramp_model::{
    drain::{Api, BalancerId, Health, Look, Stage, Target},
    ec2::InstanceState,
    node::Pod,
    settings::Settings,
};

use super::{
    Context, Gate, Leaver, Memberships,
    ip_targets::IpTargets,
    keep_up,
    node::{Inspection, Viewed},
    pods::Stopped,
    proof,
};
use crate::{
    action::OwnResult,
    inventory::BalancerState,
    recurring::Timing,
    rules::{addresses, cover::HealthyTargets, intake},
};

/// Takes in the answer to a call that was made for it alone.
pub(crate) fn own_call(leaver: &mut Leaver, result: OwnResult, cx: &Context<'_>, timing: Timing) {
    let Leaver { journal, node, pods, hook, gate, entries, .. } = leaver;
    match result {
        OwnResult::Saved(version, result) => journal.on_save(version, result, timing),
        OwnResult::Heartbeat(result) => hook.on_heartbeat(result, journal, timing),
        OwnResult::Completed(result) => hook.on_completion(result, timing),
        OwnResult::HoldRenewed(result) => gate.on_renewal(result, journal, timing),
        OwnResult::HoldReleased(result) => gate.on_release(result, timing),
        OwnResult::Inspected(result) => view(leaver, result, cx, timing),
        OwnResult::Marked(result) => node.on_patch(result, timing),
        OwnResult::Spent(spend, result) => entries.on_answer(spend, result, timing),
        OwnResult::PodsChanged(results) => leaver.surge.on_changed(results, &mut leaver.journal, timing),
        OwnResult::Evicted(id, result) => {
            entries.on_eviction(&id);
            if let Some(pod) = pods.get_mut(&id) {
                pod.on_eviction(result, journal, timing);
            }
        }
        OwnResult::Deleted(id, result) => {
            if let Some(pod) = pods.get_mut(&id) {
                pod.on_deletion(result, journal, timing);
            }
        }
    }
}

pub(crate) fn notices(leaver: &mut Leaver, notices: intake::Sorted, settings: &Settings, timing: Timing) {
    if intake::ends(leaver.record(), &notices) {
        leaver.hook.on_heartbeat(Ok(false), &mut leaver.journal, timing);
        return;
    }
    for notice in notices.live {
        if notice.action().is_some() {
            leaver.hook.on_check(timing);
        }
        if intake::joins(leaver.record(), &notice) {
            if notice.is_hold() {
                leaver.gate = Gate::default();
            }
            leaver.journal.on_notice(notice, settings);
            leaver.node.outdate(timing.now);
        }
    }
}

pub(crate) fn instance(leaver: &mut Leaver, state: InstanceState, timing: Timing) {
    proof::on_instance(leaver, state, timing.began, timing.now);
}

pub(crate) fn pods_removed(leaver: &mut Leaver, id: &BalancerId, targets: &[Target], now: Timestamp) {
    IpTargets::on_removal(id, targets, &mut leaver.journal, now);
}

/// What one read of a load balancer showed of one instance.
#[derive(Debug)]
pub(super) struct Shown {
    /// Its targets that are its to deregister.
    pub registered: Vec<Target>,
    /// A controller has just answered our label.
    pub controller_at_work: bool,
}

/// Takes in its targets from a read.
pub(super) fn read(
    leaver: &mut Leaver,
    balancer: &BalancerState,
    targets: Vec<(Target, Health)>,
    healthy: HealthyTargets,
    cx: &Context<'_>,
    timing: Timing,
) -> Shown {
    let id = balancer.id();
    let (of_pods, mut targets): (Vec<_>, Vec<_>) =
        targets.into_iter().partition(|(target, _)| is_a_workloads(leaver, target));
    if balancer.is_by_address() {
        leaver.ip_targets.on_read(
            balancer,
            &of_pods,
            healthy,
            &mut leaver.doubts,
            &mut leaver.journal,
            cx,
            timing,
        );
    }
    targets.retain(|(target, health)| match retired_at(leaver, target, cx.now) {
        Some(retired) => addresses::is_retired_pods(*health, retired, timing.began),
        None => true,
    });
    let mut registered = Vec::new();
    for (target, health) in &targets {
        if *health != Health::Draining && retired_at(leaver, target, cx.now).is_none() {
            registered.push(target.clone());
        }
    }

    let before = membership_shape(leaver, id);
    let taken_out = leaver.memberships.on_read(balancer, &targets, healthy, &mut leaver.journal, timing);
    if let Some(membership) = leaver.journal.record().balancers.get(id) {
        leaver.doubts.on_membership(id, membership.cover);
    }
    if membership_shape(leaver, id) != before && !targets.is_empty() {
        leaver.ties.on_membership(id);
    }
    leaver.surge.on_read(id, healthy.stays(), cx);
    let is_in_reach = cx.inventory.balancers.is_within_labels_reach(balancer, leaver.journal.joined());
    note_exposure(leaver, id, &targets, healthy, is_in_reach, cx.now);

    // Our label may have had a controller take it out.
    let labelled = leaver.has_begun_to_leave() && leaver.record().node.is_some() && is_in_reach;
    leaver.search.on_read(balancer, labelled, &mut leaver.journal, timing.now);
    Shown { registered, controller_at_work: taken_out && labelled }
}

/// Whether it is the target of a pod that will be evicted, and so its controller's to take out.
fn is_a_workloads(leaver: &Leaver, target: &Target) -> bool {
    let Some(address) = target.address else { return false };
    leaver.ip_targets.owner(address, leaver.record()).is_some() && !leaver.pods.staying().contains(&address)
}

/// Since when its address has been a retired pod's, and no longer the instance's.
fn retired_at(leaver: &Leaver, target: &Target, now: Timestamp) -> Option<Timestamp> {
    let address = target.address?;
    if leaver.host(now).is_some_and(|host| leaver.addresses.witness(address, host).is_some()) {
        return None;
    }
    leaver.record().retired_addresses.get(&address).copied()
}

/// What its ties to that load balancer rest on: whether it has left, and how many targets it had.
fn membership_shape(leaver: &Leaver, id: &BalancerId) -> Option<(bool, usize)> {
    let membership = leaver.record().balancers.get(id)?;
    Some((membership.stage == Stage::Gone, membership.targets.len()))
}

fn note_exposure(
    leaver: &mut Leaver,
    id: &BalancerId,
    targets: &[(Target, Health)],
    healthy: HealthyTargets,
    is_in_reach: bool,
    now: Timestamp,
) {
    let Leaver { journal, node, pods, ties, last_targets, .. } = leaver;
    let is_member = journal.record().balancers.contains_key(id);
    let mut best = [Health::Healthy, Health::Registered, Health::Draining]
        .into_iter()
        .find(|wanted| targets.iter().any(|(_, health)| health == wanted));
    if best.is_none() && is_member {
        // It may have left this one already, and be waiting for another with the pod that could serve it.
        let is_unknown = !ties.is_current() && !node.is_absent();
        if is_unknown || ties.balancers(pods).any(|tied_to| tied_to == id) {
            best = Some(Health::Draining);
        }
    }
    last_targets.on_read(id, healthy, best, now);
    let may_be_out = node.view().map_or(!node.is_absent(), |view| view.node.may_be_taken_out());
    let was_covered = healthy.established_by(journal.record().taken_out_at()) == Some(Look::COVERED);
    // With connection draining off, leaving it cuts requests and leaves no trace.
    let may_have_cut = id.api() == Api::Classic;
    if !is_member && may_be_out && is_in_reach && (!was_covered || may_have_cut) {
        last_targets.on_absence(id, healthy);
    }
}

fn view(leaver: &mut Leaver, result: Inspection, cx: &Context<'_>, timing: Timing) {
    let Leaver { journal, node, pods, ties, search, ip_targets, .. } = leaver;
    let viewed = node.on_view(result, journal, timing);
    let (Viewed::Pods(seen), Some(view)) = (viewed, node.view()) else { return };

    let is_first_list = journal.record().pods.is_empty();
    if !pods.has_viewed() {
        proof::siblings::on_first_view(&view.node, journal);
        proof::listing::on_first_view(&view.node, journal, cx);
    }
    let has_new_pods = seen.iter().any(|pod| !pods.knows(pod));
    let stopped = pods.on_view(seen, view.node.ready, journal, timing.began);

    ties.on_view(has_new_pods, stopped.iter().map(|stopped| &stopped.pod));
    let unsearched = ip_targets.on_view(pods, journal.record(), timing.began);
    pods.record_view(journal, timing);
    if !unsearched.is_empty() && cx.inventory.balancers.kinds().by_address {
        search.search_addresses_again(journal, cx);
        ties.on_search_again();
        for (_, entry) in journal.pods_mut().filter(|(uid, _)| unsearched.contains(*uid)) {
            entry.searched_at = None;
        }
    }
    note_latecomers(leaver, cx);
    for Stopped { pod, by_us } in &stopped {
        read_its_target_groups_again(leaver, pod, *by_us, cx);
    }
    let has_new_claims = keep_up::claim_addresses(leaver, cx);
    if has_new_claims && is_first_list {
        // It left its load balancers while the cluster was silent, but these pods were not searched for.
        leaver.pods.note_traffic();
    }
    leaver.pods.warn(false, &mut leaver.journal, cx.now);
}

/// A pod that tolerates the cordon can come back, and be serving as the node goes.
fn note_latecomers(leaver: &mut Leaver, cx: &Context<'_>) {
    let (services, bindings) = (cx.inventory.services.answer(), cx.inventory.balancers.bindings.answer());
    for watched in leaver.pods.all().iter().filter(|watched| watched.came_back() && watched.pod().ready) {
        let has_a_route =
            services.selecting(watched.pod()).into_iter().any(|service| bindings.has_a_route(service));
        if has_a_route && leaver.journal.record().seen.latecomers.is_empty() {
            leaver.journal.seen().latecomers.insert(watched.pod().id.to_string());
        }
    }
}

/// A pod's controller may have registered it again at any time before it stopped, and will now take it out.
fn read_its_target_groups_again(leaver: &mut Leaver, pod: &Pod, stopped_by_us: bool, cx: &Context<'_>) {
    let Leaver { journal, memberships, search, .. } = leaver;
    for id in memberships.of_pod(pod, journal.record(), cx) {
        Memberships::reset_removals(|other, _| *other == id, journal);
        if cx.inventory.balancers.get(&id).is_some() {
            search.read_again(&id);
            search.outdate_addresses(cx.now);
        }
        if stopped_by_us && !pod.host_network {
            for address in &pod.addresses {
                journal.retire_address(*address, cx.now);
            }
        }
    }
}
