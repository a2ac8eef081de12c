//! The reads behind the answer for each workload.

use std::collections::{BTreeSet, HashMap, HashSet};

use offramp_model::{
    ids::InstanceId,
    node::{Node, Pod},
    protection::{self, Asking, Autoscaler, Estate, Guards, Protection, Replica},
    routes::Bindings,
    scaling::Group,
};

use super::{
    Examiner,
    balancers::{self, Balancers},
    checks::{self, LongGraces, cover},
};
use crate::{
    Offramp,
    cluster::{Cluster, ClusterError, Permission, Surges, Workloads},
    error::note,
};

/// What has been read before the cluster's workloads are.
pub(super) struct Known<'a> {
    pub examiner: Examiner,
    pub guards: Guards,
    /// The Auto Scaling groups that have our hook. `None` takes every node's to have it.
    pub hooked: Option<&'a [&'a Group]>,
    pub nodes: &'a [Node],
    /// `None` if we may not list them.
    pub bindings: Option<Bindings>,
    pub balancers: Balancers,
}

/// `None` if we may not list them, which a drain can do without, or if the listing failed.
pub(super) async fn bindings(cluster: &Cluster, failures: &mut Vec<String>) -> Option<Bindings> {
    match Workloads(cluster).bindings().await {
        Err(error) if error.code() == Some(403) => None,
        listed => note(failures, listed),
    }
}

async fn asking(cluster: &Cluster, examiner: Examiner) -> Result<Asking, ClusterError> {
    const TO_SURGE: Permission = ("patch", "", "pods");
    let (namespaces, mut asking) = (Surges(cluster).namespaces().await?, Asking::new());
    if namespaces.is_empty() {
        return Ok(asking);
    }
    let has_rights = match examiner {
        Examiner::Drain => cluster.may(TO_SURGE, None).await?,
        Examiner::Person => cluster.drain_may(TO_SURGE).await?,
    };
    for namespace in namespaces {
        let owners = if has_rights { Surges(cluster).owners(&namespace).await? } else { None };
        asking.insert(namespace, owners);
    }
    Ok(asking)
}

/// Fails without the Services or the pods. After any other failure, nothing is called protected.
pub(super) async fn assess(
    offramp: &Offramp,
    cluster: &Cluster,
    known: Known<'_>,
    failures: &mut Vec<String>,
) -> Result<Protection, ClusterError> {
    let Known { examiner, guards, hooked, nodes, bindings, balancers: Balancers { listed, mut readings } } =
        known;
    let (settings, groups) = (&offramp.settings, hooked.unwrap_or_default());
    let mut is_whole = bindings.is_some();
    let bindings = bindings.unwrap_or_default();
    if guards.gate.is_some() {
        // A drain can do without this right too, and the probes name it.
        is_whole &=
            balancers::mark_unmanaged(offramp, cluster.name(), &bindings, &mut readings).await.is_ok();
    }
    let services = Workloads(cluster).services().await?;

    let mut deadlines = HashMap::new();
    for group in groups {
        deadlines
            .extend(group.instances.iter().map(|instance| (instance, checks::deadline(group, settings))));
    }
    let of_node = |node: &Node| Some((node.name.clone(), *deadlines.get(node.instance.as_ref()?)?));
    let by_node: HashMap<String, _> = nodes.iter().filter_map(of_node).collect();
    let targets = readings.iter().flat_map(|reading| &reading.targets);
    let addresses: HashSet<_> = targets.filter_map(|sighting| sighting.target.address).collect();
    let could_be_reached = |pod: &Pod| {
        !pod.host_ports.is_empty()
            || pod.addresses.iter().any(|address| addresses.contains(address))
            || !services.selecting(pod).is_empty()
    };
    let (mut replicas, mut graces, mut autoscaler) =
        (Vec::new(), LongGraces::default(), cover::by_tags(groups));
    let each = |replica: Replica| {
        let deadline = replica.pod.node.as_ref().and_then(|node| by_node.get(node));
        graces.check(&replica, deadline.copied().unwrap_or(settings.max_drain));
        if cover::is_autoscaler(&replica.pod) {
            autoscaler = Autoscaler::Running;
        }
        if could_be_reached(&replica.pod) {
            replicas.push(replica);
        }
    };
    cluster.each_replica(each).await?;

    let budgets = note(failures, Workloads(cluster).budgets().await).unwrap_or_default();
    let asking = note(failures, asking(cluster, examiner).await).unwrap_or_default();
    // It only chooses the fix, so a failure hides no risk.
    let minor = cluster.minor_version().await.unwrap_or_default();
    let instances: BTreeSet<InstanceId> = deadlines.keys().copied().cloned().collect();
    let estate = Estate {
        settings,
        guards,
        deadline: checks::shortest_deadline(groups, settings),
        hooked: hooked.map(|_| &instances),
        autoscaler,
        minor,
        nodes,
        replicas: &replicas,
        services: &services,
        budgets: &budgets,
        balancers: &readings,
        unreadable: &bindings.unreadable(&Vec::from_iter(&listed), &services),
        asking: &asking,
        is_whole,
        now: offramp.clock.now(),
    };
    let readings = balancers::read_crossing(offramp, &estate.thin_in_a_zone(), &readings, failures).await;
    let estate = Estate { balancers: &readings, is_whole: is_whole && failures.is_empty(), ..estate };
    let mut protection = protection::assess(&estate);
    protection.findings.extend(cover::caps(&estate));
    protection.findings.extend(graces.findings());
    Ok(protection)
}
