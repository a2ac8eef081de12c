//! The load balancers that might miss the node, and where it stands with each.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{BalancerId, Health, Record, Stage},
    ids::InstanceId,
    node::Pod,
    routes::{self, Entry},
    seconds,
};

use super::{Context, LOOK_AGAIN, Leaver, Memberships, Pods, Supply, Ties};
use crate::{
    inventory::{BalancerState, Query, Standing},
    rules::{
        cover::HealthyTargets,
        deadline::patience,
        queue::{Admit, Pool, Stock, admit},
    },
    wait::Need,
};

/// With more load balancers than this, only those that do not cross zones by default hold the node until we know.
const FEW: usize = 20;
/// From when a departure ahead has ended or been undone, until its pod's replacement or its own target shows.
const SHOWS_WITHIN: SignedDuration = seconds(15);
/// A command looks for other departures every two seconds, and labels a node that it has admitted at once.
const HEARD_WITHIN: SignedDuration = seconds(4);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum LastTargetAction {
    /// Something that decides it has yet to be read.
    Undecided,
    Leave,
    /// A replacement has been on its way since then, so nothing is evicted early.
    AwaitReplacement(Timestamp),
    /// The same for the node's zone alone, which is never worth ending a departure for.
    AwaitInZone,
    /// None is on its way, until the pods behind the load balancer have been evicted.
    EvictToGetReplacement,
    /// The node is out, and nothing serves, or nothing in its zone. Waiting would only prolong that.
    Abandon,
}

impl LastTargetAction {
    pub(crate) fn keeps_the_node(self) -> bool {
        !matches!(self, Self::Leave | Self::Abandon)
    }
}

#[derive(Debug, Clone, Copy)]
struct Exposed {
    /// `None` until this invocation has read it.
    healthy: Option<HealthyTargets>,
    /// The best health that its targets there have shown.
    best: Health,
    /// By the latest read.
    is_healthy: bool,
    reliance: Reliance,
    since: Timestamp,
    /// The latest time at which a replacement set out, or was still owed.
    replaced: Option<Timestamp>,
    /// Since when it has had a healthy target whose zone we do not know, and none that stays in the node's.
    unplaced_since: Option<Timestamp>,
    action: LastTargetAction,
}

/// Whether the node was serving it, or was about to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Reliance {
    Unknown,
    Serving,
    Idle,
}

/// Whether a pod like the node's is being started elsewhere.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Replacement {
    Unknown,
    None,
    Since(Timestamp),
}

#[derive(Debug, Default)]
pub(crate) struct LastTargets {
    exposed: BTreeMap<BalancerId, Exposed>,
    /// Those that it may have left before our first read, and that may have lost requests by it.
    vacant: BTreeMap<BalancerId, HealthyTargets>,
    /// Its wait is over, so it leaves them all.
    has_given_up: bool,
}

impl Exposed {
    fn new(best: Health, since: Timestamp) -> Self {
        let reliance = if best == Health::Healthy { Reliance::Serving } else { Reliance::Unknown };
        Self {
            healthy: None,
            best,
            is_healthy: best == Health::Healthy,
            reliance,
            since,
            replaced: None,
            unplaced_since: None,
            action: LastTargetAction::Undecided,
        }
    }
}

impl LastTargets {
    pub(super) fn new(record: &Record, now: Timestamp) -> Self {
        let held = record
            .balancers
            .iter()
            .filter(|(_, member)| member.last_healthy && member.stage == Stage::Registered);
        Self {
            exposed: held.map(|(id, _)| (id.clone(), Exposed::new(Health::Healthy, now))).collect(),
            ..Self::default()
        }
    }

    pub(crate) fn actions(&self) -> impl Iterator<Item = (&BalancerId, LastTargetAction)> + Clone {
        self.exposed.iter().map(|(id, exposed)| (id, exposed.action))
    }

    /// Whether the node must stay in that load balancer.
    pub(crate) fn holds(&self, id: &BalancerId) -> bool {
        !self.has_given_up && self.exposed.get(id).is_some_and(|exposed| exposed.action.keeps_the_node())
    }

    /// Those that it must stay in. Only a read of them can end that.
    pub(crate) fn held(&self) -> impl Iterator<Item = (&BalancerId, LastTargetAction)> + Clone {
        self.actions().filter(|(_, action)| !self.has_given_up && action.keeps_the_node())
    }

    pub(super) fn give_up(&mut self) {
        self.has_given_up = true;
    }

