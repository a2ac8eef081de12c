//! How many nodes would leave undrained while a load balancer sends to them?
//!
//! A suspect is an instance that has lost our hook or the gate's webhook. It counts only if it is itself a target,
//! since a pod that is an `ip` target is protected by its stop delay and by neither of those.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
};

use offramp_model::{
    drain::{Health, Sighting},
    ec2::Instance,
    ids::InstanceId,
};

#[derive(Debug)]
pub struct Tally {
    /// Those not yet seen in any load balancer.
    suspects: BTreeSet<InstanceId>,
    by_address: HashMap<IpAddr, InstanceId>,
    targets: BTreeSet<InstanceId>,
}

impl Tally {
    pub fn new(suspects: &[Instance]) -> Self {
        let mut by_address = HashMap::new();
        for instance in suspects {
            by_address.extend(instance.addresses.iter().map(|address| (*address, instance.id.clone())));
        }
        let suspects = suspects.iter().map(|instance| instance.id.clone()).collect();
        Self { suspects, by_address, targets: BTreeSet::new() }
    }

    /// Takes one load balancer's targets.
    pub fn add(&mut self, sightings: &[Sighting]) {
        for sighting in sightings.iter().filter(|sighting| sighting.health != Health::Draining) {
            let at_address = sighting.target.address.and_then(|address| self.by_address.get(&address));
            if let Some(instance) = sighting.instance.as_ref().or(at_address) {
                self.targets.extend(self.suspects.take(instance));
            }
        }
    }

    /// Whether no further load balancer could change it.
    pub fn is_settled(&self) -> bool {
        self.suspects.is_empty()
    }

    pub fn into_targets(self) -> BTreeSet<InstanceId> {
        self.targets
    }
}

/// The metric's value. After a read that failed or was left out, a zero would clear the alarm on no evidence.
pub fn metric(found: usize, saw_everything: bool) -> Option<usize> {
    (found > 0 || saw_everything).then_some(found)
}

#[cfg(test)]
mod tests {
    use offramp_model::{cases::instance, drain::Target, ec2::InstanceState};

    use super::*;

    fn address(number: u8) -> IpAddr {
        [10, 0, 0, number].into()
    }

    #[test]
    fn a_suspect_counts_once_if_it_is_a_target_by_its_id_or_its_own_address() {
        let suspect = |number: u8| Instance {
            id: instance(number.into()),
            state: InstanceState::Alive,
            vpc: None,
            addresses: vec![address(number)],
            dns_name: None,
            tags: [].into(),
        };
        let sighting = |instance, address, health| Sighting {
            instance,
            target: Target { address, ..Target::default() },
            health,
            starting: false,
            shifted: false,
        };
        let mut tally = Tally::new(&[1, 2, 3].map(suspect));
        tally.add(&[
            sighting(Some(instance(1)), None, Health::Healthy),
            sighting(None, Some(address(1)), Health::Healthy),
            sighting(None, Some(address(2)), Health::Registered),
            sighting(Some(instance(3)), None, Health::Draining),
            sighting(Some(instance(4)), None, Health::Healthy),
            sighting(None, Some(address(5)), Health::Healthy),
        ]);
        assert!(!tally.is_settled());
        assert_eq!(tally.into_targets(), [instance(1), instance(2)].into());
    }

    #[test]
    fn only_a_whole_look_may_say_zero() {
        assert_eq!([metric(0, true), metric(0, false), metric(2, false)], [Some(0), None, Some(2)]);
    }
}
