//! A departure's state, and what each observation means for it.

use jiff::{SignedDuration, Timestamp};

use super::{Claims, Context, Exits, Gate, HookKeeper, Journal, Pods, Search, Standing, WatchedNode};
use crate::{
    drain::{
        inventory::{Balancers, Known},
        model::{
            Answer, BalancerId, Failure, Health, NodeView, Notice, Reason, Record, Step, Target, Timing,
        },
        rules::{addresses, guard, intake, setup::Setup},
    },
    marks::Mark,
    node::{PodId, PodState},
    seconds,
    settings::Settings,
};

/// If a notice waits longer than this for the board to begin, or than that to be taken on, another invocation may
/// have worked on it meanwhile.
const LEASE_TAKEN_WITHIN: SignedDuration = seconds(2);
const TAKEN_ON_WITHIN: SignedDuration = seconds(5);
/// How long an Auto Scaling group's hook and tags are taken as read.
pub(crate) const TERMS_LIFE: SignedDuration = seconds(60);
/// A drain by hand has no next invocation to store its outcome, and someone is waiting.
const LAST_STORE_PATIENCE: SignedDuration = seconds(30);

/// Each part keeps its own fields private, and is told what it needs of the others.
#[derive(Debug)]
pub(crate) struct Parts {
    pub journal: Journal,
    pub search: Search,
    pub exits: Exits,
    pub claims: Claims,
    pub node: WatchedNode,
    pub pods: Pods,
    pub hook: HookKeeper,
    pub gate: Gate,
    pub(super) guard: Option<guard::Verdict>,
    supposed: bool,
}

/// How a record comes onto the board.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Seating {
    /// Its revision in the table, or 0.
    pub revision: u64,
    pub keep_last: bool,
    pub supposed: bool,
    /// When this invocation's board was begun.
    pub board_began: Timestamp,
}

impl Parts {
    pub fn new(
        mut record: Record,
        seating: Seating,
        balancers: &Balancers,
        settings: &Settings,
        now: Timestamp,
    ) -> Self {
        let waited = |until: Timestamp| until.duration_since(record.noticed());
        let inherited = seating.revision > 0
            || waited(seating.board_began) > LEASE_TAKEN_WITHIN
            || waited(now) > TAKEN_ON_WITHIN;
        if inherited && record.pods.is_empty() && !record.is_hold_only() {
            record.pods_unlisted_until = Some(now);
        }
        let mut search = Search::new(now, inherited);
        balancers.all().for_each(|it| search.meet(it.id(), &record));
        if record.is_hold_only() && record.reached(Step::Found) {
            // The hold may have ended long ago, and its label with it.
            record
                .balancers
                .keys()
                .filter(|id| balancers.get(id).is_some())
                .for_each(|id| search.read_again(id));
        }
        Self {
            search,
            exits: Exits::new(&record, settings.nlb_settle),
            claims: Claims::default(),
            node: WatchedNode::default(),
            pods: Pods::new(record.reached(Step::LeftBalancers)),
            hook: HookKeeper::default(),
            gate: Gate::default(),
            guard: None,
            supposed: seating.supposed,
            journal: Journal::new(record, seating.revision, seating.keep_last, now),
        }
    }

