//! A label that follows a cordon or a taint never goes on more than half of the cluster: the rest could not carry the
//! traffic. Nor does it go on where we could not take it off again.

use offramp_model::{
    drain::{Reason, Step},
    marks::Mark,
};

use crate::{
    blocker::Blocker,
    departure::{Context, Leaver, steps::hand_back},
    inventory::Query,
    policy::Label,
    rules::queue::{Admit, Stock, admit},
    wait::{Pause, Progress, Wait},
};

pub(super) fn advance(leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
    if leaver.gate.is_letting_go() && leaver.exclusion.is_waived() {
        return Ok(());
    }
    leaver.exclusion.waive(false);
    let Leaver { journal, node, .. } = &*leaver;
    let Some(view) = node.view() else { return Ok(()) };
    let is_open = leaver.policy().label == Label::Revocable && !leaver.exclusion.is_resolved();
    if !is_open || !leaver.gate.is_confirmed(journal) {
        return Ok(());
    }
    if view.node.has_foreign_marks() && !node.has(Mark::Exclude) {
        return Err(Pause::stop(Reason::HalfExcluded));
    }
    let nodes = &cx.inventory.nodes;
    let census = nodes.census(leaver.instance(), journal.joined());
    let stock =
        census.map(|(_, all)| Stock { serving: all, floor: all.div_ceil(2), replacement_coming: false });
    // Keeping its label off would not keep it in service, or it is out already.
    let is_out = node.is_taken_out() || census.is_some_and(|(excluded, _)| excluded == 0);
    let taken = census.map_or(0, |(excluded, _)| excluded.saturating_sub(1));
    match admit(usize::from(!is_out), taken, stock.as_ref()) {
        Admit::Go => Ok(()),
        Admit::Unknown => {
            let why = Blocker::Cluster(nodes.listing().failure().cloned());
            Wait::on(why).for_lookup(Query::Nodes, journal.joined()).pause()
        }
        Admit::Short | Admit::AwaitReplacement => {
            // Its pods go once we give way, so this is the last chance to learn which are `ip` targets.
            if !leaver.record().reached(Step::Found) && cx.now < leaver.times().search_until() {
                leaver.search.progress(cx)?;
            }
            if leaver.search.is_complete(&cx.inventory.balancers)
                && leaver.memberships.registered().is_empty()
            {
                leaver.exclusion.waive(true);
                return Ok(());
            }
            hand_back::wait_for_replacements(leaver, cx)?;
            Err(Pause::stop(Reason::HalfExcluded))
        }
    }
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
        assert_eq!(advance(&mut leaver, &scene.at(1)), Err(Pause::stop(Reason::HalfExcluded)));
    }
}
