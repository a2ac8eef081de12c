//! How often `offramp errors` is right, and what it takes on a large account.

use offramp_tests::{
    history::{Trial, cost_of_judging},
    sim::{Kind, VPC},
    stack::Stack,
};
use serde_json::Value;

use crate::{conclude, grouped, header, status::measure, verdict};

const BALANCERS: usize = 100;
const MOST_SECONDS: f64 = 180.0;
const MOST_MEBIBYTES: f64 = 200.0;

pub(crate) fn rates() -> bool {
    // Each with its seeds, and the least and the most that may be named, in percent.
    let rows = [
        ("An innocent source", Trial::Innocent, 1000, None, Some(2.0)),
        ("An account of 100 innocent load balancers", Trial::InnocentAccount, 100, None, Some(5.0)),
        ("A guilty source", Trial::Guilty, 1000, Some(95.0), None),
        (
            "The same, with only 20 departures and 5 errors a minute",
            Trial::BarelyGuilty,
            1000,
            Some(95.0),
            None,
        ),
        ("The same, as one of 100 load balancers", Trial::GuiltyAmongMany, 1000, Some(95.0), None),
        ("A guilty and an innocent source on one clock", Trial::SharedClock, 1000, Some(95.0), Some(2.0)),
    ];
    header("Errors", &["Histories", "Seeds", "Guilty source named", "An innocent one named"]);
    let mut missed = Vec::new();
    for (name, trial, seeds, least_guilty, most_innocent) in rows {
        let tally = trial.run(0..seeds);
        let [guilty, innocent] =
            [tally.guilty_named, tally.innocent_named].map(|named| 100.0 * named as f64 / seeds as f64);
        // A history that has no such source gets no figure for it.
        let cell =
            |percent: f64, limit: Option<f64>| limit.map(|_| format!("{percent:.1}%")).unwrap_or_default();
        let cells = [grouped(seeds as f64), cell(guilty, least_guilty), cell(innocent, most_innocent)];
        println!("| {name} | {} |", cells.join(" | "));
        if guilty < least_guilty.unwrap_or(0.0) || innocent > most_innocent.unwrap_or(0.0) {
            missed.push(name.to_owned());
        }
    }
    conclude(&missed)
}

/// Ten times as much of any one thing must cost about ten times the CPU.
pub(crate) fn growth() -> bool {
    const MOST_TIMES: f64 = 13.0;
    header(
        "How errors grows",
        &["Ten times the", "Load balancers", "Sources", "Departures of each", "CPU time"],
    );
    let (usual, mut missed) = (cost_of_judging(100, 5, 50), Vec::new());
    println!("| | 100 | 5 | 50 | {usual:.2} s |");
    for (name, balancers, sources, departures) in
        [("Load balancers", 1000, 5, 50), ("Sources", 100, 50, 50), ("Departures", 100, 5, 500)]
    {
        let times = cost_of_judging(balancers, sources, departures) / usual;
        println!(
            "| {name} | {} | {sources} | {departures} | {times:.1} times as much |",
            grouped(balancers as f64)
        );
        if times > MOST_TIMES {
            missed.push(name.to_owned());
        }
    }
    conclude(&missed)
}

/// The real command in real time. Every minute of every load balancer has errors, which is the most to read.
pub(crate) async fn large_account() -> bool {
    header("A run of errors", &["Load balancers", "Departures", "Calls", "Time", "Memory"]);
    let stack = Stack::of_binaries().await;
    {
        let mut world = stack.world();
        let mut weeks = world.fortnight(0);
        let sources =
            Vec::from_iter([2000, 1000, 1000, 500, 250, 200, 50].map(|count| weeks.departures(count)));
        for (index, at) in
            sources.iter().enumerate().flat_map(|(index, all)| all.iter().map(move |at| (index, at)))
        {
            match index % 2 {
                0 => world.remember_scale_in(&format!("pool-{index}"), None, weeks.time(*at)),
                _ => world.remember_termination(&format!("role-{index}"), weeks.time(*at)),
            };
        }
        for (index, kind) in (0..BALANCERS).zip([Kind::Alb, Kind::Nlb, Kind::Classic].into_iter().cycle()) {
            let name = format!("balancer-{index}");
            world.add_balancer(&name, kind, 300);
            let errors = weeks.errors(30.0, &sources[index % sources.len()], 1.0);
            if kind == Kind::Nlb {
                world.set_metric(&name, "TCP_ELB_Reset_Count", weeks.start(), errors.clone());
            }
            world.set_errors(&name, &weeks, errors);
        }
    }
    let (output, seconds, mebibytes) =
        measure(&stack, &format!("errors --vpc {VPC} --json --since 14d30m")).await;
    let report: Value = serde_json::from_slice(&output.stdout).expect("JSON");
    assert_eq!(report["failures"], Value::Array(Vec::new()));
    let results = report["results"].as_array().expect("results");
    let departures =
        results.iter().filter_map(|it| it["departures"].as_u64()).sum::<u64>() / BALANCERS as u64;
    let (world, met) = (stack.world(), seconds < MOST_SECONDS && mebibytes < MOST_MEBIBYTES);
    let (calls, throttled) = (world.calls.len(), world.calls.iter().filter(|it| it.error.is_some()).count());
    println!(
        "| {BALANCERS} | {} | {calls} | {seconds:.0} s | {mebibytes:.0} MiB |",
        grouped(departures as f64)
    );
    println!("\n{throttled} calls were throttled.\n\nTargets: {}", verdict(met));
    met
}
