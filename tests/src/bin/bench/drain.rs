//! Drain under load, against its targets and against one worker for each node.

use offramp_tests::{
    load::{Cluster, DELAY, Load, Measured},
    meter, on_paused_clock,
    process::{cpu_seconds, memory},
    sim::Kind,
    template,
};

use crate::{conclude, grouped, header, isolated, verdict};

/// Our share of the limit on all calls, and on deregistrations: a burst, and so many a second.
const CALLS: (usize, f64) = (20, 5.0);
const WRITES: (usize, f64) = (10, 2.0);
/// Our share's burst and a minute's refill, and the burst of an invocation that takes over.
const SHARE_A_MINUTE: usize = 20 + 5 * 60 + 20;
/// When the schedule runs decides how long a handover takes, so each case is run at these and the worst is kept.
const PHASES: [f64; 3] = [5.0, 30.0, 39.0];
const MOST_API_CALLS_A_SECOND: usize = 200;
/// docs/performance.md works it out.
const IP_FLOOR: f64 = 349.0;
const MOST_OWN_CPU_SECONDS: f64 = 60.0;

/// A load, and its targets for time and calls. Every row must also be clean, keep to our share, and spare the
/// second client.
struct Row {
    /// Picks it on the command line, after its table's key.
    key: &'static str,
    name: &'static str,
    load: Load,
    seconds: Option<f64>,
    calls: Option<usize>,
    rival_throttled_percent: f64,
}

fn rows(cluster: Cluster) -> Vec<Row> {
    let (at_once, over_a_minute) = (Load::new(50, 300, 0.0), Load::new(50, 300, 60.0 / 49.0));
    let loads = [
        ("small", "1 x 3", Load::new(1, 3, 0.0)),
        ("at-once", "50 x 300, at once", at_once),
        ("minute", "50 x 300, over 60 s", over_a_minute),
        ("nlb", "50 x 300 NLB groups, over 60 s", Load { kind: Kind::Nlb, ..over_a_minute }),
        ("stream", "One every 30 s for 3 h, 300 groups", Load::new(360, 300, 30.0)),
        ("sparse", "50 in 300 of 3,000 groups", Load { all_groups: 3000, ..at_once }),
        ("pods", "50 x 300 with 100 pods each", Load { pods: 100, ..at_once }),
        ("ip", "50 x 300 `ip` groups, with 100 pods each", Load { pods: 100, by_ip: true, ..at_once }),
    ];
    let row = |(key, name, load): (&'static str, &'static str, Load)| {
        let (seconds, calls) = match (cluster, key) {
            (Cluster::None, "small") => (Some(302.0), Some(18)),
            (Cluster::None, "at-once") => (Some(459.0), Some(1277)),
            (Cluster::None, "minute") => (Some(464.0), Some(1754)),
            (Cluster::None, "stream") => (Some(593.0), Some(54_821)),
            (Cluster::None, "sparse") => (Some(1083.0), Some(4201)),
            (Cluster::None, _) => return None,
            (Cluster::Nodes, "small") => (Some(310.0), Some(20)),
            (Cluster::Nodes, "at-once") => (Some(512.0), Some(1466)),
            (Cluster::Nodes, "minute") => (Some(518.0), Some(1666)),
            (Cluster::Nodes, "nlb") => (Some(600.0), Some(2100)),
            (Cluster::Nodes, "stream") => (Some(632.0), Some(56_349)),
            (Cluster::Nodes, "sparse") => (Some(900.0), Some(4400)),
            (Cluster::Nodes, "pods") => (Some(512.0 + 90.0), Some(1466)),
            (Cluster::WithController, "small") => (Some(308.0), Some(19)),
            (Cluster::WithController, "at-once") => (Some(541.0), Some(1033)),
            (Cluster::WithController, "minute") => (Some(564.0), Some(1338)),
            (Cluster::WithController, "nlb") => (Some(811.0), Some(2532)),
            (Cluster::WithController, "stream") => (Some(1191.0), Some(32_323)),
            (Cluster::WithController, "sparse") => (Some(1011.0), Some(4252)),
            (Cluster::WithController, "pods") => (Some(617.0), Some(1033)),
            (Cluster::WithController, "ip") => (Some((IP_FLOOR * 1.15).floor()), None),
            _ => return None,
        };
        // A controller that takes Nodes out at its own pace passes the account's limit with no call of ours.
        let rival_throttled_percent = match (cluster, key) {
            (Cluster::WithController, "at-once" | "pods" | "sparse") => 2.5,
            (Cluster::WithController, "minute") => 4.5,
            (Cluster::WithController, "nlb") => 10.0,
            (Cluster::WithController, "stream") => 14.5,
            _ => 1.0,
        };
        Some(Row { key, name, load: Load { cluster, ..load }, seconds, calls, rival_throttled_percent })
    };
    loads.into_iter().filter_map(row).collect()
}

