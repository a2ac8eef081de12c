//! `offramp setup`: from what was read of an account, the parameters and the commands that install Offramp there.

mod concurrency;
mod groups;
mod network;
mod script;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use offramp_model::{
    finding::some_of,
    ids::{SubnetId, VpcId},
    protection::{POLICIES, Protection},
};

pub use self::{
    groups::{Candidate, groups_to_hook},
    network::Network,
    script::{Installer, Target, is_stack_name},
};

/// As the template's rule `GateNeedsFunctionUrls` has them.
pub const REGIONS_WITH_NO_URLS: [&str; 14] = [
    "ap-east-2",
    "ap-south-2",
    "ap-southeast-4",
    "ap-southeast-5",
    "ap-southeast-6",
    "ap-southeast-7",
    "ca-west-1",
    "cn-northwest-1",
    "eu-central-2",
    "il-central-1",
    "me-central-1",
    "mx-central-1",
    "us-gov-east-1",
    "us-gov-west-1",
];
/// The minor version of Kubernetes from which a webhook has `matchConditions`, which the gate's uses.
const MATCH_CONDITIONS: u32 = 28;

/// What was read. A read that failed leaves its field empty, and `is_whole` false.
#[derive(Debug, Clone)]
pub struct Account {
    pub vpc: VpcId,
    /// If that is another account.
    pub vpc_owner: Option<String>,
    pub cluster: Option<Cluster>,
    pub unreserved_concurrency: Option<u32>,
    /// The Auto Scaling groups that our hook is for.
    pub groups: Vec<String>,
    /// With no cluster named, those that the VPC's instances are tagged for.
    pub other_clusters: Vec<String>,
    pub leaked_enis: usize,
    pub is_whole: bool,
}

#[derive(Debug, Clone)]
pub struct Cluster {
    pub name: String,
    /// Its version, as in 1.`minor`.
    pub minor: Option<u32>,
    pub endpoint: Endpoint,
    pub subnets: Vec<SubnetId>,
    /// The one that EKS made, whose members reach the endpoint.
    pub security_group: Option<String>,
    /// Its authentication mode is `CONFIG_MAP`.
    pub only_aws_auth: bool,
    /// Its `controlPlaneEgressMode`.
    pub egress_mode: Option<String>,
    /// Read only if the endpoint is not open to all.
    pub network: Option<Network>,
    /// What would become of its workloads with our hook, and no gate.
    pub protection: Protection,
    /// Its stack is deployed already, with a gate.
    pub has_gate: bool,
}

/// Who can reach a cluster's API server.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Endpoint {
    OpenToAll,
    /// Whatever is in its VPC.
    Private,
    /// Only some public addresses.
    Restricted,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Advice {
    pub needed: bool,
    /// Sentences: what Offramp would do here, and the reason for each parameter.
    pub why: Vec<String>,
    /// By the template's names. `GateToken` is a secret, so a command makes it and it is not here.
    pub parameters: BTreeMap<&'static str, String>,
    pub commands: Vec<String>,
}

impl Advice {
    fn set(&mut self, parameter: &'static str, value: impl ToString) {
        self.parameters.insert(parameter, value.to_string());
    }

    fn say(&mut self, sentence: impl Into<String>) {
        self.why.push(sentence.into());
    }

    fn adds_gate(&self) -> bool {
        self.parameters.contains_key("GateMode")
    }
}

pub fn advise(account: &Account, target: &Target) -> Advice {
    let mut advice = Advice::default();
    advice.set("VpcId", &account.vpc);
    weigh(account, &mut advice);
    if target.is_deployed {
        advice.say(format!("The stack {} is already here, so these commands only update it.", target.stack));
    }
    if let Some(cluster) = &account.cluster {
        advice.set("ClusterName", &cluster.name);
        if cluster.has_gate {
            advice.say("Its gate is on, and stays as it is.");
        } else {
            gate(cluster, &target.region, &mut advice);
        }
        stop_delays(cluster, &mut advice);
        surges(cluster, &mut advice);
        network::choose(cluster, &mut advice);
        if cluster.only_aws_auth {
            advice.set("CreateAccessEntries", false);
            advice.say(
                "The cluster takes no access entries, so add the stack's roles to mapRoles in aws-auth.",
            );
        }
        if let Some(unreserved) = account.unreserved_concurrency {
            concurrency::reserve(unreserved, &mut advice);
        }
    }
    if let Some(owner) = &account.vpc_owner {
        advice.set("VpcOwnerAccountId", owner);
        advice.say(format!("The account {owner} shares the VPC with this one."));
    }
    if !account.other_clusters.is_empty() {
        advice.say(format!(
            "Nodes of {} are left out: a cluster needs a stack of its own, from `offramp setup --cluster NAME`.",
            some_of(&account.other_clusters)
        ));
    }
    advice.commands = script::commands(account, target, &advice);
    advice
}

