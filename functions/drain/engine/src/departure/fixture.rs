//! For tests: what one step works on, with no board around it.

use offramp_model::{
    drain::{Api, Balancer, BalancerId, Health, NodeView, Notice, Target, TargetType},
    node::{Node, Pod, PodId},
    seconds,
    settings::Settings,
};

use super::{Context, Journal, Memberships, Pace, Pods, Search, Ties, WatchedNode};
use crate::{
    action::Observation,
    cases::{at, instance, record, settings},
    inventory::Inventory,
    recurring::Timing,
};

pub(crate) fn timing(second: u32) -> Timing {
    Timing { began: at(second), now: at(second), longest_pause: seconds(1) }
}

pub(crate) fn id(name: &str) -> BalancerId {
    format!("arn:group/{name}/1").into()
}

/// It has the host port 80.
pub(crate) fn pod(name: &str) -> Pod {
    let id = PodId { name: name.into(), uid: name.into(), ..PodId::default() };
    Pod { id, ready: true, host_ports: vec![80], addresses: vec![[10, 0, 0, 9].into()], ..Pod::default() }
}

/// What all departures share. Its load balancers, Services and budgets were listed at 0.
pub(crate) struct Shared {
    pub inventory: Inventory,
    pub settings: Settings,
}

impl Shared {
    /// A name that begins with `nlb` settles.
    pub(crate) fn new(groups: &[&str]) -> Self {
        let mut it = Self { inventory: Inventory::new(true), settings: settings() };
        it.list(groups, 0);
        it.observe(Observation::Services(Ok(Vec::new())), 0);
        it.observe(Observation::Budgets(Ok(Vec::new())), 0);
        it
    }

    pub(crate) fn list(&mut self, groups: &[&str], second: u32) {
        let listed = |name: &&str| Balancer {
            id: id(name),
            targets: TargetType::Instance,
            settles: name.starts_with("nlb"),
            ports: Vec::new(),
            attached: true,
            in_other_vpc: false,
        };
        self.inventory.balancers.on_listing(Api::V2, Ok(groups.iter().map(listed).collect()), timing(second));
        self.inventory.balancers.on_listing(Api::Classic, Ok(Vec::new()), timing(second));
    }

    pub(crate) fn observe(&mut self, observation: Observation, second: u32) {
        self.inventory.observe(observation, "prod", timing(second));
    }

    pub(crate) fn at(&self, second: u32) -> Context<'_> {
        Context::new(&self.inventory, &self.settings, 1, at(second))
    }

    pub(crate) fn pace(&self, second: u32) -> Pace {
        let mut pace = Pace::new(&self.settings);
        pace.begin_decision(at(second));
        pace
    }
}

/// One departure's own, taken on at 0.
pub(super) struct Own {
    pub journal: Journal,
    pub node: WatchedNode,
    pub pods: Pods,
    pub memberships: Memberships,
    pub ties: Ties,
    pub search: Search,
}

impl Own {
    pub(super) fn new(notice: Notice, shared: &Shared) -> Self {
        let (record, (node, pods, ties)) = (record(notice), Default::default());
        let search = Search::new(&record, false, false, &shared.at(0));
        let memberships = Memberships::new(&record, shared.settings.nlb_settle);
        Self { journal: Journal::new(record, 0, false, at(0)), node, pods, memberships, ties, search }
    }

    pub(super) fn view(&mut self, node: Node, pods: Vec<Pod>, second: u32) {
        let view = NodeView {
            node: Node { instance: Some(instance(1)), ready: true, ..node },
            ..NodeView::default()
        };
        self.node.on_view(Ok(Some(Box::new(view))), &self.journal, timing(second));
        self.pods.on_view(pods, true, self.journal.record(), at(second));
        self.pods.record_progress(false, &mut self.journal, at(second));
    }

    /// A read that shows its target on port 80, or none.
    pub(super) fn read(
        &mut self,
        name: &str,
        health: Option<Health>,
        covered: bool,
        shared: &Shared,
        second: u32,
    ) {
        let known = shared.inventory.balancers.get(&id(name)).unwrap();
        let targets = Vec::from_iter(health.map(|it| (Target { port: Some(80), ..Target::default() }, it)));
        self.memberships.on_read(known, &targets, covered, &mut self.journal, timing(second));
        self.search.on_read(known, false, &mut self.journal, at(second));
        self.ties.on_view(true, std::iter::empty());
        self.ties.update(&self.pods, true, &mut self.journal, &shared.at(second));
    }
}
