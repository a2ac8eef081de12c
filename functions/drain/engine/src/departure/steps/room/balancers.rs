//! Keeps the node in its load balancers while one of them, or a zone of one, has nothing else.

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{BalancerId, Membership, Reason, Step, Warning},
    node::Pod,
    routes,
};

use crate::{
    blocker::Blocker,
    departure::{Context, LastTargetAction, Leaver, Memberships, Supply},
    inventory::Query,
    policy::AtLastTarget,
    rules::{deadline::patience, queue::Pool},
    wait::{Pause, Progress, Wait},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Verdict {
    HoldUntil(Timestamp),
    GoOn,
    /// The departure ends, with its targets in place.
    Stop,
}

/// Of an instance that some load balancer holds.
#[derive(Debug, Clone, Copy)]
struct Waiting {
    /// When the wait for a replacement ends.
    ends: Timestamp,
    /// When it must begin to leave, for its longest delay to fit.
    must_leave: Timestamp,
    /// In each of them, a replacement is on its way or may be.
    is_coming: bool,
}

fn verdict(waiting: Waiting, policy: AtLastTarget, now: Timestamp) -> Verdict {
    let until = waiting.ends.min(waiting.must_leave);
    match policy {
        // Letting go would have its pods evicted in traffic, so only the cap itself hurries it.
        AtLastTarget::GiveWay if waiting.is_coming && now < waiting.ends => Verdict::HoldUntil(waiting.ends),
        AtLastTarget::Wait | AtLastTarget::WaitThenStop if now < until => Verdict::HoldUntil(until),
        AtLastTarget::Wait | AtLastTarget::Skip => Verdict::GoOn,
        AtLastTarget::WaitThenStop | AtLastTarget::GiveWay => Verdict::Stop,
    }
}

pub(super) fn advance(leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
    let gives_way = leaver.policy().at_last_target == AtLastTarget::GiveWay;
    let is_dark = leaver.last_targets.actions().any(|(_, action)| action == LastTargetAction::Abandon);
    let has_left = leaver.memberships.registered().is_empty() && leaver.record().reached(Step::LeftBalancers);
    if has_left {
        return Ok(());
    }
    if gives_way && is_dark {
        return Err(Pause::Stop(Reason::LastTarget, blockers(leaver, None)));
    }
    if leaver.last_targets.held().next().is_none() {
        evict_first(leaver, cx);
        return Ok(());
    }
    match verdict(waiting(leaver, cx), policy(leaver), cx.now) {
        Verdict::GoOn => {
            // While it waits for something else, another replacement may yet set out.
            if leaver.is_admitted || leaver.is_out() || leaver.policy().is_urgent() {
                leaver.last_targets.give_up();
            }
            evict_first(leaver, cx);
            Ok(())
        }
        Verdict::Stop => {
            let reason = if gives_way { Reason::LastTarget } else { Reason::KeptLastTarget };
            Err(Pause::Stop(reason, blockers(leaver, None)))
        }
        Verdict::HoldUntil(until) => {
            let held = Vec::from_iter(
                leaver.last_targets.held().filter(|(_, action)| *action != LastTargetAction::Undecided),
            );
            leaver.awaits.extend(held.iter().map(|(id, _)| Pool::Balancer((*id).clone())));
            if !held.is_empty() {
                leaver.journal.reach(Step::Guarded, cx.now);
            }
            evict_first(leaver, cx);
            let wait =
                Wait::on_any(blockers(leaver, Some(until))).unwrap_or(Wait::on(Blocker::Cluster(None)));
            wait.for_lookup(Query::Services, leaver.journal.joined()).pause()
        }
    }
}

fn policy(leaver: &Leaver) -> AtLastTarget {
    let (policy, mut held) = (leaver.policy().at_last_target, leaver.last_targets.held());
    if leaver.journal.supply() >= Supply::GroupClosed
        && held.clone().all(|(_, action)| action == LastTargetAction::EvictToGetReplacement)
    {
        return AtLastTarget::Skip;
    }
    // Only the last target of a whole load balancer is worth stopping for.
    let is_last = held.any(|(id, action)| {
        action == LastTargetAction::EvictToGetReplacement
            || (action != LastTargetAction::AwaitInZone && leaver.memberships.last_healthy().contains(id))
    });
    if is_last || policy == AtLastTarget::Skip { policy } else { AtLastTarget::Wait }
}

fn waiting(leaver: &Leaver, cx: &Context<'_>) -> Waiting {
    let (record, times, settle) = (leaver.record(), leaver.times(), cx.settings.nlb_settle);
    let guarded = record.at(Step::Guarded).unwrap_or(cx.now);
    let mut ends = guarded + cx.settings.last_target_wait;
    let mut is_coming = true;
    for (_, action) in leaver.last_targets.held() {
        match action {
            LastTargetAction::AwaitReplacement(since) => {
                ends = ends.max(since + cx.settings.last_target_wait)
            }
            LastTargetAction::Undecided => ends = ends.max(cx.now + patience::CLUSTER),
            LastTargetAction::EvictToGetReplacement => is_coming = false,
            LastTargetAction::AwaitInZone | LastTargetAction::Leave | LastTargetAction::Abandon => {}
        }
    }
    // The usual delay would end a short drain's wait before the true one could be read.
    let are_delays_due = cx.now > guarded + times.patience(patience::CLUSTER);
    let wait = |membership: &Membership| {
        if membership.delay.is_none() && !are_delays_due {
            membership.settle(settle)
        } else {
            membership.wait(settle)
        }
    };
    // On a Node, the label keeps it in every one of them.
    let longest = leaver.memberships.registered().iter().map(|id| wait(&record.balancers[id])).max();
    Waiting { ends, must_leave: times.deregister_by(longest.unwrap_or(SignedDuration::ZERO)), is_coming }
}

/// Some load balancers get another target only once the pods behind them have been replaced.
fn evict_first(leaver: &mut Leaver, cx: &Context<'_>) {
    if !leaver.policy().empties_the_node() || leaver.node.view().is_none() {
        return;
    }
    let may_stop_the_last =
        leaver.policy().at_last_target == AtLastTarget::Wait && leaver.journal.supply() < Supply::GroupClosed;
    let mut ids = Vec::new();
    for (id, action) in leaver.last_targets.actions() {
        let is_short = action == LastTargetAction::EvictToGetReplacement && leaver.last_targets.holds(id);
        if action == LastTargetAction::Abandon || (is_short && may_stop_the_last) {
            ids.push(id.clone());
        }
    }
    for id in ids {
        // The replacement may be waiting for another tool's eviction.
        leaver.gate.let_go();
        if !leaver.record().explained.contains(&id) {
            pick_pods_behind(id, leaver, cx);
        }
    }
}

fn pick_pods_behind(id: BalancerId, leaver: &mut Leaver, cx: &Context<'_>) {
    let Leaver { journal, pods, .. } = leaver;
    let entries = Memberships::entries(&id, journal.record(), cx);
    let behind = routes::behind(&entries, &pods.residents(), cx.inventory.services.answer());
    let behind = behind.map(|pods| Vec::from_iter(pods.iter().map(|pod| pod.id.clone())));
    // Only a workload's pod gets a replacement elsewhere.
    let is_picked = |pod: &Pod| pod.is_evictable() && behind.as_ref().is_none_or(|ids| ids.contains(&pod.id));
    pods.go_first(&id, journal, is_picked);
    if behind.is_none() && pods.residents().iter().any(|pod| pod.is_evictable()) {
        journal.warn(Warning::Unexplained(id.clone()));
    }
    journal.explain(id);
}

/// `until`: when it goes on, unless it has stopped.
fn blockers(leaver: &Leaver, until: Option<Timestamp>) -> Vec<Blocker> {
    let mut all = Vec::new();
    for (id, action) in leaver.last_targets.actions() {
        let balancer = id.clone();
        match (action, until) {
            (LastTargetAction::Leave, _)
            | (LastTargetAction::Abandon, Some(_))
            | (LastTargetAction::Undecided, None) => {}
            (LastTargetAction::AwaitReplacement(_) | LastTargetAction::AwaitInZone, Some(until)) => {
                all.push(Blocker::Replacement { balancer, until });
            }
            _ => all.push(Blocker::LastHealthy { balancer, until }),
        }
    }
    let count = all.len();
    Blocker::first_of(all.into_iter(), count)
}

#[cfg(test)]
mod tests {
    use offramp_model::{
        drain::{Health, Notice},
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
        rules::cover::HealthyTargets,
    };

    #[test]
    fn holds_until_its_wait_ends_or_the_longest_delay_must_start() {
        use Verdict::*;
        for (policy, must_leave, is_coming, now, expected) in [
            (AtLastTarget::Wait, 1470, false, 299, HoldUntil(at(300))),
            (AtLastTarget::Wait, 1470, false, 300, GoOn),
            (AtLastTarget::Wait, 44, false, 20, HoldUntil(at(44))),
            (AtLastTarget::WaitThenStop, 1470, false, 299, HoldUntil(at(300))),
            (AtLastTarget::WaitThenStop, 1470, false, 300, Stop),
            (AtLastTarget::GiveWay, 1470, false, 0, Stop),
            (AtLastTarget::GiveWay, 44, true, 50, HoldUntil(at(300))),
            (AtLastTarget::Skip, 1470, true, 0, GoOn),
        ] {
            let waiting = Waiting { ends: at(300), must_leave: at(must_leave), is_coming };
            assert_eq!(verdict(waiting, policy, at(now)), expected, "{policy:?} {waiting:?}");
        }
    }

    /// The last healthy target of `web`, which leads to its pod.
    fn last(notice: Notice, healthy: HealthyTargets, scene: &Scene) -> Leaver {
        let mut leaver = scene.leaver(notice);
        scene.view(&mut leaver, Node::default(), vec![pod("web")], 0);
        scene.read(&mut leaver, "web", Some(Health::Healthy), false, 0);
        leaver.last_targets.on_read(&id("web"), healthy, Some(Health::Healthy), at(0));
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
