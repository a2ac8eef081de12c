//! Draining many nodes by hand: which of them, how many at once, and how much of each load balancer must stay.
//!
//! A [`Rota`] says whose turn it is, from a [`Census`] of the load balancers. What happens to a node once it has its
//! turn is drain's business.

mod census;
mod pace;
mod pool;
mod rota;

pub use census::Census;
pub use pace::{Amount, Pace};
pub use pool::{Absence, caution, is_drained, is_unfinished, not_begun, unrestored};
pub use rota::{Progress, Rota};

#[cfg(test)]
mod cases {
    use jiff::Timestamp;
    use offramp_model::{
        drain::{BalancerId, Cause, Health, Notice, Record, Sighting, Target},
        ids::InstanceId,
        seconds,
    };

    pub(super) fn at(second: u32) -> Timestamp {
        Timestamp::UNIX_EPOCH + seconds(second)
    }

    pub(super) fn node(number: u8) -> InstanceId {
        format!("i-{number:08x}").parse().unwrap()
    }

    pub(super) fn nodes(numbers: impl IntoIterator<Item = u8>) -> Vec<InstanceId> {
        numbers.into_iter().map(node).collect()
    }

    pub(super) fn id(name: &str) -> BalancerId {
        name.to_owned().into()
    }

    pub(super) fn sighted(numbers: impl IntoIterator<Item = u8>, health: Health) -> Vec<Sighting> {
        let target = |instance| Sighting {
            instance: Some(instance),
            target: Target::default(),
            health,
            starting: false,
            shifted: false,
        };
        nodes(numbers).into_iter().map(target).collect()
    }

    pub(super) fn by_hand(number: u8, after: Option<&str>) -> Record {
        Record::new(Notice::new(node(number), at(0), Cause::Manual { group: None }), after, at(1800))
    }
}
