//! The template and the RBAC, against what the code does.

mod alarms;
mod deployed;
mod gate;
mod iam;
mod read_only;
mod setup;
mod upgrade;

use std::{collections::BTreeSet, path::Path};

use offramp_model::settings::Settings;
use offramp_reap::MOST_AT_ONCE;
use offramp_shared::doctor::Job;
use offramp_tests::{
    kubernetes::{merge, rbac},
    process::repository,
    sim::VPC,
    template::{self, FUNCTIONS, TEMPLATE, logical_id},
};
use regex_lite::Regex;
use serde_json::{Value, json};

use self::deployed::Deployed;
use crate::sample;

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

#[test]
fn each_cluster_role_is_what_doctor_checks() {
    let list = |value: &Value| serde_json::from_value::<Vec<String>>(value.clone()).unwrap();
    for job in Job::ALL {
        let name = format!("offramp-{job:?}").to_lowercase();
        let role =
            rbac().into_iter().find(|it| it["kind"] == "ClusterRole" && it["metadata"]["name"] == name);
        let mut granted = BTreeSet::new();
        for rule in role.iter().flat_map(|it| it["rules"].as_array().unwrap()) {
            granted.extend(
                list(&rule["verbs"])
                    .into_iter()
                    .map(|verb| [verb, list(&rule["apiGroups"]).concat(), list(&rule["resources"]).concat()]),
            );
        }
        let checked = job.permissions().into_iter().map(|it| <[&str; 3]>::from(it).map(str::to_owned));
        assert_eq!(granted, checked.collect(), "{name}");
    }
}

#[test]
fn parameters_default_to_the_settings_defaults_and_their_patterns_take_them() {
    let parameters = TEMPLATE["Parameters"].as_object().unwrap();
    for (name, parameter) in parameters {
        assert!(parameter["Description"].is_string(), "{name}");
        if let Some(pattern) = parameter["AllowedPattern"].as_str().map(|it| Regex::new(it).unwrap()) {
            assert!(
                pattern.is_match(parameter["Default"].as_str().unwrap()) && !pattern.is_match("no good!"),
                "{name}"
            );
        }
    }
    let defaults = Settings::read(|name| (name == "OFFRAMP_VPC_ID").then(|| VPC.into())).unwrap();
    for function in template::with_the_gate() {
        let variables = variables(function);
        let settings = Settings::read(|name| {
            let parameter = parameters.get(variables[name]["!Ref"].as_str()?)?;
            // A function that is off is not run, or not made.
            Some(parameter["Default"].as_str().unwrap_or(VPC).to_owned()).filter(|value| value != "off")
        });
        assert_eq!(settings.as_ref(), Ok(&defaults), "{function}");
    }
}

#[test]
fn reap_acts_when_drain_does_unless_it_is_told_otherwise() {
    for (parameters, expected) in [
        (&[][..], "act"),
        (&[("DrainMode", "observe")], "observe"),
        (&[("DrainMode", "off")], "observe"),
        (&[("ReapMode", "observe")], "observe"),
        (&[("DrainMode", "off"), ("ReapMode", "act")], "act"),
    ] {
        let stack = Deployed::with(parameters);
        let variable =
            |function, name: &str| stack.properties(function)["Environment"]["Variables"][name].clone();
        let modes =
            [variable("ReapFunction", "OFFRAMP_MODE"), variable("DrainFunction", "OFFRAMP_REAP_MODE")];
        assert_eq!(modes, [expected; 2], "{parameters:?}");
    }
}

#[test]
fn the_dashboard_is_json() {
    let body = &Deployed::with(&[]).properties("Dashboard")["DashboardBody"].clone();
    assert!(serde_json::from_str::<Value>(body.as_str().unwrap()).unwrap()["widgets"].is_array());
}

#[test]
fn every_variable_is_one_that_the_code_names() {
    fn source(path: &Path) -> String {
        match path.read_dir() {
            Ok(entries) => entries.map(|entry| source(&entry.unwrap().path())).collect(),
            Err(_) => std::fs::read_to_string(path).unwrap(),
        }
    }
    let code = ["shared", "functions"].map(|folder| source(&repository().join(folder))).concat();
    let unread =
        template::with_the_gate().flat_map(|function| variables(function).as_object().cloned().unwrap());
    let unread = unread.map(|(name, _)| name).filter(|name| !code.contains(&format!("{name:?}")));
    assert_eq!(Vec::from_iter(unread), [""; 0]);
}

#[test]
fn every_parameter_and_output_is_in_the_settings_page() {
    let page = std::fs::read_to_string(repository().join("docs/settings.md")).unwrap();
    let names =
        ["Parameters", "Outputs"].into_iter().flat_map(|part| TEMPLATE[part].as_object().unwrap().keys());
    assert_eq!(Vec::from_iter(names.filter(|name| !page.contains(&format!("`{name}`")))), [""; 0]);
}

