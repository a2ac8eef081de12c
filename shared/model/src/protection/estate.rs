//! All that `doctor` has read, and the routes that it finds there.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
};

use jiff::{SignedDuration, Timestamp};

use super::{Asking, Autoscaler, Replica, exit::Exit};
use crate::{
    caps::Caps,
    drain::{Api, Balancer, BalancerId, DisruptionBudget, Health, Sighting},
    ids::InstanceId,
    node::{Node, PodState},
    routes::{self, Entry, Routes, Service, Services, Serving},
    seconds,
    settings::{Mode, Settings},
};

/// What the stack does for a node that leaves.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Guards {
    pub drain: Mode,
    /// The gate's caps, if it really holds evictions.
    pub gate: Option<Caps>,
}

/// A load balancer that can reach the cluster, as it was read.
#[derive(Debug, Clone)]
pub struct Reading {
    pub balancer: Balancer,
    pub delay: u32,
    pub targets: Vec<Sighting>,
    /// A controller takes a Node out of it for the exclusion label.
    pub is_managed: bool,
    /// It need be read only for those that are [thin in a zone](Estate::thin_in_a_zone).
    pub crosses_zones: bool,
}

impl Reading {
    /// Whether it is a Classic ELB with connection draining off.
    pub fn cuts_requests(&self) -> bool {
        self.balancer.id.api() == Api::Classic && self.delay == 0
    }

    /// How long a node needs to leave it.
    pub fn wait(&self, settings: &Settings) -> SignedDuration {
        let delay = seconds(self.delay);
        if self.balancer.settles { delay.max(settings.nlb_settle) } else { delay }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Estate<'a> {
    pub settings: &'a Settings,
    pub guards: Guards,
    /// The shortest that any hooked instance would get.
    pub deadline: SignedDuration,
    /// The instances that our hook holds. `None` takes it to be on every Auto Scaling group.
    pub hooked: Option<&'a BTreeSet<InstanceId>>,
    pub autoscaler: Autoscaler,
    /// The cluster's version, as in 1.`minor`.
    pub minor: Option<u32>,
    pub nodes: &'a [Node],
    /// At least those that a request could reach.
    pub replicas: &'a [Replica],
    pub services: &'a Services,
    pub budgets: &'a [DisruptionBudget],
    pub balancers: &'a [Reading],
    /// See [`Bindings::unreadable`](crate::routes::Bindings::unreadable).
    pub unreadable: &'a [(BalancerId, &'a Service)],
    pub asking: &'a Asking,
    /// No read failed.
    pub is_whole: bool,
    pub now: Timestamp,
}

impl Estate<'_> {
    /// The load balancers that have a zone in which only one node serves.
    pub fn thin_in_a_zone(&self) -> BTreeSet<BalancerId> {
        Layout::of(self).thin_in_a_zone().cloned().collect()
    }
}

/// One Node, with its pods and its targets.
pub(super) struct Host<'a> {
    pub node: &'a Node,
    pub exit: Exit,
    pub replicas: Vec<&'a Replica>,
    pub entries: BTreeMap<&'a BalancerId, Vec<Entry>>,
}

/// The estate, indexed by Node.
pub(super) struct Layout<'a> {
    pub hosts: Vec<Host<'a>>,
    /// The load balancers that send to each of the nodes' ports, and how those nodes leave.
    pub on_port: HashMap<u16, BTreeSet<(&'a BalancerId, Exit)>>,
    /// Those in which something outside the cluster serves too.
    pub served_elsewhere: BTreeSet<&'a BalancerId>,
    /// The hosts that serve each load balancer, by zone.
    zones: BTreeMap<&'a BalancerId, BTreeMap<&'a str, BTreeSet<usize>>>,
}

