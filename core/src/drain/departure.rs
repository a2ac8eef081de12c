//! One leaving of one instance: its record, and what this invocation alone knows of it.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};

use super::{Addresses, BalancerId, Failure, NodeView, Record, Refusal, Step, Trigger};
use crate::{marks::Why, node::PodId, rate::Urgency, seconds};

/// Doubles with each failure in a row.
const FIRST_RETRY: SignedDuration = seconds(1);
const LONGEST_RETRY: SignedDuration = seconds(16);

/// A call that is made again and again, one at a time.
#[derive(Debug, Clone, Default)]
pub(super) struct Errand {
    pub busy: bool,
    /// When the latest success began: its answer is at least that fresh.
    pub fresh: Option<Timestamp>,
    pub failure: Option<Failure>,
    failures: u32,
    retry_at: Timestamp,
}

impl Errand {
    pub fn is_free(&self, now: Timestamp) -> bool {
        !self.busy && now >= self.retry_at
    }

    pub fn since(&self, time: Timestamp) -> bool {
        self.fresh.is_some_and(|fresh| fresh >= time)
    }

    pub fn is_older_than(&self, age: SignedDuration, now: Timestamp) -> bool {
        self.fresh.is_none_or(|fresh| now.duration_since(fresh) >= age)
    }

    /// Claims the errand if it is `wanted` and free.
    pub fn start(&mut self, wanted: bool, now: Timestamp) -> bool {
        let starts = wanted && self.is_free(now);
        self.busy |= starts;
        starts
    }

    pub fn finish<T>(&mut self, result: Result<T, Failure>, began: Timestamp, now: Timestamp) -> Option<T> {
        match result {
            Ok(value) => {
                *self = Self { fresh: Some(began), ..Self::default() };
                Some(value)
            }
            Err(failure) => {
                self.retry_at = now + (FIRST_RETRY * (1 << self.failures.min(8))).min(LONGEST_RETRY);
                (self.busy, self.failure, self.failures) = (false, Some(failure), self.failures + 1);
                None
            }
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum NodeState {
    /// Not looked up yet, or the cluster does not answer. This is not "no such Node".
    Unknown,
    Absent,
    Named(String),
    Seen(Box<NodeView>),
}

#[derive(Debug)]
pub(super) struct Departure {
    pub record: Record,
    /// When this invocation took it on. Earlier reads say nothing of it.
    pub joined: Timestamp,
    /// It is only being looked at, and never deregisters.
    pub supposed: bool,
    pub unread: BTreeSet<BalancerId>,
    /// Since when no known balancer has held it back.
    pub clear_since: Option<Timestamp>,
    /// Since when only the exclusion label has kept it from deregistering.
    pub label_wanted: Option<Timestamp>,
    /// Since when nothing has been left to do.
    pub done_since: Option<Timestamp>,
    pub decided_at: Option<Timestamp>,

    pub addresses: Option<(Timestamp, Addresses)>,
    /// Whether `record.addresses` is a full answer, so that `ip` groups can be searched.
    pub claims_known: bool,

    pub node: NodeState,
    pub inspect: Errand,
    pub change: Errand,
    /// When the latest change ended. A view from before then is outdated.
    pub changed_at: Timestamp,
    pub refusals: BTreeMap<PodId, Refusal>,

    /// The revision in the table when it was loaded.
    pub loaded: u64,
    /// Counts changes to the record; `saved` is the count that the table has.
    pub version: u32,
    pub saved: u32,
    /// The version that something is waiting to see stored.
    pub awaited: u32,
    pub save: Errand,

    pub heartbeat_every: SignedDuration,
    pub heartbeat: Errand,
    pub complete: Errand,
    pub reported: BTreeSet<Step>,
    pub described: Timestamp,
    pub overdue_reported: Option<Timestamp>,
}

impl Departure {
    pub fn new(record: Record, loaded: u64, has_cluster: bool, now: Timestamp) -> Self {
        Self {
            joined: now,
            supposed: false,
            unread: BTreeSet::new(),
            clear_since: None,
            label_wanted: None,
            done_since: None,
            decided_at: record.outcome.map(|_| now),
            addresses: None,
            claims_known: false,
            node: if has_cluster { NodeState::Unknown } else { NodeState::Absent },
            inspect: Errand::default(),
            change: Errand::default(),
            changed_at: now,
            refusals: BTreeMap::new(),
            loaded,
            version: 1,
            saved: 0,
            awaited: 1,
            save: Errand::default(),
            heartbeat_every: seconds(10),
            heartbeat: Errand::default(),
            complete: Errand::default(),
            reported: record.steps.keys().copied().filter(|_| loaded > 0).collect(),
            described: now,
            overdue_reported: None,
            record,
        }
    }

    /// The record has changed, and should be stored before long.
    pub fn touch(&mut self) {
        self.version += 1;
    }

    /// The record has changed, and something waits until that is stored.
    pub fn touch_and_await(&mut self) -> u32 {
        self.touch();
        self.awaited = self.version;
        self.version
    }

    pub fn reach(&mut self, step: Step, now: Timestamp) {
        if !self.record.reached(step) {
            self.record.steps.insert(step, now);
            self.touch();
        }
    }

    pub fn is_working(&self) -> bool {
        self.record.outcome.is_none()
    }

    pub fn is_spot(&self) -> bool {
        self.record.reclaim_at().is_some()
    }

    pub fn urgency(&self) -> Urgency {
        if self.is_spot() { Urgency::Urgent } else { Urgency::Ordinary }
    }

    pub fn why(&self) -> Why {
        /// Auto Scaling takes a while to see that a spot instance is gone.
        const REPLACEMENT_LAG: SignedDuration = seconds(300);
        match self.record.reclaim_at() {
            Some(reclaim_at) => Why::SpotUntil(reclaim_at + REPLACEMENT_LAG),
            None if self.record.trigger() == Trigger::Manual => Why::Manual,
            None => Why::Leaving,
        }
    }

    /// A safety margin of `most`, or less in a short drain.
    pub fn margin(&self, most: SignedDuration) -> SignedDuration {
        most.min(self.record.span() / 10)
    }

    pub fn view(&self) -> Option<&NodeView> {
        match &self.node {
            NodeState::Seen(view) => Some(view),
            _ => None,
        }
    }
}
