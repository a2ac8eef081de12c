//! Gives the node's volumes a while to detach, so that their pods can start elsewhere.

use offramp_model::drain::{NodeView, Step, Warning};

use super::Progress;
use crate::departure::{Context, Journal};

/// The record has all its state: the wait counts from when the pods were gone.
pub(crate) fn advance(view: &NodeView, journal: &mut Journal, cx: &Context<'_>) -> Progress {
    let (record, attachments) = (journal.record(), &cx.inventory.attachments);
    let Some(since) = record.at(Step::Evicted).filter(|_| !record.reached(Step::VolumesDetached)) else {
        return Progress::Done;
    };
    let listed = attachments.since(since).map(|all| all.get(&view.node.name));
    let attached = listed.map(|its| its.is_some_and(|volumes| !volumes.is_subset(&view.staying_volumes)));
    let (failure, expected) = (attachments.call().failure(), record.pods.values().any(|it| it.has_volumes));
    let out_of_time = cx.now >= journal.times().volumes_until(since);
    match attached {
        _ if attached == Some(false) || !view.node.ready => {}
        None if !expected && (failure.is_some() || out_of_time) => {}
        _ if out_of_time => {
            let cause = failure.map_or("they were still attached", String::as_str);
            journal.warn(Warning::Other(format!("stopped waiting for its volumes: {cause}")));
        }
        _ => return Progress::Wait,
    }
    journal.reach(Step::VolumesDetached, cx.now);
    Progress::Done
}

#[cfg(test)]
mod tests {
    use offramp_model::node::Node;

    use super::*;
    use crate::{
        action::Observation,
        cases::{at, hook},
        departure::fixture::{Own, Shared},
    };

    #[test]
    fn warns_only_of_volumes_that_there_is_reason_to_believe_in() {
        use Progress::*;
        let (attached, failed) = (
            |name: &str| Some(Ok([(String::new(), [name.into()].into())].into())),
            || Some(Err("denied".into())),
        );
        for (listing, expected, ready, second, outcome) in [
            (attached("stays"), true, true, 1, (Done, 0)),
            (attached("data"), false, true, 59, (Wait, 0)),
            (attached("data"), false, true, 60, (Done, 1)),
            (attached("data"), true, false, 1, (Done, 0)),
            (None, false, true, 59, (Wait, 0)),
            (None, false, true, 60, (Done, 0)),
            (failed(), false, true, 1, (Done, 0)),
            (failed(), true, true, 59, (Wait, 0)),
            (failed(), true, true, 60, (Done, 1)),
        ] {
            let mut shared = Shared::new(&[]);
            listing.into_iter().for_each(|it| shared.observe(Observation::Attachments(it), 0));
            let Own { mut journal, .. } = Own::new(hook("a", 0), &shared);
            journal.reach(Step::Evicted, at(0));
            journal.pod("db").has_volumes = expected;
            let view = NodeView {
                node: Node { ready, ..Node::default() },
                staying_volumes: ["stays".into()].into(),
                ..NodeView::default()
            };
            assert_eq!(
                (advance(&view, &mut journal, &shared.at(second)), journal.record().warnings.len()),
                outcome,
                "at {second}"
            );
        }
    }
}
