//! A real account: its denials, its shared limits, its other teams and its odd answers.

use futures::future::join_all;
use offramp_model::{
    drain::{Api, HookAction, TargetType},
    ids::InstanceId,
    rate::Urgency,
};
use offramp_shared::{aws, hooks};
use offramp_tests::{
    sim::{CLUSTER, Fault, Kind, Quirk, STACK, VPC},
    sleep,
    stack::{Stack, scheduled},
};
use serde_json::json;

use crate::{assert_has, assert_within};

fn launch_into(stack: &Stack, group: &str) -> String {
    let mut world = stack.world();
    let id = world.launch();
    world.instance(&id).group = Some((group.into(), "InService"));
    id
}

/// 1,500 instances in 150 groups of other teams, and 12 groups of ours.
fn crowded() -> Stack {
    let stack = Stack::in_process();
    stack.set("CLUSTER_NAME", CLUSTER).set("INSTALL_HOOKS", true);
    for index in 0..1500 {
        let name = format!("theirs-{}", index / 10);
        stack.world().add_group(&name).hooks.clear();
        stack.world().add_group(&name).tags.insert("env".into(), CLUSTER.into());
        launch_into(&stack, &name);
    }
    let tags =
        [("eks:cluster-name", CLUSTER), ("kubernetes.io/cluster/prod", "owned"), ("offramp/hook", STACK)];
    for (index, (key, value)) in tags.into_iter().cycle().take(12).enumerate() {
        stack.world().add_group(&format!("ours-{index}")).tags.insert(key.into(), value.into());
    }
    stack
}

#[tokio::test(start_paused = true)]
async fn a_denial_keeps_awss_reason_and_blames_the_role_only_when_aws_does() {
    let stack = Stack::in_process();
    stack.world().answer_with("DescribeVpcs", Quirk::DeniedBy("a service control policy"));
    let error = stack.invoke("sweep", json!({})).await.unwrap_err();
    assert_has(&error, "explicit deny in a service control policy");
    assert!(!error.contains("the role needs") && !error.contains("Encoded"), "{error}");
    stack.world().heal();
    stack.world().fail("DescribeVpcs", "", Fault::Denied);
    assert_has(stack.invoke("sweep", json!({})).await.unwrap_err(), "the role needs ec2:DescribeVpcs");
}

#[tokio::test(start_paused = true)]
async fn a_classic_elbs_dependency_throttle_is_throttling() {
    let stack = Stack::in_process();
    stack.world().fail("DescribeLoadBalancers", "", Fault::Refused("DependencyThrottle"));
    let listed =
        stack.offramp("drain").elb.list(Api::Classic, &VPC.parse().unwrap(), Urgency::Ordinary).await;
    assert_eq!(listed.unwrap_err().fault, aws::Fault::Throttled);
    assert!(stack.world().calls.len() > 1);
}

#[tokio::test(start_paused = true)]
async fn a_page_token_that_comes_again_is_an_error_in_every_listing() {
    let stack = Stack::in_process();
    let listings = [
        "DescribeNetworkInterfaces",
        "DescribeTargetGroups",
        "DescribeLoadBalancers",
        "DescribeAutoScalingGroups",
        "Query",
        "Scan",
    ];
    listings.into_iter().for_each(|operation| stack.world().answer_with(operation, Quirk::RepeatsToken));
    // So that a listing which loops fails the test, and does not hang it.
    stack.world().intercept(|world, _| (world.calls.len() > 100).then_some(Fault::Denied));
    let (offramp, vpc) = (stack.offramp("operator"), VPC.parse().unwrap());
    let store = offramp.store().unwrap();
    for error in [
        offramp.ec2.enis_in(&vpc).await.err(),
        offramp.elb.list(Api::BOTH[0], &vpc, Urgency::Ordinary).await.err(),
        offramp.elb.list(Api::BOTH[1], &vpc, Urgency::Ordinary).await.err(),
        offramp.scaling.groups(None).await.err(),
        store.notices().all().await.err(),
        store.records().scan(|_, _| Some(())).await.err(),
    ] {
        assert_has(error.unwrap().to_string(), "same page token");
    }
}

