//! Three Deployments of one replica, each with a stop delay, on a real control plane and under live traffic.

use std::sync::{Arc, Mutex};

use futures::future::join_all;
use offramp_cli_rules::manifests;
use serde_json::{Value, json};

use crate::{
    gate::LiveCluster,
    kubernetes::{Kubernetes, controller::POD_PORT},
    sim::{Kind, Selects},
    sleep,
    traffic::{Serves, Tally, Traffic},
    until,
};

/// Each names a Deployment, its Service and its target group, and says how requests reach its pod.
pub const APPS: [&str; 3] = ["lone-ip", "lone-cluster", "lone-local"];
const STOP_DELAY: u32 = 5;
/// Longer than the stop delay, or that would bridge the gap by itself.
const STARTS_IN: u32 = 9;
const SLOW_REQUEST: f64 = 1.0;
const DELAY: i64 = 3;
const PODS: &str = "/api/v1/namespaces/default/pods";

/// Applies what `offramp manifests --surge` adds.
pub async fn install_surge(cluster: &Kubernetes) {
    std::fs::write(cluster.folder().join("surge.yaml"), manifests::surge()).expect("a file");
    let applied = cluster.kubectl("apply -f surge.yaml").await;
    assert_eq!(applied.code, 0, "{applied:?}");
}

pub async fn ask_for_surges(cluster: &Kubernetes, asks: bool) {
    let patch = json!({"metadata": {"labels": {"offramp/surge": asks.then_some("true")}}});
    cluster.send("PATCH", "/api/v1/namespaces/default", patch).await;
}

pub struct LoneApps<'a> {
    live: &'a LiveCluster,
    /// The app, instance and address of each pod that answers.
    answering: Arc<Mutex<Vec<[String; 3]>>>,
}

impl<'a> LoneApps<'a> {
    /// On the first of `nodes`, all the others of which are cordoned. It needs the controller manager.
    pub async fn deploy(live: &'a LiveCluster, nodes: &[usize]) -> Self {
        live.stack.set("STOP_DELAY_SECONDS", STOP_DELAY);
        let apps = Self { live, answering: Arc::default() };
        for node in &nodes[1..] {
            apps.cordon(*node, true).await;
        }
        let container = json!({
            "name": "app", "image": "none", "lifecycle": {"preStop": {"sleep": {"seconds": STOP_DELAY}}},
            "readinessProbe": {"tcpSocket": {"port": POD_PORT}, "initialDelaySeconds": STARTS_IN},
        });
        for (app, (policy, port)) in APPS.into_iter().zip([("", 0), ("Cluster", 30_081), ("Local", 30_082)]) {
            let mut service = json!({"ports": [{"port": 80, "targetPort": POD_PORT}]});
            {
                let mut world = live.stack.world();
                let group = world.add_balancer(app, Kind::Alb, DELAY).tagged();
                if policy.is_empty() {
                    (group.by_ip, group.selects) = (true, Selects::Pods(app.into()));
                } else {
                    nodes.iter().for_each(|node| _ = group.register(&live.nodes[*node].0, port));
                    service["ports"][0]["nodePort"] = json!(port);
                    (service["type"], service["externalTrafficPolicy"]) = (json!("NodePort"), json!(policy));
                }
            }
            live.cluster.add_service(app, service).await;
            let spec = json!({"containers": [container], "terminationGracePeriodSeconds": STOP_DELAY + 2});
            live.cluster.add_workload("deployments", app, 1, spec).await;
        }
        tokio::spawn(watch(live.cluster.clone(), live.nodes.clone(), apps.answering.clone()));
        apps.settle().await;
        apps
    }

    pub async fn cordon(&self, node: usize, cordoned: bool) {
        let patch = json!({"spec": {"unschedulable": cordoned.then_some(true)}});
        self.live.cluster.patch_node(&self.live.nodes[node].1, patch).await;
    }

    /// Gives each app's tally, from a little before the change until its pod has been replaced.
    pub async fn under_traffic<T>(&self, change: impl Future<Output = T>) -> (T, Vec<Tally>) {
        let mut traffic = Vec::new();
        for app in APPS {
            traffic
                .push(Traffic::through(&self.live.stack.sim, &[app], SLOW_REQUEST, self.serves(app)).await);
        }
        sleep(SLOW_REQUEST).await;
        let result = change.await;
        self.settle().await;
        (result, join_all(traffic.into_iter().map(Traffic::stop)).await)
    }

    pub async fn pods(&self, app: &str) -> Vec<Value> {
        self.live.cluster.list(&format!("{PODS}?labelSelector=app%3D{app}")).await
    }

    /// kube-proxy falls back on a pod that is stopping, so one answers until it has gone.
    fn serves(&self, app: &'static str) -> Serves {
        let answering = self.answering.clone();
        Arc::new(move |target| {
            let pods = answering.lock().expect("the pods");
            let leads_to = |[_, instance, address]: &[String; 3]| {
                app == APPS[1] || [instance, address].contains(&&target.into())
            };
            pods.iter().any(|pod| pod[0] == app && leads_to(pod))
        })
    }

    async fn settle(&self) {
        for app in APPS {
            until("the app has one pod, which runs", async || match &self.pods(app).await[..] {
                [pod] => {
                    pod["status"]["phase"] == "Running" && pod["metadata"]["deletionTimestamp"].is_null()
                }
                _ => false,
            })
            .await;
        }
        // For the controller to register it, and a health check to pass.
        sleep(2.0).await;
    }
}

async fn watch(cluster: Kubernetes, nodes: Vec<(String, String)>, answering: Arc<Mutex<Vec<[String; 3]>>>) {
    loop {
        let mut pods = Vec::new();
        for pod in cluster.list(PODS).await.iter().filter(|pod| pod["status"]["phase"] == "Running") {
            let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
            if let Some((instance, _)) = nodes.iter().find(|(_, name)| pod["spec"]["nodeName"] == *name) {
                pods.push([
                    text(&pod["metadata"]["labels"]["app"]),
                    instance.clone(),
                    text(&pod["status"]["podIP"]),
                ]);
            }
        }
        *answering.lock().expect("the pods") = pods;
        sleep(0.1).await;
    }
}
