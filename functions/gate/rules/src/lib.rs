//! The gate's decisions.
//!
//! Whoever drains a node asks the API server first, which asks the gate. If the Node shows that it is leaving, the
//! gate stores a [hold](offramp_model::drain::Hold) and answers "not yet" for as long as that is in force. Drain
//! does the rest.
//!
//! A request gives names and nothing else that could cause a hold. Whatever is in doubt is allowed.

mod memory;
mod node_claim;
pub mod probe;
mod review;
mod verdict;

pub use memory::Memory;
pub use node_claim::NodeClaim;
pub use probe::CHECKS;
pub use review::{Ask, DRAIN_GROUP, Junk, MOST_BYTES, Review, Subject};
pub use verdict::{Leaving, Pass, Verdict};
