//! One pod on the departing Node, and our requests that it stop.

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Answer, DisruptionBudget, PodEntry, Refusal},
    marks::LEAVING_TAINT,
    node::{Pod, PodKind, PodState},
    rate::Urgency,
};

use super::{Context, HookKeeper, Journal, Pace};
use crate::{
    action::{Action, Failure},
    blocker::Blocker,
    inventory::Lookup,
    policy::Policy,
    recurring::{Recurring, Timing},
    rules::{
        deadline::{Timetable, patience},
        evict::{self, Next, Phase},
        retire,
    },
};

const STUCK_AFTER: SignedDuration = offramp_model::seconds(60);

/// What a pod's fate depends on, beside the pod itself.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Surroundings {
    pub phase: Phase,
    pub node_ready: bool,
    /// Whether a pod that is not critical has yet to go, and whether one of those goes first.
    pub ordinary_remain: [bool; 2],
    pub policy: Policy,
    pub times: Timetable,
    pub now: Timestamp,
}

/// How far the overriding of a refusal has come.
#[derive(Debug, Default)]
struct Override {
    due: Option<Timestamp>,
    /// The version of the record that has it, its line there, and when that was written.
    written: Option<(u32, String, Timestamp)>,
}

#[derive(Debug, Default)]
pub(crate) struct WatchedPod {
    it: Pod,
    came_back: bool,
    /// It came back after those that did had been asked to stop.
    too_late: bool,
    goes_first: bool,
    /// When the API server accepted our eviction or deletion.
    asked: Option<Timestamp>,
    /// Whether a budget covers it, once that has been worked out.
    covered: Option<bool>,
    refusal: Option<Refusal>,
    overriding: Override,
    eviction: Recurring,
    deletion: Recurring,
}

impl WatchedPod {
    pub(crate) fn new(it: Pod, came_back: bool, too_late: bool, entry: Option<&PodEntry>) -> Self {
        let goes_first = entry.is_some_and(|entry| entry.goes_first_for.is_some());
        Self { it, came_back, too_late, goes_first, ..Self::default() }
    }

    pub(crate) fn pod(&self) -> &Pod {
        &self.it
    }

    pub(crate) fn came_back(&self) -> bool {
        self.came_back
    }

    pub(crate) fn goes_first(&self) -> bool {
        self.goes_first
    }

    pub(crate) fn asked(&self) -> Option<Timestamp> {
        self.asked
    }

    pub(crate) fn is_being_asked(&self) -> bool {
        self.eviction.is_busy()
    }

    /// Its kubelet is there, and has not ended it long after its grace.
    pub(crate) fn is_stuck(&self, now: Timestamp) -> bool {
        self.it.due.is_some_and(|due| now.duration_since(due) >= STUCK_AFTER)
    }

    pub(crate) fn was_asked(&self) -> bool {
        self.asked.is_some() || self.deletion.is_busy()
    }

    pub(crate) fn has_run_to_its_end(&self) -> bool {
        self.pod().state == PodState::Finished && !self.was_asked() && !self.eviction.is_busy()
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.asked.is_some() || self.pod().state != PodState::Live
    }

    pub(crate) fn is_on_its_way(&self) -> bool {
        self.is_stopping() && self.pod().state != PodState::Finished
    }

    pub(crate) fn is_refused(&self) -> bool {
        self.refusal.is_some() && !self.is_stopping()
    }

    pub(crate) fn is_refused_by_a_budget(&self) -> bool {
        self.is_refused() && self.refusal == Some(Refusal::Budget)
    }

