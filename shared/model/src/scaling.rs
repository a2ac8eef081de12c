//! What we read from Auto Scaling, and which groups should have our hook.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use crate::{
    ec2::{self, Tags},
    ids::InstanceId,
    seconds,
    settings::Settings,
};

/// Opts a group in to the hook that the value names.
pub const HOOK_TAG: &str = "offramp/hook";
/// As the value of [`HOOK_TAG`], opts a group out of every hook of ours.
pub const NO_HOOK: &str = "none";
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
        let is_the_clusters = ec2::clusters(&self.tags).any(|name| Some(name) == settings.cluster.as_deref());
        !self.opts_out() && (is_the_clusters || self.tagged_hook() == Some(&settings.hook))
    }

    pub fn opts_out(&self) -> bool {
        self.tagged_hook().is_some_and(|hook| hook.eq_ignore_ascii_case(NO_HOOK))
    }

    /// The value of its [`HOOK_TAG`], unless that is blank.
    pub fn tagged_hook(&self) -> Option<&str> {
        self.tags.get(HOOK_TAG).map(|hook| hook.trim()).filter(|hook| !hook.is_empty())
    }
}

/// Why a group that was asked for by name cannot take the hook `ours`. `hook` is the one of that name that it has.
pub fn obstacle_to_hook(
    group: &Group,
    operator: Option<&str>,
    hook: Option<Hook>,
    ours: &str,
) -> Option<String> {
    let name = &group.name;
    if let Some(operator) = operator {
        return Some(format!("{operator} operates {name}, and lets nobody else add a hook"));
    }
    if let Some(other) = group.tagged_hook().filter(|tagged| *tagged != ours) {
        return Some(format!("{name} is tagged {HOOK_TAG}={other}: remove that tag first"));
    }
    if hook.is_some_and(|hook| !hook.on_terminate) {
        return Some(format!("{name} has a launch hook named {ours}: give that hook another name first"));
    }
    None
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
    Starting,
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
            "Pending" | "Pending:Wait" | "Pending:Proceed" => Self::Starting,
            "InService" => Self::InService,
            // Terminate hooks also hold an instance whose root volume is to be replaced. It then comes back.
            "ReplacingRootVolume" => Self::Leaving,
            "ReplacingRootVolume:Wait" => Self::Waiting,
            "ReplacingRootVolume:Proceed" => Self::Released,
            "Terminating" | "Warmed:Terminating" | "Warmed:Pending" => Self::Leaving,
            "Terminating:Wait" | "Warmed:Terminating:Wait" | "Warmed:Pending:Wait" => Self::Waiting,
            "Terminating:Proceed" | "Terminated" | "Warmed:Terminating:Proceed" | "Warmed:Terminated" => {
                Self::Released
            }
            _ => Self::Other,
        }
    }
}

/// How much of Auto Scaling the minute's run reads. Its rate limit is the whole account's, so four runs in five
/// read only the groups whose tags are ours, and only the hooks of groups that are new.
#[derive(Debug, Clone, Default)]
pub struct ReadPlan {
    round_began: Option<Timestamp>,
    /// How many instances the account had, if they were listed in this round.
    instances: Option<usize>,
    /// The groups whose hook was found sound, or written, in this round.
    hooked: BTreeSet<String>,
    has_counted: bool,
}

impl ReadPlan {
    /// Ends between the fourth run after its first and the fifth, however they are jittered.
    const ROUND: SignedDuration = seconds(270);
    /// Two pages, which cost no more than the two listings by tag.
    const SMALL_ACCOUNT: usize = 100;

    /// Forgets all that a round which has ended knew.
    pub fn advance(&mut self, now: Timestamp) -> &mut Self {
        if self.round_began.is_none_or(|began| !(began..began + Self::ROUND).contains(&now)) {
            *self = Self { round_began: Some(now), ..Self::default() };
        }
        self
    }

    /// Only this finds an instance that waits in an untagged group, or in a warm pool.
    pub fn lists_whole_account(&self) -> bool {
        self.instances.is_none_or(|instances| instances <= Self::SMALL_ACCOUNT)
    }

    pub fn listed(&mut self, instances: usize) {
        self.instances = Some(instances);
    }

    /// Says whether it falls to this run to count the unprotected nodes, which one run of each round does.
    pub fn take_count(&mut self) -> bool {
        !std::mem::replace(&mut self.has_counted, true)
    }

    pub fn reads_hook_of(&self, group: &str) -> bool {
        !self.hooked.contains(group)
    }

    pub fn found_hooked(&mut self, group: &str) {
        self.hooked.insert(group.to_owned());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_root_volume_replacement_is_held_like_a_termination() {
        let states =
            ["", ":Wait", ":Proceed"].map(|step| Lifecycle::parse(&format!("ReplacingRootVolume{step}")));
        assert_eq!(states, [Lifecycle::Leaving, Lifecycle::Waiting, Lifecycle::Released]);
    }

    #[test]
    fn a_large_account_is_listed_every_fifth_minute_and_a_small_one_every_minute() {
        for (instances, expected) in [(101, vec![0, 5]), (100, Vec::from_iter(0..7))] {
            let mut plan = ReadPlan::default();
            let lists = |minute: &u32| {
                let whole = plan.advance(Timestamp::UNIX_EPOCH + seconds(minute * 60)).lists_whole_account();
                plan.listed(instances);
                whole
            };
            assert_eq!(Vec::from_iter((0..7).filter(lists)), expected);
        }
    }

    fn group(tags: &[(&str, &str)]) -> Group {
        let tags = tags.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect();
        Group { name: "workers".into(), tags, instances: Vec::new() }
    }

    #[test]
    fn a_group_wants_the_hook_if_it_is_the_clusters_or_tagged_for_it_unless_it_opts_out() {
        let settings = Settings::read(|name| (name == crate::settings::CLUSTER_NAME).then(|| "prod".into()));
        let (settings, in_cluster) = (settings.unwrap(), ("eks:cluster-name", "prod"));
        for (tags, expected) in [
            (&[in_cluster][..], true),
            (&[(HOOK_TAG, " offramp")], true),
            (&[(HOOK_TAG, "another")], false),
            (&[in_cluster, (HOOK_TAG, " None ")], false),
        ] {
            assert_eq!(group(tags).wants_hook(&settings), expected, "{tags:?}");
        }
    }

    #[test]
    fn naming_a_group_overrides_nobodys_tag_or_hook() {
        let launch =
            Hook { on_terminate: false, heartbeat_seconds: 300, global_seconds: 300, abandons: false };
        for (tag, operator, hook, expected) in [
            ("", None, None, None),
            ("offramp", None, Some(Hook { on_terminate: true, ..launch }), None),
            ("none", None, None, Some("offramp/hook=none")),
            ("another", None, None, Some("offramp/hook=another")),
            ("", Some("eks.amazonaws.com"), None, Some("operates")),
            ("", None, Some(launch), Some("launch hook")),
        ] {
            let obstacle = obstacle_to_hook(&group(&[(HOOK_TAG, tag)]), operator, hook, "offramp");
            assert_eq!(obstacle.is_some(), expected.is_some(), "{obstacle:?}");
            assert!(obstacle.unwrap_or_default().contains(expected.unwrap_or_default()));
        }
    }
}
