//! The audit's reads. It changes nothing, and reports what it could read even when the rest failed.

use std::collections::{BTreeSet, HashMap};

use jiff::Timestamp;
use offramp_model::{
    ec2::{Eni, Instance},
    finding::{Finding, Severity},
    ids::InstanceId,
};
use offramp_shared::{
    Error, Offramp,
    cluster::{Cluster, ClusterError},
    deadline::within,
    doctor::{self, Job},
    error::note,
    events,
    lambda::last_answer_time,
    setup, telemetry,
};
use serde::Serialize;
use serde_json::{Value, json};
use tracing::info;

use crate::{
    aws_node,
    rules::{self, Cni, Inventory, Origin, Report},
};

const TEMPLATE_TAG: &str = "aws:ec2launchtemplate:id";
const GROUP_TAG: &str = "aws:autoscaling:groupName";

#[derive(Debug, Serialize)]
pub struct Audit {
    #[serde(flatten)]
    pub report: Report,
    /// If there is any, the report is partial.
    pub failures: Vec<String>,
}

/// Audits on any payload but the doctor's.
pub async fn handle(offramp: &Offramp, payload: Value, deadline: Timestamp) -> Result<Value, Error> {
    if events::asks_for_the_doctor(payload)? {
        return doctor::handle(offramp, Job::Audit, deadline).await;
    }
    let now = offramp.clock.now();
    telemetry::count(now, "ScheduledRuns");
    let Audit { report, failures } =
        within(&offramp.clock, last_answer_time(now, deadline), run(offramp, false)).await?;
    for Finding { severity, check, subject, detail, fix } in &report.findings {
        info!(problem = *severity == Severity::Problem, check, subject, detail, fix, "found");
    }
    let problems = || report.findings.iter().filter(|it| it.severity == Severity::Problem);
    let count = |check| problems().filter(|it| it.check == check).count() as f64;
    let counts = [
        ("Findings", problems().count() as f64),
        ("OvercommittedNodes", count(Finding::OVERCOMMITTED)),
        ("SubnetsLowOnAddresses", count(Finding::LOW_ADDRESSES)),
        ("SubnetsLowOnPrefixes", count(Finding::LOW_PREFIXES)),
    ];
    // After a failed read, a zero would clear an alarm on no evidence.
    let known = Vec::from_iter(counts.into_iter().filter(|(_, count)| failures.is_empty() || *count > 0.0));
    if !known.is_empty() {
        telemetry::metrics(offramp.clock.now(), &known);
    }
    Error::if_any(failures).map(|()| json!({"findings": report.findings, "subnets": report.subnets}))
}

/// `count_pods` adds whether each zone would fit prefix delegation, at the cost of listing every pod.
pub async fn run(offramp: &Offramp, count_pods: bool) -> Result<Audit, Error> {
    let (inventory, failures) = read(offramp, count_pods).await?;
    Ok(Audit { report: rules::audit(&inventory), failures })
}

/// What [`run`] judges, and what could not be read.
pub async fn read(offramp: &Offramp, count_pods: bool) -> Result<(Inventory, Vec<String>), Error> {
    let (ec2, vpc) = (&offramp.ec2, offramp.settings.vpc()?);
    let mut failures = Vec::new();
    let mut inventory = Inventory::default();
    match offramp_sweep::survey(offramp).await {
        Ok(survey) => {
            for (id, judgement) in survey.judgements {
                if judgement.leaked() {
                    inventory.leaked.insert(id);
                } else if judgement.is_unowned() {
                    inventory.unowned.insert(id);
                }
            }
            inventory.enis = Some(survey.enis);
            failures.extend(survey.failures);
        }
        Err(Error::Aws(error)) => failures.push(error.to_string()),
        Err(other) => return Err(other),
    }
    let (subnets, subnet_tags) = note(&mut failures, ec2.subnets_and_tags(vpc).await).unzip();
    inventory.subnets = subnets;
    for subnet in inventory.subnets.iter_mut().flatten() {
        subnet.reservations = note(&mut failures, ec2.reservations(&subnet.id).await);
    }
    if let Some(cluster) = &offramp.cluster {
        inventory.cluster = match setup::require_cluster_in(cluster, vpc).await {
            Ok(()) => read_cluster(offramp, cluster, count_pods, &mut failures).await,
            Err(Error::Cluster(ClusterError::Gone(_))) => {
                note(&mut failures, setup::require_deleted(cluster, vpc, ec2).await);
                None
            }
            Err(error) => {
                failures.push(error.to_string());
                None
            }
        };
        if let (Some(read), Some(tags)) = (&mut inventory.cluster, subnet_tags) {
            read.cni = read.cni.take().map(|cni| cni.discovering(cluster.name(), &tags));
        }
    }
    inventory.origins = origins(offramp, &inventory, &mut failures).await;
    failures.dedup();
    Ok((inventory, failures))
}

