//! The audit: from an inventory to findings, each with its fix.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use offramp_model::{
    ec2::{Eni, EniStatus, InstanceType, Subnet},
    finding::Finding,
    ids::{EniId, InstanceId, SubnetId},
    node::Node,
};
use serde::Serialize;

use super::{
    Capacity, Cni, Networking, SubnetReport,
    capacity::ADDRESSES_PER_PREFIX,
    cni::ROLE_TAG,
    leaks::{self, Origin},
    unjudged::{self, COMPUTE_TYPE_LABEL},
};

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
/// A subnet is low under this share of its size.
const LOW_PERCENT: u32 = 10;

/// Whatever could be read.
#[derive(Debug, Default)]
pub struct Inventory {
    pub subnets: Option<Vec<Subnet>>,
    pub enis: Option<Vec<Eni>>,
    pub leaked: HashSet<EniId>,
    /// Unattached, and of no known owner.
    pub unowned: HashSet<EniId>,
    /// Of the instances whose primary ENI will leak.
    pub origins: HashMap<InstanceId, Origin>,
    pub cluster: Option<Cluster>,
}

impl Inventory {
    /// Each ENI that is in use, with its Node or its instance if it has one.
    pub fn users(&self) -> HashMap<&EniId, Option<&str>> {
        let nodes = self.cluster.iter().flat_map(|it| &it.nodes);
        let names = HashMap::<_, _>::from_iter(
            nodes.filter_map(|it| Some((it.instance.as_ref()?, it.name.as_str()))),
        );
        let in_use = self.enis.iter().flatten().filter(|it| it.status != EniStatus::Available);
        in_use
            .map(|eni| (&eni.id, eni.instance().map(|id| names.get(id).copied().unwrap_or(id.as_str()))))
            .collect()
    }
}

#[derive(Debug, Default)]
pub struct Cluster {
    pub nodes: Vec<Node>,
    /// `None` if `aws-node` is absent or unreadable.
    pub cni: Option<Cni>,
    /// Each ENIConfig's `spec.subnet`, by its name.
    pub eni_configs: Option<BTreeMap<String, String>>,
    pub types: HashMap<String, InstanceType>,
    /// Pods with an address of their own, by Node name.
    pub pods: Option<HashMap<String, u32>>,
}

/// Whether a zone's pods would fit if prefix delegation were turned on today.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct ZoneFit {
    pub zone: String,
    pub pods: u32,
    /// Each node's pods in whole prefixes, and one spare, less the prefixes that it has.
    pub prefixes_needed: u32,
    /// In the subnets that those nodes' pods use.
    pub prefixes_free: u32,
    pub fits: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Report {
    pub findings: Vec<Finding>,
    pub subnets: Vec<SubnetReport>,
    pub zones: Vec<ZoneFit>,
}

