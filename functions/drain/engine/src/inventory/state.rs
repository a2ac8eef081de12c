//! What we know of one load balancer.

use std::collections::HashSet;

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Api, Balancer, BalancerId, Health, Leaving, Removal, Reserves, Sighting, TargetType},
    ids::InstanceId,
    seconds,
};

use super::Lookup;
use crate::{
    action::{Action, Failure},
    recurring::{Recurring, Timing},
};

/// A deregistration rests on a read at most this old. Someone else may have made the call since.
const FRESH_READ: SignedDuration = seconds(20);

#[derive(Debug)]
pub(crate) struct BalancerState {
    id: BalancerId,
    /// `None` for one that a record names, until a listing or one of its targets shows which.
    targets: Option<TargetType>,
    settles: bool,
    /// When a listing first showed it, unless that was the first of all.
    appeared: Option<Timestamp>,
    /// A load balancer uses it.
    is_attached: bool,
    /// A read has shown a healthy target.
    was_healthy: bool,
    /// For targets that a record does not list: a Classic ELB's instance ports, or those that others have.
    ports: Vec<u16>,
    /// Whether its tags name our cluster, if they have been read.
    tagged: Option<bool>,
    /// Reads and deregistrations take turns, so that no read can undo what a later call told us.
    read: Recurring,
    removal: Recurring,
    removal_tried: Option<Timestamp>,
    /// The departing instances' registered targets in the latest read, the most pressing first.
    pending: Vec<Removal>,

    delay: Option<u32>,
    delay_read: Recurring,
    crossing: Lookup<bool>,
    /// The instances that stay, and have yet to become healthy. Kept only while none that stays is.
    hopefuls: Vec<InstanceId>,
    /// The leaving instance of each healthy target. Kept only while none that stays is healthy.
    last_servers: Vec<InstanceId>,
}

impl BalancerState {
    pub(crate) fn new(id: BalancerId, settles: bool) -> Self {
        Self {
            id,
            targets: None,
            appeared: None,
            is_attached: true,
            was_healthy: false,
            settles,
            ports: Vec::new(),
            tagged: None,
            read: Recurring::default(),
            removal: Recurring::default(),
            removal_tried: None,
            pending: Vec::new(),

            delay: None,
            delay_read: Recurring::default(),
            crossing: Lookup::default(),
            hopefuls: Vec::new(),
            last_servers: Vec::new(),
        }
    }

    pub(crate) fn id(&self) -> &BalancerId {
        &self.id
    }

    pub(crate) fn targets(&self) -> Option<TargetType> {
        self.targets
    }

    pub(crate) fn is_by_address(&self) -> bool {
        self.targets == Some(TargetType::Ip)
    }

    pub(crate) fn settles(&self) -> bool {
        self.settles
    }

    pub(crate) fn appeared(&self) -> Option<Timestamp> {
        self.appeared
    }

    pub(super) fn note_appeared(&mut self, at: Timestamp) {
        self.appeared = Some(at);
    }

    pub(crate) fn is_attached(&self) -> bool {
        self.is_attached
    }

    /// Whether it sends requests to its unhealthy targets, and has done for as long as we have looked. If it had a
    /// healthy one before, the others may well be dead.
    pub(crate) fn always_fails_open(&self) -> bool {
        self.id.api() == Api::V2 && !self.was_healthy
    }

    pub(crate) fn known_to_cross(&self) -> Option<bool> {
        self.crossing.known().copied()
    }

    pub(crate) fn ports(&self) -> &[u16] {
        &self.ports
    }

    pub(crate) fn hopefuls(&self) -> &[InstanceId] {
        &self.hopefuls
    }

    pub(crate) fn last_servers(&self) -> &[InstanceId] {
        &self.last_servers
    }

    pub(crate) fn set_last_servers(&mut self, instances: Vec<InstanceId>) {
        self.last_servers = instances;
    }

    pub(crate) fn tagged(&self) -> Option<bool> {
        self.tagged
    }

    pub(crate) fn read(&self) -> &Recurring {
        &self.read
    }

    pub(crate) fn removal(&self) -> &Recurring {
        &self.removal
    }

    pub(crate) fn removal_tried(&self) -> Option<Timestamp> {
        self.removal_tried
    }

    pub(crate) fn delay(&self) -> Option<u32> {
        self.delay
    }

    pub(crate) fn delay_read(&self) -> &Recurring {
        &self.delay_read
    }

    pub(crate) fn crossing(&self) -> &Recurring {
        self.crossing.call()
    }

    /// Until it has been read, what AWS and Kubernetes choose by default.
    pub(crate) fn crosses_zones(&self) -> bool {
        self.crossing.known().copied().unwrap_or(!self.settles && self.id.api() == Api::V2)
    }

    pub(crate) fn on_crossing(&mut self, result: Result<bool, Failure>, timing: Timing) {
        self.crossing.take(result, timing);
    }

    pub(crate) fn failure(&self) -> Option<&Failure> {
        self.read.failure().or(self.removal.failure())
    }

    pub(crate) fn is_free(&self, now: Timestamp) -> bool {
        self.read.is_free(now) && !self.removal.is_busy()
    }

