//! All that the command prints. Results go to standard output, and progress and errors to standard error.
//!
//! Names, tags and messages come from outside, so every piece of text passes through [`printable`].

use std::{
    fmt::{Arguments, Display},
    io::{self, IsTerminal, Write},
    sync::OnceLock,
    time::Duration,
};

use anstyle::{AnsiColor, Style};
use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressStyle};
use offramp_model::text::is_obeyed;
use serde::Serialize;
use serde_json::Value;

pub(crate) const BAD: Style = AnsiColor::Red.on_default().bold();
pub(crate) const NOTE: Style = AnsiColor::Yellow.on_default();
pub(crate) const GOOD: Style = AnsiColor::Green.on_default();
pub(crate) const HEADING: Style = Style::new().bold();

/// Advice is wrapped to fit the narrowest terminal.
pub(crate) const WIDTH: usize = 80;
/// More lines than this say nothing new.
const MOST_FAILURES: usize = 10;

/// The first failure to write a result. The command goes on, so that no change is left half made.
static UNWRITTEN: OnceLock<io::Error> = OnceLock::new();

pub(crate) struct Output {
    json: bool,
    /// Draws nothing unless standard error is a terminal.
    spinner: ProgressBar,
}

impl Output {
    pub(crate) fn new(json: bool) -> Self {
        // A message that wrapped would leave a line behind at each tick.
        let style = ProgressStyle::with_template("{spinner} {wide_msg}").expect("a valid template");
        Self { json, spinner: ProgressBar::new_spinner().with_style(style) }
    }

    pub(crate) fn is_json(&self) -> bool {
        self.json
    }

    /// Says what is taking time.
    pub(crate) fn progress(&self, message: impl Display) {
        if self.spinner.is_finished() {
            self.spinner.reset();
        }
        self.spinner.set_message(printable(message));
        self.spinner.enable_steady_tick(Duration::from_millis(120));
    }

    /// Progress that is worth keeping, terminal or not.
    pub(crate) fn milestone(&self, message: impl Display) {
        self.spinner.suspend(|| to_stderr(format_args!("{}", printable(message))));
    }

    /// What the operator should weigh. It goes with JSON too.
    pub(crate) fn warn(&self, message: impl Display) {
        self.spinner.suspend(|| to_stderr(format_args!("{NOTE}warning:{NOTE:#} {}", printable(message))));
    }

    /// Clears the progress, before anything else is printed.
    pub(crate) fn pause(&self) {
        self.spinner.finish_and_clear();
    }

    /// Anything but a yes is a no. Only for when [`can_ask`].
    pub(crate) fn confirm(&self, question: impl Display) -> bool {
        self.pause();
        let prompt = dialoguer::Input::<String>::new().with_prompt(format!("{} [y/N]", printable(question)));
        let answer = prompt.allow_empty(true).report(true).interact();
        answer.is_ok_and(|it| ["y", "yes"].contains(&it.trim().to_lowercase().as_str()))
    }

    /// Prints `value` for programs, or calls `for_people`. Says whether the result is whole.
    pub(crate) fn result(
        &self,
        value: &impl Serialize,
        failures: &[String],
        for_people: impl FnOnce(),
    ) -> bool {
        self.pause();
        if self.json {
            wrote(write_json(value));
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

/// JSON for a node that was named alone is an object. For several or a selector it is a list, however many match.
pub(crate) fn one_or_all(is_one: bool, mut entries: impl Iterator<Item = Value>) -> Value {
    if is_one { entries.next().unwrap_or_default() } else { entries.collect() }
}

/// Whether a person is at the other end, and no pipe.
pub(crate) fn can_ask() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal() && io::stderr().is_terminal()
}

/// As it is serialised, since a month of records is tens of megabytes.
fn write_json(value: &impl Serialize) -> io::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    serde_json::to_writer_pretty(&mut out, value)?;
    writeln!(out)?;
    out.flush()
}

pub(crate) fn error(message: impl Display) {
    to_stderr(format_args!("{BAD}error:{BAD:#} {}", printable(message)));
}

/// What the result leaves out, or rests on. It goes with JSON too.
pub(crate) fn note(message: impl Display) {
    to_stderr(format_args!("{NOTE}note:{NOTE:#} {}", printable(message)));
}

pub(crate) fn to_stdout(line: Arguments<'_>) {
    if UNWRITTEN.get().is_none() {
        wrote(writeln!(anstream::stdout(), "{line}"));
    }
}

fn to_stderr(line: Arguments<'_>) {
    // There is nowhere left to say that this failed.
    writeln!(anstream::stderr(), "{line}").ok();
}

/// Takes the result of a write to standard output.
pub(crate) fn wrote(result: io::Result<()>) {
    if let Err(error) = result {
        UNWRITTEN.get_or_init(|| error);
    }
}

/// Why the output is incomplete, if it is. A reader that closed its pipe has all that it wanted.
pub(crate) fn failure() -> Option<&'static io::Error> {
    UNWRITTEN.get().filter(|error| error.kind() != io::ErrorKind::BrokenPipe)
}

pub(crate) fn line(text: impl Display) {
    to_stdout(format_args!("{}", printable(text)));
}

pub(crate) fn styled(style: Style, text: impl Display) {
    to_stdout(format_args!("{style}{}{style:#}", printable(text)));
}

pub(crate) fn labelled(style: Style, label: &str, text: impl Display) {
    to_stdout(format_args!("{style}{label}{style:#} {}", printable(text)));
}

pub(crate) fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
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
