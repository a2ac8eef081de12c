//! Finds the routes of a node: each way for a request to reach something that ends with it.
//!
//! `doctor`, `plan` and a departure's record all find them here, so that the three cannot disagree.

mod bindings;
mod coverage;
mod entry;
mod services;
mod serving;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use jiff::SignedDuration;

use self::entry::{Lead, matching};
pub use self::{
    bindings::{Binding, Bindings, is_tagged_for},
    coverage::{Coverage, FORWARDED_NEEDS, coverage},
    entry::{Entry, behind, replaces, tied},
    services::{Referrer, Service, Services, TargetPort},
    serving::Serving,
};
use crate::{
    drain::BalancerId,
    node::{Pod, PodState},
    stop_delay::StopDelay,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route<'a> {
    /// The instance is a target, by its id or by an address that is no pod's own.
    Instance { balancer: &'a BalancerId },
    /// The instance's target is the only way to the pod: through a `Local` Service or a host port.
    Tied { balancer: &'a BalancerId, pod: &'a Pod },
    /// The pod is itself a target. On the host's network, the instance is one too.
    IpTarget { balancer: &'a BalancerId, target: Entry, pod: &'a Pod, delay: StopDelay },
    /// Other nodes, or an ingress controller, send the pod requests until they hear that it is stopping. `port` is
    /// the one of its ports with the shortest delay, if the Service says which they are.
    Forwarded { service: &'a Service, pod: &'a Pod, port: Option<u16>, delay: StopDelay },
}

impl<'a> Route<'a> {
    pub fn balancer(&self) -> Option<&'a BalancerId> {
        match *self {
            Self::Instance { balancer } | Self::Tied { balancer, .. } | Self::IpTarget { balancer, .. } => {
                Some(balancer)
            }
            Self::Forwarded { .. } => None,
        }
    }

    /// The stop delay that its pod has, and the one that it needs. `None` for a route that closes before its pod is
    /// told to stop. `lag` gives [`Settings::stop_delay`](crate::settings::Settings::stop_delay) for a load balancer.
    pub fn stop_delay(
        &self,
        lag: impl FnOnce(&BalancerId) -> SignedDuration,
    ) -> Option<(StopDelay, SignedDuration)> {
        match *self {
            Self::Instance { .. } | Self::Tied { .. } => None,
            Self::IpTarget { balancer, delay, .. } => Some((delay, lag(balancer))),
            Self::Forwarded { delay, .. } => Some((delay, FORWARDED_NEEDS)),
        }
    }

    pub fn pod(&self) -> Option<&'a Pod> {
        match *self {
            Self::Instance { .. } => None,
            Self::Tied { pod, .. } | Self::IpTarget { pod, .. } | Self::Forwarded { pod, .. } => Some(pod),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Routes<'a> {
    pub all: Vec<Route<'a>>,
    /// Those that send to a port that nothing explains. Any pod may be tied to them.
    pub unexplained: Vec<&'a BalancerId>,
}

/// All of a node's routes. `targets` are the node's in each load balancer that [can reach us](Bindings::can_reach_us).
///
/// `has_targets_on` says whether any load balancer sends to that node port, on whichever node.
pub fn find<'a, 'e>(
    targets: impl IntoIterator<Item = (&'a BalancerId, &'e [Entry])>,
    pods: &[&'a Pod],
    services: &'a Services,
    has_targets_on: impl Fn(u16) -> bool,
) -> Routes<'a> {
    let mut routes = Routes::default();
    for (balancer, entries) in targets {
        let found = through(balancer, entries, pods, services);
        routes.all.extend(found.all);
        routes.unexplained.extend(found.unexplained);
    }
    let tied = routes.all.iter().filter(|route| matches!(route, Route::Tied { .. }));
    let tied = BTreeSet::from_iter(tied.filter_map(Route::pod).map(|pod| &pod.id));
    let untied = matching(pods, |pod| !tied.contains(&pod.id));
    routes.all.extend(forwarded(&untied, services, has_targets_on));
    routes
}

/// The routes from one load balancer, whose targets on the node are `entries`.
pub fn through<'a>(
    balancer: &'a BalancerId,
    entries: &[Entry],
    pods: &[&'a Pod],
    services: &Services,
) -> Routes<'a> {
    let (mut routes, mut tied, mut reaches_instance) = (Routes::default(), Vec::new(), false);
    for entry in entries {
        let lead = entry.lead(pods, services);
        reaches_instance |= !matches!(&lead, Lead::Pods(own) if own.iter().all(|pod| !pod.host_network));
        match lead {
            Lead::Pods(own) => {
                for pod in own.into_iter().filter(|pod| can_serve(pod)) {
                    let delay = pod.stop_delays.least(entry.port);
                    routes.all.push(Route::IpTarget { balancer, target: *entry, pod, delay });
                }
            }
            Lead::NodePort(service) if service.forwards => {}
            Lead::NodePort(service) => tied.extend(matching(pods, |pod| service.selects(pod))),
            Lead::HostPort(listening) => tied.extend(listening),
            Lead::Unexplained => routes.unexplained = vec![balancer],
        }
    }
    tied.retain(|pod| can_serve(pod));
    tied.sort_by_key(|pod| &pod.id);
    tied.dedup_by_key(|pod| &pod.id);
    if reaches_instance {
        routes.all.push(Route::Instance { balancer });
    }
    routes.all.extend(tied.into_iter().map(|pod| Route::Tied { balancer, pod }));
    routes
}

/// The routes to pods that others forward to: one for each pod and Service. Leave tied pods out of `pods`.
pub fn forwarded<'a>(
    pods: &[&'a Pod],
    services: &'a Services,
    has_targets_on: impl Fn(u16) -> bool,
) -> Vec<Route<'a>> {
    let mut routes = Vec::new();
    for &pod in pods.iter().filter(|pod| can_serve(pod)) {
        for service in services.selecting(pod) {
            let mut least: Option<(Option<u16>, StopDelay)> = None;
            for port in forwarded_ports(service, pod, &has_targets_on) {
                let delay = pod.stop_delays.least(port);
                if least.is_none_or(|(_, before)| before.or_shorter(delay) != before) {
                    least = Some((port, delay));
                }
            }
            routes.extend(least.map(|(port, delay)| Route::Forwarded { service, pod, port, delay }));
        }
    }
    routes
}

/// The pod's ports that get requests from outside through the Service. `None` could be any.
fn forwarded_ports(service: &Service, pod: &Pod, has_targets_on: impl Fn(u16) -> bool) -> Vec<Option<u16>> {
    let mut targets = Vec::from_iter(service.named_by.iter().map(|referrer| Some(&referrer.port)));
    if service.forwards {
        let balanced =
            service.node_ports.iter().filter(|port| service.is_load_balancer || has_targets_on(**port));
        targets.extend(balanced.map(|port| service.target_ports.get(port)));
    }
    let in_pod = |target: Option<&TargetPort>| match target {
        Some(target) => target.of(pod).map(Some),
        None => Some(None),
    };
    targets.into_iter().filter_map(in_pod).collect()
}

/// One that is stopping may still be serving, and one that is not Ready may be by the time that it is stopped.
fn can_serve(pod: &Pod) -> bool {
    pod.state != PodState::Finished
}
