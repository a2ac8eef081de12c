//! Word that an instance is leaving. Several notices can describe one departure.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::ids::InstanceId;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notice {
    pub instance: InstanceId,
    /// When it reached us.
    pub at: Timestamp,
    pub cause: Cause,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Hook(HookAction),
    Spot {
        group: String,
        reclaim_at: Timestamp,
    },
    /// `offramp drain`.
    Manual {
        group: Option<String>,
    },
}

/// One instance's wait in our hook.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HookAction {
    pub group: String,
    /// Tells this wait from the instance's earlier and later ones. An adopted action has none.
    pub token: Option<String>,
}

impl Notice {
    /// The same for every delivery of one event.
    pub fn key(&self) -> String {
        let Self { instance, at, cause } = self;
        match cause {
            Cause::Hook(HookAction { token: Some(token), .. }) => format!("{instance}#hook#{token}"),
            Cause::Hook(_) => format!("{instance}#adopted#{at}"),
            Cause::Spot { reclaim_at, .. } => format!("{instance}#spot#{reclaim_at}"),
            Cause::Manual { .. } => format!("{instance}#manual#{at}"),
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
            Cause::Hook(HookAction { group, .. }) | Cause::Spot { group, .. } => Some(group),
            Cause::Manual { group } => group.as_deref(),
        }
    }
}
