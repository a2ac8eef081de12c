//! Finds each pod's routes, but for those by its own address. Above all: which pods are tied to which load balancer, so that
//! the node's targets are the only way to them.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use offramp_model::{
    drain::{BalancerId, MOST_REMARKS, PodService, Record, Role, Stage},
    node::{Pod, PodState},
    routes::{self, Route},
};

use super::{Context, Journal, Memberships, Pods};

#[derive(Debug, Default)]
pub(crate) struct Ties {
    /// By UID.
    known: BTreeMap<String, BTreeSet<BalancerId>>,
    /// Those whose port nothing explains. Every pod may be tied to them.
    unexplained: BTreeSet<BalancerId>,
    /// The listing of Services that those rest on. `None` if they must be worked out anew.
    basis: Option<Timestamp>,
    /// The load balancers that the node was found in since.
    found: Vec<BalancerId>,
    /// Pods that began to stop before the search was complete.
    stopped: Vec<Pod>,
    is_recorded: bool,
    /// A port that nothing explains was found then, so the Services must be listed again before we believe that.
    puzzled_at: Option<Timestamp>,
}

impl Ties {
    /// Whether it knows all that the search has shown so far.
    pub(crate) fn is_current(&self) -> bool {
        self.basis.is_some() && self.basis >= self.puzzled_at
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

    /// The oldest listing of the Services that will do.
    pub(super) fn services_needed(&self, journal: &Journal) -> Timestamp {
        self.puzzled_at.map_or(journal.joined(), |puzzled| puzzled.max(journal.joined()))
    }

    /// Some pod's routes are to be searched for again.
    pub(super) fn on_search_again(&mut self) {
        self.is_recorded = false;
    }

    /// `is_searched`: the node is in no load balancer that the record lacks.
    pub(super) fn update(&mut self, pods: &Pods, is_searched: bool, journal: &mut Journal, cx: &Context<'_>) {
        let services = cx.inventory.services.call();
        if !pods.has_viewed() || !services.succeeded_since(self.services_needed(journal)) {
            return;
        }
        let is_searched = is_searched && cx.inventory.balancers.knows_bindings();
        if self.basis != services.fresh() {
            self.basis = services.fresh();
            self.unexplained.clear();
            self.found = journal.record().balancers.keys().cloned().collect();
        } else if self.found.is_empty() && (self.is_recorded || !is_searched) {
            return;
        }
        let stopped = std::mem::take(&mut self.stopped);
        let residents = Vec::from_iter(pods.residents().into_iter().chain(&stopped));
        for id in std::mem::take(&mut self.found) {
            if !was_left_earlier(&id, journal.record(), cx) {
                self.tie(id, &residents, journal, cx);
            }
        }
        if self.is_current() {
            for pod in &residents {
                self.record(pod, is_searched, journal, cx);
            }
            if is_searched {
                note_unreadable(&residents, journal, cx);
            }
            self.is_recorded = is_searched;
        }
        self.stopped = stopped;
    }

    fn record(&self, pod: &Pod, is_searched: bool, journal: &mut Journal, cx: &Context<'_>) {
        let known = self.of(pod).into_iter().flatten();
        let has_more = known.clone().count() > MOST_REMARKS || self.unexplained.len() > 1;
        let ids = BTreeSet::from_iter(known.take(MOST_REMARKS).chain(self.unexplained.first()).cloned());
        if is_searched || !ids.is_empty() {
            journal.tie(&pod.id.uid, ids, has_more);
        }
        if is_searched {
            let services = if self.of(pod).is_some() { Vec::new() } else { forwarded(pod, cx) };
            journal.note_routes(&pod.id.uid, services, cx.now);
        }
    }

    fn tie(&mut self, id: BalancerId, residents: &[&Pod], journal: &mut Journal, cx: &Context<'_>) {
        let (services, membership) = (cx.inventory.services.answer(), &journal.record().balancers[&id]);
        if cx.inventory.balancers.get(&id).is_some_and(|balancer| !balancer.is_attached()) {
            return;
        }
        let entries = Memberships::entries(&id, journal.record(), cx);
        let Some(tied) = routes::tied(&entries, residents, services) else {
            // Its Service may be as new as the load balancer.
            let appeared = cx.inventory.balancers.get(&id).and_then(|balancer| balancer.appeared());
            self.puzzled_at = self.puzzled_at.max(appeared);
            if membership.role != Role::Idle {
                self.unexplained.insert(id);
            }
            return;
        };
        let is_local =
            entries.iter().all(|entry| entry.service(services).is_some_and(|service| !service.forwards));
        let role = match membership.role {
            _ if tied.iter().any(|pod| pod.ready) => Role::Serving,
            Role::Unknown if is_local && tied.is_empty() && !self.leads_to_a_pod(&id) => Role::Idle,
            role => role,
        };
        if role != membership.role
            && let Some(membership) = journal.membership(&id)
        {
            membership.role = role;
        }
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

fn forwarded(pod: &Pod, cx: &Context<'_>) -> Vec<PodService> {
    let has_targets_on = |port| cx.inventory.balancers.has_targets_on(port);
    let mut services = Vec::new();
    for route in routes::forwarded(&[pod], cx.inventory.services.answer(), has_targets_on) {
        if let Route::Forwarded { service, delay, .. } = route {
            services.push(PodService {
                name: service.to_string(),
                delay_seconds: delay.seconds(),
                cover: Default::default(),
            });
        }
    }
    services
}

/// Notes what could hold a route to one of the pods, and is closed to us.
fn note_unreadable(pods: &[&Pod], journal: &mut Journal, cx: &Context<'_>) {
    let (services, balancers) = (cx.inventory.services.answer(), &cx.inventory.balancers);
    let mut unreadable = BTreeSet::new();
    if services.ingresses_unknown && pods.iter().any(|pod| !services.selecting(pod).is_empty()) {
        unreadable.insert("the Ingresses and HTTPRoutes".to_owned());
    }
    for (id, service) in balancers.bindings.answer().unreadable(&balancers.ids(), services) {
        if pods.iter().any(|pod| service.selects(pod)) {
            unreadable.insert(format!("the target group {id}, which is in another account"));
        }
    }
    if !unreadable.is_subset(&journal.record().seen.unreadable) {
        journal.seen().unreadable.extend(unreadable);
    }
}
