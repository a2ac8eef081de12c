//! What runs beside the API server: the load balancer controller, ReplicaSets with their scheduler and kubelets,
//! and the cloud controller.

use serde_json::Value;

use super::{ApiServer, Deployment, Pod, State, deployments};
use crate::{
    kubernetes::{controller::Endpoints, objects::instance_of},
    sim::{Selects, World},
    sleep,
};

/// The controller reads the cluster at most this often, which keeps a large one cheap.
const GATHERING: f64 = 0.1;
/// How often it looks at the targets of the pods whose readiness gates are shut.
const GATES_GAP: f64 = 0.5;

#[derive(Debug, Clone)]
pub struct ReplicaSet {
    pub template: Pod,
    pub replicas: usize,
    /// Seconds from a replacement's scheduling until it has an address, and answers.
    pub starts_in: f64,
    /// A replacement gets the address of a pod that has ended, if there is one.
    pub reuses_addresses: bool,
    pub deployment: Option<Deployment>,
}

impl ReplicaSet {
    pub fn of(template: Pod, replicas: usize, starts_in: f64) -> Self {
        Self { template, replicas, starts_in, reuses_addresses: false, deployment: None }
    }

    /// With a Deployment as its owner.
    pub fn deployed(mut self) -> Self {
        self.template.revision = Some(0);
        Self { deployment: Some(Deployment::default()), ..self }
    }
}

pub(super) async fn balance(server: ApiServer) {
    let mut seen = None;
    loop {
        let next_step = {
            let (mut state, mut world) = (server.state(), server.sim.world());
            let mut controller = server.lock_controller();
            if seen != Some(state.changes()) {
                seen = Some(state.changes());
                controller
                    .observe(endpoints(&state), state.changed_at(), &world, |group| state.manages(group));
            }
            controller.step(&mut world);
            let mut next_look = None;
            if !controller.down && state.pods().iter().any(is_waiting_at_gate) {
                open_readiness_gates(&mut state, &world);
                next_look = Some(state.now() + GATES_GAP);
            }
            controller.next_step(&world).into_iter().chain(next_look).reduce(f64::min)
        };
        server.next_change(next_step).await;
        let time_left = next_step.unwrap_or(f64::INFINITY) - server.state().now();
        if time_left > 0.0 {
            sleep(GATHERING.min(time_left)).await;
        }
    }
}

fn is_waiting_at_gate(pod: &Pod) -> bool {
    pod.gated && pod.ready && pod.is_live()
}

fn endpoints(state: &State) -> Endpoints {
    let mut endpoints = Endpoints::default();
    state.nodes().values().for_each(|node| endpoints.add_node(node));
    let serving =
        state.pods().iter().filter(|pod| pod.is_live() && pod.ready && state.bound_apps.contains(&pod.app));
    serving.for_each(|pod| endpoints.add_pod(&pod.app, &pod.address));
    endpoints
}

fn open_readiness_gates(state: &mut State, world: &World) {
    let is_healthy = |pod: &Pod| {
        let groups = world.balancers.values().filter(|it| it.selects == Selects::Pods(pod.app.clone()));
        groups.into_iter().all(|group| {
            group.targets.iter().any(|((id, _), it)| *id == pod.address && it.is_healthy(world.now))
        })
    };
    for index in state.matching(|pod| is_waiting_at_gate(pod) && is_healthy(pod)) {
        state.edit(index, |pod| pod.gated = false);
    }
}

pub(super) async fn run_workloads(server: ApiServer) {
    loop {
        let next_start = {
            let (mut state, mut world) = (server.state(), server.sim.world());
            remove_dead_nodes(&mut state, &world);
            let (mut starts, changes) = (Vec::new(), state.changes());
            for (place, set) in state.replica_sets.clone().into_iter().enumerate() {
                replace(&mut state, &world, place);
                let deployment = state.replica_sets[place].deployment.as_ref();
                starts.extend(deployment.and_then(|deployment| deployment.failing).map(|(_, retry)| retry));
                starts.extend(run_pods(&mut state, &mut world, &set));
            }
            // What a pod's start sets off, such as the next step of a rollout, is done at once.
            if state.changes() != changes && state.replica_sets.iter().any(|set| set.deployment.is_some()) {
                starts.push(state.now());
            }
            starts.into_iter().reduce(f64::min)
        };
        server.next_change(next_start).await;
    }
}

