//! The gate's hold on a node: another party wants to drain it, and is told to wait.
//!
//! A hold fails open. It is good for a short time only, and lasts longer only while drain keeps renewing it.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Cause, Notice};
use crate::{ids::InstanceId, node::Sign, seconds};

/// For drain to wake and take the hold on.
const FIRST_TERM: SignedDuration = seconds(30);
/// Outlasts the 80 s that can pass between two of drain's invocations.
const RENEWED_TERM: SignedDuration = seconds(120);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HoldState {
    /// Drain has yet to see it. Storing one in this state wakes drain.
    New,
    Held,
    /// It stays in the table until the Node has lost its sign, so that the gate does not make it again.
    Released,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    instance: InstanceId,
    node: String,
    sign: Sign,
    /// Every sign that the node has been held for since it was last seen without one.
    signs: BTreeSet<Sign>,
    since: Timestamp,
    cap: Timestamp,
    good_until: Timestamp,
    state: HoldState,
    /// From then on its signs are no longer used up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    anew_at: Option<Timestamp>,
    /// The deadline of the Node's NodeClaim.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pods_end: Option<Timestamp>,
}

impl Hold {
    pub fn new(instance: InstanceId, node: String, sign: Sign, cap: Timestamp, now: Timestamp) -> Self {
        let good_until = (now + FIRST_TERM).min(cap);
        Self {
            instance,
            node,
            sign,
            signs: [sign].into(),
            since: now,
            cap,
            good_until,
            state: HoldState::New,
            anew_at: None,
            pods_end: None,
        }
    }

    /// The hold that takes this one's place for a further sign. `None`: the node was held for that one before.
    ///
    /// While this one is in force, the next is part of it, and its cap counts from the same start.
    pub fn followed_by(
        &self,
        sign: Sign,
        cap: impl Fn(Timestamp) -> Timestamp,
        now: Timestamp,
    ) -> Option<Self> {
        let since = if self.is_in_force(now) { self.since } else { now };
        let next = Self::new(self.instance.clone(), self.node.clone(), sign, cap(since), now);
        (!self.signs.contains(&sign)).then(|| Self { since, signs: &self.signs | &next.signs, ..next })
    }

    pub fn ending_pods_at(self, pods_end: Option<Timestamp>) -> Self {
        Self { pods_end, ..self }
    }

    /// Whether it has no more to say of a Node whose sign was given at `signed`.
    pub fn is_outdated(&self, signed: Option<Timestamp>, now: Timestamp) -> bool {
        let has_come = |at: Option<Timestamp>| at.is_some_and(|at| self.since < at && at <= now);
        !self.is_in_force(now) && (has_come(self.anew_at) || has_come(signed))
    }

    pub fn is_in_force(&self, now: Timestamp) -> bool {
        self.state != HoldState::Released && now < self.good_until
    }

    /// `None` once it has lapsed: evictions have been let through, and holding the rest would help nobody.
    pub fn renewed(&self, now: Timestamp) -> Option<Self> {
        let good_until = (now + RENEWED_TERM).min(self.cap);
        self.is_in_force(now).then(|| Self { good_until, state: HoldState::Held, ..self.clone() })
    }

    pub fn released(&self) -> Self {
        Self { state: HoldState::Released, ..self.clone() }
    }

    /// `None` if a later hold has taken the place of the notice's.
    pub fn released_by(&self, notice: &Notice) -> Option<Self> {
        (self.notice()?.key() == notice.key()).then(|| Self { anew_at: notice.anew_at, ..self.released() })
    }

    /// What drain works on, until it has released the hold.
    pub fn notice(&self) -> Option<Notice> {
        let cause = Cause::Hold { sign: self.sign, cap: self.cap };
        let notice =
            Notice { pods_end: self.pods_end, ..Notice::new(self.instance.clone(), self.since, cause) };
        (self.state != HoldState::Released).then_some(notice)
    }

    pub fn instance(&self) -> &InstanceId {
        &self.instance
    }

    pub fn node(&self) -> &str {
        &self.node
    }

    pub fn sign(&self) -> Sign {
        self.sign
    }

    pub fn cap(&self) -> Timestamp {
        self.cap
    }

    pub fn state(&self) -> HoldState {
        self.state
    }

    pub fn times(&self) -> [Timestamp; 4] {
        [self.since, self.cap, self.good_until, self.pods_end.unwrap_or(self.cap)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cases::{at, instance};

    fn cordoned() -> Hold {
        Hold::new(instance(1), "node".into(), Sign::Cordon, at(200), at(0))
    }

    #[test]
    fn lasts_only_while_it_is_renewed_and_never_past_its_cap() {
        for (renewals, last_second) in [(&[][..], 29), (&[29], 148), (&[29, 148], 199)] {
            let hold = renewals.iter().fold(cordoned(), |hold, second| hold.renewed(at(*second)).unwrap());
            assert!(hold.is_in_force(at(last_second)) && !hold.is_in_force(at(last_second + 1)));
            assert_eq!(hold.renewed(at(last_second + 1)), None);
        }
        assert_eq!(cordoned().released().renewed(at(1)), None);
    }

    #[test]
    fn is_made_once_for_each_sign_and_capped_from_the_first_while_that_is_in_force() {
        let next =
            |hold: &Hold, sign, second| hold.followed_by(sign, |since| since + seconds(90), at(second));
        assert_eq!(next(&cordoned(), Sign::Cordon, 40), None);
        assert_eq!(next(&cordoned(), Sign::Deletion, 10).unwrap().cap(), at(90));
        let later = next(&cordoned(), Sign::Autoscaler, 40).unwrap();
        assert_eq!((later.cap(), next(&later, Sign::Cordon, 500)), (at(130), None));
    }
}
