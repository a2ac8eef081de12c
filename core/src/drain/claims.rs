//! Which addresses in `ip` groups are a departing instance's.
//!
//! Addresses move: the CNI gives a freed one to a pod on another node within seconds. So a target is
//! deregistered only if the instance still had its address after the read that showed it.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;
use jiff::Timestamp;

use super::{
    Stage, TargetType,
    board::Shared,
    departure::{Departure, NodeState},
};
use crate::{ec2::Eni, node::PodKind};

/// An instance's addresses, from the ENIs attached to it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Addresses {
    /// Those of the node itself. The CNI never gives these to a pod.
    own: BTreeSet<IpNet>,
    all: BTreeSet<IpNet>,
}

impl Addresses {
    pub fn add(&mut self, eni: &Eni) {
        // Pods take IPv6 addresses from a prefix.
        let own = eni.addresses.iter().filter(|it| it.is_ipv6() || Some(**it) == eni.primary_address);
        self.own.extend(own.map(|address| IpNet::from(*address)));
        self.all.extend(eni.networks().map(|network| network.trunc()));
    }
}

impl Departure {
    /// Brings `record.addresses` up to date. A new address means searching the `ip` groups again.
    pub(super) fn claim_addresses(&mut self, shared: &Shared, now: Timestamp) {
        let Some((_, addresses)) = &self.addresses else { return };
        let claims = match &self.node {
            NodeState::Absent => addresses.all.clone(),
            // An evicted pod's targets are its controller's to remove.
            NodeState::Seen(view) => {
                let staying =
                    view.pods.iter().filter(|it| it.kind != PodKind::Workload && it.holds_own_address());
                let theirs = staying.flat_map(|pod| &pod.addresses).map(|address| IpNet::from(*address));
                addresses.own.iter().copied().chain(theirs).collect()
            }
            _ if now >= self.joined + self.patience() => addresses.own.clone(),
            _ => return,
        };
        self.claims_known = true;
        if !claims.is_subset(&self.record.addresses) {
            for (id, _) in shared.balancers.iter().filter(|(_, it)| it.balancer.targets == TargetType::Ip) {
                self.unread.insert(id.clone());
            }
            // Groups that are yet to be listed were searched for the old addresses too.
            let instance_groups: BTreeSet<u64> = shared
                .balancers
                .iter()
                .filter(|(_, watched)| watched.balancer.targets == TargetType::Instance)
                .map(|(id, _)| id.fingerprint())
                .collect();
            self.record.absent_from.retain(|fingerprint| instance_groups.contains(fingerprint));
        }
        if claims != self.record.addresses {
            self.record.addresses = claims;
            self.touch();
        }
    }

    /// Whether the instance is known to have had the address at `read` or later.
    pub(super) fn had(&self, address: IpAddr, read: Timestamp) -> bool {
        let Some((checked, addresses)) = &self.addresses else { return false };
        let within = |networks: &BTreeSet<IpNet>| networks.iter().any(|network| network.contains(&address));
        let by_ec2 = self.node == NodeState::Absent || within(&addresses.own);
        within(&self.record.addresses) && if by_ec2 { *checked >= read } else { self.inspect.since(read) }
    }

    /// The latest read that showed one of its addresses registered.
    pub(super) fn latest_ip_sighting(&self) -> Option<Timestamp> {
        let by_address = |it: &&super::Membership| {
            it.stage == Stage::Registered && it.targets.first().is_some_and(|target| target.address.is_some())
        };
        self.addresses.as_ref()?;
        self.record.balancers.values().filter(by_address).map(|membership| membership.read).max()
    }
}
