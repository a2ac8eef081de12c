//! The `offramp` command, as a real process.

use offramp_tests::{
    process,
    sim::{Fault, Kind, STACK, VPC, dummy_env},
    stack::{Printed, Stack, scheduled},
    until,
};
use serde_json::json;

use crate::{assert_has, stack_with_cluster};

const ALL: &str = "--stack offramp --vpc vpc-0123456789abcdef0 --cluster prod";

#[track_caller]
fn assert_one_error(printed: &Printed, code: i32, cause: &str) {
    assert_eq!((printed.code, printed.err.matches("error:").count()), (code, 1), "{printed:#?}");
    assert_has(&printed.err, cause);
}

#[tokio::test]
async fn plan_changes_nothing_and_restore_undoes_a_drain() {
    let (stack, cluster) = stack_with_cluster().await;
    let ((instance, node), (other, _)) = (cluster.add_node().await, cluster.add_node().await);
    cluster.start_controller_manager();
    cluster.start_kubelets();
    cluster.add_pod("db", &node, json!({"terminationGracePeriodSeconds": 30})).await;
    cluster.add_budget("strict", "db", 1).await;
    let address = stack.world().instance(&instance).address.clone();
    stack
        .world()
        .add_balancer("web", Kind::Alb, 2)
        .register(&instance, 8443)
        .register(&instance, 9090)
        .with(&[&other]);
    stack.world().add_balancer("legacy", Kind::Classic, 1).with(&[&instance, &other]);
    stack.world().add_balancer("ip", Kind::Alb, 1).with(&[&address, "10.0.200.1"]);
    let state = async || {
        let node = cluster.node(&node).await;
        let world = stack.world();
        let targets =
            world.balancers.values().flat_map(|it| &it.targets).filter(|(_, it)| it.deregistered.is_none());
        json!([
            node["metadata"]["labels"],
            node["metadata"]["annotations"],
            node["spec"],
            Vec::from_iter(targets.map(|it| it.0))
        ])
    };
    let before = state().await;

    let plan = stack.cli(&format!("plan {instance} {ALL} --json")).await;
    assert_eq!(
        (plan.code, &plan.json()["estimated_seconds"], &plan.json()["node"]),
        (1, &json!(32), &json!(node))
    );
    assert_eq!(
        plan.json()["pods"],
        json!([{"name": "default/db", "action": "evict", "grace_seconds": 30, "blocking_budgets": ["default/strict"]}])
    );
    assert_has(stack.cli(&format!("plan {instance} {ALL}")).await.out, "port 8443, port 9090");
    assert_eq!(stack.world().writes(), [""; 0]);
    assert_eq!(state().await, before);

    // By hand, the deadline overrides no budget.
    let blocked = stack.cli(&format!("drain {instance} {ALL} --max-drain-seconds 8")).await;
    assert!(blocked.code == 1 && cluster.is_live("db").await, "{blocked:#?}");
    assert_has(blocked.out, "the budget default/strict forbids it");
    cluster
        .send("DELETE", "/apis/policy/v1/namespaces/default/poddisruptionbudgets/strict", json!(null))
        .await;
    let drained = stack.cli(&format!("drain {instance} {ALL}")).await;
    assert_eq!(drained.code, 0, "{drained:#?}");
    assert_has(drained.err, "left every load balancer");
    stack.invoke("drain", scheduled()).await.unwrap();
    assert_eq!(cluster.node(&node).await["spec"]["unschedulable"], true);
    assert_eq!(stack.world().still_serving(&instance), [""; 0]);
    assert_eq!(stack.world().instance(&instance).state, "running");

    assert_eq!(stack.cli(&format!("restore {instance} {ALL}")).await.code, 0);
    assert_eq!(state().await, before);
    assert_one_error(&stack.cli(&format!("restore {instance} {ALL}")).await, 1, "no drain by hand to undo");
}

#[tokio::test]
async fn status_shows_what_a_drain_waits_for_and_release_ends_it() {
    let stack = Stack::of_binaries().await;
    let [node, other] = [(); 2].map(|()| stack.world().launch());
    stack.world().add_balancer("uploads", Kind::Alb, 3600).with(&[&node, &other]);
    stack.set("MAX_DRAIN_SECONDS", 40).route_events("drain");
    stack.world().scale_in(&node);
    until("status names the group", async || {
        stack.cli("status --stack offramp").await.out.contains("waits: it is leaving uploads")
    })
    .await;
    assert_one_error(
        &stack.cli(&format!("drain {node} --stack {STACK} --vpc {VPC}")).await,
        1,
        "the function is draining it",
    );

    assert_one_error(&stack.cli(&format!("release {other}")).await, 1, "is not waiting in the hook");
    assert_eq!(stack.cli("release --all --json").await.json(), json!({"released": [node]}));
    stack.kill_all();
    stack.world().table.remove(&("lease".into(), "lease".into()));
    stack.invoke("drain", scheduled()).await.unwrap();
    assert_eq!(stack.cli("status --stack offramp --json").await.json()[0]["outcome"], "gone");
    assert_has(stack.cli(&format!("status {node} --stack offramp")).await.out, "began to deregister");
}

