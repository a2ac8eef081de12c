//! Carries out the board's actions. Nothing here decides anything.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use futures::{
    FutureExt, StreamExt, TryStreamExt,
    future::{BoxFuture, Shared, join_all},
    stream::{self, FuturesUnordered},
};
use jiff::{SignedDuration, Timestamp};
use offramp_engine::{
    action::{Action, Checked, Failure, Observation, Proof},
    rules::upkeep,
};
use offramp_model::{
    drain::{Addresses, Answer, Cause, Notice, Terms},
    ids::{InstanceId, VpcId},
    node::Node,
    scaling::{MAX_DRAIN_TAG, Member},
};
use offramp_shared::{
    Error, Offramp,
    aws::{AwsError, Fault},
    cluster::{Cluster, ClusterError, Workloads, unless_gone},
    deadline::within,
    table::Store,
    telemetry,
};
use serde_json::json;
use tokio::sync::Semaphore;
use tracing::{error, info, warn};

/// Of the table's reads and the Nodes' inspections, whose answers can be large.
const MOST_AT_ONCE: usize = 32;
/// To find a pod by its address, the API server goes through them all.
const MOST_LOOKUPS: usize = 4;
/// Another pod may get a stopping one's address, so the board looks at it again before any later try.
const POD_REMOVAL_WITHIN: SignedDuration = offramp_model::seconds(2);

/// Actions under way, each with the time that it began.
pub(super) type Running<'a> = FuturesUnordered<BoxFuture<'a, Option<(Observation, Timestamp)>>>;

/// One read of Auto Scaling, for all the instances that are checked together.
type Members<'a> = Shared<BoxFuture<'a, Result<Arc<Vec<Member>>, Failure>>>;

pub(super) struct Runner<'a> {
    offramp: &'a Offramp,
    vpc: &'a VpcId,
    /// Tells this runner's stores from another's.
    writer: &'a str,
    /// The drains by hand that this process is running, each with its turn. Their notices are in no table.
    by_hand: Mutex<BTreeMap<InstanceId, (Notice, u64)>>,
    /// Why each spent notice, by its key, could not be deleted.
    undiscarded: Mutex<BTreeMap<String, Failure>>,
    checks: Semaphore,
    inspections: Semaphore,
}

impl<'a> Runner<'a> {
    pub(super) fn new(offramp: &'a Offramp, writer: &'a str) -> Result<Self, Error> {
        let [checks, inspections] = [MOST_AT_ONCE; 2].map(Semaphore::new);
        Ok(Self {
            offramp,
            vpc: offramp.settings.vpc()?,
            writer,
            by_hand: Mutex::default(),
            undiscarded: Mutex::default(),
            checks,
            inspections,
        })
    }

