//! All the departures on a board, and what concerns them together.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::IpAddr,
};

use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{BalancerId, Health, PodProgress, Removal, Sighting, Target},
    ids::InstanceId,
};

use super::{Context, Departure, Leaver, observe};
use crate::{
    action::Action,
    inventory::BalancerState,
    recurring::Timing,
    rules::cover::{Cover, HealthyTargets, Seen},
};

/// Each store in flight holds a copy of its record.
const MOST_STORES: usize = 25;

#[derive(Debug, Default)]
pub(crate) struct Roster(BTreeMap<InstanceId, Departure>);

/// What one read of a load balancer showed of all departures.
#[derive(Debug, Default)]
pub(crate) struct ShownToAll {
    /// What is left to deregister, the most pressing first.
    pub pending: Vec<Removal>,
    /// The leaving instance of each healthy target, if none that stays is healthy.
    pub last_servers: Vec<InstanceId>,
    pub controller_at_work: bool,
}

impl Roster {
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Departure> + Clone {
        self.0.values()
    }

    /// Those that have no outcome yet.
    pub(crate) fn working(&self) -> impl Iterator<Item = &Departure> + Clone {
        self.all().filter(|departure| departure.is_working())
    }

    fn leavers_mut(&mut self) -> impl Iterator<Item = &mut Leaver> {
        self.0.values_mut().map(Departure::leaver_mut)
    }

    pub(crate) fn get(&self, instance: &InstanceId) -> Option<&Departure> {
        self.0.get(instance)
    }

    pub(crate) fn get_mut(&mut self, instance: &InstanceId) -> Option<&mut Departure> {
        self.0.get_mut(instance)
    }

    /// The one that a call which was made at `began` was for. The instance's next departure is not.
    pub(crate) fn called_for(&mut self, instance: &InstanceId, began: Timestamp) -> Option<&mut Departure> {
        self.get_mut(instance).filter(|departure| departure.leaver.journal.joined() <= began)
    }

    pub(crate) fn by_priority(&mut self) -> Vec<&mut Departure> {
        let mut all: Vec<_> = self.0.values_mut().collect();
        all.sort_by_key(|departure| departure.leaver.journal.priority());
        all
    }

    pub(crate) fn insert(&mut self, departure: Departure) {
        self.0.insert(departure.record().instance.clone(), departure);
    }

    pub(crate) fn remove_if(&mut self, goes: impl Fn(&Departure) -> bool) -> Vec<Departure> {
        self.0.extract_if(.., |_, departure| goes(departure)).map(|(_, departure)| departure).collect()
    }

    pub(crate) fn on_new_balancer(&mut self, id: &BalancerId) {
        for leaver in self.leavers_mut() {
            leaver.search.meet(id, leaver.journal.record());
        }
    }

    pub(crate) fn on_deleted_balancer(&mut self, id: &BalancerId, now: Timestamp) {
        for leaver in self.leavers_mut() {
            leaver.search.forget(id);
            leaver.memberships.on_deletion(id, &mut leaver.journal, now);
        }
    }

    pub(crate) fn on_delay(&mut self, id: &BalancerId, delay: u32) {
        for leaver in self.leavers_mut() {
            leaver.memberships.on_delay(id, delay, &mut leaver.journal);
        }
    }

    /// Whoever has waited longest for the table goes first. `closing`: there will be no later chance.
    pub(crate) fn stores(&mut self, closing: bool, cx: &Context<'_>) -> Vec<Action> {
        let gap = store_gap(self.all().map(|departure| departure.record().balancers.len()).sum());
        let in_flight = self.all().filter(|departure| departure.leaver.journal.saving().is_busy()).count();
        let mut queue: Vec<_> = self.0.values_mut().collect();
        queue.sort_by_key(|Departure { leaver, .. }| {
            (leaver.policy().urgency, leaver.journal.saving().fresh())
        });

        let mut stores = Vec::new();
        for departure in queue {
            if in_flight + stores.len() >= MOST_STORES {
                break;
            }
            if departure.leaver.journal.is_due_for_checkpoint(gap, cx.now) {
                let blockers = departure.blockers(cx);
                departure.leaver.journal.checkpoint(blockers, cx.now);
            }
            stores.extend(departure.leaver.journal.store(gap, closing, cx.now));
        }
        stores
    }

