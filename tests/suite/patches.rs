//! `doctor --patches`, as the real Kustomize applies it.

use std::fs;

use offramp_tests::{
    gate::LiveCluster,
    ip_app::{IpApp, STOP_DELAY},
    kubernetes::{Kubernetes, sample_workloads},
    sim::VPC,
    stack::{Printed, Stack},
};
use serde_json::{Value, json};

use crate::{assert_has, stack_with_cluster};

async fn write_patches(stack: &Stack, cluster: &Kubernetes, folder: &str, flags: &str) -> Printed {
    let folder = cluster.folder().join(folder);
    stack.cli(&format!("doctor --vpc {VPC} --cluster prod --patches {} {flags}", folder.display())).await
}

/// A folder `git`, whose kustomization has these Deployments and the component `git/delays`. Each sets its own grace.
fn commit(cluster: &Kubernetes, deployments: &[(&str, Value)]) {
    let git = cluster.folder().join("git");
    fs::create_dir_all(&git).unwrap();
    for (name, container) in deployments {
        let labels = json!({"app": name});
        let pod = json!({"containers": [container], "terminationGracePeriodSeconds": 2});
        let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
        let manifest =
            json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec});
        fs::write(git.join(format!("{name}.yaml")), manifest.to_string()).unwrap();
    }
    let resources = Vec::from_iter(deployments.iter().map(|(name, _)| format!("{name}.yaml")));
    let kustomization = json!({"namespace": "default", "resources": resources, "components": ["delays"]});
    fs::write(git.join("kustomization.yaml"), kustomization.to_string()).unwrap();
}

async fn apply(cluster: &Kubernetes) {
    let built = cluster.kubectl("kustomize git --output built.yaml").await;
    assert_eq!(built.code, 0, "{built:?}");
    let applied = cluster.kubectl("apply -f built.yaml").await;
    assert_eq!(applied.code, 0, "{applied:?}");
}

async fn template(cluster: &Kubernetes, name: &str) -> Value {
    let path = format!("/apis/apps/v1/namespaces/default/deployments/{name}");
    cluster.get(&path).await["spec"]["template"]["spec"].take()
}

#[tokio::test]
async fn each_workload_gets_its_delay_and_its_grace_in_git_and_keeps_them_when_doctor_runs_again() {
    let (stack, cluster) = stack_with_cluster().await;
    let nodes = [cluster.add_node().await, cluster.add_node().await];
    let (nginx, bare) = (sample_workloads::ingress_nginx(), sample_workloads::app(0));
    commit(
        &cluster,
        &[
            ("ingress-nginx-controller", nginx),
            ("backend", bare.clone()),
            ("search", bare.clone()),
            ("other", bare),
        ],
    );
    assert_eq!(write_patches(&stack, &cluster, "git/delays", "").await.code, 0);
    apply(&cluster).await;

    sample_workloads::add(&stack, &cluster, &nodes).await;
    assert_has(write_patches(&stack, &cluster, "git/delays", "").await.err, "has 3 new or changed patches");
    for _ in 0..2 {
        apply(&cluster).await;
        for (name, sleep, grace) in
            [("backend", json!(5), 35), ("search", json!(15), 45), ("other", Value::Null, 2)]
        {
            let spec = template(&cluster, name).await;
            assert_eq!(spec["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"], sleep, "{name}");
            assert_eq!(spec["terminationGracePeriodSeconds"], grace, "{name}");
        }
        let controller = template(&cluster, "ingress-nginx-controller").await["containers"][0].take();
        let arguments =
            ["/nginx-ingress-controller", "--election-id=ingress-nginx-leader", "--shutdown-grace-period=5"];
        assert_eq!(controller["args"], json!(arguments));
        assert_eq!(controller["lifecycle"], sample_workloads::ingress_nginx()["lifecycle"]);

        // Now `search` lacks nothing.
        stack.world().balancers.remove("search");
        assert_has(
            write_patches(&stack, &cluster, "git/delays", "").await.err,
            "has 2 new or changed patches",
        );
    }
}

#[tokio::test]
async fn never_overwrites_a_kustomization_that_someone_wrote() {
    let (stack, cluster) = stack_with_cluster().await;
    cluster.add_node().await;
    commit(&cluster, &[]);
    let theirs = || fs::read(cluster.folder().join("git/kustomization.yaml")).unwrap();
    let (before, printed) = (theirs(), write_patches(&stack, &cluster, "git", "").await);
    assert!(
        printed.code == 1 && printed.err.contains("name a new folder") && theirs() == before,
        "{printed:?}"
    );
}

async fn loses_requests_only_without_the_patches(live: &LiveCluster, app: IpApp<'_>) {
    let without = [app.lose_a_node().await.1, app.roll_out().await];
    commit(&live.cluster, &[("shop", json!({"name": "shop", "image": "none"}))]);
    let flags = format!("--stop-delay-seconds {STOP_DELAY} --json");
    let verdict = async || {
        write_patches(&live.stack, &live.cluster, "git/delays", &flags).await.json()["workloads"][0]["verdict"].take()
    };
    assert_eq!(verdict().await, "at_risk");
    apply(&live.cluster).await;
    app.restart().await;
    assert_eq!(verdict().await, "protected");
    let with = [app.lose_a_node().await.1, app.roll_out().await];
    println!("{without:?} without the patches, {with:?} with them");
    assert!(without.iter().all(|tally| tally.failed > 0), "{without:?}");
    assert!(with.iter().all(|tally| tally.failed == 0 && tally.sent > 50), "{with:?}");
}

#[tokio::test]
async fn a_drain_and_a_rollout_then_lose_nothing_for_ip_targets() {
    let live = LiveCluster::start(5, 0).await;
    live.cluster.start_controller_manager();
    loses_requests_only_without_the_patches(&live, IpApp::deploy(&live).await).await;
}

#[tokio::test]
async fn a_drain_and_a_rollout_then_lose_nothing_behind_a_cluster_service() {
    let live = LiveCluster::start(5, 0).await;
    live.cluster.start_controller_manager();
    loses_requests_only_without_the_patches(&live, IpApp::behind_a_cluster_service(&live).await).await;
}
