//! What release 0.3.0 stored opens whole. Its own code wrote these fixtures: never edit one.

use offramp_model::drain::stored;
use offramp_tests::{kubernetes::paused::ApiServer, sleep, stack::Stack};
use serde_json::{Value, json};

use super::{opened, stored::two_nodes};
use crate::inherit;

/// The item of a finished record that has pod targets and every kind of warning.
const EVERY_WARNING: &str = include_str!("../../fixtures/every-warning-0.3.0.json");
/// The table and the Node, when drain was killed 10 s into the hook of [`two_nodes`].
const HALF_DONE: &str = include_str!("../../fixtures/half-done-0.3.0.json");
/// The same, when drain had run out of time and handed its lease over.
const HANDED_OVER: &str = include_str!("../../fixtures/handed-over-0.3.0.json");

const INSTANCE: &str = "i-00000000000000001";

fn item(fixture: &str, pk: &str) -> Value {
    let left: Value = serde_json::from_str(fixture).unwrap();
    left["table"].as_array().unwrap().iter().find(|item| item["pk"]["S"] == pk).unwrap().clone()
}

/// Later releases may add fields, at any depth.
fn assert_keeps(read: &Value, written: &Value, path: &str) {
    match (read, written) {
        (_, Value::Object(fields)) => {
            for (name, field) in fields {
                assert_keeps(&read[name], field, &format!("{path}.{name}"));
            }
        }
        (Value::Array(read), Value::Array(written)) if read.len() == written.len() => {
            for (index, entry) in written.iter().enumerate() {
                assert_keeps(&read[index], entry, &format!("{path}[{index}]"));
            }
        }
        _ => assert_eq!(read, written, "at {path}"),
    }
}

fn with_the_record_of(fixture: &str, stack: Stack) -> (Stack, Value) {
    let item = item(fixture, INSTANCE);
    let record = opened(&item)["body"].take();
    stack.world().table.insert((INSTANCE.into(), "00000001".into()), item);
    (stack, record)
}

#[tokio::test(start_paused = true)]
async fn its_records_keep_every_field() {
    for fixture in [EVERY_WARNING, HALF_DONE, HANDED_OVER] {
        let (stack, mut written) = with_the_record_of(fixture, Stack::in_process());
        let mut read = json!(stack.records(INSTANCE).await);
        // It is a set.
        for noted in [written.get_mut("noted"), read[0].get_mut("noted")].into_iter().flatten() {
            noted.as_array_mut().unwrap().sort_by_key(Value::to_string);
        }
        assert_keeps(&read, &json!([written]), "records");
    }
}

#[tokio::test]
async fn status_shows_every_warning_and_the_pods_target_group() {
    let (stack, written) = with_the_record_of(EVERY_WARNING, Stack::of_binaries().await);
    let shown = stack.cli(&format!("status {INSTANCE} --stack offramp --json")).await.json()[0].take();
    assert_eq!((&shown["warnings"], &shown["reason"]), (&written["warnings"], &written["reason"]));
    let pods = shown["pods"].as_array().unwrap();
    assert!(pods.iter().any(|pod| pod["target_groups"] == json!(["shop"])), "{pods:?}");
}

#[test]
fn its_lease_handover_keeps_every_field() {
    use base64::{Engine, engine::general_purpose::STANDARD};
    let lease = item(HANDED_OVER, "lease");
    let body = STANDARD.decode(lease["body"]["B"].as_str().unwrap()).unwrap();
    assert_keeps(&json!(stored::decode_reserves(2, &body).unwrap()), &opened(&lease)["body"], "handover");
}

/// The fixture and the world that it was taken in, `seconds` into the hook.
async fn left_by(fixture: &str, seconds: f64) -> (Stack, ApiServer) {
    let (stack, cluster, node) = two_nodes();
    stack.world().scale_in(&node);
    let began = stack.world().now;
    stack.world().balancer("web").deregister(&node, began);
    inherit(&stack, &cluster, &node, fixture);
    sleep(seconds).await;
    (stack, cluster)
}

#[tokio::test(start_paused = true)]
async fn its_half_done_drains_are_finished_in_the_same_record() {
    for fixture in [HALF_DONE, HANDED_OVER] {
        let (stack, cluster) = left_by(fixture, 25.0).await;
        stack.run_schedule(10.0);
        let (release, _) = stack.departed(INSTANCE).await;
        assert!(release.completed && release.still_serving.is_empty(), "{release:?}");
        assert_eq!(cluster.pod("web-0").stop.unwrap().in_traffic, [""; 0]);
        assert!(cluster.pod("shop-0").ended.is_some());

        let (before, after) =
            (opened(&item(fixture, INSTANCE))["body"].take(), stack.stored_record(INSTANCE));
        assert_keeps(&after["steps"], &before["steps"], "steps");
        assert_eq!(after["id"], before["id"]);
    }
}
