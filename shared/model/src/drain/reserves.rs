//! Who is leaving, and how many more may begin to before a load balancer could miss one of them.
//!
//! A new departure's label can rest on this and not wait for a search of its own. An invocation that runs out of
//! time hands it to the next, or a Node that came just then would wait for every load balancer to be read again.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::BalancerId;
use crate::ids::InstanceId;

/// Every instance that anybody is draining, each with its turn if that is by hand.
pub type Leaving = BTreeMap<InstanceId, Option<u64>>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Reserve {
    read: Timestamp,
    /// The count of arrivals by which every healthy instance of that read could be leaving.
    spent_at: u32,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reserves {
    leaving: Leaving,
    /// Counts the instances that have begun to leave.
    arrivals: u32,
    /// By the load balancer's fingerprint.
    reads: BTreeMap<u64, Reserve>,
}

impl Reserves {
    pub fn leaving(&self) -> &Leaving {
        &self.leaving
    }

    pub fn on_leaving(&mut self, leaving: Leaving) {
        self.arrivals = self.after(leaving.keys().filter(|it| !self.leaving.contains_key(it)).count());
        self.leaving = leaving;
    }

    pub fn note_leaving(&mut self, instance: &InstanceId) {
        if !self.leaving.contains_key(instance) {
            self.leaving.insert(instance.clone(), None);
            self.arrivals = self.after(1);
        }
    }

    /// `staying`: how many healthy instances it showed that are not leaving.
    pub fn on_read(&mut self, id: &BalancerId, staying: usize, read: Timestamp) {
        self.reads.insert(id.fingerprint(), Reserve { read, spent_at: self.after(staying) });
    }

    /// Whether a read from after `oldest` showed more healthy instances than have begun to leave since.
    pub fn vouch_for(&self, id: &BalancerId, oldest: Timestamp) -> bool {
        self.reads.get(&id.fingerprint()).is_some_and(|it| it.read > oldest && self.arrivals < it.spent_at)
    }

    /// Without the reads that vouch for nothing, and those that no clock could have timed yet.
    pub fn between(mut self, oldest: Timestamp, now: Timestamp) -> Self {
        self.reads.retain(|_, it| oldest < it.read && it.read <= now && self.arrivals < it.spent_at);
        self
    }

    fn after(&self, more: usize) -> u32 {
        self.arrivals.saturating_add(more.try_into().unwrap_or(u32::MAX))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        cases::{at, instance},
        drain::stored,
    };

    #[test]
    fn the_next_invocation_counts_only_newcomers_against_a_read_and_trusts_none_from_the_future() {
        let (web, api, mut reserves) =
            ("web".to_owned().into(), "api".to_owned().into(), Reserves::default());
        let leaving = |all: &[u32]| Leaving::from_iter(all.iter().map(|it| (instance(*it), None)));
        reserves.on_leaving(leaving(&[1, 2]));
        reserves.on_read(&web, 2, at(10));
        reserves.on_read(&api, 9, at(99));
        let stored = stored::decode_reserves(stored::FORMAT, &stored::encode_reserves(&reserves));
        let mut next = stored.unwrap().between(at(0), at(20));
        next.on_leaving(leaving(&[1, 2, 3]));
        assert_eq!([&web, &api].map(|it| next.vouch_for(it, at(0))), [true, false]);
        next.on_leaving(leaving(&[3, 4]));
        assert!(!next.vouch_for(&web, at(0)));
    }
}
