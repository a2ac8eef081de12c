//! Finding, leaving and waiting for load balancers.

use offramp_model::drain::Step;
use offramp_tests::{
    sim::{Fault, Kind},
    sleep,
};

use super::{drains_clean, is_forced, left_clean, two_nodes};
use crate::{assert_has, assert_within};

#[tokio::test(start_paused = true)]
async fn removes_every_port_and_confirms_by_a_read() {
    let (stack, node, other) = two_nodes();
    stack
        .world()
        .add_balancer("web", Kind::Alb, 60)
        .register(&node, 8443)
        .register(&node, 9090)
        .register(&other, 8443);
    let (release, _) = drains_clean(&stack, &node).await;
    assert_within(release.seconds, 60.0..65.0);
    let mut world = stack.world();
    assert_eq!((world.balancer("web").removals(&node), world.balancer("web").removals(&other)), (2, 0));
    let last_read = world.calls.iter().rfind(|call| call.action.ends_with("DescribeTargetHealth")).unwrap();
    assert_within(release.at.duration_since(last_read.at).as_secs_f64(), 0.0..3.0);
}

#[tokio::test(start_paused = true)]
async fn finds_a_group_on_the_second_page_and_leaves_other_vpcs_alone() {
    let (stack, node, other) = two_nodes();
    (0..400).for_each(|index| {
        stack.world().add_balancer(&format!("a-{index}"), Kind::Alb, 5).vpc = "vpc-0000ffff"
    });
    stack.world().add_balancer("z", Kind::Alb, 5).with(&[&node, &other]);
    drains_clean(&stack, &node).await;
    assert_eq!(stack.world().count("DescribeTargetHealth"), 2);
}

#[tokio::test(start_paused = true)]
async fn holds_an_nlb_with_no_delay_for_the_settle_time() {
    let (stack, node, other) = two_nodes();
    stack.world().add_balancer("tcp", Kind::Nlb, 0).with(&[&node, &other]);
    assert_within(drains_clean(&stack, &node).await.0.seconds, 120.0..125.0);
}

#[tokio::test(start_paused = true)]
async fn waits_for_classic_elbs_that_read_in_service_while_draining_or_only_unhealthy() {
    let (stack, node, other) = two_nodes();
    stack.world().add_balancer("healthy", Kind::Classic, 40).with(&[&node, &other]);
    stack
        .world()
        .add_balancer("sick", Kind::Classic, 70)
        .with(&[&node, &other])
        .of(&node)
        .for_each(|it| it.healthy = false);
    stack.world().add_balancer("abrupt", Kind::Classic, 0).with(&[&node, &other]);
    stack.world().scale_in(&node);
    let (release, record) = stack.departed(&node).await;
    // Requests were passing it over in `sick` already, so it is taken out and gets only the lag.
    assert_within(release.seconds, 40.0..45.0);
    assert_eq!(
        (release.still_serving, stack.world().balancer("sick").removals(&node)),
        (vec!["sick".into()], 1)
    );
    assert_eq!(record.reason, Some(offramp_model::drain::Reason::TrafficAtRisk));
    assert_eq!(record.warnings.len(), 1);
    assert_has(&record.warnings, "abrupt has connection draining off");
}

