//! Looking for the instance in every load balancer.

use std::collections::BTreeSet;

use jiff::Timestamp;
use offramp_model::drain::{Api, BalancerId, Record, Stage, Step, TargetType, Warning};

use crate::{
    action::Failure,
    blocker::Blocker,
    departure::{Context, Journal},
    inventory::{BalancerState, Balancers},
    recurring::Recurring,
    rules::{deadline::Timetable, label},
};

#[derive(Debug)]
pub(crate) struct Search {
    joined: Timestamp,
    /// Another invocation may have worked on it, and deregistered what it had no time to store.
    inherited: bool,
    unread: BTreeSet<BalancerId>,
    /// The instance's addresses, once they are known, and since when an `ip` group's read counts.
    addresses_since: Option<Timestamp>,
    /// A spot departure waits for no read. After a failed call or invocation, one may come after its target has gone.
    was_hindered: bool,
}

impl Search {
    /// `stored`: the record comes from the table.
    pub(crate) fn new(record: &Record, inherited: bool, stored: bool, cx: &Context<'_>) -> Self {
        let (balancers, joined) = (&cx.inventory.balancers, cx.now);
        let was_hindered = stored && record.notices[0].reclaim_at().is_some();
        let mut search =
            Self { joined, inherited, unread: BTreeSet::new(), addresses_since: None, was_hindered };
        balancers.all().for_each(|it| search.meet(it.id(), record));
        if record.is_hold_only() || !stored {
            // These are what a hold or a drain by hand found, perhaps long ago.
            search.unread.extend(record.balancers.keys().filter(|id| balancers.get(id).is_some()).cloned());
        }
        search
    }

    /// The steps that follow do not wait for this one: each asks it for as much as it needs.
    pub(crate) fn advance(&mut self, journal: &mut Journal, cx: &Context<'_>) {
        self.was_hindered |=
            journal.policy().is_urgent() && self.obstacles(cx).any(|it| it.failure().is_some());
        if !journal.record().reached(Step::Found) && self.has_tried_all(cx) {
            journal.reach(Step::Found, cx.now);
        }
    }

    pub(crate) fn unread(&self) -> &BTreeSet<BalancerId> {
        &self.unread
    }

    /// Queues a load balancer for reading, unless the record shows that it has been read.
    pub(crate) fn meet(&mut self, id: &BalancerId, record: &Record) {
        let read = match record.balancers.get(id) {
            Some(membership) => membership.stage != Stage::Deleted,
            None => record.absent_from.contains(&id.fingerprint()),
        };
        if !read {
            self.unread.insert(id.clone());
        }
    }

    pub(crate) fn read_again(&mut self, id: &BalancerId) {
        self.unread.insert(id.clone());
    }

    pub(crate) fn forget(&mut self, id: &BalancerId) {
        self.unread.remove(id);
    }

    pub(crate) fn knows_addresses(&self) -> bool {
        self.addresses_since.is_some()
    }

    /// What `ip` groups hold of it has changed, so reads that are under way are of no use.
    pub(crate) fn outdate_addresses(&mut self, now: Timestamp) {
        self.addresses_since = Some(now);
    }

    /// It has an address that the `ip` groups were not searched for.
    pub(crate) fn search_addresses_again(&mut self, journal: &mut Journal, cx: &Context<'_>) {
        let balancers = &cx.inventory.balancers;
        self.addresses_since = self.addresses_since.map(|_| cx.now);
        self.unread.extend(balancers.all().filter(|it| it.is_by_address()).map(|it| it.id().clone()));
        // Groups that are yet to be listed were searched for the old addresses too.
        let by_id = balancers.all().filter(|it| it.targets() == Some(TargetType::Instance));
        let by_id: BTreeSet<u64> = by_id.map(|it| it.id().fingerprint()).collect();
        journal.keep_absences(|fingerprint| by_id.contains(fingerprint));
    }

    pub(crate) fn can_read(&self, it: &BalancerState) -> bool {
        !it.is_by_address() || self.knows_addresses()
    }

    pub(crate) fn counts(&self, it: &BalancerState, began: Timestamp) -> bool {
        began >= self.joined
            && (!it.is_by_address() || self.addresses_since.is_some_and(|since| began >= since))
    }

    /// `labelled`: our label went on first, so a controller may have taken the instance out.
    pub(crate) fn on_read(
        &mut self,
        it: &BalancerState,
        labelled: bool,
        journal: &mut Journal,
        now: Timestamp,
    ) {
        let id = it.id();
        if !self.unread.remove(id) || journal.record().balancers.contains_key(id) {
            return;
        }
        let first_read = journal.note_absence(id);
        let was_taken_out = labelled || (self.inherited && journal.policy().doomed);
        let unseen = first_read && ((it.settles() && was_taken_out) || (self.was_hindered && labelled));
        if unseen && journal.policy().is_urgent() {
            journal.warn(Warning::LeftUnseen(id.clone()));
        } else if unseen {
            journal.note_blindness(now);
        }
    }