    /// Those in which it may be its zone's last healthy target.
    pub(crate) fn zoned(&self) -> impl Iterator<Item = &BalancerId> {
        let is_zoned = |exposed: &Exposed| {
            exposed.reliance != Reliance::Idle
                && exposed.healthy.is_some_and(|healthy| healthy.lacks_its_zone())
        };
        self.exposed.iter().filter(move |(_, exposed)| is_zoned(exposed)).map(|(id, _)| id)
    }

    /// What it assesses by: the pods that may be replacements, and the zones of instances that are new.
    pub(super) fn needs(&self, pods: &Pods, ties: &Ties, cx: &Context<'_>) -> Vec<Need> {
        let mut needs = Vec::new();
        let is_elsewhere = |other| cx.inventory.queue.claim(other).is_none();
        if self.held().next().is_some() && cx.inventory.balancers.leaving().keys().any(is_elsewhere) {
            // Only its label shows that another process has admitted a node.
            needs.push(Need::Lookup(Query::Nodes, cx.now - HEARD_WITHIN));
        }
        for (pod, ids) in ties.live(pods).filter(|(pod, _)| pod.is_evictable()) {
            let is_thin = |(id, exposed): &(&BalancerId, &Exposed)| {
                let is_zonal =
                    cx.inventory.balancers.get(id).is_some_and(|balancer| !balancer.crosses_zones());
                is_zonal || exposed.healthy.is_none_or(|healthy| !healthy.stays())
            };
            let thin = ids.iter().filter_map(|id| self.exposed.get_key_value(id)).filter(is_thin);
            if let Some(since) = thin.map(|(_, exposed)| exposed.since).max() {
                needs.push(Need::Lookup(
                    Query::Pods(pod.id.namespace.clone()),
                    since.max(cx.now - LOOK_AGAIN),
                ));
            }
        }
        let undecided = self.exposed.values().filter(|exposed| exposed.action == LastTargetAction::Undecided);
        if let Some(since) = undecided.filter_map(|exposed| exposed.unplaced_since).max() {
            needs.push(Need::Lookup(Query::Zones, since));
        }
        needs
    }

    /// `own` is the best health among the node's targets in the read.
    pub(super) fn on_read(
        &mut self,
        id: &BalancerId,
        healthy: HealthyTargets,
        own: Option<Health>,
        now: Timestamp,
    ) {
        let is_in = matches!(own, Some(Health::Healthy | Health::Registered));
        let is_missed = if is_in { !healthy.stays() } else { healthy.is_dark() };
        if !is_missed && !healthy.lacks_its_zone() {
            self.exposed.remove(id);
            return;
        }
        if let Some(own) = own {
            self.exposed.entry(id.clone()).or_insert(Exposed::new(own, now));
        }
        let Some(exposed) = self.exposed.get_mut(id) else { return };
        exposed.healthy = Some(healthy);
        exposed.is_healthy = own == Some(Health::Healthy);
        if healthy.lacks_its_zone() && healthy.has_unplaced {
            exposed.unplaced_since.get_or_insert(now);
        } else {
            exposed.unplaced_since = None;
        }
        if own == Some(Health::Healthy) {
            exposed.best = Health::Healthy;
            exposed.reliance = Reliance::Serving;
        }
    }

    /// The node is not in it, and a controller may have taken it out.
    pub(super) fn on_absence(&mut self, id: &BalancerId, healthy: HealthyTargets) {
        self.vacant.insert(id.clone(), healthy);
    }

    /// Gives those of them that lead to one of its pods, which it must then have left.
    pub(super) fn take_vacated(
        &mut self,
        pods: &Pods,
        record: &Record,
        cx: &Context<'_>,
    ) -> Vec<(BalancerId, HealthyTargets)> {
        let services = cx.inventory.services.answer();
        let leads_to_a_pod = |id: &BalancerId| {
            let entries = Memberships::entries(id, record, cx);
            entries.iter().any(|entry| entry.service(services).is_some_and(|service| service.forwards))
                || routes::tied(&entries, &pods.residents(), services).is_some_and(|tied| !tied.is_empty())
        };
        std::mem::take(&mut self.vacant).into_iter().filter(|(id, _)| leads_to_a_pod(id)).collect()
    }
}

/// Works out where the node stands with each.
pub(super) fn assess(leaver: &mut Leaver, cx: &Context<'_>) {
    let mut all = std::mem::take(&mut leaver.last_targets.exposed);
    let is_few = all.len() <= FEW;
    all.retain(|id, exposed| {
        let Some(balancer) = cx.inventory.balancers.get(id) else { return false };
        if !leaver.record().balancers.contains_key(id) {
            return false;
        }
        let case = Case { balancer, leaver, cx, is_patient: is_patient_since(exposed.since, leaver, cx) };
        exposed.reliance = case.reliance(exposed);
        exposed.action = case.action(exposed, is_few);
        if let LastTargetAction::AwaitReplacement(since) = exposed.action
            && since > exposed.since
        {
            exposed.replaced = Some(since);
        }
        true
    });
    leaver.last_targets.exposed = all;
}