impl<'a> Layout<'a> {
    pub(super) fn of(estate: &Estate<'a>) -> Self {
        let mut layout = Self {
            hosts: hosts(estate),
            on_port: HashMap::new(),
            served_elsewhere: BTreeSet::new(),
            zones: BTreeMap::new(),
        };
        let mut by_instance: HashMap<&InstanceId, usize> = HashMap::new();
        let mut by_address: HashMap<IpAddr, usize> = HashMap::new();
        for (index, host) in layout.hosts.iter().enumerate() {
            by_instance.extend(host.node.instance.as_ref().map(|instance| (instance, index)));
            let of_pods = host.replicas.iter().flat_map(|replica| &replica.pod.addresses);
            by_address.extend(of_pods.chain(&host.node.addresses).map(|address| (*address, index)));
        }
        for Reading { balancer, targets, .. } in estate.balancers {
            let serving = Serving::of(balancer, targets);
            for sighting in targets.iter().filter(|sighting| sighting.health != Health::Draining) {
                let index = match &sighting.instance {
                    Some(instance) => by_instance.get(instance),
                    None => sighting.target.address.and_then(|address| by_address.get(&address)),
                };
                match index {
                    Some(index) => layout.add(*index, balancer, sighting, serving.serves(sighting, None)),
                    None if serving.serves(sighting, None) => {
                        _ = layout.served_elsewhere.insert(&balancer.id)
                    }
                    None => {}
                }
            }
        }
        layout
    }

    /// In a cluster of one zone, a replacement cannot start in another.
    pub(super) fn thin_in_a_zone(&self) -> impl Iterator<Item = &'a BalancerId> {
        let is_spread = BTreeSet::from_iter(self.hosts.iter().filter_map(|host| host.node.zone())).len() > 1;
        let thin = self
            .zones
            .iter()
            .filter(move |(_, zones)| is_spread && zones.values().any(|hosts| hosts.len() == 1));
        thin.map(|(balancer, _)| *balancer).filter(|balancer| !self.served_elsewhere.contains(balancer))
    }

    fn add(&mut self, index: usize, balancer: &'a Balancer, sighting: &Sighting, serves: bool) {
        let host = &mut self.hosts[index];
        if serves && let Some(zone) = host.node.zone() {
            self.zones.entry(&balancer.id).or_default().entry(zone).or_default().insert(index);
        }
        for entry in Entry::of(&sighting.target, &balancer.ports) {
            if let Some(port) = entry.port
                && !host.is_a_pod(&entry)
            {
                self.on_port.entry(port).or_default().insert((&balancer.id, host.exit));
            }
            host.entries.entry(&balancer.id).or_default().push(entry);
        }
    }

    pub(super) fn routes(&self, host: &Host<'a>, services: &'a Services) -> Routes<'a> {
        let pods = Vec::from_iter(host.replicas.iter().map(|replica| &replica.pod));
        let targets = host.entries.iter().map(|(balancer, entries)| (*balancer, entries.as_slice()));
        routes::find(targets, &pods, services, |port| self.on_port.contains_key(&port))
    }
}

impl Host<'_> {
    pub(super) fn is_a_pod(&self, entry: &Entry) -> bool {
        entry.address.is_some() && self.replicas.iter().any(|replica| entry.is(&replica.pod))
    }
}

/// A pod that is stopping is left out: nothing that is mended now would help it.
fn hosts<'a>(estate: &Estate<'a>) -> Vec<Host<'a>> {
    let mut by_node: HashMap<&str, Vec<&Replica>> = HashMap::new();
    for replica in estate.replicas.iter().filter(|replica| replica.pod.state == PodState::Live) {
        if let Some(node) = &replica.pod.node {
            by_node.entry(node).or_default().push(replica);
        }
    }
    let host = |node: &'a Node| {
        let is_hooked = match &node.instance {
            Some(instance) => estate.hooked.is_none_or(|hooked| hooked.contains(instance)),
            None => false,
        };
        Host {
            node,
            exit: Exit::of(node, is_hooked, estate.autoscaler),
            replicas: by_node.remove(node.name.as_str()).unwrap_or_default(),
            entries: BTreeMap::new(),
        }
    };
    estate.nodes.iter().map(host).collect()
}