impl Row {
    fn is_met_by(&self, it: &Measured) -> bool {
        self.seconds.is_none_or(|most| it.seconds.round() <= most)
            && self.calls.is_none_or(|most| it.elb_calls <= most)
            && (it.clean, it.lost) == (self.load.nodes, 0)
            && it.busiest_minute <= SHARE_A_MINUTE
            && it.busiest_api_second <= MOST_API_CALLS_A_SECOND
            && it.rival_throttled_percent < self.rival_throttled_percent
    }
}

fn worst(load: Load) -> Measured {
    let run = |phase| on_paused_clock(async { Load { phase, ..load }.set_up().with_offramp().await });
    let worse = |a: Measured, b: Measured| Measured {
        seconds: a.seconds.max(b.seconds),
        elb_calls: a.elb_calls.max(b.elb_calls),
        clean: a.clean.min(b.clean),
        lost: a.lost.max(b.lost),
        rival_throttled_percent: a.rival_throttled_percent.max(b.rival_throttled_percent),
        busiest_minute: a.busiest_minute.max(b.busiest_minute),
        api_calls: a.api_calls.max(b.api_calls),
        busiest_api_second: a.busiest_api_second.max(b.busiest_api_second),
        ..a
    };
    // A run of hours has a dozen handovers of its own.
    let phases = if load.gap * load.nodes as f64 > 3600.0 { &PHASES[..1] } else { &PHASES };
    phases.iter().copied().map(run).reduce(worse).unwrap_or_default()
}

/// `only` is a table (`plain`, `nodes`, `controller`), a row of one (`nodes/pods`), or empty for all. A row that is
/// run alone leaves out its baseline, which takes far longer than it does.
pub(crate) fn table(only: &str) -> bool {
    let (mut verdicts, mut keys, mut baselines) = (Vec::new(), Vec::new(), Vec::new());
    for (table, title, cluster) in [
        ("plain", "Plain instances", Cluster::None),
        ("nodes", "Kubernetes nodes", Cluster::Nodes),
        ("controller", "With a load balancer controller", Cluster::WithController),
    ] {
        let (mut rows, whole) = (rows(cluster), only.is_empty() || only == table);
        keys.extend(rows.iter().map(|row| format!("{table}/{}", row.key)));
        rows.retain(|row| whole || only.split_once('/') == Some((table, row.key)));
        if rows.is_empty() {
            continue;
        }
        header(title, &columns(cluster));
        let (mut all, mut missed) = (Vec::new(), Vec::new());
        for row in rows {
            let measured = worst(row.load);
            let has_baseline = whole && cluster != Cluster::WithController;
            print_row(&row, &measured, has_baseline.then(|| baseline(row.load, &mut baselines)));
            if !row.is_met_by(&measured) {
                missed.push(format!("{} ({measured:?})", row.name));
            }
            all.push(measured);
        }
        let most = |of: fn(&Measured) -> usize| grouped(all.iter().map(of).max().unwrap_or(0) as f64);
        println!(
            "\nThe most in any row: {} load balancer calls in a minute, and {} calls to the API server, {} in a second.",
            most(|measured| measured.busiest_minute),
            most(|measured| measured.api_calls),
            most(|measured| measured.busiest_api_second),
        );
        verdicts.push(conclude(&missed));
    }
    if verdicts.is_empty() {
        eprintln!("there is no table or row {only:?}; the rows are {}", keys.join(", "));
    }
    !verdicts.is_empty() && verdicts.iter().all(|met| *met)
}

