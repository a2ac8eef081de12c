//! Looks at the pods once more, now that the node has left. Whichever stop from here on drop no request of its targets.

use crate::{
    blocker::Blocker,
    departure::{Context, Leaver},
    wait::{Need, Progress, Wait},
};

pub(super) fn advance(leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
    if leaver.policy().empties_the_node() {
        // The gate would refuse our own evictions too.
        leaver.gate.let_go();
    }
    if leaver.node.is_absent() {
        return Ok(());
    }
    let left = leaver.record().seen.left_at.unwrap_or(cx.now);
    if !leaver.node.was_seen_since(left) {
        let why = Blocker::Cluster(leaver.node.failure(&cx.inventory.nodes).cloned());
        return Wait::on(why).needing([Need::View(left)]).pause();
    }
    if !leaver.pods.has_traffic_moved() {
        leaver.pods.note_traffic_moved();
        leaver.journal.note_perishable();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use offramp_model::node::Node;

    use super::*;
    use crate::{
        cases::{at, hook},
        departure::fixture::Scene,
    };

    #[test]
    fn traffic_has_moved_only_by_a_view_from_after_the_node_left() {
        let scene = Scene::new(&[]);
        let mut leaver = scene.leaver(hook("a", 0));
        leaver.journal.seen().left_at = Some(at(10));
        let moved = [9, 10].map(|second| {
            scene.view(&mut leaver, Node::default(), Vec::new(), second);
            (advance(&mut leaver, &scene.at(10)).is_ok(), leaver.pods.has_traffic_moved())
        });
        assert_eq!(moved, [(false, false), (true, true)]);
    }
}
