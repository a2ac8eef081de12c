//! What we read from Auto Scaling, and which groups should have our hook.

use jiff::SignedDuration;
use serde::Serialize;

use crate::{
    ec2::{self, Tags},
    ids::InstanceId,
    seconds,
    settings::Settings,
};

/// Opts a group in to the hook that the value names.
pub const HOOK_TAG: &str = "offramp/hook";
/// Overrides the deadline for one group.
pub const MAX_DRAIN_TAG: &str = "offramp/max-drain-seconds";
/// The heartbeat timeout of the hook that we install.
pub const HEARTBEAT_TIMEOUT: SignedDuration = seconds(300);
/// Enough to outlast a missed heartbeat and the wait for the next minute's invocation.
pub const SHORTEST_SAFE_TIMEOUT: SignedDuration = seconds(180);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Group {
    pub name: String,
    pub tags: Tags,
    pub instances: Vec<InstanceId>,
}

impl Group {
    pub fn wants_hook(&self, settings: &Settings) -> bool {
        self.tags.get(HOOK_TAG).is_some_and(|hook| hook.trim() == settings.hook)
            || ec2::clusters(&self.tags).any(|cluster| Some(cluster) == settings.cluster.as_deref())
    }
}

/// The hook on a group that has our name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Hook {
    /// False for a launch hook, which is never ours whatever its name.
    pub on_terminate: bool,
    pub heartbeat_seconds: u32,
    pub global_seconds: u32,
    pub abandons: bool,
}

impl Hook {
    pub fn is_short(&self) -> bool {
        seconds(self.heartbeat_seconds) < SHORTEST_SAFE_TIMEOUT
    }
}

/// Whether installing should write our hook. A sound one that an operator tuned is left alone, and so
/// is a launch hook.
pub fn needs_install(hook: Option<Hook>) -> bool {
    hook.is_none_or(|hook| hook.on_terminate && (hook.abandons || hook.is_short()))
}

/// An instance as its group sees it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Member {
    pub instance: InstanceId,
    pub group: String,
    pub state: Lifecycle,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lifecycle {
    InService,
    /// On its way out, and not yet held by a hook.
    Leaving,
    /// Held by some hook. No API says which.
    Waiting,
    /// Past every terminate hook.
    Released,
    Other,
}

impl Lifecycle {
    pub fn parse(state: &str) -> Self {
        match state {
            "InService" => Self::InService,
            "Terminating" | "Warmed:Terminating" | "Warmed:Pending" => Self::Leaving,
            "Terminating:Wait" | "Warmed:Terminating:Wait" | "Warmed:Pending:Wait" => Self::Waiting,
            "Terminating:Proceed" | "Terminated" | "Warmed:Terminating:Proceed" | "Warmed:Terminated" => {
                Self::Released
            }
            _ => Self::Other,
        }
    }
}
