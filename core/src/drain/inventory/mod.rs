//! What is known of AWS and the cluster. One read serves every departure.

mod balancers;
mod known;
mod lookup;
mod nodes;

use std::collections::{BTreeMap, BTreeSet};

pub(super) use balancers::{Balancers, Likelihood};
use jiff::Timestamp;
pub(super) use known::Known;
pub(super) use lookup::Lookup;
pub(super) use nodes::Nodes;

use super::model::{Action, DisruptionBudget, Failure, Recurring, Service, Terms, Timing};
use crate::{ec2::Instance, ids::InstanceId};

#[derive(Debug)]
pub(super) struct Inventory {
    pub balancers: Balancers,
    pub nodes: Nodes,
    pub services: Lookup<Vec<Service>>,
    pub budgets: Lookup<Vec<DisruptionBudget>>,
    /// Attached volumes, by Node name.
    pub attachments: Lookup<BTreeMap<String, BTreeSet<String>>>,
    /// By Auto Scaling group.
    pub terms: BTreeMap<String, Lookup<Terms>>,
    pub instances: Lookup<BTreeMap<InstanceId, Instance>>,
    /// Each departure keeps its own answer.
    pub addresses: Recurring,
}

impl Inventory {
    pub fn new(has_cluster: bool) -> Self {
        Self {
            balancers: Balancers::default(),
            nodes: Nodes::new(has_cluster),
            services: Lookup::default(),
            budgets: Lookup::default(),
            attachments: Lookup::default(),
            terms: BTreeMap::new(),
            instances: Lookup::default(),
            addresses: Recurring::default(),
        }
    }

    pub fn take_instances(&mut self, result: Result<Vec<Instance>, Failure>, timing: Timing) {
        self.instances
            .merge(result, timing, |all, shown| all.extend(shown.into_iter().map(|it| (it.id.clone(), it))));
    }

    /// Notes that a call which the schedule chose is under way.
    pub fn begin(&mut self, action: &Action, now: Timestamp) {
        match action {
            Action::ListNodes => self.nodes.begin(now),
            Action::ListServices => self.services.begin(now),
            Action::ListBudgets => self.budgets.begin(now),
            Action::ListAttachments => self.attachments.begin(now),
            Action::ReadTerms { group } => self.terms.entry(group.clone()).or_default().begin(now),
            Action::ReadInstances { .. } => self.instances.begin(now),
            Action::ReadAddresses { .. } => _ = self.addresses.start(true, now),
            _ => self.balancers.begin(action, now),
        }
    }
}
