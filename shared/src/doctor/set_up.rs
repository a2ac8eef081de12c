//! The reads behind the checks on groups, load balancers, nodes and pods.

use std::collections::{BTreeSet, HashMap};

use offramp_model::{
    finding::Finding,
    ids::InstanceId,
    node::Node,
    protection::{Guards, Protection},
    routes::Bindings,
    scaling::{Group, Hook},
    settings::Mode,
    setup::check_vpc,
};

use super::{
    Examination, Examiner, balancers, checks,
    workloads::{self, Known},
};
use crate::{Error, Offramp, aws::Listed, error::note, hooks};

/// Adds to `found` as it goes, so that what it has is kept if its time runs out.
pub(super) async fn check(
    offramp: &Offramp,
    examiner: Examiner,
    guards: Guards,
    found: &mut Examination,
) -> Result<(), Error> {
    let Examination { findings, failures, workloads: rows, .. } = found;
    let settings = &offramp.settings;
    let is_ours = |(it, hook): &(Listed, Option<Hook>)| hook.is_some() || it.group.wants_hook(settings);
    let (groups, others) = note(failures, hooks::survey(offramp).await)
        .map(|all| all.into_iter().partition::<Vec<_>, _>(is_ours))
        .unzip();
    let mut hooked = Vec::new();
    for (listed, hook) in groups.iter().flatten() {
        match &listed.operator {
            Some(operator) if hook.is_none() => {
                findings.push(checks::operated_group(&listed.group, operator))
            }
            _ => findings.extend(checks::group(&listed.group, *hook, settings)),
        }
        hooked.extend(hook.filter(|it| it.on_terminate).map(|_| &listed.group));
    }
    findings.extend(hooked.iter().filter_map(|group| checks::group_cluster(group, settings)));
    findings.extend(note(failures, groups_elsewhere(offramp, &hooked).await).unwrap_or_default());

    let is_reachable = !findings.iter().any(|finding| finding.check == "cluster-access");
    let cluster = offramp.cluster.as_ref().filter(|_| is_reachable);
    let (mut nodes, mut bindings) = (None, None);
    if let Some(cluster) = cluster {
        nodes = note(failures, cluster.nodes(None).await);
        bindings = workloads::bindings(cluster, failures).await;
    }
    if let Some(others) = others {
        let others = Vec::from_iter(others.iter().map(|(listed, _)| &listed.group));
        let others = note(failures, in_our_vpc(offramp, &others).await).unwrap_or_default();
        let nodes: &[Node] = nodes.as_deref().unwrap_or_default();
        findings.extend(checks::cover::groups(&hooked, &others, nodes, guards.gate, settings));
        // A group that lacks the hook has a finding of its own, unless it cannot be given one.
        let told =
            groups.iter().flatten().filter(|(listed, hook)| hook.is_some() || listed.operator.is_none());
        let told = told.flat_map(|(listed, _)| &listed.group.instances).collect();
        findings.extend(checks::cover::nodes(nodes, &told));
    }

    let balancers =
        balancers::read(offramp, bindings.as_ref().unwrap_or(&Bindings::default()), failures).await?;
    let deadline = checks::shortest_deadline(&hooked, settings);
    findings.extend(
        balancers.readings.iter().filter_map(|reading| checks::balancer(reading, deadline, settings)),
    );

    let (Some(cluster), Some(nodes)) = (cluster, &nodes) else { return Ok(()) };
    let hooked = groups.is_some().then_some(hooked.as_slice());
    let known = Known { examiner, guards, hooked, nodes, bindings, balancers };
    let assessed = workloads::assess(offramp, cluster, known, failures).await;
    if let Some(protection) = note(failures, assessed) {
        findings.extend(protection.findings);
        *rows = protection.workloads;
    }
    Ok(())
}

/// What a new stack would do for each workload: drain acts, every Auto Scaling group has our hook, and the gate is
/// off. It only reads, and needs no stack. With no cluster there is no workload.
pub async fn foresee(offramp: &Offramp, failures: &mut Vec<String>) -> Result<Protection, Error> {
    let Some(cluster) = &offramp.cluster else { return Ok(Protection::default()) };
    let nodes = cluster.nodes(None).await?;
    let bindings = workloads::bindings(cluster, failures).await;
    let balancers =
        balancers::read(offramp, bindings.as_ref().unwrap_or(&Bindings::default()), failures).await?;
    let guards = Guards { drain: Mode::Act, gate: None };
    let known =
        Known { examiner: Examiner::Person, guards, hooked: None, nodes: &nodes, bindings, balancers };
    Ok(workloads::assess(offramp, cluster, known, failures).await?)
}

/// The names of those in our VPC.
async fn in_our_vpc<'a>(offramp: &Offramp, groups: &[&'a Group]) -> Result<Vec<&'a str>, Error> {
    let (samples, vpc) = (samples(groups), offramp.settings.vpc()?);
    let found = offramp.ec2.instances_by_id(&Vec::from_iter(samples.keys().cloned())).await?;
    let ours = found.iter().filter(|instance| instance.vpc.as_ref() == Some(vpc));
    let names = BTreeSet::from_iter(ours.filter_map(|instance| samples.get(&instance.id).copied()));
    Ok(names.into_iter().collect())
}

async fn groups_elsewhere(offramp: &Offramp, groups: &[&Group]) -> Result<Vec<Finding>, Error> {
    let (samples, vpc, mut findings) = (samples(groups), offramp.settings.vpc()?, Vec::new());
    for instance in offramp.ec2.instances_by_id(&Vec::from_iter(samples.keys().cloned())).await? {
        let wrong = check_vpc(format!("its instance {}", instance.id), instance.vpc.as_ref(), vpc).err();
        findings.extend(
            samples.get(&instance.id).zip(wrong).map(|(group, wrong)| checks::wrong_vpc(group, &wrong)),
        );
    }
    Ok(findings)
}

/// A group is in one VPC, so one instance of each tells which.
fn samples<'a>(groups: &[&'a Group]) -> HashMap<InstanceId, &'a str> {
    groups.iter().filter_map(|group| Some((group.instances.first()?.clone(), group.name.as_str()))).collect()
}
