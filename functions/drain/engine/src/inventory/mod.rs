//! What is known of AWS and the cluster, and the queries that add to it. One answer serves every departure.

mod balancers;
mod lookup;
mod nodes;
mod queue;
mod state;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use jiff::Timestamp;
use offramp_model::{
    drain::{Addresses, DisruptionBudget, NodeIndex, Stops, Terms},
    ec2::Instance,
    ids::InstanceId,
    node::Pod,
    routes::{Bindings, Services},
    surge::Owners,
};

pub(crate) use self::{
    balancers::{Balancers, Likelihood},
    lookup::Lookup,
    nodes::Nodes,
    queue::{Claim, Queue, Standing, TakenPod},
    state::BalancerState,
};
use crate::{
    action::{Action, Failure},
    recurring::{Recurring, Timing},
};

/// Each is answered by the [`Reply`] of its name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Query {
    /// The load balancers in which earlier drains found a node.
    Hints,
    /// The pods that departures have stopped lately.
    Stops,
    /// The hook and tags of that Auto Scaling group.
    Terms(String),
    /// Whether any of the cluster's Auto Scaling groups has a `MaxSize` above 0.
    OpenGroups,
    Instances(BTreeSet<InstanceId>),
    Addresses(BTreeSet<InstanceId>),
    /// Of the VPC's instances.
    Zones,

    Nodes,
    /// The cluster's TargetGroupBindings.
    Bindings,
    Services,
    Budgets,
    Attachments,
    /// Of that namespace.
    Pods(String),
    /// Those of every namespace that have a host port.
    HostPortPods,
    /// Those that ask for a replacement to be started first.
    SurgeNamespaces,
    /// The Deployments, ReplicaSets and claims of that namespace.
    Owners(String),
    /// Which of these addresses a live pod has.
    Holders(BTreeSet<IpAddr>),
}

#[derive(Debug)]
pub enum Reply {
    /// Their fingerprints.
    Hints(Result<BTreeSet<u64>, Failure>),
    Stops(Result<Stops, Failure>),
    Terms(String, Result<Terms, Failure>),
    OpenGroups(Result<bool, Failure>),
    /// Those that EC2 shows.
    Instances(Result<Vec<Instance>, Failure>),
    Addresses(Result<BTreeMap<InstanceId, Addresses>, Failure>),
    Zones(Result<BTreeMap<InstanceId, String>, Failure>),

    /// `None`: EKS knows no such cluster.
    Nodes(Result<Option<NodeIndex>, Failure>),
    Bindings(Result<Bindings, Failure>),
    Services(Result<Services, Failure>),
    Budgets(Result<Vec<DisruptionBudget>, Failure>),
    /// Attached volumes, by Node name.
    Attachments(Result<BTreeMap<String, BTreeSet<String>>, Failure>),
    Pods(String, Result<Vec<Pod>, Failure>),
    HostPortPods(Result<Vec<Pod>, Failure>),
    SurgeNamespaces(Result<BTreeSet<String>, Failure>),
    /// `None`: we may not read them.
    Owners(String, Result<Option<Owners>, Failure>),
    Holders(Result<BTreeMap<IpAddr, bool>, Failure>),
}

impl Query {
    pub(crate) fn is_for_the_cluster(&self) -> bool {
        !matches!(
            self,
            Self::Hints
                | Self::Stops
                | Self::Terms(_)
                | Self::Instances(_)
                | Self::Addresses(_)
                | Self::Zones
        )
    }

