//! What we read from EC2.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::{IpNet, Ipv4Net};
use serde::Serialize;

use crate::ids::{EniId, InstanceId, SubnetId, VpcId};

/// When sweep first saw an ENI orphaned.
pub const MARK_TAG: &str = "offramp/orphaned-since";
/// Keeps sweep from deleting an ENI.
pub const KEEP_TAG: &str = "offramp/keep";

pub type Tags = BTreeMap<String, String>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Eni {
    pub id: EniId,
    pub subnet: Option<SubnetId>,
    pub account: String,
    pub description: String,
    /// As EC2 spells it: the SDK's enum is incomplete.
    pub interface_type: String,
    pub status: EniStatus,
    /// Managed by a requester or an operator.
    pub managed: bool,
    pub elastic_ip: bool,
    pub attachment: Option<Attachment>,
    pub primary_address: Option<IpAddr>,
    /// Every address, IPv4 and IPv6, the primary one included.
    pub addresses: Vec<IpAddr>,
    pub prefixes: Vec<IpNet>,
    pub security_groups: Vec<String>,
    pub tags: Tags,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum EniStatus {
    Available,
    InUse,
    /// Attaching, detaching, or a status that we do not know.
    Other,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Attachment {
    pub instance: Option<InstanceId>,
    pub primary: bool,
    pub delete_on_termination: bool,
}

impl Eni {
    pub fn instance(&self) -> Option<&InstanceId> {
        self.attachment.as_ref()?.instance.as_ref()
    }

    pub fn tag(&self, key: &str) -> Option<&str> {
        self.tags.get(key).map(String::as_str)
    }

    pub fn is_primary(&self) -> bool {
        self.attachment.as_ref().is_some_and(|attachment| attachment.primary)
    }

    pub fn outlives_its_instance(&self) -> bool {
        self.attachment.as_ref().is_some_and(|it| it.primary && !it.delete_on_termination)
    }

    /// Its addresses and delegated prefixes alike.
    pub fn networks(&self) -> impl Iterator<Item = IpNet> {
        self.addresses.iter().map(|address| IpNet::from(*address)).chain(self.prefixes.iter().copied())
    }

    /// How many of its subnet's IPv4 addresses it holds.
    pub fn ipv4_held(&self) -> u64 {
        let size = |network| match network {
            IpNet::V4(network) => 1 << (32 - network.prefix_len()),
            IpNet::V6(_) => 0,
        };
        self.networks().map(size).sum()
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Instance {
    pub id: InstanceId,
    pub state: InstanceState,
    /// A terminated instance may show no VPC, address or name.
    pub vpc: Option<VpcId>,
    /// Its primary IPv4 address, and its IPv6 addresses.
    pub addresses: Vec<IpAddr>,
    pub dns_name: Option<String>,
    pub tags: Tags,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum InstanceState {
    /// Pending, running, stopping or stopped, or a state that we do not know.
    Alive,
    ShuttingDown,
    Terminated,
}

/// Whether the tags are an ECS capacity provider's, on its Auto Scaling group or an instance.
pub fn is_of_ecs(tags: &Tags) -> bool {
    ["AmazonECSManaged", "aws:ecs:clusterName"].iter().any(|key| tags.contains_key(*key))
}

/// The clusters that an instance's or an Auto Scaling group's tags name.
pub fn clusters(tags: &Tags) -> impl Iterator<Item = &str> {
    tags.iter().filter_map(|(key, value)| match key.as_str() {
        "eks:cluster-name" | "aws:eks:cluster-name" => Some(value.as_str()),
        key => key.strip_prefix("kubernetes.io/cluster/"),
    })
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SecurityGroup {
    pub id: String,
    pub name: String,
    pub tags: Tags,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RouteTable {
    pub subnets: Vec<SubnetId>,
    /// It serves every subnet that has no table of its own.
    pub is_main: bool,
    pub way_out: Option<WayOut>,
}

/// Where a route to 0.0.0.0/0 leads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WayOut {
    /// It serves only what has a public address.
    InternetGateway,
    /// A NAT gateway, or what stands for one: a transit gateway, a firewall or an instance.
    Translated,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct InstanceType {
    pub name: String,
    /// Of the default network card: the CNI uses no other.
    pub enis: u32,
    pub addresses_per_eni: u32,
    pub vcpus: u32,
    /// Nitro or bare metal.
    pub takes_prefixes: bool,
}

impl InstanceType {
    /// No API says. Xen types and the `t` families do not, and nearly all others do.
    pub fn likely_takes_trunk(&self) -> bool {
        let burstable =
            self.name.strip_prefix('t').is_some_and(|it| it.starts_with(|c: char| c.is_ascii_digit()));
        self.takes_prefixes && !burstable
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Subnet {
    pub id: SubnetId,
    pub zone: String,
    /// From /16 to /28.
    pub cidr: Ipv4Net,
    /// EC2's `AvailableIpAddressCount`.
    pub available: u32,
    /// `None` if they could not be read.
    pub reservations: Option<Vec<Reservation>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reservation {
    /// Kept for prefixes, so free for our purpose.
    Prefix(Ipv4Net),
    Explicit(Ipv4Net),
}
