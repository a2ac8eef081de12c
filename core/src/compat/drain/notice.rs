use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    drain::model::{self, HookAction},
    ids::InstanceId,
};

/// A view of [`model::Notice`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notice {
    pub instance: InstanceId,
    pub at: Timestamp,
    pub cause: Cause,
}

/// A view of [`model::Cause`]. The gate's hold shows as a drain by hand.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Hook(HookAction),
    Spot { group: String, reclaim_at: Timestamp },
    Manual { group: Option<String> },
}

/// A view of [`model::Trigger`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Trigger {
    Hook,
    Adopted,
    Spot,
    Manual,
}

impl Notice {
    /// The same for every delivery of one event.
    pub fn key(&self) -> String {
        model::Notice::from(self.clone()).key()
    }

    pub fn action(&self) -> Option<&HookAction> {
        if let Cause::Hook(action) = &self.cause { Some(action) } else { None }
    }

    pub fn group(&self) -> Option<&str> {
        match &self.cause {
            Cause::Hook(HookAction { group, .. }) | Cause::Spot { group, .. } => Some(group),
            Cause::Manual { group } => group.as_deref(),
        }
    }
}

impl From<Notice> for model::Notice {
    fn from(Notice { instance, at, cause }: Notice) -> Self {
        let cause = match cause {
            Cause::Hook(action) => model::Cause::Hook(action),
            Cause::Spot { group, reclaim_at } => {
                model::Cause::Spot { group: Some(group).filter(|it| !it.is_empty()), reclaim_at }
            }
            Cause::Manual { group } => model::Cause::Manual { group },
        };
        Self::new(instance, at, cause)
    }
}

impl From<model::Notice> for Notice {
    fn from(model::Notice { instance, at, cause, .. }: model::Notice) -> Self {
        let cause = match cause {
            model::Cause::Hook(action) => Cause::Hook(action),
            model::Cause::Spot { group, reclaim_at } => {
                Cause::Spot { group: group.unwrap_or_default(), reclaim_at }
            }
            model::Cause::Manual { group } => Cause::Manual { group },
            model::Cause::Hold { .. } => Cause::Manual { group: None },
        };
        Self { instance, at, cause }
    }
}

impl From<model::Trigger> for Trigger {
    fn from(trigger: model::Trigger) -> Self {
        match trigger {
            model::Trigger::Hook => Self::Hook,
            model::Trigger::Adopted => Self::Adopted,
            model::Trigger::Spot => Self::Spot,
            model::Trigger::Manual | model::Trigger::Gate => Self::Manual,
        }
    }
}

impl fmt::Display for Trigger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
