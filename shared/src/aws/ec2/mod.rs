//! EC2: instances, ENIs, subnets and instance types.
//!
//! Lookups go by filter, never by id: one unknown id would fail the call, and an empty list would describe
//! everything. They include managed resources, which EC2 otherwise hides.

mod convert;

use std::{collections::BTreeMap, net::IpAddr};

use aws_config::SdkConfig;
use aws_sdk_ec2::types::{Filter, Tag};
use offramp_model::{
    ec2::{Eni, Instance, InstanceType, MARK_TAG, Reservation, RouteTable, SecurityGroup, Subnet, Tags},
    ids::{EniId, InstanceId, SubnetId, VpcId},
    node::Node,
    rate::{Budget, Call, Quota, Urgency},
};
use tokio::sync::OnceCell;

use self::convert::{eni, instance, instance_type, reservation, route_table, security_group, subnet, tags};
use super::{AwsError, Fault, Request, SLOW, configure, limiter::Limiter, unless};
use crate::{Clock, Error};

const PAGE: i32 = 1000;
/// The largest page of instance types, and of route tables.
const SMALL_PAGE: i32 = 100;

pub struct Ec2 {
    client: aws_sdk_ec2::Client,
    sts: aws_sdk_sts::Client,
    /// Our partition and account.
    identity: OnceCell<(String, String)>,
    describes: Limiter,
    deletes: Limiter,
    tags: Limiter,
}

impl Ec2 {
    /// The most values in one request's filters.
    pub const MOST_VALUES: usize = 200;

    pub fn new(sdk: &SdkConfig, share_percent: u32, clock: &Clock) -> Self {
        let sdk = configure(sdk, SLOW);
        Self::of(aws_sdk_ec2::Client::new(&sdk), aws_sdk_sts::Client::new(&sdk), share_percent, clock)
    }

    fn of(client: aws_sdk_ec2::Client, sts: aws_sdk_sts::Client, share_percent: u32, clock: &Clock) -> Self {
        let limiter = |quota| Limiter::new(Budget::new(quota, share_percent), clock);
        Self {
            client,
            sts,
            identity: OnceCell::new(),
            describes: limiter(Quota::EC2_DESCRIBE),
            deletes: limiter(Quota::EC2_DELETE),
            tags: limiter(Quota::EC2_TAG),
        }
    }

    /// The same clients, with limiters of their own.
    pub fn with_share(&self, share_percent: u32, clock: &Clock) -> Self {
        Self::of(self.client.clone(), self.sts.clone(), share_percent, clock)
    }