#[tokio::test]
async fn hooks_are_listed_installed_and_removed() {
    let stack = Stack::of_binaries().await;
    stack.world().workers().hooks = [("theirs".into(), offramp_tests::sim::Hook::SOUND)].into();
    assert_one_error(&stack.cli("hooks install").await, 1, "tag a group offramp/hook=offramp");
    stack.world().workers().tags.insert("eks:cluster-name".into(), "prod".into());
    let listed = stack.cli("hooks list --cluster prod").await;
    assert!(listed.code == 1 && listed.out.contains("hook-missing"));
    assert_eq!(
        stack.cli("hooks install --cluster prod --json").await.json(),
        json!({"installed": ["workers"]})
    );
    assert_eq!(stack.cli("hooks list").await.code, 0);
    // At teardown the cluster may be gone already.
    assert_eq!(stack.cli("hooks remove").await.code, 0);
    assert_eq!(Vec::from_iter(stack.world().workers().hooks.keys().cloned()), ["theirs"]);
}

#[tokio::test]
async fn sweep_previews_then_waits_through_the_grace_and_prints_outside_text_as_text() {
    let stack = Stack::of_binaries().await;
    let [first, _, _] = [(); 3].map(|()| stack.world().leak());
    stack.world().add_eni("\u{9b}2J\nfake row\u{202e}");
    let sweep =
        async |flags: &str| stack.cli(&format!("sweep --vpc {VPC} --sweep-grace-seconds 1 {flags}")).await;

    let preview = sweep("").await;
    assert!(
        preview.code == 1
            && preview.out.contains(r"\u{9b}2J\nfake row\u{202e}")
            && !preview.out.contains('\u{1b}'),
        "{preview:?}"
    );
    assert_eq!(stack.world().writes(), [""; 0]);
    assert_eq!(
        sweep(&format!("{first} --apply --wait --json")).await.json()["effects"],
        json!({"deleted": 1})
    );
    let applied = sweep("--apply --wait --sweep-max-deletes 1").await;
    assert!(applied.code == 0 && applied.out.contains("Freed 2 addresses"), "{applied:?}");
    assert_eq!(sweep("").await.code, 0);
}

#[tokio::test]
async fn subnets_say_whether_todays_pods_would_fit_prefix_delegation() {
    let (stack, cluster) = stack_with_cluster().await;
    stack.world().subnets.clear();
    stack.world().add_subnet("10.0.0.0/26", "us-east-1a");
    let (_, node) = cluster.add_node().await;
    cluster.add_pod("web", &node, json!({})).await;
    cluster.add_pod("proxy", &node, json!({"hostNetwork": true})).await;
    let fit = async || stack.cli(&format!("subnets {ALL} --json")).await.json()[0]["zone_fit"].clone();
    assert_eq!(
        fit().await,
        json!({"zone": "us-east-1a", "pods": 1, "prefixes_needed": 2, "prefixes_free": 2, "fits": true})
    );
    stack.world().add_eni_at("", &["10.0.0.20"]);
    assert_eq!(fit().await["fits"], false);
    assert_has(stack.cli(&format!("subnets {ALL}")).await.out, "rx.r");
}

