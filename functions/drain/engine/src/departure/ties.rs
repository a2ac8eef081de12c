//! Which of the node's pods are tied to which load balancer: the node's targets are the only way to them.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use offramp_model::{
    drain::{BalancerId, MOST_REMARKS, Record, Stage},
    node::{Pod, PodKind, PodState},
    routes,
};

use super::{Context, Journal, Memberships, Pods};

#[derive(Debug, Default)]
pub(crate) struct Ties {
    /// By UID.
    known: BTreeMap<String, BTreeSet<BalancerId>>,
    /// One whose port nothing explains. Every pod may be tied to it.
    unexplained: Option<BalancerId>,
    /// The listing of Services that those rest on. `None` if they must be worked out anew.
    basis: Option<Timestamp>,
    /// The load balancers that the node was found in since.
    found: Vec<BalancerId>,
    /// Pods that began to stop before the search was complete.
    stopped: Vec<Pod>,
    is_recorded: bool,
}

impl Ties {
    /// Whether it knows all that the search has shown so far.
    pub(crate) fn is_current(&self) -> bool {
        self.basis.is_some()
    }

    pub(crate) fn of(&self, pod: &Pod) -> Option<&BTreeSet<BalancerId>> {
        self.known.get(&pod.id.uid)
    }

    /// The pods that are serving, or may be, and are known to be tied.
    pub(crate) fn live<'a>(
        &'a self,
        pods: &'a Pods,
    ) -> impl Iterator<Item = (&'a Pod, &'a BTreeSet<BalancerId>)> {
        // Most nodes have none, and every decision asks.
        let candidates = if self.known.is_empty() { &[] } else { pods.all() };
        let live = candidates.iter().map(|watched| watched.pod()).filter(|pod| pod.state == PodState::Live);
        live.filter_map(|pod| Some((pod, self.of(pod)?)))
    }

    /// Those that its evictable pods are tied to, each once for every such pod.
    pub(crate) fn balancers<'a>(&'a self, pods: &'a Pods) -> impl Iterator<Item = &'a BalancerId> {
        self.live(pods).filter(|(pod, _)| pod.is_evictable()).flat_map(|(_, ids)| ids)
    }

    /// Whether any pod is tied to it, or was until it stopped.
    pub(crate) fn leads_to_a_pod(&self, id: &BalancerId) -> bool {
        self.known.values().any(|ids| ids.contains(id))
    }

    pub(super) fn on_membership(&mut self, id: &BalancerId) {
        if self.is_current() {
            self.found.push(id.clone());
        }
    }

    pub(super) fn on_view<'a>(&mut self, has_new_pods: bool, stopped: impl Iterator<Item = &'a Pod>) {
        if !self.is_recorded {
            self.stopped.extend(stopped.cloned());
        }
        if has_new_pods {
            self.basis = None;
        }
    }

    /// `is_searched`: the node is in no load balancer that the record lacks.
    pub(super) fn update(&mut self, pods: &Pods, is_searched: bool, journal: &mut Journal, cx: &Context<'_>) {
        let (Some(listed), true) = (cx.inventory.services.call().fresh(), pods.has_viewed()) else { return };
        if self.basis != Some(listed) {
            self.basis = Some(listed);
            self.found = journal.record().balancers.keys().cloned().collect();
        } else if self.found.is_empty() && (self.is_recorded || !is_searched) {
            return;
        }
        let stopped = std::mem::take(&mut self.stopped);
        let residents = Vec::from_iter(pods.residents().into_iter().chain(&stopped));
        for id in std::mem::take(&mut self.found) {
            if !residents.is_empty() && !was_left_earlier(&id, journal.record(), cx) {
                self.tie(id, &residents, journal.record(), cx);
            }
        }
        for pod in &residents {
            let ids = self.of(pod).into_iter().flatten().take(MOST_REMARKS).chain(&self.unexplained);
            let ids = BTreeSet::from_iter(ids.cloned());
            // Its own target may have come and gone unseen.
            let may_be_unseen = pod.kind != PodKind::Workload
                && pod.holds_own_address()
                && cx.inventory.balancers.kinds().by_address
                && stopped.contains(pod);
            if !ids.is_empty() || (is_searched && !may_be_unseen) {
                journal.tie(&pod.id.uid, ids);
            }
        }
        self.stopped = stopped;
        self.is_recorded = is_searched;
    }

    fn tie(&mut self, id: BalancerId, residents: &[&Pod], record: &Record, cx: &Context<'_>) {
        let entries = Memberships::entries(&id, record, cx);
        let Some(tied) = routes::tied(&entries, residents, cx.inventory.services.answer()) else {
            self.unexplained = Some(id);
            return;
        };
        for pod in tied {
            self.known.entry(pod.id.uid.clone()).or_default().insert(id.clone());
        }
    }
}

/// Whether a hold before the latest notice saw that load balancer's wait to its end.
fn was_left_earlier(id: &BalancerId, record: &Record, cx: &Context<'_>) -> bool {
    let membership = &record.balancers[id];
    let began = record.notices.last().map(|notice| notice.at);
    matches!(membership.stage, Stage::Gone | Stage::Deleted)
        && membership.due(cx.settings.nlb_settle) <= began
}
