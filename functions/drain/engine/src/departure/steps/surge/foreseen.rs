//! What a plan says of surges.

use offramp_model::{
    drain::{BalancerId, Cover, Look, Others, Record},
    node::Pod,
};

use super::{Outlook, outlook};
use crate::departure::{Context, Leaver};

/// A line for each pod that is the last to serve.
pub(crate) fn lines(leaver: &Leaver) -> Vec<String> {
    let mut lines = Vec::new();
    for (pod, outlook) in &leaver.surge.pods {
        let what = match outlook {
            Outlook::Unknown | Outlook::Last | Outlook::Covered => continue,
            _ if outlook::is_out(pod, leaver) => {
                "would not be started first, since the node is out already".into()
            }
            Outlook::Never(never) => format!("would not be started first, since {never}"),
            Outlook::Release(_) => "would be started first".into(),
            Outlook::Coming(_) | Outlook::Released { .. } => "is on its way, and would be waited for".into(),
        };
        lines.push(format!("pod {} is the last that serves, and its replacement {what}", pod.id));
    }
    lines
}

/// Whether a replacement would serve in that load balancer before the node left it.
pub(crate) fn refills(id: &BalancerId, leaver: &Leaver, cx: &Context<'_>) -> bool {
    replaced(leaver).any(|pod| outlook::balancers(pod, leaver, cx).contains(id))
}

/// Writes into a copy of the record what would be seen once the replacements serve. A surge promises no zone.
pub(crate) fn suppose_replaced(leaver: &Leaver, record: &mut Record) {
    let refill = |cover: &mut Cover| {
        cover.after = Some(Look { all: Others::Staying, ..cover.before.unwrap_or(Look::COVERED) });
    };
    for pod in replaced(leaver) {
        for id in leaver.ties.of(pod).into_iter().flatten() {
            if let Some(membership) = record.balancers.get_mut(id) {
                refill(&mut membership.cover);
            }
        }
        if let Some(entry) = record.pods.get_mut(&pod.id.uid) {
            entry.targets.iter_mut().for_each(|target| refill(&mut target.cover));
            entry.services.iter_mut().for_each(|service| refill(&mut service.cover));
        }
    }
}

fn replaced(leaver: &Leaver) -> impl Iterator<Item = &Pod> {
    leaver.surge.pods.iter().filter_map(|(pod, outlook)| {
        let is_awaited =
            matches!(outlook, Outlook::Release(_) | Outlook::Coming(_) | Outlook::Released { .. });
        if is_awaited && !outlook::is_out(pod, leaver) { Some(pod) } else { None }
    })
}
