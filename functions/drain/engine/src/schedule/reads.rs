//! The reads of load balancers that one departure could use, by how much it needs them.

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Api, BalancerId, Membership, Role, Stage, Step},
    seconds,
};

use super::{Demand, deregister::TargetAction};
use crate::{
    departure::{Backstop, LOOK_AGAIN, Memberships},
    inventory::{BalancerState, Likelihood},
    rules::{queue::Pool, reach},
};

/// How often to look at a load balancer whose controller may register a pod again while it drains.
const LOOK_FOR_RETURN: SignedDuration = seconds(15);
/// And at one whose wait began at a time that we do not know.
const LOOK_FOR_END: SignedDuration = seconds(30);
/// Between two reads of one that offered nothing to deregister.
const LEAST_GAP: SignedDuration = seconds(1);
/// A departure that is in no more load balancers than this can afford to know every delay.
const FEW: usize = 20;

/// Why a read is made, the most pressing first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Purpose {
    /// A wait should be over.
    Confirm,
    /// To find the instance or to deregister it, where it is or may well be.
    Search,
    /// To make sure that it is not where nothing hints at.
    Rest,
    /// Worth only what nobody else wants.
    Poll,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Subject {
    Targets,
    Delay,
    Crossing,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Read<'a> {
    pub balancer: &'a BalancerState,
    pub subject: Subject,
    /// It is for a deregistration, and would go stale in a long queue of those.
    pub leads_to_a_write: bool,
}

impl<'a> Read<'a> {
    fn of(subject: Subject, balancer: &'a BalancerState) -> Self {
        Self { balancer, subject, leads_to_a_write: false }
    }

    fn targets(balancer: &'a BalancerState) -> Self {
        Self::of(Subject::Targets, balancer)
    }
}

/// In the order to make them.
pub(super) fn for_purpose<'a>(purpose: Purpose, demand: &Demand<'a>) -> Vec<Read<'a>> {
    match purpose {
        Purpose::Confirm => {
            [ends_of_waits(demand), returns(demand), for_pods_and_pools(demand), pressing_delays(demand)]
                .concat()
        }
        Purpose::Search => {
            let mut reads = unread(purpose, demand);
            reads.extend(registered(demand).into_iter().map(|read| (Likelihood::Likely, read)));
            reads.sort_by_key(|(likelihood, read)| (*likelihood, read.balancer.read().fresh()));
            reads.into_iter().map(|(_, read)| read).collect()
        }
        Purpose::Rest => unread(purpose, demand).into_iter().map(|(_, read)| read).collect(),
        Purpose::Poll => polls(demand),
    }
}

fn member<'a>(id: &BalancerId, demand: &Demand<'a>) -> Option<(&'a BalancerState, &'a Membership)> {
    Some((demand.cx.inventory.balancers.get(id)?, demand.record().balancers.get(id)?))
}

/// So long before now, or less in a short drain.
fn ago(most: SignedDuration, demand: &Demand<'_>) -> Timestamp {
    demand.cx.now - demand.leaver.times().patience(most)
}

/// `None` if its delay is known.
fn delay<'a>(id: &BalancerId, demand: &Demand<'a>) -> Option<Read<'a>> {
    let (balancer, membership) = member(id, demand)?;
    membership.delay.is_none().then_some(Read::of(Subject::Delay, balancer))
}

/// Those that the search has yet to read, and that it reads for this purpose.
fn unread<'a>(wanted: Purpose, demand: &Demand<'a>) -> Vec<(Likelihood, Read<'a>)> {
    let (leaver, balancers) = (demand.leaver, &demand.cx.inventory.balancers);
    let may_write = demand.is_past_label && leaver.policy().deregisters;
    let mut reads = Vec::new();
    for balancer in leaver.search.unread().iter().filter_map(|id| balancers.get(id)) {
        if !leaver.search.can_read(balancer) {
            continue;
        }
        let likelihood = balancers.likelihood(balancer);
        let holds_label =
            demand.awaits_label && balancers.is_within_labels_reach(balancer, leaver.journal.joined());
        let purpose = if holds_label {
            if balancers.vouches_for(balancer, demand.cx.now) { Purpose::Poll } else { Purpose::Search }
        } else if demand.awaits_label || likelihood == Likelihood::Unlikely {
            Purpose::Rest
        } else {
            Purpose::Search
        };
        if purpose == wanted {
            let leads_to_a_write = may_write && purpose == Purpose::Search;
            reads.push((likelihood, Read { leads_to_a_write, ..Read::targets(balancer) }));
        }
    }
    reads
}

