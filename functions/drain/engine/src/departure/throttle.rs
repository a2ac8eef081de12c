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
    groups: BTreeMap<BalancerId, Group>,
    wait_for_replacement: SignedDuration,
}

/// When each thing last happened to an `ip` target group.
#[derive(Debug, Default)]
struct Group {
    round: Timestamp,
    request: Timestamp,
    stop: Timestamp,
}

impl Throttle {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self {
            budget: Budget::new(Quota::API_SERVER, SHARE_PERCENT),
            now: Timestamp::MIN,
            is_behind: false,
            rounds: Budget::new(Quota::ELB_REGISTRATIONS, settings.api_share_percent),
            groups: BTreeMap::new(),
            wait_for_replacement: settings.last_target_wait,
        }
    }

    pub(crate) fn begin_decision(&mut self, now: Timestamp) {
        self.now = now;
        self.is_behind = false;
    }

    pub(crate) fn is_behind(&self) -> bool {
        self.is_behind
    }

    pub(crate) fn note_request(&mut self, id: &BalancerId, at: Timestamp) {
        self.groups.entry(id.clone()).or_default().request = at;
    }

    pub(crate) fn note_stop(&mut self, id: &BalancerId, at: Timestamp) {
        let group = self.groups.entry(id.clone()).or_default();
        group.stop = group.stop.max(at);
    }

    /// Whether a pod in these target groups may be evicted now. Each comes with whether no healthy target stays in it.
    /// `is_retry`: its budget sets its pace.
    pub(crate) fn admit(&mut self, groups: &[(&BalancerId, bool)], is_retry: bool) -> bool {
        let (now, wait) = (self.now, self.wait_for_replacement);
        let is_spared = |it: &Group| now < it.stop + wait || now < it.request + TOGETHER.min(wait);
        if groups.iter().any(|(id, uncovered)| *uncovered && self.groups.get(id).is_some_and(is_spared)) {
            return false;
        }
        let is_closed = |id: &&BalancerId| self.groups.get(id).is_none_or(|it| now >= it.round + TOGETHER);
        let closed = Vec::from_iter(groups.iter().map(|(id, _)| *id).filter(is_closed).filter(|_| !is_retry));
        // One token will do to begin with, or a pod in many target groups would never go.
        if closed
            .iter()
            .map(|_| self.rounds.spend(Call::Read, Urgency::Ordinary, now))
            .take_while(Result::is_ok)
            .count()
            == 0
            && !closed.is_empty()
        {
            return false;
        }
        closed.into_iter().for_each(|id| self.groups.entry(id.clone()).or_default().round = now);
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
