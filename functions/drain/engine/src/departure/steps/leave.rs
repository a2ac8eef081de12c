//! Waits until no load balancer can send the instance a request. The schedule makes the calls, for all at once.

use jiff::Timestamp;
use offramp_model::drain::{BalancerId, PodProgress, Record, Step, Warning};

use crate::departure::{Context, Journal, Memberships};

#[derive(Debug, Default)]
pub(crate) struct Leave {
    /// Since when no known load balancer has held it back.
    clear_since: Option<Timestamp>,
}

impl Leave {
    pub(crate) fn clear_since(&self) -> Option<Timestamp> {
        self.clear_since
    }

    /// Gives since when it has been out of every load balancer, once a listing from after that shows no new one.
    /// `deregistered`: the search is complete, and nothing is left to take out.
    pub(crate) fn advance(
        &mut self,
        deregistered: bool,
        (memberships, is_dead): (&Memberships, bool),
        journal: &mut Journal,
        cx: &Context<'_>,
    ) -> Option<Timestamp> {
        let record = journal.record();
        let clear = deregistered
            && memberships.has_waited(is_dead, record, cx.now)
            && Self::settling_until(record, cx).is_none();
        self.clear_since = clear.then(|| self.clear_since.unwrap_or(cx.now));
        let left = self.clear_since.filter(|since| cx.inventory.balancers.is_listed_since(*since))?;
        memberships.registered().iter().for_each(|id| journal.warn(Warning::StillRegistered(id.clone())));
        if !journal.record().reached(Step::LeftBalancers) {
            journal.reach(Step::LeftBalancers, cx.now);
            // After a crash, nothing else would show that the pods stopped after this.
            journal.store_soon();
        }
        Some(left)
    }

    /// The other party is about to evict the pods, and some are still behind a target that nobody took out.
    pub(crate) fn warn_of_pods_in_traffic(memberships: &Memberships, journal: &mut Journal) {
        let running = journal.record().pods.values().filter(|it| it.progress == PodProgress::Running);
        let warnings = Vec::from_iter(running.filter_map(|it| {
            let is_tied = |id: &&BalancerId| it.tied_to.as_ref().is_none_or(|ids| ids.contains(id));
            Some(Warning::LetGoEarly {
                pod: it.name.clone(),
                balancer: memberships.serving().find(is_tied)?.clone(),
            })
        }));
        warnings.into_iter().for_each(|it| journal.warn(it));
    }

    /// For an NLB that it may have left unseen.
    pub(crate) fn settling_until(record: &Record, cx: &Context<'_>) -> Option<Timestamp> {
        let until = record.blind_since? + cx.settings.nlb_settle;
        (cx.now < until && cx.inventory.balancers.kinds().settling).then_some(until)
    }
}

#[cfg(test)]
mod tests {
    use offramp_model::drain::Health;

    use super::*;
    use crate::{
        cases::{at, hook},
        departure::fixture::{Own, Shared},
    };

    #[test]
    fn has_left_only_by_a_read_after_the_wait_and_a_listing_after_that() {
        let (mut shared, mut leave) = (Shared::new(&["web", "nlb"]), Leave::default());
        let mut it = Own::new(hook("a", 0), &shared);
        let mut advance = |it: &mut Own, cx: &Context<'_>| {
            leave.advance(true, (&it.memberships, false), &mut it.journal, cx)
        };
        it.read("web", Some(Health::Draining), true, &shared, 0);
        assert_eq!(advance(&mut it, &shared.at(400)), None);
        it.read("web", None, true, &shared, 400);
        it.journal.note_blindness(at(400));
        shared.list(&[], 500);
        assert_eq!([519, 520].map(|second| advance(&mut it, &shared.at(second))), [None, None]);
        shared.list(&[], 521);
        assert_eq!(advance(&mut it, &shared.at(522)), Some(at(520)));
    }
}
