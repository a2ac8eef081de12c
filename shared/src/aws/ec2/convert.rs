//! From the SDK's types to the little that decisions need.

use aws_sdk_ec2::types::{self, InstanceTypeInfo, NetworkInterface, SubnetCidrReservation, Tag};
use offramp_model::ec2::{
    Attachment, Eni, EniStatus, Instance, InstanceState, InstanceType, Reservation, RouteTable,
    SecurityGroup, Subnet, Tags, WayOut,
};

use crate::aws::count;

pub(super) fn tags(tags: &[Tag]) -> Tags {
    tags.iter()
        .filter_map(|tag| Some((tag.key()?.to_owned(), tag.value().unwrap_or("").to_owned())))
        .collect()
}

pub(super) fn eni(it: &NetworkInterface) -> Option<Eni> {
    let v4 = it.private_ip_addresses().iter().filter_map(|address| address.private_ip_address());
    let v6 = it.ipv6_addresses().iter().filter_map(|address| address.ipv6_address());
    let mut addresses: Vec<_> =
        v4.chain(v6).chain(it.private_ip_address()).filter_map(|it| it.parse().ok()).collect();
    addresses.sort_unstable();
    addresses.dedup();
    let v4 = it.ipv4_prefixes().iter().filter_map(|prefix| prefix.ipv4_prefix());
    let v6 = it.ipv6_prefixes().iter().filter_map(|prefix| prefix.ipv6_prefix());
    let associations =
        it.private_ip_addresses().iter().map(|address| address.association()).chain([it.association()]);
    Some(Eni {
        id: it.network_interface_id()?.parse().ok()?,
        subnet: it.subnet_id().and_then(|id| id.parse().ok()),
        account: it.owner_id().unwrap_or_default().to_owned(),
        description: it.description().unwrap_or_default().to_owned(),
        interface_type: it.interface_type().map_or("", |kind| kind.as_str()).to_owned(),
        status: match it.status().map(|status| status.as_str()) {
            Some("available") => EniStatus::Available,
            Some("in-use") => EniStatus::InUse,
            _ => EniStatus::Other,
        },
        managed: it.requester_managed() == Some(true)
            || it.operator().and_then(|it| it.managed()) == Some(true),
        elastic_ip: associations
            .flatten()
            .any(|it| it.public_ip().or(it.allocation_id()).or(it.carrier_ip()).is_some()),
        attachment: it.attachment().map(|attachment| Attachment {
            instance: attachment.instance_id().and_then(|id| id.parse().ok()),
            primary: attachment.device_index() == Some(0)
                && attachment.network_card_index().unwrap_or(0) == 0,
            delete_on_termination: attachment.delete_on_termination().unwrap_or(true),
        }),
        primary_address: it.private_ip_address().and_then(|address| address.parse().ok()),
        addresses,
        prefixes: v4.chain(v6).filter_map(|prefix| prefix.parse().ok()).collect(),
        security_groups: it.groups().iter().filter_map(|group| Some(group.group_id()?.to_owned())).collect(),
        tags: tags(it.tag_set()),
    })
}

pub(super) fn instance(it: &types::Instance) -> Option<Instance> {
    let v6 = it.network_interfaces().iter().flat_map(|eni| eni.ipv6_addresses());
    let addresses =
        it.private_ip_address().into_iter().chain(v6.filter_map(|address| address.ipv6_address()));
    Some(Instance {
        id: it.instance_id()?.parse().ok()?,
        state: match it.state().and_then(|state| state.name()).map(|name| name.as_str()) {
            Some("terminated") => InstanceState::Terminated,
            Some("shutting-down") => InstanceState::ShuttingDown,
            _ => InstanceState::Alive,
        },
        vpc: it.vpc_id().and_then(|id| id.parse().ok()),
        addresses: addresses.filter_map(|address| address.parse().ok()).collect(),
        dns_name: it.private_dns_name().map(str::to_owned),
        tags: tags(it.tags()),
    })
}

pub(super) fn subnet(it: &types::Subnet) -> Option<Subnet> {
    Some(Subnet {
        id: it.subnet_id()?.parse().ok()?,
        zone: it.availability_zone()?.to_owned(),
        cidr: it.cidr_block()?.parse().ok().filter(|cidr: &ipnet::Ipv4Net| cidr.prefix_len() >= 16)?,
        available: count(it.available_ip_address_count()),
        reservations: None,
    })
}

pub(super) fn security_group(group: &types::SecurityGroup) -> Option<SecurityGroup> {
    Some(SecurityGroup {
        id: group.group_id()?.to_owned(),
        name: group.group_name().unwrap_or_default().to_owned(),
        tags: tags(group.tags()),
    })
}

pub(super) fn route_table(table: &types::RouteTable) -> RouteTable {
    let is_default = |route: &&types::Route| {
        route.destination_cidr_block() == Some("0.0.0.0/0")
            && route.state() == Some(&types::RouteState::Active)
    };
    let way_out = table.routes().iter().find(is_default).map(|route| match route.gateway_id() {
        Some(gateway) if gateway.starts_with("igw-") => WayOut::InternetGateway,
        _ => WayOut::Translated,
    });
    let associations = table.associations();
    RouteTable {
        subnets: associations
            .iter()
            .filter_map(|association| association.subnet_id()?.parse().ok())
            .collect(),
        is_main: associations.iter().any(|association| association.main() == Some(true)),
        way_out,
    }
}

pub(super) fn reservation(it: &SubnetCidrReservation) -> Option<Reservation> {
    let cidr = it.cidr()?.parse().ok()?;
    let for_prefixes = it.reservation_type().is_some_and(|kind| kind.as_str() == "prefix");
    Some(if for_prefixes { Reservation::Prefix(cidr) } else { Reservation::Explicit(cidr) })
}

pub(super) fn instance_type(it: &InstanceTypeInfo) -> Option<InstanceType> {
    let network = it.network_info()?;
    let default_card = network.default_network_card_index().unwrap_or(0);
    let card = network.network_cards().iter().find(|card| card.network_card_index() == Some(default_card));
    Some(InstanceType {
        name: it.instance_type()?.as_str().to_owned(),
        enis: count(
            card.map_or(network.maximum_network_interfaces(), |card| card.maximum_network_interfaces()),
        ),
        addresses_per_eni: count(network.ipv4_addresses_per_interface()),
        vcpus: count(it.v_cpu_info().and_then(|cpus| cpus.default_v_cpus())),
        takes_prefixes: it.bare_metal() == Some(true)
            || it.hypervisor().is_some_and(|it| it.as_str() == "nitro"),
    })
}
