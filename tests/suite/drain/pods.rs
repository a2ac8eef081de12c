//! Evicting and retiring pods, on the real control plane.

use offramp_model::drain::{Outcome, Step};
use offramp_tests::{sim::Kind, sleep, until};
use serde_json::{Value, json};

use super::{drains_clean, is_forced, left_clean};
use crate::{assert_has, stack_with_cluster};

fn names(requests: Vec<Value>) -> Vec<String> {
    requests.iter().map(|it| it["objectRef"]["name"].as_str().unwrap().to_owned()).collect()
}

#[tokio::test]
async fn evicts_only_after_the_node_has_left_and_critical_pods_last() {
    let (stack, cluster) = stack_with_cluster().await;
    let ((instance, node), (other, other_node)) = (cluster.add_node().await, cluster.add_node().await);
    cluster.add_pod("a-dns", &node, json!({"priorityClassName": "system-cluster-critical"})).await;
    for (name, node) in [("web", &node), ("job", &node), ("elsewhere", &other_node)] {
        cluster.add_pod(name, node, json!({})).await;
    }
    let pods = "/api/v1/namespaces/default/pods";
    cluster.send("PATCH", &format!("{pods}/job/status"), json!({"status": {"phase": "Succeeded"}})).await;
    let mirror = json!({"name": "static", "annotations": {"kubernetes.io/config.mirror": "x"}});
    cluster.create(pods, json!({"metadata": mirror, "spec": {"nodeName": node, "containers": [{"name": "it", "image": "none"}]}})).await;
    stack.world().add_balancer("web", Kind::Alb, 4).with(&[&instance, &other]);
    stack.route_events("drain");

    stack.world().scale_in(&instance);
    until("web is evicted", async || !cluster.is_live("web").await).await;
    assert_eq!(stack.world().still_serving(&instance), [""; 0]);
    sleep(2.5).await;
    assert!(cluster.is_live("a-dns").await);
    cluster.start_kubelets();
    left_clean(&stack, &instance).await;
    assert_eq!(names(cluster.requests("create", "pods")), ["web", "a-dns"]);
    assert_eq!(cluster.requests("delete", "pods").len(), 0);
}

#[tokio::test]
async fn evicts_before_the_node_has_left_only_for_the_deadline_the_guard_or_spot() {
    let (stack, cluster) = stack_with_cluster().await;
    let [late, last, spot, other] = [
        cluster.add_node().await,
        cluster.add_node().await,
        cluster.add_node().await,
        cluster.add_node().await,
    ];
    cluster.add_pod("slow", &late.1, json!({"terminationGracePeriodSeconds": 9})).await;
    cluster.add_pod("quick", &late.1, json!({})).await;
    cluster.add_pod("only", &last.1, json!({})).await;
    cluster.add_pod("spot", &spot.1, json!({})).await;
    stack.world().add_balancer("uploads", Kind::Alb, 3600).with(&[&late.0, &spot.0, &other.0]);
    stack.world().add_balancer("single", Kind::Alb, 1).with(&[&last.0]);
    cluster.start_kubelets();
    stack.route_events("drain");

    stack.world().warn_of_spot_interruption(&spot.0);
    until("the spot node's pod is evicted", async || !cluster.is_live("spot").await).await;
    assert!(offramp_tests::kubernetes::is_excluded(&cluster.node(&spot.1).await));

    stack.world().scale_in(&last.0);
    until("the last target's pod is evicted", async || !cluster.is_live("only").await).await;
    sleep(1.5).await;
    assert!(!offramp_tests::kubernetes::is_excluded(&cluster.node(&last.1).await));
    assert_eq!(stack.world().balancer("single").removals(&last.0), 0);
    stack.world().balancer("single").with(&[&other.0]);
    super::left_at_risk(&stack, &last.0).await;

    stack.world().add_group("hurried").tags.insert("offramp/max-drain-seconds".into(), "24".into());
    stack.world().instance(&late.0).group = Some(("hurried".into(), "InService"));
    stack.world().scale_in(&late.0);
    until("the slow pod is evicted", async || !cluster.is_live("slow").await).await;
    assert!(cluster.is_live("quick").await);
    let (_, record) = stack.departed(&late.0).await;
    assert!(record.at(Step::Evicting).unwrap() + offramp_model::seconds(9) <= record.deadline);
    assert!(record.outcome == Some(Outcome::Forced) && !cluster.is_live("quick").await);
    assert_has(record.warnings, "evicted before the node left");
}

