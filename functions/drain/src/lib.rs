//! Takes a leaving instance out of every load balancer, evicts its pods and lets it go.
//!
//! The `engine` crate decides. This one makes the calls.

pub mod by_hand;
pub mod consent;
pub mod fleet;
mod handler;
mod inbox;
mod lease;
mod node_events;
pub mod plans;
mod protection;
mod runner;
mod surges;
mod upkeep;
mod worker;

pub use handler::handle;
pub use upkeep::store_settings;
