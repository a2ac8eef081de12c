//! What the command may call well, and what it must say that it did not look at.

use offramp_tests::gate::LiveCluster;

use super::*;

async fn doctor(stack: &Stack) -> Printed {
    stack.invoke("drain", scheduled()).await.unwrap();
    stack.cli("doctor --stack offramp").await
}

#[track_caller]
fn assert_prints(printed: &Printed, code: i32, parts: &[&str]) {
    assert!(
        printed.code == code && parts.iter().all(|it| printed.out.contains(it)),
        "{parts:?}: {printed:#?}"
    );
}

#[tokio::test]
async fn karpenters_nodes_are_covered_only_while_the_gate_really_holds() {
    let it = LiveCluster::start(1, 30).await;
    let (stack, (instance, node)) = (&it.stack, &it.nodes[0]);
    stack.world().instance(instance).group = None;
    stack.world().groups.clear();
    it.cluster.patch_node(node, json!({"metadata": {"labels": {"karpenter.sh/nodepool": "default"}}})).await;
    stack.world().cluster.as_mut().unwrap().egress_mode = Some("CUSTOMER_ROUTED");
    let uninstalled = doctor(stack).await;
    it.install_webhook().await;
    let covered = doctor(stack).await;
    assert_prints(&covered, 0, &["note[not-checked] web", "No problem found in what was checked."]);
    assert!(!covered.out.contains("CUSTOMER_ROUTED"));
    assert_prints(&uninstalled, 1, &["problem[node-uncovered]", "CUSTOMER_ROUTED"]);
    stack.set("MODE", "observe");
    assert_prints(&doctor(stack).await, 1, &["problem[node-uncovered]", "only observes until drain acts"]);
}

#[tokio::test]
async fn doctor_names_both_settings_when_cluster_autoscaler_would_not_wait_for_tied_pods() {
    let it = LiveCluster::start(1, 30).await;
    let (stack, (instance, node)) = (&it.stack, &it.nodes[0]);
    it.install_webhook().await;
    stack.world().add_balancer("slow", Kind::Alb, 300).register(instance, 30_080);
    let spec = json!({"type": "NodePort", "externalTrafficPolicy": "Local", "ports": [{"port": 80, "nodePort": 30_080}]});
    it.cluster
        .create("/api/v1/namespaces/default/services", json!({"metadata": {"name": "web"}, "spec": spec}))
        .await;
    assert!(!doctor(stack).await.out.contains("-cap]"));
    it.cluster.add_pod("cluster-autoscaler-5d8f", node, json!({})).await;
    assert_prints(&doctor(stack).await, 1, &["GateAutoscalerHoldSeconds to 360", "--max-pod-eviction-time"]);

    let policy = json!({"spec": {"externalTrafficPolicy": "Cluster"}});
    it.cluster.send("PATCH", "/api/v1/namespaces/default/services/web", policy).await;
    assert_prints(&doctor(stack).await, 0, &["No problem found"]);
    stack.world().balancer("slow").delay = 600;
    assert_prints(&doctor(stack).await, 1, &["problem[gate-cap] slow", "GateMaxHoldSeconds to 660"]);
}

#[tokio::test]
async fn a_stack_that_protects_nothing_is_a_problem_and_an_unhooked_group_is_named() {
    let stack = Stack::of_binaries().await;
    stack.world().launch();
    stack.world().workers().hooks.clear();
    assert_prints(&doctor(&stack).await, 1, &["problem[unprotected] offramp: nothing is protected"]);
    let partly = ["note[not-checked] workers", "No problem found in what was checked."];
    assert_prints(&stack.cli(&format!("doctor --vpc {VPC}")).await, 0, &partly);
    stack.world().add_group("hooked");
    assert_prints(&doctor(&stack).await, 0, &partly);
}

#[tokio::test]
async fn sweep_reports_ciliums_leaks_deletes_them_only_as_that_kind_and_says_what_it_did_not_count() {
    let stack = Stack::of_binaries().await;
    for tagged in [true, true, false] {
        let mut world = stack.world();
        let (dead, more) = (world.forgotten_instance(), Vec::from_iter((0..9).map(|_| world.next_address())));
        world.add_cilium_eni(&dead, tagged).addresses.extend(more);
    }
    let live = stack.world().launch();
    stack.world().add_cilium_eni(&live, true);
    stack.world().add_eni("another CNI's");
    let sweep =
        async |flags: &str| stack.cli(&format!("sweep --vpc {VPC} --sweep-grace-seconds 0 {flags}")).await;
    assert_prints(
        &sweep("").await,
        1,
        &[
            "Leaked ENIs hold 30 addresses",
            "leaves out 1 addresses on 1",
            "1 unattached ENIs of no known owner",
        ],
    );
    assert_prints(
        &sweep("--apply --wait --sweep-kinds cni").await,
        1,
        &["Freed 0 addresses", "the kind cilium is not enabled"],
    );
    assert_prints(&sweep("--apply --wait --sweep-kinds cilium").await, 0, &["Freed 30 addresses"]);
}

