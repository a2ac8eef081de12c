//! One leaving of one instance.
//!
//! **Start at `steps/mod.rs`**, which lists its steps. This file drives them. The other files hold what the steps
//! share: the record, the Node, its pods, its load balancers, the hook and the gate's hold.

mod addresses;
mod claim;
mod context;
mod cues;
mod doubts;
mod entries;
mod exclusion;
#[cfg(test)]
pub(crate) mod fixture;
mod gate;
mod hook;
mod ip_targets;
mod journal;
mod keep_up;
mod last_targets;
mod leaver;
mod memberships;
mod node;
pub(crate) mod observe;
mod pod;
mod pod_action;
mod pod_pools;
mod pod_times;
mod pods;
mod proof;
mod reports;
mod roster;
mod search;
mod setup;
mod steps;
mod stop_pods;
mod supply;
mod throttle;
mod ties;

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Reason, Record, Spend, Step, Stop, Warning},
    seconds,
};

use self::{
    addresses::InstanceAddresses, exclusion::Exclusion, gate::Gate, hook::HookKeeper, journal::Journal,
    node::WatchedNode, pod::Surroundings, pods::Pods, reports::Reports, search::Search, steps::Steps,
    ties::Ties,
};
pub(crate) use self::{
    context::{Context, LOOK_AGAIN},
    ip_targets::Backstop,
    last_targets::LastTargetAction,
    leaver::{Leaver, Origin},
    memberships::Memberships,
    pod::WatchedPod,
    pod_action::{Phase, PodAction, blocking_budgets},
    roster::Roster,
    setup::Setup,
    steps::{room::budgets, surge},
    supply::Supply,
    throttle::Throttle,
};
use crate::{
    action::{Action, Failure, Report},
    blocker::Blocker,
    inventory::{Claim, TakenPod},
    rules::deadline::patience,
    wait::{Need, Pause, Wait},
};

/// A drain by hand has no next invocation to store its outcome, and someone is waiting.
const LAST_STORE_PATIENCE: SignedDuration = seconds(30);

#[derive(Debug)]
pub(crate) struct Departure {
    leaver: Leaver,
    steps: Steps,
    /// What its latest decision ended in.
    wait: Option<Wait>,
    /// What that wait asked for, and what it keeps fresh whichever step it is at.
    needs: Vec<Need>,
    /// When a look at a stopping pod falls due. It must not wait for the next tick.
    next_look: Option<Timestamp>,
    next_view: Option<Timestamp>,
    reports: Reports,
}

impl Departure {
    pub(crate) fn new(record: Record, origin: Origin, cx: &Context<'_>) -> Self {
        let reports = Reports::new(&record, origin.is_stored());
        let leaver = Leaver::new(record, origin, cx);
        Self {
            leaver,
            steps: Steps::default(),
            wait: None,
            needs: Vec::new(),
            next_look: None,
            next_view: None,
            reports,
        }
    }

    /// Gives the calls to make on its Node. Those to load balancers are the schedule's, which makes one for all
    /// who are leaving a target group.
    pub(crate) fn advance(&mut self, throttle: &mut Throttle, cx: &Context<'_>) -> Vec<Action> {
        self.leaver.begin_decision();
        keep_up::with_inventory(&mut self.leaver, cx);
        keep_up::with_own_work(&mut self.leaver, cx);
        let progress = self.steps.take(&mut self.leaver, cx);

        match progress {
            Ok(()) => {
                self.wait = None;
                self.conclude(steps::finish::reason_when_done(&self.leaver, cx), cx);
            }
            Err(Pause::Stop(reason, why)) => {
                self.wait = Wait::on_any(why).or(self.wait.take());
                self.conclude(reason, cx);
            }
            Err(Pause::Wait(wait)) => {
                self.wait = Some(wait);
                if steps::finish::is_out_of_time(&self.leaver, cx) {
                    self.conclude(steps::finish::reason_at_deadline(&self.leaver, cx), cx);
                }
            }
        }
        if !self.is_working() {
            return Vec::new();
        }
        let mut calls = stop_pods::calls(&mut self.leaver, throttle, cx);
        calls.extend(self.leaver.surge.calls(&self.leaver.journal, throttle));
        self.gather_needs(cx);
        calls.extend(self.mark_or_view(throttle, cx));
        calls
    }

