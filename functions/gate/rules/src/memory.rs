//! The holds that were in force a moment ago. A party evicts all of a node's pods at once, and again and again.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};
use offramp_model::{drain::Hold, ids::InstanceId, seconds};

/// The longest that a release goes unseen. No party retries more often than every 5 s for long.
const SPAN: SignedDuration = seconds(3);
/// Every party asks again within this.
const LATELY: SignedDuration = seconds(30);

/// By Node name, each with the time of its reading. It never lengthens a hold past its term.
#[derive(Debug, Default)]
pub struct Memory(HashMap<String, (Hold, Timestamp)>);

impl Memory {
    pub fn recall(&self, node: &str, now: Timestamp) -> Option<&Hold> {
        let (hold, read) = self.0.get(node)?;
        (now < *read + SPAN && hold.is_in_force(now)).then_some(hold)
    }

    /// The Node's instance. It is a guess at what to read, and decides nothing.
    pub fn lately_held(&self, node: &str, now: Timestamp) -> Option<&InstanceId> {
        self.0.get(node).filter(|(_, read)| now < *read + LATELY).map(|(hold, _)| hold.instance())
    }

    pub fn keep(&mut self, hold: Hold, read: Timestamp) {
        self.0.retain(|_, (_, earlier)| read < *earlier + LATELY);
        self.0.insert(hold.node().to_owned(), (hold, read));
    }
}

#[cfg(test)]
mod tests {
    use offramp_model::{
        cases::{at, instance},
        node::Sign,
    };

    use super::*;

    #[test]
    fn keeps_a_hold_for_seconds_and_never_past_its_cap() {
        let mut memory = Memory::default();
        let hold = |node: &str, cap| Hold::new(instance(1), node.into(), Sign::Cordon, at(cap), at(0));
        memory.keep(hold("long", 420), at(10));
        memory.keep(hold("short", 11), at(10));
        let recalled = [("long", 12), ("long", 13), ("short", 10), ("short", 11), ("other", 10)];
        assert_eq!(
            recalled.map(|(node, now)| memory.recall(node, at(now)).is_some()),
            [true, false, true, false, false]
        );
        assert_eq!([39, 40].map(|now| memory.lately_held("long", at(now)).is_some()), [true, false]);
        memory.keep(hold("later", 420), at(40));
        assert_eq!(memory.0.len(), 1);
    }
}
