//! Writes each step as an Event on the Node. They are paced, and one that fails or must wait long is dropped.

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use jiff::{SignedDuration, Timestamp};
use offramp_model::{drain::NodeEvent, seconds};
use offramp_shared::{Offramp, cluster::Workloads, deadline::within};
use tracing::warn;

const GAP: SignedDuration = SignedDuration::from_millis(50);
const LONGEST_QUEUE: SignedDuration = seconds(12);
const TIMEOUT: SignedDuration = seconds(2);

pub(super) struct NodeEvents<'a> {
    offramp: &'a Offramp,
    next_turn: Timestamp,
    writes: FuturesUnordered<BoxFuture<'a, ()>>,
}

impl<'a> NodeEvents<'a> {
    pub(super) fn new(offramp: &'a Offramp) -> Self {
        Self { offramp, next_turn: Timestamp::MIN, writes: FuturesUnordered::new() }
    }

    pub(super) fn push(&mut self, event: NodeEvent) {
        let (clock, now) = (&self.offramp.clock, self.offramp.clock.now());
        let turn = self.next_turn.max(now);
        let Some(cluster) = &self.offramp.cluster else { return };
        if turn >= now + LONGEST_QUEUE {
            return;
        }
        self.next_turn = turn + GAP;
        let write = async move {
            clock.sleep_until(turn).await;
            if let Err(error) = within(clock, turn + TIMEOUT, Workloads(cluster).tell(&event)).await {
                warn!(%error, "an Event is lost");
            }
        };
        self.writes.push(write.boxed());
    }

    pub(super) fn is_empty(&self) -> bool {
        self.writes.is_empty()
    }

    /// Drives the writes, until one has ended. `None` if there are none.
    pub(super) async fn next(&mut self) -> Option<()> {
        self.writes.next().await
    }
}
