//! Which load balancers hold it, and until when?
//!
//! A load balancer holds an instance that is among its last healthy targets, so that a replacement can start.

use jiff::{SignedDuration, Timestamp};

use super::{cover::HealthyTargets, deadline::Timetable};
use crate::policy::AtLastTarget;

/// Of a load balancer that might miss the node.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Exposure {
    pub outlook: HealthyTargets,
    pub registered: bool,
    /// A pod on the node is tied to it.
    pub has_tied_pod: bool,
    pub crosses_zones: bool,
    /// An earlier departure's pod is being replaced, or is yet to be.
    pub replacing: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum LastTargetAction {
    Leave,
    /// A replacement is on its way, so nothing is evicted early.
    AwaitReplacement,
    /// None is, until the pods behind the load balancer have been evicted.
    EvictToGetReplacement,
    /// The node is out, and nothing serves. Waiting would only prolong that.
    Abandon,
}

pub(crate) fn action(
    Exposure { outlook, registered, has_tied_pod, crosses_zones, replacing }: Exposure,
) -> LastTargetAction {
    let is_missed = if registered { !outlook.covered } else { outlook.dark };
    match () {
        () if registered && outlook.zone_starting && !crosses_zones => LastTargetAction::AwaitReplacement,
        () if !is_missed => LastTargetAction::Leave,
        // A new target has no tied pod behind it until one is evicted, so a node that is out does not wait for that.
        () if replacing || (outlook.starting && (registered || !has_tied_pod)) => {
            LastTargetAction::AwaitReplacement
        }
        () if !registered => LastTargetAction::Abandon,
        // It can leave in good order, since the later one will wait for its pod's replacement.
        () if outlook.followed && has_tied_pod => LastTargetAction::Leave,
        () => LastTargetAction::EvictToGetReplacement,
    }
}

/// Of an instance that is some load balancer's last healthy target.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Waiting {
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

pub(crate) fn verdict(facts: Waiting, guard: AtLastTarget, times: &Timetable, now: Timestamp) -> Verdict {
    let end = facts.since + facts.wait_for_replacement;
    let until = end.min(times.deregister_by(facts.longest_wait));
    match guard {
        // Letting go would have its pods evicted in traffic, so not even the cap hurries it.
        AtLastTarget::GiveWay if facts.is_coming && now < end => {
            Verdict::HoldUntil(end.min(times.deadline()))
        }
        AtLastTarget::Wait | AtLastTarget::WaitThenStop if now < until => Verdict::HoldUntil(until),
        AtLastTarget::Wait | AtLastTarget::Skip => Verdict::GoOn,
        AtLastTarget::WaitThenStop | AtLastTarget::GiveWay => Verdict::Stop,
    }
}

#[cfg(test)]
mod tests {
    use offramp_model::seconds;

    use super::*;
    use crate::cases::{at, until};

    #[test]
    fn holds_until_its_wait_ends_or_the_longest_delay_must_start() {
        use Verdict::*;
        for (guard, deadline, longest_wait, now, expected) in [
            (AtLastTarget::Wait, 1800, 300, 299, HoldUntil(at(300))),
            (AtLastTarget::Wait, 1800, 300, 300, GoOn),
            (AtLastTarget::Wait, 50, 1, 20, HoldUntil(at(44))),
            (AtLastTarget::Wait, 50, 25, 20, GoOn),
            (AtLastTarget::WaitThenStop, 1800, 300, 299, HoldUntil(at(300))),
            (AtLastTarget::WaitThenStop, 1800, 300, 300, Stop),
            (AtLastTarget::GiveWay, 1800, 300, 0, Stop),
            (AtLastTarget::Skip, 1800, 300, 0, GoOn),
        ] {
            let facts = Waiting {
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
        use LastTargetAction::*;
        let last = Exposure { registered: true, has_tied_pod: true, ..Exposure::default() };
        let with = |outlook| Exposure { outlook, ..last };
        let (none, out) = (HealthyTargets::default(), |it| Exposure { registered: false, ..it });
        let zone = HealthyTargets { covered: true, zone_uncovered: true, zone_starting: true, ..none };
        for (exposure, expected) in [
            (last, EvictToGetReplacement),
            (with(HealthyTargets { covered: true, ..none }), Leave),
            (with(HealthyTargets { starting: true, ..none }), AwaitReplacement),
            (
                Exposure { replacing: true, ..with(HealthyTargets { followed: true, ..none }) },
                AwaitReplacement,
            ),
            (with(HealthyTargets { followed: true, ..none }), Leave),
            (
                Exposure { has_tied_pod: false, ..with(HealthyTargets { followed: true, ..none }) },
                EvictToGetReplacement,
            ),
            (out(last), Leave),
            (out(with(HealthyTargets { dark: true, ..none })), Abandon),
            (out(with(HealthyTargets { dark: true, starting: true, ..none })), Abandon),
            (
                Exposure {
                    has_tied_pod: false,
                    ..out(with(HealthyTargets { dark: true, starting: true, ..none }))
                },
                AwaitReplacement,
            ),
            (with(zone), AwaitReplacement),
            (Exposure { crosses_zones: true, ..with(zone) }, Leave),
            (with(HealthyTargets { zone_starting: false, ..zone }), Leave),
        ] {
            assert_eq!(action(exposure), expected, "{exposure:?}");
        }
    }
}
