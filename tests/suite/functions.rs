//! What the binaries have in common: bad settings, bad payloads, logs and metrics.

use std::collections::BTreeSet;

use offramp_tests::{
    gate::{Gate, eviction},
    process,
    sim::{ApiServer, Fault, Kind},
    stack::{Stack, scheduled},
    template::{FUNCTIONS, watched_metrics},
};
use serde_json::json;

use crate::{assert_has, sample, stack_with_cluster};

#[tokio::test]
async fn a_bad_setting_stops_each_function_before_any_call() {
    for function in FUNCTIONS {
        for (name, value, message) in [
            ("MODE", "dry", r#"OFFRAMP_MODE is "dry"; allowed: act or observe"#),
            ("VPC_ID", " ", "OFFRAMP_VPC_ID is not set"),
        ] {
            let stack = Stack::of_binaries().await;
            let error = stack.set(name, value).invoke(function, scheduled()).await.unwrap_err();
            assert!(error.starts_with(&format!("it exited: {message}")), "{error}");
            assert_eq!(stack.world().calls.len(), 0);
        }
    }
}

#[tokio::test]
async fn outside_lambda_a_function_says_what_is_wrong_and_does_not_panic() {
    let stack = Stack::of_binaries().await;
    for (api, message) in [
        (None, "AWS_LAMBDA_RUNTIME_API is not set"),
        (Some("127.0.0.1:9/path"), "AWS_LAMBDA_RUNTIME_API cannot be"),
        (Some("127.0.0.1:9"), "AWS_LAMBDA_FUNCTION_MEMORY_SIZE cannot be"),
    ] {
        let output = process::command(process::built("offramp-sweep"), &stack.env("sweep"))
            .envs(api.map(|api| ("AWS_LAMBDA_RUNTIME_API", api)))
            .env("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", "1 GB")
            .output();
        let output = output.await.unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert_has(String::from_utf8(output.stdout).unwrap(), message);
    }
}

#[tokio::test]
async fn a_bad_payload_is_named_and_makes_no_call() {
    let stack = Stack::of_binaries().await;
    let with = |name: &str, field: &str, value| {
        offramp_tests::kubernetes::merge(sample(name), json!({"detail": {field: value}}))
    };
    for (function, payload, cause) in [
        ("drain", with("terminate", "EC2InstanceId", json!(null)), "detail.EC2InstanceId is missing"),
        ("drain", with("terminate", "EC2InstanceId", json!("i-*")), "is not an instance id"),
        (
            "drain",
            with("terminate", "AutoScalingGroupName", json!(7)),
            "detail.AutoScalingGroupName must be a string",
        ),
        ("drain", with("terminate", "AutoScalingGroupName", json!("a\u{0}b")), "printable characters"),
        ("drain", with("spot-warning", "instance-id", json!(null)), "detail.instance-id is missing"),
        ("drain", json!({"Records": []}), "missing field `detail-type`"),
        ("drain", json!([1]), "expected a JSON object"),
        ("drain", json!({"action": "drain"}), "allowed: "),
        ("drain", sample("terminated"), "takes a lifecycle action"),
        ("reap", with("terminated", "instance-id", json!("")), "detail.instance-id"),
        ("reap", sample("terminate"), "takes an instance state change"),
    ] {
        assert_has(stack.invoke(function, payload).await.unwrap_err(), cause);
    }
    assert_eq!(stack.world().calls.len(), 0);

    let from_scheduler = json!({"source": "aws.scheduler", "detail-type": "Scheduled Event", "detail": "{}", "time": "2026-12-01T10:00:00.123Z"});
    stack.invoke("drain", from_scheduler).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn asking_for_the_doctor_in_any_case_or_spacing_checks_and_does_not_sweep() {
    let stack = Stack::in_process();
    stack.world().leak();
    for function in FUNCTIONS {
        let checked = stack.invoke(function, sample("doctor")).await.unwrap();
        for typed in
            [json!({"action": "Doctor"}), json!({"action": " doctor "}), json!({"Action ": "DOCTOR"})]
        {
            assert_eq!(
                stack.invoke(function, typed.clone()).await,
                Ok(checked.clone()),
                "{function}: {typed}"
            );
        }
    }
}

#[tokio::test]
async fn the_functions_emit_every_metric_that_an_alarm_watches() {
    let (stack, cluster) = stack_with_cluster().await;
    let node = cluster.add_node().await.0;
    for function in FUNCTIONS {
        stack.invoke(function, scheduled()).await.unwrap();
    }
    Gate::deploy(&stack, "act").review(&eviction("absent")).await;
    drop(cluster);
    stack.world().add_balancer("web", Kind::Alb, 60).with(&[&node]);
    stack.world().scale_in(&node);
    stack.set("MAX_DRAIN_SECONDS", 3).invoke("drain", sample("terminate")).await.unwrap();
    assert_eq!(stack.logged("finished")[0]["instance"], node);

    let mut emitted = BTreeSet::new();
    for line in stack.log().iter().filter(|line| line.get("_aws").is_some()) {
        let directive = &line["_aws"]["CloudWatchMetrics"][0];
        assert!(line["_aws"]["Timestamp"].as_i64() > Some(1_600_000_000_000));
        assert_eq!(
            (&directive["Namespace"], &directive["Dimensions"]),
            (&json!("Offramp"), &json!([["Function"]]))
        );
        for name in directive["Metrics"].as_array().unwrap().iter().map(|it| it["Name"].as_str().unwrap()) {
            assert!(line[name].is_number());
            emitted
                .insert((line["Function"].as_str().unwrap()["offramp-".len()..].to_owned(), name.to_owned()));
        }
    }
    let watched = watched_metrics();
    assert_eq!((watched.len(), Vec::from_iter(watched.difference(&emitted))), (15, vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_read_that_hangs_fails_by_itself_before_the_timeout_and_is_named() {
    for (function, payload, call) in [
        ("sweep", scheduled(), "cannot look up vpc-"),
        ("audit", scheduled(), "cannot look up vpc-"),
        ("reap", sample("terminated"), "cannot look up instances"),
    ] {
        let stack = Stack::in_process();
        ApiServer::serve(&stack);
        stack.set_timeout(60);
        stack.world().intercept(|_, _| Some(Fault::Hang));
        assert_has(stack.invoke(function, payload).await.unwrap_err(), call);
        assert_eq!(stack.world().complaints, [""; 0]);
    }
}

#[tokio::test]
async fn a_run_in_which_all_is_well_writes_its_counts_as_zero() {
    let (stack, _cluster) = stack_with_cluster().await;
    for function in ["sweep", "reap", "audit"] {
        stack.invoke(function, scheduled()).await.unwrap();
    }
    let sweeps = ["OrphansStuck", "OrphansDeleted"];
    let reaps = ["AddressConflicts", "NodesDeleted", "PodsDeleted"];
    let audits = ["OvercommittedNodes", "SubnetsLowOnAddresses", "SubnetsLowOnPrefixes"];
    for metric in [&sweeps[..], &reaps, &audits].concat() {
        assert!(stack.log().iter().any(|line| line[metric] == 0.0), "{metric}");
    }
}
