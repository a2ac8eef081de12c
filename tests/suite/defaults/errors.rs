//! `offramp errors` clears no source that it could not have convicted.

use offramp_tests::{
    history::Fortnight,
    sim::{Fault, Kind, VPC},
    stack::{Printed, Stack},
};

use super::assert_says;

const MINUTES: usize = 14 * 1440;

fn departures() -> impl Iterator<Item = usize> {
    (1..=24).map(|index| index * 797)
}

/// Scale-ins, and errors in `web` this many minutes before each. With `None` it has no errors.
async fn account(errors_before: Option<usize>) -> (Stack, Fortnight) {
    let stack = Stack::of_binaries().await;
    stack.world().add_balancer("web", Kind::Alb, 300);
    let (weeks, mut errors) = (stack.world().fortnight(1), vec![0; MINUTES]);
    for minute in departures() {
        stack.world().remember_scale_in("workers", None, weeks.time(minute as f64));
        if let Some(before) = errors_before {
            errors[minute - before] = 20;
        }
    }
    stack.world().set_errors("web", &weeks, errors);
    (stack, weeks)
}

async fn errors(stack: &Stack) -> Printed {
    stack.cli(&format!("errors --vpc {VPC} --json --api-share-percent 100")).await
}

#[tokio::test]
async fn errors_follow_a_drain_that_ends_minutes_before_the_termination() {
    for minutes in [2, 5] {
        let (stack, _) = account(Some(minutes)).await;
        let result = errors(&stack).await.json()["results"][0].take();
        assert!(result["verdict"] == "follows" && result["errors_near"] == 480, "{minutes}: {result}");
    }
}

#[tokio::test]
async fn it_cannot_tell_if_no_instance_left_while_there_was_traffic() {
    let (stack, weeks) = account(None).await;
    let mut traffic = vec![6000; MINUTES];
    for minute in departures() {
        traffic[minute - 30..minute + 30].fill(0);
    }
    stack.world().set_metric("web", "RequestCount", weeks.start(), traffic);
    assert_says(&errors(&stack).await, 0, &["cannot_tell", "no_traffic"]);
}

#[tokio::test]
async fn it_cannot_tell_if_one_page_of_a_query_failed() {
    let (stack, _) = account(Some(0)).await;
    stack.world().metrics.points_a_page = Some(24);
    stack.world().metrics.first_page_failing_with = Some("InternalError");
    assert_says(&errors(&stack).await, 1, &["cannot_tell", "InternalError"]);
}

#[tokio::test]
async fn it_waits_while_a_service_throttles_for_ten_seconds() {
    let throttled = async |operation: &'static str| {
        let (stack, _) = account(None).await;
        let mut first = None;
        stack.world().intercept(move |world, request| {
            let is_early = request.operation == operation
                && world.now.duration_since(*first.get_or_insert(world.now)).as_secs() < 10;
            is_early.then_some(Fault::Throttled)
        });
        assert_says(&errors(&stack).await, 0, &["unrelated"]);
    };
    futures::future::join_all(["LookupEvents", "GetMetricData", "DescribeScalingActivities"].map(throttled))
        .await;
}

#[tokio::test]
async fn a_time_that_could_be_misread_is_refused() {
    let stack = Stack::of_binaries().await;
    for time in ["20261226", "1798279200", "2026-12-01T14:00[Europe/Berlin]", "14:00[Europe/Berlin]"] {
        for command in ["status --since", "errors --until"] {
            let printed = stack.cli(&format!("{command} {time} --stack offramp --vpc {VPC}")).await;
            assert_says(&printed, 2, &["2026-12-01T14:00Z"]);
        }
    }
}
