//! What to remove for a node that died without our hook.

use std::{collections::BTreeMap, net::IpAddr};

use offramp_model::{
    ec2::{self, Instance, InstanceState},
    ids::{InstanceId, VpcId},
    marks::Mark,
    node::{Node, Pod, PodKind},
};
use serde::Serialize;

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

/// Whether EC2 shows an earlier state than an event told of. A read can lag an event by seconds.
pub fn lags(shown: InstanceState, told: InstanceState) -> bool {
    use InstanceState::{Alive, ShuttingDown, Terminated};
    matches!((shown, told), (Alive, ShuttingDown | Terminated) | (ShuttingDown, Terminated))
}

/// The live instance, other than `owner`, that has the Node's name or address. Its kubelet can adopt the
/// Node object whole, providerID included.
pub fn successor<'a>(node: &Node, owner: &InstanceId, others: &'a [Instance]) -> Option<&'a InstanceId> {
    let takes_over = |other: &&Instance| {
        other.id != *owner
            && other.state == InstanceState::Alive
            && (other.addresses.iter().any(|address| node.addresses.contains(address))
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

#[cfg(test)]
mod tests {
    use InstanceState::{Alive, ShuttingDown, Terminated};
    use jiff::Timestamp;
    use offramp_model::{
        marks::LEAVING_TAINT,
        node::{PodId, PodState, Taint},
        seconds,
    };

    use super::*;

    fn instance(number: u32, state: InstanceState) -> Instance {
        let id = format!("i-{number:08x}").parse().unwrap();
        Instance { id, state, vpc: None, addresses: Vec::new(), dns_name: None, tags: Default::default() }
    }

    fn node() -> Node {
        let addresses = vec![[10, 0, 0, 1].into()];
        Node { name: "node".into(), instance: Some(instance(1, Alive).id), addresses, ..Node::default() }
    }

    fn told(owner: &Instance, node: &Node, others: &[Instance]) -> String {
        let pod = |name: &str| Pod { id: PodId { name: name.into(), ..PodId::default() }, ..Pod::default() };
        let pods = [
            pod("web"),
            Pod { created: Timestamp::UNIX_EPOCH + seconds(9), ..pod("late") },
            Pod { host_network: true, ..pod("host") },
            Pod { kind: PodKind::Mirror, ..pod("mirror") },
            Pod { state: PodState::Finished, ..pod("done") },
        ];
        let names = |pods: Vec<&Pod>| Vec::from_iter(pods.iter().map(|it| it.id.name.as_str())).join(" ");
        match judge(owner, node, &pods, others) {
            Verdict::Leave(Reason::TakenOver(_)) => "taken over".into(),
            Verdict::Leave(reason) => format!("{reason:?}"),
            Verdict::Retire(pods) => format!("retire {}", names(pods)),
            Verdict::Remove(pods) => format!("remove {}", names(pods)),
        }
    }

    #[test]
    fn acts_only_on_a_dead_instances_own_node_that_no_live_one_has_taken() {
        let at_address = |state| Instance { addresses: vec![[10, 0, 0, 1].into()], ..instance(2, state) };
        let namesake = Instance { dns_name: Some("node".into()), ..instance(2, Alive) };
        for (owner, others, expected) in [
            (instance(1, Alive), vec![], "Alive"),
            (instance(1, ShuttingDown), vec![], "retire web late"),
            (instance(1, Terminated), vec![], "remove web late host mirror done"),
            (instance(3, Terminated), vec![], "NoNode"),
            (instance(1, Terminated), vec![at_address(Alive)], "taken over"),
            (instance(1, ShuttingDown), vec![namesake], "taken over"),
            (instance(1, ShuttingDown), vec![at_address(Terminated), instance(4, Alive)], "retire web late"),
        ] {
            assert_eq!(told(&owner, &node(), &others), expected, "{owner:?} {others:?}");
        }
    }

    #[test]
    fn does_not_chase_a_pod_that_was_made_after_the_taint() {
        let time_added = Some(Timestamp::UNIX_EPOCH + seconds(5));
        let taints =
            vec![Taint { key: LEAVING_TAINT.into(), effect: "NoSchedule".into(), value: None, time_added }];
        assert_eq!(told(&instance(1, ShuttingDown), &Node { taints, ..node() }, &[]), "retire web");
    }

    #[test]
    fn kinship_goes_by_the_vpc_and_then_by_the_tags() {
        let ours: VpcId = "vpc-00000001".parse().unwrap();
        for (vpc, cluster, expected) in [
            (Some("vpc-00000001"), Some("prod"), Kinship::Tagged),
            (None, Some("prod"), Kinship::Tagged),
            (None, None, Kinship::Unclear),
            (None, Some("test"), Kinship::Stranger),
            (Some("vpc-00000002"), Some("prod"), Kinship::Stranger),
        ] {
            let tags = cluster.map(|name| ("eks:cluster-name".into(), name.into())).into_iter().collect();
            let instance = Instance { vpc: vpc.map(|id| id.parse().unwrap()), tags, ..instance(1, Alive) };
            assert_eq!(kinship(&instance, &ours, "prod"), expected, "{instance:?}");
        }
    }
}
