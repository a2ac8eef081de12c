//! Carries out the board's actions. Nothing here decides anything.

use std::collections::{BTreeMap, HashMap};

use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    drain::{Action, Addresses, Arrival, Cause, Failure, Notice, Observation, Previous, Terms},
    ids::{InstanceId, VpcId},
    scaling::{Lifecycle, MAX_DRAIN_TAG},
    seconds,
};
use tokio::sync::{Mutex, Semaphore};
use tracing::{info, warn};

use super::nodes;
use crate::{
    Error, Offramp,
    aws::{AwsError, Fault},
    cluster::unless_gone,
};

/// Departures at a time, for calls that no rate limiter paces.
const MOST_AT_ONCE: usize = 8;
/// How long a group's hook and tags are taken as read.
const TERMS_LIFE: SignedDuration = seconds(60);
/// After this, a drain starts on the default terms rather than not at all.
const LONGEST_WAIT_FOR_TERMS: SignedDuration = seconds(30);

pub(super) struct Hands<'a> {
    offramp: &'a Offramp,
    vpc: &'a VpcId,
    writer: &'a str,
    terms: Mutex<HashMap<String, (Timestamp, Terms)>>,
    admissions: Semaphore,
    hook_calls: Semaphore,
    inspections: Semaphore,
}

impl<'a> Hands<'a> {
    pub fn new(offramp: &'a Offramp, writer: &'a str) -> Result<Self, Error> {
        let [admissions, hook_calls, inspections] = [MOST_AT_ONCE; 3].map(Semaphore::new);
        let vpc = offramp.settings.vpc()?;
        Ok(Self { offramp, vpc, writer, terms: Mutex::default(), admissions, hook_calls, inspections })
    }

    pub async fn start(&self, action: Action, began: Timestamp) -> Option<(Observation, Timestamp)> {
        Some((self.perform(action).await?, began))
    }

    async fn perform(&self, action: Action) -> Option<Observation> {
        let Offramp { elb, scaling, cluster, .. } = self.offramp;
        Some(match action {
            Action::Admit { instance, notices } => {
                let spot = notices.iter().any(|notice| matches!(notice.cause, Cause::Spot { .. }));
                let _turn = if spot { None } else { self.admissions.acquire().await.ok() };
                let arrival = self.admit(&instance, notices).await.map(Box::new);
                Observation::Admitted(instance, logged(arrival))
            }
            Action::Discard { instance, notices } => {
                let _turn = self.admissions.acquire().await;
                for notice in &notices {
                    logged(async { Ok::<_, Error>(self.offramp.table()?.discard(notice).await?) }.await).ok();
                }
                Observation::Discarded(instance)
            }
            Action::List { api, urgency } => {
                Observation::Listed(api, logged(elb.list(api, self.vpc, urgency).await))
            }
            Action::Read { balancer, instances, urgency } => {
                let sightings = elb.read(&balancer, &instances, urgency).await;
                Observation::Read(balancer, logged(sightings))
            }
            Action::ReadDelay { balancer, urgency } => {
                let delay = elb.delay(&balancer, urgency).await;
                Observation::Delay(balancer, logged(delay))
            }
            Action::Deregister { balancer, removals, urgency } => {
                let (removed, failure) = elb.deregister(&balancer, &removals, urgency).await;
                if !removed.is_empty() {
                    let instances = Vec::from_iter(removed.iter().map(InstanceId::as_str)).join(" ");
                    info!(instances, balancer = balancer.as_str(), "deregistered");
                }
                Observation::Deregistered(balancer, removed, logged(failure.map_or(Ok(()), Err)).err())
            }
            Action::ReadAddresses { instances } => {
                Observation::Addresses(logged(self.addresses(instances).await))
            }
            Action::ListNodes => Observation::Nodes(nodes::counted(
                self.offramp,
                unless_gone(cluster.as_ref()?.node_names().await),
            )),
            Action::Inspect { instance, node } => {
                let _turn = self.inspections.acquire().await;
                let view = unless_gone(nodes::inspect(cluster.as_ref()?, &node).await).map(Option::flatten);
                Observation::Inspected(instance, nodes::counted(self.offramp, view))
            }
            Action::ListAttachments => {
                Observation::Attachments(logged(cluster.as_ref()?.attachments().await))
            }
            Action::Change { instance, node, changes } => {
                nodes::change(cluster.as_ref()?, instance, &node, changes, self.offramp.clock.now()).await
            }
            Action::Save { record, loaded, version } => {
                let saved = async {
                    Ok::<_, Error>(self.offramp.table()?.save(&record, self.writer, loaded, version).await?)
                }
                .await;
                Observation::Saved(record.instance, version, logged(saved))
            }
            Action::Heartbeat { instance, action } => {
                let _turn = self.hook_calls.acquire().await;
                let live = scaling.heartbeat(&instance, &action).await;
                Observation::Heartbeat(instance, logged(live))
            }
            Action::Complete { instance, action } => {
                let _turn = self.hook_calls.acquire().await;
                let completed = scaling.complete(&instance, &action).await.map(drop);
                Observation::Completed(instance, logged(completed))
            }
            Action::Report(_) => return None,
        })
    }

