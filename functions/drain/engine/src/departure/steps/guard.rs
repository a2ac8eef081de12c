//! Keeps the node in its load balancers while one of them, or a zone of one, has no other healthy target.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{BalancerId, Health, Membership, Reason, Record, Stage, Step, Warning},
    node::Pod,
    routes::{self, Entry},
};

use crate::{
    blocker::Blocker,
    departure::{Context, Journal, LOOK_AGAIN, Leaver, Memberships, Pods, Ties},
    inventory::Query,
    policy::AtLastTarget,
    rules::{
        cover::HealthyTargets,
        deadline::patience,
        guard::{self, Exposure, LastTargetAction, Verdict},
    },
    wait::{Need, Pause, Progress, Wait},
};

/// With more load balancers than this, only those that do not cross zones by default hold the node until we know.
const FEW: usize = 20;

/// A load balancer that might miss the node.
#[derive(Debug, Clone, Copy, Default)]
struct Exposed {
    /// `None` until this invocation has read it.
    outlook: Option<HealthyTargets>,
    /// Whether the node was serving it, or was about to. Only a healthy target says.
    served: Option<bool>,
    /// We first saw the target failing its health checks.
    was_unhealthy: bool,
    since: Timestamp,
    /// Since when it has had a healthy target whose zone we do not know, and none that stays in the node's.
    unplaced_since: Option<Timestamp>,
    /// `None` while something that decides it has yet to be read.
    stand: Option<LastTargetAction>,
}

#[derive(Debug, Default)]
pub(crate) struct Guard {
    exposed: BTreeMap<BalancerId, Exposed>,
    /// Those that lack a healthy target where the node would be, and that it may have left before our first read.
    vacant: BTreeMap<BalancerId, HealthyTargets>,
    /// The latest eviction whose replacement we are waiting for.
    replaced: Timestamp,
    /// `None` if no load balancer needs it.
    verdict: Option<Verdict>,
}

pub(super) fn advance(leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
    let Leaver { journal, node, pods, memberships, guard, gate, .. } = leaver;
    let progress = guard.advance(memberships, journal, cx);
    let goes_on = !matches!(progress, Err(Pause::Stop(..)));
    if goes_on && journal.policy().empties_the_node() && node.view().is_some() {
        let evicts_early = guard.pick_pods(pods, journal, cx);
        if evicts_early {
            // The replacement may be waiting for another party's eviction.
            gate.let_go();
        }
    }
    progress
}

impl Guard {
    pub(crate) fn new(record: &Record, now: Timestamp) -> Self {
        let unread = Exposed { served: Some(true), since: now, ..Exposed::default() };
        let held = record.balancers.iter().filter(|(_, it)| it.last_healthy && it.stage == Stage::Registered);
        Self { exposed: held.map(|(id, _)| (id.clone(), unread)).collect(), ..Self::default() }
    }

    pub(crate) fn is_waiting(&self) -> bool {
        matches!(self.verdict, Some(Verdict::HoldUntil(_)))
    }

    /// What it assesses by: the pods that may be replacements, and the zones of instances that are new.
    pub(crate) fn needs(&self, pods: &Pods, ties: &Ties, cx: &Context<'_>) -> Vec<Need> {
        let Some(exposed_since) = self.exposed.values().map(|it| it.since).max() else { return Vec::new() };
        let is_exposed = |id| self.exposed.get(id).is_some_and(|it| it.outlook.is_none_or(|it| !it.covered));
        let mut needs = Vec::new();
        for (pod, ids) in ties.live(pods) {
            if pod.is_evictable() && ids.iter().any(is_exposed) {
                needs.push(Need::Lookup(
                    Query::Pods(pod.id.namespace.clone()),
                    exposed_since.max(cx.now - LOOK_AGAIN),
                ));
            }
        }
        let unplaced =
            self.exposed.values().filter(|it| it.stand.is_none()).filter_map(|it| it.unplaced_since);
        needs.extend(unplaced.max().map(|since| Need::Lookup(Query::Zones, since)));
        needs
    }

