//! All the departures on a board, and what concerns them together.

use std::collections::{BTreeMap, HashMap};

use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{BalancerId, Health, PodProgress, Removal, Sighting, Target},
    ids::InstanceId,
};

use super::{Context, Demand, Departure};
use crate::{
    action::Action,
    inventory::BalancerState,
    recurring::Timing,
    rules::cover::{Cover, Place, Seen},
};

/// Each store in flight holds a copy of its record.
const MOST_STORES: usize = 25;

#[derive(Debug, Default)]
pub(crate) struct Roster(BTreeMap<InstanceId, Departure>);

impl Roster {
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Departure> + Clone {
        self.0.values()
    }

    pub(crate) fn get(&self, instance: &InstanceId) -> Option<&Departure> {
        self.0.get(instance)
    }

    /// The one that a call which was made at `began` was for. The instance's next departure is not.
    pub(crate) fn called_for(&mut self, instance: &InstanceId, began: Timestamp) -> Option<&mut Departure> {
        self.0.get_mut(instance).filter(|it| it.journal.joined() <= began)
    }

    pub(crate) fn in_turn(&mut self) -> Vec<&mut Departure> {
        let mut all: Vec<_> = self.0.values_mut().collect();
        all.sort_by_key(|it| it.journal.turn());
        all
    }

    pub(crate) fn insert(&mut self, departure: Departure) -> &mut Departure {
        let instance = departure.journal.instance().clone();
        self.0.entry(instance).insert_entry(departure).into_mut()
    }

    pub(crate) fn remove_if(&mut self, goes: impl Fn(&Departure) -> bool) -> Vec<Departure> {
        self.0.extract_if(.., |_, it| goes(it)).map(|(_, departure)| departure).collect()
    }

    pub(crate) fn on_new_balancer(&mut self, id: &BalancerId) {
        self.0.values_mut().for_each(|it| it.search.meet(id, it.journal.record()));
    }

    pub(crate) fn on_deleted_balancer(&mut self, id: &BalancerId, now: Timestamp) {
        for it in self.0.values_mut() {
            it.search.forget(id);
            it.memberships.on_deletion(id, &mut it.journal, now);
        }
    }

    pub(crate) fn on_delay(&mut self, id: &BalancerId, delay: u32) {
        self.0.values_mut().for_each(|it| it.memberships.on_delay(id, delay, &mut it.journal));
    }

    /// Whoever has waited longest for the table goes first. `closing`: there will be no later chance.
    pub(crate) fn stores(&mut self, closing: bool, cx: &Context<'_>) -> Vec<Action> {
        let gap = store_gap(self.all().map(|it| it.journal.record().balancers.len()).sum());
        let room = MOST_STORES.saturating_sub(self.all().filter(|it| it.journal.saving().is_busy()).count());
        let mut queue: Vec<_> = self.0.values_mut().collect();
        queue.sort_by_key(|it| (it.journal.policy().urgency, it.journal.saving().fresh()));
        let store = |it: &mut Departure| {
            if it.journal.pass_checkpoint(gap, cx.now) {
                it.journal.note_blockers(Demand::of(it, cx).blockers());
            }
            it.journal.store(gap, closing, cx.now)
        };
        queue.into_iter().filter_map(store).take(room).collect()
    }

    /// Any read serves every departure. Gives what it leaves to deregister, the most pressing first, and whether
    /// it shows a controller at work.
    pub(crate) fn on_read(
        &mut self,
        known: &BalancerState,
        sightings: Vec<Sighting>,
        cx: &Context<'_>,
        timing: Timing,
    ) -> (Vec<Removal>, bool) {
        let leaving = cx.inventory.balancers.leaving();
        let mut claimed: HashMap<IpNet, InstanceId> = HashMap::new();
        for record in self.all().map(|it| it.journal.record()).filter(|_| known.is_by_address()) {
            claimed.extend(record.addresses.iter().map(|network| (*network, record.instance.clone())));
        }
        // Only one that has yet to begin leaving can wait for an earlier one.
        let mut order = Vec::from_iter(self.all().filter(|it| it.journal.is_working()));
        order.sort_by_key(|it| (it.journal.record().noticed(), it.journal.instance()));
        let can_wait = |it: &Departure| {
            !it.journal.policy().is_urgent() && !it.has_resolved_to_label() && !it.node.is_taken_out()
        };
        let places = HashMap::<_, _>::from_iter(
            order
                .iter()
                .enumerate()
                .map(|(place, it)| (it.journal.instance().clone(), (place, can_wait(it)))),
        );
        // A pod that has gone may have left its address to one on another leaving node.
        let has_pod_at = |address| {
            let owners =
                order.iter().filter_map(|it| Some((it.targets.owner(address, it.journal.record())?, it)));
            owners
                .min_by_key(|(pod, _)| *pod == PodProgress::Gone)
                .map(|(_, it)| it.journal.instance().clone())
        };

        let zones = Vec::from_iter(sightings.iter().map(|it| it.target.placement.as_ref()?.zone.clone()));
        let mut cover = Cover::default();
        let mut theirs: HashMap<InstanceId, Vec<(Target, Health)>> = HashMap::with_capacity(self.len());
        for (index, Sighting { instance, target, health, starting, .. }) in sightings.into_iter().enumerate()
        {
            let mut networks = std::iter::successors(target.address.map(IpNet::from), IpNet::supernet);
            let zone = instance.as_ref().and_then(|it| cx.inventory.zone(it));
            // An address from outside the VPC is in the zone `all`.
            let zone = zone.or(zones[index].as_deref().filter(|it| *it != "all"));
            let unplaced = instance.is_some() && zone.is_none();
            let owner = instance.or_else(|| networks.find_map(|network| claimed.get(&network).cloned()));
            let owner = owner.or_else(|| has_pod_at(target.address?));
            let on_board = |it| places.get(it).filter(|(_, can_wait)| *can_wait).map(|(place, _)| *place);
            let place = owner
                .as_ref()
                .and_then(|it| Some(Place { by_hand: *leaving.get(it)?, on_board: on_board(it) }));
            cover.add(Seen { health, starting, zone, unplaced, leaving: place });
            if let Some(owner) = owner {
                theirs.entry(owner).or_default().push((target, health));
            }
        }

        let (mut pending, mut controller_at_work) = (Vec::new(), false);
        for it in
            self.0.values_mut().filter(|it| it.journal.is_working() && it.search.counts(known, timing.began))
        {
            let instance = it.journal.instance().clone();
            let by_hand = leaving.get(&instance).copied().flatten();
            let outlook = cover.outlook(by_hand, places[&instance].0, cx.inventory.zone(&instance));
            let (targets, taken_out) =
                it.on_read(known, theirs.remove(&instance).unwrap_or_default(), outlook, cx, timing);
            controller_at_work |= taken_out;
            pending.extend((!targets.is_empty()).then(|| (it.journal.turn(), Removal { instance, targets })));
        }
        pending.sort_by_key(|(turn, _)| *turn);
        (pending.into_iter().map(|(_, removal)| removal).collect(), controller_at_work)
    }
}

/// The least time between two stores of a record. A small board stores at once. A busy one lets a few seconds'
/// finds gather, and a huge one keeps to about 250 memberships a second.
fn store_gap(memberships: usize) -> SignedDuration {
    const HUGE: i64 = 50_000;
    let count = i64::try_from(memberships).unwrap_or(i64::MAX);
    let millis = count.saturating_mul(2).min(3000).max((count - HUGE).saturating_mul(4));
    SignedDuration::from_millis(millis)
}
