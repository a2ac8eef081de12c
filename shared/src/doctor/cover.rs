//! The reads behind the checks on what the hook and the gate protect.

use std::collections::{BTreeSet, HashMap};

use offramp_model::{
    caps::Caps,
    drain::{Balancer, TargetType},
    finding::Finding,
    node::Node,
    rate::Urgency,
    scaling::Group,
};

use crate::{
    Error, Offramp,
    cluster::Cluster,
    doctor::checks::cover::{self, Autoscaler},
};

/// The names of those in our VPC. A group is in one VPC, so one instance of each tells which.
pub(super) async fn in_our_vpc<'a>(offramp: &Offramp, groups: &[&'a Group]) -> Result<Vec<&'a str>, Error> {
    let samples = groups.iter().filter_map(|it| Some((it.instances.first()?.clone(), it.name.as_str())));
    let (samples, vpc) = (HashMap::<_, _>::from_iter(samples), offramp.settings.vpc()?);
    let found = offramp.ec2.instances_by_id(&Vec::from_iter(samples.keys().cloned())).await?;
    let ours =
        found.iter().filter(|it| it.vpc.as_ref() == Some(vpc)).filter_map(|it| samples.get(&it.id).copied());
    Ok(Vec::from_iter(BTreeSet::from_iter(ours)))
}

/// Reads nothing unless one of the `delays` outlasts a cap.
pub(super) async fn caps(
    offramp: &Offramp,
    cluster: &Cluster,
    (nodes, groups): (&[Node], &[&Group]),
    delays: &[(Balancer, u32)],
    caps: Caps,
) -> Result<Vec<Finding>, Error> {
    let Offramp { elb, settings, .. } = offramp;
    let of_instances = delays.iter().filter(|(it, _)| it.targets == TargetType::Instance);
    let slow = Vec::from_iter(
        of_instances
            .filter_map(|(it, delay)| Some((it, cover::wait_past_a_cap(it, *delay, caps, settings)?))),
    );
    if slow.is_empty() {
        return Ok(Vec::new());
    }
    let mut autoscaler = Autoscaler::by_tags(groups);
    cluster.each_pod(|pod| autoscaler = autoscaler.max(Autoscaler::by_pod(&pod))).await?;
    let forwarded = cluster.forwarded_ports().await?;

    let ours = BTreeSet::from_iter(nodes.iter().filter_map(|it| it.instance.as_ref()));

    let mut findings = Vec::new();
    for (balancer, wait) in slow {
        let mut targets = elb.read(&balancer.id, &[], Urgency::Ordinary).await?.unwrap_or_default();
        targets.retain(|it| it.instance.as_ref().is_some_and(|id| ours.contains(id)));

        let mut ports = targets.iter().filter_map(|it| it.target.port).chain(balancer.ports.iter().copied());
        if !targets.is_empty() {
            findings.extend(cover::cap(
                balancer,
                wait,
                ports.any(|it| !forwarded.contains(&it)),
                autoscaler,
                caps,
            ));
        }
    }
    Ok(findings)
}
