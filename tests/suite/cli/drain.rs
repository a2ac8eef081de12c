//! `plan`, `drain`, `restore` and `extend`.

use super::*;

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
    let blocked = stack.cli(&format!("drain {instance} {ALL} --force --max-drain-seconds 8")).await;
    assert!(blocked.code == 1 && cluster.is_live("db").await, "{blocked:#?}");
    assert_has(blocked.out, "the budget default/strict forbids it");
    cluster
        .send("DELETE", "/apis/policy/v1/namespaces/default/poddisruptionbudgets/strict", json!(null))
        .await;
    let drained = stack.cli(&format!("drain {instance} {ALL} --force")).await;
    assert_eq!(drained.code, 0, "{drained:#?}");
    assert_has(drained.err, "left every load balancer");
    stack.invoke("drain", scheduled()).await.unwrap();
    assert_eq!(cluster.node(&node).await["spec"]["unschedulable"], true);
    assert_eq!(stack.world().still_serving(&instance), [""; 0]);
    assert_eq!(stack.world().instance(&instance).state, "running");

    assert_eq!(stack.cli(&format!("restore {instance} {ALL}")).await.code, 0);
    assert_eq!(state().await, before);
    assert_eq!(stack.cli(&format!("restore {instance} {ALL}")).await.code, 0);
    assert_one_error(&stack.cli(&format!("restore {other} {ALL}")).await, 1, "no drain by hand to undo");
}

/// The only targets of `web`, whose delay is `delay`.
async fn serving<const N: usize>(delay: i64) -> (Stack, [String; N]) {
    let stack = Stack::of_binaries().await;
    let nodes = [(); N].map(|()| stack.world().launch());
    stack.world().add_balancer("web", Kind::Alb, delay).with(&nodes.each_ref().map(String::as_str));
    (stack, nodes)
}

fn still_in_web(stack: &Stack) -> usize {
    stack.world().balancer("web").targets.values().filter(|it| it.deregistered.is_none()).count()
}

#[tokio::test]
async fn of_three_drains_at_once_the_last_waits_and_then_goes_on_with_a_warning() {
    let (stack, nodes) = serving::<3>(1).await;
    let drain = |node: &String| {
        let flags = "--last-target-wait-seconds 8 --keep-last=false --strict=false --json";
        start_line(&stack, &format!("drain {node} {NO_CLUSTER} {flags}"))
    };
    // So that none sees another leave: only the table can tell them of each other.
    nodes.iter().for_each(|node| stack.world().fail("DeregisterTargets", node, Fault::Throttled));
    let drains = nodes.each_ref().map(drain).map(finish);
    until("each has read web", async || {
        nodes.iter().all(|it| !stack.stored_record(it)["steps"]["found"].is_null())
    })
    .await;
    stack.world().heal();
    let mut warned = 0;
    for printed in futures::future::join_all(drains).await {
        assert_eq!(printed.code, 0, "{printed:#?}");
        warned += usize::from(printed.json()["warnings"].to_string().contains("web"));
    }
    let mut left = Vec::from_iter(
        stack.world().calls.iter().filter(|it| it.action.ends_with("DeregisterTargets")).map(|it| it.at),
    );
    left.sort();
    let began = stack.world().calls[0].at;
    assert!(left.last().unwrap().duration_since(began).as_secs() >= 8, "{began} {left:?}");
    assert_eq!((warned, still_in_web(&stack)), (1, 0));
}

#[tokio::test]
async fn of_three_drains_at_once_the_last_stays() {
    let (stack, nodes) = serving::<3>(1).await;
    let drain = |node: &String| {
        start_line(&stack, &format!("drain {node} {NO_CLUSTER} --last-target-wait-seconds 3s"))
    };
    // So that none is refused for having seen the others leave.
    nodes.iter().for_each(|node| stack.world().fail("DeregisterTargets", node, Fault::Throttled));
    let drains = nodes.each_ref().map(drain).map(finish);
    until("each has begun", async || nodes.iter().all(|node| !stack.stored_record(node).is_null())).await;
    stack.world().heal();
    let mut all = futures::future::join_all(drains).await;
    all.sort_by_key(|it| it.code);
    assert_eq!(
        (all.iter().map(|it| it.code).collect(), still_in_web(&stack)),
        (vec![0, 0, 1], 1),
        "{all:#?}"
    );
    ["last healthy target", "web", "still in its load balancers"]
        .iter()
        .for_each(|it| assert_has(&all[2].out, it));
}

