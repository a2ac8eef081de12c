//! The pods on the departing Node, from one view of it to the next.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{BalancerId, Cause, MOST_REMARKS, PodProgress, Record, Step, Warning},
    marks::{LEAVING_TAINT, Mark},
    node::{Node, Pod, PodId, PodKind, PodState},
};

use super::{Journal, Phase, PodAction, Surroundings, WatchedPod, pod::Came};
use crate::{
    policy::Evictions,
    rules::{addresses, deadline::patience},
};

/// Drain has usually seen a held node's pods within two or three seconds.
const FIRST_VIEW_WITHIN: SignedDuration = offramp_model::seconds(10);

/// A pod that has just begun to stop, as it was before that.
#[derive(Debug)]
pub(super) struct Stopped {
    pub pod: Pod,
    pub by_us: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Pods {
    pods: Vec<WatchedPod>,
    /// The addresses of those that stay.
    staying: BTreeSet<IpAddr>,
    node_ready: bool,
    has_viewed: bool,
    /// Since when the node has been out of every load balancer.
    left_at: Option<Timestamp>,
    /// A view has shown the pods as they were after that.
    traffic_moved: bool,
    /// We have deleted a DaemonSet's pod on a Node without our taint, so it may be made again.
    untainted: bool,
    /// The pods that came back have been asked to stop.
    ending: bool,
}

impl Pods {
    pub(super) fn new(record: &Record) -> Self {
        Self { traffic_moved: record.reached(Step::LeftBalancers), ..Self::default() }
    }

    pub(crate) fn all(&self) -> &[WatchedPod] {
        &self.pods
    }

    pub(crate) fn all_mut(&mut self) -> &mut [WatchedPod] {
        &mut self.pods
    }

    pub(crate) fn get_mut(&mut self, id: &PodId) -> Option<&mut WatchedPod> {
        self.pods.iter_mut().find(|watched| watched.pod().id == *id)
    }

    pub(crate) fn residents(&self) -> Vec<&Pod> {
        self.pods.iter().map(WatchedPod::pod).collect()
    }

    pub(crate) fn has_viewed(&self) -> bool {
        self.has_viewed
    }

    pub(crate) fn staying(&self) -> &BTreeSet<IpAddr> {
        &self.staying
    }

    /// Whether the last view showed it, at these addresses.
    pub(super) fn knows(&self, pod: &Pod) -> bool {
        self.pods
            .iter()
            .map(WatchedPod::pod)
            .any(|known| known.id == pod.id && known.addresses == pod.addresses)
    }

    pub(super) fn left_at(&self) -> Option<Timestamp> {
        self.left_at
    }

    pub(super) fn note_left(&mut self, since: Timestamp) {
        self.left_at = Some(since);
    }

    pub(super) fn has_traffic_moved(&self) -> bool {
        self.traffic_moved
    }

    pub(super) fn note_traffic_moved(&mut self) {
        self.traffic_moved = true;
    }

    /// The node turns out to be a target after all.
    pub(super) fn note_traffic(&mut self) {
        self.traffic_moved = false;
    }

    pub(super) fn surroundings(&self, phase: Phase, journal: &Journal, now: Timestamp) -> Surroundings {
        let mut around = Surroundings {
            phase,
            node_ready: self.node_ready,
            ordinary_remain: false,
            ordinary_go_first: false,
            policy: *journal.policy(),
            times: journal.times(),
            now,
        };
        if self.pods.iter().any(|watched| watched.pod().critical) {
            for watched in self.awaited(around) {
                if watched.pod().kind == PodKind::Workload && !watched.pod().critical && !watched.came_back()
                {
                    around.ordinary_remain = true;
                    around.ordinary_go_first |= watched.goes_first();
                }
            }
        }
        around
    }

    /// Those that must go before the instance does.
    pub(crate) fn awaited(&self, around: Surroundings) -> impl Iterator<Item = &WatchedPod> {
        self.pods.iter().filter(move |watched| watched.next(around) != PodAction::Skip)
    }

    /// Has some stop before the node has left that load balancer.
    pub(crate) fn go_first(&mut self, id: &BalancerId, journal: &mut Journal, picks: impl Fn(&Pod) -> bool) {
        for watched in self.pods.iter_mut().filter(|watched| picks(watched.pod())) {
            watched.go_first(id.name(), journal);
        }
    }

    pub(super) fn note_deletion_without_taint(&mut self) {
        self.untainted = true;
    }

    pub(super) fn note_ending(&mut self) {
        self.ending = true;
    }

