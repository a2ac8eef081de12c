//! Reads the load balancers that can reach our nodes.

use std::collections::BTreeSet;

use offramp_model::{
    drain::{Api, BalancerId, TargetType},
    protection::Reading,
    rate::Urgency,
    routes::{Bindings, is_tagged_for},
};

use crate::{Error, Offramp, aws::AwsError, error::note};

/// The most ARNs in one `DescribeTags`.
const MOST_TAGGED: usize = 20;

#[derive(Debug, Default)]
pub(super) struct Balancers {
    /// All that were listed, in any VPC.
    pub listed: Vec<BalancerId>,
    pub readings: Vec<Reading>,
}

/// With no cluster there is no route to follow, so their targets are not read.
pub(super) async fn read(
    offramp: &Offramp,
    bindings: &Bindings,
    failures: &mut Vec<String>,
) -> Result<Balancers, Error> {
    let (Offramp { elb, settings, .. }, urgency) = (offramp, Urgency::Ordinary);
    let mut found = Balancers::default();
    for api in Api::BOTH {
        let listed = elb.list_with_other_vpcs(api, settings.vpc()?, urgency).await;
        for balancer in note(failures, listed).unwrap_or_default() {
            found.listed.push(balancer.id.clone());
            if !bindings.can_reach_us(&balancer) {
                continue;
            }
            let Some(delay) = note(failures, elb.delay(&balancer.id, urgency).await) else { continue };
            let mut targets = Vec::new();
            if offramp.cluster.is_some() {
                targets =
                    note(failures, elb.read(&balancer.id, &[], urgency).await).flatten().unwrap_or_default();
            }
            found.readings.push(Reading { balancer, delay, targets, is_managed: true, crosses_zones: true });
        }
    }
    Ok(found)
}

/// Finds the target groups of instances that neither a binding nor a tag gives to the cluster's controllers.
pub(super) async fn mark_unmanaged(
    offramp: &Offramp,
    cluster: &str,
    bindings: &Bindings,
    readings: &mut [Reading],
) -> Result<(), AwsError> {
    let is_in_doubt = |reading: &&mut Reading| {
        let balancer = &reading.balancer;
        balancer.id.api() == Api::V2
            && balancer.targets == TargetType::Instance
            && !bindings.name(&balancer.id)
    };
    for batch in Vec::from_iter(readings.iter_mut().filter(is_in_doubt)).chunks_mut(MOST_TAGGED) {
        let ids = Vec::from_iter(batch.iter().map(|reading| reading.balancer.id.clone()));
        let tagged = offramp.elb.tags(&ids).await?;
        for reading in batch {
            reading.is_managed =
                tagged.iter().any(|(id, tags)| *id == reading.balancer.id && is_tagged_for(cluster, tags));
        }
    }
    Ok(())
}

/// Reads whether each of the `thin` ones crosses zones.
pub(super) async fn read_crossing(
    offramp: &Offramp,
    thin: &BTreeSet<BalancerId>,
    readings: &[Reading],
    failures: &mut Vec<String>,
) -> Vec<Reading> {
    let mut readings = readings.to_vec();
    for reading in readings.iter_mut().filter(|reading| thin.contains(&reading.balancer.id)) {
        let crosses = note(failures, offramp.elb.crosses_zones(&reading.balancer.id).await);
        reading.crosses_zones = crosses.unwrap_or(true);
    }
    readings
}