fn is_patient_since(since: Timestamp, leaver: &Leaver, cx: &Context<'_>) -> bool {
    cx.now < since + leaver.times().patience(patience::CLUSTER)
}

/// One departure and one load balancer.
struct Case<'a> {
    balancer: &'a BalancerState,
    leaver: &'a Leaver,
    cx: &'a Context<'a>,
    /// A fact that is missing is still worth waiting for.
    is_patient: bool,
}

impl Case<'_> {
    fn id(&self) -> &BalancerId {
        self.balancer.id()
    }

    fn knows_ties(&self) -> bool {
        self.leaver.node.is_absent() || self.leaver.ties.is_current()
    }

    fn entries(&self) -> Vec<Entry> {
        Memberships::entries(self.id(), self.leaver.record(), self.cx)
    }

    fn is_local(&self) -> bool {
        let services = self.cx.inventory.services.answer();
        self.entries().iter().any(|entry| entry.service(services).is_some_and(|service| !service.forwards))
    }

    /// Those whose eviction would bring a replacement.
    fn tied_pods(&self) -> impl Iterator<Item = &Pod> {
        let live = self.leaver.ties.live(&self.leaver.pods);
        live.filter(|(pod, ids)| pod.is_evictable() && ids.contains(self.id())).map(|(pod, _)| pod)
    }

    fn reliance(&self, exposed: &Exposed) -> Reliance {
        let is_settled = match exposed.reliance {
            Reliance::Serving => true,
            Reliance::Idle => exposed.best != Health::Registered,
            Reliance::Unknown => false,
        };
        if is_settled || (!self.knows_ties() && self.is_patient) {
            return exposed.reliance;
        }
        let healthy = exposed.healthy.unwrap_or_default();
        let relies = if exposed.best == Health::Registered {
            // A pod behind it may be the very replacement that the load balancer is waiting for.
            let is_coming =
                |pod: &Pod| pod.ready || self.cx.now < pod.created + self.cx.settings.last_target_wait;
            self.tied_pods().any(is_coming)
        } else {
            // If all the others fail their health checks, so may this one have.
            let is_broken = healthy.is_dark() && healthy.has_unhealthy;
            self.leaver.ties.leads_to_a_pod(self.id())
                || (!self.knows_ties()
                    && self.leaver.memberships.was_serving(self.id(), self.leaver.record()))
                || (!self.is_local() && !is_broken)
        };
        if relies { Reliance::Serving } else { Reliance::Idle }
    }

    fn action(&self, exposed: &Exposed, is_few: bool) -> LastTargetAction {
        if exposed.reliance == Reliance::Idle {
            return LastTargetAction::Leave;
        }
        let healthy = exposed.healthy.unwrap_or_default();
        let is_unread = exposed.healthy.is_none() || exposed.reliance == Reliance::Unknown;
        if (is_unread && self.is_patient) || self.awaits_zones(exposed, healthy, is_few) {
            return LastTargetAction::Undecided;
        }
        if self.leaver.record().balancers[self.id()].stage != Stage::Registered {
            return self.once_out(exposed, healthy);
        }
        if self.leads_nowhere(exposed) {
            return LastTargetAction::Leave;
        }
        // After a spot warning it goes either way, and a target that forwards to other nodes is of use until then.
        let serves_on = self.leaver.policy().is_urgent() && self.tied_pods().next().is_none();
        match (self.in_all(exposed, healthy), self.in_zone(exposed, healthy)) {
            (LastTargetAction::Leave, Admit::AwaitReplacement) => LastTargetAction::AwaitInZone,
            (LastTargetAction::Leave, Admit::Short) if serves_on => LastTargetAction::AwaitInZone,
            (action, _) => action,
        }
    }

    /// Whether the pods behind its target have all stopped serving, so that it only draws requests away from the others. An NLB
    /// goes on sending to a healthy target long after it is deregistered, so there its health checks must fail first.
    fn leads_nowhere(&self, exposed: &Exposed) -> bool {
        let (ties, record) = (&self.leaver.ties, self.leaver.record());
        let needs_a_pod = ties.leads_to_a_pod(self.id()) || self.is_local();
        if !ties.is_current() || !needs_a_pod || (self.balancer.settles() && exposed.is_healthy) {
            return false;
        }
        let may_serve = |pod: &&Pod| {
            let stopped_at = record.pods.get(&pod.id.uid).and_then(|entry| entry.stopped_at);
            let delay = pod.stop_delays.least(None).seconds().map_or(pod.grace(), seconds);
            ties.of(pod).is_some_and(|ids| ids.contains(self.id()))
                && stopped_at.is_none_or(|stopped| self.cx.now < stopped + delay)
        };
        !self.leaver.pods.residents().iter().any(may_serve)
    }

    fn awaits_zones(&self, exposed: &Exposed, healthy: HealthyTargets, is_few: bool) -> bool {
        if !healthy.lacks_its_zone() {
            return false;
        }
        let may_not_cross = !self.balancer.crosses_zones();
        let lacks_crossing =
            !self.balancer.crossing().was_tried() && self.is_patient && (is_few || may_not_cross);
        let lacks_places =
            exposed.unplaced_since.is_some_and(|since| is_patient_since(since, self.leaver, self.cx));
        lacks_crossing || (lacks_places && may_not_cross)
    }

    /// No eviction is sure to bring a replacement in this zone, so only one that is on its way is worth waiting for.
    fn in_zone(&self, exposed: &Exposed, healthy: HealthyTargets) -> Admit {
        let takes = usize::from(healthy.lacks_its_zone() && !self.balancer.crosses_zones());
        let is_coming = takes > 0
            && (healthy.zone_starting || matches!(self.replacement(exposed), Replacement::Since(_)));
        admit(takes, 0, Some(&Stock::keeping_one(takes, is_coming)))
    }

    fn in_all(&self, exposed: &Exposed, healthy: HealthyTargets) -> LastTargetAction {
        if healthy.stays() {
            return LastTargetAction::Leave;
        }
        let replacement = self.replacement(exposed);
        let replaced = match replacement {
            Replacement::Since(since) => exposed.replaced.max(Some(since)),
            Replacement::Unknown | Replacement::None => exposed.replaced,
        };
        let since = replaced.unwrap_or(exposed.since);
        let is_recent = replaced.is_some_and(|replaced| self.cx.now < replaced + SHOWS_WITHIN);
        let can_come = self.leaver.journal.supply() < Supply::GroupClosed;
        let is_coming =
            healthy.starting || (can_come && (is_recent || matches!(replacement, Replacement::Since(_))));
        // Its own targets count as one, and so do those of the others that have yet to take theirs.
        let others =
            self.balancer.last_servers().iter().rev().filter(|other| *other != self.leaver.instance());
        let serving = 1 + others.filter(|other| !self.has_taken(other)).take(1).count();
        let is_elsewhere =
            |other: &InstanceId| self.cx.inventory.is_ahead_elsewhere(other, self.leaver.instance());
        let lacks_a_fact = replacement == Replacement::Unknown
            || (!self.was_heard() && self.balancer.last_servers().iter().any(is_elsewhere));
        match admit(1, 0, Some(&Stock::keeping_one(serving, is_coming))) {
            Admit::Go => LastTargetAction::Leave,
            Admit::AwaitReplacement => LastTargetAction::AwaitReplacement(since),
            Admit::Short if self.is_read_outdated() => LastTargetAction::Undecided,
            Admit::Short | Admit::Unknown if lacks_a_fact && self.is_patient => LastTargetAction::Undecided,
            Admit::Short | Admit::Unknown => LastTargetAction::EvictToGetReplacement,
        }
    }

    /// Whether that leaving instance's targets here must count as gone.
    fn has_taken(&self, other: &InstanceId) -> bool {
        let inventory = self.cx.inventory;
        let Some(claim) = inventory.queue.claim(other) else {
            return inventory.is_ahead_elsewhere(other, self.leaver.instance())
                && !self.is_waiting_behind_us(other);
        };
        let is_in_reach =
            || inventory.balancers.is_within_labels_reach(self.balancer, self.leaver.journal.joined());
        match claim.standing {
            _ if claim.is_reclaimed && !self.leaver.policy().is_urgent() => true,
            Standing::Waiting => false,
            Standing::Labelled if is_in_reach() => true,
            Standing::Labelled | Standing::Admitted => claim.leaves.contains(self.id()),
        }
    }

    /// A command lets the function go first, once it has heard of this departure. So a node of its that is still in service
    /// after that is waiting for us.
    fn is_waiting_behind_us(&self, other: &InstanceId) -> bool {
        let inventory = self.cx.inventory;
        let is_by_hand = |instance| inventory.balancers.leaving().get(instance).is_some_and(Option::is_some);
        is_by_hand(other)
            && !is_by_hand(self.leaver.instance())
            && self.was_heard()
            && inventory.nodes.excluded().all(|out| out != other)
    }

    /// Whether a departure that the read counted has ended since. Its target may have stayed.
    fn is_read_outdated(&self) -> bool {
        let leaving = self.cx.inventory.balancers.leaving();
        !self.balancer.read().is_failing()
            && self.balancer.last_servers().iter().any(|other| !leaving.contains_key(other))
    }

    fn was_heard(&self) -> bool {
        let (nodes, heard) = (&self.cx.inventory.nodes, self.leaver.journal.joined() + HEARD_WITHIN);
        self.balancer.read().succeeded_since(heard)
            && (nodes.listing().succeeded_since(heard) || !nodes.has_cluster())
    }

    /// It has nothing left to take. The only question is whether its own wait still protects anything.
    fn once_out(&self, exposed: &Exposed, healthy: HealthyTargets) -> LastTargetAction {
        if !healthy.is_dark() {
            // Until an NLB has settled, the pod still answers its zone's requests.
            let membership = &self.leaver.record().balancers[self.id()];
            let has_settled =
                self.cx.now >= membership.since + membership.settle(self.cx.settings.nlb_settle);
            let is_zone_dark = healthy.in_zone.is_some_and(|zone| zone.count() == 0) && !healthy.has_unplaced;
            let is_futile = is_zone_dark && has_settled && self.balancer.known_to_cross() == Some(false);
            return if is_futile && self.tied_pods().next().is_some() {
                LastTargetAction::Abandon
            } else {
                LastTargetAction::Leave
            };
        }
        if !self.knows_ties() && self.is_patient {
            return LastTargetAction::Undecided;
        }
        // A new target has no tied pod behind it until one is evicted.
        if healthy.starting && self.tied_pods().next().is_none() {
            return LastTargetAction::AwaitReplacement(exposed.since);
        }
        LastTargetAction::Abandon
    }

    fn replacement(&self, exposed: &Exposed) -> Replacement {
        let (inventory, now) = (self.cx.inventory, self.cx.now);
        if !self.knows_ties() {
            return Replacement::Unknown;
        }
        let Some(pod) = self.tied_pods().next() else { return Replacement::None };
        let pool = Pool::Balancer(self.id().clone());
        if inventory.queue.owing(&pool, now).any(|other| other != self.leaver.instance()) {
            return Replacement::Since(now);
        }
        let listed = inventory.pods.get(&pod.id.namespace).and_then(|pods| pods.newer_than(exposed.since));
        let Some(listed) = listed else { return Replacement::Unknown };
        let entries = self.entries();
        let new = listed.iter().filter(|new| {
            routes::replaces(new, pod, &entries, inventory.services.answer()) && self.is_still_to_serve(new)
        });
        match new.map(|new| new.created.min(now)).max() {
            Some(created) if now < created + self.cx.settings.last_target_wait => Replacement::Since(created),
            _ if self.awaits_another_process(pod, listed, &entries) => Replacement::Since(now),
            _ if inventory.queue.lacks_ties() => Replacement::Unknown,
            _ => Replacement::None,
        }
    }

    /// One that is Ready is still to serve only if its node is a target that has yet to become healthy.
    fn is_still_to_serve(&self, pod: &Pod) -> bool {
        let inventory = self.cx.inventory;
        let Some(node) = pod.node.as_deref() else { return true };
        let is_its = |instance| inventory.nodes.name(instance).is_none_or(|name| name == node);
        !inventory.is_leaving(node) && (!pod.ready || self.balancer.hopefuls().iter().any(is_its))
    }

    /// Whether a departure that is ahead in another process has yet to evict a pod like this one.
    fn awaits_another_process(&self, pod: &Pod, listed: &[Pod], entries: &[Entry]) -> bool {
        let (inventory, ours) = (self.cx.inventory, self.leaver.instance());
        let is_ahead = |other: &InstanceId| {
            let is_out = inventory.nodes.excluded().any(|excluded| excluded == other);
            inventory.queue.claim(other).is_none()
                && other != ours
                && (is_out || inventory.goes_first(other, ours))
        };
        let mut alike = listed.iter().filter(|other| {
            other.ready && routes::replaces(other, pod, entries, inventory.services.answer())
        });
        alike.any(|other| {
            other.node.as_deref().and_then(|node| inventory.leaving_instance(node)).is_some_and(is_ahead)
        })
    }
}
