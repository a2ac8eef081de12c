//! `doctor`'s answer for each workload, on a real API server.

use offramp_tests::{
    kubernetes::{
        Kubernetes,
        paused::{ApiServer, Pod},
        sample_workloads,
    },
    sim::{Fault, Kind, OTHER_VPC, VPC},
    stack::{Printed, Stack, scheduled},
};
use serde_json::{Value, json};

use crate::{assert_has, stack_with_cluster};

async fn doctor(stack: &Stack, flags: &str) -> Printed {
    stack.cli(&format!("doctor --vpc {VPC} --cluster prod {flags}")).await
}

/// Each as its verdict and its name.
fn verdicts(answer: &Value) -> Vec<String> {
    let shown = |row: &Value| format!("{} {}", row["verdict"], row["workload"]).replace('"', "");
    answer["workloads"].as_array().unwrap().iter().map(shown).collect()
}

fn row<'a>(answer: &'a Value, name: &str) -> &'a Value {
    let mut rows = answer["workloads"].as_array().unwrap().iter();
    rows.find(|row| row["workload"].as_str().unwrap().ends_with(name)).unwrap()
}

async fn two_nodes(labels: Value) -> (Stack, Kubernetes, Vec<(String, String)>) {
    let (stack, cluster) = stack_with_cluster().await;
    let labels = json!({"metadata": {"labels": labels}});
    let nodes = vec![cluster.add_node_with(labels.clone()).await, cluster.add_node_with(labels).await];
    (stack, cluster, nodes)
}

#[tokio::test]
async fn leads_with_the_worst_workloads_each_with_its_fix_in_80_columns() {
    let (stack, cluster, nodes) = two_nodes(json!({})).await;
    sample_workloads::add(&stack, &cluster, &nodes).await;
    let printed = doctor(&stack, "--json").await;
    let answer = printed.json();
    assert_eq!(
        verdicts(&answer),
        [
            "at_risk default/deployment/admin",
            "at_risk default/deployment/ingress-nginx-controller",
            "at_risk default/deployment/backend",
            "at_risk default/deployment/search",
            "protected default/deployment/checkout",
        ]
    );
    let nginx = row(&answer, "ingress-nginx-controller");
    assert_eq!((printed.code, &nginx["balancers"]), (1, &json!(["edge"])));
    assert_has(&nginx["fix"], "--shutdown-grace-period=5");
    assert_has(&row(&answer, "backend")["fix"], "a preStop that sleeps for 5 s");
    assert_has(&row(&answer, "search")["why"], "a stop delay of 15 s, and it has 0 s");
    assert_has(&row(&answer, "admin")["why"], "no second Ready pod");
    assert_eq!(row(&answer, "checkout")["fix"], Value::Null);
    let problems =
        answer["findings"].as_array().unwrap().iter().filter(|found| found["severity"] == "problem");
    assert_eq!(problems.count(), 4);

    stack.invoke("drain", scheduled()).await.unwrap();
    let text = stack.cli("doctor --stack offramp").await.out;
    assert!(text.starts_with("VERDICT") && text.ends_with("4 at risk, 0 unknown, 1 protected.\n"), "{text}");
    assert!(text.lines().all(|line| line.len() <= 80), "{text}");
    assert_eq!(text.matches("--shutdown-grace-period").count(), 1, "{text}");

    let ignoring = doctor(&stack, "--json --ignore no-prestop-delay,lone-replica").await;
    assert_eq!((ignoring.code, verdicts(&ignoring.json())), (0, verdicts(&answer)));
}

#[tokio::test]
async fn names_a_budget_that_keeps_a_workloads_only_replica() {
    let (stack, cluster, nodes) = two_nodes(json!({})).await;
    cluster.start_controller_manager();
    let sleeping = json!({"containers": [{"name": "it", "image": "none", "lifecycle": {"preStop": {"sleep": {"seconds": 15}}}}], "terminationGracePeriodSeconds": 30});
    let address = cluster.add_pod("web", &nodes[0].1, sleeping).await;
    stack.world().add_balancer("web", Kind::Alb, 30).with(&[&address]);
    cluster.add_budget("keep", "web", 1).await;
    let printed = doctor(&stack, "").await;
    assert_eq!(printed.code, 1);
    for part in
        ["at_risk    default/web", "[lone-replica]", "PodDisruptionBudget keep", "[budget-never-allows]"]
    {
        assert_has(&printed.out, part);
    }
}