    /// Any read serves every departure.
    pub(crate) fn on_read(
        &mut self,
        balancer: &BalancerState,
        sightings: Vec<Sighting>,
        cx: &Context<'_>,
        timing: Timing,
    ) -> ShownToAll {
        let leaving = cx.inventory.balancers.leaving();

        let owners = self.owners(balancer, &sightings);
        let fails_open = fails_open(balancer, cx);
        let (mut cover, mut last_servers) = (Cover::default(), Vec::new());
        for (sighting, owner) in sightings.iter().zip(&owners) {
            let leaver = owner.as_ref().filter(|owner| leaving.contains_key(*owner));
            let zone = zone_of(sighting, cx);
            let unplaced = sighting.instance.is_some() && zone.is_none();
            let created =
                sighting.instance.as_ref().and_then(|instance| match cx.inventory.nodes.created(instance) {
                    // It has joined since the Nodes were listed.
                    None if unplaced => cx.inventory.nodes.listing().fresh(),
                    created => created,
                });
            let health = as_it_serves(sighting, fails_open);
            cover.add(Seen {
                health,
                starting: sighting.starting,
                zone,
                unplaced,
                created,
                is_leaving: leaver.is_some(),
            });
            if health == Health::Healthy {
                last_servers.extend(leaver);
            }
        }
        let last_servers = if cover.for_zone(None).stays() {
            Vec::new()
        } else {
            last_servers.into_iter().cloned().collect()
        };
        let mut unsettled = HashSet::new();
        let mut by_owner: HashMap<&InstanceId, Vec<(Target, Health)>> = HashMap::with_capacity(self.len());
        for (sighting, owner) in sightings.iter().zip(&owners) {
            if let Some(owner) = owner.as_ref().filter(|owner| self.0.contains_key(*owner)) {
                by_owner
                    .entry(owner)
                    .or_default()
                    .push((sighting.target.clone(), as_it_serves(sighting, fails_open)));
                if sighting.starting || sighting.shifted {
                    unsettled.insert(owner);
                }
            }
        }

        let (mut pending, mut controller_at_work) = (Vec::new(), false);
        for leaver in self.leavers_mut() {
            if !leaver.journal.is_working() || !leaver.search.counts(balancer, timing.began) {
                continue;
            }
            let instance = leaver.instance().clone();
            let mut healthy = cover.for_zone(cx.inventory.zone(&instance));
            healthy.is_own_starting = unsettled.contains(&instance);
            if !balancer.is_attached() {
                healthy = HealthyTargets::not_needed();
            }
            let targets = by_owner.remove(&instance).unwrap_or_default();
            let shown = observe::read(leaver, balancer, targets, healthy, cx, timing);
            controller_at_work |= shown.controller_at_work;
            if !shown.registered.is_empty() {
                pending.push((leaver.journal.priority(), Removal { instance, targets: shown.registered }));
            }
        }
        pending.sort_by_key(|(priority, _)| *priority);
        ShownToAll {
            pending: pending.into_iter().map(|(_, removal)| removal).collect(),
            last_servers,
            controller_at_work,
        }
    }

    /// The instance that each target is on, if the read says so or a departure has its address.
    fn owners(&self, balancer: &BalancerState, sightings: &[Sighting]) -> Vec<Option<InstanceId>> {
        let mut claimed: HashMap<IpNet, &InstanceId> = HashMap::new();
        if balancer.is_by_address() {
            for record in self.all().map(Departure::record) {
                claimed.extend(record.addresses.iter().map(|network| (*network, &record.instance)));
            }
        }
        let owner = |sighting: &Sighting| {
            let Some(address) = sighting.target.address else { return sighting.instance.clone() };
            let mut networks = std::iter::successors(Some(IpNet::from(address)), IpNet::supernet);
            networks
                .find_map(|network| claimed.get(&network).copied())
                .or_else(|| self.with_pod_at(address))
                .cloned()
        };
        sightings.iter().map(owner).collect()
    }

    /// A pod that has gone may have left its address to one on another leaving node.
    fn with_pod_at(&self, address: IpAddr) -> Option<&InstanceId> {
        let candidates = self.working().map(Departure::leaver).filter_map(|leaver| {
            let progress = leaver.ip_targets.owner(address, leaver.record())?;
            Some((progress == PodProgress::Gone, leaver.record().noticed(), leaver.instance()))
        });
        candidates.min().map(|(.., instance)| instance)
    }
}

/// Whether its unhealthy targets answer requests. Those of a `Local` Service or a host port have no pod behind them.
fn fails_open(balancer: &BalancerState, cx: &Context<'_>) -> bool {
    let services = cx.inventory.services.answer();
    let forwards = |port: &u16| services.on_node_port(*port).is_some_and(|service| service.forwards);
    let leads_somewhere = balancer.is_by_address()
        || !cx.inventory.nodes.has_cluster()
        || balancer.ports().iter().any(forwards);
    balancer.always_fails_open() && leads_somewhere
}

/// Healthy if it gets new requests, whatever its health checks say.
fn as_it_serves(sighting: &Sighting, fails_open: bool) -> Health {
    match sighting.health {
        Health::Healthy if sighting.shifted => Health::Registered,
        Health::Registered if fails_open && !sighting.starting && !sighting.shifted => Health::Healthy,
        health => health,
    }
}

fn zone_of<'a>(sighting: &'a Sighting, cx: &Context<'a>) -> Option<&'a str> {
    if let Some(zone) = sighting.instance.as_ref().and_then(|instance| cx.inventory.zone(instance)) {
        return Some(zone);
    }
    // An address from outside the VPC is in the zone `all`.
    sighting.target.placement.as_ref()?.zone.as_deref().filter(|zone| *zone != "all")
}

/// The least time between two stores of a record. A small board stores at once. A busy one lets a few seconds'
/// finds gather, and a huge one keeps to about 250 memberships a second.
fn store_gap(memberships: usize) -> SignedDuration {
    const HUGE: i64 = 50_000;
    let count = i64::try_from(memberships).unwrap_or(i64::MAX);
    let millis = count.saturating_mul(2).min(3000).max((count - HUGE).saturating_mul(4));
    SignedDuration::from_millis(millis)
}
