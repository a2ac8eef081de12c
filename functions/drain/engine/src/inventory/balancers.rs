//! Every load balancer in the VPC, and what hints at the nodes that each may have.

use std::collections::BTreeSet;

use jiff::Timestamp;
use offramp_model::{
    drain::{Api, Balancer, BalancerId, ByBalancer, Leaving, Removal, Reserves, Sighting, TargetType},
    ec2::Tags,
    routes::{self, Bindings},
};

use super::{BalancerState, Lookup};
use crate::{
    action::{Action, Failure},
    blocker::Blocker,
    recurring::{Recurring, Timing},
    rules::reach::{self, TagSample},
    wait::{Need, Progress, Wait},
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
    known: ByBalancer<BalancerState>,
    /// The `ip` target groups of other VPCs. One is searched only once a TargetGroupBinding is seen to name it.
    elsewhere: Vec<Balancer>,
    /// Those that its targets have on instances.
    ports: BTreeSet<u16>,
    /// Indexed by [`Api`].
    listings: [Recurring; 2],
    /// Target groups of instances whose tags have not been asked for.
    untagged: BTreeSet<BalancerId>,
    tags: TagSample,
    /// Those that may have something to deregister.
    with_pending: BTreeSet<BalancerId>,
    kinds: Kinds,
    pub bindings: Lookup<Bindings>,
    /// The fingerprints of those in which earlier drains found a node.
    pub hints: Lookup<BTreeSet<u64>>,
    /// The same, for the drains on this board.
    found: BTreeSet<u64>,
    has_new_hints: bool,
    pub reserves: Reserves,
    controller_seen: Option<Timestamp>,
}

/// What kinds there are, which every decision asks.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Kinds {
    pub settling: bool,
    pub by_address: bool,
    pub classic: bool,
}

impl Kinds {
    fn and(self, balancer: &BalancerState) -> Self {
        Self {
            settling: self.settling || balancer.settles(),
            by_address: self.by_address || balancer.is_by_address(),
            classic: self.classic || balancer.id().api() == Api::Classic,
        }
    }
}

impl Balancers {
    pub(crate) fn get(&self, id: &BalancerId) -> Option<&BalancerState> {
        self.known.get(id)
    }

    pub(crate) fn get_mut(&mut self, id: &BalancerId) -> Option<&mut BalancerState> {
        self.known.get_mut(id)
    }

    pub(crate) fn all(&self) -> impl ExactSizeIterator<Item = &BalancerState> {
        self.known.values()
    }

    pub(crate) fn listing(&self, api: Api) -> &Recurring {
        &self.listings[api as usize]
    }

    pub(crate) fn is_listed_since(&self, time: Timestamp) -> bool {
        self.listings.iter().all(|listing| listing.succeeded_since(time))
    }

    /// Done once both kinds have been listed since then.
    pub(crate) fn wait_for_listing(&self, since: Timestamp) -> Progress {
        let mut why = Vec::new();
        for api in Api::BOTH {
            if !self.listing(api).succeeded_since(since) {
                why.push(Blocker::Unlisted { api, failure: self.listing(api).failure().cloned() });
            }
        }
        Wait::on_any(why).map_or(Ok(()), |wait| wait.needing([Need::Balancers(since)]).pause())
    }

    pub(crate) fn untagged(&self) -> impl Iterator<Item = &BalancerId> {
        self.untagged.iter()
    }

    pub(crate) fn tags(&self) -> TagSample {
        self.tags
    }

    pub(crate) fn with_pending(&self) -> impl Iterator<Item = &BalancerState> {
        self.with_pending.iter().filter_map(|id| self.get(id))
    }

    pub(crate) fn leaving(&self) -> &Leaving {
        self.reserves.leaving()
    }

    pub(crate) fn kinds(&self) -> Kinds {
        self.kinds
    }

    pub(crate) fn controller_seen(&self) -> Option<Timestamp> {
        self.controller_seen
    }

    fn is_bound(&self, balancer: &BalancerState) -> bool {
        self.bindings.answer().name(balancer.id())
    }

    /// Whether one of the cluster's controllers is known to manage it.
    pub(crate) fn is_managed(&self, balancer: &BalancerState) -> bool {
        balancer.tagged() == Some(true) || self.is_bound(balancer)
    }

    /// Whether the label could take out a Node that began to leave at `since`.
    pub(crate) fn is_within_labels_reach(&self, balancer: &BalancerState, since: Timestamp) -> bool {
        let is_bound = self.bindings.call().succeeded_since(since).then(|| self.is_bound(balancer));
        reach::acts_on(balancer.targets(), balancer.tagged(), is_bound)
    }

