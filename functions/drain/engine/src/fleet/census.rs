//! Each load balancer's healthy targets, and whose they are.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ipnet::IpNet;
use offramp_model::{
    drain::{Addresses, BalancerId, Health, Record, Role, Sighting, Target},
    ids::InstanceId,
};

#[derive(Debug, Clone, Default)]
pub struct Census {
    owners: HashMap<IpNet, InstanceId>,
    /// The addresses that belong to a node, and not to a pod on it.
    own: BTreeSet<IpNet>,
    balancers: BTreeMap<BalancerId, Count>,
}

#[derive(Debug, Clone, Default)]
struct Count {
    healthy: usize,
    /// The targets that earlier drains by hand took out, and that are still out.
    drained: usize,
    /// Each instance that is registered, with how many of its targets are healthy.
    by_instance: HashMap<InstanceId, usize>,
}

impl Count {
    fn of(&self, instance: &InstanceId) -> usize {
        self.by_instance.get(instance).copied().unwrap_or(0)
    }
}

impl Census {
    /// An `ip` target is the instance's that has its address.
    pub fn new(addresses: &BTreeMap<InstanceId, Addresses>) -> Self {
        let owners = addresses.iter().flat_map(|(id, its)| its.all().iter().map(|it| (*it, id.clone())));
        let own = addresses.values().flat_map(|it| it.own()).copied();
        Self { owners: owners.collect(), own: own.collect(), balancers: BTreeMap::new() }
    }

    /// Takes one read. `earlier` are the drains by hand that have not been undone.
    pub fn add(&mut self, id: BalancerId, sightings: &[Sighting], earlier: &[Record]) {
        let (mut count, mut registered) = (Count::default(), BTreeSet::new());
        for it in sightings.iter().filter(|it| it.health != Health::Draining) {
            let healthy = usize::from(it.health == Health::Healthy);
            count.healthy += healthy;
            let mut networks = std::iter::successors(it.target.address.map(IpNet::from), IpNet::supernet);
            if let Some(owner) = it.instance.as_ref().or_else(|| networks.find_map(|it| self.owners.get(&it)))
            {
                *count.by_instance.entry(owner.clone()).or_default() += healthy;
                registered.insert((owner, it.target.address, it.target.port));
            }
        }
        let (mut drained, mut most_seen) = (BTreeSet::new(), 0);
        for record in earlier {
            let Some(membership) =
                record.balancers.get(&id).filter(|membership| membership.role != Role::Idle)
            else {
                continue;
            };
            most_seen = most_seen.max(membership.healthy_at_first.map_or(usize::MAX, usize::from));
            let lost = membership.targets.iter().filter(|target| !self.is_a_pods(target, record));
            drained.extend(lost.map(|it| (&record.instance, it.address, it.port)));
        }
        // A tied pod's replacement may have made another node healthy in its place.
        count.drained = drained.difference(&registered).count().min(most_seen.saturating_sub(count.healthy));
        self.balancers.insert(id, count);
    }

    /// An evicted pod's replacement takes its place, so counting both would count one target twice.
    fn is_a_pods(&self, target: &Target, record: &Record) -> bool {
        record.node.is_some() && target.address.is_some_and(|address| !self.own.contains(&address.into()))
    }

    /// From now on, its targets count as gone.
    pub fn discount(&mut self, instance: &InstanceId) {
        for count in self.balancers.values_mut() {
            count.healthy -= count.by_instance.remove(instance).unwrap_or(0);
        }
    }

    pub fn has(&self, instance: &InstanceId) -> bool {
        self.balancers.values().any(|it| it.by_instance.contains_key(instance))
    }

    /// The load balancers that any of the instances is registered with.
    pub fn holding(&self, instances: &[InstanceId]) -> BTreeSet<BalancerId> {
        let holds = |count: &Count| instances.iter().any(|it| count.by_instance.contains_key(it));
        self.balancers.iter().filter(|(_, count)| holds(count)).map(|(id, _)| id.clone()).collect()
    }

