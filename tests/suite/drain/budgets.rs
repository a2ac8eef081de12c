//! Long grace periods, and overriding a PodDisruptionBudget.

use offramp_model::drain::Outcome;
use offramp_tests::{
    kubernetes::paused::{Budget, How, Pod},
    sim::{Fault, Hook, Kind},
    sleep,
};

use super::{drains_clean, is_forced, scene::*};
use crate::{assert_has, assert_within};

fn database() -> Pod {
    Pod { grace: 1800, stops_in: 20, ..Pod::new("postgres") }
}

#[tokio::test(start_paused = true)]
async fn a_pod_with_a_long_grace_is_untouched_until_its_budget_allows() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    cluster.add_pod(&node, database());
    cluster.state().budgets.push(Budget::until("postgres", 400.0));
    stack.world().scale_in(&node);
    let (_, record) = stack.departed(&node).await;
    let stop = stop_of(&cluster, "postgres");
    assert_within(stop.at, 400.0..430.0);
    assert_eq!((stop.how, record.outcome), (How::Evicted, Some(Outcome::Clean)));
}

#[tokio::test(start_paused = true)]
async fn a_budget_that_never_yields_holds_a_pod_with_a_long_grace_for_half_the_drain() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    cluster.add_pod(&node, database());
    cluster.state().budgets.push(Budget::over("postgres"));
    let (_, record) = is_forced(&stack, &node).await;
    let stop = stop_of(&cluster, "postgres");
    assert_within(stop.at, 900.0..905.0);
    assert_eq!((stop.how, stop.grace), (How::Overridden, 1800));
    assert_has(&record.blockers, "default/postgres-budget");
    assert_ended(&stack, &node, Outcome::Forced, "overridden");
}

#[tokio::test(start_paused = true)]
async fn a_long_grace_does_not_stop_a_pod_before_its_traffic_has_moved() {
    let (stack, cluster, node, other) = two_kubernetes_nodes();
    cluster.add_pod(&node, database());
    cluster.state().add_service("postgres", 30_432);
    stack.world().add_balancer("sql", Kind::Alb, 300).register(&node, 30_432).register(&other, 30_432);
    drains_clean(&stack, &node).await;
    assert_eq!(stop_of(&cluster, "postgres").in_traffic, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn the_record_names_a_pod_that_needs_more_time_and_the_setting_that_gives_it() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    cluster.add_pod(&node, database());
    cluster.add_pod(&node, Pod::new("modest"));
    let (_, record) = drains_clean(&stack, &node).await;
    assert_has(&record.warnings, "default/postgres");
    assert_names_the_deadline_setting(&remarks(&record));
    assert!(!remarks(&record).contains("modest"));
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_is_still_stopping_at_the_deadline_makes_the_drain_forced() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    stack.set("MAX_DRAIN_SECONDS", 100);
    cluster.add_pod(&node, Pod::slow("batch", 600));
    let (release, record) = is_forced(&stack, &node).await;
    assert_within(release.seconds, 100.0..102.0);
    assert_has(&record.blockers, "default/batch");
    assert_ended(&stack, &node, Outcome::Forced, "deadline");
}

#[tokio::test(start_paused = true)]
async fn a_spot_warning_leaves_a_budget_half_of_its_two_minutes() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    cluster.add_pod(&node, database());
    cluster.state().budgets.push(Budget::over("postgres"));
    stack.world().warn_of_spot_interruption(&node);
    sleep(130.0).await;
    assert_within(stop_of(&cluster, "postgres").at, 60.0..63.0);
    assert_eq!(only_record(&stack, &node).await.outcome, Some(Outcome::Interrupted));
}

#[tokio::test(start_paused = true)]
async fn each_pod_is_overridden_at_its_own_time() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    stack.set("MAX_DRAIN_SECONDS", 600);
    let cases = [("brief", 10, 560.0), ("long", 200, 370.0), ("endless", 86_400, 300.0)];
    for (name, grace, _) in cases {
        cluster.add_pod(&node, Pod { grace, ..Pod::new(name) });
        cluster.state().budgets.push(Budget::over(name));
    }
    is_forced(&stack, &node).await;
    for (name, _, time) in cases {
        assert_within(stop_of(&cluster, name).at, time - 2.0..time + 6.0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_is_left_alone_once_its_instance_is_released() {
    for before_its_time in [3.0, 20.0] {
        let (stack, cluster, node, _) = two_kubernetes_nodes();
        stack.set("MAX_DRAIN_SECONDS", 280);
        stack
            .world()
            .workers()
            .hooks
            .values_mut()
            .for_each(|it| *it = Hook { heartbeat_seconds: 7200, ..*it });
        cluster.add_pod(&node, Pod::new("postgres"));
        cluster.state().budgets.push(Budget::over("postgres"));
        stack.world().scale_in(&node);
        sleep(280.0 - 30.0 - 28.0 - before_its_time).await;
        stack.world().complete_by_hand(&node);
        stack.departed(&node).await;
        assert_eq!(cluster.pod("postgres").stop, None);
        assert_eq!(only_record(&stack, &node).await.outcome, Some(Outcome::Gone));
    }
}

#[tokio::test(start_paused = true)]
async fn an_override_is_remembered_across_a_crash_right_after_its_delete() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    stack.set("MAX_DRAIN_SECONDS", 400);
    cluster.add_pod(&node, Pod { grace: 180, ..Pod::new("postgres") });
    cluster.state().budgets.push(Budget::over("postgres"));
    let victim = stack.clone();
    cluster.state().intercept(move |_, request| {
        // The kill lands once the request has had its effect.
        request.deletes_a_pod().then(|| victim.kill_all()).map(|()| Fault::HangAfter)
    });
    let (_, record) = is_forced(&stack, &node).await;
    assert_eq!(stop_of(&cluster, "postgres").how, How::Overridden);
    assert_has(&record.blockers, "default/postgres");
    assert_ended(&stack, &node, Outcome::Forced, "overridden");
}

#[tokio::test(start_paused = true)]
async fn an_override_whose_answer_is_lost_is_not_clean() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    stack.set("MAX_DRAIN_SECONDS", 400);
    cluster.add_pod(&node, Pod::new("postgres"));
    cluster.state().budgets.push(Budget::over("postgres"));
    cluster.state().intercept(|_, request| request.deletes_a_pod().then_some(Fault::ServerErrorAfter));
    assert_has(is_forced(&stack, &node).await.1.blockers, "default/postgres");
}

#[tokio::test(start_paused = true)]
async fn a_pod_under_two_budgets_is_deleted_at_its_time_and_both_are_named() {
    let (stack, cluster, node, _) = two_kubernetes_nodes();
    stack.set("MAX_DRAIN_SECONDS", 300);
    cluster.add_pod(&node, Pod::new("postgres"));
    let budgets =
        ["first", "second"].map(|name| Budget { name: name.into(), ..Budget::until("postgres", 0.0) });
    cluster.state().budgets.extend(budgets);
    let (_, record) = is_forced(&stack, &node).await;
    assert_within(stop_of(&cluster, "postgres").at, 238.0..246.0);
    ["default/first", "default/second"].iter().for_each(|name| assert_has(&record.blockers, name));
}