    /// Its entry in the record.
    pub(crate) fn entry<'a>(&self, journal: &'a mut Journal) -> &'a mut PodEntry {
        let entry = journal.pod(&self.pod().id.uid);
        (entry.name, entry.has_volumes) = (self.pod().id.to_string(), !self.pod().claims.is_empty());
        entry.is_on_host = self.pod().host_network || !self.it.host_ports.is_empty();
        entry
    }

    /// `viewed`: when the view was asked for. Another webhook can turn an eviction into a dry run, which is accepted.
    pub(crate) fn updated(self, it: Pod, viewed: Timestamp) -> Self {
        let asked = self.asked.filter(|at| it.state != PodState::Live || viewed <= *at);
        Self { it, asked, ..self }
    }

    pub(crate) fn go_first(&mut self, balancer: &str, journal: &mut Journal) {
        if !self.goes_first && !self.came_back {
            self.goes_first = true;
            self.entry(journal).goes_first_for = Some(balancer.to_owned());
        }
    }

    pub(crate) fn next(&self, around: Surroundings) -> Next {
        let (Surroundings { phase, ref policy, times, now, .. }, pod) = (around, self.pod());
        let facts = evict::Facts {
            stopping: self.is_stopping(),
            refused: self.refusal.is_some(),
            came_back: self.came_back,
            goes_first: self.goes_first,
            goes_later: pod.critical && around.ordinary_remain[usize::from(self.goes_first)],
            unready: !self.it.ready,
            node_not_ready: !around.node_ready,
            stuck: self.is_stuck(now),
            on_host: pod.host_network,
            tolerates_taint: pod.kind == PodKind::DaemonSet && pod.tolerates(LEAVING_TAINT),
        };
        match pod.kind {
            _ if pod.state == PodState::Finished || self.too_late => Next::Skip,
            PodKind::Mirror => Next::Skip,
            PodKind::DaemonSet => retire::next(facts, phase, policy, times.retire_by(pod.grace()), now),
            PodKind::Workload => evict::next(facts, phase, policy, times.stop_by(pod.grace()), now),
        }
    }

    /// Whether this is its first eviction, and a PodDisruptionBudget covers it.
    pub(crate) fn may_be_kept_waiting(&mut self, budgets: &Lookup<Vec<DisruptionBudget>>) -> bool {
        let covers = |budgets: &Vec<DisruptionBudget>| budgets.iter().any(|budget| budget.covers(&self.it));
        self.covered = self.covered.or_else(|| budgets.since(Timestamp::MIN).map(covers));
        self.covered == Some(true) && self.refusal.is_none()
    }

    /// Whether its last eviction was at least so long ago.
    pub(crate) fn has_rested(&self, gap: SignedDuration, now: Timestamp) -> bool {
        self.eviction.is_older_than(gap, now)
    }

    pub(crate) fn evict(&mut self, urgency: Urgency, journal: &Journal, pace: &mut Pace) -> Option<Action> {
        pace.start(&mut self.eviction, 1, urgency)?;
        Some(Action::Evict { instance: journal.instance().clone(), pod: Box::new(self.it.clone()) })
    }

    pub(crate) fn delete(&mut self, journal: &mut Journal, pace: &mut Pace) -> Option<Action> {
        let evidence = match self.pod().kind {
            PodKind::Workload => {
                "its eviction was refused, and only its grace period is left before the deadline"
            }
            _ if self.goes_first => "it is a DaemonSet pod that keeps a leaving node in a load balancer",
            _ => "it is a DaemonSet pod with an address of its own on a leaving node",
        };
        pace.start(&mut self.deletion, 1, journal.policy().urgency)?;
        self.overriding.written.iter().for_each(|(_, line, _)| journal.settle_override(line, true));
        let (instance, pod) = (journal.instance().clone(), Box::new(self.pod().clone()));
        Some(Action::Delete { instance, pod, evidence })
    }

    /// Says whether its refusal may be overridden now. First a heartbeat shows that nobody has released the
    /// instance. Then the record gets the override, so that no crash can leave the drain looking clean.
    pub(crate) fn arm_override(
        &mut self,
        hook: &mut HookKeeper,
        journal: &mut Journal,
        cx: &Context<'_>,
    ) -> bool {
        let (budgets, now) = (cx.inventory.budgets.answer(), cx.now);
        let due = *self.overriding.due.get_or_insert(now);
        // A reclaim takes the instance whatever has become of its hook.
        if !journal.policy().is_urgent() && !hook.prove(journal, due) {
            return false;
        }
        if self.refusal == Some(Refusal::NamespaceTerminating) {
            return true;
        }
        if self.overriding.written.is_none() {
            let line = format!("pod {} was deleted although {}", self.pod().id, self.why_refused(budgets));
            self.overriding.written = Some((journal.intend_override(&line), line, now));
        }
        let patience = journal.times().patience(patience::TABLE);
        let written = self.overriding.written.as_ref();
        written.is_some_and(|(version, _, at)| journal.has_stored(*version) || now >= *at + patience)
    }

    pub(crate) fn on_eviction(
        &mut self,
        result: Result<Answer, Failure>,
        journal: &mut Journal,
        timing: Timing,
    ) {
        let Some(answer) = self.eviction.finish(result, timing).filter(|_| self.asked.is_none()) else {
            return;
        };
        (self.asked, self.refusal) = match answer {
            Answer::Accepted => (Some(timing.now), None),
            Answer::Refused(refusal) => (None, Some(refusal)),
        };
        // It gave way at the last moment, before any DELETE was sent.
        if let Some((_, line, _)) = self.overriding.written.take_if(|_| self.asked.is_some()) {
            journal.settle_override(&line, false);
        }
        let delete_at =
            self.delete_at(journal).filter(|_| self.refusal != Some(Refusal::NamespaceTerminating));
        if journal.record().pods.get(&self.pod().id.uid).is_some_and(|entry| entry.delete_at != delete_at) {
            self.entry(journal).delete_at = delete_at;
            journal.store_soon();
        }
    }

    pub(crate) fn on_deletion(&mut self, result: Result<(), Failure>, timing: Timing) {
        self.asked = self.asked.or(self.deletion.finish(result, timing).map(|()| timing.now));
        // Another try needs another heartbeat.
        self.overriding.due = None;
    }

    fn delete_at(&self, journal: &Journal) -> Option<Timestamp> {
        (self.is_refused() && journal.policy().doomed).then(|| journal.times().stop_by(self.pod().grace()))
    }

    fn why_refused(&self, budgets: &[DisruptionBudget]) -> String {
        let names =
            Vec::from_iter(budgets.iter().filter(|it| it.covers(self.pod())).map(ToString::to_string));
        self.refusal.as_ref().map(|refusal| refusal.clause(&names)).unwrap_or_default()
    }

    pub(crate) fn blocker(&self, budgets: &[DisruptionBudget], journal: &Journal) -> Blocker<'_> {
        let pod = &self.pod().id;
        match self.deletion.failure() {
            None if self.is_refused() => {
                Blocker::Refused { pod, why: self.why_refused(budgets), delete_at: self.delete_at(journal) }
            }
            failure => Blocker::Pod { pod, failure: failure.or(self.eviction.failure()) },
        }
    }
}
