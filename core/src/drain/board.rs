//! Every departure and every load balancer, in one place.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};

use super::{
    departure::{Context, Departure, Parts, Roster, Seating},
    inbox::{Inbox, Intake},
    inventory::Inventory,
    model::{
        Action, BalancerId, Checked, Decision, Failure, Leaving, Notice, Observation, Preview, Previous,
        Proof, RateLimits, Reason, Record, Sighting, Stage, Timing,
    },
    plan,
    rules::deadline::patience,
    schedule::Schedule,
};
use crate::{ids::InstanceId, node::Pod, seconds, settings::Settings};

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
    /// The latest decision left a call to the API server unmade.
    is_pacing: bool,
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
            is_pacing: false,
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

    /// What to do now. `limits` is a copy of the rate limiter's state: no more is asked than it allows.
    pub fn decide(&mut self, limits: RateLimits, now: Timestamp) -> Decision {
        let mut actions = self.advance(now);
        let cx = Context::new(&self.inventory, &self.settings, self.roster.len(), now);
        actions.extend(self.roster.stores(self.closing_since.is_some(), &cx));
        for departure in self.roster.remove_if(|it| it.is_over(now)) {
            let it = departure.parts();
            self.failures.extend(it.failure().filter(|_| !it.journal.is_stored()).cloned());
            self.inbox(it.journal.instance()).close(it.journal.record(), now);
        }
        if self.closing_since.is_none() {
            for (instance, inbox) in self.inboxes.iter_mut().filter(|(_, inbox)| !inbox.is_empty()) {
                actions.extend(inbox.next_call(instance, self.roster.get(instance), &self.settings, now));
            }
            actions.extend(self.shared_calls(limits, now));
        }

        let working = self.roster.all().filter(|it| it.journal.is_working());
        let shortest =
            |most| working.clone().map(|it| it.journal.times().patience(most)).min().unwrap_or(most);
        self.longest_pause = shortest(patience::PAUSE_AFTER_FAILURE).max(TICK);
        let tick = if self.is_pacing { QUICK_TICK } else { (shortest(TICK * 5) / 5).max(QUICK_TICK) };
        let ends = working.clone().flat_map(|it| [it.journal.times().deadline(), it.exits.end()]);
        Decision { actions, wake: ends.filter(|at| *at > now).fold(now + tick, Timestamp::min) }
    }

    fn advance(&mut self, now: Timestamp) -> Vec<Action> {
        let (mut actions, count) = (Vec::new(), self.roster.len());
        self.is_pacing = false;
        for departure in self.roster.in_turn() {
            let cx = Context::new(&self.inventory, &self.settings, count, now);
            let Parts { journal, hook, .. } = departure.parts_mut();
            if let Some(since) = self.closing_since {
                // The hook must last until the next invocation.
                hook.prove(journal, since);
            }
            if self.cancelled {
                departure.conclude(Reason::Cancelled, &cx);
            } else if journal.is_working()
                && (self.closing_since.is_none() || now >= journal.times().deadline())
            {
                actions.extend(departure.advance(&cx, &mut |calls, urgency| {
                    let paid = self.schedule.afford_api_server(calls, urgency, now);
                    self.is_pacing |= !paid;
                    paid
                }));
            }
            actions.extend(departure.tend(&cx));
            if departure.parts().has_resolved_to_label() {
                self.inventory.nodes.note_label(departure.parts().journal.instance(), now);
            }
        }
        actions
    }

    fn shared_calls(&mut self, limits: RateLimits, now: Timestamp) -> Vec<Action> {
        let cx = Context::new(&self.inventory, &self.settings, self.roster.len(), now);
        let standings: Vec<_> = self.roster.working().into_iter().map(|it| it.standing(&cx)).collect();
        let calls = self.schedule.calls(&standings, limits, &cx);
        calls.iter().for_each(|call| self.inventory.begin(call, now));
        calls
    }

    /// Takes in the result of an action that was started at `began`.
    pub fn observe(&mut self, observation: Observation, began: Timestamp, now: Timestamp) {
        use Observation::*;
        self.began.get_or_insert(began);
        let timing = Timing { began, now, longest_pause: self.longest_pause };
        let Self { inventory, roster, settings, .. } = self;
        let count = roster.len();
        let mut tell = |instance: &InstanceId, change: &mut dyn FnMut(&mut Parts)| {
            roster.called_for(instance, began).map(change).unwrap_or(())
        };
        match observation {
            Inbox(notices, leaving) => self.deliver(notices, leaving),
            Checked(instance, checked) => self.take_check(&instance, *checked, false, timing),
            Discarded(instance) => self.inbox(&instance).take_discard(timing),
            Saved(instance, _, Ok(false)) => {
                for it in self
                    .roster
                    .remove_if(|it| *it.journal.instance() == instance && it.search.joined() <= began)
                {
                    self.inbox(&instance).start_over(it.into_record(), now);
                }
            }
            Saved(id, version, result) => {
                tell(&id, &mut |it| it.journal.take_save(version, result.clone().map(drop), timing))
            }
            Hints(result) => inventory.balancers.take_hints(result, timing),

            Terms(group, result) => inventory.terms.entry(group).or_default().take(result, timing),
            Heartbeat(id, result) => tell(&id, &mut |it| it.take_heartbeat(result.clone(), timing)),
            Completed(id, result) => tell(&id, &mut |it| it.hook.take_completion(result.clone(), timing)),
            HoldRenewed(id, result) => tell(&id, &mut |it| it.take_renewal(result.clone(), timing)),
            HoldReleased(id, result) => tell(&id, &mut |it| it.gate.take_release(result.clone(), timing)),

            Listed(api, result) => {
                inventory.balancers.take_listing(api, result, timing).iter().for_each(|id| self.introduce(id))
            }
            Tags(tags) => {
                inventory.balancers.take_tags(tags, settings.cluster.as_deref().unwrap_or_default())
            }
            Read(id, result) => self.take_read(&id, result, timing),
            Delay(id, result) => {
                if let Some(delay) = inventory.balancers.take_delay(&id, result, timing) {
                    self.roster.all_mut().for_each(|it| it.exits.take_delay(&id, delay, &mut it.journal));
                }
            }
            Deregistered(id, removed, failure) => {
                inventory.balancers.take_removal(&id, &removed, failure, timing);
                removed.iter().for_each(|instance| {
                    tell(instance, &mut |it| it.exits.take_removal(&id, &mut it.journal, now))
                });
            }

            Instances(result) => inventory.take_instances(result, timing),
            Addresses(result) => {
                for (id, found) in inventory.addresses.finish(result, timing).unwrap_or_default() {
                    tell(&id, &mut |it| it.claims.take(found.clone(), began));
                }
            }

            Nodes(result) => inventory.nodes.take(result, timing),
            Bindings(result) => inventory.balancers.take_bindings(result, timing),
            Services(result) => inventory.services.take(result, timing),
            Budgets(result) => inventory.budgets.take(result, timing),
            Attachments(result) => inventory.attachments.take(result, timing),
            Inspected(id, result) => {
                let cx = Context::new(inventory, settings, count, now);
                if self.roster.called_for(&id, began).is_some_and(|it| it.take_view(result, &cx, timing)) {
                    self.inventory.nodes.forget(&id);
                }
            }
            Marked(id, result) => tell(&id, &mut |it| it.node.take_patch(result.clone(), timing)),
            Evicted(id, pod, result) => tell(&id, &mut |it| it.take_eviction(&pod, result.clone(), timing)),
            Deleted(id, pod, result) => {
                tell(&id, &mut |it| it.take_pod_deletion(&pod, result.clone(), timing))
            }
        }
    }

    fn inbox(&mut self, instance: &InstanceId) -> &mut Inbox {
        self.inboxes.entry(instance.clone()).or_default()
    }

    fn deliver(&mut self, notices: Vec<Notice>, mut leaving: Leaving) {
        let mut by_instance: BTreeMap<_, _> =
            self.inboxes.keys().map(|it| (it.clone(), Vec::new())).collect();
        for notice in notices {
            by_instance.entry(notice.instance.clone()).or_default().push(notice);
        }
        for (instance, notices) in by_instance {
            if !notices.is_empty() || self.roster.get(&instance).is_some() {
                leaving.entry(instance.clone()).or_default();
            }
            self.inbox(&instance).deliver(notices);
        }
        self.inventory.balancers.take_leaving(leaving);
    }

    fn take_check(&mut self, instance: &InstanceId, checked: Checked, supposed: bool, timing: Timing) {
        let seated = self.roster.get(instance).is_some();
        let inbox = self.inboxes.entry(instance.clone()).or_default();
        let Some(Intake { notices, opened }) = inbox.take_check(checked, seated, &self.settings, timing)
        else {
            return;
        };
        self.failures.extend(notices.failure.clone().filter(|_| !notices.dropped.is_empty()));
        let departure = match opened {
            Some((mut record, revision)) => {
                self.recall(&mut record);
                let board_began = self.began.unwrap_or(timing.began);
                let seating = Seating { revision, keep_last: self.keep_last, supposed, board_began };
                let parts =
                    Parts::new(record, seating, &self.inventory.balancers, &self.settings, timing.now);
                Some(self.roster.insert(Departure::new(parts, revision > 0)))
            }
            None => self.roster.called_for(instance, Timestamp::MAX),
        };
        if let Some(departure) = departure {
            departure.take_notices(notices, &self.settings, timing);
        }
    }

    /// Tells the inventory of a record's instance and load balancers, and shares one copy of each ARN.
    fn recall(&mut self, record: &mut Record) {
        self.inventory.balancers.note_leaving(&record.instance);
        for (mut id, membership) in std::mem::take(&mut record.balancers) {
            if membership.stage != Stage::Deleted {
                let is_new;
                (id, is_new) = self.inventory.balancers.recall(id, membership.settles);
                is_new.then(|| self.introduce(&id));
            }
            record.balancers.insert(id, membership);
        }
    }

    fn introduce(&mut self, id: &BalancerId) {
        self.roster.all_mut().for_each(|it| it.search.meet(id, it.journal.record()));
    }

    fn take_read(&mut self, id: &BalancerId, result: Result<Option<Vec<Sighting>>, Failure>, timing: Timing) {
        let Some(result) = result.transpose() else {
            self.inventory.balancers.forget(id);
            return self.roster.all_mut().for_each(|it| it.take_deletion(id, timing.now));
        };
        let Some(sightings) = self.inventory.balancers.take_read(id, result, timing) else { return };
        let Some(known) = self.inventory.balancers.get(id) else { return };
        let cx = Context::new(&self.inventory, &self.settings, self.roster.len(), timing.now);
        let (pending, controller_at_work) = self.roster.take_read(known, sightings, &cx, timing);
        self.inventory.balancers.take_pending(id, pending, timing.now);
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
        let unfinished = self.roster.all().filter_map(Parts::failure);
        self.inboxes.values().filter_map(Inbox::failure).chain(unfinished).chain(&self.failures)
    }

    /// What each departure is waiting for.
    pub fn blockers(&self, now: Timestamp) -> Vec<(&InstanceId, Vec<String>)> {
        let cx = Context::new(&self.inventory, &self.settings, self.roster.len(), now);
        self.roster.all().map(|it| (it.journal.instance(), it.blockers(&cx))).collect()
    }

    /// How long to gather observations before deciding again. A decision visits every departure, so a large board
    /// decides less often, and spends the tokens that gathered meanwhile all at once.
    pub fn rest(&self) -> SignedDuration {
        let count = if self.closing_since.is_some() { 0 } else { self.roster.len() };
        // Two milliseconds each, and more each once there are hundreds.
        let count = i64::try_from(count).unwrap_or(i64::MAX).min(500);
        SignedDuration::from_millis(2 * count * (1 + count / 250)).min(if self.is_pacing {
            QUICK_TICK
        } else {
            TICK * 2
        })
    }

    /// Seats a departure that is only looked at: see [`Self::survey`].
    pub fn suppose(&mut self, notice: Notice, now: Timestamp) {
        let instance = notice.instance.clone();
        let checked = Checked::new(Ok(Previous::None), vec![(notice, Proof::NotNeeded)]);
        self.take_check(&instance, checked, true, Timing { began: now, now, longest_pause: TICK });
    }

    /// The reads that a plan still needs. `None` once each has been tried.
    pub fn survey(&mut self, limits: RateLimits, now: Timestamp) -> Option<Vec<Action>> {
        let cx = Context::new(&self.inventory, &self.settings, self.roster.len(), now);
        let mut inspections = Vec::new();
        for it in self.roster.all_mut() {
            it.orient(&cx);
            inspections.extend(it.node.inspect(&it.journal, false, || true, now));
        }
        let complete = self.roster.all().all(|it| plan::is_surveyed(&it.standing(&cx)));
        (!complete).then(|| [inspections, self.shared_calls(limits, now)].concat())
    }

    /// How many load balancers have been read, of how many.
    pub fn progress(&self) -> (usize, usize) {
        let unread = self.roster.all().map(|it| it.search.unread().len()).max().unwrap_or(0);
        let all = self.inventory.balancers.all().len();
        (all.saturating_sub(unread), all)
    }

    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.roster.all().flat_map(|it| it.pods.all()).map(|it| it.pod())
    }

    pub fn previews(&self, now: Timestamp) -> Vec<Preview> {
        let cx = Context::new(&self.inventory, &self.settings, self.roster.len(), now);
        self.roster.all().map(|it| plan::preview(&it.standing(&cx))).collect()
    }
}

impl AsMut<Self> for Board {
    fn as_mut(&mut self) -> &mut Self {
        self
    }
}
