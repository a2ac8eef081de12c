//! A workload whose serving pods all go with one node: does a surge save its requests?

use std::collections::BTreeMap;

use super::{Estate, Replica, Tool, exit::Exit};
use crate::{
    finding::{Finding, some_of},
    surge::{self, Never, Owners, Surroundings},
};

const GRANT: &str = "`offramp manifests --surge | kubectl apply -f -`";

/// The namespaces that ask for surges. One has no owners if drain lacks the rights.
pub type Asking = BTreeMap<String, Option<Owners>>;

/// Why its replacement does not start first.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum NoSurge {
    /// That namespace has only to ask.
    NotAsked(String),
    /// Its namespace does not ask, and asking would not help.
    OfNoUse,
    NeedsGate(Tool),
    Because(String),
}

impl NoSurge {
    /// To follow the sentence that says what the workload lacks.
    pub(super) fn why(&self) -> String {
        match self {
            Self::NotAsked(_) | Self::OfNoUse => String::new(),
            Self::NeedsGate(tool) => format!("; only the gate can make {} wait for a surge", tool.name()),
            Self::Because(why) => format!("; it gets no surge, since {why}"),
        }
    }

    /// To follow the plainer fix.
    pub(super) fn other_fix(&self) -> String {
        match self {
            Self::NotAsked(namespace) => format!(
                "; or have its replacement start first, with {GRANT} and `kubectl label namespace {namespace} {}=true`",
                surge::NAMESPACE_LABEL
            ),
            Self::NeedsGate(_) => "; or turn the gate on, with GateMode=act".into(),
            Self::OfNoUse | Self::Because(_) => String::new(),
        }
    }
}

/// Gives the tool that the gate holds while the replacement starts, if there is one.
pub(super) fn surge(
    estate: &Estate<'_>,
    replica: &Replica,
    is_tied: bool,
    exit: Exit,
) -> Result<Option<Tool>, NoSurge> {
    let (pod, tool) = (&replica.pod, exit.evictor(&replica.pod));
    let tainter = tool.filter(|tool| is_tied && *tool != Tool::Eks);
    let Some(owners) = estate.asking.get(&pod.id.namespace) else {
        let could_help = replica.workload.kind.as_deref() == Some("Deployment") && tainter.is_none();
        return Err(if could_help { NoSurge::NotAsked(pod.id.namespace.clone()) } else { NoSurge::OfNoUse });
    };
    let around = Surroundings { owners: owners.as_ref(), services: estate.services, budgets: estate.budgets };
    if pod.release.is_none() {
        surge::allowed(pod, around, estate.now).map_err(|never| NoSurge::Because(never.to_string()))?;
    }
    if let Some(tool) = tainter {
        return Err(NoSurge::Because(format!("a controller takes its node out for {}'s taint", tool.name())));
    }
    match (tool, exit) {
        (Some(Tool::AutoMode), _) => Err(NoSurge::Because("the gate is unconfirmed on EKS Auto Mode".into())),
        (Some(tool), _) if estate.guards.gate.is_none() => Err(NoSurge::NeedsGate(tool)),
        (Some(_), _) | (None, Exit::Hook(_)) => Ok(tool),
        (None, Exit::Unheld(_) | Exit::Abrupt) => Err(NoSurge::Because("nothing holds its node".into())),
    }
}

pub(super) fn missing_rights(asking: &Asking) -> Option<Finding> {
    let denied = Vec::from_iter(asking.iter().filter(|(_, owners)| owners.is_none()).map(|(name, _)| name));
    if denied.is_empty() {
        return None;
    }
    let detail = format!("it is labelled {}=true, but {}", surge::NAMESPACE_LABEL, Never::NoRights);
    Some(Finding::problem("surge-rights", some_of(&denied), detail, format!("run {GRANT}")))
}
