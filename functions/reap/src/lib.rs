//! Removes the stale pods of a node that died without our hook.

mod handler;
pub mod rule;

pub use handler::{MOST_AT_ONCE, Memory, handle};
