//! Whether the evicted pods would have anywhere to go. It matters only for a hook, and only while no Node stays.

use jiff::SignedDuration;
use offramp_model::seconds;

use super::{Context, LOOK_AGAIN, Leaver};
use crate::{inventory::Query, wait::Need};

/// Auto Scaling's rate limit is the whole account's.
const REREAD_GROUP: SignedDuration = seconds(15);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Supply {
    /// A Node stays, or nothing shows whether one will come.
    #[default]
    Usual,
    /// Its Auto Scaling group has an instance that is yet to be a Ready Node.
    NodeComing,
    /// Its Auto Scaling group's `MaxSize` is 0, so no replacement can come.
    GroupClosed,
    /// So is that of every group in the cluster, so no budget will ever have room again.
    ClusterClosed,
}

pub(super) fn of(leaver: &Leaver, cx: &Context<'_>) -> Supply {
    let inventory = cx.inventory;
    let Some(group) = group_if_alone(leaver, cx) else { return Supply::Usual };
    let Some(terms) =
        inventory.terms.get(group).and_then(|terms| terms.newer_than(leaver.journal.joined() - REREAD_GROUP))
    else {
        return if leaver.is_patient(cx.now) { Supply::NodeComing } else { Supply::Usual };
    };
    if terms.is_closed {
        let is_all_closed = inventory.open_groups.newer_than(leaver.journal.joined()) == Some(&false);
        return if is_all_closed { Supply::ClusterClosed } else { Supply::GroupClosed };
    }
    let is_booting = |instance| {
        !inventory.nodes.is_ready(instance) && !inventory.balancers.leaving().contains_key(instance)
    };
    let is_worth_waiting = cx.now < leaver.record().began() + cx.settings.last_target_wait;
    if is_worth_waiting && !leaver.node.is_absent() && terms.active.iter().any(is_booting) {
        Supply::NodeComing
    } else {
        Supply::Usual
    }
}

pub(super) fn needs(leaver: &Leaver, cx: &Context<'_>) -> Vec<Need> {
    let mut needs = Vec::new();
    let has_pods = leaver.pods.residents().iter().any(|pod| pod.is_evictable());
    // A Node that seemed to stay may have left with the same group since.
    if has_pods && (leaver.journal.supply() == Supply::NodeComing || leaver.record().is_teardown) {
        needs.push(Need::Lookup(Query::Nodes, cx.now - LOOK_AGAIN));
    }
    let Some(group) = group_if_alone(leaver, cx) else { return needs };
    if has_pods || leaver.last_targets.held().next().is_some() {
        needs.push(Need::Lookup(Query::Terms(group.to_owned()), cx.now - REREAD_GROUP));
    }

    if has_pods && leaver.journal.supply() >= Supply::GroupClosed {
        needs.push(Need::Lookup(Query::OpenGroups, leaver.journal.joined().max(cx.now - REREAD_GROUP)));
    }
    needs
}

/// The Auto Scaling group of a hook, if no Node is known to stay.
fn group_if_alone<'a>(leaver: &'a Leaver, cx: &Context<'_>) -> Option<&'a str> {
    let (nodes, leaving) = (&cx.inventory.nodes, cx.inventory.balancers.leaving());
    let group = &leaver.record().action()?.group;
    if leaver.policy().is_urgent() {
        return None;
    }
    let is_alone = leaver.node.is_absent()
        || (nodes.listing().has_succeeded() && nodes.open().all(|node| leaving.contains_key(node)));
    is_alone.then_some(group)
}
