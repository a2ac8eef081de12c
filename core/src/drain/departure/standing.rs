//! Where a departure stands: its parts and the inventory together, put as the rules want them.

use jiff::{SignedDuration, Timestamp};

use super::{Claims, Context, Exits, Journal, Pods, Search, WatchedNode};
use crate::{
    drain::{
        inventory::Known,
        model::{BalancerId, Blocker, Membership, Record, Resident, Step},
        rules::{
            addresses::Host,
            deadline::patience,
            deregister::{self, CONTROLLER_QUIET, Next},
            evict::Phase,
            guard, label,
            routes::{self, Route},
            setup::{self, Setup},
        },
    },
    marks::Mark,
    node::PodKind,
};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Standing<'a> {
    pub journal: &'a Journal,
    pub search: &'a Search,
    pub exits: &'a Exits,
    pub claims: &'a Claims,
    pub node: &'a WatchedNode,
    pub pods: &'a Pods,
    /// `None` if no load balancer needs it.
    pub guard: Option<guard::Verdict>,
    /// It is only being looked at, and never deregisters.
    pub supposed: bool,
    pub knows_terms: bool,
    pub cx: &'a Context<'a>,
}

impl<'a> Standing<'a> {
    pub fn record(&self) -> &'a Record {
        self.journal.record()
    }

    /// Whether the stack's VPC fits it, and whether its cluster does.
    pub fn setup(&self) -> [Setup; 2] {
        let facts = setup::Facts {
            instance: self.cx.inventory.instances.answer().get(self.journal.instance()),
            registered_by_id: self.exits.is_registered_by_id(),
            no_node: self.node.is_absent(),
        };
        [setup::vpc(facts, self.cx.settings), setup::cluster(facts, self.cx.settings)]
    }

    /// `None` while the cluster may yet say.
    pub fn host(&self) -> Option<Host<'a>> {
        let patient = self.cx.now < self.search.joined() + self.journal.times().patience(patience::CLUSTER);
        match self.node.view() {
            Some(_) => Some(Host::Node(self.pods.staying())),
            None if self.node.is_absent() => Some(Host::Plain),
            None => (!patient).then_some(Host::Unknown),
        }
    }

    /// Whether it has a Node, or may have, that we have yet to resolve to label.
    pub fn awaits_label(&self) -> bool {
        !self.node.is_absent() && self.node.wanted_since(Mark::Exclude).is_none()
    }

    pub fn is_past_label(&self) -> bool {
        let labelled_before = self.node.view().is_none() && self.record().reached(Step::Excluded);
        !self.supposed && (labelled_before || self.node.is_past(Mark::Exclude, self.journal, self.cx.now))
    }

    /// Whether our label may have had a controller take it out of this load balancer.
    pub fn is_labelled_for(&self, it: &Known) -> bool {
        let labelled =
            self.node.wanted_since(Mark::Exclude).is_some() || self.record().reached(Step::Excluded);
        labelled
            && self.record().node.is_some()
            && self.cx.inventory.balancers.is_within_labels_reach(it, self.search.joined())
    }

    /// Of a load balancer that it is registered with.
    pub fn next_in(&self, it: &Known, membership: &Membership) -> Next {
        let (balancers, now) = (&self.cx.inventory.balancers, self.cx.now);
        let controlled =
            || balancers.is_controller_at_work(now) && !it.is_by_address() && balancers.is_managed(it);
        let labelled =
            self.record().at(Step::Excluded).filter(|_| controlled() && !self.journal.policy().is_urgent());
        let facts = deregister::Facts {
            guarding: self.guard != Some(guard::Verdict::GoOn),
            past_label: self.is_past_label(),
            stored: self.journal.has_stored(membership.stored_by),
            controller_due: labelled.map(|at| at + label::pass(balancers.all().len()) + CONTROLLER_QUIET),
            settle: self.cx.settings.nlb_settle,
        };
        deregister::next(membership, facts, self.journal.policy(), &self.journal.times(), now)
    }

    /// For a departure that only labels: the targets that remain are not waited for.
    pub fn has_given_up_on_the_rest(&self) -> bool {
        let labelled = self.node.wanted_since(Mark::Exclude).filter(|_| !self.journal.policy().deregisters);
        labelled.is_some_and(|since| self.exits.is_abandoned(self.record(), since))
    }

    /// `None` if it is no load balancer's last healthy target.
    pub fn guard_facts(&self) -> Option<guard::Facts> {
        self.exits.last_healthy().first()?;
        let (record, settings, now) = (self.record(), self.cx.settings, self.cx.now);
        let since = record.at(Step::Guarded).unwrap_or(now);
        // The usual delay would end a short drain's guard before the true one could be read.
        let delays_due = now > since + self.journal.times().patience(patience::CLUSTER);
        let wait = |it: &Membership| match it.delay {
            None if !delays_due => it.settle(settings.nlb_settle),
            _ => it.wait(settings.nlb_settle),
        };
        let longest_wait = self.exits.registered().iter().map(|id| wait(&record.balancers[id])).max();
        let longest_wait = longest_wait.unwrap_or(SignedDuration::ZERO);
        Some(guard::Facts { since, wait_for_replacement: settings.last_target_wait, longest_wait })
    }

    pub fn routes(&self, id: &BalancerId) -> Vec<Route> {
        let ports = self.cx.inventory.balancers.get(id).map_or(&[][..], Known::ports);
        let targets = self.record().balancers.get(id).map_or(&[][..], |it| &it.targets);
        targets.iter().flat_map(|target| Route::of(target, ports)).collect()
    }

    /// The UIDs of those among `pods` that one of its load balancers sends traffic to. `None`: any may be.
    pub fn served(&self, pods: &[&Resident]) -> Option<Vec<String>> {
        let services = self.cx.inventory.services.since(Timestamp::MIN)?;
        let ids =
            self.search.is_complete(&self.cx.inventory.balancers).then(|| self.record().balancers.keys())?;
        let each: Option<Vec<_>> = ids.map(|id| routes::behind(&self.routes(id), pods, services)).collect();
        Some(each?.into_iter().flatten().map(|it| it.pod.id.uid.clone()).collect())
    }

    /// What it is waiting for.
    pub fn blockers(&self) -> Vec<String> {
        let (record, inventory) = (self.record(), self.cx.inventory);
        let setup = self.setup();
        let wrong =
            setup.iter().filter_map(|it| if let Setup::Wrong(why) = it { Some(why.clone()) } else { None });
        let mut lines: Vec<String> = wrong.chain(record.overridden.iter().cloned()).collect();
        lines.extend(Blocker::lines(self.search.blockers(record, self.cx).chain(self.exit_blockers())));

        let unplaced =
            setup.contains(&Setup::Unknown).then(|| Blocker::Unplaced(inventory.instances.call().failure()));
        let around = self.pods.surroundings(Phase::TrafficMoved, self.journal, self.cx.now);
        let retiring = record.reached(Step::VolumesDetached);
        let pods = (self.pods.awaited(PodKind::Workload, around, self.journal)).chain(
            self.pods
                .awaited(PodKind::DaemonSet, around, self.journal)
                .filter(|it| retiring || it.goes_first()),
        );
        let mut pods: Vec<_> = pods.filter(|_| self.journal.policy().empties_the_node()).collect();
        pods.sort_by_key(|it| !it.is_refused());
        let volumes = (record.reached(Step::Evicted) && !retiring && !self.node.is_absent())
            .then_some(Blocker::Volumes);
        lines.extend(Blocker::lines(
            (unplaced.into_iter().chain(self.node.blockers(&inventory.nodes)))
                .chain(pods.into_iter().map(|it| it.blocker(inventory.budgets.answer(), self.journal)))
                .chain(volumes),
        ));
        lines
    }

    fn exit_blockers(&self) -> impl Iterator<Item = Blocker<'a>> {
        let (this, record, inventory) = (*self, self.record(), self.cx.inventory);
        let failure = move |id| {
            let known = inventory.balancers.get(id)?;
            known.failure().or(inventory.addresses.failure().filter(|_| known.is_by_address()))
        };
        let until = if let Some(guard::Verdict::HoldUntil(until)) = self.guard { Some(until) } else { None };
        let guarding = self.guard != Some(guard::Verdict::GoOn);
        let held = self.exits.last_healthy().iter().filter(move |_| guarding);
        let given_up = self.has_given_up_on_the_rest();
        let is_other =
            move |id: &&BalancerId| !(given_up || (guarding && this.exits.last_healthy().contains(id)));
        let registered = self.exits.registered().iter().filter(is_other).map(move |balancer| {
            match record.balancers[balancer].keeps_returning() {
                true => Blocker::KeepsReturning(balancer),
                false => Blocker::Registered {
                    balancer,
                    failure: failure(balancer).or(this.journal.saving().failure()),
                },
            }
        });
        let unconfirmed = self.exits.left_long_ago(record).filter(move |_| this.exits.end() <= this.cx.now);
        let leaving = self.exits.leaving().rev().chain(unconfirmed.map(move |id| (this.exits.end(), id)));
        (held.map(move |balancer| Blocker::LastHealthy { balancer, until })).chain(registered).chain(
            leaving.map(move |(due, balancer)| Blocker::Leaving {
                balancer,
                due,
                failure: failure(balancer),
            }),
        )
    }
}
