//! Looking for the instance in every load balancer.

use std::collections::BTreeSet;

use jiff::Timestamp;
use offramp_model::drain::{Api, BalancerId, Record, Stage, Step, TargetType};

use crate::{
    blocker::Blocker,
    departure::{Context, Journal},
    inventory::{BalancerState, Balancers},
    recurring::Recurring,
    rules::deadline::{Timetable, patience},
    wait::{Progress, together, wait_on_any},
};

#[derive(Debug)]
pub(crate) struct Search {
    joined: Timestamp,
    /// Another invocation may have worked on it, and deregistered what it had no time to store.
    inherited: bool,
    unread: BTreeSet<BalancerId>,
    /// The instance's addresses, once they are known, and since when an `ip` group's read counts.
    addresses_since: Option<Timestamp>,
}

impl Search {
    /// `stored`: the record comes from the table.
    pub(crate) fn new(record: &Record, inherited: bool, stored: bool, cx: &Context<'_>) -> Self {
        let (balancers, joined) = (&cx.inventory.balancers, cx.now);

        let mut search = Self { joined, inherited, unread: BTreeSet::new(), addresses_since: None };
        for balancer in balancers.all() {
            search.meet(balancer.id(), record);
        }
        if record.is_hold_only() || !stored {
            // These are what a hold or a drain by hand found, perhaps long ago.
            search.unread.extend(record.balancers.keys().filter(|id| balancers.get(id).is_some()).cloned());
        }
        search
    }

    pub(crate) fn note_progress(&self, journal: &mut Journal, cx: &Context<'_>) {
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
        if self.knows_addresses() {
            self.outdate_addresses(cx.now);
        }
        self.unread.extend(
            balancers.all().filter(|balancer| balancer.is_by_address()).map(|balancer| balancer.id().clone()),
        );
        // Groups that are yet to be listed were searched for the old addresses too.
        let by_id = balancers.all().filter(|balancer| balancer.targets() == Some(TargetType::Instance));
        let by_id: BTreeSet<u64> = by_id.map(|balancer| balancer.id().fingerprint()).collect();
        journal.keep_absences(|fingerprint| by_id.contains(fingerprint));
    }

    pub(crate) fn can_read(&self, balancer: &BalancerState) -> bool {
        !balancer.is_by_address() || self.knows_addresses()
    }

    pub(crate) fn counts(&self, balancer: &BalancerState, began: Timestamp) -> bool {
        began >= self.joined
            && (!balancer.is_by_address() || self.addresses_since.is_some_and(|since| began >= since))
    }

    /// `labelled`: our label went on first, so a controller may have taken the instance out.
    pub(crate) fn on_read(
        &mut self,
        balancer: &BalancerState,
        labelled: bool,
        journal: &mut Journal,
        now: Timestamp,
    ) {
        let id = balancer.id();
        let was_unread = self.unread.remove(id);
        if !was_unread || journal.record().balancers.contains_key(id) {
            return;
        }
        let first_read = journal.note_absence(id);
        let was_taken_out = labelled || (self.inherited && journal.policy().doomed);
        if first_read && balancer.settles() && balancer.is_attached() && was_taken_out {
            journal.note_blindness(id, now);
        }
    }

    /// An autoscaler's taint came before the search, so a controller may have taken it out of an NLB unseen.
    pub(crate) fn suspect_absences(journal: &mut Journal, cx: &Context<'_>) {
        let (balancers, record) = (&cx.inventory.balancers, journal.record());
        let is_absent = |id: &BalancerId| {
            record.absent_from.contains(&id.fingerprint())
                || record
                    .balancers
                    .get(id)
                    .is_some_and(|membership| membership.is_over(cx.settings.nlb_settle, cx.now))
        };
        let may_have_left = |balancer: &BalancerState| {
            balancer.settles()
                && balancer.is_attached()
                && is_absent(balancer.id())
                && balancers.is_within_labels_reach(balancer, journal.joined())
        };
        if !balancers.kinds().settling {
            return;
        }
        if let Some(id) =
            balancers.all().filter(|balancer| may_have_left(balancer)).map(BalancerState::id).min()
        {
            journal.note_blindness(id, cx.now);
            journal.store_soon();
        }
    }

    fn unanswered<'a>(&'a self, balancers: &'a Balancers) -> impl Iterator<Item = &'a Recurring> {
        Api::BOTH
            .map(|api| balancers.listing(api))
            .into_iter()
            .filter(|listing| !listing.succeeded_since(self.joined))
    }

