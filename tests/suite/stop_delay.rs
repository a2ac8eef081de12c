//! The admission policy that gives pods a stop delay, as it is printed, on a real API server.

use offramp_tests::{
    gate::LiveCluster,
    ip_app::{IpApp, STOP_DELAY, install_stop_delay_policy, label_namespace},
    kubernetes::{Kubernetes, merge},
    sim::Kind,
    stack::Printed,
    until,
};
use serde_json::{Value, json};

use crate::{assert_has, sample, stack_with_cluster};

#[tokio::test]
async fn a_drain_and_a_rollout_lose_requests_only_without_the_policy() {
    let it = LiveCluster::start(5, 0).await;
    it.cluster.start_controller_manager();
    let app = IpApp::deploy(&it).await;
    let without = [app.lose_a_node().await.1, app.roll_out().await];
    install_stop_delay_policy(&it.cluster).await;
    app.restart().await;
    let with = [app.lose_a_node().await.1, app.roll_out().await];
    println!("{without:?} without the policy, {with:?} with it");
    assert!(without.iter().all(|it| it.failed > 0), "{without:?}");
    assert!(with.iter().all(|it| it.failed == 0 && it.sent > 50), "{with:?}");
}

fn container(name: &str, more: Value) -> Value {
    merge(json!({"name": name, "image": "none"}), more)
}

/// The grace that a new pod of `app` gets, and each container's lifecycle, those of init containers last.
async fn admitted(cluster: &Kubernetes, app: &str, spec: Value) -> Value {
    let spec = merge(json!({"containers": [container("it", json!({}))]}), spec);
    let pod = json!({"metadata": {"name": "new", "labels": {"app": app}}, "spec": spec});
    let spec = cluster.create("/api/v1/namespaces/default/pods?dryRun=All", pod).await["spec"].take();
    let all = ["containers", "initContainers"].into_iter().flat_map(|it| spec[it].as_array()).flatten();
    json!([spec["terminationGracePeriodSeconds"], Vec::from_iter(all.map(|it| &it["lifecycle"]))])
}

#[tokio::test]
async fn the_policy_delays_what_a_service_selects_and_never_stops_a_pod_from_being_created() {
    let (_stack, cluster) = stack_with_cluster().await;
    cluster.add_service("web", json!({})).await;
    cluster.add_service("web-again", json!({"selector": {"app": "web"}})).await;
    cluster.add_service("no-selector", json!({"selector": null})).await;
    for (name, hash) in [("argo", "rollouts-pod-template-hash"), ("blue", "pod-template-hash")] {
        cluster.add_service(name, json!({"selector": {hash: "of-the-running-version"}})).await;
    }
    let only_a_hash = json!({"selector": {"app": null, "pod-template-hash": "5d8f"}});
    cluster.add_service("only-a-hash", only_a_hash).await;
    install_stop_delay_policy(&cluster).await;

    let (sleep, script) =
        (json!({"sleep": {"seconds": STOP_DELAY}}), json!({"exec": {"command": ["/hook"]}}));
    let (delayed, own) = (json!({"preStop": sleep}), json!({"preStop": script}));
    let (plain, with_own) = (container("plain", json!({})), container("own", json!({"lifecycle": own})));
    let starting = container("starting", json!({"lifecycle": {"postStart": script}}));
    let repeating = container("it", json!({"env": [{"name": "A"}, {"name": "A"}]}));
    let sidecar = container("sidecar", json!({"restartPolicy": "Always"}));
    let (longer, untouched) = (30 + STOP_DELAY, json!([30, [null]]));
    for (app, spec, expected) in [
        ("web", json!({}), json!([longer, [delayed]])),
        (
            "web",
            json!({"containers": [plain, with_own, starting]}),
            json!([longer, [delayed, own, {"postStart": script, "preStop": sleep}]]),
        ),
        ("web", json!({"initContainers": [sidecar]}), json!([longer, [delayed, null]])),
        ("web", json!({"containers": [with_own]}), json!([30, [own]])),
        ("web", json!({"containers": [repeating]}), json!([longer, [delayed]])),
        ("web", json!({"terminationGracePeriodSeconds": 0}), json!([STOP_DELAY, [delayed]])),
        ("web", json!({"terminationGracePeriodSeconds": i64::MAX}), json!([i64::MAX, [null]])),
        (
            "web",
            json!({"containers": [container("slow", json!({"lifecycle": delayed})), plain], "terminationGracePeriodSeconds": 20}),
            json!([20 + STOP_DELAY, [delayed, delayed]]),
        ),
        ("argo", json!({}), json!([longer, [delayed]])),
        ("blue", json!({}), json!([longer, [delayed]])),
        // As a Job's pods are.
        ("web", json!({"restartPolicy": "Never"}), untouched.clone()),
        ("web", json!({"restartPolicy": "OnFailure"}), untouched.clone()),
        ("no-selector", json!({}), untouched.clone()),
    ] {
        assert_eq!(admitted(&cluster, app, spec.clone()).await, expected, "{app} {spec}");
    }

    // The API server hears of a label a moment later, so a good one goes before each bad one.
    let longest = json!([3630, [{"preStop": {"sleep": {"seconds": 3600}}}]]);
    for bad in ["soon", "15s", "", "0", "3601", "99999999999999999999999999"] {
        for (label, expected) in [("3600", &longest), (bad, &untouched)] {
            label_namespace(&cluster, label).await;
            until(&format!("{label:?} has its effect"), async || {
                admitted(&cluster, "web", json!({})).await == *expected
            })
            .await;
        }
    }
}

