//! Looks at what else serves a load balancer as the node leaves it, and at whether its zones are crossed.

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Cover, Look, Role, Stage},
    seconds,
};

use super::Wanted;
use crate::departure::{Context, Leaver};

/// A look that is older than this at a route's closing says nothing of that moment.
pub(crate) const FRESH_FOR: SignedDuration = seconds(30);
/// No replacement starts and passes its health checks this soon.
pub(crate) const PROMPTLY: SignedDuration = seconds(8);

/// Takes in the first look after a closing. The route was last seen open at `looked`, and was still so at `open_until`.
pub(crate) fn close(
    cover: &mut Cover,
    look: Look,
    looked: Option<Timestamp>,
    open_until: Option<Timestamp>,
    now: Timestamp,
) {
    if cover.after.is_some() {
        return;
    }
    let is_fresh = looked.zip(open_until).is_some_and(|(looked, until)| until <= looked + FRESH_FOR);
    if !is_fresh {
        cover.before = None;
    }
    cover.on_closed(look, open_until.is_some_and(|until| now <= until + PROMPTLY));
}

pub(super) fn wanted(leaver: &Leaver, cx: &Context<'_>) -> Vec<Wanted> {
    let mut all = Vec::new();
    let due = leaver.record().seen.left_at.unwrap_or(cx.now);
    for id in leaver.doubts.zones() {
        if cx.inventory.balancers.get(id).is_some_and(|balancer| !balancer.crossing().has_succeeded()) {
            all.push(Wanted { due, need: None, shows: "whether a load balancer crosses zones" });
        }
    }
    for id in leaver.doubts.covers() {
        let Some(membership) = leaver.record().balancers.get(id) else { continue };
        if membership.role != Role::Idle && matches!(membership.stage, Stage::Draining | Stage::Gone) {
            all.push(Wanted { due: membership.since, need: None, shows: "what else serves a load balancer" });
        }
    }
    all
}

pub(super) fn take_in(leaver: &mut Leaver, cx: &Context<'_>) {
    let Leaver { journal, doubts, .. } = leaver;
    for id in doubts.zones() {
        let Some(crosses) = cx.inventory.balancers.get(id).and_then(|balancer| balancer.known_to_cross())
        else {
            continue;
        };
        if journal.record().seen.crosses_zones.get(id) != Some(&crosses) {
            let zone = cx.inventory.zone(journal.instance()).map(str::to_owned);
            let seen = journal.seen();
            seen.crosses_zones.insert(id.clone(), crosses);
            seen.zone = zone;
        }
    }
}
