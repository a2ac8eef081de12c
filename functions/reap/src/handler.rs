//! The reaper: removes the stale pods of a node that died without our hook.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
};

use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    ec2::{self, Instance, InstanceState},
    ids::InstanceId,
    marks::{Mark, Why},
    node::Pod,
    seconds,
    settings::Mode,
    setup::check_vpc,
};
use offramp_shared::{
    Error, Offramp,
    aws::Ec2,
    cluster::{Cluster, ClusterError, Workloads},
    deadline::within,
    doctor::{self, Job},
    error::note,
    events::{BadPayload, Event, state_told},
    lambda::{closing_time, last_answer_time},
    setup, telemetry,
};
use serde::Serialize;
use serde_json::{Value, json};
use tracing::{info, warn};

use crate::rule::{AddressBook, Conflict, Kinship, Reason, Verdict, judge, kinship, lags};

/// Instances that may be anybody's cost one listing of Nodes in this time, however many die.
const INDEX_LIFE: SignedDuration = seconds(60);
const PODS_AT_ONCE: usize = 16;

/// The waits between looks at an instance whose state EC2 is slow to show. After them, the schedule covers it.
const LOOK_AGAIN: [SignedDuration; 4] = [seconds(1), seconds(2), seconds(4), seconds(8)];
/// The function's reserved concurrency. Each invocation is a process with limiters of its own, so each takes
/// this fraction of our share of EC2's limit.
pub const MOST_AT_ONCE: u32 = 5;

/// What a process keeps between invocations.
#[derive(Default)]
pub struct Memory {
    index: Mutex<Arc<NodeIndex>>,
    ec2: OnceLock<Ec2>,
}

impl Memory {
    fn index(&self) -> MutexGuard<'_, Arc<NodeIndex>> {
        self.index.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The latest listing's Node names. It only says which Node to read.
#[derive(Default)]
struct NodeIndex {
    listed: Timestamp,
    names: BTreeMap<InstanceId, String>,
}

/// In observe mode, what would have been deleted.
#[derive(Debug, Default, Serialize)]
struct Response {
    #[serde(skip_serializing_if = "Option::is_none")]
    left_alone: Option<String>,
    nodes_deleted: Vec<String>,
    pods_deleted: Vec<String>,
    conflicts: Vec<Conflict>,
}

pub async fn handle(
    offramp: &Offramp,
    memory: &Memory,
    payload: Value,
    deadline: Timestamp,
) -> Result<Value, Error> {
    let Offramp { settings, clock, .. } = offramp;
    let (now, told) = (clock.now(), state_told(&payload));
    let instance = match Event::parse(payload)? {
        Event::StateChange { instance } => Some(instance),
        Event::Scheduled => None,
        Event::Doctor => return doctor::handle(offramp, Job::Reap, deadline).await,
        _ => return Err(BadPayload::expected("an instance state change or a scheduled event").into()),
    };
    let scheduled = instance.is_none();
    if scheduled {
        telemetry::count(now, "ScheduledRuns");
    }
    let Some(cluster) = &offramp.cluster else {
        return Ok(json!(Response { left_alone: Some("no cluster is named".into()), ..Response::default() }));
    };
    let share = (settings.api_share_percent / MOST_AT_ONCE).max(1);
    let ec2 = memory.ec2.get_or_init(|| offramp.ec2.with_share(share, clock));
    let closing = closing_time(now, deadline);
    let mut reaper = Reaper {
        offramp,
        memory,
        ec2,
        cluster,
        closing,
        response: Response::default(),
        failures: Vec::new(),
    };
    let result = within(clock, last_answer_time(now, deadline), reaper.run(instance, told)).await;

    let Reaper { response, mut failures, .. } = reaper;
    let (nodes, pods) = (response.nodes_deleted.len(), response.pods_deleted.len());
    if settings.mode == Mode::Act && (scheduled || nodes + pods > 0) {
        telemetry::metrics(clock.now(), &[("NodesDeleted", nodes as f64), ("PodsDeleted", pods as f64)]);
    }
    match result {
        Err(error) if failures.is_empty() => return Err(error),
        result => note(&mut failures, result),
    };
    Error::if_any(failures).map(|()| json!(response))
}

struct Reaper<'a> {
    offramp: &'a Offramp,
    memory: &'a Memory,
    ec2: &'a Ec2,
    cluster: &'a Cluster,
    /// Nothing new is started after this.
    closing: Timestamp,
    response: Response,
    failures: Vec<String>,
}

