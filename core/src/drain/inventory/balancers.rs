//! Every load balancer in the VPC, and what hints at the nodes that each may have.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::{Known, Lookup};
use crate::{
    drain::{
        model::{
            Action, Api, BalancerId, ByBalancer, Failure, Leaving, Listed, Recurring, Removal, Sighting,
            TargetType, Timing,
        },
        rules::{
            deregister::CONTROLLER_QUIET,
            label::{self, TagSample},
        },
    },
    ec2::Tags,
    ids::InstanceId,
};

/// How likely a departing node is to be in a load balancer. It orders the search, and never shortens it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Likelihood {
    Likely,
    Unknown,
    Unlikely,
}

#[derive(Debug, Default)]
pub(crate) struct Balancers {
    known: ByBalancer<BalancerId, Known>,
    /// Indexed by [`Api`].
    listings: [Recurring; 2],
    /// Target groups of instances whose tags have not been asked for.
    untagged: BTreeSet<BalancerId>,
    tags: TagSample,
    /// Those that may have something to deregister.
    with_pending: BTreeSet<BalancerId>,
    census: Census,
    /// The ARNs and names in the cluster's TargetGroupBindings.
    bindings: Lookup<BTreeSet<String>>,
    /// The fingerprints of those in which earlier drains found a node.
    hints: Lookup<BTreeSet<u64>>,
    /// The same, for the drains on this board.
    found: BTreeSet<u64>,
    has_new_hints: bool,
    leaving: Leaving,
    /// Counts the instances that have begun to leave.
    arrivals: usize,
    controller_seen: Option<Timestamp>,
}

/// What kinds there are, which every decision asks.
#[derive(Debug, Default)]
struct Census {
    settling: bool,
    by_address: bool,
    classic: bool,
}

impl Balancers {
    pub fn get(&self, id: &BalancerId) -> Option<&Known> {
        self.known.get(id)
    }

    pub fn all(&self) -> impl ExactSizeIterator<Item = &Known> {
        self.known.values()
    }

    pub fn listing(&self, api: Api) -> &Recurring {
        &self.listings[api as usize]
    }

    pub fn is_listed_since(&self, time: Timestamp) -> bool {
        self.listings.iter().all(|listing| listing.since(time))
    }

    pub fn bindings(&self) -> &Recurring {
        self.bindings.call()
    }

    pub fn hints(&self) -> &Recurring {
        self.hints.call()
    }

    pub fn untagged(&self) -> impl Iterator<Item = &BalancerId> {
        self.untagged.iter()
    }

    pub fn tags(&self) -> TagSample {
        self.tags
    }

    pub fn with_pending(&self) -> impl Iterator<Item = &Known> {
        self.with_pending.iter().filter_map(|id| self.get(id))
    }

    pub fn leaving(&self) -> &Leaving {
        &self.leaving
    }

    pub fn any_settles(&self) -> bool {
        self.census.settling
    }

    pub fn any_is_by_address(&self) -> bool {
        self.census.by_address
    }

    pub fn any_is_classic(&self) -> bool {
        self.census.classic
    }

    pub fn is_controller_at_work(&self, now: Timestamp) -> bool {
        self.controller_seen.is_some_and(|seen| now < seen + CONTROLLER_QUIET)
    }

    fn is_bound(&self, it: &Known) -> bool {
        let bindings = self.bindings.answer();
        !bindings.is_empty() && (bindings.contains(it.id().as_str()) || bindings.contains(it.id().name()))
    }

    /// Whether one of the cluster's controllers is known to manage it.
    pub fn is_managed(&self, it: &Known) -> bool {
        it.tagged() == Some(true) || self.is_bound(it)
    }

    /// Whether the label could take out a Node that began to leave at `since`.
    pub fn is_within_labels_reach(&self, it: &Known, since: Timestamp) -> bool {
        label::acts_on(it.targets(), it.tagged(), self.bindings.since(since).map(|_| self.is_bound(it)))
    }

    /// Whether a recent read showed more healthy instances than have begun to leave since.
    pub fn vouches_for(&self, it: &Known, now: Timestamp) -> bool {
        it.has_reserve(self.arrivals) && !it.read().is_older_than(label::pass(self.known.len()), now)
    }

    pub fn likelihood(&self, it: &Known) -> Likelihood {
        let hinted =
            [self.hints.answer(), &self.found].iter().any(|seen| seen.contains(&it.id().fingerprint()));
        match it.tagged() {
            _ if hinted || (self.is_managed(it) && !it.is_by_address()) => Likelihood::Likely,
            None if self.hints.answer().is_empty() => Likelihood::Unknown,
            _ => Likelihood::Unlikely,
        }
    }

    /// The hints to store, if there is a new one. Those of load balancers that are gone are dropped.
    pub fn new_hints(&self) -> Option<BTreeSet<u64>> {
        let is_hint = |it: &u64| self.found.contains(it) || self.hints.answer().contains(it);
        (self.has_new_hints && self.hints.call().fresh().is_some())
            .then(|| self.known.keys().map(BalancerId::fingerprint).filter(is_hint).collect())
    }

