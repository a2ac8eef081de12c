//! The reaper: removes the stale pods of a node that died without our hook.

use std::collections::BTreeMap;

use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    ec2::{Instance, InstanceState},
    ids::InstanceId,
    marks::{Mark, Why},
    node::Pod,
    reap::{AddressBook, Conflict, Kinship, Reason, Verdict, judge, kinship},
    seconds,
    settings::Mode,
};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tracing::{info, warn};

use crate::{
    Error, Offramp,
    cluster::{Cluster, ClusterError},
    error::note,
    events::{BadPayload, Event},
    lambda::closing_time,
    telemetry,
};

/// Instances that may be anybody's cost one listing of Nodes in this time, however many die.
const INDEX_LIFE: SignedDuration = seconds(60);
const PODS_AT_ONCE: usize = 16;

/// The latest listing's Node names, kept between invocations. It only says which Node to read.
#[derive(Default)]
pub(crate) struct NodeIndex(Mutex<(Timestamp, BTreeMap<InstanceId, String>)>);

/// In observe mode, what would have been deleted.
#[derive(Debug, Default, Serialize)]
struct Response {
    #[serde(skip_serializing_if = "Option::is_none")]
    left_alone: Option<String>,
    nodes_deleted: Vec<String>,
    pods_deleted: Vec<String>,
    conflicts: Vec<Conflict>,
}

pub async fn handle(offramp: &Offramp, payload: Value, deadline: Timestamp) -> Result<Value, Error> {
    let now = offramp.clock.now();
    let instance = match Event::parse(payload)? {
        Event::StateChange { instance } => Some(instance),
        Event::Scheduled => None,
        _ => return Err(BadPayload::expected("an instance state change or a scheduled event").into()),
    };
    if instance.is_none() {
        telemetry::count(now, "ScheduledRuns");
    }
    let Some(cluster) = &offramp.cluster else {
        return Ok(json!(Response { left_alone: Some("no cluster is named".into()), ..Response::default() }));
    };
    let mut reaper = Reaper { offramp, cluster, response: Response::default(), failures: Vec::new() };
    let result = match instance {
        Some(instance) => reaper.on_event(instance).await,
        None => reaper.on_schedule(closing_time(now, deadline)).await,
    };
    let Reaper { mut response, failures, .. } = reaper;
    if offramp.settings.mode == Mode::Act
        && !(response.nodes_deleted.is_empty() && response.pods_deleted.is_empty())
    {
        let (nodes, pods) = (response.nodes_deleted.len() as f64, response.pods_deleted.len() as f64);
        telemetry::metrics(offramp.clock.now(), &[("NodesDeleted", nodes), ("PodsDeleted", pods)]);
    }
    match result {
        Err(gone @ Error::Cluster(ClusterError::Gone(_))) => response.left_alone = Some(gone.to_string()),
        other => other?,
    }
    Error::if_any(failures).map(|()| json!(response))
}

struct Reaper<'a> {
    offramp: &'a Offramp,
    cluster: &'a Cluster,
    response: Response,
    failures: Vec<String>,
}

