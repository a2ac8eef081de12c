//! A record's sightings, as the times that the judge compares.

use jiff::{SignedDuration, Timestamp};

use super::between::Between;
use crate::{
    drain::{Cause, LOOK_EARLY_BY, Membership, PodEntry, Reason, Record, Stage, Step},
    seconds,
    settings::Settings,
};

/// After the lag, for the requests that are under way. The short wait covers no longer ones.
const LONGEST_REQUEST: SignedDuration = seconds(60);

/// How long a load balancer goes on sending new requests to a target that has begun to drain.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Lags {
    http: SignedDuration,
    nlb: SignedDuration,
}

impl Lags {
    pub fn of(settings: &Settings) -> Self {
        Self { http: settings.stop_delay(false), nlb: settings.stop_delay(true) }
    }

    pub fn lag(self, membership: &Membership) -> SignedDuration {
        let lag = if membership.settles { self.nlb } else { self.http };
        lag.min(membership.wait(self.nlb))
    }

    /// The least that a tied pod must run on once its node's target is draining.
    pub fn short_wait(self, membership: &Membership) -> SignedDuration {
        (self.lag(membership) + LONGEST_REQUEST).min(membership.wait(self.nlb))
    }
}

/// What happens to the node once the departure has ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fate {
    Stays,
    /// Another tool evicts them.
    PodsGo,
    InstanceEnds,
}

/// All that the judge may use.
#[derive(Debug, Clone, Copy)]
pub struct Evidence<'a> {
    pub(super) record: &'a Record,
    pub(super) fate: Fate,
    lags: Lags,
    now: Timestamp,
}

impl<'a> Evidence<'a> {
    /// Of a departure that ends now, for that reason.
    pub fn new(record: &'a Record, reason: Reason, lags: Lags, now: Timestamp) -> Self {
        let fate_after = |cause: &Cause| match cause {
            Cause::Manual { .. } => Fate::Stays,
            Cause::Hold { sign, .. } if !sign.is_final() => Fate::PodsGo,
            Cause::Hold { .. } | Cause::Hook(_) | Cause::Spot { .. } => Fate::InstanceEnds,
        };
        let fate = record.notices.iter().map(|notice| fate_after(&notice.cause)).max();
        let fate = if reason == Reason::CalledOff { Fate::Stays } else { fate.unwrap_or(Fate::Stays) };
        Self { record, fate, lags, now }
    }

    /// When that load balancer could last send the instance a request.
    pub(super) fn quiet_for_instance(&self, membership: &Membership) -> Between {
        self.quiet(membership, membership.wait(self.lags.nlb))
    }

    pub(super) fn quiet_for_pod(&self, membership: &Membership) -> Between {
        self.quiet(membership, self.lags.short_wait(membership))
    }

    fn quiet(&self, membership: &Membership, tail: SignedDuration) -> Between {
        let Membership { stage, since, read, .. } = *membership;
        if stage == Stage::Registered {
            return Between { after: Some(read + tail), by: None };
        }
        let mut bounds = Vec::from_iter(self.record.seen.left_at.filter(|left| *left >= since));
        // Until the delay has been read, the whole wait is a guess.
        let is_tail_known = membership.delay.is_some() || tail < membership.wait(self.lags.nlb);
        if is_tail_known || membership.short_tail.is_some() {
            bounds.push(since + tail);
        }
        if stage != Stage::Draining {
            bounds.extend(membership.due(self.lags.nlb).map(|due| due.max(read)));
        }
        let by = bounds.into_iter().min();

        let signed = self.record.seen.listing.as_ref().and_then(|listing| listing.signed_at());
        let was_registered = !membership.targets.is_empty();
        let closed_after = match (membership.ours, was_registered) {
            (true, _) => Some(since),
            (false, true) => self.record.at(Step::Excluded).or(Some(self.record.noticed())),
            (false, false) => signed,
        };
        let after = closed_after.map(|closed| closed.min(since) + tail).max(Some(since));
        Between { after: after.min(by.or(after)), by }
    }

    /// When the NLBs that it may have left unseen had settled.
    pub(super) fn quiet_for_unseen(&self) -> Between {
        Between { after: None, by: self.record.blind_since.map(|since| since + self.lags.nlb) }
    }

    pub(super) fn instance_end(&self) -> Between {
        let seen = &self.record.seen;
        let ends_now = (self.fate == Fate::InstanceEnds).then_some(self.now);
        Between { after: seen.alive_at, by: seen.ended_by.or(ends_now) }
    }

    /// Whether the pod has stopped, or will once the departure has ended.
    pub(super) fn stops(&self, pod: &PodEntry) -> bool {
        pod.has_stopped() || self.fate == Fate::InstanceEnds || (self.fate == Fate::PodsGo && !pod.stays)
    }

    /// When the pod was told to stop. One that still runs is taken to stop now.
    pub(super) fn pod_stop(&self, pod: &PodEntry) -> Between {
        if pod.has_stopped() {
            Between { after: pod.running_at, by: pod.stopped_at }
        } else {
            Between { after: self.record.seen.viewed_at, by: Some(self.now) }
        }
    }

    /// When the pod could last serve. A pod outlives its instance in the API server, so that must have run too.
    pub(super) fn pod_end(&self, pod: &PodEntry) -> Between {
        let seen = &self.record.seen;
        let gone = Between { after: pod.present_at, by: pod.gone_at };
        gone.or_sooner(Between { after: seen.alive_at, by: seen.ended_by }) + LOOK_EARLY_BY
    }
}
