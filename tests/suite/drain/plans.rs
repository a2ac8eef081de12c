//! `offramp plan` follows the rules of a real drain.

use offramp_drain::{by_hand, plans};
use offramp_model::drain::Plan;
use offramp_tests::{
    kubernetes::paused::{Budget, Pod},
    sim::Kind,
    stack::Stack,
};

use super::scene::*;
use crate::{assert_has, assert_within};

pub(crate) async fn plan(stack: &Stack, instance: &str) -> Plan {
    let offramp = stack.offramp("operator");
    let notice = by_hand::notice(&offramp, &instance.parse().unwrap()).await.unwrap();
    let plan = plans::preview(&offramp, &[notice], drop).await.unwrap().remove(0);
    assert_eq!(plan.failures, [""; 0]);
    plan
}

pub(super) fn blocked(plan: &Plan) -> Vec<&str> {
    plan.pods.iter().filter(|pod| !pod.blocking_budgets.is_empty()).map(|pod| pod.name.as_str()).collect()
}

#[tokio::test(start_paused = true)]
async fn always_allow_frees_an_unready_pod_and_no_other() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    for (name, ready, always_allow) in
        [("crashing", false, true), ("ready", true, true), ("strict", false, false)]
    {
        cluster.add_pod(&node, Pod { ready, ..Pod::new(name) });
        cluster.state().budgets.push(Budget { always_allow, ..Budget::over(name) });
    }
    assert_eq!(blocked(&plan(&stack, &node).await), ["default/ready", "default/strict"]);
}

#[tokio::test(start_paused = true)]
async fn an_unready_pod_on_a_dead_node_is_not_blocked() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    cluster.add_pod(&node, Pod { ready: false, ..Pod::new("postgres") });
    cluster.state().budgets.push(Budget::over("postgres"));
    cluster.state().lose_kubelet(&node);
    assert_eq!(blocked(&plan(&stack, &node).await), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_daemon_set_pod_with_its_own_address_that_tolerates_everything_is_named() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    cluster.add_pod(&node, Pod { tolerates_everything: true, ..Pod::daemon("ebs-csi-node") });
    cluster
        .add_pod(&node, Pod { tolerates_everything: true, host_network: true, ..Pod::daemon("kube-proxy") });
    cluster.add_pod(&node, Pod::daemon("log-shipper"));
    let warnings = plan(&stack, &node).await.warnings.join("\n");
    assert_has(&warnings, "default/ebs-csi-node");
    assert_has(&warnings, "reap");
    assert!(!warnings.contains("kube-proxy") && !warnings.contains("log-shipper"), "{warnings}");
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_needs_more_than_half_the_drain_is_named_with_the_setting() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    cluster.add_pod(&node, Pod::slow("postgres", 1800));
    cluster.add_pod(&node, Pod::slow("modest", 600));
    let warnings = plan(&stack, &node).await.warnings.join("\n");
    assert_has(&warnings, "default/postgres");
    assert_names_the_deadline_setting(&warnings);
    assert!(!warnings.contains("modest"), "{warnings}");
}

#[tokio::test(start_paused = true)]
async fn the_estimate_counts_the_grace_of_a_retired_pod() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    cluster.add_pod(&node, Pod { grace: 100, ..Pod::daemon("agent") });
    assert_within(plan(&stack, &node).await.estimated_seconds as f64, 100.0..110.0);
}

#[tokio::test(start_paused = true)]
async fn a_plan_changes_nothing() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    cluster.add_pod(&node, Pod::new("web"));
    stack.world().add_balancer("lonely", Kind::Alb, 10).tagged().with(&[&node]);
    assert!(plan(&stack, &node).await.balancers[0].last_healthy);
    assert!(cluster.state().requests.iter().all(|it| it.method == "GET"));
    let world = stack.world();
    assert_eq!((world.writes(), world.table.len()), (vec![], 0));
}
