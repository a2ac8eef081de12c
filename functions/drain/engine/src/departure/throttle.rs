//! How fast the departures on a board may go, all together: in calls to the API server, and in evictions of pods that
//! are `ip` targets.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::BalancerId,
    rate::{Budget, Call, Quota, Urgency},
    seconds,
    settings::Settings,
};

use crate::recurring::Recurring;

/// The rest is for spot departures and Events.
const SHARE_PERCENT: u32 = 88;
/// A target group's pods that are asked to stop within this time cost its controller, and us, one round of calls.
const TOGETHER: SignedDuration = seconds(2);

/// Of our share of deregistrations. A round takes two calls of the controller's and two reads of ours, and so all four
/// fit in our share of the limit on all calls. A controller that is throttled deregisters too late for a stop delay.
const ROUNDS_PERCENT: u32 = 60;

/// The call is under way, is pausing after a failure, or must wait for the rate limit.
#[derive(Debug)]
pub(crate) struct NotNow;

#[derive(Debug)]
pub(crate) struct Throttle {
    budget: Budget,
    now: Timestamp,
    /// A call has been put off in this decision.
    is_behind: bool,
    /// Of evictions in a target group.
    rounds: Budget,
    /// When each `ip` target group's latest round began.
    began: BTreeMap<BalancerId, Timestamp>,
}

impl Throttle {
    pub(crate) fn new(settings: &Settings) -> Self {
        let share_of_rounds = (settings.api_share_percent.saturating_mul(ROUNDS_PERCENT) / 100).max(1);
        Self {
            budget: Budget::new(Quota::API_SERVER, SHARE_PERCENT),
            now: Timestamp::MIN,
            is_behind: false,
            rounds: Budget::new(Quota::ELB_REGISTRATIONS, share_of_rounds),
            began: BTreeMap::new(),
        }
    }

    pub(crate) fn begin_decision(&mut self, now: Timestamp) {
        self.now = now;
        self.is_behind = false;
    }

    pub(crate) fn is_behind(&self) -> bool {
        self.is_behind
    }

    fn has_round(&self, id: &BalancerId) -> bool {
        self.began.get(id).is_some_and(|began| self.now < *began + TOGETHER)
    }

    /// Whether the rate limit allows a pod in these target groups to go now. One token will do, or a pod in many
    /// would never go.
    pub(crate) fn allows_round(&self, groups: &[BalancerId]) -> bool {
        let mut rounds = self.rounds;
        groups.iter().all(|id| self.has_round(id))
            || rounds.spend(Call::Read, Urgency::Ordinary, self.now).is_ok()
    }

    /// Has that pod join the round of each, or begin one.
    pub(crate) fn join_round(&mut self, groups: &[BalancerId]) {
        for id in groups {
            if !self.has_round(id) {
                _ = self.rounds.spend(Call::Read, Urgency::Ordinary, self.now);
                self.began.insert(id.clone(), self.now);
            }
        }
    }

    /// Starts the call, which takes so many requests, if it may be made and the rate limit allows them all.
    pub(crate) fn start(
        &mut self,
        call: &mut Recurring,
        requests: u32,
        urgency: Urgency,
    ) -> Result<(), NotNow> {
        if !call.is_free(self.now) {
            return Err(NotNow);
        }
        let mut after = self.budget;
        for _ in 0..requests {
            let Ok(()) = after.spend(Call::Read, urgency, self.now) else {
                self.is_behind = true;
                return Err(NotNow);
            };
        }
        self.budget = after;
        call.start();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use offramp_model::cases::{at, settings};

    use super::*;

    #[test]
    fn rounds_leave_room_in_our_share_for_four_calls_each_and_a_pod_joins_one_for_nothing() {
        let (mut throttle, mut rounds) = (Throttle::new(&settings()), 0);
        let group = |number: u32| [BalancerId::from(format!("group-{number}"))];
        for second in 0..=100 {
            throttle.begin_decision(at(second));
            while throttle.allows_round(&group(rounds)) {
                throttle.join_round(&group(rounds));
                rounds += 1;
            }
            assert!(throttle.allows_round(&group(rounds - 1)));
        }
        let our_share = 20 + 5 * 100;
        assert!((400..=our_share).contains(&(4 * rounds)), "{rounds}");
    }
}
