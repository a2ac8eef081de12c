//! What a departure keeps up with, whichever step it is at.

use std::collections::BTreeSet;

use jiff::SignedDuration;
use offramp_model::{
    drain::{Health, Notice, Step},
    seconds,
};

use super::{
    Backstop, Context, Leaver, Phase, PodAction, Setup, WatchedPod, budgets, last_targets,
    pod_pools::Shortage, proof, stop_pods, supply, surge,
};
use crate::{
    action::Action,
    blocker::Blocker,
    inventory::Query,
    wait::{ANY_AGE, Need},
};

/// How long an Auto Scaling group's hook and tags are taken as read.
const TERMS_LIFE: SignedDuration = seconds(60);
/// For a Node that was not there, in case it was about to join.
const RELIST_NODES: SignedDuration = seconds(60);
/// For an instance that EC2 does not show yet.
const ASK_EC2_AGAIN: SignedDuration = seconds(1);
/// Services and zones change seldom, and a step that rests on them asks for them afresh.
const RELIST_SELDOM: SignedDuration = seconds(300);
/// How often to look at a Node whose pods need nothing of us yet.
const WATCH_IDLY: SignedDuration = seconds(20);
/// And at one whose sign could be taken back.
const WATCH_SIGN: SignedDuration = seconds(5);

/// Takes from the inventory what concerns this instance: its Auto Scaling group's terms, its Node, its addresses.
pub(super) fn with_inventory(leaver: &mut Leaver, cx: &Context<'_>) {
    let oldest = leaver.journal.joined() - TERMS_LIFE;
    let terms = group_to_read(leaver).and_then(|group| cx.inventory.terms.get(group)?.newer_than(oldest));
    if let Some(terms) = terms {
        leaver.hook.on_terms(terms);
        leaver.journal.on_terms(terms, cx.settings);
    }
    leaver.node.locate(&cx.inventory.nodes, &mut leaver.journal);
    if leaver.node.is_absent() {
        leaver.pods.abandon(&mut leaver.journal);
    }

    claim_addresses(leaver, cx);
    note_vacancies(leaver, cx);

    let Leaver { journal, node, pods, memberships, ties, search, .. } = leaver;
    ties.update(pods, search.is_complete(&cx.inventory.balancers), journal, cx);
    if node.is_absent() || node.is_dead() {
        memberships.shorten_waits(|_| false, journal);
    } else if ties.is_current() {
        memberships.shorten_waits(|id| ties.leads_to_a_pod(id), journal);
    }
    last_targets::assess(leaver, cx);
    let supply = supply::of(leaver, cx);
    leaver.journal.note_supply(supply);
    proof::take_in(leaver, cx);
    surge::assess(leaver, cx);
}

/// Follows up what it has set going.
pub(super) fn with_own_work(leaver: &mut Leaver, cx: &Context<'_>) {
    leaver.search.note_progress(&mut leaver.journal, cx);
    if leaver.gate.is_confirmed(&leaver.journal) {
        let Leaver { exclusion, node, search, journal, .. } = leaver;
        exclusion.resume(node, journal, cx);
        exclusion.follow(node, search, journal, cx);
    }
    if !leaver.is_deregistered() {
        leaver.pods.note_traffic();
    }
    if leaver.policy().empties_the_node() {
        leaver.memberships.pick_pods(&mut leaver.pods, &mut leaver.journal, cx);
    }

    leaver.ip_targets.update(&mut leaver.journal, cx);
}

