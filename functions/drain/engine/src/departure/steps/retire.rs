//! Taints the Node, and deletes the DaemonSet pods that would otherwise outlive it.

use offramp_model::{drain::Step, marks::Mark, node::PodKind};

use super::Progress;
use crate::{
    action::Action,
    departure::{Journal, Pace, Pods, Surroundings, WatchedNode},
    rules::evict::Next,
};

pub(crate) fn advance(
    around: Surroundings,
    node: &mut WatchedNode,
    pods: &Pods,
    journal: &mut Journal,
) -> Progress {
    if !node.require(Mark::Taint, journal, around.now) || pods.awaits(PodKind::DaemonSet, around) {
        return Progress::Wait;
    }
    journal.reach(Step::Retired, around.now);
    Progress::Done
}

/// The taint goes first, or a DaemonSet would make its pod again.
pub(crate) fn calls(
    around: Surroundings,
    node: &mut WatchedNode,
    pods: &mut Pods,
    journal: &mut Journal,
    pace: &mut Pace,
) -> Vec<Action> {
    let mut calls = Vec::new();
    for pod in pods.all_mut().iter_mut().filter(|it| it.pod().kind == PodKind::DaemonSet) {
        if pod.next(around) == Next::Delete && node.require(Mark::Taint, journal, around.now) {
            calls.extend(pod.delete(journal, pace));
        }
    }
    pods.on_requests(around.phase, !calls.is_empty() && !node.has(Mark::Taint));
    calls
}

#[cfg(test)]
mod tests {
    use offramp_model::{marks::Why, node::Node};

    use super::*;
    use crate::{
        cases::{at, hook},
        departure::fixture::{Own, Shared, pod},
        rules::evict::Phase,
    };

    #[test]
    fn deletes_once_the_taint_shows_or_patience_has_run_out() {
        let (shared, mut daemon) = (Shared::new(&[]), pod("logs"));
        daemon.kind = PodKind::DaemonSet;
        for (marks, second, deletions) in [(&[][..], 14, 0), (&[], 15, 1), (&[Mark::Taint], 1, 1)] {
            let mut it = Own::new(hook("a", 0), &shared);
            it.view(Node::default().marked(marks, Why::Leaving, at(0)), vec![daemon.clone()], 0);
            let [first, around] =
                [0, second].map(|second| it.pods.surroundings(Phase::Emptied, &it.journal, at(second)));
            assert_eq!(advance(first, &mut it.node, &it.pods, &mut it.journal), Progress::Wait);
            assert_eq!(
                calls(around, &mut it.node, &mut it.pods, &mut it.journal, &mut shared.pace(second)).len(),
                deletions
            );
        }
    }
}
