//! The minute's chores: our hook on the Auto Scaling groups, our marks on the Nodes, and the gate's spent holds.

use std::collections::{BTreeMap, BTreeSet};

use offramp_engine::rules::{
    cordoned::Cordoned,
    upkeep::{self, Question},
};
use offramp_model::{
    deployment::{Deployment, RunFailure},
    drain::{Hold, HoldState, Previous, Record},
    ids::InstanceId,
    marks::{self, Fate, MARKED_LABEL, Mark},
    node::Node,
    rate::Urgency,
    settings::Mode,
};
use offramp_reap::rule::successor;
use offramp_shared::{
    Error, Offramp, VERSION,
    cluster::{Cluster, Workloads, unless_gone},
    error::note,
};
use tracing::info;

use crate::{inbox::Inbox, protection, runner::counted, surges};

const CALLED_OFF: &str = "undoing our label: its departure was called off";
const MISSED: &str = "undoing our label: a load balancer that it could serve has no healthy target";
/// Of the load balancers that each parked node has left, and of all such together.
const MOST_READS: [usize; 2] = [20, 100];

/// Gives what kept it from the cluster. That has an alarm of its own, so it is not among the `failures`.
pub(super) async fn run(offramp: &Offramp, failures: &mut Vec<String>) -> Option<RunFailure> {
    let Some(cluster) = &offramp.cluster else {
        protection::keep(offramp, true, failures).await;
        return None;
    };
    let selector = (!offramp.settings.exclude_cordoned).then_some(MARKED_LABEL);
    let listed = unless_gone(cluster.nodes(selector).await);
    let unreached = listed.as_ref().err().map(|error| RunFailure::new(&error.to_string(), Some(error.fix())));
    let nodes = counted(offramp, listed).ok().flatten();
    if let Some(nodes) = &nodes {
        tidy(offramp, cluster, nodes, failures).await;
    }
    protection::keep(offramp, nodes.is_some(), failures).await;
    unreached
}

/// The marks on the `nodes`, and the holds that are spent.
async fn tidy(offramp: &Offramp, cluster: &Cluster, nodes: &[Node], failures: &mut Vec<String>) {
    let settings = &offramp.settings;
    let following = marks::exclude_cordoned(nodes, settings.exclude_cordoned, offramp.clock.now());
    let (labels, mut following): (Vec<_>, Vec<_>) =
        following.into_iter().partition(|(_, wanted)| wanted.has(Mark::Exclude));
    following.extend(note(failures, admitted(cluster, nodes, labels).await).unwrap_or_default());
    let outlived = note(failures, outlived(offramp, nodes).await).unwrap_or_default();
    let missed = note(failures, missed(offramp, cluster, nodes).await).unwrap_or_default();
    let changes = (following.into_iter().map(|(node, wanted)| (node, wanted, "following its cordon")))
        .chain(outlived)
        .chain(missed);
    for (node, wanted, reason) in changes {
        info!(node = node.name, instance = node.instance.as_ref().map(|it| it.as_str()), mode = %settings.mode, "{reason}");
        // Taking a hold's label off only undoes our own work.
        if settings.mode == Mode::Act || [CALLED_OFF, MISSED].contains(&reason) {
            note(failures, apply(cluster, node, &wanted).await);
        }
    }
    if let Some(holds) = note(failures, async { Ok::<_, Error>(offramp.store()?.holds().all().await?) }.await)
    {
        for (hold, revision) in holds.items.iter().filter(|(hold, _)| hold.state() == HoldState::Released) {
            note(failures, forget_if_spent(offramp, cluster, hold, *revision).await);
        }
    }
    surges::undo_abandoned(offramp, None, failures).await;
}

/// Those of the labels for a cordon that take no pool's last pod out of service.
async fn admitted<'a>(
    cluster: &Cluster,
    nodes: &[Node],
    labels: Vec<(&'a Node, Node)>,
) -> Result<Vec<(&'a Node, Node)>, Error> {
    if labels.is_empty() {
        return Ok(labels);
    }
    let workloads = Workloads(cluster);
    let services = workloads.services().await?;
    let mut cordoned = Cordoned::new(nodes, &services);
    let (mut listed, mut pods, mut admitted) = (BTreeSet::new(), Vec::new(), Vec::new());
    for (node, wanted) in labels {
        let Some(view) = workloads.inspect(&node.name).await? else { continue };
        for namespace in cordoned.namespaces(&view.pods) {
            if !listed.contains(&namespace) {
                pods.extend(workloads.pods_of(&namespace).await?);
                listed.insert(namespace);
            }
        }
        if cordoned.admit(&node.name, &pods) {
            admitted.push((node, wanted));
        } else {
            info!(node = node.name, "not following its cordon: it has a Service's last tied pod");
        }
    }
    Ok(admitted)
}

/// A Node that has changed since it was judged is left for the next minute.
async fn apply(cluster: &Cluster, node: &Node, wanted: &Node) -> Result<(), Error> {
    let change = |now: &Node| if now == node { wanted.clone() } else { now.clone() };
    Ok(cluster.change_node(node, change).await?)
}