#[tokio::test]
async fn retires_a_daemon_set_pod_for_good_before_the_hook_completes() {
    let (stack, cluster) = stack_with_cluster().await;
    let (instance, node) = cluster.add_node().await;
    cluster.start_controller_manager();
    cluster.start_kubelets();
    let agent = cluster.add_daemon_set("agent", json!({"terminationGracePeriodSeconds": 0}), &node).await;
    cluster.add_daemon_set("proxy", json!({"hostNetwork": true}), &node).await;
    cluster.add_daemon_set("tolerant", json!({"tolerations": [{"operator": "Exists"}]}), &node).await;
    stack.route_events("drain");

    let (release, _) = drains_clean(&stack, &instance).await;
    sleep(2.0).await;
    let deletions = cluster.requests("delete", "pods");
    assert_eq!(deletions[0]["requestObject"]["preconditions"]["uid"], agent["metadata"]["uid"]);
    assert_eq!(deletions[0]["requestObject"]["gracePeriodSeconds"], 1);
    assert!(
        deletions[0]["stageTimestamp"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap() < release.at
    );
    assert!(names(deletions).iter().all(|name| name.starts_with("agent")));
    let agents = cluster.list("/api/v1/namespaces/default/pods?labelSelector=app%3Dagent").await;
    assert!(agents.iter().all(|pod| pod["metadata"]["deletionTimestamp"].is_string()), "{agents:?}");
}

#[tokio::test]
async fn deletes_pods_whose_budgets_never_yield_in_time_for_their_grace_and_names_the_budgets() {
    let (stack, cluster) = stack_with_cluster().await;
    let (instance, node) = cluster.add_node().await;
    cluster.start_controller_manager();
    cluster.start_kubelets();
    for name in ["db", "twice", "yields"] {
        cluster.add_pod(name, &node, json!({"terminationGracePeriodSeconds": 5})).await;
    }
    for (name, app, least) in
        [("strict", "db", 1), ("first", "twice", 0), ("second", "twice", 0), ("brief", "yields", 1)]
    {
        cluster.add_budget(name, app, least).await;
    }
    stack.set("MAX_DRAIN_SECONDS", 25).route_events("drain");
    let relent = async {
        until("evictions are refused", async || cluster.requests("create", "pods").len() >= 3).await;
        cluster
            .send("DELETE", "/apis/policy/v1/namespaces/default/poddisruptionbudgets/brief", Value::Null)
            .await;
    };
    let ((_, record), ()) = tokio::join!(is_forced(&stack, &instance), relent);

    assert_eq!(
        record.blockers,
        [
            "pod default/db was deleted although the budget default/strict forbids it",
            "pod default/twice was deleted although it is under more than one budget (default/first, default/second)",
        ]
    );
    assert_eq!(cluster.requests("delete", "pods").len(), 2);
    for deletion in cluster.requests("delete", "pods") {
        let at: jiff::Timestamp = deletion["requestReceivedTimestamp"].as_str().unwrap().parse().unwrap();
        crate::assert_within(record.deadline.duration_since(at).as_secs_f64(), 5.0..7.6);
        assert_eq!(deletion["requestObject"]["gracePeriodSeconds"], 5);
    }
}

#[tokio::test]
async fn does_not_wait_for_pods_that_a_not_ready_node_will_never_finish() {
    let (stack, cluster) = stack_with_cluster().await;
    let (instance, node) = cluster
        .add_node_with(json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}))
        .await;
    cluster.add_pod("web", &node, json!({"terminationGracePeriodSeconds": 600})).await;
    stack.route_events("drain");
    drains_clean(&stack, &instance).await;
    assert!(cluster.pod("web").await["metadata"]["deletionTimestamp"].is_string());
}

