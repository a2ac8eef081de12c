//! What `doctor` knows of the stack itself, and how the command is told which stack is meant.

use offramp_tests::{
    process::free_port,
    sim::{Fault, STACK, VPC, dummy_env},
    stack::{Printed, Stack, scheduled},
};
use serde_json::json;

use super::assert_says;
use crate::stack_with_cluster;

#[tokio::test]
async fn doctor_names_why_drain_cannot_reach_a_cluster_that_the_operator_can() {
    let (stack, _cluster) = stack_with_cluster().await;
    let reachable = stack.world().cluster.clone();
    let doctor_after_a_run = async || {
        // A new process, which signs in afresh.
        stack.set("MODE", "act").invoke("drain", scheduled()).await.unwrap();
        stack.world().cluster.clone_from(&reachable);
        stack.cli("doctor --stack offramp").await
    };
    stack.world().cluster.as_mut().unwrap().endpoint = format!("https://127.0.0.1:{}", free_port());
    assert_says(&doctor_after_a_run().await, 1, &["problem[drain-failing]", "unreachable", "SubnetIds"]);
    stack.world().cluster.as_mut().unwrap().access_entries.remove("drain");
    assert_says(&doctor_after_a_run().await, 1, &["problem[drain-failing]", "access entry"]);
    assert_says(&doctor_after_a_run().await, 0, &["No problem found"]);
}

#[tokio::test]
async fn doctor_names_a_call_that_only_drain_is_denied() {
    let stack = Stack::of_binaries().await;
    stack.world().intercept(|_, request| {
        (request.role == "drain" && request.operation == "DescribeAutoScalingInstances")
            .then_some(Fault::Denied)
    });
    stack.invoke("drain", scheduled()).await.unwrap_err();
    let printed = stack.cli("doctor --stack offramp").await;
    assert_says(&printed, 1, &["problem[drain-failing]", "autoscaling:DescribeAutoScalingInstances"]);
}

#[tokio::test]
async fn a_drain_that_never_ran_has_stopped_or_only_observes_is_a_problem() {
    let stack = Stack::of_binaries().await;
    let doctor = async || stack.cli(&format!("doctor --stack offramp --vpc {VPC}")).await;
    assert_says(&doctor().await, 1, &["problem[drain-silent]"]);
    stack.set("MODE", "observe").invoke("drain", scheduled()).await.unwrap();
    assert_says(&doctor().await, 1, &["problem[observing] drain"]);
    stack.set("MODE", "act").invoke("drain", scheduled()).await.unwrap();
    assert_eq!(doctor().await.code, 0);
    {
        let mut world = stack.world();
        let text = &mut world.table.get_mut(&("settings".into(), "settings".into())).unwrap()["json"]["S"];
        let mut stored: serde_json::Value = serde_json::from_str(text.as_str().unwrap()).unwrap();
        stored["stored_at"] = json!("2020-01-01T00:00:00Z");
        *text = json!(stored.to_string());
    }
    assert_says(&doctor().await, 1, &["problem[drain-silent]"]);
}

async fn run_with(stack: &Stack, variables: &[(&str, &str)], arguments: &str) -> Printed {
    let mut env = dummy_env("operator", stack.endpoint());
    env.extend(variables.iter().map(|(name, value)| ((*name).to_owned(), (*value).to_owned())));
    Printed::run(&env, arguments).await
}

#[tokio::test]
async fn offramp_stack_stands_for_the_flag_which_wins_over_it() {
    let stack = Stack::of_binaries().await;
    stack.invoke("drain", scheduled()).await.unwrap();
    let run =
        async |name: &str, arguments: &str| run_with(&stack, &[("OFFRAMP_STACK", name)], arguments).await;
    for command in ["status --observed", "subnets", "doctor"] {
        assert_says(&run(" offramp ", command).await, 0, &[]);
    }
    assert_says(&run("another", "subnets --stack offramp").await, 0, &[]);
    assert_says(&run("", "status").await, 2, &["OFFRAMP_STACK"]);
    assert_says(&run("two words", "status").await, 2, &["OFFRAMP_STACK", "two words"]);
    let both = [("OFFRAMP_STACK", "another"), ("OFFRAMP_TABLE", STACK)];
    assert_says(&run_with(&stack, &both, "subnets").await, 0, &[]);
}

#[tokio::test]
async fn manifests_takes_the_gates_url_from_the_stack_and_its_token_from_the_environment() {
    const URL: &str = "https://abc.lambda-url.us-east-1.on.aws/";
    let (stack, token) = (Stack::of_binaries().await, "t".repeat(32));
    let manifests = async |token: &str| {
        run_with(&stack, &[("OFFRAMP_GATE_TOKEN", token)], "manifests --stack offramp").await
    };
    let rbac = Printed::run(&[], "manifests").await.out;
    let no_gate = manifests("").await;
    assert_says(&no_gate, 0, &["has no gate"]);
    assert_eq!(no_gate.out, rbac);
    assert_says(&manifests(&token).await, 1, &["has no gate"]);

    stack.world().lambda.urls.insert("offramp-gate".into(), URL.into());
    let by_url = Printed::run(&[], &format!("manifests --gate-url {URL}{token}")).await;
    assert_eq!(manifests(&token).await.out, by_url.out);
    for bad in ["", "s3cret"] {
        let refused = manifests(bad).await;
        assert_says(&refused, 2, &["OFFRAMP_GATE_TOKEN"]);
        assert!(refused.out.is_empty() && !refused.err.contains("s3cret"), "{refused:#?}");
    }
    stack.world().fail("GetFunctionUrlConfig", "", Fault::Denied);
    assert_says(&manifests(&token).await, 1, &["lambda:GetFunctionUrlConfig"]);
}