#[tokio::test(start_paused = true)]
async fn awaits_a_target_that_is_already_draining_without_a_second_call() {
    for kind in [Kind::Alb, Kind::Classic] {
        let (stack, node, other) = two_nodes();
        let now = stack.world().now;
        stack.world().add_balancer("web", kind, 100).with(&[&node, &other]).deregister(&node, now);
        sleep(60.0).await;
        assert_within(drains_clean(&stack, &node).await.0.seconds, 40.0..50.0);
        assert_eq!(stack.world().count("Deregister"), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn does_not_wait_for_an_alb_target_that_is_already_gone() {
    let (stack, node, other) = two_nodes();
    stack.world().add_balancer("web", Kind::Alb, 300).with(&[&node, &other]);
    let (leaving, long_ago) = (node.clone(), stack.world().now - offramp_model::seconds(300));
    stack.world().intercept(move |world, request| {
        (request.operation == "DeregisterTargets")
            .then(|| world.balancer("web").deregister(&leaving, long_ago))
            .map(|()| Fault::ServerError)
    });
    let (release, record) = drains_clean(&stack, &node).await;
    assert_eq!(record.balancers.len(), 1, "it was seen there");
    assert_within(release.seconds, 0.0..10.0);
}

#[tokio::test(start_paused = true)]
async fn holds_for_an_nlb_target_that_vanishes_after_we_saw_it() {
    let (stack, node, other) = two_nodes();
    stack.world().add_balancer("tcp", Kind::Nlb, 0).with(&[&node, &other]);
    let leaving = node.clone();
    stack.world().intercept(move |world, request| {
        let now = world.now;
        (request.operation == "DeregisterTargets")
            .then(|| world.balancer("tcp").deregister(&leaving, now))
            .map(|()| Fault::ServerError)
    });
    assert_within(drains_clean(&stack, &node).await.0.seconds, 120.0..130.0);
}

#[tokio::test(start_paused = true)]
async fn holds_for_an_nlb_although_it_crashed_right_after_deregistering() {
    let (stack, node, other) = two_nodes();
    stack.world().add_balancer("tcp", Kind::Nlb, 0).with(&[&node, &other]);
    let victim = stack.clone();
    stack.world().intercept(move |_, request| {
        (request.operation == "DeregisterTargets").then(|| victim.kill_all()).map(|()| Fault::HangAfter)
    });
    assert_within(drains_clean(&stack, &node).await.0.seconds, 140.0..160.0);
}

#[tokio::test(start_paused = true)]
async fn does_not_repeat_a_deregistration_that_timed_out_after_its_effect() {
    let (stack, node, other) = two_nodes();
    stack.world().add_balancer("web", Kind::Alb, 60).with(&[&node, &other]);
    stack.world().fail("DeregisterTargets", "web", Fault::HangAfter);
    drains_clean(&stack, &node).await;
    assert_eq!(stack.world().count("DeregisterTargets"), 1);
}

#[tokio::test(start_paused = true)]
async fn removes_a_target_that_came_back_while_another_group_drained() {
    let (stack, node, other) = two_nodes();
    stack.world().add_balancer("quick", Kind::Alb, 10).with(&[&node, &other]);
    stack.world().add_balancer("slow", Kind::Alb, 100).with(&[&node, &other]);
    stack.world().scale_in(&node);
    sleep(50.0).await;
    stack.world().balancer("quick").with(&[&node]);
    left_clean(&stack, &node).await;
    assert_eq!(stack.world().balancer("quick").removals(&node), 2);
}

#[tokio::test(start_paused = true)]
async fn names_a_target_that_keeps_coming_back_after_three_removals() {
    let (stack, node, other) = two_nodes();
    stack.world().add_balancer("web", Kind::Alb, 10).with(&[&node, &other]);
    let leaving = node.clone();
    stack.world().intercept(move |world, _| Some(world.balancer("web").with(&[&leaving])).and(None));
    assert_has(is_forced(&stack, &node).await.1.blockers, "keeps registering it with web");
    assert_eq!(stack.world().count("DeregisterTargets"), 3);
}

#[tokio::test(start_paused = true)]
async fn follows_groups_that_are_deleted_and_created_mid_drain() {
    let (stack, node, other) = two_nodes();
    stack.world().add_balancer("old", Kind::Alb, 30).with(&[&node, &other]);
    stack.world().add_balancer("older", Kind::Classic, 30).with(&[&node, &other]);
    stack.world().scale_in(&node);
    sleep(10.0).await;
    stack.world().balancers.clear();
    stack.world().add_balancer("new", Kind::Alb, 30).with(&[&node, &other]);
    left_clean(&stack, &node).await;
    assert_eq!(stack.errors(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn is_never_clean_while_a_group_is_unread_but_leaves_the_others() {
    let (stack, node, other) = two_nodes();
    stack.world().add_balancer("web", Kind::Alb, 10).with(&[&node, &other]);
    stack.world().add_balancer("secret", Kind::Alb, 10).with(&[&other]);
    stack.world().fail("DescribeTargetHealth", "secret", Fault::Denied);
    let (release, record) = is_forced(&stack, &node).await;
    assert_has(
        record.blockers,
        "cannot read secret: access denied; the role needs elasticloadbalancing:DescribeTargetHealth",
    );
    assert_eq!((release.still_serving, stack.errors()), (vec![], vec![]));
}

#[tokio::test(start_paused = true)]
async fn one_invalid_target_does_not_keep_the_others_in() {
    let (stack, node, other) = two_nodes();
    let bad = stack.world().launch();
    stack.world().add_balancer("web", Kind::Alb, 10).with(&[&node, &bad, &other]);
    stack.world().add_balancer("legacy", Kind::Classic, 10).with(&[&node, &other]);
    stack.world().fail("DeregisterTargets", &bad, Fault::Refused("InvalidTarget"));
    stack.world().fail("DescribeInstanceHealth", &bad, Fault::Refused("InvalidInstance"));
    stack.world().scale_in(&bad);
    assert_within(drains_clean(&stack, &node).await.0.seconds, 10.0..25.0);
    assert!(stack.world().is_held(&bad));
}

#[tokio::test(start_paused = true)]
async fn removes_every_address_of_a_plain_instance_from_ip_groups() {
    let (stack, node, other) = two_nodes();
    let [own, theirs] = [&node, &other].map(|id| stack.world().instance(id).address.clone());
    let eni = stack.world().add_eni_at("", &["10.0.7.1", "10.0.7.2"]).id.clone();
    stack.world().eni(&eni).attached = Some((node.clone(), 1));
    stack.world().eni(&eni).prefixes.push("10.0.9.16/28".parse().unwrap());
    let all = [own.as_str(), "10.0.7.2", "10.0.9.31", "10.0.9.32", &theirs];
    stack.world().add_balancer("ip", Kind::Alb, 10).with(&all);
    drains_clean(&stack, &node).await;
    assert_eq!(all.map(|address| stack.world().balancer("ip").removals(address)), [1, 1, 1, 0, 0]);
}

#[tokio::test(start_paused = true)]
async fn leaves_instance_groups_while_ec2_is_down() {
    let (stack, node, other) = two_nodes();
    stack.world().add_balancer("web", Kind::Alb, 10).with(&[&node, &other]);
    stack.world().add_balancer("ip", Kind::Alb, 10).with(&["10.0.9.9"]);
    stack.world().intercept(|_, request| request.action.starts_with("ec2:").then_some(Fault::ServerError));
    let (release, record) = is_forced(&stack, &node).await;
    assert_eq!(release.still_serving, [""; 0]);
    assert_has(record.blockers, "ip is yet to be read: cannot read network interfaces");
}

#[tokio::test(start_paused = true)]
async fn holds_the_last_healthy_target_until_a_replacement_is_healthy() {
    for kind in [Kind::Alb, Kind::Classic] {
        let (stack, first, second) = two_nodes();
        let replacement = stack.world().launch();
        stack
            .world()
            .add_balancer("web", kind, 10)
            .with(&[&first, &second, &replacement])
            .of(&replacement)
            .for_each(|it| it.healthy = false);
        stack.world().scale_in(&first);
        stack.world().scale_in(&second);
        sleep(100.0).await;
        assert_eq!(stack.world().still_serving(&second), ["web"]);
        assert_within(left_clean(&stack, &first).await.0.seconds, 10.0..15.0);
        stack.world().balancer("web").of(&replacement).for_each(|it| it.healthy = true);
        let (release, record) = left_clean(&stack, &second).await;
        assert_within(release.seconds, 110.0..122.0);
        assert!(record.reached(Step::Guarded) && record.warnings.is_empty(), "{record:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn gives_up_the_last_healthy_target_when_the_wait_ends_or_the_deadline_nears() {
    for (max_drain, seconds) in [(1800, 400.0..410.0), (250, 220.0..235.0)] {
        let (stack, node, _) = two_nodes();
        stack.set("MAX_DRAIN_SECONDS", max_drain);
        stack.world().add_balancer("web", Kind::Alb, 100).with(&[&node]);
        stack.world().scale_in(&node);
        let (release, record) = super::left_at_risk(&stack, &node).await;
        assert_within(release.seconds, seconds);
        assert_has(record.warnings, "web was left with no other healthy target");
    }
}