pub fn audit(inventory: &Inventory) -> Report {
    let mut by_subnet: HashMap<&SubnetId, Vec<&Eni>> = HashMap::new();
    let mut by_instance: HashMap<&InstanceId, Vec<&Eni>> = HashMap::new();
    for eni in inventory.enis.iter().flatten() {
        eni.subnet.iter().for_each(|subnet| by_subnet.entry(subnet).or_default().push(eni));
        eni.instance().into_iter().for_each(|instance| by_instance.entry(instance).or_default().push(eni));
    }
    let of_subnet = |it: &Subnet| {
        super::subnet::report(it, by_subnet.get(&it.id).map_or(&[], Vec::as_slice), &inventory.leaked)
    };
    let mut report =
        Report { subnets: inventory.subnets.iter().flatten().map(of_subnet).collect(), ..Report::default() };
    report.subnets.sort_by(|a, b| (&a.zone, a.cidr).cmp(&(&b.zone, b.cidr)));

    let mut pod_subnets: BTreeMap<&str, BTreeSet<SubnetId>> = BTreeMap::new();
    // The sets of subnets that some node's pods can take addresses from.
    let mut choices: BTreeSet<BTreeSet<SubnetId>> = BTreeSet::new();
    let mut zones: BTreeMap<&str, (u32, u32)> = BTreeMap::new();
    let mut delegates = false;
    if let Some(cluster) = &inventory.cluster {
        report.findings.extend(unjudged::notes(cluster));
        delegates = cluster.cni.as_ref().is_some_and(|cni| cni.networking.prefixes && !cni.ipv6);
        for node in cluster
            .nodes
            .iter()
            .filter(|node| node.labels.get(COMPUTE_TYPE_LABEL).is_none_or(|it| it == "ec2"))
        {
            let Some(instance) = &node.instance else { continue };
            let enis = by_instance.get(instance).map_or(&[][..], Vec::as_slice);
            if cluster.cni.as_ref().is_some_and(|cni| !cni.runs_on(node)) {
                continue;
            }
            report.findings.extend(capacity(node, enis, cluster));
            report.findings.extend(eni_config(node, cluster, inventory.subnets.as_deref()));

            let zone = node.labels.get(ZONE_LABEL).map_or("unknown", String::as_str);
            let usable = subnets_for_pods(node, enis, cluster, &report.subnets);
            report
                .findings
                .extend(usable.as_ref().filter(|it| it.is_empty()).map(|_| no_pod_subnet(node, zone)));
            pod_subnets.entry(zone).or_default().extend(usable.iter().flatten().cloned());
            choices.extend(held_to(enis, usable.as_ref()).map(|subnet| [subnet.clone()].into()));
            choices.extend(usable);
            if let Some(pods) = &cluster.pods {
                let pods = pods.get(&node.name).copied().unwrap_or(0);
                let held = enis.iter().flat_map(|eni| &eni.prefixes).count() as u32;
                let (zone_pods, needed) = zones.entry(zone).or_default();
                *zone_pods += pods;
                *needed += (pods.div_ceil(ADDRESSES_PER_PREFIX) + 1).saturating_sub(held);
            }
        }
    }
    for (zone, (pods, prefixes_needed)) in zones {
        let used = report.subnets.iter().filter(|it| pod_subnets[zone].contains(&it.subnet_id));
        let prefixes_free = used.map(|subnet| subnet.free_prefixes_at_least).sum();
        let fits = prefixes_needed <= prefixes_free;
        report.zones.push(ZoneFit { zone: zone.to_owned(), pods, prefixes_needed, prefixes_free, fits });
    }
    let roomy: BTreeSet<SubnetId> =
        report.subnets.iter().filter(|it| !is_low_on_prefixes(it)).map(|it| it.subnet_id.clone()).collect();
    for subnet in &report.subnets {
        let choices = Vec::from_iter(choices.iter().filter(|choice| choice.contains(&subnet.subnet_id)));
        let needs_prefixes = delegates && !choices.is_empty() && inventory.enis.is_some();
        let has_alternative = choices.iter().all(|choice| !choice.is_disjoint(&roomy));
        report.findings.extend(shortage(subnet, needs_prefixes, has_alternative));
    }
    report.findings.extend(leaks::findings(inventory));
    report.findings.sort();
    report.findings.dedup();
    report
}

