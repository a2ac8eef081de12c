//! The template and the RBAC, against what the code does.

use std::collections::BTreeSet;

use offramp_core::settings::Settings;
use offramp_tests::{
    kubernetes::rbac,
    process::repository,
    sim::{Kind, STACK, VPC},
    stack::scheduled,
    template::{self, FUNCTIONS, TEMPLATE},
};
use serde_json::{Value, json};

use crate::{sample, stack_with_cluster};

#[test]
fn each_sample_event_reaches_the_function_that_takes_it() {
    let expected: [(&str, &[&str]); 6] = [
        ("terminate", &["drain"]),
        ("spot-warning", &["drain"]),
        ("shutting-down", &["reap"]),
        ("terminated", &["reap"]),
        ("schedule", &[]),
        ("doctor", &[]),
    ];
    assert_eq!(std::fs::read_dir(repository().join("events")).unwrap().count(), expected.len());
    for (name, functions) in expected {
        assert_eq!(template::routes(&sample(name)), functions, "{name}");
        offramp_shared::events::Event::parse(sample(name)).unwrap();
    }
    for (name, field, value) in
        [("terminate", "LifecycleHookName", "Terminate-LC-Hook"), ("terminated", "state", "stopped")]
    {
        let mut event = sample(name);
        event["detail"][field] = json!(value);
        assert_eq!(template::routes(&event), [""; 0]);
    }
}

#[tokio::test]
async fn each_role_allows_exactly_the_calls_that_its_function_makes() {
    let (stack, cluster) = stack_with_cluster().await;
    let ((node, _), (other, _)) = (cluster.add_node().await, cluster.add_node().await);
    {
        let mut world = stack.world();
        world.add_balancer("web", Kind::Alb, 1).with(&[&node, &other]);
        world.add_balancer("legacy", Kind::Classic, 1).with(&[&node, &other]);
        world.add_group("bare").hooks.clear();
        world.add_group("bare").tags.insert("offramp/hook".into(), STACK.into());
        world.leak();
        world.add_cni_eni(&other).tag("offramp/orphaned-since", "");
        world.primary_eni(&other).delete_on_termination = false;
        world.instance(&other).tags.insert("aws:ec2launchtemplate:id".into(), "lt-0123abcd".into());
        world.scale_in(&node);
    }
    stack.set("INSTALL_HOOKS", true).set("SWEEP_GRACE_SECONDS", 0);
    for function in [FUNCTIONS, FUNCTIONS].concat() {
        stack.invoke(function, scheduled()).await.unwrap();
    }
    stack.invoke("drain", sample("doctor")).await.unwrap();

    for function in FUNCTIONS {
        let world = stack.world();
        let calls =
            world.calls.iter().filter(|call| call.role == function && call.action != "sts:GetCallerIdentity");
        assert_eq!(
            Some(&BTreeSet::from_iter(calls.map(|call| call.action.clone()))),
            template::actions(function),
            "{function}"
        );
    }
}

#[test]
fn only_reads_are_allowed_everywhere_and_sweep_is_bound_to_its_mark() {
    for statement in FUNCTIONS.into_iter().flat_map(template::statements).filter(|it| it["Resource"] == "*") {
        assert!(
            statement["Action"]
                .as_array()
                .unwrap()
                .iter()
                .all(|it| [":Describe", ":Get"].iter().any(|verb| it.to_string().contains(verb)))
        );
    }
    let condition = |action: &str| {
        template::statements("sweep").find(|it| it["Action"] == json!([action])).unwrap()["Condition"].clone()
    };
    let mark = offramp_core::sweep::MARK_TAG;
    for action in ["ec2:CreateTags", "ec2:DeleteTags"] {
        assert_eq!(condition(action)["ForAllValues:StringEquals"], json!({"aws:TagKeys": [mark]}));
        assert_eq!(condition(action)["Null"], json!({"aws:TagKeys": "false"}));
    }
    let delete = condition("ec2:DeleteNetworkInterface");
    assert_eq!(delete["Null"][format!("aws:ResourceTag/{mark}")], "false");
    assert!(delete["ArnEquals"]["ec2:Vpc"].to_string().contains("vpc/${VpcId}"));
}

#[test]
fn drains_rbac_is_what_doctor_checks() {
    let list = |value: &Value| serde_json::from_value::<Vec<String>>(value.clone()).unwrap();
    let mut granted = BTreeSet::new();
    for rule in rbac()[0]["rules"].as_array().unwrap() {
        granted.extend(
            list(&rule["verbs"])
                .into_iter()
                .map(|verb| [verb, list(&rule["apiGroups"]).concat(), list(&rule["resources"]).concat()]),
        );
    }
    assert_eq!(
        granted,
        offramp_shared::doctor::DRAIN_PERMISSIONS.map(|it| <[&str; 3]>::from(it).map(str::to_owned)).into()
    );
}

#[test]
fn parameters_default_to_the_settings_defaults_and_their_patterns_take_them() {
    let parameters = TEMPLATE["Parameters"].as_object().unwrap();
    for (name, parameter) in parameters {
        assert!(parameter["Description"].is_string(), "{name}");
        if let Some(pattern) =
            parameter["AllowedPattern"].as_str().map(|it| regex_lite::Regex::new(it).unwrap())
        {
            assert!(
                pattern.is_match(parameter["Default"].as_str().unwrap()) && !pattern.is_match("no good!"),
                "{name}"
            );
        }
    }
    let defaults = Settings::read(|name| (name == "OFFRAMP_VPC_ID").then(|| VPC.into())).unwrap();
    for function in FUNCTIONS {
        let own = template::resource(function, "Function")["Environment"]["Variables"].clone();
        let variables = offramp_tests::kubernetes::merge(
            TEMPLATE["Globals"]["Function"]["Environment"]["Variables"].clone(),
            own,
        );
        let asked = std::cell::RefCell::new(BTreeSet::new());
        let settings = Settings::read(|name| {
            asked.borrow_mut().insert(name.to_owned());
            let parameter = parameters.get(variables[name]["!Ref"].as_str()?)?;
            Some(parameter["Default"].as_str().unwrap_or(VPC).to_owned())
        });
        assert_eq!(settings.as_ref(), Ok(&defaults));
        assert!(
            variables.as_object().unwrap().keys().all(|name| asked.borrow().contains(name)),
            "{function}"
        );
    }
    assert_eq!(parameters["ReapMode"]["Default"], "observe");
}

#[test]
fn every_alarm_has_a_runbook_entry_and_the_dashboard_is_json() {
    let runbook = std::fs::read_to_string(repository().join("docs/runbook.md")).unwrap();
    for alarm in TEMPLATE["Resources"]
        .as_object()
        .unwrap()
        .values()
        .filter(|it| it["Type"] == "AWS::CloudWatch::Alarm")
    {
        let name = alarm["Properties"]["AlarmName"]["!Sub"]
            .as_str()
            .unwrap()
            .trim_start_matches("${AWS::StackName}-");
        assert!(
            runbook.lines().any(|line| line.starts_with('#') && line.contains(&format!("`{name}`"))),
            "{name}"
        );
        assert_eq!(alarm["Properties"]["AlarmActions"], json!([{"!Ref": "Alarms"}]));
    }
    let body = TEMPLATE["Resources"]["Dashboard"]["Properties"]["DashboardBody"]["!Sub"].as_str().unwrap();
    assert!(serde_json::from_str::<Value>(body).unwrap()["widgets"].is_array());
}
