//! When to read EC2 and Kubernetes. One listing serves every departure.

use jiff::{SignedDuration, Timestamp};

use super::{
    Action, Board, Step, TargetType,
    departure::{Departure, NodeState},
    steps::DEADLINE_MARGIN,
};
use crate::seconds;

/// For a Node that was not there, in case it was about to join.
const RELIST_NODES: SignedDuration = seconds(60);
const WATCH_CLOSELY: SignedDuration = seconds(1);
const WATCH_IDLY: SignedDuration = seconds(20);
/// Each look at a Node asks again for the evictions that were refused.
const RETRY_EVICTIONS: SignedDuration = seconds(5);

impl Board {
    /// The reads of EC2 and Kubernetes that departures wait for.
    pub(super) fn plan_lookups(&mut self, now: Timestamp, actions: &mut Vec<Action>) {
        let shared = &mut self.shared;
        let working = || self.departures.values().filter(|it| it.is_working());

        if shared.balancers.values().any(|watched| watched.balancer.targets == TargetType::Ip) {
            let unchecked = |it: &&Departure| match &it.addresses {
                Some((checked, _)) => it.latest_ip_sighting().is_some_and(|read| read > *checked),
                None => true,
            };
            let instances: Vec<_> =
                working().filter(unchecked).map(|it| it.record.instance.clone()).collect();
            if shared.addresses.start(!instances.is_empty(), now) {
                actions.push(Action::ReadAddresses { instances });
            }
        }
        if !self.has_cluster {
            return;
        }

        // A cluster that was deleted shows here too.
        let unknown = working().any(|it| it.node == NodeState::Unknown);
        let absent = working().any(|it| it.node == NodeState::Absent);
        if shared.nodes.start(unknown || (absent && shared.nodes.is_older_than(RELIST_NODES, now)), now) {
            actions.push(Action::ListNodes);
        }
        let detaching =
            |it: &Departure| it.record.reached(Step::Evicted) && !it.record.reached(Step::VolumesDetached);
        if shared
            .attachments
            .start(working().any(detaching) && shared.attachments.is_older_than(WATCH_CLOSELY, now), now)
        {
            actions.push(Action::ListAttachments);
        }

        for departure in self.departures.values_mut().filter(|it| it.is_working()) {
            let node = match &departure.node {
                NodeState::Named(name) => name.clone(),
                NodeState::Seen(view) => view.node.name.clone(),
                _ => continue,
            };
            if departure.inspect.start(departure.wants_inspection(now), now) {
                actions.push(Action::Inspect { instance: departure.record.instance.clone(), node });
            }
        }
    }
}

impl Departure {
    fn wants_inspection(&self, now: Timestamp) -> bool {
        let Some(view) = self.view() else { return true };
        let outdated = !self.inspect.since(self.changed_at) && self.refusals.is_empty();
        let unverified = self.latest_ip_sighting().is_some_and(|read| !self.inspect.since(read));
        let longest_grace = view.pods.iter().map(|pod| pod.grace()).max().unwrap_or_default();
        let busy = self.clear_since.is_some()
            || self.record.reached(Step::Evicting)
            || now + longest_grace + WATCH_IDLY + DEADLINE_MARGIN >= self.record.deadline;
        let gap = match busy {
            true if self.refusals.is_empty() => WATCH_CLOSELY,
            true => RETRY_EVICTIONS.min(self.margin(DEADLINE_MARGIN) / 4),
            false => WATCH_IDLY,
        };
        !self.change.busy && (outdated || unverified || self.inspect.is_older_than(gap, now))
    }
}