fn capacity(node: &Node, enis: &[&Eni], cluster: &Cluster) -> Option<Finding> {
    let cni = cluster.cni.as_ref().filter(|cni| !cni.ipv6)?;
    let (kind, advertised) = (cluster.types.get(node.instance_type()?)?, node.allocatable_pods?);
    let takes_trunk = kind.likely_takes_trunk() || enis.iter().any(|eni| eni.interface_type == "trunk");
    let excluded = own_subnet(enis).is_some_and(|own| cni.excluded_subnets().contains(own));
    let of = if excluded { Capacity::in_excluded_subnet } else { Capacity::of };
    let Capacity { max_pods, recommended, arithmetic, .. } = of(kind, cni.networking, takes_trunk);
    let name = &kind.name;
    if advertised > max_pods {
        let over = advertised - max_pods;
        let detail =
            format!("{name} advertises {advertised} pods, {over} over; {max_pods} is right: {arithmetic}");
        let fix = max_pods_fix(recommended, cni.networking, excluded, takes_trunk);
        return Some(Finding::problem(Finding::OVERCOMMITTED, &node.name, detail, fix));
    }
    let with_a_slot = of(kind, cni.networking, true).max_pods;
    if cni.may_keep_a_trunk_slot() && advertised > with_a_slot {
        let detail = format!(
            "it advertises {advertised} pods, and {with_a_slot} may be the limit: with pod ENIs on, a CNI from before \
             late 2025 is reported to keep an ENI for the trunk even on a type that takes none"
        );
        let fix = format!("upgrade the VPC CNI, or set kubelet's maxPods: {with_a_slot}");
        return Some(Finding::problem("trunk-slot", name, detail, fix).note());
    }
    let without_prefixes = of(kind, Networking { prefixes: false, ..cni.networking }, takes_trunk).max_pods;
    if advertised <= without_prefixes && without_prefixes < recommended {
        let detail = format!(
            "prefix delegation gives it addresses for {max_pods} pods, and it advertises {advertised}, which it \
             could without"
        );
        let fix = max_pods_fix(recommended, cni.networking, excluded, takes_trunk);
        return Some(Finding::problem("prefixes-unused", name, detail, fix).note());
    }
    // By type, since this is AWS's default and a whole fleet would repeat it.
    let detail = format!(
        "has addresses for the {advertised} pods that it advertises; AWS recommends at most {recommended}"
    );
    let fix = format!("none needed; to follow it, set kubelet's maxPods: {recommended}");
    (advertised > recommended).then(|| Finding::problem("above-recommendation", name, detail, fix).note())
}

fn max_pods_fix(pods: u32, networking: Networking, excluded: bool, takes_trunk: bool) -> String {
    let reserved = u32::from(networking.custom || excluded) + u32::from(networking.pod_eni && takes_trunk);
    let fix = format!("set `maxPods: {pods}` in kubelet's configuration (Karpenter: spec.kubelet.maxPods)");
    if reserved == 0 || networking.prefixes || networking.max_eni.is_some() {
        return fix;
    }
    format!(
        "{fix}; or for every type, Karpenter's `RESERVED_ENIS={reserved}` or nodeadm's \
         `maxPodsExpression: \"(default_enis - {reserved}) * (ips_per_eni - 1) + 2\"`"
    )
}

fn own_subnet<'a>(enis: &[&'a Eni]) -> Option<&'a SubnetId> {
    enis.iter().find(|eni| eni.is_primary())?.subnet.as_ref()
}

/// `None` if the node's own subnet is unknown.
fn subnets_for_pods(
    node: &Node,
    enis: &[&Eni],
    cluster: &Cluster,
    subnets: &[SubnetReport],
) -> Option<BTreeSet<SubnetId>> {
    if let Some(configured) = configured_subnet(node, cluster) {
        return Some([configured].into());
    }
    let own = subnets.iter().find(|it| Some(&it.subnet_id) == own_subnet(enis))?;
    let Some(cni) = cluster.cni.as_ref().filter(|cni| !cni.networking.custom) else {
        return Some([own.subnet_id.clone()].into());
    };
    let in_zone = subnets.iter().filter(|it| it.zone == own.zone).map(|it| &it.subnet_id);
    let usable = in_zone.filter(|id| **id == own.subnet_id || cni.discovered_subnets().contains(id));
    Some(usable.filter(|id| !cni.excluded_subnets().contains(id)).cloned().collect())
}

/// The subnets of the ENIs that give a node's pods their addresses. When one of those runs out of prefixes, the CNI
/// does not try another that it has discovered.
fn held_to<'a>(enis: &[&'a Eni], usable: Option<&BTreeSet<SubnetId>>) -> impl Iterator<Item = &'a SubnetId> {
    enis.iter().filter_map(move |eni| {
        let is_usable = |subnet: &&SubnetId| usable.is_some_and(|it| it.contains(*subnet));
        eni.subnet.as_ref().filter(|subnet| is_usable(subnet) || eni.description.starts_with("aws-K8S-"))
    })
}

fn no_pod_subnet(node: &Node, zone: &str) -> Finding {
    let detail = format!(
        "its subnet is tagged {ROLE_TAG}=0 and no other in {zone} is tagged 1, so its pods get no address"
    );
    Finding::problem("no-pod-subnet", &node.name, detail, format!("tag a subnet in {zone} {ROLE_TAG}=1"))
}

