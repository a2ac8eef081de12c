//! Could a pod have been evicted before we first listed them? Such a pod leaves no trace on the Node.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Before, Listing, Record, Step, Stop, Trigger},
    ec2,
    marks::{Mark, Why},
    node::{Node, Pod, PodKind, PodState, Sign},
    routes::Service,
    seconds,
    settings::Mode,
};

use super::Wanted;
use crate::{
    departure::{Context, Journal, Leaver},
    inventory::Query,
    wait::{ANY_AGE, Need},
};

/// For a cordon or a deletion that does not say when it came. A tool evicts soon after either.
const SIGN_BEFORE_HOLD: SignedDuration = seconds(60);

/// What the first view shows. Call it before the record lists the pods.
pub(crate) fn on_first_view(node: &Node, journal: &mut Journal, cx: &Context<'_>) {
    let record = journal.record();
    let mut signed_at = other_tools_sign(node).and_then(|sign| sign.given(node));
    if let (None, Some(first)) = (&record.seen.listing, record.notices.first()) {
        // A hold that lapsed unseen was for an earlier cordon or taint.
        signed_at = signed_at.map(|signed| signed.min(first.at));
    }
    let before = match &record.seen.listing {
        Some(Listing::Pods { .. }) => return,
        // No pod comes to a node that is cordoned or tainted, so that list is still whole.
        Some(Listing::ByEarlierHold(listed)) if signed_at.is_none_or(|signed| signed <= *listed) => {
            Before::Nobody
        }
        _ => who_came_before(node, journal, cx),
    };
    journal.note_listing(Listing::Pods { at: cx.now, signed_at, before });
}

fn who_came_before(node: &Node, journal: &Journal, cx: &Context<'_>) -> Before {
    let record = journal.record();
    // A drain by hand answers only for what happens after it begins.
    if record.trigger() == Trigger::Manual {
        return Before::Nobody;
    }
    if let Some(taken_over) = record.pods_unlisted_until {
        // We evict only once the list is stored, the Node is cordoned, or time is running out.
        let is_leaving = |why| matches!(why, Why::Leaving | Why::SpotUntil(_));
        let was_cordoned =
            node.marks().is_some_and(|ours| is_leaving(ours.why) && ours.marks.contains(&Mark::Cordon));
        if was_cordoned || taken_over >= journal.times().halfway() {
            return Before::OurLostWork;
        }
    }
    // A gate that acts makes no hold for a node with nothing to evict.
    let is_gated = record.hold().is_some() || cx.settings.gate_mode() == Some(Mode::Act);
    match other_tools_sign(node) {
        None => Before::Nobody,
        Some(_) if is_gated => Before::HeldTool,
        Some(_) => Before::AnotherTool,
    }
}

/// What shows that another tool may be evicting. Karpenter evicts only after the update that sets its label.
fn other_tools_sign(node: &Node) -> Option<Sign> {
    let is_our_cordon = node.marks().is_some_and(|ours| ours.marks.contains(&Mark::Cordon));
    if Sign::Autoscaler.given(node).is_some() || Sign::on(node) == Some(Sign::Autoscaler) {
        Some(Sign::Autoscaler)
    } else if node.cordoned && !is_our_cordon {
        Some(Sign::Cordon)
    } else if node.is_ended_by_karpenter() {
        Some(Sign::Deletion)
    } else {
        None
    }
}

/// While only the Services' pods can tell: from when to when an eviction could have got past the gate unseen.
fn unchecked(record: &Record) -> Option<(Timestamp, Timestamp)> {
    let Some(Listing::Pods { at, signed_at, before: Before::HeldTool }) = record.seen.listing else {
        return None;
    };
    Some((signed_at.unwrap_or(record.noticed() - SIGN_BEFORE_HOLD), at))
}