/// Keeps its tied pods entered in their budgets for as long as it keeps them out of service.
pub(super) fn with_entries(leaver: &mut Leaver, cx: &Context<'_>) -> Option<Action> {
    let mut shares = budgets::tied_pods(leaver, cx);
    leaver.entries.adopt(&shares, &cx.inventory.budgets);
    let is_handed_back = !leaver.policy().empties_the_node() && leaver.gate.is_letting_go();
    let is_ours = leaver.journal.is_working() && leaver.gate.is_confirmed(&leaver.journal) && !is_handed_back;
    if !is_ours
        || leaver.policy().is_urgent()
        || leaver.node.is_dead()
        || !(leaver.is_admitted || leaver.is_out())
    {
        shares.clear();
    }
    if leaver.is_out() || !leaver.is_admitted {
        // It enters what there is room for, and waits for nothing.
        shares.iter_mut().for_each(|share| share.at_least = 0);
        leaver.entries.forget_refusal();
    }
    leaver.entries.want(shares);
    let spend = leaver.entries.next_call(leaver.journal.record().node.as_deref()?, cx.now)?;
    Some(Action::Spend { instance: leaver.instance().clone(), spend })
}

/// The Auto Scaling group whose terms it lacks.
fn group_to_read(leaver: &Leaver) -> Option<&str> {
    if !leaver.hook.lacks_terms(leaver.record()) {
        return None;
    }
    leaver.record().notices.iter().find_map(Notice::group)
}

/// A controller takes a tainted Node out before we hear of it, and its target may be gone by our first read.
/// Where that leaves a pod of its with nothing in its place, it counts as a target that was seen draining.
fn note_vacancies(leaver: &mut Leaver, cx: &Context<'_>) {
    let Leaver { journal, node, pods, memberships, ties, search, last_targets, doubts, .. } = leaver;
    let may_be_out = node.view().is_some_and(|view| view.node.may_be_taken_out());
    if !may_be_out || !cx.inventory.services.call().succeeded_since(journal.joined()) {
        return;
    }
    for (id, healthy) in last_targets.take_vacated(pods, journal.record(), cx) {
        let Some(balancer) = cx.inventory.balancers.get(&id) else { continue };
        memberships.on_vacancy(balancer, healthy, journal, cx.now);
        doubts.on_membership(&id, journal.record().balancers[&id].cover);
        ties.on_membership(&id);
        last_targets.on_read(&id, healthy, Some(Health::Draining), cx.now);
        search.read_again(&id);
    }
}

/// Brings the record's addresses up to date. Says whether the `ip` target groups must be searched for a new one.
pub(super) fn claim_addresses(leaver: &mut Leaver, cx: &Context<'_>) -> bool {
    let vpc = Setup::of(leaver, cx).vpc;
    let is_patient = leaver.is_patient(cx.now);
    let Leaver { journal, node, pods, addresses, search, .. } = leaver;
    let host = node.host(pods, is_patient);

    let is_read = addresses.read_at().is_some() && !vpc.is_unknown();
    let is_outside = vpc.why_wrong().is_some();
    if is_read && (host.is_some() || is_outside) && !search.knows_addresses() {
        search.outdate_addresses(cx.now);
    }
    let Some(host) = host else { return false };
    if is_outside {
        // Its addresses may be another's inside the VPC.
        return false;
    }
    let has_new = addresses.claim(host, pods.has_traffic_moved(), journal, cx.now);
    if has_new {
        search.search_addresses_again(journal, cx);
    }
    has_new
}

/// What it asks for ahead of the step that will need it, and what keeps its own knowledge fresh.
pub(super) fn needs(leaver: &Leaver, cx: &Context<'_>) -> Vec<Need> {
    let mut needs = vec![Need::Lookup(Query::Hints, ANY_AGE), Need::Balancers(leaver.journal.joined())];
    let lookups = [of_aws(leaver, cx), of_cluster(leaver, cx)].concat();
    needs.extend(lookups);
    // An address is deregistered only if the instance still had it after the read.
    needs.extend(leaver.memberships.address_sighted(leaver.record()).map(Need::View));
    needs.extend(leaver.last_targets.needs(&leaver.pods, &leaver.ties, cx));
    needs.extend(leaver.pod_pools.needs(cx));
    needs.extend(supply::needs(leaver, cx));
    needs.extend(Backstop::new(leaver.record(), cx).needs());
    needs.extend(leaver.surge.needs(&leaver.journal, cx));
    needs
}

