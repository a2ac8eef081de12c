//! A stand-in for the API server, its kubelets and its controllers, served in this process. A real one cannot
//! follow the paused clock.
//!
//! It models the requests that we make, and complains of any other. Every time here is in seconds since the
//! simulation began, as [`Stack::seconds`] gives them.

mod controllers;
mod deployments;
mod eviction;
mod pod;
mod routes;
mod services;
mod state;
mod status;

use std::{
    convert::Infallible,
    sync::{Arc, Mutex, MutexGuard, Once, PoisonError},
    time::Duration,
};

use kube::client::Body;
use tokio::time::Instant;

use self::status::Answer;
pub use self::{
    controllers::ReplicaSet,
    deployments::Deployment,
    eviction::{Budget, BudgetStatus, Keeps, Webhook},
    pod::{How, Owner, Pod, PreStop, Stop},
    routes::Request,
    state::{Service, State},
};
use crate::{
    kubernetes::controller::{Controller, POD_PORT},
    sim::{CLUSTER, EksCluster, Fault, Selects, Sim},
    sleep,
    stack::Stack,
};

const LATENCY: f64 = 0.05;
/// The age of the first Nodes, and of a ReplicaSet's first pods.
const OLD: f64 = 3600.0;

#[derive(Clone)]
pub struct ApiServer {
    state: Arc<Mutex<State>>,
    controller: Arc<Mutex<Controller>>,
    controller_started: Arc<Once>,
    sim: Sim,
    /// When the simulation began.
    began: Instant,
}

impl ApiServer {
    /// Joins every instance, and makes this the stack's cluster.
    pub fn serve(stack: &Stack) -> Self {
        let origin = stack.world().origin;
        let began = Instant::now() - stack.world().now.duration_since(origin).unsigned_abs();
        let server = Self {
            state: Arc::new(Mutex::new(State::new(origin, stack.world().changed.clone()))),
            controller: Arc::default(),
            controller_started: Arc::new(Once::new()),
            sim: stack.sim.clone(),
            began,
        };
        let instances = Vec::from_iter(stack.world().instances.values().cloned());
        instances.iter().for_each(|instance| server.state().join_aged(instance, OLD));

        let served = server.clone();
        let service = tower::service_fn(move |sent: http::Request<Body>| {
            let server = served.clone();
            async move {
                let answer = server.answer(Request::read(sent).await).await;
                let state = server.state();
                Ok::<_, Infallible>(answer.into_response(state.timestamp(state.now())))
            }
        });
        // EKS knows the cluster, so a client that was given up does not read as a cluster that was deleted.
        stack.world().cluster = Some(EksCluster::default());
        stack.set("CLUSTER_NAME", CLUSTER).set_api_server(kube::Client::new(service, "default"));
        server
    }

