//! Which load balancer calls to make next, for all departures together.
//!
//! The work is a loop over load balancers: read one, and deregister whoever is leaving it in one call. The
//! departure that has waited longest steers the loop, and every other rides along. A late arrival so joins the
//! loop where it is, and a steady stream of them starves nobody.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Api, BalancerId, RateLimits, Removal},
    ids::InstanceId,
    rate::{Budget, Call, Urgency},
    seconds,
};

use super::needs::{Need, Needs, Of, Read};
use crate::{
    action::Action,
    departure::{Context, Demand},
    inventory::BalancerState,
    recurring::Recurring,
    rules::{
        deregister::Next,
        label::{self, MOST_TAGGED},
    },
};

/// Reads are quicker than deregistrations, and would go stale in a longer queue than this.
const LONGEST_QUEUE: usize = 8;
/// The list is also read after each notice and before each completion, so this only finds new groups sooner.
const RELIST: SignedDuration = seconds(300);
const LEAST_LIST_GAP: SignedDuration = seconds(1);
/// The hints would order the search, and a read says little of zones until those are known. So it waits this long.
const HINT_PATIENCE: SignedDuration = seconds(1);
/// A departure's unlikely load balancers give way to the likely ones of those who come this much later.
const REST_GIVES_WAY: SignedDuration = seconds(120);

/// How many load balancers one decision looks at for needs that can wait. Departures' needs are much alike, and
/// looking at them all was most of a huge drain's CPU time.
const MOST_LOOKED_AT: usize = 3000;

/// One decision's spending of the rate limits.
pub(super) struct Round<'a> {
    limits: RateLimits,
    /// A further limit on the calls about target groups.
    slower: Option<&'a mut Budget>,
    cx: &'a Context<'a>,
    calls: Vec<Action>,
    /// The load balancers that have a call in this round, indexed by [`Of`].
    taken: [BTreeSet<&'a BalancerId>; 3],
    /// For each API, when the departures were noticed whose deregistrations are waiting for the rate limit.
    queues: [Vec<Timestamp>; 2],
    looked_at: usize,
}

impl<'a> Round<'a> {
    pub(super) fn new(limits: RateLimits, slower: Option<&'a mut Budget>, cx: &'a Context<'a>) -> Self {
        Self {
            limits,
            slower,
            cx,
            calls: Vec::new(),
            taken: Default::default(),
            queues: Default::default(),
            looked_at: 0,
        }
    }

    /// Each call goes to the most pressing need.
    pub(super) fn plan(mut self, departures: &[Demand<'a>]) -> Vec<Action> {
        let (spot, ordinary) =
            departures.split_at(departures.partition_point(|it| it.journal.policy().is_urgent()));
        self.list(departures);
        self.deregister(departures);
        self.stand_in(departures);
        for need in [Need::Confirm, Need::Search, Need::Rest] {
            spot.iter().for_each(|it| self.read(*it, need, Urgency::Urgent));
        }
        // They are few, and a stream of confirmations would starve them.
        if departures.iter().any(|it| !it.node.is_absent()) {
            self.read_tags();
        }
        ordinary.iter().for_each(|it| self.read(*it, Need::Confirm, Urgency::Ordinary));

        let turns = |it: &Demand<'a>| {
            [(SignedDuration::ZERO, Need::Search), (REST_GIVES_WAY, Need::Rest)]
                .map(|(later, need)| (it.record().noticed() + later, need, *it))
        };
        let mut turns: Vec<_> = ordinary.iter().flat_map(turns).collect();
        turns.sort_by_key(|(turn, ..)| *turn);
        turns.into_iter().for_each(|(_, need, it)| self.read(it, need, Urgency::Ordinary));
        departures.iter().for_each(|it| self.read(*it, Need::Poll, Urgency::Spare));
        self.calls
    }

