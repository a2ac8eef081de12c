//! Drain's DynamoDB table, one type for each kind of item.
//!
//! | `pk` | `sk` | Holds |
//! |---|---|---|
//! | `lease` | `lease` | Who works and until when, or what the last one handed over |
//! | `notice` | The notice's key | A notice whose departure has not ended |
//! | `hold` | The instance id | The gate's hold on a node |
//! | `by-hand` | A number | The turn of a drain by hand that is running |
//! | `hints` | `hints` | The load balancers in which earlier drains found a node |
//! | `stops` | `stops` | The pods behind Services that departures have stopped lately |
//! | `settings` | `settings` | The stack's settings and version, for the command |
//! | `observation` | The time and the instance id | What observe mode would have done |
//! | The instance id | The record's id | A departure's record |
//!
//! Notices are apart from records so that storing one never races with the lease's holder, and so that the
//! holder's frequent look for them reads little.

mod hints;
mod holds;
mod items;
mod lease;
mod notices;
mod observed;
mod records;
mod settings;
mod stops;
mod turns;

use aws_sdk_dynamodb::Client;
pub use holds::Holds;
use items::Items;
pub use items::Readable;
pub use notices::Notices;
pub use observed::Observations;
pub use records::Records;
pub use settings::StackSettings;
pub use stops::RecentStops;
pub use turns::Turns;

pub(crate) use self::hints::Hints;
pub use self::lease::Lease;
use crate::Clock;

#[derive(Clone, Copy)]
pub struct Store<'a>(Items<'a>);

impl<'a> Store<'a> {
    pub fn new(client: &'a Client, name: &'a str, clock: &'a Clock) -> Self {
        Self(Items::new(client, name, clock))
    }

    pub fn notices(&self) -> Notices<'a> {
        Notices(self.0)
    }

    pub fn records(&self) -> Records<'a> {
        Records(self.0)
    }

    pub fn holds(&self) -> Holds<'a> {
        Holds(self.0)
    }

    pub fn turns(&self) -> Turns<'a> {
        Turns(self.0)
    }

    pub fn settings(&self) -> StackSettings<'a> {
        StackSettings(self.0)
    }

    pub fn observations(&self) -> Observations<'a> {
        Observations(self.0)
    }

    pub fn lease(&self) -> Lease<'a> {
        Lease(self.0)
    }

    pub fn stops(&self) -> RecentStops<'a> {
        RecentStops(self.0)
    }

    pub fn hints(&self) -> Hints<'a> {
        Hints(self.0)
    }
}