    fn describe(&self, action: &'static str, attempt: impl Into<String>) -> Request<'_> {
        Request::new(action, attempt).limited(&self.describes, Call::Read, Urgency::Ordinary)
    }

    /// The account that our credentials belong to.
    pub async fn account(&self) -> Result<&str, AwsError> {
        Ok(&self.identity().await?.1)
    }

    /// The ARN that a resource would have in our account and region.
    pub async fn arn(&self, service: &str, resource: &str) -> Result<String, AwsError> {
        let (partition, account) = self.identity().await?;
        let region = self.client.config().region().map_or("", AsRef::as_ref);
        Ok(format!("arn:{partition}:{service}:{region}:{account}:{resource}"))
    }

    async fn identity(&self) -> Result<&(String, String), AwsError> {
        let request = Request::new("sts:GetCallerIdentity", "find our account");
        let ask = || async {
            let identity = request.send(|| self.sts.get_caller_identity().send()).await?;
            let partition = identity.arn().and_then(|arn| arn.split(':').nth(1)).unwrap_or("aws").to_owned();
            Ok((partition, identity.account.ok_or_else(|| request.incomplete("the answer names none"))?))
        };
        self.identity.get_or_try_init(ask).await
    }

    /// A filter on a VPC that does not exist matches nothing, which would look like success.
    pub async fn require_vpc(&self, vpc: &VpcId) -> Result<(), Error> {
        self.vpc_owner(vpc).await.map(drop)
    }

    /// The account that owns it. Fails if it does not exist.
    pub async fn vpc_owner(&self, vpc: &VpcId) -> Result<Option<String>, Error> {
        let request = self.describe("ec2:DescribeVpcs", format!("look up {vpc}"));
        let call = self.client.describe_vpcs().filters(filter("vpc-id", &[vpc])).max_results(PAGE);
        let send = |token| call.clone().set_next_token(token).send();
        let mut found =
            request.pages(send, |page| page.next_token(), |page| page.vpcs.unwrap_or_default()).await?;
        match found.pop() {
            Some(found) => Ok(found.owner_id),
            None => Err(Error::Refused(format!(
                "the VPC {vpc} does not exist in this account and region: check VpcId (OFFRAMP_VPC_ID)"
            ))),
        }
    }

    pub async fn enis_in(&self, vpc: &VpcId) -> Result<Vec<Eni>, AwsError> {
        self.enis("vpc-id", &[vpc]).await
    }

    pub async fn enis_by_id(&self, ids: &[EniId]) -> Result<Vec<Eni>, AwsError> {
        self.enis("network-interface-id", ids).await
    }

    pub async fn enis_attached_to(&self, instances: &[InstanceId]) -> Result<Vec<Eni>, AwsError> {
        self.enis("attachment.instance-id", instances).await
    }

    async fn enis(&self, name: &str, values: &[impl ToString]) -> Result<Vec<Eni>, AwsError> {
        let request = self.describe("ec2:DescribeNetworkInterfaces", "read network interfaces");
        let call =
            self.client.describe_network_interfaces().max_results(PAGE).include_managed_resources(true);
        let enis = request.batches(
            batched(name, values),
            |filter, token| call.clone().filters(filter).set_next_token(token).send(),
            |page| page.next_token(),
            |page| page.network_interfaces().iter().map(eni).collect(),
        );
        // Leaving one out could make its instance or its branches look abandoned.
        enis.await?
            .into_iter()
            .collect::<Option<_>>()
            .ok_or_else(|| request.incomplete("one has no valid id"))
    }

    /// One that EC2 does not show is left out.
    pub async fn instances_by_id(&self, ids: &[InstanceId]) -> Result<Vec<Instance>, AwsError> {
        self.instances("instance-id", ids).await
    }

    pub async fn instances_in(&self, vpc: &VpcId) -> Result<Vec<Instance>, AwsError> {
        self.instances("vpc-id", &[vpc]).await
    }

    /// The instances in the VPC that have the Node's name or one of its addresses.
    pub async fn instances_at(&self, node: &Node, vpc: &VpcId) -> Result<Vec<Instance>, AwsError> {
        let (v4, v6): (Vec<IpAddr>, Vec<IpAddr>) =
            node.addresses.iter().partition(|address| address.is_ipv4());
        let mut found = self.instances("private-ip-address", &v4).await?;
        found.extend(self.instances("network-interface.ipv6-addresses.ipv6-address", &v6).await?);
        let name = Some(&node.name).filter(|name| !name.is_empty());
        found.extend(self.instances("private-dns-name", name.as_slice()).await?);
        found.retain(|instance| instance.vpc.as_ref().is_none_or(|its| its == vpc));
        Ok(found)
    }

    /// The zone of each instance in the VPC.
    pub async fn zones(&self, vpc: &VpcId) -> Result<BTreeMap<InstanceId, String>, AwsError> {
        let placed = |it: &aws_sdk_ec2::types::Instance| {
            Some((it.instance_id()?.parse().ok()?, it.placement()?.availability_zone()?.to_owned()))
        };
        Ok(self.instances_as("vpc-id", &[vpc], placed).await?.into_iter().collect())
    }

    async fn instances(&self, name: &str, values: &[impl ToString]) -> Result<Vec<Instance>, AwsError> {
        self.instances_as(name, values, instance).await
    }

    async fn instances_as<T>(
        &self,
        name: &str,
        values: &[impl ToString],
        convert: fn(&aws_sdk_ec2::types::Instance) -> Option<T>,
    ) -> Result<Vec<T>, AwsError> {
        let request = self.describe("ec2:DescribeInstances", "look up instances");
        let call = self.client.describe_instances().max_results(PAGE).include_managed_resources(true);
        let instances = request.batches(
            batched(name, values),
            |filter, token| call.clone().filters(filter).set_next_token(token).send(),
            |page| page.next_token(),
            |page| page.reservations().iter().flat_map(|it| it.instances()).filter_map(convert).collect(),
        );
        instances.await
    }

    /// Writes our mark on the ENIs or, with `None`, removes it.
    pub async fn set_mark(&self, enis: &[EniId], mark: Option<&str>) -> Result<(), AwsError> {
        let subject = if let [only] = enis { only.to_string() } else { format!("{} ENIs", enis.len()) };
        let request = |action, verb| {
            Request::new(action, format!("{verb} {subject}")).limited(
                &self.tags,
                Call::Write,
                Urgency::Ordinary,
            )
        };
        let ids = Some(enis.iter().map(EniId::to_string).collect());
        let tag = Tag::builder().key(MARK_TAG).set_value(mark.map(str::to_owned)).build();
        if mark.is_some() {
            let call = self.client.create_tags().set_resources(ids).tags(tag);
            request("ec2:CreateTags", "mark").send(|| call.clone().send()).await.map(drop)
        } else {
            let call = self.client.delete_tags().set_resources(ids).tags(tag);
            request("ec2:DeleteTags", "unmark").send(|| call.clone().send()).await.map(drop)
        }
    }

    pub async fn delete_eni(&self, id: &EniId) -> Result<(), AwsError> {
        let request = Request::new("ec2:DeleteNetworkInterface", format!("delete {id}"));
        let request = request.limited(&self.deletes, Call::Write, Urgency::Ordinary).at_most_once();
        request
            .send(|| self.client.delete_network_interface().network_interface_id(id.as_str()).send())
            .await
            .map(drop)
    }

    /// Those with IPv4 addresses, without their reservations.
    pub async fn subnets(&self, vpc: &VpcId) -> Result<Vec<Subnet>, AwsError> {
        Ok(self.subnets_and_tags(vpc).await?.0)
    }

    pub async fn subnets_and_tags(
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

    pub async fn security_groups(&self, vpc: &VpcId) -> Result<Vec<SecurityGroup>, AwsError> {
        let request =
            self.describe("ec2:DescribeSecurityGroups", format!("list the security groups of {vpc}"));
        let call = self.client.describe_security_groups().filters(filter("vpc-id", &[vpc])).max_results(PAGE);
        let groups = request.pages(
            |token| call.clone().set_next_token(token).send(),
            |page| page.next_token(),
            |page| page.security_groups().iter().filter_map(security_group).collect(),
        );
        groups.await
    }

    pub async fn route_tables(&self, vpc: &VpcId) -> Result<Vec<RouteTable>, AwsError> {
        let request = self.describe("ec2:DescribeRouteTables", format!("list the route tables of {vpc}"));
        let call =
            self.client.describe_route_tables().filters(filter("vpc-id", &[vpc])).max_results(SMALL_PAGE);
        let tables = request.pages(
            |token| call.clone().set_next_token(token).send(),
            |page| page.next_token(),
            |page| page.route_tables().iter().map(route_table).collect(),
        );
        tables.await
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
        let call = self.client.describe_instance_types().max_results(SMALL_PAGE);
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

    // Calls with `DryRun`, which test a right without using it.

    pub(crate) async fn may_mark(&self, eni: &EniId) -> Result<(), AwsError> {
        let call = self.client.create_tags().dry_run(true).resources(eni.as_str());
        let call = call.tags(Tag::builder().key(MARK_TAG).value("").build());
        allowed(
            self.describe("ec2:CreateTags", format!("mark {eni} in a dry run"))
                .send(|| call.clone().send())
                .await,
        )
    }

    pub(crate) async fn may_unmark(&self, eni: &EniId) -> Result<(), AwsError> {
        let call = self.client.delete_tags().dry_run(true).resources(eni.as_str());
        let call = call.tags(Tag::builder().key(MARK_TAG).build());
        allowed(
            self.describe("ec2:DeleteTags", format!("unmark {eni} in a dry run"))
                .send(|| call.clone().send())
                .await,
        )
    }

    pub(crate) async fn may_delete(&self, eni: &EniId) -> Result<(), AwsError> {
        let call = self.client.delete_network_interface().dry_run(true).network_interface_id(eni.as_str());
        let request = self.describe("ec2:DeleteNetworkInterface", format!("delete {eni} in a dry run"));
        allowed(request.send(|| call.clone().send()).await)
    }

    pub(crate) async fn may_read_launch_templates(&self) -> Result<(), AwsError> {
        let call = self.client.describe_launch_templates().dry_run(true);
        let request = self.describe("ec2:DescribeLaunchTemplates", "read launch templates in a dry run");
        allowed(request.send(|| call.clone().send()).await)
    }
}

fn allowed<T>(answer: Result<T, AwsError>) -> Result<(), AwsError> {
    match answer {
        Err(error) if !error.is_dry_run_success() => Err(error),
        _ => Ok(()),
    }
}

/// Matches the values literally: `*` and `?` would be wildcards.
fn filter(name: &str, values: &[impl ToString]) -> Filter {
    let literal = |value: String| value.replace('\\', r"\\").replace('*', r"\*").replace('?', r"\?");
    Filter::builder()
        .name(name)
        .set_values(Some(values.iter().map(|it| literal(it.to_string())).collect()))
        .build()
}

/// A filter for each request that the values need. No values need none.
fn batched(name: &str, values: &[impl ToString]) -> Vec<Filter> {
    values.chunks(Ec2::MOST_VALUES).map(|batch| filter(name, batch)).collect()
}
