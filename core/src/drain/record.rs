//! All that outlasts an invocation: enough for another to go on, and afterwards the departure's history.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{BalancerId, Cause, HookAction, Membership, Notice};
use crate::ids::InstanceId;

/// More warnings or blockers than anyone reads would only swell the record.
pub(super) const MOST_REMARKS: usize = 25;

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
    /// Set when an unreadable record came before: it may have listed an NLB group that is yet to settle.
    pub blind_since: Option<Timestamp>,
    /// The pods that were deleted against their budgets.
    pub overridden: BTreeSet<String>,
    pub blockers: Vec<String>,
    pub warnings: BTreeSet<String>,
    pub outcome: Option<Outcome>,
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

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Clean,
    /// Our deadline came first.
    Forced,
    /// A spot deadline came first.
    Interrupted,
    /// It ended without us.
    Gone,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Trigger {
    Hook,
    Adopted,
    Spot,
    Manual,
}

impl Record {
    pub fn new(notice: Notice, after: Option<&str>, deadline: Timestamp) -> Self {
        let id = format!("{:.3}", notice.at);
        Self {
            instance: notice.instance.clone(),
            id: after.filter(|last| **last >= *id).map_or(id, |last| format!("{last}+")),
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
        }
    }

    pub fn trigger(&self) -> Trigger {
        match self.notices.first().map(|notice| &notice.cause) {
            Some(Cause::Hook(HookAction { token: Some(_), .. })) => Trigger::Hook,
            Some(Cause::Hook(_)) => Trigger::Adopted,
            Some(Cause::Spot { .. }) => Trigger::Spot,
            Some(Cause::Manual { .. }) | None => Trigger::Manual,
        }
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

    /// All the time that the drain has.
    pub fn span(&self) -> SignedDuration {
        self.deadline.duration_since(self.noticed())
    }

    /// The lifecycle action to heartbeat and complete, by its token if we have one.
    pub fn action(&self) -> Option<&HookAction> {
        self.notices.iter().filter_map(Notice::action).max_by_key(|action| action.token.is_some())
    }

    pub fn reclaim_at(&self) -> Option<Timestamp> {
        self.notices.iter().find_map(|notice| match notice.cause {
            Cause::Spot { reclaim_at, .. } => Some(reclaim_at),
            _ => None,
        })
    }

    pub fn holds(&self, notice: &Notice) -> bool {
        self.notices.iter().any(|held| held.key() == notice.key())
    }

    /// Whether `offramp restore` has something to undo.
    pub fn is_restorable(&self) -> bool {
        self.trigger() == Trigger::Manual && !self.reached(Step::Restored)
    }

    pub(super) fn warn(&mut self, warning: String) {
        if self.warnings.len() < MOST_REMARKS {
            self.warnings.insert(warning);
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

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for Trigger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
