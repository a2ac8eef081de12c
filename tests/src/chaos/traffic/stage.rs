//! Builds a [`Plot`]'s world, with Offramp or without, and plays its parties.

use fastrand::Rng;
use futures::future::join_all;
use offramp_model::seconds;

use super::{
    plot::{App, Leaver, Plot, Route, Trouble, Way},
    requests::SLOW,
};
use crate::{
    chaos::{dice, disturb},
    gate::{Drainer, Gate, Party, ungated_client},
    kubernetes::{
        KARPENTERS_TAINT, has_taint,
        paused::{ApiServer, Budget, Pod, ReplicaSet},
    },
    sim::{Selects, ZONES},
    sleep,
    stack::Stack,
};

pub(super) const MAX_DRAIN: u32 = 600;
pub(super) const GRACE: u32 = 30;
/// The first leaver's time counts from here, so that every load balancer has been seen well.
pub(super) const START: f64 = 2.0;
const SPOT_NOTICE: f64 = 120.0;
const ALB_LAG: i64 = 3;
const SLOW_CONTROLLERS_LAG: f64 = 8.0;

pub(super) struct Stage<'a> {
    pub plot: &'a Plot,
    pub stack: Stack,
    pub cluster: ApiServer,
    /// Those that there are at the start.
    pub nodes: Vec<String>,
    /// `None` without Offramp.
    gate: Option<Gate>,
}

impl<'a> Stage<'a> {
    pub(super) fn build(plot: &'a Plot, with_offramp: bool) -> Self {
        let stack = Stack::in_process();
        let nodes =
            Vec::from_iter((0..plot.nodes).map(|index| stack.world().launch_in(ZONES[index % plot.zones])));
        let cluster = ApiServer::serve(&stack);
        // The setting is one that covers the NLB's lag, and the slow requests that it lets in.
        stack.world().nlb_lag = seconds(plot.settle.saturating_sub(SLOW as u32 + 1));
        let gate = with_offramp.then(|| {
            stack
                .set("NLB_SETTLE_SECONDS", plot.settle)
                .set("MAX_DRAIN_SECONDS", MAX_DRAIN)
                .route_events("drain");
            stack.run_schedule((plot.seed % 60) as f64);
            Gate::deploy(&stack, "act")
        });
        if !with_offramp {
            stack.world().workers().hooks.clear();
        }
        let stage = Self { plot, stack, cluster, nodes, gate };
        (30_000..).zip(&plot.apps).for_each(|(port, app)| stage.deploy(app, port));
        for leaver in plot.leavers.iter().filter(|it| matches!(it.way, Way::Expiry | Way::Drift)) {
            stage.cluster.state().add_node_claim(&stage.nodes[leaver.node], None);
            stage.stack.world().instance(&stage.nodes[leaver.node]).group = None;
        }
        stage.cluster.start_controller();
        stage
    }

    fn deploy(&self, app: &App, port: u16) {
        let template = Pod {
            grace: GRACE + app.pre_stop,
            pre_stop: app.pre_stop,
            readiness_gate: app.readiness_gate,
            host_port: (app.route == Route::HostPort).then_some(port),
            ..Pod::new(app.name)
        };
        let set = ReplicaSet::of(template, app.on.len(), app.starts_in.into());
        let on = Vec::from_iter(app.on.iter().map(|node| self.nodes[*node].as_str()));
        self.cluster.add_replica_set(ReplicaSet { reuses_addresses: app.reuses_addresses, ..set }, &on);
        self.cluster.state().budgets.extend(app.budget.map(|keeps| Budget::keeping(app.name, keeps)));
        {
            let mut world = self.stack.world();
            let group = world.add_balancer(app.name, app.kind, app.delay.into()).tagged();
            (group.warm_up, group.alb_lag, group.balancer_cross_zone) =
                (app.warm_up.into(), ALB_LAG, app.crosses_zones);
            if app.route != Route::Ip {
                (group.selects, group.instance_port) = (Selects::EveryNode(port), port);
                self.nodes.iter().for_each(|node| _ = group.register(node, port));
            }
        }
        match app.route {
            Route::Local => self.cluster.state().add_service(app.name, port),
            Route::Cluster => self.cluster.state().add_cluster_service(app.name, port),
            Route::HostPort => {}
            Route::Ip => self.cluster.bind_pods(app.name, app.name),
        }
    }

