//! Whether `drain --keep-last` refuses a node before it changes anything.

use std::net::IpAddr;

use offramp_model::{
    drain::{Health, Sighting},
    ids::InstanceId,
};

/// Whether the node has all of a load balancer's healthy targets, and no other is on its way to being one.
/// `addresses` are those by which the node and its pods are targets.
pub fn would_empty(sightings: &[Sighting], instance: &InstanceId, addresses: &[IpAddr]) -> bool {
    let (leaving, staying): (Vec<_>, Vec<_>) = sightings.iter().partition(|sighting| {
        sighting.instance.as_ref() == Some(instance)
            || sighting.target.address.is_some_and(|address| addresses.contains(&address))
    });
    let will_serve = |sighting: &&Sighting| sighting.health == Health::Healthy || sighting.starting;
    leaving.iter().any(|sighting| sighting.health == Health::Healthy && !sighting.shifted)
        && !staying.iter().filter(|sighting| !sighting.shifted).any(will_serve)
}

#[cfg(test)]
mod tests {
    use offramp_model::{cases::instance, drain::Target};

    use super::*;

    #[test]
    fn a_target_that_serves_or_is_starting_elsewhere_lets_the_node_go() {
        let node = |number, health| Sighting {
            instance: Some(instance(number)),
            target: Target::default(),
            health,
            starting: false,
            shifted: false,
        };
        let pod = |last: u8| Sighting {
            instance: None,
            target: Target { address: Some([10, 0, 0, last].into()), ..Target::default() },
            ..node(0, Health::Healthy)
        };
        let starting = |number| Sighting { starting: true, ..node(number, Health::Registered) };
        let ours = || node(1, Health::Healthy);
        for (sightings, expected) in [
            (vec![ours()], true),
            (vec![ours(), node(2, Health::Registered), node(3, Health::Draining)], true),
            (vec![ours(), starting(1)], true),
            (vec![pod(1), pod(2)], true),
            (vec![ours(), Sighting { shifted: true, ..node(2, Health::Healthy) }], true),
            (vec![ours(), node(2, Health::Healthy)], false),
            (vec![ours(), starting(2)], false),
            (vec![pod(1), pod(3)], false),
            (vec![node(1, Health::Draining)], false),
        ] {
            let addresses = [[10, 0, 0, 1].into(), [10, 0, 0, 2].into()];
            assert_eq!(would_empty(&sightings, &instance(1), &addresses), expected, "{sightings:?}");
        }
    }
}
