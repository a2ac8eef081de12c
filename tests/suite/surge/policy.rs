//! What drain may do to a pod, on a real API server with the real controllers.

use jiff::Timestamp;
use offramp_model::{
    node::Pod,
    surge::{self, Change, Changed, Never, Standing, Surroundings},
};
use offramp_shared::cluster::{Cluster, Surges, Workloads};
use offramp_tests::{
    kubernetes::{Kubernetes, merge},
    lone_apps::{ask_for_surges, install_surge},
    stack::{Stack, scheduled},
    until,
};
use serde_json::{Value, json};

use crate::{assert_has, stack_with_cluster};

async fn one_replica() -> (Stack, Kubernetes, Cluster, Pod) {
    let (stack, cluster) = stack_with_cluster().await;
    cluster.add_node().await;
    cluster.add_node().await;
    cluster.start_controller_manager();
    cluster.start_kubelets();
    cluster.add_workload("deployments", "web", 1, json!({})).await;
    let drain = stack.offramp("drain").cluster.unwrap();
    until("its pod runs", async || pods(&drain).await.iter().any(|pod| pod.ready)).await;
    let pod = pods(&drain).await.remove(0);
    (stack, cluster, drain, pod)
}

async fn pods(drain: &Cluster) -> Vec<Pod> {
    Workloads(drain).pods_of("default").await.unwrap()
}

async fn as_it_is(drain: &Cluster, pod: &Pod) -> Pod {
    pods(drain).await.into_iter().find(|other| other.id == pod.id).unwrap()
}

async fn judged(drain: &Cluster, pod: &Pod) -> Result<Change, Never> {
    let (owners, services) =
        (Surges(drain).owners("default").await.unwrap(), Workloads(drain).services().await.unwrap());
    let around = Surroundings {
        owners: owners.as_ref(),
        services: &services,
        budgets: &Workloads(drain).budgets().await.unwrap(),
    };
    surge::allowed(pod, around, Timestamp::now()).cloned().map(Change::Release)
}

/// A dry run as drain's group. Gives the refusal, or nothing.
async fn refusal(cluster: &Kubernetes, pod: &Pod, patch: Value) -> String {
    let request = http::Request::patch(format!("/api/v1/namespaces/default/pods/{}?dryRun=All", pod.id.name))
        .header("Content-Type", "application/merge-patch+json")
        .header("Impersonate-User", "drain")
        .header("Impersonate-Group", "offramp-drain")
        .body(patch.to_string().into_bytes());
    cluster
        .client()
        .request_text(request.unwrap())
        .await
        .err()
        .map(|error| error.to_string())
        .unwrap_or_default()
}

async fn install(cluster: &Kubernetes, pod: &Pod) {
    install_surge(cluster).await;
    let relabel = json!({"metadata": {"labels": {"app": "other"}}});
    until("the policy is in force", async || {
        refusal(cluster, pod, relabel.clone()).await.contains("offramp-surge")
    })
    .await;
}

#[tokio::test]
async fn drain_can_release_a_pod_and_put_it_back_and_change_nothing_else() {
    let (_stack, cluster, drain, pod) = one_replica().await;
    let change = async |change: &Change| {
        Surges(&drain).change(&as_it_is(&drain, &pod).await, change, Timestamp::now()).await.unwrap()
    };
    assert_eq!(judged(&drain, &pod).await, Err(Never::NoRights));
    assert_has(refusal(&cluster, &pod, json!({"metadata": {"labels": {"a": "b"}}})).await, "cannot");

    install(&cluster, &pod).await;
    let release = judged(&drain, &pod).await.unwrap();
    assert_has(change(&release).await, "the namespace is not labelled");
    ask_for_surges(&cluster, true).await;

    let Change::Release(deployment) = &release else { unreachable!() };
    let owner = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web", "uid": deployment.uid, "controller": true});
    let note = json!({"pod-template-hash": pod.labels["pod-template-hash"]}).to_string();
    let releasing = json!({"metadata": {
        "labels": {"pod-template-hash": null, "offramp/replaced": "1"}, "annotations": {"offramp/labels": note}, "ownerReferences": [owner],
    }});
    until("the label is seen", async || refusal(&cluster, &pod, releasing.clone()).await.is_empty()).await;
    let stranger = merge(owner.clone(), json!({"name": "other"}));
    let second = merge(stranger.clone(), json!({"controller": null, "uid": "1"}));
    for (more, why) in [
        (json!({"spec": {"containers": [{"name": "web", "image": "other"}]}}), "spec"),
        (json!({"spec": {"activeDeadlineSeconds": 1}}), "spec"),
        (json!({"metadata": {"labels": {"app": "other"}}}), "no other label"),
        (json!({"metadata": {"labels": {"new": "label"}}}), "no other label"),
        (json!({"metadata": {"annotations": {"new": "note"}}}), "no other annotation"),
        (json!({"metadata": {"finalizers": ["example.com/keep"]}}), "no finalizer"),
        (json!({"metadata": {"ownerReferences": [owner, second]}}), "no other owner"),
        (json!({"metadata": {"ownerReferences": [stranger]}}), "may only take"),
        (json!({"metadata": {"ownerReferences": []}}), "may only take"),
        (json!({"metadata": {"labels": {"pod-template-hash": "other"}}}), "may only take"),
        (json!({"metadata": {"annotations": {"offramp/labels": "{}"}}}), "may only take"),
    ] {
        let mut patch = merge(releasing.clone(), more);
        // Merging has dropped the null.
        if patch["metadata"]["labels"]["pod-template-hash"].is_null() {
            patch["metadata"]["labels"]["pod-template-hash"] = Value::Null;
        }
        assert_has(refusal(&cluster, &pod, patch).await, why);
    }

    assert_eq!(change(&release).await, Changed::Done);
    until("the replacement runs", async || pods(&drain).await.iter().filter(|pod| pod.ready).count() == 2)
        .await;
    assert_eq!(
        Vec::from_iter(Surges(&drain).released().await.unwrap().into_iter().map(|pod| pod.id)),
        std::slice::from_ref(&pod.id)
    );
    let to_another = json!({"metadata": {
        "labels": {"pod-template-hash": "other", "offramp/replaced": null}, "annotations": {"offramp/labels": null}, "ownerReferences": [],
    }});
    assert_has(refusal(&cluster, &pod, to_another).await, "may only take");

    ask_for_surges(&cluster, false).await;
    assert_eq!(change(&Change::PutBack).await, Changed::Done);
    until("one pod is left, owned as before", async || match &pods(&drain).await[..] {
        [left] => left.controller == pod.controller && left.labels == pod.labels,
        _ => false,
    })
    .await;
}

