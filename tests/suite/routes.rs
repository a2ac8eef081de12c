//! What is read of the cluster and of the load balancers to find routes.

use offramp_model::{
    drain::{Api, Health},
    rate::Urgency,
    routes::{Services, TargetPort},
    seconds,
    stop_delay::StopDelay,
};
use offramp_shared::cluster::{ClusterError, Workloads, convert};
use offramp_tests::{
    kubernetes::paused::ApiServer,
    sim::{Fault, Kind, VPC},
    stack::Stack,
};
use serde_json::{Value, json};

async fn services(stack: &Stack) -> Result<Services, ClusterError> {
    Workloads(&stack.offramp("drain").cluster.unwrap()).services().await
}

fn cluster_with_each_kind_of_service(stack: &Stack) -> ApiServer {
    let cluster = ApiServer::serve(stack);
    cluster.state().add_cluster_service("edge", 30080);
    cluster.state().add_ingress("shop");
    cluster.state().inner_services.insert("database".into());
    cluster
}

fn names(services: &Services) -> Vec<&str> {
    services.all().iter().map(|service| service.name.as_str()).collect()
}

#[tokio::test(start_paused = true)]
async fn lists_the_services_with_their_node_ports_and_the_ingresses_and_http_routes_that_name_them() {
    let stack = Stack::in_process();
    let cluster = cluster_with_each_kind_of_service(&stack);
    let listed = services(&stack).await.unwrap();
    assert_eq!((names(&listed), listed.ingresses_unknown), (vec!["database", "edge", "shop"], false));
    let edge = listed.on_node_port(30080).unwrap();
    assert!(edge.is_load_balancer && edge.forwards);
    assert_eq!(edge.target_ports[&30080], TargetPort::Number(8080));

    cluster.state().add_http_route("shop");
    let listed = services(&stack).await.unwrap();
    let named_by = Vec::from_iter(listed.all()[2].named_by.iter().map(|by| (by.name.as_str(), &by.port)));
    let port = TargetPort::Number(8080);
    assert_eq!(named_by, [("httproute/shop", &port), ("ingress/shop", &port)]);
}

#[tokio::test(start_paused = true)]
async fn ingresses_that_we_may_not_list_are_unknown_and_any_other_failure_fails_the_listing() {
    for resource in ["ingresses", "httproutes"] {
        let stack = Stack::in_process();
        let cluster = cluster_with_each_kind_of_service(&stack);
        cluster.state().intercept(move |_, request| (request.resource == resource).then_some(Fault::Denied));
        let listed = services(&stack).await.unwrap();
        assert!(listed.ingresses_unknown && names(&listed).contains(&"edge"), "{resource}");

        cluster.state().heal();
        cluster
            .state()
            .intercept(move |_, request| (request.resource == resource).then_some(Fault::ServerError));
        assert!(services(&stack).await.is_err(), "{resource}");
    }
}

#[tokio::test(start_paused = true)]
async fn tells_a_zonal_shift_a_target_group_with_no_load_balancer_and_one_in_another_vpc() {
    let stack = Stack::in_process();
    let nodes = [(); 2].map(|()| stack.world().launch());
    stack.world().add_balancer("a", Kind::Nlb, 30).with(&[&nodes[0], &nodes[1]]).shift_away_from(&nodes[1]);
    stack.world().add_balancer("b", Kind::Alb, 30).with(&[&nodes[0]]).attached = false;
    stack.world().add_balancer("c", Kind::Alb, 30).with(&["10.0.0.9"]).vpc = "vpc-0000bbbb";
    stack.world().add_balancer("d", Kind::Alb, 30).vpc = "vpc-0000bbbb";
    let (elb, vpc) = (stack.offramp("drain").elb, VPC.parse().unwrap());

    let all = elb.list_with_other_vpcs(Api::V2, &vpc, Urgency::Ordinary).await.unwrap();
    let shown = Vec::from_iter(all.iter().map(|group| (group.id.name(), group.attached, group.in_other_vpc)));
    assert_eq!(shown, [("a", true, false), ("b", false, false), ("c", true, true)]);
    assert_eq!(elb.list(Api::V2, &vpc, Urgency::Ordinary).await.unwrap(), all[..2]);

    let targets = elb.read(&all[0].id, &[], Urgency::Ordinary).await.unwrap().unwrap();
    let shown = Vec::from_iter(targets.iter().map(|target| (target.health, target.shifted)));
    assert_eq!(shown, [(Health::Healthy, false), (Health::Healthy, true)]);
}

fn pod(annotations: Value, spec: Value) -> offramp_model::node::Pod {
    let status = json!({"startTime": "1970-01-01T00:00:00Z"});
    let pod = json!({"metadata": {"annotations": annotations}, "spec": spec, "status": status});
    convert::pod(serde_json::from_value(pod).unwrap())
}

#[test]
fn a_pod_can_ask_not_to_be_disrupted_for_a_time() {
    let at = offramp_model::cases::at;
    for (value, expected) in [
        ("true", [true, true]),
        ("30m", [true, false]),
        ("1h30m", [true, true]),
        ("0s", [false, false]),
        ("-5m", [false, false]),
        ("false", [false, false]),
    ] {
        let pod = pod(json!({"karpenter.sh/do-not-disrupt": value}), json!({"containers": []}));
        assert_eq!([1799, 1800].map(|second| pod.is_not_to_be_disrupted(at(second))), expected, "{value}");
    }
}

#[test]
fn a_pods_stop_delay_is_read_from_its_arguments_variables_and_hooks() {
    let nginx = json!({
        "name": "controller", "args": ["/nginx-ingress-controller", "--shutdown-grace-period=18"],
        "lifecycle": {"preStop": {"exec": {"command": ["/wait-shutdown"]}}},
    });
    let config = json!([{"name": "PROXY_CONFIG", "value": r#"{"terminationDrainDuration":"7s"}"#}]);
    let istio = json!({"name": "istio-proxy", "env": config, "restartPolicy": "Always"});
    for (spec, delay) in [
        (json!({"containers": [nginx, istio]}), 7),
        (json!({"containers": [nginx], "initContainers": [istio]}), 18),
    ] {
        assert_eq!(pod(json!({}), spec).stop_delays.on(80), StopDelay::Known(seconds(delay)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_binding_to_another_accounts_target_group_names_the_service_that_we_cannot_see_behind() {
    let stack = Stack::in_process();
    let cluster = cluster_with_each_kind_of_service(&stack);
    let [ours, theirs] = ["arn:targetgroup/ours/1", "arn:targetgroup/theirs/1"];
    cluster.state().bind(ours);
    cluster.state().bind(theirs);
    cluster.state().foreign_bindings.insert(theirs.into(), "database".into());

    let bindings = Workloads(&stack.offramp("drain").cluster.unwrap()).bindings().await.unwrap();
    assert!(bindings.name(&ours.to_owned().into()));
    let listed = services(&stack).await.unwrap();
    let unreadable = bindings.unreadable(&[], &listed);
    let shown = Vec::from_iter(unreadable.iter().map(|(id, service)| format!("{id} {service}")));
    assert_eq!(shown, ["theirs default/database"]);
}
