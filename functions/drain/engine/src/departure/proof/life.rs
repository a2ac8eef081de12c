//! Sees that the instance ran until its routes were quiet. One that died early has left its load balancers too, and its
//! pods still show in the API server.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use offramp_model::{drain::PodEntry, ec2::InstanceState, seconds};

use super::Wanted;
use crate::{
    departure::{Context, Leaver},
    inventory::Query,
    wait::Need,
};

const ASK_AGAIN: SignedDuration = seconds(1);

/// A lifecycle action is live only while its instance runs, and its last heartbeat comes after everything else.
pub(super) fn wanted(leaver: &Leaver, cx: &Context<'_>) -> Option<Wanted> {
    let (record, seen) = (leaver.record(), &leaver.record().seen);
    if record.action().is_some() || seen.ended_by.is_some() {
        return None;
    }
    let has_routes = !record.balancers.is_empty() || seen.left_unseen.is_some();
    let times =
        record.pods.values().filter_map(PodEntry::look_due).chain(seen.left_at.filter(|_| has_routes));
    let due = times.filter(|time| seen.alive_at < Some(*time)).min()?;
    let query = Query::Instances(BTreeSet::from([leaver.instance().clone()]));
    let need = Some(Need::Lookup(query, due.max(cx.now - ASK_AGAIN)));
    Some(Wanted { due, need, shows: "that the instance still runs" })
}

pub(super) fn take_in(leaver: &mut Leaver, cx: &Context<'_>) {
    if let Some(beat) = leaver.hook.last_heartbeat() {
        leaver.journal.note_alive(beat);
    }
    if leaver.record().is_hold_only()
        && leaver.node.is_dead()
        && leaver.node.view().is_some_and(|view| view.node.deleted)
    {
        // Karpenter does not wait for a Node that is not Ready.
        leaver.journal.note_ended(cx.now);
    }
}

/// Takes in EC2's word, which was asked for at `began`.
pub(crate) fn on_instance(leaver: &mut Leaver, state: InstanceState, began: Timestamp, now: Timestamp) {
    match state {
        InstanceState::Alive => leaver.journal.note_alive(began),
        InstanceState::ShuttingDown | InstanceState::Terminated => leaver.journal.note_ended(now),
    }
}
