//! Which load balancers hold it, and until when?
//!
//! A load balancer holds an instance that is among its last healthy targets, so that a replacement can start.

use std::collections::HashSet;

use jiff::{SignedDuration, Timestamp};

use super::deadline::Timetable;
use crate::{
    drain::model::{Api, Balancer, Guard, Health, Leaving, Sighting, TargetType},
    ids::InstanceId,
};

/// The healthy targets in one read that a departure can count on.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Cover {
    /// One that nobody is draining.
    stays: bool,
    /// The last turn among those that are being drained by hand.
    last_turn: Option<u64>,
}

impl Cover {
    /// `owner` is the departing instance whose target it is.
    pub fn add(&mut self, health: Health, owner: Option<&InstanceId>, leaving: &Leaving) {
        match owner.and_then(|instance| leaving.get(instance)) {
            _ if health != Health::Healthy => {}
            None => self.stays = true,
            Some(turn) => self.last_turn = self.last_turn.max(*turn),
        }
    }

    /// Drains by hand take turns: a later one counts the earlier as gone, so the earlier can count on it.
    pub fn covers(&self, turn: Option<u64>) -> bool {
        self.stays || turn.is_some_and(|ours| self.last_turn > Some(ours))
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
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    HoldUntil(Timestamp),
    GoOn,
    /// The departure ends, with its targets in place.
    Stop,
}

pub(crate) fn verdict(facts: Facts, guard: Guard, times: &Timetable, now: Timestamp) -> Verdict {
    let until = (facts.since + facts.wait_for_replacement).min(times.deregister_by(facts.longest_wait));
    match guard {
        Guard::Wait | Guard::WaitThenStop if now < until => Verdict::HoldUntil(until),
        Guard::Wait | Guard::Skip => Verdict::GoOn,
        Guard::WaitThenStop | Guard::GiveWay => Verdict::Stop,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        drain::{
            model::Target,
            rules::cases::{at, instance, until},
        },
        seconds,
    };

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
            };
            assert_eq!(verdict(facts, guard, &until(deadline), at(now)), expected, "{guard:?} {facts:?}");
        }
    }

    #[test]
    fn of_drains_by_hand_the_last_waits_and_the_function_counts_on_none_of_them() {
        let leaving = Leaving::from([(instance(1), Some(1)), (instance(2), Some(2)), (instance(3), None)]);
        for (healthy, covered) in [
            (&[1, 2][..], [true, false, false]),
            (&[1, 3], [false, false, false]),
            (&[2, 9], [true, true, true]),
        ] {
            let mut cover = Cover::default();
            cover.add(Health::Registered, None, &leaving);
            healthy.iter().for_each(|it| cover.add(Health::Healthy, Some(&instance(*it)), &leaving));
            assert_eq!([Some(1), Some(2), None].map(|turn| cover.covers(turn)), covered, "{healthy:?}");
        }
    }

    #[test]
    fn only_an_http_group_of_instances_has_a_reserve_and_each_instance_counts_once() {
        let seen = |(number, health)| Sighting {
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
            let balancer = Balancer { id: id.to_owned().into(), targets, settles };
            assert_eq!(reserve(&balancer, &sightings, &[(instance(1), None)].into()), expected, "{id}");
        }
    }
}
