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

use super::{
    Demand,
    deregister::TargetAction,
    reads::{self, Purpose, Read, Subject},
};
use crate::{
    action::Action,
    departure::{Backstop, Context},
    inventory::BalancerState,
    recurring::Recurring,
    rules::reach::{self, MOST_TAGGED},
};

/// Reads are quicker than deregistrations, and would go stale in a longer queue than this.
const LONGEST_QUEUE: usize = 8;
/// The list is also read after each notice and before each completion, so this only finds new groups sooner.
const RELIST: SignedDuration = seconds(300);
const LEAST_LIST_GAP: SignedDuration = seconds(1);
/// The hints would order the search, and a read says little of zones until those are known. So it waits this long.
const HINT_PATIENCE: SignedDuration = seconds(1);
/// One deregistration serves everyone, so it waits this long after its read for a store that is going well.
const STORE_PATIENCE: SignedDuration = seconds(5);
/// A departure's unlikely load balancers give way to the likely ones of those who come this much later.
const REST_GIVES_WAY: SignedDuration = seconds(120);
/// How many load balancers one decision looks at for reads that can wait. Departures' needs are much alike, and
/// looking at them all was most of a huge drain's CPU time.
const MOST_LOOKED_AT: usize = 3000;

/// The rate limit has nothing left for that call.
struct Unaffordable;