    /// Whether the node must stay in that load balancer.
    pub(crate) fn holds(&self, id: &BalancerId) -> bool {
        let keeps =
            |it: &Exposed| !matches!(it.stand, Some(LastTargetAction::Leave | LastTargetAction::Abandon));
        self.verdict != Some(Verdict::GoOn) && self.exposed.get(id).is_some_and(keeps)
    }

    /// Those in which only a read can end the wait.
    pub(crate) fn watched(&self) -> impl Iterator<Item = &BalancerId> {
        self.exposed.keys().filter(|id| self.is_waiting() && self.holds(id))
    }

    /// Those in which it may be its zone's last healthy target.
    pub(crate) fn zoned(&self) -> impl Iterator<Item = &BalancerId> {
        let is_zoned =
            |it: &Exposed| it.served != Some(false) && it.outlook.is_some_and(|it| it.zone_uncovered);
        self.exposed.iter().filter(move |(_, it)| is_zoned(it)).map(|(id, _)| id)
    }

    pub(crate) fn actions(&self) -> impl Iterator<Item = (&BalancerId, LastTargetAction)> {
        self.exposed.iter().filter_map(|(id, it)| Some((id, it.stand?)))
    }

    /// `health` is the best of the node's targets in the read.
    pub(crate) fn on_read(
        &mut self,
        id: &BalancerId,
        outlook: HealthyTargets,
        health: Option<Health>,
        now: Timestamp,
    ) {
        let is_in = matches!(health, Some(Health::Healthy | Health::Registered));
        if !(outlook.zone_uncovered || if is_in { !outlook.covered } else { outlook.dark }) {
            self.exposed.remove(id);
        } else if self.exposed.contains_key(id) || health.is_some() {
            let was_unhealthy = health == Some(Health::Registered);
            let new = Exposed { was_unhealthy, since: now, ..Exposed::default() };
            let it = self.exposed.entry(id.clone()).or_insert(new);
            it.unplaced_since = outlook.zone_unsure.then(|| it.unplaced_since.unwrap_or(now));
            (it.outlook, it.served) =
                (Some(outlook), (health == Some(Health::Healthy)).then_some(true).or(it.served));
        }
    }

    /// The node is not in it, and a controller may have taken it out.
    pub(crate) fn on_absence(&mut self, id: &BalancerId, outlook: HealthyTargets) {
        self.vacant.insert(id.clone(), outlook);
    }

    /// Gives those of them that lead to one of its pods, which it must then have left.
    pub(crate) fn take_vacated(
        &mut self,
        pods: &Pods,
        record: &Record,
        cx: &Context<'_>,
    ) -> Vec<(BalancerId, HealthyTargets)> {
        let leads_to_a_pod = |id| {
            let (entries, services) = (Memberships::entries(id, record, cx), cx.inventory.services.answer());
            entries.iter().any(|entry| entry.service(services).is_some_and(|service| service.forwards))
                || routes::tied(&entries, &pods.residents(), services).is_some_and(|tied| !tied.is_empty())
        };
        let vacant = std::mem::take(&mut self.vacant);
        vacant.iter().filter(|(id, _)| leads_to_a_pod(id)).map(|(id, it)| (id.clone(), *it)).collect()
    }

