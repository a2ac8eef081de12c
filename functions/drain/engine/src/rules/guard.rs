//! Which load balancers hold it, and until when?
//!
//! A load balancer holds an instance that is among its last healthy targets, so that a replacement can start.

use std::collections::HashSet;

use jiff::{SignedDuration, Timestamp};
use offramp_model::drain::{Api, Balancer, Health, Leaving, Sighting, TargetType};

use super::{cover::Outlook, deadline::Timetable};
use crate::policy::Guard;

/// Of a load balancer that might miss the node.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Exposure {
    pub outlook: Outlook,
    pub registered: bool,
    /// A pod on the node is tied to it.
    pub has_tied_pod: bool,
    pub crosses_zones: bool,
    /// An earlier departure's pod is being replaced, or is yet to be.
    pub replacing: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stand {
    Leave,
    /// A replacement is on its way, so nothing is evicted early.
    Await,
    /// None is, until the pods behind the load balancer have been evicted.
    Provoke,
    /// The node is out, and nothing serves. Waiting would only prolong that.
    Abandon,
}

pub(crate) fn stand(
    Exposure { outlook, registered, has_tied_pod, crosses_zones, replacing }: Exposure,
) -> Stand {
    let is_missed = if registered { !outlook.covered } else { outlook.dark };
    match () {
        () if registered && outlook.zone_starting && !crosses_zones => Stand::Await,
        () if !is_missed => Stand::Leave,
        // A new target has no tied pod behind it until one is evicted, so a node that is out does not wait for that.
        () if replacing || (outlook.starting && (registered || !has_tied_pod)) => Stand::Await,
        () if !registered => Stand::Abandon,
        // It can leave in good order, since the later one will wait for its pod's replacement.
        () if outlook.followed && has_tied_pod => Stand::Leave,
        () => Stand::Provoke,
    }
}

/// How many more instances can begin to leave before this read says nothing of the guard. None can where a
/// draining target may be left out of the answers, or where an address could be a later departure's.
pub(crate) fn reserve(balancer: &Balancer, sightings: &[Sighting], leaving: &Leaving) -> usize {
    if balancer.settles || balancer.id.api() == Api::Classic || balancer.targets == TargetType::Ip {
        return 0;
    }
    let healthy = sightings.iter().filter(|it| it.health == Health::Healthy);
    let staying = healthy.filter_map(|it| it.instance.as_ref()).filter(|it| !leaving.contains_key(it));
    staying.collect::<HashSet<_>>().len()
}

/// Of an instance that is some load balancer's last healthy target.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Facts {
    pub since: Timestamp,
    pub wait_for_replacement: SignedDuration,
    /// Among all that it has yet to leave: on a Node, the label keeps it in every one of them.
    pub longest_wait: SignedDuration,
    /// A replacement is on its way in each of them.
    pub is_coming: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    HoldUntil(Timestamp),
    GoOn,
    /// The departure ends, with its targets in place.
    Stop,
}

pub(crate) fn verdict(facts: Facts, guard: Guard, times: &Timetable, now: Timestamp) -> Verdict {
    let end = facts.since + facts.wait_for_replacement;
    let until = end.min(times.deregister_by(facts.longest_wait));
    match guard {
        // Letting go would have its pods evicted in traffic, so not even the cap hurries it.
        Guard::GiveWay if facts.is_coming && now < end => Verdict::HoldUntil(end.min(times.deadline())),
        Guard::Wait | Guard::WaitThenStop if now < until => Verdict::HoldUntil(until),
        Guard::Wait | Guard::Skip => Verdict::GoOn,
        Guard::WaitThenStop | Guard::GiveWay => Verdict::Stop,
    }
}

#[cfg(test)]
mod tests {
    use offramp_model::{drain::Target, seconds};

    use super::*;
    use crate::cases::{at, instance, until};

    #[test]
    fn holds_until_its_wait_ends_or_the_longest_delay_must_start() {
        use Verdict::*;
        for (guard, deadline, longest_wait, now, expected) in [
            (Guard::Wait, 1800, 300, 299, HoldUntil(at(300))),
            (Guard::Wait, 1800, 300, 300, GoOn),
            (Guard::Wait, 50, 1, 20, HoldUntil(at(44))),
            (Guard::Wait, 50, 25, 20, GoOn),
            (Guard::WaitThenStop, 1800, 300, 299, HoldUntil(at(300))),
            (Guard::WaitThenStop, 1800, 300, 300, Stop),
            (Guard::GiveWay, 1800, 300, 0, Stop),
            (Guard::Skip, 1800, 300, 0, GoOn),
        ] {
            let facts = Facts {
                since: at(0),
                wait_for_replacement: seconds(300),
                longest_wait: seconds(longest_wait),
                is_coming: false,
            };
            assert_eq!(verdict(facts, guard, &until(deadline), at(now)), expected, "{guard:?} {facts:?}");
        }
    }

    #[test]
    fn evicts_early_only_if_no_replacement_is_on_its_way() {
        use Stand::*;
        let last = Exposure { registered: true, has_tied_pod: true, ..Exposure::default() };
        let with = |outlook| Exposure { outlook, ..last };
        let (none, out) = (Outlook::default(), |it| Exposure { registered: false, ..it });
        let zone = Outlook { covered: true, zone_uncovered: true, zone_starting: true, ..none };
        for (exposure, expected) in [
            (last, Provoke),
            (with(Outlook { covered: true, ..none }), Leave),
            (with(Outlook { starting: true, ..none }), Await),
            (Exposure { replacing: true, ..with(Outlook { followed: true, ..none }) }, Await),
            (with(Outlook { followed: true, ..none }), Leave),
            (Exposure { has_tied_pod: false, ..with(Outlook { followed: true, ..none }) }, Provoke),
            (out(last), Leave),
            (out(with(Outlook { dark: true, ..none })), Abandon),
            (out(with(Outlook { dark: true, starting: true, ..none })), Abandon),
            (
                Exposure { has_tied_pod: false, ..out(with(Outlook { dark: true, starting: true, ..none })) },
                Await,
            ),
            (with(zone), Await),
            (Exposure { crosses_zones: true, ..with(zone) }, Leave),
            (with(Outlook { zone_starting: false, ..zone }), Leave),
        ] {
            assert_eq!(stand(exposure), expected, "{exposure:?}");
        }
    }

    #[test]
    fn only_an_http_group_of_instances_has_a_reserve_and_each_instance_counts_once() {
        let seen = |(number, health)| Sighting {
            starting: false,
            shifted: false,
            instance: Some(instance(number)),
            target: Target::default(),
            health,
        };
        let up = Health::Healthy;
        let sightings = [(1, up), (2, up), (2, up), (3, Health::Draining), (4, up)].map(seen);
        for (id, targets, settles, expected) in [
            ("arn:web", TargetType::Instance, false, 2),
            ("arn:tcp", TargetType::Instance, true, 0),
            ("arn:ip", TargetType::Ip, false, 0),
            ("classic", TargetType::Instance, false, 0),
        ] {
            let balancer = Balancer {
                id: id.to_owned().into(),
                targets,
                settles,
                ports: Vec::new(),
                attached: true,
                in_other_vpc: false,
            };
            assert_eq!(reserve(&balancer, &sightings, &[(instance(1), None)].into()), expected, "{id}");
        }
    }
}
