//! What each observation means for a departure.

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Addresses, BalancerId, Health, Notice, Stage, Step, Target},
    node::Pod,
    seconds,
    settings::Settings,
};

use super::{Context, Departure, Gate, Journal, Memberships, Pace, Stake, node::Inspection};
use crate::{
    action::{Action, Observation},
    inventory::BalancerState,
    recurring::Timing,
    rules::{
        addresses,
        cover::Outlook,
        deadline::patience,
        intake,
        setup::{self, Setup},
    },
};

/// How long an Auto Scaling group's hook and tags are taken as read.
pub(super) const TERMS_LIFE: SignedDuration = seconds(60);

impl Departure {
    /// Whether the stack's VPC fits it, and whether its cluster does.
    pub(super) fn setup(&self, cx: &Context<'_>) -> [Setup; 2] {
        let facts = setup::Facts {
            instance: cx.inventory.instances.answer().get(self.journal.instance()),
            registered_by_id: self.memberships.is_registered_by_id(),
            no_node: self.node.is_absent(),
        };
        [setup::vpc(facts, cx.settings), setup::cluster(facts, cx.settings)]
    }

    /// Whether the cluster is still worth waiting for.
    pub(super) fn is_patient(&self, now: Timestamp) -> bool {
        now < self.journal.joined() + self.journal.times().patience(patience::CLUSTER)
    }

    pub(crate) fn has_resolved_to_label(&self) -> bool {
        self.label.since().is_some()
    }

    /// Takes from the inventory what concerns this instance: its Auto Scaling group's terms, its Node, its addresses.
    pub(super) fn refresh(&mut self, cx: &Context<'_>) {
        let (joined, record) = (self.journal.joined(), self.journal.record());
        let group = record.notices.iter().find_map(Notice::group).filter(|_| self.hook.lacks_terms(record));
        if let Some(terms) = group.and_then(|group| cx.inventory.terms.get(group)?.since(joined - TERMS_LIFE))
        {
            self.hook.on_terms(terms);
            self.journal.on_terms(terms, cx.settings);
        }
        self.node.locate(&cx.inventory.nodes, &mut self.journal);
        if self.node.is_absent() {
            self.pods.abandon(&mut self.journal);
        }
        self.pods.own_up_to_blindness(&mut self.journal, cx.now);
        self.claim_addresses(cx);
        self.own_up_to_vacancies(cx);
        let Self { journal, node, pods, memberships, ties, search, guard, .. } = self;
        ties.update(pods, search.is_complete(&cx.inventory.balancers), journal, cx);
        guard.assess(Stake { pods, ties }, memberships, !node.is_absent(), journal, cx);
    }

    /// A controller takes a tainted Node out before we hear of it, and its target may be gone by our first read.
    /// Where that leaves a pod of its with nothing in its place, it counts as a target that was seen draining.
    fn own_up_to_vacancies(&mut self, cx: &Context<'_>) {
        let Self { journal, node, pods, memberships, ties, search, guard, .. } = self;
        if !node.is_taken_out() || cx.inventory.services.call().fresh().is_none() {
            return;
        }
        for (id, outlook) in guard.take_vacated(pods, journal.record(), cx) {
            let Some(known) = cx.inventory.balancers.get(&id) else { continue };
            memberships.on_vacancy(known, journal, cx.now);
            ties.on_membership(&id);
            guard.on_read(&id, outlook, Some(Health::Draining), cx.now);
            search.read_again(&id);
        }
    }

    /// Says whether the `ip` groups must be searched for a new one.
    fn claim_addresses(&mut self, cx: &Context<'_>) -> bool {
        let ([vpc, _], host) = (self.setup(cx), self.node.host(&self.pods, self.is_patient(cx.now)));
        let is_read = self.addresses.read_at().is_some() && vpc != Setup::Unknown;
        if is_read && (host.is_some() || vpc != Setup::Fits) && !self.search.knows_addresses() {
            self.search.outdate_addresses(cx.now);
        }
        // Outside the VPC, its addresses may be another's inside it.
        let Some(host) = host.filter(|_| vpc.why_wrong().is_none()) else { return false };
        let has_new = self.addresses.claim(host, self.evict.has_traffic_moved(), &mut self.journal, cx.now);
        if has_new {
            self.search.search_addresses_again(&mut self.journal, cx);
        }
        has_new
    }

