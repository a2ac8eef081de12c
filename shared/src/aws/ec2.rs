//! EC2's instances and ENIs.
//!
//! Lookups go by filter, never by id: one unknown id would fail the call, and an empty list would describe
//! everything. They include managed resources, which EC2 otherwise hides.

use aws_config::SdkConfig;
use aws_sdk_ec2::types::{self, Filter, NetworkInterface, Tag};
use offramp_core::{
    ec2::{Attachment, Eni, EniStatus, Instance, InstanceState, Tags},
    ids::{EniId, InstanceId, VpcId},
    node::Node,
    rate::{Budget, Call, Quota, Urgency},
    sweep::MARK_TAG,
};
use tokio::sync::OnceCell;

use super::{AwsError, Request, SLOW, configure, request::Limiter};
use crate::{Clock, Error};

pub(super) const PAGE: i32 = 1000;

pub struct Ec2 {
    pub(super) client: aws_sdk_ec2::Client,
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

    pub(crate) fn new(sdk: &SdkConfig, share_percent: u32, clock: &Clock) -> Self {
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
    pub(crate) fn with_share(&self, share_percent: u32, clock: &Clock) -> Self {
        Self::of(self.client.clone(), self.sts.clone(), share_percent, clock)
    }

    pub(super) fn describe(&self, action: &'static str, attempt: impl Into<String>) -> Request<'_> {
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
        let request = self.describe("ec2:DescribeVpcs", format!("look up {vpc}"));
        let call = self.client.describe_vpcs().filters(filter("vpc-id", &[vpc])).max_results(PAGE);
        let send = |token| call.clone().set_next_token(token).send();
        if request
            .pages(send, |page| page.next_token(), |page| page.vpcs.unwrap_or_default())
            .await?
            .is_empty()
        {
            return Err(Error::Refused(format!(
                "the VPC {vpc} does not exist in this account and region: check VpcId (OFFRAMP_VPC_ID)"
            )));
        }
        Ok(())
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

    pub(crate) async fn instances_in(&self, vpc: &VpcId) -> Result<Vec<Instance>, AwsError> {
        self.instances("vpc-id", &[vpc]).await
    }

    /// The instances in the VPC that have the Node's name or one of its addresses.
    pub async fn instances_at(&self, node: &Node, vpc: &VpcId) -> Result<Vec<Instance>, AwsError> {
        let addresses: Vec<_> = node.addresses.iter().filter(|address| address.is_ipv4()).collect();
        let mut found = self.instances("private-ip-address", &addresses).await?;
        let name = Some(&node.name).filter(|name| !name.is_empty());
        found.extend(self.instances("private-dns-name", name.as_slice()).await?);
        found.retain(|instance| instance.vpc.as_ref().is_none_or(|its| its == vpc));
        Ok(found)
    }

    async fn instances(&self, name: &str, values: &[impl ToString]) -> Result<Vec<Instance>, AwsError> {
        let request = self.describe("ec2:DescribeInstances", "look up instances");
        let call = self.client.describe_instances().max_results(PAGE).include_managed_resources(true);
        let instances = request.batches(
            batched(name, values),
            |filter, token| call.clone().filters(filter).set_next_token(token).send(),
            |page| page.next_token(),
            |page| page.reservations().iter().flat_map(|it| it.instances()).filter_map(instance).collect(),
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
}

/// Matches the values literally: `*` and `?` would be wildcards.
pub(super) fn filter(name: &str, values: &[impl ToString]) -> Filter {
    let literal = |value: String| value.replace('\\', r"\\").replace('*', r"\*").replace('?', r"\?");
    Filter::builder()
        .name(name)
        .set_values(Some(values.iter().map(|it| literal(it.to_string())).collect()))
        .build()
}

/// A filter for each request that the values need. No values need none.
pub(super) fn batched(name: &str, values: &[impl ToString]) -> Vec<Filter> {
    values.chunks(Ec2::MOST_VALUES).map(|batch| filter(name, batch)).collect()
}

pub(super) fn tags(tags: &[Tag]) -> Tags {
    tags.iter()
        .filter_map(|tag| Some((tag.key()?.to_owned(), tag.value().unwrap_or("").to_owned())))
        .collect()
}

fn eni(it: &NetworkInterface) -> Option<Eni> {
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

fn instance(it: &types::Instance) -> Option<Instance> {
    Some(Instance {
        id: it.instance_id()?.parse().ok()?,
        state: match it.state().and_then(|state| state.name()).map(|name| name.as_str()) {
            Some("terminated") => InstanceState::Terminated,
            Some("shutting-down") => InstanceState::ShuttingDown,
            _ => InstanceState::Alive,
        },
        vpc: it.vpc_id().and_then(|id| id.parse().ok()),
        address: it.private_ip_address().and_then(|address| address.parse().ok()),
        dns_name: it.private_dns_name().map(str::to_owned),
        tags: tags(it.tags()),
    })
}