/// Those that it is still registered with.
fn registered<'a>(demand: &Demand<'a>) -> Vec<Read<'a>> {
    let (leaver, now) = (demand.leaver, demand.cx.now);
    let ids = if demand.is_past_label {
        leaver.memberships.registered()
    } else {
        leaver.memberships.last_healthy()
    };
    let look_again = ago(LOOK_AGAIN, demand);
    let mut reads = Vec::new();
    for (balancer, membership) in ids.iter().filter_map(|id| member(id, demand)) {
        match demand.action_in(balancer, membership) {
            TargetAction::Deregister if needs_a_read_to_deregister(balancer, demand) => {
                reads.push(Read { leads_to_a_write: true, ..Read::targets(balancer) });
            }
            TargetAction::Deregister | TargetAction::AwaitLabel | TargetAction::AwaitStore => {}
            // It needs a while to come round to each of them.
            TargetAction::AwaitController if membership.read > now - reach::pass(ids.len()) => {}
            // Only another read can show a change.
            _ if membership.read <= look_again => reads.push(Read::targets(balancer)),
            _ => {}
        }
    }
    reads
}

fn needs_a_read_to_deregister(balancer: &BalancerState, demand: &Demand<'_>) -> bool {
    let (leaver, now, read) = (demand.leaver, demand.cx.now, balancer.read());
    let is_stale = read.is_older_than(LEAST_GAP, now) || !read.succeeded_since(leaver.journal.joined());
    is_stale
        && leaver.search.can_read(balancer)
        && balancer.removal().is_free(now)
        && !balancer.pending(now).iter().any(|removal| removal.instance == *leaver.instance())
}

fn ends_of_waits<'a>(demand: &Demand<'a>) -> Vec<Read<'a>> {
    let (memberships, now) = (&demand.leaver.memberships, demand.cx.now);
    let look_again = ago(LOOK_AGAIN, demand);
    let mut reads = Vec::new();
    for (due, id) in memberships.leaving().take_while(|(due, _)| *due <= now) {
        let Some((balancer, membership)) = member(id, demand) else { continue };
        if membership.read >= due && membership.stage == Stage::Draining {
            // It should have been gone, so its delay is not the one that we expected.
            reads.extend(delay(id, demand));
        }
        if membership.read < due || membership.read <= look_again {
            reads.push(Read::targets(balancer));
        }
    }
    if !demand.is_deregistered {
        return reads;
    }
    reads.extend(last_wait_if_it_may_be_over(demand));
    if now >= memberships.end() {
        let long_ago = memberships.left_long_ago(demand.record()).filter_map(|id| member(id, demand));
        reads.extend(long_ago.map(|(balancer, _)| Read::targets(balancer)));
    }
    reads
}

/// A controller may have taken it out long before we saw that. Only the last wait matters, so that one is looked at
/// from when it could first be over.
fn last_wait_if_it_may_be_over<'a>(demand: &Demand<'a>) -> Option<Read<'a>> {
    let labelled = demand.record().at(Step::Excluded)?;
    let (due, id) = demand.leaver.memberships.leaving().next_back()?;
    let (balancer, membership) = member(id, demand)?;
    let is_anothers = membership.stage == Stage::Draining && !membership.ours;
    let may_be_over = demand.cx.now >= labelled + due.duration_since(membership.since);
    let is_due = is_anothers && may_be_over && membership.read <= ago(LOOK_FOR_END, demand);
    is_due.then_some(Read::targets(balancer))
}

/// The `ip` target groups whose controller may register a pod again.
fn returns<'a>(demand: &Demand<'a>) -> Vec<Read<'a>> {
    let mut reads = Vec::new();
    if demand.leaver.node.is_absent() {
        return reads;
    }
    for (balancer, membership) in
        demand.leaver.memberships.by_address().iter().filter_map(|id| member(id, demand))
    {
        if membership.stage == Stage::Draining && membership.read <= ago(LOOK_FOR_RETURN, demand) {
            reads.push(Read::targets(balancer));
        }
    }
    reads
}

