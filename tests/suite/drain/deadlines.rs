//! Deadlines, handovers, crashes and damaged records.

use offramp_model::drain::{Outcome, Trigger};
use offramp_tests::{
    sim::{Fault, Hook, Kind, STACK},
    sleep,
};
use serde_json::json;

use super::{drains_clean, is_forced, left_clean, two_nodes};
use crate::{assert_has, assert_within};

#[tokio::test(start_paused = true)]
async fn carries_an_hours_delay_across_invocations_with_heartbeats_unbroken() {
    let (stack, node, other) = two_nodes();
    stack.world().workers().tags.insert("offramp/max-drain-seconds".into(), " 4000".into());
    stack.world().add_balancer("web", Kind::Alb, 3600).with(&[&node, &other]);
    assert_within(drains_clean(&stack, &node).await.0.seconds, 3600.0..3690.0);
    let world = stack.world();
    let beats: Vec<_> =
        world.calls.iter().filter(|call| call.action.ends_with("Heartbeat")).map(|call| call.at).collect();
    assert!(beats.len() > 55 && beats.windows(2).all(|pair| pair[1].duration_since(pair[0]).as_secs() < 65));
    assert_eq!(world.count("DeregisterTargets"), 1);
}

#[tokio::test(start_paused = true)]
async fn completes_at_the_deadline_and_names_the_group() {
    let (stack, node, other) = two_nodes();
    stack.set("MAX_DRAIN_SECONDS", 200);
    stack.world().workers().tags.insert("offramp/max-drain-seconds".into(), "1h".into());
    stack.world().add_balancer("uploads", Kind::Alb, 3600).with(&[&node, &other]);
    let (release, record) = is_forced(&stack, &node).await;
    assert_within(release.seconds, 200.0..202.0);
    assert_has(record.blockers, "it is leaving uploads");
    assert_has(record.warnings, "ignored the tag offramp/max-drain-seconds");
}

#[tokio::test(start_paused = true)]
async fn completes_before_the_hooks_global_timeout() {
    let (stack, node, other) = two_nodes();
    stack.set("MAX_DRAIN_SECONDS", 20_000).set_timeout(20_000);
    stack.world().workers().hooks.insert(STACK.into(), Hook { heartbeat_seconds: 30, ..Hook::SOUND });
    stack.world().add_balancer("web", Kind::Alb, 3600).with(&[&node, &other]);
    assert_within(is_forced(&stack, &node).await.0.seconds, 2800.0..2900.0);
}

#[tokio::test(start_paused = true)]
async fn heartbeats_do_not_queue_behind_load_balancer_calls() {
    let (stack, node, _) = two_nodes();
    stack.set("MAX_DRAIN_SECONDS", 600).set("API_SHARE_PERCENT", 1);
    stack.world().workers().hooks.insert(STACK.into(), Hook { heartbeat_seconds: 30, ..Hook::SOUND });
    (0..100).for_each(|index| _ = stack.world().add_balancer(&format!("web-{index}"), Kind::Alb, 5));
    stack.world().fail("DescribeTargetHealth", "", Fault::Hang);
    assert_within(is_forced(&stack, &node).await.0.seconds, 600.0..602.0);
}

#[test]
fn another_invocation_finishes_the_drain_whichever_call_it_is_killed_at() {
    let run = |kill_at: usize, fault| {
        offramp_tests::on_paused_clock(async {
            let (stack, node, other) = two_nodes();
            stack.set("NLB_SETTLE_SECONDS", 8).world().nlb_lag = offramp_model::seconds(8);
            for (name, kind, delay) in
                [("web", Kind::Alb, 4), ("tcp", Kind::Nlb, 0), ("legacy", Kind::Classic, 4)]
            {
                stack.world().add_balancer(name, kind, delay).with(&[&node, &other]);
            }
            let victim = stack.clone();
            stack.world().intercept(move |world, _| {
                (world.calls.len() == kill_at).then(|| victim.kill_all()).map(|()| fault)
            });
            assert_within(drains_clean(&stack, &node).await.0.seconds, 8.0..110.0);
            stack.world().calls.len()
        })
    };
    let calls = run(usize::MAX, Fault::Hang);
    assert!(calls > 30);
    for kill_at in 0..calls {
        run(kill_at, Fault::Hang);
        run(kill_at, Fault::HangAfter);
    }
}

#[tokio::test(start_paused = true)]
async fn drains_afresh_when_the_record_is_newer_or_broken_and_leaves_it_as_it_was() {
    for (attribute, value) in
        [("format", json!({"N": "99"})), ("body", json!({"B": "anVuaw=="})), ("revision", json!({"S": "x"}))]
    {
        let (stack, node, other) = two_nodes();
        stack.world().add_balancer("tcp", Kind::Nlb, 0).with(&[&node, &other]);
        stack.world().scale_in(&node);
        sleep(5.0).await;
        stack.kill_all();
        let key = stack.world().table.keys().find(|(pk, _)| *pk == node).unwrap().clone();
        stack.world().table.get_mut(&key).unwrap()[attribute] = value.clone();

        assert_has(left_clean(&stack, &node).await.1.warnings, "earlier record cannot be read");
        assert_eq!(stack.world().table[&key][attribute], value);
    }
}

#[tokio::test(start_paused = true)]
async fn an_unreadable_notice_does_not_hold_the_hook() {
    let (stack, node, _) = two_nodes();
    stack.world().scale_in(&node);
    sleep(0.1).await;
    stack.kill_all();
    stack
        .world()
        .table
        .iter_mut()
        .filter(|((pk, _), _)| pk == "notice")
        .for_each(|(_, item)| item["format"] = json!({"N": "99"}));
    sleep(45.0).await;
    let record = stack.records(&node).await.remove(0);
    assert_eq!((record.trigger(), record.outcome), (Trigger::Adopted, Some(Outcome::Clean)));
    assert!(!stack.world().is_held(&node));
}

#[tokio::test(start_paused = true)]
async fn a_table_that_fails_mid_drain_does_not_hold_the_hook() {
    let (stack, node, other) = two_nodes();
    stack.world().add_balancer("web", Kind::Alb, 60).with(&[&node, &other]);
    stack.world().scale_in(&node);
    sleep(10.0).await;
    stack.world().intercept(|_, request| request.action.starts_with("dynamodb:").then_some(Fault::Hang));
    sleep(65.0).await;
    assert!(!stack.world().is_held(&node));
    stack.world().heal();
    left_clean(&stack, &node).await;
}
