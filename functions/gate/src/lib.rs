//! Makes the tools that drain nodes wait for drain. The `rules` crate decides.

mod admission;
mod doctor;
mod handler;
mod url;

pub use doctor::examine;
pub use handler::{Recent, handle, release, require};
