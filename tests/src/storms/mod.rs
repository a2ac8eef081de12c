//! Seeded simulations. A seed makes a [`Plot`], and a storm plays it and judges what happened. Every seed replays
//! exactly.

/// Fails the seed, with the check's name.
macro_rules! ensure {
    ($check:literal, $holds:expr, $($why:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err(format!("[{}] {}", $check, format!($($why)+)));
        }
    };
}

mod drain;
mod faults;
mod gate;
mod plot;
mod stage;
mod sweep;
pub mod traffic;

use std::{
    collections::BTreeMap,
    num::NonZero,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Mutex,
    thread,
};

pub use plot::{App, HealthChecks, Leaver, Plot, Route, Settings, Trouble, Way};

/// What the seeds came to, to show that they exercise something.
pub type Tally = BTreeMap<String, usize>;

/// A storm that checks Offramp's steps.
pub struct Storm {
    pub name: &'static str,
    /// Gives what the seed came to, or the check that it broke.
    play: fn(u64) -> Result<Vec<String>, String>,
}

pub const DRAIN: Storm = Storm { name: "drain", play: drain::play };
pub const GATE: Storm = Storm { name: "gate", play: gate::play };
pub const SWEEP: Storm = Storm { name: "sweep", play: sweep::play };

impl Storm {
    /// Panics at the end if any seed broke a check.
    pub fn run(&self, seeds: Range<u64>) -> Tally {
        let (tally, failed) = self.count(seeds);
        assert!(failed.is_empty(), "these seeds failed: {failed:?}; the rest came to {tally:?}");
        tally
    }

    /// Prints each seed that breaks a check, and gives those beside what the rest came to.
    pub fn count(&self, seeds: Range<u64>) -> (Tally, Vec<u64>) {
        let (mut tally, mut failed) = (Tally::new(), Vec::new());
        for (seed, result) in on_every_core(seeds, self.play) {
            match result.unwrap_or_else(|| Err("[panic]".into())) {
                Ok(seen) => {
                    for what in seen {
                        *tally.entry(what).or_default() += 1;
                    }
                }
                Err(broken) => {
                    eprintln!("seed {seed}: {broken}");
                    failed.push(seed);
                }
            }
        }
        (tally, failed)
    }
}

/// Gives each seed's result, or `None` if it panicked.
fn on_every_core<T: Send>(seeds: Range<u64>, play: impl Fn(u64) -> T + Sync) -> BTreeMap<u64, Option<T>> {
    let (waiting, results) = (Mutex::new(seeds), Mutex::new(BTreeMap::new()));
    let next = || waiting.lock().expect("the seeds").next();
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, NonZero::get) {
            scope.spawn(|| {
                while let Some(seed) = next() {
                    let result = catch_unwind(AssertUnwindSafe(|| play(seed))).ok();
                    results.lock().expect("the results").insert(seed, result);
                }
            });
        }
    });
    results.into_inner().expect("the results")
}

/// Plays on the paused clock, with the seed in charge of the product's own jitter too.
fn seeded<T>(seed: u64, play: impl Future<Output = T>) -> T {
    fastrand::seed(seed);
    crate::on_paused_clock(play)
}