#[tokio::test]
async fn each_failure_gets_one_clear_message_and_what_could_be_read_is_shown_as_partial() {
    let stack = Stack::of_binaries().await;
    let node = stack.world().launch();
    stack.world().add_balancer("web", Kind::Alb, 30).with(&[&node]);
    for (missing, cause) in [("AWS_ACCESS_KEY_ID", "no AWS credentials"), ("AWS_REGION", "no AWS region")] {
        let mut env = dummy_env("operator", stack.endpoint());
        env.retain(|(name, _)| name != missing);
        assert_one_error(&Printed::run(&env, "max-pods m5.large").await, 1, cause);
    }
    for (arguments, code, cause) in [
        ("plan i-nope", 2, "not an instance id"),
        ("subnets", 2, "--vpc-id"),
        ("status", 2, "--stack"),
        ("release", 2, "--all"),
        ("sweep --wait", 2, "--apply"),
        (&format!("sweep --vpc {VPC} --sweep-kinds all"), 2, "OFFRAMP_SWEEP_KINDS"),
        (&format!("plan i-0000ffff --vpc {VPC}"), 1, "EC2 has no instance i-0000ffff"),
        (&format!("sweep eni-0000ffff --vpc {VPC}"), 1, "has no ENI eni-0000ffff"),
        ("status i-0000ffff --stack offramp", 1, "no drain on record"),
        ("status --stack other", 1, "in the table other"),
        ("audit --vpc vpc-0000ffff", 1, "does not exist"),
        ("max-pods m5.*", 1, "no instance type"),
    ] {
        assert_one_error(&stack.cli(arguments).await, code, cause);
    }
    let assert_partial = async |arguments: &str, shown: &str, cause: &str| {
        let printed = stack.cli(arguments).await;
        assert_one_error(&printed, 1, cause);
        assert!(printed.out.contains(shown) && printed.out.contains("This is partial"), "{printed:#?}");
    };
    assert_partial("max-pods m5.large m9.huge --custom-networking", "= 20", "m9.huge").await;

    let [authority, ..] = offramp_tests::kubernetes::certificates().unwrap();
    let endpoint = format!("https://127.0.0.1:{}", offramp_tests::process::free_port());
    stack.world().cluster =
        Some(offramp_tests::sim::EksCluster { endpoint, authority, ..Default::default() });
    assert_partial(&format!("plan {node} {ALL}"), "web", "the cluster is unreachable").await;
    assert_partial(&format!("subnets {ALL}"), "10.0.0.0/16", "the cluster is unreachable").await;
    assert_one_error(&stack.cli(&format!("drain {node} {ALL}")).await, 1, "the cluster is unreachable");
    assert_partial(&format!("plan {node} --vpc {VPC} --cluster typo"), "web", "no cluster named typo").await;

    stack.world().fail("DescribeLoadBalancers", "", Fault::Denied);
    assert_partial(
        &format!("plan {node} --vpc {VPC}"),
        "web",
        "needs elasticloadbalancing:DescribeLoadBalancers",
    )
    .await;
    assert_eq!(stack.world().balancer("web").removals(&node), 0);
}

#[tokio::test]
async fn every_command_has_an_example_and_a_completion_with_no_aws_settings() {
    let completions = Printed::run(&[], "completions bash").await.out;
    for command in [
        "plan", "drain", "restore", "status", "release", "hooks", "sweep", "max-pods", "subnets", "audit",
        "doctor",
    ] {
        assert_has(
            Printed::run(&[], &format!("{command} --help")).await.out,
            &format!("  offramp {command}"),
        );
        assert!(completions.contains(command));
    }
}

#[tokio::test]
async fn sweep_waits_for_an_owner_that_is_shutting_down_and_lists_what_else_blocks_a_teardown() {
    let stack = Stack::of_binaries().await;
    let node = stack.world().launch();
    stack.world().add_cni_eni(&node);
    stack.world().add_cni_eni(&node).attached = Some((node.clone(), 1));
    let theirs = stack.world().add_eni("database standby").id.clone();
    stack.world().set_state(&node, "shutting-down");
    let mut listings = 0;
    stack.world().intercept(move |world, request| {
        listings += usize::from(request.operation == "DescribeNetworkInterfaces");
        (listings == 3 && world.instance(&node).state != "terminated")
            .then(|| world.set_state(&node, "terminated"));
        None
    });
    let printed =
        stack.cli(&format!("sweep --vpc {VPC} --sweep-grace-seconds 0 --apply --wait --json")).await;
    assert_eq!((printed.code, stack.world().deleted_enis.len()), (0, 2), "{printed:#?}");
    assert_eq!(
        Vec::from_iter(printed.json()["blockers"].as_array().unwrap().iter().map(|it| it["eni"].clone())),
        [theirs]
    );
}

#[tokio::test]
async fn says_when_kubernetes_was_left_out() {
    let stack = Stack::of_binaries().await;
    for command in ["audit", "doctor", "audit --json"] {
        let printed = stack.cli(&format!("{command} --vpc {VPC}")).await;
        assert!(
            printed.code == 0 && printed.err.contains("Kubernetes was not checked: pass --cluster"),
            "{printed:?}"
        );
    }
}

#[tokio::test]
async fn a_full_disk_is_a_message_and_a_closed_pipe_is_quiet() {
    let stack = Stack::of_binaries().await;
    for arguments in ["max-pods m5.large", "max-pods m5.large --json", "completions bash", "--help"] {
        let run = async |stdout: std::process::Stdio| {
            let mut command =
                process::command(process::built("offramp"), &dummy_env("operator", stack.endpoint()));
            command.args(arguments.split(' ')).stdout(stdout).stderr(std::process::Stdio::piped());
            let output = command.spawn().unwrap().wait_with_output().await.unwrap();
            Printed {
                code: output.status.code().unwrap(),
                out: String::new(),
                err: String::from_utf8(output.stderr).unwrap(),
            }
        };
        let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
        assert_one_error(&run(full.into()).await, 1, "cannot write the output: No space left");
        let closed = std::io::pipe().unwrap().1;
        assert_eq!(run(closed.into()).await.err, "");
    }
}
