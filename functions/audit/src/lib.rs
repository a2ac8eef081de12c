//! Finds nodes with the wrong max-pods, and subnets with no free prefix.

mod aws_node;
mod handler;
pub mod rules;

pub use handler::{Audit, cni, handle, read, run};
