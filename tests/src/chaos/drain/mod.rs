//! Drain's storm: a [`Scene`] is built, the [`Weather`] passes over it, and `checks` judges what happened.

mod checks;
mod scene;
mod weather;

use fastrand::Rng;
use jiff::Timestamp;
use offramp_model::seconds;

use self::{
    scene::{Scene, Way},
    weather::Weather,
};
use crate::{on_paused_clock, sim::World, sleep};

/// From a spot warning to the reclaim.
const SPOT_NOTICE: u32 = 120;

pub fn drain(seed: u64) -> Result<Vec<String>, String> {
    fastrand::seed(seed);
    on_paused_clock(async {
        let mut rng = Rng::with_seed(seed);
        let weather = Weather::pick(&mut rng);
        let mut scene = Scene::build(rng.fork(), weather).await;
        let verdict = async {
            let last_fault = play(&mut scene, weather, rng).await?;
            checks::judge(&scene, weather, last_fault).await
        };
        let verdict = verdict.await.map_err(|broken| format!("{broken} (in {weather:?})"));
        // The closures that kill hold the stack, which holds the world.
        scene.stack.world().heal();
        scene.cluster.iter().for_each(|cluster| cluster.state().heal());
        verdict
    })
}

/// Runs until every departure is over, and gives the time of the last fault.
async fn play(scene: &mut Scene, weather: Weather, mut rng: Rng) -> Result<Timestamp, String> {
    let stack = scene.stack.clone();
    let calm = stack.world().now + seconds(scene.length);
    weather.begin(scene, rng.fork(), calm);
    stack.run_schedule(rng.f64() * 60.0);

    let mut by_hand = Vec::new();
    let last_cue = scene.leavers.iter().map(|it| it.last_cue()).fold(scene.length, u32::max);
    for second in 0..=last_cue {
        for leaver in scene.leavers.clone() {
            let (instance, since) = (&leaver.instance, second.checked_sub(leaver.at));
            let events = match (leaver.way, since) {
                (Way::Hook, Some(0)) => stack.world().scale_in(instance),
                (Way::ByHand, Some(0)) => {
                    by_hand.push(stack.drain_by_hand(instance));
                    continue;
                }
                (Way::Spot { hook_after }, Some(since)) => match (since, hook_after) {
                    (0, _) => vec![stack.world().warn_of_spot_interruption(instance)],
                    (_, Some(after)) if since == after => stack.world().scale_in(instance),
                    (SPOT_NOTICE, None) => {
                        stack.world().terminate(instance);
                        continue;
                    }
                    _ => continue,
                },
                _ => continue,
            };
            events.into_iter().for_each(|event| weather.deliver(&stack, event, &mut rng));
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
