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

use super::{Journal, Surroundings, WatchedPod};
use crate::{
    policy::Evictions,
    rules::{
        addresses,
        deadline::patience,
        evict::{Next, Phase},
    },
};

/// Drain has usually seen a held node's pods within two or three seconds.
const FIRST_VIEW_WITHIN: SignedDuration = offramp_model::seconds(10);

#[derive(Debug, Default)]
pub(crate) struct Pods {
    pods: Vec<WatchedPod>,
    /// The addresses of those that stay.
    staying: BTreeSet<IpAddr>,
    node_ready: bool,
    has_viewed: bool,
    /// We have deleted a DaemonSet's pod on a Node without our taint, so it may be made again.
    untainted: bool,
    /// The pods that came back have been asked to stop.
    ending: bool,
}

impl Pods {
    pub(crate) fn all(&self) -> &[WatchedPod] {
        &self.pods
    }

    pub(crate) fn all_mut(&mut self) -> &mut [WatchedPod] {
        &mut self.pods
    }

    pub(crate) fn get_mut(&mut self, id: &PodId) -> Option<&mut WatchedPod> {
        self.pods.iter_mut().find(|it| it.pod().id == *id)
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

    pub(crate) fn surroundings(&self, phase: Phase, journal: &Journal, now: Timestamp) -> Surroundings {
        let (node_ready, policy, times) = (self.node_ready, *journal.policy(), journal.times());
        let around = Surroundings { phase, node_ready, ordinary_remain: [false; 2], policy, times, now };
        if !self.pods.iter().any(|it| it.pod().critical) {
            return around;
        }
        let is_ordinary =
            |it: &&WatchedPod| it.pod().kind == PodKind::Workload && !it.pod().critical && !it.came_back();
        let ordinary = || self.awaited(around).filter(is_ordinary);
        let ordinary_remain = [ordinary().next().is_some(), ordinary().any(WatchedPod::goes_first)];
        Surroundings { ordinary_remain, ..around }
    }

    /// Those that must go before the instance does.
    pub(crate) fn awaited(&self, around: Surroundings) -> impl Iterator<Item = &WatchedPod> {
        self.pods.iter().filter(move |it| it.next(around) != Next::Skip)
    }

    pub(crate) fn awaits(&self, kind: PodKind, around: Surroundings) -> bool {
        self.awaited(around).any(|it| it.pod().kind == kind)
    }

    /// Has some stop before the node has left that load balancer.
    pub(crate) fn go_first(&mut self, id: &BalancerId, journal: &mut Journal, picks: impl Fn(&Pod) -> bool) {
        self.pods.iter_mut().filter(|it| picks(it.pod())).for_each(|it| it.go_first(id.name(), journal));
    }

    /// `untainted`: a DaemonSet's pod has just been deleted on a Node without our taint.
    pub(crate) fn on_requests(&mut self, phase: Phase, untainted: bool) {
        self.untainted |= untainted;
        self.ending |= phase == Phase::Ending;
    }

    /// Takes in a view. Gives the pods that have just begun to stop, each with whether we asked it to.
    pub(crate) fn on_view(
        &mut self,
        residents: Vec<Pod>,
        ready: bool,
        record: &Record,
        viewed: Timestamp,
    ) -> Vec<(Pod, bool)> {
        let mut before: BTreeMap<PodId, WatchedPod> =
            self.pods.drain(..).map(|it| (it.pod().id.clone(), it)).collect();
        let mut stopped = Vec::new();
        let mut note_stop = |it: &WatchedPod| {
            let was_live = it.pod().state == PodState::Live;
            stopped.extend(was_live.then(|| (it.pod().clone(), it.was_asked())));
        };
        for resident in residents {
            let known = before.remove(&resident.id);
            known.iter().filter(|_| resident.state != PodState::Live).for_each(&mut note_stop);
            self.pods.push(match known {
                Some(known) => known.updated(resident, viewed),
                None => self.meet(resident, record),
            });
        }
        before.values().for_each(note_stop);
        let staying =
            self.pods.iter().map(WatchedPod::pod).filter(|pod| addresses::stays_with_its_address(pod));
        self.staying = staying.flat_map(|pod| pod.addresses.iter().copied()).collect();
        self.node_ready = ready;
        stopped
    }

    fn meet(&self, it: Pod, record: &Record) -> WatchedPod {
        let pod = &it;
        let entry = record.pods.get(&pod.id.uid);
        let came_back = entry.is_none()
            && match pod.kind {
                PodKind::DaemonSet => self.untainted,
                // A creation time has whole seconds.
                _ => record.at(Step::Evicting).is_some_and(|at| pod.created.as_second() >= at.as_second()),
            };
        WatchedPod::new(it, came_back, came_back && self.ending, entry)
    }

    pub(crate) fn record_progress(&mut self, traffic_moved: bool, journal: &mut Journal, now: Timestamp) {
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
            entry.stopped_early = !ran_to_its_end && !traffic_moved && entry.may_be_tied();
            // The invocation before us may have deleted it while the table was down.
            if entry.delete_at.take().is_some_and(|at| at <= now) && is_first_view && !owned_up {
                let line =
                    format!("pod {} may have been deleted although its eviction was refused", entry.name);
                journal.intend_override(&line);
                journal.settle_override(&line, true);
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
            let (of, skipped) = (it.pod(), it.next(around) == Next::Skip);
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
    pub(crate) fn abandon(&mut self, journal: &mut Journal) {
        let empties = journal.policy().empties_the_node();
        for it in self.pods.drain(..).filter(|it| empties && it.pod().is_evictable()) {
            journal
                .warn(Warning::NotAwaited { pod: it.pod().id.to_string(), why: "its Node is gone".into() });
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
        departure::fixture::{Own, Shared},
    };

    #[test]
    fn our_taint_on_a_node_with_no_listed_pod_shows_lost_work_only_if_its_traffic_was_not_known_to_have_moved()
     {
        for has_left in [false, true] {
            let mut it = Own::new(hook("a", 0), &Shared::new(&[]));
            has_left.then(|| it.journal.reach(Step::LeftBalancers, at(0)));
            it.journal.inherit(at(1));
            it.pods.own_up_to_lost_work(
                &Node::default().marked(&[Mark::Taint], Why::Leaving, at(0)),
                &mut it.journal,
            );
            assert_eq!(it.journal.record().noted.is_empty(), has_left);
        }
    }
}
