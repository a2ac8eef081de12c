//! When must each step start? This is the only place that plans back from the deadline.

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Cause, Notice, Reason, Record, Step, Terms, Warning},
    node::Sign,
    scaling::{Hook, MAX_DRAIN_TAG},
    seconds,
    settings::{Settings, whole_number},
};

/// Left after the last planned wait, for the calls that follow it.
const MARGIN: SignedDuration = seconds(30);
/// Left before the hook's global timeout: enough for a crash and the next minute's invocation.
const GLOBAL_TIMEOUT_MARGIN: SignedDuration = seconds(120);
/// EBS usually detaches within seconds, and does so anyway once the instance is gone.
const LONGEST_VOLUME_WAIT: SignedDuration = seconds(60);

/// How long each thing that fails may hold up the next step. [`Timetable::patience`] shrinks them all.
pub(crate) mod patience {
    use super::{SignedDuration, seconds};

    pub(crate) const CLUSTER: SignedDuration = seconds(15);
    pub(crate) const TABLE: SignedDuration = seconds(5);
    /// Longer than for a store: without its record, a drain must assume the worst of its predecessor.
    pub(crate) const RECORD: SignedDuration = seconds(15);
    /// A load balancer that cannot be read might need the guard.
    pub(crate) const SEARCH: SignedDuration = seconds(60);
    /// How long even what is to happen at once waits for the search. In a small account that is all of it.
    pub(crate) const QUICK_SEARCH: SignedDuration = seconds(3);
    pub(crate) const PAUSE_AFTER_FAILURE: SignedDuration = seconds(16);
}

/// The deadline that these notices set. A hold's cap counts only until something else has begun the departure.
pub fn of(notices: &[Notice], terms: &Terms, settings: &Settings) -> Timestamp {
    let tagged = terms.max_drain_tag.as_deref().and_then(|tag| whole_number(tag, 1));
    let allowed = tagged.map_or(settings.max_drain, seconds);
    let (mut limits, mut latest_cap) = (Vec::new(), None);
    for notice in notices {
        match notice.cause {
            Cause::Hold { cap, .. } => {
                latest_cap = Some(cap);
                continue;
            }
            Cause::Spot { reclaim_at, .. } => limits.push(reclaim_at),
            Cause::Hook(_) => limits.extend(terms.hook.map(|hook| hook_limit(notice.at, hook))),
            Cause::Manual { .. } => {}
        }
        limits.push(notice.at + allowed);
    }
    limits.into_iter().min().or(latest_cap).unwrap_or_default()
}

/// The action was live when its notice came, so it began at most one heartbeat timeout before.
fn hook_limit(noticed: Timestamp, hook: Hook) -> Timestamp {
    let left = seconds(hook.global_seconds.saturating_sub(hook.heartbeat_seconds));
    noticed + left - GLOBAL_TIMEOUT_MARGIN.min(left / 10)
}

