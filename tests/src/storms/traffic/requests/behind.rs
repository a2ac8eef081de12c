//! What lies behind a target, and whether it answers.

use super::{Blame, Cause, Key, PROXY_LAG};
use crate::{
    kubernetes::paused::{Pod, Service, State},
    sim::{Balancer, Kind, Selects, World},
};

pub(super) struct Behind {
    pub instance: String,
    /// By their places in the cluster's list. `None` if the instance itself answers.
    pods: Option<Vec<usize>>,
    /// Of a request that no pod answers.
    pub cause: Cause,
    pub passes_checks: bool,
    /// The instances that answer for it if there is no pod.
    emptied_by: Vec<String>,
}

impl Behind {
    pub(super) fn of(balancer: &Balancer, (id, port): &Key, cluster: &State, world: &World) -> Self {
        let port = if balancer.kind == Kind::Classic { balancer.instance_port } else { *port };
        let mut behind = if let Selects::Pods(app) = &balancer.selects {
            // Another app's pod that has taken the address over is no use to these requests.
            let pod = cluster.pods().iter().rposition(|pod| pod.address == *id && pod.app == *app);
            let instance = pod.map_or(id, |index| &cluster.pods()[index].instance);
            Self::checked_directly(instance, Vec::from_iter(pod), Cause::TargetPod, cluster)
        } else if let Some(service) = cluster.services.iter().find(|service| service.node_port == port) {
            Self::node_port(id, service, cluster)
        } else if cluster.pods().iter().any(|pod| pod.host_port == Some(port)) {
            let listens =
                |pod: &Pod| pod.host_port == Some(port) && pod.instance == *id && pod.ended.is_none();
            Self::checked_directly(id, cluster.matching(listens), Cause::TiedPod, cluster)
        } else {
            Self::new(id, None, Cause::InstanceEnded, true)
        };
        behind.passes_checks &= runs(world, &behind.instance);
        behind
    }

    fn new(instance: &str, pods: Option<Vec<usize>>, cause: Cause, passes_checks: bool) -> Self {
        Self { instance: instance.into(), pods, cause, passes_checks, emptied_by: vec![instance.into()] }
    }

    /// The health checks go to the pod itself.
    fn checked_directly(instance: &str, pods: Vec<usize>, cause: Cause, cluster: &State) -> Self {
        let answers = pods.iter().any(|index| cluster.pods()[*index].answers(cluster.now()));
        Self::new(instance, Some(pods), cause, answers)
    }

    /// The health checks go to kube-proxy.
    fn node_port(instance: &str, service: &Service, cluster: &State) -> Self {
        let now = cluster.now();
        let is_endpoint = |pod: &Pod| pod.app == service.app && (!service.local || pod.instance == instance);
        let is_listed = |pod: &Pod| match &pod.stop {
            Some(stop) => pod.ready && now < stop.at + PROXY_LAG,
            None => pod.is_ready(),
        };
        let mut pods = cluster.matching(|pod| is_endpoint(pod) && is_listed(pod));
        let has_ready_pod = !pods.is_empty();
        // With no ready pod, kube-proxy falls back on those that are stopping and still serve.
        if !has_ready_pod {
            pods = cluster.matching(|pod| is_endpoint(pod) && pod.answers(now));
        }
        if service.local {
            return Self::new(instance, Some(pods), Cause::TiedPod, has_ready_pod);
        }
        let emptied_by = if pods.is_empty() { last_to_serve(&service.app, cluster) } else { Vec::new() };
        Self { emptied_by, ..Self::new(instance, Some(pods), Cause::ForwardedPod, true) }
    }

    /// Each gets the same share of the target's requests.
    pub(super) fn ways(&self) -> Vec<Option<usize>> {
        match &self.pods {
            Some(pods) if !pods.is_empty() => pods.iter().copied().map(Some).collect(),
            _ => vec![None],
        }
    }

    /// `None` if a new request that takes this way is answered.
    pub(super) fn failure(&self, way: Option<usize>, cluster: &State, world: &World) -> Option<Blame> {
        if !runs(world, &self.instance) {
            return Some(Blame::on(&self.instance, Cause::InstanceEnded));
        }
        match way.map(|index| &cluster.pods()[index]) {
            Some(pod) if pod.answers(cluster.now()) && runs(world, &pod.instance) => None,
            Some(pod) => Some(Blame::on(&pod.instance, self.cause)),
            None if self.pods.is_none() => None,
            None => Some(Blame { cause: self.cause, instances: self.emptied_by.clone() }),
        }
    }
}

/// Whatever is no instance of ours never ends.
pub(super) fn runs(world: &World, instance: &str) -> bool {
    world.instances.get(instance).is_none_or(|instance| instance.state == "running")
}

/// The instances of the app's pods that were the last to stop answering.
fn last_to_serve(app: &str, cluster: &State) -> Vec<String> {
    let served = Vec::from_iter(cluster.pods().iter().filter(|pod| pod.app == app && pod.ready));
    let latest = served.iter().filter_map(|pod| pod.stops_answering()).reduce(f64::max);
    let last = served.iter().filter(|pod| pod.stops_answering() == latest);
    last.map(|pod| pod.instance.clone()).collect()
}
