//! Nodes and pods, with their kubelets, ReplicaSets and budgets.

use std::{collections::BTreeMap, net::IpAddr};

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{
        Addresses, DisruptionBudget, ENTRIES_LAPSE, HookAction, Ledger, NodeIndex, NodeView, Service, Spend,
        Spent,
    },
    ids::InstanceId,
    node::{Node, Pod, PodId, PodKind, PodState},
    seconds,
    selector::Requirement,
};

use super::operator::Drainer;
use crate::cases::instance;

/// From a pod's creation until it is Ready.
pub(crate) const START_UP: SignedDuration = seconds(20);
pub(crate) const JOBS_LENGTH: SignedDuration = seconds(20);
pub(crate) const ZONE: &str = "topology.kubernetes.io/zone";

#[derive(Debug)]
pub(crate) struct Host {
    pub instance: InstanceId,
    pub node: Node,

    /// The instance runs, and its Node exists.
    pub is_up: bool,
    pub ends_at: Option<Timestamp>,
    /// The lifecycle action that holds it.
    pub action: Option<HookAction>,
    /// When that was completed, and the target groups that could still reach it.
    pub released: Option<(Timestamp, Vec<String>)>,
    pub drainer: Option<Drainer>,
    /// Its NodeClaim's.
    pub deadline: Option<Timestamp>,
}

#[derive(Debug)]
pub(crate) struct Stop {
    pub at: Timestamp,
    pub in_traffic: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Cluster {
    pub hosts: BTreeMap<String, Host>,
    pub pods: Vec<Pod>,
    pub services: Vec<Service>,
    /// How many Ready pods each app keeps.
    pub budgets: BTreeMap<String, u32>,
    /// The budgets' `status.disruptedPods`.
    pub disrupted: BTreeMap<String, Timestamp>,
    /// We may not write that.
    pub denies_spending: bool,
    /// By the pod's name.
    pub stops: BTreeMap<String, Stop>,
    made: u8,
}

impl Cluster {
    pub(crate) fn new(nodes: &[&str]) -> Self {
        let mut cluster = Self::default();
        nodes.iter().for_each(|name| cluster.add_node(name));
        cluster
    }

    pub(crate) fn add_node(&mut self, name: &str) {
        let instance = instance(u32::try_from(self.hosts.len()).unwrap() + 1);
        let node =
            Node { name: name.into(), instance: Some(instance.clone()), ready: true, ..Node::default() };
        let (ends_at, action, released, drainer) = (None, None, None, None);
        let host = Host { instance, node, is_up: true, ends_at, action, released, drainer, deadline: None };
        self.hosts.insert(name.into(), host);
    }

    pub(crate) fn add_pod(&mut self, app: &str, node: &str, created: Timestamp) -> &mut Pod {
        self.made += 1;
        let mut name = format!("{app}-{node}");
        while self.stops.contains_key(&name) || self.pods.iter().any(|it| it.id.name == name) {
            name.push('+');
        }
        let pod = Pod {
            id: PodId { namespace: String::new(), uid: format!("uid-{name}"), name },
            node: Some(node.into()),
            labels: [("app".into(), app.into())].into(),
            addresses: vec![[10, 0, 1, self.made].into()],
            grace_seconds: 2,
            ready: true,
            created,
            ..Pod::default()
        };
        self.pods.push(pod);
        self.pods.last_mut().unwrap()
    }

    pub(crate) fn name_of(&self, instance: &InstanceId) -> String {
        self.hosts.values().find(|it| it.instance == *instance).unwrap().node.name.clone()
    }

    pub(crate) fn host(&mut self, node: &str) -> &mut Host {
        self.hosts.get_mut(node).unwrap()
    }

    pub(crate) fn pods_on<'a>(&'a self, node: &'a str) -> impl Iterator<Item = &'a Pod> {
        self.pods.iter().filter(move |it| it.node.as_deref() == Some(node))
    }

    pub(crate) fn addresses(&self, node: &str) -> Addresses {
        let place = self.hosts.keys().position(|it| it == node).unwrap();
        Addresses::of_own([10, 0, 0, u8::try_from(place).unwrap() + 1].into())
    }

    pub(crate) fn pod_at(&self, address: IpAddr) -> Option<&Pod> {
        self.pods.iter().rfind(|it| it.addresses.contains(&address))
    }

    pub(crate) fn endpoints<'a>(&'a self, app: &'a str) -> impl Iterator<Item = IpAddr> {
        self.pods.iter().filter(move |it| is_serving(it) && it.labels["app"] == app).map(|it| it.addresses[0])
    }

    pub(crate) fn index(&self) -> NodeIndex {
        let mut index = NodeIndex::default();
        self.hosts.values().filter(|it| it.is_up).for_each(|it| index.add(it.node.clone()));
        index
    }

    pub(crate) fn view(&self, node: &str) -> Option<Box<NodeView>> {
        let Host { node: it, .. } = self.hosts.get(node).filter(|it| it.is_up)?;
        let pods = self.pods_on(node).cloned().collect();
        Some(Box::new(NodeView { node: it.clone(), pods, ..NodeView::default() }))
    }

