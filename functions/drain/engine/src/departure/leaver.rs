//! The instance that is leaving, as its steps see it.

use std::collections::BTreeSet;

use jiff::Timestamp;
use offramp_model::{
    drain::{Record, Step},
    ids::InstanceId,
    marks::Mark,
    verdict::Lags,
};

use super::{
    Context, Exclusion, Gate, HookKeeper, InstanceAddresses, Journal, LOOK_AGAIN, Memberships, Phase, Pods,
    Search, Surroundings, Ties, WatchedNode, doubts::Doubts, entries::Entries, ip_targets::IpTargets,
    last_targets::LastTargets, pod_pools::PodPools, proof::ServiceLooks,
};
use crate::{
    blocker::Blocker,
    policy::Policy,
    rules::{
        addresses::Host,
        deadline::{Timetable, patience},
        queue::Pool,
    },
};

/// How a record comes onto the board.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Origin {
    /// Its revision in the table, or 0.
    pub revision: u64,
    pub keep_last: bool,
    /// It is only looked at.
    pub dry_run: bool,
    /// Its notice has waited so long that another invocation may have worked on it, and stored nothing.
    pub late: bool,
}

impl Origin {
    pub(super) fn is_stored(self) -> bool {
        self.revision > 0
    }

    /// Whether another invocation may have worked on the record.
    fn is_inherited(self, record: &Record) -> bool {
        if record.is_hold_only() {
            // A hold changes nothing until the table has confirmed it, and one that is taken up has no step behind it.
            record.steps.len() > 1
        } else {
            self.is_stored() || self.late
        }
    }
}

/// All that the steps share. Each part keeps its own rules behind private fields.
#[derive(Debug)]
pub(crate) struct Leaver {
    pub journal: Journal,
    pub hook: HookKeeper,
    pub gate: Gate,

    pub node: WatchedNode,
    pub exclusion: Exclusion,
    pub pods: Pods,
    pub ties: Ties,
    pub ip_targets: IpTargets,
    pub surge: super::surge::Surge,

    pub addresses: InstanceAddresses,
    pub search: Search,
    pub memberships: Memberships,
    pub last_targets: LastTargets,
    pub pod_pools: PodPools,
    pub entries: Entries,
    /// Every pool had room for it when it last asked.
    pub is_admitted: bool,
    /// The pools that it waits for in this decision.
    pub awaits: BTreeSet<Pool>,
    /// Under `--keep-last`: a pod whose wait for a replacement has run out.
    pub last_pod_kept: Option<Blocker>,

    pub doubts: Doubts,
    pub service_looks: ServiceLooks,

    /// How far the steps have come in this decision.
    pub phase: Phase,
    pub dry_run: bool,
    decisions: u64,
}

impl Leaver {
    pub(super) fn new(record: Record, origin: Origin, cx: &Context<'_>) -> Self {
        let is_inherited = origin.is_inherited(&record);
        let mut leaver = Self {
            hook: HookKeeper::default(),
            gate: Gate::default(),
            node: WatchedNode::default(),
            exclusion: Exclusion::default(),
            pods: Pods::new(&record),
            ties: Ties::default(),
            surge: Default::default(),
            ip_targets: IpTargets::new(&record),
            addresses: InstanceAddresses::default(),
            search: Search::new(&record, is_inherited, origin.is_stored(), cx),
            memberships: Memberships::new(&record, cx.settings.nlb_settle),
            last_targets: LastTargets::new(&record, cx.now),
            pod_pools: PodPools::default(),
            entries: Entries::default(),
            is_admitted: false,
            awaits: BTreeSet::new(),
            last_pod_kept: None,
            doubts: Doubts::new(&record),
            service_looks: ServiceLooks::default(),
            phase: Phase::Serving,
            dry_run: origin.dry_run,
            decisions: 0,
            journal: Journal::new(record, origin.revision, origin.keep_last, Lags::of(cx.settings), cx.now),
        };
        if is_inherited {
            leaver.journal.inherit(cx.now);
        }
        leaver
    }

    pub(super) fn begin_decision(&mut self) {
        self.decisions += 1;
        self.phase = Phase::Serving;
        self.awaits.clear();
        self.pod_pools.begin_decision();
    }

    /// Counts the decisions that it has been through.
    pub(super) fn decision(&self) -> u64 {
        self.decisions
    }

    pub(crate) fn record(&self) -> &Record {
        self.journal.record()
    }

    pub(crate) fn instance(&self) -> &InstanceId {
        self.journal.instance()
    }

    pub(crate) fn policy(&self) -> &Policy {
        self.journal.policy()
    }

    pub(crate) fn times(&self) -> Timetable {
        self.journal.times()
    }

    /// Whether the cluster's first answers are still worth waiting for.
    pub(crate) fn is_patient(&self, now: Timestamp) -> bool {
        now < self.journal.joined() + self.times().patience(patience::CLUSTER)
    }

    /// `None` while the cluster may yet say whether it is a Node.
    pub(crate) fn host(&self, now: Timestamp) -> Option<Host<'_>> {
        self.node.host(&self.pods, self.is_patient(now))
    }

    /// Whether this invocation, or an earlier one, has resolved to label it.
    pub(crate) fn has_begun_to_leave(&self) -> bool {
        self.exclusion.is_resolved() || self.record().reached(Step::Excluded)
    }

    /// Whether its tied pods are out of service, or about to be whatever we do. It has nothing left to wait for a budget with.
    pub(crate) fn is_out(&self) -> bool {
        let node = &self.node;
        self.exclusion.is_resolved()
            || node.has(Mark::Exclude)
            || node.is_taken_out()
            || node.is_dead()
            || node.is_absent()
    }

    /// Whether its pods may be told to stop at any moment.
    pub(crate) fn is_near_evictions(&self, now: Timestamp) -> bool {
        let is_near_cap = self.record().is_hold_only() && now + LOOK_AGAIN >= self.record().deadline;
        let is_let_go = self.record().is_hold_only() && self.gate.is_letting_go();
        self.pods.has_traffic_moved() || is_near_cap || is_let_go
    }

    /// Whether nothing is left to deregister, or nobody is going to.
    pub(crate) fn is_deregistered(&self) -> bool {
        self.memberships.are_out(&self.journal, self.exclusion.resolved_at())
    }

    pub(crate) fn surroundings(&self, phase: Phase, now: Timestamp) -> Surroundings {
        self.pods.surroundings(phase, &self.journal, now)
    }
}
