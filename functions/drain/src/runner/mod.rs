//! Carries out the board's actions. Nothing here decides anything.

mod balancers;
mod lookups;
mod node;
mod notices;

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError},
};

use futures::{FutureExt, future::BoxFuture, stream::FuturesUnordered};
use jiff::Timestamp;
use offramp_engine::action::{Action, Failure, Observation, OwnResult};
use offramp_model::{
    drain::{Cause, Notice},
    ids::{InstanceId, VpcId},
};
use offramp_shared::{Error, Offramp, cluster::ClusterError, table::Store, telemetry};
use tokio::sync::Semaphore;
use tracing::warn;

pub(crate) use self::lookups::addresses;
use self::notices::Members;

/// Of the table's reads and the Nodes' inspections, whose answers can be large.
const MOST_AT_ONCE: usize = 32;

/// Actions under way, each with the time that it began.
pub(super) type Running<'a> = FuturesUnordered<BoxFuture<'a, Option<(Observation, Timestamp)>>>;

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
        Ok(Self {
            offramp,
            vpc: offramp.settings.vpc()?,
            writer,
            by_hand: Mutex::default(),
            undiscarded: Mutex::default(),
            checks: Semaphore::new(MOST_AT_ONCE),
            inspections: Semaphore::new(MOST_AT_ONCE),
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
        let members = notices::members(self.offramp, &actions);
        for action in actions {
            let members = members.clone();
            running.push(async move { Some((self.perform(action, members).await?, began)) }.boxed());
        }
    }

    /// Each arm that needs a large future boxes it, or every action would be as large as the largest.
    async fn perform(&self, action: Action, members: Members<'a>) -> Option<Observation> {
        let (offramp, elb, scaling) = (self.offramp, &self.offramp.elb, &self.offramp.scaling);
        Some(match action {
            Action::Check { instance, notices, patience } => {
                let check = notices::check(offramp, &self.checks, &instance, notices, patience, members);
                let checked = Box::pin(check).await;
                Observation::Checked(instance, Box::new(checked))
            }
            Action::Discard { instance, notices } => {
                for notice in &notices {
                    let result = logged(Box::pin(self.discard(notice)).await);
                    self.note_discard(notice, result);
                }
                Observation::Discarded(instance)
            }
            Action::Save { record, loaded, version } => {
                match stored(offramp, |store| store.records().save(&record, self.writer, loaded, version))
                    .await
                {
                    Ok(false) => Observation::Outvoted(record.instance),
                    saved => Observation::Own(record.instance, OwnResult::Saved(version, saved.map(drop))),
                }
            }
            Action::SaveHints(hints) => {
                stored(offramp, |store| store.hints().save(&hints)).await.ok();
                return None;
            }
            Action::SaveStops(stops) => {
                stored(offramp, |store| store.stops().add(&stops)).await.ok();
                return None;
            }
            Action::Look(query) => {
                Observation::Looked(Box::pin(lookups::answer(offramp, self.vpc, query)).await?)
            }

            Action::Heartbeat { instance, action } => {
                let is_live = logged(scaling.heartbeat(&instance, &action).await);
                Observation::Own(instance, OwnResult::Heartbeat(is_live))
            }
            Action::Complete { instance, action } => {
                let completed = logged(scaling.complete(&instance, &action).await.map(drop));
                Observation::Own(instance, OwnResult::Completed(completed))
            }
            Action::RenewHold { instance } => {
                let is_in_force = stored(offramp, |store| store.holds().renew(&instance)).await;
                Observation::Own(instance, OwnResult::HoldRenewed(is_in_force))
            }
            Action::ReleaseHold { notice } => {
                let released = stored(offramp, |store| store.holds().release(&notice)).await;
                Observation::Own(notice.instance, OwnResult::HoldReleased(released))
            }

            Action::List { api, urgency } => {
                Observation::Listed(api, logged(elb.list_with_other_vpcs(api, self.vpc, urgency).await))
            }
            Action::ReadTags { balancers } => {
                Observation::Tags(logged(elb.tags(&balancers).await).unwrap_or_default())
            }
            Action::Read { balancer, instances, urgency } => {
                let targets = logged(elb.read(&balancer, &instances, urgency).await);
                Observation::Read(balancer, targets)
            }
            Action::ReadDelay { balancer, urgency } => {
                let delay = logged(elb.delay(&balancer, urgency).await);
                Observation::Delay(balancer, delay)
            }
            Action::ReadCrossing { balancer } => {
                let crosses = logged(Box::pin(elb.crosses_zones(&balancer)).await);
                Observation::Crossing(balancer, crosses)
            }
            Action::Deregister { balancer, removals, urgency } => {
                balancers::deregister(offramp, balancer, &removals, urgency).await
            }
            Action::DeregisterPods { balancer, removals, urgency } => {
                Box::pin(balancers::deregister_pods(offramp, balancer, removals, urgency)).await
            }

            Action::Inspect { instance, node } => {
                let _turn = self.inspections.acquire().await;
                Observation::Own(instance, Box::pin(node::inspect(offramp, &node)).await?)
            }
            Action::Mark { instance, node, marks, why } => {
                Observation::Own(instance, Box::pin(node::mark(offramp, &node, &marks, why)).await?)
            }
            Action::Unmark { instance, node } => {
                Box::pin(node::unmark(offramp, &instance, &node)).await;
                return None;
            }
            Action::Evict { instance, pod } => {
                let evicted = Box::pin(node::evict(offramp, &instance, *pod)).await?;
                Observation::Own(instance, evicted)
            }
            Action::Delete { instance, pod, evidence } => {
                let deleted = Box::pin(node::delete(offramp, &instance, *pod, evidence)).await?;
                Observation::Own(instance, deleted)
            }
            Action::Spend { instance, spend } => {
                let spent = Box::pin(node::spend(offramp, &instance, spend)).await?;
                Observation::Own(instance, spent)
            }
            Action::ChangePods { instance, changes } => {
                Observation::Own(instance, Box::pin(crate::surges::change_pods(offramp, changes)).await?)
            }
            Action::Report(_) => return None,
        })
    }

    pub(super) async fn discard(&self, notice: &Notice) -> Result<(), Error> {
        let store = self.offramp.store()?;
        if matches!(notice.cause, Cause::Manual { .. }) {
            let own = self.by_hand().remove(&notice.instance);
            if let Some((_, turn)) = own {
                return Ok(store.turns().end(turn).await?);
            }
        }
        if notice.is_hold() {
            store.holds().release(notice).await
        } else {
            Ok(store.notices().discard(notice).await?)
        }
    }

    fn note_discard(&self, notice: &Notice, result: Result<(), Failure>) {
        let mut undiscarded = self.undiscarded.lock().unwrap_or_else(PoisonError::into_inner);
        match result {
            // A drain by hand's turn lapses by itself.
            Err(failure) if !matches!(notice.cause, Cause::Manual { .. }) => {
                undiscarded.insert(notice.key(), failure)
            }
            _ => undiscarded.remove(&notice.key()),
        };
    }
}

async fn stored<'a, T, E: ToString, Call>(
    offramp: &'a Offramp,
    call: impl FnOnce(Store<'a>) -> Call,
) -> Result<T, Failure>
where
    Call: Future<Output = Result<T, E>>,
{
    let store = logged(offramp.store())?;
    logged(Box::pin(call(store)).await)
}

/// The board tries again, and names the failure as a blocker for as long as it lasts.
pub(super) fn logged<T>(result: Result<T, impl ToString>) -> Result<T, Failure> {
    result.map_err(|error| error.to_string()).inspect_err(|error| warn!(error, "a call failed"))
}

/// A read of the cluster, which feeds the alarm if it failed.
pub(super) fn counted<T>(offramp: &Offramp, result: Result<T, ClusterError>) -> Result<T, Failure> {
    logged(result).inspect_err(|_| telemetry::count(offramp.clock.now(), "ClusterUnreachable"))
}