#[tokio::test]
async fn audit_says_that_it_did_not_judge_max_pods_under_another_cni() {
    let (stack, cluster) = stack_with_cluster().await;
    cluster.add_node().await;
    let audit = async || stack.cli(&format!("audit {ALL}")).await;
    assert_prints(&audit().await, 0, &["max-pods: it was not judged on 1 of 1", "in what was checked."]);
    assert_has(stack.cli(&format!("subnets {ALL}")).await.err, "the VPC CNI was not found");
    cluster.set_cni(&[]).await;
    assert_eq!(audit().await.out, "No problem found.\n");
    cluster.add_node_with(json!({"metadata": {"labels": {"node.kubernetes.io/instance-type": null}}})).await;
    assert_prints(&audit().await, 0, &["not judged on 1 of 2 nodes: their instance type"]);
}

#[tokio::test]
async fn an_older_cni_may_keep_the_trunks_slot_on_a_type_that_takes_no_trunk() {
    let (stack, cluster) = stack_with_cluster().await;
    let labels = json!({"node.kubernetes.io/instance-type": "t3.medium"});
    cluster
        .add_node_with(json!({"metadata": {"labels": labels}, "status": {"allocatable": {"pods": "17"}}}))
        .await;
    cluster.set_cni(&[("ENABLE_POD_ENI", "true")]).await;
    for (version, is_noted) in [("v1.18.3-eksbuild.1", true), ("v1.21.1", false)] {
        let env = json!([{"name": "ENABLE_POD_ENI", "value": "true"}]);
        let pod = json!({"containers": [{"name": "aws-node", "image": format!("amazon-k8s-cni:{version}"), "env": env}]});
        let path = "/apis/apps/v1/namespaces/kube-system/daemonsets/aws-node";
        cluster.send("PATCH", path, json!({"spec": {"template": {"spec": pod}}})).await;
        let (audit, max_pods) =
            (stack.cli(&format!("audit {ALL}")).await, stack.cli(&format!("max-pods t3.medium {ALL}")).await);
        let noted = [audit.out.contains("12 may be the limit"), max_pods.err.contains("12 pods may be")];
        assert_eq!((audit.code, noted), (0, [is_noted; 2]), "{audit:#?}");
    }
}

#[tokio::test]
async fn a_subnet_with_no_free_prefix_is_a_problem_once_a_nodes_eni_is_in_it_and_that_eni_is_in_use() {
    let (stack, cluster) = stack_with_cluster().await;
    let (instance, node) = cluster.add_node().await;
    cluster.set_cni(&[("ENABLE_PREFIX_DELEGATION", "true")]).await;
    let addresses = Vec::from_iter((1..15).map(|block| format!("10.1.0.{}", block * 16 + 5)));
    let eni = {
        let mut world = stack.world();
        let subnet = world.add_subnet("10.1.0.0/24", "us-east-1a");
        world.subnets.get_mut(&subnet).unwrap().tags.insert("kubernetes.io/role/cni".into(), "1".into());
        let addresses = Vec::from_iter(addresses.iter().map(String::as_str));
        world.add_eni_at(&format!("aws-K8S-{instance}"), &addresses).id.clone()
    };
    let run = async |command: &str| stack.cli(&format!("{command} {ALL}")).await;
    assert_prints(&run("audit").await, 0, &["note[low-prefixes]"]);
    assert_prints(&run("subnets").await, 0, &["deleting it alone frees 14"]);
    stack.world().eni(&eni).attached = Some((instance, 1));
    let (audit, subnets) = (run("audit").await, run("subnets").await);
    assert!(
        audit.out.contains("problem[low-prefixes]")
            && subnets.out.contains(&format!("14 prefixes; it is in use by {node}")),
        "{audit:#?} {subnets:#?}"
    );
    assert_eq!(run("subnets --json").await.json()[1]["blocking_enis"][0]["used_by"], node);
}

#[tokio::test]
async fn a_setting_that_a_newer_stack_stored_troubles_only_the_command_that_uses_it() {
    let stack = Stack::of_binaries().await;
    stack.set("SWEEP_KINDS", "cni").set("GATE_MODE", "off").invoke("drain", scheduled()).await.unwrap();
    let store = |old: &str, new: &str| {
        let mut world = stack.world();
        let text = &mut world.table.get_mut(&("settings".into(), "settings".into())).unwrap()["json"]["S"];
        *text = json!(text.as_str().unwrap().replace(old, new));
    };
    let code = async |command: &str| stack.cli(&format!("{command} --stack offramp")).await.code;
    store("\"cni\"", "\"cni,calico\"");
    for command in ["status", "doctor", "audit", "subnets", "hooks list", "sweep --sweep-kinds cni"] {
        assert_eq!(code(command).await, 0, "{command}");
    }
    assert_one_error(&stack.cli("sweep --stack offramp").await, 2, "the stack's OFFRAMP_SWEEP_KINDS");
    store("\"off\"", "\"shadow\"");
    assert_eq!([code("status").await, code("audit").await], [0, 0]);
}

#[tokio::test]
async fn a_time_as_drain_prints_it_is_that_time_of_day_and_a_gate_url_needs_its_token() {
    let stack = Stack::of_binaries().await;
    let (since, bare) = (
        stack.cli(&format!("status --since 11:14:31 {NO_CLUSTER}")).await,
        stack.cli("manifests --gate-url https://abc.lambda-url.us-east-1.on.aws/").await,
    );
    assert!(
        since.out.contains("T11:14:31Z") && bare.code == 2 && bare.err.contains("no token"),
        "{since:#?} {bare:#?}"
    );
}
