//! The plain values that all of Offramp shares: ids, settings, what it reads of AWS and Kubernetes, and all that it stores.
//!
//! Nothing here calls AWS or Kubernetes, or reads a clock.

pub mod caps;
pub mod cases;
pub mod deployment;
pub mod drain;
pub mod ec2;
pub mod eni_kind;
pub mod finding;
pub mod ids;
pub mod marks;
pub mod node;
pub mod observed;
pub mod protection;
pub mod rate;
pub mod routes;
pub mod scaling;
pub mod selector;
pub mod settings;
pub mod setup;
pub mod shell;
pub mod stop_delay;
pub mod surge;
pub mod text;
pub mod token;
pub mod verdict;

use jiff::SignedDuration;

/// Whole seconds. A `u32` of them can be added to any plausible time without overflow.
pub const fn seconds(count: u32) -> SignedDuration {
    SignedDuration::from_secs(count as i64)
}
