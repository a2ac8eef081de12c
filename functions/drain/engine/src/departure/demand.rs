//! What a departure needs of the calls that all of them share, and what it is waiting for.

use std::{collections::BTreeSet, net::IpAddr};

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{BalancerId, Membership, Notice, Record, Removal, Stage, Step},
    marks::Mark,
    node::PodKind,
    seconds,
};

use super::{
    Context, Departure, Guard, Journal, Leave, Memberships, PodTargets, Pods, Search, Stake, Ties, Turn,
    WatchedNode, WatchedPod, observe::TERMS_LIFE,
};
use crate::{
    blocker::Blocker,
    inventory::BalancerState,
    rules::{
        deregister::{self, CONTROLLER_QUIET, Next},
        evict::Phase,
        label,
        setup::Setup,
    },
};

/// For a Node that was not there, in case it was about to join.
const RELIST_NODES: SignedDuration = seconds(60);
/// For an instance that EC2 does not show yet, and for volumes that are detaching.
const ASK_AGAIN: SignedDuration = seconds(1);
/// Services change seldom, and a guard asks for them afresh.
const RELIST_SERVICES: SignedDuration = seconds(300);
/// For a budget or a replacement that it is waiting for.
pub(super) const LOOK_AGAIN: SignedDuration = seconds(5);

/// For each listing that it wants, the oldest answer that will do.
#[derive(Debug, Clone, Default)]
pub(crate) struct Wants<'a> {
    /// Of that Auto Scaling group.
    pub terms: Option<(&'a str, Timestamp)>,
    pub instance: Option<Timestamp>,
    pub addresses: Option<Timestamp>,
    pub nodes: Option<Timestamp>,
    pub bindings: Option<Timestamp>,
    pub services: Option<Timestamp>,
    pub budgets: Option<Timestamp>,
    pub attachments: Option<Timestamp>,
    pub zones: Option<Timestamp>,
    /// Of those namespaces.
    pub pods: Vec<(&'a str, Timestamp)>,
    /// Which of these a live pod has.
    pub holders: Vec<IpAddr>,
}

/// A departure at one moment, which its readers cannot change.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Demand<'a> {
    pub journal: &'a Journal,
    pub search: &'a Search,
    pub memberships: &'a Memberships,
    pub node: &'a WatchedNode,
    pub pods: &'a Pods,
    pub ties: &'a Ties,
    pub guard: &'a Guard,
    pub targets: &'a PodTargets,
    /// It has a Node, or may have, that we have yet to resolve to label.
    pub awaits_label: bool,
    pub past_label: bool,
    /// Nothing is left to deregister, or nobody is going to.
    pub deregistered: bool,
    /// The load balancers must have been listed since then: after the notice, and in the end after the last wait.
    pub listing_needed: Timestamp,
    pub dry_run: bool,
    pub cx: &'a Context<'a>,
    departure: &'a Departure,
}

impl<'a> Demand<'a> {
    pub(crate) fn of(departure: &'a Departure, cx: &'a Context<'a>) -> Self {
        let Departure { journal, search, memberships, node, pods, label, dry_run, .. } = departure;
        let labelled_before = node.view().is_none() && journal.record().reached(Step::Excluded);
        Self {
            journal,
            search,
            memberships,
            node,
            pods,
            cx,
            departure,
            awaits_label: !node.is_absent() && label.since().is_none(),
            past_label: !dry_run && (labelled_before || node.is_past(Mark::Exclude, journal, cx.now)),
            ties: &departure.ties,
            guard: &departure.guard,
            targets: &departure.targets,
            deregistered: memberships.are_out(journal, label.since()),
            listing_needed: departure.leave.clear_since().unwrap_or(journal.joined()),
            dry_run: *dry_run,
        }
    }

