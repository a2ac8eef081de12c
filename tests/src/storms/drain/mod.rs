//! Drain's storm: a [`Scene`] is built, the [`Weather`] passes over it, and `checks` judges what happened.

mod checks;
mod scene;
mod weather;

use fastrand::Rng;
use jiff::Timestamp;
use offramp_model::seconds;

use self::{scene::Scene, weather::Weather};
use super::{Way, seeded};
use crate::{sim::World, sleep};

/// From a spot warning to the reclaim.
const SPOT_NOTICE: u32 = 120;

pub(super) fn play(seed: u64) -> Result<Vec<String>, String> {
    seeded(seed, async {
        let mut rng = Rng::with_seed(!seed);
        let weather = Weather::pick(&mut rng);
        let mut scene = Scene::build(seed, rng.fork(), weather).await;
        let verdict = match pass_over(&mut scene, weather, rng).await {
            Ok(last_fault) => checks::judge(&scene, weather, last_fault).await,
            Err(broken) => Err(broken),
        };
        verdict.map_err(|broken| format!("{broken} (in {weather:?})"))
    })
}

/// Runs until every departure is over, and gives the time of the last fault.
async fn pass_over(scene: &mut Scene, weather: Weather, mut rng: Rng) -> Result<Timestamp, String> {
    let stack = scene.stack.clone();
    let calm = stack.world().now + seconds(scene.length);
    weather.begin(scene, rng.fork(), calm);
    scene.stage.start_schedule();

    let mut by_hand = Vec::new();
    let last_cue = scene.leavers.iter().map(|it| it.last_cue()).fold(scene.length, u32::max);
    for second in 0..=last_cue {
        for leaver in scene.leavers.clone() {
            let Some(since) = second.checked_sub(leaver.at) else { continue };
            let instance = &leaver.instance;
            let mut events = Vec::new();
            if leaver.hook_after == Some(since) {
                events = stack.world().scale_in(instance);
            } else if leaver.way == Way::ByHand && since == 0 {
                by_hand.push(stack.drain_by_hand(instance));
            } else if leaver.is_spot() && since == 0 {
                events.push(stack.world().warn_of_spot_interruption(instance));
            } else if leaver.is_spot() && leaver.hook_after.is_none() && since == SPOT_NOTICE {
                stack.world().terminate(instance);
            }
            for event in events {
                weather.deliver(&stack, event, &mut rng);
            }
        }
        scene.relieve(second);
        if second < scene.length {
            weather.gust(scene, second, &mut rng, calm);
        }
        sleep(1.0).await;
    }

    // A call that hung in the storm's last moment is a fault until it times out.
    let last_fault = calm + seconds(10);
    let busy = |world: &World| {
        world.now < last_fault
            || scene.leavers.iter().any(|it| world.is_held(&it.instance))
            || world.table.keys().any(|(pk, _)| pk == "notice")
            || by_hand.iter().any(|drain| !drain.is_finished())
    };
    while busy(&stack.world()) {
        let now = stack.world().now;
        ensure!("it-ends", now < last_fault + seconds(1500), "it never ends: {:?}", stack.errors());
        sleep(1.0).await;
    }
    Ok(last_fault)
}
