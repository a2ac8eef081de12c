//! Takes targets out of load balancers.

use jiff::SignedDuration;
use offramp_engine::action::Observation;
use offramp_model::{
    drain::{BalancerId, Removal},
    ids::InstanceId,
    rate::Urgency,
    seconds,
};
use offramp_shared::{Offramp, deadline::within};
use serde_json::json;
use tracing::info;

use super::logged;

/// Another pod may get a stopping one's address, so the board looks at it again before any later try.
const POD_REMOVAL_WITHIN: SignedDuration = seconds(2);

pub(super) async fn deregister(
    offramp: &Offramp,
    balancer: BalancerId,
    removals: &[Removal],
    urgency: Urgency,
) -> Observation {
    let (removed, failure) = offramp.elb.deregister(&balancer, removals, urgency).await;
    if !removed.is_empty() {
        let instances = Vec::from_iter(removed.iter().map(InstanceId::as_str)).join(" ");
        info!(instances, balancer = balancer.as_str(), "deregistered");
    }
    Observation::Deregistered(balancer, removed, logged(failure.map_or(Ok(()), Err)).err())
}

pub(super) async fn deregister_pods(
    offramp: &Offramp,
    balancer: BalancerId,
    removals: Vec<Removal>,
    urgency: Urgency,
) -> Observation {
    let (clock, call) = (&offramp.clock, offramp.elb.deregister(&balancer, &removals, urgency));
    let (_, failure) = within(clock, clock.now() + POD_REMOVAL_WITHIN, call).await;
    if failure.is_none() {
        let targets = json!(Vec::from_iter(removals.iter().flat_map(|removal| &removal.targets)));
        info!(%targets, balancer = balancer.as_str(), "deregistered stopping pods, as no controller had");
    }
    Observation::PodsDeregistered(balancer, logged(failure.map_or(Ok(removals), Err)))
}
