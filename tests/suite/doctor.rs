//! Each check, broken in turn, with its fix printed.

use offramp_tests::{
    kubernetes::node_object,
    sim::{ApiServer, Fault, Hook, Kind, OTHER_VPC, Quirk, STACK, VPC, World},
    stack::Stack,
    template,
};
use serde_json::{Value, json};

use crate::{assert_has, sample, stack_with_cluster};

async fn assert_prints(stack: &Stack, flags: &str, check: &str, fix: &str) {
    let printed = stack.cli(&format!("doctor --stack {STACK} --vpc {VPC} {flags}")).await;
    let lines: Vec<&str> = printed.out.lines().collect();
    let found = lines
        .windows(2)
        .any(|pair| pair[0].starts_with(&format!("problem[{check}]")) && pair[1].contains(fix));
    assert!(found && printed.code == 1, "no {check} with {fix:?}: {printed:#?}");
}

#[tokio::test]
async fn finds_each_fault_in_hooks_and_load_balancers() {
    fn set_hook(world: &mut World, hook: Hook) {
        world.workers().hooks.insert(STACK.into(), hook);
    }
    type Breakage = fn(&mut World);
    let cases: [(&str, &str, Breakage); 9] = [
        ("hook-missing", "offramp hooks install", |it| it.workers().hooks.clear()),
        ("hook-missing", "another name", |it| set_hook(it, Hook { on_terminate: false, ..Hook::SOUND })),
        ("hook-short", "offramp hooks install", |it| {
            set_hook(it, Hook { heartbeat_seconds: 60, ..Hook::SOUND })
        }),
        ("hook-abandons", "offramp hooks install", |it| set_hook(it, Hook { abandons: true, ..Hook::SOUND })),
        ("bad-deadline-tag", "whole number", |it| {
            drop(it.workers().tags.insert("offramp/max-drain-seconds".into(), "5m".into()))
        }),
        ("delay-above-deadline", "raise MaxDrainSeconds", |it| it.balancer("web").delay = 3600),
        ("classic-draining-off", "connection-draining-enabled", |it| it.balancer("legacy").delay = 0),
        ("network", "VPC endpoint", |it| it.fail("DescribeAutoScalingInstances", "", Fault::ServerError)),
        ("table", "deploy the stack", |it| it.fail("Query", "", Fault::Refused("ResourceNotFoundException"))),
    ];
    for (check, fix, breakage) in cases {
        let stack = Stack::of_binaries().await;
        stack.world().workers().tags.insert("offramp/hook".into(), STACK.into());
        stack.world().add_balancer("web", Kind::Alb, 300);
        stack.world().add_balancer("legacy", Kind::Classic, 300);
        stack.invoke("drain", offramp_tests::stack::scheduled()).await.unwrap();
        let healthy = stack.cli(&format!("doctor --stack {STACK} --vpc {VPC}")).await;
        assert_eq!((healthy.code, healthy.out.as_str()), (0, "No problem found.\n"), "{healthy:?}");
        breakage(&mut stack.world());
        assert_prints(&stack, "", check, fix).await;
    }
}

#[tokio::test(start_paused = true)]
async fn in_each_function_finds_any_right_that_its_role_lacks_and_changes_nothing() {
    let rights = |function| template::actions(function).unwrap().iter().map(move |action| (function, action));
    for (function, action) in template::FUNCTIONS.into_iter().flat_map(rights) {
        let stack = Stack::in_process();
        let orphan = stack.world().leak();
        stack.world().eni(&orphan).tag("offramp/orphaned-since", "2020-01-01T00:00:00Z");
        stack.set("INSTALL_HOOKS", true).set("CLUSTER_NAME", "prod");
        stack.world().intercept(move |_, request| (request.action == *action).then_some(Fault::Denied));
        let response = stack.invoke(function, sample("doctor")).await.unwrap();
        assert_has(&response["findings"], &format!("allow {action}"));
        assert_eq!(response["failures"], json!([]));
        let world = stack.world();
        let succeeded =
            |write: &&str| world.calls.iter().any(|call| call.action == *write && call.error.is_none());
        assert!(!world.writes().iter().any(succeeded) && world.table.is_empty());
    }
}

