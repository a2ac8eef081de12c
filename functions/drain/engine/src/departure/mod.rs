//! One leaving of one instance.
//!
//! [`Departure::take_steps`] has its steps from top to bottom, and `steps/` has each in full. The other files hold
//! what the steps share: the record, the Node, its pods, its load balancers, the hook and the gate's hold.

mod addresses;
mod context;
mod demand;
#[cfg(test)]
pub(crate) mod fixture;
mod gate;
mod hook;
mod journal;
mod memberships;
mod node;
mod observe;
mod pace;
mod pod;
mod pods;
mod reports;
mod roster;
mod steps;
mod ties;

use jiff::{SignedDuration, Timestamp};

use self::{
    addresses::InstanceAddresses,
    demand::LOOK_AGAIN,
    gate::Gate,
    hook::HookKeeper,
    journal::Journal,
    node::WatchedNode,
    pod::Surroundings,
    pods::Pods,
    reports::Reports,
    steps::{
        Progress,
        evict::Evict,
        guard::Guard,
        label::Label,
        leave::Leave,
        retire,
        search::Search,
        targets::PodTargets,
        turn::{Stake, Turn},
        volumes,
    },
    ties::Ties,
};
pub(super) use self::{
    context::Context,
    demand::{Demand, Wants},
    memberships::Memberships,
    pace::Pace,
    pod::WatchedPod,
    roster::Roster,
};
use offramp_model::{
    drain::{Reason, Record, Step, Warning},
    marks::Mark,
    node::PodKind,
    seconds,
};

use crate::{
    action::{Action, Failure, Report},
    blocker::Blocker,
    inventory::TiedPod,
    rules::{
        deadline,
        evict::{Next, Phase},
        outcome,
        setup::Setup,
    },
};

/// How often to look at a Node whose pods need nothing of us yet.
const WATCH_IDLY: SignedDuration = seconds(20);
/// And at one whose sign could be taken back.
const WATCH_SIGN: SignedDuration = seconds(5);
/// A drain by hand has no next invocation to store its outcome, and someone is waiting.
const LAST_STORE_PATIENCE: SignedDuration = seconds(30);

/// How a record comes onto the board.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Origin {
    /// Its revision in the table, or 0.
    pub revision: u64,
    pub keep_last: bool,
    /// It is only looked at.
    pub dry_run: bool,
    /// Its notice has waited so long that another invocation may have worked on it, and stored nothing.
    pub late: bool,
}

#[derive(Debug)]
pub(super) struct Departure {
    journal: Journal,
    node: WatchedNode,
    pods: Pods,
    addresses: InstanceAddresses,
    memberships: Memberships,
    ties: Ties,
    hook: HookKeeper,
    gate: Gate,
    reports: Reports,

    search: Search,
    guard: Guard,
    turn: Turn,
    label: Label,
    leave: Leave,
    evict: Evict,
    targets: PodTargets,
    /// Since when nothing has been left to do.
    done_since: Option<Timestamp>,
    dry_run: bool,
}

impl Departure {
    pub(super) fn new(record: Record, origin: Origin, cx: &Context<'_>) -> Self {
        // A hold changes nothing until the table has confirmed it, and one that is taken up has no step behind it.
        let inherited =
            if record.is_hold_only() { record.steps.len() > 1 } else { origin.revision > 0 || origin.late };
        let mut it = Self {
            node: WatchedNode::default(),
            pods: Pods::default(),
            addresses: InstanceAddresses::default(),
            memberships: Memberships::new(&record, cx.settings.nlb_settle),
            hook: HookKeeper::default(),
            gate: Gate::default(),
            reports: Reports::new(&record, origin.revision > 0),
            search: Search::new(&record, inherited, origin.revision > 0, cx),
            ties: Ties::default(),
            guard: Guard::new(&record, cx.now),
            turn: Turn::default(),
            targets: PodTargets::new(&record),
            label: Label::default(),
            leave: Leave::default(),
            evict: Evict::new(&record),
            done_since: None,
            dry_run: origin.dry_run,
            journal: Journal::new(record, origin.revision, origin.keep_last, cx.now),
        };
        inherited.then(|| it.journal.inherit(cx.now));
        it
    }

