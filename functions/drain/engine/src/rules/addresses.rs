//! Which `ip` targets are this instance's?
//!
//! Addresses move: the CNI gives a freed one to a pod on another node within seconds. So a target is
//! deregistered only if the instance still had its address after the read that showed it.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Addresses, Health},
    node::{Pod, PodKind},
    seconds,
};

use crate::policy::Policy;

/// For a retired pod's controller to take its target out.
const CONTROLLER_LAG: SignedDuration = seconds(30);

#[derive(Debug, Clone, Copy)]
pub(crate) enum Host<'a> {
    /// It is no Node, so every address is its own.
    Plain,
    /// The addresses of the pods that stay.
    Node(&'a BTreeSet<IpAddr>),
    /// The cluster does not answer, and our patience has run out.
    Unknown,
}

/// An evicted pod's targets are its controller's to remove.
pub(crate) fn stays_with_its_address(pod: &Pod, policy: &Policy) -> bool {
    let is_evicted = pod.kind == PodKind::Workload && policy.will_stop(pod);
    !is_evicted && pod.holds_own_address()
}

pub(crate) fn claims(addresses: &Addresses, host: Host<'_>) -> BTreeSet<IpNet> {
    match host {
        Host::Plain => addresses.all().clone(),
        Host::Node(pods) => {
            addresses.own().iter().copied().chain(pods.iter().map(|address| IpNet::from(*address))).collect()
        }
        Host::Unknown => addresses.own().clone(),
    }
}

/// The addresses that pods have given up before their traffic was seen to move. Their targets may still be
/// draining, so they are watched like those of retired pods.
pub(crate) fn lost(
    before: &BTreeSet<IpNet>,
    claims: &BTreeSet<IpNet>,
    host: Host<'_>,
    traffic_moved: bool,
) -> Vec<IpAddr> {
    if traffic_moved || !matches!(host, Host::Node(_)) {
        return Vec::new();
    }
    let is_single = |network: &&IpNet| network.prefix_len() == network.max_prefix_len();
    before.difference(claims).filter(is_single).map(IpNet::addr).collect()
}

/// Whose word shows that an address is still the instance's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Witness {
    Ec2,
    Cluster,
}

/// `None`: it is not the instance's to deregister.
pub(crate) fn witness(address: IpAddr, addresses: &Addresses, host: Host<'_>) -> Option<Witness> {
    let within = |networks: &BTreeSet<IpNet>| networks.iter().any(|network| network.contains(&address));
    match host {
        Host::Plain => within(addresses.all()).then_some(Witness::Ec2),
        _ if within(addresses.own()) => Some(Witness::Ec2),
        Host::Node(pods) => pods.contains(&address).then_some(Witness::Cluster),
        Host::Unknown => None,
    }
}

/// Whether a target at a retired pod's address is still that pod's. Once its controller has had time to take
/// it out, one that is registered belongs to the address's next owner.
pub(crate) fn is_retired_pods(health: Health, retired: Timestamp, read: Timestamp) -> bool {
    health == Health::Draining || read < retired + CONTROLLER_LAG
}

#[cfg(test)]
mod tests {
    use offramp_model::ec2::{Eni, EniStatus};

    use super::*;
    use crate::cases::at;

    fn ip(last: u8) -> IpAddr {
        [10, 0, 0, last].into()
    }

    #[test]
    fn a_node_claims_its_own_address_and_its_staying_pods_and_a_plain_instance_all() {
        let mut addresses = Addresses::default();
        addresses.add(&Eni {
            id: "eni-0000aaaa".parse().unwrap(),
            subnet: None,
            account: String::new(),
            description: String::new(),
            interface_type: String::new(),
            status: EniStatus::InUse,
            managed: false,
            elastic_ip: false,
            attachment: None,
            primary_address: Some(ip(1)),
            addresses: vec![ip(1), ip(2), ip(3)],
            prefixes: vec!["10.0.0.16/28".parse().unwrap()],
            security_groups: Vec::new(),
            tags: Default::default(),
        });
        let (ec2, cluster, staying) = (Some(Witness::Ec2), Some(Witness::Cluster), [ip(2)].into());
        for (host, expected) in [
            (Host::Plain, [ec2, ec2, ec2, ec2, None]),
            (Host::Node(&staying), [ec2, cluster, None, None, None]),
            (Host::Unknown, [ec2, None, None, None, None]),
        ] {
            let all = [1, 2, 3, 31, 32].map(ip);
            assert_eq!(all.map(|it| witness(it, &addresses, host)), expected, "{host:?}");
            let claimed = all.map(|it| claims(&addresses, host).iter().any(|network| network.contains(&it)));
            assert_eq!(claimed, expected.map(|it| it.is_some()), "{host:?}");
        }
    }

    #[test]
    fn an_address_that_a_pod_gives_up_while_it_may_be_serving_is_watched() {
        let before = [ip(1).into(), ip(2).into(), "10.0.0.16/28".parse().unwrap()].into();
        let (claims, no_pods) = ([ip(1).into()].into(), BTreeSet::new());
        for (host, traffic_moved, expected) in [
            (Host::Node(&no_pods), false, vec![ip(2)]),
            (Host::Node(&no_pods), true, vec![]),
            (Host::Unknown, false, vec![]),
            (Host::Plain, false, vec![]),
        ] {
            assert_eq!(lost(&before, &claims, host, traffic_moved), expected, "{host:?} {traffic_moved}");
        }
    }

    #[test]
    fn a_retired_pods_address_is_watched_while_it_drains_and_then_let_go() {
        for (health, read, expected) in
            [(Health::Healthy, 29, true), (Health::Healthy, 30, false), (Health::Draining, 300, true)]
        {
            assert_eq!(is_retired_pods(health, at(0), at(read)), expected);
        }
    }
}
