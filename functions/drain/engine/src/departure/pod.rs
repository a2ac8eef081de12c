//! One pod on the departing Node, and our requests that it stop.

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Answer, DisruptionBudget, PodEntry, Refusal},
    marks::LEAVING_TAINT,
    node::{Pod, PodKind, PodState},
    rate::Urgency,
    seconds,
};

use super::{
    Context, HookKeeper, Journal, Phase, PodAction, Supply, Throttle,
    pod_action::{self, Cue, PodFacts, PodTurn, Stop},
    pod_times,
};
use crate::{
    action::{Action, Failure},
    blocker::Blocker,
    inventory::Lookup,
    policy::Policy,
    recurring::{Recurring, Timing},
    rules::deadline::{Timetable, patience},
};

/// After the end of its grace.
const STUCK_AFTER: SignedDuration = seconds(60);

/// What a pod's fate depends on, beside the pod itself.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Surroundings {
    pub phase: Phase,
    pub node_ready: bool,
    /// Of the pods that are not critical: whether any has yet to go, and whether one of those goes first.
    pub ordinary_remain: bool,
    pub ordinary_go_first: bool,
    /// No budget will ever have room again.
    pub is_cluster_closed: bool,
    pub policy: Policy,
    pub times: Timetable,
    pub now: Timestamp,
}

/// When a pod came to the Node.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Came {
    #[default]
    BeforeEviction,
    /// After eviction began, so its next copy would come here too.
    Back,
    /// After those that came back had been asked to stop.
    TooLate,
}

/// An override as the record has it, before its DELETE is sent.
#[derive(Debug)]
struct WrittenOverride {
    version: u32,
    line: String,
    at: Timestamp,
}

#[derive(Debug, Default)]
pub(crate) struct WatchedPod {
    pod: Pod,
    came: Came,
    /// The node cannot leave some load balancer until this pod has stopped.
    goes_first: bool,
    cue: Cue,
    /// When the API server accepted our eviction or deletion.
    asked: Option<Timestamp>,
    /// The budgets have been looked through for it, and so many cover it.
    budgets: Option<usize>,
    refusal: Option<Refusal>,
    /// Since when its refusal has been due to be overridden.
    override_due: Option<Timestamp>,
    override_written: Option<WrittenOverride>,
    eviction: Recurring,
    deletion: Recurring,
}

impl WatchedPod {
    pub(super) fn new(pod: Pod, came: Came, entry: Option<&PodEntry>) -> Self {
        let goes_first = entry.is_some_and(|entry| entry.goes_first_for.is_some());
        Self { pod, came, goes_first, ..Self::default() }
    }

    pub(crate) fn pod(&self) -> &Pod {
        &self.pod
    }

    pub(super) fn uid(&self) -> &str {
        &self.pod.id.uid
    }

    pub(super) fn came_back(&self) -> bool {
        self.came != Came::BeforeEviction
    }

    pub(super) fn goes_first(&self) -> bool {
        self.goes_first
    }

    pub(super) fn set_cue(&mut self, cue: Cue) {
        self.cue = cue;
    }

    pub(super) fn is_cued_and_unanswered(&self) -> bool {
        (self.goes_first || self.cue == Cue::Early) && !self.is_stopping() && !self.eviction.was_tried()
    }

    pub(super) fn asked(&self) -> Option<Timestamp> {
        self.asked
    }

    pub(super) fn is_being_asked(&self) -> bool {
        self.eviction.is_busy()
    }

    pub(super) fn was_asked(&self) -> bool {
        self.asked.is_some() || self.deletion.is_busy()
    }

    pub(super) fn has_run_to_its_end(&self) -> bool {
        self.pod.state == PodState::Finished && !self.was_asked() && !self.eviction.is_busy()
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.asked.is_some() || self.pod.state != PodState::Live
    }

    pub(super) fn is_on_its_way(&self) -> bool {
        self.is_stopping() && self.pod.state != PodState::Finished
    }

    pub(super) fn is_refused(&self) -> bool {
        self.refusal.is_some() && !self.is_stopping()
    }

    pub(super) fn is_refused_by_a_budget(&self) -> bool {
        self.is_refused() && self.refusal == Some(Refusal::Budget)
    }

