//! `template.yaml` as data, so that the simulation routes events and grants rights as a deployed stack would.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::LazyLock,
};

use serde_json::{Value, json};

use crate::{process::repository, sim::STACK};

/// Those that run on a schedule, and that every stack has.
pub const FUNCTIONS: [&str; 4] = ["drain", "sweep", "reap", "audit"];

pub fn with_the_gate() -> impl Iterator<Item = &'static str> {
    FUNCTIONS.into_iter().chain(["gate"])
}

pub static TEMPLATE: LazyLock<Value> = LazyLock::new(|| read("template.yaml"));

/// A template in the repository. A short-form intrinsic such as `!Ref X` reads as `{"!Ref": "X"}`.
pub fn read(path: &str) -> Value {
    let text = std::fs::read_to_string(repository().join(path)).expect("the template");
    json!(serde_yaml_ng::from_str::<serde_yaml_ng::Value>(&text).expect("valid YAML"))
}

/// The properties of, say, drain's `Role`.
pub fn resource(function: &str, kind: &str) -> &'static Value {
    &TEMPLATE["Resources"][logical_id(function, kind)]["Properties"]
}

pub fn logical_id(function: &str, kind: &str) -> String {
    format!("{}{}{kind}", function[..1].to_uppercase(), &function[1..])
}

/// The statements that allow the function's own calls, with every condition taken as true.
pub fn statements(function: &str) -> impl Iterator<Item = &'static Value> {
    let policies = resource(function, "Role")["Policies"].as_array().into_iter().flatten();
    let calls = policies.filter(|policy| policy["PolicyName"] != "runtime");
    let statements =
        calls.flat_map(|policy| policy["PolicyDocument"]["Statement"].as_array().into_iter().flatten());
    statements
        .map(|statement| statement.get("!If").map_or(statement, |branches| &branches[1]))
        .filter(|statement| statement["Effect"] == "Allow")
}

/// What a function's role allows. `None` for anyone else.
pub fn actions(role: &str) -> Option<&'static BTreeSet<String>> {
    static ACTIONS: LazyLock<BTreeMap<&str, BTreeSet<String>>> = LazyLock::new(|| {
        let listed = |statement: &Value| {
            serde_json::from_value::<Vec<String>>(statement["Action"].clone()).expect("a list")
        };
        with_the_gate().map(|function| (function, statements(function).flat_map(listed).collect())).collect()
    });
    ACTIONS.get(role)
}

/// The functions whose rules match the event.
pub fn routes(event: &Value) -> Vec<&'static str> {
    let takes = |function: &&str| {
        let rules = resource(function, "Function")["Events"].as_object().into_iter().flatten();
        rules.filter_map(|(_, rule)| rule["Properties"].get("Pattern")).any(|pattern| matches(pattern, event))
    };
    FUNCTIONS.into_iter().filter(takes).collect()
}

/// Whether this record of the table's stream passes the filter, and so invokes drain.
pub fn wakes_drain(record: &Value) -> bool {
    let filters = resource("drain", "HoldStream")["FilterCriteria"]["Filters"].as_array().expect("filters");
    let pattern =
        |filter: &Value| serde_json::from_str(filter["Pattern"].as_str().expect("text")).expect("JSON");
    filters.iter().any(|filter| matches(&pattern(filter), record))
}

/// EventBridge's matching, which Lambda's filters share, for patterns of exact values.
fn matches(pattern: &Value, value: &Value) -> bool {
    match pattern {
        Value::Object(fields) => fields.iter().all(|(name, pattern)| matches(pattern, &value[name])),
        Value::Array(choices) => {
            choices.iter().any(|it| it == value || (it["!Ref"] == "AWS::StackName" && value == STACK))
        }
        other => panic!("{other} is not a pattern"),
    }
}

/// The metrics in our namespace that alarms watch, each after the function that must write it.
pub fn watched_metrics() -> BTreeSet<(String, String)> {
    let resources = TEMPLATE["Resources"].as_object().into_iter().flatten().map(|(_, it)| &it["Properties"]);
    let metrics = resources.map(|it| it.pointer("/Metrics/0/MetricStat/Metric").unwrap_or(it));
    let named = |metric: &Value| {
        let function = metric["Dimensions"][0]["Value"]["!Ref"].as_str()?.strip_suffix("Function")?;
        Some((function.to_lowercase(), metric["MetricName"].as_str()?.to_owned()))
    };
    metrics
        .filter(|it| it["Namespace"] == "Offramp")
        .map(|it| named(it).expect("a function's metric"))
        .collect()
}

/// The default of a parameter that is a whole number.
pub fn default_number(parameter: &str) -> u32 {
    let default = TEMPLATE["Parameters"][parameter]["Default"].as_str();
    default.and_then(|text| text.parse().ok()).expect("a parameter whose default is a number")
}

pub fn timeout_seconds(function: &str) -> u32 {
    serde_json::from_value(resource(function, "Function")["Timeout"].clone()).expect("a timeout")
}
