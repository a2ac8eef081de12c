//! A spot warning for a Node in no Auto Scaling group that has our hook.

use offramp_tests::{gate::Party::Karpenter, kubernetes::paused::Pod, sim::Kind, sleep};

use super::{Scene, ending, records};

fn unhooked(delay: i64) -> Scene {
    let it = Scene::new(3, delay);
    it.stack.world().instance(&it.nodes[0]).group = None;
    it.stack.world().add_balancer("unmanaged", Kind::Alb, delay).with(&[&it.nodes[0], &it.nodes[1]]);
    it
}

#[tokio::test(start_paused = true)]
async fn with_the_gate_acting_it_leaves_at_once_and_its_pods_are_left_to_its_owner() {
    let it = unhooked(30);
    it.stack.world().warn_of_spot_interruption(&it.nodes[0]);
    sleep(36.0).await;
    assert_eq!((it.stack.world().still_serving(&it.nodes[0]).len(), it.cluster.excluded().len()), (0, 1));
    sleep(60.0).await;
    assert_eq!(ending(&it.stack, &it.nodes[0]), "clean finished");
    assert!(it.cluster.state().pods().iter().all(Pod::is_live));
    assert!(it.cluster.state().node(&it.nodes[0])["spec"]["unschedulable"].is_null());
}

#[tokio::test(start_paused = true)]
async fn it_is_ignored_unless_the_gate_acts_and_the_instance_is_a_node() {
    for (mode, is_node) in [("off", true), ("observe", true), ("act", false)] {
        let it = unhooked(30);
        let instance = if is_node { it.nodes[0].clone() } else { it.stack.world().launch() };
        it.stack.set("GATE_MODE", mode).world().instance(&instance).group = None;
        it.stack.world().warn_of_spot_interruption(&instance);
        sleep(60.0).await;
        assert_eq!((records(&it.stack, &instance), it.cluster.excluded().len()), (0, 0), "{mode}");
    }
}

#[tokio::test(start_paused = true)]
async fn karpenter_is_not_held_once_the_warning_is_known_whichever_came_first() {
    for (warned_at, deleted_at) in [(0.0, 3.0), (3.0, 0.0)] {
        let it = unhooked(300);
        let warn = async {
            sleep(warned_at).await;
            it.stack.world().warn_of_spot_interruption(&it.nodes[0]);
        };
        let drain = async {
            sleep(deleted_at).await;
            it.drain(Karpenter, 0).await
        };
        let (_, seen) = tokio::join!(warn, drain);
        assert!(it.stop(0).0 < 12.0 && seen.refusals.is_empty() == (warned_at == 0.0), "{seen:?}");
        sleep(200.0).await;
        assert_eq!(records(&it.stack, &it.nodes[0]), 1);
    }
}