    /// The one call that a plan makes for it alone.
    pub(crate) fn survey(&mut self, pace: &mut Pace, cx: &Context<'_>) -> Option<Action> {
        self.refresh(cx);
        self.node.inspect(&self.journal, false, pace)
    }

    /// Takes in the answer to a call of its own.
    pub(crate) fn observe(&mut self, observation: Observation, timing: Timing) {
        let Self { journal, node, pods, hook, gate, .. } = self;
        match observation {
            Observation::Saved(_, version, result) => journal.on_save(version, result.map(drop), timing),
            Observation::Heartbeat(_, result) => hook.on_heartbeat(result, journal, timing),
            Observation::Completed(_, result) => hook.on_completion(result, timing),
            Observation::HoldRenewed(_, result) => gate.on_renewal(result, journal, timing),
            Observation::HoldReleased(_, result) => gate.on_release(result, timing),
            Observation::Marked(_, result) => node.on_patch(result, timing),
            Observation::Evicted(_, id, it) => {
                _ = pods.get_mut(&id).map(|pod| pod.on_eviction(it, journal, timing))
            }
            Observation::Deleted(_, id, it) => _ = pods.get_mut(&id).map(|pod| pod.on_deletion(it, timing)),
            _ => {}
        }
    }

    pub(crate) fn on_removal(&mut self, id: &BalancerId, now: Timestamp) {
        self.memberships.on_removal(id, &mut self.journal, now);
    }

    pub(crate) fn on_addresses(&mut self, addresses: Addresses, began: Timestamp) {
        self.addresses.on_read(addresses, began);
    }

    pub(crate) fn on_notices(&mut self, notices: intake::Sorted, settings: &Settings, timing: Timing) {
        if intake::ends(self.journal.record(), &notices) {
            return self.hook.on_heartbeat(Ok(false), &mut self.journal, timing);
        }
        for notice in notices.live {
            if notice.action().is_some() {
                self.hook.on_check(timing);
            }
            if intake::joins(self.journal.record(), &notice) {
                if notice.is_hold() {
                    self.gate = Gate::default();
                }
                self.journal.on_notice(notice, settings);
                self.node.outdate(timing.now);
            }
        }
    }

