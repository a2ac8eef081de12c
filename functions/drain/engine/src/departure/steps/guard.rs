//! Keeps the node in its load balancers while one of them, or a zone of one, has no other healthy target.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{BalancerId, Health, Membership, Reason, Record, Stage, Step, Warning},
    node::Pod,
};

use super::{Advance, Progress, turn::Stake};
use crate::{
    blocker::Blocker,
    departure::{Context, Journal, Memberships, Pods},
    policy,
    rules::{
        cover::Outlook,
        deadline::patience,
        guard::{self, Exposure, Stand, Verdict},
        routes,
    },
};

/// With more load balancers than this, only those that do not cross zones by default hold the node until we know.
pub(super) const FEW: usize = 20;

/// A load balancer that might miss the node.
#[derive(Debug, Clone, Copy, Default)]
struct Exposed {
    /// `None` until this invocation has read it.
    outlook: Option<Outlook>,
    /// Whether the node was serving it, or was about to. Only a healthy target says.
    served: Option<bool>,
    /// We first saw the target failing its health checks.
    was_unhealthy: bool,
    since: Timestamp,
    /// Since when it has had a healthy target whose zone we do not know, and none that stays in the node's.
    unplaced_since: Option<Timestamp>,
    /// `None` while something that decides it has yet to be read.
    stand: Option<Stand>,
}

#[derive(Debug, Default)]
pub(crate) struct Guard {
    exposed: BTreeMap<BalancerId, Exposed>,
    /// Those that lack a healthy target where the node would be, and that it may have left before our first read.
    vacant: BTreeMap<BalancerId, Outlook>,
    /// The latest eviction whose replacement we are waiting for.
    replaced: Timestamp,
    /// `None` if no load balancer needs it.
    verdict: Option<Verdict>,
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

    pub(crate) fn is_exposed(&self, id: &BalancerId) -> bool {
        self.exposed.get(id).is_some_and(|it| it.outlook.is_none_or(|it| !it.covered))
    }

    /// When the latest of them was found to be.
    pub(crate) fn exposed_since(&self) -> Timestamp {
        self.exposed.values().map(|it| it.since).max().unwrap_or_default()
    }

    /// From when the instances' zones must have been listed.
    pub(crate) fn unplaced_since(&self) -> Option<Timestamp> {
        self.exposed.values().filter(|it| it.stand.is_none()).filter_map(|it| it.unplaced_since).max()
    }