#[tokio::test]
async fn finds_each_fault_in_the_cluster() {
    let (stack, cluster) = stack_with_cluster().await;
    let (_, node) = cluster.add_node().await;
    let in_function = async || stack.invoke("drain", sample("doctor")).await.unwrap();
    let prints = async |check, fix| assert_prints(&stack, "--cluster prod", check, fix).await;
    let sleeping = |seconds: u32| {
        json!({
            "containers": [{"name": "it", "image": "none", "lifecycle": {"preStop": {"sleep": {"seconds": seconds}}}}],
            "readinessGates": [{"conditionType": "target-health.elbv2.k8s.aws/ip"}],
            "terminationGracePeriodSeconds": 30,
        })
    };
    let careful = cluster.add_pod("careful", &node, sleeping(15)).await;
    let hasty = cluster.add_pod("hasty", &node, sleeping(1)).await;
    cluster.add_pod("web", &node, json!({})).await;
    stack.world().add_balancer("ip", Kind::Alb, 30).with(&[&careful, "10.0.200.1"]);
    for function in template::FUNCTIONS {
        let response = stack.invoke(function, sample("doctor")).await.unwrap();
        assert_eq!(json!([response["findings"], response["failures"]]), json!([[], []]), "{function}");
    }
    for function in ["drain", "reap", "audit"] {
        let response = stack.set("VPC_ID", OTHER_VPC).invoke(function, sample("doctor")).await.unwrap();
        assert_has(&response["findings"], "the cluster prod is in vpc-0123456789abcdef0, but VpcId");
    }
    stack.set("VPC_ID", VPC);

    stack.world().balancer("ip").with(&[&hasty]);
    let service = json!({"metadata": {"name": "web"}, "spec": {"type": "LoadBalancer", "selector": {"app": "web"}, "ports": [{"port": 80}]}});
    cluster.create("/api/v1/namespaces/default/services", service).await;
    assert_eq!(
        Vec::from_iter(
            in_function().await["findings"].as_array().unwrap().iter().map(|it| it["subject"].clone())
        ),
        ["default/web", "default/hasty", "default/web"]
    );

    let (karpenter, _) = cluster.add_node().await;
    stack.world().instance(&karpenter).group = None;
    prints("node-uncovered", "offramp hooks install").await;

    let entries = |groups: Option<Vec<String>>| {
        stack.world().cluster.as_mut().unwrap().access_entries =
            groups.map(|it| ("operator".into(), it)).into_iter().collect()
    };
    cluster
        .send("DELETE", "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/offramp-drain", Value::Null)
        .await;
    assert_has(&in_function().await["findings"], "does not let us create pods/eviction");
    assert_has(&in_function().await["findings"], "does not let us create events");
    for (function, binding, right) in [
        ("reap", "clusterrolebindings/offramp-reap", "delete nodes"),
        ("audit", "namespaces/kube-system/rolebindings/offramp-audit", "get daemonsets"),
    ] {
        cluster.send("DELETE", &format!("/apis/rbac.authorization.k8s.io/v1/{binding}"), Value::Null).await;
        let names_it =
            async || stack.invoke(function, sample("doctor")).await.unwrap().to_string().contains(right);
        assert!(names_it().await || names_it().await, "{right}");
    }
    entries(Some(vec!["nobody".into()]));
    // The API server remembers a token, which changes each second.
    offramp_tests::sleep(1.1).await;
    prints("rbac", "kubectl apply -f deploy/rbac.yaml").await;
    entries(None);
    offramp_tests::sleep(1.1).await;
    prints("cluster-access", "access entry").await;
    drop(cluster);
    prints("cluster-access", "SubnetIds").await;
    stack.world().fail("DeregisterTargets", "", Fault::Denied);
    prints("iam", "allow elasticloadbalancing:DeregisterTargets").await;
}

