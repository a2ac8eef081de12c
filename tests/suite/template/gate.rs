//! The gate's resources.

use offramp_tests::{
    kubernetes::rbac,
    template::{self, TEMPLATE},
};
use serde_json::{Value, json};

use super::deployed::Deployed;

const TOKEN: &str = "0123456789abcdef0123456789abcdef";
pub(super) const GATE_ON: [(&str, &str); 2] = [("GateMode", "act"), ("GateToken", TOKEN)];

fn with_gate(parameters: &[(&str, &str)]) -> Deployed {
    Deployed::with(&[&GATE_ON, parameters].concat())
}

#[test]
fn by_default_there_is_nothing_of_the_gate_but_its_log() {
    let stack = Deployed::with(&[]);
    let names = stack.resources.keys().chain(stack.outputs.keys());
    assert_eq!(Vec::from_iter(names.filter(|it| it.starts_with("Gate"))), ["GateLogs"]);
    assert_eq!(stack.of_type("AWS::Lambda::EventSourceMapping").count(), 0);
}

#[test]
fn the_public_can_invoke_the_gate_by_its_url_alone_and_within_a_bound() {
    let stack = with_gate(&[]);
    let public = stack.of_type("AWS::Lambda::Permission").filter(|it| it["Principal"] == "*");
    let fields = ["FunctionName", "Action", "FunctionUrlAuthType", "InvokedViaFunctionUrl"];
    assert_eq!(
        Value::from_iter(public.map(|it| json!(fields.map(|field| &it[field])))),
        json!([
            ["offramp-gate", "lambda:InvokeFunction", null, true],
            ["offramp-gate", "lambda:InvokeFunctionUrl", "NONE", null],
        ])
    );
    assert_eq!(stack.properties("GateFunction")["ReservedConcurrentExecutions"], "250");
    for word in ["", "none"] {
        let unbounded = with_gate(&[("GateReservedConcurrency", word)]);
        assert_eq!(unbounded.properties("GateFunction").get("ReservedConcurrentExecutions"), None);
    }
}

#[test]
fn the_token_is_long_masked_and_given_to_the_gate_alone() {
    let (stack, parameter) = (with_gate(&[]), &TEMPLATE["Parameters"]["GateToken"]);
    let all = stack.resources.iter().chain(&stack.outputs);
    assert_eq!(
        Vec::from_iter(all.filter(|(_, it)| it.to_string().contains(TOKEN)).map(|it| it.0)),
        ["GateFunction"]
    );
    assert!(stack.outputs.contains_key("GateUrl") && parameter["NoEcho"] == true);
    let pattern = regex_lite::Regex::new(parameter["AllowedPattern"].as_str().unwrap()).unwrap();
    assert_eq!(
        [TOKEN, &TOKEN[1..], &format!("{TOKEN}/x")].map(|it| pattern.is_match(it)),
        [true, false, false]
    );
}

#[test]
fn only_a_new_hold_wakes_drain_and_is_never_retried() {
    for (event, partition, state, wakes) in [
        ("INSERT", "hold", "new", true),
        ("MODIFY", "hold", "new", true),
        ("MODIFY", "hold", "working", false),
        ("REMOVE", "hold", "new", false),
        ("INSERT", "notice", "new", false),
    ] {
        let change = json!({"Keys": {"pk": {"S": partition}}, "NewImage": {"state": {"S": state}}});
        let record = json!({"eventName": event, "dynamodb": change});
        assert_eq!(template::wakes_drain(&record), wakes, "{record}");
    }
    assert_eq!(with_gate(&[]).properties("DrainHoldStream")["MaximumRetryAttempts"], 0);
    assert!(!with_gate(&[("DrainMode", "off")]).resources.contains_key("DrainHoldStream"));
}