    /// Works out where it stands with each. `has_pods` is false if the instance is known to have none.
    pub(crate) fn assess(
        &mut self,
        pods: &Pods,
        ties: &Ties,
        of: &Memberships,
        has_pods: bool,
        journal: &Journal,
        cx: &Context<'_>,
    ) {
        let (record, inventory, is_few) = (journal.record(), cx.inventory, self.exposed.len() <= FEW);
        self.exposed
            .retain(|id, _| inventory.balancers.get(id).is_some() && record.balancers.contains_key(id));
        for (id, it) in &mut self.exposed {
            let Some(known) = inventory.balancers.get(id) else { continue };
            let is_patient_since = |since| cx.now < since + journal.times().patience(patience::CLUSTER);
            let is_patient = is_patient_since(it.since);
            let knows_ties = !has_pods || ties.is_current();
            let outlook = it.outlook.unwrap_or_default();
            if (it.served.is_none() || (it.was_unhealthy && it.served == Some(false)))
                && (knows_ties || !is_patient)
            {
                let services = inventory.services.answer();
                let is_local = |route: &Entry| route.service(services).is_some_and(|it| !it.forwards);
                let is_local = Memberships::entries(id, record, cx).iter().any(is_local);
                it.served = Some(if it.was_unhealthy {
                    // A pod behind it may be the very replacement that the load balancer is waiting for.
                    let is_coming = |it: &Pod| {
                        it.is_evictable() && (it.ready || cx.now < it.created + cx.settings.last_target_wait)
                    };
                    (!outlook.covered || outlook.zone_uncovered)
                        && ties.live(pods).any(|(it, ids)| is_coming(it) && ids.contains(id))
                } else {
                    ties.leads_to_a_pod(id)
                        || (!knows_ties && of.was_serving(id, record))
                        || (!is_local && (outlook.alone || !outlook.dark))
                });
            }
            let tied = ties.live(pods).find(|(it, ids)| it.is_evictable() && ids.contains(id));
            let replaced = tied.map_or(Some(None), |(pod, _)| replacement(pod, id, it.since, journal, cx));
            let exposure = Exposure {
                outlook,
                registered: record.balancers[id].stage == Stage::Registered,
                has_tied_pod: tied.is_some(),
                crosses_zones: known.crosses_zones(),
                replacing: replaced.flatten().is_some(),
            };
            let stand =
                if it.served == Some(false) { LastTargetAction::Leave } else { guard::action(exposure) };
            self.replaced = self.replaced.max(
                replaced
                    .flatten()
                    .filter(|_| stand == LastTargetAction::AwaitReplacement)
                    .unwrap_or_default(),
            );

            let zones_matter =
                it.served != Some(false) && outlook.zone_uncovered && (is_few || !known.crosses_zones());
            let lacks_zones =
                zones_matter && known.crossing().fresh().is_none() && known.crossing().failure().is_none();
            let is_final =
                matches!(stand, LastTargetAction::EvictToGetReplacement | LastTargetAction::Abandon);
            let lacks_pods =
                !knows_ties || replaced.is_none() || (tied.is_some() && inventory.tied.is_any_unknown());
            let is_unsure =
                it.outlook.is_none() || it.served.is_none() || lacks_zones || (is_final && lacks_pods);
            let lacks_places =
                zones_matter && !known.crosses_zones() && it.unplaced_since.is_some_and(is_patient_since);
            it.stand = (!((is_unsure && is_patient) || lacks_places)).then_some(stand);
        }
    }

    fn advance(&mut self, of: &Memberships, journal: &mut Journal, cx: &Context<'_>) -> Progress {
        let gives_way = journal.policy().guard == AtLastTarget::GiveWay;
        let is_futile = gives_way && self.actions().any(|(_, it)| it == LastTargetAction::Abandon);
        if is_futile || self.verdict != Some(Verdict::GoOn) {
            let has_left = of.registered().is_empty() && journal.record().reached(Step::LeftBalancers);
            self.verdict = if is_futile { Some(Verdict::Stop) } else { self.verdict(of, journal, cx) };
            self.verdict.take_if(|_| has_left);
        }
        match self.verdict {
            Some(Verdict::Stop) => {
                let reason = if gives_way { Reason::LastTarget } else { Reason::KeptLastTarget };
                Err(Pause::Stop(reason, self.blockers()))
            }
            Some(Verdict::HoldUntil(_)) => {
                if self.actions().any(|(id, _)| self.holds(id)) {
                    journal.reach(Step::Guarded, cx.now);
                }
                let wait = Wait::on_any(self.blockers()).unwrap_or(Wait::on(Blocker::Cluster(None)));
                wait.for_lookup(Query::Services, journal.joined()).pause()
            }
            Some(Verdict::GoOn) | None => Ok(()),
        }
    }

