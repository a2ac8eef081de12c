//! Each reason that a workload's requests are not protected, with its words and its fix.
//!
//! The words name no workload, so those with one cause can be told together.

use jiff::SignedDuration;

use super::{Tool, Verdict, lone::NoSurge};
use crate::{node::KARPENTERS_TAINT, scaling::MAX_DRAIN_TAG, stop_delay::ANNOTATION};

const TURN_THE_GATE_ON: &str =
    "turn the gate on, with GateMode=act and DrainMode=act; or use ip targets, which need only a stop delay";
const USE_IP_TARGETS: &str = "use ip targets, which are Auto Mode's default, with a stop delay; a pod must not \
                              tolerate the taint karpenter.sh/disrupted";

/// Who is told of a concern in `findings`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Scope {
    /// It is mended in the workload, so each has a finding.
    Workload,
    /// It is mended once for all, so they share one.
    Shared,
    /// A check on the hooks or on the load balancer already has a finding.
    Elsewhere,
}

/// From the one that loses the most requests.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Concern {
    NoHook,
    DrainObserves,
    NeedsGate(Tool),
    AutoModeEndsTarget,
    LoneReplica(NoSurge),
    OnOneNode(NoSurge),
    AloneInZone,
    NeverEvicted(Tool),
    StaticPod,
    ShortDelay { is_target: bool, has: SignedDuration, needs: SignedDuration, fix: String },
    NotManaged(Tool),
    PastTheCap(Tool),
    PastTheDeadline,
    DrainingOff,
    BudgetNeverAllows(String),

    UnknownDelay { needs: SignedDuration },
    AutoscalerMayRun,
    GateUnconfirmed,
    InAnotherAccount,
    PartlyRead,
}

impl Concern {
    pub(super) fn verdict(&self) -> Verdict {
        match self {
            Self::UnknownDelay { .. }
            | Self::AutoscalerMayRun
            | Self::GateUnconfirmed
            | Self::InAnotherAccount
            | Self::PartlyRead => Verdict::Unknown,
            _ => Verdict::AtRisk,
        }
    }

    /// Whether the gate would mend it, or is meant to.
    pub(super) fn is_for_the_gate(&self) -> bool {
        matches!(self, Self::NeedsGate(_) | Self::NotManaged(_) | Self::PastTheCap(_))
            || matches!(self.no_surge(), Some(NoSurge::NeedsGate(_)))
    }

    pub(super) fn no_surge(&self) -> Option<&NoSurge> {
        match self {
            Self::LoneReplica(no_surge) | Self::OnOneNode(no_surge) => Some(no_surge),
            _ => None,
        }
    }

    pub(super) fn check(&self) -> (&'static str, Scope) {
        match self {
            Self::NoHook => ("node-uncovered", Scope::Elsewhere),
            Self::DrainObserves => ("observing", Scope::Shared),
            Self::NeedsGate(Tool::Karpenter) | Self::AutoModeEndsTarget => ("node-uncovered", Scope::Shared),
            Self::NeedsGate(_) | Self::AutoscalerMayRun => ("needs-gate", Scope::Shared),
            Self::LoneReplica(_) | Self::OnOneNode(_) => ("lone-replica", Scope::Workload),
            Self::AloneInZone => ("alone-in-zone", Scope::Workload),
            Self::NeverEvicted(_) | Self::StaticPod => ("never-evicted", Scope::Workload),
            Self::ShortDelay { .. } => ("no-prestop-delay", Scope::Workload),
            Self::NotManaged(_) => ("unmanaged-target-group", Scope::Shared),
            Self::PastTheCap(Tool::Autoscaler) => ("autoscaler-cap", Scope::Elsewhere),
            Self::PastTheCap(_) => ("gate-cap", Scope::Elsewhere),
            Self::PastTheDeadline => ("delay-above-deadline", Scope::Elsewhere),
            Self::DrainingOff => ("classic-draining-off", Scope::Elsewhere),
            Self::BudgetNeverAllows(_) => ("budget-never-allows", Scope::Workload),
            Self::UnknownDelay { .. } => ("unknown-prestop-delay", Scope::Workload),
            Self::GateUnconfirmed | Self::InAnotherAccount | Self::PartlyRead => {
                ("not-checked", Scope::Shared)
            }
        }
    }