fn services_with_routes<'a>(cx: &Context<'a>) -> impl Iterator<Item = &'a Service> + use<'a> {
    let bindings = cx.inventory.balancers.bindings.answer();
    cx.inventory.services.answer().all().iter().filter(|service| bindings.has_a_route(service))
}

/// The ports at which a load balancer may have had the node, and that no Service explains.
fn host_ports(leaver: &Leaver, cx: &Context<'_>) -> BTreeSet<u16> {
    let (balancers, services) = (&cx.inventory.balancers, cx.inventory.services.answer());
    // An invocation that took the search over has yet to read these.
    let mut ports = BTreeSet::from_iter(leaver.record().target_ports());
    for balancer in balancers.all().filter(|balancer| balancer.is_attached()) {
        if leaver.record().balancers.contains_key(balancer.id())
            || balancers.is_within_labels_reach(balancer, leaver.journal.joined())
        {
            ports.extend(balancer.ports());
        }
    }
    ports.retain(|port| services.on_node_port(*port).is_none());
    ports
}

/// Those lookups, each with the oldest answer that will do.
fn lookups(listed: Timestamp, leaver: &Leaver, cx: &Context<'_>) -> Vec<(Query, Timestamp)> {
    let mut all = vec![(Query::Services, ANY_AGE), (Query::Bindings, ANY_AGE)];
    if leaver.record().reached(Step::Found) && !host_ports(leaver, cx).is_empty() {
        all.push((Query::HostPortPods, listed));
    }
    let namespaces = BTreeSet::from_iter(services_with_routes(cx).map(|service| &service.namespace));
    all.extend(namespaces.into_iter().map(|namespace| (Query::Pods(namespace.clone()), listed)));
    all.retain(|(query, oldest)| !cx.inventory.call(query).is_some_and(|call| call.succeeded_since(*oldest)));
    all
}

pub(super) fn wanted(leaver: &Leaver, cx: &Context<'_>) -> Vec<Wanted> {
    let (record, joined) = (leaver.record(), leaver.journal.joined());
    if record.seen.listing.is_none() && leaver.node.is_absent() {
        let need =
            Need::Lookup(Query::Instances([record.instance.clone()].into()), joined.max(cx.now - seconds(1)));
        return vec![Wanted {
            due: joined,
            need: Some(need),
            shows: "whether the instance belongs to a cluster",
        }];
    }
    let Some((_, listed)) = unchecked(record) else { return Vec::new() };
    let mut missing = lookups(listed, leaver, cx);
    missing.push((Query::Stops, listed));
    let wanted = |(query, oldest)| Wanted {
        due: listed,
        need: Some(Need::Lookup(query, oldest)),
        shows: "that no eviction got past the gate",
    };
    missing.into_iter().map(wanted).collect()
}

pub(super) fn take_in(leaver: &mut Leaver, cx: &Context<'_>) {
    let record = leaver.record();
    if record.seen.listing.is_none() && record.node.is_none() && leaver.node.is_absent() {
        let Some(instance) = cx.inventory.instances.answer().get(&record.instance) else { return };
        let listing = match ec2::clusters(&instance.tags).next() {
            Some(name) if cx.settings.cluster.is_none() => Listing::UnnamedCluster(name.to_owned()),
            _ => Listing::NoNode,
        };
        return leaver.journal.note_listing(listing);
    }
    let Some((signed, listed)) = unchecked(record) else { return };
    if !record.reached(Step::Found)
        || !cx.inventory.stops.call().was_tried()
        || !lookups(listed, leaver, cx).is_empty()
    {
        return;
    }
    // Up to now as well, since a replacement may itself have been replaced before we could look.
    let newcomer = [listed, cx.now]
        .into_iter()
        .find_map(|until| find_newcomer(Span { from: signed, until }, leaver, cx));
    if newcomer.is_some() && !cx.inventory.stops.call().succeeded_since(listed) {
        return;
    }
    let before = newcomer.map_or(Before::Nobody, Before::Newcomer);
    let signed_at = record.seen.listing.as_ref().and_then(Listing::signed_at);
    leaver.journal.note_listing(Listing::Pods { at: listed, signed_at, before });
}

