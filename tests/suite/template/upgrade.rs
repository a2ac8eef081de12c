//! Updating a stack that was made from a released template.

use offramp_tests::template::{self, TEMPLATE};
use serde_json::Value;

use super::{deployed::Deployed, gate::GATE_ON};

const RELEASED: [&str; 3] = [
    "tests/fixtures/template-0.1.0.yaml",
    "tests/fixtures/template-0.2.0.yaml",
    "tests/fixtures/template-0.3.0.yaml",
];

/// The changelog gives each of these, with the way back.
const NEW_DEFAULTS: [&str; 4] = ["GateReservedConcurrency", "InstallHooks", "ReapMode", "SweepKinds"];

/// The properties of our kinds of resource that CloudFormation cannot change in place.
const REPLACING: [&str; 20] = [
    "AlarmName",
    "ClusterName",
    "DashboardName",
    "EventSourceArn",
    "FifoQueue",
    "FifoTopic",
    "FunctionName",
    "KeySchema",
    "LocalSecondaryIndexes",
    "LogGroupName",
    "ManagedPolicyName",
    "PackageType",
    "Path",
    "PrincipalArn",
    "QueueName",
    "RoleName",
    "StartingPosition",
    "TableName",
    "TargetFunctionArn",
    "TopicName",
];

/// The released stack and its update, for parameters that between them turn each condition both ways.
fn updates() -> impl Iterator<Item = (Deployed, Deployed)> {
    let choices: [&[(&str, &str)]; 4] = [
        &[],
        &[("ClusterName", ""), ("DrainMode", "off"), ("SweepMode", "off"), ("AuditMode", "off")],
        &[("CreateAccessEntries", "false"), ("InstallHooks", "true"), ("VpcOwnerAccountId", "444455556666")],
        &[("SubnetIds", "subnet-0a,subnet-0b"), ("SecurityGroupIds", "sg-0a")],
    ];
    let each = RELEASED.into_iter().flat_map(move |release| choices.map(|it| (release, it)));
    each.chain([(RELEASED[1], &GATE_ON[..]), (RELEASED[2], &GATE_ON[..])])
        .map(|(release, it)| (Deployed::of(&template::read(release), it), Deployed::with(it)))
}

#[test]
fn every_released_parameter_takes_what_it_took_and_no_new_one_is_required() {
    // Those that have gained a choice, which is all that may differ.
    let narrowed =
        |it: &Value| it.to_string().replace("|cilium", "").replace("|none", "").replace(r#""auto","#, "");
    let changelog =
        std::fs::read_to_string(offramp_tests::process::repository().join("CHANGELOG.md")).unwrap();
    assert!(NEW_DEFAULTS.iter().all(|name| changelog.contains(&format!("| `{name}` |"))));
    for released in RELEASED.map(template::read) {
        for (name, before) in released["Parameters"].as_object().unwrap() {
            for field in ["Type", "Default", "AllowedPattern", "AllowedValues"] {
                if field != "Default" || !NEW_DEFAULTS.contains(&name.as_str()) {
                    let now = &TEMPLATE["Parameters"][name][field];
                    assert_eq!(narrowed(now), narrowed(&before[field]), "{field} of {name}");
                }
            }
        }
        for (name, now) in TEMPLATE["Parameters"].as_object().unwrap() {
            assert!(now.get("Default").is_some() || released["Parameters"].get(name).is_some(), "{name}");
        }
    }
}

#[test]
fn no_resource_is_deleted_or_replaced_and_no_output_changes() {
    for (before, after) in updates() {
        for (id, old) in &before.resources {
            let new = after.resources.get(id).unwrap_or_else(|| panic!("{id} would be deleted"));
            assert_eq!(new["Type"], old["Type"], "{id}");
            for name in REPLACING {
                assert_eq!(new["Properties"][name], old["Properties"][name], "{name} of {id}");
            }
            // SAM names an event's rule after the function and the event.
            for event in old["Properties"]["Events"].as_object().into_iter().flat_map(|it| it.keys()) {
                let kept =
                    new["Properties"]["Events"].get(event).or(after.resources.get(&format!("{id}{event}")));
                assert!(kept.is_some(), "the rule {event} of {id} would be deleted");
            }
        }
        for (name, value) in &before.outputs {
            assert_eq!(after.outputs.get(name), Some(value), "{name}");
        }
    }
}

#[test]
fn drain_keeps_its_table_and_answers_the_same_hook() {
    let identity = |stack: &Deployed| -> [Value; 3] {
        [
            "/Environment/Variables/OFFRAMP_TABLE",
            "/Environment/Variables/OFFRAMP_HOOK_NAME",
            "/Events/Terminate",
        ]
        .map(|part| stack.properties("DrainFunction").pointer(part).unwrap().clone())
    };
    for (before, after) in updates() {
        assert_eq!(identity(&after), identity(&before));
    }
}
