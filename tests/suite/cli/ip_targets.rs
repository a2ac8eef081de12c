//! What the command shows of pods that are `ip` targets.

use offramp_tests::kubernetes::Kubernetes;

use super::*;

/// A node whose pod `web`, which has no preStop, is one of two targets of `shop`.
async fn serving() -> (Stack, Kubernetes, String) {
    let (stack, cluster) = stack_with_cluster().await;
    let (instance, node) = cluster.add_node().await;
    cluster.start_kubelets();
    let address = cluster.add_pod("web", &node, json!({})).await;
    stack.world().add_balancer("shop", Kind::Alb, 2).with(&[&address, "10.0.200.1"]);
    (stack, cluster, instance)
}

#[tokio::test]
async fn plan_and_status_name_the_pod_and_its_target_group_and_a_lenient_drain_exits_0_for_the_risk() {
    let (stack, _cluster, instance) = serving().await;
    let plan = stack.cli(&format!("plan {instance} {ALL}")).await.out;
    assert_has(Vec::from_iter(plan.split_whitespace()).join(" "), "shop default/web 0 s 15 s too short");
    assert!(!plan.contains("It was found in no load balancer"), "{plan}");
    let targets = stack.cli(&format!("plan {instance} {ALL} --json")).await.json()["pod_targets"].take();
    let fields = ["pod", "balancer", "delay_seconds", "needs_seconds"].map(|field| each(&targets, field));
    assert_eq!(json!(fields), json!([["default/web"], ["shop"], [0], [15]]));

    let drained = stack.cli(&format!("drain {instance} {ALL} --force --strict=false --json")).await;
    assert_eq!((drained.code, &drained.json()["reason"]), (0, &json!("traffic_at_risk")), "{drained:#?}");
    let status = stack.cli(&format!("status {instance} --stack offramp --balancer shop")).await;
    assert_has(status.out, "pod default/web is an ip target of shop");
}

#[tokio::test]
async fn a_strict_drain_exits_1_for_the_risk() {
    let (stack, _cluster, instance) = serving().await;
    let drained = stack.cli(&format!("drain {instance} {ALL} --force --strict")).await;
    assert!(drained.code == 1 && !drained.out.contains("left as it stands"), "{drained:#?}");
    assert_has(drained.out, "default/web");
}

#[tokio::test]
async fn observe_mode_stores_the_target_group_too() {
    let (stack, _cluster, instance) = serving().await;
    stack.world().workers().hooks.insert("Terminate-LC-Hook".into(), offramp_tests::sim::Hook::SOUND);
    let event = stack.world().scale_in(&instance).pop().unwrap();
    stack.set("MODE", "observe").invoke("drain", event).await.unwrap();
    let status = stack.cli(&format!("status {instance} --stack offramp --observed --balancer shop")).await;
    assert_has(status.out, "would evict: default/web, an ip target of shop");
}