    /// Gives the calls to make on its Node. Those to load balancers are the schedule's, which makes one for all
    /// who are leaving a target group.
    pub(super) fn advance(&mut self, pace: &mut Pace, cx: &Context<'_>) -> Vec<Action> {
        self.refresh(cx);
        let mut calls = Vec::new();
        match self.take_steps(cx).and_then(|phase| self.outcome(phase, cx).map_or(Ok(phase), Err)) {
            Ok(phase) => {
                self.targets.tell(&self.pods, self.journal.record(), pace, cx.now);
                calls = self.stop_pods(phase, pace, cx);
                calls.extend(self.mark_and_watch(phase, pace, cx));
            }
            Err(reason) => self.conclude(reason, cx),
        }
        calls
    }

    /// Gives how far it has come, or why it ends here.
    fn take_steps(&mut self, cx: &Context<'_>) -> Result<Phase, Reason> {
        let left = self.move_traffic(cx)?;
        let Self { journal, node, pods, memberships, gate, search, evict, targets, .. } = self;
        let is_blind = !pods.has_viewed() || node.inspection().failure().is_some();
        targets.unsearched().own_up(search, is_blind, journal, cx);
        let pods_are_out = targets.advance(pods, node.inspection().fresh(), journal, cx) == Progress::Done;
        pods.has_viewed().then(|| journal.note_watched());

        let Some(left) = left else { return Ok(Phase::Serving) };
        let is_seen = evict.await_view(left, node) == Progress::Done;
        if !journal.policy().empties_the_node() && (is_seen || node.is_absent()) {
            Leave::warn_of_pods_in_traffic(memberships, journal);
            // The other party may evict now. What becomes of the pods that are `ip` targets is yet to be seen.
            if node.is_absent() || (pods_are_out && targets.watched(journal.record(), cx).next().is_none()) {
                return Ok(Phase::Ending);
            }
            gate.let_go();
            let is_capped = journal.record().is_hold_only() && cx.now >= journal.times().deadline();
            return if is_capped { Err(Reason::TrafficAtRisk) } else { Ok(Phase::Serving) };
        }
        if node.is_absent() {
            return Ok(Phase::Ending);
        }
        let around = pods.surroundings(Phase::TrafficMoved, journal, cx.now);
        let Some(view) = node.view().filter(|_| evict.has_traffic_moved()) else { return Ok(Phase::Serving) };
        let evicted = is_seen && Evict::advance(around, pods, journal) == Progress::Done;
        if !evicted || volumes::advance(view, journal, cx) == Progress::Wait {
            return Ok(Phase::TrafficMoved);
        }
        let retired = retire::advance(around, node, pods, journal) == Progress::Done;
        Ok(if retired && pods_are_out { Phase::Ending } else { Phase::Emptied })
    }

    /// The steps up to the eviction. Gives since when no load balancer can reach the node, once that is so.
    fn move_traffic(&mut self, cx: &Context<'_>) -> Result<Option<Timestamp>, Reason> {
        let Self {
            journal,
            node,
            pods,
            memberships,
            ties,
            gate,
            search,
            guard,
            turn,
            label,
            leave,
            evict,
            ..
        } = self;
        let (policy, stake) = (*journal.policy(), Stake { pods, ties });

        node.cordon(journal, cx.now)?;
        search.advance(journal, cx);
        let guarded = guard.advance(memberships, journal, cx)? == Progress::Wait;
        let is_out =
            label.since().is_some() || node.has(Mark::Exclude) || node.is_taken_out() || node.is_dead();
        let is_queued = if is_out || node.is_absent() || policy.is_urgent() {
            turn.skip();
            false
        } else {
            turn.advance(stake, search, journal, cx) == Progress::Wait
        };
        if gate.is_confirmed(journal) {
            label.advance(guarded || is_queued, search, node, journal, cx)?;
        }
        let deregistered = memberships.are_out(journal, label.since());
        let is_clear = deregistered && !guarded && search.is_complete(&cx.inventory.balancers);
        // The label's step looks into whether it has left an NLB unseen, or been registered again.
        let is_clear = is_clear && (label.is_settled(journal, cx.now) || node.is_absent());
        let left = leave.advance(is_clear, (memberships, node.is_dead()), journal, cx);

        if !deregistered {
            evict.on_traffic();
        }
        if !policy.empties_the_node() {
            return self.watch_the_other_party(cx).map(|()| left);
        }
        let evicts_early = node.view().is_some() && guard.pick_pods(pods, journal, cx);
        memberships.pick_pods(pods, journal, cx);
        // The replacement may be waiting for another party's eviction.
        if evicts_early || left.is_some() {
            gate.let_go();
        }
        Ok(left)
    }

