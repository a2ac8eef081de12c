//! A new stack hooks its node groups, and says so when a hook or the gate's webhook has gone.

use offramp_tests::{
    gate::LiveCluster,
    kubernetes::paused::ApiServer,
    sim::{Fault, Kind, STACK},
    sleep,
    stack::{Stack, scheduled},
};
use serde_json::{Value, json};

use super::{assert_says, metric};
use crate::stack_with_cluster;

fn add_unhooked(stack: &Stack, name: &str, tags: &[(&str, &str)]) {
    let mut world = stack.world();
    let group = world.add_group(name);
    group.hooks.clear();
    group.tags.extend(tags.iter().map(|(key, value)| ((*key).to_owned(), (*value).to_owned())));
}

fn hooked(stack: &Stack) -> Vec<String> {
    let world = stack.world();
    world
        .groups
        .values()
        .filter(|group| group.hooks.contains_key(STACK))
        .map(|group| group.name.clone())
        .collect()
}

#[tokio::test(start_paused = true)]
async fn a_new_stack_hooks_its_node_groups_within_a_minute_but_none_that_opts_out() {
    let stack = Stack::in_process();
    ApiServer::serve(&stack);
    add_unhooked(&stack, "workers", &[("eks:cluster-name", "prod")]);
    add_unhooked(&stack, "batch", &[("eks:cluster-name", "prod"), ("offramp/hook", " None")]);
    add_unhooked(&stack, "theirs", &[]);
    stack.run_schedule(55.0);
    sleep(60.0).await;
    assert_eq!((hooked(&stack), stack.errors()), (vec!["workers".to_owned()], vec![]));
}

#[tokio::test(start_paused = true)]
async fn no_hook_is_installed_until_drain_has_reached_the_cluster() {
    let stack = Stack::in_process();
    let cluster = ApiServer::serve(&stack);
    add_unhooked(&stack, "workers", &[("eks:cluster-name", "prod")]);
    cluster.state().intercept(|_, _| Some(Fault::Denied));
    stack.set("INSTALL_HOOKS", true).run_schedule(0.0);
    sleep(150.0).await;
    assert_eq!(hooked(&stack), [""; 0]);
    cluster.state().heal();
    sleep(60.0).await;
    assert_eq!(hooked(&stack), ["workers"]);
}

#[tokio::test]
async fn the_nodes_of_a_group_that_lost_its_hook_are_unprotected_if_they_are_targets() {
    let stack = Stack::of_binaries().await;
    let [by_id, by_address, _no_target] = [(); 3].map(|()| stack.world().launch());
    let address = stack.world().instance(&by_address).address.clone();
    stack.world().add_balancer("web", Kind::Alb, 30).with(&[&by_id]);
    stack.world().add_balancer("api", Kind::Alb, 30).with(&[&address]);
    stack.world().workers().tags.insert("offramp/hook".into(), STACK.into());
    // Each change of a setting starts a new process, which counts at once.
    let count = async |installs: bool| {
        metric(stack.set("INSTALL_HOOKS", installs), "drain", "UnprotectedNodes").await
    };

    assert_eq!((count(false).await, stack.world().count("elasticloadbalancing")), (Some(0.0), 0));
    stack.world().workers().hooks.clear();
    assert_eq!(count(false).await, Some(2.0));
    stack.world().fail("PutLifecycleHook", "", Fault::Denied);
    assert_eq!(count(true).await, Some(2.0));
    // A zero would clear the alarm on no evidence.
    stack.world().fail("DescribeTargetHealth", "", Fault::Denied);
    assert_eq!(count(false).await, None);
    stack.world().heal();
    stack.world().fail("DescribeLifecycleHooks", "", Fault::Denied);
    assert_eq!(count(false).await, None);
    stack.world().heal();
    assert_eq!(count(true).await, Some(0.0));
}

#[tokio::test]
async fn the_nodes_are_unprotected_while_the_gates_webhook_is_missing() {
    let live = LiveCluster::start(2, 30).await;
    live.cluster.add_node().await;
    let count =
        async |mode: &str| metric(live.stack.set("GATE_MODE", mode), "drain", "UnprotectedNodes").await;
    live.install_webhook().await;
    assert_eq!(count("act").await, Some(0.0));
    let path = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/offramp-gate";
    live.cluster.send("DELETE", path, Value::Null).await;
    assert_eq!([count("act").await, count("off").await], [Some(2.0), Some(0.0)]);
}

#[tokio::test(start_paused = true)]
async fn only_one_minute_in_five_looks_for_unprotected_nodes() {
    let stack = Stack::in_process();
    let node = stack.world().launch();
    let cluster = ApiServer::serve(&stack);
    cluster.state().gate_webhook_removed = true;
    stack.world().add_balancer("web", Kind::Alb, 30).with(&[&node]);
    stack.set("GATE_MODE", "act").run_schedule(0.0);
    sleep(590.0).await;
    let looks = cluster.state().requests.iter().filter(|request| request.name == "offramp-gate").count();
    assert_eq!((looks, stack.world().count("DescribeTargetHealth"), stack.errors()), (2, 2, vec![]));
}

#[tokio::test]
async fn hooks_install_says_what_is_true_when_no_group_is_ours_and_takes_one_by_name() {
    let stack = Stack::of_binaries().await;
    add_unhooked(&stack, "workers", &[]);
    add_unhooked(&stack, "batch", &[("offramp/hook", "none")]);
    stack.invoke("drain", scheduled()).await.unwrap();
    let install = async |flags: &str| stack.cli(&format!("hooks install --stack offramp {flags}")).await;

    let none = install("").await;
    assert_says(&none, 1, &["--group"]);
    assert!(!none.err.contains("--cluster"), "{none:#?}");
    assert_says(&install("--group wrokers").await, 1, &["no Auto Scaling group", "wrokers"]);
    assert_says(&install("--group batch").await, 1, &["offramp/hook=none"]);
    assert_eq!(install("--group workers --json").await.json(), json!({"installed": ["workers"]}));
    let tag = stack.world().workers().tags["offramp/hook"].clone();
    assert_eq!((hooked(&stack), tag.as_str()), (vec!["workers".to_owned()], STACK));
    assert_says(&install("--group workers").await, 0, &["No hook was written"]);
}

#[tokio::test]
async fn a_cluster_with_only_karpenter_needs_no_hook() {
    let (stack, _cluster) = stack_with_cluster().await;
    stack.world().groups.clear();
    stack.invoke("drain", scheduled()).await.unwrap();
    for command in ["hooks install", "hooks list"] {
        let printed = stack.cli(&format!("{command} --stack offramp")).await;
        assert_says(&printed, 0, &["prod has no Auto Scaling group", "Karpenter"]);
    }
    assert_says(&stack.cli("hooks install --cluster pord").await, 1, &["no cluster named pord"]);
}
