//! `offramp errors`.

use offramp_model::{
    drain::{Cause, Notice, Outcome, Record, Step},
    seconds,
};
use offramp_tests::{history::Trial, sim::OTHER_VPC};

use super::*;

const ERRORS: &str = "errors --vpc vpc-0123456789abcdef0 --api-share-percent 100";

/// Scale-ins harm `web`, and not `api`.
async fn account() -> Stack {
    let stack = Stack::of_binaries().await;
    stack.world().add_balancer("web", Kind::Alb, 300);
    stack.world().add_balancer("api", Kind::Alb, 300);
    stack.world().make_up_a_history(&["web"]);
    stack
}

async fn json(stack: &Stack, flags: &str) -> Printed {
    stack.cli(&format!("{ERRORS} --json {flags}")).await
}

/// Each result as a line.
fn verdicts(printed: &Printed) -> Vec<String> {
    let line = |it: &Value| {
        let fields = ["balancer", "source", "departures", "verdict", "reason"].map(|name| it.get(name));
        Vec::from_iter(fields.into_iter().flatten().map(Value::to_string)).join(" ").replace('"', "")
    };
    printed.json()["results"].as_array().unwrap().iter().map(line).collect()
}

/// Errors in these minutes of a fortnight and no others, so that no verdict depends on today's date.
fn errors_at(guilty: &[f64]) -> Vec<u32> {
    let is_harmed = |minute: u32| guilty.iter().any(|at| (0.0..2.0).contains(&(f64::from(minute) - at)));
    (0..14 * 1440).map(|minute| if is_harmed(minute) { 20 } else { 0 }).collect()
}

fn every(gap: u32, count: u32) -> Vec<f64> {
    (1..=count).map(|index| f64::from(index * gap)).collect()
}

#[test]
fn in_made_up_histories_it_names_the_guilty_and_not_the_innocent() {
    let [innocent, shared] = [Trial::Innocent, Trial::SharedClock].map(|trial| trial.run(0..25));
    assert!(innocent.innocent_named + shared.innocent_named <= 1, "{innocent:?} {shared:?}");
    assert!(shared.guilty_named >= 23, "{shared:?}");
}

#[tokio::test]
async fn it_names_the_guilty_source_for_each_kind_of_load_balancer_and_changes_nothing() {
    let stack = Stack::of_binaries().await;
    let harmed =
        [("alb", Kind::Alb), ("elb-http", Kind::Classic), ("elb-tcp", Kind::Classic), ("nlb", Kind::Nlb)];
    harmed.into_iter().for_each(|(name, kind)| _ = stack.world().add_balancer(name, kind, 300));
    stack.world().balancer("elb-http").classic_protocol = "HTTPS";
    stack.world().add_balancer("elsewhere", Kind::Alb, 300).vpc = OTHER_VPC;
    let (weeks, guilty) = (stack.world().fortnight(1), every(797, 24));
    guilty.iter().for_each(|at| _ = stack.world().remember_scale_in("workers", None, weeks.time(*at)));
    for at in every(1013, 18) {
        stack.world().remember_termination("batch-runner", weeks.time(at));
    }
    harmed.into_iter().for_each(|(name, _)| stack.world().set_errors(name, &weeks, errors_at(&guilty)));
    let printed = json(&stack, "").await;
    let expected = harmed.map(|(it, _)| {
        [format!("{it} asg/workers 24 follows"), format!("{it} caller/batch-runner 18 unrelated")]
    });
    assert_eq!((printed.code, verdicts(&printed), printed.err.as_str()), (1, expected.concat(), ""));
    assert_eq!((stack.world().writes().len(), &printed.json()["failures"]), (0, &json!([])));
}

#[tokio::test]
async fn paged_replies_give_the_same_figures_and_deleted_groups_of_the_vpc_count() {
    let stack = account().await;
    for index in 1..=60 {
        let (mut world, ago) = (stack.world(), seconds(index * 5 * 3600));
        let at = world.now - ago;
        world.remember_scale_in("deleted", None, at);
        world.remember_scale_in("in-another-vpc", Some("subnet-0b"), at);
        world.remember_reclaim(at + seconds(3600));
    }
    let flags = format!("--balancer WEB --until {:.0}", stack.world().now - seconds(600));
    let whole = json(&stack, &flags).await;
    assert_eq!(each(&whole.json()["results"], "departures"), [60, 24, 60, 40], "{whole:?}");
    stack.world().metrics.points_a_page = Some(1500);
    assert_eq!(json(&stack, &flags).await.out, whole.out);
    assert!(stack.world().count("GetMetricData") > 3);
}

#[tokio::test]
async fn no_points_is_no_errors_unless_there_was_no_traffic_either() {
    let stack = account().await;
    let weeks = stack.world().fortnight(1);
    stack.world().set_errors("web", &weeks, vec![0; 14 * 24 * 60]);
    stack.world().add_balancer("idle", Kind::Nlb, 300);
    let printed = json(&stack, "").await;
    assert_eq!(printed.code, 0, "{printed:?}");
    assert_has(verdicts(&printed), "idle asg/workers 24 cannot_tell no_traffic");
    assert_has(verdicts(&printed), "web asg/workers 24 unrelated");
}