#[tokio::test]
async fn a_selector_drains_all_but_a_last_healthy_target_and_restores_them() {
    let (stack, cluster) = stack_with_cluster().await;
    cluster.start_kubelets();
    let old = json!({"metadata": {"labels": {"pool": "old"}}});
    let ((first, first_node), (second, _)) =
        (cluster.add_node_with(old.clone()).await, cluster.add_node_with(old).await);
    let (_, bystander) = cluster.add_node().await;
    cluster
        .create("/api/v1/nodes", json!({"metadata": {"name": "fargate", "labels": {"pool": "old"}}}))
        .await;
    cluster.add_pod("bare", &first_node, json!({})).await;
    stack.world().add_balancer("web", Kind::Alb, 1).with(&[&first, &second]);
    stack.set("LAST_TARGET_WAIT_SECONDS", 3).invoke("drain", scheduled()).await.unwrap();

    let plans = stack.cli("plan -l pool=old --stack offramp --json").await.json();
    assert_eq!(each(&plans, "instance"), [first.as_str(), &second]);
    assert_has(&plans[1]["balancers"], "\"last_healthy\": Bool(true)");
    assert_one_error(&stack.cli("drain -l pool=odl --stack offramp").await, 1, "matches pool=odl");
    assert_one_error(&stack.cli("drain -l pool=( --stack offramp").await, 1, "--selector is");
    assert_one_error(&stack.cli("drain --selector= --stack offramp").await, 2, "it is empty");

    let drained = stack.cli("drain -l pool=old --stack offramp --force --json").await;
    assert_eq!(
        (drained.code, each(&drained.json(), "reason")),
        (1, vec![json!("finished"), json!("kept_last_target")])
    );
    assert_eq!(
        (still_in_web(&stack), &cluster.node(&bystander).await["spec"]["unschedulable"]),
        (1, &Value::Null)
    );
    ["pod default/bare has no controller", "fargate is no EC2 instance"]
        .iter()
        .for_each(|it| assert_has(&drained.err, it));

    let restored = stack.cli("restore -l pool=old --stack offramp --json").await;
    assert_eq!((restored.code, each(&restored.json(), "instance").len(), still_in_web(&stack)), (0, 1, 2));
    assert_eq!(stack.cli("restore -l pool=old --stack offramp --json").await.json(), json!([]));
}

#[tokio::test]
async fn ctrl_c_says_how_the_node_is_left_and_how_to_restore_it_and_status_agrees() {
    for (name, number) in [("INT", 2), ("TERM", 15)] {
        let (stack, [node, _]) = serving(3600).await;
        let drain = start_line(&stack, &format!("drain {node} {NO_CLUSTER}"));
        until_status_shows(&stack, "it is leaving web").await;
        let kill = format!("kill -{name} {}", drain.id().unwrap());
        assert!(process::command("/bin/sh", &[]).args(["-c", &kill]).status().await.unwrap().success());
        let printed = finish(drain).await;
        // So that a shell's loop over nodes stops too.
        assert_eq!(printed.code, -number);
        assert_has(&printed.out, "it is leaving its load balancers");
        let status = stack.cli("status --stack offramp --json").await.json();
        assert_eq!(json!([status[0]["outcome"], status[0]["reason"]]), json!(["interrupted", "cancelled"]));

        let suggested = printed.out.split_once("To undo it: offramp ").unwrap().1;
        assert_eq!((stack.cli(suggested).await.code, still_in_web(&stack)), (0, 2));
    }
}

#[tokio::test]
async fn a_drain_whose_command_was_killed_is_not_running_once_its_turn_lapses() {
    let (stack, [node, _]) = serving(3600).await;
    let mut drain = start_line(&stack, &format!("drain {node} {NO_CLUSTER}"));
    until_status_shows(&stack, "it is leaving web").await;
    drain.kill().await.unwrap();
    stack.world().table.retain(|(pk, _), _| pk != "by-hand");
    until_status_shows(&stack, "unfinished").await;
    assert_one_error(&stack.cli(&format!("extend {node} 10m {NO_CLUSTER}")).await, 1, "no longer running");
}

#[tokio::test]
async fn a_drain_with_no_volumes_has_no_warning_and_one_out_of_time_says_that_it_did_not_finish() {
    let (stack, cluster) = stack_with_cluster().await;
    let ((instance, _), (slow, _), (other, _)) =
        (cluster.add_node().await, cluster.add_node().await, cluster.add_node().await);
    stack.world().add_balancer("uploads", Kind::Alb, 3600).with(&[&slow, &other]);
    let quick = stack.cli(&format!("drain {instance} {ALL} --json")).await;
    assert_eq!((quick.code, &quick.json()["warnings"]), (0, &json!([])));
    let late = stack.cli(&format!("drain {slow} {ALL} --max-drain-seconds 5")).await;
    assert!(
        late.code == 1 && late.out.contains("did not finish") && !late.out.contains("forced"),
        "{late:#?}"
    );
    assert!(!late.out.contains("volume"), "{late:#?}");
}