    fn verdict(&self, of: &Memberships, journal: &Journal, cx: &Context<'_>) -> Option<Verdict> {
        let (record, times, settle) = (journal.record(), journal.times(), cx.settings.nlb_settle);
        let mut held = self.exposed.keys().filter(|id| self.holds(id)).peekable();
        held.peek()?;
        let guarded = record.at(Step::Guarded).unwrap_or(cx.now);
        // The usual delay would end a short drain's guard before the true one could be read.
        let delays_due = cx.now > guarded + times.patience(patience::CLUSTER);
        let wait = |it: &Membership| {
            if it.delay.is_none() && !delays_due { it.settle(settle) } else { it.wait(settle) }
        };
        let is_unsure = self.exposed.values().any(|it| it.stand.is_none());
        let facts = guard::Waiting {
            since: guarded.max(self.replaced),
            wait_for_replacement: cx.settings.last_target_wait.max(if is_unsure {
                patience::CLUSTER
            } else {
                SignedDuration::ZERO
            }),
            longest_wait: of
                .registered()
                .iter()
                .map(|id| wait(&record.balancers[id]))
                .max()
                .unwrap_or_default(),
            is_coming: self.actions().all(|(_, it)| it != LastTargetAction::EvictToGetReplacement),
        };
        // Only a target that is the last of a whole load balancer is worth stopping for.
        let is_last = held.any(|id| {
            of.last_healthy().contains(id)
                || self.exposed[id].stand == Some(LastTargetAction::EvictToGetReplacement)
        });
        let kind = Some(journal.policy().guard).filter(|it| is_last || *it == AtLastTarget::Skip);
        Some(guard::verdict(facts, kind.unwrap_or(AtLastTarget::Wait), &times, cx.now))
    }

    /// Some load balancers get another target only once the pods behind them have been replaced. Says whether
    /// there is one.
    fn pick_pods(&self, pods: &mut Pods, journal: &mut Journal, cx: &Context<'_>) -> bool {
        let calls_for_it = |it: &LastTargetAction| {
            *it == LastTargetAction::Abandon
                || (*it == LastTargetAction::EvictToGetReplacement && self.is_waiting())
        };
        let ids =
            BTreeSet::from_iter(self.actions().filter(|(_, it)| calls_for_it(it)).map(|(id, _)| id.clone()));
        for id in &ids - &journal.record().explained {
            let routes = Memberships::entries(&id, journal.record(), cx);
            let behind = routes::behind(&routes, &pods.residents(), cx.inventory.services.answer());
            let behind = behind.map(|pods| Vec::from_iter(pods.iter().map(|it| it.id.clone())));
            // Only a workload's pod gets a replacement elsewhere.
            let is_behind = |it: &Pod| behind.as_ref().is_none_or(|ids| ids.contains(&it.id));
            pods.go_first(&id, journal, |it| it.is_evictable() && is_behind(it));
            if behind.is_none() && pods.all().iter().any(|it| it.pod().is_evictable()) {
                journal.warn(Warning::Unexplained(id.clone()));
            }
            journal.explain(id);
        }
        !ids.is_empty()
    }

    fn blockers(&self) -> Vec<Blocker> {
        let until = if let Some(Verdict::HoldUntil(until)) = self.verdict { Some(until) } else { None };
        let blocks = move |(id, it): &(&BalancerId, &Exposed)| match it.stand {
            None => until.is_some(),
            Some(stand) => {
                self.holds(id) || (stand == LastTargetAction::Abandon && self.verdict == Some(Verdict::Stop))
            }
        };
        let blockers =
            self.exposed.iter().filter(blocks).map(move |(balancer, it)| match (it.stand, until) {
                (Some(LastTargetAction::AwaitReplacement), Some(until)) => {
                    Blocker::Replacement { balancer: balancer.clone(), until }
                }
                _ => Blocker::LastHealthy { balancer: balancer.clone(), until },
            });
        Blocker::first_of(blockers.clone(), blockers.count())
    }
}

