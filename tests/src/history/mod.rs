//! Made-up fortnights of errors and departures, whose truth is known, for `offramp errors`.

mod account;
mod fortnight;
mod trials;

pub use fortnight::Fortnight;
pub use trials::{Tally, Trial, cost_of_judging};
