//! The doctor's reads and probes. It tests the rights and the network of whoever runs it.
//!
//! A right to write is tested by a call on something that does not exist: AWS checks the right first.

use std::{
    collections::{BTreeSet, HashSet},
    net::IpAddr,
};

use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    audit::Finding,
    doctor,
    drain::{Api, BalancerId, HookAction, Removal, Target, TargetType},
    ids::InstanceId,
    node::{Pod, PodState},
    rate::Urgency,
};
use serde::Serialize;

use crate::{
    Error, Offramp,
    aws::{AwsError, Fault},
    cluster::{Cluster, ClusterError, Permission},
    error::note,
    hooks,
};

/// What drain asks of the cluster. `deploy/rbac.yaml` grants exactly this.
pub const DRAIN_PERMISSIONS: [Permission; 10] = [
    ("get", "", "nodes"),
    ("list", "", "nodes"),
    ("patch", "", "nodes"),
    ("list", "", "pods"),
    ("delete", "", "pods"),
    ("create", "", "pods/eviction"),
    ("get", "", "persistentvolumeclaims"),
    ("list", "", "services"),
    ("list", "policy", "poddisruptionbudgets"),
    ("list", "storage.k8s.io", "volumeattachments"),
];

const NOTHING: &str = "offramp-doctor-probe";

#[derive(Debug, Default, Serialize)]
pub struct Diagnosis {
    pub findings: Vec<Finding>,
    /// Checks that could not be made.
    pub failures: Vec<String>,
}

/// Stops at `closing` with what it has.
pub async fn examine(offramp: &Offramp, closing: Timestamp) -> Result<Diagnosis, Error> {
    let mut diagnosis = Diagnosis { findings: access(offramp).await?, failures: Vec::new() };
    diagnosis.findings.extend(hook_access(offramp).await);
    if offramp.clock.before(closing, set_up(offramp, &mut diagnosis)).await.transpose()?.is_none() {
        diagnosis.failures.push("ran out of time before every load balancer was read".into());
    }
    // A check that failed for want of a right or a route is already a finding.
    let Diagnosis { findings, failures } = &mut diagnosis;
    let cause = |text: &str| text.split_once(": ").map_or(text, |(_, cause)| cause).to_owned();
    let explained: HashSet<String> = findings.iter().map(|finding| cause(&finding.detail)).collect();
    failures.retain(|failure| !explained.contains(&cause(failure)));
    findings.sort();
    Ok(diagnosis)
}

fn nobody() -> InstanceId {
    "i-00000000000000000".parse().expect("a well-formed id")
}

fn denied<T>(result: Result<T, AwsError>) -> Option<Finding> {
    let error = result.err()?;
    match error.fault {
        Fault::Denied => {
            Some(Finding::problem("iam", error.action, error.to_string(), format!("allow {}", error.action)))
        }
        Fault::Transient => {
            let fix = "from inside a VPC, each AWS API needs NAT or a VPC endpoint";
            Some(Finding::problem("network", error.action, error.to_string(), fix))
        }
        _ => None,
    }
}

/// The rights and routes that any drain needs, one by hand included.
pub(crate) async fn access(offramp: &Offramp) -> Result<Vec<Finding>, Error> {
    let Offramp { ec2, elb, scaling, settings, .. } = offramp;
    let (vpc, urgency) = (settings.vpc()?, Urgency::Ordinary);
    let mut findings = Vec::new();
    match ec2.require_vpc(vpc).await {
        Err(Error::Aws(error)) if error.fault != Fault::NoCredentials => {
            findings.extend(denied::<()>(Err(error)))
        }
        other => other?,
    }
    findings.extend(denied(ec2.enis_attached_to(&[nobody()]).await));
    findings.extend(denied(ec2.instances_by_id(&[nobody()]).await));
    findings.extend(denied(scaling.groups(Some(NOTHING)).await));
    findings.extend(denied(scaling.hook(NOTHING).await));

    let mut nowhere = vec![BalancerId::from(NOTHING.to_owned())];
    match ec2.arn("elasticloadbalancing", &format!("targetgroup/{NOTHING}/0000000000000000")).await {
        Ok(arn) => nowhere.push(arn.into()),
        failed => findings.extend(denied(failed)),
    }
    let removal = [Removal { instance: nobody(), targets: vec![Target::default()] }];
    for id in &nowhere {
        findings.extend(denied(elb.list(id.api(), vpc, urgency).await));
        findings.extend(denied(elb.read(id, &[], urgency).await));
        findings.extend(denied(elb.delay(id, urgency).await));
        findings.extend(denied(elb.deregister(id, &removal, urgency).await.1.map_or(Ok(()), Err)));
    }

    if let Ok(table) = offramp.table() {
        match table.notices().await {
            Err(error) if error.fault == Fault::Gone => {
                findings.push(Finding::problem(
                    "table",
                    settings.table()?,
                    error.to_string(),
                    "deploy the stack, or check its name",
                ));
            }
            read => findings.extend(
                [denied(read), denied(table.probe().await), denied(table.release_lease(NOTHING).await)]
                    .into_iter()
                    .flatten(),
            ),
        }
    }
    if let Some(cluster) = &offramp.cluster {
        findings.extend(cluster_access(cluster).await);
    }
    Ok(findings)
}

