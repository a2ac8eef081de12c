//! Puts the exclusion label on, so that no controller registers the node again.
//!
//! A controller deregisters a labelled Node from all the target groups that it manages at once. So the label waits
//! until we know that none of them needs the node, and have seen each target that could vanish with no trace of its wait.

use offramp_model::marks::Mark;

use crate::{
    blocker::Blocker,
    departure::{Context, Leaver},
    policy::Label,
    rules::deadline::patience,
    wait::{Progress, Wait, wait_on_any},
};

/// So many load balancers are read in about a second.
const FEW: usize = 10;

pub(super) fn advance(leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
    if leaver.exclusion.is_waived() {
        return Ok(());
    }
    if !leaver.exclusion.is_resolved() {
        wait_until_it_is_safe(leaver, cx)?;
        let Leaver { exclusion, node, search, journal, .. } = leaver;
        exclusion.resolve(node, journal, cx);
        exclusion.follow(node, search, journal, cx);
    }
    if leaver.node.is_absent() || leaver.exclusion.is_settled(&leaver.journal, cx.now) {
        return Ok(());
    }
    Wait::on(leaver.node.unmarked(Mark::Exclude)).pause()
}

fn wait_until_it_is_safe(leaver: &Leaver, cx: &Context<'_>) -> Progress {
    let Leaver { journal, node, search, gate, .. } = leaver;
    if !gate.is_confirmed(journal) {
        return Wait::on(Blocker::Hold(gate.renewal_failure().cloned())).pause();
    }
    let may_guess = match leaver.policy().label {
        Label::AtOnce => {
            let is_small = cx.inventory.balancers.all().len() <= FEW && leaver.policy().empties_the_node();
            !is_small || cx.now >= journal.joined() + leaver.times().patience(patience::QUICK_SEARCH)
        }
        Label::Revocable if node.view().is_none() => {
            // It is put on only for a sign that we have seen.
            return wait_on_any(node.blockers(&cx.inventory.nodes));
        }
        // A hold has a way to end that harms nobody.
        Label::Revocable if !node.is_taken_out() => false,
        Label::Revocable | Label::AfterSearch => cx.now >= leaver.times().search_until(),
    };
    if !may_guess && search.holds_label_back(&leaver.times(), cx) {
        return search.progress(cx);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use offramp_model::{
        drain::Step,
        marks::Why,
        node::{Node, Sign},
    };

    use super::*;
    use crate::{
        cases::{at, hold, hook, spot},
        departure::{
            fixture::{Scene, timing},
            keep_up,
        },
    };

    #[test]
    fn waits_for_the_search_for_a_third_of_the_drain_and_a_hold_never_guesses() {
        let scene = Scene::new(&["web"]);
        for (notice, second, is_resolved) in [
            (spot(0), 2, false),
            (spot(0), 3, true),
            (hook("a", 0), 599, false),
            (hook("a", 0), 600, true),
            (hold(Sign::Deletion, 0), 140, true),
            (hold(Sign::Cordon, 0), 400, false),
        ] {
            let mut leaver = scene.leaver(notice.clone());
            leaver.gate.on_renewal(Ok(true), &mut leaver.journal, timing(0));
            scene.view(&mut leaver, Node::default(), Vec::new(), 0);
            assert!(advance(&mut leaver, &scene.at(second)).is_err());
            assert_eq!(leaver.exclusion.is_resolved(), is_resolved, "{notice:?} at {second}");
        }
    }

    #[test]
    fn is_done_only_once_the_node_shows_it() {
        let scene = Scene::new(&[]);
        let mut leaver = scene.leaver(hook("a", 0));
        scene.view(&mut leaver, Node::default(), Vec::new(), 0);
        assert!(advance(&mut leaver, &scene.at(3)).is_err());
        scene.view(&mut leaver, Node::default().marked(&[Mark::Exclude], Why::Leaving, at(4)), Vec::new(), 4);
        keep_up::with_own_work(&mut leaver, &scene.at(4));
        assert_eq!(advance(&mut leaver, &scene.at(4)), Ok(()));
        assert_eq!(leaver.record().at(Step::Excluded), Some(at(4)));
    }

    #[test]
    fn a_label_that_an_earlier_invocation_put_on_waits_for_no_search() {
        let scene = Scene::new(&["web"]);
        let mut leaver = scene.leaver(hook("a", 0));
        leaver.journal.reach(Step::Excluded, at(0));
        scene.view(&mut leaver, Node::default().marked(&[Mark::Exclude], Why::Leaving, at(0)), Vec::new(), 1);
        keep_up::with_own_work(&mut leaver, &scene.at(1));
        assert_eq!(advance(&mut leaver, &scene.at(1)), Ok(()));
    }
}
