//! The policy that the docs give for `offramp errors`, against the calls that the command makes.

use std::collections::BTreeSet;

use offramp_tests::{
    process::repository,
    sim::{ACCOUNT, Kind, VPC},
    stack::Stack,
};
use serde_json::{Value, json};

use super::iam::simulate;

#[tokio::test]
async fn the_documented_policy_allows_every_call_of_errors_and_no_other() {
    let page = std::fs::read_to_string(repository().join("docs/security.md")).unwrap();
    let block = page.split("```json").nth(1).and_then(|rest| rest.split("```").next()).unwrap();
    let policy: Value = serde_json::from_str(block).unwrap();

    let stack = Stack::of_binaries().await;
    // With no load balancer, it checks that the VPC exists.
    assert_eq!(stack.cli(&format!("errors --vpc {VPC}")).await.code, 0);
    stack.world().add_balancer("web", Kind::Alb, 300);
    stack.world().make_up_a_history(&[]);
    assert_eq!(stack.cli(&format!("errors --vpc {VPC}")).await.code, 0);
    let called = BTreeSet::from_iter(stack.world().calls.iter().map(|call| call.action.clone()));
    let listed: BTreeSet<String> = serde_json::from_value(policy["Statement"][0]["Action"].clone()).unwrap();
    assert_eq!(called, listed);

    let simulation = |action: &str| {
        let request = json!({
            "principal": format!("arn:aws:iam::{ACCOUNT}:role/reader"),
            "action": action,
            "resource": {"resource": "*", "accountId": ACCOUNT},
            "contextVariables": {},
        });
        json!({"identityPolicies": [{"name": "errors", "policy": policy}], "request": request})
    };
    let actions = called.iter().map(String::as_str).chain(["cloudwatch:ListMetrics"]);
    let allowed = simulate(actions.map(simulation).collect()).await;
    assert_eq!(allowed, [vec![true; called.len()], vec![false]].concat());
}
