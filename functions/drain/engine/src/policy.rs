//! All that differs between a hook, a spot warning, a drain by hand and the gate's hold.

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Cause, Notice, Reason},
    marks::{LEAVING_TAINT, Why},
    node::{KARPENTERS_TAINT, Pod, PodKind, Sign},
    rate::Urgency,
    seconds,
};

/// Auto Scaling takes a while to see that a spot instance is gone.
const REPLACEMENT_LAG: SignedDuration = seconds(300);

/// What to do when a load balancer would lose its last healthy target.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum AtLastTarget {
    /// Wait for a replacement, then go on without one.
    Wait,
    /// Wait for a replacement, then stop.
    WaitThenStop,
    /// Stop at once: the replacement starts only after an eviction that we are holding up.
    GiveWay,
    Skip,
}

/// When the exclusion label goes on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Label {
    /// Or after the search, if that takes only a moment.
    AtOnce,
    AfterSearch,
    /// The same, for a cordon or a taint that can be taken back. So it never goes on more than half of the cluster.
    Revocable,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Evictions {
    AtOnce,
    AfterTraffic,
    /// Cordoning, evicting and retiring are another party's work.
    NotOurs,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Policy {
    pub at_last_target: AtLastTarget,
    pub label: Label,
    /// Otherwise only a controller takes its targets out, since only that would put them back.
    pub deregisters: bool,
    pub evictions: Evictions,
    /// The instance is going whatever we do. So a refusal is overridden in the end, and no step waits long
    /// for the table: there is nothing to undo.
    pub doomed: bool,
    pub urgency: Urgency,
    /// What it is called if the deadline comes first.
    pub out_of_time: Reason,
    pub why: Why,
}

impl Policy {
    pub(crate) const HOOK: Self = Self {
        at_last_target: AtLastTarget::Wait,
        label: Label::AfterSearch,
        deregisters: true,
        evictions: Evictions::AfterTraffic,
        doomed: true,
        urgency: Urgency::Ordinary,
        out_of_time: Reason::Deadline,
        why: Why::Leaving,
    };

    pub(crate) const BY_HAND: Self =
        Self { doomed: false, out_of_time: Reason::Unfinished, why: Why::Manual, ..Self::HOOK };

    /// `hooked`: the instance is in an Auto Scaling group that has our hook.
    pub(crate) fn spot(reclaim_at: Timestamp, deadline: Timestamp, hooked: bool) -> Self {
        Self {
            // Another tool evicts an unhooked node's pods at once, so its targets would lead nowhere.
            at_last_target: if hooked { AtLastTarget::Wait } else { AtLastTarget::Skip },
            label: Label::AtOnce,
            evictions: if hooked { Evictions::AtOnce } else { Evictions::NotOurs },
            urgency: Urgency::Urgent,
            out_of_time: if reclaim_at <= deadline { Reason::SpotReclaim } else { Reason::Deadline },
            why: Why::SpotUntil(reclaim_at + REPLACEMENT_LAG),
            ..Self::HOOK
        }
    }

    pub(crate) fn hold(sign: Sign) -> Self {
        Self {
            at_last_target: AtLastTarget::GiveWay,
            label: if sign.is_final() { Label::AfterSearch } else { Label::Revocable },
            deregisters: sign.is_final(),
            evictions: Evictions::NotOurs,
            doomed: sign.is_final(),
            urgency: Urgency::Ordinary,
            out_of_time: Reason::HoldCapped,
            why: Why::Held(sign),
        }
    }

    /// The most pressing notice decides: a spot warning, a hook, a drain by hand, and last the latest hold.
    pub(crate) fn of(notices: &[Notice], deadline: Timestamp, keep_last: bool) -> Self {
        let rank = |notice: &&Notice| match notice.cause {
            Cause::Hold { .. } => 0,
            Cause::Manual { .. } => 1,
            Cause::Hook(_) => 2,
            Cause::Spot { .. } => 3,
        };
        match notices.iter().max_by_key(rank).map(|notice| &notice.cause) {
            Some(Cause::Spot { reclaim_at, .. }) => {
                Self::spot(*reclaim_at, deadline, notices.iter().any(|notice| notice.group().is_some()))
            }
            Some(Cause::Hook(_)) => Self::HOOK,
            Some(Cause::Hold { sign, .. }) => Self::hold(*sign),
            _ if keep_last => Self { at_last_target: AtLastTarget::WaitThenStop, ..Self::BY_HAND },
            _ => Self::BY_HAND,
        }
    }

    pub(crate) fn is_urgent(&self) -> bool {
        self.urgency == Urgency::Urgent
    }

    pub(crate) fn empties_the_node(&self) -> bool {
        self.evictions != Evictions::NotOurs
    }

    /// Whether the pod is told to stop before the node goes, by us or by the tool that drains it.
    pub(crate) fn will_stop(&self, pod: &Pod) -> bool {
        let is_karpenters = !self.empties_the_node() && self.why.sign().is_none_or(Sign::is_final);
        match pod.kind {
            PodKind::Mirror => false,
            _ if is_karpenters => !pod.tolerates(KARPENTERS_TAINT),
            PodKind::Workload => true,
            PodKind::DaemonSet => {
                self.empties_the_node() && !pod.host_network && !pod.tolerates(LEAVING_TAINT)
            }
        }
    }
}