/// Runs the pending pods whose time has come, and gives the times of the others.
fn run_pods(state: &mut State, world: &mut World, set: &ReplicaSet) -> Vec<f64> {
    let mut later = Vec::new();
    for index in state.matching(|pod| pod.app == set.template.app && pod.pending && pod.is_live()) {
        let pod = &state.pods()[index];
        if state.now() < pod.placed + set.starts_in {
            later.push(pod.placed + set.starts_in);
            continue;
        }
        let reused = if set.reuses_addresses { free_address(state) } else { None };
        let address = world.assign_address(&pod.instance, reused);
        state.edit(index, |pod| (pod.address, pod.pending, pod.ready) = (address, false, true));
    }
    later
}

/// The latest that only pods which have ended have had.
fn free_address(state: &State) -> Option<String> {
    let is_taken =
        |address: &str| state.pods().iter().any(|pod| pod.address == address && pod.ended.is_none());
    let mut addresses = state.pods().iter().map(|pod| &pod.address);
    addresses.rfind(|address| !address.is_empty() && !is_taken(address)).cloned()
}

fn remove_dead_nodes(state: &mut State, world: &World) {
    for instance in world.instances.values().filter(|it| it.state == "terminated") {
        state.remove_node(&instance.dns_name());
        state
            .matching(|pod| pod.instance == instance.id && pod.ended.is_none())
            .into_iter()
            .for_each(|it| state.end(it));
    }
}

fn replace(state: &mut State, world: &World, place: usize) {
    let set = state.replica_sets[place].clone();
    let missing = if state.makes_no_pods {
        Vec::new()
    } else if set.deployment.is_some() {
        deployments::reconcile(state, world, place)
    } else {
        let counted = state.matching(|pod| pod.app == set.template.app && pod.is_live() && !pod.released);
        vec![set.template.clone(); set.replicas.saturating_sub(counted.len())]
    };

    // Those that were unplaced are among the missing, or else no longer wanted.
    let mut waiting = Vec::from_iter(state.unplaced.extract_if(.., |pod| pod.app == set.template.app));
    for template in missing {
        let pod = match waiting.iter().position(|pod| pod.revision == template.revision) {
            Some(position) => waiting.remove(position),
            None => made_from(&template, state),
        };
        let Some(instance) = choose_node(state, &pod, None, world) else {
            state.unplaced.push(pod);
            continue;
        };
        let (index, uid, created) = (state.pods().len(), pod.uid.clone(), pod.created);
        state.start(Pod { instance, ..pod });
        state.edit(index, |pod| (pod.uid, pod.created) = (uid, created));
    }
}

/// A new pod, with no Node yet.
pub(super) fn made_from(template: &Pod, state: &State) -> Pod {
    let named = |number| format!("{}-{number}", template.app);
    let is_taken = |name: &String| state.pods().iter().chain(&state.unplaced).any(|pod| pod.name == *name);
    let name = (state.pods().len()..).map(named).find(|name| !is_taken(name)).expect("a free name");
    let (uid, created, gated) = (format!("uid-{name}"), state.now(), template.readiness_gate);
    Pod { name, uid, created, pending: true, ready: false, gated, ..template.clone() }
}

/// The instance of the open Node that has the fewest of the pod's kind.
pub(super) fn choose_node(
    state: &State,
    template: &Pod,
    zone: Option<&str>,
    world: &World,
) -> Option<String> {
    let alike = |instance: &str| {
        state.matching(|pod| pod.app == template.app && pod.instance == instance && pod.ended.is_none()).len()
    };
    let is_open = |node: &&Value| {
        let instance = instance_of(node);
        let is_repelling = node["spec"]["unschedulable"] == true || !node["spec"]["taints"][0].is_null();
        let runs = state.has_kubelet(instance) && world.instances[instance].state == "running";
        let has_room =
            !state.full.contains(instance) && (template.host_port.is_none() || alike(instance) == 0);
        !is_repelling && runs && has_room && zone.is_none_or(|zone| zone == world.zone_of(instance))
    };
    let open = state.nodes().values().filter(is_open).map(instance_of);
    open.min_by_key(|instance| alike(instance)).map(str::to_owned)
}
