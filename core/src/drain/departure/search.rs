//! Looking for the instance in every load balancer.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::{Context, Journal};
use crate::drain::{
    inventory::{Balancers, Known},
    model::{Api, BalancerId, Blocker, Failure, Record, Recurring, Stage, TargetType},
    rules::{
        deadline::Timetable,
        label::{self, Unread},
    },
};

#[derive(Debug)]
pub(crate) struct Search {
    /// When this invocation took the departure on. Earlier reads say nothing of it.
    joined: Timestamp,
    /// Another invocation may have worked on it, and deregistered what it had no time to store.
    inherited: bool,
    unread: BTreeSet<BalancerId>,
    /// The instance's addresses, once they are known, and since when an `ip` group's read counts.
    addresses_since: Option<Timestamp>,
    /// Since when no known load balancer has held it back.
    clear_since: Option<Timestamp>,
}

impl Search {
    pub fn new(joined: Timestamp, inherited: bool) -> Self {
        Self { joined, inherited, unread: BTreeSet::new(), addresses_since: None, clear_since: None }
    }

    pub fn joined(&self) -> Timestamp {
        self.joined
    }

    pub fn unread(&self) -> &BTreeSet<BalancerId> {
        &self.unread
    }

    /// A listing must be at least this fresh: from after the notice, and in the end from after the last wait.
    pub fn listing_needed(&self) -> Timestamp {
        self.clear_since.unwrap_or(self.joined)
    }

    /// Queues a load balancer for reading, unless the record shows that it has been read.
    pub fn meet(&mut self, id: &BalancerId, record: &Record) {
        let read = match record.balancers.get(id) {
            Some(membership) => membership.stage != Stage::Deleted,
            None => record.absent_from.contains(&id.fingerprint()),
        };
        if !read {
            self.unread.insert(id.clone());
        }
    }

    pub fn read_again(&mut self, id: &BalancerId) {
        self.unread.insert(id.clone());
    }

    pub fn forget(&mut self, id: &BalancerId) {
        self.unread.remove(id);
    }

    pub fn knows_addresses(&self) -> bool {
        self.addresses_since.is_some()
    }

    /// What `ip` groups hold of it has changed, so reads that are under way are of no use.
    pub fn outdate_addresses(&mut self, now: Timestamp) {
        self.addresses_since = Some(now);
    }

    /// It has an address that the `ip` groups were not searched for.
    pub fn search_addresses_again(&mut self, journal: &mut Journal, balancers: &Balancers, now: Timestamp) {
        self.addresses_since = self.addresses_since.map(|_| now);
        self.unread.extend(balancers.all().filter(|it| it.is_by_address()).map(|it| it.id().clone()));
        // Groups that are yet to be listed were searched for the old addresses too.
        let by_id = balancers.all().filter(|it| it.targets() == Some(TargetType::Instance));
        let by_id: BTreeSet<u64> = by_id.map(|it| it.id().fingerprint()).collect();
        journal.edit().absent_from.retain(|fingerprint| by_id.contains(fingerprint));
    }

    pub fn can_read(&self, it: &Known) -> bool {
        !it.is_by_address() || self.knows_addresses()
    }

    pub fn counts(&self, it: &Known, began: Timestamp) -> bool {
        began >= self.joined
            && (!it.is_by_address() || self.addresses_since.is_some_and(|since| began >= since))
    }

    /// `labelled`: our label went on first, so a controller may have taken the instance out.
    pub fn take_read(&mut self, it: &Known, labelled: bool, journal: &mut Journal, now: Timestamp) {
        let id = it.id();
        if !self.unread.remove(id) || journal.record().balancers.contains_key(id) {
            return;
        }
        let first_read = journal.edit().absent_from.insert(id.fingerprint());
        let unseen = first_read && it.settles() && (labelled || (self.inherited && journal.policy().doomed));
        if unseen && journal.policy().is_urgent() {
            journal.warn_of_one(format!(
                "it may have left {id} unseen, and there was no time for that to settle"
            ));
        } else if unseen {
            journal.edit().blind_since = Some(now);
        }
    }

