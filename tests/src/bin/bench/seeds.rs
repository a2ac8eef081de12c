//! The storms that check Offramp's steps. A seed that breaks a check is a missed target.

use std::ops::Range;

use offramp_tests::storms::{DRAIN, GATE, SWEEP, Storm};

use crate::{conclude, grouped, header};

/// Each with the number of seeds that it plays.
const STORMS: [(Storm, u64); 3] = [(DRAIN, 1500), (GATE, 600), (SWEEP, 1000)];
const COLUMNS: [&str; 3] = ["Storm", "Seeds", "What they came to"];

pub(crate) fn table() -> bool {
    header("Storms", &COLUMNS);
    conclude(&Vec::from_iter(STORMS.iter().flat_map(|(storm, end)| print_row(storm, 0..*end))))
}

/// `None` if there is no such storm.
pub(crate) fn one(name: &str, seeds: Option<Range<u64>>) -> Option<bool> {
    let (storm, end) = STORMS.iter().find(|(storm, _)| storm.name == name)?;
    header("Storms", &COLUMNS);
    Some(conclude(&print_row(storm, seeds.unwrap_or(0..*end))))
}

/// Names the seeds that failed.
fn print_row(storm: &Storm, seeds: Range<u64>) -> Vec<String> {
    let count = grouped((seeds.end - seeds.start) as f64);
    let (tally, failed) = storm.count(seeds);
    let seen =
        Vec::from_iter(tally.iter().map(|(what, count)| format!("{what}: {}", grouped(*count as f64))));
    println!("| {} | {count} | {} |", storm.name, seen.join("; "));
    failed.iter().map(|seed| format!("seed {seed} of the {} storm", storm.name)).collect()
}