#[test]
fn the_terraform_module_has_a_variable_for_each_parameter_and_passes_it_on() {
    let module = std::fs::read_to_string(repository().join("terraform/parameters.tf")).unwrap();
    let snake_case = |name: &str| Regex::new(r"\B[A-Z]").unwrap().replace_all(name, "_$0").to_lowercase();
    let found = |pattern: &str| {
        let pattern = Regex::new(pattern).unwrap();
        BTreeSet::from_iter(
            pattern
                .captures_iter(&module)
                .map(|it| Vec::from_iter(it.iter().skip(1).flatten().map(|it| it.as_str())).join(" ")),
        )
    };
    let parameters = || TEMPLATE["Parameters"].as_object().unwrap().keys();
    assert_eq!(found(r#"variable "(\w+)""#), parameters().map(|it| snake_case(it)).collect());
    assert_eq!(
        found(r"(?m)^    ([A-Z]\w+) += .*?(?:var|local)\.(\w+)"),
        parameters().map(|it| format!("{it} {}", snake_case(it))).collect()
    );
}

#[test]
fn drain_is_told_every_functions_mode() {
    let modes = |stack: Deployed| {
        let variables = &stack.properties("DrainFunction")["Environment"]["Variables"];
        json!(["SWEEP", "REAP", "AUDIT"].map(|it| &variables[format!("OFFRAMP_{it}_MODE")]))
    };
    assert_eq!(modes(Deployed::with(&[("SweepMode", "off")])), json!(["off", "act", "act"]));
    assert_eq!(modes(Deployed::with(&[("ClusterName", "")])), json!(["act", "off", "act"]));
}

#[test]
fn the_dead_letter_queue_takes_lost_events_and_no_scheduled_run() {
    let stack = Deployed::with(&[]);
    let queue = json!(stack.arn("DeadLetters"));
    for function in FUNCTIONS {
        let properties = stack.properties(&logical_id(function, "Function"));
        // This one would apply to every alias.
        assert_eq!(properties.get("DeadLetterQueue"), None, "{function}");
        let rules = properties["Events"].as_object().into_iter().flatten().map(|(_, it)| &it["Properties"]);
        for rule in rules.filter(|rule| rule.get("Pattern").is_some()) {
            assert_eq!(rule["DeadLetterConfig"]["Arn"], queue, "{function}");
            assert_eq!(
                properties["EventInvokeConfig"]["DestinationConfig"]["OnFailure"]["Destination"],
                queue
            );
        }
    }
    for schedule in stack.schedules() {
        assert_eq!(schedule.target.get("DeadLetterConfig"), None, "{}", schedule.function);
        assert_eq!(schedule.invoke_config.get("DestinationConfig"), None, "{}", schedule.function);
        assert_eq!(schedule.invoke_config["MaximumRetryAttempts"], 0, "{}", schedule.function);
    }
}

#[test]
fn reap_gets_half_a_core_and_cannot_use_up_the_accounts_concurrency() {
    const MEGABYTES_A_CORE: u64 = 1769;
    let reap = |parameters| Deployed::with(parameters).properties("ReapFunction").clone();
    assert!(reap(&[])["MemorySize"].as_u64() > Some(MEGABYTES_A_CORE / 2));
    assert_eq!(reap(&[])["ReservedConcurrentExecutions"], MOST_AT_ONCE.to_string());
    assert_eq!(reap(&[("ReapReservedConcurrency", "")]).get("ReservedConcurrentExecutions"), None);
    assert_eq!(reap(&[("ReapReservedConcurrency", "none")]).get("ReservedConcurrentExecutions"), None);
    assert_eq!(reap(&[("ReapMode", "off")]).get("ReservedConcurrentExecutions"), None);
}

#[test]
fn a_cluster_with_only_aws_auth_gets_the_same_groups_as_access_entries_give() {
    let (with_entries, without) = (Deployed::with(&[]), Deployed::with(&[("CreateAccessEntries", "false")]));
    assert_eq!(without.of_type("AWS::EKS::AccessEntry").count(), 0);
    assert_eq!(with_entries.outputs.get("AwsAuthMapRoles"), None);

    let granted = with_entries.of_type("AWS::EKS::AccessEntry");
    let granted = granted.map(|it| format!("{} {}", it["PrincipalArn"], it["KubernetesGroups"]));
    let mapped: Vec<Value> =
        serde_yaml_ng::from_str(without.outputs["AwsAuthMapRoles"].as_str().unwrap()).unwrap();
    let mapped = mapped.iter().map(|it| format!("{} {}", it["rolearn"], it["groups"]));
    assert_eq!(BTreeSet::from_iter(mapped), BTreeSet::from_iter(granted));
}

#[test]
fn a_permissions_boundary_is_on_every_role() {
    let boundary = "arn:aws:iam::111122223333:policy/platform";
    let (bounded, free) = (Deployed::with(&[("PermissionsBoundaryArn", boundary)]), Deployed::with(&[]));
    assert_eq!(bounded.of_type("AWS::IAM::Role").count(), FUNCTIONS.len());
    assert!(bounded.of_type("AWS::IAM::Role").all(|role| role["PermissionsBoundary"] == boundary));
    assert!(free.of_type("AWS::IAM::Role").all(|role| role.get("PermissionsBoundary").is_none()));
}

fn variables(function: &str) -> Value {
    let own = template::resource(function, "Function")["Environment"]["Variables"].clone();
    merge(TEMPLATE["Globals"]["Function"]["Environment"]["Variables"].clone(), own)
}