/// The Nodes were read first, so a mark seen there is older than the notices and states that are read here.
async fn outlived<'a>(
    offramp: &Offramp,
    nodes: &'a [Node],
) -> Result<Vec<(&'a Node, Node, &'static str)>, Error> {
    let mut marked: Vec<_> = nodes.iter().filter_map(|node| Some((node, node.marks()?))).collect();
    marked.retain(|(.., marks)| upkeep::question(marks, &[]) != Question::None);
    if marked.is_empty() {
        return Ok(Vec::new());
    }
    let inbox = Inbox::read(offramp.store()?).await?;
    let asks_fate =
        marked.iter().filter(|(.., marks)| upkeep::question(marks, inbox.all()) == Question::Fate);
    let members = offramp
        .scaling
        .members(&Vec::from_iter(asks_fate.filter_map(|(.., marks)| marks.instance.clone())))
        .await?;

    let mut outlived = Vec::new();
    for (node, marks) in marked {
        let now = offramp.clock.now();
        match (upkeep::question(&marks, inbox.all()), &marks.instance) {
            (Question::Sign, _) if upkeep::has_lost_its_sign(node, &marks, now) => {
                outlived.push((node, node.unmarked(), CALLED_OFF));
            }
            (Question::Fate, Some(instance)) => {
                let fate =
                    match upkeep::fate(members.iter().find(|it| it.instance == *instance).map(|it| it.state))
                    {
                        Some(fate) => fate,
                        None => {
                            let others = offramp.ec2.instances_at(node, offramp.settings.vpc()?).await?;
                            successor(node, instance, &others).map_or(Fate::Other, |_| Fate::Replaced)
                        }
                    };
                if marks::outlived(node, &marks, fate, now) {
                    outlived.push((node, node.unmarked(), "undoing our marks: it is in service"));
                } else if let Some(guarded) = upkeep::guarded_again(node, inbox.is_by_hand(instance), now) {
                    outlived.push((
                        node,
                        guarded,
                        "its drain by hand has ended, so the gate guards it again",
                    ));
                }
            }
            _ => {}
        }
    }
    Ok(outlived)
}

/// The cordoned Nodes that our label keeps out of a load balancer which has nothing else.
async fn missed<'a>(
    offramp: &Offramp,
    cluster: &Cluster,
    nodes: &'a [Node],
) -> Result<Vec<(&'a Node, Node, &'static str)>, Error> {
    let mut missed = Vec::new();
    if !nodes.iter().any(|node| upkeep::is_parked(node, false)) {
        return Ok(missed);
    }
    let (store, workloads, mut reads) = (offramp.store()?, Workloads(cluster), BTreeMap::new());
    let (inbox, services) = (Inbox::read(store).await?, workloads.services().await?);
    for node in nodes {
        let is_parked = |it: &&InstanceId| upkeep::is_parked(node, inbox.is_leaving(it));
        let Some(instance) = node.instance.as_ref().filter(is_parked) else { continue };
        let Previous::Record { record, .. } = store.records().latest(instance).await? else { continue };
        let Some(view) = workloads.inspect(&node.name).await? else { continue };
        for (id, behind) in upkeep::could_serve(&record, &view, &services).into_iter().take(MOST_READS[0]) {
            if !reads.contains_key(id) && reads.len() < MOST_READS[1] {
                reads.insert(id.clone(), offramp.elb.read(id, &[], Urgency::Ordinary).await?);
            }
            let sightings = reads.get(id).and_then(Option::as_ref);
            if sightings.is_some_and(|sightings| upkeep::has_nothing_serving(id, behind, sightings)) {
                if behind == upkeep::Behind::ItsPod {
                    store.records().amend(instance, |record| Ok(upkeep::put_back(record, id))).await?;
                }
                missed.push((node, node.spared(), MISSED));
                break;
            }
        }
    }
    Ok(missed)
}

async fn forget_if_spent(
    offramp: &Offramp,
    cluster: &Cluster,
    hold: &Hold,
    revision: u64,
) -> Result<(), Error> {
    let (store, seen) = (offramp.store()?, cluster.node(hold.node()).await?);
    if upkeep::is_spent(hold, seen.as_ref()) {
        let call_off = |record: &Record| Ok(upkeep::called_off(record, offramp.clock.now()));
        store.records().amend(hold.instance(), call_off).await?;
        store.holds().forget(hold, revision).await?;
    }
    Ok(())
}

/// Leaves the stack's settings in the table for the command, with what failed in this run.
pub async fn store_settings(offramp: &Offramp, failures: Vec<RunFailure>) -> Result<(), Error> {
    let variable = |name: &str| std::env::var(name).ok();
    let deployment = Deployment::new(&offramp.settings, variable, VERSION, offramp.clock.now());
    Ok(offramp.store()?.settings().save(&deployment.with_failures(failures)).await?)
}
