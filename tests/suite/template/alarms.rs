//! The alarms, on a model of CloudWatch's evaluation: each minute, over the periods that end then.

use std::collections::{BTreeMap, BTreeSet};

use offramp_tests::{
    process::repository,
    sim::STACK,
    stack::scheduled,
    template::{FUNCTIONS, timeout_seconds},
};
use serde_json::{Value, json};

use super::{deployed::Deployed, gate::GATE_ON};
use crate::stack_with_cluster;

const ALARM: &str = "AWS::CloudWatch::Alarm";
const MINUTE: u32 = 60;
const HOUR: u32 = 60 * MINUTE;
/// How long a metric takes to reach CloudWatch.
const DELAY: u32 = MINUTE;
/// How long after the stack a first install may apply the RBAC.
const RBAC_WITHIN: u32 = 10 * MINUTE;

/// The metrics of one scheduled run, Lambda's `Errors` among them.
#[derive(Clone)]
struct Run {
    seconds: u32,
    metrics: BTreeMap<String, f64>,
}

impl Run {
    fn new(seconds: u32, failed: bool) -> Self {
        Self {
            seconds,
            metrics: [("ScheduledRuns".into(), 1.0), ("Errors".into(), f64::from(failed))].into(),
        }
    }
}

struct Point {
    function: String,
    metric: String,
    dated: u32,
    known: u32,
    value: f64,
}

/// Which alarms are on in each minute of a stack's first six hours, given the run that starts at each time.
fn history(run: impl Fn(&str, u32) -> Option<Run>) -> Vec<BTreeSet<String>> {
    let (stack, end) = (Deployed::with(&[]), 6 * HOUR);
    let mut points = Vec::new();
    for schedule in stack.schedules() {
        for dated in (0..end).step_by(schedule.every_seconds as usize) {
            let Some(Run { seconds, metrics }) = run(schedule.function, dated) else { continue };
            points.extend(metrics.into_iter().map(|(metric, value)| Point {
                function: format!("{STACK}-{}", schedule.function),
                dated,
                // Lambda counts an error when the run ends, and a function writes its own metrics as it goes.
                known: dated + DELAY + if metric == "Errors" { seconds } else { 0 },
                metric,
                value,
            }));
        }
    }
    let mut history = vec![BTreeSet::new(); (end / MINUTE) as usize];
    for alarm in stack.of_type(ALARM) {
        let metric = alarm.pointer("/Metrics/0/MetricStat/Metric").unwrap_or(alarm);
        let watched = |it: &&Point| {
            metric["MetricName"] == it.metric && metric["Dimensions"][0]["Value"] == it.function
        };
        let (points, mut on) = (Vec::from_iter(points.iter().filter(watched)), false);
        for (now, names) in (0..).step_by(MINUTE as usize).zip(&mut history) {
            on = evaluate(alarm, &points, now).unwrap_or(on);
            names.extend(on.then(|| name(alarm).to_owned()));
        }
    }
    history
}

/// Whether the alarm is on, or `None` if it keeps its state.
fn evaluate(alarm: &Value, points: &[&Point], now: u32) -> Option<bool> {
    let number = |value: &Value| value.as_u64().unwrap() as u32;
    let period = number(alarm.pointer("/Metrics/0/MetricStat/Period").unwrap_or(&alarm["Period"]));
    let periods = number(&alarm["EvaluationPeriods"]);
    // Every threshold is 1 and every value is whole, so a sum and a maximum come to the same.
    let sum = |age: u32| {
        let within = points.iter().filter(|it| it.known <= now && (now - it.dated) / period == age);
        within.map(|it| it.value).reduce(|sum, value| sum + value)
    };
    let mut series = Vec::from_iter((0..periods).rev().map(sum));
    if let Some(expression) = alarm.pointer("/Metrics/1/Expression") {
        assert_eq!(expression, "IF(FILL(runs, REPEAT) > 0, FILL(runs, 0))", "no other is modelled");
        series.iter_mut().skip_while(|it| it.is_none()).for_each(|it| _ = it.get_or_insert(0.0));
    }
    if alarm["TreatMissingData"] == "ignore" && series.iter().all(Option::is_none) {
        return None;
    }
    let threshold = alarm["Threshold"].as_f64().unwrap();
    let breaches = |value: &&Option<f64>| match (value, alarm["ComparisonOperator"].as_str().unwrap()) {
        (None, _) => alarm["TreatMissingData"] == "breaching",
        (Some(value), "LessThanThreshold") => *value < threshold,
        (Some(value), "GreaterThanOrEqualToThreshold") => *value >= threshold,
        (_, other) => panic!("{other} is not modelled"),
    };
    Some(
        series.iter().filter(breaches).count() as u32
            >= alarm.get("DatapointsToAlarm").map_or(periods, number),
    )
}

