//! The counts that are checked in, which may fall and never rise.

use std::{collections::BTreeMap, fmt, ops::Range, path::PathBuf};

use super::{Count, Split};
use crate::process::repository;

/// The seeds that every run of the suite plays, and those that the benchmark does.
pub const SUITES_SEEDS: Range<u64> = 0..300;
pub const BENCHMARKS_SEEDS: Range<u64> = 0..10_000;

const HEADER: &str = "\
# What the traffic's storm counts over each range of seeds. No count may rise.
# `bench ratchet END` rewrites a section, and docs/performance.md says what each count means.
";

pub type Totals = BTreeMap<Count, Split>;

/// A count that is not what the file has.
#[derive(Debug, PartialEq, Eq)]
pub struct Change {
    pub count: Count,
    pub seeds: &'static str,
    pub from: u64,
    pub to: u64,
}

impl Change {
    pub fn is_a_rise(&self) -> bool {
        self.to > self.from
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { count, seeds, from, to } = self;
        let moved = if self.is_a_rise() { "ROSE" } else { "fell" };
        write!(f, "{count} {moved} from {from} to {to}, in the seeds with {seeds}")
    }
}

pub fn changes(before: &Totals, after: &Totals) -> Vec<Change> {
    let mut changes = Vec::new();
    for count in Count::all() {
        let [before, after] = [before, after].map(|totals| totals.get(&count).copied().unwrap_or_default());
        let kinds = [("no fault", before.no_fault, after.no_fault), ("faults", before.faults, after.faults)];
        for (seeds, from, to) in kinds {
            if from != to {
                changes.push(Change { count, seeds, from, to });
            }
        }
    }
    changes
}

/// `None` if the file has no section for these seeds.
pub fn read(seeds: &Range<u64>) -> Option<Totals> {
    sections().remove(&title(seeds))
}

pub fn write(seeds: &Range<u64>, totals: Totals) {
    let mut sections = sections();
    sections.insert(title(seeds), totals);
    let mut text = HEADER.to_owned();
    for (title, totals) in sections {
        text += &format!("\n{title}:\n");
        for (count, Split { no_fault, faults }) in totals {
            text += &format!("  {count}: {{no_fault: {no_fault}, faults: {faults}}}\n");
        }
    }
    std::fs::write(path(), text).expect("the ratchet's file can be written");
}

fn sections() -> BTreeMap<String, Totals> {
    let text = std::fs::read_to_string(path()).expect("the ratchet's file");
    serde_yaml_ng::from_str(&text).expect("the ratchet's file is as `bench ratchet` writes it")
}

fn title(seeds: &Range<u64>) -> String {
    format!("seeds {seeds:?}")
}

fn path() -> PathBuf {
    repository().join("tests/ratchet.yaml")
}
