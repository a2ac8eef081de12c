//! Stands in for a controller that has not deregistered a stopping pod. It may be down, or on this very node.

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{BalancerId, Others, PodEntry, PodTarget, Record, Target},
    seconds,
};

use super::IpTargets;
use crate::{
    blocker::Blocker,
    departure::{Context, LOOK_AGAIN},
    inventory::{BalancerState, Query},
    wait::Need,
};

/// A controller that is at work deregisters a stopping pod within about half a second. We give it longer, if the pod's
/// delay allows.
const CONTROLLERS_USUAL_TIME: SignedDuration = SignedDuration::from_millis(600);
pub(super) const CONTROLLERS_TIME: SignedDuration = seconds(5);
/// For a read, a look at the address and our own call.
const OUR_TIME: SignedDuration = seconds(1);
/// Another pod may get the address, so a deregistration rests on a look at most this old. The VPC CNI waits 30 s.
const FRESH_LOOK: SignedDuration = seconds(10);
/// With no more load balancers than this, reads are cheap.
const FEW: usize = 20;

/// What the targets of one departure's stopping pods call for at one moment.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Backstop<'a> {
    record: &'a Record,
    cx: &'a Context<'a>,
}

/// A target of a pod that has been told to stop.
#[derive(Debug, Clone, Copy)]
struct Stopping<'a> {
    uid: &'a str,
    pod: &'a PodEntry,
    index: usize,
    target: &'a PodTarget,
    stopped_at: Timestamp,
    balancer: &'a BalancerState,
}

impl Stopping<'_> {
    /// When its controller should have seen to it.
    fn due(self) -> Timestamp {
        self.stopped_at + (self.target.spare() - OUR_TIME * 2).clamp(CONTROLLERS_USUAL_TIME, CONTROLLERS_TIME)
    }

    /// Whether taking it out now would lose more requests than leaving it.
    fn is_better_left(self, is_healthy: bool, now: Timestamp) -> bool {
        let target = self.target;
        let is_last = target.cover.before.is_some_and(|look| look.all == Others::Nothing);
        let still_answers = now < self.stopped_at + target.delay();
        // An NLB's health checks turn requests away from a pod that has stopped sooner than its lag ends.
        let outlives_its_pod = target.settles && target.is_short() && now < self.stopped_at + target.needs();
        is_healthy && ((is_last && still_answers) || outlives_its_pod)
    }

    /// The latest read, if that showed it registered after its controller's time.
    fn overdue_read(self) -> Option<Timestamp> {
        let read = self.target.in_at?;
        let is_latest = self.balancer.read().fresh() == Some(read);
        (!self.target.is_out && is_latest && read >= self.due()).then_some(read)
    }
}

impl<'a> Backstop<'a> {
    pub(crate) fn new(record: &'a Record, cx: &'a Context<'a>) -> Self {
        Self { record, cx }
    }

    fn stopping(self) -> Vec<Stopping<'a>> {
        let mut all = Vec::new();
        for (uid, pod) in &self.record.pods {
            let Some(stopped_at) = pod.stopped_at else { continue };
            for (index, target) in pod.targets.iter().enumerate() {
                if let Some(balancer) = self.cx.inventory.balancers.get(&target.balancer) {
                    all.push(Stopping { uid, pod, index, target, stopped_at, balancer });
                }
            }
        }
        all
    }

    /// When each target group is next worth reading, the soonest first.
    pub(crate) fn reads(self) -> Vec<(Timestamp, &'a BalancerState)> {
        let mut reads = Vec::new();
        for stopping in self.stopping() {
            reads.extend(self.next_read(stopping).map(|time| (time, stopping.balancer)));
        }
        reads.sort_by_key(|(time, _)| *time);
        reads
    }

    fn next_read(self, stopping: Stopping<'_>) -> Option<Timestamp> {
        let Stopping { pod, target, stopped_at, balancer, .. } = stopping;
        let has_read_since = |time| balancer.read().succeeded_since(time);
        if target.is_out {
            if target.cover.after.is_none() {
                return Some(stopped_at);
            }
            // Its controller may have registered it again.
            let again = pod.look_due().filter(|due| target.still_out_at < Some(*due))?;
            return Some(balancer.read().fresh().map_or(again, |read| again.max(read + OUR_TIME)));
        }
        // A replacement could be healthy later on, and hide that this was the last. So look at once, where that is cheap.
        let soon = stopped_at + CONTROLLERS_USUAL_TIME;
        if self.cx.inventory.balancers.all().len() <= FEW && !has_read_since(soon) {
            return Some(soon);
        }
        match stopping.overdue_read() {
            None => Some(stopping.due()),
            // Each try needs a read and a look of its own.
            Some(read) if balancer.removal_tried() >= Some(read) => Some(read + OUR_TIME * 3),
            Some(read) => Some(read + LOOK_AGAIN),
        }
    }

    /// Whether a live pod has the address, by a fresh look from after the read that showed it overdue.
    fn has_a_live_pod(self, stopping: Stopping<'_>) -> Option<bool> {
        let oldest = stopping.overdue_read()?.max(self.cx.now - FRESH_LOOK);
        self.cx.inventory.holders.newer_than(oldest)?.get(&stopping.target.target.address?).copied()
    }

    /// Even a pod that still shows an address may have lost it to another, if it is stuck as it stops.
    pub(crate) fn needs(self) -> Vec<Need> {
        let mut needs = Vec::new();
        for stopping in self.stopping() {
            if stopping.overdue_read().is_some() && self.has_a_live_pod(stopping).is_none() {
                let addresses = stopping.target.target.address.into_iter().collect();
                needs.push(Need::Lookup(Query::Holders(addresses), self.cx.now));
            }
        }
        needs
    }

    /// Those whose address is another pod's now, each as its pod's UID and its place among that pod's targets.
    pub(super) fn taken_over(self) -> Vec<(String, usize)> {
        let taken =
            self.stopping().into_iter().filter(|stopping| self.has_a_live_pod(*stopping) == Some(true));
        taken.map(|stopping| (stopping.uid.to_owned(), stopping.index)).collect()
    }

    /// Those that we are to deregister.
    pub(crate) fn removals(self, targets: &IpTargets) -> Vec<(&'a BalancerId, &'a Target)> {
        let mut removals = Vec::new();
        for stopping in self.stopping() {
            let is_untried = stopping.balancer.removal_tried() < stopping.target.in_at;
            let is_harmful = stopping
                .is_better_left(targets.is_healthy(stopping.uid, stopping.balancer.id()), self.cx.now);
            if is_untried && !is_harmful && self.has_a_live_pod(stopping) == Some(false) {
                removals.push((&stopping.target.balancer, &stopping.target.target));
            }
        }
        removals
    }

    /// Those that are yet to be seen draining.
    pub(crate) fn blockers(self) -> Vec<Blocker> {
        let mut open = self.stopping();
        open.retain(|stopping| {
            !stopping.target.is_out
                || (stopping.target.cover.after.is_none() && !stopping.balancer.read().is_failing())
        });
        let blocker = |stopping: &Stopping<'_>| Blocker::PodTarget {
            pod: stopping.pod.name.clone(),
            balancer: stopping.target.balancer.clone(),
            failure: stopping.balancer.failure().or(self.cx.inventory.holders.call().failure()).cloned(),
        };
        Blocker::first_of(open.iter().map(blocker), open.len())
    }
}
