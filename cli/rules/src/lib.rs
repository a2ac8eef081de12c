//! The decisions that only the `offramp` command makes.

#[cfg(test)]
mod cases;
pub mod errors;
pub mod forecast;
pub mod history;
pub mod manifests;
pub mod names;
pub mod times;
