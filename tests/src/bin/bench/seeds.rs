//! The storms that check Offramp's steps. One that breaks a check prints its seed, and panics.

use std::ops::Range;

use offramp_tests::storms::{DRAIN, GATE, SWEEP, Storm};

use crate::{grouped, header};

/// Each with the number of seeds that it plays.
const STORMS: [(Storm, u64); 3] = [(DRAIN, 1500), (GATE, 600), (SWEEP, 1000)];
const COLUMNS: [&str; 3] = ["Storm", "Seeds", "What they came to"];

pub(crate) fn table() -> bool {
    header("Storms", &COLUMNS);
    for (storm, end) in &STORMS {
        print_row(storm, 0..*end);
    }
    true
}

/// `None` if there is no such storm.
pub(crate) fn one(name: &str, seeds: Option<Range<u64>>) -> Option<bool> {
    let (storm, end) = STORMS.iter().find(|(storm, _)| storm.name == name)?;
    header("Storms", &COLUMNS);
    print_row(storm, seeds.unwrap_or(0..*end));
    Some(true)
}

fn print_row(storm: &Storm, seeds: Range<u64>) {
    let count = grouped((seeds.end - seeds.start) as f64);
    let tally = storm.run(seeds);
    let seen =
        Vec::from_iter(tally.iter().map(|(what, count)| format!("{what}: {}", grouped(*count as f64))));
    println!("| {} | {count} | {} |", storm.name, seen.join("; "));
}