fn columns(cluster: Cluster) -> Vec<&'static str> {
    let mut columns = vec!["Nodes x groups", "Time (target)", "ELB calls (target)"];
    columns.extend_from_slice(match cluster {
        Cluster::None => &["Floor", "Baseline time", "Baseline calls"],
        Cluster::Nodes => &["Baseline time"],
        Cluster::WithController => &["Second client throttled"],
    });
    columns
}

/// What our share of the rate limits allows. Either the deregistrations and then the delay take the longest, or all
/// the calls do: a read of every target group, and two more calls for each that holds the nodes.
fn floor(load: Load) -> f64 {
    let deregistering = load.groups.saturating_sub(WRITES.0) as f64 / WRITES.1;
    let calling = (load.all_groups + 2 * load.groups).saturating_sub(CALLS.0) as f64 / CALLS.1;
    calling.max(deregistering + DELAY as f64)
}

/// It has no use for a cluster, so the three tables share each one.
fn baseline(load: Load, known: &mut Vec<(Load, Measured)>) -> Measured {
    let load = Load { cluster: Cluster::None, ..load };
    known.iter().find(|(it, _)| *it == load).map(|(_, measured)| measured.clone()).unwrap_or_else(|| {
        let measured = on_paused_clock(async { load.set_up().with_baseline().await });
        known.push((load, measured.clone()));
        measured
    })
}

fn print_row(row: &Row, measured: &Measured, baseline: Option<Measured>) {
    let target = |most: Option<f64>| most.map(|most| format!(" ({})", grouped(most))).unwrap_or_default();
    let mut cells = vec![
        row.name.to_owned(),
        format!("{} s{}", grouped(measured.seconds), target(row.seconds)),
        format!("{}{}", grouped(measured.elb_calls as f64), target(row.calls.map(|calls| calls as f64))),
    ];
    let [time, calls] = baseline
        .map(|baseline| [format!("{} s", grouped(baseline.seconds)), grouped(baseline.elb_calls as f64)])
        .unwrap_or_default();
    match row.load.cluster {
        Cluster::None => cells.extend([format!("{} s", grouped(floor(row.load))), time, calls]),
        Cluster::Nodes => cells.push(time),
        Cluster::WithController => cells.push(format!("{:.1}%", measured.rival_throttled_percent)),
    }
    println!("| {} |", cells.join(" | "));
}

pub(crate) fn overload() -> bool {
    header(
        "Overload",
        &["Nodes x groups", "Time", "Forced", "Hooks lost", "Largest item", "Memory", "Drain's CPU"],
    );
    let (it, mebibytes, own, run): (Measured, f64, f64, f64) = isolated("drain-case", 500);
    let allowed = template::resource("drain", "Function")["MemorySize"].as_f64().unwrap_or(0.0);
    let met = (it.forced, it.lost) == (500, 0)
        && it.seconds <= 1800.0 + 90.0
        && it.largest_item <= 400 * 1024
        && mebibytes < allowed
        && own <= MOST_OWN_CPU_SECONDS;
    let Measured { seconds, forced, lost, largest_item, .. } = it;
    let (time, kilobytes) = (grouped(seconds), largest_item / 1000);
    println!(
        "| 500 x 3,000 | {time} s | {forced} | {lost} | {kilobytes} KB | {mebibytes:.0} MiB | {own:.0} s |"
    );
    println!("\nWith the simulation, the run took {run:.0} CPU seconds.\n\nTargets: {}", verdict(met));
    met
}

/// Memory is the process's peak, less what the simulated AWS held before the first notice. Drain's CPU time is
/// the run's, times the share of the run that was spent in its code and the SDK.
pub(crate) fn case(nodes: usize) {
    on_paused_clock(async {
        let run = Load::new(nodes, 3000, 0.0).set_up();
        let (before, started) = (memory("self", "VmRSS").unwrap_or(0.0), std::time::Instant::now());
        let measured = run.with_offramp().await;
        let grown = memory("self", "VmHWM").unwrap_or(f64::MAX) - before;
        let cpu = cpu_seconds().unwrap_or(f64::MAX);
        let own = cpu * meter::own_work().div_duration_f64(started.elapsed());
        println!("{}", serde_json::json!((measured, grown, own, cpu)));
    });
}
