//! EC2's API.

use std::collections::{BTreeMap, HashSet};

use super::{
    ACCOUNT, Eni, Fault, Instance, OTHER_VPC, Request, VPC, World,
    wire::{Answer, Refusal, each, maybe, node, page, refuse, text},
    world::refusal,
};

/// A name, ENIs, addresses on each, vCPUs and a hypervisor.
const TYPES: [(&str, u32, u32, u32, Option<&str>); 5] = [
    ("c5.4xlarge", 8, 30, 16, Some("nitro")),
    ("m4.large", 2, 10, 2, Some("xen")),
    ("m5.large", 3, 10, 2, Some("nitro")),
    ("m5.metal", 15, 50, 96, None),
    ("t3.medium", 3, 6, 2, Some("nitro")),
];

const IPV6_FILTER: &str = "network-interface.ipv6-addresses.ipv6-address";

/// Sorts before every id.
const AFTER_EMPTY_PAGE: &str = "0";

pub(super) struct Filters<'a>(Vec<(&'a str, HashSet<&'a str>)>);

impl<'a> Filters<'a> {
    pub(super) fn of(request: &'a Request, known: &[&str]) -> Result<Self, Refusal> {
        let values =
            |index: usize| request.list(&format!("Filter.{}.Value", index + 1), "").into_iter().collect();
        let filters = Self(
            request
                .list("Filter", ".Name")
                .into_iter()
                .enumerate()
                .map(|(i, name)| (name, values(i)))
                .collect(),
        );
        if filters.0.iter().map(|(_, values)| values.len()).sum::<usize>() > 200 {
            return refuse("FilterLimitExceeded", "at most 200 values");
        }
        if filters.0.iter().any(|(name, _)| !known.contains(name)) {
            return request.unknown();
        }
        Ok(filters)
    }

    /// Wildcards are not simulated.
    pub(super) fn admit(&self, value_of: impl Fn(&str) -> Option<String>) -> bool {
        self.0
            .iter()
            .all(|(name, values)| value_of(name).is_some_and(|value| values.contains(value.as_str())))
    }
}

impl World {
    pub(super) fn ec2(&mut self, request: &Request) -> Answer {
        if request.get("DryRun") == Some("true") {
            return self.dry_run(request);
        }
        match request.operation.as_str() {
            "DescribeVpcs" => {
                let filters = Filters::of(request, &["vpc-id"])?;
                let found = [VPC, OTHER_VPC].into_iter().filter(|vpc| filters.admit(|_| Some((*vpc).into())));
                let owner = text("ownerId", self.vpc_owner.unwrap_or(ACCOUNT));
                Ok(each("vpcSet", "item", found.map(|vpc| text("vpcId", vpc) + &owner)))
            }
            "DescribeNetworkInterfaces" => self.describe_enis(request),
            "DescribeSecurityGroups" => self.describe_security_groups(request),
            "DescribeRouteTables" => self.describe_route_tables(request),
            "DescribeInstances" => self.describe_instances(request),
            "DescribeSubnets" => {
                let ours = Filters::of(request, &["vpc-id"])?.admit(|_| Some(VPC.into()));
                let (subnets, token) = self.page(&self.subnets, request, |_| ours)?;
                let items = subnets.into_iter().map(|it| {
                    text("subnetId", &it.id)
                        + &text("cidrBlock", it.cidr)
                        + &text("availabilityZone", &it.zone)
                        + &tags(&it.tags)
                        + &text("availableIpAddressCount", self.free_addresses(it))
                });
                Ok(each("subnetSet", "item", items) + &token)
            }
            "GetSubnetCidrReservations" => {
                let Some(subnet) = self.subnets.get(request.need("SubnetId")?) else {
                    return refuse("InvalidSubnetID.NotFound", "");
                };
                let items = subnet
                    .reservations
                    .iter()
                    .map(|(cidr, kind)| text("cidr", cidr) + &text("reservationType", kind));
                Ok(each("subnetIpv4CidrReservationSet", "item", items))
            }
            "DescribeInstanceTypes" => {
                request.page_size("MaxResults", 5..=100)?;
                let filters = Filters::of(request, &["instance-type"])?;
                let found = TYPES.into_iter().filter(|kind| filters.admit(|_| Some(kind.0.into())));
                Ok(each("instanceTypeSet", "item", found.map(instance_type)))
            }
            "DescribeLaunchTemplates" => match self.launch_templates.get(request.need("LaunchTemplateId.1")?)
            {
                Some(name) => Ok(each("launchTemplates", "item", [text("launchTemplateName", name)])),
                None => refuse("InvalidLaunchTemplateId.NotFound", ""),
            },
            "CreateTags" | "DeleteTags" => self.change_tags(request),
            "DeleteNetworkInterface" => match self.enis.get(request.need("NetworkInterfaceId")?) {
                None => refuse("InvalidNetworkInterfaceID.NotFound", "it does not exist"),
                Some(eni) if !eni.is_available() => {
                    refuse("InvalidParameterValue", format!("{} is currently in use.", eni.id))
                }
                Some(eni) if !may_delete(request, eni) => Err(refusal(Fault::Denied, request)),
                Some(_) => {
                    self.deleted_enis.extend(self.enis.remove(request.need("NetworkInterfaceId")?));
                    Ok(text("return", true))
                }
            },
            _ => request.unknown(),
        }
    }

