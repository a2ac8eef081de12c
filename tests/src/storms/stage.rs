//! A [`Plot`]'s world: its nodes, its cluster and its apps. A storm then deploys Offramp on it, or does not.

use fastrand::Rng;
use jiff::Timestamp;
use offramp_model::seconds;

use super::{
    App, Leaver, Plot, Route,
    faults::{disturb_aws, disturb_cluster},
    traffic::requests::SLOW,
};
use crate::{
    gate::Gate,
    kubernetes::paused::{ApiServer, Budget, Pod, PreStop, ReplicaSet, Stop},
    sim::{Kind, Selects, ZONES},
    stack::Stack,
    template,
};

/// What a pod has after its preStop.
pub(super) const GRACE: u32 = 30;
/// How long ingress-nginx waits for its open connections.
const OPEN_CONNECTIONS: u32 = 20;
const ALB_LAG: i64 = 3;
const FIRST_PORT: u16 = 31_000;

pub(super) struct Stage {
    pub plot: Plot,
    pub stack: Stack,
    pub cluster: ApiServer,
    /// The instances that there are at the start.
    pub nodes: Vec<String>,
}

impl Stage {
    pub(super) fn build(plot: &Plot) -> Self {
        let stack = Stack::in_process();
        let mut nodes = Vec::new();
        for index in 0..plot.nodes {
            nodes.push(stack.world().launch_in(ZONES[index % plot.zones]));
        }
        // The setting covers the NLB's lag, and the slow requests that it lets in.
        stack.world().nlb_lag = seconds(plot.settings.settle.saturating_sub(SLOW as u32 + 1));
        let stage = Self { plot: plot.clone(), cluster: ApiServer::serve(&stack), stack, nodes };

        for (port, app) in (FIRST_PORT..).zip(&plot.apps) {
            stage.add_pods(app, port);
            stage.add_balancer(app, port);
        }
        for leaver in plot.leavers.iter().filter(|leaver| leaver.way.is_karpenters()) {
            stage.cluster.state().add_node_claim(stage.instance(leaver), None);
            stage.stack.world().instance(stage.instance(leaver)).group = None;
        }
        stage.cluster.state().asks_for_surges = plot.asks_for_surges;
        if !plot.has_room {
            stage.cluster.state().full.extend(stage.nodes.clone());
        }
        stage.cluster.start_controller();
        stage
    }

    pub(super) fn instance(&self, leaver: &Leaver) -> &str {
        &self.nodes[leaver.node]
    }

    fn add_pods(&self, app: &App, port: u16) {
        let mut template = Pod {
            grace: GRACE + app.pre_stop,
            pre_stop: app.pre_stop,
            pre_stop_kind: app.pre_stop_kind,
            readiness_gate: app.readiness_gate,
            host_port: (app.route == Route::HostPort).then_some(port),
            ..Pod::new(app.name)
        };
        if app.pre_stop_kind == PreStop::WaitShutdown {
            template.stops_in = OPEN_CONNECTIONS;
        }
        let mut set = ReplicaSet::of(template, app.on.len(), app.starts_in.into());
        if self.plot.asks_for_surges {
            set = set.deployed();
        }
        let on = Vec::from_iter(app.on.iter().map(|node| self.nodes[*node].as_str()));
        self.cluster.add_replica_set(ReplicaSet { reuses_addresses: app.reuses_addresses, ..set }, &on);
        if let Some(keeps) = app.budget {
            self.cluster.state().budgets.push(Budget::keeping(app.name, keeps));
        }
    }

    fn add_balancer(&self, app: &App, port: u16) {
        let mut world = self.stack.world();
        let balancer = world.add_balancer(app.name, app.kind, app.delay.into()).tagged();
        balancer.warm_up = app.warm_up.into();
        balancer.alb_lag = ALB_LAG;
        balancer.balancer_cross_zone = app.crosses_zones;
        if app.route != Route::Ip {
            (balancer.selects, balancer.instance_port) = (Selects::EveryNode(port), port);
            for node in &self.nodes {
                balancer.register(node, port);
            }
        }
        drop(world);
        match app.route {
            Route::Local => self.cluster.state().add_service(app.name, port),
            Route::Cluster => self.cluster.state().add_cluster_service(app.name, port),
            Route::HostPort => {}
            Route::Ip => self.cluster.bind_pods(app.name, app.name),
        }
    }

    /// With the plot's settings. Gives the gate, if the plot has one. No event reaches drain yet.
    pub(super) fn deploy_offramp(&self) -> Option<Gate> {
        let settings = self.plot.settings;
        self.stack
            .set("NLB_SETTLE_SECONDS", settings.settle)
            .set("MAX_DRAIN_SECONDS", settings.max_drain)
            .set("LAST_TARGET_WAIT_SECONDS", settings.last_target_wait)
            .set("GATE_MAX_HOLD_SECONDS", settings.max_hold)
            .set("GATE_AUTOSCALER_HOLD_SECONDS", settings.autoscaler_hold);
        self.plot.has_gate.then(|| Gate::deploy(&self.stack, "act"))
    }

    pub(super) fn start_schedule(&self) {
        self.stack.run_schedule((self.plot.seed % 60) as f64);
    }

    /// Fails a part of the calls to AWS and to the API server, for so many seconds from now.
    pub(super) fn disturb(&self, rng: &mut Rng, length: u32) {
        let calm = self.stack.world().now + seconds(length);
        disturb_aws(&mut self.stack.world(), rng.fork(), calm);
        disturb_cluster(&self.cluster, rng.fork(), self.stack.seconds(calm));
    }

    /// When the instance was deregistered, unless it only went with the instance.
    pub(super) fn removed_from(&self, instance: &str, group: &str) -> Option<f64> {
        let at = self.stack.world().balancers.get_mut(group)?.of(instance).next()?.deregistered;
        at.filter(|at| *at > Timestamp::UNIX_EPOCH).map(|at| self.stack.seconds(at))
    }

    /// Whether a pod's stop came the lag and then a minute after that.
    pub(super) fn had_the_short_wait(&self, instance: &str, group: &str, stop: &Stop) -> bool {
        let Some(removed) = self.removed_from(instance, group) else { return false };
        let lag = match self.stack.world().balancer(group).kind {
            Kind::Nlb => self.plot.settings.settle,
            Kind::Alb | Kind::Classic => template::default_number("StopDelaySeconds"),
        };
        stop.at >= removed + f64::from(lag + 60)
    }
}

impl Drop for Stage {
    /// Whatever watches the calls may hold the world that holds it.
    fn drop(&mut self) {
        self.stack.world().heal();
        self.cluster.state().heal();
    }
}
