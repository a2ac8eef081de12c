//! A load balancer's health checks.

use std::collections::{BTreeMap, BTreeSet};

use super::Key;
use crate::{sim::Target, storms::HealthChecks};

pub(super) struct Checker {
    pace: HealthChecks,
    /// The targets whose checks disagree with their state, and when that will change it.
    changing: BTreeMap<Key, f64>,
    known: BTreeSet<Key>,
}

impl Checker {
    pub(super) fn new(pace: HealthChecks) -> Self {
        Self { pace, changing: BTreeMap::new(), known: BTreeSet::new() }
    }

    /// Takes in whether the target's checks pass now, and gives whether it is healthy.
    pub(super) fn check(
        &mut self,
        key: &Key,
        target: &Target,
        is_initial: bool,
        passes: bool,
        now: f64,
    ) -> bool {
        let is_new = self.known.insert(key.clone());
        if target.deregistered.is_some() || target.healthy == passes {
            self.changing.remove(key);
            return target.healthy;
        }
        let takes = if passes { self.pace.pass_in } else { self.pace.fail_in };
        let due = *self.changing.entry(key.clone()).or_insert(now + f64::from(takes));
        if is_new || is_initial || now >= due {
            self.changing.remove(key);
            return passes;
        }
        target.healthy
    }

    pub(super) fn turning_points(&self) -> impl Iterator<Item = f64> {
        self.changing.values().copied()
    }
}
