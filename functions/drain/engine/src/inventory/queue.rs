//! What each departure on the board has taken, and what it waits for.
//!
//! The departures decide one after the other, and each tells this at once. So the first that can go has gone when the next
//! is asked, and one that cannot holds up nobody.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{BalancerId, Leaving, Record, Step},
    ids::InstanceId,
    node::PodId,
    seconds,
};

use crate::rules::queue::Pool;

/// A pod counts for this long after it was last seen running. Another tool evicts a held node's pods up to 10 s after we let
/// go, and the budget and the replacement take a moment to show that.
const LINGER: SignedDuration = seconds(15);
/// No listing that is still in use is older.
const FORGET_AFTER: SignedDuration = seconds(60);

/// How far a departure has come with the pools that it takes from all at once.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Standing {
    #[default]
    Waiting,
    Admitted,
    /// A label or a taint has its controller take it out.
    Labelled,
}

/// What one departure tells the others.
#[derive(Debug, Clone, Default)]
pub(crate) struct Claim {
    pub standing: Standing,
    /// It is gone in two minutes, so only another such may count on it.
    pub is_reclaimed: bool,
    /// It has yet to learn which of its pods are tied.
    pub lacks_ties: bool,
    /// The load balancers that it leaves although only other departures serve them.
    pub leaves: BTreeSet<BalancerId>,
    pub awaits: BTreeSet<Pool>,
}

impl Claim {
    /// Until its first decision. An earlier invocation may have admitted it.
    pub(crate) fn of_newcomer(record: &Record) -> Self {
        let standing = if record.reached(Step::Excluded) { Standing::Labelled } else { Standing::Waiting };
        Self { standing, lacks_ties: true, ..Self::default() }
    }
}

/// A pod that is out of service, or has been told to stop.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct TakenPod {
    pub id: PodId,
    /// Those that may still count it.
    pub pools: Vec<Pool>,
    /// Those that are owed its replacement.
    pub owes: Vec<Pool>,
    /// The latest time at which it is known to have run.
    pub ran_at: Timestamp,
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    claims: BTreeMap<InstanceId, Claim>,
    pods: BTreeMap<InstanceId, BTreeMap<String, TakenPod>>,
}

impl Queue {
    pub(crate) fn note(&mut self, instance: &InstanceId, claim: Claim, pods: Vec<TakenPod>) {
        self.claims.insert(instance.clone(), claim);
        for pod in pods {
            self.pods.entry(instance.clone()).or_default().insert(pod.id.uid.clone(), pod);
        }
    }

    /// Its pods go on counting for a while.
    pub(crate) fn leave(&mut self, instance: &InstanceId) {
        self.claims.remove(instance);
    }

    pub(crate) fn forget_old(&mut self, now: Timestamp) {
        for pods in self.pods.values_mut() {
            pods.retain(|_, pod| now < pod.ran_at + FORGET_AFTER);
        }
        self.pods.retain(|_, pods| !pods.is_empty());
    }

    pub(crate) fn claim(&self, instance: &InstanceId) -> Option<&Claim> {
        self.claims.get(instance)
    }

    pub(crate) fn lacks_ties(&self) -> bool {
        self.claims.values().any(|claim| claim.lacks_ties)
    }

    /// Whether a departure other than that one waits for room in the pool.
    pub(crate) fn is_awaited(&self, pool: &Pool, not_by: &InstanceId) -> bool {
        self.claims.iter().any(|(instance, claim)| instance != not_by && claim.awaits.contains(pool))
    }

    /// The pods that the pool may still count, each with its instance.
    pub(crate) fn taken<'a>(
        &'a self,
        pool: &'a Pool,
    ) -> impl Iterator<Item = (&'a InstanceId, &'a TakenPod)> {
        self.all().filter(move |(_, pod)| pod.pools.contains(pool))
    }

    /// The instances that owe the pool a replacement which a listing from that time could not show yet.
    pub(crate) fn owing<'a>(
        &'a self,
        pool: &'a Pool,
        listed: Timestamp,
    ) -> impl Iterator<Item = &'a InstanceId> {
        let owes = move |pod: &TakenPod| pod.may_be_missed_by(listed) && pod.owes.contains(pool);
        self.all().filter(move |(_, pod)| owes(pod)).map(|(instance, _)| instance)
    }

    fn all(&self) -> impl Iterator<Item = (&InstanceId, &TakenPod)> {
        self.pods.iter().flat_map(|(instance, pods)| pods.values().map(move |pod| (instance, pod)))
    }

    /// Whether `ours` must count as gone an instance that another process is draining, and whose claim it cannot see.
    ///
    /// The function goes first, and counts on no command. Commands go by their turns in the table. A command counts on a
    /// later one only if that counts all of this command's admitted nodes as gone.
    pub(crate) fn yields_to(&self, other: &InstanceId, ours: &InstanceId, leaving: &Leaving) -> bool {
        let turn = |instance: &InstanceId| leaving.get(instance).copied().flatten();
        let (Some(own_turn), Some(other_turn)) = (turn(ours), turn(other)) else { return true };
        let admitted = self.claims.iter().filter(|(_, claim)| claim.standing != Standing::Waiting);
        other_turn < admitted.filter_map(|(instance, _)| turn(instance)).fold(own_turn, u64::max)
    }
}

impl TakenPod {
    /// Whether a listing from that time may show neither its stop nor its replacement.
    pub(crate) fn may_be_missed_by(&self, listed: Timestamp) -> bool {
        listed < self.ran_at + LINGER
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cases::{at, instance};

    #[test]
    fn a_pod_is_owed_until_a_listing_must_show_its_replacement_even_if_its_departure_has_ended() {
        let (mut queue, web) = (Queue::default(), Pool::Service("shop/web".into()));
        let pod =
            TakenPod { id: PodId::default(), pools: Vec::new(), owes: vec![web.clone()], ran_at: at(100) };
        queue.note(&instance(1), Claim::default(), vec![pod]);
        queue.leave(&instance(1));
        assert_eq!([114, 115].map(|listed| queue.owing(&web, at(listed)).count()), [1, 0]);
        queue.forget_old(at(160));
        assert_eq!(queue.owing(&web, at(0)).count(), 0);
    }

    #[test]
    fn a_command_counts_only_on_a_turn_that_is_later_than_all_that_it_has_admitted() {
        let turns = [(1, Some(1)), (2, Some(2)), (3, Some(3)), (4, None)];
        let leaving = Leaving::from(turns.map(|(number, turn)| (instance(number), turn)));
        let mut queue = Queue::default();
        let yields =
            |queue: &Queue, ours, other| queue.yields_to(&instance(other), &instance(ours), &leaving);
        assert_eq!(
            [(1, 2), (2, 1), (1, 4), (4, 1)].map(|(ours, other)| yields(&queue, ours, other)),
            [false, true, true, true]
        );
        queue.note(&instance(3), Claim { standing: Standing::Admitted, ..Claim::default() }, Vec::new());
        assert!(yields(&queue, 1, 2));
    }
}