#[tokio::test]
async fn the_flag_takes_the_api_version() {
    for (flag, version) in [("", "v1\n"), ("v1beta1", "v1beta1\n"), ("V1Beta1", "v1beta1\n")] {
        let printed = Printed::run(&[], &format!("manifests --stop-delay-policy {flag}")).await;
        assert_eq!(printed.out.matches(&format!("admissionregistration.k8s.io/{version}")).count(), 2);
        assert_has(&printed.out, "kind: ClusterRole");
    }
    assert!(!Printed::run(&[], "manifests").await.out.contains("Mutating"));
    let refused = Printed::run(&[], "manifests --stop-delay-policy 1.36").await;
    assert!(refused.code == 2 && refused.out.is_empty() && refused.err.contains("v1beta1"), "{refused:?}");
}

#[tokio::test]
async fn doctor_names_each_ip_target_whose_delay_is_too_short() {
    let (stack, cluster) = stack_with_cluster().await;
    let (_, node) = cluster.add_node().await;
    let hooked = |name, hook| container(name, json!({"lifecycle": {"preStop": hook}}));
    let sleeping = |name, seconds: u32| hooked(name, json!({"sleep": {"seconds": seconds}}));
    let serving = container("it", json!({"ports": [{"containerPort": 80}]}));
    stack.world().add_balancer("ip", Kind::Alb, 30);
    for (name, containers) in [
        ("enough", json!([hooked("it", json!({"exec": {"command": ["sh", "-c", "sleep 15"]}}))])),
        ("idle", json!([hooked("it", json!({"exec": {"command": ["/bin/true"]}}))])),
        ("opaque", json!([hooked("it", json!({"httpGet": {"port": 80}}))])),
        ("short", json!([sleeping("it", 1)])),
        ("sidecar", json!([serving, sleeping("proxy", 20)])),
    ] {
        let spec = json!({"containers": containers, "terminationGracePeriodSeconds": 30});
        let address = cluster.add_pod(name, &node, spec).await;
        stack.world().balancer("ip").with(&[&address]);
    }
    let response = stack.invoke("drain", sample("doctor")).await.unwrap();
    assert_eq!(response["failures"], json!([]));
    let subjects = |check: &str| {
        let of_check =
            response["findings"].as_array().unwrap().iter().filter(|found| found["check"] == check);
        Vec::from_iter(of_check.map(|found| found["subject"].as_str().unwrap().replace("default/", "")))
    };
    assert_eq!(subjects("no-prestop-delay"), ["idle", "short", "sidecar"]);
    assert_eq!(subjects("unknown-prestop-delay"), ["opaque"]);
    assert_eq!(subjects("no-readiness-gate").len(), 5);
}
