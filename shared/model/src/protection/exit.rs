//! How a node leaves: who evicts its pods, and whether our hook holds its end.

use crate::node::{KARPENTERS_TAINT, Node, Pod, PodKind};

const KARPENTER_LABEL: &str = "karpenter.sh/nodepool";
const COMPUTE_TYPE_LABEL: &str = "eks.amazonaws.com/compute-type";
const NODE_GROUP_LABEL: &str = "eks.amazonaws.com/nodegroup";

/// What shows that Cluster Autoscaler removes this cluster's nodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Autoscaler {
    Absent,
    /// It may run outside the cluster, or not at all.
    Tagged,
    Running,
}

/// A tool that evicts a node's pods before any lifecycle hook fires.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tool {
    /// For a managed node group, or for Fargate.
    Eks,
    Autoscaler,
    Karpenter,
    AutoMode,
}

impl Tool {
    /// The one that ends the node itself, with no Auto Scaling group.
    pub fn owning(node: &Node) -> Option<Self> {
        if node.labels.get(COMPUTE_TYPE_LABEL).is_some_and(|kind| kind == "auto") {
            Some(Self::AutoMode)
        } else if node.labels.contains_key(KARPENTER_LABEL) {
            Some(Self::Karpenter)
        } else {
            None
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Eks => "EKS",
            Self::Autoscaler => "Cluster Autoscaler",
            Self::Karpenter => "Karpenter",
            Self::AutoMode => "EKS Auto Mode",
        }
    }

    fn evicts(self, pod: &Pod) -> bool {
        match self {
            Self::Eks => pod.kind == PodKind::Workload,
            Self::Autoscaler => pod.kind != PodKind::Mirror,
            Self::Karpenter | Self::AutoMode => {
                pod.kind != PodKind::Mirror && !pod.tolerates(KARPENTERS_TAINT)
            }
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Exit {
    /// Our hook holds the instance and stops its pods, unless a tool has evicted them first.
    Hook(Option<Tool>),
    /// The tool evicts, and then the instance ends.
    Unheld(Tool),
    /// The instance can end with its pods running.
    Abrupt,
}

impl Exit {
    pub(super) fn of(node: &Node, is_hooked: bool, autoscaler: Autoscaler) -> Self {
        let is_fargate = node.labels.get(COMPUTE_TYPE_LABEL).is_some_and(|kind| kind == "fargate");
        let is_managed = node.labels.contains_key(NODE_GROUP_LABEL);
        match Tool::owning(node) {
            Some(tool) => Self::Unheld(tool),
            // It evicts more than EKS does, and waits less.
            None if is_hooked && autoscaler == Autoscaler::Running => Self::Hook(Some(Tool::Autoscaler)),
            None if is_hooked && is_managed => Self::Hook(Some(Tool::Eks)),
            None if is_hooked => Self::Hook(None),
            None if is_managed || is_fargate => Self::Unheld(Tool::Eks),
            None => Self::Abrupt,
        }
    }

    /// The tool that evicts the pod before drain would.
    pub(super) fn evictor(self, pod: &Pod) -> Option<Tool> {
        match self {
            Self::Hook(Some(tool)) | Self::Unheld(tool) if tool.evicts(pod) => Some(tool),
            _ => None,
        }
    }
}
