//! Events that are repeated, late, lost or not ours; hooks; observe mode.

use offramp_model::drain::{Outcome, Trigger};
use offramp_tests::{
    sim::{Fault, Hook, Kind, STACK},
    sleep,
    stack::{Stack, scheduled},
};
use serde_json::json;

use super::{drains_clean, left_clean, two_nodes};
use crate::{assert_has, assert_within, sample};

#[tokio::test(start_paused = true)]
async fn repeats_of_an_event_and_a_spot_warning_make_one_drain() {
    let (stack, node, other) = two_nodes();
    stack.world().add_balancer("web", Kind::Alb, 30).with(&[&node, &other]);
    let warning = stack.world().warn_of_spot_interruption(&node);
    sleep(5.0).await;
    let event = stack.world().scale_in(&node).remove(0);
    (0..2).for_each(|_| stack.deliver("drain", event.clone()));
    left_clean(&stack, &node).await;
    for repeat in [event, warning] {
        stack.invoke("drain", repeat).await.unwrap();
    }
    sleep(300.0).await;
    assert_eq!((stack.records(&node).await.len(), stack.errors()), (1, vec![]));
    assert_eq!(
        ["DeregisterTargets", "CompleteLifecycleAction"].map(|action| stack.world().count(action)),
        [1, 1]
    );
    assert!(stack.world().table.keys().all(|(pk, _)| *pk == node || pk == "hints" || pk == "settings"));
}

#[tokio::test(start_paused = true)]
async fn a_hook_within_a_finished_spot_drains_two_minutes_is_completed_at_once() {
    let (stack, node, other) = two_nodes();
    stack.world().add_balancer("web", Kind::Alb, 10).with(&[&node, &other]);
    let warning = stack.world().warn_of_spot_interruption(&node);
    sleep(40.0).await;
    stack.invoke("drain", warning).await.unwrap();
    let (release, record) = drains_clean(&stack, &node).await;
    assert_within(release.seconds, 0.0..5.0);
    assert_eq!((record.trigger(), stack.records(&node).await.len()), (Trigger::Spot, 1));
}

#[tokio::test(start_paused = true)]
async fn touches_nothing_for_another_hook_a_launch_or_a_strangers_spot_warning() {
    let stack = Stack::in_process();
    let node = stack.world().launch();
    stack.world().add_balancer("web", Kind::Alb, 30).with(&[&node]);
    stack.world().workers().hooks = [
        ("Terminate-LC-Hook".into(), Hook::SOUND),
        (STACK.into(), Hook { on_terminate: false, ..Hook::SOUND }),
    ]
    .into();
    let mut launch = sample("terminate");
    launch["detail-type"] = json!("EC2 Instance-launch Lifecycle Action");
    let unhooked = stack.world().warn_of_spot_interruption(&node);
    let stranger = stack.world().warn_of_spot_interruption("i-0000ffff");
    let theirs = stack.world().scale_in(&node).remove(0);
    for event in [theirs, launch, unhooked, stranger] {
        assert!(stack.invoke("drain", event).await.unwrap()["ignored"].is_string());
    }
    stack.invoke("drain", scheduled()).await.unwrap();
    let world = stack.world();
    assert!(world.writes().is_empty() && world.table.keys().all(|(pk, _)| pk == "settings"));
}