pub(crate) fn bad_tag(terms: &Terms) -> Option<String> {
    let tag = terms.max_drain_tag.as_deref().filter(|tag| whole_number(tag, 1).is_none())?;
    Some(format!("ignored the tag {MAX_DRAIN_TAG}={tag:?}: not a whole number from 1"))
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum CannotExtend {
    #[error("its drain has ended")]
    Ended,
    #[error("EC2 reclaims it at {0:.0}, whatever we do")]
    Spot(Timestamp),
    #[error("the gate holds it, and a hold ends at its cap; GateMaxHoldSeconds sets that for later holds")]
    Hold,
    #[error("its lifecycle hook can hold it no longer than {0:.0}")]
    HookLimit(Timestamp),
}

/// The record with its deadline `by` later, or as much later as its hook allows.
pub fn extended(record: &Record, hook: Option<Hook>, by: SignedDuration) -> Result<Record, CannotExtend> {
    if record.outcome.is_some() {
        return Err(CannotExtend::Ended);
    }
    if let Some(reclaim_at) = record.reclaim_at() {
        return Err(CannotExtend::Spot(reclaim_at));
    }
    if record.is_hold_only() {
        return Err(CannotExtend::Hold);
    }
    let mut deadline = record.deadline + by.clamp(SignedDuration::ZERO, seconds(u32::MAX));
    let hooks_notice = record.notices.iter().find(|notice| notice.action().is_some());
    if let (Some(notice), Some(hook)) = (hooks_notice, hook) {
        let limit = hook_limit(notice.at, hook);
        if limit <= record.deadline {
            return Err(CannotExtend::HookLimit(limit));
        }
        deadline = deadline.min(limit);
    }
    Ok(Record { deadline, terms_pending: false, ..record.clone() })
}

/// When a hold must end for a pod with this grace to get all of it before its NodeClaim's deadline.
pub(crate) fn let_go_by(hold: &Notice, grace: SignedDuration) -> Option<Timestamp> {
    /// The longest that Karpenter takes to ask again, and a little for its first eviction.
    const RETRY: SignedDuration = seconds(12);
    Some(hold.pods_end? - RETRY - grace)
}

fn is_for_the_autoscaler(notice: &Notice) -> bool {
    matches!(notice.cause, Cause::Hold { sign: Sign::Autoscaler, .. })
}

/// How long Cluster Autoscaler bore our last hold before it gave the node up, if that is how the hold ended.
fn given_up_after(last: &Record) -> Option<SignedDuration> {
    let hold = last.hold()?;
    if !last.is_hold_only() || last.reason != Some(Reason::CalledOff) || !is_for_the_autoscaler(hold) {
        return None;
    }
    Some(last.at(Step::Completed)?.duration_since(hold.at))
}

/// Held for as long again, it would give the node up again, and again.
pub(crate) fn sooner_than(last: &Record, mut next: Record) -> Record {
    const SOONER: SignedDuration = seconds(20);
    if let Some(borne) = given_up_after(last)
        && next.notices.iter().all(is_for_the_autoscaler)
    {
        next.deadline = next.deadline.min(next.noticed() + (borne - SOONER).max(SignedDuration::ZERO));
        next.warn(Warning::GaveUp(borne.as_secs()));
    }
    next
}

/// One drain's times.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Timetable {
    deadline: Timestamp,
    span: SignedDuration,
}

impl Timetable {
    pub(crate) fn new(began: Timestamp, deadline: Timestamp) -> Self {
        Self { deadline, span: deadline.duration_since(began).max(SignedDuration::ZERO) }
    }

    pub(crate) fn of(record: &Record) -> Self {
        Self::new(record.began(), record.deadline)
    }

    pub(crate) fn deadline(&self) -> Timestamp {
        self.deadline
    }

    /// `most`, or less in a short drain.
    pub(crate) fn patience(&self, most: SignedDuration) -> SignedDuration {
        most.min(self.span / 10)
    }

    /// The same for a single call, which must have time to succeed however late its notice came.
    pub(crate) fn timeout(&self, most: SignedDuration) -> SignedDuration {
        self.patience(most).max(seconds(2))
    }

    pub(crate) fn halfway(&self) -> Timestamp {
        self.deadline - self.span / 2
    }

    /// A search that drags on past this does not hold the label back.
    pub(crate) fn search_until(&self) -> Timestamp {
        self.deadline - self.span / 3 * 2
    }

    /// The last moment to begin leaving a load balancer that takes `wait`.
    pub(crate) fn deregister_by(&self, wait: SignedDuration) -> Timestamp {
        self.deadline - self.patience(MARGIN) - wait
    }

    /// The last moment to tell a pod to stop. However long its grace, its budget gets half the drain's time.
    pub(crate) fn stop_by(&self, grace: SignedDuration) -> Timestamp {
        self.deregister_by(grace).max(self.halfway())
    }

    /// The same for a DaemonSet's pod, which other pods may need while they stop.
    pub(crate) fn retire_by(&self, grace: SignedDuration) -> Timestamp {
        (self.deadline - self.patience(MARGIN) / 2 - grace).max(self.halfway())
    }

