//! What drain reads from the cluster.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    ids::InstanceId,
    marks::Mark,
    node::{Labels, Node, Pod, Sign},
};

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

/// The cluster's EC2 Nodes. It takes them one at a time, so that they need not all be in memory.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NodeIndex {
    names: BTreeMap<InstanceId, String>,
    zones: BTreeMap<InstanceId, String>,
    /// Those that would serve if none were leaving, and those of them that are leaving.
    serving: BTreeSet<InstanceId>,
    excluded: BTreeSet<InstanceId>,
    /// Those whose label of ours has outlived its sign.
    stale: BTreeMap<InstanceId, String>,
}

impl NodeIndex {
    pub fn add(&mut self, node: Node) {
        // A kubelet that came back under another name leaves its old Node behind.
        let Some(instance) = node.instance.clone().filter(|it| node.ready || !self.names.contains_key(it))
        else {
            return;
        };
        let ours = node.marks().filter(|it| it.marks.contains(&Mark::Exclude)).map(|it| it.why);
        let is_leaving = Sign::on(&node).is_some() || node.is_taken_out();
        let is_stale = !is_leaving
            && ours.is_some_and(|it| it.follows_another() && !it.sign().is_some_and(Sign::is_final));
        // Some Nodes are labelled for good, and never serve.
        if node.ready && (!node.has(Mark::Exclude) || ours.is_some() || is_leaving) {
            self.serving.insert(instance.clone());
            self.excluded.extend(
                (!is_stale && (node.has(Mark::Exclude) || node.is_taken_out())).then(|| instance.clone()),
            );
        }
        self.stale.extend(is_stale.then(|| (instance.clone(), node.name.clone())));
        self.zones.extend(node.labels.get(ZONE_LABEL).map(|zone| (instance.clone(), zone.clone())));
        self.names.insert(instance, node.name);
    }

    pub fn name(&self, instance: &InstanceId) -> Option<&str> {
        self.names.get(instance).map(String::as_str)
    }

    pub fn into_names(self) -> BTreeMap<InstanceId, String> {
        self.names
    }

    pub(crate) fn remove(&mut self, instance: &InstanceId) {
        self.names.remove(instance);
        self.serving.remove(instance);
    }

    pub(crate) fn zone(&self, instance: &InstanceId) -> Option<&str> {
        self.zones.get(instance).map(String::as_str)
    }

    pub(crate) fn stale(&self) -> &BTreeMap<InstanceId, String> {
        &self.stale
    }

    pub(crate) fn forget_stale(&mut self, instance: &InstanceId) {
        self.stale.remove(instance);
    }

    pub(crate) fn excluded(&self) -> impl Iterator<Item = &InstanceId> {
        self.excluded.iter()
    }

    /// How many Nodes would be excluded with this one, of how many. `labelled` may not show as such yet.
    pub(crate) fn census<'a>(
        &'a self,
        with: &InstanceId,
        labelled: impl Iterator<Item = &'a InstanceId>,
    ) -> (usize, usize) {
        let excluded =
            BTreeSet::from_iter(labelled.chain(&self.excluded).filter(|it| self.serving.contains(it)));
        // It costs nothing to label a Node that is out already.
        (
            if excluded.contains(with) || !self.serving.contains(with) { 0 } else { excluded.len() + 1 },
            self.serving.len(),
        )
    }
}

/// A Node and its pods.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NodeView {
    pub node: Node,

    pub pods: Vec<Pod>,
    /// The volumes of the pods that stay, which will not detach.
    pub staying_volumes: BTreeSet<String>,
}

impl NodeView {
    pub fn sign(&self) -> Option<Sign> {
        Sign::on(&self.node)
    }
}

/// A Service that a load balancer can reach through a node port.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Service {
    pub namespace: String,
    /// Empty if someone else lists its endpoints.
    pub selector: Labels,
    pub node_ports: Vec<u16>,
    /// Its `externalTrafficPolicy` is `Cluster`, so every node forwards to all of its pods.
    pub forwards: bool,
}

impl Service {
    pub(crate) fn selects(&self, pod: &Pod) -> bool {
        let has = |(key, value)| pod.labels.get::<String>(key) == Some(value);
        pod.id.namespace == self.namespace && !self.selector.is_empty() && self.selector.iter().all(has)
    }
}

/// What the API server said to an eviction.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Answer {
    /// Or the pod was already gone.
    Accepted,
    Refused(Refusal),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Refusal {
    /// A PodDisruptionBudget forbids it, or the pod is under two.
    Budget,
    /// The namespace's controller will delete the pod, whatever its budget says.
    NamespaceTerminating,
    /// A clause that quotes whoever refused.
    Other(String),
}

impl Refusal {
    /// Why the pod cannot be evicted. `budgets` are those that cover it, as far as we know.
    pub(crate) fn clause(&self, budgets: &[String]) -> String {
        match (self, budgets) {
            (Self::Other(clause), _) => clause.clone(),
            (Self::NamespaceTerminating, _) => "its namespace is being deleted".into(),
            (Self::Budget, []) => "a disruption budget forbids it".into(),
            (Self::Budget, [name]) => format!("the budget {name} forbids it"),
            (Self::Budget, names) => format!("it is under more than one budget ({})", names.join(", ")),
        }
    }
}