    /// Takes in a view, which was asked for at `viewed`.
    pub(super) fn on_view(
        &mut self,
        seen: Vec<Pod>,
        node_ready: bool,
        record: &Record,
        viewed: Timestamp,
    ) -> Vec<Stopped> {
        let mut before: BTreeMap<PodId, WatchedPod> =
            self.pods.drain(..).map(|watched| (watched.pod().id.clone(), watched)).collect();
        let mut stopped = Vec::new();
        let mut note_stop = |watched: &WatchedPod| {
            if watched.pod().state == PodState::Live {
                stopped.push(Stopped { pod: watched.pod().clone(), by_us: watched.was_asked() });
            }
        };
        for pod in seen {
            let Some(mut watched) = before.remove(&pod.id) else {
                self.pods.push(self.meet(pod, record));
                continue;
            };
            if pod.state != PodState::Live {
                note_stop(&watched);
            }
            watched.update(pod, viewed);
            self.pods.push(watched);
        }
        before.values().for_each(note_stop);

        let staying =
            self.pods.iter().map(WatchedPod::pod).filter(|pod| addresses::stays_with_its_address(pod));
        self.staying = staying.flat_map(|pod| pod.addresses.iter().copied()).collect();
        self.node_ready = node_ready;
        stopped
    }

    fn meet(&self, pod: Pod, record: &Record) -> WatchedPod {
        let entry = record.pods.get(&pod.id.uid);
        let is_a_copy = match pod.kind {
            PodKind::DaemonSet => self.untainted,
            // A creation time has whole seconds.
            _ => record.at(Step::Evicting).is_some_and(|began| pod.created.as_second() >= began.as_second()),
        };
        let came = if entry.is_some() || !is_a_copy {
            Came::BeforeEviction
        } else if self.ending {
            Came::TooLate
        } else {
            Came::Back
        };
        WatchedPod::new(pod, came, entry)
    }

    pub(crate) fn record_progress(&mut self, journal: &mut Journal, now: Timestamp) {
        let is_first_view = !std::mem::replace(&mut self.has_viewed, true);
        let is_listed = |it: &&WatchedPod| {
            !it.came_back() && it.pod().kind != PodKind::Mirror && it.pod().state != PodState::Finished
        };
        for pod in self.pods.iter().filter(is_listed) {
            if !journal.record().pods.contains_key(&pod.pod().id.uid) {
                pod.entry(journal);
            }
        }
        let states: BTreeMap<&str, PodState> =
            self.pods.iter().map(|it| (&*it.pod().id.uid, it.pod().state)).collect();
        let progress = |uid: &str| match states.get(uid) {
            Some(PodState::Live) => PodProgress::Running,
            Some(PodState::Terminating) => PodProgress::Stopping,
            Some(PodState::Finished) | None => PodProgress::Gone,
        };
        let changed = journal.record().pods.iter().filter(|(uid, entry)| entry.progress != progress(uid));
        for uid in Vec::from_iter(changed.map(|(uid, _)| uid.clone())) {
            let (owned_up, entry) = (!journal.record().overridden.is_empty(), journal.pod(&uid));
            if std::mem::replace(&mut entry.progress, progress(&uid)) != PodProgress::Running {
                continue;
            }
            let ran_to_its_end = self.pods.iter().any(|it| it.pod().id.uid == uid && it.has_run_to_its_end());
            entry.stopped_early = !ran_to_its_end && !self.traffic_moved && entry.may_be_tied();
            // The invocation before us may have deleted it while the table was down.
            if entry.delete_at.take().is_some_and(|at| at <= now) && is_first_view && !owned_up {
                let line =
                    format!("pod {} may have been deleted although its eviction was refused", entry.name);
                journal.intend_override(&line);
                journal.confirm_override(&line);
            }
        }
    }

    /// An invocation that died while the table was down leaves nothing but its marks on the Node. They show
    /// whether it may have stopped pods, which the record cannot name.
    pub(crate) fn own_up_to_lost_work(&self, node: &Node, journal: &mut Journal) {
        let (record, policy) = (journal.record(), journal.policy());
        let Some(until) = record.pods_unlisted_until.filter(|_| record.pods.is_empty() && !self.has_viewed)
        else {
            return;
        };
        let ours = node
            .marks()
            .filter(|it| it.why.evicting() == policy.why.evicting())
            .map(|it| it.marks)
            .unwrap_or_default();
        let had_cause = policy.evictions == Evictions::AtOnce
            || record.reached(Step::Guarded)
            || until >= journal.times().halfway();
        // A spot departure evicts with no mark on, once the cluster has refused those for long enough.
        let had_time =
            policy.is_urgent() && until >= record.began() + journal.times().patience(patience::CLUSTER);
        let had_finished = ours.contains(&Mark::Taint) && !record.reached(Step::LeftBalancers);
        if policy.empties_the_node() && (had_finished || (had_cause && (had_time || !ours.is_empty()))) {
            journal.warn(Warning::PodsUnlisted);
        }
    }

