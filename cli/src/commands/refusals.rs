//! The harm that `drain` refuses to do, before it has changed anything.

use std::collections::{BTreeMap, BTreeSet};

use offramp_cli_rules::last_target::would_empty;
use offramp_drain::consent;
use offramp_engine::consent::Consent;
use offramp_model::{
    drain::{BalancerId, Plan},
    ids::InstanceId,
    rate::Urgency,
};
use offramp_shared::Error;

use crate::session::Session;

/// More nodes than this say nothing new.
const MOST_NAMED: usize = 5;

/// Fails if a pod or its data would be destroyed without consent.
pub(super) async fn keep_pods(
    session: &Session,
    instances: &[InstanceId],
    consent: Consent,
) -> Result<(), Error> {
    session.out.progress("reading the pods");
    let refusals = consent::refusals(&session.offramp, instances, consent).await?;
    let mut causes =
        Vec::from_iter(refusals.iter().take(MOST_NAMED).map(|(node, why)| format!("on {node}, {why}")));
    if refusals.len() > MOST_NAMED {
        causes.push(format!("and so on for {} more nodes", refusals.len() - MOST_NAMED));
    }
    refuse_for(&causes)
}

/// Fails if a load balancer would be left with nothing, and nothing is on its way.
pub(super) async fn keep_last_target(session: &Session, plan: &Plan) -> Result<(), Error> {
    // Each that may be, with the node's pods in it.
    let mut at_stake = BTreeMap::<BalancerId, BTreeSet<&str>>::new();
    let mut addresses = Vec::new();
    for balancer in plan.balancers.iter().filter(|balancer| balancer.last_healthy) {
        at_stake.entry(balancer.id.clone().into()).or_default();
        addresses.extend(balancer.targets.iter().filter_map(|target| target.address));
    }
    for (pod, pod_target) in &plan.pod_targets {
        at_stake.entry(pod_target.balancer.clone()).or_default().insert(pod);
        addresses.extend(pod_target.target.address);
    }

    let mut causes = Vec::new();
    for (balancer, pods) in at_stake {
        let sightings =
            session.offramp.elb.read(&balancer, &[], Urgency::Ordinary).await?.unwrap_or_default();
        if would_empty(&sightings, &plan.instance, &addresses) {
            let last =
                if pods.is_empty() { plan.instance.to_string() } else { Vec::from_iter(pods).join(", ") };
            causes.push(format!("{balancer} has no healthy target but {last}, and no other is on its way"));
        }
    }
    if !causes.is_empty() {
        causes.push("add one first, or pass --keep-last=false to drop those requests".to_owned());
    }
    refuse_for(&causes)
}

fn refuse_for(causes: &[String]) -> Result<(), Error> {
    if causes.is_empty() {
        return Ok(());
    }
    Err(Error::Refused(format!("nothing was changed: {}", causes.join("; "))))
}
