//! A departure's steps, from top to bottom. Each looks at the present state and says what is missing, so
//! any of them can be repeated, by this invocation or the next.

use jiff::{SignedDuration, Timestamp};

use super::{
    Action, Api, Blocker, Board, Change, Finished, Membership, Outcome, Report, Stage, Step, TargetType,
    board::Shared,
    departure::{Departure, NodeState},
    record::MOST_REMARKS,
};
use crate::{seconds, settings::Settings};

/// How long an unanswering cluster may keep an instance in its load balancers.
const CLUSTER_PATIENCE: SignedDuration = seconds(15);
/// Left after the last planned wait, for the calls that follow it.
pub(super) const DEADLINE_MARGIN: SignedDuration = seconds(30);
/// A table that is down must not hold a hook.
const LONGEST_WAIT_FOR_TABLE: SignedDuration = seconds(5);
/// Progress that nothing waits for is stored this often.
const CHECKPOINT: SignedDuration = seconds(15);
const OVERDUE_REPORT_GAP: SignedDuration = seconds(60);
/// Each store in flight holds a copy of its record.
const MOST_STORES: usize = 25;

impl Board {
    pub(super) fn plan_steps(&mut self, now: Timestamp, actions: &mut Vec<Action>) {
        let store_gap = store_gap(self.size());
        let mut table_room =
            MOST_STORES.saturating_sub(self.departures.values().filter(|it| it.save.busy).count());
        let mut closed = Vec::new();

        // Whoever has waited longest for the table goes first.
        let mut queue: Vec<&mut Departure> = self.departures.values_mut().collect();
        queue.sort_by_key(|it| (it.urgency(), it.save.fresh));
        for departure in queue {
            if departure.is_working() && (self.leaving_since.is_none() || now >= departure.record.deadline) {
                let changes = departure.advance(&self.shared, &self.settings, self.has_cluster, now);
                actions.extend(departure.change_node(changes));
            }
            actions.extend(departure.tend_hook(self.leaving_since, now));
            departure.report(&self.shared, &self.settings, now, actions);

            let checkpoint = store_gap.max(departure.margin(CHECKPOINT));
            if departure.is_working() && now >= departure.described + checkpoint {
                departure.note_blockers(&self.shared, &self.settings, now);
            }
            let gap = match departure.saved < departure.awaited {
                _ if self.leaving_since.is_some() || !departure.is_working() => SignedDuration::ZERO,
                true if departure.is_spot() => store_gap.min(seconds(1)),
                true => store_gap,
                false => checkpoint,
            };
            let unsaved = departure.saved < departure.version;
            if departure.save.start(table_room > 0 && unsaved && departure.save.is_older_than(gap, now), now)
            {
                table_room -= 1;
                let (loaded, version) = (departure.loaded, departure.version);
                actions.push(Action::Save { record: Box::new(departure.record.clone()), loaded, version });
            }
            if departure.record.reached(Step::Completed) && !unsaved {
                closed.push(departure.record.instance.clone());
            }
        }
        closed.iter().for_each(|instance| self.vacate(instance, now));
    }
}

/// The least time between two stores of a record. A small board stores at once. A busy one lets a few
/// seconds' finds gather, and a huge one keeps to 5,000 memberships a second.
fn store_gap(memberships: i32) -> SignedDuration {
    let gathering = (SignedDuration::from_millis(2) * memberships).min(seconds(3));
    gathering.max(SignedDuration::from_micros(200) * memberships)
}

impl Departure {
    /// Cordon, Find, Guard, Exclude, Deregister, Wait, Evict, Retire; and the outcome.
    fn advance(
        &mut self,
        shared: &Shared,
        settings: &Settings,
        has_cluster: bool,
        now: Timestamp,
    ) -> Vec<Change> {
        self.locate_node(shared, has_cluster);
        self.claim_addresses(shared, now);
        if self.has_searched(shared) {
            self.reach(Step::Found, now);
        }
        let held = self.guard(settings, now);
        // The controller deregisters a labelled node from every group at once. So the label waits until we
        // know them all: the guard needs that, and an NLB target with no delay would vanish unseen.
        let searched =
            self.record.reached(Step::Found) || now >= self.record.noticed() + self.record.span() / 3;
        if self.is_spot() || (searched && !held) {
            self.label_wanted.get_or_insert(now);
        }
        // Deregistering is the agenda's work: one call serves everyone who is leaving a group.
        let left = self.wait(shared, settings, now);
        let changes = self.empty_node(shared, left, held, now);

        let done = left && self.node_blockers(shared).is_empty();
        self.done_since = done.then(|| self.done_since.unwrap_or(now));
        // An instance that died early has left its load balancers too. Only a heartbeat tells the two apart.
        let proved =
            self.done_since.is_some_and(|at| self.record.action().is_none() || self.heartbeat.since(at));
        if proved || now >= self.record.deadline {
            self.note_blockers(shared, settings, now);
            let outcome = match self.record.reclaim_at() {
                _ if proved && self.record.overridden.is_empty() => Outcome::Clean,
                Some(reclaim_at) if reclaim_at <= self.record.deadline => Outcome::Interrupted,
                _ => Outcome::Forced,
            };
            self.decide(outcome, now);
            return Vec::new();
        }
        changes
    }

