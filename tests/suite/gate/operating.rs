//! Changing the gate's token, its mode, and a hold from outside.

use offramp_model::settings::Mode;
use offramp_tests::{
    gate::{
        LiveCluster,
        Party::{self, Kubectl},
        TOKEN, eviction,
    },
    sleep, until,
};

use super::{Scene, ending};
use crate::assert_has;

const NEW_TOKEN: &str = "the-next-token-of-the-gate-0123456789";

#[tokio::test]
async fn changing_the_token_leaves_no_gap_and_doctor_says_when_the_old_one_can_go() {
    let it = LiveCluster::start(2, 300).await;
    it.install_webhook().await;
    it.cluster.add_pod("web", &it.nodes[0].1, serde_json::json!({})).await;
    it.drainer(Kubectl, 0).give_sign().await;
    it.stack.set("GATE_TOKEN", NEW_TOKEN).set("GATE_PREVIOUS_TOKEN", TOKEN);
    assert_eq!(it.drainer(Kubectl, 0).evict("web").await.unwrap_err().0, 429);
    assert_has(it.doctor(Some(Mode::Act)).await, "still has GatePreviousToken");

    let status = async |token: &str| it.gate.post(&format!("/{token}"), &eviction("web").to_string()).await.0;
    assert_eq!([status(NEW_TOKEN).await, status("").await], [200, 404]);
    it.stack.set("GATE_PREVIOUS_TOKEN", "");
    assert_eq!([status(NEW_TOKEN).await, status(TOKEN).await, status("").await], [200, 404, 404]);
    assert!(!format!("{:?} {:?}", it.stack.log(), it.stack.world().table).contains("token-of-the-gate"));
}

#[tokio::test]
async fn release_of_a_node_lets_its_evictions_through_and_release_of_all_does_not() {
    let it = LiveCluster::start(3, 300).await;
    let (stack, instance) = (&it.stack, &it.nodes[0].0);
    it.install_webhook().await;
    it.cluster.add_pod("web", &it.nodes[0].1, serde_json::json!({})).await;
    let drainer = it.drainer(Kubectl, 0);
    drainer.give_sign().await;
    assert_eq!(drainer.evict("web").await.unwrap_err().0, 429);
    let release = async |words: &str| stack.cli(&format!("release {words}")).await;
    assert_has(release("--all --stack offramp").await.out, "No instance was released");
    let unnamed = release(instance).await;
    let released = release(&format!("{instance} --stack offramp")).await;
    assert_eq!(released.code, 0, "{released:#?}");
    assert_has(unnamed.err, "pass --stack");
    until("its eviction goes through", async || drainer.evict("web").await.is_ok()).await;
    assert_has(release(&format!("{instance} --stack offramp")).await.err, "the gate does not hold it");
}

#[tokio::test(start_paused = true)]
async fn a_released_hold_is_not_made_again_whoever_is_draining() {
    for party in Party::ALL {
        let scene = Scene::new(3, 300);
        let release = async {
            sleep(25.0).await;
            offramp_gate::release(&scene.stack.offramp("operator"), &scene.nodes[0].parse().unwrap()).await
        };
        let (_, was_held) = tokio::join!(scene.drain(party, 0), release);
        assert!(
            was_held.unwrap() && (25.0..50.0).contains(&scene.stop(0).0),
            "{party:?} {:?}",
            scene.stop(0)
        );
        assert!(
            party == Party::Autoscaler || ending(&scene.stack, &scene.nodes[0]) == "interrupted called_off"
        );
    }
}
