//! All that the command prints. Results go to standard output, and progress and errors to standard error.
//!
//! Names, tags and messages come from outside, so every piece of text passes through [`printable`].

use std::{fmt::Display, time::Duration};

use anstream::{eprintln, println};
use anstyle::{AnsiColor, Style};
use comfy_table::{Table, presets};
use indicatif::ProgressBar;
use serde::Serialize;

pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const NOTE: Style = AnsiColor::Yellow.on_default();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const HEADING: Style = Style::new().bold();

/// More lines than this say nothing new.
const MOST_FAILURES: usize = 10;

pub struct Output {
    json: bool,
    /// Draws nothing unless standard error is a terminal.
    spinner: ProgressBar,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self { json, spinner: ProgressBar::new_spinner() }
    }

    /// Says what is taking time.
    pub fn progress(&self, message: impl Display) {
        self.spinner.set_message(printable(message));
        self.spinner.enable_steady_tick(Duration::from_millis(120));
    }

    /// Progress that is worth keeping, terminal or not.
    pub fn milestone(&self, message: impl Display) {
        self.spinner.suspend(|| eprintln!("{}", printable(message)));
    }

    /// Prints `value` for programs, or calls `for_people`. Says whether the result is whole.
    pub fn result(&self, value: &impl Serialize, failures: &[String], for_people: impl FnOnce()) -> bool {
        self.spinner.finish_and_clear();
        if self.json {
            println!("{:#}", serde_json::json!(value));
        } else {
            for_people();
            if !failures.is_empty() {
                styled(NOTE, "This is partial: see the errors below.");
            }
        }
        // One missing right fails many calls in the same way.
        let mut causes = std::collections::HashSet::new();
        let mut distinct = failures
            .iter()
            .filter(|it| causes.insert(it.split_once(": ").map_or(it.as_str(), |(_, cause)| cause)));
        distinct.by_ref().take(MOST_FAILURES).for_each(error);
        if let more @ 1.. = distinct.count() {
            error(format!("and {more} more"));
        }
        failures.is_empty()
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.spinner.finish_and_clear();
    }
}

pub fn error(message: impl Display) {
    eprintln!("{BAD}error:{BAD:#} {}", printable(message));
}

pub fn line(text: impl Display) {
    println!("{}", printable(text));
}

pub fn styled(style: Style, text: impl Display) {
    println!("{style}{}{style:#}", printable(text));
}

pub fn labelled(style: Style, label: &str, text: impl Display) {
    println!("{style}{label}{style:#} {}", printable(text));
}

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(printable)));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    for (index, row) in table.lines().enumerate() {
        let style = if index == 0 { HEADING } else { Style::new() };
        println!("{style}{}{style:#}", row.trim_end());
    }
}

/// Escapes what a terminal would obey: control characters, and those that reorder text.
fn printable(text: impl Display) -> String {
    let obeyed = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.to_string()
        .chars()
        .map(|c| if obeyed(c) { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}
