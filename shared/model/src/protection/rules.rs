//! What happens to the requests on one route when its node leaves.

use super::{
    Autoscaler, Estate, Reading, Tool,
    concern::{Concern, Safeguard},
    exit::Exit,
};
use crate::{
    node::{Pod, PodKind, Sign},
    settings::Mode,
};

pub(super) type Fate = Result<Safeguard, Concern>;

/// Whether a node, or a pod that ends with it, has left the load balancer by then.
pub(super) fn node_leaves(estate: &Estate<'_>, exit: Exit, reading: &Reading) -> Fate {
    match exit {
        Exit::Hook(_) if estate.guards.drain == Mode::Observe => Err(Concern::DrainObserves),
        Exit::Hook(_) if reading.wait(estate.settings) >= estate.deadline => Err(Concern::PastTheDeadline),
        Exit::Hook(_) => Ok(Safeguard::Hook),
        Exit::Unheld(Tool::Karpenter) => gate_holds(estate, Tool::Karpenter, reading),
        Exit::Unheld(Tool::AutoMode) if estate.guards.gate.is_some() => Err(Concern::GateUnconfirmed),
        Exit::Unheld(Tool::AutoMode) => Err(Concern::AutoModeEndsTarget),
        Exit::Unheld(_) | Exit::Abrupt => Err(Concern::NoHook),
    }
}

/// Whether a tied pod is kept until its node has left. `None` if that goes as it does for the node.
pub(super) fn tied_pod_waits(estate: &Estate<'_>, exit: Exit, pod: &Pod, reading: &Reading) -> Option<Fate> {
    match exit.evictor(pod) {
        Some(tool @ (Tool::Eks | Tool::Autoscaler)) => Some(match gate_holds(estate, tool, reading) {
            // A cordon or a taint can be taken back, so drain leaves the deregistration to a controller.
            Ok(_) if !reading.is_managed => Err(Concern::NotManaged(tool)),
            fate => fate,
        }),
        None if exit == Exit::Hook(None) && estate.autoscaler == Autoscaler::Tagged => {
            gate_holds(estate, Tool::Autoscaler, reading).err().map(|_| Err(Concern::AutoscalerMayRun))
        }
        _ => None,
    }
}

fn gate_holds(estate: &Estate<'_>, tool: Tool, reading: &Reading) -> Fate {
    let Some(caps) = estate.guards.gate else { return Err(Concern::NeedsGate(tool)) };
    let sign = match tool {
        Tool::Eks => Sign::Cordon,
        Tool::Autoscaler => Sign::Autoscaler,
        Tool::Karpenter | Tool::AutoMode => Sign::Deletion,
    };
    if reading.wait(estate.settings) >= caps.of(sign) {
        return Err(Concern::PastTheCap(tool));
    }
    Ok(Safeguard::Gate(tool))
}

/// Whether drain would deregister this `ip` target before it stops, as it does a node.
pub(super) fn is_taken_out_first(estate: &Estate<'_>, exit: Exit, pod: &Pod) -> bool {
    let is_pinned = pod.kind != PodKind::Workload || pod.host_network;
    match (exit, exit.evictor(pod)) {
        (Exit::Unheld(Tool::Karpenter | Tool::AutoMode), None) => true,
        (_, Some(Tool::Karpenter)) => is_pinned && estate.guards.gate.is_some(),
        (_, Some(_)) => false,
        (_, None) => is_pinned,
    }
}

/// Why the pod's stop delay would not run, if it would not.
pub(super) fn ends_abruptly(estate: &Estate<'_>, exit: Exit, pod: &Pod) -> Option<Concern> {
    if exit.evictor(pod).is_some() && matches!(exit, Exit::Unheld(_) | Exit::Hook(Some(Tool::Eks))) {
        return None;
    }
    match exit {
        Exit::Hook(_) if estate.guards.drain == Mode::Observe => Some(Concern::DrainObserves),
        Exit::Hook(_) if pod.kind == PodKind::Mirror => Some(Concern::StaticPod),
        Exit::Hook(_) => None,
        Exit::Unheld(tool @ (Tool::Karpenter | Tool::AutoMode)) => Some(Concern::NeverEvicted(tool)),
        Exit::Unheld(_) | Exit::Abrupt => Some(Concern::NoHook),
    }
}
