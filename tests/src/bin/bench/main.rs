//! `make bench`. Each part prints its Markdown tables as docs/performance.md shows them, and then its verdict.
//!
//! A case whose memory is reported runs in a process of its own, started with the case's name.

mod binaries;
mod doctor;
mod drain;
mod errors;
mod fleet;
mod gate;
mod judge;
mod reap;
mod seeds;
mod status;
mod sweep;
mod traffic;
mod turns;

use std::{
    ops::Range,
    process::{Command, ExitCode},
};

use offramp_tests::storms::{Plot, traffic::ratchet::BENCHMARKS_SEEDS};

const USAGE: &str = "\
usage: bench [PART]

With no part, it runs these:
  traffic | judge [SEEDS] | labels [SEEDS] | drain [TABLE[/ROW]] | turns | fleet | overload | gate | floods | seeds [STORM [SEEDS]]
  sweep | binaries | reap | status | doctor | errors [rates | growth | run]

For the traffic's storm:
  judge [SEEDS]     print its tables, and fail if a count is above the ratchet's
  list [SEEDS]      the same, and name the seeds behind each count
  ratchet [SEEDS]   the same, and write the counts to the ratchet's file
  story SEED        tell all that happens in one seed
  ideal [SEEDS]     check that the ideal drainer, given every power, loses nothing
  labels [SEEDS]    judge the same seeds with stop delays and surges; `labels list` and `labels story` are as above

SEEDS is END, or FIRST..END. STORM is drain, gate or sweep.";

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match run(&Vec::from_iter(arguments.iter().map(String::as_str))) {
        Some(true) => ExitCode::SUCCESS,
        Some(false) => ExitCode::FAILURE,
        None => {
            eprintln!("{USAGE}");
            ExitCode::from(2)
        }
    }
}

/// Says whether every target was met. `None` if the arguments make no sense.
fn run(arguments: &[&str]) -> Option<bool> {
    let met = match *arguments {
        [] => everything(),
        ["help"] => {
            println!("{USAGE}");
            true
        }
        ["traffic"] => traffic::ways(),
        ["judge", ref seeds @ ..] => judge::judge(range(seeds)?),
        ["list", ref seeds @ ..] => judge::list(range(seeds)?),
        ["ratchet", ref seeds @ ..] => judge::rewrite(range(seeds)?),
        ["ideal", ref seeds @ ..] => judge::ideal(range(seeds)?),
        ["story", seed] => judge::story(Plot::of_seed(seed.parse().ok()?)),
        ["labels", "story", seed] => judge::story(Plot::of_seed(seed.parse().ok()?).with_both_labels()),
        ["labels", "list", ref seeds @ ..] => judge::list_with_both_labels(range(seeds)?),
        ["labels", ref seeds @ ..] => judge::both_labels(range(seeds)?),
        ["drain"] => drain::table(""),
        ["drain", only] => drain::table(only),
        ["turns"] => turns::table(),
        ["overload"] => drain::overload(),
        ["fleet"] => fleet::table(),
        ["sweep"] => sweep::table(),
        ["binaries"] => in_real_time(binaries::table()),
        ["gate"] => in_real_time(gate::reviews()) & gate::floods(),
        ["floods"] => gate::floods(),
        ["reap"] => in_real_time(reap::table()),
        ["status"] => in_real_time(status::table()),
        ["doctor"] => in_real_time(doctor::table()),
        ["errors"] => errors::rates() & errors::growth() & in_real_time(errors::large_account()),
        ["errors", "rates"] => errors::rates(),
        ["errors", "growth"] => errors::growth(),
        ["errors", "run"] => in_real_time(errors::large_account()),
        ["seeds"] => seeds::table(),
        ["seeds", storm] => seeds::one(storm, None)?,
        ["seeds", storm, seeds] => seeds::one(storm, Some(range(&[seeds])?))?,
        ["drain-case", nodes] => {
            drain::case(nodes.parse().ok()?);
            true
        }
        ["sweep-case", count] => {
            sweep::case(count.parse().ok()?);
            true
        }
        _ => return None,
    };
    Some(met)
}

/// In the order of docs/performance.md. A part that misses its target does not stop the others.
fn everything() -> bool {
    traffic::ways()
        & judge::judge(BENCHMARKS_SEEDS)
        & judge::both_labels(BENCHMARKS_SEEDS)
        & drain::table("")
        & turns::table()
        & fleet::table()
        & drain::overload()
        & in_real_time(gate::reviews())
        & gate::floods()
        & seeds::table()
        & sweep::table()
        & in_real_time(binaries::table())
        & in_real_time(reap::table())
        & in_real_time(status::table())
        & in_real_time(doctor::table())
        & errors::rates()
        & errors::growth()
        & in_real_time(errors::large_account())
}

/// `END` or `FIRST..END`, which must hold a seed.
fn range(arguments: &[&str]) -> Option<Range<u64>> {
    let (first, end) = match arguments {
        [] => return Some(BENCHMARKS_SEEDS),
        [text] => text.split_once("..").unwrap_or(("0", text)),
        _ => return None,
    };
    let seeds = first.parse().ok()?..end.parse().ok()?;
    (!seeds.is_empty()).then_some(seeds)
}

fn in_real_time(part: impl Future<Output = bool>) -> bool {
    tokio::runtime::Runtime::new().expect("a runtime").block_on(part)
}

/// Runs one case in a process of its own, and reads what it prints.
fn isolated<T: serde::de::DeserializeOwned>(case: &str, argument: usize) -> T {
    let mut command = Command::new(std::env::current_exe().expect("our own path"));
    let output = command.args([case, &argument.to_string()]).stderr(std::process::Stdio::inherit()).output();
    serde_json::from_slice(&output.expect("the case starts").stdout).expect("the case ends well")
}

fn header(title: &str, columns: &[&str]) {
    println!("\n### {title}\n\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

/// Rounded, and with a comma between the thousands.
fn grouped(number: f64) -> String {
    let digits = format!("{:.0}", number.abs());
    let mut text = String::from(if number.round() < 0.0 { "-" } else { "" });
    for (index, digit) in digits.chars().enumerate() {
        if index > 0 && (digits.len() - index).is_multiple_of(3) {
            text.push(',');
        }
        text.push(digit);
    }
    text
}

/// Ends a table with the names of the rows that missed their targets. Says whether none did.
fn conclude(missed: &[String]) -> bool {
    if missed.is_empty() {
        println!("\nTargets: met");
    } else {
        println!("\nTargets: MISSED by {}", missed.join("; "));
    }
    missed.is_empty()
}

fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "MISSED" }
}
