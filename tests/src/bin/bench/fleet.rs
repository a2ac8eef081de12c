//! A pool that is drained at a pace, against what rate limits, delays and the pods' grace allow.

use offramp_model::drain::Outcome;
use offramp_tests::{
    on_paused_clock,
    pool::{GRACE, Pool},
};

use crate::{header, verdict};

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
    let columns = [
        "Target groups",
        "--keep-healthy",
        "Floor",
        "Time",
        "ELB calls",
        "Most at once",
        "Clean",
        "Stopped in traffic",
        "Requests lost",
        "Target",
    ];
    header("100 nodes, with --max-unavailable 10%", &columns);
    let row = |(groups, keep_healthy): (u16, &str)| {
        on_paused_clock(async {
            let pool = Pool::new(NODES, AT_ONCE, groups, DELAY.into());
            let drain = pool.drain("10%", keep_healthy, None);
            let (run, lost) = if groups <= MOST_MODELLED {
                let (run, lost) = pool.under_requests(drain).await;
                (run, Some(lost))
            } else {
                (drain.await, None)
            };
            let clean = run.drained.records.values().filter(|it| it.outcome == Some(Outcome::Clean)).count();
            let (floor, cut) = (floor(groups), pool.stopped_in_traffic());
            let met = run.seconds <= floor * MOST_OVER_THE_FLOOR
                && (run.most_under_way, clean, cut) == (AT_ONCE, NODES, 0)
                && lost.is_none_or(|it| it == 0.0);
            println!(
                "| {groups} | {keep_healthy} | {floor:.0} s | {:.0} s (+{:.1}%) | {} | {} | {clean} | {cut} | {} | {} |",
                run.seconds,
                100.0 * (run.seconds / floor - 1.0),
                pool.stack.world().count("elasticloadbalancing:"),
                run.most_under_way,
                lost.map(|it| format!("{it:.0}")).unwrap_or_default(),
                verdict(met)
            );
            met
        })
    };
    [(3, ""), (30, ""), (30, "10"), (300, "")].map(row).iter().all(|met| *met)
}
