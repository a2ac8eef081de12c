//! Deletes the ENIs that dead nodes left behind.

mod handler;
pub mod rule;

pub use handler::{Effect, Entry, Report, Survey, handle, outlook, run, survey};
