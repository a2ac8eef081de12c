//! The pods behind Services that departures have stopped lately. Each explains one new pod of its Service.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{
    ids::InstanceId,
    node::{Pod, PodState},
};

/// A node group's upgrade cordons every node first, and can take this long to reach the last.
const KEPT_FOR: SignedDuration = SignedDuration::from_hours(24);
/// Keeps the item small. Forgetting one can only make a departure `unproved`.
const MOST: usize = 1500;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stop {
    pub instance: InstanceId,
    /// Each as `namespace/name`, and its host ports.
    pub services: Vec<String>,
    /// It was told to stop no sooner: it was seen running then, or the gate let its eviction through.
    pub at: Timestamp,
    pub created: Timestamp,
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

    /// How many pods that the Service had at `from` have been stopped on other instances since, by `until`. `listed` are its
    /// namespace's pods now. A pod that was let go may still run, and one that was let go earlier may have stopped in that time.
    pub fn count(
        &self,
        service: &str,
        not_on: &InstanceId,
        from: Timestamp,
        until: Timestamp,
        listed: &[Pod],
    ) -> usize {
        let mut count = 0;
        for (uid, stop) in &self.0 {
            if stop.instance == *not_on || !stop.services.iter().any(|name| name == service) {
                continue;
            }
            let stopped = match listed.iter().find(|pod| pod.id.uid == *uid) {
                Some(pod) if pod.state == PodState::Live => continue,
                Some(pod) => pod.told_to_stop().unwrap_or(stop.at),
                None => stop.at,
            };
            // A pod's times have whole seconds.
            let seconds = from.as_second()..=until.as_second();
            if stop.created.as_second() < from.as_second() && seconds.contains(&stopped.as_second()) {
                count += 1;
            }
        }
        count
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        cases::{at, instance},
        node::PodId,
    };

    #[test]
    fn counts_once_each_older_pod_that_stopped_elsewhere_in_that_time_and_forgets_after_a_day() {
        let mut stops = Stops::default();
        for (uid, number, created, second) in
            [("ours", 1, 0, 10), ("it", 2, 0, 10), ("late", 2, 0, 99), ("early", 2, 0, 4), ("new", 2, 6, 10)]
        {
            let services = vec!["shop/web".into()];
            stops.add(
                uid.into(),
                Stop { instance: instance(number), services, at: at(second), created: at(created) },
            );
        }
        let count = |stops: &Stops, service, listed: &[Pod]| {
            stops.count(service, &instance(1), at(5), at(50), listed)
        };
        let twice = stops.merged(&stops, at(100));
        assert_eq!([count(&twice, "shop/web", &[]), count(&twice, "shop/api", &[])], [1, 0]);
        assert_eq!(count(&stops.merged(&stops, at(86_410)), "shop/web", &[]), 0);

        let pod = |uid: &str, state, due| Pod {
            id: PodId { uid: uid.into(), ..PodId::default() },
            state,
            due,
            ..Pod::default()
        };
        assert_eq!(count(&stops, "shop/web", &[pod("it", PodState::Live, None)]), 0);
        assert_eq!(count(&stops, "shop/web", &[pod("early", PodState::Terminating, Some(at(7)))]), 2);
    }
}
