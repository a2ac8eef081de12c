//! The looks that are made only so that the judge has its evidence. They record what they saw, and conclude nothing.
//!
//! None of them holds a pod or the other tool back. The departure's end waits for them, and not for long: a look that
//! cannot be had leaves it `unproved`.

mod lasting;
mod life;
pub(super) mod listing;
mod services;
pub(super) mod siblings;
mod zones;

use jiff::Timestamp;

pub(super) use self::{
    life::on_instance,
    services::ServiceLooks,
    zones::{FRESH_FOR, close},
};
use super::{Context, Leaver};
use crate::{
    blocker::Blocker,
    rules::deadline::patience,
    wait::{Need, Progress, Wait},
};

/// A look that the judge will want.
#[derive(Debug)]
struct Wanted {
    /// From when it is worth making.
    due: Timestamp,
    /// `None` for a read of a load balancer, which the schedule makes.
    need: Option<Need>,
    /// What it would show, for the blocker.
    shows: &'static str,
}

fn wanted(leaver: &Leaver, cx: &Context<'_>) -> Vec<Wanted> {
    let mut all = listing::wanted(leaver, cx);
    all.extend(siblings::wanted(leaver, cx));
    all.extend(lasting::wanted(leaver));
    all.extend(leaver.service_looks.wanted(leaver, cx));
    all.extend(zones::wanted(leaver, cx));
    all.extend(life::wanted(leaver, cx));
    all
}

/// Writes down what the inventory shows by now.
pub(super) fn take_in(leaver: &mut Leaver, cx: &Context<'_>) {
    listing::take_in(leaver, cx);
    siblings::take_in(leaver, cx);
    leaver.service_looks.take_in(&mut leaver.journal, cx);
    zones::take_in(leaver, cx);
    life::take_in(leaver, cx);
}

/// What to ask for now, and when the next look falls due.
pub(super) fn needs(leaver: &Leaver, cx: &Context<'_>) -> (Vec<Need>, Option<Timestamp>) {
    let (due, later): (Vec<_>, Vec<_>) = wanted(leaver, cx).into_iter().partition(|look| look.due <= cx.now);
    (due.into_iter().filter_map(|look| look.need).collect(), later.iter().map(|look| look.due).min())
}

/// Done once every look has been made, or has had its time.
pub(super) fn progress(leaver: &Leaver, cx: &Context<'_>) -> Progress {
    let patience = leaver.times().patience(patience::CLUSTER);
    let is_awaited = |look: &Wanted| cx.now < look.due.max(leaver.journal.joined()) + patience;
    match wanted(leaver, cx).into_iter().find(is_awaited) {
        Some(look) => Wait::on(Blocker::Look(look.shows)).pause(),
        None => Ok(()),
    }
}