#[tokio::test]
async fn the_minutes_run_puts_a_pod_back_under_a_real_quota_and_garbage_collection_knows_a_released_pod() {
    let (stack, cluster, drain, pod) = one_replica().await;
    ask_for_surges(&cluster, true).await;
    install(&cluster, &pod).await;
    cluster.patch_node(pod.node.as_ref().unwrap(), json!({"spec": {"unschedulable": true}})).await;
    let quota = "/api/v1/namespaces/default/resourcequotas";
    cluster.create(quota, json!({"metadata": {"name": "pods"}, "spec": {"hard": {"pods": "1"}}})).await;
    until("the quota is counted", async || {
        cluster.get(&format!("{quota}/pods")).await["status"]["used"]["pods"] == "1"
    })
    .await;

    let release = judged(&drain, &pod).await.unwrap();
    assert_eq!(Surges(&drain).change(&pod, &release, Timestamp::now()).await.unwrap(), Changed::Done);
    until("the ReplicaSet fails", async || {
        let owners = Surges(&drain).owners("default").await.unwrap().unwrap();
        matches!(
            Standing::of(&as_it_is(&drain, &pod).await, &pods(&drain).await, &owners),
            Standing::Failed(_)
        )
    })
    .await;
    stack.invoke("drain", scheduled()).await.unwrap();
    until("it is adopted", async || as_it_is(&drain, &pod).await == pod).await;

    assert_eq!(Surges(&drain).change(&pod, &release, Timestamp::now()).await.unwrap(), Changed::Done);
    cluster.send("DELETE", "/apis/apps/v1/namespaces/default/deployments/web", Value::Null).await;
    until("it has gone with its Deployment", async || pods(&drain).await.is_empty()).await;
}

#[tokio::test]
async fn the_real_objects_give_each_never_that_rests_on_them() {
    let (_stack, cluster, drain, pod) = one_replica().await;
    install(&cluster, &pod).await;
    let claim = |name: &str, mode: &str| json!({"metadata": {"name": name}, "spec": {"accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}}});
    for (name, mode, is_allowed) in [
        ("own", "ReadWriteOnce", false),
        ("sole", "ReadWriteOncePod", false),
        ("shared", "ReadWriteMany", true),
    ] {
        cluster.create("/api/v1/namespaces/default/persistentvolumeclaims", claim(name, mode)).await;
        assert_eq!(
            judged(&drain, &Pod { claims: vec![name.into()], ..pod.clone() }).await.is_ok(),
            is_allowed,
            "{mode}"
        );
    }

    let spec = json!({"minAvailable": "100%", "selector": {"matchLabels": {"app": "web"}}});
    cluster
        .create(
            "/apis/policy/v1/namespaces/default/poddisruptionbudgets",
            json!({"metadata": {"name": "all"}, "spec": spec}),
        )
        .await;
    assert_eq!(judged(&drain, &pod).await, Err(Never::Budget("default/all".into())));
    cluster.add_service("pinned", json!({"selector": merge(json!(pod.labels), json!({}))})).await;
    assert_eq!(judged(&drain, &pod).await, Err(Never::SelectsOnHash("Service default/pinned".into())));
    let strategy = json!({"spec": {"strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}}});
    cluster.send("PATCH", "/apis/apps/v1/namespaces/default/deployments/web", strategy).await;
    assert_eq!(judged(&drain, &pod).await, Err(Never::Strategy));
}

#[tokio::test]
async fn doctor_offers_a_surge_and_names_the_rights_that_a_namespace_which_asks_would_need() {
    let (stack, cluster, _, pod) = one_replica().await;
    stack
        .world()
        .add_balancer("web", offramp_tests::sim::Kind::Alb, 30)
        .with(&[&pod.addresses[0].to_string()]);
    stack.invoke("drain", scheduled()).await.unwrap();
    let answers = async || {
        let of_the_function = stack.invoke("drain", crate::sample("doctor")).await.unwrap();
        [stack.cli("doctor --stack offramp --json").await.json(), of_the_function]
            .map(|answer| answer["findings"].to_string())
    };
    for answer in answers().await {
        assert!(
            answer.contains("kubectl label namespace default offramp/surge=true")
                && !answer.contains("surge-rights"),
            "{answer}"
        );
    }
    ask_for_surges(&cluster, true).await;
    for answer in answers().await {
        assert!(answer.contains("surge-rights") && answer.contains("lone-replica"), "{answer}");
    }
    assert!(stack.cli("manifests --surge").await.out.ends_with(&offramp_cli_rules::manifests::surge()));
    install(&cluster, &pod).await;
    for answer in answers().await {
        assert!(!answer.contains("surge") && !answer.contains("lone-replica"), "{answer}");
    }
}
