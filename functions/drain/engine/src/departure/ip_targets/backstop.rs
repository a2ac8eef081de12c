//! Stands in for a controller that has not deregistered a stopping pod. It may be down, or on this very node.

use std::{collections::BTreeMap, net::IpAddr};

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{BalancerId, PodProgress, Record, Target},
    seconds,
};

use crate::{
    blocker::Blocker,
    departure::{Context, LOOK_AGAIN, steps::guard::FEW},
    inventory::BalancerState,
};

/// A controller that is at work deregisters a stopping pod within a second.
pub(super) const CONTROLLERS_TIME: SignedDuration = seconds(5);
/// Another pod may get the address, so a deregistration rests on a look at most this old. The VPC CNI waits 30 s.
const FRESH_LOOK: SignedDuration = seconds(10);

/// A pod's target that has yet to be seen draining.
#[derive(Debug)]
pub(super) struct Open {
    pub uid: String,
    pub target: Target,
    /// When a read last showed it registered.
    pub read: Option<Timestamp>,
    pub was_healthy: bool,
}

impl Open {
    /// For a pod that has gone: whether a live one has its address, by a fresh look from after the latest read.
    pub(super) fn is_taken_over(&self, record: &Record, cx: &Context<'_>) -> Option<bool> {
        let holders = cx
            .inventory
            .holders
            .newer_than(self.read?.max(cx.now - FRESH_LOOK))
            .filter(|_| self.is_gone(record))?;
        holders.get(&self.target.address?).copied()
    }

    fn is_gone(&self, record: &Record) -> bool {
        record.pods[&self.uid].progress == PodProgress::Gone
    }
}

/// What one departure's open targets call for at one moment.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Backstop<'a> {
    open: &'a BTreeMap<BalancerId, Vec<Open>>,
    record: &'a Record,
    cx: &'a Context<'a>,
}

impl<'a> Backstop<'a> {
    pub(super) fn new(
        open: &'a BTreeMap<BalancerId, Vec<Open>>,
        record: &'a Record,
        cx: &'a Context<'a>,
    ) -> Self {
        Self { open, record, cx }
    }

    fn all(self) -> impl Iterator<Item = (&'a BalancerId, &'a Open)> {
        self.open.iter().flat_map(|(id, open)| open.iter().map(move |it| (id, it)))
    }

    /// Those whose pod has been told to stop, each with when its controller should have seen to it.
    fn stopping(self) -> impl Iterator<Item = (&'a BalancerId, &'a Open, Timestamp)> {
        self.all().filter_map(move |(id, it)| {
            let (entry, known) = (&self.record.pods[&it.uid], self.cx.inventory.balancers.get(id)?);
            let time =
                entry.target(id, &it.target)?.spare(known.settles()).clamp(seconds(1), CONTROLLERS_TIME);
            Some((id, it, entry.stopped_at? + time))
        })
    }

    /// Those that their controller has left registered, each with the oldest look at its address that will do.
    fn overdue(self) -> impl Iterator<Item = (&'a BalancerId, &'a Open, Timestamp)> {
        self.stopping().filter_map(|(id, it, due)| {
            Some((id, it, it.read.filter(|read| *read >= due)?.max(self.cx.now - FRESH_LOOK)))
        })
    }

    /// Each try needs a read and a look of its own.
    fn tried(self, id: &BalancerId) -> Option<Timestamp> {
        self.cx.inventory.balancers.get(id)?.removal_tried()
    }

    /// The target groups to read now.
    pub(crate) fn reads(self) -> impl Iterator<Item = &'a BalancerId> {
        let is_due = |(id, it, due): &(&BalancerId, &Open, Timestamp)| {
            let again =
                it.read.max(self.tried(id).map(|at| at - seconds(2))).filter(|_| it.read >= Some(*due));
            // A replacement could be healthy by then, and hide that this was the last. So look at once, where that is cheap.
            let soon = self.record.pods[&it.uid].stopped_at.map(|at| at + seconds(1));
            let soon =
                soon.filter(|at| it.read < Some(*at) && self.cx.inventory.balancers.all().len() <= FEW);
            self.cx.now >= soon.unwrap_or(again.map_or(*due, |at| at + LOOK_AGAIN))
        };
        let mut stopping = Vec::from_iter(self.stopping().filter(is_due));
        stopping.sort_by_key(|(.., due)| *due);
        stopping.into_iter().map(|(id, ..)| id)
    }

    /// The oldest view that will do.
    pub(super) fn view_needed(self) -> Option<Timestamp> {
        self.overdue().filter(|(_, it, _)| !it.is_gone(self.record)).map(|(.., oldest)| oldest).max()
    }

    /// The addresses of gone pods that are still registered, which another pod may have by now.
    pub(crate) fn in_doubt(self) -> impl Iterator<Item = IpAddr> {
        let is_in_doubt =
            move |it: &&Open| it.is_gone(self.record) && it.is_taken_over(self.record, self.cx).is_none();
        self.overdue().map(|(_, it, _)| it).filter(is_in_doubt).filter_map(|it| it.target.address)
    }

    /// Those that we are to deregister: since the read, their address has been seen to be no live pod's.
    pub(crate) fn removals(
        self,
        viewed: Option<Timestamp>,
    ) -> impl Iterator<Item = (&'a BalancerId, &'a Target)> {
        let is_due = move |(id, it, oldest): &(&BalancerId, &Open, Timestamp)| {
            let is_stopping =
                self.record.pods[&it.uid].progress == PodProgress::Stopping && viewed >= Some(*oldest);
            self.tried(id) < it.read && (is_stopping || it.is_taken_over(self.record, self.cx) == Some(false))
        };
        self.overdue().filter(is_due).map(|(id, it, _)| (id, &it.target))
    }

    pub(crate) fn blockers(self) -> Vec<Blocker> {
        let blockers = self.stopping().map(move |(balancer, it, _)| {
            let failure = self.cx.inventory.balancers.get(balancer).and_then(BalancerState::failure);
            let failure = failure.or(self.cx.inventory.holders.call().failure());
            Blocker::PodTarget {
                pod: self.record.pods[&it.uid].name.clone(),
                balancer: balancer.clone(),
                failure: failure.cloned(),
            }
        });
        Blocker::first_of(blockers, self.stopping().count())
    }
}
