//! For tests: what one step works on, with no board around it.

use offramp_model::{
    drain::{Api, Balancer, BalancerId, Health, NodeView, Notice, Target, TargetType},
    node::{Node, Pod, PodId},
    seconds,
    settings::Settings,
};

use super::{Context, Leaver, Origin, Throttle};
use crate::{
    cases::{at, instance, record, settings},
    inventory::{Inventory, Reply},
    recurring::Timing,
    rules::cover::{HealthyTargets, Servers},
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
pub(crate) struct Scene {
    pub inventory: Inventory,
    pub settings: Settings,
}

impl Scene {
    /// A name that begins with `nlb` settles.
    pub(crate) fn new(groups: &[&str]) -> Self {
        let mut scene = Self { inventory: Inventory::new(true), settings: settings() };
        scene.list(groups, 0);
        scene.reply(Reply::Services(Ok(Default::default())), 0);
        scene.reply(Reply::Bindings(Ok(Default::default())), 0);
        scene.reply(Reply::Budgets(Ok(Vec::new())), 0);
        scene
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

    pub(crate) fn reply(&mut self, reply: Reply, second: u32) {
        self.inventory.on_reply(reply, timing(second));
    }

    pub(crate) fn at(&self, second: u32) -> Context<'_> {
        Context::new(&self.inventory, &self.settings, 1, at(second))
    }

    pub(crate) fn throttle(&self, second: u32) -> Throttle {
        let mut throttle = Throttle::new(&self.settings);
        throttle.begin_decision(at(second));
        throttle
    }

    /// A departure that was taken on at 0.
    pub(crate) fn leaver(&self, notice: Notice) -> Leaver {
        Leaver::new(record(notice), Origin::default(), &self.at(0))
    }

    pub(crate) fn view(&self, leaver: &mut Leaver, node: Node, pods: Vec<Pod>, second: u32) {
        let node = Node { instance: Some(instance(1)), ready: true, ..node };
        let view = NodeView { node, ..NodeView::default() };
        leaver.node.on_view(Ok(Some(Box::new(view))), &leaver.journal, timing(second));
        leaver.pods.on_view(pods, true, &leaver.journal, at(second));
        leaver.pods.record_view(&mut leaver.journal, timing(second));
        leaver.journal.on_save(u32::MAX, Ok(()), timing(second));
    }

    /// A read that shows its target on port 80, or none.
    pub(crate) fn read(
        &self,
        leaver: &mut Leaver,
        name: &str,
        health: Option<Health>,
        covered: bool,
        second: u32,
    ) {
        let balancer = self.inventory.balancers.get(&id(name)).unwrap();
        let targets =
            Vec::from_iter(health.map(|health| (Target { port: Some(80), ..Target::default() }, health)));
        leaver.memberships.on_read(
            balancer,
            &targets,
            HealthyTargets { all: Servers::staying(covered.into()), ..HealthyTargets::default() },
            &mut leaver.journal,
            timing(second),
        );
        leaver.search.on_read(balancer, false, &mut leaver.journal, at(second));
        leaver.ties.on_view(true, std::iter::empty());
        leaver.ties.update(&leaver.pods, true, &mut leaver.journal, &self.at(second));
    }
}
