//! A stop delay that is too short, and how to lengthen it.

use std::collections::BTreeSet;

use jiff::SignedDuration;

use super::{Replica, Workload};
use crate::{
    routes::{Coverage, coverage},
    stop_delay::{ANNOTATION, Container, Program},
};

/// The minor version of Kubernetes from which a native `sleep` is on.
const NATIVE_SLEEP: u32 = 30;
/// The minor version of Kubernetes from which a MutatingAdmissionPolicy is on.
pub const POLICIES: u32 = 36;
/// The most that the policy takes from a namespace's label.
const LONGEST_BY_POLICY: u32 = 3600;

/// What one container needs.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mend {
    /// It has no preStop.
    AddSleep { container: String },
    /// Its preStop is a native `sleep`.
    LongerSleep { container: String },
    /// `index` is its place among the containers of the workload's manifest.
    Setting { container: String, index: usize, program: Program },
    /// It is a program that we know, whose setting is in a file.
    HiddenSetting(Program),
    /// Neither the policy nor a patch may replace a hook that someone wrote.
    ByHand { container: String },
}

impl Mend {
    fn of(container: &Container, index: usize) -> Self {
        let name = container.name.clone();
        match container.program {
            Some(program) if container.shows_setting() => Self::Setting { container: name, index, program },
            Some(program) => Self::HiddenSetting(program),
            None if container.sidecar => Self::ByHand { container: name },
            None if container.pre_stop.is_none() => Self::AddSleep { container: name },
            None if container.sleeps_natively => Self::LongerSleep { container: name },
            None => Self::ByHand { container: name },
        }
    }

    /// Whether `doctor --patches` writes it.
    pub fn has_patch(&self) -> bool {
        matches!(
            self,
            Self::AddSleep { .. }
                | Self::LongerSleep { .. }
                | Self::Setting { program: Program::IngressNginx, .. }
        )
    }

    fn advice(&self, seconds: u32) -> String {
        match self {
            Self::AddSleep { .. } | Self::LongerSleep { .. } => {
                format!("give it a preStop that sleeps for {seconds} s")
            }
            Self::Setting { program, .. } => format!("give {} {}", program.name(), program.setting(seconds)),
            Self::HiddenSetting(program) => format!(
                "give {} {}, and say so in the pod's annotation {ANNOTATION}",
                program.name(),
                program.setting(seconds)
            ),
            Self::ByHand { container } => {
                format!("make the preStop of the container {container} sleep for {seconds} s first")
            }
        }
    }
}

/// One workload's.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Shortfall {
    /// The most that any of its short routes needs.
    pub needs_seconds: u32,
    /// Its pods' grace period, with the time for that delay.
    pub grace_seconds: u32,
    pub mends: BTreeSet<Mend>,
    /// The cluster has no native `sleep`, so the image must have the command.
    pub by_command: bool,
    /// Of the route that needs the most.
    pub(super) has: SignedDuration,
    pub(super) is_target: bool,
    policy_passes_over: bool,
}

/// A route whose pod has too little.
#[derive(Debug, Clone, Copy)]
pub(super) struct Short {
    pub port: Option<u16>,
    pub has: SignedDuration,
    pub needs: SignedDuration,
    pub is_target: bool,
}

impl Shortfall {
    /// `minor` is the cluster's version, as in 1.`minor`, if it could be read.
    pub(super) fn add(&mut self, replica: &Replica, short: Short, minor: Option<u32>) {
        let (needs, delays) = (whole_seconds(short.needs), &replica.pod.stop_delays);
        if needs > self.needs_seconds || (needs == self.needs_seconds && short.has < self.has) {
            (self.needs_seconds, self.has, self.is_target) = (needs, short.has, short.is_target);
        }
        self.grace_seconds = self.grace_seconds.max(replica.pod.grace_seconds.saturating_add(needs));
        self.by_command = minor.is_some_and(|minor| minor < NATIVE_SLEEP);
        self.policy_passes_over |= !replica.always_restarts || minor.is_none_or(|minor| minor < POLICIES);
        for (container, delay) in delays.passed(short.port) {
            if matches!(coverage(delay, short.needs), Coverage::TooShort { .. }) {
                self.mends.insert(Mend::of(container, delays.place_in_manifest(container)));
            }
        }
    }

    /// The policy has one label for a namespace, so `in_namespace` is the most that any workload there needs.
    pub(super) fn fix(&self, workload: &Workload, in_namespace: SignedDuration) -> String {
        let label = whole_seconds(in_namespace);
        let only_adds = self.mends.iter().all(|mend| matches!(mend, Mend::AddSleep { .. }));
        if only_adds && !self.policy_passes_over && label <= LONGEST_BY_POLICY {
            return format!(
                "run `offramp manifests --stop-delay-policy | kubectl apply -f -` and `kubectl label --overwrite \
                 namespace {} offramp/stop-delay={label}`, and restart its pods",
                workload.namespace
            );
        }
        let mut steps = Vec::from_iter(self.mends.iter().map(|mend| mend.advice(self.needs_seconds)));
        steps.push("raise its grace period by as much".into());
        steps.dedup();
        let mut fix = format!("in its manifest, {}", steps.join(", and "));
        if workload.can_be_patched() && self.mends.iter().all(Mend::has_patch) {
            fix.push_str("; for Kustomize, run `offramp doctor --patches stop-delays`");
        }
        fix
    }
}

fn whole_seconds(time: SignedDuration) -> u32 {
    time.as_secs().try_into().unwrap_or(u32::MAX)
}