    /// Takes in its targets from a read. Gives those that are its to deregister, and whether a controller has
    /// just taken them out.
    pub(super) fn on_read(
        &mut self,
        known: &BalancerState,
        mut targets: Vec<(Target, Health)>,
        outlook: Outlook,
        cx: &Context<'_>,
        timing: Timing,
    ) -> (Vec<Target>, bool) {
        let is_a_pods = |it: &mut (Target, Health)| {
            it.0.address.is_some_and(|address| {
                self.targets.owner(address, self.journal.record()).is_some()
                    && !self.pods.staying().contains(&address)
            })
        };
        let of_pods = Vec::from_iter(targets.extract_if(.., is_a_pods));
        if known.is_by_address() {
            self.targets.on_read(known, &of_pods, outlook, &mut self.journal, cx);
        }
        let record = self.journal.record();
        // Our label may have had a controller take it out.
        let labelled = (self.has_resolved_to_label() || record.reached(Step::Excluded))
            && record.node.is_some()
            && cx.inventory.balancers.is_within_labels_reach(known, self.journal.joined());
        let host = self.node.host(&self.pods, self.is_patient(cx.now));
        let is_its = |address| host.and_then(|host| self.addresses.witness(address, host)).is_some();
        let retired_at =
            |it: &Target| record.retired_addresses.get(&it.address.filter(|address| !is_its(*address))?);
        targets.retain(|(it, health)| {
            retired_at(it).is_none_or(|at| addresses::is_retired_pods(*health, *at, timing.began))
        });
        let registered =
            targets.iter().filter(|(it, health)| *health != Health::Draining && retired_at(it).is_none());
        let registered = registered.map(|(target, _)| target.clone()).collect();

        let stage = |journal: &Journal| {
            journal.record().balancers.get(known.id()).map(|it| (it.stage == Stage::Gone, it.targets.len()))
        };
        let before = stage(&self.journal);
        let taken_out = self.memberships.on_read(known, &targets, outlook.covered, &mut self.journal, timing);
        if stage(&self.journal) != before && !targets.is_empty() {
            self.ties.on_membership(known.id());
        }
        let health = [Health::Healthy, Health::Registered, Health::Draining]
            .into_iter()
            .find(|it| targets.iter().any(|(_, its)| its == it));
        let is_member = self.journal.record().balancers.contains_key(known.id());
        // It may have left this one already, and be waiting for another with the pod that could serve it.
        let is_unknown = !self.ties.is_current() && !self.node.is_absent();
        let is_tied = || is_unknown || self.ties.balancers(&self.pods).any(|it| it == known.id());
        let health = health.or((is_member && is_tied()).then_some(Health::Draining));
        self.guard.on_read(known.id(), outlook, health, timing.now);
        let may_be_out = self.node.view().map_or(!self.node.is_absent(), |it| it.node.is_taken_out());
        if !is_member
            && may_be_out
            && cx.inventory.balancers.is_within_labels_reach(known, self.journal.joined())
        {
            self.guard.on_absence(known.id(), outlook);
        }
        self.search.on_read(known, labelled, &mut self.journal, timing.now);
        (registered, taken_out && labelled)
    }

    /// Says whether the Node of that name is no longer the instance's.
    pub(crate) fn on_view(&mut self, result: Inspection, cx: &Context<'_>, timing: Timing) -> bool {
        let (residents, ready) = match self.node.on_view(result, &self.journal, timing) {
            Some(Some(view)) => (std::mem::take(&mut view.pods), view.node.ready),
            gone => return gone.is_some(),
        };
        let is_first_list = self.journal.record().pods.is_empty();
        self.node.view().inspect(|it| self.pods.own_up_to_lost_work(&it.node, &mut self.journal));
        let is_new = |it: &Pod| {
            !self
                .pods
                .all()
                .iter()
                .any(|known| known.pod().id == it.id && known.pod().addresses == it.addresses)
        };
        let has_new_pods = residents.iter().any(is_new);
        let stopped = self.pods.on_view(residents, ready, self.journal.record(), timing.began);
        self.node.view().inspect(|it| self.pods.own_up_to_emptiness(&it.node, &mut self.journal));
        self.ties.on_view(has_new_pods, stopped.iter().map(|(it, _)| it.clone()));
        if self.targets.on_view(&self.pods, self.journal.record(), timing.began)
            && cx.inventory.balancers.kinds().by_address
        {
            self.search.search_addresses_again(&mut self.journal, cx);
        }
        self.pods.record_progress(self.evict.has_traffic_moved(), &mut self.journal, cx.now);
        for (pod, by_us) in stopped {
            // Its controller may have registered it again at any time up to now, and will now take it out.
            for id in self.memberships.of_pod(&pod, self.journal.record(), cx) {
                Memberships::reset_removals(|its, _| *its == id, &mut self.journal);
                if cx.inventory.balancers.get(&id).is_some() {
                    self.search.read_again(&id);
                    self.search.outdate_addresses(cx.now);
                }
                if by_us && !pod.host_network {
                    pod.addresses.iter().for_each(|it| self.journal.retire_address(*it, cx.now));
                }
            }
        }
        if self.claim_addresses(cx) && is_first_list {
            // It left its load balancers while the cluster was silent, but these pods were not searched for.
            self.evict.on_traffic();
        }
        self.pods.warn(false, &mut self.journal, cx.now);
        false
    }
}
