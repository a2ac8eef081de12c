//! What we know of one load balancer.

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Api, Balancer, BalancerId, Health, Removal, Reserves, Sighting, TargetType},
    ids::InstanceId,
    seconds,
};

use super::Lookup;
use crate::{
    action::{Action, Failure},
    recurring::{Recurring, Timing},
    rules::guard,
};

/// A deregistration rests on a read at most this old. Someone else may have made the call since.
const FRESH_READ: SignedDuration = seconds(20);

#[derive(Debug)]
pub(crate) struct BalancerState {
    id: BalancerId,
    /// `None` for one that a record names, until a listing or one of its targets shows which.
    targets: Option<TargetType>,
    settles: bool,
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
}

impl BalancerState {
    pub(crate) fn new(id: BalancerId, settles: bool) -> Self {
        Self {
            id,
            targets: None,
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

    pub(crate) fn ports(&self) -> &[u16] {
        &self.ports
    }

    pub(crate) fn hopefuls(&self) -> &[InstanceId] {
        &self.hopefuls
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
        self.crossing.since(Timestamp::MIN).copied().unwrap_or(!self.settles && self.id.api() == Api::V2)
    }

    pub(super) fn on_crossing(&mut self, result: Result<bool, Failure>, timing: Timing) {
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
        (self.targets, self.settles) = (Some(balancer.targets), balancer.settles);
        if !balancer.ports.is_empty() {
            self.ports = balancer.ports;
        }
    }

    pub(super) fn on_tags(&mut self, tagged: bool) {
        self.tagged = Some(tagged);
    }

    pub(super) fn begin(&mut self, action: &Action, now: Timestamp) {
        match action {
            Action::Read { .. } => _ = self.read.start(true, now),
            Action::ReadDelay { .. } => _ = self.delay_read.start(true, now),
            Action::ReadCrossing { .. } => self.crossing.begin(now),
            // Its pause after a failure is the next read's to keep.
            _ => _ = self.removal.start(true, Timestamp::MAX),
        }
    }

    pub(super) fn on_read(
        &mut self,
        result: Result<Vec<Sighting>, Failure>,
        reserves: &mut Reserves,
        timing: Timing,
    ) -> Option<Vec<Sighting>> {
        self.pending = Vec::new();
        let targets = self.read.finish(result, timing)?;
        let (sightings, leaving) = (&targets, reserves.leaving());
        let draining = sightings.iter().filter(|it| it.health == Health::Draining);
        for port in draining.chain(sightings.first()).filter_map(|it| it.target.port) {
            if !self.ports.contains(&port) {
                self.ports.push(port);
            }
        }
        let staying = |health| {
            let such = sightings.iter().filter(move |it| it.health == health);
            such.filter_map(|it| it.instance.as_ref()).filter(|it| !leaving.contains_key(it))
        };
        let is_covered = staying(Health::Healthy).next().is_some();
        self.hopefuls = if is_covered { Vec::new() } else { staying(Health::Registered).cloned().collect() };
        let shown = |it: &Sighting| if it.instance.is_some() { TargetType::Instance } else { TargetType::Ip };
        self.targets = self.targets.or(sightings.first().map(shown));
        let balancer = |targets| Balancer {
            id: self.id.clone(),
            targets,
            settles: self.settles,
            ports: Vec::new(),
            attached: true,
            in_other_vpc: false,
        };
        let reserve = self.targets.map_or(0, |it| guard::reserve(&balancer(it), sightings, leaving));
        reserves.on_read(&self.id, reserve, timing.began);
        Some(targets)
    }

    pub(super) fn set_pending(&mut self, pending: Vec<Removal>) {
        self.pending = pending;
    }

    pub(crate) fn on_removal(&mut self, removed: &[InstanceId], failure: Option<Failure>, timing: Timing) {
        let removed: std::collections::HashSet<_> = removed.iter().collect();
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