    /// An autoscaler's taint came before the search, so a controller may have taken it out of an NLB unseen.
    pub(crate) fn suspect_absences(journal: &mut Journal, cx: &Context<'_>) {
        let (balancers, record) = (&cx.inventory.balancers, journal.record());
        let is_absent = |id: &BalancerId| {
            record.absent_from.contains(&id.fingerprint())
                || record.balancers.get(id).is_some_and(|it| it.is_over(cx.settings.nlb_settle, cx.now))
        };
        let may_have_left = |it: &BalancerState| {
            it.settles() && is_absent(it.id()) && balancers.is_within_labels_reach(it, journal.joined())
        };
        if balancers.kinds().settling && balancers.all().any(may_have_left) {
            journal.note_blindness(cx.now);
            journal.store_soon();
        }
    }

    fn unanswered<'a>(&'a self, balancers: &'a Balancers) -> impl Iterator<Item = &'a Recurring> {
        Api::BOTH.map(|api| balancers.listing(api)).into_iter().filter(|it| !it.succeeded_since(self.joined))
    }

    /// The call that keeps a load balancer from being searched.
    fn obstacle<'a>(&self, it: &'a BalancerState, cx: &Context<'a>) -> &'a Recurring {
        match &cx.inventory.addresses {
            _ if self.can_read(it) => it.read(),
            addresses if addresses.failure().is_some() => addresses,
            _ => cx.inventory.instances.call(),
        }
    }

    fn obstacles<'a>(&'a self, cx: &'a Context<'a>) -> impl Iterator<Item = &'a Recurring> {
        let balancers = &cx.inventory.balancers;
        let unread = self.unread.iter().filter_map(|id| balancers.get(id)).map(|it| self.obstacle(it, cx));
        self.unanswered(balancers).chain(unread)
    }

    /// A load balancer that cannot be read still blocks the outcome, but not the others.
    pub(crate) fn has_tried_all(&self, cx: &Context<'_>) -> bool {
        self.obstacles(cx).all(|call| call.failure().is_some())
    }

    pub(crate) fn has_read_all_that_it_can(&self, balancers: &Balancers) -> bool {
        let is_done = |it: &BalancerState| !self.can_read(it) || it.read().failure().is_some();
        balancers.is_listed_since(self.joined)
            && self.unread.iter().filter_map(|id| balancers.get(id)).all(is_done)
    }

    pub(crate) fn is_complete(&self, balancers: &Balancers) -> bool {
        self.unread.is_empty() && balancers.is_listed_since(self.joined)
    }

    pub(crate) fn holds_label_back(&self, times: &Timetable, cx: &Context<'_>) -> bool {
        let balancers = &cx.inventory.balancers;
        let is_waited_for = |call: &Recurring| {
            label::is_waited_for(call.failing_since().map(|at| at.max(self.joined)), times, cx.now)
        };
        let groups = self.unread.iter().filter_map(|id| balancers.get(id));
        let groups = groups.filter(|it| balancers.is_within_labels_reach(it, self.joined));
        let groups = groups.filter(|it| !balancers.vouches_for(it, cx.now)).map(BalancerState::read);
        self.unanswered(balancers).chain(groups).any(is_waited_for)
    }

    pub(crate) fn blockers<'a>(
        &'a self,
        listed: Timestamp,
        cx: &'a Context<'a>,
    ) -> impl Iterator<Item = Blocker<'a>> {
        let balancers = &cx.inventory.balancers;
        let unlisted =
            Api::BOTH.into_iter().filter(move |api| !balancers.listing(*api).succeeded_since(listed));
        let failure = |id| -> Option<&'a Failure> { self.obstacle(balancers.get(id)?, cx).failure() };
        (unlisted.map(|api| Blocker::Unlisted { api, failure: balancers.listing(api).failure() })).chain(
            self.unread.iter().map(move |balancer| Blocker::Unread { balancer, failure: failure(balancer) }),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        cases::{at, hook, spot},
        departure::fixture::{Own, Shared, id, timing},
    };

    #[test]
    fn a_load_balancer_that_fails_is_tried_but_never_searched() {
        let mut shared = Shared::new(&["web", "broken"]);
        let mut it = Own::new(hook("a", 0), &shared);
        it.read("web", None, true, &shared, 1);
        assert!(!it.search.has_tried_all(&shared.at(1)));
        shared.inventory.balancers.on_read(&id("broken"), Err("denied".into()), timing(1));
        it.search.advance(&mut it.journal, &shared.at(1));
        assert!(
            it.journal.record().reached(Step::Found) && !it.search.is_complete(&shared.inventory.balancers)
        );
        let holds_label = |second| it.search.holds_label_back(&it.journal.times(), &shared.at(second));
        assert_eq!([60, 61].map(holds_label), [true, false]);
    }

    #[test]
    fn an_nlb_that_is_first_read_after_the_label_gets_its_settle_time_or_a_warning() {
        let shared = Shared::new(&["web", "nlb"]);
        for (notice, name, labelled, blind, warnings) in [
            (hook("a", 0), "nlb", true, Some(at(5)), 0),
            (hook("a", 0), "nlb", false, None, 0),
            (hook("a", 0), "web", true, None, 0),
            (spot(0), "nlb", true, None, 1),
        ] {
            let mut it = Own::new(notice, &shared);
            it.search.on_read(
                shared.inventory.balancers.get(&id(name)).unwrap(),
                labelled,
                &mut it.journal,
                at(5),
            );
            assert_eq!(
                (it.journal.record().blind_since, it.journal.record().warnings.len()),
                (blind, warnings)
            );
        }
    }
}