    /// An ENI that does not exist is refused as such, which says nothing of the right.
    fn dry_run(&self, request: &Request) -> Answer {
        for id in request.list("ResourceId", "").into_iter().chain(request.get("NetworkInterfaceId")) {
            let Some(eni) = self.enis.get(id) else {
                return refuse("InvalidNetworkInterfaceID.NotFound", id);
            };
            if request.operation == "DeleteNetworkInterface" && !may_delete(request, eni) {
                return Err(refusal(Fault::Denied, request));
            }
        }
        Err(Refusal { status: 412, code: "DryRunOperation", message: "it would have succeeded".into() })
    }

    /// Refuses a call that does not page, as a large account would.
    pub(super) fn page<'a, T>(
        &self,
        entries: &'a BTreeMap<String, T>,
        request: &Request,
        matches: impl Fn(&T) -> bool,
    ) -> Result<(Vec<&'a T>, String), Refusal> {
        let Some(size) = request.page_size("MaxResults", 5..=1000)? else {
            return refuse("OperationNotPermitted", "use paging");
        };
        let (found, token) = match request.get("NextToken") {
            None if self.empty_pages => (Vec::new(), Some(AFTER_EMPTY_PAGE)),
            token => page(entries, token, size, matches),
        };
        Ok((found, maybe("nextToken", token)))
    }

    fn describe_enis(&self, request: &Request) -> Answer {
        let filters = Filters::of(request, &["vpc-id", "network-interface-id", "attachment.instance-id"])?;
        let with_managed = request.get("IncludeManagedResources") == Some("true");
        let (enis, token) = self.page(&self.enis, request, |eni| {
            let value_of = |name: &str| match name {
                "vpc-id" => Some(eni.vpc.clone()),
                "network-interface-id" => Some(eni.id.clone()),
                _ => eni.attached.clone().map(|(instance, _)| instance),
            };
            eni.shown_from <= self.now && (with_managed || !eni.operator_managed) && filters.admit(value_of)
        })?;
        Ok(each("networkInterfaceSet", "item", enis.into_iter().map(eni)) + &token)
    }

    fn describe_instances(&self, request: &Request) -> Answer {
        let filters = Filters::of(
            request,
            &["instance-id", "vpc-id", "private-ip-address", "private-dns-name", IPV6_FILTER],
        )?;
        let with_managed = request.get("IncludeManagedResources") == Some("true");
        let (instances, token) = self.page(&self.instances, request, |it| {
            let value_of = |name: &str| match name {
                "instance-id" => Some(it.id.clone()),
                _ if it.state == "terminated" => None,
                "vpc-id" => Some(it.vpc.clone()),
                "private-ip-address" => Some(it.address.clone()),
                IPV6_FILTER => it.ipv6_address.clone(),
                _ => Some(it.dns_name()),
            };
            it.shown_from <= self.now && (with_managed || !it.managed) && filters.admit(value_of)
        })?;
        let state =
            |it: &Instance| it.stale.filter(|(_, until)| self.now < *until).map_or(it.state, |(old, _)| old);
        let reservations =
            instances.into_iter().map(|it| each("instancesSet", "item", [instance(it, state(it))]));
        Ok(each("reservationSet", "item", reservations) + &token)
    }

    /// All or nothing.
    fn change_tags(&mut self, request: &Request) -> Answer {
        let (ids, key) = (request.list("ResourceId", ""), request.need("Tag.1.Key")?);
        let creating = request.operation == "CreateTags";
        for id in &ids {
            match self.enis.get(*id) {
                None => return refuse("InvalidNetworkInterfaceID.NotFound", id),
                Some(eni) if creating && eni.tags.len() >= 50 && !eni.tags.contains_key(key) => {
                    return refuse("TagLimitExceeded", id);
                }
                Some(_) => {}
            }
        }
        for id in ids {
            let (tags, value) = (&mut self.eni(id).tags, request.get("Tag.1.Value"));
            if creating {
                tags.insert(key.into(), value.unwrap_or_default().into());
            } else if value.is_none() || value == tags.get(key).map(String::as_str) {
                tags.remove(key);
            }
        }
        Ok(text("return", true))
    }
}

