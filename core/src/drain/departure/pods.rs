//! The pods on the departing Node, from one view of it to the next.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use jiff::Timestamp;

use super::{Journal, Surroundings, WatchedPod};
use crate::{
    drain::{
        model::{Evictions, MOST_REMARKS, PodProgress, Resident, Step},
        rules::{
            addresses,
            evict::{Next, Phase},
        },
    },
    marks::{LEAVING_TAINT, Mark},
    node::{Node, PodId, PodKind, PodState},
    scaling::MAX_DRAIN_TAG,
};

#[derive(Debug, Default)]
pub(crate) struct Pods {
    pods: Vec<WatchedPod>,
    /// The addresses of those that stay.
    staying: BTreeSet<IpAddr>,
    node_ready: bool,
    /// A view has shown the pods as they were once the node had left its load balancers. Whichever stop from
    /// then on, by our doing or another's, drop no request.
    traffic_moved: bool,
    has_viewed: bool,
    /// We have deleted a DaemonSet's pod on a Node without our taint.
    retiring_untainted: bool,
    /// The pods that came back have been asked to stop.
    ending: bool,
}

impl Pods {
    pub fn new(traffic_moved: bool) -> Self {
        Self { traffic_moved, ..Self::default() }
    }

    pub fn all(&self) -> &[WatchedPod] {
        &self.pods
    }

    pub fn all_mut(&mut self) -> &mut [WatchedPod] {
        &mut self.pods
    }

    pub fn get_mut(&mut self, id: &PodId) -> Option<&mut WatchedPod> {
        self.pods.iter_mut().find(|it| it.pod().id == *id)
    }

    pub fn residents(&self) -> Vec<&Resident> {
        self.pods.iter().map(WatchedPod::resident).collect()
    }

    pub fn staying(&self) -> &BTreeSet<IpAddr> {
        &self.staying
    }

    pub fn has_traffic_moved(&self) -> bool {
        self.traffic_moved
    }

    pub fn set_traffic_moved(&mut self, moved: bool) {
        self.traffic_moved = moved;
    }

    pub fn note_untainted_retirement(&mut self) {
        self.retiring_untainted = true;
    }

    pub fn note_ending(&mut self) {
        self.ending = true;
    }

    pub fn surroundings(&self, phase: Phase, journal: &Journal, now: Timestamp) -> Surroundings {
        let (node_ready, times) = (self.node_ready, journal.times());
        let around = Surroundings { phase, node_ready, ordinary_remain: (false, false), times, now };
        if !self.pods.iter().any(|it| it.pod().critical) {
            return around;
        }
        let ordinary = || {
            self.awaited(PodKind::Workload, around, journal)
                .filter(|it| !it.pod().critical && !it.came_back())
        };
        Surroundings {
            ordinary_remain: (ordinary().next().is_some(), ordinary().any(WatchedPod::goes_first)),
            ..around
        }
    }

