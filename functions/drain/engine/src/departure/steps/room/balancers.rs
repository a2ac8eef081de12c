//! Keeps the node in its load balancers while one of them, or a zone of one, has nothing else.

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{BalancerId, Membership, PodEntry, Reason, Step, Warning},
    node::{Pod, PodId},
    routes,
};

use crate::{
    blocker::Blocker,
    departure::{Context, LastTargetAction, Leaver, Memberships, Supply, steps::hand_back},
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
    evict_first(leaver, cx);
    if gives_way && is_dark && !protects_another_pod(leaver) {
        if leaver.gate.is_confirmed(&leaver.journal) {
            hand_back::wait_for_answers(leaver)?;
        }
        return Err(Pause::Stop(Reason::LastTarget, blockers(leaver, None)));
    }
    if leaver.last_targets.held().next().is_none() {
        return Ok(());
    }
    match verdict(waiting(leaver, cx), policy(leaver), cx.now) {
        Verdict::GoOn => {
            // While it waits for something else, another replacement may yet set out.
            if leaver.is_admitted || leaver.is_out() || leaver.policy().is_urgent() {
                leaver.last_targets.give_up();
            }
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
    for (id, action) in leaver.last_targets.held() {
        match action {
            LastTargetAction::AwaitReplacement(since) => {
                ends = ends.max(since + cx.settings.last_target_wait)
            }
            LastTargetAction::Undecided => ends = ends.max(cx.now + patience::CLUSTER),
            LastTargetAction::EvictToGetReplacement => is_coming &= has_a_spare(id, leaver, cx),
            LastTargetAction::AwaitInZone | LastTargetAction::Leave | LastTargetAction::Abandon => {}
        }
    }
    // The usual delay would end a short drain's wait before the true one could be read.
    let are_delays_due = cx.now > guarded + times.patience(patience::CLUSTER);
    let wait = |membership: &Membership| {
        if leaver.policy().is_urgent() {
            leaver.journal.lags().lag(membership)
        } else if membership.delay.is_none() && !are_delays_due {
            membership.settle(settle)
        } else {
            membership.wait(settle)
        }
    };
    // On a Node, the label keeps it in every one of them.
    let longest = leaver.memberships.registered().iter().map(|id| wait(&record.balancers[id])).max();
    Waiting { ends, must_leave: times.deregister_by(longest.unwrap_or(SignedDuration::ZERO)), is_coming }
}

/// The pods that the node's target in that load balancer leads to, and that still serve.
fn serving<'a>(id: &'a BalancerId, leaver: &'a Leaver) -> impl Iterator<Item = &'a Pod> {
    leaver
        .ties
        .live(&leaver.pods)
        .filter(|(pod, ids)| pod.ready && pod.is_evictable() && ids.contains(id))
        .map(|(pod, _)| pod)
}

/// Whether one pod can go for a replacement, or just has, while another goes on serving.
fn has_a_spare(id: &BalancerId, leaver: &Leaver, cx: &Context<'_>) -> bool {
    let has_just_gone = |pod: &PodEntry| {
        pod.goes_first_for.as_deref() == Some(id.name())
            && pod.stopped_at.is_some_and(|stopped| cx.now < stopped + patience::CLUSTER)
    };
    let count = serving(id, leaver).count();
    (count > 1 && serving(id, leaver).any(|pod| may_pick(pod, leaver, cx)))
        || (count > 0 && leaver.record().pods.values().any(has_just_gone))
}

/// Under a hold, we evict only a tied pod, and only one that the other tool is waiting to evict.
fn may_pick(pod: &Pod, leaver: &Leaver, cx: &Context<'_>) -> bool {
    let is_the_tools = || {
        leaver.ties.of(pod).is_some()
            && leaver.policy().will_stop(pod)
            && !pod.is_not_to_be_disrupted(cx.now)
            && !pod.uncontrolled
    };
    // Only a workload's pod gets a replacement elsewhere.
    pod.is_evictable()
        && (leaver.policy().empties_the_node() || (leaver.record().is_hold_only() && is_the_tools()))
}

/// Whether the hold still keeps a pod for a load balancer that has something else serving.
fn protects_another_pod(leaver: &Leaver) -> bool {
    let is_abandoned =
        |id: &BalancerId| leaver.last_targets.actions().any(|case| case == (id, LastTargetAction::Abandon));
    leaver
        .ties
        .live(&leaver.pods)
        .any(|(pod, ids)| pod.ready && pod.is_evictable() && !ids.iter().any(is_abandoned))
}

/// Some load balancers get another target only once a pod behind them has been replaced.
fn evict_first(leaver: &mut Leaver, cx: &Context<'_>) {
    if leaver.node.view().is_none() {
        return;
    }
    let may_stop_the_last = leaver.policy().at_last_target == AtLastTarget::Wait;
    let mut picks = Vec::new();
    for (id, action) in leaver.last_targets.actions() {
        let is_explained = leaver.record().explained.contains(id);
        let is_short = action == LastTargetAction::EvictToGetReplacement
            && leaver.last_targets.holds(id)
            && leaver.journal.supply() < Supply::GroupClosed;
        if action == LastTargetAction::Abandon && (!is_explained || leaver.ties.leads_to_a_pod(id)) {
            picks.push((id.clone(), None));
        } else if is_short && !is_explained && has_a_spare(id, leaver, cx) {
            let one = serving(id, leaver)
                .filter(|pod| may_pick(pod, leaver, cx))
                .min_by_key(|pod| pod.uncontrolled);
            picks.push((id.clone(), one.map(|pod| pod.id.clone())));
        } else if is_short && !is_explained && may_stop_the_last {
            picks.push((id.clone(), None));
        }
    }
    for (id, only) in picks {
        pick_pods_behind(id, only, leaver, cx);
    }
    let has_picked = leaver.pods.all().iter().any(|watched| watched.goes_first());
    if has_picked && leaver.policy().empties_the_node() {
        // The gate would refuse a command's own evictions, and the replacement may be waiting for another tool's.
        leaver.gate.let_go();
    }
}

fn pick_pods_behind(id: BalancerId, only: Option<PodId>, leaver: &mut Leaver, cx: &Context<'_>) {
    let (entries, residents) = (Memberships::entries(&id, leaver.record(), cx), leaver.pods.residents());
    let behind = routes::behind(&entries, &residents, cx.inventory.services.answer());
    // The pod that had its host port may have gone.
    let is_explained = behind.is_some() || leaver.ties.leads_to_a_pod(&id);
    // A guess is not worth the requests of a pod that is known to serve another load balancer.
    let guessed = residents.iter().copied().filter(|pod| leaver.ties.of(pod).is_none());
    let mut picked = if is_explained { behind.unwrap_or_default() } else { guessed.collect() };
    picked.retain(|pod| may_pick(pod, leaver, cx) && only.as_ref().is_none_or(|only| *only == pod.id));
    let picked = Vec::from_iter(picked.into_iter().map(|pod| pod.id.clone()));
    let Leaver { journal, pods, .. } = leaver;
    pods.go_first(&id, journal, |pod| picked.contains(&pod.id));
    if !is_explained && !picked.is_empty() {
        journal.warn(Warning::Unexplained(id.clone()));
    }
    if journal.policy().empties_the_node() && !journal.record().explained.contains(&id) || only.is_some() {
        journal.explain(id);
    }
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
            (spot(0), alone, ("waits", true)),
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
