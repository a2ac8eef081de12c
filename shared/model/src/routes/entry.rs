//! Where a load balancer's requests enter a node, and which of its pods they reach.

use std::net::IpAddr;

use super::{Service, Services};
use crate::{
    drain::Target,
    node::{Pod, PodState},
};

/// One port of one of a node's targets.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Entry {
    /// `None` where the instance is registered by its id.
    pub address: Option<IpAddr>,
    pub port: Option<u16>,
}

/// What an entry leads to.
#[derive(Debug)]
pub(super) enum Lead<'a, 's> {
    /// The target is these very pods.
    Pods(Vec<&'a Pod>),
    NodePort(&'s Service),
    HostPort(Vec<&'a Pod>),
    /// So it could be any pod.
    Unexplained,
}

impl Entry {
    /// `listeners` are a Classic ELB's instance ports.
    pub fn of(target: &Target, listeners: &[u16]) -> Vec<Self> {
        match target.port {
            None if !listeners.is_empty() => {
                listeners.iter().map(|port| Self { address: None, port: Some(*port) }).collect()
            }
            port => vec![Self { address: target.address, port }],
        }
    }

    /// Whether the target is this very pod, which its controller keeps registered for as long as it lives.
    pub fn is(&self, pod: &Pod) -> bool {
        self.address.is_some_and(|address| pod.addresses.contains(&address))
            && (!pod.host_network || self.is_host_port_of(pod))
    }

    fn is_host_port_of(&self, pod: &Pod) -> bool {
        self.port.is_some_and(|port| pod.host_ports.contains(&port))
    }

    /// The Service whose node port it is.
    pub fn service<'s>(&self, services: &'s Services) -> Option<&'s Service> {
        services.on_node_port(self.port?)
    }

    pub(super) fn lead<'a, 's>(&self, pods: &[&'a Pod], services: &'s Services) -> Lead<'a, 's> {
        if self.address.is_some() {
            let mut own = matching(pods, |pod| self.is(pod));
            // A pod that is stuck as it stops still shows an address that a live pod may have by now.
            if own.iter().any(|pod| pod.holds_own_address()) {
                own.retain(|pod| pod.holds_own_address());
            }
            if !own.is_empty() {
                return Lead::Pods(own);
            }
        }
        if let Some(service) = self.service(services) {
            return Lead::NodePort(service);
        }
        let listening = matching(pods, |pod| self.is_host_port_of(pod));
        if listening.is_empty() { Lead::Unexplained } else { Lead::HostPort(listening) }
    }

    /// The pods that it leads to, which may be none, and whether it is their only way in. `None`: nothing explains
    /// it, so it could be any.
    pub fn pods<'a>(&self, pods: &[&'a Pod], services: &Services) -> Option<(Vec<&'a Pod>, bool)> {
        match self.lead(pods, services) {
            Lead::Pods(pods) | Lead::HostPort(pods) => Some((pods, true)),
            Lead::NodePort(service) => Some((matching(pods, |pod| service.selects(pod)), !service.forwards)),
            Lead::Unexplained => None,
        }
    }
}

pub(super) fn matching<'a>(pods: &[&'a Pod], leads_to: impl Fn(&Pod) -> bool) -> Vec<&'a Pod> {
    pods.iter().copied().filter(|pod| leads_to(pod)).collect()
}

/// The pods whose only way in is one of these entries. `None` if there is no entry, or nothing explains one.
pub fn tied<'a>(entries: &[Entry], pods: &[&'a Pod], services: &Services) -> Option<Vec<&'a Pod>> {
    let mut tied = Vec::new();
    for entry in entries {
        match entry.lead(pods, services) {
            Lead::Pods(pods) | Lead::HostPort(pods) => tied.extend(pods),
            Lead::NodePort(service) if service.forwards => {}
            Lead::NodePort(service) => tied.extend(matching(pods, |pod| service.selects(pod))),
            Lead::Unexplained => return None,
        }
    }
    if entries.is_empty() { None } else { Some(tied) }
}

/// The pods that any of these entries leads to. `None` if there is no entry, or nothing explains one.
pub fn behind<'a>(entries: &[Entry], pods: &[&'a Pod], services: &Services) -> Option<Vec<&'a Pod>> {
    let mut behind = Vec::new();
    for entry in entries {
        behind.extend(entry.pods(pods, services)?.0);
    }
    if entries.is_empty() { None } else { Some(behind) }
}

/// Whether a pod on another node would take this one's place.
pub fn replaces(new: &Pod, old: &Pod, entries: &[Entry], services: &Services) -> bool {
    let is_alike = |entry: &Entry| match entry.service(services) {
        Some(service) => service.selects(new),
        None => entry.is_host_port_of(new),
    };
    new.node != old.node && new.state == PodState::Live && entries.iter().any(is_alike)
}
