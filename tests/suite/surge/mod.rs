//! Starting the replacement first. `live` and `policy` have a real API server, and the rest the paused clock.

mod live;
mod policy;
mod seeded;
mod starting;
mod undoing;

use std::sync::{Arc, Mutex};

use offramp_model::{drain::Record, surge::Surged};
use offramp_tests::{
    gate::{Drainer, Gate, Party},
    kubernetes::paused::{ApiServer, Deployment, Pod, ReplicaSet},
    sim::{Kind, Selects},
    sleep,
    stack::Stack,
    storms::{HealthChecks, Route, traffic::requests::Requests},
};

const PORT: u16 = 31_000;
/// The one replica that the app begins with, on the first node.
const OLD: &str = "web-0";
const STARTS_IN: f64 = 40.0;

/// Three nodes, and a Deployment `web` of one replica with a stop delay, in a namespace that asks for surges.
struct Scene {
    stack: Stack,
    cluster: ApiServer,
    gate: Gate,
    nodes: Vec<String>,
    requests: Arc<Mutex<Requests>>,
}

impl Scene {
    fn new(route: Route) -> Self {
        Self::with(route, |_| {})
    }

    fn with(route: Route, change: impl FnOnce(&mut ReplicaSet)) -> Self {
        let stack = Stack::in_process();
        let nodes = Vec::from_iter((0..3).map(|_| stack.world().launch()));
        let cluster = ApiServer::serve(&stack);
        cluster.state().asks_for_surges = true;
        let mut set = ReplicaSet::of(Pod { pre_stop: 15, ..Pod::new("web") }, 1, STARTS_IN).deployed();
        change(&mut set);
        let on = vec![nodes[0].as_str(); set.replicas];
        cluster.add_replica_set(set, &on);
        {
            let mut world = stack.world();
            let group = world.add_balancer("web", Kind::Alb, 30).tagged();
            group.warm_up = 10;
            if route != Route::Ip {
                (group.selects, group.instance_port) = (Selects::EveryNode(PORT), PORT);
                nodes.iter().for_each(|node| _ = group.register(node, PORT));
            }
        }
        match route {
            Route::Ip => cluster.bind_pods("web", "web"),
            Route::Cluster => cluster.state().add_cluster_service("web", PORT),
            Route::Local | Route::HostPort => cluster.state().add_service("web", PORT),
        }
        cluster.start_controller();
        stack.route_events("drain");
        stack.run_schedule(30.0);

        let requests = Arc::new(Mutex::new(Requests::new(HealthChecks::QUICK)));
        let (counted, seen, sim) = (requests.clone(), cluster.clone(), stack.sim.clone());
        tokio::spawn(async move {
            loop {
                let next_look = counted.lock().unwrap().look(&seen.state(), &mut sim.world());
                seen.next_change(next_look).await;
            }
        });
        Self { gate: Gate::deploy(&stack, "act"), stack, cluster, nodes, requests }
    }

    fn drainer(&self, party: Party) -> Drainer {
        Drainer::new(party, self.gate.client(), &self.stack.sim, &self.nodes[0])
    }

    fn change_deployment(&self, change: impl FnOnce(&mut Deployment)) {
        self.cluster.state().change_app("web", |set| change(set.deployment.as_mut().unwrap()));
    }

    /// Has Auto Scaling take the first node, once the load balancer has seen every target.
    async fn scale_in(&self) -> Record {
        sleep(2.0).await;
        self.stack.world().scale_in(&self.nodes[0]);
        self.stack.departed(&self.nodes[0]).await.1
    }

    /// Begins `kubectl drain`, and leaves it at its first refusal. Ends once the pod has been released.
    async fn hold(&self) {
        sleep(2.0).await;
        let kubectl = self.drainer(Party::Kubectl);
        kubectl.give_sign().await;
        assert_eq!(kubectl.evict(OLD).await.unwrap_err().0, 429);
        self.until("the pod is released", 30.0, || self.cluster.pod(OLD).released).await;
    }

    /// Gives how long it took.
    async fn until(&self, what: &str, most: f64, holds: impl Fn() -> bool) -> f64 {
        let began = self.cluster.state().now();
        while !holds() {
            assert!(
                self.cluster.state().now() < began + most,
                "gave up waiting until {what}: {:#}",
                self.record()
            );
            sleep(0.25).await;
        }
        self.cluster.state().now() - began
    }

    fn record(&self) -> serde_json::Value {
        self.stack.stored_record(&self.nodes[0])
    }

    fn patches(&self) -> usize {
        self.cluster.state().requests.iter().filter(|request| request.patches_a_pod()).count()
    }

    fn live_pods(&self) -> Vec<Pod> {
        self.cluster.state().pods().iter().filter(|pod| pod.app == "web" && pod.is_live()).cloned().collect()
    }

    fn events(&self) -> Vec<String> {
        let state = self.cluster.state();
        let reasons = state.events.iter().filter_map(|event| event["reason"].as_str());
        reasons.filter(|reason| reason.starts_with("Surge")).map(str::to_owned).collect()
    }

    /// Lets everything come to rest, and gives the requests that were lost.
    async fn rest(&self) -> f64 {
        sleep(600.0).await;
        let (state, mut requests) = (self.cluster.state(), self.requests.lock().unwrap());
        requests.look(&state, &mut self.stack.world());
        assert_eq!(self.stack.world().complaints, [""; 0]);
        assert!(!state.pods().iter().any(|pod| pod.released && pod.is_live()), "a released pod is left");
        requests.lost()
    }
}

fn surged(record: &Record) -> Vec<Surged> {
    record.surges.values().copied().collect()
}
