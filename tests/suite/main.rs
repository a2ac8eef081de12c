//! One binary for the whole suite, since each links the AWS SDK. A test on the paused clock runs the functions'
//! code in this process; any other runs their real binaries.

mod account;
mod api_server;
mod audit;
mod cli;
mod defaults;
mod doctor;
mod drain;
mod functions;
mod gate;
mod golden;
mod moto;
mod never_worse;
mod patches;
mod protection;
mod reap;
mod routes;
mod seeded;
mod spending;
mod stand_ins;
mod stop_delay;
mod storm;
mod surge;
mod sweep;
mod template;

use offramp_tests::{
    kubernetes::{Kubernetes, paused::ApiServer},
    process::repository,
    stack::Stack,
};
use serde_json::Value;

async fn stack_with_cluster() -> (Stack, Kubernetes) {
    let stack = Stack::of_binaries().await;
    let cluster = Kubernetes::start(&stack).await;
    (stack, cluster)
}

fn sample(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(repository().join(format!("events/{name}.json"))).unwrap()).unwrap()
}

/// Puts the table and the Node as a fixture has them.
fn inherit(stack: &Stack, cluster: &ApiServer, instance: &str, fixture: &str) {
    let left: Value = serde_json::from_str(fixture).unwrap();
    cluster.state().patch_node(instance, left["node"].clone());
    for item in left["table"].as_array().unwrap() {
        let [pk, sk] = ["pk", "sk"].map(|part| item[part]["S"].as_str().unwrap().to_owned());
        stack.world().table.insert((pk, sk), item.clone());
    }
}

#[track_caller]
fn assert_has(text: impl std::fmt::Debug, part: &str) {
    let text = format!("{text:?}");
    assert!(text.contains(part), "{part:?} is not in {text}");
}

#[track_caller]
fn assert_within(value: f64, range: std::ops::Range<f64>) {
    assert!(range.contains(&value), "{value} is not in {range:?}");
}