    pub fn standing<'a>(&'a self, cx: &'a Context<'a>) -> Standing<'a> {
        let Self { journal, search, exits, claims, node, pods, hook, guard, supposed, .. } = self;
        let (guard, supposed, knows_terms) = (*guard, *supposed, hook.knows_terms());
        Standing { journal, search, exits, claims, node, pods, guard, supposed, knows_terms, cx }
    }

    pub fn has_resolved_to_label(&self) -> bool {
        self.node.wanted_since(Mark::Exclude).is_some()
    }

    /// Takes from the inventory what concerns this instance: its Auto Scaling group's terms, its Node, its addresses.
    pub fn orient(&mut self, cx: &Context<'_>) {
        let joined = self.search.joined();
        if !self.hook.knows_terms() || self.journal.record().terms_pending {
            let group = self.journal.record().notices.iter().find_map(Notice::group);
            if let Some(terms) =
                group.and_then(|group| cx.inventory.terms.get(group)?.since(joined - TERMS_LIFE))
            {
                self.hook.take_terms(terms);
                self.journal.take_terms(terms, cx.settings);
            }
        }
        self.node.locate(&cx.inventory.nodes, joined, &mut self.journal);
        if self.node.is_absent() && !self.pods.all().is_empty() {
            self.pods.abandon(&mut self.journal);
        }
        if self.claims.read_at().is_none() {
            return;
        }
        let standing = self.standing(cx);
        let staying = self.pods.staying();
        let host = match (standing.setup(), standing.host()) {
            ([Setup::Wrong(_), _], _) => None,
            ([Setup::Unknown, _], _) | (_, None) => return,
            (_, Some(addresses::Host::Node(_))) => Some(addresses::Host::Node(staying)),
            (_, Some(addresses::Host::Plain)) => Some(addresses::Host::Plain),
            (_, Some(addresses::Host::Unknown)) => Some(addresses::Host::Unknown),
        };
        self.claims.update(host, self.pods.has_traffic_moved(), &mut self.search, &mut self.journal, cx);
    }

    pub fn blockers(&self, cx: &Context<'_>) -> Vec<String> {
        let mut lines = self.standing(cx).blockers();
        lines.extend(self.hook.proof_failure().cloned());
        lines
    }

    /// Keeps the record's blockers current, for `offramp status`.
    pub fn note_blockers(&mut self, cx: &Context<'_>) {
        self.journal.edit().blockers = self.blockers(cx);
    }

    /// Whether it may leave the board: nothing of ours holds the instance or its evictions, and the table says so.
    pub fn is_over(&self, now: Timestamp) -> bool {
        let Self { journal, hook, gate, .. } = self;
        let has_let_go =
            journal.record().reached(Step::Completed) && hook.has_let_go(journal) && gate.has_let_go(journal);
        let gives_up = !journal.policy().doomed
            && journal.decided_at().is_some_and(|at| now >= at + LAST_STORE_PATIENCE);
        (has_let_go && journal.is_stored()) || (gives_up && self.failure().is_some())
    }

    /// Why its last calls have not been made, if they have been tried.
    pub fn failure(&self) -> Option<&Failure> {
        self.hook.completion().failure().or(self.gate.release_failure()).or(self.journal.saving().failure())
    }

    pub fn take_notices(&mut self, notices: intake::Sorted, settings: &Settings, timing: Timing) {
        if intake::ends(self.journal.record(), &notices) {
            self.hook.end();
            return self.journal.decide(Reason::ActionEnded, timing.now);
        }
        for notice in notices.live {
            if notice.action().is_some() {
                self.hook.take_check(timing);
            }
            if !self.journal.record().holds(&notice) {
                if notice.is_hold() {
                    self.gate = Gate::default();
                }
                self.journal.take_notice(notice, settings);
                self.node.outdate(timing.now);
            }
        }
    }

    pub fn take_heartbeat(&mut self, result: Result<bool, Failure>, timing: Timing) {
        if self.hook.take_heartbeat(result, timing) {
            self.journal.decide(Reason::ActionEnded, timing.now);
        }
    }

    pub fn take_renewal(&mut self, result: Result<bool, Failure>, timing: Timing) {
        if self.gate.take_renewal(result, timing) && self.journal.record().is_hold_only() {
            let capped = timing.now >= self.journal.times().deadline();
            self.journal.decide(if capped { Reason::HoldCapped } else { Reason::HoldLapsed }, timing.now);
        }
    }

    /// Takes in its targets from a read. Gives those that are its to deregister, and whether a controller has
    /// just taken them out.
    pub fn take_read(
        &mut self,
        known: &Known,
        mut targets: Vec<(Target, Health)>,
        covered: bool,
        cx: &Context<'_>,
        timing: Timing,
    ) -> (Vec<Target>, bool) {
        let standing = self.standing(cx);
        let (labelled, retired) = (standing.is_labelled_for(known), &standing.record().retired_addresses);
        let is_its = |address| standing.host().and_then(|host| self.claims.witness(address, host)).is_some();
        let retired_at = |it: &Target| {
            it.address.filter(|address| !is_its(*address)).and_then(|address| retired.get(&address))
        };
        targets.retain(|(it, health)| {
            retired_at(it).is_none_or(|at| addresses::is_retired_pods(*health, *at, timing.began))
        });
        let registered =
            targets.iter().filter(|(it, health)| *health != Health::Draining && retired_at(it).is_none());
        let registered = registered.map(|(target, _)| target.clone()).collect();

        let taken_out = self.exits.take_read(known, &targets, covered, &mut self.journal, timing);
        self.search.take_read(known, labelled, &mut self.journal, timing.now);
        (registered, taken_out && labelled)
    }

    pub fn take_deletion(&mut self, id: &BalancerId, now: Timestamp) {
        self.search.forget(id);
        self.exits.take_deletion(id, &mut self.journal, now);
    }

    pub fn take_eviction(&mut self, pod: &PodId, result: Result<Answer, Failure>, timing: Timing) {
        if let Some(pod) = self.pods.get_mut(pod) {
            pod.take_eviction(result, &mut self.journal, timing);
        }
    }

    pub fn take_pod_deletion(&mut self, pod: &PodId, result: Result<(), Failure>, timing: Timing) {
        if let Some(pod) = self.pods.get_mut(pod) {
            pod.take_deletion(result, timing);
        }
    }

    /// Says whether the Node of that name is no longer the instance's.
    pub fn take_view(
        &mut self,
        result: Result<Option<Box<NodeView>>, Failure>,
        cx: &Context<'_>,
        timing: Timing,
    ) -> bool {
        let (residents, ready) = match self.node.take_view(result, &self.journal, timing) {
            Some(Some(view)) => (std::mem::take(&mut view.pods), view.node.ready),
            gone => return gone.is_some(),
        };
        let is_first_list = self.journal.record().pods.is_empty();
        if let Some(view) = self.node.view().filter(|_| is_first_list) {
            self.pods.own_up_to_lost_work(&view.node, &mut self.journal);
        }
        let mut all = self.pods.residents();
        all.extend(&residents);
        let is_live =
            |uid: &String| residents.iter().any(|it| it.pod.id.uid == *uid && it.pod.state == PodState::Live);
        let any_stopped = || {
            residents.iter().any(|it| it.pod.state != PodState::Live)
                || !self.journal.record().pods.keys().all(is_live)
        };
        let served = (!self.pods.has_traffic_moved() && any_stopped())
            .then(|| self.standing(cx).served(&all))
            .flatten();
        // Of a pod that went before this invocation, we know nothing but the name.
        let unserved: Vec<String> = served
            .iter()
            .flat_map(|served| all.iter().map(|it| it.pod.id.uid.clone()).filter(|uid| !served.contains(uid)))
            .collect();
        let serves = |uid: &str| !unserved.iter().any(|it| it == uid);

        for (pod, by_us) in self.pods.take_view(residents, ready, serves, &mut self.journal, cx.now) {
            let standing = self.standing(cx);
            let was_target = |id: &&BalancerId| standing.routes(id).iter().any(|route| route.is(&pod));
            // Its controller may have registered it again at any time up to now, and will now take it out.
            for id in Vec::from_iter(self.exits.by_address().iter().filter(was_target).cloned()) {
                self.exits.forgive(&id, &mut self.journal);
                if cx.inventory.balancers.get(&id).is_some() {
                    self.search.read_again(&id);
                    self.search.outdate_addresses(cx.now);
                }
                if by_us && !pod.pod.host_network {
                    self.journal
                        .edit()
                        .retired_addresses
                        .extend(pod.pod.addresses.iter().map(|it| (*it, cx.now)));
                    self.journal.store_soon();
                }
            }
        }
        if !matches!(self.standing(cx).setup(), [Setup::Wrong(_), _])
            && Claims::add_pods(self.pods.staying(), &mut self.search, &mut self.journal, cx)
            && is_first_list
        {
            // It left its load balancers while the cluster was silent, but these pods were not searched for.
            self.pods.set_traffic_moved(false);
        }
        self.pods.warn(&mut self.journal, cx.now);
        false
    }
}
