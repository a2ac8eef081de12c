//! The pods behind Services that departures have stopped lately. Each explains one new pod of its Service.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::ids::InstanceId;

/// A node group's upgrade cordons every node first, and can take this long to reach the last.
const KEPT_FOR: SignedDuration = SignedDuration::from_hours(24);
/// Keeps the item small. Forgetting one can only make a departure `unproved`.
const MOST: usize = 1500;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stop {
    pub instance: InstanceId,
    /// Each as `namespace/name`, and its host ports.
    pub services: Vec<String>,
    /// When it was told to stop, or the gate let its eviction through.
    pub at: Timestamp,
}

/// By the pod's UID.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stops(BTreeMap<String, Stop>);

impl Stops {
    pub fn has(&self, uid: &str) -> bool {
        self.0.contains_key(uid)
    }

    pub fn add(&mut self, uid: String, stop: Stop) {
        self.0.insert(uid, stop);
    }

    /// Both together, without those that are too old to matter.
    pub fn merged(&self, other: &Self, now: Timestamp) -> Self {
        let mut all = Vec::from_iter(self.0.iter().chain(&other.0));
        all.retain(|(_, stop)| now.duration_since(stop.at) < KEPT_FOR);
        all.sort_by_key(|(_, stop)| std::cmp::Reverse(stop.at));
        Self(all.into_iter().take(MOST).map(|(uid, stop)| (uid.clone(), stop.clone())).collect())
    }

    /// How many of the Service's pods were stopped in that time, on other instances.
    pub fn count(&self, service: &str, not_on: &InstanceId, from: Timestamp, until: Timestamp) -> usize {
        let counts = |stop: &&Stop| {
            stop.instance != *not_on
                && (from..=until).contains(&stop.at)
                && stop.services.iter().any(|name| name == service)
        };
        self.0.values().filter(counts).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cases::{at, instance};

    #[test]
    fn counts_each_of_another_instances_pods_once_and_forgets_after_a_day() {
        let mut stops = Stops::default();
        for (uid, number, second) in [("a", 1, 10), ("b", 2, 10), ("c", 2, 99)] {
            stops.add(
                uid.into(),
                Stop { instance: instance(number), services: vec!["shop/web".into()], at: at(second) },
            );
        }
        let count = |stops: &Stops, service| stops.count(service, &instance(1), at(0), at(50));
        let twice = stops.merged(&stops, at(100));
        assert_eq!([count(&twice, "shop/web"), count(&twice, "shop/api")], [1, 0]);
        assert_eq!(count(&stops.merged(&stops, at(86_410)), "shop/web"), 0);
    }
}
