//! What the audit alone reads from EC2: subnets, instance types and launch templates.

use std::collections::BTreeMap;

use aws_sdk_ec2::types::{self, InstanceTypeInfo, SubnetCidrReservation};
use offramp_core::{
    audit::{InstanceType, Reservation, Subnet},
    ec2::Tags,
    ids::{SubnetId, VpcId},
};

use super::{
    AwsError, Ec2, Fault, count,
    ec2::{PAGE, batched, filter, tags},
    unless,
};

/// The largest page of instance types.
const TYPES_PAGE: i32 = 100;

impl Ec2 {
    /// Those with IPv4 addresses, without their reservations.
    pub async fn subnets(&self, vpc: &VpcId) -> Result<Vec<Subnet>, AwsError> {
        Ok(self.subnets_and_tags(vpc).await?.0)
    }

    pub(crate) async fn subnets_and_tags(
        &self,
        vpc: &VpcId,
    ) -> Result<(Vec<Subnet>, BTreeMap<SubnetId, Tags>), AwsError> {
        let request = self.describe("ec2:DescribeSubnets", format!("list the subnets of {vpc}"));
        let call = self.client.describe_subnets().filters(filter("vpc-id", &[vpc])).max_results(PAGE);
        let send = |token| call.clone().set_next_token(token).send();
        let all =
            request.pages(send, |page| page.next_token(), |page| page.subnets.unwrap_or_default()).await?;
        let tagged = all.iter().filter_map(|it| Some((it.subnet_id()?.parse().ok()?, tags(it.tags()))));
        Ok((all.iter().filter_map(subnet).collect(), tagged.collect()))
    }

    pub async fn reservations(&self, subnet: &SubnetId) -> Result<Vec<Reservation>, AwsError> {
        let request = self.describe("ec2:GetSubnetCidrReservations", "read subnet reservations");
        let call = self.client.get_subnet_cidr_reservations().subnet_id(subnet.as_str()).max_results(PAGE);
        let send = |token| call.clone().set_next_token(token).send();
        let found = request.pages(
            send,
            |page| page.next_token(),
            |page| page.subnet_ipv4_cidr_reservations().iter().filter_map(reservation).collect(),
        );
        Ok(unless(Fault::Gone, found.await)?.unwrap_or_default())
    }

    /// A name that EC2 does not know is left out.
    pub async fn instance_types(&self, names: &[String]) -> Result<Vec<InstanceType>, AwsError> {
        let request = self.describe("ec2:DescribeInstanceTypes", "read instance types");
        let call = self.client.describe_instance_types().max_results(TYPES_PAGE);
        let types = request.batches(
            batched("instance-type", names),
            |filter, token| call.clone().filters(filter).set_next_token(token).send(),
            |page| page.next_token(),
            |page| page.instance_types().iter().filter_map(instance_type).collect(),
        );
        types.await
    }

    pub async fn launch_template_name(&self, id: &str) -> Result<Option<String>, AwsError> {
        let request =
            self.describe("ec2:DescribeLaunchTemplates", format!("look up the launch template {id}"));
        let answer =
            request.send(|| self.client.describe_launch_templates().launch_template_ids(id).send()).await;
        let templates = unless(Fault::Gone, answer)?.and_then(|answer| answer.launch_templates);
        Ok(templates.and_then(|mut templates| templates.pop()?.launch_template_name))
    }
}

fn subnet(it: &types::Subnet) -> Option<Subnet> {
    Some(Subnet {
        id: it.subnet_id()?.parse().ok()?,
        zone: it.availability_zone()?.to_owned(),
        cidr: it.cidr_block()?.parse().ok().filter(|cidr: &ipnet::Ipv4Net| cidr.prefix_len() >= 16)?,
        available: count(it.available_ip_address_count()),
        reservations: None,
    })
}

fn reservation(it: &SubnetCidrReservation) -> Option<Reservation> {
    let cidr = it.cidr()?.parse().ok()?;
    let for_prefixes = it.reservation_type().is_some_and(|kind| kind.as_str() == "prefix");
    Some(if for_prefixes { Reservation::Prefix(cidr) } else { Reservation::Explicit(cidr) })
}

fn instance_type(it: &InstanceTypeInfo) -> Option<InstanceType> {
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