    /// Whether one call answers both.
    pub(crate) fn goes_with(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Instances(_), Self::Instances(_))
            | (Self::Addresses(_), Self::Addresses(_))
            | (Self::Holders(_), Self::Holders(_)) => true,
            _ => self == other,
        }
    }

    /// Adds what the other asks about.
    pub(crate) fn widen(&mut self, other: &Self) {
        match (self, other) {
            (Self::Instances(all), Self::Instances(more)) | (Self::Addresses(all), Self::Addresses(more)) => {
                all.extend(more.iter().cloned());
            }
            (Self::Holders(all), Self::Holders(more)) => {
                /// Each takes a call, and the first answers of a longer lookup would be stale by its end.
                const MOST_ADDRESSES: usize = 40;
                all.extend(more);
                *all = all.iter().copied().take(MOST_ADDRESSES).collect();
            }
            _ => {}
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Inventory {
    pub balancers: Balancers,
    /// As the table has them, and those of this board.
    pub stops: Lookup<Stops>,
    pub own_stops: Stops,
    /// By Auto Scaling group.
    pub terms: BTreeMap<String, Lookup<Terms>>,
    pub instances: Lookup<BTreeMap<InstanceId, Instance>>,
    /// Each departure keeps its own answer.
    pub addresses: Recurring,
    /// For instances that are no Nodes.
    pub zones: Lookup<BTreeMap<InstanceId, String>>,

    pub nodes: Nodes,
    pub services: Lookup<Services>,
    pub budgets: Lookup<Vec<DisruptionBudget>>,
    pub attachments: Lookup<BTreeMap<String, BTreeSet<String>>>,
    /// By namespace: they may be replacements, or on nodes that others are draining.
    pub pods: BTreeMap<String, Lookup<Vec<Pod>>>,
    pub surge_namespaces: Lookup<BTreeSet<String>>,
    pub owners: BTreeMap<String, Lookup<Option<Owners>>>,
    /// For the addresses that were last asked about.
    pub holders: Lookup<BTreeMap<IpAddr, bool>>,
    pub host_port_pods: Lookup<Vec<Pod>>,
    pub queue: Queue,
    /// Whether any of the cluster's Auto Scaling groups may have an instance.
    pub open_groups: Lookup<bool>,
}

impl Inventory {
    pub(crate) fn new(has_cluster: bool) -> Self {
        Self { nodes: Nodes::new(has_cluster), ..Self::default() }
    }

    pub(crate) fn is_leaving(&self, node: &str) -> bool {
        self.leaving_instance(node).is_some()
    }

    /// The instance of that Node, if anybody is draining it.
    pub(crate) fn leaving_instance(&self, node: &str) -> Option<&InstanceId> {
        self.balancers.leaving().keys().find(|instance| self.nodes.name(instance) == Some(node))
    }

    /// Whether another process is draining `other`, and `ours` must count it as gone.
    pub(crate) fn is_ahead_elsewhere(&self, other: &InstanceId, ours: &InstanceId) -> bool {
        other != ours
            && self.queue.claim(other).is_none()
            && self.queue.yields_to(other, ours, self.balancers.leaving())
    }

    /// Whether `ours` is a drain by hand, and `other` is the function's, or has an earlier turn.
    pub(crate) fn goes_first(&self, other: &InstanceId, ours: &InstanceId) -> bool {
        let turn = |instance| self.balancers.leaving().get(instance).copied().flatten();
        turn(other) < turn(ours)
    }

    pub(crate) fn zone(&self, instance: &InstanceId) -> Option<&str> {
        self.nodes.zone(instance).or_else(|| self.zones.answer().get(instance).map(String::as_str))
    }

    pub(crate) fn recent_stops(&self, now: Timestamp) -> Stops {
        self.own_stops.merged(self.stops.answer(), now)
    }

    /// The call that answers the query. `None` if it has never been made.
    pub(crate) fn call(&self, query: &Query) -> Option<&Recurring> {
        Some(match query {
            Query::Hints => self.balancers.hints.call(),
            Query::Stops => self.stops.call(),
            Query::OpenGroups => self.open_groups.call(),
            Query::Terms(group) => self.terms.get(group)?.call(),
            Query::Instances(_) => self.instances.call(),
            Query::Addresses(_) => &self.addresses,
            Query::Zones => self.zones.call(),
            Query::Nodes => self.nodes.listing(),
            Query::Bindings => self.balancers.bindings.call(),
            Query::Services => self.services.call(),
            Query::Budgets => self.budgets.call(),
            Query::Attachments => self.attachments.call(),
            Query::Pods(namespace) => self.pods.get(namespace)?.call(),
            Query::HostPortPods => self.host_port_pods.call(),
            Query::SurgeNamespaces => self.surge_namespaces.call(),
            Query::Owners(namespace) => self.owners.get(namespace)?.call(),
            Query::Holders(_) => self.holders.call(),
        })
    }

    /// Notes that a call which the schedule chose is under way.
    pub(crate) fn start(&mut self, action: &Action) {
        match action {
            Action::Look(query) => self.start_lookup(query),
            Action::Unmark { instance, .. } => self.nodes.note_unmarked(instance),
            _ => self.balancers.start(action),
        }
    }

    fn start_lookup(&mut self, query: &Query) {
        match query {
            Query::Hints => self.balancers.hints.start(),
            Query::Stops => self.stops.start(),
            Query::OpenGroups => self.open_groups.start(),
            Query::Terms(group) => self.terms.entry(group.clone()).or_default().start(),
            Query::Instances(_) => self.instances.start(),
            Query::Addresses(_) => self.addresses.start(),
            Query::Zones => self.zones.start(),
            Query::Nodes => self.nodes.start(),
            Query::Bindings => self.balancers.bindings.start(),
            Query::Services => self.services.start(),
            Query::Budgets => self.budgets.start(),
            Query::Attachments => self.attachments.start(),
            Query::Pods(namespace) => self.pods.entry(namespace.clone()).or_default().start(),
            Query::HostPortPods => self.host_port_pods.start(),
            Query::SurgeNamespaces => self.surge_namespaces.start(),
            Query::Owners(namespace) => self.owners.entry(namespace.clone()).or_default().start(),
            Query::Holders(_) => self.holders.start(),
        }
    }

    pub(crate) fn on_reply(&mut self, reply: Reply, timing: Timing) {
        match reply {
            Reply::Hints(result) => self.balancers.hints.take(result, timing),
            Reply::OpenGroups(result) => self.open_groups.take(result, timing),
            Reply::Stops(result) => self.stops.take(result, timing),
            Reply::Terms(group, result) => self.terms.entry(group).or_default().take(result, timing),
            Reply::Instances(result) => self.instances.merge(result, timing, |all, shown| {
                all.extend(shown.into_iter().map(|instance| (instance.id.clone(), instance)));
            }),
            Reply::Addresses(result) => {
                self.addresses.finish(result, timing);
            }
            Reply::Zones(result) => self.zones.take(result, timing),
            Reply::Nodes(result) => self.nodes.take(result, timing),
            Reply::Bindings(result) => self.balancers.bindings.take(result, timing),
            Reply::Services(result) => self.services.take(result, timing),
            Reply::Budgets(result) => self.budgets.take(result, timing),
            Reply::Attachments(result) => self.attachments.take(result, timing),
            Reply::Pods(namespace, result) => self.pods.entry(namespace).or_default().take(result, timing),
            Reply::HostPortPods(result) => self.host_port_pods.take(result, timing),
            Reply::SurgeNamespaces(result) => self.surge_namespaces.take(result, timing),
            Reply::Owners(namespace, result) => {
                self.owners.entry(namespace).or_default().take(result, timing)
            }
            Reply::Holders(result) => self.holders.take(result, timing),
        }
    }
}