/// One decision's spending of the rate limits.
pub(super) struct Round<'a> {
    limits: RateLimits,
    /// A further limit on the calls about target groups.
    slower: Option<&'a mut Budget>,
    cx: &'a Context<'a>,
    calls: Vec<Action>,
    /// What this round has a call about.
    taken: BTreeSet<(Subject, &'a BalancerId)>,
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
            taken: BTreeSet::new(),
            queues: Default::default(),
            looked_at: 0,
        }
    }

    /// Each call goes to the most pressing need.
    pub(super) fn plan(mut self, demands: &[Demand<'a>]) -> Vec<Action> {
        let (spot, ordinary) =
            demands.split_at(demands.partition_point(|demand| demand.leaver.policy().is_urgent()));
        self.list(demands);
        self.deregister(demands);
        self.deregister_pods(demands);
        for purpose in [Purpose::Confirm, Purpose::Search, Purpose::Rest] {
            for demand in spot {
                self.read(demand, purpose, Urgency::Urgent);
            }
        }
        // They are few, and a stream of confirmations would starve them.
        if demands.iter().any(|demand| !demand.leaver.node.is_absent()) {
            self.read_tags();
        }
        for demand in ordinary {
            self.read(demand, Purpose::Confirm, Urgency::Ordinary);
        }

        let mut searches = Vec::new();
        for demand in ordinary {
            let noticed = demand.record().noticed();
            searches.push((noticed, Purpose::Search, demand));
            searches.push((noticed + REST_GIVES_WAY, Purpose::Rest, demand));
        }
        searches.sort_by_key(|(turn, ..)| *turn);
        for (_, purpose, demand) in searches {
            self.read(demand, purpose, Urgency::Ordinary);
        }
        for demand in demands {
            self.read(demand, Purpose::Poll, Urgency::Spare);
        }
        self.calls
    }

    /// Pays for the call from both limits, or from neither.
    fn pay(&mut self, api: Api, call: Call, urgency: Urgency) -> Result<(), Unaffordable> {
        let mut limit = self.limits[api as usize];
        limit.spend(call, urgency, self.cx.now).map_err(|_| Unaffordable)?;
        if let (Some(slower), Api::V2, false) = (&mut self.slower, api, urgency == Urgency::Urgent) {
            slower.spend(call, urgency, self.cx.now).map_err(|_| Unaffordable)?;
        }
        self.limits[api as usize] = limit;
        Ok(())
    }

    /// Whether a read of some load balancer could still be paid for. Working out a departure's reads costs more.
    fn has_any_left(&self, urgency: Urgency) -> bool {
        let allows = |mut limit: Budget| limit.spend(Call::Read, urgency, self.cx.now).is_ok();
        let is_slowed =
            urgency != Urgency::Urgent && self.slower.as_deref().is_some_and(|slower| !allows(*slower));
        let has_classic = self.cx.inventory.balancers.kinds().classic;
        (allows(self.limits[Api::V2 as usize]) && !is_slowed)
            || (has_classic && allows(self.limits[Api::Classic as usize]))
    }

    fn list(&mut self, demands: &[Demand<'a>]) {
        let urgency =
            demands.iter().map(|demand| demand.leaver.policy().urgency).min().unwrap_or(Urgency::Ordinary);
        for api in Api::BOTH {
            let (listing, now) = (self.cx.inventory.balancers.listing(api), self.cx.now);
            let is_awaited = demands.iter().any(|demand| !listing.succeeded_since(demand.listing_needed()));
            let gap = if is_awaited { LEAST_LIST_GAP } else { RELIST };
            if !listing.is_older_than(gap, now) || !listing.is_free(now) {
                continue;
            }
            let Ok(()) = self.pay(api, Call::Read, urgency) else { continue };
            self.calls.push(Action::List { api, urgency });
        }
    }

    fn read_tags(&mut self) {
        let balancers = &self.cx.inventory.balancers;
        // Beside a controller, they also show which deregistrations can be left to it.
        let most =
            if self.slower.is_some() { usize::MAX } else { reach::tags_worth_reading(balancers.tags()) };
        let mut untagged = balancers.untagged().take(most).cloned().peekable();
        while untagged.peek().is_some() {
            let Ok(()) = self.pay(Api::V2, Call::Read, Urgency::Ordinary) else { break };
            self.calls.push(Action::ReadTags { balancers: untagged.by_ref().take(MOST_TAGGED).collect() });
        }
    }

    fn deregister(&mut self, demands: &[Demand<'a>]) {
        let now = self.cx.now;
        let labelled = demands.iter().filter(|demand| demand.is_past_label);
        let labelled: HashMap<_, _> = labelled.map(|demand| (demand.leaver.instance(), demand)).collect();
        if labelled.is_empty() {
            return;
        }
        let mut ready = Vec::new();
        for balancer in self.cx.inventory.balancers.with_pending().filter(|balancer| balancer.is_free(now)) {
            let first =
                pending(balancer, &labelled, now).find(|(.., action)| *action == TargetAction::Deregister);
            if let Some((first, ..)) = first {
                ready.push((first.leaver.policy().urgency, first.record().noticed(), balancer));
            }
        }
        ready.sort_by_key(|(urgency, noticed, balancer)| (*urgency, *noticed, balancer.read().fresh()));

        for (urgency, noticed, balancer) in ready {
            let api = balancer.id().api();
            if !self.queues[api as usize].is_empty() {
                self.queues[api as usize].push(noticed);
                continue;
            }
            let is_storing = |(demand, _, action): (&Demand<'_>, _, _)| {
                action == TargetAction::AwaitStore && !demand.leaver.journal.saving().is_failing()
            };
            let is_patient =
                urgency != Urgency::Urgent && !balancer.read().is_older_than(STORE_PATIENCE, now);
            if is_patient && pending(balancer, &labelled, now).any(is_storing) {
                continue;
            }
            let Ok(()) = self.pay(api, Call::Write, urgency) else {
                self.queues[api as usize].push(noticed);
                continue;
            };
            let due =
                pending(balancer, &labelled, now).filter(|(.., action)| *action == TargetAction::Deregister);
            let removals = due.map(|(_, removal, _)| removal.clone()).collect();
            self.taken.insert((Subject::Targets, balancer.id()));
            self.calls.push(Action::Deregister { balancer: balancer.id().clone(), removals, urgency });
        }
    }

    /// The stopping pods that their controller has not deregistered, in one call for each target group.
    fn deregister_pods(&mut self, demands: &[Demand<'a>]) {
        let mut all: BTreeMap<&BalancerId, Vec<Removal>> = BTreeMap::new();
        for leaver in demands.iter().map(|demand| demand.leaver).filter(|leaver| !leaver.dry_run) {
            for (id, target) in Backstop::new(leaver.record(), self.cx).removals(&leaver.ip_targets) {
                let removal = Removal { instance: leaver.instance().clone(), targets: vec![target.clone()] };
                all.entry(id).or_default().push(removal);
            }
        }
        let (now, urgency) = (self.cx.now, Urgency::Ordinary);
        for (id, removals) in all {
            let Some(balancer) = self.cx.inventory.balancers.get(id) else { continue };
            let is_free = balancer.is_free(now) && balancer.removal().is_free(now);
            if !is_free || self.taken.contains(&(Subject::Targets, id)) {
                continue;
            }
            let Ok(()) = self.pay(Api::V2, Call::Write, urgency) else { continue };
            self.taken.insert((Subject::Targets, id));
            self.calls.push(Action::DeregisterPods { balancer: id.clone(), removals, urgency });
        }
    }

    fn read(&mut self, demand: &Demand<'a>, purpose: Purpose, urgency: Urgency) {
        if !self.is_worth_working_out(demand, purpose, urgency) {
            return;
        }
        if purpose >= Purpose::Rest && urgency != Urgency::Urgent {
            let leaving = if purpose == Purpose::Poll { demand.record().balancers.len() } else { 0 };
            self.looked_at += demand.leaver.search.unread().len() + leaving;
        }
        for Read { balancer, subject, leads_to_a_write } in reads::for_purpose(purpose, demand) {
            let (id, now) = (balancer.id(), self.cx.now);
            let is_free = match subject {
                Subject::Targets => balancer.is_free(now),
                Subject::Delay => balancer.delay_read().is_free(now),
                Subject::Crossing => balancer.crossing().is_free(now),
            };
            let would_go_stale = leads_to_a_write && self.is_behind_queue(demand, id.api(), urgency);
            if !is_free || would_go_stale || self.taken.contains(&(subject, id)) {
                continue;
            }
            match self.pay(id.api(), Call::Read, urgency) {
                Ok(()) => {
                    self.taken.insert((subject, id));
                    self.calls.push(self.call_for(subject, id.clone(), urgency.min(Urgency::Ordinary)));
                }
                Err(Unaffordable) if self.has_any_left(urgency) => {}
                Err(Unaffordable) => break,
            }
        }
    }

    fn is_worth_working_out(&self, demand: &Demand<'a>, purpose: Purpose, urgency: Urgency) -> bool {
        if !self.has_any_left(urgency) {
            return false;
        }
        match purpose {
            Purpose::Confirm => true,
            _ if self.awaits_hints(demand, urgency) => false,
            Purpose::Search => !self.is_stalled(demand, urgency),
            Purpose::Rest | Purpose::Poll => urgency == Urgency::Urgent || self.looked_at < MOST_LOOKED_AT,
        }
    }

    fn awaits_hints(&self, demand: &Demand<'a>, urgency: Urgency) -> bool {
        let inventory = self.cx.inventory;
        let is_first = |call: &Recurring| call.is_busy() && !call.has_succeeded();
        let lacks_zones = is_first(inventory.nodes.listing()) || is_first(inventory.zones.call());
        let is_coming =
            inventory.balancers.hints.call().is_busy() || (lacks_zones && urgency != Urgency::Urgent);
        is_coming && self.cx.now < demand.leaver.journal.joined() + HINT_PATIENCE
    }

    /// Whether its whole search is behind the queue of deregistrations.
    fn is_stalled(&self, demand: &Demand<'a>, urgency: Urgency) -> bool {
        self.is_behind_queue(demand, Api::V2, urgency)
            && !self.cx.inventory.balancers.kinds().classic
            && demand.is_past_label
            && demand.leaver.memberships.last_healthy().is_empty()
            && demand.leaver.policy().deregisters
    }

    fn is_behind_queue(&self, demand: &Demand<'a>, api: Api, urgency: Urgency) -> bool {
        let last = self.queues[api as usize].get(LONGEST_QUEUE - 1);
        urgency != Urgency::Urgent && last.is_some_and(|last| *last <= demand.record().noticed())
    }

    fn call_for(&self, subject: Subject, balancer: BalancerId, urgency: Urgency) -> Action {
        match subject {
            Subject::Delay => Action::ReadDelay { balancer, urgency },
            Subject::Crossing => Action::ReadCrossing { balancer },
            Subject::Targets => {
                let instances = match balancer.api() {
                    Api::Classic => self.cx.inventory.balancers.leaving().keys().cloned().collect(),
                    Api::V2 => Vec::new(),
                };
                Action::Read { balancer, instances, urgency }
            }
        }
    }
}

/// What the load balancer's latest read left to deregister of these departures, and what to do about each.
fn pending<'a, 'b>(
    balancer: &'b BalancerState,
    labelled: &'b HashMap<&InstanceId, &'b Demand<'a>>,
    now: Timestamp,
) -> impl Iterator<Item = (&'b Demand<'a>, &'b Removal, TargetAction)> {
    balancer.pending(now).iter().filter_map(|removal| {
        let demand = *labelled.get(&removal.instance)?;
        Some((demand, removal, demand.action_for(balancer, removal)?))
    })
}