#[derive(Debug, Clone, Copy)]
struct Span {
    from: Timestamp,
    until: Timestamp,
}

/// A Service or a host port that got more pods in that time than were stopped or released by departures that saw it.
fn find_newcomer(span: Span, leaver: &Leaver, cx: &Context<'_>) -> Option<String> {
    let inventory = cx.inventory;
    for service in services_with_routes(cx) {
        let pods = inventory.pods.get(&service.namespace).map_or(&[][..], |pods| pods.answer());
        if has_a_newcomer(&service.to_string(), pods, |pod| service.selects(pod), span, leaver, cx) {
            return Some(format!("the Service {service}"));
        }
    }
    host_ports(leaver, cx).into_iter().find_map(|port| {
        let listens = |pod: &Pod| pod.kind == PodKind::Workload && pod.host_ports.contains(&port);
        let name = host_port(port);
        has_a_newcomer(&name, inventory.host_port_pods.answer(), listens, span, leaver, cx).then_some(name)
    })
}

fn has_a_newcomer(
    name: &str,
    pods: &[Pod],
    is_its: impl Fn(&Pod) -> bool,
    span: Span,
    leaver: &Leaver,
    cx: &Context<'_>,
) -> bool {
    // A creation time has whole seconds.
    let seconds = span.from.as_second()..=span.until.as_second();
    let is_new = |pod: &Pod| seconds.contains(&pod.created.as_second());
    let live = || pods.iter().filter(|pod| pod.state == PodState::Live && is_its(pod));
    let new = live().filter(|pod| is_new(pod)).count();
    if new == 0 {
        return false;
    }
    // A new pod that has been stopped in its turn is no longer counted, so only an old one's stop explains a new one.
    let has_stopped_since =
        |pod: &Pod| pod.told_to_stop().is_some_and(|told| told.as_second() >= *seconds.start());
    let here = leaver
        .pods
        .residents()
        .into_iter()
        .filter(|pod| !is_new(pod) && has_stopped_since(pod) && is_its(pod));
    let elsewhere =
        cx.inventory.recent_stops(cx.now).count(name, leaver.instance(), span.from, span.until, pods);
    let was_released =
        |pod: &&Pod| pod.release.as_ref().is_some_and(|it| seconds.contains(&it.at.as_second()));
    new > here.count() + elsewhere + live().filter(was_released).count()
}

fn host_port(port: u16) -> String {
    format!("the host port {port}")
}

/// Its pods behind Services that have stopped or been let go, and that the other departures have yet to hear of.
pub(crate) fn new_stops(leaver: &Leaver, cx: &Context<'_>) -> Vec<(String, Stop)> {
    let is_let_go = !leaver.policy().empties_the_node() && leaver.gate.is_letting_go();
    let bindings = cx.inventory.balancers.bindings.answer();
    let mut stops = Vec::new();
    for watched in leaver.pods.all() {
        let pod = watched.pod();
        let is_going =
            watched.is_on_its_way() || watched.is_being_asked() || (is_let_go && pod.is_evictable());
        if !is_going || cx.inventory.own_stops.has(&pod.id.uid) {
            continue;
        }
        let mut services = cx.inventory.services.answer().selecting(pod);
        services.retain(|service| bindings.has_a_route(service));
        let mut services = Vec::from_iter(services.iter().map(ToString::to_string));
        if pod.kind == PodKind::Workload {
            services.extend(pod.host_ports.iter().copied().map(host_port));
        }
        if !services.is_empty() {
            let at = pod.told_to_stop().unwrap_or(cx.now);
            let stop = Stop { instance: leaver.instance().clone(), services, at, created: pod.created };
            stops.push((pod.id.uid.clone(), stop));
        }
    }
    stops
}
