//! What every departure's steps consult.

use jiff::{SignedDuration, Timestamp};
use offramp_model::{seconds, settings::Settings};

use crate::inventory::Inventory;

/// How often to look at what holds a departure back for an unknown time.
pub(crate) const LOOK_AGAIN: SignedDuration = seconds(5);

#[derive(Debug, Clone, Copy)]
pub(crate) struct Context<'a> {
    pub inventory: &'a Inventory,
    pub settings: &'a Settings,
    pub now: Timestamp,
    departures: i32,
}

impl<'a> Context<'a> {
    pub(crate) fn new(
        inventory: &'a Inventory,
        settings: &'a Settings,
        departures: usize,
        now: Timestamp,
    ) -> Self {
        Self { inventory, settings, now, departures: i32::try_from(departures).unwrap_or(i32::MAX) }
    }

    /// How often to look at a Node whose pods are stopping. Each look takes two calls, and all of them together
    /// should leave most of the API server's limit to evictions.
    pub(super) fn watch_gap(&self) -> SignedDuration {
        (SignedDuration::from_millis(50) * self.departures).max(seconds(1))
    }

    /// The same for asking again for an eviction that was refused.
    pub(super) fn retry_gap(&self) -> SignedDuration {
        (SignedDuration::from_millis(200) * self.departures).max(seconds(5))
    }

    /// And for heartbeats, until we know the hook's timeout. The shortest that there can be is 30 s. Heartbeats go
    /// before reads, so all of them together must leave room for the read that tells us.
    pub(super) fn first_heartbeat_gap(&self) -> SignedDuration {
        (SignedDuration::from_millis(125) * self.departures).max(seconds(10))
    }
}
