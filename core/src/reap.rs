//! What to remove for a node that died without our hook.

use std::{collections::BTreeMap, net::IpAddr};

use serde::Serialize;

use crate::{
    ec2::{self, Instance, InstanceState},
    ids::{InstanceId, VpcId},
    marks::Mark,
    node::{Node, Pod, PodKind},
};

/// How likely an instance is to be a node of ours, from EC2's answer alone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kinship {
    Stranger,
    Unclear,
    Tagged,
}

pub fn kinship(instance: &Instance, vpc: &VpcId, cluster: &str) -> Kinship {
    let clusters: Vec<&str> = ec2::clusters(&instance.tags).collect();
    if instance.vpc.as_ref().is_some_and(|its| its != vpc) {
        Kinship::Stranger
    } else if clusters.contains(&cluster) {
        Kinship::Tagged
    } else if clusters.is_empty() {
        Kinship::Unclear
    } else {
        Kinship::Stranger
    }
}

/// The live instance, other than `owner`, that has the Node's name or address. Its kubelet can adopt the
/// Node object whole, providerID included.
pub fn successor<'a>(node: &Node, owner: &InstanceId, others: &'a [Instance]) -> Option<&'a InstanceId> {
    let takes_over = |other: &&Instance| {
        other.id != *owner
            && other.state == InstanceState::Alive
            && (other.address.is_some_and(|address| node.addresses.contains(&address))
                || other.dns_name.as_ref() == Some(&node.name))
    };
    others.iter().find(takes_over).map(|other| &other.id)
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict<'a> {
    Leave(Reason),
    /// Taint the Node and delete these pods gracefully. Their processes may still run.
    Retire(Vec<&'a Pod>),
    /// Delete the Node, then force-delete these pods.
    Remove(Vec<&'a Pod>),
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Reason {
    #[error("EC2 does not know the instance, which proves nothing")]
    NotShown,
    #[error("the instance is neither shutting down nor terminated")]
    Alive,
    #[error("the instance is no node of this cluster")]
    NoNode,
    #[error("the live instance {0} has the Node's name or address")]
    TakenOver(InstanceId),
}

/// `others` are the instances found at the Node's name and addresses.
pub fn judge<'a>(instance: &Instance, node: &Node, pods: &'a [Pod], others: &[Instance]) -> Verdict<'a> {
    if node.instance.as_ref() != Some(&instance.id) {
        return Verdict::Leave(Reason::NoNode);
    }
    if let Some(successor) = successor(node, &instance.id, others) {
        return Verdict::Leave(Reason::TakenOver(successor.clone()));
    }
    // A pod made after the taint tolerates it, and would only be made again.
    let tainted = node.leaving_taint().and_then(|taint| taint.time_added);
    let predates_taint = |pod: &Pod| !node.has(Mark::Taint) || tainted.is_some_and(|at| pod.created < at);
    let stale = |pod: &&Pod| pod.holds_own_address() && pod.kind != PodKind::Mirror && predates_taint(pod);
    match instance.state {
        InstanceState::Alive => Verdict::Leave(Reason::Alive),
        InstanceState::ShuttingDown => Verdict::Retire(pods.iter().filter(stale).collect()),
        InstanceState::Terminated => Verdict::Remove(pods.iter().collect()),
    }
}

/// Live pods that share an address.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Conflict {
    pub address: IpAddr,
    pub pods: Vec<String>,
}

/// Takes pods one at a time, so that a large cluster's need not all be in memory.
#[derive(Debug, Default)]
pub struct AddressBook(BTreeMap<IpAddr, Vec<String>>);

impl AddressBook {
    pub fn add(&mut self, pod: &Pod) {
        for address in pod.addresses.iter().filter(|_| pod.holds_own_address()) {
            self.0.entry(*address).or_default().push(pod.id.to_string());
        }
    }

    pub fn conflicts(self) -> Vec<Conflict> {
        let shared = self.0.into_iter().filter(|(_, pods)| pods.len() > 1);
        shared.map(|(address, pods)| Conflict { address, pods }).collect()
    }
}