    fn unanswered<'a>(&'a self, balancers: &'a Balancers) -> impl Iterator<Item = &'a Recurring> {
        Api::BOTH.into_iter().map(|api| balancers.listing(api)).filter(|listing| !listing.since(self.joined))
    }

    /// The call that keeps a load balancer from being searched.
    fn obstacle<'a>(&self, it: &'a Known, cx: &Context<'a>) -> &'a Recurring {
        match &cx.inventory.addresses {
            _ if self.can_read(it) => it.read(),
            addresses if addresses.failure().is_some() => addresses,
            _ => cx.inventory.instances.call(),
        }
    }

    /// A load balancer that cannot be read still blocks the outcome, but not the others.
    pub fn has_tried_all(&self, cx: &Context<'_>) -> bool {
        let balancers = &cx.inventory.balancers;
        let unread = self.unread.iter().filter_map(|id| balancers.get(id)).map(|it| self.obstacle(it, cx));
        self.unanswered(balancers).chain(unread).all(|call| call.failure().is_some())
    }

    pub fn has_read_all_that_it_can(&self, balancers: &Balancers) -> bool {
        let is_done = |it: &Known| !self.can_read(it) || it.read().failure().is_some();
        balancers.is_listed_since(self.joined)
            && self.unread.iter().filter_map(|id| balancers.get(id)).all(is_done)
    }

    pub fn is_complete(&self, balancers: &Balancers) -> bool {
        self.unread.is_empty() && balancers.is_listed_since(self.joined)
    }

    pub fn holds_label_back(&self, times: &Timetable, cx: &Context<'_>) -> bool {
        let balancers = &cx.inventory.balancers;
        let facts = |call: &Recurring, vouched| Unread {
            vouched,
            failing_since: call.failing_since().map(|since| since.max(self.joined)),
        };
        let groups = self.unread.iter().filter_map(|id| balancers.get(id));
        let groups = groups.filter(|it| balancers.is_within_labels_reach(it, self.joined));
        (self.unanswered(balancers).map(|listing| facts(listing, false)))
            .chain(groups.map(|it| facts(it.read(), balancers.vouches_for(it, cx.now))))
            .any(|unread| label::is_waited_for(unread, times, cx.now))
    }

    fn settling_until(record: &Record, cx: &Context<'_>) -> Option<Timestamp> {
        let until = record.blind_since? + cx.settings.nlb_settle;
        (cx.now < until && cx.inventory.balancers.any_settles()).then_some(until)
    }

    /// Since when it has been out of every load balancer, once a listing from after that shows no new one.
    /// `exited`: it has left those that it was found in.
    pub fn confirm(&mut self, exited: bool, record: &Record, cx: &Context<'_>) -> Option<Timestamp> {
        let balancers = &cx.inventory.balancers;
        let clear = exited && self.is_complete(balancers) && Self::settling_until(record, cx).is_none();
        self.clear_since = clear.then(|| self.clear_since.unwrap_or(cx.now));
        self.clear_since.filter(|since| balancers.is_listed_since(*since))
    }

    pub fn blockers<'a>(&'a self, record: &Record, cx: &'a Context<'a>) -> impl Iterator<Item = Blocker<'a>> {
        let balancers = &cx.inventory.balancers;
        let unlisted =
            Api::BOTH.into_iter().filter(|api| !balancers.listing(*api).since(self.listing_needed()));
        let failure = |id| -> Option<&'a Failure> { self.obstacle(balancers.get(id)?, cx).failure() };
        (unlisted.map(|api| Blocker::Unlisted { api, failure: balancers.listing(api).failure() }))
            .chain(Self::settling_until(record, cx).map(Blocker::Settling))
            .chain(
                self.unread
                    .iter()
                    .map(move |balancer| Blocker::Unread { balancer, failure: failure(balancer) }),
            )
    }
}