    /// A hold keeps neither the instance nor its pods past Karpenter's own deadline.
    fn watch_the_other_party(&mut self, cx: &Context<'_>) -> Result<(), Reason> {
        let Self { journal, node, pods, memberships, gate, .. } = self;
        let Some(hold) = journal.record().hold().filter(|_| journal.record().is_hold_only()) else {
            return Ok(());
        };
        let grace = pods.all().iter().filter(|it| it.pod().is_evictable()).map(|it| it.pod().grace()).max();
        let end = grace.and_then(|grace| deadline::let_go_by(hold, grace));
        if end.is_some_and(|at| cx.now >= at) && !gate.has_let_go(journal) {
            return Err(Reason::HoldCapped);
        }
        if node.may_have_ended(pods, journal) {
            memberships.serving().for_each(|id| journal.warn(Warning::EndedEarly(id.clone())));
        }
        Ok(())
    }

    /// What the other departures must know of its pods. `None` while it may be about to learn that.
    pub(super) fn tied_pods(&self, cx: &Context<'_>) -> Option<Vec<(String, TiedPod)>> {
        let Self { journal, node, pods, ties, label, .. } = self;
        let is_learning =
            !ties.is_current() && !node.is_absent() && self.is_patient(cx.now) && journal.is_working();
        let is_out = label.since().is_some() || journal.record().reached(Step::Excluded);
        (!is_learning).then(|| Turn::tied_pods(Stake { pods, ties }, is_out, journal, cx))
    }

    fn stop_pods(&mut self, phase: Phase, pace: &mut Pace, cx: &Context<'_>) -> Vec<Action> {
        let Self { journal, node, pods, hook, targets, .. } = self;
        if !journal.policy().empties_the_node() {
            return Vec::new();
        }
        let last_moment =
            journal.policy().doomed && cx.now >= journal.times().retire_by(SignedDuration::ZERO);
        let around = pods.surroundings(if last_moment { Phase::Ending } else { phase }, journal, cx.now);
        let evictions = Evict::calls(around, (node, pods, hook, targets), journal, pace, cx);
        [evictions, retire::calls(around, node, pods, journal, pace)].concat()
    }

    fn mark_and_watch(&mut self, phase: Phase, pace: &mut Pace, cx: &Context<'_>) -> Option<Action> {
        let Self { journal, node, pods, memberships, evict, targets, .. } = self;
        let around = pods.surroundings(phase, journal, cx.now);
        // No view can show it empty while a pod has yet to be asked.
        let is_emptying = || pods.all().iter().all(|it| it.next(around) != Next::Evict);
        let gap = match () {
            () if !journal.policy().empties_the_node() && evict.has_traffic_moved() => cx.watch_gap(),
            () if !journal.policy().empties_the_node() => WATCH_SIGN,
            () if pods.all().iter().any(WatchedPod::is_on_its_way) && is_emptying() => cx.watch_gap(),
            () if phase > Phase::Serving => cx.retry_gap() * 2,
            () => WATCH_IDLY,
        };
        let stale = node.inspection().is_older_than(around.times.patience(gap * 2) / 2, cx.now)
            || memberships.address_sighted(journal.record()).max(targets.view_needed(journal.record(), cx))
                > node.inspection().fresh();
        node.mark(journal, pace).or_else(|| node.inspect(journal, stale, pace))
    }

