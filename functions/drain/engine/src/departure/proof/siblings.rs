//! A controller takes a tainted Node out before we hear of it. Did another pod serve in place of each tied one?
//!
//! An old Node shows that a target could forward requests by then. A target that leads only to its own pods is as
//! young as they are.

use std::collections::BTreeSet;

use jiff::Timestamp;
use offramp_model::{
    drain::{Siblings, Step, Trigger},
    node::{Node, Pod, PodKind},
    routes::Service,
};

use super::Wanted;
use crate::{
    departure::{Context, Journal, Leaver},
    inventory::Query,
    rules::cover::ESTABLISHED_AFTER,
    wait::{ANY_AGE, Need},
};

/// Call it before the record has a listing.
pub(crate) fn on_first_view(node: &Node, journal: &mut Journal) {
    let record = journal.record();
    if record.seen.listing.is_none() && node.is_taken_out() && record.trigger() != Trigger::Manual {
        journal.seen().siblings = Some(Siblings::Unchecked);
    }
}

/// Where a load balancer enters a node, to reach only the pods on it.
#[derive(Debug, Clone, Copy)]
enum Door<'a> {
    Service(&'a Service),
    HostPort(u16),
}

impl Door<'_> {
    fn leads_to(self, pod: &Pod) -> bool {
        match self {
            Self::Service(service) => service.selects(pod),
            Self::HostPort(port) => pod.host_ports.contains(&port),
        }
    }

    fn name(self) -> String {
        match self {
            Self::Service(service) => format!("the Service {service}"),
            Self::HostPort(port) => format!("the host port {port}"),
        }
    }
}

/// The node may have left their load balancers without a trace, so these are not the record's ties.
fn doors<'a>(leaver: &'a Leaver, cx: &Context<'a>) -> Vec<(&'a Pod, Door<'a>)> {
    let own = BTreeSet::from_iter(leaver.record().target_ports());
    let is_used = |port: &u16| own.contains(port) || cx.inventory.balancers.has_targets_on(*port);
    let mut all = Vec::new();
    for pod in leaver.pods.residents().into_iter().filter(|pod| pod.kind == PodKind::Workload && pod.ready) {
        for service in cx.inventory.services.answer().selecting(pod) {
            if service.is_local() && service.node_ports.iter().any(is_used) {
                all.push((pod, Door::Service(service)));
            }
        }
        all.extend(pod.host_ports.iter().copied().filter(is_used).map(|port| (pod, Door::HostPort(port))));
    }
    all
}

fn is_unchecked(leaver: &Leaver) -> bool {
    leaver.record().seen.siblings == Some(Siblings::Unchecked) && leaver.record().reached(Step::Found)
}

/// The lookups that have yet to answer, each with the oldest answer that will do.
fn missing(leaver: &Leaver, cx: &Context<'_>) -> Vec<(Query, Timestamp)> {
    let namespaces = BTreeSet::from_iter(doors(leaver, cx).into_iter().map(|(pod, _)| &pod.id.namespace));
    let pods = namespaces.into_iter().map(|name| (Query::Pods(name.clone()), leaver.journal.joined()));
    let mut all = Vec::from_iter(pods.chain([(Query::Services, ANY_AGE)]));
    all.retain(|(query, oldest)| !cx.inventory.call(query).is_some_and(|call| call.succeeded_since(*oldest)));
    all
}

pub(super) fn wanted(leaver: &Leaver, cx: &Context<'_>) -> Vec<Wanted> {
    let lookups = if is_unchecked(leaver) { missing(leaver, cx) } else { Vec::new() };
    let wanted = |(query, oldest)| Wanted {
        due: leaver.journal.joined(),
        need: Some(Need::Lookup(query, oldest)),
        shows: "what served when the node was taken out",
    };
    lookups.into_iter().map(wanted).collect()
}

pub(super) fn take_in(leaver: &mut Leaver, cx: &Context<'_>) {
    if !is_unchecked(leaver) || !leaver.pods.has_viewed() || !missing(leaver, cx).is_empty() {
        return;
    }
    let taken_out_at = leaver.record().taken_out_at();
    let has_an_old_sibling = |(pod, door): &(&Pod, Door<'_>)| {
        let listed = cx.inventory.pods.get(&pod.id.namespace).map_or(&[][..], |pods| pods.answer());
        listed.iter().any(|other| {
            let stays = other.node.as_deref().is_some_and(|node| !cx.inventory.is_leaving(node));
            let is_old = other.created + ESTABLISHED_AFTER <= taken_out_at;
            stays && is_old && other.is_serving() && door.leads_to(other)
        })
    };
    let lone = doors(leaver, cx).into_iter().find(|door| !has_an_old_sibling(door));
    let siblings = lone.map_or(Siblings::Old, |(_, door)| Siblings::TooNew(door.name()));
    leaver.journal.seen().siblings = Some(siblings);
}
