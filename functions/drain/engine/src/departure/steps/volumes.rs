//! Gives the node's volumes a while to detach, so that their pods can start elsewhere.

use jiff::SignedDuration;
use offramp_model::{
    drain::{Step, Warning},
    seconds,
};

use crate::{
    blocker::Blocker,
    departure::{Context, Leaver},
    inventory::Query,
    wait::{Progress, Wait},
};

const ASK_AGAIN: SignedDuration = seconds(1);

/// The record has all its state: the wait counts from when the pods were gone.
pub(super) fn advance(leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
    let (record, attachments) = (leaver.record(), &cx.inventory.attachments);
    let evicted = record.at(Step::Evicted).or(record.at(Step::LeftBalancers));
    let (Some(view), Some(evicted)) = (leaver.node.view(), evicted) else { return Ok(()) };
    if record.reached(Step::VolumesDetached) {
        return Ok(());
    }
    let failure = attachments.call().failure();
    let out_of_time = cx.now >= leaver.times().volumes_until(evicted);
    let may_be_attached = match attachments.newer_than(evicted) {
        // With no kubelet, nothing unmounts them.
        _ if !view.node.ready => false,
        Some(all) => {
            all.get(&view.node.name).is_some_and(|volumes| !volumes.is_subset(&view.staying_volumes))
        }
        None if failure.is_some() || out_of_time => record.pods.values().any(|pod| pod.has_volumes),
        None => true,
    };
    if may_be_attached && !out_of_time {
        return Wait::on(Blocker::Volumes)
            .for_lookup(Query::Attachments, evicted.max(cx.now - ASK_AGAIN))
            .pause();
    }
    if may_be_attached {
        let cause = failure.map_or("they were still attached", String::as_str);
        leaver.journal.warn(Warning::Other(format!("stopped waiting for its volumes: {cause}")));
    }
    leaver.journal.reach(Step::VolumesDetached, cx.now);
    Ok(())
}

#[cfg(test)]
mod tests {
    use offramp_model::{drain::NodeView, node::Node};

    use super::*;
    use crate::{
        cases::{at, hook, instance},
        departure::fixture::{Scene, timing},
        inventory::Reply,
    };

    #[test]
    fn warns_only_of_volumes_that_there_is_reason_to_believe_in() {
        let attached = |name: &str| Some(Ok([(String::new(), [name.into()].into())].into()));
        let failed = || Some(Err("denied".into()));
        for (listing, expected, ready, second, is_done, warnings) in [
            (attached("stays"), true, true, 1, true, 0),
            (attached("data"), false, true, 59, false, 0),
            (attached("data"), false, true, 60, true, 1),
            (attached("data"), true, false, 1, true, 0),
            (None, false, true, 59, false, 0),
            (None, false, true, 60, true, 0),
            (failed(), false, true, 1, true, 0),
            (failed(), true, true, 59, false, 0),
            (failed(), true, true, 60, true, 1),
        ] {
            let mut scene = Scene::new(&[]);
            if let Some(listing) = listing {
                scene.reply(Reply::Attachments(listing), 0);
            }
            let mut leaver = scene.leaver(hook("a", 0));
            leaver.journal.reach(Step::Evicted, at(0));
            leaver.journal.pod("db").has_volumes = expected;
            let node = Node { ready, instance: Some(instance(1)), ..Node::default() };
            let view = NodeView { node, staying_volumes: ["stays".into()].into(), ..NodeView::default() };
            leaver.node.on_view(Ok(Some(Box::new(view))), &leaver.journal, timing(0));

            let progress = advance(&mut leaver, &scene.at(second));
            assert_eq!(
                (progress.is_ok(), leaver.record().warnings.len()),
                (is_done, warnings),
                "at {second}"
            );
        }
    }
}
