//! The tied pods of all departures, which Kubernetes counts as serving whether or not they are.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use offramp_model::{drain::BalancerId, ids::InstanceId, seconds};

/// A pod counts for this long after its departure last showed it. Another tool evicts a held node's pods up to 10 s
/// after we let go, and its budget and its replacement take a moment to show that.
const LINGER: SignedDuration = seconds(15);

/// Orders departures: first come, first served.
pub(crate) type Arrival = (Timestamp, InstanceId);

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct TiedPod {
    /// Those that cover it, as `namespace/name`.
    pub budgets: Vec<String>,
    pub balancers: BTreeSet<BalancerId>,
    /// Its node has begun to leave.
    pub is_out: bool,
}

#[derive(Debug, Default)]
pub(crate) struct TiedPods {
    /// By departure and UID, each with when it was last shown.
    pods: BTreeMap<Arrival, BTreeMap<String, (TiedPod, Timestamp)>>,
    /// The departures that have yet to learn which of their pods are tied.
    unknown: BTreeSet<Arrival>,
}

impl TiedPods {
    /// Forgets what no listing that is still in use could have missed.
    pub(crate) fn begin_decision(&mut self, now: Timestamp) {
        self.pods.values_mut().for_each(|pods| pods.retain(|_, (_, seen)| now < *seen + LINGER * 4));
        self.pods.retain(|_, pods| !pods.is_empty());
        self.unknown.clear();
    }

    /// Departures say this in their order, so each has heard from all before it.
    pub(crate) fn note(&mut self, of: Arrival, pods: Option<Vec<(String, TiedPod)>>, now: Timestamp) {
        match pods {
            None => _ = self.unknown.insert(of),
            Some(pods) if pods.is_empty() => {}
            Some(pods) => {
                self.pods.entry(of).or_default().extend(pods.into_iter().map(|(uid, it)| (uid, (it, now))))
            }
        }
    }

    pub(crate) fn is_any_unknown(&self) -> bool {
        !self.unknown.is_empty()
    }

    /// Those of other departures that count at that time, each with whether its departure came first.
    fn others<'a>(
        &'a self,
        ours: &'a Arrival,
        at: Timestamp,
    ) -> impl Iterator<Item = (&'a str, &'a TiedPod, bool)> {
        let others = self.pods.iter().filter(move |(of, _)| of.1 != ours.1);
        others.flat_map(move |(of, pods)| {
            pods.iter()
                .filter(move |(_, (_, seen))| at < *seen + LINGER)
                .map(move |(uid, (it, _))| (&**uid, it, of < ours))
        })
    }

    /// The pods on which a budget, as it was listed then, is spent or promised.
    pub(crate) fn taken<'a>(
        &'a self,
        budget: &str,
        ours: &'a Arrival,
        listed: Timestamp,
    ) -> BTreeSet<&'a str> {
        let counts = |(_, it, earlier): &(_, &TiedPod, bool)| {
            (it.is_out || *earlier) && it.budgets.iter().any(|its| its == budget)
        };
        self.others(ours, listed).filter(counts).map(|(uid, ..)| uid).collect()
    }

    /// Whether an earlier departure has yet to evict a pod behind that load balancer, or has only just done so.
    pub(crate) fn is_replacing(&self, id: &BalancerId, ours: &Arrival, now: Timestamp) -> bool {
        self.others(ours, now).any(|(_, it, earlier)| earlier && it.balancers.contains(id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cases::{at, instance};

    #[test]
    fn counts_those_that_are_out_or_came_first_until_a_listing_must_show_their_eviction() {
        let (mut all, web) = (TiedPods::default(), BalancerId::from("web".to_owned()));
        let arrival = |number| (at(number), instance(number));
        for (number, is_out) in [(1, false), (2, true), (3, false), (4, true)] {
            let pod = TiedPod { budgets: vec!["shop/web".into()], balancers: [web.clone()].into(), is_out };
            all.note(arrival(number), Some(vec![(number.to_string(), pod)]), at(100));
        }
        assert_eq!([1, 2, 3, 4].map(|it| all.taken("shop/web", &arrival(it), at(114)).len()), [2, 2, 3, 3]);
        assert_eq!(
            [("shop/web", 115), ("shop/db", 100)]
                .map(|(name, listed)| all.taken(name, &arrival(3), at(listed)).len()),
            [0, 0]
        );
        let replacing =
            [(1, 100), (2, 114), (2, 115)].map(|(it, now)| all.is_replacing(&web, &arrival(it), at(now)));
        assert_eq!(replacing, [false, true, false]);
    }
}
