//! Which of the node's pods are tied to which load balancer: the node's targets are the only way to them.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use offramp_model::{
    drain::{BalancerId, MOST_REMARKS, Stage},
    node::{Pod, PodKind, PodState},
};

use super::{Context, Journal, Memberships, Pods};
use crate::rules::routes;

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

    pub(crate) fn of(&self, it: &Pod) -> Option<&BTreeSet<BalancerId>> {
        self.known.get(&it.id.uid)
    }

    /// The pods that are serving, or may be, and are known to be tied.
    pub(crate) fn live<'a>(
        &'a self,
        pods: &'a Pods,
    ) -> impl Iterator<Item = (&'a Pod, &'a BTreeSet<BalancerId>)> {
        let pods = pods.all().iter().take(if self.known.is_empty() { 0 } else { usize::MAX });
        pods.filter(|it| it.pod().state == PodState::Live)
            .filter_map(|it| Some((it.pod(), self.of(it.pod())?)))
    }

    /// Those that its evictable pods are tied to, each once for every such pod.
    pub(crate) fn balancers<'a>(&'a self, pods: &'a Pods) -> impl Iterator<Item = &'a BalancerId> {
        self.live(pods).filter(|(it, _)| it.is_evictable()).flat_map(|(_, ids)| ids)
    }

    /// Whether any pod is tied to it, or was until it stopped.
    pub(crate) fn leads_to_a_pod(&self, id: &BalancerId) -> bool {
        self.known.values().any(|ids| ids.contains(id))
    }

    pub(crate) fn on_membership(&mut self, id: &BalancerId) {
        self.found.extend(self.basis.map(|_| id.clone()));
    }

    pub(crate) fn on_view(&mut self, has_new_pods: bool, stopped: impl Iterator<Item = Pod>) {
        self.stopped.extend(stopped.filter(|_| !self.is_recorded));
        self.basis.take_if(|_| has_new_pods);
    }

    /// `searched`: the node is in no load balancer that the record lacks.
    pub(crate) fn update(&mut self, pods: &Pods, searched: bool, journal: &mut Journal, cx: &Context<'_>) {
        let (record, services) = (journal.record(), &cx.inventory.services);
        let Some(listed) = services.call().fresh().filter(|_| pods.has_viewed()) else { return };
        if self.basis.replace(listed) != Some(listed) {
            self.found = record.balancers.keys().cloned().collect();
        } else if self.found.is_empty() && (self.is_recorded || !searched) {
            return;
        }
        let residents = Vec::from_iter(pods.residents().into_iter().chain(&self.stopped));
        let began = record.notices.last().map(|it| it.at);
        for id in std::mem::take(&mut self.found).into_iter().filter(|_| !residents.is_empty()) {
            // A hold before this notice may have seen the wait to its end.
            let is_left = matches!(record.balancers[&id].stage, Stage::Gone | Stage::Deleted);
            if is_left && record.balancers[&id].due(cx.settings.nlb_settle) <= began {
                continue;
            }
            match routes::tied(&Memberships::routes(&id, record, cx), &residents, services.answer()) {
                Some(tied) => tied
                    .iter()
                    .for_each(|it| _ = self.known.entry(it.id.uid.clone()).or_default().insert(id.clone())),
                None => self.unexplained = Some(id),
            }
        }
        // Its own target may have come and gone unseen.
        let may_be_unseen = |it: &Pod| {
            let by_address = it.kind != PodKind::Workload && it.holds_own_address();
            by_address && cx.inventory.balancers.kinds().by_address && self.stopped.contains(it)
        };
        let unseen = Vec::from_iter(residents.iter().filter(|it| may_be_unseen(it)).map(|it| &it.id));
        for it in &residents {
            let ids = self.of(it).into_iter().flatten().take(MOST_REMARKS).chain(&self.unexplained);
            let ids = BTreeSet::from_iter(ids.cloned());
            if !ids.is_empty() || (searched && !unseen.contains(&&it.id)) {
                journal.tie(&it.id.uid, ids);
            }
        }
        self.is_recorded = searched;
    }
}
