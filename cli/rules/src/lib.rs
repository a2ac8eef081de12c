//! The decisions that only the `offramp` command makes.

#[cfg(test)]
mod cases;
pub mod errors;
pub mod forecast;
pub mod history;
pub mod last_target;
pub mod manifests;
pub mod names;
pub mod patches;
pub mod setup;
pub mod times;
pub mod wrap;
