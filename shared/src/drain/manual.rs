//! A drain by hand, and its undoing.
//!
//! It has a record but no notice in the table and no lease, so the function never carries it on, and it never
//! takes the function's work.

use jiff::Timestamp;
use offramp_core::{
    drain::{Board, Cause, Notice, Previous, Record, Report, Step},
    ids::InstanceId,
    node::Node,
};
use serde::Serialize;

use super::worker::Worker;
use crate::{
    Error, Offramp,
    aws::{Fault, unless},
    cluster::unless_gone,
    error::note,
};

/// Refuses an instance that EC2 does not show in the VPC, whose drain would otherwise be clean at once.
pub async fn notice(offramp: &Offramp, instance: &InstanceId) -> Result<Notice, Error> {
    let vpc = offramp.settings.vpc()?;
    match offramp.ec2.instances_by_id(std::slice::from_ref(instance)).await?.pop() {
        None => Err(Error::Refused(format!("EC2 has no instance {instance} in this account and region"))),
        Some(found) if found.vpc.as_ref() != Some(vpc) => {
            Err(Error::Refused(format!("{instance} is not in {vpc}")))
        }
        Some(mut found) => {
            let cause = Cause::Manual { group: found.tags.remove("aws:autoscaling:groupName") };
            Ok(Notice { instance: instance.clone(), at: offramp.clock.now(), cause })
        }
    }
}

async fn refuse_if_leaving(offramp: &Offramp, instance: &InstanceId) -> Result<(), Error> {
    if offramp.table()?.notices().await?.iter().any(|notice| notice.instance == *instance) {
        return Err(Error::Refused(format!(
            "{instance} is being terminated, and the function is draining it"
        )));
    }
    Ok(())
}

/// `watch` is called with each step that is reached.
pub async fn drain(
    offramp: &Offramp,
    instance: &InstanceId,
    watch: impl FnMut(&Board, Vec<Report>),
) -> Result<Record, Error> {
    let notice = notice(offramp, instance).await?;
    refuse_if_leaving(offramp, instance).await?;
    // The function would wait out a missing permission. A person should hear of it now, before any change.
    Error::if_any(crate::doctor::access(offramp).await?.into_iter().map(|it| it.detail).collect())?;
    let writer = format!("manual-{:016x}", fastrand::u64(..));
    Worker::new(offramp, &writer)?
        .run(vec![notice], futures::stream::pending(), Timestamp::MAX, watch)
        .await?;
    match offramp.table()?.latest(instance).await? {
        Previous::Record { record, .. } => Ok(*record),
        _ => Err(Error::Refused(format!("the record of {instance} cannot be read back"))),
    }
}

#[derive(Debug, Default, Serialize)]
pub struct Restored {
    pub node: Option<String>,
    pub balancers: Vec<String>,
    /// If there is any, the record stays open, so that running it again finishes the work.
    pub failures: Vec<String>,
}

pub async fn restore(offramp: &Offramp, instance: &InstanceId) -> Result<Restored, Error> {
    let table = offramp.table()?;
    let (mut record, revision) = match table.latest(instance).await? {
        Previous::Record { record, revision } if record.is_restorable() => (record, revision),
        _ => return Err(Error::Refused(format!("{instance} has no drain by hand to undo"))),
    };
    refuse_if_leaving(offramp, instance).await?;
    let mut restored = Restored::default();
    let failures = &mut restored.failures;

    // The label goes first, or the controller would deregister it again.
    if let Some(cluster) = &offramp.cluster {
        let marked = note(failures, unless_gone(cluster.marked_nodes().await)).flatten().unwrap_or_default();
        for node in marked.iter().filter(|node| node.instance.as_ref() == Some(instance)) {
            restored.node =
                note(failures, cluster.change_node(node, Node::unmarked).await).map(|()| node.name.clone());
        }
    } else if let Some(node) = &record.node {
        failures.push(format!("cannot undo our marks on the Node {node}: no cluster is named"));
    }

    // A retired pod's address may be another node's by now.
    let enis = offramp.ec2.enis_attached_to(std::slice::from_ref(instance)).await?;
    let still_its = |address| match record.node {
        Some(_) => enis.iter().any(|eni| {
            eni.primary_address == Some(address) || (address.is_ipv6() && eni.addresses.contains(&address))
        }),
        None => enis.iter().flat_map(|eni| eni.networks()).any(|network| network.contains(&address)),
    };
    for (id, membership) in &record.balancers {
        let targets: Vec<_> =
            membership.targets.iter().filter(|it| it.address.is_none_or(still_its)).cloned().collect();
        if !targets.is_empty() {
            let registered = unless(Fault::Gone, offramp.elb.register(id, instance, &targets).await);
            restored.balancers.extend(note(failures, registered).flatten().map(|()| id.to_string()));
        }
    }
    restored.balancers.sort();
    if restored.failures.is_empty() {
        record.steps.insert(Step::Restored, offramp.clock.now());
        if !table.save(&record, "restore", revision, 1).await? {
            restored.failures.push(format!(
                "the record of {instance} changed meanwhile: is `offramp drain` still running?"
            ));
        }
    }
    Ok(restored)
}