    /// Those of a kind that must go before the instance does.
    pub fn awaited<'a, 'b>(
        &'a self,
        kind: PodKind,
        around: Surroundings,
        journal: &'b Journal,
    ) -> impl Iterator<Item = &'a WatchedPod> + use<'a, 'b> {
        self.pods.iter().filter(move |it| it.pod().kind == kind && it.next(around, journal) != Next::Skip)
    }

    /// Takes in a view. `serves` says whether a load balancer may send traffic to the pod with that UID. Gives
    /// the pods that have just begun to stop, each with whether we asked it to.
    pub fn take_view(
        &mut self,
        residents: Vec<Resident>,
        node_ready: bool,
        serves: impl Fn(&str) -> bool,
        journal: &mut Journal,
        now: Timestamp,
    ) -> Vec<(Resident, bool)> {
        let mut before: BTreeMap<PodId, WatchedPod> =
            self.pods.drain(..).map(|it| (it.pod().id.clone(), it)).collect();
        let was_live = |it: &WatchedPod| {
            (it.pod().state == PodState::Live).then(|| (it.resident().clone(), it.was_asked()))
        };
        let mut stopped = Vec::new();
        for resident in residents {
            let pod = match before.remove(&resident.pod.id) {
                Some(mut known) => {
                    stopped.extend(
                        Some(&known).filter(|_| resident.pod.state != PodState::Live).and_then(was_live),
                    );
                    known.update(resident);
                    known
                }
                None => self.meet(resident, journal),
            };
            self.pods.push(pod);
        }
        stopped.extend(before.values().filter_map(was_live));
        let staying =
            self.pods.iter().map(WatchedPod::pod).filter(|pod| addresses::stays_with_its_address(pod));
        self.staying = staying.flat_map(|pod| pod.addresses.iter().copied()).collect();
        self.node_ready = node_ready;
        if journal.policy().empties_the_node() {
            self.record_progress(serves, journal, now);
            self.has_viewed = true;
        }
        stopped
    }

    fn meet(&self, it: Resident, journal: &Journal) -> WatchedPod {
        let (record, pod) = (journal.record(), &it.pod);
        let entry = record.pods.get(&pod.id.uid);
        let came_back = entry.is_none()
            && match pod.kind {
                PodKind::DaemonSet => self.retiring_untainted,
                // A creation time has whole seconds.
                _ => record
                    .at(Step::Evicting)
                    .is_some_and(|since| pod.created.as_second() >= since.as_second()),
            };
        WatchedPod::new(it, came_back, came_back && self.ending, entry)
    }

    fn record_progress(&self, serves: impl Fn(&str) -> bool, journal: &mut Journal, now: Timestamp) {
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
        if journal.record().pods.iter().all(|(uid, entry)| entry.progress == progress(uid)) {
            return;
        }
        let record = journal.edit();
        for (uid, entry) in &mut record.pods {
            let was_running = std::mem::replace(&mut entry.progress, progress(uid)) == PodProgress::Running;
            if !was_running || entry.progress == PodProgress::Running {
                continue;
            }
            let ran_to_its_end =
                self.pods.iter().any(|it| it.pod().id.uid == *uid && it.has_run_to_its_end());
            entry.stopped_early = !self.traffic_moved && !ran_to_its_end && serves(uid);
            // The invocation before us may have deleted it while the table was down.
            let unexplained = !self.has_viewed && entry.delete_at.take().is_some_and(|at| at <= now);
            if unexplained && record.overridden.is_empty() {
                record.overridden.insert(format!(
                    "pod {} may have been deleted although its eviction was refused",
                    entry.name
                ));
            }
            entry.delete_at = None;
        }
    }

    /// An invocation that died while the table was down leaves nothing but its marks on the Node. Call this before
    /// the first list of pods is recorded.
    pub fn own_up_to_lost_work(&self, node: &Node, journal: &mut Journal) {
        let ours = node.marks().filter(|ours| ours.why == journal.policy().purpose.why());
        let has = |mark| ours.as_ref().is_some_and(|ours| ours.marks.contains(&mark));
        let stopped_pods = has(Mark::Taint) || (has(Mark::Exclude) && may_have_evicted_unlisted(journal));
        let unlisted = !self.has_viewed && journal.record().pods_unlisted_until.is_some();
        if unlisted && stopped_pods && journal.policy().empties_the_node() {
            journal.warn(
                "an earlier invocation stored no list of pods, and may have stopped some that were still serving".into(),
            );
        }
    }

    /// Names each pod for which something that `clean` promises does not hold, or may not.
    pub fn warn(&self, journal: &mut Journal, now: Timestamp) {
        let record = journal.record();
        let mut warnings = Vec::new();
        let may_have_served = !record.balancers.is_empty() || !record.retired_addresses.is_empty();
        for entry in record.pods.values().filter(|it| it.stopped_early && may_have_served) {
            let why = entry
                .goes_first_for
                .as_ref()
                .map(|it| format!(", since it could not leave {it} before that"));
            let (name, why) = (&entry.name, why.unwrap_or_default());
            warnings.push(format!(
                "pod {name} was stopped or evicted before the node left its load balancers{why}"
            ));
        }
        let around = self.surroundings(Phase::TrafficMoved, journal, now);
        if self.has_viewed && may_have_evicted_unlisted(journal) {
            let ids = record.balancers.keys().take(MOST_REMARKS);
            warnings.extend(
                ids.map(|id| {
                    format!("an earlier invocation may have evicted pods before the node left {id}")
                }),
            );
        }
        for it in self
            .pods
            .iter()
            .filter(|it| it.pod().state != PodState::Finished && it.pod().kind != PodKind::Mirror)
        {
            let (pod, skipped) = (it.pod(), it.next(around, journal) == Next::Skip);
            let stays = pod.kind == PodKind::DaemonSet && (pod.host_network || pod.tolerates(LEAVING_TAINT));
            let needed = around
                .times
                .needed_for(pod.grace())
                .filter(|_| !record.terms_pending || !journal.is_working());
            warnings.extend(match needed {
                _ if stays && pod.host_network => None,
                _ if stays => Some(format!(
                    "pod {} has an address of its own and tolerates the taint {LEAVING_TAINT}, so it is not retired; reap removes it once the instance has gone",
                    pod.id
                )),
                _ if it.came_back() => Some(format!("pod {} was created after eviction began, and is not waited for", pod.id)),
                _ if skipped => Some(format!("pod {} is not waited for, since its Node is not ready", pod.id)),
                Some(needed) if !journal.policy().is_urgent() => Some(format!(
                    "pod {} has {} s of grace, more than half the drain's time; to be sure of it all, set MaxDrainSeconds or the Auto Scaling group's tag {MAX_DRAIN_TAG} to {} or more",
                    pod.id, pod.grace_seconds, needed.as_secs()
                )),
                _ => None,
            });
        }
        if journal.policy().empties_the_node() {
            warnings.into_iter().for_each(|warning| journal.warn_of_one(warning));
        }
    }

    /// The Node object is gone, and with it our way to its pods.
    pub fn abandon(&mut self, journal: &mut Journal) {
        for it in self.pods.drain(..).filter(|it| it.pod().is_evictable()) {
            if journal.policy().empties_the_node() {
                journal.warn_of_one(format!("pod {} is not waited for, since its Node is gone", it.pod().id));
            }
        }
        self.staying.clear();
    }
}

/// Whether an invocation that stored no list of pods had cause to evict before the traffic had moved.
fn may_have_evicted_unlisted(journal: &Journal) -> bool {
    let record = journal.record();
    record.pods_unlisted_until.is_some_and(|until| {
        journal.policy().evictions == Evictions::AtOnce
            || record.reached(Step::Guarded)
            || until >= journal.times().halfway()
    })
}
