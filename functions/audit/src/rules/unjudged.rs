//! The nodes whose max-pods the audit cannot judge, so that its silence is not taken for a pass.

use std::collections::BTreeMap;

use offramp_model::{finding::Finding, node::Node};

use super::Cluster;

/// Nodes with another value than `ec2` do not run `aws-node`.
pub(super) const COMPUTE_TYPE_LABEL: &str = "eks.amazonaws.com/compute-type";

/// One note for each cause.
pub(super) fn notes(cluster: &Cluster) -> Vec<Finding> {
    let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
    cluster
        .nodes
        .iter()
        .filter_map(|node| cause(node, cluster))
        .for_each(|it| *counts.entry(it).or_default() += 1);
    let note = |(cause, count)| {
        let detail = format!("it was not judged on {count} of {} nodes: {cause}", cluster.nodes.len());
        Finding::not_checked("max-pods", detail, "compare it with what their own networking allows")
    };
    counts.into_iter().map(note).collect()
}

fn cause(node: &Node, cluster: &Cluster) -> Option<&'static str> {
    let is_sized = node.allocatable_pods.is_some()
        && node.instance_type().is_some_and(|it| cluster.types.contains_key(it));
    match &cluster.cni {
        _ if node.instance.is_none() || node.labels.get(COMPUTE_TYPE_LABEL).is_some_and(|it| it != "ec2") => {
            Some("they are Fargate, hybrid or Auto Mode nodes")
        }
        None => Some("the cluster has another CNI than the VPC CNI, or aws-node could not be read"),
        Some(cni) if !cni.runs_on(node) => Some("aws-node does not run on them"),
        Some(cni) if !cni.ipv6 && !is_sized => Some("their instance type or their number of pods is unknown"),
        Some(_) => None,
    }
}
