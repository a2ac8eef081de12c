//! An instance's addresses, from the ENIs attached to it.

use std::collections::BTreeSet;

use ipnet::IpNet;

use crate::ec2::Eni;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Addresses {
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

    /// Those of the node itself. The CNI never gives these to a pod.
    pub fn own(&self) -> &BTreeSet<IpNet> {
        &self.own
    }

    pub fn all(&self) -> &BTreeSet<IpNet> {
        &self.all
    }

    /// Of an instance that has just the one.
    pub fn of_own(address: std::net::IpAddr) -> Self {
        Self { own: [address.into()].into(), all: [address.into()].into() }
    }
}
