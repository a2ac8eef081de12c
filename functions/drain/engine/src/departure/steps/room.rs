//! Keeps the node in service until the others can do without it.

use offramp_model::{
    drain::{Reason, Step},
    marks::Mark,
};

use super::{guard, turn::Turn};
use crate::{
    blocker::Blocker,
    departure::{Context, Leaver},
    inventory::Query,
    policy::Label,
    wait::{Pause, Progress, Wait, together},
};

#[derive(Debug, Default)]
pub(super) struct Room {
    turn: Turn,
}

impl Room {
    pub(super) fn advance(&mut self, leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
        together([guard::advance(leaver, cx), self.turn.advance(leaver, cx), keep_half(leaver, cx)])
    }
}

/// A label that follows a cordon or a taint never goes on more than half of the cluster: the rest could not carry the
/// traffic. Nor does it go on where we could not take it off again.
fn keep_half(leaver: &Leaver, cx: &Context<'_>) -> Progress {
    let Leaver { journal, node, .. } = leaver;
    let Some(view) = node.view() else { return Ok(()) };
    let is_open = leaver.policy().label == Label::Revocable && !leaver.exclusion.is_resolved();
    if !is_open || !leaver.gate.is_confirmed(journal) {
        return Ok(());
    }
    if view.node.has_foreign_marks() && !node.has(Mark::Exclude) {
        return Err(Pause::stop(Reason::HalfExcluded));
    }
    // Keeping its label off would not keep it in service.
    if node.is_taken_out() {
        return Ok(());
    }
    let nodes = &cx.inventory.nodes;
    let Some((excluded, all)) = nodes.census(leaver.instance(), journal.joined()) else {
        let why = Blocker::Cluster(nodes.listing().failure().cloned());
        return Wait::on(why).for_lookup(Query::Nodes, journal.joined()).pause();
    };
    if excluded * 2 <= all {
        return Ok(());
    }
    // Its pods go once we give way, so this is the last chance to learn which are `ip` targets.
    if !leaver.record().reached(Step::Found) && cx.now < leaver.times().search_until() {
        leaver.search.progress(cx)?;
    }
    Err(Pause::stop(Reason::HalfExcluded))
}

#[cfg(test)]
mod tests {
    use offramp_model::{
        marks::MARKS_ANNOTATION,
        node::{Node, Sign},
    };

    use super::*;
    use crate::{
        cases::hold,
        departure::fixture::{Scene, timing},
    };

    #[test]
    fn a_hold_puts_on_no_label_that_it_could_not_take_off() {
        let scene = Scene::new(&[]);
        let mut leaver = scene.leaver(hold(Sign::Cordon, 0));
        leaver.gate.on_renewal(Ok(true), &mut leaver.journal, timing(0));
        let node =
            Node { annotations: [(MARKS_ANNOTATION.into(), "newer".into())].into(), ..Node::default() };
        scene.view(&mut leaver, node, Vec::new(), 0);
        assert_eq!(keep_half(&leaver, &scene.at(1)), Err(Pause::stop(Reason::HalfExcluded)));
    }
}
