//! The reads behind the checks on groups, load balancers, nodes and pods.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
};

use jiff::SignedDuration;
use offramp_model::{
    caps::Caps,
    drain::{Api, Balancer, TargetType},
    finding::Finding,
    ids::InstanceId,
    node::{Labels, Node, Pod},
    rate::Urgency,
    scaling::{Group, Hook},
    setup::check_vpc,
};

use super::cover;
use crate::{
    Error, Offramp,
    aws::Listed,
    cluster::Cluster,
    doctor::checks::{self, IpTarget, PodSurvey},
    error::note,
    hooks,
};

pub(super) async fn check(
    offramp: &Offramp,
    gate: Option<Caps>,
    findings: &mut Vec<Finding>,
    failures: &mut Vec<String>,
) -> Result<(), Error> {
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
    if let Some(others) = others {
        let others = Vec::from_iter(others.iter().map(|(it, _)| &it.group));
        let others = note(failures, cover::in_our_vpc(offramp, &others).await).unwrap_or_default();
        findings.extend(checks::cover::groups(&hooked, &others, gate, settings));
    }
    let mut delays = Vec::new();
    let deadlines = groups.iter().flatten().map(|(listed, _)| checks::deadline(&listed.group, settings));
    let balanced =
        balancers(offramp, deadlines.min().unwrap_or(settings.max_drain), &mut delays, findings, failures)
            .await?;

    let reachable = !findings.iter().any(|finding| finding.check == "cluster-access");
    let Some(cluster) = offramp.cluster.as_ref().filter(|_| reachable) else { return Ok(()) };
    let deadlines: HashMap<&InstanceId, SignedDuration> = (hooked.iter())
        .flat_map(|group| group.instances.iter().map(|id| (id, checks::deadline(group, settings))))
        .collect();
    let nodes = note(failures, cluster.nodes(None).await).unwrap_or_default();
    if groups.is_some() {
        let covered = BTreeSet::from_iter(deadlines.keys().copied().cloned());
        findings.extend(checks::cover::nodes(&nodes, &covered, gate));
    }
    if let Some(caps) = gate {
        let found = cover::caps(offramp, cluster, (&nodes, &hooked), &delays, caps).await;
        findings.extend(note(failures, found).unwrap_or_default());
    }
    let of_node = |node: &Node| Some((node.name.clone(), *deadlines.get(node.instance.as_ref()?)?));
    let by_node: HashMap<String, SignedDuration> = nodes.iter().filter_map(of_node).collect();
    let deadline = |pod: &Pod| {
        pod.node.as_ref().and_then(|node| by_node.get(node)).copied().unwrap_or(settings.max_drain)
    };
    findings.extend(pods(cluster, &balanced, deadline, failures).await);
    Ok(())
}

/// A group is in one VPC, so one instance of each tells which.
async fn groups_elsewhere(offramp: &Offramp, groups: &[&Group]) -> Result<Vec<Finding>, Error> {
    let samples: HashMap<InstanceId, &str> = groups
        .iter()
        .filter_map(|group| Some((group.instances.first()?.clone(), group.name.as_str())))
        .collect();
    let (vpc, mut findings) = (offramp.settings.vpc()?, Vec::new());
    for instance in offramp.ec2.instances_by_id(&Vec::from_iter(samples.keys().cloned())).await? {
        let wrong = check_vpc(format!("its instance {}", instance.id), instance.vpc.as_ref(), vpc).err();
        findings.extend(
            samples.get(&instance.id).zip(wrong).map(|(group, wrong)| checks::wrong_vpc(group, &wrong)),
        );
    }
    Ok(findings)
}

async fn pods(
    cluster: &Cluster,
    balanced: &HashMap<IpAddr, Vec<IpTarget>>,
    deadline: impl Fn(&Pod) -> SignedDuration,
    failures: &mut Vec<String>,
) -> Vec<Finding> {
    let selectors = note(failures, cluster.balanced_selectors().await).unwrap_or_default();
    let is_balanced = |pod: &Pod| {
        let selects = |labels: &Labels| labels.iter().all(|(key, value)| pod.labels.get(key) == Some(value));
        selectors.iter().any(|(namespace, labels)| *namespace == pod.id.namespace && selects(labels))
    };
    let mut survey = PodSurvey::default();
    let minor =
        if balanced.is_empty() { None } else { note(failures, cluster.minor_version().await).flatten() };
    let listed = cluster.each_pod_of_workload(|pod, workload, spec| {
        survey.check_grace(pod, workload, deadline(pod));
        let own = pod.addresses.iter().filter(|_| !pod.host_network);
        let targets = Vec::from_iter(own.filter_map(|address| balanced.get(address)).flatten().cloned());
        if targets.is_empty() && is_balanced(pod) {
            survey.check_pre_stop(pod, workload, &spec.containers);
        }
        checks::ip_target(pod, spec, workload, &targets, minor)
            .into_iter()
            .for_each(|it| survey.add(workload, it));
    });
    note(failures, listed.await);
    survey.findings()
}

/// Checks each balancer's delay, and gives the `ip` targets by address.
async fn balancers(
    offramp: &Offramp,
    deadline: SignedDuration,
    delays: &mut Vec<(Balancer, u32)>,
    findings: &mut Vec<Finding>,
    failures: &mut Vec<String>,
) -> Result<HashMap<IpAddr, Vec<IpTarget>>, Error> {
    let (Offramp { elb, settings, .. }, urgency) = (offramp, Urgency::Ordinary);
    let mut addresses = HashMap::<_, Vec<_>>::new();
    for api in Api::BOTH {
        for balancer in note(failures, elb.list(api, settings.vpc()?, urgency).await).unwrap_or_default() {
            let delay = note(failures, elb.delay(&balancer.id, urgency).await);
            findings.extend(delay.and_then(|delay| checks::balancer(&balancer, delay, deadline, settings)));
            delays.extend(delay.map(|delay| (balancer.clone(), delay)));
            if balancer.targets == TargetType::Ip && offramp.cluster.is_some() {
                let sightings = note(failures, elb.read(&balancer.id, &[], urgency).await).flatten();
                let targets = sightings.into_iter().flatten().map(|it| it.target);
                for (address, port) in targets.filter_map(|it| it.address.zip(it.port)) {
                    let (group, needs) = (balancer.id.name().into(), settings.stop_delay(balancer.settles));
                    addresses.entry(address).or_default().push(IpTarget { group, port, needs });
                }
            }
        }
    }
    Ok(addresses)
}