    fn outcome(&mut self, phase: Phase, cx: &Context<'_>) -> Option<Reason> {
        let (setup, now) = (self.setup(cx), cx.now);
        let Self { journal, node, pods, hook, .. } = self;
        let around = pods.surroundings(phase, journal, now);
        let done = phase == Phase::Ending
            && !setup.contains(&Setup::Unknown)
            && !(journal.policy().empties_the_node() && pods.awaits(PodKind::Workload, around))
            && node.is_marked_as_far_as_it_can_be(journal, now);
        self.done_since = done.then(|| self.done_since.unwrap_or(now));
        let facts = outcome::Facts {
            // An instance that died early has left its load balancers too. Only a heartbeat tells the two apart.
            done: self.done_since.is_some_and(|since| hook.prove(journal, since)),
            past_deadline: now >= journal.times().deadline(),
            wrong_setup: setup.iter().any(|it| it.why_wrong().is_some()),
            overridden: !journal.record().overridden.is_empty(),
            unmarked: node.lacks_a_mark(),
        };
        outcome::reason(facts, journal.policy())
    }

    pub(super) fn conclude(&mut self, reason: Reason, cx: &Context<'_>) {
        if self.journal.is_working() {
            let Self { journal, pods, guard, .. } = self;
            pods.warn(true, journal, cx.now);
            let blockers = match reason {
                Reason::LastTarget => Blocker::lines(guard.blockers()),
                _ => Demand::of(self, cx).blockers(),
            };
            self.journal.note_blockers(blockers);
            self.journal.decide(reason, cx.now);
            let record = self.journal.record();
            if record.notices.iter().any(|it| it.keeps_instance) && record.reached(Step::Deregistered) {
                let line = "the instance is kept, and will serve again only where Auto Scaling or a controller registers it";
                self.journal.warn(Warning::Other(line.into()));
            }
        }
    }

    /// Keeps the hook and the hold alive while it works, and lets go of both once its outcome is stored.
    /// `closing`: the hook must last from then until the next invocation.
    pub(super) fn tend(&mut self, closing: Option<Timestamp>, cx: &Context<'_>) -> Vec<Action> {
        // With its hold released, no notice would bring its pods to the next invocation.
        if closing.is_some() && self.journal.record().is_hold_only() && self.gate.is_letting_go() {
            self.conclude(Reason::TrafficAtRisk, cx);
        }
        let Self { journal, node, hook, gate, .. } = self;
        closing.map(|since| hook.prove(journal, since));
        let calls = [hook.tend(journal, cx), gate.tend(journal, cx.now), node.end_evictions(journal)];
        if !journal.is_working() && hook.has_let_go(journal) && gate.has_let_go(journal) {
            journal.reach(Step::Completed, cx.now);
        }
        let mut reports = self.reports.of_new_steps(journal.record(), cx.now);
        if self.reports.is_overdue(journal, cx.now) {
            let (instance, blockers) = (journal.instance().clone(), Demand::of(self, cx).blockers());
            reports.push(Report::PastHalfItsDeadline { instance, blockers });
        }
        calls.into_iter().flatten().chain(reports.into_iter().map(Action::Report)).collect()
    }

    /// Whether it may leave the board: nothing of ours holds the instance or its evictions, and the table says so.
    pub(super) fn is_over(&self, now: Timestamp) -> bool {
        let Self { journal, hook, gate, .. } = self;
        let has_let_go = hook.has_let_go(journal) && gate.has_let_go(journal);
        let gives_up = !journal.policy().doomed
            && journal.decided_at().is_some_and(|at| now >= at + LAST_STORE_PATIENCE);
        let is_closed = journal.record().reached(Step::Completed) && journal.is_stored();
        (has_let_go && is_closed) || (gives_up && self.failure().is_some())
    }

    /// Why its last calls have not been made, if they have been tried.
    pub(super) fn failure(&self) -> Option<&Failure> {
        self.hook.completion().failure().or(self.gate.release_failure()).or(self.journal.saving().failure())
    }

    /// The times at which it must be looked at again.
    pub(super) fn ends(&self) -> [Timestamp; 2] {
        [self.journal.times().deadline(), self.memberships.end()]
    }

    pub(super) fn journal(&self) -> &Journal {
        &self.journal
    }

    pub(super) fn into_record(self) -> Record {
        self.journal.into_record()
    }
}