    /// Whether a recent read showed more healthy instances than have begun to leave since.
    pub(crate) fn vouches_for(&self, balancer: &BalancerState, now: Timestamp) -> bool {
        self.reserves.vouch_for(balancer.id(), now - reach::pass(self.known.len()))
    }

    pub(crate) fn likelihood(&self, balancer: &BalancerState) -> Likelihood {
        let hinted =
            [self.hints.answer(), &self.found].iter().any(|seen| seen.contains(&balancer.id().fingerprint()));
        match balancer.tagged() {
            _ if hinted || (self.is_managed(balancer) && !balancer.is_by_address()) => Likelihood::Likely,
            None if self.hints.answer().is_empty() => Likelihood::Unknown,
            _ => Likelihood::Unlikely,
        }
    }

    /// The hints to store, if there is a new one. Those of load balancers that are gone are dropped.
    pub(crate) fn new_hints(&self) -> Option<BTreeSet<u64>> {
        let stored = self.hints.known()?;
        if !self.has_new_hints {
            return None;
        }
        let is_hint = |fingerprint: &u64| self.found.contains(fingerprint) || stored.contains(fingerprint);
        Some(self.known.keys().map(BalancerId::fingerprint).filter(is_hint).collect())
    }

    pub(super) fn start(&mut self, action: &Action) {
        match action {
            Action::List { api, .. } => self.listings[*api as usize].start(),
            Action::SaveHints(_) => self.has_new_hints = false,
            Action::ReadTags { balancers } => {
                self.tags.asked += balancers.len();
                for id in balancers {
                    self.untagged.remove(id);
                }
            }
            Action::Read { balancer: id, .. }
            | Action::ReadDelay { balancer: id, .. }
            | Action::ReadCrossing { balancer: id }
            | Action::DeregisterPods { balancer: id, .. }
            | Action::Deregister { balancer: id, .. } => {
                if let Some(balancer) = self.get_mut(id) {
                    balancer.start(action);
                }
            }
            _ => {}
        }
    }

    /// Gives those that are new.
    pub(crate) fn on_listing(
        &mut self,
        api: Api,
        result: Result<Vec<Balancer>, Failure>,
        timing: Timing,
    ) -> Vec<BalancerId> {
        let is_first = !self.listing(api).has_succeeded();
        let Some(listed) = self.listings[api as usize].finish(result, timing) else { return Vec::new() };
        let (elsewhere, here): (Vec<_>, Vec<_>) =
            listed.into_iter().partition(|balancer| balancer.in_other_vpc);
        if api == Api::V2 {
            self.elsewhere = elsewhere;
        }
        let new = [self.add(here), self.add_bound()].concat();
        if !is_first {
            for id in &new {
                if let Some(balancer) = self.known.get_mut(id) {
                    balancer.note_appeared(timing.now);
                }
            }
        }
        new
    }

    /// Takes in those of other VPCs that the cluster binds. Gives those that are new.
    pub(crate) fn add_bound(&mut self) -> Vec<BalancerId> {
        let bound = self.elsewhere.iter().filter(|balancer| self.bindings.answer().name(&balancer.id));
        self.add(bound.cloned().collect())
    }

    fn add(&mut self, listed: Vec<Balancer>) -> Vec<BalancerId> {
        let mut new = Vec::new();
        for balancer in listed {
            let id = balancer.id.clone();
            let known = self.known.entry(id.clone()).or_insert_with(|| {
                new.push(id.clone());
                BalancerState::new(id, balancer.settles)
            });
            if known.id().api() == Api::V2
                && known.targets().is_none()
                && balancer.targets == TargetType::Instance
            {
                self.untagged.insert(known.id().clone());
            }
            self.ports.extend(&balancer.ports);
            known.on_listing(balancer);
            self.kinds = self.kinds.and(known);
        }
        new
    }

    /// Whether all that a binding could name is among those that we search.
    pub(crate) fn knows_bindings(&self) -> bool {
        let call = self.bindings.call();
        call.has_succeeded() || (call.is_failing() && self.elsewhere.is_empty())
    }

    /// Of every VPC.
    pub(crate) fn ids(&self) -> Vec<&BalancerId> {
        self.known.keys().chain(self.elsewhere.iter().map(|balancer| &balancer.id)).collect()
    }

    pub(crate) fn has_targets_on(&self, port: u16) -> bool {
        self.ports.contains(&port)
    }

