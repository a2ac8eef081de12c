//! Each way in which a released pod is put back.

use offramp_model::surge::Surged;
use offramp_tests::{gate::Party, kubernetes::paused::How, sleep, storms::Route};

use super::{OLD, STARTS_IN, Scene, surged};
use crate::{assert_has, assert_within};

impl Scene {
    /// Gives the seconds until the old pod is its ReplicaSet's again, or has been told to stop.
    async fn undone(&self, most: f64) -> f64 {
        self.until("the surge is undone", most, || !self.live_pods().iter().any(|pod| pod.released)).await
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_quota_has_the_pod_put_back_at_once_and_it_is_not_tried_again() {
    let scene = Scene::new(Route::Cluster);
    scene.change_deployment(|deployment| deployment.quota = Some(1));
    let record = scene.scale_in().await;
    assert_eq!((surged(&record), scene.patches()), (vec![Surged::Undone], 2));
    assert_has(&record.warnings, "exceeded quota");
    let state = scene.cluster.state();
    assert_within(state.requests.iter().rfind(|request| request.patches_a_pod()).unwrap().at, 2.0..12.0);
}

#[tokio::test(start_paused = true)]
async fn the_pod_is_put_back_when_time_runs_out_with_no_replacement() {
    let scene = Scene::new(Route::Ip);
    scene.cluster.state().makes_no_pods = true;
    let record = scene.scale_in().await;
    let pod = scene.cluster.pod(OLD);
    assert_eq!((surged(&record), pod.released), (vec![Surged::Undone], false));
    assert_within(pod.stop.unwrap().at, 300.0..320.0);
}

#[tokio::test(start_paused = true)]
async fn an_uncordon_has_the_pod_put_back_and_the_starting_one_deleted() {
    let scene = Scene::with(Route::Ip, |set| set.starts_in = 200.0);
    scene.hold().await;
    scene.drainer(Party::Kubectl).take_sign_back().await;
    scene.undone(70.0).await;
    assert_eq!((scene.rest().await, scene.live_pods().remove(0).name.as_str()), (0.0, OLD));
    assert_eq!(scene.events(), ["SurgeStarted", "SurgeUndone"]);
}

#[tokio::test(start_paused = true)]
async fn a_pod_whose_replacement_is_ready_is_put_back_only_once_that_serves() {
    let scene = Scene::with(Route::Ip, |set| set.starts_in = 5.0);
    scene.stack.world().balancer("web").warm_up = 200;
    sleep(210.0).await;
    scene.hold().await;
    sleep(20.0).await;
    scene.drainer(Party::Kubectl).take_sign_back().await;
    assert_within(scene.undone(300.0).await, 180.0..250.0);
    assert_eq!((scene.rest().await, scene.live_pods().len()), (0.0, 1));
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_nobody_evicts_is_put_back_two_minutes_after_the_hold() {
    let scene = Scene::new(Route::Ip);
    scene.hold().await;
    assert_within(scene.undone(400.0).await, STARTS_IN + 10.0 + 120.0..STARTS_IN + 20.0 + 185.0);
    assert_eq!((scene.rest().await, scene.live_pods().len()), (0.0, 1));
}

#[tokio::test(start_paused = true)]
async fn restore_puts_the_pod_back_before_it_returns() {
    let scene = Scene::with(Route::Local, |set| set.starts_in = 200.0);
    sleep(2.0).await;
    let drain = scene.stack.drain_by_hand(&scene.nodes[0]);
    // The minute's run leaves a running command's pod alone.
    sleep(160.0).await;
    assert!(scene.cluster.pod(OLD).released);
    let restored =
        offramp_drain::by_hand::restore(&scene.stack.offramp("operator"), &scene.nodes[0].parse().unwrap())
            .await;
    assert_eq!((restored.unwrap().failures, scene.cluster.pod(OLD).released), (Vec::new(), false));
    drain.await.unwrap().unwrap();
    assert_eq!(scene.rest().await, 0.0);
}

#[tokio::test(start_paused = true)]
async fn the_pod_of_a_command_that_was_killed_is_put_back_even_if_its_namespace_no_longer_asks() {
    let scene = Scene::new(Route::Cluster);
    let drain = scene.stack.drain_by_hand(&scene.nodes[0]);
    scene.until("the pod is released", 30.0, || scene.cluster.pod(OLD).released).await;
    drain.abort();
    scene.cluster.state().asks_for_surges = false;
    assert_within(scene.undone(200.0).await, 115.0..185.0);
    scene.rest().await;
    assert_eq!(scene.live_pods().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn another_invocation_carries_the_surge_on() {
    let scene = Scene::new(Route::Local);
    let kill = async {
        scene.until("the pod is released", 30.0, || scene.cluster.pod(OLD).released).await;
        scene.stack.kill_all();
    };
    let (record, ()) = tokio::join!(scene.scale_in(), kill);
    assert_eq!((surged(&record), scene.patches(), scene.rest().await), (vec![Surged::Replaced], 1, 0.0));
}

/// The node's load balancer takes five minutes to leave, so the departure is long past the surge.
#[tokio::test(start_paused = true)]
async fn no_released_pod_outlives_a_scale_to_zero_or_a_rollout() {
    for (has_history, rolls_out, how) in
        [(true, false, How::Deleted), (true, true, How::Deleted), (false, true, How::Evicted)]
    {
        let scene = Scene::with(Route::Cluster, |set| set.starts_in = 5.0);
        scene.stack.world().balancer("web").delay = 300;
        scene.change_deployment(|deployment| deployment.keeps_no_history = !has_history);
        let change = async {
            sleep(40.0).await;
            assert!(scene.cluster.pod(OLD).released);
            if rolls_out {
                scene.change_deployment(|deployment| deployment.revision += 1);
            } else {
                scene.cluster.state().change_app("web", |set| set.replicas = 0);
            }
            scene.until("the old pod stops", 60.0, || !scene.cluster.pod(OLD).is_live()).await;
        };
        tokio::join!(scene.scale_in(), change);
        assert_eq!(
            (scene.cluster.pod(OLD).stop.unwrap().how, scene.live_pods().len()),
            (how, usize::from(rolls_out))
        );
    }
}