fn configured_subnet(node: &Node, cluster: &Cluster) -> Option<SubnetId> {
    let cni = cluster.cni.as_ref().filter(|cni| cni.networking.custom)?;
    cluster.eni_configs.as_ref()?.get(cni.eni_config(node))?.parse().ok()
}

fn eni_config(node: &Node, cluster: &Cluster, subnets: Option<&[Subnet]>) -> Option<Finding> {
    let name = cluster.cni.as_ref().filter(|cni| cni.networking.custom)?.eni_config(node);
    let zone = node.labels.get(ZONE_LABEL);
    let place = zone.map_or("the node's zone", String::as_str);
    let Some(subnet) = cluster.eni_configs.as_ref()?.get(name) else {
        let detail =
            format!("it uses the ENIConfig {name}, which does not exist, so its pods get no address");
        let fix = format!("create the ENIConfig {name} with a subnet in {place}");
        return Some(Finding::problem("eniconfig-missing", &node.name, detail, fix));
    };
    match subnets?.iter().find(|it| it.id.as_str() == subnet) {
        // Without a subnet, the CNI uses the node's own.
        None if subnet.is_empty() => None,
        None => {
            let detail = format!("this ENIConfig names {subnet}, which is not in the VPC");
            Some(Finding::problem(
                "eniconfig-subnet-gone",
                name,
                detail,
                "set its spec.subnet to a subnet that exists",
            ))
        }
        Some(found) => zone.filter(|zone| **zone != found.zone).map(|zone| {
            let detail =
                format!("it is in {zone}, but its ENIConfig {name} names {subnet} in {}", found.zone);
            Finding::problem(
                "eniconfig-wrong-zone",
                &node.name,
                detail,
                format!("give it an ENIConfig in {zone}"),
            )
        }),
    }
}

fn low(free: u32, size: u32) -> bool {
    free * 100 < size * LOW_PERCENT
}

fn is_low_on_prefixes(subnet: &SubnetReport) -> bool {
    low(subnet.free_prefixes_at_least, subnet.blocks.len() as u32)
}

/// With `has_alternative`, no node has an ENI in the subnet yet, and each can discover another that has prefixes.
fn shortage(subnet: &SubnetReport, needs_prefixes: bool, has_alternative: bool) -> Vec<Finding> {
    let SubnetReport { subnet_id, free_addresses, free_prefixes, free_prefixes_at_least, .. } = subnet;
    let blocks = subnet.blocks.len() as u32;
    let mut findings = Vec::new();
    // A prefix reservation can lower EC2's count while it is still empty.
    let usable = if needs_prefixes { free_prefixes_at_least * ADDRESSES_PER_PREFIX } else { 0 };
    if low(usable.max(*free_addresses).min(blocks * ADDRESSES_PER_PREFIX), blocks * ADDRESSES_PER_PREFIX) {
        let detail = format!("{free_addresses} addresses are free in {}", subnet.cidr);
        let fix = "run `offramp sweep` for leaked ENIs, lower WARM_ENI_TARGET, or add a subnet";
        findings.push(Finding::problem(Finding::LOW_ADDRESSES, subnet_id, detail, fix));
    }
    if needs_prefixes && is_low_on_prefixes(subnet) {
        let count = match subnet.hidden_addresses {
            0 => free_prefixes.to_string(),
            hidden => {
                format!("{free_prefixes_at_least} to {free_prefixes} ({hidden} addresses are hidden from us)")
            }
        };
        let worst: Vec<_> = subnet.blocking_enis.iter().take(3).map(|it| it.eni.as_str()).collect();
        let detail = format!(
            "free /28 prefixes: {count}, with {free_addresses} free addresses; most are blocked by [{}]",
            worst.join(", ")
        );
        let fix = "remove the unused ENIs that `offramp subnets` names, add a prefix reservation, or give pods a subnet of their own";
        let finding = Finding::problem(Finding::LOW_PREFIXES, subnet_id, detail, fix);
        findings.push(if has_alternative { finding.note() } else { finding });
    }
    findings
}
