//! Where the functions run, if the cluster's endpoint is not open to all.

use std::{cmp::Reverse, collections::BTreeSet};

use offramp_model::ec2::{RouteTable, Subnet, WayOut};

use super::{Advice, Cluster, Endpoint};

const MOST_ZONES: usize = 3;
/// The services that the functions call.
const ENDPOINTS: &str = "autoscaling, dynamodb, ec2, eks, elasticloadbalancing and sts";

#[derive(Debug, Clone, Default)]
pub struct Network {
    pub subnets: Vec<Subnet>,
    pub route_tables: Vec<RouteTable>,
}

impl Network {
    /// A function gets no public address, so an internet gateway is no way out for it.
    fn reaches_aws(&self, subnet: &Subnet) -> bool {
        let own = self.route_tables.iter().find(|table| table.subnets.contains(&subnet.id));
        let table = own.or_else(|| self.route_tables.iter().find(|table| table.is_main));
        table.is_some_and(|table| table.way_out == Some(WayOut::Translated))
    }
}

pub(super) fn choose(cluster: &Cluster, advice: &mut Advice) {
    if cluster.endpoint == Endpoint::OpenToAll {
        return;
    }
    let mut usable = Vec::new();
    let mut has_way_out = false;
    if let Some(network) = &cluster.network {
        usable.extend(network.subnets.iter().filter(|subnet| subnet.available > 0));
        has_way_out = usable.iter().any(|subnet| network.reaches_aws(subnet));
        usable.retain(|subnet| !has_way_out || network.reaches_aws(subnet));
    }
    // The cluster's own are known to admit its traffic.
    usable
        .sort_by_key(|subnet| (!cluster.subnets.contains(&subnet.id), Reverse(subnet.available), &subnet.id));
    let mut zones = BTreeSet::new();
    usable.retain(|subnet| zones.len() < MOST_ZONES && zones.insert(&subnet.zone));

    let (Some(security_group), false) = (&cluster.security_group, usable.is_empty()) else {
        return advice.say(
            "The cluster's endpoint is not open to all, and setup found nowhere to run the functions: add SubnetIds \
             and SecurityGroupIds yourself.",
        );
    };
    advice.set("SubnetIds", Vec::from_iter(usable.iter().map(|subnet| subnet.id.as_str())).join(","));
    advice.set("SecurityGroupIds", security_group);
    advice.say(
        "The cluster's endpoint is not open to all, so the functions run in its VPC and security group.",
    );
    if !has_way_out {
        advice.say(format!("No subnet has a route through NAT, so they need VPC endpoints for {ENDPOINTS}."));
    }
    if cluster.endpoint == Endpoint::Restricted {
        advice.say(
            "Its private access is off: turn that on, or add the NAT gateways' addresses to its publicAccessCidrs.",
        );
    }
}
