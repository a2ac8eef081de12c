//! Sees the workloads' pods out of their `ip` target groups.
//!
//! A controller deregisters such a pod once it has been told to stop, and its stop delay covers the gap. So nothing
//! is changed while the pod lives. This finds its targets and notes when each drains, with a [`Backstop`] behind it.

mod backstop;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{BalancerId, Health, PodEntry, PodProgress, PodTarget, Record, Step, Target},
    node::{Pod, PodKind, PodState},
    seconds,
    stop_delay::StopDelays,
};

pub(crate) use self::backstop::Backstop;
use self::backstop::CONTROLLERS_TIME;
use super::{Context, Journal, Pods, WatchedPod, doubts::Doubts, proof};
use crate::{inventory::BalancerState, recurring::Timing, rules::cover::HealthyTargets};

/// A pod that is younger than this may have become Ready just now.
const YOUNG: SignedDuration = seconds(120);

/// How far a pod is from being a target, if it is going to be one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Pending {
    Unready,
    /// Its controller needs a moment from then.
    ReadySince(Timestamp),
}

#[derive(Debug, Default)]
pub(crate) struct IpTargets {
    /// The pods that have, or had, each address.
    owners: BTreeMap<IpAddr, (String, StopDelays)>,
    /// By UID: those that may be registered after the search.
    pending: BTreeMap<String, Pending>,
    /// What the latest read showed of each target group that has its pods, and which of those were healthy.
    reads: BTreeMap<BalancerId, (HealthyTargets, BTreeSet<String>)>,
}

impl IpTargets {
    pub(super) fn new(record: &Record) -> Self {
        let mut all = Self::default();
        for (uid, pod) in &record.pods {
            for target in &pod.targets {
                let is_open = !target.is_out || pod.progress != PodProgress::Gone;
                if let (Some(address), true) = (target.target.address, is_open) {
                    all.owners.insert(address, (uid.clone(), StopDelays::default()));
                }
                // Until it has been read again, the pod may be all that it has.
                if target.is_uncovered && !target.is_out {
                    all.reads.entry(target.balancer.clone()).or_default().1.insert(uid.clone());
                }
            }
        }
        all
    }

    /// How far the pod that has the address, or last had it here, has come.
    pub(super) fn owner(&self, address: IpAddr, record: &Record) -> Option<PodProgress> {
        let (uid, _) = self.owners.get(&address)?;
        Some(record.pods.get(uid).map_or(PodProgress::Gone, |pod| pod.progress))
    }

    /// Whether the pod may yet become a target.
    pub(super) fn is_pending(&self, uid: &str, cx: &Context<'_>) -> bool {
        cx.inventory.balancers.kinds().by_address && self.pending.contains_key(uid)
    }

    /// Gives the pods that the `ip` target groups must be searched for. Call it before the record lists the pods.
    pub(super) fn on_view(&mut self, pods: &Pods, record: &Record, viewed: Timestamp) -> BTreeSet<String> {
        let was_pending = std::mem::take(&mut self.pending);
        let mut unsearched = BTreeSet::new();
        for watched in pods.all().iter().filter(|watched| is_watched(watched, record)) {
            let (pod, uid) = (watched.pod(), watched.uid());
            let before = was_pending.get(uid).copied();
            let pending = pending(pod, before, !pods.has_viewed(), record, viewed);
            self.pending.extend(pending.map(|pending| (uid.to_owned(), pending)));

            // It may have been evicted the moment that it became Ready.
            let is_idle = record.pods.get(uid).is_some_and(|entry| entry.is_idle && entry.has_stopped());
            let may_have_served = if pod.state == PodState::Live { pod.ready } else { !is_idle };
            let has_moved_on = before.is_some_and(|before| before == Pending::Unready || pending.is_none());
            let mut is_new = may_have_served && has_moved_on;
            if !pod.host_network && pod.state != PodState::Finished {
                // A search for a pod that was not yet Ready found nothing.
                let was_searched =
                    record.pods.get(uid).is_some_and(|entry| entry.searched_at.is_some() && !entry.is_idle);
                let is_resumed = !pods.has_viewed() && was_searched;
                for address in &pod.addresses {
                    let earlier = self.owners.insert(*address, (uid.to_owned(), pod.stop_delays.clone()));
                    is_new |= !is_resumed && earlier.is_none_or(|(other, _)| other != uid);
                }
            }
            if is_new {
                unsearched.insert(uid.to_owned());
            }
        }
        unsearched
    }

