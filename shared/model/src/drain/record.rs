//! All that outlasts an invocation: enough for another to go on, and afterwards the departure's history.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::IpAddr,
};

use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{
    BalancerId, HookAction, Membership, Notice, Outcome, PodEntry, Reason, Sightings, Trigger, Warning,
};
use crate::{ids::InstanceId, surge::Surged};

/// More warnings or blockers of a kind than anyone reads would only swell the record.
pub const MOST_REMARKS: usize = 25;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub instance: InstanceId,
    /// Tells this departure from the instance's others, and sorts after theirs.
    pub id: String,
    /// Never empty. The first is the trigger.
    pub notices: Vec<Notice>,
    pub deadline: Timestamp,
    pub steps: BTreeMap<Step, Timestamp>,
    pub node: Option<String>,
    pub balancers: BTreeMap<BalancerId, Membership>,
    /// Fingerprints of the balancers that were read and did not hold the instance.
    pub absent_from: BTreeSet<u64>,
    /// The addresses that `ip` groups were searched for.
    pub addresses: BTreeSet<IpNet>,
    /// By when it may have left an NLB group unseen: our label came before our first read, or
    /// another invocation did.
    pub blind_since: Option<Timestamp>,
    /// The pods that were deleted although their eviction was refused. Each is stored before its DELETE.
    pub overridden: BTreeSet<String>,
    pub blockers: Vec<String>,
    pub warnings: BTreeSet<String>,
    pub outcome: Option<Outcome>,

    // Format 2 added the rest.
    #[serde(default)]
    pub reason: Option<Reason>,
    /// The pods that were on the Node before eviction began, by UID.
    #[serde(default)]
    pub pods: BTreeMap<String, PodEntry>,
    /// When we took over from an invocation that had stored no list of pods.
    #[serde(default)]
    pub pods_unlisted_until: Option<Timestamp>,
    /// The held load balancers whose pods have been picked to go first. Once those are gone, nothing else
    /// would show that the load balancer was ever explained.
    #[serde(default)]
    pub explained: BTreeSet<BalancerId>,
    /// The addresses of retired pods, and since when. They are watched, but no longer the instance's.
    #[serde(default)]
    pub retired_addresses: BTreeMap<IpAddr, Timestamp>,
    /// The deadline is the stack's, until the Auto Scaling group's own settings have been read.
    #[serde(default)]
    pub terms_pending: bool,

    // The rest are left out while they are empty. A reader of format 2 passes over them.
    /// What `warnings` was rendered from.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub noted: BTreeSet<Warning>,
    /// The metrics have had an earlier outcome of it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub counted: bool,
    /// And they have counted it as at risk.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub risk_counted: bool,
    /// Its Auto Scaling group was being deleted, so no replacement could come. That raises no alarm.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_teardown: bool,
    #[serde(default, skip_serializing_if = "Sightings::is_empty")]
    pub seen: Sightings,
    /// The pods whose replacement was to start first, by `namespace/name`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub surges: BTreeMap<String, Surged>,
}

/// An instance's latest entry in the table.
#[derive(Debug, Clone)]
pub enum Previous {
    None,
    Unreadable { id: String, why: String },
    Record { record: Box<Record>, revision: u64 },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    Noticed,
    Cordoned,
    Found,
    Guarded,
    Excluded,
    Deregistered,
    LeftBalancers,
    Evicting,
    Evicted,
    VolumesDetached,
    Retired,
    Completed,
    Restored,
}

impl Record {
    pub fn new(notice: Notice, after: Option<&str>, deadline: Timestamp) -> Self {
        Self {
            instance: notice.instance.clone(),
            id: next_id(after.unwrap_or_default()),
            steps: [(Step::Noticed, notice.at)].into(),
            notices: vec![notice],
            deadline,
            node: None,
            balancers: BTreeMap::new(),
            absent_from: BTreeSet::new(),
            addresses: BTreeSet::new(),
            blind_since: None,
            overridden: BTreeSet::new(),
            blockers: Vec::new(),
            warnings: BTreeSet::new(),
            outcome: None,
            reason: None,
            pods: BTreeMap::new(),
            pods_unlisted_until: None,
            explained: BTreeSet::new(),
            retired_addresses: BTreeMap::new(),
            terms_pending: false,
            noted: BTreeSet::new(),
            counted: false,
            risk_counted: false,
            is_teardown: false,
            seen: Sightings::default(),
            surges: BTreeMap::new(),
        }
    }

    pub fn trigger(&self) -> Trigger {
        self.notices.first().map_or(Trigger::Manual, Notice::trigger)
    }

    pub fn noticed(&self) -> Timestamp {
        self.at(Step::Noticed).unwrap_or(self.deadline)
    }

    pub fn at(&self, step: Step) -> Option<Timestamp> {
        self.steps.get(&step).copied()
    }

    pub fn reached(&self, step: Step) -> bool {
        self.steps.contains_key(&step)
    }

    /// When the time that ends at the deadline began. A hook that follows a hold gets all of its own.
    pub fn began(&self) -> Timestamp {
        self.notices.iter().find(|notice| !notice.is_hold()).map_or(self.noticed(), |notice| notice.at)
    }

    /// All the time that the drain has.
    pub fn span(&self) -> SignedDuration {
        self.deadline.duration_since(self.began())
    }