#[tokio::test]
async fn karpenter_needs_the_gate_only_for_nodes_that_are_targets() {
    let (stack, cluster, nodes) = two_nodes(json!({"karpenter.sh/nodepool": "default"})).await;
    nodes.iter().for_each(|(instance, _)| stack.world().instance(instance).group = None);
    stack.world().groups.clear();
    let addresses =
        sample_workloads::add_replicas(&cluster, "checkout", &nodes, sample_workloads::app(15)).await;
    stack.world().add_balancer("checkout", Kind::Alb, 30).with(&[&addresses[0], &addresses[1]]);
    stack.invoke("drain", scheduled()).await.unwrap();
    let printed = stack.cli("doctor --stack offramp").await;
    assert!(printed.code == 0 && printed.out.ends_with("No problem found.\n"), "{printed:#?}");
    assert!(printed.out.contains("protected  default/deployment/checkout") && !printed.out.contains("gate"));

    for (app, port) in [("web", 30_080), ("api", 30_081)] {
        sample_workloads::add_replicas(&cluster, app, &nodes, sample_workloads::app(5)).await;
        cluster
            .add_service(app, json!({"type": "NodePort", "ports": [{"port": 80, "nodePort": port}]}))
            .await;
        stack
            .world()
            .add_balancer(app, Kind::Alb, 30)
            .register(&nodes[0].0, port)
            .register(&nodes[1].0, port);
    }
    let answer = stack.cli("doctor --stack offramp --json").await.json();
    let [finding] = &answer["findings"].as_array().unwrap()[..] else { panic!("{answer:#}") };
    assert_eq!(finding["subject"], "default/deployment/api, default/deployment/web");
    assert_has(&finding["fix"], "GateMode=act");
    assert_eq!(row(&answer, "checkout")["verdict"], "protected");
}

/// Two `ip` targets of `shop` that have their delay, on the paused clock.
fn protected_app() -> (Stack, ApiServer) {
    let stack = Stack::in_process();
    let nodes = [(); 2].map(|()| stack.world().launch());
    let cluster = ApiServer::serve(&stack);
    stack.world().add_balancer("shop", Kind::Alb, 30);
    for node in &nodes {
        let pod = Pod { app: "shop".into(), pre_stop: 15, ..Pod::new(&format!("shop-{node}")) };
        let address = cluster.add_pod(node, pod);
        stack.world().balancer("shop").with(&[&address]);
    }
    (stack, cluster)
}

async fn foreseen(stack: &Stack) -> Vec<String> {
    let found = offramp_shared::doctor::foresee(&stack.offramp("operator"), &mut Vec::new()).await.unwrap();
    verdicts(&json!({"workloads": found.workloads}))
}

#[tokio::test(start_paused = true)]
async fn a_read_that_fails_leaves_no_workload_protected() {
    for resource in ["poddisruptionbudgets", "targetgroupbindings"] {
        let (stack, cluster) = protected_app();
        assert_eq!(foreseen(&stack).await, ["protected default/replicaset/shop"]);
        cluster.state().intercept(move |_, request| (request.resource == resource).then_some(Fault::Denied));
        assert_eq!(foreseen(&stack).await, ["unknown default/replicaset/shop"], "{resource}");
    }
    let (stack, _cluster) = protected_app();
    stack.world().add_balancer("unread", Kind::Nlb, 30);
    stack.world().fail("DescribeTargetHealth", "unread", Fault::Denied);
    assert_eq!(foreseen(&stack).await, ["unknown default/replicaset/shop"]);
}

#[tokio::test(start_paused = true)]
async fn follows_a_binding_into_another_vpc_and_no_target_group_that_has_no_load_balancer() {
    let (stack, cluster) = protected_app();
    stack.world().balancer("shop").vpc = OTHER_VPC;
    assert_eq!(foreseen(&stack).await, [""; 0]);
    let arn = stack.world().balancer("shop").arn();
    cluster.state().bind(&arn);
    assert_eq!(foreseen(&stack).await, ["protected default/replicaset/shop"]);
    stack.world().balancer("shop").attached = false;
    assert_eq!(foreseen(&stack).await, [""; 0]);

    cluster.state().inner_services.insert("shop".into());
    cluster.state().bind("arn:targetgroup/theirs/1");
    cluster.state().foreign_bindings.insert("arn:targetgroup/theirs/1".into(), "shop".into());
    assert_eq!(foreseen(&stack).await, ["unknown default/replicaset/shop"]);
}
