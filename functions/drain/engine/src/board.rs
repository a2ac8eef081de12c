//! Every departure and every load balancer, in one place.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{
        BalancerId, Leaving, Membership, Notice, Plan, Previous, RateLimits, Reason, Reserves, Sighting,
        Stage,
    },
    ids::InstanceId,
    seconds,
    settings::Settings,
};

use crate::{
    action::{Action, Checked, Decision, Failure, Observation, Proof},
    departure::{Context, Demand, Departure, Origin, Pace, Roster},
    inbox::{Inbox, Intake},
    inventory::Inventory,
    plan,
    recurring::Timing,
    rules::{deadline::patience, label::LONGEST_PASS},
    schedule::Schedule,
};

/// If a notice waits longer than this for the board to begin, or than that to be taken on, another invocation may
/// have worked on it meanwhile.
const LEASE_TAKEN_WITHIN: SignedDuration = seconds(2);
const TAKEN_ON_WITHIN: SignedDuration = seconds(5);
/// No step needs a finer clock, and waking this often leaves no wake-up to forget.
const TICK: SignedDuration = seconds(1);
/// In a drain of a few seconds, or while calls to the API server are waiting for its rate limit.
const QUICK_TICK: SignedDuration = SignedDuration::from_millis(100);

/// Drain's whole state. It can be lost at any moment: the table holds enough to build another.
#[derive(Debug)]
pub struct Board {
    settings: Settings,
    keep_last: bool,
    began: Option<Timestamp>,
    inboxes: BTreeMap<InstanceId, Inbox>,
    roster: Roster,
    inventory: Inventory,
    schedule: Schedule,
    pace: Pace,
    longest_pause: SignedDuration,
    /// Set when the invocation is about to end.
    closing_since: Option<Timestamp>,
    cancelled: bool,
    /// What we gave up on.
    failures: BTreeSet<Failure>,
}

impl Board {
    pub fn new(settings: Settings) -> Self {
        Self {
            keep_last: false,
            began: None,
            inboxes: BTreeMap::new(),
            roster: Roster::default(),
            inventory: Inventory::new(settings.cluster.is_some()),
            schedule: Schedule::new(&settings),
            pace: Pace::new(&settings),
            longest_pause: TICK,
            closing_since: None,
            cancelled: false,
            failures: BTreeSet::new(),
            settings,
        }
    }

    /// Has a drain by hand stop, rather than go on, when a load balancer's wait for another healthy target ends.
    pub fn keep_last(&mut self) {
        self.keep_last = true;
    }

    /// Goes on from what the invocation before [handed over](Self::hand_over), if no other has worked since.
    pub fn take_over(&mut self, reserves: Reserves, now: Timestamp) {
        self.inventory.balancers.reserves = reserves.between(now - LONGEST_PASS, now);
    }

    /// What the next invocation could use beside the table's records. Losing it costs only time.
    pub fn hand_over(&self, now: Timestamp) -> Option<Reserves> {
        (!self.is_empty()).then(|| self.inventory.balancers.reserves.clone().between(now - LONGEST_PASS, now))
    }

    /// What to do now. `limits` is a copy of the rate limiter's state: no more is asked than it allows.
    pub fn decide(&mut self, limits: RateLimits, now: Timestamp) -> Decision {
        let mut actions = self.advance(now);
        let cx = Context::new(&self.inventory, &self.settings, self.roster.len(), now);
        actions.extend(self.roster.stores(self.closing_since.is_some(), &cx));
        for it in self.roster.remove_if(|it| it.is_over(now)) {
            self.failures.extend(it.failure().filter(|_| !it.journal().is_stored()).cloned());
            self.inbox(it.journal().instance()).close(it.journal().record(), now);
        }
        if self.closing_since.is_none() {
            for (instance, inbox) in self.inboxes.iter_mut().filter(|(_, inbox)| !inbox.is_empty()) {
                let record = self.roster.get(instance).map(|it| it.journal().record());
                actions.extend(inbox.next_call(instance, record, &self.settings, now));
            }
            actions.extend(self.shared_calls(limits, now));
        }

        let working = self.roster.all().filter(|it| it.journal().is_working());
        let times = working.clone().map(|it| it.journal().times());
        let shortest = |most| times.clone().map(|it| it.patience(most)).min().unwrap_or(most);
        self.longest_pause = shortest(patience::PAUSE_AFTER_FAILURE).max(TICK);
        let tick = if self.pace.is_behind() { QUICK_TICK } else { (shortest(TICK * 5) / 5).max(QUICK_TICK) };
        let ends = working.flat_map(Departure::ends);
        Decision { actions, wake: ends.filter(|at| *at > now).fold(now + tick, Timestamp::min) }
    }