/// The condition in sweep's role.
fn may_delete(request: &Request, eni: &Eni) -> bool {
    request.role != "sweep" || eni.tags.contains_key("offramp/orphaned-since")
}

pub(super) fn tags(tags: &BTreeMap<String, String>) -> String {
    each("tagSet", "item", tags.iter().map(|(key, value)| text("key", key) + &text("value", value)))
}

fn eni(it: &Eni) -> String {
    let attachment = it.attached.as_ref().map(|(instance, device)| {
        node(
            "attachment",
            text("instanceId", instance)
                + &text("deviceIndex", device)
                + &text("deleteOnTermination", it.delete_on_termination),
        )
    });
    let addresses = it.addresses.iter().map(|address| {
        let elastic = (it.elastic_ip && Some(address) == it.addresses.last())
            .then(|| node("association", text("publicIp", "192.0.2.1")));
        text("privateIpAddress", address) + &elastic.unwrap_or_default()
    });
    [
        text("networkInterfaceId", &it.id),
        text("vpcId", &it.vpc),
        text("subnetId", &it.subnet),
        text("ownerId", &it.account),
        text("description", &it.description),
        text("interfaceType", it.kind),
        text("status", if it.is_available() { "available" } else { "in-use" }),
        text("requesterManaged", it.requester_managed),
        node("operator", text("managed", it.operator_managed)),
        attachment.unwrap_or_default(),
        maybe("privateIpAddress", it.addresses.first()),
        each("privateIpAddressesSet", "item", addresses),
        each("ipv4PrefixSet", "item", it.prefixes.iter().map(|prefix| text("ipv4Prefix", prefix))),
        tags(&it.tags),
    ]
    .concat()
}

fn instance(it: &Instance, state: &str) -> String {
    let ipv6 =
        each("ipv6AddressesSet", "item", it.ipv6_address.iter().map(|address| text("ipv6Address", address)));
    let network = text("vpcId", &it.vpc)
        + &each("networkInterfaceSet", "item", [ipv6])
        + &text("privateIpAddress", &it.address)
        + &node("placement", text("availabilityZone", it.zone))
        + &text("privateDnsName", it.dns_name());
    text("instanceId", &it.id)
        + &node("instanceState", text("name", state))
        + &tags(&it.tags)
        + if state == "terminated" { "" } else { &network }
}

fn instance_type((name, enis, addresses, vcpus, hypervisor): (&str, u32, u32, u32, Option<&str>)) -> String {
    let card = text("networkCardIndex", 0) + &text("maximumNetworkInterfaces", enis);
    let network = text("defaultNetworkCardIndex", 0)
        + &each("networkCards", "item", [card])
        + &text("ipv4AddressesPerInterface", addresses);
    [
        text("instanceType", name),
        maybe("hypervisor", hypervisor),
        text("bareMetal", hypervisor.is_none()),
        node("vCpuInfo", text("defaultVCpus", vcpus)),
        node("networkInfo", network),
    ]
    .concat()
}
