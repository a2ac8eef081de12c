//! What `clean` rests on, from the objects as Kubernetes and AWS give them. The engine's stories have the timings.

use offramp_model::drain::Reason;
use offramp_tests::{
    kubernetes::paused::{Pod, PreStop},
    sim::{Fault, Kind, OTHER_VPC},
};
use serde_json::{Value, json};

use super::{left_at_risk, plans::plan, scene::two_kubernetes_nodes, two_nodes};
use crate::{assert_has, assert_within};

/// Drains a node whose pod is an `ip` target, has these containers, and lasts 25 s once it is told to stop.
async fn reason_with(containers: Value) -> Option<Reason> {
    let (stack, cluster, leaving, staying) = two_kubernetes_nodes();
    let overlay = Some(json!({"spec": {"containers": containers}}));
    stack.world().add_balancer("web", Kind::Alb, 30);
    cluster.add_pod(&leaving, Pod { overlay, stops_in: 25, ..Pod::new("web") });
    cluster.add_pod(&staying, Pod { app: "web".into(), ..Pod::new("other") });
    cluster.start_ip_controller("web", "web");
    offramp_tests::sleep(5.0).await;
    let is_foretold = !plan(&stack, &leaving).await.risks.is_empty();
    stack.world().scale_in(&leaving);
    let (_, record) = stack.departed(&leaving).await;
    assert_eq!(is_foretold, record.has_a_risk(), "{record:#?}");
    record.reason
}

#[tokio::test(start_paused = true)]
async fn a_program_that_we_know_is_judged_by_its_own_setting_and_the_plan_agrees() {
    let pre_stop = |command: Value| json!({"preStop": {"exec": {"command": command}}});
    let nginx = |args: Value| json!([{"name": "controller", "args": args, "lifecycle": pre_stop(json!(["/wait-shutdown"]))}]);
    let kong = json!([{"name": "proxy", "lifecycle": pre_stop(json!(["kong", "quit", "--wait=15"]))}]);
    let traefik = |args: Value| json!([{"name": "traefik", "image": "traefik:v3", "args": args}]);
    let address = "--entryPoints.web.address=:8080";
    let patient = "--entryPoints.web.transport.lifeCycle.requestAcceptGraceTimeout=20s";
    let sleeper = json!({"name": "app", "lifecycle": {"preStop": {"sleep": {"seconds": 18}}}});
    for (containers, expected) in [
        (nginx(json!(["/nginx-ingress-controller"])), Reason::TrafficAtRisk),
        (nginx(json!(["/nginx-ingress-controller", "--shutdown-grace-period=18"])), Reason::Finished),
        (kong, Reason::Finished),
        (traefik(json!([address])), Reason::TrafficAtRisk),
        (traefik(json!([address, patient])), Reason::Finished),
        (json!([sleeper]), Reason::Finished),
        (json!([sleeper, {"name": "linkerd-proxy"}]), Reason::TrafficAtRisk),
        (json!([{"name": "app", "lifecycle": pre_stop(json!(["/bin/drain"]))}]), Reason::Unproved),
    ] {
        assert_eq!(reason_with(containers.clone()).await, Some(expected), "{containers}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_sleep_that_the_image_lacks_is_at_risk_and_the_pod_is_named() {
    let (stack, cluster, leaving, staying) = two_kubernetes_nodes();
    stack.world().add_balancer("web", Kind::Alb, 30);
    cluster.add_pod(&leaving, Pod { pre_stop: 20, pre_stop_kind: PreStop::MissingSleep, ..Pod::new("web") });
    cluster.add_pod(&staying, Pod { app: "web".into(), ..Pod::new("other") });
    cluster.start_ip_controller("web", "web");
    offramp_tests::sleep(5.0).await;
    stack.world().scale_in(&leaving);
    assert_has(
        &left_at_risk(&stack, &leaving).await.1.warnings,
        "pod default/web was a target of web, and was gone",
    );
}

#[tokio::test(start_paused = true)]
async fn a_bound_target_group_in_a_peered_vpc_is_judged_or_else_the_drain_is_not_clean() {
    for is_readable in [true, false] {
        let (stack, cluster, leaving, staying) = two_kubernetes_nodes();
        let pods = [(&leaving, "web"), (&staying, "other")]
            .map(|(node, name)| cluster.add_pod(node, Pod::new(name)));
        stack.world().add_balancer("peered", Kind::Alb, 30).with(&[&pods[0], &pods[1]]).vpc = OTHER_VPC;
        let arn = stack.world().balancer("peered").arn();
        cluster.state().bind(&arn);
        if !is_readable {
            // It is in another account.
            stack.world().balancers.clear();
            cluster.state().inner_services.insert("web".into());
            cluster.state().foreign_bindings.insert(arn, "web".into());
        }
        stack.world().scale_in(&leaving);
        let (_, record) = stack.departed(&leaving).await;
        let expected = if is_readable { Reason::TrafficAtRisk } else { Reason::Unproved };
        assert_eq!(record.reason, Some(expected), "{record:#?}");
        assert_has(&record.warnings, "peered");
    }
}

#[tokio::test(start_paused = true)]
async fn ingresses_that_we_may_not_list_leave_a_services_pod_unproved() {
    let (stack, cluster, leaving, _) = two_kubernetes_nodes();
    cluster.add_pod(&leaving, Pod::new("shop"));
    cluster.state().add_ingress("shop");
    cluster.state().intercept(|_, request| (request.resource == "ingresses").then_some(Fault::Denied));
    stack.world().scale_in(&leaving);
    assert_eq!(stack.departed(&leaving).await.1.reason, Some(Reason::Unproved));
}

#[tokio::test(start_paused = true)]
async fn the_last_targets_of_a_group_whose_sizes_are_all_zero_wait_for_no_replacement() {
    let (stack, one, other) = two_nodes();
    stack.world().add_balancer("web", Kind::Alb, 30).with(&[&one, &other]);
    stack.world().workers().is_closed = true;
    stack.world().scale_in(&one);
    stack.world().scale_in(&other);
    for instance in [one, other] {
        let (release, record) = stack.departed(&instance).await;
        assert_within(release.seconds, 30.0..40.0);
        assert!(record.is_teardown);
    }
}