    /// Nothing, once the read that showed them is stale.
    pub(crate) fn pending(&self, now: Timestamp) -> &[Removal] {
        if self.read.is_older_than(FRESH_READ, now) { &[] } else { &self.pending }
    }

    pub(super) fn on_listing(&mut self, balancer: Balancer) {
        self.targets = Some(balancer.targets);
        self.settles = balancer.settles;
        self.is_attached = balancer.attached;
        if !balancer.ports.is_empty() {
            self.ports = balancer.ports;
        }
    }

    pub(super) fn on_tags(&mut self, tagged: bool) {
        self.tagged = Some(tagged);
    }

    pub(super) fn start(&mut self, action: &Action) {
        match action {
            Action::Read { .. } => self.read.start(),
            Action::ReadDelay { .. } => self.delay_read.start(),
            Action::ReadCrossing { .. } => self.crossing.start(),
            Action::Deregister { .. } | Action::DeregisterPods { .. } => self.removal.start(),
            _ => {}
        }
    }

    pub(super) fn on_read(
        &mut self,
        result: Result<Vec<Sighting>, Failure>,
        reserves: &mut Reserves,
        timing: Timing,
    ) -> Option<Vec<Sighting>> {
        self.pending = Vec::new();
        let sightings = self.read.finish(result, timing)?;
        self.was_healthy |= sightings.iter().any(|sighting| sighting.health == Health::Healthy);
        let draining = sightings.iter().filter(|sighting| sighting.health == Health::Draining);
        for port in draining.chain(sightings.first()).filter_map(|sighting| sighting.target.port) {
            if !self.ports.contains(&port) {
                self.ports.push(port);
            }
        }
        if let (None, Some(first)) = (self.targets, sightings.first()) {
            self.targets = Some(if first.instance.is_some() { TargetType::Instance } else { TargetType::Ip });
        }

        let healthy = staying(Health::Healthy, &sightings, reserves.leaving()).collect::<HashSet<_>>().len();
        self.hopefuls = Vec::new();
        if healthy == 0 {
            self.hopefuls.extend(staying(Health::Registered, &sightings, reserves.leaving()).cloned());
        }
        reserves.on_read(&self.id, if self.can_vouch() { healthy } else { 0 }, timing.began);
        Some(sightings)
    }

    /// Whether a read can speak for a later departure. It cannot where a draining target may be left out of the
    /// answers, or where an address could be that departure's.
    fn can_vouch(&self) -> bool {
        !self.settles && self.id.api() == Api::V2 && self.targets == Some(TargetType::Instance)
    }

    pub(super) fn set_pending(&mut self, pending: Vec<Removal>) {
        self.pending = pending;
    }

    pub(crate) fn on_removal(&mut self, removed: &[InstanceId], failure: Option<Failure>, timing: Timing) {
        let removed: HashSet<_> = removed.iter().collect();
        // A call that failed may still have worked, and repeating it could restart the delay: read first.
        self.pending.retain(|removal| failure.is_none() && !removed.contains(&removal.instance));
        self.removal_tried = Some(timing.began);
        self.removal.finish(failure.map_or(Ok(()), Err), timing);
    }

    pub(crate) fn on_delay(&mut self, result: Result<u32, Failure>, timing: Timing) -> Option<u32> {
        self.delay = Some(self.delay_read.finish(result, timing)?);
        self.delay
    }
}

/// The instances in that state that nobody is draining.
fn staying<'a>(
    health: Health,
    sightings: &'a [Sighting],
    leaving: &'a Leaving,
) -> impl Iterator<Item = &'a InstanceId> {
    let such = sightings.iter().filter(move |sighting| sighting.health == health && !sighting.shifted);
    such.filter_map(|sighting| sighting.instance.as_ref()).filter(|instance| !leaving.contains_key(instance))
}

#[cfg(test)]
mod tests {
    use offramp_model::drain::Target;

    use super::*;
    use crate::{
        cases::{at, instance},
        departure::fixture::timing,
    };

    #[test]
    fn only_an_http_group_of_instances_vouches_and_each_instance_that_stays_counts_once() {
        let seen = |(number, health)| Sighting {
            instance: Some(instance(number)),
            target: Target::default(),
            health,
            starting: false,
            shifted: false,
        };
        let up = Health::Healthy;
        for (id, targets, settles, expected) in [
            ("arn:web", TargetType::Instance, false, [true, true, false]),
            ("arn:tcp", TargetType::Instance, true, [false; 3]),
            ("arn:ip", TargetType::Ip, false, [false; 3]),
            ("classic", TargetType::Instance, false, [false; 3]),
        ] {
            let mut balancer =
                BalancerState { targets: Some(targets), ..BalancerState::new(id.to_owned().into(), settles) };
            let mut reserves = Reserves::default();
            reserves.note_leaving(&instance(1));
            let sightings = [(1, up), (2, up), (2, up), (3, Health::Draining), (4, up)].map(seen);
            balancer.on_read(Ok(sightings.into()), &mut reserves, timing(1));
            let vouches = [1, 8, 9].map(|arrival| {
                reserves.note_leaving(&instance(arrival));
                reserves.vouch_for(balancer.id(), at(0))
            });
            assert_eq!(vouches, expected, "{id}");
        }
    }
}