    /// Until every leaver's party is done, and the trouble is over.
    pub(super) async fn play(&self) {
        sleep(START).await;
        tokio::join!(biased; join_all(self.plot.leavers.iter().map(|it| self.leave(*it))), self.make_trouble());
    }

    async fn leave(&self, Leaver { node, way, at }: Leaver) {
        sleep(at.into()).await;
        let (instance, stack) = (&self.nodes[node], &self.stack);
        let drainer = |party| {
            let client = self.gate.as_ref().map_or_else(|| ungated_client(stack), Gate::client);
            Drainer::new(party, client, &stack.sim, instance)
        };
        let evict_for = async |limit: f64| {
            tokio::select! { biased; _ = drainer(Party::Kubectl).run() => true, () = sleep(limit) => false }
        };
        let party = async {
            match (way, self.gate.is_some()) {
                (Way::Hook, true) => _ = stack.world().scale_in(instance),
                (Way::Hook, false) => {
                    evict_for(MAX_DRAIN.into()).await;
                    stack.world().scale_in(instance);
                }
                (Way::Spot, with_offramp) => {
                    stack.world().warn_of_spot_interruption(instance);
                    tokio::join!(sleep(SPOT_NOTICE), async { with_offramp || evict_for(SPOT_NOTICE).await });
                    stack.world().terminate(instance);
                }
                (Way::ByHand, with_offramp) => {
                    if if with_offramp {
                        self.drain_by_hand(instance).await
                    } else {
                        evict_for(MAX_DRAIN.into()).await
                    } {
                        stack.world().terminate(instance);
                    }
                }
                (Way::Kubectl, _) => _ = drainer(Party::Kubectl).run().await,
                (Way::Upgrade, _) => {
                    drainer(Party::Kubectl).run().await;
                    stack.world().scale_in(instance);
                }
                (Way::Autoscaler, _) => _ = drainer(Party::Autoscaler).run().await,
                (Way::Expiry, _) => _ = drainer(Party::Karpenter).run().await,
                (Way::Drift, _) => {
                    drainer(Party::Karpenter).disrupt().await;
                    sleep(f64::from(self.plot.boots_in) + 1.0).await;
                    drainer(Party::Karpenter).run().await;
                }
            }
            while stack.world().is_held(instance) {
                sleep(1.0).await;
            }
        };
        tokio::join!(biased; party, self.replace(instance, way));
    }

    /// Says whether the command would exit with 0.
    async fn drain_by_hand(&self, instance: &str) -> bool {
        let ended = self.stack.drain_by_hand(instance).await.expect("no panic").is_ok();
        let record = self.stack.stored_record(instance);
        ended && (record["outcome"] == "clean" || record["reason"] == "traffic_at_risk")
    }

    /// Karpenter launches a replacement when it sees its taint, and the others at once.
    async fn replace(&self, instance: &str, way: Way) {
        let is_untainted = || {
            let state = self.cluster.state();
            !state.node(instance).is_null() && !has_taint(state.node(instance), KARPENTERS_TAINT)
        };
        while way == Way::Expiry && is_untainted() {
            sleep(1.0).await;
        }
        sleep(self.plot.boots_in.into()).await;
        let mut world = self.stack.world();
        let zone = world.zone_of(instance);
        let id = world.launch_in(zone);
        self.cluster.state().join(&world.instances[&id]);
    }

    async fn make_trouble(&self) {
        let (stack, mut rng) = (&self.stack, Rng::with_seed(self.plot.seed));
        match self.plot.trouble {
            None => {}
            Some(Trouble::Faults(length)) => {
                let calm = stack.world().now + seconds(length);
                disturb(&mut stack.world(), rng.fork(), calm);
                let (mut roll, calm) = (dice(rng.fork(), &["pods", "nodes"]), stack.seconds(calm));
                self.cluster
                    .state()
                    .intercept(move |state, it| roll(&it.resource).filter(|_| state.now() < calm));
                for _ in 0..length {
                    if rng.u8(..100) == 0 {
                        stack.kill_all();
                    }
                    sleep(1.0).await;
                }
            }
            Some(Trouble::SlowController(length)) => {
                let usual = std::mem::replace(&mut self.cluster.controller().lag, SLOW_CONTROLLERS_LAG);
                sleep(length.into()).await;
                self.cluster.controller().lag = usual;
            }
            Some(Trouble::ControllerDown(length)) => {
                self.cluster.controller().down = true;
                sleep(length.into()).await;
                self.cluster.controller().down = false;
            }
        }
    }
}