    pub fn begin(&mut self, action: &Action, now: Timestamp) {
        match action {
            Action::List { api, .. } => _ = self.listings[*api as usize].start(true, now),
            Action::ListBindings => self.bindings.begin(now),
            Action::ReadHints => self.hints.begin(now),
            Action::SaveHints(_) => self.has_new_hints = false,
            Action::ReadTags { balancers } => {
                self.tags.asked += balancers.iter().filter(|id| self.untagged.remove(id)).count();
            }
            Action::Read { balancer, .. } => self.update(balancer, |it| it.begin_read(now)),
            Action::ReadDelay { balancer, .. } => self.update(balancer, |it| it.begin_delay_read(now)),
            Action::Deregister { balancer, .. } => self.update(balancer, Known::begin_removal),
            _ => {}
        }
    }

    fn update(&mut self, id: &BalancerId, change: impl FnOnce(&mut Known)) {
        self.known.get_mut(id).map(change);
    }

    fn count(&mut self) {
        let any = |is: fn(&Known) -> bool| self.known.values().any(is);
        self.census = Census {
            settling: any(Known::settles),
            by_address: any(Known::is_by_address),
            classic: any(|it| it.id().api() == Api::Classic),
        };
    }

    pub fn take_leaving(&mut self, leaving: Leaving) {
        self.arrivals += leaving.keys().filter(|instance| !self.leaving.contains_key(instance)).count();
        self.leaving = leaving;
    }

    pub fn note_leaving(&mut self, instance: &InstanceId) {
        if !self.leaving.contains_key(instance) {
            self.leaving.insert(instance.clone(), None);
            self.arrivals += 1;
        }
    }

    /// Gives those that are new.
    pub fn take_listing(
        &mut self,
        api: Api,
        result: Result<Vec<Listed>, Failure>,
        timing: Timing,
    ) -> Vec<BalancerId> {
        let mut new = Vec::new();
        for listed in self.listings[api as usize].finish(result, timing).unwrap_or_default() {
            let id = listed.balancer.id.clone();
            let known = self.known.entry(id.clone()).or_insert_with(|| {
                new.push(id.clone());
                Known::new(id, listed.balancer.settles)
            });
            if api == Api::V2 && known.targets().is_none() && listed.balancer.targets == TargetType::Instance
            {
                self.untagged.insert(known.id().clone());
            }
            known.take_listing(listed);
        }
        self.count();
        new
    }

    /// For one that a record names. Paging can skip a group, so only its own answer shows that it is gone. Gives
    /// the copy of its id that all departures share, and whether it is new.
    pub fn recall(&mut self, id: BalancerId, settles: bool) -> (BalancerId, bool) {
        if let Some(known) = self.known.get(&id) {
            return (known.id().clone(), false);
        }
        self.census.settling |= settles;
        self.census.classic |= id.api() == Api::Classic;
        self.known.insert(id.clone(), Known::new(id.clone(), settles));
        (id, true)
    }

    pub fn forget(&mut self, id: &BalancerId) {
        self.known.remove(id);
        self.untagged.remove(id);
        self.count();
    }

    pub fn take_tags(&mut self, tags: Vec<(BalancerId, Tags)>, cluster: &str) {
        for (id, tags) in tags {
            let tagged = label::is_tagged_for(cluster, &tags);
            self.tags.read += 1;
            self.tags.unmanaged += usize::from(!tagged);
            self.update(&id, |it| it.take_tags(tagged));
        }
    }

    pub fn take_bindings(&mut self, result: Result<BTreeSet<String>, Failure>, timing: Timing) {
        self.bindings.take(result, timing);
    }

    pub fn take_hints(&mut self, result: Result<BTreeSet<u64>, Failure>, timing: Timing) {
        self.hints.take(result, timing);
    }

    pub fn take_read(
        &mut self,
        id: &BalancerId,
        result: Result<Vec<Sighting>, Failure>,
        timing: Timing,
    ) -> Option<Vec<Sighting>> {
        let known = self.known.get_mut(id)?;
        let sightings = known.take_read(result, (&self.leaving, self.arrivals), timing);
        self.census.by_address |= known.is_by_address();
        sightings
    }

    /// `pending` is what the read just taken left to deregister.
    pub fn take_pending(&mut self, id: &BalancerId, pending: Vec<Removal>, now: Timestamp) {
        if !pending.is_empty() && self.found.insert(id.fingerprint()) {
            self.has_new_hints |= !self.hints.answer().contains(&id.fingerprint());
        }
        self.update(id, |it| it.set_pending(pending));
        self.with_pending.insert(id.clone());
        let stale = |id: &BalancerId| self.known.get(id).is_none_or(|it| it.pending(now).is_empty());
        for id in Vec::from_iter(self.with_pending.extract_if(.., stale)) {
            self.update(&id, |it| it.set_pending(Vec::new()));
        }
    }

    /// A labelled Node's target was taken out, and not by us.
    pub fn note_controller(&mut self, now: Timestamp) {
        self.controller_seen = Some(now);
    }

    pub fn take_removal(
        &mut self,
        id: &BalancerId,
        removed: &[InstanceId],
        failure: Option<Failure>,
        timing: Timing,
    ) {
        self.update(id, |it| it.take_removal(removed, failure, timing));
    }

    pub fn take_delay(
        &mut self,
        id: &BalancerId,
        result: Result<u32, Failure>,
        timing: Timing,
    ) -> Option<u32> {
        self.known.get_mut(id)?.take_delay(result, timing)
    }
}