    pub(super) fn offramp(&self) -> &'a Offramp {
        self.offramp
    }

    pub(super) fn by_hand(&self) -> MutexGuard<'_, BTreeMap<InstanceId, (Notice, u64)>> {
        self.by_hand.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A notice that stays in the table would be worked on again and again, so it fails the run.
    pub(super) fn undiscarded(&self) -> Vec<Failure> {
        self.undiscarded.lock().unwrap_or_else(PoisonError::into_inner).values().cloned().collect()
    }

    pub(super) fn start(&'a self, actions: Vec<Action>, began: Timestamp, running: &mut Running<'a>) {
        let hooked = |action: &Action| match action {
            Action::Check { instance, notices, .. } if notices.iter().any(|it| it.action().is_some()) => {
                Some(instance.clone())
            }
            _ => None,
        };
        let instances: Vec<InstanceId> = actions.iter().filter_map(hooked).collect();
        let members = async move { logged(self.offramp.scaling.members(&instances).await).map(Arc::new) }
            .boxed()
            .shared();
        for action in actions {
            let members = members.clone();
            running.push(async move { Some((self.perform(action, members).await?, began)) }.boxed());
        }
    }

    /// Each arm that needs a large future boxes it, or every action would be as large as the largest.
    async fn perform(&self, action: Action, members: Members<'a>) -> Option<Observation> {
        let Offramp { ec2, elb, scaling, cluster, .. } = self.offramp;
        Some(match action {
            Action::Check { instance, notices, patience } => {
                let checked = Box::pin(self.check(&instance, notices, patience, members)).await;
                Observation::Checked(instance, Box::new(checked))
            }
            Action::Discard { instance, notices } => {
                for notice in &notices {
                    let result = logged(Box::pin(self.discard(notice)).await);
                    let mut undiscarded = self.undiscarded.lock().unwrap_or_else(PoisonError::into_inner);
                    // A drain by hand's turn lapses by itself.
                    match result.err().filter(|_| !matches!(notice.cause, Cause::Manual { .. })) {
                        Some(failure) => undiscarded.insert(notice.key(), failure),
                        None => undiscarded.remove(&notice.key()),
                    };
                }
                Observation::Discarded(instance)
            }
            Action::Save { record, loaded, version } => {
                let saved =
                    self.stored(|store| store.records().save(&record, self.writer, loaded, version)).await;
                Observation::Saved(record.instance, version, saved)
            }
            Action::ReadHints => Observation::Hints(match self.offramp.store() {
                Ok(store) => logged(store.hints().load().await),
                // A plan needs no table.
                Err(_) => Ok(Default::default()),
            }),
            Action::SaveHints(hints) => {
                return self.stored(|store| store.hints().save(&hints)).await.ok().and(None);
            }

            Action::ReadTerms { group } => {
                let terms = logged(Box::pin(self.terms(&group)).await);
                Observation::Terms(group, terms)
            }
            Action::Heartbeat { instance, action } => {
                let live = logged(scaling.heartbeat(&instance, &action).await);
                Observation::Heartbeat(instance, live)
            }
            Action::Complete { instance, action } => {
                let completed = logged(scaling.complete(&instance, &action).await.map(drop));
                Observation::Completed(instance, completed)
            }
            Action::RenewHold { instance } => {
                let in_force = self.stored(|store| store.holds().renew(&instance)).await;
                Observation::HoldRenewed(instance, in_force)
            }
            Action::ReleaseHold { notice } => {
                let released = self.stored(|store| store.holds().release(&notice)).await;
                Observation::HoldReleased(notice.instance, released)
            }

            Action::List { api, urgency } => {
                Observation::Listed(api, logged(elb.list(api, self.vpc, urgency).await))
            }
            Action::ReadTags { balancers } => {
                Observation::Tags(logged(elb.tags(&balancers).await).unwrap_or_default())
            }
            Action::Read { balancer, instances, urgency } => {
                let targets = logged(elb.read(&balancer, &instances, urgency).await);
                Observation::Read(balancer, targets)
            }
            Action::ReadCrossing { balancer } => {
                let crosses = logged(Box::pin(elb.crosses_zones(&balancer)).await);
                Observation::Crossing(balancer, crosses)
            }
            Action::DeregisterPods { balancer, removals, urgency } => {
                let (clock, call) = (&self.offramp.clock, elb.deregister(&balancer, &removals, urgency));
                let (_, failure) = within(clock, clock.now() + POD_REMOVAL_WITHIN, call).await;
                if failure.is_none() {
                    let targets = json!(Vec::from_iter(removals.iter().flat_map(|it| &it.targets)));
                    info!(%targets, balancer = balancer.as_str(), "deregistered stopping pods, as no controller had");
                }
                Observation::PodsDeregistered(balancer, logged(failure.map_or(Ok(()), Err)).err())
            }
            Action::ReadDelay { balancer, urgency } => {
                let delay = logged(elb.delay(&balancer, urgency).await);
                Observation::Delay(balancer, delay)
            }
            Action::Deregister { balancer, removals, urgency } => {
                let (removed, failure) = elb.deregister(&balancer, &removals, urgency).await;
                if !removed.is_empty() {
                    let instances = Vec::from_iter(removed.iter().map(InstanceId::as_str)).join(" ");
                    info!(instances, balancer = balancer.as_str(), "deregistered");
                }
                Observation::Deregistered(balancer, removed, logged(failure.map_or(Ok(()), Err)).err())
            }

            Action::ReadInstances { instances } => {
                Observation::Instances(logged(ec2.instances_by_id(&instances).await))
            }
            Action::ReadAddresses { instances } => {
                Observation::Addresses(logged(addresses(self.offramp, instances).await))
            }
            Action::ListZones => Observation::Zones(logged(Box::pin(ec2.zones(self.vpc)).await)),
            Action::Report(_) => return None,
            other => Box::pin(self.in_cluster(cluster.as_ref()?, other)).await?,
        })
    }

    async fn in_cluster(&self, cluster: &Cluster, action: Action) -> Option<Observation> {
        let (workloads, now) = (Workloads(cluster), self.offramp.clock.now());
        Some(match action {
            Action::ListNodes => {
                Observation::Nodes(counted(self.offramp, unless_gone(workloads.index().await)))
            }
            Action::ListBindings => Observation::Bindings(
                logged(unless_gone(workloads.bindings().await))
                    .map(|listed| listed.unwrap_or_default().into_target_groups()),
            ),
            Action::ListServices => {
                Observation::Services(logged(workloads.services().await.map(|listed| listed.all().to_vec())))
            }
            Action::ListBudgets => Observation::Budgets(logged(workloads.budgets().await)),
            Action::ListAttachments => Observation::Attachments(logged(cluster.attachments().await)),
            Action::ListPods { namespace } => {
                let pods = logged(workloads.pods_of(&namespace).await);
                Observation::Pods(namespace, pods)
            }
            Action::FindAddresses(addresses) => {
                let find =
                    |address| async move { workloads.has_pod_at(address).await.map(|has| (address, has)) };
                Observation::AddressesFound(logged(
                    stream::iter(addresses).map(find).buffered(MOST_LOOKUPS).try_collect().await,
                ))
            }
            Action::Unmark { instance, node } => {
                let node = logged(cluster.node(&node).await).ok()??;
                let is_stale =
                    |it: &Node| it.marks().is_some_and(|marks| upkeep::has_lost_its_sign(it, &marks, now));
                info!(%instance, node = node.name, "undoing our label: its departure was called off");
                let change = |it: &Node| if is_stale(it) { it.unmarked() } else { it.clone() };
                return logged(cluster.change_node(&node, change).await).ok().and(None);
            }
            Action::Inspect { instance, node } => {
                let _turn = self.inspections.acquire().await;
                let view = unless_gone(workloads.inspect(&node).await).map(Option::flatten);
                Observation::Inspected(instance, counted(self.offramp, view))
            }
            Action::Mark { instance, node, marks, why } => Observation::Marked(
                instance,
                logged(cluster.change_node(&node, |it| it.marked(&marks, why, now)).await),
            ),
            Action::Evict { instance, pod } => {
                let answer = logged(workloads.evict(&pod).await);
                if answer == Ok(Answer::Accepted) {
                    info!(%instance, pod = %pod.id, "evicted");
                }
                Observation::Evicted(instance, pod.id, answer)
            }
            Action::Delete { instance, pod, evidence } => {
                let found = logged(cluster.delete_gracefully(&pod).await);
                if found == Ok(true) {
                    info!(%instance, pod = %pod.id, uid = pod.id.uid, evidence, "deleted a pod gracefully");
                }
                Observation::Deleted(instance, pod.id, found.map(drop))
            }
            action => {
                error!(?action, "this release cannot carry the action out");
                return None;
            }
        })
    }

    async fn stored<T, E: ToString, Call>(&self, call: impl FnOnce(Store<'a>) -> Call) -> Result<T, Failure>
    where
        Call: Future<Output = Result<T, E>>,
    {
        logged(Box::pin(call(logged(self.offramp.store())?)).await)
    }

    async fn check(
        &self,
        instance: &InstanceId,
        notices: Vec<Notice>,
        patience: SignedDuration,
        members: Members<'a>,
    ) -> Checked {
        let clock = &self.offramp.clock;
        let is_spot = notices.iter().any(|notice| notice.reclaim_at().is_some());
        let turn = if is_spot { None } else { self.checks.acquire().await.ok() };
        // The record first: if another holder has closed it, the heartbeats that follow find the action over.
        let previous =
            within(clock, clock.now() + patience, self.stored(|store| store.records().latest(instance)))
                .await;
        drop(turn);
        let prove = async |notice: Notice| {
            let Some(action) = notice.action() else { return (notice, Proof::NotNeeded) };
            let state = clock.before(clock.now() + patience, members.clone());
            // A spot warning does not wait for its hook's heartbeat.
            let heartbeat = self.offramp.scaling.heartbeat(instance, action);
            let heartbeat =
                within(clock, if is_spot { clock.now() + patience } else { Timestamp::MAX }, heartbeat);
            let proof = match tokio::join!(biased; heartbeat, state) {
                (Ok(true), state) => Proof::Beats(
                    state
                        .unwrap_or_else(|| Err("no answer".into()))
                        .map(|all| all.iter().find(|it| it.instance == *instance).map(|it| it.state)),
                ),
                (Ok(false), _) => Proof::Ended,
                (Err(error), _) => {
                    warn!(%error, "a call failed");
                    let is_refusal = matches!(error.fault, Fault::Other | Fault::Denied);
                    if is_refusal {
                        Proof::Refused(error.to_string())
                    } else {
                        Proof::Unanswered(error.to_string())
                    }
                }
            };
            (notice, proof)
        };
        Checked::new(previous, join_all(notices.into_iter().map(prove)).await)
    }

    pub(super) async fn discard(&self, notice: &Notice) -> Result<(), Error> {
        let store = self.offramp.store()?;
        let own =
            matches!(notice.cause, Cause::Manual { .. }).then(|| self.by_hand().remove(&notice.instance));
        match own.flatten() {
            Some((_, turn)) => Ok(store.turns().end(turn).await?),
            None if notice.is_hold() => store.holds().release(notice).await,
            None => Ok(store.notices().discard(notice).await?),
        }
    }

    async fn terms(&self, group: &str) -> Result<Terms, AwsError> {
        let scaling = &self.offramp.scaling;
        let (mut groups, hook) = tokio::try_join!(biased; scaling.groups(Some(group)), scaling.hook(group))?;
        Ok(Terms { hook, max_drain_tag: groups.pop().and_then(|mut it| it.tags.remove(MAX_DRAIN_TAG)) })
    }
}

pub(super) async fn addresses(
    offramp: &Offramp,
    instances: Vec<InstanceId>,
) -> Result<BTreeMap<InstanceId, Addresses>, AwsError> {
    let enis = offramp.ec2.enis_attached_to(&instances).await?;
    let mut found: BTreeMap<_, _> = instances.into_iter().map(|it| (it, Addresses::default())).collect();
    for eni in &enis {
        eni.instance().and_then(|instance| found.get_mut(instance)).into_iter().for_each(|it| it.add(eni));
    }
    Ok(found)
}

/// The board tries again, and names the failure as a blocker for as long as it lasts.
fn logged<T>(result: Result<T, impl ToString>) -> Result<T, Failure> {
    result.map_err(|error| error.to_string()).inspect_err(|error| warn!(error, "a call failed"))
}

/// A read of the cluster, which feeds the alarm if it failed.
pub(super) fn counted<T>(offramp: &Offramp, result: Result<T, ClusterError>) -> Result<T, Failure> {
    logged(result).inspect_err(|_| telemetry::count(offramp.clock.now(), "ClusterUnreachable"))
}