fn name(alarm: &Value) -> &str {
    alarm["AlarmName"].as_str().unwrap().strip_prefix(&format!("{STACK}-")).unwrap()
}

fn ever_on(history: &[BTreeSet<String>]) -> Vec<&str> {
    BTreeSet::from_iter(history.iter().flatten().map(String::as_str)).into_iter().collect()
}

fn at(history: &[BTreeSet<String>], time: u32) -> Vec<&str> {
    history[(time / MINUTE) as usize].iter().map(String::as_str).collect()
}

#[test]
fn one_failure_at_the_end_of_an_invocation_of_drain_or_sweep_alarms() {
    for late in ["drain", "sweep"] {
        let history = history(|function, start| {
            let fails = function == late && start == HOUR;
            Some(Run::new(if fails { timeout_seconds(late) } else { 1 }, fails))
        });
        assert_eq!(ever_on(&history), [format!("{late}-errors")]);
        assert_eq!(at(&history, 2 * HOUR), [""; 0]);
    }
}

#[test]
fn a_function_that_keeps_running_into_its_timeout_stays_in_alarm() {
    for late in FUNCTIONS {
        let history = history(|function, start| {
            let fails = function == late && start >= HOUR;
            Some(Run::new(if fails { timeout_seconds(late) } else { 1 }, fails))
        });
        for time in (HOUR + 30 * MINUTE..3 * HOUR).step_by(MINUTE as usize) {
            assert_eq!(at(&history, time), [format!("{late}-errors")]);
        }
    }
}

#[test]
fn a_schedule_that_stops_alarms_until_it_runs_again() {
    for stopped in FUNCTIONS {
        let pause = HOUR..5 * HOUR;
        let history = history(|function, start| {
            (function != stopped || !pause.contains(&start)).then(|| Run::new(1, false))
        });
        for time in (2 * HOUR..pause.end).step_by(MINUTE as usize) {
            assert_eq!(at(&history, time), [format!("{stopped}-stopped")]);
        }
        assert_eq!(at(&history, pause.end + 30 * MINUTE), [""; 0]);
    }
}

#[test]
fn a_risk_alarms_at_once_and_lost_protection_or_a_kept_leak_only_if_it_lasts() {
    for (function, metric, every, brief, alarm) in [
        ("drain", "DrainsAtRisk", MINUTE, true, "traffic-at-risk"),
        ("drain", "UnprotectedNodes", 5 * MINUTE, false, "unprotected"),
        ("sweep", "LeakedEnisKept", 5 * MINUTE, false, "leaked-enis"),
    ] {
        let raised_for = |minutes: u32| {
            history(|own, start| {
                let mut run = Run::new(1, false);
                if own == function && start.is_multiple_of(every) {
                    run.metrics
                        .insert(metric.into(), (HOUR..HOUR + minutes * MINUTE).contains(&start).into());
                }
                Some(run)
            })
        };
        assert_eq!(ever_on(&raised_for(1)).contains(&alarm), brief, "{alarm}");
        let lasting = raised_for(60);
        assert_eq!((at(&lasting, HOUR + 35 * MINUTE), at(&lasting, 3 * HOUR)), (vec![alarm], vec![]));
    }
}

#[tokio::test]
async fn the_bill_counts_every_alarm_and_every_metric_of_an_idle_stack() {
    let (stack, cluster) = stack_with_cluster().await;
    cluster.set_cni(&[]).await;
    let mut metrics = 0;
    for function in FUNCTIONS {
        let earlier = stack.log().len();
        stack.invoke(function, scheduled()).await.unwrap();
        let log = stack.log().split_off(earlier);
        let declared =
            log.iter().filter_map(|line| line["_aws"]["CloudWatchMetrics"][0]["Metrics"].as_array());
        metrics += BTreeSet::from_iter(declared.flatten().map(|metric| metric["Name"].to_string())).len();
    }
    let [alarms, with_gate] = [&[][..], &GATE_ON].map(|given| Deployed::with(given).of_type(ALARM).count());
    let page = std::fs::read_to_string(repository().join("docs/performance.md")).unwrap();
    for cell in [format!("| {metrics} idle,"), format!("| {alarms}, or {with_gate} with the gate |")] {
        assert!(page.contains(&cell), "{cell}");
    }
}

