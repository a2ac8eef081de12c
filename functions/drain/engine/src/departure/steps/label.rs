//! Puts the exclusion label on, so that no controller registers the node again.

use jiff::Timestamp;
use offramp_model::{
    drain::{Reason, Stage, Step},
    marks::Mark,
};

use crate::{
    departure::{Context, Journal, Memberships, Search, WatchedNode},
    policy,
    rules::{deadline::patience, label},
};

#[derive(Debug, Default)]
pub(crate) struct Label {
    /// When we resolved to put it on.
    since: Option<Timestamp>,
    /// When, after that, we could first see the Node.
    seen: Option<Timestamp>,
}

impl Label {
    pub(crate) fn since(&self) -> Option<Timestamp> {
        self.since
    }

    /// Whether it is on, or the Node has had its time to take it. A cluster that was silent gets that time anew.
    pub(crate) fn is_settled(&self, journal: &Journal, now: Timestamp) -> bool {
        let is_overdue = |seen| now >= seen + journal.times().patience(patience::CLUSTER);
        self.since.is_some() && (journal.record().reached(Step::Excluded) || self.seen.is_none_or(is_overdue))
    }

    /// `guarded`: an earlier step is waiting, and needs the node to stay in its load balancers.
    pub(crate) fn advance(
        &mut self,
        guarded: bool,
        search: &mut Search,
        node: &mut WatchedNode,
        journal: &mut Journal,
        cx: &Context<'_>,
    ) -> Result<(), Reason> {
        let (kind, times) = (journal.policy().label, journal.times());
        // A label that is undone with its sign is put on only for a sign that we have seen, and only if we can list it.
        let revocable = kind == policy::Label::AfterSearchIfRoom;
        if self.since.is_none() && !(revocable && node.view().is_none()) {
            let is_unlistable = node.view().is_some_and(|it| it.node.has_foreign_marks());
            if revocable && is_unlistable && !node.has(Mark::Exclude) {
                return Err(Reason::HalfExcluded);
            }
            let census = || cx.inventory.nodes.census(journal.instance(), journal.joined());
            let (searching, census) = (search.holds_label_back(&times, cx), revocable.then(census).flatten());
            let facts = label::Facts { searching, guarded, census };
            let kind = match kind {
                // An earlier invocation resolved this, and the rest of its search can no longer prevent anything.
                _ if node.has(Mark::Exclude) && journal.record().reached(Step::Excluded) => {
                    policy::Label::AtOnce
                }
                // Keeping its label off would not keep it in service.
                _ if revocable && node.is_taken_out() => policy::Label::AfterSearch,
                kind => kind,
            };
            self.since = match label::is_due(facts, kind, &times, cx.now) {
                // Its pods go once we give way, so this is the last chance to learn which are `ip` targets.
                Err(_) if !journal.record().reached(Step::Found) && cx.now < times.search_until() => None,
                is_due => is_due?.then_some(cx.now),
            };
            if self.since.is_some() && node.is_taken_out() && !node.has(Mark::Exclude) {
                Search::suspect_absences(journal, cx);
            }
        }
        let Some(since) = self.since else { return Ok(()) };
        self.seen = self.seen.or(node.view().map(|_| cx.now));
        // The steps before this one have had their patience with a silent cluster already.
        node.want(
            Mark::Exclude,
            if node.view().is_some() {
                since
            } else {
                journal.joined().max(since - times.patience(patience::CLUSTER))
            },
        );
        if node.has(Mark::Exclude) && !journal.record().reached(Step::Excluded) {
            journal.reach(Step::Excluded, cx.now);
            // If the cluster was silent and we went on without the label, a controller may have undone that.
            let left =
                journal.record().balancers.iter().filter(|(id, it)| {
                    it.stage != Stage::Registered && cx.inventory.balancers.get(id).is_some()
                });
            left.for_each(|(id, _)| search.read_again(id));
            Memberships::reset_removals(|_, it| !it.is_by_address(), journal);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use offramp_model::{
        marks::{MARKS_ANNOTATION, Why},
        node::{Node, Sign},
    };

    use super::*;
    use crate::{
        cases::{at, hold, hook},
        departure::fixture::{Own, Shared},
    };

    #[test]
    fn waits_for_the_search_and_the_guard_and_counts_only_once_the_node_shows_it() {
        let (shared, mut label) = (Shared::new(&["web"]), Label::default());
        let mut it = Own::new(hook("a", 0), &shared);
        let mut advance = |it: &mut Own, guarded, second| {
            label
                .advance(guarded, &mut it.search, &mut it.node, &mut it.journal, &shared.at(second))
                .unwrap();
            (label.since(), it.journal.record().at(Step::Excluded))
        };
        assert_eq!(advance(&mut it, false, 1), (None, None));
        it.read("web", None, true, &shared, 1);
        assert_eq!(
            [advance(&mut it, true, 2), advance(&mut it, false, 3)],
            [(None, None), (Some(at(3)), None)]
        );
        it.view(Node::default().marked(&[Mark::Exclude], Why::Leaving, at(4)), Vec::new(), 4);
        assert_eq!(advance(&mut it, true, 4), (Some(at(3)), Some(at(4))));
    }

    #[test]
    fn a_label_that_an_earlier_invocation_put_on_waits_for_no_search() {
        let (shared, mut label) = (Shared::new(&["web"]), Label::default());
        let mut it = Own::new(hook("a", 0), &shared);
        it.journal.reach(Step::Excluded, at(0));
        it.view(Node::default().marked(&[Mark::Exclude], Why::Leaving, at(0)), Vec::new(), 1);
        label.advance(false, &mut it.search, &mut it.node, &mut it.journal, &shared.at(1)).unwrap();
        assert!(it.node.is_past(Mark::Exclude, &it.journal, at(1)));
    }

    #[test]
    fn a_hold_puts_on_no_label_that_it_could_not_take_off() {
        let shared = Shared::new(&[]);
        let mut it = Own::new(hold(Sign::Cordon, 0), &shared);
        it.view(
            Node { annotations: [(MARKS_ANNOTATION.into(), "newer".into())].into(), ..Node::default() },
            Vec::new(),
            0,
        );
        let result =
            Label::default().advance(false, &mut it.search, &mut it.node, &mut it.journal, &shared.at(1));
        assert_eq!(result, Err(Reason::HalfExcluded));
    }
}
