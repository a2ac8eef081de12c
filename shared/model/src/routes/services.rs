//! The cluster's Services, as routes pass through them.

use std::collections::{BTreeMap, HashMap};

use crate::node::{Labels, Pod};

/// Where a Service's port leads in its pods.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum TargetPort {
    Number(u16),
    Name(String),
}

impl TargetPort {
    /// `None` if the pod declares no port of that name, and so gets none of its requests.
    pub fn of(&self, pod: &Pod) -> Option<u16> {
        match self {
            Self::Number(number) => Some(*number),
            Self::Name(name) => pod.stop_delays.port_named(name),
        }
    }
}

/// An Ingress or an HTTPRoute that sends requests to one of a Service's ports.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Referrer {
    /// As in `ingress/shop`.
    pub name: String,
    pub port: TargetPort,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Service {
    pub namespace: String,
    pub name: String,
    /// Empty if someone else lists its endpoints.
    pub selector: Labels,
    pub node_ports: Vec<u16>,
    /// By node port. One that is missing could lead to any port of a pod.
    pub target_ports: BTreeMap<u16, TargetPort>,
    /// Its `externalTrafficPolicy` is `Cluster`, so every node forwards to all of its pods.
    pub forwards: bool,
    /// Its type is `LoadBalancer`.
    pub is_load_balancer: bool,
    pub named_by: Vec<Referrer>,
}

impl Service {
    /// Whether a node's port leads only to the pods on that node.
    pub fn is_local(&self) -> bool {
        !self.forwards && !self.node_ports.is_empty()
    }
    pub fn selects(&self, pod: &Pod) -> bool {
        let has = |(key, value)| pod.labels.get::<String>(key) == Some(value);
        pod.id.namespace == self.namespace && !self.selector.is_empty() && self.selector.iter().all(has)
    }
}

impl std::fmt::Display for Service {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// One listing of them, indexed. One with no selector leads to no pod that we can name, so no index has it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Services {
    all: Vec<Service>,
    by_node_port: BTreeMap<u16, usize>,
    /// By namespace, and then by the value of a label that all its pods have.
    by_label_value: HashMap<String, HashMap<String, Vec<usize>>>,
    /// We may not list Ingresses or HTTPRoutes, so any pod could have a route that we do not know.
    pub ingresses_unknown: bool,
}

impl Services {
    pub fn new(all: Vec<Service>) -> Self {
        let mut services = Self::default();
        for (index, service) in all.iter().enumerate() {
            let Some(value) = service.selector.values().next_back() else { continue };
            let in_namespace = services.by_label_value.entry(service.namespace.clone()).or_default();
            in_namespace.entry(value.clone()).or_default().push(index);
            services.by_node_port.extend(service.node_ports.iter().map(|port| (*port, index)));
        }
        Self { all, ..services }
    }

    pub fn all(&self) -> &[Service] {
        &self.all
    }

    pub fn named(&self, namespace: &str, name: &str) -> Option<&Service> {
        self.all.iter().find(|service| service.namespace == namespace && service.name == name)
    }

    pub fn on_node_port(&self, port: u16) -> Option<&Service> {
        self.by_node_port.get(&port).map(|index| &self.all[*index])
    }

    /// In the order of the listing.
    pub fn selecting(&self, pod: &Pod) -> Vec<&Service> {
        let Some(in_namespace) = self.by_label_value.get(&pod.id.namespace) else { return Vec::new() };
        let candidates = pod.labels.values().filter_map(|value| in_namespace.get(value)).flatten();
        let mut found = Vec::from_iter(candidates.copied().filter(|index| self.all[*index].selects(pod)));
        found.sort_unstable();
        found.dedup();
        found.into_iter().map(|index| &self.all[index]).collect()
    }
}
