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

/// The call is under way, is pausing after a failure, or must wait for the rate limit.
#[derive(Debug)]
pub(crate) struct NotNow;

#[derive(Debug)]
pub(crate) struct Throttle {
    budget: Budget,
    now: Timestamp,
    /// A call has been put off in this decision.
    is_behind: bool,
    /// Each round of evictions in a target group takes a deregistration of the controller's, and a read of ours.
    rounds: Budget,
    /// When each `ip` target group's latest round began.
    began: BTreeMap<BalancerId, Timestamp>,
}

impl Throttle {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self {
            budget: Budget::new(Quota::API_SERVER, SHARE_PERCENT),
            now: Timestamp::MIN,
            is_behind: false,
            rounds: Budget::new(Quota::ELB_REGISTRATIONS, settings.api_share_percent),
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

    /// Has a pod in these target groups join the round of each, or begin one. Says whether the rate limit allows that now.
    pub(crate) fn join_round(&mut self, groups: &[&BalancerId]) -> bool {
        let now = self.now;
        let is_closed = |id: &&BalancerId| self.began.get(id).is_none_or(|began| now >= *began + TOGETHER);
        let closed = Vec::from_iter(groups.iter().copied().filter(is_closed));
        for (index, id) in closed.into_iter().enumerate() {
            let paid = self.rounds.spend(Call::Read, Urgency::Ordinary, now);
            // One token will do to begin with, or a pod in many target groups would never go.
            if paid.is_err() && index == 0 {
                return false;
            }
            self.began.insert(id.clone(), now);
        }
        true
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
