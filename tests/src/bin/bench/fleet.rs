//! A pool that is drained at a pace, against what rate limits, delays and the pods' grace allow.

use offramp_model::drain::Outcome;
use offramp_tests::{
    on_paused_clock,
    pool::{GRACE, Pool},
};

use crate::{conclude, grouped, header};

const NODES: usize = 100;
const AT_ONCE: usize = 10;
const DELAY: u32 = 300;
const MOST_OVER_THE_FLOOR: f64 = 1.1;
/// Our share of the limit on deregistrations.
const BURST: f64 = 10.0;
const A_SECOND: f64 = 2.0;
/// The model of requests is too slow for more target groups.
const MOST_MODELLED: u16 = 3;

/// Each ten nodes share one deregistration for each target group, then wait for the delay and for their pods.
fn floor(groups: u16) -> f64 {
    let deregistering = (f64::from(groups) - BURST).max(0.0) / A_SECOND;
    (NODES / AT_ONCE) as f64 * (deregistering + f64::from(DELAY + GRACE))
}

pub(crate) fn table() -> bool {
    header("A paced drain", &["Target groups", "`--keep-healthy`", "Floor", "Time", "ELB calls"]);
    let mut missed = Vec::new();
    for (groups, keep_healthy) in [(3, ""), (30, ""), (30, "10"), (300, "")] {
        missed.extend(on_paused_clock(print_row(groups, keep_healthy)));
    }
    conclude(&missed)
}

/// Gives what it came to, if it missed its target.
async fn print_row(groups: u16, keep_healthy: &str) -> Option<String> {
    let pool = Pool::new(NODES, AT_ONCE, groups, DELAY.into());
    let drain = pool.drain("10%", keep_healthy, None);
    let (run, lost) = if groups <= MOST_MODELLED {
        let (run, lost) = pool.under_requests(drain).await;
        (run, Some(lost))
    } else {
        (drain.await, None)
    };
    let (floor, calls) = (floor(groups), pool.stack.world().count("elasticloadbalancing:"));
    println!(
        "| {groups} | {keep_healthy} | {} s | {} s | {} |",
        grouped(floor),
        grouped(run.seconds),
        grouped(calls as f64)
    );

    let clean = run.drained.records.values().filter(|record| record.outcome == Some(Outcome::Clean)).count();
    let (at_once, cut) = (run.most_under_way, pool.stopped_in_traffic());
    let is_harmless = (at_once, clean, cut) == (AT_ONCE, NODES, 0) && lost.is_none_or(|lost| lost == 0.0);
    if is_harmless && run.seconds <= floor * MOST_OVER_THE_FLOOR {
        return None;
    }
    Some(format!(
        "{groups} target groups ({at_once} at once, {clean} clean, {cut} stopped in traffic, lost: {lost:?})"
    ))
}