impl Reaper<'_> {
    async fn run(&mut self, instance: Option<InstanceId>, told: InstanceState) -> Result<(), Error> {
        let result = match instance {
            Some(id) => self.on_event(&id, told).await,
            None => self.on_schedule().await.map(|()| None),
        };
        self.response.left_alone = match result {
            Err(gone @ Error::Cluster(ClusterError::Gone(_))) => {
                setup::require_deleted(self.cluster, self.offramp.settings.vpc()?, self.ec2).await?;
                Some(gone.to_string())
            }
            other => other?.map(|reason| reason.to_string()),
        };
        Ok(())
    }

    /// Acts on what EC2 shows, and again as that catches up with the event. Gives the reason if it does nothing.
    async fn on_event(&mut self, id: &InstanceId, told: InstanceState) -> Result<Option<Reason>, Error> {
        let clock = &self.offramp.clock;
        let (mut waits, mut handled, mut left) =
            (LOOK_AGAIN.into_iter(), InstanceState::Alive, Some(Reason::Alive));
        loop {
            let Some(instance) = self.ec2.instances_by_id(std::slice::from_ref(id)).await?.pop() else {
                return Ok(left.map(|_| Reason::NotShown));
            };
            let Some(name) = self.node_name(&instance).await? else {
                return Ok(left.map(|_| Reason::NoNode));
            };
            if lags(handled, instance.state) {
                (handled, left) = (instance.state, self.reap(&instance, &name).await?);
            }
            match waits.next().map(|wait| clock.now() + wait) {
                Some(next) if lags(handled, told) && next < self.closing => clock.sleep_until(next).await,
                _ => return Ok(left),
            }
        }
    }

    async fn node_name(&self, instance: &Instance) -> Result<Option<String>, Error> {
        let (vpc, cluster) = (self.offramp.settings.vpc()?, self.cluster.name());
        if ec2::clusters(&instance.tags).any(|name| name == cluster) {
            check_vpc(format!("{}, of the cluster {cluster},", instance.id), instance.vpc.as_ref(), vpc)?;
        }
        let kinship = kinship(instance, vpc, cluster);
        if kinship == Kinship::Stranger {
            if instance.vpc.as_ref() == Some(vpc) {
                // Another cluster shares the VPC, unless it is our own name that is wrong.
                self.cluster.reach().await?;
            }
            return Ok(None);
        }
        let mut index = self.memory.index().clone();
        let may_be_new = kinship == Kinship::Tagged || self.offramp.clock.now() >= index.listed + INDEX_LIFE;
        if may_be_new && !index.names.contains_key(&instance.id) {
            index = self.list_nodes().await?;
        }
        Ok(index.names.get(&instance.id).cloned())
    }

    async fn list_nodes(&self) -> Result<Arc<NodeIndex>, Error> {
        // In the wrong VPC, no successor would ever be seen.
        setup::require_cluster_in(self.cluster, self.offramp.settings.vpc()?).await?;
        let index = Arc::new(NodeIndex {
            listed: self.offramp.clock.now(),
            names: Workloads(self.cluster).index().await?.into_names(),
        });
        *self.memory.index() = index.clone();
        Ok(index)
    }

    async fn on_schedule(&mut self) -> Result<(), Error> {
        let (clock, index) = (&self.offramp.clock, self.list_nodes().await?);
        let instances = self.ec2.instances_by_id(&Vec::from_iter(index.names.keys().cloned())).await;
        let mut dead = note(&mut self.failures, instances).unwrap_or_default();
        dead.retain(|instance| instance.state != InstanceState::Alive);
        for (done, instance) in dead.iter().enumerate() {
            if clock.now() >= self.closing {
                self.failures.push(format!(
                    "ran out of time: {} dead nodes are left for the next run",
                    dead.len() - done
                ));
                break;
            }
            if let Some(name) = index.names.get(&instance.id) {
                let result = self.reap(instance, name).await;
                note(&mut self.failures, result);
            }
        }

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
        let (Offramp { clock, settings, .. }, ec2, cluster) = (self.offramp, self.ec2, self.cluster);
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
