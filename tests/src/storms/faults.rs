//! Which calls fail, and how.

use fastrand::Rng;
use jiff::Timestamp;

use crate::{
    kubernetes::paused::ApiServer,
    sim::{Fault, World},
};

const FAULTS: [Fault; 5] =
    [Fault::Throttled, Fault::ServerError, Fault::ServerErrorAfter, Fault::Hang, Fault::HangAfter];
/// The share of calls that fail. A storm has one of these.
const RATES: [f64; 4] = [0.0, 0.03, 0.15, 0.4];
/// Some storms hit one operation this hard, which outlasts the retries of a single call.
const VICTIMS_RATE: f64 = 0.85;
/// In seconds. It is as long as a call takes, so a retry always has a roll of its own.
const SLOT: f64 = 0.05;

/// A roll depends on the operation and the time, and not on the calls before it. So a change to the product that
/// adds one call does not deal all the later faults anew.
struct Dice {
    salt: u64,
    rate: f64,
    victim: Option<&'static str>,
}

impl Dice {
    fn new(mut rng: Rng, victims: &[&'static str]) -> Self {
        let rate = RATES[rng.usize(..RATES.len())];
        let victim = victims.get(rng.usize(..=victims.len())).copied();
        Self { salt: rng.u64(..), rate, victim }
    }

    fn roll(&self, operation: &str, now: f64) -> Option<Fault> {
        let mut rng = Rng::with_seed(self.salt ^ (now / SLOT) as u64);
        for byte in operation.bytes() {
            rng = Rng::with_seed(rng.u64(..) ^ u64::from(byte));
        }
        let is_victim = self.victim.is_some_and(|victim| operation.starts_with(victim));
        let rate = if is_victim { VICTIMS_RATE } else { self.rate };
        if rng.f64() < rate { Some(FAULTS[rng.usize(..FAULTS.len())]) } else { None }
    }
}

/// Fails a part of all calls to AWS until `calm`.
pub(super) fn disturb_aws(world: &mut World, rng: Rng, calm: Timestamp) {
    let victims = ["DescribeTargetHealth", "DeregisterTargets", "PutItem", "DescribeInstances", "Complete"];
    let dice = Dice::new(rng, &victims);
    world.intercept(move |world, request| {
        if world.now < calm { dice.roll(&request.operation, world.seconds(world.now)) } else { None }
    });
}

/// The same for the API server. `calm` is in the simulation's seconds.
pub(super) fn disturb_cluster(cluster: &ApiServer, rng: Rng, calm: f64) {
    let dice = Dice::new(rng, &["pods", "pods/eviction", "nodes"]);
    cluster.state().intercept(move |state, request| {
        if state.now() < calm { dice.roll(&request.resource, state.now()) } else { None }
    });
}