#[test]
fn the_gate_signs_in_to_the_cluster_either_way_and_has_the_boundary() {
    assert_eq!(with_gate(&[]).properties("GateAccessEntry")["KubernetesGroups"], json!(["offramp-gate"]));
    let boundary = "arn:aws:iam::111122223333:policy/platform";
    let stack = with_gate(&[("CreateAccessEntries", "false"), ("PermissionsBoundaryArn", boundary)]);
    let mapped: Value = serde_yaml_ng::from_str(stack.outputs["AwsAuthMapRoles"].as_str().unwrap()).unwrap();
    assert_eq!(
        json!([mapped[3]["rolearn"], mapped[3]["groups"]]),
        json!([stack.arn("GateRole"), ["offramp-gate"]])
    );
    assert_eq!(stack.of_type("AWS::EKS::AccessEntry").count(), 0);
    assert_eq!(stack.properties("GateRole")["PermissionsBoundary"], boundary);
}

#[test]
fn each_way_for_a_request_to_go_through_unheld_alarms_at_once() {
    let stack = with_gate(&[]);
    let timeout = u64::from(template::timeout_seconds("gate"));
    for metric in ["Errors", "Throttles", "GateFailures"] {
        let mut alarms = stack.of_type("AWS::CloudWatch::Alarm");
        let alarm =
            alarms.find(|it| it["MetricName"] == metric && it["Dimensions"][0]["Value"] == "offramp-gate");
        let [period, periods, needed] = ["Period", "EvaluationPeriods", "DatapointsToAlarm"]
            .map(|it| alarm.unwrap()[it].as_u64().unwrap());
        assert!(needed == 1 && period * periods >= timeout + 120, "{metric}");
    }
}

#[test]
fn the_gate_can_only_read_the_cluster() {
    let role =
        rbac().into_iter().find(|it| it["kind"] == "ClusterRole" && it["metadata"]["name"] == "offramp-gate");
    assert!(role.unwrap()["rules"].as_array().unwrap().iter().all(|rule| rule["verbs"] == json!(["get"])));
}

#[test]
fn the_previous_token_is_kept_as_the_token_is() {
    let (parameters, previous) = (&TEMPLATE["Parameters"], "p".repeat(32));
    for field in ["NoEcho", "AllowedPattern", "Default"] {
        assert_eq!(parameters["GatePreviousToken"][field], parameters["GateToken"][field], "{field}");
    }
    let stack = with_gate(&[("GatePreviousToken", &previous)]);
    let holders =
        stack.resources.iter().chain(&stack.outputs).filter(|(_, it)| it.to_string().contains(&previous));
    assert_eq!(Vec::from_iter(holders.map(|it| it.0)), ["GateFunction"]);
}

#[test]
fn the_gate_only_observes_unless_drain_acts() {
    for (drain, expected) in [("act", "act"), ("observe", "observe"), ("off", "observe")] {
        let stack = with_gate(&[("DrainMode", drain)]);
        assert_eq!(stack.properties("GateFunction")["Environment"]["Variables"]["OFFRAMP_MODE"], expected);
    }
}

/// `make test-dist` has cfn-lint check the condition.
#[test]
fn the_gate_is_refused_in_each_region_where_its_url_would_not_be_made() {
    let regions = |part: &Value| {
        let region = regex_lite::Regex::new(r"[a-z]{2}(-[a-z]+)+-\d").unwrap();
        Vec::from_iter(region.find_iter(&part.to_string()).map(|it| it.as_str().to_owned()))
    };
    let rule = &TEMPLATE["Rules"]["GateNeedsFunctionUrls"];
    assert_eq!(regions(rule), regions(&TEMPLATE["Conditions"]["GateHasUrl"]));
    assert_eq!(regions(rule), offramp_cli_rules::setup::REGIONS_WITH_NO_URLS);
    assert_eq!(rule["RuleCondition"], TEMPLATE["Conditions"]["GateOn"]);
}

#[test]
fn the_webhook_is_the_first_thing_to_be_uninstalled() {
    let page =
        std::fs::read_to_string(offramp_tests::process::repository().join("docs/deploying.md")).unwrap();
    let steps = page.split_once("## Uninstalling").unwrap().1.split_once("```sh\n").unwrap().1;
    let webhook = offramp_gate_rules::probe::WEBHOOK;
    assert!(
        steps.starts_with(&format!("kubectl delete validatingwebhookconfiguration {webhook} ")),
        "{steps}"
    );
}
