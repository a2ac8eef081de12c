//! The gate's decisions.
//!
//! Whoever drains a node asks the API server first, which asks the gate. If the Node shows that it is leaving, the
//! gate stores a [hold](crate::drain::model::Hold) and answers "not yet" for as long as that is in force. Drain
//! does the rest.
//!
//! A request gives names and nothing else that could cause a hold. Whatever is in doubt is allowed.

mod caps;
mod forecast;
mod memory;
pub mod probe;
mod review;
mod token;
mod verdict;

pub use caps::NodeClaim;
pub use forecast::forecast;
pub use memory::Memory;
pub use probe::CHECKS;
pub use review::{Ask, DRAIN_GROUP, Junk, MOST_BYTES, Review, Subject};
pub use token::Token;
pub use verdict::{Leaving, Pass, Verdict};