    /// For a plan, which takes no step. Gives the one call that is made for it alone.
    pub(crate) fn survey(&mut self, throttle: &mut Throttle, cx: &Context<'_>) -> Option<Action> {
        keep_up::with_inventory(&mut self.leaver, cx);
        self.gather_needs(cx);
        self.leaver.node.inspect(&self.leaver.journal, false, throttle)
    }

    fn gather_needs(&mut self, cx: &Context<'_>) {
        let (looks, next_look) = proof::needs(&self.leaver, cx);
        self.needs = [keep_up::needs(&self.leaver, cx), looks].concat();
        let next_read = Backstop::new(self.record(), cx)
            .reads()
            .into_iter()
            .map(|(time, _)| time)
            .find(|time| *time > cx.now);
        self.next_look = next_look.into_iter().chain(next_read).min();
        if let Some(wait) = &self.wait {
            self.needs.extend_from_slice(wait.needs());
        }
    }

    fn mark_or_view(&mut self, throttle: &mut Throttle, cx: &Context<'_>) -> Option<Action> {
        let gap = keep_up::view_gap(&self.leaver, cx);
        let Leaver { node, journal, .. } = &mut self.leaver;
        self.next_view = node.inspection().fresh().map(|viewed| viewed + gap);
        let is_needed = |need: &Need| matches!(need, Need::View(oldest) if !node.was_seen_since(*oldest));
        let is_stale = node.inspection().is_older_than(gap, cx.now) || self.needs.iter().any(is_needed);
        node.mark(journal, throttle).or_else(|| node.inspect(journal, is_stale, throttle))
    }

    /// What the other departures must know.
    pub(crate) fn claim(&self, cx: &Context<'_>) -> (Claim, Vec<TakenPod>) {
        claim::of(&self.leaver, cx)
    }

    pub(crate) fn new_stops(&self, cx: &Context<'_>) -> Vec<(String, Stop)> {
        proof::listing::new_stops(&self.leaver, cx)
    }

    /// Decides its outcome, unless it has one.
    pub(crate) fn conclude(&mut self, reason: Reason, cx: &Context<'_>) {
        if !self.is_working() {
            return;
        }
        proof::take_in(&mut self.leaver, cx);
        self.leaver.pods.warn(true, &mut self.leaver.journal, cx.now);
        // A hold that gives way names only what made it.
        let blockers = if reason == Reason::LastTarget { lines(self.awaited()) } else { self.blockers(cx) };
        let journal = &mut self.leaver.journal;
        journal.note_blockers(blockers);
        journal.decide(reason, cx.now);

        let keeps_instance = journal.record().notices.iter().any(|notice| notice.keeps_instance);
        if keeps_instance && journal.record().reached(Step::Deregistered) {
            let line = "the instance is kept, and will serve again only where Auto Scaling or a controller registers it";
            journal.warn(Warning::Other(line.into()));
        }
    }

    /// Keeps the hook and the hold alive while it works, and lets go of both once its outcome is stored.
    /// `closing`: the hook must last from then until the next invocation.
    pub(crate) fn keep_alive(&mut self, closing: Option<Timestamp>, cx: &Context<'_>) -> Vec<Action> {
        if let Some(since) = closing {
            // With its hold released, no notice would bring its pods to the next invocation.
            if self.record().is_hold_only() && self.leaver.gate.is_letting_go() {
                self.conclude(steps::finish::reason_at_deadline(&self.leaver, cx), cx);
            }
            self.leaver.hook.want_heartbeat(since);
        }
        let mut calls = Vec::from_iter(keep_up::with_entries(&mut self.leaver, cx));
        let are_given_back = self.are_entries_given_back(cx.now);
        let Leaver { journal, node, hook, gate, .. } = &mut self.leaver;
        calls.extend(hook.next_call(journal, cx));
        calls.extend(gate.next_call(journal, are_given_back, cx.now));
        calls.extend(node.end_evictions(journal));
        if !journal.is_working() && hook.has_let_go(journal) && gate.has_let_go(journal) {
            journal.reach(Step::Completed, cx.now);
        }
        calls.extend(self.new_reports(cx).into_iter().map(Action::Report));
        calls
    }