    /// For one that a record names. Paging can skip a group, so only its own answer shows that it is gone.
    pub(crate) fn add_unlisted(&mut self, id: BalancerId, settles: bool) {
        let balancer = BalancerState::new(id.clone(), settles);
        self.kinds = self.kinds.and(&balancer);
        self.known.insert(id, balancer);
    }

    pub(crate) fn forget(&mut self, id: &BalancerId) {
        self.known.remove(id);
        self.untagged.remove(id);
        self.kinds = self.all().fold(Kinds::default(), Kinds::and);
    }

    pub(crate) fn on_tags(&mut self, tags: Vec<(BalancerId, Tags)>, cluster: &str) {
        for (id, tags) in tags {
            let tagged = routes::is_tagged_for(cluster, &tags);
            self.tags.read += 1;
            self.tags.unmanaged += usize::from(!tagged);
            if let Some(balancer) = self.get_mut(&id) {
                balancer.on_tags(tagged);
            }
        }
    }

    pub(crate) fn on_read(
        &mut self,
        id: &BalancerId,
        result: Result<Vec<Sighting>, Failure>,
        timing: Timing,
    ) -> Option<Vec<Sighting>> {
        let known = self.known.get_mut(id)?;
        let sightings = known.on_read(result, &mut self.reserves, timing);
        self.kinds = self.kinds.and(known);
        if !known.is_by_address() {
            self.ports.extend(known.ports());
        }
        sightings
    }

    /// `pending` is what the read just taken left to deregister.
    pub(crate) fn on_pending(&mut self, id: &BalancerId, pending: Vec<Removal>, now: Timestamp) {
        if !pending.is_empty() && !self.found.contains(&id.fingerprint()) {
            self.found.insert(id.fingerprint());
            self.has_new_hints |= !self.hints.answer().contains(&id.fingerprint());
        }
        if let Some(balancer) = self.get_mut(id) {
            balancer.set_pending(pending);
        }
        self.with_pending.insert(id.clone());
        let stale =
            |id: &BalancerId| self.known.get(id).is_none_or(|balancer| balancer.pending(now).is_empty());
        for id in Vec::from_iter(self.with_pending.extract_if(.., stale)) {
            if let Some(balancer) = self.get_mut(&id) {
                balancer.set_pending(Vec::new());
            }
        }
    }

    /// A labelled Node's target was taken out, and not by us.
    pub(crate) fn note_controller(&mut self, now: Timestamp) {
        self.controller_seen = Some(now);
    }
}

#[cfg(test)]
mod tests {
    use offramp_model::drain::{Health, Sighting, Target};

    use super::*;
    use crate::{
        cases::{at, instance},
        departure::fixture::{Scene, id, timing},
    };

    #[test]
    fn a_read_vouches_only_while_it_is_recent_and_shows_more_healthy_instances_than_have_begun_to_leave() {
        let balancers = &mut Scene::new(&["web"]).inventory.balancers;
        let healthy = |it| Sighting {
            instance: Some(instance(it)),
            target: Target::default(),
            health: Health::Healthy,
            starting: false,
            shifted: false,
        };
        balancers.on_read(&id("web"), Ok([1, 2].map(healthy).into_iter().collect()), timing(10));
        let vouches = |it: &Balancers, second| it.vouches_for(it.get(&id("web")).unwrap(), at(second));
        balancers.reserves.note_leaving(&instance(1));
        assert_eq!([10, 11].map(|second| vouches(balancers, second)), [true, false]);
        balancers.reserves.note_leaving(&instance(2));
        assert!(!vouches(balancers, 10));
    }

    #[test]
    fn only_its_own_answer_shows_that_a_load_balancer_is_gone() {
        let mut scene = Scene::new(&["web", "nlb"]);
        scene.list(&["web"], 5);
        assert!(scene.inventory.balancers.kinds().settling);
        scene.inventory.balancers.forget(&id("nlb"));
        assert!(!scene.inventory.balancers.kinds().settling && scene.inventory.balancers.all().len() == 1);
    }

    #[test]
    fn what_is_pending_goes_stale_and_a_failed_call_needs_a_new_read() {
        let balancers = &mut Scene::new(&["web"]).inventory.balancers;
        balancers.on_read(&id("web"), Ok(Vec::new()), timing(0));
        balancers.on_pending(&id("web"), vec![Removal { instance: instance(1), targets: Vec::new() }], at(0));
        let web = balancers.get_mut(&id("web")).unwrap();
        assert_eq!([19, 20].map(|second| web.pending(at(second)).len()), [1, 0]);
        web.on_removal(&[], Some("no answer".into()), timing(1));
        assert_eq!(web.pending(at(1)), []);
    }
}
