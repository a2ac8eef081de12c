//! Offramp's settings and every decision that it makes.
//!
//! Nothing here calls AWS or Kubernetes, or reads a clock. `offramp-shared` observes the world into
//! these plain values, passes the time in, and carries out what comes back.

pub mod audit;
pub mod caps;
pub mod command;
pub mod doctor;
pub mod drain;
pub mod ec2;
mod eni_kind;
pub mod finding;
pub mod fleet;
pub mod gate;
pub mod ids;
pub mod marks;
pub mod node;
pub mod rate;
pub mod reap;
pub mod scaling;
pub mod selector;
pub mod settings;
pub mod setup;
pub mod stop_delay;
pub mod sweep;
pub mod text;

use jiff::SignedDuration;

/// Whole seconds. A `u32` of them can be added to any plausible time without overflow.
pub const fn seconds(count: u32) -> SignedDuration {
    SignedDuration::from_secs(count as i64)
}
