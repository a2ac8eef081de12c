//! A stand-in for the AWS Load Balancer Controller, and for the in-tree one that has the Classic ELBs. Both
//! clocks run it.
//!
//! Like the real one it acts only when the cluster changes, so what someone else did to a target stands until
//! then. The real one's cache can make that five minutes longer. It leaves alone a target that was never a Node
//! or a pod of the cluster.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use jiff::{SignedDuration, Timestamp};
use offramp_model::marks::EXCLUDE_LABEL;
use serde_json::Value;

use super::objects::{AUTOSCALERS_TAINT, has_taint, instance_of, is_kept_out};
use crate::sim::{Balancer, Kind, Selects, World};

pub const POD_PORT: u16 = 8080;
/// It works on so many target groups at once, and then paces itself.
const GROUPS_AT_ONCE: f64 = 20.0;
const GROUPS_A_SECOND: f64 = 4.0;
/// The real one takes 0.2 to 0.5 s.
const USUAL_LAG: f64 = 0.3;
const CHURN_GAP: SignedDuration = SignedDuration::from_secs(2);

/// What should get traffic.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Endpoints {
    nodes: BTreeSet<String>,
    classic_nodes: BTreeSet<String>,
    all_nodes: BTreeSet<String>,
    /// Addresses, by app.
    pods: BTreeMap<String, BTreeSet<String>>,
}

impl Endpoints {
    pub(super) fn add_node(&mut self, node: &Value) {
        let instance = instance_of(node).to_owned();
        if !is_kept_out(node) {
            self.nodes.insert(instance.clone());
        }
        // The in-tree controller has rules of its own.
        let is_out = !node["metadata"]["labels"][EXCLUDE_LABEL].is_null()
            || has_taint(node, AUTOSCALERS_TAINT)
            || !node["metadata"]["deletionTimestamp"].is_null();
        if !is_out {
            self.classic_nodes.insert(instance.clone());
        }
        self.all_nodes.insert(instance);
    }

    pub(super) fn add_pod(&mut self, app: &str, address: &str) {
        self.pods.entry(app.into()).or_default().insert(address.into());
    }

    fn of(&self, group: &Balancer) -> &BTreeSet<String> {
        static NONE: BTreeSet<String> = BTreeSet::new();
        match &group.selects {
            Selects::Pods(app) => self.pods.get(app).unwrap_or(&NONE),
            _ if group.kind == Kind::Classic => &self.classic_nodes,
            _ => &self.nodes,
        }
    }
}

#[derive(Debug)]
pub struct Controller {
    /// Seconds from a change in the cluster to its first call.
    pub lag: f64,
    /// The real one's `--aws-api-throttle` sets it.
    pub groups_a_second: f64,
    /// It catches up once it is back.
    pub down: bool,
    /// Target groups whose endpoints keep changing, so that what someone else does there is soon undone.
    pub churning: BTreeSet<String>,

    endpoints: Endpoints,
    /// Every instance and address that it has seen in the cluster.
    known: BTreeSet<String>,
    /// Target groups, each with the time of the change that put it here.
    queue: VecDeque<(String, Timestamp)>,
    turns: f64,
    stepped: Timestamp,
    churned: Timestamp,
}

impl Default for Controller {
    fn default() -> Self {
        Self {
            lag: USUAL_LAG,
            groups_a_second: GROUPS_A_SECOND,
            down: false,
            churning: BTreeSet::new(),
            endpoints: Endpoints::default(),
            known: BTreeSet::new(),
            queue: VecDeque::new(),
            turns: GROUPS_AT_ONCE,
            stepped: Timestamp::UNIX_EPOCH,
            churned: Timestamp::UNIX_EPOCH,
        }
    }
}

impl Controller {
    /// `since` is when the cluster came to be so.
    pub(super) fn observe(
        &mut self,
        latest: Endpoints,
        since: Timestamp,
        world: &World,
        manages: impl Fn(&Balancer) -> bool,
    ) {
        for id in latest.all_nodes.iter().chain(latest.pods.values().flatten()) {
            if !self.known.contains(id) {
                self.known.insert(id.clone());
            }
        }
        let earlier = std::mem::replace(&mut self.endpoints, latest);
        for group in world.balancers.values() {
            if earlier.of(group) != self.endpoints.of(group) && manages(group) {
                self.enqueue(&group.name, since);
            }
        }
    }

    fn enqueue(&mut self, group: &str, now: Timestamp) {
        if self.queue.iter().all(|(name, _)| name != group) {
            self.queue.push_back((group.into(), now));
        }
    }

    pub(super) fn step(&mut self, world: &mut World) {
        let now = world.now;
        let rested = now.duration_since(self.stepped).as_secs_f64();
        self.turns = GROUPS_AT_ONCE.min(self.turns + self.groups_a_second * rested);
        self.stepped = now;
        if now >= self.churned + CHURN_GAP {
            self.churned = now;
            self.churning.clone().iter().for_each(|group| self.enqueue(group, now));
        }
        let lag = SignedDuration::from_secs_f64(self.lag);
        while !self.down
            && self.turns >= 1.0
            && let Some((group, _)) = self.queue.pop_front_if(|(_, since)| now >= *since + lag)
        {
            if !self.reconcile(&group, world) {
                self.enqueue(&group, now);
            }
        }
    }

    /// When it has work to do, if the cluster does not change before. Call it after a step.
    pub(super) fn next_step(&self, world: &World) -> Option<f64> {
        if self.down {
            return None;
        }
        let next_turn = world.seconds(world.now) + (1.0 - self.turns) / self.groups_a_second;
        match self.queue.front() {
            Some((_, since)) => Some(next_turn.max(world.seconds(*since) + self.lag)),
            None if self.churning.is_empty() => None,
            None => Some(world.seconds(self.churned + CHURN_GAP)),
        }
    }

    /// Says whether it is done, which it is not if AWS throttled it.
    fn reconcile(&mut self, name: &str, world: &mut World) -> bool {
        let is_bound = |it: &&Balancer| it.by_ip == matches!(it.selects, Selects::Pods(_));
        let Some(group) = world.balancers.get(name).filter(is_bound) else { return true };
        let wanted = self.endpoints.of(group);
        let (mut surplus, mut missing) = (Vec::new(), Vec::new());
        for ((id, port), target) in &group.targets {
            match (target.deregistered, wanted.contains(id)) {
                (None, false) if self.known.contains(id) => surplus.push(id.clone()),
                (Some(_), true) => missing.push((id.clone(), *port)),
                _ => {}
            }
        }
        let port = match group.selects {
            Selects::ItsNodes => None,
            Selects::EveryNode(port) => Some(port),
            Selects::Pods(_) => Some(POD_PORT),
        };
        let is_new = |id: &&String| group.targets.keys().all(|(its, _)| its != *id);
        missing
            .extend(port.iter().flat_map(|port| wanted.iter().filter(is_new).map(|id| (id.clone(), *port))));
        missing.retain(|(id, _)| world.instances.get(id).is_none_or(|it| it.state == "running"));
        if surplus.is_empty() && missing.is_empty() {
            return true;
        }

        self.turns -= 1.0;
        let now = world.now;
        if !world.rival_call("DescribeTargetHealth")
            || !(surplus.is_empty() || world.rival_call("DeregisterTargets"))
        {
            return false;
        }
        surplus.iter().for_each(|id| world.balancer(name).deregister(id, now));
        if !(missing.is_empty() || world.rival_call("RegisterTargets")) {
            return false;
        }
        missing.iter().for_each(|(id, port)| world.balancer(name).enroll(id, *port, now));
        true
    }
}