    /// How many healthy targets each had before any drain by hand.
    pub(super) fn at_the_start(&self) -> impl Iterator<Item = (&BalancerId, usize)> {
        self.balancers.iter().map(|(id, it)| (id, it.healthy + it.drained))
    }

    /// Each load balancer in which the instance is healthy, with how many of its healthy targets are the instance's, of how many.
    pub(super) fn takes(&self, instance: &InstanceId) -> impl Iterator<Item = (&BalancerId, usize, usize)> {
        let all = self.balancers.iter().map(|(id, count)| (id, count.of(instance), count.healthy));
        all.filter(|(_, takes, _)| *takes > 0)
    }

    /// A warning, if the instances hold more than half of some load balancer's healthy targets.
    pub fn exodus(&self, instances: &[InstanceId]) -> Option<String> {
        let shares = self
            .balancers
            .iter()
            .map(|(id, count)| (id, instances.iter().map(|it| count.of(it)).sum::<usize>(), count.healthy));
        let over_half = Vec::from_iter(shares.filter(|(_, leaving, healthy)| leaving * 2 > *healthy));
        let (id, leaving, healthy) = over_half.iter().max_by_key(|(id, leaving, _)| (leaving, id.name()))?;
        let others = match over_half.len() - 1 {
            0 => String::new(),
            more => format!(", and more than half of those of {more} more"),
        };
        Some(format!(
            "{leaving} of the {healthy} healthy targets of {id} would leave together{others}; \
             --max-unavailable paces the nodes, and --keep-healthy keeps some in"
        ))
    }
}

#[cfg(test)]
mod tests {
    use offramp_model::drain::Membership;

    use super::{super::cases::*, *};

    fn web(sightings: &[Sighting], earlier: &[Record]) -> Census {
        let mut census = Census::default();
        census.add(id("web"), sightings, earlier);
        census
    }

    fn drained(number: u8, address: Option<[u8; 4]>) -> Record {
        let (mut record, mut membership) = (by_hand(number, None), Membership::new(false, None, at(0)));
        membership.targets = [Target { address: address.map(Into::into), ..Target::default() }].into();
        record.balancers.insert(id("web"), membership);
        record.node = Some("node".into());
        record
    }

    fn with(mut record: Record, role: Role, healthy_at_first: u16) -> Record {
        let membership = record.balancers.get_mut(&id("web")).unwrap();
        (membership.role, membership.healthy_at_first) = (role, Some(healthy_at_first));
        record
    }

    #[test]
    fn warns_only_when_more_than_half_of_the_healthy_targets_would_leave() {
        let census =
            web(&[sighted(1..=10, Health::Healthy), sighted(11..=20, Health::Registered)].concat(), &[]);
        assert_eq!(census.exodus(&nodes((1..=5).chain(11..=20))), None);
        assert!(census.exodus(&nodes(1..=6)).unwrap().starts_with("6 of the 10 healthy targets of web"));
    }

    #[test]
    fn the_start_counts_once_each_target_that_a_drain_took_out_and_nothing_replaced() {
        let sightings = [sighted(1..=3, Health::Healthy), sighted([4], Health::Draining)].concat();
        for (earlier, expected) in [
            (vec![], 3),
            (vec![drained(4, None), drained(5, None), drained(5, None)], 5),
            // Behind a `Local` Service: its target never served, or its pod's replacement made another node healthy, or did not.
            (vec![with(drained(5, None), Role::Idle, 4)], 3),
            (vec![with(drained(5, None), Role::Serving, 3)], 3),
            (vec![with(drained(5, None), Role::Serving, 4)], 4),
            // The others have been scaled in since.
            (vec![with(drained(5, None), Role::Serving, 9)], 4),
            // It is back in service.
            (vec![drained(3, None)], 3),
            (vec![drained(5, Some([10, 0, 0, 9]))], 3),
            (vec![Record { node: None, ..drained(5, Some([10, 0, 0, 9])) }], 4),
        ] {
            assert_eq!(web(&sightings, &earlier).at_the_start().next().unwrap().1, expected, "{earlier:?}");
        }
    }
}