    fn afford(&mut self, api: Api, call: Call, urgency: Urgency) -> bool {
        let (now, mut limit) = (self.cx.now, self.limits[api as usize]);
        let slower = self.slower.as_deref_mut().filter(|_| api == Api::V2 && urgency != Urgency::Urgent);
        let paid = limit.spend(call, urgency, now).is_ok()
            && slower.is_none_or(|it| it.spend(call, urgency, now).is_ok());
        if paid {
            self.limits[api as usize] = limit;
        }
        paid
    }

    /// Whether a read of some load balancer could still be paid for. Working out a departure's needs costs more.
    fn has_any_left(&self, urgency: Urgency) -> bool {
        let allows = |mut limit: Budget| limit.spend(Call::Read, urgency, self.cx.now).is_ok();
        let slower = self.slower.as_deref().filter(|_| urgency != Urgency::Urgent);
        (allows(self.limits[Api::V2 as usize]) && slower.is_none_or(|it| allows(*it)))
            || (self.cx.inventory.balancers.kinds().classic && allows(self.limits[Api::Classic as usize]))
    }

    fn list(&mut self, departures: &[Demand<'a>]) {
        let urgency =
            departures.iter().map(|it| it.journal.policy().urgency).min().unwrap_or(Urgency::Ordinary);
        for api in Api::BOTH {
            let (listing, now) = (self.cx.inventory.balancers.listing(api), self.cx.now);
            let awaited = departures.iter().any(|it| !listing.succeeded_since(it.listing_needed));
            let due = listing.is_older_than(if awaited { LEAST_LIST_GAP } else { RELIST }, now);
            if due && listing.is_free(now) && self.afford(api, Call::Read, urgency) {
                self.calls.push(Action::List { api, urgency });
            }
        }
    }

    fn read_tags(&mut self) {
        let balancers = &self.cx.inventory.balancers;
        // Beside a controller, they also show which deregistrations can be left to it.
        let most =
            if self.slower.is_some() { usize::MAX } else { label::tags_worth_reading(balancers.tags()) };
        let mut untagged = balancers.untagged().take(most).cloned().peekable();
        while untagged.peek().is_some() && self.afford(Api::V2, Call::Read, Urgency::Ordinary) {
            self.calls.push(Action::ReadTags { balancers: untagged.by_ref().take(MOST_TAGGED).collect() });
        }
    }

    fn deregister(&mut self, departures: &[Demand<'a>]) {
        let now = self.cx.now;
        let labelled = departures.iter().filter(|it| it.past_label);
        let labelled: HashMap<&InstanceId, &Demand<'a>> =
            labelled.map(|it| (it.journal.instance(), it)).collect();
        if labelled.is_empty() {
            return;
        }
        let candidates = |known: &'a BalancerState| {
            let labelled = &labelled;
            known.pending(now).iter().filter_map(move |removal| {
                let departure = *labelled.get(&removal.instance)?;
                Some((departure, removal, departure.next_for(known, removal)?))
            })
        };
        let mut ready = Vec::new();
        for known in self.cx.inventory.balancers.with_pending().filter(|it| it.is_free(now)) {
            if let Some((first, ..)) = candidates(known).find(|(.., next)| *next == Next::Deregister) {
                ready.push((first.journal.policy().urgency, first.record().noticed(), known));
            }
        }
        ready.sort_by_key(|(urgency, noticed, known)| (*urgency, *noticed, known.read().fresh()));

        for (urgency, noticed, known) in ready {
            let api = known.id().api();
            if !self.queues[api as usize].is_empty() {
                self.queues[api as usize].push(noticed);
                continue;
            }
            // One call serves everyone, so it waits for a store that is going well.
            let is_storing = |(it, _, next): (&Demand<'_>, _, _)| {
                next == Next::AwaitStore && it.journal.saving().failure().is_none()
            };
            if urgency != Urgency::Urgent
                && !known.read().is_older_than(seconds(5), now)
                && candidates(known).any(is_storing)
            {
                continue;
            }
            if self.afford(api, Call::Write, urgency) {
                let removals = candidates(known).filter(|(.., next)| *next == Next::Deregister);
                let removals = removals.map(|(_, removal, _)| removal.clone()).collect();
                self.taken[0].insert(known.id());
                self.calls.push(Action::Deregister { balancer: known.id().clone(), removals, urgency });
            } else {
                self.queues[api as usize].push(noticed);
            }
        }
    }

    /// Deregisters the stopping pods that their controller has not, in one call for each target group.
    fn stand_in(&mut self, departures: &[Demand<'a>]) {
        let mut all: BTreeMap<&BalancerId, Vec<Removal>> = BTreeMap::new();
        for it in departures.iter().filter(|it| !it.dry_run) {
            for (id, target) in
                it.targets.backstop(it.record(), self.cx).removals(it.node.inspection().fresh())
            {
                let removal =
                    Removal { instance: it.journal.instance().clone(), targets: vec![target.clone()] };
                all.entry(id).or_default().push(removal);
            }
        }
        let (now, urgency) = (self.cx.now, Urgency::Ordinary);
        for (id, removals) in all {
            let is_free = self
                .cx
                .inventory
                .balancers
                .get(id)
                .is_some_and(|it| it.is_free(now) && it.removal().is_free(now));
            if is_free && !self.taken[0].contains(id) && self.afford(Api::V2, Call::Write, urgency) {
                self.taken[0].insert(id);
                self.calls.push(Action::DeregisterPods { balancer: id.clone(), removals, urgency });
            }
        }
    }

    fn read(&mut self, departure: Demand<'a>, need: Need, urgency: Urgency) {
        let (balancers, now) = (&self.cx.inventory.balancers, self.cx.now);
        let noticed = departure.record().noticed();
        let is_behind_queue = |queue: &Vec<Timestamp>| {
            urgency != Urgency::Urgent && queue.get(LONGEST_QUEUE - 1).is_some_and(|last| *last <= noticed)
        };
        let queued = [0, 1].map(|api| is_behind_queue(&self.queues[api]));
        let inventory = self.cx.inventory;
        let is_first = |call: &Recurring| call.is_busy() && call.fresh().is_none();
        let lacks_zones = is_first(inventory.nodes.listing()) || is_first(inventory.zones.call());
        let awaits_hints = (balancers.hints().is_busy() || (lacks_zones && urgency != Urgency::Urgent))
            && now < departure.journal.joined() + HINT_PATIENCE;
        // With its whole search behind the queue, there is no need to work out what it is.
        let is_stalled = queued[Api::V2 as usize]
            && !balancers.kinds().classic
            && departure.past_label
            && departure.memberships.last_healthy().is_empty()
            && departure.journal.policy().deregisters;
        if !self.has_any_left(urgency)
            || (need != Need::Confirm && awaits_hints)
            || (need == Need::Search && is_stalled)
        {
            return;
        }
        if need >= Need::Rest && urgency != Urgency::Urgent {
            if self.looked_at >= MOST_LOOKED_AT {
                return;
            }
            let leaving = if need == Need::Poll { departure.record().balancers.len() } else { 0 };
            self.looked_at += departure.search.unread().len() + leaving;
        }
        for Read { known, of, leads_to_a_write } in Needs(departure).reads(need) {
            let (id, api) = (known.id(), known.id().api());
            let is_free = match of {
                Of::Targets => known.is_free(now),
                Of::Delay => known.delay_read().is_free(now),
                Of::Crossing => known.crossing().is_free(now),
            };
            if !is_free || (leads_to_a_write && queued[api as usize]) || self.taken[of as usize].contains(id)
            {
                continue;
            }
            if !self.afford(api, Call::Read, urgency) {
                if self.has_any_left(urgency) { continue } else { break }
            }
            self.taken[of as usize].insert(id);
            let (balancer, urgency) = (id.clone(), urgency.min(Urgency::Ordinary));
            self.calls.push(match of {
                Of::Delay => Action::ReadDelay { balancer, urgency },
                Of::Crossing => Action::ReadCrossing { balancer },
                Of::Targets => {
                    let instances =
                        balancers.leaving().keys().filter(|_| api == Api::Classic).cloned().collect();
                    Action::Read { balancer, instances, urgency }
                }
            });
        }
    }
}