    pub(super) fn locate_node(&mut self, shared: &Shared, has_cluster: bool) {
        match (&self.node, shared.node_names.get(&self.record.instance)) {
            _ if !has_cluster => self.node = NodeState::Absent,
            (NodeState::Unknown | NodeState::Absent, Some(name)) => {
                self.record.node = Some(name.clone());
                self.node = NodeState::Named(name.clone());
            }
            (NodeState::Unknown, None) if shared.nodes.since(self.joined) => self.node = NodeState::Absent,
            _ => {}
        }
    }

    /// A group that cannot be read still blocks the outcome, but not the other groups.
    pub(super) fn has_searched(&self, shared: &Shared) -> bool {
        let listed = shared.listings.iter().all(|list| list.since(self.joined) || list.failure.is_some());
        let tried = |id| {
            let watched = shared.balancers.get(id);
            watched.is_none_or(|it| {
                it.visit.failure.is_some() || (shared.addresses.failure.is_some() && !self.can_search(it))
            })
        };
        listed && self.unread.iter().all(tried)
    }

    fn guard(&mut self, settings: &Settings, now: Timestamp) -> bool {
        let at_risk = |it: &Membership| it.last_healthy && it.stage == Stage::Registered;
        let Some((id, _)) = self.record.balancers.iter().find(|(_, it)| at_risk(it)) else { return false };
        if self.record.balancers.values().any(|it| self.is_held(it, settings, now)) {
            self.reach(Step::Guarded, now);
            return true;
        }
        let warning = format!("{id} was left with no other healthy target");
        self.record.warn(warning);
        false
    }

    /// Whether the guard keeps it in this balancer. The hold ends in time for the balancer's own wait.
    pub(super) fn is_held(&self, membership: &Membership, settings: &Settings, now: Timestamp) -> bool {
        membership.last_healthy
            && membership.stage == Stage::Registered
            && !self.is_spot()
            && now < self.record.at(Step::Guarded).unwrap_or(now) + settings.last_target_wait
            && (membership.delay.is_none()
                || now + membership.wait(settings.nlb_settle) + self.margin(DEADLINE_MARGIN)
                    < self.record.deadline)
            && now + self.margin(DEADLINE_MARGIN) < self.record.deadline
    }

    pub(super) fn patience(&self) -> SignedDuration {
        self.margin(CLUSTER_PATIENCE)
    }

    /// An unlabelled Node would only be registered again.
    pub(super) fn may_deregister(&self, now: Timestamp) -> bool {
        let out_of_patience = self.label_wanted.is_some_and(|since| now >= since + self.patience());
        let labelled = self.node == NodeState::Absent || self.record.reached(Step::Excluded);
        !self.supposed && (labelled || out_of_patience)
    }

    /// Whether it has left every load balancer, as a listing from after the last of them confirms.
    fn wait(&mut self, shared: &Shared, settings: &Settings, now: Timestamp) -> bool {
        let listed = |since| shared.listings.iter().all(|listing| listing.since(since));
        let clear = listed(self.joined) && self.balancer_blockers(shared, settings, now).next().is_none();
        self.clear_since = clear.then(|| self.clear_since.unwrap_or(now));
        let left = self.clear_since.is_some_and(listed);
        if left {
            self.reach(Step::LeftBalancers, now);
        }
        left
    }

    /// A confirming read counts only if it is from this time or later. It is as close to the end of the last
    /// wait as the number of groups allows, so that a target that came back meanwhile is seen.
    pub(super) fn last_look(&self, settings: &Settings) -> Option<Timestamp> {
        let mut dues = self.record.balancers.values().map(|it| it.due(settings.nlb_settle));
        Some(dues.try_fold(Timestamp::UNIX_EPOCH, |last, due| Some(last.max(due?)))? - self.lap())
    }

    /// A generous guess at how long it takes to read all of its groups.
    pub(super) fn lap(&self) -> SignedDuration {
        seconds(u32::try_from(self.record.balancers.len()).unwrap_or(u32::MAX))
    }

