//! Every departure and every load balancer, in one place.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};

use super::{
    departure::{Context, Departure, Parts, Seating, Standing},
    inbox::{Inbox, Intake},
    inventory::Inventory,
    model::{
        Action, BalancerId, Checked, Decision, Failure, Health, Leaving, Notice, Observation, Preview,
        Previous, Proof, RateLimits, Reason, Record, Removal, Sighting, Stage, Step, Target, Timing,
    },
    plan,
    rules::{deadline::patience, guard::Cover},
    schedule::Schedule,
};
use crate::{ids::InstanceId, node::Pod, seconds, settings::Settings};

/// No step needs a finer clock, and waking this often leaves no wake-up to forget.
const TICK: SignedDuration = seconds(1);
/// While calls to the API server are waiting for its rate limit.
const QUICK_TICK: SignedDuration = SignedDuration::from_millis(100);
/// Each store in flight holds a copy of its record.
const MOST_STORES: usize = 25;
/// A drain by hand has no next invocation to store its outcome, and someone is waiting.
const LAST_STORE_PATIENCE: SignedDuration = seconds(30);

/// Drain's whole state. It can be lost at any moment: the table holds enough to build another.
#[derive(Debug)]
pub struct Board {
    settings: Settings,
    keep_last: bool,
    began: Option<Timestamp>,
    inboxes: BTreeMap<InstanceId, Inbox>,
    departures: BTreeMap<InstanceId, Departure>,
    inventory: Inventory,
    schedule: Schedule,
    /// The latest decision left a call to the API server unmade.
    is_pacing: bool,
    longest_pause: SignedDuration,
    /// Set when the invocation is about to end.
    closing_since: Option<Timestamp>,
    /// What we gave up on.
    failures: BTreeSet<Failure>,
}

/// A macro, so that it borrows only what it names.
macro_rules! context {
    ($board:ident, $now:expr) => {
        Context {
            inventory: &$board.inventory,
            settings: &$board.settings,
            watch_closely: watch_gap($board.departures.len()),
            now: $now,
        }
    };
}