    async fn admit(&self, instance: &InstanceId, notices: Vec<Notice>) -> Result<Arrival, Error> {
        let Offramp { settings, clock, .. } = self.offramp;
        // The record first: if another holder has closed it, the heartbeats that follow find the action over.
        let latest = self.offramp.table()?.latest(instance).await;
        let (mut live, mut dead, mut refusal) = (Vec::new(), Vec::new(), None);
        for notice in notices {
            match self.is_live(&notice).await {
                Ok(true) => live.push(notice),
                Ok(false) => dead.push(notice),
                // A notice that AWS will not take must not hold up the instance's others.
                Err(error) if error.fault == Fault::Other => refusal = Some(error),
                Err(error) => return Err(error.into()),
            }
        }
        if let Some(error) = refusal.filter(|_| live.is_empty() && dead.is_empty()) {
            return Err(error.into());
        }
        let waited = |limit| live.iter().any(|notice| clock.now() >= notice.at + limit);
        let previous = match latest {
            Err(error) if waited(settings.max_drain) => {
                // Its id is unknown, and a time sorts after any count.
                Previous::Unreadable { id: clock.now().to_string(), why: error.to_string() }
            }
            previous => previous?,
        };
        let terms = match self.terms(live.iter().find_map(Notice::group)).await {
            Err(error) if waited(LONGEST_WAIT_FOR_TERMS) => {
                warn!(%instance, %error, "going on without the group's settings");
                Terms::default()
            }
            terms => terms?,
        };
        Ok(Arrival { live, dead, previous, terms })
    }

    async fn is_live(&self, notice: &Notice) -> Result<bool, AwsError> {
        let (scaling, Some(action)) = (&self.offramp.scaling, notice.action()) else { return Ok(true) };
        if !scaling.heartbeat(&notice.instance, action).await? {
            return Ok(false);
        }
        // That a heartbeat fails for an action that has ended is not documented, so the state must agree.
        let Ok(member) = logged(scaling.member(&notice.instance).await) else { return Ok(true) };
        Ok(member.is_some_and(|it| matches!(it.state, Lifecycle::Waiting | Lifecycle::Leaving)))
    }

    pub async fn terms(&self, group: Option<&str>) -> Result<Terms, AwsError> {
        let Offramp { scaling, clock, .. } = self.offramp;
        let Some(group) = group else { return Ok(Terms::default()) };
        let mut known = self.terms.lock().await;
        if let Some((_, terms)) = known.get(group).filter(|(read, _)| clock.now() < *read + TERMS_LIFE) {
            return Ok(terms.clone());
        }
        let max_drain_tag =
            scaling.groups(Some(group)).await?.pop().and_then(|mut it| it.tags.remove(MAX_DRAIN_TAG));
        let terms = Terms { hook: scaling.hook(group).await?, max_drain_tag };
        known.insert(group.to_owned(), (clock.now(), terms.clone()));
        Ok(terms)
    }

    async fn addresses(
        &self,
        instances: Vec<InstanceId>,
    ) -> Result<BTreeMap<InstanceId, Addresses>, AwsError> {
        let enis = self.offramp.ec2.enis_attached_to(&instances).await?;
        let mut found: BTreeMap<_, _> = instances.into_iter().map(|it| (it, Addresses::default())).collect();
        for eni in &enis {
            eni.instance()
                .and_then(|instance| found.get_mut(instance))
                .into_iter()
                .for_each(|it| it.add(eni));
        }
        Ok(found)
    }
}

/// The board tries again, and names the failure as a blocker for as long as it lasts.
pub(super) fn logged<T>(result: Result<T, impl ToString>) -> Result<T, Failure> {
    result.map_err(|error| error.to_string()).inspect_err(|error| warn!(error, "a call failed"))
}
