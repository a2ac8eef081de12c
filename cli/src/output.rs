//! All that the command prints. Results go to standard output, and progress and errors to standard error.
//!
//! Names, tags and messages come from outside, so every piece of text passes through [`printable`].

use std::{
    fmt::{Arguments, Display},
    io::{self, Write},
    sync::OnceLock,
    time::Duration,
};

use anstyle::{AnsiColor, Style};
use comfy_table::{Table, presets};
use indicatif::ProgressBar;
use offramp_core::text::is_obeyed;
use serde::Serialize;

pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const NOTE: Style = AnsiColor::Yellow.on_default();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const HEADING: Style = Style::new().bold();

/// More lines than this say nothing new.
const MOST_FAILURES: usize = 10;

/// The first failure to write a result. The command goes on, so that no change is left half made.
static UNWRITTEN: OnceLock<io::Error> = OnceLock::new();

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
        self.spinner.suspend(|| to_stderr(format_args!("{}", printable(message))));
    }

    /// Prints `value` for programs, or calls `for_people`. Says whether the result is whole.
    pub fn result(&self, value: &impl Serialize, failures: &[String], for_people: impl FnOnce()) -> bool {
        self.spinner.finish_and_clear();
        if self.json {
            to_stdout(format_args!("{:#}", serde_json::json!(value)));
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
    to_stderr(format_args!("{BAD}error:{BAD:#} {}", printable(message)));
}

/// What the result leaves out, or rests on. It goes with JSON too.
pub fn note(message: impl Display) {
    to_stderr(format_args!("{NOTE}note:{NOTE:#} {}", printable(message)));
}

pub fn to_stdout(line: Arguments<'_>) {
    if UNWRITTEN.get().is_none() {
        wrote(writeln!(anstream::stdout(), "{line}"));
    }
}

fn to_stderr(line: Arguments<'_>) {
    // There is nowhere left to say that this failed.
    writeln!(anstream::stderr(), "{line}").ok();
}

/// Takes the result of a write to standard output.
pub fn wrote(result: io::Result<()>) {
    if let Err(error) = result {
        UNWRITTEN.get_or_init(|| error);
    }
}

/// Why the output is incomplete, if it is. A reader that closed its pipe has all that it wanted.
pub fn failure() -> Option<&'static io::Error> {
    UNWRITTEN.get().filter(|error| error.kind() != io::ErrorKind::BrokenPipe)
}

pub fn line(text: impl Display) {
    to_stdout(format_args!("{}", printable(text)));
}

pub fn styled(style: Style, text: impl Display) {
    to_stdout(format_args!("{style}{}{style:#}", printable(text)));
}

pub fn labelled(style: Style, label: &str, text: impl Display) {
    to_stdout(format_args!("{style}{label}{style:#} {}", printable(text)));
}

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(printable)));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    for (index, row) in table.lines().enumerate() {
        let style = if index == 0 { HEADING } else { Style::new() };
        to_stdout(format_args!("{style}{}{style:#}", row.trim_end()));
    }
}

/// Escapes what a terminal would obey: control characters, and those that reorder text.
fn printable(text: impl Display) -> String {
    text.to_string()
        .chars()
        .map(|c| if is_obeyed(c) { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}
