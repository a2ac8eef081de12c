//! The exclusion label, from when we resolve to put it on until the Node shows it.

use jiff::Timestamp;
use offramp_model::{
    drain::{Stage, Step},
    marks::Mark,
};

use super::{Context, Journal, Memberships, Search, WatchedNode};
use crate::rules::deadline::patience;

#[derive(Debug, Default)]
pub(crate) struct Exclusion {
    resolved_at: Option<Timestamp>,
    /// When, after that, we could first see the Node.
    seen_at: Option<Timestamp>,
    /// The cluster has no room for the label, and no load balancer has the node.
    is_waived: bool,
}

impl Exclusion {
    pub(crate) fn resolved_at(&self) -> Option<Timestamp> {
        self.resolved_at
    }

    pub(crate) fn is_resolved(&self) -> bool {
        self.resolved_at.is_some()
    }

    pub(super) fn is_waived(&self) -> bool {
        self.is_waived
    }

    pub(super) fn waive(&mut self, is_waived: bool) {
        self.is_waived = is_waived;
    }

    /// Whether it is on, or the Node has had its time to take it. A cluster that was silent gets that time anew.
    pub(super) fn is_settled(&self, journal: &Journal, now: Timestamp) -> bool {
        let is_overdue = |seen| now >= seen + journal.times().patience(patience::CLUSTER);
        journal.record().reached(Step::Excluded) || self.seen_at.is_none_or(is_overdue)
    }

    pub(super) fn resolve(&mut self, node: &WatchedNode, journal: &mut Journal, cx: &Context<'_>) {
        self.resolved_at = Some(cx.now);
        if node.is_taken_out() && !node.has(Mark::Exclude) {
            Search::suspect_absences(journal, cx);
        }
    }

    /// If an earlier invocation has put it on, no search or wait can prevent anything any more.
    pub(super) fn resume(&mut self, node: &WatchedNode, journal: &Journal, cx: &Context<'_>) {
        if !self.is_resolved() && node.has(Mark::Exclude) && journal.record().reached(Step::Excluded) {
            self.resolved_at = Some(cx.now);
        }
    }

    /// Asks for the label, and notes when the Node shows it.
    pub(super) fn follow(
        &mut self,
        node: &mut WatchedNode,
        search: &mut Search,
        journal: &mut Journal,
        cx: &Context<'_>,
    ) {
        let Some(resolved_at) = self.resolved_at else { return };
        if node.view().is_some() {
            self.seen_at.get_or_insert(cx.now);
            node.want(Mark::Exclude, resolved_at);
        } else {
            // The steps before this one have had their patience with a silent cluster already.
            let patience = journal.times().patience(patience::CLUSTER);
            node.want(Mark::Exclude, journal.joined().max(resolved_at - patience));
        }
        if !node.has(Mark::Exclude) || journal.record().reached(Step::Excluded) {
            return;
        }
        journal.reach(Step::Excluded, cx.now);
        // If the cluster was silent and we went on without the label, a controller may have undone that.
        for (id, membership) in &journal.record().balancers {
            if membership.stage != Stage::Registered && cx.inventory.balancers.get(id).is_some() {
                search.read_again(id);
            }
        }
        Memberships::reset_removals(|_, membership| !membership.is_by_address(), journal);
    }
}
