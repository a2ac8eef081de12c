//! Nodes that must take turns under one PodDisruptionBudget, at AWS's default delay.

use jiff::Timestamp;
use offramp_tests::{
    kubernetes::paused::Keeps,
    storms::{
        App, Plot, Route, Settings, Way,
        traffic::{Player, Run},
    },
    template,
};

use crate::{grouped, header, verdict};

const NODES: usize = 10;
const DELAY: u32 = 300;
/// From a pod's eviction until its replacement serves.
const REPLACEMENT: u32 = 20;
/// What the short wait adds to the lag.
const LONGEST_REQUEST: u32 = 60;
const MOST_ABOVE_FLOOR: f64 = 1.1;

pub(crate) fn table() -> bool {
    let app = App {
        budget: Some(Keeps::MaxUnavailable(1)),
        delay: DELAY,
        starts_in: REPLACEMENT,
        ..App::new("web", Route::Local, &Vec::from_iter(0..NODES))
    };
    let leavers = Vec::from_iter((0..NODES).map(|node| (node, Way::Hook, 0)));
    // When the schedule runs decides how long a handover takes.
    let runs = [5, 30, 39].map(|seed| {
        let plot = Plot::new(NODES + 2, std::slice::from_ref(&app), &leavers);
        Run::of(&Plot { seed, settings: Settings::defaults(), ..plot }, Player::Offramp)
    });
    let seconds = runs.iter().map(span).fold(0.0, f64::max);
    let clean = runs
        .iter()
        .map(|run| run.departures.iter().filter(|departure| departure.is_clean()).count())
        .min()
        .unwrap_or(0);
    let lost = runs.iter().map(|run| run.requests.lost()).fold(0.0, f64::max);

    // Each node but the last keeps the next waiting for the short wait and its pod's replacement.
    let turn = template::default_number("StopDelaySeconds") + LONGEST_REQUEST + REPLACEMENT;
    let floor = f64::from(turn * (NODES as u32 - 1) + DELAY);
    header("Taking turns", &["Nodes", "Time (target)", "Floor", "`clean`", "Requests lost"]);
    println!(
        "| {NODES} `Local` nodes in the hook at once, under `maxUnavailable: 1` | {} s ({}) | {} s | {clean} | {} |",
        grouped(seconds),
        grouped((floor * MOST_ABOVE_FLOOR).floor()),
        grouped(floor),
        grouped(lost),
    );
    let met = seconds <= floor * MOST_ABOVE_FLOOR
        && clean == NODES
        && lost == 0.0
        && runs.iter().all(|run| run.breaches.is_empty());
    println!("\nTargets: {}", verdict(met));
    met
}

/// From the first notice until the last hook is completed. A departure that never got there takes for ever.
fn span(run: &Run) -> f64 {
    let times = |step: &str| -> Option<Vec<Timestamp>> {
        run.departures
            .iter()
            .map(|departure| departure.record["steps"][step].as_str()?.parse().ok())
            .collect()
    };
    let first = times("noticed").and_then(|times| times.into_iter().min());
    let last = times("completed").and_then(|times| times.into_iter().max());
    first.zip(last).map_or(f64::INFINITY, |(first, last)| last.duration_since(first).as_secs_f64())
}
