//! Drain is killed after each call in turn, while the app's owner and the operator do things at random moments.

use fastrand::Rng;
use offramp_tests::{gate::Party, on_paused_clock, sleep, storms::Route};

use super::{OLD, Scene};

/// More than a drain of this scene makes, to AWS and the API server together, until its pod has been released and replaced.
const CALLS: u64 = 150;

#[test]
fn at_rest_no_released_pod_is_left_and_the_deployment_has_its_replicas() {
    let (mut released, mut put_back) = (0, 0);
    for seed in 0..CALLS {
        fastrand::seed(seed);
        let patches = on_paused_clock(play(seed));
        released += usize::from(patches > 0);
        put_back += usize::from(patches > 1);
    }
    assert!(released > 80 && put_back > 25, "{released} seeds released the pod, and {put_back} put it back");
}

async fn play(seed: u64) -> usize {
    let mut rng = Rng::with_seed(seed);
    let route = [Route::Ip, Route::Cluster, Route::Local][rng.usize(..3)];
    let scene = Scene::with(route, |set| set.starts_in = f64::from(rng.u32(3..90)));
    let has_history = rng.bool();
    scene.change_deployment(|deployment| deployment.keeps_no_history = !has_history);
    sleep(2.0).await;

    let (calls, mut made) = tokio::sync::watch::channel(0);
    let to_aws = calls.clone();
    scene.stack.world().intercept(move |_, _| {
        to_aws.send_modify(|count| *count += 1);
        None
    });
    scene.cluster.state().intercept(move |_, _| {
        calls.send_modify(|count| *count += 1);
        None
    });
    let way = rng.u8(..4);
    let command = match way {
        0 => Some(scene.stack.drain_by_hand(&scene.nodes[0]).abort_handle()),
        1 => Some(tokio::spawn(scene.drainer(Party::Kubectl).run()).abort_handle()),
        2 => {
            tokio::spawn(scene.drainer(Party::Karpenter).run());
            None
        }
        _ => {
            scene.stack.world().scale_in(&scene.nodes[0]);
            None
        }
    };
    let kill = async {
        made.wait_for(|count| *count > seed).await.unwrap();
        scene.stack.kill_all();
        command.iter().filter(|_| way == 0).for_each(|command| command.abort());
    };

    let mut replicas = 1;
    let meddle = async {
        for _ in 0..rng.u8(1..4) {
            let wait = [2.0, 40.0][rng.usize(..2)] * rng.f64();
            sleep(wait).await;
            match rng.u8(..4) {
                0 => scene.change_deployment(|deployment| deployment.revision += 1),
                1 => {
                    replicas = rng.usize(..3);
                    scene.cluster.state().change_app("web", |set| set.replicas = replicas);
                }
                2 => scene.change_deployment(|deployment| deployment.quota = Some(1)),
                _ if command.is_some() => {
                    command.iter().for_each(|command| command.abort());
                    scene.drainer(Party::Kubectl).take_sign_back().await;
                }
                _ => {}
            }
        }
        sleep(120.0).await;
        scene.change_deployment(|deployment| deployment.quota = None);
    };
    tokio::join!(kill, meddle);

    println!("seed {seed}");
    sleep(300.0).await;
    scene.rest().await;
    let pods = scene.live_pods();
    assert!(pods.len() == replicas && pods.iter().all(|pod| pod.is_ready()), "seed {seed}: {pods:#?}");
    assert!(way < 2 || !scene.cluster.pod(OLD).is_live(), "seed {seed}: the node never left");
    let patches = scene.patches();
    scene.stack.world().heal();
    patches
}
