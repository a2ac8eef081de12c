//! The pods on the departing Node, from one view of it to the next.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use jiff::Timestamp;
use offramp_model::{
    drain::{BalancerId, Record, Step, Warning},
    marks::LEAVING_TAINT,
    node::{Pod, PodId, PodKind, PodState},
};

use super::{Journal, Phase, PodAction, Supply, Surroundings, WatchedPod, pod::Came, pod_times};
use crate::{recurring::Timing, rules::addresses};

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
    /// A view has shown the pods as they were once the node had left its load balancers.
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
            is_cluster_closed: journal.supply() == Supply::ClusterClosed,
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
        journal: &Journal,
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
                self.pods.push(self.meet(pod, journal.record()));
                continue;
            };
            if pod.state != PodState::Live {
                note_stop(&watched);
            }
            watched.update(pod, viewed);
            self.pods.push(watched);
        }
        before.values().for_each(note_stop);

        let staying = self
            .pods
            .iter()
            .map(WatchedPod::pod)
            .filter(|pod| addresses::stays_with_its_address(pod, journal.policy()));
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

    /// Writes the latest view into the record.
    pub(super) fn record_view(&mut self, journal: &mut Journal, timing: Timing) {
        pod_times::on_view(&self.pods, journal, timing);
        if !self.has_viewed {
            self.has_viewed = true;
            journal.note_first_list(timing.now);
        }
    }

    /// Names each pod that will not get all that a drain gives the others. `is_last`: the departure is ending.
    pub(super) fn warn(&self, is_last: bool, journal: &mut Journal, now: Timestamp) {
        if !journal.policy().empties_the_node() {
            return;
        }
        let around = self.surroundings(Phase::TrafficMoved, journal, now);
        let knows_deadline = is_last || !journal.record().terms_pending;
        for watched in &self.pods {
            if let Some(warning) = warning_for(watched, around, knows_deadline) {
                journal.warn(warning);
            }
        }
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

fn warning_for(watched: &WatchedPod, around: Surroundings, knows_deadline: bool) -> Option<Warning> {
    let pod = watched.pod();
    let is_daemon = pod.kind == PodKind::DaemonSet;
    if pod.state == PodState::Finished || pod.kind == PodKind::Mirror || (is_daemon && pod.host_network) {
        return None;
    }
    if is_daemon && pod.tolerates(LEAVING_TAINT) {
        return Some(Warning::NotRetired { pod: pod.id.to_string() });
    }
    if watched.came_back() {
        return Some(Warning::CameBack { pod: pod.id.to_string() });
    }
    if watched.next(around) == PodAction::Skip {
        let why = if around.node_ready {
            "it is stuck, a minute past the end of its grace"
        } else {
            "its Node is not ready"
        };
        return Some(Warning::NotAwaited { pod: pod.id.to_string(), why: why.into() });
    }
    let needs = around.times.needed_for(pod.grace())?;
    if !knows_deadline || around.policy.is_urgent() {
        return None;
    }
    Some(Warning::LongGrace { pod: pod.id.to_string(), grace: pod.grace_seconds, needs: needs.as_secs() })
}