#[tokio::test]
async fn a_drain_and_doctor_need_no_right_that_the_first_release_did_not() {
    let (stack, [node, _]) = serving(0).await;
    stack.invoke("drain", scheduled()).await.unwrap();
    ["GetItem", "DescribeTags", "PutLifecycleHook"]
        .into_iter()
        .for_each(|it| stack.world().fail(it, "", Fault::Denied));
    for command in ["doctor", &format!("drain {node}"), &format!("restore {node}")] {
        let printed = stack.cli(&format!("{command} {NO_CLUSTER}")).await;
        assert_eq!(printed.code, 0, "{printed:#?}");
    }
}

#[tokio::test]
async fn kubectl_describe_node_shows_each_step() {
    let (stack, cluster) = stack_with_cluster().await;
    cluster.start_kubelets();
    let nodes = [cluster.add_node().await, cluster.add_node().await, cluster.add_node().await];
    stack.world().add_balancer("web", Kind::Alb, 1).with(&nodes.each_ref().map(|(id, _)| id.as_str()));
    for (index, (_, node)) in nodes.iter().enumerate() {
        cluster.add_pod(&format!("web-{index}"), node, json!({})).await;
    }
    assert_eq!(stack.cli(&format!("drain {} {ALL} --force", nodes[0].0)).await.code, 0);
    let event = stack.world().scale_in(&nodes[1].0).remove(0);
    stack.invoke("drain", event).await.unwrap();
    for (instance, node) in &nodes[..2] {
        let mut kubectl = process::command(process::tool("kubernetes/bin/kubectl"), &[]);
        kubectl.env("HOME", cluster.folder()).env("KUBECONFIG", cluster.folder().join("admin.json"));
        let described =
            String::from_utf8(kubectl.args(["describe", "node", node]).output().await.unwrap().stdout)
                .unwrap();
        let steps = stack.records(instance).await.remove(0).steps;
        assert!(steps.len() >= 8, "{steps:?}");
        steps.keys().for_each(|step| assert_has(&described, &format!("Drain{step:?}")));
        assert_has(&described, "the drain ended clean");
    }
}

#[tokio::test]
async fn a_terminal_shows_the_plan_asks_and_shows_progress_and_a_pipe_does_not() {
    let (stack, [first, second, third, _]) = serving(2).await;
    let declined = on_a_terminal(&stack, &format!("drain {first} {NO_CLUSTER}"), "\n").await;
    assert_eq!((declined.code, stack.world().writes().len()), (1, 0), "{declined:#?}");
    ["A drain would take", "[y/N]", "nothing was changed"]
        .iter()
        .for_each(|it| assert_has(&declined.out, it));

    let agreed = on_a_terminal(&stack, &format!("drain {first} {NO_CLUSTER}"), "Y\n").await;
    let unasked = on_a_terminal(&stack, &format!("drain {second} {NO_CLUSTER} --yes"), "").await;
    let piped = stack.cli(&format!("drain {third} {NO_CLUSTER}")).await;
    assert_eq!(([agreed.code, unasked.code, piped.code], still_in_web(&stack)), ([0; 3], 1));
    assert!(!unasked.out.contains("[y/N]") && unasked.out.contains("it is leaving web"), "{unasked:#?}");
    let all = piped.out + &piped.err;
    assert!(!["[y/N]", "it is leaving web", "\r", "\u{1b}"].iter().any(|it| all.contains(it)), "{all}");
}

#[tokio::test]
async fn extend_lets_a_drain_finish_that_its_deadline_would_have_cut() {
    let (stack, [by_hand, hooked, _]) = serving(20).await;
    stack.set("MAX_DRAIN_SECONDS", 15).route_events("drain");
    assert_one_error(
        &stack.cli(&format!("extend {hooked} 10m --stack offramp")).await,
        1,
        "no drain to extend",
    );
    stack.world().scale_in(&hooked);
    let drain = start_line(&stack, &format!("drain {by_hand} {NO_CLUSTER} --timeout 15s"));
    for node in [&hooked, &by_hand] {
        until("it has a record", async || !stack.records(node).await.is_empty()).await;
        let extended = stack.cli(&format!("extend {node} 10m --stack offramp")).await;
        assert!(extended.code == 0 && extended.out.contains("10m more"), "{extended:#?}");
    }
    let capped = stack.cli(&format!("extend {hooked} 3d --stack offramp")).await;
    assert_has(capped.err, "hold it no longer");
    assert_eq!(finish(drain).await.code, 0);
    assert_eq!(json!(stack.departed(&hooked).await.1.outcome), "clean");
    assert_one_error(&stack.cli(&format!("extend {hooked} 10m --stack offramp")).await, 1, "ended");
}
