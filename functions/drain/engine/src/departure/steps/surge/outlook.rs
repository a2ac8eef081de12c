//! Is this pod the last that serves, and what would a surge do about that?

use std::collections::BTreeSet;

use jiff::Timestamp;
use offramp_model::{
    drain::{BalancerId, Stage, Step},
    marks::Mark,
    node::{Pod, PodState},
    surge::{self, Deployment, Never, Standing, Surroundings},
};

use crate::departure::{Context, Leaver};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Outlook {
    /// Something that decides it has yet to be read.
    Unknown,
    /// It is the last, and its owners have yet to be read.
    Last,
    /// Something that stays serves wherever it does.
    Covered,
    /// A pod that will take its place was created then.
    Coming(Timestamp),
    Release(Deployment),
    Never(Never),
    Released {
        standing: Standing,
        is_last: bool,
    },
}

/// Gives the pod as its namespace's listing has it, which is newer than our last change. `None` if it has stopped.
pub(super) fn of(viewed: &Pod, leaver: &Leaver, cx: &Context<'_>) -> Option<(Pod, Outlook)> {
    let (inventory, oldest) = (cx.inventory, leaver.surge.oldest_listing(&leaver.journal));
    let namespace = &viewed.id.namespace;
    let Some(pods) = inventory.pods.get(namespace).and_then(|pods| pods.newer_than(oldest)) else {
        return Some((viewed.clone(), Outlook::Unknown));
    };
    let pod = pods.iter().find(|pod| pod.id == viewed.id && pod.state == PodState::Live)?;
    let owners = inventory.owners.get(namespace).and_then(|owners| owners.newer_than(oldest));
    let is_last = is_last(pod, pods, leaver, cx);

    let outlook = if pod.release.is_some() {
        match owners {
            None => Outlook::Last,
            Some(owners) => Outlook::Released {
                standing: owners
                    .as_ref()
                    .map_or(Standing::Starting, |owners| Standing::of(pod, pods, owners)),
                is_last: is_last.unwrap_or(true),
            },
        }
    } else if is_last.is_none() {
        Outlook::Unknown
    } else if is_last == Some(false) || !pod.ready {
        Outlook::Covered
    } else if let Some(created) = coming(pod, pods, cx) {
        Outlook::Coming(created)
    } else if let (Some(owners), Some(budgets)) =
        (owners, inventory.budgets.newer_than(leaver.journal.joined()))
    {
        let around = Surroundings { owners: owners.as_ref(), services: inventory.services.answer(), budgets };
        match surge::allowed(pod, around, cx.now) {
            Ok(deployment) => Outlook::Release(deployment.clone()),
            Err(never) => Outlook::Never(never),
        }
    } else {
        Outlook::Last
    };
    Some((pod.clone(), outlook))
}

/// Whether a Service or a load balancer has nothing that serves and stays. `None` until its routes are known.
fn is_last(pod: &Pod, pods: &[Pod], leaver: &Leaver, cx: &Context<'_>) -> Option<bool> {
    let services = cx.inventory.services.newer_than(leaver.journal.joined())?;
    let is_searched = leaver.record().pods.get(&pod.id.uid).is_some_and(|entry| entry.searched_at.is_some());
    // A load balancer that cannot be read must not keep us from what the Services show.
    let has_tried_all = leaver.record().reached(Step::Found) && !leaver.is_patient(cx.now);
    if !leaver.ties.is_current() || !(is_searched || has_tried_all) {
        return None;
    }
    let mut is_last = false;
    for id in balancers(pod, leaver, cx) {
        is_last |= !leaver.surge.is_covered(id)?;
    }
    for service in services.selecting(pod) {
        is_last |= !pods.iter().any(|other| other.is_serving() && service.selects(other) && stays(other, cx));
    }
    Some(is_last)
}

/// Those that reach the pod through this node's targets, or by its own address.
pub(super) fn balancers<'a>(pod: &Pod, leaver: &'a Leaver, cx: &Context<'_>) -> BTreeSet<&'a BalancerId> {
    let targets = leaver.record().pods.get(&pod.id.uid).into_iter().flat_map(|entry| entry.live_targets());
    let tied_to = leaver.ties.of(pod).into_iter().flatten();
    let all = tied_to.chain(targets.map(|target| &target.balancer));
    all.filter(|id| cx.inventory.balancers.get(id).is_some()).collect()
}

/// Whether it is tied to the node, and a controller has taken that out, so that nothing of it is left to protect.
pub(super) fn is_out(pod: &Pod, leaver: &Leaver) -> bool {
    let Some(tied_to) = leaver.ties.of(pod) else { return false };
    let has_left =
        |id| leaver.record().balancers.get(id).is_none_or(|member| member.stage != Stage::Registered);
    leaver.node.is_taken_out() || leaver.node.has(Mark::Exclude) || tied_to.iter().all(has_left)
}

/// When the latest pod was created that will serve in its place, if that is recent enough to wait for.
fn coming(pod: &Pod, pods: &[Pod], cx: &Context<'_>) -> Option<Timestamp> {
    let services = cx.inventory.services.answer().selecting(pod);
    let is_alike = |other: &Pod| match services[..] {
        [] => other.controller == pod.controller,
        _ => services.iter().all(|service| service.selects(other)),
    };
    let mut latest = None;
    for other in pods.iter().filter(|other| other.state == PodState::Live && is_alike(other)) {
        if stays(other, cx) {
            latest = latest.max(Some(other.created));
        } else if other.node == pod.node {
            // One surge serves all of a node's pods.
            latest = latest.max(other.release.as_ref().map(|release| release.at));
        }
    }
    latest.map(|time| time.min(cx.now)).filter(|time| cx.now < *time + cx.settings.last_target_wait)
}

/// A pod that has yet to be scheduled will land on no node that is cordoned or tainted.
fn stays(pod: &Pod, cx: &Context<'_>) -> bool {
    let Some(node) = pod.node.as_deref() else { return true };
    let nodes = &cx.inventory.nodes;
    !cx.inventory.is_leaving(node) && !nodes.excluded().any(|instance| nodes.name(instance) == Some(node))
}
