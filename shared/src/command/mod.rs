//! The reads that only the `offramp` command makes, and the settings that drain leaves for it.

mod nodes;
mod status;

pub use nodes::{Selected, resolve, select};
pub use status::Status;