    /// When a controller may first have had cause to take the node out, as far as we know.
    pub fn taken_out_at(&self) -> Timestamp {
        let signed = self.seen.listing.as_ref().and_then(|listing| listing.signed_at());
        signed.map_or(self.noticed(), |signed| signed.min(self.noticed()))
    }

    /// The ports at which load balancers were seen to have the instance.
    pub fn target_ports(&self) -> impl Iterator<Item = u16> {
        self.balancers.values().flat_map(|membership| &membership.targets).filter_map(|target| target.port)
    }

    /// The gate's latest hold on the node.
    pub fn hold(&self) -> Option<&Notice> {
        self.notices.iter().rfind(|notice| notice.is_hold())
    }

    /// Whether the gate is all that began it.
    pub fn is_hold_only(&self) -> bool {
        self.notices.iter().all(Notice::is_hold)
    }

    /// The lifecycle action to heartbeat and complete, by its token if we have one.
    pub fn action(&self) -> Option<&HookAction> {
        self.notices.iter().filter_map(Notice::action).max_by_key(|action| action.token.is_some())
    }

    pub fn reclaim_at(&self) -> Option<Timestamp> {
        self.notices.iter().find_map(Notice::reclaim_at)
    }

    pub fn holds(&self, notice: &Notice) -> bool {
        self.notices.iter().any(|held| held.key() == notice.key())
    }

    /// Whether `offramp restore` has something to undo.
    pub fn is_restorable(&self) -> bool {
        self.by_hand().is_some() && !self.reached(Step::Restored)
    }

    pub fn by_hand(&self) -> Option<&Notice> {
        self.notices.iter().find(|notice| notice.trigger() == Trigger::Manual)
    }

    pub fn decide(&mut self, reason: Reason) {
        (self.outcome, self.reason) = (Some(reason.outcome()), Some(reason));
    }

    /// Whether the judge found a risk in it.
    pub fn has_a_risk(&self) -> bool {
        self.noted.iter().any(|warning| matches!(warning, Warning::Risk(_)))
    }

    /// The record that ends a drain which is still running, when that next tries to store its own. `None` if it
    /// has ended.
    pub fn called_off(&self, now: Timestamp) -> Option<Self> {
        if self.reached(Step::Completed) {
            return None;
        }
        let mut closed = self.clone();
        closed.close(Reason::CalledOff, now);
        Some(closed)
    }

    /// Ends it from outside, unless it has ended.
    pub fn close(&mut self, reason: Reason, now: Timestamp) {
        if self.outcome.is_none() {
            self.decide(reason);
        }
        self.steps.entry(Step::Completed).or_insert(now);
    }

    /// Says whether the warning is new. Those that many could earn leave room for the others, and for the judge's.
    pub fn warn(&mut self, warning: Warning) -> bool {
        let most = MOST_REMARKS * if warning.rules_out_clean() || !warning.is_one_of_many() { 2 } else { 1 };
        let fits = self.warnings.len() < most || self.noted.contains(&warning);
        let warning = if fits { warning } else { Warning::More { at_risk: warning.rules_out_clean() } };
        self.warnings.insert(warning.to_string());
        self.noted.insert(warning)
    }
}

/// Depends on the last id alone, so that two holders who begin one departure write to one key, and one loses.
fn next_id(last: &str) -> String {
    const DIGITS: usize = 8;
    let counted = last.split_at_checked(last.len().saturating_sub(DIGITS)).and_then(|(stem, count)| {
        let is_count = count.len() == DIGITS && count.bytes().all(|byte| byte.is_ascii_digit());
        Some((stem, count.parse::<u32>().ok().filter(|_| is_count)?))
    });
    let (stem, count) = counted.unwrap_or((last, 0));
    format!("{stem}{:0DIGITS$}", count + 1)
}

impl Step {
    /// The reason of its Event on the Node, by which people filter.
    pub fn event_reason(self) -> &'static str {
        match self {
            Self::Noticed => "DrainNoticed",
            Self::Cordoned => "DrainCordoned",
            Self::Found => "DrainFound",
            Self::Guarded => "DrainGuarded",
            Self::Excluded => "DrainExcluded",
            Self::Deregistered => "DrainDeregistered",
            Self::LeftBalancers => "DrainLeftBalancers",
            Self::Evicting => "DrainEvicting",
            Self::Evicted => "DrainEvicted",
            Self::VolumesDetached => "DrainVolumesDetached",
            Self::Retired => "DrainRetired",
            Self::Completed => "DrainCompleted",
            Self::Restored => "DrainRestored",
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Noticed => "noticed",
            Self::Cordoned => "cordoned the Node",
            Self::Found => "found its load balancers",
            Self::Guarded => "held as a last healthy target",
            Self::Excluded => "labelled the Node as excluded",
            Self::Deregistered => "began to deregister",
            Self::LeftBalancers => "left every load balancer",
            Self::Evicting => "began to evict",
            Self::Evicted => "pods gone",
            Self::VolumesDetached => "volumes detached",
            Self::Retired => "retired DaemonSet pods",
            Self::Completed => "completed",
            Self::Restored => "restored",
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_next_id_sorts_after_any_other() {
        assert_eq!(["", "00000009"].map(super::next_id), ["00000001", "00000010"]);
        for last in ["v2", "2026-12-01T10:00:00Z", "x00000041", "éééééééé", "+0000001"] {
            assert!(super::next_id(last).as_str() > last, "{last}");
        }
    }
}