    fn advance(&mut self, now: Timestamp) -> Vec<Action> {
        let (mut actions, count) = (Vec::new(), self.roster.len());
        self.pace.begin_decision(now);
        self.inventory.tied.begin_decision(now);
        for departure in self.roster.in_turn() {
            let cx = Context::new(&self.inventory, &self.settings, count, now);
            let may_act = self.closing_since.is_none() || now >= departure.journal().times().deadline();
            if self.cancelled {
                departure.conclude(Reason::Cancelled, &cx);
            } else if may_act && departure.journal().is_working() {
                actions.extend(departure.advance(&mut self.pace, &cx));
            }
            actions.extend(departure.tend(self.closing_since, &cx));
            let tied = departure.tied_pods(&cx);
            self.inventory.tied.note(departure.journal().arrival(), tied, now);
            if departure.has_resolved_to_label() {
                self.inventory.nodes.note_label(departure.journal().instance(), now);
            }
        }
        actions
    }

    fn shared_calls(&mut self, limits: RateLimits, now: Timestamp) -> Vec<Action> {
        let cx = Context::new(&self.inventory, &self.settings, self.roster.len(), now);
        let working = self.roster.all().filter(|it| it.journal().is_working());
        let mut demands = Vec::from_iter(working.map(|it| Demand::of(it, &cx)));
        demands.sort_by_key(|it| it.journal.turn());
        let calls = self.schedule.calls(&demands, limits, &cx);
        calls.iter().for_each(|call| self.inventory.begin(call, now));
        calls
    }

    /// Takes in the result of an action that was started at `began`.
    pub fn observe(&mut self, observation: Observation, began: Timestamp, now: Timestamp) {
        use Observation::*;
        self.began.get_or_insert(began);
        let timing = Timing { began, now, longest_pause: self.longest_pause };
        let Self { inventory, roster, settings, .. } = self;
        match observation {
            Inbox(notices, leaving) => self.deliver(notices, leaving),
            Checked(instance, checked) => self.on_check(&instance, *checked, false, timing),
            Discarded(instance) => self.inbox(&instance).on_discard(timing),
            Saved(instance, _, Ok(false)) => {
                let is_its = roster.called_for(&instance, began).is_some();
                for it in roster.remove_if(|it| is_its && *it.journal().instance() == instance) {
                    self.inbox(&instance).start_over(it.into_record(), now);
                }
            }
            Saved(ref id, ..)
            | Heartbeat(ref id, _)
            | Completed(ref id, _)
            | HoldRenewed(ref id, _)
            | HoldReleased(ref id, _)
            | Marked(ref id, _)
            | Evicted(ref id, ..)
            | Deleted(ref id, ..) => {
                _ = roster.called_for(id, began).map(|it| it.observe(observation, timing));
            }
            Listed(api, result) => {
                let new = inventory.balancers.on_listing(api, result, timing);
                new.iter().for_each(|id| roster.on_new_balancer(id));
            }
            Read(id, result) => self.on_read(&id, result, timing),
            Delay(id, result) => {
                let delay = inventory.balancers.get_mut(&id).and_then(|it| it.on_delay(result, timing));
                delay.into_iter().for_each(|delay| roster.on_delay(&id, delay));
            }
            Deregistered(id, removed, failure) => {
                _ = inventory.balancers.get_mut(&id).map(|it| it.on_removal(&removed, failure, timing));
                removed.iter().for_each(|instance| {
                    _ = roster.called_for(instance, began).map(|it| it.on_removal(&id, now))
                });
            }

            Addresses(result) => {
                for (id, found) in inventory.addresses.finish(result, timing).unwrap_or_default() {
                    _ = roster.called_for(&id, began).map(|it| it.on_addresses(found, began));
                }
            }

            Inspected(id, result) => {
                let cx = Context::new(inventory, settings, roster.len(), now);
                if self.roster.called_for(&id, began).is_some_and(|it| it.on_view(result, &cx, timing)) {
                    self.inventory.nodes.forget(&id);
                }
            }
            other => inventory.observe(other, settings.cluster.as_deref().unwrap_or_default(), timing),
        }
    }