/// The CNI's settings as they are now. `None` in a cluster that does not run the VPC CNI.
pub(crate) async fn live_cni(cluster: &Cluster) -> Result<Option<Cni>, Error> {
    cluster
        .aws_node()
        .await?
        .and_then(aws_node::settings)
        .transpose()
        .map_err(|indirect| Error::Refused(indirect.to_string()))
}

/// The CNI's settings as they are now, with what subnet discovery makes of the cluster's VPC.
pub async fn cni(offramp: &Offramp, cluster: &Cluster) -> Result<Cni, Error> {
    let absent = || {
        Error::Refused(format!("{} does not run the VPC CNI: it has no DaemonSet aws-node", cluster.name()))
    };
    let cni = live_cni(cluster).await?.ok_or_else(absent)?;
    let Some(vpc) = cluster.vpc().await? else { return Ok(cni) };
    Ok(cni.discovering(cluster.name(), &offramp.ec2.subnets_and_tags(&vpc).await?.1))
}

async fn read_cluster(
    offramp: &Offramp,
    cluster: &Cluster,
    count_pods: bool,
    failures: &mut Vec<String>,
) -> Option<rules::Cluster> {
    let nodes = note(failures, cluster.nodes(None).await)?;
    let mut read = rules::Cluster {
        nodes,
        cni: note(failures, live_cni(cluster).await).flatten(),
        ..Default::default()
    };
    if read.cni.as_ref().is_some_and(|cni| cni.networking.custom) {
        read.eni_configs = note(failures, cluster.eni_configs().await);
    }

    let names: BTreeSet<String> =
        read.nodes.iter().filter_map(|node| node.instance_type()).map(str::to_owned).collect();
    let types = note(failures, offramp.ec2.instance_types(&Vec::from_iter(names)).await).unwrap_or_default();
    read.types = types.into_iter().map(|kind| (kind.name.clone(), kind)).collect();

    if count_pods {
        let mut pods: HashMap<String, u32> = HashMap::new();
        let listed = cluster.each_pod(|pod| {
            if let (true, Some(node)) = (pod.holds_own_address(), pod.node) {
                *pods.entry(node).or_default() += 1;
            }
        });
        read.pods = note(failures, listed.await).map(|()| pods);
    }
    Some(read)
}

/// Of the instances whose primary ENI will leak. It makes no call if there is none.
async fn origins(
    Offramp { ec2, scaling, .. }: &Offramp,
    inventory: &Inventory,
    failures: &mut Vec<String>,
) -> HashMap<InstanceId, Origin> {
    let leaking = inventory.enis.iter().flatten().filter(|eni| eni.outlives_its_instance());
    let leaking = Vec::from_iter(leaking.filter_map(Eni::instance).cloned());
    let instances = note(failures, ec2.instances_by_id(&leaking).await).unwrap_or_default();
    let values_of = |tag| BTreeSet::from_iter(instances.iter().filter_map(|instance| instance.tags.get(tag)));

    let (mut templates, mut hooked) = (HashMap::new(), BTreeSet::new());
    for id in values_of(TEMPLATE_TAG) {
        // One that has been deleted goes by its id.
        let name = note(failures, ec2.launch_template_name(id).await).flatten();
        templates.insert(id, name.unwrap_or_else(|| id.clone()));
    }
    for group in values_of(GROUP_TAG) {
        if note(failures, scaling.has_our_hook(group).await) == Some(true) {
            hooked.insert(group);
        }
    }
    let origin = |instance: &Instance| Origin {
        launch_template: instance.tags.get(TEMPLATE_TAG).and_then(|id| templates.get(id)).cloned(),
        is_hooked: instance.tags.get(GROUP_TAG).is_some_and(|group| hooked.contains(group)),
    };
    instances.iter().map(|instance| (instance.id.clone(), origin(instance))).collect()
}