#[tokio::test(start_paused = true)]
async fn a_late_duplicate_does_not_drain_an_instance_back_from_the_warm_pool() {
    let (stack, node, other) = two_nodes();
    stack.world().workers().reuses_instances = true;
    stack.world().add_balancer("web", Kind::Alb, 30).with(&[&node, &other]);
    let old = stack.world().scale_in(&node).remove(0);
    left_clean(&stack, &node).await;
    stack.world().return_from_warm_pool(&node);
    stack.world().balancer("web").with(&[&node]);

    stack.invoke("drain", old.clone()).await.unwrap();
    sleep(120.0).await;
    assert_eq!(stack.world().balancer("web").removals(&node), 1);

    stack.deliver("drain", old);
    assert_within(drains_clean(&stack, &node).await.0.seconds, 30.0..36.0);
    assert_eq!(stack.records(&node).await.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn adopts_an_instance_whose_event_was_lost() {
    let (stack, node, other) = two_nodes();
    stack.world().workers().hooks.insert("Terminate-LC-Hook".into(), Hook::SOUND);
    stack.world().add_balancer("web", Kind::Alb, 30).with(&[&node, &other]);
    stack.world().scale_in(&node);
    stack.world().outbox.clear();
    let (release, record) = left_clean(&stack, &node).await;
    assert_within(release.seconds, 60.0..66.0);
    assert_eq!(record.trigger(), Trigger::Adopted);
    // It still waits, but in the other hook.
    sleep(180.0).await;
    assert_eq!(stack.records(&node).await.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn fails_the_invocation_if_it_cannot_store_the_departure() {
    let stack = Stack::in_process();
    let node = stack.world().launch();
    let event = stack.world().scale_in(&node).remove(0);
    stack.world().fail("PutItem", "", Fault::ServerError);
    assert_has(stack.invoke("drain", event).await.unwrap_err(), "cannot store the notice");
    assert_eq!(stack.world().writes(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn fails_the_invocation_if_it_could_never_take_the_departure_on() {
    let stack = Stack::in_process();
    let node = stack.world().launch();
    let event = stack.world().scale_in(&node).remove(0);
    stack.world().fail("RecordLifecycleActionHeartbeat", "", Fault::Denied);
    assert_has(
        stack.invoke("drain", event).await.unwrap_err(),
        "needs autoscaling:RecordLifecycleActionHeartbeat",
    );
}

#[tokio::test(start_paused = true)]
async fn a_notice_that_aws_refuses_does_not_hold_up_the_real_one() {
    let (stack, node, _) = two_nodes();
    let mut garbled = sample("terminate");
    garbled["detail"]["LifecycleActionToken"] = json!("garbled");
    stack.world().fail("RecordLifecycleActionHeartbeat", "garbled", Fault::Refused("MalformedQueryString"));
    stack.deliver("drain", garbled);
    sleep(1.0).await;
    stack.world().scale_in(&node);
    sleep(25.0).await;
    assert!(stack.world().releases[0].completed);
}

#[tokio::test(start_paused = true)]
async fn an_action_that_ends_without_us_is_gone_and_not_clean() {
    let (stack, node, other) = two_nodes();
    stack.world().add_balancer("web", Kind::Alb, 30).with(&[&node, &other]);
    stack.world().scale_in(&node);
    sleep(10.0).await;
    stack.world().complete_by_hand(&node);
    assert_eq!(stack.departed(&node).await.1.outcome, Some(Outcome::Gone));
}

#[tokio::test(start_paused = true)]
async fn installs_our_hook_only_where_it_belongs() {
    let stack = Stack::in_process();
    stack.set("CLUSTER_NAME", "prod");
    let tuned = Hook { heartbeat_seconds: 900, ..Hook::SOUND };
    let cases = [
        ("managed", "eks:cluster-name", "prod", None, Some(Hook::SOUND)),
        ("self-managed", "kubernetes.io/cluster/prod", "owned", None, Some(Hook::SOUND)),
        ("opted-in", "offramp/hook", STACK, Some(Hook { abandons: true, ..Hook::SOUND }), Some(Hook::SOUND)),
        ("tuned", "offramp/hook", STACK, Some(tuned), Some(tuned)),
        ("other-cluster", "eks:cluster-name", "staging", None, None),
        ("other-stack", "offramp/hook", "theirs", None, None),
    ];
    for (name, key, value, hook, _) in cases {
        let mut world = stack.world();
        let group = world.add_group(name);
        (group.tags, group.hooks) =
            ([(key.into(), value.into())].into(), hook.map(|it| (STACK.into(), it)).into_iter().collect());
    }
    offramp_tests::kubernetes::paused::ApiServer::serve(&stack);
    stack.set("INSTALL_HOOKS", false).invoke("drain", scheduled()).await.unwrap();
    assert_eq!(stack.world().writes(), [""; 0]);
    stack.set("INSTALL_HOOKS", true).invoke("drain", scheduled()).await.unwrap();
    for (name, .., expected) in cases {
        assert_eq!(stack.world().groups[name].hooks.get(STACK).copied(), expected, "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn observe_mode_completes_a_hook_whose_event_was_lost() {
    let stack = Stack::in_process();
    let node = stack.world().launch();
    stack.world().add_balancer("web", Kind::Alb, 300).with(&[&node]);
    stack.world().scale_in(&node);
    stack.set("MODE", "observe").invoke("drain", scheduled()).await.unwrap();
    let world = stack.world();
    assert!(
        !world.is_held(&node) && world.table.keys().all(|(pk, _)| pk == "settings" || pk == "observation")
    );
    assert!(world.writes().iter().all(|action| *action == "autoscaling:CompleteLifecycleAction"));
}

#[tokio::test]
async fn observe_mode_logs_the_drain_and_only_completes_our_hook() {
    let (stack, cluster) = crate::stack_with_cluster().await;
    let (instance, node) = cluster.add_node().await;
    cluster.add_pod("web", &node, json!({})).await;
    stack.world().add_balancer("web", Kind::Alb, 300).with(&[&instance]);
    stack.world().workers().hooks.insert("Terminate-LC-Hook".into(), Hook::SOUND);
    stack.world().add_group("bare").hooks.clear();
    stack.world().add_group("bare").tags.insert("offramp/hook".into(), STACK.into());
    stack.set("MODE", "observe").set("INSTALL_HOOKS", true);
    let before = cluster.node(&node).await;

    let event = stack.world().scale_in(&instance).pop().unwrap();
    stack.invoke("drain", event).await.unwrap();
    assert!(!stack.world().is_held(&instance));
    assert!(stack.world().writes().iter().all(|action| *action == "autoscaling:CompleteLifecycleAction"));
    stack.invoke("drain", scheduled()).await.unwrap();
    assert_eq!((stack.world().count("PutLifecycleHook"), stack.logged("installing our hook").len()), (0, 1));
    assert_has(stack.logged("would deregister"), "targetgroup/web");
    assert_has(stack.logged("would evict"), "default/web");
    assert!(cluster.is_live("web").await && cluster.node(&node).await == before);
}

#[tokio::test(start_paused = true)]
async fn a_capacity_reservations_warning_is_taken_as_a_spot_warning() {
    let (stack, node, other) = two_nodes();
    stack.world().add_balancer("web", Kind::Alb, 30).with(&[&node, &other]);
    stack.world().warn_of_capacity_reclaim(&node);
    sleep(40.0).await;
    assert_eq!(stack.world().still_serving(&node), [""; 0]);
    assert!(stack.records(&node).await[0].reclaim_at().is_some());
}