    pub(super) fn why(&self) -> String {
        match self {
            Self::NoHook => "no hook of ours holds its nodes, so they leave undrained".into(),
            Self::DrainObserves => "drain only observes, so its nodes leave undrained".into(),
            Self::NeedsGate(Tool::Karpenter) => {
                "Karpenter ends its nodes while they have traffic, and the gate holds nothing".into()
            }
            Self::NeedsGate(tool) => format!(
                "{} evicts its pods before our hook fires, while they have traffic, and the gate holds nothing",
                tool.name()
            ),
            Self::AutoModeEndsTarget => "EKS Auto Mode ends its nodes while they have traffic".into(),
            Self::LoneReplica(no_surge) => {
                format!(
                    "it has no second Ready pod, so nothing serves until a replacement does{}",
                    no_surge.why()
                )
            }
            Self::OnOneNode(no_surge) => {
                format!("all its Ready pods are on one node, and can go together{}", no_surge.why())
            }
            Self::AloneInZone => {
                "its load balancer does not cross zones, and in some zone only one node serves it".into()
            }
            Self::NeverEvicted(tool) => {
                format!(
                    "{} does not evict its pods, so they end with the node and get no stop delay",
                    tool.name()
                )
            }
            Self::StaticPod => "it is a static pod, which ends with its node and gets no stop delay".into(),
            Self::ShortDelay { is_target, has, needs, .. } => format!(
                "{}, so it needs a stop delay of {} s, and it has {} s",
                if *is_target { "it is an ip target" } else { "others forward requests to it" },
                needs.as_secs(),
                has.as_secs()
            ),
            Self::NotManaged(tool) => format!(
                "no controller manages its target group, so the gate cannot move its traffic before {} evicts",
                tool.name()
            ),
            Self::PastTheCap(tool) => {
                format!("leaving its load balancer takes longer than the gate holds {}", tool.name())
            }
            Self::PastTheDeadline => "leaving its load balancer takes longer than a drain may".into(),
            Self::DrainingOff => {
                "its Classic ELB has connection draining off, and cuts requests in flight".into()
            }
            Self::BudgetNeverAllows(budget) => format!(
                "the PodDisruptionBudget {budget} can never allow an eviction, so a drain waits and then overrides it"
            ),
            Self::UnknownDelay { needs } => format!(
                "it needs a stop delay of {} s, and its preStop does not show how long it serves on",
                needs.as_secs()
            ),
            Self::AutoscalerMayRun => {
                "an Auto Scaling group is tagged for Cluster Autoscaler, which would evict \
                                       its pods while they have traffic"
                    .into()
            }
            Self::GateUnconfirmed => "it relies on the gate, which is unconfirmed on EKS Auto Mode".into(),
            Self::InAnotherAccount => {
                "its target group is in another account, where doctor cannot read it".into()
            }
            Self::PartlyRead => "doctor found no risk, but could not read all that bears on it".into(),
        }
    }

    pub(super) fn fix(&self) -> String {
        match self {
            Self::NoHook => "put the nodes in an Auto Scaling group, and run `offramp hooks install`".into(),
            Self::DrainObserves => "deploy with DrainMode=act".into(),
            Self::NeedsGate(_) => TURN_THE_GATE_ON.into(),
            Self::AutoscalerMayRun => format!("if it runs, {TURN_THE_GATE_ON}"),
            Self::AutoModeEndsTarget | Self::GateUnconfirmed => USE_IP_TARGETS.into(),
            Self::LoneReplica(no_surge) => {
                format!("run two replicas or more, on different nodes{}", no_surge.other_fix())
            }
            Self::OnOneNode(no_surge) => {
                format!("spread them over nodes, with a topologySpreadConstraint{}", no_surge.other_fix())
            }
            Self::AloneInZone => {
                "turn cross-zone load balancing on, or serve each zone from two nodes".into()
            }
            Self::NeverEvicted(_) => format!("stop its pods from tolerating the taint {KARPENTERS_TAINT}"),
            Self::StaticPod => "run it as a Deployment or a DaemonSet".into(),
            Self::ShortDelay { fix, .. } => fix.clone(),
            Self::NotManaged(_) => "give the target group a TargetGroupBinding".into(),
            Self::PastTheCap(Tool::Autoscaler) => {
                "lower its delay; or raise GateAutoscalerHoldSeconds, and Cluster \
                                                   Autoscaler's --max-pod-eviction-time"
                    .into()
            }
            Self::PastTheCap(_) => "lower its delay, or raise GateMaxHoldSeconds".into(),
            Self::PastTheDeadline => {
                format!(
                    "lower its delay, or raise MaxDrainSeconds or the Auto Scaling group's {MAX_DRAIN_TAG} tag"
                )
            }
            Self::DrainingOff => "turn connection draining on".into(),
            Self::BudgetNeverAllows(_) => {
                "run more replicas than it requires, or set maxUnavailable: 1".into()
            }
            Self::UnknownDelay { needs } => format!(
                "if that is {} s or more, say how long in the pod's annotation {ANNOTATION}",
                needs.as_secs()
            ),
            Self::InAnotherAccount => {
                "check there that its stop delay is enough for that load balancer".into()
            }
            Self::PartlyRead => "allow the reads that failed, and run this again".into(),
        }
    }
}

/// What keeps one route safe.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Safeguard {
    Hook,
    Gate(Tool),
    StopDelay,
    /// With the tool that the gate holds meanwhile.
    Surge(Option<Tool>),
}

impl Safeguard {
    pub(super) fn why(self) -> String {
        match self {
            Self::Hook => "our hook moves its traffic before a node ends".into(),
            Self::Gate(Tool::Eks) => {
                "the gate holds EKS until its traffic has moved (EKS is assumed to retry, as kubectl does)"
                    .into()
            }
            Self::Gate(tool) => format!("the gate holds {} until its traffic has moved", tool.name()),
            Self::StopDelay => "its stop delay is long enough".into(),
            Self::Surge(_) => "its replacement starts first".into(),
        }
    }
}