impl Reaper<'_> {
    async fn on_event(&mut self, id: InstanceId) -> Result<(), Error> {
        let left = match self.offramp.ec2.instances_by_id(std::slice::from_ref(&id)).await?.pop() {
            None => Some(Reason::NotShown),
            Some(instance) if instance.state == InstanceState::Alive => Some(Reason::Alive),
            Some(instance) => match self.node_name(&instance).await? {
                Some(name) => self.reap(&instance, &name).await?,
                None => Some(Reason::NoNode),
            },
        };
        self.response.left_alone = left.map(|reason| reason.to_string());
        Ok(())
    }

    async fn node_name(&self, instance: &Instance) -> Result<Option<String>, Error> {
        let kinship = kinship(instance, self.offramp.settings.vpc()?, self.cluster.name());
        if kinship == Kinship::Stranger {
            return Ok(None);
        }
        let now = self.offramp.clock.now();
        let (listed, names) = &mut *self.offramp.node_index.0.lock().await;
        if !names.contains_key(&instance.id) && (kinship == Kinship::Tagged || now >= *listed + INDEX_LIFE) {
            (*listed, *names) = (now, self.cluster.node_names().await?);
        }
        Ok(names.get(&instance.id).cloned())
    }

    async fn on_schedule(&mut self, closing: Timestamp) -> Result<(), Error> {
        let Offramp { ec2, clock, node_index, .. } = self.offramp;
        let (listed, names) = (clock.now(), self.cluster.node_names().await?);
        let instances =
            note(&mut self.failures, ec2.instances_by_id(&Vec::from_iter(names.keys().cloned())).await);
        for instance in instances.iter().flatten().filter(|it| it.state != InstanceState::Alive) {
            if let Some(name) = names.get(&instance.id).filter(|_| clock.now() < closing) {
                let result = self.reap(instance, name).await;
                note(&mut self.failures, result);
            }
        }
        *node_index.0.lock().await = (listed, names);

        let mut addresses = AddressBook::default();
        self.cluster.each_pod(|pod| addresses.add(&pod)).await?;
        self.response.conflicts = addresses.conflicts();
        for Conflict { address, pods } in &self.response.conflicts {
            warn!(%address, pods = pods.join(" "), "live pods share an address");
        }
        telemetry::metrics(clock.now(), &[("AddressConflicts", self.response.conflicts.len() as f64)]);
        Ok(())
    }

    /// Gives the reason if it leaves the Node alone.
    async fn reap(&mut self, instance: &Instance, name: &str) -> Result<Option<Reason>, Error> {
        let (Offramp { ec2, clock, settings, .. }, cluster) = (self.offramp, self.cluster);
        // Pods first and EC2 last: whatever a successor has made by then, it is seen to exist.
        let pods = cluster.pods_on(name).await?;
        let Some(node) = cluster.node(name).await? else { return Ok(Some(Reason::NoNode)) };
        let others = ec2.instances_at(&node, settings.vpc()?).await?;

        let (id, mode, acts) = (&instance.id, settings.mode, settings.mode == Mode::Act);
        let state = if instance.state == InstanceState::Terminated { "terminated" } else { "shutting-down" };
        let evidence = format!(
            "EC2 shows {id} as {state}, the providerID of {name} names it, and no live instance has that Node's name or address"
        );
        let (pods, forced) = match judge(instance, &node, &pods, &others) {
            Verdict::Leave(reason) => {
                info!(instance = %id, node = name, %reason, "left alone");
                return Ok(Some(reason));
            }
            Verdict::Retire(pods) => {
                info!(instance = %id, node = name, evidence, %mode, "tainting a Node");
                if acts {
                    cluster
                        .change_node(&node, |it| it.marked(&[Mark::Taint], Why::Leaving, clock.now()))
                        .await?;
                }
                (pods, false)
            }
            Verdict::Remove(pods) => {
                info!(instance = %id, node = name, uid = node.uid, evidence, %mode, "deleting a Node");
                if !acts || cluster.delete_node(&node).await? {
                    self.response.nodes_deleted.push(node.name);
                } else if cluster.node(name).await?.is_some() {
                    // A new Node has the name, and its kubelet may be running these pods.
                    return Ok(Some(Reason::NoNode));
                }
                (pods, true)
            }
        };

        let evidence = &evidence;
        let delete = |pod: Pod| async move {
            info!(instance = %id, pod = %pod.id, uid = pod.id.uid, forced, evidence, %mode, "deleting a pod");
            let deleted = match (acts, forced) {
                (false, _) => true,
                (true, false) => cluster.delete_gracefully(&pod).await?,
                (true, true) => cluster.force_delete(&pod).await?,
            };
            Ok::<_, ClusterError>(deleted.then(|| pod.id.to_string()))
        };
        let pods: Vec<Pod> = pods.into_iter().cloned().collect();
        let results: Vec<_> = stream::iter(pods).map(delete).buffered(PODS_AT_ONCE).collect().await;
        self.response
            .pods_deleted
            .extend(results.into_iter().filter_map(|it| note(&mut self.failures, it).flatten()));
        Ok(None)
    }
}