    /// Whether that port of the pod's node leads to it.
    pub(crate) fn leads_to(&self, port: u16, it: &Pod) -> bool {
        let selects = |service: &Service| {
            service.node_ports == [port] && !service.forwards && service.selector == it.labels
        };
        it.host_ports.contains(&port) || self.services.iter().any(selects)
    }

    /// Since when the node has answered health checks on that port.
    pub(crate) fn answers_since(&self, node: &str, port: u16) -> Option<Timestamp> {
        let is_explained = self.services.iter().any(|it| it.node_ports == [port] && !it.forwards)
            || self.pods.iter().any(|it| it.host_ports.contains(&port));
        let serving = self.pods_on(node).filter(|it| is_serving(it) && self.leads_to(port, it));
        let since =
            if is_explained { serving.map(|it| it.created + START_UP).min() } else { Some(Timestamp::MIN) };
        since.filter(|_| self.hosts[node].is_up && self.hosts[node].node.ready)
    }

    /// How many of the app's pods may be disrupted now.
    pub(crate) fn room(&self, app: &str) -> u32 {
        self.surplus(app).try_into().unwrap_or(0)
    }

    fn surplus(&self, app: &str) -> i32 {
        let counts = |pod: &&Pod| {
            is_serving(pod) && pod.labels["app"] == app && !self.disrupted.contains_key(&pod.id.name)
        };
        let healthy = self.pods.iter().filter(counts).count() as i32;
        self.budgets.get(app).map_or(i32::MAX, |keeps| healthy - *keeps as i32)
    }

    fn entries(&self, app: &str) -> BTreeMap<String, Timestamp> {
        let is_its =
            |name: &String| self.pods.iter().any(|pod| pod.id.name == *name && pod.labels["app"] == app);
        self.disrupted.clone().into_iter().filter(|(name, _)| is_its(name)).collect()
    }

    pub(crate) fn spend(&mut self, spend: &Spend, now: Timestamp) -> Spent {
        let app = &spend.budget.name;
        if self.denies_spending {
            return Spent::Denied;
        }
        if !self.budgets.contains_key(app) {
            return Spent::Gone;
        }
        let before = self.entries(app);
        let mut ledger = Ledger {
            is_current: true,
            allowed: self.room(app),
            surplus: self.surplus(app),
            disrupted: before.clone(),
        };
        let spent = ledger.spend(spend, &Vec::from_iter(self.pods_on(&spend.node).cloned()), now);
        self.disrupted.retain(|name, _| !before.contains_key(name));
        self.disrupted.extend(ledger.disrupted);
        spent
    }

    pub(crate) fn disruption_budgets(&self) -> Vec<DisruptionBudget> {
        let budget = |app: &String| DisruptionBudget {
            name: app.clone(),
            selector: vec![Requirement::new(Some("app".into()), "In".into(), vec![app.clone()])],
            allows_disruption: self.room(app) > 0,
            room: self.room(app),
            most_room: 1,
            disrupted: self.entries(app),
            ..DisruptionBudget::default()
        };
        self.budgets.keys().map(budget).collect()
    }

    /// Its ReplicaSet makes another, on the emptiest Node that takes pods.
    pub(crate) fn stop(&mut self, name: &str, stop: Stop) {
        let is_it = |it: &&mut Pod| it.id.name == name && it.state == PodState::Live;
        let Some(it) = self.pods.iter_mut().find(is_it) else { return };
        let (was, now) = (it.clone(), stop.at);
        (it.state, it.due) = (PodState::Terminating, Some(now + it.grace()));
        self.stops.insert(name.into(), stop);
        self.disrupted.remove(name);

        let open =
            self.hosts.values().filter(|it| it.is_up && !it.node.cordoned && it.node.taints.is_empty());
        let node = open.map(|it| it.node.name.clone()).min_by_key(|node| self.pods_on(node).count());
        if let Some(node) = node.filter(|_| was.kind == PodKind::Workload && !was.uncontrolled) {
            let copy = self.add_pod(&was.labels["app"], &node, now);
            (copy.ready, copy.grace_seconds) = (false, was.grace_seconds);
            (copy.host_ports, copy.stop_delays) = (was.host_ports, was.stop_delays);
        }
    }

    pub(crate) fn tick(&mut self, now: Timestamp) {
        for host in self.hosts.values_mut().filter(|it| it.ends_at.is_some_and(|at| at <= now)) {
            (host.is_up, host.action, host.drainer) = (false, None, None);
        }
        self.disrupted.retain(|_, entered| now < *entered + ENTRIES_LAPSE);
        let Self { pods, stops, hosts, .. } = self;
        pods.retain(|pod| {
            let host = &hosts[pod.node.as_ref().unwrap()];
            let has_stopped = stops.get(&pod.id.name).is_some_and(|it| now >= it.at + pod.grace());
            let has_ended = pod.runs_to_an_end && now >= pod.created + JOBS_LENGTH;
            host.is_up && !has_ended && !(has_stopped && host.node.ready && !pod.id.name.starts_with("stuck"))
        });
        let starts = |it: &&mut Pod| it.created + START_UP <= now && now < it.created + START_UP * 2;
        pods.iter_mut().filter(starts).for_each(|it| it.ready = true);
    }
}

fn is_serving(it: &Pod) -> bool {
    it.ready && it.state == PodState::Live
}