    /// Whether the node must stay in that load balancer.
    pub(crate) fn holds(&self, id: &BalancerId) -> bool {
        let keeps = |it: &Exposed| !matches!(it.stand, Some(Stand::Leave | Stand::Abandon));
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

    pub(crate) fn stands(&self) -> impl Iterator<Item = (&BalancerId, Stand)> {
        self.exposed.iter().filter_map(|(id, it)| Some((id, it.stand?)))
    }

    /// `health` is the best of the node's targets in the read.
    pub(crate) fn on_read(
        &mut self,
        id: &BalancerId,
        outlook: Outlook,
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
    pub(crate) fn on_absence(&mut self, id: &BalancerId, outlook: Outlook) {
        self.vacant.extend((outlook.dark || outlook.zone_uncovered).then(|| (id.clone(), outlook)));
    }

    /// Gives those of them that lead to one of its pods, which it must then have left.
    pub(crate) fn take_vacated(
        &mut self,
        pods: &Pods,
        record: &Record,
        cx: &Context<'_>,
    ) -> Vec<(BalancerId, Outlook)> {
        let leads_to_a_pod = |id| {
            routes::tied(
                &Memberships::routes(id, record, cx),
                &pods.residents(),
                cx.inventory.services.answer(),
            )
            .is_some_and(|tied| !tied.is_empty())
        };
        let vacant = std::mem::take(&mut self.vacant);
        vacant.iter().filter(|(id, _)| leads_to_a_pod(id)).map(|(id, it)| (id.clone(), *it)).collect()
    }

    /// Works out where it stands with each. `has_pods` is false if the instance is known to have none.
    pub(crate) fn assess(
        &mut self,
        stake: Stake<'_>,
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
            let knows_ties = !has_pods || stake.ties.is_current();
            let outlook = it.outlook.unwrap_or_default();
            if (it.served.is_none() || (it.was_unhealthy && it.served == Some(false)))
                && (knows_ties || !is_patient)
            {
                let services = inventory.services.answer();
                let is_local = |route: &routes::Route| route.service(services).is_some_and(|it| !it.forwards);
                let is_local = Memberships::routes(id, record, cx).iter().any(is_local);
                it.served = Some(if it.was_unhealthy {
                    // A pod behind it may be the very replacement that the load balancer is waiting for.
                    let is_coming = |it: &Pod| {
                        it.is_evictable() && (it.ready || cx.now < it.created + cx.settings.last_target_wait)
                    };
                    (!outlook.covered || outlook.zone_uncovered)
                        && stake.ties.live(stake.pods).any(|(it, ids)| is_coming(it) && ids.contains(id))
                } else {
                    stake.ties.leads_to_a_pod(id)
                        || (!knows_ties && of.was_serving(id, record))
                        || (!is_local && (outlook.alone || !outlook.dark))
                });
            }
            let tied = stake.ties.live(stake.pods).find(|(it, ids)| it.is_evictable() && ids.contains(id));
            let replaced = tied.map_or(Some(None), |(pod, _)| replacement(pod, id, it.since, journal, cx));
            let exposure = Exposure {
                outlook,
                registered: record.balancers[id].stage == Stage::Registered,
                has_tied_pod: tied.is_some(),
                crosses_zones: known.crosses_zones(),
                replacing: replaced.flatten().is_some(),
            };
            let stand = if it.served == Some(false) { Stand::Leave } else { guard::stand(exposure) };
            self.replaced =
                self.replaced.max(replaced.flatten().filter(|_| stand == Stand::Await).unwrap_or_default());

            let zones_matter =
                it.served != Some(false) && outlook.zone_uncovered && (is_few || !known.crosses_zones());
            let lacks_zones =
                zones_matter && known.crossing().fresh().is_none() && known.crossing().failure().is_none();
            let is_final = matches!(stand, Stand::Provoke | Stand::Abandon);
            let lacks_pods =
                !knows_ties || replaced.is_none() || (tied.is_some() && inventory.tied.is_any_unknown());
            let is_unsure =
                it.outlook.is_none() || it.served.is_none() || lacks_zones || (is_final && lacks_pods);
            let lacks_places =
                zones_matter && !known.crosses_zones() && it.unplaced_since.is_some_and(is_patient_since);
            it.stand = (!((is_unsure && is_patient) || lacks_places)).then_some(stand);
        }
    }

    pub(crate) fn advance(&mut self, of: &Memberships, journal: &mut Journal, cx: &Context<'_>) -> Advance {
        let is_in = |id: &BalancerId| of.registered().contains(id);
        let gives_way = journal.policy().guard == policy::Guard::GiveWay;
        let is_futile = gives_way && self.stands().any(|(_, it)| it == Stand::Abandon);
        if is_futile || self.verdict != Some(Verdict::GoOn) {
            let has_left = of.registered().is_empty() && journal.record().reached(Step::LeftBalancers);
            self.verdict = if is_futile { Some(Verdict::Stop) } else { self.verdict(of, journal, cx) };
            self.verdict.take_if(|_| has_left);
        }
        for (id, it) in self.exposed.iter().filter(|(_, it)| it.stand.is_some() && it.served == Some(true)) {
            let Some(outlook) = it.outlook.filter(|_| !is_in(id) || self.verdict == Some(Verdict::GoOn))
            else {
                continue;
            };
            let zone = cx.inventory.zone(journal.instance()).filter(|_| outlook.zone_uncovered);
            if outlook.dark || (is_in(id) && !outlook.covered && it.stand != Some(Stand::Leave)) {
                journal.warn(Warning::LastTarget(id.clone()));
            } else if let Some(zone) =
                zone.filter(|_| cx.inventory.balancers.get(id).is_some_and(|it| !it.crosses_zones()))
            {
                journal.warn(Warning::LastInZone { balancer: id.clone(), zone: zone.to_owned() });
            }
        }
        match self.verdict {
            Some(Verdict::Stop) => Err(if gives_way { Reason::LastTarget } else { Reason::KeptLastTarget }),
            Some(Verdict::HoldUntil(_)) => {
                if self.stands().any(|(id, _)| self.holds(id)) {
                    journal.reach(Step::Guarded, cx.now);
                }
                Ok(Progress::Wait)
            }
            Some(Verdict::GoOn) | None => Ok(Progress::Done),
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
        let facts = guard::Facts {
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
            is_coming: self.stands().all(|(_, it)| it != Stand::Provoke),
        };
        // Only a target that is the last of a whole load balancer is worth stopping for.
        let is_last =
            held.any(|id| of.last_healthy().contains(id) || self.exposed[id].stand == Some(Stand::Provoke));
        let kind = Some(journal.policy().guard).filter(|it| is_last || *it == policy::Guard::Skip);
        Some(guard::verdict(facts, kind.unwrap_or(policy::Guard::Wait), &times, cx.now))
    }

    /// Some load balancers get another target only once the pods behind them have been replaced. Says whether
    /// there is one.
    pub(crate) fn pick_pods(&self, pods: &mut Pods, journal: &mut Journal, cx: &Context<'_>) -> bool {
        let calls_for_it = |it: &Stand| *it == Stand::Abandon || (*it == Stand::Provoke && self.is_waiting());
        let ids =
            BTreeSet::from_iter(self.stands().filter(|(_, it)| calls_for_it(it)).map(|(id, _)| id.clone()));
        for id in &ids - &journal.record().explained {
            let routes = Memberships::routes(&id, journal.record(), cx);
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

    pub(crate) fn blockers(&self) -> impl Iterator<Item = Blocker<'_>> {
        let until = if let Some(Verdict::HoldUntil(until)) = self.verdict { Some(until) } else { None };
        let blocks = move |(id, it): &(&BalancerId, &Exposed)| match it.stand {
            None => until.is_some(),
            Some(stand) => self.holds(id) || (stand == Stand::Abandon && self.verdict == Some(Verdict::Stop)),
        };
        self.exposed.iter().filter(blocks).map(move |(balancer, it)| match (it.stand, until) {
            (Some(Stand::Await), Some(until)) => Blocker::Replacement { balancer, until },
            _ => Blocker::LastHealthy { balancer, until },
        })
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
    let routes = Memberships::routes(id, journal.record(), cx);
    // One that is Ready is still to come only if its node is a target that has yet to become healthy.
    let hopefuls = cx.inventory.balancers.get(id)?.hopefuls();
    let is_its =
        |it: &Pod, node| cx.inventory.nodes.name(node).is_none_or(|name| it.node.as_deref() == Some(name));
    let is_to_come = |it: &&Pod| !it.ready || hopefuls.iter().any(|node| is_its(it, node));
    let stays = |it: &&Pod| it.node.as_ref().is_none_or(|node| !cx.inventory.is_leaving(node));
    let new = cx.inventory.pods.get(&pod.id.namespace)?.since(since)?.iter().filter(is_to_come);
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
        action::Observation,
        cases::{at, hold, hook, spot},
        departure::fixture::{Own, Shared, id, pod},
    };

    /// The last healthy target of `web`, which leads to its pod.
    fn last(notice: Notice, outlook: Outlook, shared: &Shared) -> (Guard, Own) {
        let (mut guard, mut it) = (Guard::default(), Own::new(notice, shared));
        it.view(Node::default(), vec![pod("web")], 0);
        it.read("web", Some(Health::Healthy), false, shared, 0);
        guard.on_read(&id("web"), outlook, Some(Health::Healthy), at(0));
        (guard, it)
    }

    fn advance(guard: &mut Guard, it: &mut Own, cx: &Context<'_>) -> (Advance, bool) {
        guard.assess(Stake { pods: &it.pods, ties: &it.ties }, &it.memberships, true, &it.journal, cx);
        (
            guard.advance(&it.memberships, &mut it.journal, cx),
            guard.pick_pods(&mut it.pods, &mut it.journal, cx),
        )
    }

    #[test]
    fn waits_gives_way_or_goes_on_by_what_began_the_departure() {
        let mut shared = Shared::new(&["web"]);
        shared.observe(Observation::Pods(String::new(), Ok(Vec::new())), 0);
        let (alone, starting) = (Outlook::default(), Outlook { starting: true, ..Outlook::default() });
        for (notice, outlook, expected, at_risk) in [
            (hook("a", 0), alone, (Ok(Progress::Wait), true), false),
            (hook("a", 0), starting, (Ok(Progress::Wait), false), false),
            (hold(Sign::Cordon, 0), alone, (Err(Reason::LastTarget), false), false),
            (hold(Sign::Cordon, 0), starting, (Ok(Progress::Wait), false), false),
            (spot(0), alone, (Ok(Progress::Done), false), true),
        ] {
            let (mut guard, mut it) = last(notice, outlook, &shared);
            assert_eq!(advance(&mut guard, &mut it, &shared.at(1)), expected, "{outlook:?}");
            assert_eq!(it.journal.record().noted.iter().any(Warning::is_a_risk), at_risk);
        }
    }

    #[test]
    fn evicts_nothing_until_it_has_looked_for_a_replacement_or_run_out_of_patience() {
        let shared = Shared::new(&["web"]);
        let (mut guard, mut it) = last(hook("a", 0), Outlook::default(), &shared);
        assert_eq!([14, 15].map(|second| advance(&mut guard, &mut it, &shared.at(second)).1), [false, true]);
    }
}