#[tokio::test(start_paused = true)]
async fn says_not_proved_until_there_is_an_eni_that_a_dry_run_can_tell_by() {
    let stack = Stack::in_process();
    let not_proved = async || {
        let response = stack.invoke("sweep", sample("doctor")).await.unwrap();
        assert_eq!(response["findings"], json!([]));
        Vec::from_iter(response["not_proved"].as_array().unwrap().iter().map(|it| it["action"].clone()))
    };
    assert_eq!(not_proved().await, ["ec2:CreateTags", "ec2:DeleteNetworkInterface", "ec2:DeleteTags"]);
    let eni = stack.world().leak();
    assert_eq!(not_proved().await, ["ec2:DeleteNetworkInterface"]);
    stack.world().eni(&eni).tag("offramp/orphaned-since", "2020-01-01T00:00:00Z");
    assert_eq!(not_proved().await, [""; 0]);

    stack.world().eni(&eni).tags.clear();
    stack.world().answer_with("DeleteNetworkInterface", Quirk::DeniedBy("a service control policy"));
    let finding = stack.invoke("sweep", sample("doctor")).await.unwrap()["findings"][0].take();
    assert_has(&finding["detail"], "a service control policy");
    assert!(!finding["fix"].as_str().unwrap().starts_with("allow"));
}

#[tokio::test]
async fn catches_a_wrong_vpc_or_cluster_by_the_hooked_groups_and_ignores_a_check_on_request() {
    let stack = Stack::of_binaries().await;
    stack.world().launch();
    stack.world().workers().tags.insert("eks:cluster-name".into(), "prod".into());
    assert_prints(&stack, "--cluster prdo", "wrong-cluster", "ClusterName").await;
    let doctor = async |flags: &str| stack.cli(&format!("doctor --vpc {OTHER_VPC} {flags}")).await;
    let printed = doctor("").await;
    assert!(printed.code == 1 && printed.out.contains("problem[wrong-vpc]"), "{printed:?}");
    assert_has(&printed.err, "autoscaling:CompleteLifecycleAction");
    assert_eq!(doctor("--ignore Wrong-VPC,iam").await.code, 0);
    assert_eq!(doctor("--ignore wrong-vcp").await.code, 2);
}

#[tokio::test(start_paused = true)]
async fn ten_thousand_pods_are_counted_by_workload_and_a_long_grace_is_named() {
    let stack = Stack::in_process();
    let server = ApiServer::serve(&stack);
    server.add("services", json!({"metadata": {"name": "all", "namespace": "shop"}, "spec": {"type": "LoadBalancer", "selector": {"tier": "web"}, "ports": [{"port": 80, "nodePort": 30_080}]}}));
    let nodes = [(); 2].map(|()| stack.world().launch());
    let nodes = nodes.map(|instance| node_object(stack.world().instance(&instance)));
    nodes.iter().for_each(|node| server.add("nodes", node.clone()));
    for index in 0..10_000 {
        let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": format!("app{}-5d8f", index / 20), "uid": "1", "controller": true});
        let labels = json!({"tier": "web", "pod-template-hash": "5d8f"});
        let metadata = json!({"name": format!("pod-{index}"), "namespace": "shop", "labels": labels, "ownerReferences": [owner]});
        let spec = json!({"containers": [{"name": "web"}], "nodeName": nodes[index % 2]["metadata"]["name"]});
        let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
        server.add("pods", json!({"metadata": metadata, "spec": spec, "status": status}));
    }
    for (name, grace) in [("db", 1800), ("cache", 900)] {
        let spec = json!({"containers": [], "terminationGracePeriodSeconds": grace});
        server.add("pods", json!({"metadata": {"name": name, "namespace": "shop"}, "spec": spec}));
    }
    let response = stack.invoke("drain", sample("doctor")).await.unwrap();
    assert!(response.to_string().len() < 15_000);
    let findings = response["findings"].as_array().unwrap();
    assert_eq!((findings.len(), &findings[0]["subject"]), (12, &json!("shop/deployment/app0")));
    assert_has(&findings[10]["detail"], "500 in all");
    assert_eq!(json!([findings[11]["check"], findings[11]["subject"]]), json!(["long-grace", "shop/db"]));
    assert_has(&findings[11]["fix"], "MaxDrainSeconds to 3600");
}