    pub(crate) fn record(&self) -> &'a Record {
        self.journal.record()
    }

    pub(crate) fn setup(&self) -> [Setup; 2] {
        self.departure.setup(self.cx)
    }

    pub(crate) fn wants(&self) -> Wants<'a> {
        let (Departure { hook, addresses, evict, ties, turn, .. }, record) = (self.departure, self.record());
        let (joined, now, has_pods) = (self.journal.joined(), self.cx.now, !self.pods.all().is_empty());
        let group = record.notices.iter().find_map(Notice::group).filter(|_| hook.lacks_terms(record));
        let lacks_addresses =
            addresses.read_at().is_none() || self.memberships.address_sighted(record) > addresses.read_at();
        let counts_nodes = self.awaits_label && record.is_hold_only();
        let is_settled = evict.has_traffic_moved() && ties.is_current();
        let serving = !self.node.is_absent() && !is_settled;
        // Before a refusal, budgets only tell which evictions to ask for first.
        let names_budgets = self.dry_run
            || turn.needs_budgets()
            || self.pods.all().iter().any(|it| it.is_refused_by_a_budget());
        let budgets = if names_budgets { joined } else { Timestamp::MIN };
        let again = turn.namespaces().next().map(|_| joined.max(now - LOOK_AGAIN));
        let others = turn.namespaces().filter_map(|it| self.cx.inventory.pods.get(it)?.call().fresh());
        let budgets = others.chain(again).fold(budgets, Timestamp::max);
        let is_exposed = |ids: &BTreeSet<BalancerId>| ids.iter().any(|id| self.guard.is_exposed(id));
        let exposed = ties.live(self.pods).filter(|(it, ids)| it.is_evictable() && is_exposed(ids));
        let has_tied = ties.live(self.pods).next().is_some();
        let evicted = record.at(Step::Evicted).filter(|_| !record.reached(Step::VolumesDetached));
        Wants {
            terms: group.map(|group| (group, now - TERMS_LIFE)),
            instance: self.setup().contains(&Setup::Unknown).then(|| joined.max(now - ASK_AGAIN)),
            addresses: (lacks_addresses && self.cx.inventory.balancers.kinds().by_address)
                .then_some(Timestamp::MAX),
            // A cluster that was deleted shows in this listing too.
            nodes: (self.node.is_unknown().then_some(Timestamp::MAX))
                .max(counts_nodes.then_some(joined))
                .max(again.filter(|_| turn.awaited().is_none()))
                .max(Some(if self.node.is_absent() { now } else { joined } - RELIST_NODES)),
            bindings: self.awaits_label.then_some(joined),
            services: (has_pods && self.guard.is_waiting())
                .then_some(joined)
                .max(serving.then(|| now - RELIST_SERVICES)),
            budgets: (has_pods && (names_budgets || has_tied || !record.is_hold_only())).then_some(budgets),
            attachments: evicted.map(|since| since.max(now - ASK_AGAIN)),
            zones: self.node.is_absent().then_some(joined - RELIST_SERVICES).max(self.guard.unplaced_since()),
            pods: exposed
                .map(|(it, _)| (&*it.id.namespace, self.guard.exposed_since().max(now - LOOK_AGAIN)))
                .chain(turn.namespaces().filter_map(|it| Some((it, again?))))
                .collect(),
            holders: self.targets.backstop(record, self.cx).in_doubt().collect(),
        }
    }

    /// The PodDisruptionBudgets that have no room for its tied pods now.
    pub(crate) fn budgets_without_room(&self) -> impl Iterator<Item = String> + use<'a> {
        Turn::without_room(Stake { pods: self.pods, ties: self.ties }, self.journal, self.cx)
    }

    /// By when a controller should have taken it out everywhere, if one has shown itself. Our reads may run ahead of
    /// it for a whole pass, and see nothing of its work.
    fn controller_due(&self) -> Option<Timestamp> {
        let balancers = &self.cx.inventory.balancers;
        let expected = balancers.controller_seen().is_some() && !self.journal.policy().is_urgent();
        let labelled = self.record().at(Step::Excluded).filter(|_| expected)?;
        Some(labelled + label::pass(balancers.all().len()) + CONTROLLER_QUIET)
    }

    pub(crate) fn awaits_controller(&self) -> bool {
        !self.memberships.registered().is_empty()
            && self.controller_due().is_some_and(|due| self.cx.now < due)
    }

    /// Of a load balancer that it is registered with.
    pub(crate) fn next_in(&self, it: &BalancerState, membership: &Membership) -> Next {
        let (balancers, now) = (&self.cx.inventory.balancers, self.cx.now);
        let facts = deregister::Facts {
            held: self.guard.holds(it.id()),
            past_label: self.past_label,
            stored: self.journal.has_stored(membership.stored_by),
            controller_due: self.controller_due().filter(|_| !it.is_by_address() && balancers.is_managed(it)),
            settle: self.cx.settings.nlb_settle,
        };
        deregister::next(membership, facts, self.journal.policy(), &self.journal.times(), now)
    }

    /// What to do about its targets in the latest read. `None` until we know that each address was still the
    /// instance's after that read.
    pub(crate) fn next_for(&self, known: &BalancerState, removal: &Removal) -> Option<Next> {
        let membership =
            self.record().balancers.get(known.id()).filter(|it| it.stage == Stage::Registered)?;
        let host = self.node.host(self.pods, self.departure.is_patient(self.cx.now));
        let (read, addresses) = (known.read().fresh()?, &self.departure.addresses);
        let had =
            |address| host.is_some_and(|host| addresses.had(address, read, host, self.node.inspection()));
        removal.targets.iter().all(|it| it.address.is_none_or(had)).then(|| self.next_in(known, membership))
    }

    /// What it is waiting for.
    pub(crate) fn blockers(&self) -> Vec<String> {
        let (record, inventory, setup) = (self.record(), self.cx.inventory, self.setup());
        let mut lines =
            Vec::from_iter(setup.iter().filter_map(Setup::why_wrong).chain(&record.overridden).cloned());
        let settling = Leave::settling_until(record, self.cx).map(Blocker::Settling);
        let search = self.search.blockers(self.listing_needed, self.cx);
        lines.extend(Blocker::lines(settling.into_iter().chain(search).chain(self.balancer_blockers())));

        let unplaced =
            setup.contains(&Setup::Unknown).then(|| Blocker::Unplaced(inventory.instances.call().failure()));
        let around = self.pods.surroundings(Phase::TrafficMoved, self.journal, self.cx.now);
        let retiring = record.reached(Step::VolumesDetached);
        let pods = self.pods.awaited(around).filter(|_| self.journal.policy().empties_the_node());
        let is_due = |it: &&WatchedPod| it.pod().kind == PodKind::Workload || retiring || it.goes_first();
        let mut pods = Vec::from_iter(pods.filter(is_due));
        pods.sort_by_key(|it| !it.is_refused());
        let volumes = (record.reached(Step::Evicted) && !retiring && !self.node.is_absent())
            .then_some(Blocker::Volumes);
        let is_watching = !self.journal.policy().empties_the_node() && record.reached(Step::LeftBalancers);
        let watched = BTreeSet::from_iter(
            self.targets.watched(record, self.cx).filter(|_| is_watching && self.journal.is_working()),
        );
        lines.extend(Blocker::lines(
            (unplaced.into_iter().chain(self.node.blockers(&inventory.nodes)))
                .chain(pods.into_iter().map(|it| it.blocker(inventory.budgets.answer(), self.journal)))
                .chain(volumes)
                .chain(self.targets.blockers(record, self.cx).filter(|_| record.reached(Step::Evicting)))
                .chain(watched.into_iter().map(Blocker::Watching)),
        ));
        lines.extend(self.departure.hook.proof_failure().cloned());
        lines
    }

    fn balancer_blockers(&self) -> impl Iterator<Item = Blocker<'a>> {
        let (Self { memberships, journal, deregistered, cx, .. }, record) = (*self, self.record());
        let failure = move |id| {
            let known = cx.inventory.balancers.get(id)?;
            known.failure().or(cx.inventory.addresses.failure().filter(|_| known.is_by_address()))
        };
        let (guard, turn) = (self.guard, self.departure.turn.awaited().map(Blocker::Turn));
        let registered = memberships.registered().iter().filter(move |id| !deregistered && !guard.holds(id));
        let registered =
            registered.map(move |balancer| match failure(balancer).or(journal.saving().failure()) {
                _ if record.balancers[balancer].keeps_returning() => Blocker::KeepsReturning(balancer),
                failure => Blocker::Registered { balancer, failure },
            });
        let unconfirmed = memberships.left_long_ago(record).filter(move |_| memberships.end() <= cx.now);
        let leaving = memberships.leaving().rev().chain(unconfirmed.map(move |id| (memberships.end(), id)));
        let blocker = move |(due, balancer)| Blocker::Leaving { balancer, due, failure: failure(balancer) };
        guard.blockers().chain(turn).chain(registered).chain(leaving.map(blocker))
    }
}
