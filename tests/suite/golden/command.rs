//! Each command's `--json` and exit status, on two nodes of a real control plane.

use offramp_tests::{
    kubernetes::Kubernetes,
    sim::{Hook, Kind},
    stack::{Stack, scheduled},
    until,
};
use serde_json::{Value, json};

use super::assert_golden;
use crate::stack_with_cluster;

/// The first node is one of two targets of `web`, and its pod one of two `ip` targets of `shop`.
async fn two_nodes() -> (Stack, Kubernetes, [String; 2]) {
    let (stack, cluster) = stack_with_cluster().await;
    let ((first, node), (second, _)) = (cluster.add_node().await, cluster.add_node().await);
    cluster.start_kubelets();
    let address = cluster.add_pod("shop", &node, json!({})).await;
    stack.world().add_balancer("web", Kind::Alb, 1).with(&[&first, &second]);
    stack.world().add_balancer("shop", Kind::Alb, 1).with(&[&address, "10.0.200.1"]);
    stack.invoke("drain", scheduled()).await.unwrap();
    (stack, cluster, [first, second])
}

async fn printed(stack: &Stack, arguments: &str) -> Value {
    let printed = stack.cli(&format!("{arguments} --stack offramp --json")).await;
    json!({"command": arguments, "status": printed.code, "json": printed.json()})
}

#[tokio::test]
async fn plan_drain_status_and_restore() {
    let (stack, _cluster, [first, second]) = two_nodes().await;
    assert_golden("plan", printed(&stack, &format!("plan {first}")).await);
    assert_golden("plan-paced", printed(&stack, &format!("plan {first} {second} --max-unavailable 1")).await);
    assert_golden("drain", printed(&stack, &format!("drain {first} --force")).await);
    assert_golden("status", printed(&stack, "status").await);
    assert_golden("restore", printed(&stack, &format!("restore {first}")).await);
}

#[tokio::test]
async fn status_of_what_was_observed() {
    let (stack, _cluster, [first, _]) = two_nodes().await;
    // Another hook keeps the instance there while it is looked at.
    stack.world().workers().hooks.insert("Terminate-LC-Hook".into(), Hook::SOUND);
    let event = stack.world().scale_in(&first).pop().unwrap();
    stack.set("MODE", "observe").invoke("drain", event).await.unwrap();
    assert_golden("status-observed", printed(&stack, "status --observed").await);
}

#[tokio::test]
async fn extend_and_release() {
    let stack = Stack::of_binaries().await;
    let [node, other] = [(); 2].map(|()| stack.world().launch());
    stack.world().add_balancer("uploads", Kind::Alb, 900).with(&[&node, &other]);
    stack.route_events("drain");
    stack.world().scale_in(&node);
    until("it is leaving", async || stack.stored_record(&node)["steps"]["deregistered"].is_string()).await;
    assert_golden("extend", printed(&stack, &format!("extend {node} 10m")).await);
    assert_golden("release", printed(&stack, "release --all").await);
}

#[tokio::test]
async fn the_checks_and_the_hooks() {
    let (stack, cluster, _) = two_nodes().await;
    cluster.add_node_with(json!({"status": {"allocatable": {"pods": "110"}}})).await;
    cluster.set_cni(&[]).await;
    assert_golden("audit", printed(&stack, "audit").await);
    assert_golden("doctor", printed(&stack, "doctor").await);
    assert_golden("max-pods", printed(&stack, "max-pods m5.large").await);
    assert_golden("subnets", printed(&stack, "subnets").await);
    stack.world().workers().tags.insert("eks:cluster-name".into(), "prod".into());
    let mut hooks = Vec::new();
    for action in ["remove", "list", "install"] {
        hooks.push(printed(&stack, &format!("hooks {action}")).await);
    }
    assert_golden("hooks", json!(hooks));
}

#[tokio::test]
async fn sweep() {
    let stack = Stack::of_binaries().await;
    stack.world().leak();
    stack.world().add_eni("database standby");
    stack.set("SWEEP_GRACE_SECONDS", 0).invoke("drain", scheduled()).await.unwrap();
    assert_golden(
        "sweep",
        json!([printed(&stack, "sweep").await, printed(&stack, "sweep --apply --wait").await]),
    );
}

#[tokio::test]
async fn errors() {
    let stack = Stack::of_binaries().await;
    stack.world().add_balancer("web", Kind::Alb, 300);
    let (weeks, mut by_minute) = (stack.world().fortnight(1), vec![0; 14 * 1440]);
    for minute in (1..=24).map(|index| index * 797) {
        stack.world().remember_scale_in("workers", None, weeks.time(minute as f64));
        by_minute[minute] = 20;
    }
    stack.world().set_errors("web", &weeks, by_minute);
    stack.invoke("drain", scheduled()).await.unwrap();
    let mut errors = printed(&stack, "errors").await;
    // The figures depend on the time of day at which the fortnight ends.
    for (_, field) in errors["json"]["results"][0].as_object_mut().unwrap() {
        if field.is_number() {
            *field = json!("<number>");
        }
    }
    assert_golden("errors", errors);
}
