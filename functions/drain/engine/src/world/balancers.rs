//! Target groups, and the controller that manages some of them.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Balancer, BalancerId, Health, Sighting, Target, TargetType},
    marks::Mark,
    node::Node,
    seconds,
};

use super::cluster::Cluster;

/// From a target's registration, or its pod's readiness, until it has passed its health checks.
pub(crate) const HEALTH_CHECKS: SignedDuration = seconds(10);

#[derive(Debug, Clone, Copy)]
struct Registration {
    since: Timestamp,
    deregistered: Option<Timestamp>,
}

#[derive(Debug)]
pub(crate) struct Group {
    pub id: BalancerId,
    pub delay: u32,
    pub port: u16,
    /// It is an NLB's.
    pub settles: bool,
    pub managed: bool,
    pub crosses_zones: bool,
    /// It has the pods of that app, by their addresses.
    pub app: Option<String>,
    /// Its controller does nothing.
    pub is_neglected: bool,
    /// No target passes its health checks, whatever is behind it.
    pub fails_checks: bool,
    /// No load balancer uses it.
    pub is_detached: bool,
    /// The node that a zonal shift has moved traffic away from.
    pub shifted: Option<&'static str>,
    pub dark: u32,
    /// By the Node's name, or the pod's address.
    targets: BTreeMap<String, Registration>,
    /// Which Nodes the controller last wanted in it. It acts on changes alone.
    wanted: BTreeMap<String, bool>,
}

impl Group {
    pub(crate) fn new(name: &str, delay: u32, port: u16) -> Self {
        let (id, targets, wanted) = (format!("arn:group/{name}/1").into(), BTreeMap::new(), BTreeMap::new());
        Self {
            id,
            delay,
            port,
            settles: false,
            managed: false,
            crosses_zones: true,
            app: None,
            is_neglected: false,
            is_detached: false,
            fails_checks: false,
            shifted: None,
            dark: 0,
            targets,
            wanted,
        }
    }

    pub(crate) fn listed(&self) -> Balancer {
        let targets = if self.app.is_some() { TargetType::Ip } else { TargetType::Instance };
        Balancer {
            id: self.id.clone(),
            targets,
            settles: self.settles,
            ports: Vec::new(),
            attached: !self.is_detached,
            in_other_vpc: false,
        }
    }

    pub(crate) fn register(&mut self, node: &str, now: Timestamp) {
        if !self.has(node) {
            self.targets.insert(node.into(), Registration { since: now, deregistered: None });
        }
    }

    pub(crate) fn deregister(&mut self, node: &str, now: Timestamp) {
        self.targets.get_mut(node).map(|it| it.deregistered.get_or_insert(now));
    }

    pub(crate) fn has(&self, node: &str) -> bool {
        self.targets.get(node).is_some_and(|it| it.deregistered.is_none())
    }

    /// Whether a request can still arrive at the node.
    pub(crate) fn reaches(&self, node: &str, settle: SignedDuration, now: Timestamp) -> bool {
        let lag = seconds(self.delay).max(if self.settles { settle } else { SignedDuration::ZERO });
        self.targets.get(node).is_some_and(|it| it.deregistered.is_none_or(|at| now < at + lag))
    }

    pub(crate) fn read(&self, cluster: &Cluster, now: Timestamp) -> Vec<Sighting> {
        let sighting = |(key, it): (&String, &Registration)| {
            let address = key.parse().ok();
            let answers = match address {
                Some(address) => cluster.pod_at(address).map(|_| it.since),
                None => cluster.answers_since(key, self.port).map(|since| since.max(it.since)),
            };
            let health = match it.deregistered {
                Some(at) => (now < at + seconds(self.delay)).then_some(Health::Draining)?,
                None if self.fails_checks => Health::Registered,
                None if answers.is_some_and(|since| now >= since + HEALTH_CHECKS) => Health::Healthy,
                None => Health::Registered,
            };
            let instance = cluster.hosts.get(key).map(|it| it.instance.clone());
            let target = Target { address, port: Some(self.port), placement: None };
            Some(Sighting {
                instance,
                target,
                health,
                starting: now < it.since + HEALTH_CHECKS,
                shifted: self.shifted == Some(key.as_str()),
            })
        };
        self.targets.iter().filter_map(sighting).collect()
    }

    pub(crate) fn tick(&mut self, cluster: &Cluster, now: Timestamp) {
        let mut wanted = BTreeMap::from_iter(self.wanted.keys().map(|key| (key.clone(), false)));
        match &self.app {
            Some(app) => wanted.extend(cluster.endpoints(app).map(|address| (address.to_string(), true))),
            None => wanted.extend(
                cluster.hosts.iter().map(|(name, it)| (name.clone(), it.is_up && is_served(&it.node))),
            ),
        }
        for (key, wanted) in wanted {
            if self.managed && !self.is_neglected && self.wanted.insert(key.clone(), wanted) != Some(wanted) {
                if wanted { self.register(&key, now) } else { self.deregister(&key, now) }
            }
        }
        self.dark += u32::from(self.read(cluster, now).iter().all(|it| it.health != Health::Healthy));
    }
}

fn is_served(node: &Node) -> bool {
    let is_an_autoscalers =
        |key: &str| ["ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted"].contains(&key);
    node.ready && !node.has(Mark::Exclude) && !node.taints.iter().any(|it| is_an_autoscalers(&it.key))
}