#[tokio::test]
async fn a_since_past_what_cloudwatch_keeps_is_cut_and_says_so() {
    let stack = account().await;
    let printed = json(&stack, "--since 30d --balancer web").await;
    assert_eq!(verdicts(&printed)[0], "web asg/workers 24 follows");
    assert_has(&printed.err, "CloudWatch keeps minutes for 15 days");
    assert_one_error(&json(&stack, "--since 30d --until 20d").await, 2, "15 days");
    assert_one_error(&json(&stack, "--balancer wbe").await, 1, "has no load balancer called");
    assert_one_error(&stack.cli("errors --vpc vpc-0000000a").await, 1, "does not exist");
    assert_one_error(&stack.cli("errors").await, 2, "needs the VPC");
}

#[tokio::test]
async fn a_source_that_is_denied_or_throttled_is_named_with_its_right_and_is_never_no_departures() {
    let cases = [
        ("autoscaling:DescribeScalingActivities", "api asg/* null"),
        ("ec2:DescribeSubnets", "api asg/* null"),
        ("cloudtrail:LookupEvents", "api caller/* null"),
        ("dynamodb:Scan", "api offramp/* null"),
        ("cloudwatch:GetMetricData", "api asg/workers 24"),
    ];
    let case = async |(action, row): (&'static str, &str), fault| {
        let stack = account().await;
        stack.world().intercept(move |_, request| (request.action == action).then_some(fault));
        let printed = json(&stack, "--balancer api --stack offramp").await;
        assert_one_error(&printed, 1, action);
        assert_has(&printed.json()["failures"], action);
        assert_has(verdicts(&printed), &format!("{row} cannot_tell unreadable"));
    };
    futures::future::join_all(
        cases.iter().flat_map(|it| [Fault::Denied, Fault::Throttled].map(|fault| case(*it, fault))),
    )
    .await;
}

#[tokio::test]
async fn a_query_or_a_listing_that_fails_is_not_taken_for_nothing() {
    let stack = account().await;
    stack.world().metrics.failing_with = Some("InternalError");
    let printed = json(&stack, "--balancer web").await;
    assert_one_error(&printed, 1, "InternalError");
    assert_eq!(each(&printed.json()["results"], "errors_near"), [Value::Null, Value::Null]);
    stack.world().fail("DescribeLoadBalancers", "", Fault::Denied);
    let printed = stack.cli(ERRORS).await;
    assert_one_error(&printed, 1, "elasticloadbalancing:DescribeLoadBalancers");
    assert!(!printed.out.contains("has no"), "{printed:?}");
}

#[tokio::test]
async fn with_a_stack_it_shows_before_and_after_and_whether_clean_departures_still_have_errors() {
    let stack = Stack::of_binaries().await;
    let (weeks, offramp, all) = (stack.world().fortnight(2), stack.offramp("drain"), every(331, 60));
    let (before, after): (Vec<f64>, Vec<f64>) = all.iter().partition(|at| **at < 7.0 * 1440.0);
    for minute in &all {
        let at = weeks.time(*minute);
        let instance = stack.world().remember_scale_in("workers", None, at).parse().unwrap();
        let mut record = Record::new(Notice::new(instance, at, Cause::Manual { group: None }), None, at);
        record.steps.insert(Step::Completed, at);
        record.outcome = Some(Outcome::Clean);
        if after.contains(minute) {
            offramp.store().unwrap().records().save(&record, "test", 0, 1).await.unwrap();
        }
    }
    for (name, guilty, says) in
        [("fixed", &before, "Errors do not follow"), ("broken", &all, "Errors still follow")]
    {
        stack.world().add_balancer(name, Kind::Alb, 300);
        stack.world().set_errors(name, &weeks, errors_at(guilty));
        let printed = stack.cli(&format!("{ERRORS} --stack offramp --balancer {name}")).await;
        assert_has(&printed.out, "without Offramp, and");
        assert_has(&printed.out, &format!("{says} the departures that Offramp called clean"));
    }
    let expected = [
        format!("fixed asg/workers {} follows", before.len()),
        format!("fixed offramp/clean {} unrelated", after.len()),
    ];
    assert_eq!(verdicts(&json(&stack, "--stack offramp --balancer fixed").await), expected);
}

#[tokio::test]
async fn the_chart_fits_80_columns_and_names_from_outside_stay_text() {
    let stack = account().await;
    let at = stack.world().now - seconds(86_400);
    stack.world().remember_termination(&format!("\u{1b}[2J\u{202e}{}", "long".repeat(40)), at);
    stack.world().balancer("web").by_ip = true;
    let printed = stack.cli(ERRORS).await;
    for part in ["█", "^", "asg/workers", "a correlation", "preStop", "too few separate departures"] {
        assert_has(&printed.out, part);
    }
    assert!(printed.out.lines().all(|line| line.chars().count() <= 80), "{}", printed.out);
    assert!(!printed.out.contains(['\u{1b}', '\u{202e}']) && !printed.out.contains("lifecycle hook"));
    let shown = on_a_terminal(&stack, ERRORS, "").await.out;
    assert!(shown.contains("of 2 load balancers") && !shown.contains("\u{1b}[2J"), "{shown}");
}
