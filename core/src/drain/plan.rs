//! What a drain would do, from the same observations and rules as a real one.

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::{
    Action, Arrival, Board, Budgets, Notice, Previous, Stage, Target, Terms,
    departure::{Departure, NodeState},
    eviction::retires,
};
use crate::{ids::InstanceId, node::Pod, rate::Budget};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Plan {
    pub instance: InstanceId,
    pub node: Option<String>,
    pub balancers: Vec<PlannedBalancer>,
    pub pods: Vec<PlannedPod>,
    /// If no budget blocks, every pod takes its whole grace, and the guard its whole wait.
    pub estimated_seconds: i64,
    pub deadline_seconds: i64,
    pub warnings: Vec<String>,
    /// What could not be read. If there is any, the plan is partial.
    pub failures: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct PlannedBalancer {
    pub name: String,
    pub id: String,
    pub targets: Vec<Target>,
    pub stage: Stage,
    pub wait_seconds: i64,
    pub last_healthy: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct PlannedPod {
    pub name: String,
    /// `evict`, `evict last`, `retire` or `stay`.
    pub action: &'static str,
    pub grace_seconds: u32,
    pub blocking_budgets: Vec<String>,
}

impl Board {
    /// Seats a departure that is only looked at: see [`Self::survey`].
    pub fn suppose(&mut self, notice: Notice, terms: Terms, now: Timestamp) {
        let instance = notice.instance.clone();
        let arrival = Arrival { live: vec![notice], dead: Vec::new(), previous: Previous::None, terms };
        self.arrive(&instance, arrival, now, now);
        self.departures.values_mut().for_each(|departure| departure.supposed = true);
    }

    /// The reads that a plan still needs, each tried once. `None` when there are none left.
    pub fn survey(&mut self, budgets: Budgets, now: Timestamp) -> Option<Vec<Action>> {
        for departure in self.departures.values_mut() {
            departure.locate_node(&self.shared, self.has_cluster);
            departure.claim_addresses(&self.shared, now);
        }
        let complete = self.departures.values().all(|departure| self.has_surveyed(departure));
        let mut actions = Vec::new();
        if !complete {
            self.plan_lookups(now, &mut actions);
            self.plan_balancer_calls(budgets, now, &mut actions);
        }
        (!complete).then_some(actions)
    }

    fn has_surveyed(&self, departure: &Departure) -> bool {
        let shared = &self.shared;
        let node = match departure.node {
            NodeState::Unknown => shared.nodes.failure.is_some(),
            NodeState::Named(_) => departure.inspect.failure.is_some(),
            _ => true,
        };
        let delay_tried = |id| shared.balancers.get(id).is_none_or(|it| it.delay_read.failure.is_some());
        node && departure.has_searched(shared)
            && departure.record.balancers.iter().all(|(id, it)| it.delay.is_some() || delay_tried(id))
    }

    /// How many groups have been read, of how many.
    pub fn progress(&self) -> (usize, usize) {
        let unread = self.departures.values().map(|it| it.unread.len()).max().unwrap_or(0);
        (self.shared.balancers.len().saturating_sub(unread), self.shared.balancers.len())
    }

    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.departures.values().filter_map(Departure::view).flat_map(|view| &view.pods)
    }

    /// `budgets` names the disruption budgets that would block a pod's eviction now.
    pub fn plans(&self, budgets: impl Fn(&Pod) -> Vec<String>) -> Vec<Plan> {
        self.departures.values().map(|departure| self.plan(departure, &budgets)).collect()
    }

    fn plan(&self, departure: &Departure, budgets: &impl Fn(&Pod) -> Vec<String>) -> Plan {
        let (record, settings, shared) = (&departure.record, &self.settings, &self.shared);
        let mut balancers: Vec<_> = (record.balancers.iter())
            .map(|(id, membership)| PlannedBalancer {
                name: id.name().to_owned(),
                id: id.as_str().to_owned(),
                targets: membership.targets.to_vec(),
                stage: membership.stage,
                wait_seconds: membership.wait(settings.nlb_settle).as_secs(),
                last_healthy: membership.last_healthy,
            })
            .collect();
        balancers.sort_by(|a, b| a.name.cmp(&b.name));

        let pods = departure.view().map_or(&[][..], |view| &view.pods);
        let planned = |pod: &Pod| PlannedPod {
            name: pod.id.to_string(),
            action: match pod.is_evictable() {
                true if pod.critical => "evict last",
                true => "evict",
                false if retires(pod) => "retire",
                false => "stay",
            },
            grace_seconds: pod.grace_seconds,
            blocking_budgets: if pod.is_evictable() { budgets(pod) } else { Vec::new() },
        };
        let grace = |critical| {
            let evicted = pods.iter().filter(|pod| pod.is_evictable() && pod.critical == critical);
            evicted.map(Pod::grace).max().unwrap_or_default()
        };
        let guard = match balancers.iter().any(|it| it.last_healthy) {
            true => settings.last_target_wait,
            false => SignedDuration::ZERO,
        };
        let calls = Budget::elb(settings.api_share_percent).time_for(shared.balancers.len(), balancers.len());
        let wait = balancers.iter().map(|it| it.wait_seconds).max().unwrap_or(0);
        let estimate = calls + guard + grace(false) + grace(true);

        let errands = shared.listings.iter().chain([&shared.addresses, &shared.nodes, &departure.inspect]);
        let of_groups = shared.balancers.values().flat_map(|watched| [&watched.visit, &watched.delay_read]);
        let mut failures: Vec<_> = errands.chain(of_groups).filter_map(|it| it.failure.clone()).collect();
        failures.sort();
        failures.dedup();
        Plan {
            instance: record.instance.clone(),
            node: record.node.clone(),
            balancers,
            pods: pods.iter().map(planned).collect(),
            estimated_seconds: estimate.as_secs() + wait,
            deadline_seconds: record.span().as_secs(),
            warnings: record.warnings.iter().cloned().collect(),
            failures,
        }
    }
}
