//! What one departure asks of the calls that all of them share.

use jiff::Timestamp;
use offramp_model::{
    drain::{Membership, Record, Removal, Stage, Step},
    marks::Mark,
};

use super::deregister::{self, Registration, TargetAction};
use crate::{
    departure::{Context, Departure, Leaver},
    inventory::BalancerState,
    rules::reach::{self, CONTROLLER_QUIET},
    wait::Need,
};

/// A departure at one moment, with the answers that the schedule asks for again and again.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Demand<'a> {
    pub leaver: &'a Leaver,
    pub needs: &'a [Need],
    /// It has a Node, or may have, that we have yet to resolve to label.
    pub awaits_label: bool,
    /// Its targets may be deregistered.
    pub is_past_label: bool,
    pub is_deregistered: bool,
    pub cx: &'a Context<'a>,
}

impl<'a> Demand<'a> {
    pub(crate) fn of(departure: &'a Departure, cx: &'a Context<'a>) -> Self {
        let leaver = departure.leaver();
        let was_labelled_before = leaver.node.view().is_none() && leaver.record().reached(Step::Excluded);
        let is_labelled = was_labelled_before || leaver.node.is_past(Mark::Exclude, &leaver.journal, cx.now);
        Self {
            leaver,
            needs: departure.needs(),
            awaits_label: !leaver.node.is_absent() && !leaver.exclusion.is_resolved(),
            is_past_label: is_labelled && !leaver.dry_run,
            is_deregistered: leaver.is_deregistered(),
            cx,
        }
    }

    pub(super) fn record(&self) -> &'a Record {
        self.leaver.record()
    }

    /// The load balancers must have been listed since then.
    pub(super) fn listing_needed(&self) -> Timestamp {
        let mut oldest = self.leaver.journal.joined();
        for need in self.needs {
            if let Need::Balancers(since) = need {
                oldest = oldest.max(*since);
            }
        }
        oldest
    }

    /// By when a controller should have taken it out everywhere, if one has shown itself. Our reads may run ahead of
    /// it for a whole pass, and see nothing of its work.
    fn controller_due(&self) -> Option<Timestamp> {
        let balancers = &self.cx.inventory.balancers;
        if balancers.controller_seen().is_none() || self.leaver.policy().is_urgent() {
            return None;
        }
        Some(self.record().at(Step::Excluded)? + reach::pass(balancers.all().len()) + CONTROLLER_QUIET)
    }

    pub(super) fn awaits_controller(&self) -> bool {
        let is_registered = !self.leaver.memberships.registered().is_empty();
        is_registered && self.controller_due().is_some_and(|due| self.cx.now < due)
    }

    /// For a load balancer that it is registered with.
    pub(super) fn action_in(&self, balancer: &BalancerState, membership: &Membership) -> TargetAction {
        let is_a_controllers = !balancer.is_by_address() && self.cx.inventory.balancers.is_managed(balancer);
        let registration = Registration {
            is_kept: self.leaver.last_targets.holds(balancer.id()),
            is_past_label: self.is_past_label,
            is_stored: self.leaver.journal.has_stored(membership.stored_by),
            controller_due: if is_a_controllers { self.controller_due() } else { None },
            settle: self.cx.settings.nlb_settle,
        };
        deregister::next(membership, registration, self.leaver.policy(), &self.leaver.times(), self.cx.now)
    }

    /// What to do about its targets in the latest read. `None` until we know that each address was still the
    /// instance's after that read.
    pub(super) fn action_for(&self, balancer: &BalancerState, removal: &Removal) -> Option<TargetAction> {
        let membership = self.record().balancers.get(balancer.id())?;
        if membership.stage != Stage::Registered {
            return None;
        }
        let read = balancer.read().fresh()?;
        for address in removal.targets.iter().filter_map(|target| target.address) {
            let host = self.leaver.host(self.cx.now)?;
            if !self.leaver.addresses.had(address, read, host, self.leaver.node.inspection()) {
                return None;
            }
        }
        Some(self.action_in(balancer, membership))
    }
}
