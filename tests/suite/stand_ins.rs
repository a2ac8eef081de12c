//! The stand-ins do what the real programs were seen to do. No part of Offramp runs here.

use offramp_tests::{
    gate::{Drainer, Party, ungated_client},
    kubernetes::{
        AUTOSCALERS_TAINT, CORDONS_TAINT, KARPENTERS_TAINT, has_taint,
        paused::{ApiServer, Budget, Pod, PreStop},
    },
    sim::Kind,
    sleep,
    stack::Stack,
};
use serde_json::{Value, json};

use crate::assert_within;

struct Scene {
    stack: Stack,
    cluster: ApiServer,
    node: String,
}

impl Scene {
    fn with(pods: impl IntoIterator<Item = Pod>) -> Self {
        let stack = Stack::in_process();
        let node = stack.world().launch();
        let cluster = ApiServer::serve(&stack);
        for pod in pods {
            cluster.add_pod(&node, pod);
        }
        Self { stack, cluster, node }
    }

    fn drainer(&self, party: Party) -> Drainer {
        Drainer::new(party, ungated_client(&self.stack), &self.stack.sim, &self.node)
    }

    /// Gives the time at which the party was done.
    async fn drain(&self, party: Party) -> f64 {
        self.drainer(party).run().await;
        self.cluster.state().now()
    }

    fn stopped(&self, pod: &str) -> Option<f64> {
        self.cluster.pod(pod).stop.map(|stop| stop.at)
    }
}

#[tokio::test(start_paused = true)]
async fn karpenter_terminates_within_a_second_of_the_last_pod_and_no_sooner_than_five_after_it_began() {
    assert_within(Scene::with([Pod::new("quick")]).drain(Party::Karpenter).await, 5.0..6.0);

    let scene = Scene::with([Pod::slow("slow", 20)]);
    let done = scene.drain(Party::Karpenter).await;
    assert_within(done - scene.cluster.pod("slow").ended.unwrap(), 0.0..1.1);
}

#[tokio::test(start_paused = true)]
async fn karpenter_evicts_ordinary_pods_then_daemons_then_critical_ones_and_skips_those_that_tolerate_it() {
    let scene = Scene::with([
        Pod { critical: true, ..Pod::new("dns") },
        Pod::daemon("logs"),
        Pod::new("web"),
        Pod { tolerates_everything: true, ..Pod::new("tolerant") },
    ]);
    scene.drain(Party::Karpenter).await;
    for (first, then) in [("web", "logs"), ("logs", "dns")] {
        assert!(scene.cluster.pod(first).ended.unwrap() <= scene.stopped(then).unwrap(), "{first}, {then}");
    }
    assert_eq!(scene.stopped("tolerant"), None);
}

#[tokio::test(start_paused = true)]
async fn karpenter_leaves_a_pod_that_is_not_to_be_disrupted_until_its_time_or_the_node_claims() {
    let scene = Scene::with([Pod { do_not_disrupt: Some("true"), ..Pod::new("always") }]);
    // Its minute counts from its start, and a pod that is there from the first moment is old.
    sleep(0.01).await;
    scene.cluster.add_pod(&scene.node, Pod { do_not_disrupt: Some("1m"), ..Pod::new("for-a-while") });
    scene.cluster.state().add_node_claim(&scene.node, Some(200.0));
    scene.drain(Party::Karpenter).await;
    assert_within(scene.stopped("for-a-while").unwrap(), 60.0..62.0);
    assert_within(scene.stopped("always").unwrap(), 170.0..171.0);
}

#[tokio::test(start_paused = true)]
async fn neither_autoscaler_taints_a_node_while_a_budget_keeps_one_of_its_pods() {
    for (party, taint) in [(Party::Autoscaler, AUTOSCALERS_TAINT), (Party::Karpenter, KARPENTERS_TAINT)] {
        let scene = Scene::with([Pod::slow("web", 30)]);
        scene.cluster.state().budgets.extend([Budget::until("web", 60.0), Budget::over("elsewhere")]);
        let drainer = scene.drainer(party);
        tokio::spawn(async move {
            match party {
                Party::Karpenter => drainer.disrupt().await,
                _ => _ = drainer.run().await,
            }
        });
        let is_tainted = || has_taint(scene.cluster.state().node(&scene.node), taint);
        sleep(59.0).await;
        assert!(!is_tainted(), "{party:?}");
        sleep(12.0).await;
        assert!(is_tainted(), "{party:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_controller_takes_twenty_target_groups_at_once_and_then_four_a_second() {
    let scene = Scene::with([]);
    for index in 0..60 {
        scene
            .stack
            .world()
            .add_balancer(&format!("group-{index}"), Kind::Alb, 300)
            .tagged()
            .with(&[&scene.node]);
    }
    scene.cluster.start_controller();
    sleep(10.0).await;
    scene.drainer(Party::Autoscaler).give_sign().await;
    let draining = || {
        let world = scene.stack.world();
        world
            .balancers
            .values()
            .filter(|group| group.target(&scene.node).unwrap().deregistered.is_some())
            .count()
    };
    sleep(0.19).await;
    assert_eq!(draining(), 0);
    sleep(0.3).await;
    assert_eq!(draining(), 20);
    sleep(5.0).await;
    assert_eq!(draining(), 40);
}

#[tokio::test(start_paused = true)]
async fn a_pod_ends_when_its_program_would_and_not_when_its_grace_does() {
    for (pre_stop_kind, pre_stop, lasts) in [
        (PreStop::Sleep, 20, 22.0),
        (PreStop::ExecSleep, 20, 22.0),
        (PreStop::MissingSleep, 20, 2.0),
        (PreStop::ExecSleep, 45, 30.0),
    ] {
        let scene = Scene::with([Pod { pre_stop, pre_stop_kind, ..Pod::new("web") }]);
        scene.drain(Party::Kubectl).await;
        let lasted = scene.cluster.pod("web").ended.unwrap() - scene.stopped("web").unwrap();
        assert_within(lasted, lasts - 0.01..lasts + 0.01);
    }
}

#[tokio::test(start_paused = true)]
async fn a_cordon_brings_a_taint_that_keeps_its_time_until_the_cordon_goes() {
    let scene = Scene::with([]);
    let patch = |spec: Value| scene.cluster.state().patch_node(&scene.node, json!({"spec": spec}));
    let taints = || scene.cluster.state().node(&scene.node)["spec"]["taints"].clone();
    sleep(10.5).await;
    patch(json!({"unschedulable": true}));
    let taint = json!({"key": CORDONS_TAINT, "effect": "NoSchedule", "timeAdded": "2026-12-01T10:00:10Z"});
    assert_eq!(taints(), json!([taint]));
    sleep(10.0).await;
    patch(json!({"taints": []}));
    assert_eq!(taints(), json!([taint]));
    patch(json!({"unschedulable": null}));
    assert_eq!(taints(), Value::Null);
}
