//! Which Auto Scaling groups need our hook, in a VPC with no Kubernetes.

use std::collections::{BTreeSet, HashMap};

use offramp_model::{
    drain::{BalancerId, Sighting},
    ec2::{self, Instance},
    scaling::Group,
};

#[derive(Debug, Clone)]
pub struct Candidate {
    pub group: Group,
    /// The load balancers that Auto Scaling drains by itself.
    pub attached: Vec<BalancerId>,
}

/// Those with an instance in a load balancer that is not attached to them. A cluster's nodes and ECS's instances need
/// more than their traffic moved, and are left out. `instances` are the VPC's.
pub fn groups_to_hook(
    candidates: &[Candidate],
    instances: &[Instance],
    balancers: &[(BalancerId, Vec<Sighting>)],
) -> Vec<String> {
    let (mut by_instance, mut by_address) = (HashMap::new(), HashMap::new());
    for candidate in candidates {
        let Group { tags, instances, .. } = &candidate.group;
        if !candidate.group.opts_out() && !ec2::is_of_ecs(tags) && ec2::clusters(tags).next().is_none() {
            by_instance.extend(instances.iter().map(|instance| (instance, candidate)));
        }
    }
    for instance in instances {
        if ec2::clusters(&instance.tags).next().is_some() {
            by_instance.remove(&instance.id);
        }
        by_address.extend(instance.addresses.iter().map(|address| (*address, &instance.id)));
    }

    let mut names = BTreeSet::new();
    for (balancer, sightings) in balancers {
        for sighting in sightings {
            let at_address = sighting.target.address.and_then(|address| by_address.get(&address).copied());
            if let Some(instance) = sighting.instance.as_ref().or(at_address)
                && let Some(candidate) = by_instance.get(instance)
                && !candidate.attached.contains(balancer)
            {
                names.insert(candidate.group.name.clone());
            }
        }
    }
    names.into_iter().collect()
}
