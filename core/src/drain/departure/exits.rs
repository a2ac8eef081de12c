//! The instance's way out of the load balancers that it was found in.
//!
//! The memberships are in the record. This indexes them by what each waits for, so that a decision need not walk
//! them all: a large board has over a million. Every change to one goes through here.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};

use super::Journal;
use crate::{
    drain::{
        inventory::Known,
        model::{Api, BalancerId, Health, Membership, Record, Stage, Step, Target, Timing, USUAL_DELAY},
        rules::deregister,
    },
    seconds,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Slot {
    Registered { last_healthy: bool },
    Leaving { due: Timestamp },
    Left { read: Timestamp },
    Deleted,
}

#[derive(Debug, Default)]
pub(crate) struct Exits {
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
}

impl Exits {
    pub fn new(record: &Record, settle: SignedDuration) -> Self {
        let delays =
            record.balancers.iter().filter(|(id, _)| id.api() == Api::V2).filter_map(|(_, it)| it.delay);
        let mut exits = Self { settle, expected_delay: delays.min(), ..Self::default() };
        record.balancers.iter().for_each(|(id, membership)| exits.index(id, None, membership));
        exits
    }

    pub fn registered(&self) -> &BTreeSet<BalancerId> {
        &self.registered
    }

    pub fn last_healthy(&self) -> &BTreeSet<BalancerId> {
        &self.last_healthy
    }

    pub fn by_address(&self) -> &BTreeSet<BalancerId> {
        &self.by_address
    }

    /// The soonest due first.
    pub fn leaving(&self) -> impl DoubleEndedIterator<Item = (Timestamp, &BalancerId)> + Clone {
        self.leaving.iter().map(|(due, id)| (*due, id))
    }

    pub fn expects_a_delay(&self) -> bool {
        self.expected_delay.is_some()
    }

    pub fn is_registered_by_id(&self) -> bool {
        self.registered_by_id
    }

    /// A generous guess at how long it takes to read all of its groups.
    pub fn lap(record: &Record) -> SignedDuration {
        seconds(u32::try_from(record.balancers.len()).unwrap_or(u32::MAX))
    }

    /// When the last wait ends.
    pub fn end(&self) -> Timestamp {
        self.leaving.last().map_or(self.last_due, |(due, _)| self.last_due.max(*due))
    }

    /// Those that it left long before the last. A target may have come back since, so each is read once more.
    pub fn left_long_ago(&self, record: &Record) -> impl Iterator<Item = &BalancerId> {
        let since = self.end() - Self::lap(record);
        self.left.iter().take_while(move |(read, _)| *read < since).map(|(_, id)| id)
    }

    /// For a departure that only labels: whether no controller is going to take the remaining targets out.
    pub fn is_abandoned(&self, record: &Record, labelled: Timestamp) -> bool {
        let quiet_since = self.taken_out.map_or(labelled, |at| at.max(labelled));
        self.registered.iter().all(|id| deregister::is_abandoned(&record.balancers[id], quiet_since))
    }

    /// Whether every wait that has begun is over.
    pub fn has_waited(&self, record: &Record, now: Timestamp) -> bool {
        self.leaving.is_empty() && now >= self.last_due && self.left_long_ago(record).next().is_none()
    }

    fn slot(&self, id: &BalancerId, it: &Membership) -> Slot {
        let Some(due) = it.due(self.settle) else {
            return Slot::Registered { last_healthy: it.last_healthy };
        };
        match (it.stage, self.expected_delay) {
            (Stage::Deleted, _) => Slot::Deleted,
            _ if it.is_over(self.settle, Timestamp::MIN) => Slot::Left { read: it.read },
            (Stage::Draining, Some(delay)) if it.delay.is_none() && id.api() == Api::V2 => {
                Slot::Leaving { due: it.since + seconds(delay.min(USUAL_DELAY)).max(it.settle(self.settle)) }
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
        if matches!(after, Slot::Left { .. } | Slot::Deleted) {
            self.last_due = membership.due(self.settle).map_or(self.last_due, |due| due.max(self.last_due));
        }
        if before == Some(after) {
            return;
        }
        match before {
            Some(Slot::Registered { .. }) => _ = (self.registered.remove(id), self.last_healthy.remove(id)),
            Some(Slot::Leaving { due }) => _ = self.leaving.remove(&(due, id.clone())),
            Some(Slot::Left { read }) => _ = self.left.remove(&(read, id.clone())),
            Some(Slot::Deleted) | None => {}
        }
        match after {
            Slot::Registered { last_healthy } => {
                self.registered.insert(id.clone());
                self.last_healthy.extend(last_healthy.then(|| id.clone()));
            }
            Slot::Leaving { due } => _ = self.leaving.insert((due, id.clone())),
            Slot::Left { read } => _ = self.left.insert((read, id.clone())),
            Slot::Deleted => {}
        }
    }

    fn update<T>(
        &mut self,
        id: &BalancerId,
        journal: &mut Journal,
        change: impl FnOnce(&mut Membership) -> T,
    ) -> Option<T> {
        let membership = journal.edit().balancers.get_mut(id)?;
        let before = self.slot(id, membership);
        let answer = change(membership);
        self.index(id, Some(before), membership);
        Some(answer)
    }

    /// Takes in the instance's targets from a read. Says whether someone else has just taken them out.
    pub fn take_read(
        &mut self,
        known: &Known,
        targets: &[(Target, Health)],
        covered: bool,
        journal: &mut Journal,
        Timing { began, now, .. }: Timing,
    ) -> bool {
        let id = known.id();
        if !journal.record().balancers.contains_key(id) {
            if targets.is_empty() {
                return false;
            }
            let new = Membership::new(known.settles(), None, now);
            self.index(id, None, &new);
            journal.edit().balancers.insert(id.clone(), new);
            known.delay().into_iter().for_each(|delay| self.take_delay(id, delay, journal));
        }
        let read = |it: &mut Membership| (it.stage, it.sighted(targets, covered, began, now), it.stage);
        let Some((before, has_new_targets, after)) = self.update(id, journal, read) else { return false };
        if has_new_targets {
            let version = journal.store_soon();
            self.update(id, journal, |it| it.stored_by = version);
        }
        if before == Stage::Gone && after != Stage::Gone && journal.record().reached(Step::Evicting) {
            journal
                .warn_of_one(format!("it was registered with {id} again after its pods had begun to stop"));
        }
        let taken_out = before == Stage::Registered && after != Stage::Registered;
        self.taken_out = self.taken_out.max(taken_out.then_some(now));
        taken_out
    }

    pub fn take_removal(&mut self, id: &BalancerId, journal: &mut Journal, now: Timestamp) {
        if self.update(id, journal, |it| it.removed(now)).is_some() {
            journal.reach(Step::Deregistered, now);
        }
    }

    pub fn take_delay(&mut self, id: &BalancerId, delay: u32, journal: &mut Journal) {
        if self.update(id, journal, |it| it.delay = Some(delay)).is_none() {
            return;
        }
        if id.api() == Api::Classic && delay == 0 {
            journal.warn_of_one(format!(
                "the Classic ELB {id} has connection draining off, so it cuts requests"
            ));
        } else if id.api() == Api::V2 && self.expected_delay.is_none() {
            *self = Self { taken_out: self.taken_out, ..Self::new(journal.record(), self.settle) };
        }
    }

    pub fn take_deletion(&mut self, id: &BalancerId, journal: &mut Journal, now: Timestamp) {
        // A Classic ELB can be made again under the same name.
        journal.edit().absent_from.remove(&id.fingerprint());
        self.update(id, journal, |it| it.enter(Stage::Deleted, now));
    }

    /// Removals that a controller undid for a reason that is now gone do not count against the next.
    pub fn forgive(&mut self, id: &BalancerId, journal: &mut Journal) {
        self.update(id, journal, |it| it.removals = 0);
    }
}
