//! The reads of load balancers that one departure could use, by how much it needs them.

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Api, BalancerId, Membership, Stage, Step},
    seconds,
};

use crate::{
    departure::{Demand, Memberships},
    inventory::{BalancerState, Likelihood},
    rules::{deregister::Next, label},
};

/// How often to look at a load balancer that holds a departure back for an unknown time.
const LOOK_AGAIN: SignedDuration = seconds(5);
/// And at one whose controller may register a pod again while it drains.
const LOOK_FOR_RETURN: SignedDuration = seconds(15);
/// And at one whose wait began at a time that we do not know.
const LOOK_FOR_END: SignedDuration = seconds(30);
/// Between two reads of one that offered nothing to deregister.
const LEAST_GAP: SignedDuration = seconds(1);
/// A departure that is in no more load balancers than this can afford to know every delay.
const FEW: usize = 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Need {
    /// A wait should be over.
    Confirm,
    /// To find the instance or to deregister it, where it is or may well be.
    Search,
    /// To make sure that it is not where nothing hints at.
    Rest,
    /// Worth only what nobody else wants.
    Poll,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Of {
    Targets,
    Delay,
    Crossing,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Read<'a> {
    pub known: &'a BalancerState,
    pub of: Of,
    /// It is for a deregistration, and would go stale in a long queue of those.
    pub leads_to_a_write: bool,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Needs<'a>(pub Demand<'a>);

impl<'a> Needs<'a> {
    /// In the order to make them.
    pub(super) fn reads(self, need: Need) -> Vec<Read<'a>> {
        match need {
            Need::Confirm => self.confirmations(),
            Need::Search => {
                let mut reads: Vec<_> = self.unread(need).chain(self.registered()).collect();
                reads.sort_by_key(|(rank, it)| (*rank, it.known.read().fresh()));
                reads.into_iter().map(|(_, read)| read).collect()
            }
            Need::Rest => self.unread(need).map(|(_, read)| read).collect(),
            Need::Poll => self.polls(),
        }
    }

    fn member(self, id: &BalancerId) -> Option<(&'a BalancerState, &'a Membership)> {
        self.0.cx.inventory.balancers.get(id).zip(self.0.record().balancers.get(id))
    }

    fn ago(self, most: SignedDuration) -> Timestamp {
        self.0.cx.now - self.0.journal.times().patience(most)
    }

    fn look(known: &'a BalancerState) -> Read<'a> {
        Read { known, of: Of::Targets, leads_to_a_write: false }
    }

    fn delay((known, membership): (&'a BalancerState, &'a Membership)) -> Option<Read<'a>> {
        membership.delay.is_none().then_some(Read { of: Of::Delay, ..Self::look(known) })
    }

    /// Each with its rank among the reads of its need.
    fn unread(self, wanted: Need) -> impl Iterator<Item = (u8, Read<'a>)> {
        let (Demand { search, cx, journal, .. }, awaits_label) = (self.0, self.0.awaits_label);
        let (balancers, writes) =
            (&cx.inventory.balancers, self.0.past_label && journal.policy().deregisters);
        let unread =
            search.unread().iter().filter_map(|id| balancers.get(id)).filter(|it| search.can_read(it));
        unread.filter_map(move |known| {
            let likelihood = balancers.likelihood(known);
            let holds_label = awaits_label && balancers.is_within_labels_reach(known, journal.joined());
            let (need, rank) = match likelihood {
                _ if holds_label && balancers.vouches_for(known, cx.now) => (Need::Poll, 0),
                _ if holds_label => (Need::Search, likelihood as u8),
                Likelihood::Unlikely => (Need::Rest, 0),
                _ if awaits_label => (Need::Rest, 0),
                _ => (Need::Search, likelihood as u8),
            };
            let leads_to_a_write = writes && need == Need::Search;
            (need == wanted).then_some((rank, Read { leads_to_a_write, ..Self::look(known) }))
        })
    }

    fn registered(self) -> impl Iterator<Item = (u8, Read<'a>)> {
        let (it, now, look_again) = (self.0, self.0.cx.now, self.ago(LOOK_AGAIN));
        let ids = if it.past_label { it.memberships.registered() } else { it.memberships.last_healthy() };
        ids.iter().filter_map(move |id| {
            let (known, membership) = self.member(id)?;
            let is_pending = || known.pending(now).iter().any(|its| its.instance == *it.journal.instance());
            let is_stale = known.read().fresh() <= Some(now - LEAST_GAP)
                || known.read().fresh() < Some(it.journal.joined());
            let needs_read = || it.search.can_read(known) && is_stale && known.removal().is_free(now);
            match it.next_in(known, membership) {
                Next::Deregister if needs_read() && !is_pending() => {
                    Some((0, Read { leads_to_a_write: true, ..Self::look(known) }))
                }
                Next::Deregister | Next::AwaitLabel | Next::AwaitStore => None,
                // It needs a while to come round to each of them.
                Next::AwaitController if membership.read > now - label::pass(ids.len()) => None,
                // Only another read can show a change.
                _ => (membership.read <= look_again).then(|| (0, Self::look(known))),
            }
        })
    }

    fn confirmations(self) -> Vec<Read<'a>> {
        let (Demand { memberships, cx, .. }, look_again) = (self.0, self.ago(LOOK_AGAIN));
        let mut reads = Vec::new();
        for (due, id) in memberships.leaving().take_while(|(due, _)| *due <= cx.now) {
            let Some(member @ (known, it)) = self.member(id) else { continue };
            // It was still draining when it should have been gone, so its delay is not the one that we expected.
            let delay = Self::delay(member).filter(|_| it.read >= due && it.stage == Stage::Draining);
            let look = (it.read < due || it.read <= look_again).then(|| Self::look(known));
            reads.extend(delay.into_iter().chain(look));
        }
        // A controller may have taken it out long before we saw that. Only the last wait matters, so that one is
        // looked at from when it could first be over.
        let labelled = self.0.record().at(Step::Excluded).filter(|_| self.0.deregistered);
        let last = memberships.leaving().next_back().and_then(|(due, id)| Some((due, self.member(id)?)));
        if let Some((labelled, (due, (known, it)))) = labelled.zip(last) {
            let may_be_over =
                it.stage == Stage::Draining && !it.ours && cx.now >= labelled + due.duration_since(it.since);
            reads.extend((may_be_over && it.read <= self.ago(LOOK_FOR_END)).then(|| Self::look(known)));
        }
        if cx.now >= memberships.end() && self.0.deregistered {
            let long_ago = memberships.left_long_ago(self.0.record()).filter_map(|id| self.member(id));
            reads.extend(long_ago.map(|(known, _)| Self::look(known)));
        }
        if !self.0.node.is_absent() {
            let returns =
                |it: &Membership| it.stage == Stage::Draining && it.read <= self.ago(LOOK_FOR_RETURN);
            let pods = memberships
                .by_address()
                .iter()
                .filter_map(|id| self.member(id))
                .filter(|(_, it)| returns(it));
            reads.extend(pods.map(|(known, _)| Self::look(known)));
        }
        let (balancers, record) = (&cx.inventory.balancers, self.0.record());
        let is_old = |it: &&BalancerState| {
            it.read().fresh() <= Some(look_again) || !it.read().succeeded_since(self.0.journal.joined())
        };
        let watched = self.0.guard.watched().filter(|id| !memberships.last_healthy().contains(id));
        reads.extend(watched.filter_map(|id| balancers.get(id)).filter(is_old).map(Self::look));
        let zoned = self.0.guard.zoned().chain(self.0.targets.zoned()).filter_map(|id| balancers.get(id));
        let zoned = zoned.filter(|it| it.crossing().fresh().is_none());
        reads.extend(zoned.take(FEW).map(|known| Read { of: Of::Crossing, ..Self::look(known) }));
        let paced = self.0.targets.paced_reads(cx).filter(|_| record.reached(Step::Evicting));
        let of_pods = self.0.targets.backstop(record, cx).reads().chain(paced);
        reads.extend(
            of_pods
                .filter_map(|id| balancers.get(id))
                .filter(|it| self.0.search.can_read(it))
                .map(Self::look),
        );
        reads.extend(self.pressing_delays().filter_map(|id| Self::delay(self.member(id)?)));
        reads
    }

    /// A plan and the guard need every delay, and a Classic ELB's answers mean little without its own. Of the
    /// rest, one shows what to expect.
    fn pressing_delays(self) -> impl Iterator<Item = &'a BalancerId> {
        let Demand { memberships, cx, dry_run, guard, .. } = self.0;
        let all = dry_run || guard.is_waiting();
        let ids = self.0.record().balancers.keys();
        let sample =
            ids.clone().filter(|id| id.api() == Api::V2).take(usize::from(!memberships.expects_a_delay()));
        let most = if all || cx.inventory.balancers.kinds().classic { usize::MAX } else { 0 };
        sample.chain(ids.take(most).filter(move |id| all || id.api() == Api::Classic))
    }

    fn polls(self) -> Vec<Read<'a>> {
        let (Demand { memberships, cx, .. }, record) = (self.0, self.0.record());
        let mut reads: Vec<_> = self.unread(Need::Poll).map(|(_, read)| read).collect();
        // Someone else made the call, at a time that we do not know.
        let poll_again = self.ago(LOOK_AGAIN).min(cx.now - Memberships::lap(record));
        let is_anothers = |it: &Membership| it.stage == Stage::Draining && !it.ours && it.read <= poll_again;
        let leaving = memberships.leaving().rev().filter_map(|(_, id)| self.member(id));
        reads.extend(leaving.clone().filter(|(_, it)| is_anothers(it)).map(|(known, _)| Self::look(known)));

        // If nothing else serves one of these any more, its pods must not go on waiting.
        let is_unwatched =
            |(_, it): &(_, &Membership)| it.stage != Stage::Registered && it.read <= self.ago(LOOK_AGAIN);
        let tied = self.0.ties.balancers(self.0.pods).filter(|_| !record.reached(Step::LeftBalancers));
        reads.extend(
            tied.filter_map(|id| self.member(id)).filter(is_unwatched).map(|(known, _)| Self::look(known)),
        );

        if record.balancers.len() <= FEW {
            reads.extend(record.balancers.keys().filter_map(|id| Self::delay(self.member(id)?)));
        } else if record.reached(Step::Found) && memberships.registered().is_empty() {
            // A delay that is shorter than expected matters only in the last wait to end.
            reads.extend(leaving.map_while(Self::delay).take(2));
        }
        reads
    }
}