    /// Or have been tried for long enough. They lapse by themselves.
    fn are_entries_given_back(&self, now: Timestamp) -> bool {
        let entries = &self.leaver.entries;
        let patience = self.leaver.times().patience(patience::TABLE);
        entries.are_given_back() || entries.failing_since().is_some_and(|since| now >= since + patience)
    }

    fn new_reports(&mut self, cx: &Context<'_>) -> Vec<Report> {
        let journal = &self.leaver.journal;
        let mut reports = self.reports.of_new_steps(journal.record(), cx.now);
        if self.reports.is_overdue(journal, cx.now) {
            self.reports.note_overdue(cx.now);
            let instance = journal.instance().clone();
            reports.push(Report::PastHalfItsDeadline { instance, blockers: self.blockers(cx) });
        }
        reports
    }

    /// Whether it may leave the board: nothing of ours holds the instance or its evictions, and the table says so.
    pub(crate) fn is_over(&self, now: Timestamp) -> bool {
        let Leaver { journal, hook, gate, .. } = &self.leaver;
        let has_let_go =
            hook.has_let_go(journal) && gate.has_let_go(journal) && self.are_entries_given_back(now);
        if has_let_go && journal.record().reached(Step::Completed) && journal.is_stored() {
            return true;
        }
        let is_late = journal.decided_at().is_some_and(|decided| now >= decided + LAST_STORE_PATIENCE);
        !journal.policy().doomed && is_late && self.failure().is_some()
    }

    /// Why its last calls have not been made, if they have been tried.
    pub(crate) fn failure(&self) -> Option<&Failure> {
        let Leaver { journal, hook, gate, .. } = &self.leaver;
        hook.completion().failure().or(gate.release_failure()).or(journal.saving().failure())
    }

    /// What its step waits for, and then what is under way beside that.
    pub(crate) fn blockers(&self, cx: &Context<'_>) -> Vec<String> {
        let mut all = Vec::from_iter(Setup::of(&self.leaver, cx).why_wrong().cloned());
        all.extend(self.record().overridden.iter().cloned());
        let awaited = if self.is_working() { self.awaited() } else { &[] };
        all.extend(lines(awaited));
        let beside = keep_up::blockers(&self.leaver, cx);
        all.extend(beside.iter().filter(|blocker| !awaited.contains(blocker)).map(Blocker::to_string));
        all
    }

    fn awaited(&self) -> &[Blocker] {
        self.wait.as_ref().map_or(&[], Wait::why)
    }

    pub(crate) fn needs(&self) -> &[Need] {
        &self.needs
    }

    pub(crate) fn wake_times(&self) -> impl Iterator<Item = Timestamp> {
        [
            self.wait.as_ref().and_then(Wait::ends),
            self.next_look,
            self.next_view,
            Some(self.record().deadline),
        ]
        .into_iter()
        .flatten()
    }

    pub(crate) fn is_working(&self) -> bool {
        self.leaver.journal.is_working()
    }

    pub(crate) fn leaver(&self) -> &Leaver {
        &self.leaver
    }

    pub(crate) fn leaver_mut(&mut self) -> &mut Leaver {
        &mut self.leaver
    }

    pub(crate) fn record(&self) -> &Record {
        self.leaver.record()
    }

    /// For when it leaves the board before its end: the calls that give its entries in budgets back.
    pub(crate) fn refunds(&mut self) -> Vec<Spend> {
        let node = self.record().node.clone().unwrap_or_default();
        self.leaver.entries.refunds(&node)
    }

    pub(crate) fn into_record(self) -> Record {
        self.leaver.journal.into_record()
    }
}

fn lines(blockers: &[Blocker]) -> Vec<String> {
    blockers.iter().map(Blocker::to_string).collect()
}
