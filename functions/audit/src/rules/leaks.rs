//! The ENIs that will leak, and those that may have.

use std::collections::HashMap;

use offramp_model::{ec2::Eni, finding::Finding, ids::InstanceId};
use offramp_sweep::rule::{OWNERLESS_TRUNK, is_ownerless_trunk};

use super::Inventory;

/// Where an instance comes from.
#[derive(Debug, Clone, Default)]
pub struct Origin {
    pub launch_template: Option<String>,
    /// Its Auto Scaling group has our hook.
    pub is_hooked: bool,
}

pub(super) fn findings(inventory: &Inventory) -> Vec<Finding> {
    let nodes = inventory.cluster.iter().flat_map(|cluster| &cluster.nodes);
    let nodes =
        HashMap::from_iter(nodes.filter_map(|node| Some((node.instance.as_ref()?, node.name.as_str()))));
    let enis = inventory.enis.as_deref().unwrap_or_default();
    let mut findings = Vec::from_iter(enis.iter().filter_map(|eni| leaking_primary(eni, &nodes, inventory)));

    let unowned = enis.iter().filter(|eni| inventory.unowned.contains(&eni.id));
    let (trunks, others): (Vec<&Eni>, Vec<&Eni>) = unowned.partition(|eni| is_ownerless_trunk(eni));
    findings.extend(trunks.into_iter().map(ownerless_trunk));
    findings.extend(unowned_enis(&others));
    findings
}

/// Only for a Node, or an instance of a hooked group. Any other may keep its ENI on purpose.
fn leaking_primary(eni: &Eni, nodes: &HashMap<&InstanceId, &str>, inventory: &Inventory) -> Option<Finding> {
    let instance = eni.instance().filter(|_| eni.outlives_its_instance())?;
    let origin = inventory.origins.get(instance).cloned().unwrap_or_default();
    let subject = match nodes.get(instance) {
        Some(node) => node,
        None if origin.is_hooked => instance.as_str(),
        None => return None,
    };
    let source = match origin.launch_template {
        Some(name) => format!("the launch template {name}"),
        None => "whatever launches it".to_owned(),
    };
    let detail = format!("its primary ENI {} has DeleteOnTermination=false, and will leak", eni.id);
    let fix = format!("set DeleteOnTermination: true on the network interface in {source}");
    Some(Finding::problem("primary-eni-will-leak", subject, detail, fix))
}

fn ownerless_trunk(Eni { id, .. }: &Eni) -> Finding {
    let detail = format!("it is unattached, and sweep keeps it: {OWNERLESS_TRUNK}");
    let fix = format!(
        "if it stays unattached, run `aws ec2 delete-network-interface --network-interface-id {id}`; \
         sweep then takes its branches"
    );
    Finding::problem("trunk-without-owner", id, detail, fix).note()
}

fn unowned_enis(enis: &[&Eni]) -> Option<Finding> {
    if enis.is_empty() {
        return None;
    }
    let addresses: u64 = enis.iter().map(|eni| eni.ipv4_held()).sum();
    let detail = format!(
        "{} unattached ENIs of no known owner hold {addresses} addresses, and sweep never deletes those",
        enis.len()
    );
    let fix = "`offramp sweep` lists them: delete those that have leaked, and tag the others offramp/keep";
    Some(Finding::problem("unowned-enis", "the VPC", detail, fix).note())
}
