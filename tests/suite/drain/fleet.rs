//! `offramp drain` at a pace.

use offramp_drain::by_hand;
use offramp_engine::fleet::Absence;
use offramp_model::drain::{Outcome, Reason, Step};
use offramp_tests::{
    kubernetes::paused::{Budget, Pod},
    pool::{Pool, Run},
    sim::{Fault, Kind},
    sleep,
};

use crate::{assert_has, assert_within};

/// Nine of the ten targets of `web-0`, whose delay is 60 s.
fn nine_of_ten() -> Pool {
    Pool::new(9, 1, 1, 60)
}

/// How many ended clean, and how many were not touched.
fn tally(Run { drained, .. }: &Run) -> (usize, usize) {
    (
        drained.records.values().filter(|it| it.outcome == Some(Outcome::Clean)).count(),
        drained.untouched.len(),
    )
}

#[tokio::test(start_paused = true)]
async fn two_go_at_a_time_and_the_next_starts_as_soon_as_one_ends() {
    let pool = nine_of_ten();
    pool.cluster.add_pod(&pool.nodes[0], Pod::slow("batch", 600));
    let run = pool.drain("2", "", None).await;
    assert_eq!(
        (tally(&run), run.most_under_way, pool.healthy(), pool.stopped_in_traffic()),
        ((9, 0), 2, 1, 0)
    );
    // The slow one holds one place, and the others follow each other through the second.
    let records = Vec::from_iter(run.drained.records.values());
    for pair in records[1..8].windows(2) {
        let gap = pair[1].noticed().duration_since(pair[0].at(Step::Completed).unwrap());
        assert_within(gap.as_secs_f64(), 0.0..1.0);
    }
}

#[tokio::test(start_paused = true)]
async fn half_of_the_targets_stay_healthy_however_often_it_is_run() {
    let mut pool = nine_of_ten();
    for _ in 0..2 {
        let run = pool.drain("", "50%", None).await;
        assert_eq!((tally(&run), pool.healthy()), ((5, 4), 5));
        assert_has(&run.drained.untouched, "web-0 would be left with 4 of the 5");
        assert!(run.seconds >= 300.0, "they did not wait for a replacement");
    }
    // Nor if the drained nodes are named no more, or have been terminated since.
    let (first, drained) = (pool.nodes[0].clone(), Vec::from_iter(pool.nodes.drain(1..5)));
    pool.stack.world().set_state(&first, "terminated");
    assert_eq!((tally(&pool.drain("", "50%", None).await), pool.healthy()), ((0, 4), 5));
    assert!(drained.iter().all(|it| pool.stack.stored_record(it)["id"] == "00000001"));
    assert!(pool.nodes[1..].iter().all(|it| pool.stack.stored_record(it).is_null()));
}

#[tokio::test(start_paused = true)]
async fn a_node_that_waits_for_a_healthy_target_goes_when_one_appears() {
    let pool = Pool::new(2, 1, 1, 60);
    let replace = async {
        sleep(250.0).await;
        let mut world = pool.stack.world();
        let new = world.launch();
        world.balancer("web-0").register(&new, 30_000);
    };
    let (run, ()) = tokio::join!(pool.drain("", "2", None), replace);
    assert_eq!((tally(&run), pool.healthy()), ((2, 0), 2));
    assert_within(pool.stack.seconds(run.drained.records.values().last().unwrap().noticed()), 250.0..257.0);
}

#[tokio::test(start_paused = true)]
async fn a_target_that_fails_or_that_another_is_draining_is_not_counted_on() {
    for by_another in [false, true] {
        let mut pool = Pool::new(3, 1, 1, 60);
        let other = pool.nodes.pop().unwrap();
        let meanwhile = async {
            sleep(30.0).await;
            if by_another {
                // It stays healthy, and only the table tells that it is leaving.
                pool.stack.world().fail("DeregisterTargets", &other, Fault::Throttled);
                pool.stack.drain_by_hand(&other);
            } else {
                pool.stack.world().balancer("web-0").of(&other).for_each(|it| it.healthy = false);
            }
        };
        let (run, ()) = tokio::join!(pool.drain("1", "2", None), meanwhile);
        assert_eq!(tally(&run), (1, 1), "{by_another}");
    }
}