    /// The call that keeps a load balancer from being searched.
    fn obstacle<'a>(&self, balancer: &'a BalancerState, cx: &Context<'a>) -> &'a Recurring {
        if self.can_read(balancer) {
            balancer.read()
        } else if cx.inventory.addresses.is_failing() {
            &cx.inventory.addresses
        } else {
            cx.inventory.instances.call()
        }
    }

    fn obstacles<'a>(&'a self, cx: &'a Context<'a>) -> impl Iterator<Item = &'a Recurring> {
        let balancers = &cx.inventory.balancers;
        let unread =
            self.unread.iter().filter_map(|id| balancers.get(id)).map(|balancer| self.obstacle(balancer, cx));
        self.unanswered(balancers).chain(unread)
    }

    /// A load balancer that cannot be read still blocks the outcome, but not the others.
    pub(crate) fn has_tried_all(&self, cx: &Context<'_>) -> bool {
        self.obstacles(cx).all(Recurring::is_failing)
    }

    pub(crate) fn has_read_all_that_it_can(&self, balancers: &Balancers) -> bool {
        let is_done = |balancer: &BalancerState| !self.can_read(balancer) || balancer.read().is_failing();
        balancers.is_listed_since(self.joined)
            && self.unread.iter().filter_map(|id| balancers.get(id)).all(is_done)
    }

    pub(crate) fn is_complete(&self, balancers: &Balancers) -> bool {
        self.unread.is_empty() && balancers.is_listed_since(self.joined)
    }

    /// Whether something that the label could act on is unread, has no read that vouches for it, and has not been
    /// failing for long.
    pub(crate) fn holds_label_back(&self, times: &Timetable, cx: &Context<'_>) -> bool {
        let balancers = &cx.inventory.balancers;
        let is_waited_for = |call: &Recurring| {
            call.failing_since()
                .is_none_or(|since| cx.now < since.max(self.joined) + times.patience(patience::SEARCH))
        };
        let groups = self.unread.iter().filter_map(|id| balancers.get(id));
        let groups = groups.filter(|balancer| balancers.is_within_labels_reach(balancer, self.joined));
        let groups =
            groups.filter(|balancer| !balancers.vouches_for(balancer, cx.now)).map(BalancerState::read);
        self.unanswered(balancers).chain(groups).any(is_waited_for)
    }

    /// Done once it is complete.
    pub(crate) fn progress(&self, cx: &Context<'_>) -> Progress {
        let balancers = &cx.inventory.balancers;
        let blocker = |id: &BalancerId| {
            let failure = balancers.get(id).and_then(|balancer| self.obstacle(balancer, cx).failure());
            Blocker::Unread { balancer: id.clone(), failure: failure.cloned() }
        };
        let unread = Blocker::first_of(self.unread.iter().map(blocker), self.unread.len());
        together([balancers.wait_for_listing(self.joined), wait_on_any(unread)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        cases::{at, hook},
        departure::fixture::{Scene, id, timing},
    };

    #[test]
    fn a_load_balancer_that_fails_is_tried_but_never_searched() {
        let mut scene = Scene::new(&["web", "broken"]);
        let mut leaver = scene.leaver(hook("a", 0));
        scene.read(&mut leaver, "web", None, true, 1);
        assert!(!leaver.search.has_tried_all(&scene.at(1)));
        scene.inventory.balancers.on_read(&id("broken"), Err("denied".into()), timing(1));
        leaver.search.note_progress(&mut leaver.journal, &scene.at(1));
        assert!(
            leaver.journal.record().reached(Step::Found)
                && !leaver.search.is_complete(&scene.inventory.balancers)
        );
        let holds_label = |second| leaver.search.holds_label_back(&leaver.journal.times(), &scene.at(second));
        assert_eq!([60, 61].map(holds_label), [true, false]);
    }

    #[test]
    fn an_nlb_that_is_first_read_after_the_label_may_have_been_left_unseen() {
        let scene = Scene::new(&["web", "nlb"]);
        for (name, labelled, blind) in [("nlb", true, Some(at(5))), ("nlb", false, None), ("web", true, None)]
        {
            let mut leaver = scene.leaver(hook("a", 0));
            let balancer = scene.inventory.balancers.get(&id(name)).unwrap();
            leaver.search.on_read(balancer, labelled, &mut leaver.journal, at(5));
            assert_eq!(
                (leaver.record().blind_since, leaver.record().seen.left_unseen.is_some()),
                (blind, blind.is_some())
            );
        }
    }
}
