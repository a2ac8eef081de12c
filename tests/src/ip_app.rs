//! A Deployment whose pods are `ip` targets, or are behind a `Cluster` Service, on a real control plane and under live traffic.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use offramp_cli_rules::manifests;
use offramp_model::drain::Record;
use serde_json::{Value, json};

use crate::{
    gate::LiveCluster,
    kubernetes::{Kubernetes, controller::POD_PORT},
    sim::{Kind, OTHER_VPC, Selects},
    sleep,
    traffic::{Serves, Tally, Traffic},
    until,
};

/// The Deployment, its Service and its target group.
const NAME: &str = "shop";
/// The target group of nodes, for a `Cluster` Service.
const FRONT: &str = "front";
const NODE_PORT: u16 = 30_080;
const REPLICAS: usize = 3;
const SLOW_REQUEST: f64 = 2.0;
pub const STOP_DELAY: u32 = 8;
const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/default/deployments";
const PODS: &str = "/api/v1/namespaces/default/pods";

/// Applies what `offramp manifests --stop-delay-policy` adds for this API server's version, and labels the namespace `default`.
pub async fn install_stop_delay_policy(cluster: &Kubernetes) {
    let policy = manifests::stop_delay_policy("v1beta1");
    std::fs::write(cluster.folder().join("policy.yaml"), policy).expect("a file");
    let applied = cluster.kubectl("apply -f policy.yaml").await;
    assert_eq!(applied.code, 0, "{applied:?}");
    cluster.add_service("probe", json!({})).await;
    label_namespace(cluster, &STOP_DELAY.to_string()).await;
    let probe = json!({"metadata": {"name": "probe", "labels": {"app": "probe"}}, "spec": {"containers": [{"name": "it", "image": "none"}]}});
    until("the policy is in force", async || {
        has_delay(&cluster.create(&format!("{PODS}?dryRun=All"), probe.clone()).await)
    })
    .await;
}

pub async fn label_namespace(cluster: &Kubernetes, value: &str) {
    let patch = json!({"metadata": {"labels": {"offramp/stop-delay": value}}});
    cluster.send("PATCH", "/api/v1/namespaces/default", patch).await;
}

fn has_delay(pod: &Value) -> bool {
    !pod["spec"]["containers"][0]["lifecycle"]["preStop"].is_null()
}

pub struct IpApp<'a> {
    it: &'a LiveCluster,
    serves: Serves,
    /// Those that a request passes through.
    hops: Vec<&'static str>,
}

impl<'a> IpApp<'a> {
    /// It needs the controller manager.
    pub async fn deploy(it: &'a LiveCluster) -> Self {
        it.stack.set("STOP_DELAY_SECONDS", STOP_DELAY);
        {
            let mut world = it.stack.world();
            let group = world.add_balancer(NAME, Kind::Alb, 5).tagged();
            (group.by_ip, group.selects, group.alb_lag) = (true, Selects::Pods(NAME.into()), 1);
        }
        it.cluster.add_service(NAME, json!({"ports": [{"port": 80, "targetPort": POD_PORT}]})).await;
        it.cluster.add_workload("deployments", NAME, REPLICAS, json!({})).await;

        // A pod answers from before anyone hears of it, so only its end needs watching.
        let stopped = Arc::new(Mutex::new(BTreeSet::new()));
        let (cluster, written) = (it.cluster.clone(), stopped.clone());
        tokio::spawn(async move {
            let mut seen = BTreeSet::new();
            loop {
                let mut pods = pods(&cluster).await;
                pods.retain(|pod| pod["metadata"]["deletionTimestamp"].is_null() || has_delay(pod));
                let answering =
                    BTreeSet::from_iter(pods.iter().map(|pod| pod["status"]["podIP"].to_string()));
                seen.extend(answering.iter().cloned());
                *written.lock().expect("the addresses") = &seen - &answering;
                sleep(0.2).await;
            }
        });
        let serves = move |address: &str| {
            !stopped.lock().expect("the addresses").contains(&json!(address).to_string())
        };
        let app = Self { it, serves: Arc::new(serves), hops: vec![NAME] };
        app.settle().await;
        app
    }

    /// A request then has two hops: to a node, and from there to a pod. Each gets traffic of its own, and a loss on
    /// either counts. The stand-in for kube-proxy is a target group that follows the real EndpointSlices, in a VPC
    /// where Offramp does not look.
    pub async fn behind_a_cluster_service(live: &'a LiveCluster) -> Self {
        let mut app = Self::deploy(live).await;
        let ports = json!([{"port": 80, "targetPort": POD_PORT, "nodePort": NODE_PORT}]);
        let service = format!("/api/v1/namespaces/default/services/{NAME}");
        live.cluster.send("PATCH", &service, json!({"spec": {"type": "NodePort", "ports": ports}})).await;
        let mut world = live.stack.world();
        let kube_proxy = world.balancer(NAME);
        (kube_proxy.vpc, kube_proxy.alb_lag) = (OTHER_VPC, 0);
        let front = world.add_balancer(FRONT, Kind::Alb, 5).tagged();
        front.alb_lag = 1;
        live.nodes.iter().for_each(|(instance, _)| _ = front.register(instance, NODE_PORT));
        app.hops.push(FRONT);
        app
    }

    /// Auto Scaling takes a node that has one of its pods, and our hook drains it.
    pub async fn lose_a_node(&self) -> (Record, Tally) {
        let node = pods(&self.it.cluster).await.remove(0)["spec"]["nodeName"].take();
        let (instance, _) = self.it.nodes.iter().find(|(_, name)| node == *name).expect("its node");
        self.under_traffic(async {
            self.it.stack.world().scale_in(instance);
            self.it.stack.departed(instance).await.1
        })
        .await
    }

    pub async fn roll_out(&self) -> Tally {
        self.under_traffic(self.restart()).await.1
    }

    /// Replaces every pod, by the real Deployment controller.
    pub async fn restart(&self) {
        let cluster = &self.it.cluster;
        let old = pods(cluster).await;
        let stamp = json!({"metadata": {"annotations": {"restarted": self.it.stack.world().now}}});
        cluster.send("PATCH", &format!("{DEPLOYMENTS}/{NAME}"), json!({"spec": {"template": stamp}})).await;
        let is_old = |pod: &Value| old.iter().any(|it| it["metadata"]["uid"] == pod["metadata"]["uid"]);
        until("every old pod has gone", async || !pods(cluster).await.iter().any(is_old)).await;
        self.settle().await;
    }

    async fn under_traffic<T>(&self, change: impl Future<Output = T>) -> (T, Tally) {
        let traffic =
            Traffic::through(&self.it.stack.sim, &self.hops, SLOW_REQUEST, self.serves.clone()).await;
        sleep(SLOW_REQUEST).await;
        let result = change.await;
        self.settle().await;
        (result, traffic.stop().await)
    }

    async fn settle(&self) {
        until("its pods are the only targets", async || {
            let pods = pods(&self.it.cluster).await;
            let world = self.it.stack.world();
            let group = &world.balancers[NAME];
            let open = group.targets.iter().filter(|(_, it)| group.sends_to(it, world.nlb_lag, world.now));
            let targets = BTreeSet::from_iter(open.map(|((address, _), _)| Some(address.as_str())));
            pods.len() == REPLICAS
                && targets == pods.iter().map(|pod| pod["status"]["podIP"].as_str()).collect()
        })
        .await;
    }
}

async fn pods(cluster: &Kubernetes) -> Vec<Value> {
    cluster.list(&format!("{PODS}?labelSelector=app%3D{NAME}")).await
}
