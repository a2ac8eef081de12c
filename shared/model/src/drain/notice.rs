//! Word that an instance is leaving. Several notices can describe one departure.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{ids::InstanceId, node::Sign, scaling::Hook};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notice {
    pub instance: InstanceId,
    /// When it reached us.
    pub at: Timestamp,
    pub cause: Cause,
    /// The instance is not terminated: it goes to a warm pool, or gets a new root volume.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_instance: bool,
    /// For a hold: when Karpenter ends the node's pods, whatever their grace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pods_end: Option<Timestamp>,
    /// For a hold that is being released: from when the gate may hold the node again for the same sign.
    #[serde(skip)]
    pub anew_at: Option<Timestamp>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Hook(HookAction),
    Spot {
        /// `None`: no Auto Scaling group with our hook has the instance, so its pods are another's to evict.
        group: Option<String>,
        reclaim_at: Timestamp,
    },
    /// `offramp drain`.
    Manual {
        group: Option<String>,
    },
    /// Another party is draining the Node, and the gate has it wait, until `cap` at the latest.
    Hold {
        sign: Sign,
        cap: Timestamp,
    },
}

/// What began a departure.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Trigger {
    Hook,
    Adopted,
    Spot,
    Manual,
    Gate,
}

/// One instance's wait in our hook.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HookAction {
    pub group: String,
    /// Tells this wait from the instance's earlier and later ones. An adopted action has none.
    pub token: Option<String>,
}

impl Notice {
    pub fn new(instance: InstanceId, at: Timestamp, cause: Cause) -> Self {
        Self { instance, at, cause, keeps_instance: false, pods_end: None, anew_at: None }
    }

    /// The same for every delivery of one event.
    pub fn key(&self) -> String {
        let Self { instance, at, cause, .. } = self;
        match cause {
            Cause::Hook(HookAction { token: Some(token), .. }) => format!("{instance}#hook#{token}"),
            Cause::Hook(_) => format!("{instance}#adopted#{at}"),
            Cause::Spot { reclaim_at, .. } => format!("{instance}#spot#{reclaim_at}"),
            Cause::Manual { .. } => format!("{instance}#manual#{at}"),
            Cause::Hold { sign, .. } => format!("{instance}#hold#{}#{at}", sign.name()),
        }
    }

    pub fn trigger(&self) -> Trigger {
        match self.cause {
            Cause::Hook(HookAction { token: Some(_), .. }) => Trigger::Hook,
            Cause::Hook(_) => Trigger::Adopted,
            Cause::Spot { .. } => Trigger::Spot,
            Cause::Manual { .. } => Trigger::Manual,
            Cause::Hold { .. } => Trigger::Gate,
        }
    }

    pub fn is_hold(&self) -> bool {
        self.trigger() == Trigger::Gate
    }

    pub fn reclaim_at(&self) -> Option<Timestamp> {
        match self.cause {
            Cause::Spot { reclaim_at, .. } => Some(reclaim_at),
            _ => None,
        }
    }

    pub fn action(&self) -> Option<&HookAction> {
        match &self.cause {
            Cause::Hook(action) => Some(action),
            _ => None,
        }
    }

    pub fn group(&self) -> Option<&str> {
        match &self.cause {
            Cause::Hook(HookAction { group, .. }) => Some(group),
            Cause::Spot { group, .. } | Cause::Manual { group } => group.as_deref(),
            Cause::Hold { .. } => None,
        }
    }
}

/// What an Auto Scaling group's settings mean for its departures.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Terms {
    pub hook: Option<Hook>,
    /// The value of the group's `offramp/max-drain-seconds` tag.
    pub max_drain_tag: Option<String>,
    /// Its `MaxSize` is 0, as when it is being deleted.
    pub is_closed: bool,
    /// Its instances that are starting or in service.
    pub active: Vec<InstanceId>,
}
