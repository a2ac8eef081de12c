//! Many nodes and many groups. All times are the paused clock's; `make bench` has the larger cases.

use offramp_model::drain::{Outcome, Step};
use offramp_tests::{
    load::{Cluster, Load},
    sim::Kind,
    sleep,
};

use super::two_nodes;
use crate::{assert_has, assert_within};

async fn fifty_leave_clean_and_starve_nobody(cluster: Cluster, gap: f64, most_calls: usize) {
    let measured = Load { cluster, ..Load::new(50, 300, gap) }.set_up().with_offramp().await;
    assert_eq!((measured.clean, measured.lost), (50, 0), "{measured:?}");
    assert!(
        measured.seconds < 540.0
            && measured.elb_calls <= most_calls
            && measured.rival_throttled_percent < 1.0,
        "{measured:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn fifty_nodes_leave_three_hundred_groups_at_once() {
    fifty_leave_clean_and_starve_nobody(Cluster::None, 0.0, 1600).await;
}

#[tokio::test(start_paused = true)]
async fn fifty_nodes_leave_three_hundred_groups_over_a_minute() {
    fifty_leave_clean_and_starve_nobody(Cluster::None, 1.2, 2000).await;
    fifty_leave_clean_and_starve_nobody(Cluster::Nodes, 1.2, 2000).await;
}

#[tokio::test(start_paused = true)]
async fn a_steady_stream_of_nodes_starves_none_of_them_even_as_one_invocation_hands_over_to_the_next() {
    for cluster in [Cluster::Nodes, Cluster::WithController] {
        let run = Load { cluster, ..Load::new(40, 300, 30.0) }.set_up();
        // At its usual pace it leaves none of the account's limit, which is the next test.
        run.cluster.as_ref().unwrap().controller().groups_a_second = 2.0;
        let measured = run.with_offramp().await;
        assert!(measured.clean == 40 && measured.seconds < 540.0, "{cluster:?}: {measured:?}");
    }
}

/// Drain falls behind here, and some departures are not `clean`. The bounds keep that from getting worse.
#[tokio::test(start_paused = true)]
async fn a_stream_of_nodes_leaves_in_time_while_the_controller_uses_up_the_accounts_limit() {
    fastrand::seed(0);
    let load = Load { cluster: Cluster::WithController, ..Load::new(40, 300, 30.0) };
    let measured = load.set_up().with_offramp().await;
    assert_eq!((measured.forced, measured.lost), (0, 0), "{measured:?}");
    assert!(measured.clean >= 28 && measured.seconds < 1250.0, "{measured:?}");
}

#[tokio::test(start_paused = true)]
async fn the_heartbeats_of_hundreds_of_hooks_leave_room_to_learn_how_few_are_needed() {
    let run = Load::new(500, 1, 0.0).set_up();
    let measured = run.with_offramp().await;
    assert_eq!((measured.clean, measured.lost), (500, 0), "{measured:?}");
    let heartbeats = run.stack.world().count("Heartbeat");
    assert!(heartbeats <= 500 * 8, "{heartbeats} heartbeats in {} s", measured.seconds);
}

#[tokio::test(start_paused = true)]
async fn a_spot_warning_goes_first_and_is_interrupted_when_two_minutes_are_too_few() {
    let run = Load::new(50, 300, 0.0).set_up();
    let (stack, spot) = (run.stack.clone(), run.stack.world().launch());
    stack.world().balancers.values_mut().step_by(30).for_each(|group| _ = group.register(&spot, 80));
    let warn = async {
        sleep(20.0).await;
        stack.world().warn_of_spot_interruption(&spot);
        // Reading 300 groups takes 40 s with what the rival leaves of the whole limit, and 100 s in our turn.
        sleep(60.0).await;
        assert_eq!(stack.world().balancers.values_mut().map(|group| group.removals(&spot)).sum::<u8>(), 10);
    };
    let (measured, ()) = tokio::join!(run.with_offramp(), warn);
    assert_eq!(measured.clean, 50);
    let record = stack.records(&spot).await.remove(0);
    assert_eq!(record.outcome, Some(Outcome::Interrupted));
    assert_within(
        record.at(Step::Completed).unwrap().duration_since(record.noticed()).as_secs_f64(),
        118.0..122.0,
    );
    assert_has(record.blockers, "it is leaving");
}

#[tokio::test(start_paused = true)]
async fn a_spot_warning_shortens_a_hooks_deadline_and_a_last_target_serves_until_only_the_lag_fits() {
    let (stack, node, _) = two_nodes();
    stack.world().add_balancer("web", Kind::Alb, 300).with(&[&node]);
    stack.world().scale_in(&node);
    sleep(50.0).await;
    assert_eq!(stack.world().count("Deregister"), 0);
    stack.world().warn_of_spot_interruption(&node);
    sleep(80.0).await;
    assert_eq!(stack.world().count("Deregister"), 0);
    sleep(15.0).await;
    assert_eq!(stack.world().count("Deregister"), 1);
    let (release, record) = stack.departed(&node).await;
    assert_eq!(record.outcome, Some(Outcome::Interrupted));
    assert_within(release.seconds, 169.0..172.0);
}
