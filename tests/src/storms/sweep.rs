//! Sweep's storm.

use fastrand::Rng;
use offramp_model::seconds;
use serde_json::json;

use super::{faults::disturb_aws, seeded};
use crate::{sim::World, sleep, stack::Stack};

/// Sweeps while the VPC CNI and Cilium create, attach, detach and delete ENIs, nodes come and go, and lookups lag.
pub(super) fn play(seed: u64) -> Result<Vec<String>, String> {
    seeded(seed, async {
        let (mut rng, stack) = (Rng::with_seed(seed), Stack::in_process());
        stack
            .set("SWEEP_GRACE_SECONDS", [0, 0, 30][rng.usize(..3)])
            .set("SWEEP_KINDS", "cni,trunk,branch,primary,cilium");
        let calm = stack.world().now + seconds(400);
        disturb_aws(&mut stack.world(), rng.fork(), calm);
        let mut cni = rng.fork();
        stack.world().intercept(move |world, request| {
            if world.now < calm {
                (0..cni.u8(0..3)).for_each(|_| churn(world, &mut cni));
            }
            let doomed = request.get("NetworkInterfaceId").and_then(|id| world.enis.get(id));
            let owner = doomed.and_then(|eni| world.instances.get(eni.tags.get(TRUE_OWNER)?));
            if let Some(owner) = owner.filter(|owner| owner.state != "terminated") {
                world
                    .complaints
                    .push(format!("it tried to delete an ENI of {}, which is {}", owner.id, owner.state));
            }
            None
        });
        while stack.world().now < calm {
            (0..rng.u8(0..20)).for_each(|_| churn(&mut stack.world(), &mut rng));
            // Runs overlap, and some are killed.
            stack.spawn("sweep", json!({}));
            sleep(rng.f64() * 60.0).await;
            if rng.u8(..6) == 0 {
                stack.kill_all();
            }
        }
        stack.kill_all();
        for _ in 0..2 {
            sleep(LONGEST_LAG.into()).await;
            stack.invoke("sweep", json!({})).await?;
        }
        let world = stack.world();
        ensure!("complaints", world.complaints.is_empty(), "{:?}", world.complaints);
        let is_dead = |id: &String| world.instances[id].state == "terminated";
        let missed = world
            .enis
            .values()
            .find(|eni| eni.is_available() && eni.tags.get(TRUE_OWNER).is_some_and(is_dead));
        ensure!("orphans-go", missed.is_none(), "an orphan outlived the storm: {missed:?}");
        Ok(world.deleted_enis.iter().map(|_| "deleted".to_owned()).collect())
    })
}

/// A tag for the invariant alone. The product does not know it.
const TRUE_OWNER: &str = "test/owner";
const LONGEST_LAG: u32 = 120;

/// One step of a cluster's life.
fn churn(world: &mut World, rng: &mut Rng) {
    let running =
        Vec::from_iter(world.instances.values().filter(|it| it.state == "running").map(|it| it.id.clone()));
    let Some(node) = rng.choice(running).filter(|_| rng.u8(..8) > 0) else {
        let node = world.launch();
        world.instance(&node).shown_from = world.now + seconds(rng.u32(0..LONGEST_LAG));
        world.instance(&node).managed = rng.u8(..5) == 0;
        world
            .primary_eni(&node)
            .tag(TRUE_OWNER, &node)
            .tag(crate::sample::INSTANCE_TAG, &node)
            .delete_on_termination = rng.u8(..4) > 0;
        return;
    };
    let its = |eni: &&crate::sim::Eni| {
        eni.tags.get(TRUE_OWNER) == Some(&node) && eni.attached != Some((node.clone(), 0))
    };
    let trunk = world.enis.values().filter(its).find(|eni| eni.kind == "trunk").map(|eni| eni.id.clone());
    let any = rng.choice(Vec::from_iter(world.enis.values().filter(its).map(|eni| eni.id.clone())));
    match (rng.u8(..12), any, trunk) {
        (0 | 1, ..) => _ = world.add_cni_eni(&node).tag(TRUE_OWNER, &node),
        (2, ..) => _ = world.add_cilium_eni(&node, rng.bool()).tag(TRUE_OWNER, &node),
        (3, _, None) => _ = world.add_trunk(&node).tag(TRUE_OWNER, &node),
        (3 | 4, _, Some(trunk)) => _ = world.add_branch(&trunk).tag(TRUE_OWNER, &node),
        (5..=8, Some(id), _) if world.eni(&id).kind != "branch" => {
            let eni = world.eni(&id);
            eni.attached = eni.attached.is_none().then_some((node, 1));
        }
        (9, Some(id), _) if world.eni(&id).kind != "trunk" && world.eni(&id).is_available() => {
            _ = world.enis.remove(&id)
        }
        (10, ..) => world.terminate(&node),
        (11, ..) if rng.u8(..4) == 0 => world.set_state(&node, "stopped"),
        _ => {}
    }
}