    /// `seen` are the targets at its pods' addresses.
    #[expect(clippy::too_many_arguments, reason = "one read, and the three places that take it in")]
    pub(super) fn on_read(
        &mut self,
        balancer: &BalancerState,
        seen: &[(Target, Health)],
        healthy: HealthyTargets,
        doubts: &mut Doubts,
        journal: &mut Journal,
        cx: &Context<'_>,
        timing: Timing,
    ) {
        let id = balancer.id();
        for (target, _) in seen.iter().filter(|_| balancer.is_attached()) {
            self.list_if_new(balancer, target, journal, cx);
        }
        let has_target = |pod: &PodEntry| pod.targets.iter().any(|target| target.balancer == *id);
        let pods = journal.record().pods.iter().filter(|(_, pod)| has_target(pod));
        let mut own = BTreeSet::new();
        for uid in Vec::from_iter(pods.map(|(uid, _)| uid.clone())) {
            let PodEntry { targets, progress, running_at, stopped_at, .. } = journal.pod(&uid);
            for target in targets.iter_mut().filter(|target| target.balancer == *id) {
                let is_still_its = target.target.address.and_then(|address| self.owners.get(&address));
                let health =
                    seen.iter().find(|(shown, _)| *shown == target.target).map(|(_, health)| *health);
                let health = health.filter(|_| is_still_its.is_some_and(|(owner, _)| *owner == uid));
                let stop = stopped_at.and(*running_at);
                sighted(target, health, *progress, stop, healthy, timing);
                doubts.on_pod_target(id, target.cover);
                if health == Some(Health::Healthy) && !target.is_out {
                    own.insert(uid.clone());
                }
            }
        }
        if own.is_empty() {
            self.reads.remove(id);
        } else {
            self.reads.insert(id.clone(), (healthy, own));
        }
    }

    fn list_if_new(
        &self,
        balancer: &BalancerState,
        target: &Target,
        journal: &mut Journal,
        cx: &Context<'_>,
    ) {
        let Some((uid, delays)) = target.address.and_then(|address| self.owners.get(&address)) else {
            return;
        };
        let Some(entry) = journal.record().pods.get(uid) else { return };
        // Its address may be another pod's by now.
        let was_searched = entry.searched_at.is_some() || journal.record().reached(Step::Found);
        let is_too_late = entry.progress == PodProgress::Gone && was_searched;
        if is_too_late || entry.target(balancer.id(), target).is_some() {
            return;
        }
        let (delay, needs) = (delays.least(target.port), cx.settings.stop_delay(balancer.settles()));
        journal.list_target(
            uid,
            PodTarget::new(balancer.id().clone(), target.clone(), delay, needs, balancer.settles()),
        );
    }

    /// We have deregistered these.
    pub(super) fn on_removal(id: &BalancerId, removed: &[Target], journal: &mut Journal, now: Timestamp) {
        for (_, pod) in journal.pods_mut() {
            for target in &mut pod.targets {
                if target.balancer == *id && !target.is_out && removed.contains(&target.target) {
                    target.is_out = true;
                    target.out_at = Some(now);
                }
            }
        }
    }

    /// Lets go of the targets that are no longer its pods': their target group is gone, or the address is another pod's.
    pub(super) fn update(&mut self, journal: &mut Journal, cx: &Context<'_>) {
        let balancers = &cx.inventory.balancers;
        let is_deleted = |id: &BalancerId| balancers.get(id).is_none();
        if balancers.is_listed_since(journal.joined()) {
            let mut targets = journal.record().pods.values().flat_map(|pod| &pod.targets);
            if targets.any(|target| is_deleted(&target.balancer) && !target.is_out) {
                for (_, pod) in journal.pods_mut() {
                    pod.targets.retain(|target| target.is_out || !is_deleted(&target.balancer));
                }
            }
            self.reads.retain(|id, _| !is_deleted(id));
        }
        for (uid, index) in Backstop::new(journal.record(), cx).taken_over() {
            journal.pod(&uid).targets[index].is_out = true;
        }
    }