    pub(crate) fn volumes_until(&self, pods_gone: Timestamp) -> Timestamp {
        (pods_gone + LONGEST_VOLUME_WAIT.min(self.span / 4)).min(self.deadline - self.patience(MARGIN))
    }

    /// The drain's time that a pod with this grace needs, if it has less.
    pub(crate) fn needed_for(&self, grace: SignedDuration) -> Option<SignedDuration> {
        (grace * 2 > self.span).then(|| grace * 2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cases::{at, by_hand, hold, hook, record, settings, spot, until};

    const SHORT_HOOK: Hook =
        Hook { on_terminate: true, heartbeat_seconds: 30, global_seconds: 3000, abandons: false };

    #[test]
    fn the_soonest_limit_is_the_deadline() {
        for (notices, tag, short_hook, expected) in [
            (vec![hook("a", 10)], None, false, 1810),
            (vec![hook("a", 10)], Some(" 4000"), false, 4010),
            (vec![hook("a", 10)], Some("1h"), false, 1810),
            (vec![hook("a", 10)], Some("4000"), true, 2860),
            (vec![by_hand(10)], Some("4000"), true, 4010),
            (vec![hook("a", 10), spot(50)], None, false, 170),
            (vec![spot(0)], Some("60"), false, 60),
            (vec![hold(Sign::Cordon, 0), hold(Sign::Deletion, 50)], Some("60"), false, 470),
            (vec![hold(Sign::Cordon, 0), hook("a", 100)], None, false, 1900),
        ] {
            let terms = Terms {
                hook: short_hook.then_some(SHORT_HOOK),
                max_drain_tag: tag.map(Into::into),
                ..Terms::default()
            };
            assert_eq!(of(&notices, &terms, &settings()), at(expected), "{notices:?}");
        }
    }

    #[test]
    fn a_pods_grace_counts_for_half_the_drain_at_most() {
        for (deadline, grace, stop_by, retire_by, needs) in [
            (1800, 30, 1740, 1755, None),
            (1800, 900, 900, 900, None),
            (1800, 1800, 900, 900, Some(3600)),
            (1800, u32::MAX / 2, 900, 900, Some(u32::MAX - 1)),
            (40, 8, 28, 30, None),
        ] {
            let (times, grace) = (until(deadline), seconds(grace));
            assert_eq!((times.stop_by(grace), times.retire_by(grace)), (at(stop_by), at(retire_by)));
            assert_eq!(times.needed_for(grace), needs.map(seconds));
        }
    }

    #[test]
    fn patience_shrinks_with_the_deadline() {
        assert_eq!([1800, 30].map(|end| until(end).patience(patience::SEARCH)), [seconds(60), seconds(3)]);
        let over = Timetable::new(at(9), at(5));
        assert_eq!([over.patience(patience::TABLE), over.timeout(patience::TABLE)], [seconds(0), seconds(2)]);
    }

    #[test]
    fn only_a_running_drain_that_something_can_hold_longer_is_extended() {
        let mut ended = record(hook("a", 0));
        ended.decide(Reason::Finished);
        let at_the_limit = Record { deadline: at(2850), ..record(hook("a", 0)) };
        for (record, by, expected) in [
            (record(hook("a", 0)), 600, Ok(2400)),
            (record(hook("a", 0)), 6000, Ok(2850)),
            (record(by_hand(0)), 6000, Ok(7800)),
            (at_the_limit, 1, Err(CannotExtend::HookLimit(at(2850)))),
            (record(spot(0)), 1, Err(CannotExtend::Spot(at(120)))),
            (record(hold(Sign::Cordon, 0)), 1, Err(CannotExtend::Hold)),
            (ended, 1, Err(CannotExtend::Ended)),
        ] {
            assert_eq!(
                extended(&record, Some(SHORT_HOOK), seconds(by)).map(|it| it.deadline),
                expected.map(at)
            );
        }
    }
}
