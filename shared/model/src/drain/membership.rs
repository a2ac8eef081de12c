//! One instance's way out of one load balancer.
//!
//! Only a read ends a membership. The clock says when that read is worth making, and how late it must be
//! to count.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Cover, Health, Target};
use crate::seconds;

/// The first removal, and two more for a target that comes back.
const MOST_REMOVALS: u8 = 3;
/// A read this soon after our call may not show its effect yet.
const READ_LAG: SignedDuration = seconds(3);
/// AWS's default, assumed until a balancer's own has been read.
pub const USUAL_DELAY: u32 = 300;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Registered,
    Draining,
    Gone,
    /// The balancer itself was deleted.
    Deleted,
}

/// Whether the load balancer relied on the instance.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// It was draining when we first saw it, so it may have.
    #[default]
    Unknown,
    Serving,
    /// Its targets were never healthy or led to no pod, or no load balancer uses the target group.
    Idle,
}

impl Role {
    fn is_unknown(&self) -> bool {
        *self == Self::Unknown
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    /// Every target that we found registered.
    pub targets: Box<[Target]>,
    pub stage: Stage,
    /// Our call, or when we first saw it draining or gone. While it is registered, when we found it.
    pub since: Timestamp,
    /// When the latest read began.
    pub read: Timestamp,
    /// Whether `since` is our own call, and so the true start of the delay.
    pub ours: bool,
    pub settles: bool,
    pub delay: Option<u32>,
    pub removals: u8,
    /// Departing instances held every healthy target, and no other has become healthy since.
    pub last_healthy: bool,
    #[serde(default, skip_serializing_if = "Role::is_unknown")]
    pub role: Role,
    /// Its requests went elsewhere already, so the wait is only so many seconds, and the clock ends it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub short_tail: Option<u32>,
    #[serde(default, skip_serializing_if = "Cover::is_empty")]
    pub cover: Cover,
    /// In a drain by hand: the healthy targets of its first read, its own included. `--keep-healthy` takes its share of that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub healthy_at_first: Option<u16>,
    /// The version of the record that must be stored before `targets` may be deregistered.
    #[serde(skip)]
    pub stored_by: u32,
}

impl Membership {
    pub fn new(settles: bool, delay: Option<u32>, now: Timestamp) -> Self {
        Self {
            targets: Box::default(),
            stage: Stage::Registered,
            since: now,
            read: now,
            ours: false,
            settles,
            delay,
            removals: 0,
            last_healthy: false,
            role: Role::Unknown,
            short_tail: None,
            cover: Cover::default(),
            healthy_at_first: None,
            stored_by: 0,
        }
    }

    /// Takes in the instance's targets from a read that began at `read`. Says whether any is new.
    pub fn sighted(
        &mut self,
        targets: &[(Target, Health)],
        others_healthy: bool,
        read: Timestamp,
        now: Timestamp,
    ) -> bool {
        self.read = read;
        let any = |health| targets.iter().any(|(_, seen)| *seen == health);
        self.last_healthy = !others_healthy && (self.last_healthy || any(Health::Healthy));

        let registered = targets.iter().filter(|(_, health)| *health != Health::Draining);
        let new: Vec<Target> = registered
            .map(|(target, _)| target)
            .filter(|target| !self.targets.contains(target))
            .cloned()
            .collect();
        let stage = if any(Health::Healthy) || any(Health::Registered) {
            let lagging = self.stage == Stage::Draining && self.ours && read < self.since + READ_LAG;
            if lagging { Stage::Draining } else { Stage::Registered }
        } else if any(Health::Draining) {
            Stage::Draining
        } else {
            Stage::Gone
        };
        self.enter(stage, now);
        if !new.is_empty() {
            self.targets = [&self.targets[..], &new].concat().into();
        }
        !new.is_empty()
    }

    pub fn enter(&mut self, stage: Stage, now: Timestamp) {
        let goes_on = matches!(
            (self.stage, stage),
            (Stage::Draining | Stage::Gone | Stage::Deleted, Stage::Gone | Stage::Deleted)
        );
        if stage != self.stage && !goes_on {
            (self.since, self.ours) = (now, false);
        }
        self.stage = stage;
    }

    pub fn removed(&mut self, now: Timestamp) {
        (self.stage, self.since, self.ours) = (Stage::Draining, now, true);
        self.removals = self.removals.saturating_add(1);
    }

    pub fn keeps_returning(&self) -> bool {
        self.stage == Stage::Registered && self.removals >= MOST_REMOVALS
    }

    /// How long leaving takes, from the call.
    pub fn wait(&self, settle: SignedDuration) -> SignedDuration {
        let whole = seconds(self.delay.unwrap_or(USUAL_DELAY)).max(self.settle(settle));
        self.short_tail.map_or(whole, |tail| seconds(tail).min(whole))
    }

    pub fn settle(&self, settle: SignedDuration) -> SignedDuration {
        if self.settles { settle } else { SignedDuration::ZERO }
    }

    /// When it should be over. `None` while it is registered.
    pub fn due(&self, settle: SignedDuration) -> Option<Timestamp> {
        let hold = match self.stage {
            Stage::Registered => return None,
            Stage::Draining => self.wait(settle),
            // A Classic ELB may leave a draining instance out of its answers, so our own call's delay is
            // waited out in any case.
            Stage::Gone if self.ours && self.delay.is_some() => self.wait(settle),
            Stage::Gone | Stage::Deleted => self.settle(settle).min(self.wait(settle)),
        };
        Some(self.since + hold)
    }

    pub fn is_over(&self, settle: SignedDuration, now: Timestamp) -> bool {
        match (self.stage, self.due(settle)) {
            (_, Some(due)) if self.short_tail.is_some() => due <= now,
            (Stage::Gone, Some(due)) => due <= self.read || due == self.since,
            (Stage::Deleted, Some(due)) => due <= now,
            _ => false,
        }
    }

    pub fn is_by_address(&self) -> bool {
        self.targets.iter().any(|target| target.address.is_some())
    }

    pub fn times(&self) -> [Timestamp; 2] {
        [self.since, self.read]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SETTLE: SignedDuration = seconds(120);

    fn at(second: u32) -> Timestamp {
        Timestamp::UNIX_EPOCH + seconds(second)
    }

    fn removed_at_zero() -> Membership {
        let mut membership = Membership::new(false, Some(30), at(0));
        membership.removed(at(0));
        membership
    }

    #[test]
    fn a_read_that_lags_our_call_is_not_a_return() {
        let mut membership = removed_at_zero();
        let still_there = [(Target::default(), Health::Healthy)];
        membership.sighted(&still_there, true, at(1), at(1));
        assert_eq!(membership.stage, Stage::Draining);
        membership.sighted(&still_there, true, at(5), at(5));
        assert_eq!(membership.stage, Stage::Registered);
    }

    #[test]
    fn only_a_read_after_the_delay_ends_it() {
        let mut membership = removed_at_zero();
        membership.sighted(&[], true, at(10), at(10));
        assert!(!membership.is_over(SETTLE, at(99)));
        membership.sighted(&[], true, at(30), at(30));
        assert!(membership.is_over(SETTLE, at(30)));
    }
}
