//! No failure ends as success.

use offramp_model::seconds;
use offramp_tests::{
    sim::{Fault, Kind},
    sleep,
    stack::{Stack, scheduled},
};
use serde_json::{Value, json};

use super::{drains_clean, two_nodes};
use crate::{assert_has, assert_within, sample};

fn notices(stack: &Stack) -> usize {
    stack.world().table.keys().filter(|(pk, _)| pk == "notice").count()
}

/// A stack with no schedule, an instance that waits in our hook, and its event.
fn waiting() -> (Stack, String, Value) {
    let stack = Stack::in_process();
    let [node, other] = [(); 2].map(|()| stack.world().launch());
    stack.world().add_balancer("front", Kind::Alb, 10).with(&[&node, &other]);
    let event = stack.world().scale_in(&node).remove(0);
    (stack, node, event)
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_ends_years_from_now_is_taken_over() {
    let (stack, node, _) = two_nodes();
    let ends = (stack.world().now + seconds(3 * 365 * 86_400)).as_millisecond().to_string();
    let lease = json!({"pk": {"S": "lease"}, "sk": {"S": "lease"}, "holder": {"S": "a-wrong-clock"}, "ends": {"N": ends}});
    stack.world().table.insert(("lease".into(), "lease".into()), lease);
    stack.world().scale_in(&node);
    sleep(40.0).await;
    assert!(!stack.world().is_held(&node), "no drain ran");
    super::left_clean(&stack, &node).await;
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_times_out_fails_the_invocation() {
    let (stack, _, event) = waiting();
    stack.set_timeout(5);
    stack.world().fail("PutItem", "holder", Fault::Hang);
    assert_has(stack.invoke("drain", event).await.unwrap_err(), "lease");
    assert_eq!(stack.world().complaints, [""; 0]);
}

async fn fails_after_all_safe_work_when_completion_meets(fault: Fault) {
    let (stack, node, event) = waiting();
    let bystander = stack.world().launch();
    stack.world().fail(
        "CompleteLifecycleAction",
        event["detail"]["LifecycleActionToken"].as_str().unwrap(),
        fault,
    );
    stack.world().fail("CompleteLifecycleAction", &node, fault);
    let invocation = stack.spawn("drain", event);
    sleep(1.0).await;
    let second = stack.world().scale_in(&bystander).remove(0);
    stack.spawn("drain", second);
    assert_has(invocation.await.unwrap().unwrap_err(), &node);
    let mut world = stack.world();
    assert_eq!((world.balancer("front").removals(&node), world.complaints.len()), (1, 0));
    assert!(world.releases.iter().any(|it| it.instance == bystander && it.completed));
}

#[tokio::test(start_paused = true)]
async fn a_completion_that_never_answers_fails_the_invocation() {
    fails_after_all_safe_work_when_completion_meets(Fault::Hang).await;
}

#[tokio::test(start_paused = true)]
async fn a_completion_that_is_denied_fails_the_invocation() {
    fails_after_all_safe_work_when_completion_meets(Fault::Denied).await;
}

#[tokio::test(start_paused = true)]
async fn a_notice_that_cannot_be_read_fails_the_invocation_after_the_others_are_served() {
    for (format, cause) in [("99", "format 99"), ("1", "damaged")] {
        let (stack, node, event) = waiting();
        let key = "i-0123456789abcdef0#hook#theirs";
        let item = json!({"pk": {"S": "notice"}, "sk": {"S": key}, "format": {"N": format}, "body": {"B": "anVuaw=="}});
        stack.world().table.insert(("notice".into(), key.into()), item.clone());
        assert_has(stack.invoke("drain", event).await.unwrap_err(), cause);
        assert!(!stack.world().is_held(&node));
        assert_has(stack.invoke("drain", scheduled()).await.unwrap_err(), cause);
        assert_eq!(stack.world().table[&("notice".into(), key.into())], item);
    }
}

#[tokio::test(start_paused = true)]
async fn a_notice_that_aws_refuses_is_dropped_at_its_deadline() {
    let (stack, node, _) = two_nodes();
    stack.set("MAX_DRAIN_SECONDS", 200);
    let mut garbled = sample("terminate");
    garbled["detail"]["LifecycleActionToken"] = json!("garbled");
    stack.world().fail("RecordLifecycleActionHeartbeat", "garbled", Fault::Refused("MalformedQueryString"));
    stack.spawn("drain", garbled);
    sleep(150.0).await;
    assert_eq!(notices(&stack), 1);
    sleep(150.0).await;
    assert_eq!(notices(&stack), 0);
    assert!(!stack.errors().is_empty(), "nobody was told");
    assert_within(drains_clean(&stack, &node).await.0.seconds, 0.0..5.0);
}

#[tokio::test(start_paused = true)]
async fn a_notice_that_cannot_be_deleted_fails_the_invocation_soon() {
    let (stack, node, event) = waiting();
    stack.world().fail("DeleteItem", "notice", Fault::Denied);
    assert_has(stack.invoke("drain", event).await.unwrap_err(), "dynamodb:DeleteItem");
    let now = stack.world().now;
    assert_within(stack.seconds(now), 10.0..90.0);
    assert!(!stack.world().is_held(&node));
    assert_has(stack.invoke("drain", scheduled()).await.unwrap_err(), "dynamodb:DeleteItem");
}