/// Whether Offramp would do anything here.
fn weigh(account: &Account, advice: &mut Advice) {
    let has_work_in_cluster = |cluster: &Cluster| {
        let Protection { needs_gate, workloads, .. } = &cluster.protection;
        *needs_gate || cluster.lacking_delays() > 0 || workloads.iter().any(|row| row.could_surge)
    };
    let has_work = !account.groups.is_empty()
        || account.leaked_enis > 0
        || account.cluster.as_ref().is_some_and(has_work_in_cluster);
    advice.needed = has_work || !account.is_whole;
    match (has_work, account.is_whole, &account.cluster) {
        (true, ..) => {}
        (false, false, _) => advice.say("A read failed, so setup cannot tell whether you need Offramp."),
        (false, true, Some(_)) => advice.say(
            "Offramp would do nothing for your requests here: no Auto Scaling group takes its hook, no workload \
             needs the gate or lacks a stop delay, and no ENI has leaked.",
        ),
        (false, true, None) => advice.say(
            "Offramp would do nothing here: no Auto Scaling group's instances are in a load balancer that it does \
             not drain itself, and no ENI has leaked.",
        ),
    }
    if !account.groups.is_empty() {
        advice.say(format!("Our lifecycle hook will drain the instances of {}.", some_of(&account.groups)));
    }
    if account.leaked_enis > 0 {
        advice.say(format!("Leaked ENIs that sweep will delete: {}.", account.leaked_enis));
    }
}

fn gate(cluster: &Cluster, region: &str, advice: &mut Advice) {
    if !cluster.protection.needs_gate {
        return advice.say("The gate stays off: no workload was seen to need it.");
    }
    let needing = cluster.protection.workloads.iter().filter(|row| row.needs_gate);
    let names = Vec::from_iter(needing.map(|row| row.workload.to_string()));
    let who = if names.is_empty() { "nodes that are targets".to_owned() } else { some_of(&names) };
    let obstacle = if REGIONS_WITH_NO_URLS.contains(&region) {
        Some(format!("{region} has no Lambda function URLs"))
    } else if cluster.minor.is_some_and(|minor| minor < MATCH_CONDITIONS) {
        Some(format!("it takes Kubernetes 1.{MATCH_CONDITIONS}"))
    } else if cluster.egress_mode.as_deref() == Some("CUSTOMER_ISOLATED") {
        Some("the control plane is isolated from its URL".to_owned())
    } else {
        None
    };
    if let Some(obstacle) = obstacle {
        return advice.say(format!(
            "Only the gate could protect {who}, and {obstacle}. Use ip targets with a stop delay instead."
        ));
    }
    advice.set("GateMode", "act");
    advice.say(format!(
        "Only the gate can protect {who}. It is a webhook behind a public URL, with a secret path."
    ));
    if cluster.egress_mode.as_deref() == Some("CUSTOMER_ROUTED") {
        advice
            .say("The control plane reaches that URL through the cluster's subnets, which need a route out.");
    }
}

fn stop_delays(cluster: &Cluster, advice: &mut Advice) {
    let how = if cluster.takes_policies() {
        "This cluster can get stop delays from our admission policy, in each namespace that you label."
            .to_owned()
    } else {
        format!(
            "Before Kubernetes 1.{POLICIES}, a stop delay goes in the workload's manifest: `offramp doctor --patches \
             DIR` writes them for Kustomize."
        )
    };
    match cluster.lacking_delays() {
        0 => advice.say(how),
        count => advice.say(format!("Workloads that lose requests for want of a stop delay: {count}. {how}")),
    }
}

/// It changes users' pods, so it is offered and is not among the commands.
fn surges(cluster: &Cluster, advice: &mut Advice) {
    let lone = cluster.protection.workloads.iter().filter(|row| row.could_surge);
    let names = Vec::from_iter(lone.map(|row| row.workload.to_string()));
    if !names.is_empty() {
        advice.say(format!(
            "Nothing serves {} between a pod's stop and its replacement's start. Run a second replica on another \
             node; or apply `offramp manifests --surge` and label the namespace offramp/surge=true, and the \
             replacement starts first. Where another tool drains the node, that takes the gate too.",
            some_of(&names)
        ));
    }
}

impl Cluster {
    fn takes_policies(&self) -> bool {
        self.minor.is_some_and(|minor| minor >= POLICIES)
    }

    fn lacking_delays(&self) -> usize {
        self.protection.workloads.iter().filter(|row| row.shortfall.is_some()).count()
    }
}