    fn balancer_blockers<'a>(
        &'a self,
        shared: &'a Shared,
        settings: &'a Settings,
        now: Timestamp,
    ) -> impl Iterator<Item = Blocker<'a>> {
        let failure = |id| {
            let watched = shared.balancers.get(id)?;
            let by_address =
                shared.addresses.failure.as_ref().filter(|_| watched.balancer.targets == TargetType::Ip);
            watched.visit.failure.as_ref().or(watched.removal.failure.as_ref()).or(by_address)
        };
        let unread =
            self.unread.iter().map(move |balancer| Blocker::Unread { balancer, failure: failure(balancer) });
        let last_look = self.last_look(settings);
        let members = self.record.balancers.iter().filter_map(move |(balancer, it)| {
            let recent = it.stage == Stage::Deleted || last_look.is_none_or(|since| it.read >= since);
            Some(match it.due(settings.nlb_settle) {
                Some(_) if it.is_over(settings.nlb_settle, now) && recent => return None,
                Some(due) => Blocker::Leaving { balancer, due, failure: failure(balancer) },
                None if self.is_held(it, settings, now) => Blocker::LastHealthy(balancer),
                None if it.keeps_returning() => Blocker::KeepsReturning(balancer),
                None => Blocker::Registered {
                    balancer,
                    failure: failure(balancer).or(self.save.failure.as_ref()),
                },
            })
        });
        let blind = self.record.blind_since.map(|since| since + settings.nlb_settle).filter(|until| {
            now < *until && shared.balancers.values().any(|watched| watched.balancer.settles)
        });
        unread.chain(members).chain(blind.map(Blocker::Blind))
    }

    pub(super) fn describe(&self, shared: &Shared, settings: &Settings, now: Timestamp) -> Vec<String> {
        let unlisted = Api::BOTH.into_iter().filter_map(|api| {
            let listing = &shared.listings[api as usize];
            let stale = !listing.since(self.clear_since.unwrap_or(self.joined));
            stale.then_some(Blocker::Unlisted { api, failure: listing.failure.as_ref() })
        });
        // Each kind is cut short apart, so that 3,000 groups cannot hide one budget.
        let mut lines: Vec<String> = self.record.overridden.iter().cloned().collect();
        lines.extend(first_few(unlisted.chain(self.balancer_blockers(shared, settings, now))));
        lines.extend(first_few(self.node_blockers(shared).into_iter()));
        if self.done_since.is_some() {
            lines.extend(self.heartbeat.failure.clone());
        }
        lines
    }

    /// Keeps the record's blockers current, for `offramp status`.
    fn note_blockers(&mut self, shared: &Shared, settings: &Settings, now: Timestamp) {
        let blockers = self.describe(shared, settings, now);
        self.described = now;
        if blockers != self.record.blockers {
            self.record.blockers = blockers;
            self.touch();
        }
    }

    fn decide(&mut self, outcome: Outcome, now: Timestamp) {
        self.record.outcome = Some(outcome);
        self.decided_at = Some(now);
        self.touch();
    }

    /// The lifecycle action is over. An outcome that was already decided stands: we may have ended it.
    pub(super) fn conclude(&mut self, outcome: Outcome, now: Timestamp) {
        if self.is_working() {
            self.decide(outcome, now);
        }
        self.reach(Step::Completed, now);
    }

    /// Heartbeats while we work, then Complete. The outcome is stored first, so that a crash cannot lose it.
    fn tend_hook(&mut self, leaving_since: Option<Timestamp>, now: Timestamp) -> Option<Action> {
        let (instance, action) = (self.record.instance.clone(), self.record.action().cloned());
        let Some(decided_at) = self.decided_at else {
            let action = action?;
            let unproved =
                self.done_since.or(leaving_since).is_some_and(|since| !self.heartbeat.since(since));
            let due = unproved || self.heartbeat.is_older_than(self.heartbeat_every, now);
            return self.heartbeat.start(due, now).then_some(Action::Heartbeat { instance, action });
        };
        let (Some(action), None) = (action, self.complete.fresh) else {
            self.reach(Step::Completed, now);
            return None;
        };
        let stored = self.saved == self.version || now >= decided_at + LONGEST_WAIT_FOR_TABLE;
        let due = stored && !self.record.reached(Step::Completed);
        self.complete.start(due, now).then_some(Action::Complete { instance, action })
    }

    fn report(&mut self, shared: &Shared, settings: &Settings, now: Timestamp, actions: &mut Vec<Action>) {
        for &step in self.record.steps.keys().filter(|step| self.reported.insert(**step)) {
            actions.push(Action::Report(match (step, self.record.outcome) {
                (Step::Completed, Some(outcome)) => Report::Finished(Finished {
                    instance: self.record.instance.clone(),
                    outcome,
                    trigger: self.record.trigger(),
                    seconds: now.duration_since(self.record.noticed()).as_secs_f64(),
                    balancers: self.record.balancers.len(),
                    blockers: self.record.blockers.clone(),
                    warnings: self.record.warnings.clone(),
                }),
                _ => Report::Step { instance: self.record.instance.clone(), step },
            }));
        }
        let overdue =
            now >= self.record.noticed() + self.record.span() / 2 && self.is_working() && !self.is_spot();
        if overdue && self.overdue_reported.is_none_or(|at| now >= at + OVERDUE_REPORT_GAP) {
            self.overdue_reported = Some(now);
            let (instance, blockers) = (self.record.instance.clone(), self.describe(shared, settings, now));
            actions.push(Action::Report(Report::PastHalfItsDeadline { instance, blockers }));
        }
    }
}

fn first_few<'a>(mut blockers: impl Iterator<Item = Blocker<'a>>) -> Vec<String> {
    let mut lines: Vec<String> = blockers.by_ref().take(MOST_REMARKS).map(|it| it.to_string()).collect();
    lines.extend(Some(blockers.count()).filter(|rest| *rest > 0).map(|rest| format!("and {rest} more")));
    lines
}