    /// Whether the pod's target served in the latest read.
    pub(super) fn is_healthy(&self, uid: &str, id: &BalancerId) -> bool {
        self.reads.get(id).is_some_and(|(_, own)| own.contains(uid))
    }

    pub(super) fn healthy(&self, id: &BalancerId) -> HealthyTargets {
        self.reads.get(id).map(|(healthy, _)| *healthy).unwrap_or_default()
    }

    /// The target groups that only leaving nodes serve.
    pub(crate) fn uncovered(&self) -> impl Iterator<Item = &BalancerId> {
        self.reads.iter().filter(|(_, (healthy, _))| !healthy.stays()).map(|(id, _)| id)
    }
}

/// Any other pod's target is the node's own, unless the pod was stopping before we knew of it.
fn is_watched(watched: &WatchedPod, record: &Record) -> bool {
    let pod = watched.pod();
    let is_claimed = pod.addresses.iter().any(|address| record.addresses.contains(&(*address).into()));
    let is_unclaimed = pod.state == PodState::Terminating && !is_claimed;
    !watched.came_back() && (pod.kind == PodKind::Workload || is_unclaimed)
}

fn pending(
    pod: &Pod,
    before: Option<Pending>,
    is_first_view: bool,
    record: &Record,
    viewed: Timestamp,
) -> Option<Pending> {
    if pod.state != PodState::Live || pod.host_network {
        return None;
    }
    if !pod.ready {
        return Some(Pending::Unready);
    }
    // Under a hold nobody looks again before it is evicted.
    if !record.is_hold_only() {
        return None;
    }
    let ready_since = match before {
        Some(Pending::ReadySince(since)) => since,
        Some(Pending::Unready) => viewed,
        None if is_first_view && viewed < pod.created + YOUNG => viewed,
        None => return None,
    };
    (viewed < ready_since + CONTROLLERS_TIME).then_some(Pending::ReadySince(ready_since))
}

/// Takes in what a read showed of one target. `stop`: its pod has been told to stop, and still ran then.
fn sighted(
    target: &mut PodTarget,
    health: Option<Health>,
    progress: PodProgress,
    stop: Option<Timestamp>,
    healthy: HealthyTargets,
    timing: Timing,
) {
    /// A read this soon after our call may not show its effect yet.
    const READ_LAG: SignedDuration = seconds(3);
    let is_lagging = target.out_at.is_some_and(|out| timing.began < out + READ_LAG);
    let is_in = matches!(health, Some(Health::Healthy | Health::Registered));
    // Once the pod has gone, a target that comes back is the address's next owner's.
    let is_anothers = target.is_out && progress == PodProgress::Gone;
    let look = healthy.beside(usize::from(health == Some(Health::Healthy)));
    if is_in && !is_anothers && !is_lagging {
        target.is_out = false;
        target.is_uncovered = !healthy.stays();
        target.in_at = Some(timing.began);
        target.out_at = None;
        target.still_out_at = None;
        if stop.is_none() || health == Some(Health::Healthy) {
            target.cover.on_open(look);
            return;
        }
    } else if !is_in || is_anothers {
        target.is_out = true;
        target.is_uncovered = false;
        target.out_at.get_or_insert(timing.now);
        target.still_out_at = Some(timing.began);
    }
    let open_until = target.in_at.max(stop);
    proof::close(&mut target.cover, look, target.in_at, open_until, timing.now);
}

#[cfg(test)]
mod tests {
    use offramp_model::stop_delay::StopDelay;

    use super::*;
    use crate::{
        cases::at,
        departure::fixture::{id, timing},
    };

    #[test]
    fn a_target_that_is_registered_again_is_open_again_unless_its_pod_has_gone() {
        for (progress, expected) in [(PodProgress::Stopping, None), (PodProgress::Gone, Some(at(11)))] {
            let mut target =
                PodTarget::new(id("api"), Target::default(), StopDelay::NONE, seconds(15), false);
            for (health, second) in [(Health::Healthy, 5), (Health::Draining, 11), (Health::Healthy, 20)] {
                sighted(
                    &mut target,
                    Some(health),
                    progress,
                    Some(at(10)),
                    HealthyTargets::default(),
                    timing(second),
                );
            }
            assert_eq!((target.out_at, target.is_out), (expected, expected.is_some()));
        }
    }
}