    /// The gate fails open, so a pod may be evicted and gone before a hold has ever listed it.
    pub(crate) fn own_up_to_blindness(&self, journal: &mut Journal, now: Timestamp) {
        let record = journal.record();
        if self.is_unlisted_hold(record) && now > record.noticed() + FIRST_VIEW_WITHIN {
            journal.warn(Warning::SeenLate);
        }
    }

    /// Only Karpenter's update is held on a Node with no pod to evict. Call it before the record lists the pods.
    pub(crate) fn own_up_to_emptiness(&self, node: &Node, journal: &mut Journal) {
        let record = journal.record();
        let is_for_an_eviction = node.is_ended_by_karpenter()
            || matches!(record.notices[0].cause, Cause::Hold { sign, .. } if !sign.is_final());
        let is_empty = self.pods.iter().all(|it| it.pod().kind != PodKind::Workload);
        if self.is_unlisted_hold(record) && is_for_an_eviction && is_empty {
            journal.warn(Warning::SeenLate);
        }
    }

    fn is_unlisted_hold(&self, record: &Record) -> bool {
        let was_listed =
            self.has_viewed || !record.pods.is_empty() || record.counted || record.reached(Step::Excluded);
        !was_listed && record.notices[0].is_hold()
    }

    /// Names each pod for which something that `clean` promises does not hold, or may not.
    pub(crate) fn warn(&self, is_last: bool, journal: &mut Journal, now: Timestamp) {
        let record = journal.record();
        let mut warnings = Vec::new();
        // Until the end there is hope of learning that a pod was not tied.
        let may_have_served =
            is_last && !(record.balancers.is_empty() && record.retired_addresses.is_empty());
        for entry in record.pods.values().filter(|it| it.stopped_early) {
            let tied_to = entry.tied_to.iter().flatten().next().map(ToString::to_string);
            let (first, balancer) =
                (entry.goes_first_for.is_some(), entry.goes_first_for.clone().or(tied_to));
            if balancer.is_some() || may_have_served {
                warnings.push(Warning::StoppedEarly { pod: entry.name.clone(), balancer, first });
            }
        }
        if record.noted.contains(&Warning::PodsUnlisted) {
            warnings
                .extend(record.balancers.keys().take(MOST_REMARKS).cloned().map(Warning::EvictedUnlisted));
        }
        let around = self.surroundings(Phase::TrafficMoved, journal, now);
        let knows_deadline = !record.terms_pending || is_last;
        for it in self
            .pods
            .iter()
            .filter(|it| around.policy.empties_the_node() && it.pod().state != PodState::Finished)
        {
            let (of, skipped) = (it.pod(), it.next(around) == PodAction::Skip);
            let (pod, is_daemon) = (of.id.to_string(), of.kind == PodKind::DaemonSet);
            warnings.push(match around.times.needed_for(of.grace()) {
                _ if of.kind == PodKind::Mirror || (is_daemon && of.host_network) => continue,
                _ if is_daemon && of.tolerates(LEAVING_TAINT) => Warning::NotRetired { pod },
                _ if it.came_back() => Warning::CameBack { pod },
                _ if skipped && self.node_ready => {
                    Warning::NotAwaited { pod, why: "it is stuck, a minute past the end of its grace".into() }
                }
                _ if skipped => Warning::NotAwaited { pod, why: "its Node is not ready".into() },
                Some(needs) if knows_deadline && !journal.policy().is_urgent() => {
                    Warning::LongGrace { pod, grace: of.grace_seconds, needs: needs.as_secs() }
                }
                _ => continue,
            });
        }
        warnings.into_iter().for_each(|warning| journal.warn(warning));
    }

    /// The Node object is gone, and with it our way to its pods.
    pub(super) fn abandon(&mut self, journal: &mut Journal) {
        for watched in self.pods.drain(..) {
            if journal.policy().empties_the_node() && watched.pod().is_evictable() {
                let pod = watched.pod().id.to_string();
                journal.warn(Warning::NotAwaited { pod, why: "its Node is gone".into() });
            }
        }
        self.staying.clear();
    }
}

#[cfg(test)]
mod tests {
    use offramp_model::marks::Why;

    use super::*;
    use crate::{
        cases::{at, hook},
        departure::fixture::Scene,
    };

    #[test]
    fn our_taint_on_a_node_with_no_listed_pod_shows_lost_work_only_if_its_traffic_was_not_known_to_have_moved()
     {
        for has_left in [false, true] {
            let mut leaver = Scene::new(&[]).leaver(hook("a", 0));
            if has_left {
                leaver.journal.reach(Step::LeftBalancers, at(0));
            }
            leaver.journal.inherit(at(1));
            leaver.pods.own_up_to_lost_work(
                &Node::default().marked(&[Mark::Taint], Why::Leaving, at(0)),
                &mut leaver.journal,
            );
            assert_eq!(leaver.journal.record().noted.is_empty(), has_left);
        }
    }
}