/// Those that could show room in a pool, or that the judge will want.
fn for_pods_and_pools<'a>(demand: &Demand<'a>) -> Vec<Read<'a>> {
    let (leaver, cx, record) = (demand.leaver, demand.cx, demand.record());
    let balancers = &cx.inventory.balancers;
    let mut reads = Vec::new();

    let held = leaver.last_targets.held().map(|(id, _)| id);
    let of_pods = leaver.pod_pools.awaited().filter_map(|pool| match pool {
        Pool::Balancer(id) => Some(id),
        Pool::Service(_) | Pool::Budget(_) => None,
    });
    let watched = held.filter(|id| !leaver.memberships.last_healthy().contains(id)).chain(of_pods);
    for balancer in watched.filter_map(|id| balancers.get(id)) {
        let is_old = balancer.read().fresh() <= Some(ago(LOOK_AGAIN, demand));
        if is_old || !balancer.read().succeeded_since(leaver.journal.joined()) {
            reads.push(Read::targets(balancer));
        }
    }

    let zoned = leaver.last_targets.zoned().chain(leaver.doubts.zones()).filter_map(|id| balancers.get(id));
    let unknown = zoned.filter(|balancer| !balancer.crossing().has_succeeded());
    reads.extend(unknown.take(FEW).map(|balancer| Read::of(Subject::Crossing, balancer)));

    for (balancer, membership) in leaver.doubts.covers().filter_map(|id| member(id, demand)) {
        // The look just after it has begun to drain.
        if membership.stage != Stage::Registered
            && membership.role != Role::Idle
            && balancer.read().is_older_than(LEAST_GAP, cx.now)
        {
            reads.push(Read::targets(balancer));
        }
    }

    let due = Backstop::new(record, cx).reads().into_iter().take_while(|(time, _)| *time <= cx.now);
    reads.extend(
        due.map(|(_, balancer)| balancer)
            .filter(|balancer| leaver.search.can_read(balancer))
            .map(Read::targets),
    );
    reads
}

/// A plan and a last target need every delay, and a Classic ELB's answers mean little without its own. Of the
/// rest, one shows what to expect.
fn pressing_delays<'a>(demand: &Demand<'a>) -> Vec<Read<'a>> {
    let (leaver, ids) = (demand.leaver, demand.record().balancers.keys());
    if leaver.dry_run || leaver.last_targets.held().next().is_some() {
        return ids.filter_map(|id| delay(id, demand)).collect();
    }
    let mut wanted = Vec::new();
    if !leaver.memberships.expects_a_delay() {
        wanted.extend(ids.clone().find(|id| id.api() == Api::V2));
    }
    if demand.cx.inventory.balancers.kinds().classic {
        wanted.extend(ids.filter(|id| id.api() == Api::Classic));
    }
    wanted.into_iter().filter_map(|id| delay(id, demand)).collect()
}

fn polls<'a>(demand: &Demand<'a>) -> Vec<Read<'a>> {
    let (leaver, record) = (demand.leaver, demand.record());
    let mut reads = Vec::from_iter(unread(Purpose::Poll, demand).into_iter().map(|(_, read)| read));
    let latest_first = || leaver.memberships.leaving().rev().map(|(_, id)| id);

    // Someone else made the call, at a time that we do not know.
    let poll_again = ago(LOOK_AGAIN, demand).min(demand.cx.now - Memberships::lap(record));
    for (balancer, membership) in latest_first().filter_map(|id| member(id, demand)) {
        if membership.stage == Stage::Draining && !membership.ours && membership.read <= poll_again {
            reads.push(Read::targets(balancer));
        }
    }

    // If nothing else serves one of these any more, its pods must not go on waiting.
    if !record.reached(Step::LeftBalancers) {
        for (balancer, membership) in leaver.ties.balancers(&leaver.pods).filter_map(|id| member(id, demand))
        {
            if membership.stage != Stage::Registered && membership.read <= ago(LOOK_AGAIN, demand) {
                reads.push(Read::targets(balancer));
            }
        }
    }

    if record.balancers.len() <= FEW {
        reads.extend(record.balancers.keys().filter_map(|id| delay(id, demand)));
    } else if record.reached(Step::Found) && leaver.memberships.registered().is_empty() {
        // A delay that is shorter than expected matters only in the last wait to end.
        reads.extend(latest_first().map_while(|id| delay(id, demand)).take(2));
    }
    reads
}
