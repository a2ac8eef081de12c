//! Each check, broken in turn, with its fix printed.

use offramp_tests::{
    sim::{Fault, Hook, Kind, STACK, VPC, World},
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
        let healthy = stack.cli(&format!("doctor --stack {STACK} --vpc {VPC}")).await;
        assert_eq!((healthy.code, healthy.out.as_str()), (0, "No problem found.\n"), "{healthy:?}");
        breakage(&mut stack.world());
        assert_prints(&stack, "", check, fix).await;
    }
}

#[tokio::test(start_paused = true)]
async fn in_the_function_finds_any_right_that_its_role_lacks_and_changes_nothing() {
    for action in template::actions("drain").unwrap() {
        let stack = Stack::in_process();
        stack.set("INSTALL_HOOKS", true).set("CLUSTER_NAME", "prod");
        stack.world().intercept(move |_, request| (request.action == *action).then_some(Fault::Denied));
        let response = stack.invoke("drain", sample("doctor")).await.unwrap();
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
    let delayed = json!({"containers": [{"name": "it", "image": "none", "lifecycle": {"preStop": {"sleep": {"seconds": 1}}}}]});
    let careful = cluster.add_pod("careful", &node, delayed).await;
    let hasty = cluster.add_pod("hasty", &node, json!({})).await;
    cluster.add_pod("web", &node, json!({})).await;
    stack.world().add_balancer("ip", Kind::Alb, 30).with(&[&careful]);
    assert_eq!(in_function().await, json!({"findings": [], "failures": []}));

    stack.world().balancer("ip").with(&[&hasty]);
    let service = json!({"metadata": {"name": "web"}, "spec": {"type": "NodePort", "selector": {"app": "web"}, "ports": [{"port": 80}]}});
    cluster.create("/api/v1/namespaces/default/services", service).await;
    prints("no-prestop-delay", "preStop").await;
    assert_eq!(
        Vec::from_iter(
            in_function().await["findings"].as_array().unwrap().iter().map(|it| it["subject"].clone())
        ),
        ["default/hasty", "default/web"]
    );

    let (karpenter, _) = cluster.add_node().await;
    stack.world().instance(&karpenter).group = None;
    prints("node-uncovered", "preStop delay").await;

    let entries = |groups: Option<Vec<String>>| {
        stack.world().cluster.as_mut().unwrap().access_entries =
            groups.map(|it| ("operator".into(), it)).into_iter().collect()
    };
    cluster
        .send("DELETE", "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/offramp-drain", Value::Null)
        .await;
    assert_has(&in_function().await["findings"], "does not let us create pods/eviction");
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