async fn hook_access(offramp: &Offramp) -> Vec<Finding> {
    let Offramp { scaling, settings, .. } = offramp;
    let action = HookAction { group: NOTHING.into(), token: None };
    let mut findings = vec![
        denied(scaling.member(&nobody()).await),
        denied(scaling.heartbeat(&nobody(), &action).await),
        denied(scaling.complete(&nobody(), &action).await),
    ];
    if settings.install_hooks {
        findings.push(denied(scaling.put_hook(NOTHING).await));
    }
    findings.into_iter().flatten().collect()
}

async fn cluster_access(cluster: &Cluster) -> Vec<Finding> {
    let mut findings = Vec::new();
    for permission @ (verb, _, resource) in DRAIN_PERMISSIONS {
        let error = match cluster.may(permission).await {
            Ok(true) => continue,
            Ok(false) => {
                let (subject, fix) =
                    (format!("{verb} {resource}"), "run `kubectl apply -f deploy/rbac.yaml`");
                findings.push(Finding::problem(
                    "rbac",
                    &subject,
                    format!("the cluster does not let us {subject}"),
                    fix,
                ));
                continue;
            }
            Err(error) => error,
        };
        let fix = match &error {
            ClusterError::Gone(_) => "check the cluster's name and the region".to_owned(),
            ClusterError::Aws(error) => format!("allow {}, and a route to EKS's API", error.action),
            _ if error.code() == Some(401) => {
                "give the role an access entry with the group offramp-drain".to_owned()
            }
            _ => "for a private or restricted endpoint, set SubnetIds and SecurityGroupIds".to_owned(),
        };
        return vec![Finding::problem("cluster-access", cluster.name(), error.to_string(), fix)];
    }
    findings
}

async fn set_up(offramp: &Offramp, Diagnosis { findings, failures }: &mut Diagnosis) -> Result<(), Error> {
    let settings = &offramp.settings;
    let groups = note(failures, hooks::list(offramp).await);
    let mut covered = BTreeSet::new();
    for (group, hook) in groups.iter().flatten() {
        findings.extend(doctor::group(group, *hook, settings));
        covered.extend(group.instances.iter().filter(|_| hook.is_some_and(|it| it.on_terminate)).cloned());
    }
    let deadlines = groups.iter().flatten().map(|(group, _)| doctor::deadline(group, settings));
    let balanced =
        balancers(offramp, deadlines.min().unwrap_or(settings.max_drain), findings, failures).await?;

    let reachable = !findings.iter().any(|finding| finding.check == "cluster-access");
    let Some(cluster) = offramp.cluster.as_ref().filter(|_| reachable) else { return Ok(()) };
    if groups.is_some() {
        let nodes = note(failures, cluster.nodes().await).unwrap_or_default();
        findings.extend(nodes.iter().filter_map(|node| doctor::node(node, &covered)));
    }
    let selectors = note(failures, cluster.balanced_selectors().await).unwrap_or_default();
    let is_balanced = |pod: &Pod| {
        let selects = |labels: &offramp_core::node::Labels| {
            labels.iter().all(|(key, value)| pod.labels.get(key) == Some(value))
        };
        (!pod.host_network && pod.addresses.iter().any(|address| balanced.contains(address)))
            || selectors.iter().any(|(namespace, labels)| *namespace == pod.id.namespace && selects(labels))
    };
    let listed = cluster.each_pod(|pod| {
        if pod.state == PodState::Live && is_balanced(&pod) {
            findings.extend(doctor::balanced_pod(&pod));
        }
    });
    note(failures, listed.await);
    Ok(())
}

/// Checks each balancer's delay, and gives the addresses that are targets.
async fn balancers(
    offramp: &Offramp,
    deadline: SignedDuration,
    findings: &mut Vec<Finding>,
    failures: &mut Vec<String>,
) -> Result<HashSet<IpAddr>, Error> {
    let (Offramp { elb, settings, .. }, urgency) = (offramp, Urgency::Ordinary);
    let mut addresses = HashSet::new();
    for api in Api::BOTH {
        for balancer in note(failures, elb.list(api, settings.vpc()?, urgency).await).unwrap_or_default() {
            let delay = note(failures, elb.delay(&balancer.id, urgency).await);
            findings.extend(delay.and_then(|delay| doctor::balancer(&balancer, delay, deadline, settings)));
            if balancer.targets == TargetType::Ip && offramp.cluster.is_some() {
                let sightings = note(failures, elb.read(&balancer.id, &[], urgency).await).flatten();
                addresses.extend(sightings.into_iter().flatten().filter_map(|it| it.target.address));
            }
        }
    }
    Ok(addresses)
}