fn of_aws(leaver: &Leaver, cx: &Context<'_>) -> Vec<Need> {
    let joined = leaver.journal.joined();
    let this_instance = || BTreeSet::from([leaver.instance().clone()]);
    let mut needs = Vec::new();
    if let Some(group) = group_to_read(leaver) {
        needs.push(Need::Lookup(Query::Terms(group.to_owned()), cx.now - TERMS_LIFE));
    }
    if Setup::of(leaver, cx).is_unknown() {
        needs.push(Need::Lookup(Query::Instances(this_instance()), joined.max(cx.now - ASK_EC2_AGAIN)));
    }
    let read_at = leaver.addresses.read_at();
    let lacks_addresses = read_at.is_none() || leaver.memberships.address_sighted(leaver.record()) > read_at;
    if lacks_addresses && cx.inventory.balancers.kinds().by_address {
        needs.push(Need::Lookup(Query::Addresses(this_instance()), cx.now));
    }
    if leaver.node.is_absent() {
        needs.push(Need::Lookup(Query::Zones, joined - RELIST_SELDOM));
    }
    needs
}

fn of_cluster(leaver: &Leaver, cx: &Context<'_>) -> Vec<Need> {
    let Leaver { node, pods, ties, .. } = leaver;
    let joined = leaver.journal.joined();
    if node.is_absent() {
        return vec![Need::Lookup(Query::Nodes, cx.now - RELIST_NODES)];
    }
    // A cluster that was deleted shows in this listing too.
    let oldest = if node.is_unknown() { cx.now } else { joined - RELIST_NODES };
    let mut needs = vec![Need::Lookup(Query::Nodes, oldest)];
    needs.push(Need::Lookup(Query::Bindings, joined));
    if !(pods.has_traffic_moved() && ties.is_current()) {
        needs.push(Need::Lookup(
            Query::Services,
            ties.services_needed(&leaver.journal).max(cx.now - RELIST_SELDOM),
        ));
    }
    // Before a refusal, budgets only tell which evictions to ask for first.
    let has_tied_pods = ties.live(pods).next().is_some();
    let names_budgets =
        leaver.dry_run || has_tied_pods || pods.all().iter().any(WatchedPod::is_refused_by_a_budget);
    if !pods.all().is_empty() && (names_budgets || !leaver.record().is_hold_only()) {
        needs.push(Need::Lookup(Query::Budgets, if names_budgets { joined } else { ANY_AGE }));
    }
    needs
}

/// How often to look at its Node, when no step asks for that.
pub(super) fn view_gap(leaver: &Leaver, cx: &Context<'_>) -> SignedDuration {
    let pods = leaver.pods.all();
    let around = leaver.surroundings(leaver.phase, cx.now);
    // No view can show it empty while a pod has yet to be asked.
    let is_emptying = pods.iter().any(WatchedPod::is_on_its_way)
        && pods.iter().all(|pod| pod.next(around) != PodAction::Evict);
    let gap = if !leaver.policy().empties_the_node() {
        if leaver.is_near_evictions(cx.now) { cx.watch_gap() } else { WATCH_SIGN }
    } else if is_emptying {
        cx.watch_gap()
    } else if leaver.phase > Phase::Serving {
        cx.retry_gap() * 2
    } else {
        WATCH_IDLY
    };
    leaver.times().patience(gap * 2) / 2
}

/// What is under way beside its steps, and must end before it does.
pub(super) fn blockers(leaver: &Leaver, cx: &Context<'_>) -> Vec<Blocker> {
    let mut blockers = Vec::new();
    if Setup::of(leaver, cx).is_unknown() {
        blockers.push(Blocker::Unplaced(cx.inventory.instances.call().failure().cloned()));
    }
    blockers.extend(leaver.node.blockers(&cx.inventory.nodes));
    blockers.extend(stop_pods::blockers(leaver, cx));
    if leaver.record().reached(Step::Evicting) {
        blockers.extend(Backstop::new(leaver.record(), cx).blockers());
    }
    let kept = leaver.pod_pools.kept();
    blockers.extend(Blocker::first_of(kept.iter().map(Shortage::blocker), kept.len()));
    blockers
}
