//! What `offramp status` makes of the records: a summary of each, a filter, and the newest of those that pass.

mod filter;
mod listing;
mod stalled;
mod summary;

pub use filter::Filter;
pub use listing::Listing;
pub use stalled::{Stalled, Trace};
pub use summary::{Hold, Moment, Pod, Summary};