#[tokio::test(start_paused = true)]
async fn pods_that_are_ip_targets_count_for_their_node() {
    let pool = Pool::new(2, 3, 1, 5);
    pool.stack.world().add_balancer("api", Kind::Alb, 5).register("10.0.200.1", 8080);
    for name in ["api-a", "api-b"] {
        let address = pool.cluster.add_pod(&pool.nodes[0], Pod::new(name));
        pool.stack.world().balancer("api").register(&address, 8080);
    }
    let run = pool.drain("", "2", None).await;
    assert_eq!(tally(&run), (1, 1));
    assert_has(&run.drained.untouched[&pool.nodes[0].parse().unwrap()].blockers, "api would be left with 1");
}

#[tokio::test(start_paused = true)]
async fn no_node_begins_while_the_targets_cannot_be_counted() {
    let pool = Pool::new(2, 8, 1, 60);
    let fail = async {
        sleep(80.0).await;
        pool.stack.world().fail("DescribeTargetHealth", "", Fault::Denied);
    };
    let (run, ()) = tokio::join!(pool.drain("1", "1", None), fail);
    assert_eq!((tally(&run), pool.healthy()), ((1, 1), 9));
    assert_has(&run.drained.untouched, "could not be counted");
}

#[tokio::test(start_paused = true)]
async fn after_ctrl_c_the_same_command_goes_on_from_where_it_was_and_all_can_be_restored() {
    let pool = nine_of_ten();
    let stopped = pool.drain("25%", "", Some(130.0)).await;
    let cancelled = stopped.drained.records.values().filter(|it| it.reason == Some(Reason::Cancelled));
    assert_eq!((tally(&stopped), cancelled.count(), pool.healthy()), ((2, 5), 2, 6));

    let resumed = pool.drain("25%", "", None).await;
    assert_eq!((tally(&resumed), resumed.most_under_way, pool.stopped_in_traffic()), ((9, 0), 2, 0));
    // No node is drained twice, and no delay begins again.
    assert_eq!(pool.stack.records(&pool.nodes[0]).await.len(), 1);
    assert!(pool.nodes.iter().all(|it| pool.stack.world().balancer("web-0").removals(it) == 1));
    assert_within(stopped.seconds + resumed.seconds, 450.0..500.0);

    for node in &pool.nodes {
        by_hand::restore(&pool.stack.offramp("operator"), &node.parse().unwrap()).await.unwrap();
    }
    assert_eq!(pool.healthy(), 10);
}

#[tokio::test(start_paused = true)]
async fn a_node_that_has_come_back_without_a_restore_is_drained_again() {
    let pool = Pool::new(2, 1, 1, 5);
    pool.drain("1", "", None).await;
    pool.stack.world().balancer("web-0").register(&pool.nodes[0], 30_000);
    pool.cluster.add_pod(&pool.nodes[1], Pod::new("late"));
    assert_eq!((tally(&pool.drain("1", "", None).await), pool.healthy()), ((2, 0), 1));
    assert!(!pool.cluster.pod("late").is_live());
}

#[tokio::test(start_paused = true)]
async fn a_node_that_goes_by_itself_or_cannot_finish_stops_no_other() {
    let pool = Pool::new(4, 1, 1, 5);
    pool.stack.set("MAX_DRAIN_SECONDS", 100);
    pool.cluster.add_pod(&pool.nodes[0], Pod::new("postgres"));
    pool.cluster.state().budgets.push(Budget::over("postgres"));
    let terminate = async {
        sleep(20.0).await;
        pool.stack.world().terminate(&pool.nodes[1]);
    };
    let (run, ()) = tokio::join!(pool.drain("1", "", None), terminate);
    assert_eq!((tally(&run), run.drained.records.len()), ((2, 0), 3));
    assert_eq!(run.drained.absent, [(pool.nodes[1].parse().unwrap(), Absence::Terminated)]);
}