#[test]
fn a_new_stack_is_quiet_until_its_first_runs() {
    assert_eq!(ever_on(&history(|_, start| (start > 0).then(|| Run::new(1, false)))), [""; 0]);
}

#[tokio::test]
async fn a_first_install_is_quiet_before_its_rbac_unless_that_never_comes() {
    let (stack, cluster) = stack_with_cluster().await;
    cluster.send("DELETE", "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", Value::Null).await;
    let mut denied = BTreeMap::new();
    for function in FUNCTIONS {
        let earlier = stack.log().len();
        let mut run = Run::new(1, stack.invoke(function, scheduled()).await.is_err());
        for line in stack.log().iter().skip(earlier).filter(|line| line.get("_aws").is_some()) {
            let values = line.as_object().unwrap().iter();
            run.metrics.extend(values.filter_map(|(name, value)| Some((name.clone(), value.as_f64()?))));
        }
        denied.insert(function, run);
    }
    let with_rbac_at = |time: u32| {
        history(|function, start| {
            Some(if start <= time { denied[function].clone() } else { Run::new(1, false) })
        })
    };
    assert_eq!(ever_on(&with_rbac_at(RBAC_WITHIN)), [""; 0]);
    assert_eq!(
        at(&with_rbac_at(u32::MAX), 20 * MINUTE),
        ["audit-errors", "cluster-unreachable", "reap-errors"]
    );
}

#[test]
fn every_alarm_tells_the_chosen_topic_and_says_when_it_clears_only_if_asked() {
    let own = "arn:aws:sns:us-east-1:111122223333:pager";
    for (parameters, topic, on_ok) in [
        (&[][..], "Alarms", false),
        (&[("NotifyOnOk", "true")], "Alarms", true),
        (&[("AlarmTopicArn", own), ("NotifyOnOk", "true")], own, true),
    ] {
        let stack = Deployed::with(&[parameters, &GATE_ON].concat());
        assert_eq!(stack.outputs["AlarmTopic"], topic);
        assert_eq!(stack.resources.contains_key("Alarms"), topic != own);
        for alarm in stack.of_type(ALARM) {
            assert_eq!(alarm["AlarmActions"], json!([topic]), "{}", name(alarm));
            assert_eq!(alarm["OKActions"], json!(on_ok.then_some([topic])), "{}", name(alarm));
        }
    }
}

#[test]
fn the_runbook_gives_each_alarm_a_command_to_run() {
    let runbook = std::fs::read_to_string(repository().join("docs/runbook.md")).unwrap();
    for alarm in Deployed::with(&GATE_ON).of_type(ALARM).map(name) {
        let is_for_it = |entry: &&str| entry.lines().next().unwrap().contains(&format!("`{alarm}`"));
        assert!(
            runbook.split("\n##").find(is_for_it).is_some_and(|entry| entry.contains("```sh")),
            "{alarm}"
        );
    }
}

#[test]
fn the_alarm_on_forced_drains_names_every_reason_that_raises_it() {
    use offramp_model::drain::{Outcome, Reason};
    // The error for an unknown reason lists them all.
    let all = serde_json::from_value::<Reason>(json!("?")).unwrap_err().to_string();
    let is_forced = |name: &&str| {
        serde_json::from_value(json!(name)).is_ok_and(|it: Reason| it.outcome() == Outcome::Forced)
    };
    let text = Deployed::with(&[]).properties("ForcedDrainAlarm")["AlarmDescription"].to_string();
    let unnamed = all.split('`').filter(is_forced).filter(|name| !text.contains(&format!("({name})")));
    // Only a drain by hand ends so, and the command writes no metric.
    assert_eq!(Vec::from_iter(unnamed), ["unfinished", "kept_last_target"]);
}