#[tokio::test]
async fn awaits_the_volumes_of_evicted_pods_for_a_bounded_time_and_not_those_that_stay() {
    let (stack, cluster) = stack_with_cluster().await;
    let ((instance, node), (stuck, stuck_node)) = (cluster.add_node().await, cluster.add_node().await);
    cluster.start_controller_manager();
    cluster.start_kubelets();
    let attachments = "/apis/storage.k8s.io/v1/volumeattachments";
    for (name, node) in [("data", &node), ("logs", &node), ("wedged", &stuck_node)] {
        let claim = json!({"volumeName": name, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
        cluster
            .create(
                "/api/v1/namespaces/default/persistentvolumeclaims",
                json!({"metadata": {"name": name}, "spec": claim}),
            )
            .await;
        let spec = json!({"attacher": "ebs.csi.aws.com", "nodeName": node, "source": {"persistentVolumeName": name}});
        cluster.create(attachments, json!({"metadata": {"name": name}, "spec": spec})).await;
    }
    let mounts =
        |claim: &str| json!({"volumes": [{"name": "it", "persistentVolumeClaim": {"claimName": claim}}]});
    cluster.add_pod("db-0", &node, mounts("data")).await;
    cluster.add_daemon_set("agent", mounts("logs"), &node).await;
    stack.route_events("drain");

    stack.world().scale_in(&instance);
    until("db-0 is gone", async || cluster.pod("db-0").await.is_null()).await;
    sleep(4.0).await;
    assert!(stack.world().is_held(&instance));
    cluster.send("DELETE", &format!("{attachments}/data"), Value::Null).await;
    assert!(left_clean(&stack, &instance).await.1.warnings.is_empty());

    until("the function is idle", async || stack.is_idle()).await;
    stack.set("MAX_DRAIN_SECONDS", 20);
    assert_has(drains_clean(&stack, &stuck).await.1.warnings, "stopped waiting for its volumes");
}

#[tokio::test]
async fn never_deregisters_an_address_that_has_moved_to_another_node() {
    let (stack, cluster) = stack_with_cluster().await;
    let ((instance, node), (_, other_node)) = (cluster.add_node().await, cluster.add_node().await);
    cluster.start_controller_manager();
    cluster.start_kubelets();
    let agent = cluster.add_daemon_set("ingress", json!({}), &node).await["status"]["podIP"]
        .as_str()
        .unwrap()
        .to_owned();
    let evicted = cluster.add_pod("web", &node, json!({})).await;
    let own = stack.world().instance(&instance).address.clone();
    // EC2 still shows both on the old node's ENI.
    stack
        .world()
        .primary_eni(&instance)
        .addresses
        .extend([&agent, &evicted].map(|it| it.parse::<std::net::Ipv4Addr>().unwrap()));
    stack.world().add_balancer("ip", Kind::Alb, 4).with(&[&own, &agent, &evicted, "10.0.200.1"]);
    stack.route_events("drain");

    stack.world().scale_in(&instance);
    until("it is deregistered", async || stack.world().count("DeregisterTargets") > 0).await;
    // The DaemonSet's pod dies too, and its address comes back as another pod's target.
    let tolerates_nothing = json!({"spec": {"taints": [{"key": "gone", "effect": "NoExecute"}]}});
    cluster.patch_node(&node, tolerates_nothing).await;
    until("the pod is gone", async || cluster.live_pods("ingress", &node).await.is_empty()).await;
    cluster.add_pod("heir", &other_node, json!({})).await;
    cluster.run_pod("heir", &agent).await.unwrap();
    stack.world().balancer("ip").with(&[&agent]);

    // No controller takes the evicted pod out, so we do, once it is stopping.
    super::left_at_risk(&stack, &instance).await;
    assert_eq!(
        [own, agent, evicted].map(|address| stack.world().balancer("ip").removals(&address)),
        [1, 1, 1]
    );
}

#[tokio::test]
async fn a_pod_whose_namespace_is_being_deleted_is_deleted_in_time_and_overrides_no_budget() {
    let (stack, cluster) = stack_with_cluster().await;
    let (instance, node) = cluster.add_node().await;
    cluster.create("/api/v1/namespaces", json!({"metadata": {"name": "doomed"}})).await;
    let containers = json!([{"name": "it", "image": "none"}]);
    let spec = json!({"nodeName": node, "containers": containers, "terminationGracePeriodSeconds": 8});
    let pod = "/api/v1/namespaces/doomed/pods/web";
    cluster
        .create("/api/v1/namespaces/doomed/pods", json!({"metadata": {"name": "web"}, "spec": spec}))
        .await;
    cluster.send("DELETE", "/api/v1/namespaces/doomed", Value::Null).await;
    sleep(0.5).await;
    stack.set("MAX_DRAIN_SECONDS", 20).route_events("drain");

    stack.world().scale_in(&instance);
    until("it is deleted", async || cluster.get(pod).await["metadata"]["deletionTimestamp"].is_string())
        .await;
    assert_eq!(names(cluster.requests("delete", "pods")), ["web"]);
    cluster.send("DELETE", pod, json!({"gracePeriodSeconds": 0})).await;
    left_clean(&stack, &instance).await;
}
