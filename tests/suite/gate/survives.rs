//! What outlasts a hold, an upgrade or a change of mode.

use offramp_tests::{gate::Party::Kubectl, sleep, stack::scheduled};

use super::{Scene, ending, records};
use crate::{assert_has, assert_within, inherit};

/// Never edit this file: it is the table and the Node as 0.2.0 left them, when killed 20 s into the hold below.
const HALF_HELD: &str = include_str!("../../fixtures/half-held-format-2.json");

/// A cordoned node, 20 s into its hold.
async fn held(delay: i64) -> Scene {
    let it = Scene::new(3, delay);
    it.drainer(Kubectl, 0).give_sign().await;
    it.drainer(Kubectl, 0).evict("web-0").await.unwrap_err();
    sleep(20.0).await;
    assert_eq!(it.cluster.excluded(), it.nodes[..1]);
    it
}

#[tokio::test(start_paused = true)]
async fn a_hold_of_format_2_is_finished_and_its_label_undone() {
    let it = Scene::without_drain(3, 60);
    let (node, began) = (&it.nodes[0], it.stack.world().now);
    it.drainer(Kubectl, 0).give_sign().await;
    sleep(20.0).await;
    it.stack.world().balancer("web").deregister(node, began);
    inherit(&it.stack, &it.cluster, node, HALF_HELD);
    it.stack.run_schedule(20.0);

    assert!(!it.drain(Kubectl, 0).await.refusals.is_empty() && !it.stop(0).1);
    assert_within(it.stop(0).0, 60.0..80.0);
    assert_eq!((ending(&it.stack, node), records(&it.stack, node)), ("clean finished".into(), 1));
    it.drainer(Kubectl, 0).take_sign_back().await;
    sleep(65.0).await;
    assert_eq!((it.cluster.excluded().len(), it.gate.holds().len(), it.stack.errors()), (0, 0, vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_hook_searches_afresh_for_a_node_that_has_served_again_since_its_hold() {
    let it = Scene::new(3, 60);
    it.stack.set("EXCLUDE_CORDONED", true);
    it.drainer(Kubectl, 0).give_sign().await;
    sleep(200.0).await;
    it.drain(Kubectl, 0).await;
    it.drainer(Kubectl, 0).take_sign_back().await;
    sleep(300.0).await;
    assert_eq!(it.stack.world().still_serving(&it.nodes[0]), ["web"]);

    it.stack.world().scale_in(&it.nodes[0]);
    let (release, _) = it.stack.departed(&it.nodes[0]).await;
    assert!(release.seconds >= 60.0 && release.still_serving.is_empty(), "{release:?}");
}

#[tokio::test(start_paused = true)]
async fn observe_mode_ends_a_hold_at_once_and_takes_its_label_off_with_the_cordon() {
    let it = held(300).await;
    it.stack.set("MODE", "observe").kill_all();
    sleep(21.0).await;
    let began = it.cluster.state().now();
    it.stack.invoke("drain", scheduled()).await.unwrap();
    assert_within(it.cluster.state().now() - began, 0.0..10.0);
    it.drainer(Kubectl, 0).evict("web-0").await.unwrap();

    it.drainer(Kubectl, 0).take_sign_back().await;
    sleep(125.0).await;
    assert_eq!((it.cluster.excluded().len(), it.stack.errors()), (0, vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_cordons_label_comes_off_once_nothing_else_serves() {
    let it = held(10).await;
    sleep(100.0).await;
    assert_eq!((it.cluster.excluded().len(), ending(&it.stack, &it.nodes[0])), (1, "clean finished".into()));
    for other in &it.nodes[1..] {
        it.stack.world().balancer("web").of(other).for_each(|target| target.healthy = false);
    }
    sleep(70.0).await;
    assert_eq!(it.cluster.excluded(), [""; 0]);
    assert_has(it.stack.world().still_serving(&it.nodes[0]), "web");
    assert_eq!(ending(&it.stack, &it.nodes[0]), "interrupted unproved");
}