impl Board {
    pub fn new(settings: Settings) -> Self {
        Self {
            keep_last: false,
            began: None,
            inboxes: BTreeMap::new(),
            departures: BTreeMap::new(),
            inventory: Inventory::new(settings.cluster.is_some()),
            schedule: Schedule::new(&settings),
            is_pacing: false,
            longest_pause: TICK,
            closing_since: None,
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
        let mut actions = self.advance_departures(now);
        actions.extend(self.store_records(now));
        if self.closing_since.is_none() {
            for (instance, inbox) in self.inboxes.iter_mut().filter(|(_, inbox)| !inbox.is_empty()) {
                let departure = self.departures.get(instance).map(Departure::parts);
                actions.extend(inbox.next_call(instance, departure, &self.settings, now));
            }
            actions.extend(self.shared_calls(limits, now));
        }
        let working = || self.departures.values().map(|it| &it.parts().journal).filter(|it| it.is_working());
        let shortest = |most| working().map(|it| it.times().patience(most)).min().unwrap_or(most);
        self.longest_pause = shortest(patience::PAUSE_AFTER_FAILURE).max(TICK);
        let tick = if self.is_pacing { QUICK_TICK } else { (shortest(TICK * 5) / 5).max(QUICK_TICK) };
        let deadlines = working().map(|it| it.times().deadline()).filter(|at| *at > now);
        Decision { actions, wake: deadlines.fold(now + tick, Timestamp::min) }
    }

    /// The most pressing first: spot departures, and then those that have waited longest.
    fn order(&self) -> Vec<InstanceId> {
        let journals = self.departures.values().map(|it| &it.parts().journal);
        let mut order: Vec<_> =
            journals.map(|it| (it.policy().urgency, it.record().noticed(), it.instance())).collect();
        order.sort();
        order.into_iter().map(|(.., instance)| instance.clone()).collect()
    }

    fn advance_departures(&mut self, now: Timestamp) -> Vec<Action> {
        let mut actions = Vec::new();
        self.is_pacing = false;
        for instance in self.order() {
            let cx = context!(self, now);
            let Some(departure) = self.departures.get_mut(&instance) else { continue };
            let Parts { journal, hook, .. } = departure.parts_mut();
            if let Some(since) = self.closing_since {
                // The hook must last until the next invocation.
                hook.prove(journal, since);
            }
            if journal.is_working() && (self.closing_since.is_none() || now >= journal.times().deadline()) {
                actions.extend(departure.advance(&cx, &mut |calls, urgency| {
                    let paid = self.schedule.afford_api_server(calls, urgency, now);
                    self.is_pacing |= !paid;
                    paid
                }));
            }
            actions.extend(departure.tend(&cx));
            if departure.parts().has_resolved_to_label() {
                self.inventory.nodes.note_label(&instance);
            }
        }
        actions
    }

    fn store_records(&mut self, now: Timestamp) -> Vec<Action> {
        let cx = context!(self, now);
        let mut queue: Vec<&mut Parts> = self.departures.values_mut().map(Departure::parts_mut).collect();
        let gap = store_gap(queue.iter().map(|it| it.journal.record().balancers.len()).sum());
        let room =
            MOST_STORES.saturating_sub(queue.iter().filter(|it| it.journal.saving().is_busy()).count());
        // Whoever has waited longest for the table goes first.
        queue.sort_by_key(|it| (it.journal.policy().urgency, it.journal.saving().fresh()));
        let store = |it: &mut Parts| {
            if it.journal.pass_checkpoint(gap, now) {
                it.note_blockers(&cx);
            }
            it.journal.store(gap, self.closing_since.is_some(), now)
        };
        let stores = queue.into_iter().filter_map(store).take(room).collect();

        let is_over = |_: &InstanceId, departure: &mut Departure| {
            let it @ Parts { journal, .. } = departure.parts();
            let gives_up = !journal.policy().doomed
                && journal.decided_at().is_some_and(|at| now >= at + LAST_STORE_PATIENCE);
            (it.has_let_go() && journal.record().reached(Step::Completed) && journal.is_stored())
                || (gives_up && it.failure().is_some())
        };
        for (instance, departure) in self.departures.extract_if(.., is_over) {
            self.failures.extend(
                departure.parts().failure().filter(|_| !departure.parts().journal.is_stored()).cloned(),
            );
            self.inboxes.entry(instance).or_default().close(departure.parts().journal.record(), now);
        }
        stores
    }

    fn shared_calls(&mut self, limits: RateLimits, now: Timestamp) -> Vec<Action> {
        let cx = context!(self, now);
        let working = self
            .order()
            .into_iter()
            .map(|it| self.departures[&it].parts())
            .filter(|it| it.journal.is_working());
        let standings: Vec<Standing<'_>> = working.map(|it| it.standing(&cx)).collect();
        let calls = self.schedule.calls(&standings, limits, &cx);
        calls.iter().for_each(|call| self.inventory.begin(call, now));
        calls
    }

    /// Takes in the result of an action that was started at `began`.
    pub fn observe(&mut self, observation: Observation, began: Timestamp, now: Timestamp) {
        self.began.get_or_insert(began);
        let timing = Timing { began, now, longest_pause: self.longest_pause };
        let Inventory { balancers, nodes, services, budgets, attachments, terms, instances, addresses } =
            &mut self.inventory;
        match observation {
            Observation::Inbox(notices, leaving) => self.deliver(notices, leaving),
            Observation::Checked(instance, checked) => self.take_check(&instance, *checked, false, timing),
            Observation::Discarded(instance) => {
                self.inboxes.entry(instance).or_default().take_discard(timing)
            }
            Observation::Saved(instance, _, Ok(false)) => {
                let outvoted = self
                    .departures
                    .extract_if(&instance..=&instance, |_, it| it.parts().search.joined() <= began)
                    .next();
                outvoted.into_iter().for_each(|(instance, it)| {
                    self.inboxes.entry(instance).or_default().start_over(it.into_record(), now)
                });
            }
            Observation::Saved(instance, version, result) => {
                self.update(&instance, began, |it| it.journal.take_save(version, result.map(drop), timing))
            }
            Observation::Hints(result) => balancers.take_hints(result, timing),

            Observation::Terms(group, result) => terms.entry(group).or_default().take(result, timing),
            Observation::Heartbeat(instance, result) => {
                self.update(&instance, began, |it| it.take_heartbeat(result, timing))
            }
            Observation::Completed(instance, result) => {
                self.update(&instance, began, |it| it.hook.take_completion(result, timing))
            }
            Observation::HoldRenewed(instance, result) => {
                self.update(&instance, began, |it| it.take_renewal(result, timing))
            }
            Observation::HoldReleased(instance, result) => {
                self.update(&instance, began, |it| it.gate.take_release(result, timing))
            }

            Observation::Listed(api, result) => {
                balancers.take_listing(api, result, timing).iter().for_each(|id| self.introduce(id))
            }
            Observation::Tags(tags) => {
                balancers.take_tags(tags, self.settings.cluster.as_deref().unwrap_or_default())
            }
            Observation::Read(id, result) => match result.transpose() {
                Some(result) => balancers
                    .take_read(&id, result, timing)
                    .into_iter()
                    .for_each(|it| self.take_read(&id, it, timing)),
                None => {
                    balancers.forget(&id);
                    self.departures.values_mut().for_each(|it| it.parts_mut().take_deletion(&id, now));
                }
            },
            Observation::Delay(id, result) => {
                let Some(delay) = balancers.take_delay(&id, result, timing) else { return };
                self.departures
                    .values_mut()
                    .map(Departure::parts_mut)
                    .for_each(|it| it.exits.take_delay(&id, delay, &mut it.journal));
            }
            Observation::Deregistered(id, removed, failure) => {
                balancers.take_removal(&id, &removed, failure, timing);
                removed.iter().for_each(|instance| {
                    self.update(instance, began, |it| it.exits.take_removal(&id, &mut it.journal, now))
                });
            }

            Observation::Instances(result) => instances.merge(result, timing, |all, shown| {
                all.extend(shown.into_iter().map(|it| (it.id.clone(), it)))
            }),
            Observation::Addresses(result) => {
                for (instance, found) in addresses.finish(result, timing).unwrap_or_default() {
                    self.update(&instance, began, |it| it.claims.take(found, began));
                }
            }

            Observation::Nodes(result) => nodes.take(result, timing),
            Observation::Bindings(result) => balancers.take_bindings(result, timing),
            Observation::Services(result) => services.take(result, timing),
            Observation::Budgets(result) => budgets.take(result, timing),
            Observation::Attachments(result) => attachments.take(result, timing),
            Observation::Inspected(instance, result) => {
                let cx = context!(self, now);
                let departure = self
                    .departures
                    .get_mut(&instance)
                    .map(Departure::parts_mut)
                    .filter(|it| it.search.joined() <= began);
                if departure.is_some_and(|it| it.take_view(result, &cx, timing)) {
                    self.inventory.nodes.forget(&instance);
                }
            }
            Observation::Marked(instance, result) => {
                self.update(&instance, began, |it| it.node.take_patch(result, timing))
            }
            Observation::Evicted(instance, pod, result) => self.update(&instance, began, |it| {
                it.pods
                    .get_mut(&pod)
                    .into_iter()
                    .for_each(|pod| pod.take_eviction(result.clone(), &mut it.journal, timing));
            }),
            Observation::Deleted(instance, pod, result) => self.update(&instance, began, |it| {
                it.pods.get_mut(&pod).into_iter().for_each(|pod| pod.take_deletion(result.clone(), timing));
            }),
        }
    }

    /// Ignores the answer to a call that was made for the instance's previous departure.
    fn update(&mut self, instance: &InstanceId, began: Timestamp, change: impl FnOnce(&mut Parts)) {
        self.departures
            .get_mut(instance)
            .map(Departure::parts_mut)
            .filter(|it| it.search.joined() <= began)
            .map(change);
    }

    fn deliver(&mut self, notices: Vec<Notice>, mut leaving: Leaving) {
        let mut by_instance: BTreeMap<InstanceId, Vec<Notice>> =
            self.inboxes.keys().map(|it| (it.clone(), Vec::new())).collect();
        notices
            .into_iter()
            .for_each(|notice| by_instance.entry(notice.instance.clone()).or_default().push(notice));
        for (instance, notices) in by_instance {
            if !notices.is_empty() || self.departures.contains_key(&instance) {
                leaving.entry(instance.clone()).or_default();
            }
            self.inboxes.entry(instance).or_default().deliver(notices);
        }
        self.inventory.balancers.take_leaving(leaving);
    }

    fn take_check(&mut self, instance: &InstanceId, checked: Checked, supposed: bool, timing: Timing) {
        let (inbox, seated) =
            (self.inboxes.entry(instance.clone()).or_default(), self.departures.contains_key(instance));
        let Some(Intake { notices, opened }) = inbox.take_check(checked, seated, &self.settings, timing)
        else {
            return;
        };
        self.failures.extend(notices.failure.clone().filter(|_| !notices.dropped.is_empty()));
        if let Some((record, revision)) = opened {
            let board_began = self.began.unwrap_or(timing.began);
            self.seat(
                record,
                Seating { revision, keep_last: self.keep_last, supposed, board_began },
                timing.now,
            );
        }
        if let Some(departure) = self.departures.get_mut(instance) {
            departure.parts_mut().take_notices(notices, &self.settings, timing);
        }
    }

    fn seat(&mut self, mut record: Record, seating: Seating, now: Timestamp) {
        let recall = |(id, membership): (BalancerId, super::Membership)| {
            if membership.stage == Stage::Deleted {
                return (id, membership);
            }
            let (id, is_new) = self.inventory.balancers.recall(id, membership.settles);
            if is_new {
                self.introduce(&id);
            }
            (id, membership)
        };
        record.balancers = std::mem::take(&mut record.balancers).into_iter().map(recall).collect();
        let mut leaving = self.inventory.balancers.leaving().clone();
        leaving.entry(record.instance.clone()).or_default();
        self.inventory.balancers.take_leaving(leaving);
        let (instance, parts) = (
            record.instance.clone(),
            Parts::new(record, seating, &self.inventory.balancers, &self.settings, now),
        );
        self.departures.insert(instance, Departure::new(parts, seating.revision > 0));
    }

    fn introduce(&mut self, id: &BalancerId) {
        self.departures
            .values_mut()
            .map(Departure::parts_mut)
            .for_each(|it| it.search.meet(id, it.journal.record()));
    }

    /// Any read serves every departure.
    fn take_read(&mut self, id: &BalancerId, sightings: Vec<Sighting>, timing: Timing) {
        let cx = context!(self, timing.now);
        let (leaving, Some(known)) = (cx.inventory.balancers.leaving(), cx.inventory.balancers.get(id))
        else {
            return;
        };
        let mut claimed: HashMap<IpNet, InstanceId> = HashMap::new();
        for record in
            self.departures.values().map(|it| it.parts().journal.record()).filter(|_| known.is_by_address())
        {
            claimed.extend(record.addresses.iter().map(|network| (*network, record.instance.clone())));
        }
        let (mut cover, mut theirs) = (Cover::default(), HashMap::<InstanceId, Vec<(Target, Health)>>::new());
        for Sighting { instance, target, health } in sightings {
            let mut networks = std::iter::successors(target.address.map(IpNet::from), IpNet::supernet);
            let owner = instance.or_else(|| networks.find_map(|network| claimed.get(&network).cloned()));
            cover.add(health, owner.as_ref(), leaving);
            owner
                .into_iter()
                .for_each(|owner| theirs.entry(owner).or_default().push((target.clone(), health)));
        }

        let (mut pending, mut controller_at_work) = (Vec::new(), false);
        for (instance, departure) in &mut self.departures {
            let it = departure.parts_mut();
            if it.journal.is_working() && it.search.counts(known, timing.began) {
                let covered = cover.covers(leaving.get(instance).copied().flatten());
                let (targets, taken_out) =
                    it.take_read(known, theirs.remove(instance).unwrap_or_default(), covered, &cx, timing);
                controller_at_work |= taken_out;
                let turn = (it.journal.policy().urgency, it.journal.record().noticed());
                pending.extend(
                    (!targets.is_empty()).then(|| (turn, Removal { instance: instance.clone(), targets })),
                );
            }
        }
        pending.sort_by_key(|(turn, _)| *turn);
        self.inventory.balancers.take_pending(
            id,
            pending.into_iter().map(|(_, removal)| removal).collect(),
            timing.now,
        );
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
        let cx = context!(self, now);
        self.departures.values_mut().for_each(|it| it.conclude(Reason::Cancelled, &cx));
        self.wind_down(now);
    }

    pub fn is_empty(&self) -> bool {
        self.departures.is_empty() && self.inboxes.values().all(Inbox::is_empty)
    }

    /// What has failed, and would make it wrong to end the invocation as a success now.
    pub fn failures(&self) -> impl Iterator<Item = &Failure> {
        let unfinished = self.departures.values().filter_map(|it| it.parts().failure());
        self.inboxes.values().filter_map(Inbox::failure).chain(unfinished).chain(&self.failures)
    }

    /// What each departure is waiting for.
    pub fn blockers(&self, now: Timestamp) -> Vec<(&InstanceId, Vec<String>)> {
        let cx = context!(self, now);
        self.departures.iter().map(|(instance, it)| (instance, it.parts().blockers(&cx))).collect()
    }

    /// How long to gather observations before deciding again. A decision visits every departure, so a large board
    /// decides less often, and spends the tokens that gathered meanwhile all at once.
    pub fn rest(&self) -> SignedDuration {
        let longest = if self.is_pacing { QUICK_TICK } else { TICK };
        let departures = if self.closing_since.is_some() { 0 } else { self.departures.len() };
        times(SignedDuration::from_millis(2), departures).min(longest)
    }

    /// Seats a departure that is only looked at: see [`Self::survey`].
    pub fn suppose(&mut self, notice: Notice, now: Timestamp) {
        let (instance, timing) = (notice.instance.clone(), Timing { began: now, now, longest_pause: TICK });
        self.take_check(
            &instance,
            Checked::new(Ok(Previous::None), vec![(notice, Proof::NotNeeded)]),
            true,
            timing,
        );
    }

    /// The reads that a plan still needs. `None` once each has been tried.
    pub fn survey(&mut self, limits: RateLimits, now: Timestamp) -> Option<Vec<Action>> {
        let cx = context!(self, now);
        let mut inspections = Vec::new();
        for it in self.departures.values_mut().map(Departure::parts_mut) {
            it.orient(&cx);
            inspections.extend(it.node.inspect(&it.journal, false, || true, now));
        }
        let complete = self.departures.values().all(|it| plan::is_surveyed(&it.parts().standing(&cx)));
        (!complete).then(|| [inspections, self.shared_calls(limits, now)].concat())
    }

    /// How many load balancers have been read, of how many.
    pub fn progress(&self) -> (usize, usize) {
        let unread = self.departures.values().map(|it| it.parts().search.unread().len()).max().unwrap_or(0);
        let all = self.inventory.balancers.all().len();
        (all.saturating_sub(unread), all)
    }

    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.departures.values().flat_map(|it| it.parts().pods.all()).map(|it| it.pod())
    }

    pub fn previews(&self, now: Timestamp) -> Vec<Preview> {
        let cx = context!(self, now);
        self.departures.values().map(|it| plan::preview(&it.parts().standing(&cx))).collect()
    }
}

impl AsMut<Self> for Board {
    fn as_mut(&mut self) -> &mut Self {
        self
    }
}

fn times(each: SignedDuration, count: usize) -> SignedDuration {
    each * i32::try_from(count).unwrap_or(i32::MAX)
}

/// Looking at every Node takes two calls each, and should leave most of the API server's limit to evictions.
fn watch_gap(departures: usize) -> SignedDuration {
    times(SignedDuration::from_millis(60), departures).max(TICK)
}

/// The least time between two stores of a record. A small board stores at once. A busy one lets a few seconds'
/// finds gather, and a huge one keeps to 1,000 memberships a second.
fn store_gap(memberships: usize) -> SignedDuration {
    let huge = times(SignedDuration::from_millis(1), memberships.saturating_sub(50_000));
    times(SignedDuration::from_millis(2), memberships).min(seconds(3)).max(huge)
}