    /// Its entry in the record.
    pub(super) fn entry<'a>(&self, journal: &'a mut Journal) -> &'a mut PodEntry {
        let entry = journal.pod(self.uid());
        entry.name = self.pod.id.to_string();
        entry.has_volumes = !self.pod.claims.is_empty();
        entry.is_on_host = self.pod.host_network || !self.pod.host_ports.is_empty();
        entry
    }

    /// `viewed`: when the view was asked for.
    pub(super) fn update(&mut self, pod: Pod, viewed: Timestamp) {
        if pod.state == PodState::Live && self.asked.is_some_and(|asked| viewed > asked) {
            // Another webhook can turn an eviction into a dry run, which is accepted.
            self.asked = None;
        }
        self.pod = pod;
    }

    pub(super) fn go_first(&mut self, balancer: &str, journal: &mut Journal) {
        if !self.goes_first && !self.came_back() {
            self.goes_first = true;
            self.entry(journal).goes_first_for = Some(balancer.to_owned());
        }
    }

    pub(crate) fn next(&self, around: Surroundings) -> PodAction {
        let Surroundings { phase, ref policy, times, now, .. } = around;
        let pod = &self.pod;
        if pod.state == PodState::Finished || self.came == Came::TooLate {
            return PodAction::Skip;
        }
        let facts = self.facts(around);
        match pod.kind {
            PodKind::Workload => {
                let is_futile = around.is_cluster_closed && self.is_refused_by_a_budget();
                let stop_by = if is_futile { now } else { times.stop_by(pod.grace()) };
                pod_action::for_workload(facts, phase, policy, stop_by, now)
            }
            PodKind::Mirror => PodAction::Skip,
            // It has no address to outlive the node with.
            PodKind::DaemonSet if pod.host_network && !self.goes_first => PodAction::Skip,
            // It would only be made again.
            PodKind::DaemonSet if pod.tolerates(LEAVING_TAINT) => PodAction::Skip,
            PodKind::DaemonSet => {
                pod_action::for_daemon(facts, phase, policy, times.retire_by(pod.grace()), now)
            }
        }
    }

    fn facts(&self, around: Surroundings) -> PodFacts {
        let stop = if self.pod.due.is_some_and(|due| around.now.duration_since(due) >= STUCK_AFTER) {
            Stop::Stuck
        } else if self.is_stopping() {
            Stop::UnderWay
        } else if self.refusal.is_some() {
            Stop::Refused
        } else {
            Stop::NotAsked
        };
        let is_first = self.goes_first || self.cue == Cue::Early;
        let others_are_ahead = if is_first { around.ordinary_go_first } else { around.ordinary_remain };
        let is_critical = self.pod.kind == PodKind::Workload && self.pod.critical;
        let turn = if (matches!(self.cue, Cue::Kept(_)) && !self.is_exempt(around))
            || (is_critical && others_are_ahead)
        {
            PodTurn::Later
        } else if is_first {
            PodTurn::First
        } else {
            PodTurn::WithTheRest
        };
        let (unready, node_not_ready) = (!self.pod.ready, !around.node_ready);
        PodFacts { stop, turn, came_back: self.came_back(), unready, node_not_ready }
    }

    /// After a spot warning, a pod is kept only for its load balancers' sake.
    fn is_exempt(&self, around: Surroundings) -> bool {
        self.goes_first && around.policy.is_urgent()
    }

    /// Once is enough: a node can have a hundred pods, and a cluster thousands of budgets.
    pub(super) fn check_budgets(&mut self, budgets: &Lookup<Vec<DisruptionBudget>>) {
        if let (None, Some(budgets)) = (self.budgets, budgets.known()) {
            self.budgets = Some(budgets.iter().filter(|budget| budget.covers(&self.pod)).count());
        }
    }

    /// Whether this is its first eviction, and a PodDisruptionBudget covers it.
    pub(super) fn may_be_kept_waiting(&self) -> bool {
        self.budgets.is_some_and(|count| count > 0) && self.refusal.is_none()
    }

    /// Whether its last eviction has been answered, and was at least so long ago.
    pub(super) fn may_be_asked(&self, gap: SignedDuration, now: Timestamp) -> bool {
        !self.eviction.is_busy() && self.eviction.is_older_than(gap, now)
    }

    pub(super) fn evict(
        &mut self,
        urgency: Urgency,
        journal: &Journal,
        throttle: &mut Throttle,
    ) -> Option<Action> {
        throttle.start(&mut self.eviction, 1, urgency).ok()?;
        Some(Action::Evict { instance: journal.instance().clone(), pod: Box::new(self.pod.clone()) })
    }

    pub(super) fn delete(&mut self, journal: &mut Journal, throttle: &mut Throttle) -> Option<Action> {
        let evidence = match self.pod.kind {
            PodKind::Workload => {
                "its eviction was refused, and only its grace period is left before the deadline"
            }
            _ if self.goes_first => "it is a DaemonSet pod that keeps a leaving node in a load balancer",
            _ => "it is a DaemonSet pod with an address of its own on a leaving node",
        };
        throttle.start(&mut self.deletion, 1, journal.policy().urgency).ok()?;
        if let Some(written) = &self.override_written {
            journal.confirm_override(&written.line);
        }
        Some(Action::Delete {
            instance: journal.instance().clone(),
            pod: Box::new(self.pod.clone()),
            evidence,
        })
    }

    /// First a heartbeat must show that nobody has released the instance. Then the record gets the override, so that
    /// no crash can leave the drain looking clean.
    pub(super) fn prepare_override(
        &mut self,
        hook: &mut HookKeeper,
        journal: &mut Journal,
        cx: &Context<'_>,
    ) {
        let due = *self.override_due.get_or_insert(cx.now);
        if !journal.policy().is_urgent() {
            hook.want_heartbeat(due);
        }
        if self.is_surely_going(hook, journal)
            && self.counts_as_an_override(journal)
            && self.override_written.is_none()
        {
            let why = self.why_refused(cx.inventory.budgets.answer());
            let line = format!("pod {} was deleted although {why}", self.pod.id);
            let version = journal.intend_override(&line);
            self.override_written = Some(WrittenOverride { version, line, at: cx.now });
        }
    }

    pub(super) fn may_be_overridden(&self, hook: &HookKeeper, journal: &Journal, now: Timestamp) -> bool {
        let patience = journal.times().patience(patience::TABLE);
        let is_safe =
            |written: &WrittenOverride| journal.has_stored(written.version) || now >= written.at + patience;
        let is_recorded =
            !self.counts_as_an_override(journal) || self.override_written.as_ref().is_some_and(is_safe);
        self.is_surely_going(hook, journal) && is_recorded
    }

    /// A reclaim takes the instance whatever has become of its hook.
    fn is_surely_going(&self, hook: &HookKeeper, journal: &Journal) -> bool {
        journal.policy().is_urgent() || self.override_due.is_some_and(|due| hook.was_live_at(due, journal))
    }

    /// Whoever deletes a namespace, or the last of a cluster's nodes, means its pods to go whatever their budgets say.
    fn counts_as_an_override(&self, journal: &Journal) -> bool {
        match self.refusal {
            Some(Refusal::NamespaceTerminating) => false,
            Some(Refusal::Budget) => journal.supply() != Supply::ClusterClosed,
            Some(Refusal::Other(_)) | None => true,
        }
    }

    pub(super) fn on_eviction(
        &mut self,
        result: Result<Answer, Failure>,
        journal: &mut Journal,
        timing: Timing,
    ) {
        let Some(answer) = self.eviction.finish(result, timing) else { return };
        if self.asked.is_some() {
            return;
        }
        match answer {
            Answer::Accepted => {
                self.asked = Some(timing.now);
                self.refusal = None;
                self.note_stop(journal, timing);
                // It gave way at the last moment, before any DELETE was sent.
                if let Some(written) = self.override_written.take() {
                    journal.withdraw_override(&written.line);
                }
            }
            Answer::Refused(refusal) => self.refusal = Some(refusal),
        }
        let delete_at = if self.counts_as_an_override(journal) { self.delete_at(journal) } else { None };
        if journal.record().pods.get(self.uid()).is_some_and(|entry| entry.delete_at != delete_at) {
            self.entry(journal).delete_at = delete_at;
            journal.store_soon();
        }
    }

    pub(super) fn on_deletion(&mut self, result: Result<(), Failure>, journal: &mut Journal, timing: Timing) {
        if result.is_ok() {
            self.asked.get_or_insert(timing.now);
            self.note_stop(journal, timing);
        }
        self.deletion.finish(result, timing);
        // Another try needs another heartbeat.
        self.override_due = None;
    }

    fn note_stop(&self, journal: &mut Journal, timing: Timing) {
        let viewed_at = journal.record().seen.viewed_at;
        if journal.record().pods.get(self.uid()).is_some_and(|entry| !entry.has_stopped()) {
            pod_times::on_stop(journal.pod(self.uid()), Some(timing.began), viewed_at, timing.now);
            if journal.record().pods[self.uid()].needs_a_stop_delay() {
                journal.store_soon();
            }
        }
    }

    fn delete_at(&self, journal: &Journal) -> Option<Timestamp> {
        let will_be_deleted =
            self.is_refused() && journal.policy().doomed && journal.policy().empties_the_node();
        will_be_deleted.then_some(journal.times().stop_by(self.pod.grace()))
    }

    fn why_refused(&self, budgets: &[DisruptionBudget]) -> String {
        let covering = budgets.iter().filter(|budget| budget.covers(&self.pod));
        let names = Vec::from_iter(covering.map(ToString::to_string));
        self.refusal.as_ref().map(|refusal| refusal.clause(&names)).unwrap_or_default()
    }

    pub(super) fn blocker(&self, budgets: &[DisruptionBudget], journal: &Journal) -> Blocker {
        let pod = self.pod.id.to_string();
        if let (Cue::Kept(why), false) = (self.cue, self.is_stopping()) {
            return Blocker::Kept { pod, why };
        }
        if self.is_refused() && !self.deletion.is_failing() {
            return Blocker::Refused {
                pod,
                why: self.why_refused(budgets),
                delete_at: self.delete_at(journal),
            };
        }
        Blocker::Pod { pod, failure: self.deletion.failure().or(self.eviction.failure()).cloned() }
    }
}
