//! The instance's way out of the load balancers that it was found in.
//!
//! The memberships are in the record. This indexes them by what each waits for, so that a decision need not walk
//! them all: a large board has over a million. Every change to one goes through here.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Api, BalancerId, Health, Membership, Record, Role, Stage, Step, Target, USUAL_DELAY},
    node::Pod,
    routes::Entry,
    seconds,
};

use super::{Context, Journal, Pods, proof};
use crate::{
    inventory::BalancerState,
    recurring::Timing,
    rules::{cover::HealthyTargets, reach::CONTROLLER_QUIET},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Slot {
    Registered {
        last_healthy: bool,
    },
    Leaving {
        due: Timestamp,
    },
    Left {
        read: Timestamp,
    },
    /// Only the clock ends it.
    Timed,
}

#[derive(Debug, Default)]
pub(crate) struct Memberships {
    settle: SignedDuration,
    /// The first delay that we learned, which the other target groups are expected to have too. A read that shows
    /// the target gone ends the wait whatever the delay, so most are never asked for.
    expected_delay: Option<u32>,
    registered: BTreeSet<BalancerId>,
    last_healthy: BTreeSet<BalancerId>,
    by_address: BTreeSet<BalancerId>,
    /// By when each should be over.
    leaving: BTreeSet<(Timestamp, BalancerId)>,
    /// By the latest read.
    left: BTreeSet<(Timestamp, BalancerId)>,
    /// The end of the last wait among those that were left or deleted.
    last_due: Timestamp,
    /// When we last saw a target that someone else had taken out.
    taken_out: Option<Timestamp>,
    registered_by_id: bool,
    /// Those in which its targets have been failing their health checks since the first read, while others were healthy.
    passed_over: BTreeSet<BalancerId>,
}

impl Memberships {
    pub(crate) fn new(record: &Record, settle: SignedDuration) -> Self {
        let groups = record.balancers.iter().filter(|(id, _)| id.api() == Api::V2);
        let delays = groups.filter_map(|(_, membership)| membership.delay);
        let mut memberships = Self { settle, expected_delay: delays.min(), ..Self::default() };
        for (id, membership) in &record.balancers {
            memberships.index(id, None, membership);
        }
        memberships
    }

    pub(crate) fn registered(&self) -> &BTreeSet<BalancerId> {
        &self.registered
    }

    pub(crate) fn last_healthy(&self) -> &BTreeSet<BalancerId> {
        &self.last_healthy
    }

    pub(crate) fn by_address(&self) -> &BTreeSet<BalancerId> {
        &self.by_address
    }

    /// The soonest due first.
    pub(crate) fn leaving(
        &self,
    ) -> impl DoubleEndedIterator<Item = (Timestamp, &BalancerId)> + ExactSizeIterator + Clone {
        self.leaving.iter().map(|(due, id)| (*due, id))
    }

    pub(crate) fn expects_a_delay(&self) -> bool {
        self.expected_delay.is_some()
    }

    pub(crate) fn is_registered_by_id(&self) -> bool {
        self.registered_by_id
    }

    /// A generous guess at how long it takes to read all of its groups.
    pub(crate) fn lap(record: &Record) -> SignedDuration {
        seconds(u32::try_from(record.balancers.len()).unwrap_or(u32::MAX))
    }

    /// When the last wait ends.
    pub(crate) fn end(&self) -> Timestamp {
        self.leaving.last().map_or(self.last_due, |(due, _)| self.last_due.max(*due))
    }

    /// Those that it left long before the last. A target may have come back since, so each is read once more.
    pub(crate) fn left_long_ago(&self, record: &Record) -> impl Iterator<Item = &BalancerId> {
        let since = self.end() - Self::lap(record);
        self.left.iter().take_while(move |(read, _)| *read < since).map(|(_, id)| id)
    }

    /// Whether nothing is left to deregister. A departure that only labels, as it did at `labelled`, gives up on
    /// the targets that no controller is going to take out.
    pub(crate) fn are_out(&self, journal: &Journal, labelled: Option<Timestamp>) -> bool {
        let (Some(labelled), false) = (labelled, journal.policy().deregisters) else {
            // A hold would only wait for its cap.
            let record = journal.record();
            return self
                .registered
                .iter()
                .all(|id| record.is_hold_only() && record.balancers[id].keeps_returning());
        };
        let quiet_since = self.taken_out.map_or(labelled, |taken_out| taken_out.max(labelled));
        self.registered.iter().all(|id| journal.record().balancers[id].read >= quiet_since + CONTROLLER_QUIET)
    }

    /// When a read last showed one of its addresses registered.
    pub(crate) fn address_sighted(&self, record: &Record) -> Option<Timestamp> {
        self.by_address.intersection(&self.registered).map(|id| record.balancers[id].read).max()
    }

    /// Where that load balancer's requests enter the node.
    pub(crate) fn entries(id: &BalancerId, record: &Record, cx: &Context<'_>) -> Vec<Entry> {
        let balancer = cx.inventory.balancers.get(id);
        let ports = balancer.map_or(&[][..], BalancerState::ports);
        let targets = record.balancers.get(id).map_or(&[][..], |membership| &membership.targets);
        if targets.is_empty() && !ports.is_empty() && !balancer.is_some_and(BalancerState::is_by_address) {
            // A target that was first seen draining is not listed.
            return Entry::of(&Target::default(), ports);
        }
        targets.iter().flat_map(|target| Entry::of(target, ports)).collect()
    }

    /// Those that have this very pod as a target.
    pub(crate) fn of_pod(&self, pod: &Pod, record: &Record, cx: &Context<'_>) -> Vec<BalancerId> {
        let has = |id: &&BalancerId| Self::entries(id, record, cx).iter().any(|entry| entry.is(pod));
        self.by_address.iter().filter(has).cloned().collect()
    }

    /// A controller registers a pod again for as long as it lives, so such a pod must stop first.
    pub(crate) fn pick_pods(&self, pods: &mut Pods, journal: &mut Journal, cx: &Context<'_>) {
        for id in self.by_address.intersection(&self.registered) {
            if journal.record().balancers[id].removals > 0 {
                let entries = Self::entries(id, journal.record(), cx);
                pods.go_first(id, journal, |pod| entries.iter().any(|entry| entry.is(pod)));
            }
        }
    }

    /// Whether every wait that has begun is over.
    pub(crate) fn has_waited(&self, record: &Record, now: Timestamp) -> bool {
        self.leaving.is_empty() && self.left_long_ago(record).next().is_none() && now >= self.last_due
    }

    /// Where requests already pass it over, it waits only for the lag. `may_serve`: its target there is about to be healthy.
    pub(super) fn shorten_waits(&mut self, may_serve: impl Fn(&BalancerId) -> bool, journal: &mut Journal) {
        for id in std::mem::take(&mut self.passed_over) {
            let Some(membership) = journal.record().balancers.get(&id) else { continue };
            if !may_serve(&id) {
                let lag = journal.lags().lag(membership).as_secs().try_into().unwrap_or(u32::MAX);
                self.update(&id, journal, |membership| {
                    membership.short_tail = membership.short_tail.or(Some(lag))
                });
            }
        }
    }

    /// Whether a read showed a target of its registered there, and not as one that took no request.
    pub(crate) fn was_serving(&self, id: &BalancerId, record: &Record) -> bool {
        record.balancers[id].role == Role::Serving
    }

    fn slot(&self, id: &BalancerId, membership: &Membership) -> Slot {
        let Some(due) = membership.due(self.settle) else {
            return Slot::Registered { last_healthy: membership.last_healthy };
        };
        match (membership.stage, self.expected_delay) {
            (Stage::Deleted, _) => Slot::Timed,
            _ if membership.short_tail.is_some() => Slot::Timed,
            _ if membership.is_over(self.settle, Timestamp::MIN) => Slot::Left { read: membership.read },
            (Stage::Draining, Some(delay)) if membership.delay.is_none() && id.api() == Api::V2 => {
                Slot::Leaving {
                    due: membership.since
                        + seconds(delay.min(USUAL_DELAY)).max(membership.settle(self.settle)),
                }
            }
            _ => Slot::Leaving { due },
        }
    }

    fn index(&mut self, id: &BalancerId, before: Option<Slot>, membership: &Membership) {
        let after = self.slot(id, membership);
        if membership.is_by_address() {
            self.by_address.insert(id.clone());
        } else {
            self.registered_by_id |= !membership.targets.is_empty();
        }
        if matches!(after, Slot::Left { .. } | Slot::Timed) {
            self.last_due = membership.due(self.settle).map_or(self.last_due, |due| due.max(self.last_due));
        }
        if before == Some(after) {
            return;
        }
        match before {
            Some(Slot::Registered { .. }) => {
                self.registered.remove(id);
                self.last_healthy.remove(id);
            }
            Some(Slot::Leaving { due }) => {
                self.leaving.remove(&(due, id.clone()));
            }
            Some(Slot::Left { read }) => {
                self.left.remove(&(read, id.clone()));
            }
            Some(Slot::Timed) | None => {}
        }
        match after {
            Slot::Registered { last_healthy } => {
                self.registered.insert(id.clone());
                if last_healthy {
                    self.last_healthy.insert(id.clone());
                }
            }
            Slot::Leaving { due } => {
                self.leaving.insert((due, id.clone()));
            }
            Slot::Left { read } => {
                self.left.insert((read, id.clone()));
            }
            Slot::Timed => {}
        }
    }

    fn update<T>(
        &mut self,
        id: &BalancerId,
        journal: &mut Journal,
        change: impl FnOnce(&mut Membership) -> T,
    ) -> Option<T> {
        let membership = journal.membership(id)?;
        let before = self.slot(id, membership);
        let answer = change(membership);
        self.index(id, Some(before), membership);
        Some(answer)
    }

    fn add(&mut self, balancer: &BalancerState, journal: &mut Journal, now: Timestamp) {
        let (id, mut new) = (balancer.id(), Membership::new(balancer.settles(), None, now));
        if !balancer.is_attached() {
            new.role = Role::Idle;
            new.short_tail = Some(0);
        }
        self.index(id, None, &new);
        journal.add_membership(id.clone(), new);
        if let Some(delay) = balancer.delay() {
            self.on_delay(id, delay, journal);
        }
    }

    /// A controller took it out before our first read, perhaps just now.
    pub(super) fn on_vacancy(
        &mut self,
        balancer: &BalancerState,
        healthy: HealthyTargets,
        journal: &mut Journal,
        now: Timestamp,
    ) {
        if journal.record().balancers.contains_key(balancer.id()) {
            return;
        }
        self.add(balancer, journal, now);
        let established = healthy.established_by(journal.record().taken_out_at());
        self.update(balancer.id(), journal, |membership| {
            membership.enter(Stage::Draining, now);
            membership.cover.before = established;
            membership.cover.on_closed(healthy.beside(0), false);
        });
        self.taken_out = Some(now);
    }

    /// Takes in the instance's targets from a read. Says whether someone else has just taken them out.
    pub(super) fn on_read(
        &mut self,
        balancer: &BalancerState,
        targets: &[(Target, Health)],
        healthy: HealthyTargets,
        journal: &mut Journal,
        timing: Timing,
    ) -> bool {
        let id = balancer.id();
        let count = |wanted| targets.iter().filter(|(_, health)| *health == wanted).count();
        let own_healthy = count(Health::Healthy);
        if !journal.record().balancers.contains_key(id) {
            if targets.is_empty() {
                return false;
            }
            if healthy.stays() && !healthy.is_own_starting && count(Health::Registered) == targets.len() {
                self.passed_over.insert(id.clone());
            }
            self.add(balancer, journal, timing.now);
            if journal.record().by_hand().is_some() {
                self.update(id, journal, |membership| {
                    membership.healthy_at_first = healthy.all.count().try_into().ok()
                });
            }
        }
        if own_healthy > 0 {
            self.passed_over.remove(id);
        }
        let taken_out_at = journal.record().taken_out_at();
        let was_registered = journal.record().balancers[id].stage == Stage::Registered;
        let has_new_targets = self.update(id, journal, |membership| {
            let looked = membership.read;
            let has_new_targets = membership.sighted(targets, healthy.stays(), timing.began, timing.now);
            if !was_registered && membership.stage == Stage::Registered {
                membership.cover.on_closed_unseen();
            }
            if balancer.is_attached() {
                note_cover(membership, own_healthy, healthy, looked, taken_out_at, timing.now);
            }
            has_new_targets
        });
        if has_new_targets == Some(true) {
            let version = journal.store_soon();
            self.update(id, journal, |membership| membership.stored_by = version);
        }
        let is_taken_out = was_registered && journal.record().balancers[id].stage != Stage::Registered;
        if is_taken_out {
            self.taken_out = Some(timing.now);
        }
        is_taken_out
    }

    pub(crate) fn on_removal(&mut self, id: &BalancerId, journal: &mut Journal, now: Timestamp) {
        if journal.record().balancers.contains_key(id) {
            self.update(id, journal, |membership| membership.removed(now));
            journal.reach(Step::Deregistered, now);
        }
    }

    pub(crate) fn on_delay(&mut self, id: &BalancerId, delay: u32, journal: &mut Journal) {
        if !journal.record().balancers.contains_key(id) {
            return;
        }
        self.update(id, journal, |membership| membership.delay = Some(delay));
        if id.api() == Api::V2 && self.expected_delay.is_none() {
            *self = Self {
                taken_out: self.taken_out,
                passed_over: std::mem::take(&mut self.passed_over),
                ..Self::new(journal.record(), self.settle)
            };
        }
    }

    pub(crate) fn on_deletion(&mut self, id: &BalancerId, journal: &mut Journal, now: Timestamp) {
        // A Classic ELB can be made again under the same name.
        journal.keep_absences(|fingerprint| *fingerprint != id.fingerprint());
        self.update(id, journal, |membership| membership.enter(Stage::Deleted, now));
    }

    /// Removals that a controller undid for a reason that is now gone do not count against the next.
    pub(crate) fn reset_removals(picks: impl Fn(&BalancerId, &Membership) -> bool, journal: &mut Journal) {
        let picked = journal
            .record()
            .balancers
            .iter()
            .filter(|(id, membership)| membership.removals > 0 && picks(id, membership));
        for id in Vec::from_iter(picked.map(|(id, _)| id.clone())) {
            if let Some(membership) = journal.membership(&id) {
                membership.removals = 0;
            }
        }
    }
}

/// Notes whether the load balancer relied on the instance, and what else serves it. `looked`: the read before.
fn note_cover(
    membership: &mut Membership,
    own_healthy: usize,
    healthy: HealthyTargets,
    looked: Timestamp,
    taken_out_at: Timestamp,
    now: Timestamp,
) {
    let is_registered = membership.stage == Stage::Registered;
    if own_healthy > 0 {
        membership.role = Role::Serving;
        membership.short_tail = None;
    } else if is_registered && membership.role == Role::Unknown {
        membership.role = Role::Idle;
    }
    let look = healthy.beside(own_healthy);
    let is_lagging = own_healthy > 0 && !is_registered;
    if is_lagging {
        return;
    }
    if is_registered && (own_healthy > 0 || membership.role != Role::Serving) {
        return membership.cover.on_open(look);
    }
    if membership.cover.after.is_some() {
        return;
    }
    let was_seen_open = membership.cover.before.is_some();
    let open_until = if membership.ours { membership.since } else { looked };
    let is_recent = membership.ours || now <= looked + proof::FRESH_FOR;
    proof::close(
        &mut membership.cover,
        look,
        (was_seen_open && is_recent).then_some(looked),
        was_seen_open.then_some(open_until),
        now,
    );
    if membership.cover.before.is_none() {
        membership.cover.before = healthy.established_by(taken_out_at);
    }
}
