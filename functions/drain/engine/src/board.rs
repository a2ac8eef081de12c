//! Every departure and every load balancer, in one place.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{
        BalancerId, Leaving, Notice, Plan, Previous, RateLimits, Reason, Record, Reserves, Sighting, Stage,
    },
    ids::InstanceId,
    seconds,
    settings::Settings,
};

use crate::{
    action::{Action, Checked, Decision, Failure, Observation, Proof, Reply},
    departure::{Context, Departure, Origin, Roster, Throttle, observe},
    inbox::{Inbox, Intake},
    inventory::{Claim, Inventory},
    plan,
    recurring::Timing,
    rules::{deadline::patience, reach::LONGEST_PASS},
    schedule::{Demand, Schedule},
};

/// If a notice waits longer than this for the board to begin, or than that to be taken on, another invocation may
/// have worked on it meanwhile.
const LEASE_TAKEN_WITHIN: SignedDuration = seconds(2);
const TAKEN_ON_WITHIN: SignedDuration = seconds(5);
/// No step needs a finer clock, and waking this often leaves no wake-up to forget.
const TICK: SignedDuration = seconds(1);
/// In a drain of a few seconds, or while calls to the API server are waiting for its rate limit.
const QUICK_TICK: SignedDuration = SignedDuration::from_millis(100);
/// The stops of pods gather for this long before they are stored.
const GATHER_STOPS: SignedDuration = seconds(10);
/// Even the shortest drain gets this many ticks in each of its waits.
const TICKS_IN_A_WAIT: i32 = 5;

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
    throttle: Throttle,
    longest_pause: SignedDuration,
    /// Set when the invocation is about to end.
    closing_since: Option<Timestamp>,
    cancelled: bool,
    stops_unsaved_since: Option<Timestamp>,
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
            throttle: Throttle::new(&settings),
            longest_pause: TICK,
            closing_since: None,
            cancelled: false,
            stops_unsaved_since: None,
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
        if self.is_empty() {
            return None;
        }
        Some(self.inventory.balancers.reserves.clone().between(now - LONGEST_PASS, now))
    }

    /// What to do now. `limits` is a copy of the rate limiter's state: no more is asked than it allows.
    pub fn decide(&mut self, limits: RateLimits, now: Timestamp) -> Decision {
        let mut actions = self.advance(now);
        let cx = Context::new(&self.inventory, &self.settings, self.roster.len(), now);
        actions.extend(self.roster.stores(self.closing_since.is_some(), &cx));
        self.remove_finished(now);
        actions.extend(self.save_stops(now));
        if self.closing_since.is_none() {
            for (instance, inbox) in &mut self.inboxes {
                let record = self.roster.get(instance).map(Departure::record);
                actions.extend(inbox.next_call(instance, record, &self.settings, now));
            }
            actions.extend(self.shared_calls(limits, now));
        }
        self.longest_pause = self.shortest(patience::PAUSE_AFTER_FAILURE).max(TICK);
        Decision { actions, wake: self.wake(now) }
    }

    fn advance(&mut self, now: Timestamp) -> Vec<Action> {
        let mut actions = Vec::new();
        let count = self.roster.len();
        self.throttle.begin_decision(now);
        self.inventory.queue.forget_old(now);
        for departure in self.roster.by_priority() {
            let cx = Context::new(&self.inventory, &self.settings, count, now);
            let may_act = self.closing_since.is_none() || now >= departure.record().deadline;
            if self.cancelled {
                departure.conclude(Reason::Cancelled, &cx);
            } else if may_act && departure.is_working() {
                actions.extend(departure.advance(&mut self.throttle, &cx));
            }
            actions.extend(departure.keep_alive(self.closing_since, &cx));

            let (leaver, (claim, pods)) = (departure.leaver(), departure.claim(&cx));
            let stops = departure.new_stops(&cx);
            self.inventory.queue.note(leaver.instance(), claim, pods);
            for (uid, stop) in stops {
                self.inventory.own_stops.add(uid, stop);
                self.stops_unsaved_since.get_or_insert(now);
            }
            if leaver.exclusion.is_resolved() {
                self.inventory.nodes.note_label(leaver.instance(), now);
            }
        }
        actions
    }

    fn remove_finished(&mut self, now: Timestamp) {
        for departure in self.roster.remove_if(|departure| departure.is_over(now)) {
            if !departure.leaver().journal.is_stored() {
                self.failures.extend(departure.failure().cloned());
            }
            self.inventory.queue.leave(&departure.record().instance);
            self.inbox(&departure.record().instance).close(departure.record(), now);
        }
    }

    fn save_stops(&mut self, now: Timestamp) -> Option<Action> {
        let is_last_chance = self.closing_since.is_some() || self.roster.working().next().is_none();
        if now < self.stops_unsaved_since? + GATHER_STOPS && !is_last_chance {
            return None;
        }
        self.stops_unsaved_since = None;
        Some(Action::SaveStops(self.inventory.own_stops.clone()))
    }

    fn shared_calls(&mut self, limits: RateLimits, now: Timestamp) -> Vec<Action> {
        let cx = Context::new(&self.inventory, &self.settings, self.roster.len(), now);
        let mut demands = Vec::from_iter(self.roster.working().map(|departure| Demand::of(departure, &cx)));
        demands.sort_by_key(|demand| demand.leaver.journal.priority());
        let calls = self.schedule.calls(&demands, limits, &cx);
        for call in &calls {
            self.inventory.start(call);
        }
        calls
    }

    /// `most`, or less if a departure on the board has little time.
    fn shortest(&self, most: SignedDuration) -> SignedDuration {
        let each = self.roster.working().map(|departure| departure.leaver().times().patience(most));
        each.min().unwrap_or(most)
    }

    fn wake(&self, now: Timestamp) -> Timestamp {
        let tick = if self.throttle.is_behind() {
            QUICK_TICK
        } else {
            (self.shortest(TICK * TICKS_IN_A_WAIT) / TICKS_IN_A_WAIT).max(QUICK_TICK)
        };
        let alarms = self.roster.working().flat_map(Departure::wake_times);
        alarms.filter(|time| *time > now).fold(now + tick, Timestamp::min)
    }

    /// Takes in the result of an action that was started at `began`.
    pub fn observe(&mut self, observation: Observation, began: Timestamp, now: Timestamp) {
        self.began.get_or_insert(began);
        let timing = Timing { began, now, longest_pause: self.longest_pause };
        let balancers = &mut self.inventory.balancers;
        match observation {
            Observation::Inbox(notices, leaving) => self.deliver(notices, leaving),
            Observation::Checked(instance, checked) => self.on_check(&instance, *checked, false, timing),
            Observation::Discarded(instance) => self.inbox(&instance).on_discard(timing),
            Observation::Outvoted(instance) => self.start_over(&instance, timing),
            Observation::Looked(reply) => self.on_reply(reply, timing),
            Observation::Own(instance, result) => {
                let cx = Context::new(&self.inventory, &self.settings, self.roster.len(), now);
                let Some(departure) = self.roster.called_for(&instance, began) else { return };
                let had_node = !departure.leaver().node.is_unknown();
                observe::own_call(departure.leaver_mut(), result, &cx, timing);
                if had_node && departure.leaver().node.is_unknown() {
                    self.inventory.nodes.forget(&instance);
                }
            }

            Observation::Listed(api, result) => {
                for id in balancers.on_listing(api, result, timing) {
                    self.roster.on_new_balancer(&id);
                }
            }
            Observation::Tags(tags) => {
                balancers.on_tags(tags, self.settings.cluster.as_deref().unwrap_or_default());
            }
            Observation::Read(id, Ok(None)) => {
                balancers.forget(&id);
                self.roster.on_deleted_balancer(&id, now);
            }
            Observation::Read(id, Ok(Some(sightings))) => self.on_read(&id, Ok(sightings), timing),
            Observation::Read(id, Err(failure)) => self.on_read(&id, Err(failure), timing),
            Observation::Delay(id, result) => {
                let Some(balancer) = balancers.get_mut(&id) else { return };
                let delay = balancer.on_delay(result, timing);
                if let Some(delay) = delay {
                    self.roster.on_delay(&id, delay);
                }
            }
            Observation::Crossing(id, result) => {
                if let Some(balancer) = balancers.get_mut(&id) {
                    balancer.on_crossing(result, timing);
                }
            }
            Observation::PodsDeregistered(id, result) => {
                if let Some(balancer) = balancers.get_mut(&id) {
                    balancer.on_removal(&[], result.as_ref().err().cloned(), timing);
                }
                for removal in result.unwrap_or_default() {
                    if let Some(departure) = self.roster.called_for(&removal.instance, began) {
                        observe::pods_removed(departure.leaver_mut(), &id, &removal.targets, now);
                    }
                }
            }
            Observation::Deregistered(id, removed, failure) => {
                if let Some(balancer) = balancers.get_mut(&id) {
                    balancer.on_removal(&removed, failure, timing);
                }
                for instance in &removed {
                    if let Some(departure) = self.roster.called_for(instance, began) {
                        let leaver = departure.leaver_mut();
                        leaver.memberships.on_removal(&id, &mut leaver.journal, now);
                    }
                }
            }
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
        for departure in self.roster.all() {
            leaving.entry(departure.record().instance.clone()).or_default();
        }
        self.inventory.balancers.reserves.on_leaving(leaving);
    }

    /// Another writer stored its record first, so the departure is taken on again from that.
    fn start_over(&mut self, instance: &InstanceId, timing: Timing) {
        if self.roster.called_for(instance, timing.began).is_none() {
            return;
        }
        for mut departure in self.roster.remove_if(|departure| departure.record().instance == *instance) {
            let refunds = departure.refunds();
            self.inventory.queue.leave(instance);
            self.inbox(instance).start_over(departure.into_record(), refunds, timing.now);
        }
    }

    fn on_reply(&mut self, reply: Reply, timing: Timing) {
        if let Reply::Addresses(Ok(found)) = &reply {
            for (instance, addresses) in found {
                if let Some(departure) = self.roster.called_for(instance, timing.began) {
                    departure.leaver_mut().addresses.on_read(addresses.clone(), timing.began);
                }
            }
        }
        if let Reply::Instances(Ok(shown)) = &reply {
            for instance in shown {
                if let Some(departure) = self.roster.called_for(&instance.id, timing.began) {
                    observe::instance(departure.leaver_mut(), instance.state, timing);
                }
            }
        }
        let is_of_bindings = matches!(reply, Reply::Bindings(_));
        self.inventory.on_reply(reply, timing);
        if is_of_bindings {
            for id in self.inventory.balancers.add_bound() {
                self.roster.on_new_balancer(&id);
            }
        }
    }

    fn on_check(&mut self, instance: &InstanceId, checked: Checked, dry_run: bool, timing: Timing) {
        let is_on_board = self.roster.get(instance).is_some();
        let inbox = self.inboxes.entry(instance.clone()).or_default();
        let intake = inbox.on_check(checked, is_on_board, &self.settings, timing);
        let Some(Intake { notices, opened }) = intake else { return };
        if !notices.dropped.is_empty() {
            self.failures.extend(notices.failure.clone());
        }
        if let Some((mut record, revision)) = opened {
            self.inventory.balancers.reserves.note_leaving(instance);
            self.restore_from_record(&mut record);
            let waited = |until: Timestamp| until.duration_since(record.noticed());
            let late = waited(self.began.unwrap_or(timing.began)) > LEASE_TAKEN_WITHIN
                || waited(timing.now) > TAKEN_ON_WITHIN;
            let origin = Origin { revision, keep_last: self.keep_last, dry_run, late };
            if !dry_run {
                self.inventory.queue.note(instance, Claim::of_newcomer(&record), Vec::new());
            }
            self.roster.insert(Departure::new(record, origin, &self.context(timing.now)));
        }
        if let Some(departure) = self.roster.get_mut(instance) {
            observe::notices(departure.leaver_mut(), notices, &self.settings, timing);
        }
    }

    /// Tells the inventory of a record's load balancers, and has the record share one copy of each ARN.
    fn restore_from_record(&mut self, record: &mut Record) {
        for (id, membership) in std::mem::take(&mut record.balancers) {
            if membership.stage != Stage::Deleted && self.inventory.balancers.get(&id).is_none() {
                self.inventory.balancers.add_unlisted(id.clone(), membership.settles);
                self.roster.on_new_balancer(&id);
            }
            let shared = self.inventory.balancers.get(&id).map(|known| known.id().clone());
            record.balancers.insert(shared.unwrap_or(id), membership);
        }
        for target in record.pods.values().flat_map(|pod| &pod.targets).filter(|target| !target.is_out) {
            if self.inventory.balancers.get(&target.balancer).is_none() {
                self.inventory.balancers.add_unlisted(target.balancer.clone(), target.settles);
                self.roster.on_new_balancer(&target.balancer);
            }
        }
    }

    fn on_read(&mut self, id: &BalancerId, result: Result<Vec<Sighting>, Failure>, timing: Timing) {
        let sightings = self.inventory.balancers.on_read(id, result, timing);
        let (Some(sightings), Some(balancer)) = (sightings, self.inventory.balancers.get(id)) else { return };
        let cx = Context::new(&self.inventory, &self.settings, self.roster.len(), timing.now);
        let shown = self.roster.on_read(balancer, sightings, &cx, timing);
        if let Some(balancer) = self.inventory.balancers.get_mut(id) {
            balancer.set_last_servers(shown.last_servers);
        }
        self.inventory.balancers.on_pending(id, shown.pending, timing.now);
        if shown.controller_at_work {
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
        self.roster.all().map(|departure| (&departure.record().instance, departure.blockers(&cx))).collect()
    }

    /// How long to gather observations before deciding again. A decision visits every departure, so a large board
    /// decides less often, and spends the tokens that gathered meanwhile all at once.
    pub fn rest(&self) -> SignedDuration {
        if self.closing_since.is_some() {
            return SignedDuration::ZERO;
        }
        // Two milliseconds each, and more each once there are hundreds.
        let count = i64::try_from(self.roster.len()).unwrap_or(i64::MAX).min(500);
        let longest = if self.throttle.is_behind() { QUICK_TICK } else { TICK * 2 };
        SignedDuration::from_millis(2 * count * (1 + count / 250)).min(longest)
    }

    /// Takes on a departure that is only looked at: see [`Self::survey`].
    pub fn suppose(&mut self, notice: Notice, now: Timestamp) {
        let instance = notice.instance.clone();
        let checked = Checked { previous: Ok(Previous::None), proofs: vec![(notice, Proof::NotNeeded)] };
        self.on_check(&instance, checked, true, Timing { began: now, now, longest_pause: TICK });
    }

    /// The reads that a plan still needs. `None` once each has been tried.
    pub fn survey(&mut self, limits: RateLimits, now: Timestamp) -> Option<Vec<Action>> {
        let cx = Context::new(&self.inventory, &self.settings, self.roster.len(), now);
        self.throttle.begin_decision(now);
        let mut calls = Vec::new();
        for departure in self.roster.by_priority() {
            calls.extend(departure.survey(&mut self.throttle, &cx));
        }
        if self.roster.all().all(|departure| plan::has_read_enough(departure, &cx)) {
            return None;
        }
        calls.extend(self.shared_calls(limits, now));
        Some(calls)
    }

    /// How many load balancers have been read, of how many.
    pub fn progress(&self) -> (usize, usize) {
        let unread = self.roster.all().map(|departure| departure.leaver().search.unread().len());
        let all = self.inventory.balancers.all().len();
        (all.saturating_sub(unread.max().unwrap_or(0)), all)
    }

    pub fn plans(&self, now: Timestamp) -> Vec<Plan> {
        let cx = self.context(now);
        self.roster.all().map(|departure| plan::of(departure.leaver(), &cx)).collect()
    }
}