    /// The cluster as it is now.
    pub fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        state.advance(self.began.elapsed().as_secs_f64());
        state
    }

    /// Waits until the cluster, an instance or a load balancer may have changed, and no longer than until `latest`.
    pub async fn next_change(&self, latest: Option<f64>) {
        let changed = self.sim.world().changed.clone();
        let notified = changed.notified();
        let (now, next_due) = {
            let state = self.state();
            (state.now(), state.next_due())
        };
        let next_termination = self.sim.world().next_termination();
        match [latest, next_due, next_termination].into_iter().flatten().reduce(f64::min) {
            Some(due) => {
                // The clock moves by whole milliseconds, and must move.
                let millis = ((due - now) * 1000.0).round().max(1.0);
                _ = tokio::time::timeout(Duration::from_millis(millis as u64), notified).await;
            }
            None => notified.await,
        }
    }

    /// Runs the pod on the instance's Node, and gives its address.
    pub fn add_pod(&self, instance: &str, pod: Pod) -> String {
        let mut world = self.sim.world();
        let address = if pod.host_network {
            world.instance(instance).address.clone()
        } else {
            world.assign_address(instance, Some(pod.address.clone()).filter(|it| !it.is_empty()))
        };
        let mut state = self.state();
        state.start(Pod { instance: instance.into(), address: address.clone(), ..pod });
        if state.now() == 0.0 {
            // It was there before the story began.
            let latest = state.pods().len() - 1;
            state.edit(latest, |pod| pod.created -= OLD);
        }
        address
    }

    /// The latest pod of this name, even if it has ended.
    pub fn pod(&self, name: &str) -> Pod {
        self.state().pods().iter().rfind(|pod| pod.name == name).expect("such a pod").clone()
    }

    /// The instances whose Nodes have the exclusion label.
    pub fn excluded(&self) -> Vec<String> {
        self.state().excluded()
    }

    /// Runs its first pods, `<app>-<index>`, on these instances. From now on the Node and the pods of an instance
    /// that is terminated are removed, too.
    pub fn add_replica_set(&self, set: ReplicaSet, instances: &[&str]) {
        for (index, instance) in instances.iter().enumerate() {
            self.add_pod(
                instance,
                Pod { name: format!("{}-{index}", set.template.app), ..set.template.clone() },
            );
        }
        let mut state = self.state();
        if state.replica_sets.is_empty() {
            tokio::spawn(controllers::run_workloads(self.clone()));
        }
        state.replica_sets.push(set);
        self.sim.world().note_change();
    }

    /// Starts the stand-in for the load balancer controller, unless it runs already.
    pub fn start_controller(&self) {
        self.controller_started.call_once(|| _ = tokio::spawn(controllers::balance(self.clone())));
    }

    /// To make it slow, or take it down.
    pub fn controller(&self) -> MutexGuard<'_, Controller> {
        self.sim.world().note_change();
        self.lock_controller()
    }

    fn lock_controller(&self) -> MutexGuard<'_, Controller> {
        self.controller.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has the controller keep the pods of `app` in an `ip` target group. Those that run now are in it already.
    pub fn bind_pods(&self, group: &str, app: &str) {
        let (mut state, mut world) = (self.state(), self.sim.world());
        let group = world.balancer(group);
        (group.by_ip, group.selects) = (true, Selects::Pods(app.into()));
        state.bind(&group.arn());
        state.bound_apps.insert(app.into());
        state.inner_services.insert(app.into());
        for index in state.matching(|pod| pod.app == app && pod.is_ready()) {
            state.edit(index, |pod| _ = group.register(&pod.address, POD_PORT));
        }
        self.start_controller();
    }

    /// The same for a Service whose endpoints keep changing, so that a live pod is soon registered again.
    pub fn start_ip_controller(&self, group: &str, app: &str) {
        self.bind_pods(group, app);
        self.controller().churning.insert(group.into());
    }

    async fn answer(&self, request: Request) -> Answer {
        sleep(LATENCY).await;
        let (entry, fault) = self.state().receive(&request);
        let answer = match fault {
            None | Some(Fault::HangAfter) => self.carry_out(&request).await,
            Some(Fault::ServerErrorAfter) => (self.carry_out(&request).await, status::unavailable()).1,
            Some(Fault::ServerError | Fault::Hang) => status::unavailable(),
            Some(Fault::Throttled) => status::load_shed(),
            Some(Fault::Denied) => status::failure(403, "Forbidden", "forbidden: no RBAC rule allows it"),
            Some(Fault::Refused(why)) => status::failure(400, "BadRequest", why),
        };
        if matches!(fault, Some(Fault::Hang | Fault::HangAfter)) {
            return std::future::pending().await;
        }
        self.state().requests[entry].code = Some(answer.code());
        answer
    }

    /// Admission comes first, as it does in the real server.
    async fn carry_out(&self, request: &Request) -> Answer {
        let webhook = routes::webhook_for(&self.state(), request);
        if let Some(webhook) = webhook {
            sleep(webhook.takes).await;
            return webhook.refusal();
        }
        routes::route(&mut self.state(), &mut self.sim.world(), request)
    }
}