    fn context(&self, now: Timestamp) -> Context<'_> {
        Context::new(&self.inventory, &self.settings, self.roster.len(), now)
    }

    fn inbox(&mut self, instance: &InstanceId) -> &mut Inbox {
        self.inboxes.entry(instance.clone()).or_default()
    }

    fn deliver(&mut self, notices: Vec<Notice>, mut leaving: Leaving) {
        self.inboxes.values_mut().for_each(Inbox::clear);
        for notice in notices {
            leaving.entry(notice.instance.clone()).or_default();
            self.inbox(&notice.instance).deliver(notice);
        }
        self.roster.all().for_each(|it| _ = leaving.entry(it.journal().instance().clone()).or_default());
        self.inventory.balancers.reserves.on_leaving(leaving);
    }

    fn on_check(&mut self, instance: &InstanceId, checked: Checked, dry_run: bool, timing: Timing) {
        let seated = self.roster.get(instance).is_some();
        let inbox = self.inboxes.entry(instance.clone()).or_default();
        let Some(Intake { notices, opened }) = inbox.on_check(checked, seated, &self.settings, timing) else {
            return;
        };
        self.failures.extend(notices.failure.clone().filter(|_| !notices.dropped.is_empty()));
        let departure = match opened {
            Some((mut record, revision)) => {
                self.inventory.balancers.reserves.note_leaving(instance);
                record.balancers = self.recall(record.balancers);
                let waited = |until: Timestamp| until.duration_since(record.noticed());
                let late = waited(self.began.unwrap_or(timing.began)) > LEASE_TAKEN_WITHIN
                    || waited(timing.now) > TAKEN_ON_WITHIN;
                let origin = Origin { revision, keep_last: self.keep_last, dry_run, late };
                Some(self.roster.insert(Departure::new(record, origin, &self.context(timing.now))))
            }
            None => self.roster.called_for(instance, Timestamp::MAX),
        };
        if let Some(departure) = departure {
            departure.on_notices(notices, &self.settings, timing);
        }
    }

    /// Tells the inventory of a record's load balancers, and shares one copy of each ARN.
    fn recall(&mut self, balancers: BTreeMap<BalancerId, Membership>) -> BTreeMap<BalancerId, Membership> {
        let shared = |(mut id, membership): (BalancerId, Membership)| {
            if membership.stage != Stage::Deleted {
                let is_new;
                (id, is_new) = self.inventory.balancers.recall(id, membership.settles);
                is_new.then(|| self.roster.on_new_balancer(&id));
            }
            (id, membership)
        };
        balancers.into_iter().map(shared).collect()
    }

    fn on_read(&mut self, id: &BalancerId, result: Result<Option<Vec<Sighting>>, Failure>, timing: Timing) {
        let Some(result) = result.transpose() else {
            self.inventory.balancers.forget(id);
            return self.roster.on_deleted_balancer(id, timing.now);
        };
        let Some(sightings) = self.inventory.balancers.on_read(id, result, timing) else { return };
        let Some(known) = self.inventory.balancers.get(id) else { return };
        let cx = Context::new(&self.inventory, &self.settings, self.roster.len(), timing.now);
        let (pending, controller_at_work) = self.roster.on_read(known, sightings, &cx, timing);
        self.inventory.balancers.on_pending(id, pending, timing.now);
        if controller_at_work {
            self.inventory.balancers.note_controller(timing.now);
        }
    }

    /// From now on, only store, heartbeat and complete.
    pub fn wind_down(&mut self, now: Timestamp) {
        self.closing_since.get_or_insert(now);
    }

    /// Ends every departure where it stands, as when the command that runs them is stopped.
    pub fn cancel(&mut self, now: Timestamp) {
        self.cancelled = true;
        self.wind_down(now);
    }

    pub fn is_empty(&self) -> bool {
        self.roster.len() == 0 && self.inboxes.values().all(Inbox::is_empty)
    }

    /// What has failed, and would make it wrong to end the invocation as a success now.
    pub fn failures(&self) -> impl Iterator<Item = &Failure> {
        let unfinished = self.roster.all().filter_map(Departure::failure);
        self.inboxes.values().filter_map(Inbox::failure).chain(unfinished).chain(&self.failures)
    }

    /// What each departure is waiting for.
    pub fn blockers(&self, now: Timestamp) -> Vec<(&InstanceId, Vec<String>)> {
        let cx = self.context(now);
        self.roster.all().map(|it| (it.journal().instance(), Demand::of(it, &cx).blockers())).collect()
    }

    /// How long to gather observations before deciding again. A decision visits every departure, so a large board
    /// decides less often, and spends the tokens that gathered meanwhile all at once.
    pub fn rest(&self) -> SignedDuration {
        let count = if self.closing_since.is_some() { 0 } else { self.roster.len() };
        // Two milliseconds each, and more each once there are hundreds.
        let count = i64::try_from(count).unwrap_or(i64::MAX).min(500);
        let longest = if self.pace.is_behind() { QUICK_TICK } else { TICK * 2 };
        SignedDuration::from_millis(2 * count * (1 + count / 250)).min(longest)
    }

    /// Seats a departure that is only looked at: see [`Self::survey`].
    pub fn suppose(&mut self, notice: Notice, now: Timestamp) {
        let instance = notice.instance.clone();
        let checked = Checked::new(Ok(Previous::None), vec![(notice, Proof::NotNeeded)]);
        self.on_check(&instance, checked, true, Timing { began: now, now, longest_pause: TICK });
    }

    /// The reads that a plan still needs. `None` once each has been tried.
    pub fn survey(&mut self, limits: RateLimits, now: Timestamp) -> Option<Vec<Action>> {
        let cx = Context::new(&self.inventory, &self.settings, self.roster.len(), now);
        self.pace.begin_decision(now);
        let inspections =
            Vec::from_iter(self.roster.in_turn().into_iter().filter_map(|it| it.survey(&mut self.pace, &cx)));
        let complete = self.roster.all().all(|it| plan::is_surveyed(&Demand::of(it, &cx)));
        (!complete).then(|| [inspections, self.shared_calls(limits, now)].concat())
    }

    /// How many load balancers have been read, of how many.
    pub fn progress(&self) -> (usize, usize) {
        let cx = self.context(Timestamp::UNIX_EPOCH);
        let unread = self.roster.all().map(|it| Demand::of(it, &cx).search.unread().len()).max().unwrap_or(0);
        let all = self.inventory.balancers.all().len();
        (all.saturating_sub(unread), all)
    }

    pub fn previews(&self, now: Timestamp) -> Vec<Plan> {
        let cx = self.context(now);
        self.roster.all().map(|it| plan::preview(&Demand::of(it, &cx))).collect()
    }
}