/// When a pod like this one was last evicted elsewhere, if its replacement may still be on its way. `None` until its
/// namespace has been listed since `since`.
fn replacement(
    pod: &Pod,
    id: &BalancerId,
    since: Timestamp,
    journal: &Journal,
    cx: &Context<'_>,
) -> Option<Option<Timestamp>> {
    if cx.inventory.tied.is_replacing(id, &journal.arrival(), cx.now) {
        return Some(Some(cx.now));
    }
    let routes = Memberships::entries(id, journal.record(), cx);
    // One that is Ready is still to come only if its node is a target that has yet to become healthy.
    let hopefuls = cx.inventory.balancers.get(id)?.hopefuls();
    let is_its =
        |it: &Pod, node| cx.inventory.nodes.name(node).is_none_or(|name| it.node.as_deref() == Some(name));
    let is_to_come = |it: &&Pod| !it.ready || hopefuls.iter().any(|node| is_its(it, node));
    let stays = |it: &&Pod| it.node.as_ref().is_none_or(|node| !cx.inventory.is_leaving(node));
    let new = cx.inventory.pods.get(&pod.id.namespace)?.newer_than(since)?.iter().filter(is_to_come);
    let new =
        new.filter(stays).filter(|it| routes::replaces(it, pod, &routes, cx.inventory.services.answer()));
    Some(new.map(|it| it.created.min(cx.now)).max().filter(|at| cx.now < *at + cx.settings.last_target_wait))
}

#[cfg(test)]
mod tests {
    use offramp_model::{
        drain::Notice,
        node::{Node, Sign},
    };

    use super::*;
    use crate::{
        cases::{at, hold, hook, spot},
        departure::{
            fixture::{Scene, id, pod},
            keep_up,
        },
        inventory::Reply,
    };

    /// The last healthy target of `web`, which leads to its pod.
    fn last(notice: Notice, healthy: HealthyTargets, scene: &Scene) -> Leaver {
        let mut leaver = scene.leaver(notice);
        scene.view(&mut leaver, Node::default(), vec![pod("web")], 0);
        scene.read(&mut leaver, "web", Some(Health::Healthy), false, 0);
        leaver.guard.on_read(&id("web"), healthy, Some(Health::Healthy), at(0));
        leaver
    }

    /// How it goes on, and whether its pod goes first.
    fn decide(leaver: &mut Leaver, cx: &Context<'_>) -> (&'static str, bool) {
        keep_up::with_inventory(leaver, cx);
        let how = match advance(leaver, cx) {
            Ok(()) => "goes",
            Err(Pause::Wait(_)) => "waits",
            Err(Pause::Stop(..)) => "stops",
        };
        (how, leaver.pods.all()[0].goes_first())
    }

    #[test]
    fn waits_gives_way_or_goes_on_by_what_began_the_departure() {
        let mut scene = Scene::new(&["web"]);
        scene.reply(Reply::Pods(String::new(), Ok(Vec::new())), 0);
        let (alone, starting) =
            (HealthyTargets::default(), HealthyTargets { starting: true, ..Default::default() });
        for (notice, healthy, expected) in [
            (hook("a", 0), alone, ("waits", true)),
            (hook("a", 0), starting, ("waits", false)),
            (hold(Sign::Cordon, 0), alone, ("stops", false)),
            (hold(Sign::Cordon, 0), starting, ("waits", false)),
            (spot(0), alone, ("goes", false)),
        ] {
            let mut leaver = last(notice, healthy, &scene);
            assert_eq!(decide(&mut leaver, &scene.at(1)), expected, "{healthy:?}");
        }
    }

    #[test]
    fn evicts_nothing_until_it_has_looked_for_a_replacement_or_run_out_of_patience() {
        let scene = Scene::new(&["web"]);
        let mut leaver = last(hook("a", 0), HealthyTargets::default(), &scene);
        assert_eq!([14, 15].map(|second| decide(&mut leaver, &scene.at(second)).1), [false, true]);
    }
}