#[tokio::test(start_paused = true)]
async fn a_target_group_that_shows_no_type_is_known_by_its_targets() {
    let stack = Stack::in_process();
    let node = stack.world().launch();
    stack.world().add_balancer("a", Kind::Alb, 30).with(&["10.0.0.9"]);
    stack.world().add_balancer("b", Kind::Alb, 30).with(&[&node]);
    stack.world().answer_with("DescribeTargetGroups", Quirk::Omits("TargetType"));
    let (offramp, vpc) = (stack.offramp("drain"), VPC.parse().unwrap());
    let api = Api::BOTH.into_iter().find(|api| *api != Api::Classic).unwrap();
    let listed = offramp.elb.list(api, &vpc, Urgency::Ordinary).await.unwrap();
    assert_eq!(Vec::from_iter(listed.iter().map(|it| it.targets)), [TargetType::Ip, TargetType::Instance]);
    stack.world().fail("DescribeTargetHealth", "", Fault::Denied);
    assert!(offramp.elb.list(api, &vpc, Urgency::Ordinary).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_huge_event_field_is_cut() {
    let stack = Stack::in_process();
    let huge = "x\n".repeat(3_000_000);
    for payload in [
        json!({"source": huge, "detail-type": "a", "detail": {}}),
        json!({"action": huge}),
        json!({"resources": huge}),
    ] {
        let error = stack.invoke("drain", payload).await.unwrap_err();
        assert!(error.len() < 1100 && !error.contains('\n'), "{} bytes", error.len());
    }
}

#[tokio::test(start_paused = true)]
async fn four_idle_minutes_of_any_five_make_at_most_six_auto_scaling_calls() {
    let stack = crowded();
    offramp_tests::kubernetes::paused::ApiServer::serve(&stack);
    sleep(130.0).await;
    let mut calls = Vec::new();
    for _ in 0..12 {
        let before = stack.world().count("autoscaling:");
        let (outcome, ()) = tokio::join!(stack.invoke("drain", scheduled()), sleep(60.0));
        outcome.unwrap();
        calls.push(stack.world().count("autoscaling:") - before);
    }
    assert!(calls.windows(5).all(|five| five.iter().filter(|calls| **calls > 6).count() == 1), "{calls:?}");
}

#[tokio::test(start_paused = true)]
async fn in_a_large_account_a_tagged_groups_wait_is_seen_at_once_and_an_untagged_ones_within_five_minutes() {
    let stack = crowded();
    let (offramp, mut failures) = (stack.offramp("drain"), Vec::new());
    assert_eq!(hooks::waiting(&offramp, &mut failures).await, []);
    for group in ["ours-0", "ours-1", "ours-2", "workers"] {
        let instance = launch_into(&stack, group);
        stack.world().scale_in(&instance);
    }
    let mut seen = Vec::new();
    for _ in 0..5 {
        sleep(57.0).await;
        seen.push(hooks::waiting(&offramp, &mut failures).await.len());
    }
    assert_eq!((seen, failures), (vec![3, 3, 3, 3, 4], vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_new_group_is_hooked_at_once_and_one_that_a_service_operates_is_left_alone() {
    let stack = crowded();
    let offramp = stack.offramp("drain");
    let install = async || {
        let checked = hooks::check(&offramp, hooks::wanted(&offramp).await.unwrap(), true).await;
        assert_eq!(checked.failures, [""; 0]);
        checked.installed
    };
    install().await;
    for (name, operator) in [("new", None), ("operated", Some("eks.amazonaws.com"))] {
        let mut world = stack.world();
        let group = world.add_group(name);
        group.tags.insert("eks:cluster-name".into(), CLUSTER.into());
        (group.operator, group.hooks) = (operator, [].into());
    }
    assert_eq!(install().await, ["new"]);
    stack.world().add_group("ours-3").hooks.clear();
    sleep(300.0).await;
    assert_eq!(install().await, ["ours-3"]);
}

#[tokio::test(start_paused = true)]
async fn five_hundred_heartbeats_and_completions_go_before_reads_and_are_never_throttled() {
    let stack = Stack::in_process();
    let instances =
        Vec::from_iter((0..500).map(|_| launch_into(&stack, "workers").parse::<InstanceId>().unwrap()));
    instances.iter().for_each(|it| drop(stack.world().scale_in(it.as_str())));
    let (offramp, action) = (stack.offramp("drain"), HookAction { group: "workers".into(), token: None });
    let began = tokio::time::Instant::now();
    let reads = join_all(instances.iter().map(|it| offramp.scaling.member(it)));
    let writes = async {
        let beats = join_all(instances.iter().map(|it| offramp.scaling.heartbeat(it, &action))).await;
        let ends = join_all(instances.iter().map(|it| offramp.scaling.complete(it, &action))).await;
        assert!(beats.into_iter().chain(ends).all(|live| live.unwrap()));
        began.elapsed().as_secs_f64()
    };
    let (reads, seconds) = tokio::join!(reads, writes);
    assert_within(seconds, 40.0..60.0);
    assert!(reads.iter().all(Result::is_ok) && stack.world().calls.iter().all(|call| call.error.is_none()));
}

#[tokio::test(start_paused = true)]
async fn a_table_that_failed_one_client_costs_another_no_retries() {
    let calls = async || {
        let stack = Stack::in_process();
        stack.world().intercept(|_, _| Some(Fault::ServerError));
        let offramp = stack.offramp("operator");
        for _ in 0..20 {
            assert!(offramp.store().unwrap().notices().all().await.is_err());
        }
        stack.world().count("dynamodb:")
    };
    let first = calls().await;
    assert!(first > 20 * 4, "the SDK made no retry of its own");
    assert_eq!(calls().await, first);
}
