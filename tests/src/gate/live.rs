//! A real control plane with the gate's real binary, whose nodes can be drained under live traffic.

use base64::{Engine, engine::general_purpose::STANDARD};
use offramp_cli_rules::manifests;
use offramp_model::{finding::Finding, settings::Mode};
use serde_json::Value;

use super::{Drainer, Gate, Party, Sequence, TOKEN};
use crate::{
    kubernetes::Kubernetes,
    sim::Kind,
    sleep,
    stack::Stack,
    traffic::{Serves, Tally, Traffic},
    until,
};

/// How long a slow request takes. Some 25 are in flight at any time, so a node all but surely has one.
/// Longer than the 5 s between Cluster Autoscaler's taint and its evictions.
const SLOW: f64 = 6.5;

/// Each node is an instance target of the target group `web`, which the cluster's controller manages.
pub struct LiveCluster {
    pub stack: Stack,
    pub cluster: Kubernetes,
    pub gate: Gate,
    /// Each instance, and its Node's name.
    pub nodes: Vec<(String, String)>,
}

impl LiveCluster {
    /// The gate is deployed, and its webhook is not installed yet. `delay` is the target group's, in seconds.
    pub async fn start(nodes: usize, delay: i64) -> Self {
        let stack = Stack::of_binaries().await;
        let cluster = Kubernetes::start(&stack).await;
        let mut this = Self { gate: Gate::deploy(&stack, "act"), nodes: Vec::new(), stack, cluster };
        this.stack.world().add_balancer("web", Kind::Alb, delay).tagged();
        for _ in 0..nodes {
            let (instance, node) = this.cluster.add_node().await;
            this.stack.world().balancer("web").register(&instance, 80);
            this.nodes.push((instance, node));
        }
        this.cluster.start_kubelets();
        this.cluster.start_controller();
        this.stack.route_events("drain");
        this
    }

    /// Runs a pod with no preStop delay on each node, behind a Service with `externalTrafficPolicy: Local`.
    pub async fn run_app(&self) -> Serves {
        self.cluster.start_controller_manager();
        self.cluster.add_replica_set("web", self.nodes.len() as u32).await;
        let serves = self.cluster.serves_locally("web");
        until("every node serves", async || self.nodes.iter().all(|(instance, _)| serves(instance))).await;
        serves
    }

    /// Applies the manifests with kubectl, and waits until the API server calls the gate.
    pub async fn install_webhook(&self) {
        let (url, authority) = self.gate.serve().await;
        self.apply_manifests(&format!("{url}{TOKEN}"), &authority).await;
        let is_called = |it: &Finding| it.detail.contains("has just called");
        until("the webhook is called", async || self.doctor(Some(Mode::Act)).await.iter().any(is_called))
            .await;
    }

    /// They are as `offramp manifests` prints them, but for the authority: a real URL's is a public one.
    pub async fn apply_manifests(&self, url: &str, authority: &str) {
        let trusting = format!("    clientConfig:\n      caBundle: {}\n", STANDARD.encode(authority));
        let printed =
            manifests::render(Some(url)).expect("a good URL").replace("    clientConfig:\n", &trusting);
        std::fs::write(self.cluster.folder().join("manifests.yaml"), printed).expect("a file");
        let applied = self.cluster.kubectl("apply -f manifests.yaml").await;
        assert_eq!(applied.code, 0, "{applied:?}");
    }

    /// What `offramp doctor` finds of the gate.
    pub async fn doctor(&self, mode: Option<Mode>) -> Vec<Finding> {
        offramp_gate::examine(&self.stack.offramp("operator"), mode).await.expect("an examination").0
    }

    pub fn drainer(&self, party: Party, node: usize) -> Drainer {
        Drainer::new(party, self.cluster.client(), &self.stack.sim, &self.nodes[node].0)
    }

    /// `kubectl drain` is the real one, and must succeed. After Cluster Autoscaler, this waits for our hook too.
    pub async fn drain(&self, party: Party, node: usize) -> Sequence {
        let (instance, name) = &self.nodes[node];
        if party != Party::Kubectl {
            let seen = self.drainer(party, node).run().await;
            if !seen.events.is_empty() {
                self.stack.departed(instance).await;
                // As the cloud controller would.
                self.cluster.send("DELETE", &format!("/api/v1/nodes/{name}"), Value::Null).await;
            }
            return seen;
        }
        let printed =
            self.cluster.kubectl(&format!("drain {name} --ignore-daemonsets --force --timeout=140s")).await;
        assert_eq!(printed.code, 0, "{printed:?}");
        let (world, retries) =
            (self.stack.world(), printed.err.lines().filter(|it| it.contains("will retry")));
        Sequence {
            refusals: retries.map(|line| (world.now, line.to_owned())).collect(),
            evicted: printed
                .out
                .lines()
                .filter_map(|it| Some(it.strip_prefix("pod/")?.strip_suffix(" evicted")?.into()))
                .collect(),
            still_serving: world.still_serving(instance),
            ..Sequence::default()
        }
    }

    /// As [`Self::drain`], with requests from a little before it until a little after. The target group's
    /// delay must be over 7 s for the slow ones to finish.
    pub async fn drain_under_traffic(&self, party: Party, node: usize, serves: &Serves) -> (Sequence, Tally) {
        let traffic = Traffic::start(&self.stack.sim, SLOW, serves.clone()).await;
        sleep(SLOW).await;
        let seen = self.drain(party, node).await;
        sleep(1.0).await;
        (seen, traffic.stop().await)
    }
}
