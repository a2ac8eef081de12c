//! What is known of AWS and the cluster. One read serves every departure.

mod balancers;
mod lookup;
mod nodes;
mod state;
mod tied;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

pub(super) use balancers::{Balancers, Likelihood};
use jiff::Timestamp;
pub(super) use lookup::Lookup;
pub(super) use nodes::Nodes;
pub(super) use state::BalancerState;

pub(super) use tied::{Arrival, TiedPod, TiedPods};

use offramp_model::{
    drain::{DisruptionBudget, Terms},
    ec2::Instance,
    ids::InstanceId,
    node::Pod,
};

use super::rules::routes;
use crate::{
    action::{Action, Observation},
    recurring::{Recurring, Timing},
    rules::routes::Services,
};

#[derive(Debug, Default)]
pub(super) struct Inventory {
    pub balancers: Balancers,
    pub nodes: Nodes,
    pub services: Lookup<Services>,
    pub budgets: Lookup<Vec<DisruptionBudget>>,
    /// Attached volumes, by Node name.
    pub attachments: Lookup<BTreeMap<String, BTreeSet<String>>>,
    /// By Auto Scaling group.
    pub terms: BTreeMap<String, Lookup<Terms>>,
    pub instances: Lookup<BTreeMap<InstanceId, Instance>>,
    /// Each departure keeps its own answer.
    pub addresses: Recurring,
    /// For instances that are no Nodes.
    pub zones: Lookup<BTreeMap<InstanceId, String>>,
    /// By namespace: they may be replacements, or on nodes that others are draining.
    pub pods: BTreeMap<String, Lookup<Vec<Pod>>>,
    /// Whether a live pod has each of the addresses that were last asked for.
    pub holders: Lookup<BTreeMap<IpAddr, bool>>,
    pub tied: TiedPods,
}

impl Inventory {
    pub(super) fn new(has_cluster: bool) -> Self {
        Self { nodes: Nodes::new(has_cluster), ..Self::default() }
    }

    pub(super) fn is_leaving(&self, node: &str) -> bool {
        self.balancers.leaving().keys().any(|it| self.nodes.name(it) == Some(node))
    }

    pub(super) fn zone(&self, instance: &InstanceId) -> Option<&str> {
        self.nodes.zone(instance).or_else(|| self.zones.answer().get(instance).map(String::as_str))
    }

    /// Takes in an answer that concerns no departure in particular.
    pub(super) fn observe(&mut self, observation: Observation, cluster: &str, timing: Timing) {
        match observation {
            Observation::Hints(result) => self.balancers.hints.take(result, timing),
            Observation::Tags(tags) => self.balancers.on_tags(tags, cluster),
            Observation::Bindings(result) => self.balancers.bindings.take(result, timing),
            Observation::Terms(group, result) => self.terms.entry(group).or_default().take(result, timing),
            Observation::Instances(result) => self.instances.merge(result, timing, |all, shown| {
                all.extend(shown.into_iter().map(|it| (it.id.clone(), it)));
            }),
            Observation::Nodes(result) => self.nodes.take(result, timing),
            Observation::Services(result) => {
                self.services.take(result.map(|it| routes::by_port(&it)), timing)
            }
            Observation::Zones(result) => self.zones.take(result, timing),
            Observation::Pods(of, result) => self.pods.entry(of).or_default().take(result, timing),
            Observation::AddressesFound(result) => self.holders.take(result, timing),
            Observation::Crossing(id, result) => {
                _ = self.balancers.get_mut(&id).map(|it| it.on_crossing(result, timing))
            }
            Observation::PodsDeregistered(id, failure) => {
                _ = self.balancers.get_mut(&id).map(|it| it.on_removal(&[], failure, timing))
            }
            Observation::Budgets(result) => self.budgets.take(result, timing),
            Observation::Attachments(result) => self.attachments.take(result, timing),
            _ => {}
        }
    }

    /// Notes that a call which the schedule chose is under way.
    pub(super) fn begin(&mut self, action: &Action, now: Timestamp) {
        match action {
            Action::ListNodes => self.nodes.begin(now),
            Action::ListServices => self.services.begin(now),
            Action::ListBudgets => self.budgets.begin(now),
            Action::ListAttachments => self.attachments.begin(now),
            Action::ReadTerms { group } => self.terms.entry(group.clone()).or_default().begin(now),
            Action::ReadInstances { .. } => self.instances.begin(now),
            Action::ReadAddresses { .. } => _ = self.addresses.start(true, now),
            Action::ListZones => self.zones.begin(now),
            Action::ListPods { namespace } => self.pods.entry(namespace.clone()).or_default().begin(now),
            Action::FindAddresses(_) => self.holders.begin(now),
            Action::Unmark { instance, .. } => self.nodes.note_unmarked(instance),
            _ => self.balancers.begin(action, now),
        }
    }
}
