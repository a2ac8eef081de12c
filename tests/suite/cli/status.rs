//! `status` and `release`.

use super::*;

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
async fn status_lists_an_instance_that_waits_in_our_hook_with_no_drain() {
    let stack = Stack::of_binaries().await;
    let node = stack.world().launch();
    stack.world().scale_in(&node);
    let printed = stack.cli("status --stack offramp").await;
    assert_eq!(printed.code, 0);
    for part in [
        &node,
        "with no drain",
        "aws logs tail /aws/lambda/offramp-drain",
        &format!("offramp release {node} --stack offramp"),
    ] {
        assert_has(&printed.out, part);
    }
    assert_has(stack.cli(&format!("status {node} --stack offramp")).await.out, "with no drain");
    assert_has(
        stack.cli("status --stack offramp --region us-east-1").await.out,
        "--since 1h --region us-east-1`",
    );
    let for_programs = stack.cli("status --stack offramp --json").await;
    assert!(for_programs.json() == json!([]) && for_programs.err.contains(&node), "{for_programs:#?}");

    stack.invoke("drain", scheduled()).await.unwrap();
    assert!(!stack.cli("status --stack offramp").await.out.contains("with no drain"));
}

#[tokio::test]
async fn status_needs_no_right_but_to_scan_the_table() {
    let stack = Stack::of_binaries().await;
    stack.world().intercept(|_, request| (request.operation != "Scan").then_some(Fault::Denied));
    let printed = stack.cli("status --stack offramp --json").await;
    assert_eq!((printed.code, printed.json()), (0, json!([])));
    assert_has(printed.err, "only the records are sure to be shown");
}

#[tokio::test]
async fn status_says_which_nodes_left_a_load_balancer_in_a_window_and_how() {
    let stack = Stack::of_binaries().await;
    let nodes = [(); 5].map(|()| stack.world().launch());
    let [early, clean, forced, elsewhere, stays] = nodes.each_ref().map(String::as_str);
    stack.world().add_balancer("web", Kind::Alb, 0).with(&[early, clean, forced, stays]);
    for (node, time) in [(early, "13:00"), (clean, "14:05"), (forced, "14:20"), (elsewhere, "14:10")] {
        let event = stack.world().scale_in(node).remove(0);
        stack.invoke("drain", event).await.unwrap();
        stack.edit_record(node, |record| {
            record["steps"] = json!({"noticed": format!("2020-01-01T{time}:00Z"), "completed": format!("2020-01-01T{time}:40Z")});
            record["node"] = json!(format!("left-at-{}.ec2.internal", &time[3..]));
            if node == forced {
                (record["outcome"], record["reason"]) = (json!("forced"), json!("deadline"));
            }
        });
    }
    let asked = "status --stack offramp --balancer WEB --since 2020-01-01T15:00+01:00 --until 14:30";
    let found = stack.cli(&format!("{asked} --json")).await.json();
    assert_eq!(each(&found, "instance"), [forced, clean]);
    assert_eq!(
        json!([found[1]["started"], found[1]["ended"]]),
        json!(["2020-01-01T14:05:00Z", "2020-01-01T14:05:40Z"])
    );
    assert_has(
        stack.cli(asked).await.out,
        "since 2020-01-01T14:00:00Z until 2020-01-01T14:30:00Z: 1 clean, 1 forced.",
    );
    for (flags, expected) in [
        ("--outcome Forced,gone", vec![forced]),
        ("--limit 2", vec![forced, elsewhere]),
        ("--since 2h", vec![]),
        ("node/LEFT-AT-05", vec![clean]),
    ] {
        assert_eq!(
            each(&stack.cli(&format!("status --stack offramp --json {flags}")).await.json(), "instance"),
            expected
        );
    }
    assert_one_error(
        &stack.cli("status --stack offramp --since 1h --until 2h").await,
        2,
        "is before --since",
    );
    assert_one_error(&stack.cli("status --stack offramp --since 2pm").await, 2, "--since");
}

#[tokio::test]
async fn status_shows_the_node_its_pods_and_when_a_blocked_one_will_be_deleted() {
    let (stack, cluster) = stack_with_cluster().await;
    let (instance, node) = cluster.add_node().await;
    cluster.start_controller_manager();
    cluster.add_pod("db", &node, json!({})).await;
    cluster.add_budget("strict", "db", 1).await;
    stack.route_events("drain");
    stack.world().scale_in(&instance);
    until_status_shows(&stack, "it will be deleted at").await;
    let pod = stack.cli("status --stack offramp --json").await.json()[0]["pods"][0].clone();
    let delete_at: jiff::Timestamp = pod["delete_at"].as_str().unwrap().parse().unwrap();
    let printed = stack.cli(&format!("status {node} --stack offramp")).await;
    [&node, "default/strict", &format!("default/db  running  {delete_at:.0}, in 2")]
        .iter()
        .for_each(|it| assert_has(&printed.out, it));
}

#[tokio::test]
async fn status_shows_the_gates_hold_before_and_after_drain_takes_it_on() {
    use offramp_model::{drain::Hold, node::Sign, seconds};
    let (stack, cluster) = stack_with_cluster().await;
    let ((instance, node), (other, _)) = (cluster.add_node().await, cluster.add_node().await);
    cluster.patch_node(&node, json!({"spec": {"unschedulable": true}})).await;
    stack.world().add_balancer("web", Kind::Alb, 300).tagged().with(&[&instance, &other]);
    let now = stack.world().now;
    let hold = Hold::new(instance.parse().unwrap(), node, Sign::Cordon, now + seconds(420), now);
    stack.offramp("operator").store().unwrap().holds().save(&hold, None).await.unwrap();
    let held = format!("the gate has whoever cordoned the Node wait, at most until {:.0}", hold.cap());
    let printed = stack.cli("status --stack offramp").await;
    [&held, "drain has yet to take it on"].iter().for_each(|it| assert_has(&printed.out, it));
    stack.deliver("drain", scheduled());
    until_status_shows(&stack, "under way for").await;
    assert_has(stack.cli("status --stack offramp").await.out, &held);
}
