//! Sees the workloads' pods out of their `ip` target groups.
//!
//! A controller deregisters such a pod once it has been told to stop, and its stop delay covers the gap. So nothing
//! is changed while the pod lives. This checks the delay and paces the evictions, with a [`Backstop`] behind it.

mod backstop;
mod sighting;
mod unsearched;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{BalancerId, Health, PodEntry, PodProgress, PodTarget, Record, Step, Target, Warning},
    node::{Pod, PodKind, PodState},
    seconds,
    stop_delay::{StopDelay, StopDelays},
};

use self::{
    backstop::{Backstop, CONTROLLERS_TIME, Open},
    sighting::Sighting,
    unsearched::Unsearched,
};
use crate::{
    blocker::Blocker,
    departure::{Context, Journal, LOOK_AGAIN, Pods, Throttle, WatchedPod, steps::guard::FEW},
    inventory::{BalancerState, Query},
    rules::cover::HealthyTargets,
    wait::{Need, Progress, wait_on_any},
};

/// A pod that is asked to stop this soon after a view showed it unready has not served in between.
const AT_ONCE: SignedDuration = seconds(2);
/// A pod that is younger than this may have become Ready just now.
const YOUNG: SignedDuration = seconds(120);

#[derive(Debug, Default)]
pub(crate) struct IpTargets {
    /// The pods that have, or had, each address.
    owners: BTreeMap<IpAddr, (String, StopDelays)>,
    /// Those that may be registered after the search, each with when it was first seen Ready.
    unready: BTreeMap<String, Option<Timestamp>>,
    viewed: Timestamp,
    unsearched: Unsearched,
    open: BTreeMap<BalancerId, Vec<Open>>,
    /// Targets that a read showed out while their pod was last seen running. A later view tells whether it had
    /// stopped. If not, it is unready, or the target was that of the address's last owner.
    doubted: Vec<(String, Sighting)>,
    /// The target groups in which no target that stays is healthy, each with whether one is starting.
    uncovered: BTreeMap<BalancerId, Option<Timestamp>>,
    /// The stopping pods whose delay is unknown, until a view shows that they lasted long enough.
    unproved: BTreeSet<String>,
    /// Those in which a stopped pod was its zone's last healthy target, until we know whether they cross zones.
    zoned: BTreeSet<BalancerId>,
}

impl IpTargets {
    pub(crate) fn new(record: &Record) -> Self {
        let mut all = Self { unsearched: Unsearched::new(record), ..Self::default() };
        for (uid, it) in record.pods.iter().flat_map(|(uid, pod)| pod.targets.iter().map(move |it| (uid, it)))
        {
            let open = Open { uid: uid.clone(), target: it.target.clone(), read: None, was_healthy: true };
            if !it.is_out {
                all.owners
                    .extend(it.target.address.map(|address| (address, (uid.clone(), StopDelays::default()))));
                all.open.entry(it.balancer.clone()).or_default().push(open);
                all.uncovered.extend(it.is_uncovered.then(|| (it.balancer.clone(), None)));
            }
        }
        all
    }

    /// How far the pod that has the address, or last had it here, has come.
    pub(crate) fn owner(&self, address: IpAddr, record: &Record) -> Option<PodProgress> {
        let (uid, _) = self.owners.get(&address)?;
        Some(record.pods.get(uid).map_or(PodProgress::Gone, |it| it.progress))
    }

    /// The pods that have a target which is yet to be seen draining, or may yet get one. Each comes once for every such.
    pub(crate) fn watched<'a>(
        &'a self,
        record: &'a Record,
        cx: &Context<'_>,
    ) -> impl Iterator<Item = &'a str> + use<'a> {
        let unready =
            self.unready.keys().take(if cx.inventory.balancers.kinds().by_address { usize::MAX } else { 0 });
        let doubted = self.doubted.iter().map(|(uid, _)| uid);
        let uids = self.open.values().flatten().map(|it| &it.uid).chain(doubted).chain(unready);
        uids.filter_map(|uid| Some(&*record.pods.get(uid)?.name))
    }

    pub(crate) fn backstop<'a>(&'a self, record: &'a Record, cx: &'a Context<'a>) -> Backstop<'a> {
        Backstop::new(&self.open, record, cx)
    }

    pub(crate) fn zoned(&self) -> impl Iterator<Item = &BalancerId> {
        self.zoned.iter()
    }

    /// Says whether a pod has an address that the search must now cover. Call it before the record lists the pods.
    pub(crate) fn on_view(&mut self, pods: &Pods, record: &Record, viewed: Timestamp) -> bool {
        let viewed_before = std::mem::replace(&mut self.viewed, viewed);
        let (mut has_new, unready) = (false, std::mem::take(&mut self.unready));
        // Any other pod's target is the node's own, unless the pod was stopping before we knew of it.
        let is_unclaimed = |pod: &Pod| {
            pod.state == PodState::Terminating
                && !pod.addresses.iter().any(|it| record.addresses.contains(&(*it).into()))
        };
        let is_watched = |it: &&WatchedPod| {
            !it.came_back() && (it.pod().kind == PodKind::Workload || is_unclaimed(it.pod()))
        };
        for it in pods.all().iter().filter(is_watched) {
            let (pod, is_resumed) =
                (it.pod(), !pods.has_viewed() && record.pods.contains_key(&it.pod().id.uid));
            // It may have been evicted the moment that it became Ready.
            let is_live = pod.state == PodState::Live;
            let may_have_served = if is_live {
                it.pod().ready
            } else {
                it.asked().is_none_or(|at| at > viewed_before + AT_ONCE)
            };
            let (uid, before) = (&pod.id.uid, unready.get(&pod.id.uid).copied());
            let ready_since = it.pod().ready.then(|| before.flatten().unwrap_or(viewed));
            // Its controller needs a moment, and under a hold nobody looks again before it is evicted.
            let is_fresh = record.is_hold_only()
                && (before.is_some() || (!pods.has_viewed() && viewed < pod.created + YOUNG));
            let is_pending = is_live
                && !pod.host_network
                && ready_since.is_none_or(|at| is_fresh && viewed < at + CONTROLLERS_TIME);
            self.unready.extend(is_pending.then(|| (uid.clone(), ready_since)));
            let mut is_new = may_have_served && before.is_some_and(|since| since.is_none() || !is_pending);
            for address in
                pod.addresses.iter().filter(|_| !pod.host_network && pod.state != PodState::Finished)
            {
                let before = self.owners.insert(*address, (pod.id.uid.clone(), it.pod().stop_delays.clone()));
                is_new |= !is_resumed && before.is_none_or(|(uid, _)| uid != pod.id.uid);
            }
            has_new |= is_new;
            if it.has_run_to_its_end() {
                self.unsearched.remove(&pod.id.uid);
            } else if is_new && it.pod().ready {
                self.unsearched.insert(&pod.id.uid);
            }
        }
        has_new
    }

    pub(crate) fn unsearched(&mut self) -> &mut Unsearched {
        &mut self.unsearched
    }

    /// `seen` are the targets at its pods' addresses.
    pub(crate) fn on_read(
        &mut self,
        known: &BalancerState,
        seen: &[(Target, Health)],
        outlook: HealthyTargets,
        journal: &mut Journal,
        cx: &Context<'_>,
    ) {
        let id = known.id();
        let mut open = self.open.remove(id).unwrap_or_default();
        for (target, health) in seen {
            let Some((uid, delays)) = target.address.and_then(|address| self.owners.get(&address)) else {
                continue;
            };
            let Some(entry) = journal.record().pods.get(uid) else { continue };
            let is_new = match entry.progress {
                PodProgress::Running => true,
                // Its address may be another pod's by now.
                PodProgress::Gone if journal.record().reached(Step::Found) => false,
                _ => entry.target(id, target).is_none(),
            };
            if is_new && !open.iter().any(|it| it.target == *target) {
                let delay = match delays.on(target.port.unwrap_or_default()) {
                    StopDelay::Known(delay) => Some(whole(delay)),
                    StopDelay::Unknown => None,
                };
                let needs_seconds = whole(cx.settings.stop_delay(known.settles()));
                let it = PodTarget {
                    balancer: id.clone(),
                    target: target.clone(),
                    delay_seconds: delay,
                    needs_seconds,
                    is_out: false,
                    is_uncovered: self.uncovered.contains_key(id),
                };
                let new = Open { uid: uid.clone(), target: target.clone(), read: None, was_healthy: false };
                if entry.progress == PodProgress::Running && *health == Health::Draining {
                    let sighting = Sighting::new(&new, it, Some(*health), known, outlook);
                    self.doubted.push((new.uid, sighting));
                } else {
                    journal.list_target(uid, it);
                    open.push(new);
                }
            }
        }
        open.retain_mut(|it| {
            let health = seen.iter().find(|(target, _)| *target == it.target).map(|(_, health)| *health);
            let entry = &journal.record().pods[&it.uid];
            let Some(listed) = entry.target(id, &it.target).cloned() else { return false };
            let sighting = Sighting::new(it, listed, health, known, outlook);
            let is_in = sighting.is_in();
            (it.read, it.was_healthy) = (sighting.read(), sighting.has_served(entry));
            if is_in || entry.has_stopped() {
                self.judge(&it.uid, &sighting, journal, cx);
            } else {
                self.doubted.push((it.uid.clone(), sighting));
            }
            is_in
        });
        let starting = self.uncovered.remove(id).flatten().or(outlook.starting.then_some(cx.now));
        self.uncovered.extend((!open.is_empty() && !outlook.stays).then(|| (id.clone(), starting)));
        self.open.extend((!open.is_empty()).then(|| (id.clone(), open)));
    }

    fn judge(&mut self, uid: &str, sighting: &Sighting, journal: &mut Journal, cx: &Context<'_>) {
        let (entry, listed, balancers) =
            (&journal.record().pods[uid], sighting.listed(), &cx.inventory.balancers);
        let may_not_cross = || {
            balancers.all().len() <= FEW
                || balancers.get(&listed.balancer).is_some_and(|it| !it.crosses_zones())
        };
        if sighting.has_emptied_its_zone(entry) && may_not_cross() {
            self.zoned.insert(listed.balancer.clone());
        }
        sighting.warnings(entry).into_iter().for_each(|it| journal.warn(it));
        sighting.change().into_iter().for_each(|it| journal.list_target(uid, it));
    }

    /// Notes which pods have begun to stop. `viewed`: when the latest view was asked for.
    pub(crate) fn update(
        &mut self,
        pods: &Pods,
        viewed: Option<Timestamp>,
        journal: &mut Journal,
        cx: &Context<'_>,
    ) {
        self.settle_doubts(pods, viewed, journal, cx);
        self.open.retain(|id, _| {
            cx.inventory.balancers.get(id).is_some()
                || !cx.inventory.balancers.is_listed_since(journal.joined())
        });
        for (id, open) in &mut self.open {
            open.iter().for_each(|it| self.unproved.extend(note_stop(&it.uid, pods, journal, cx.now)));
            // The address is another pod's now, and so is the target.
            open.retain(|it| {
                let is_taken = it.is_taken_over(journal.record(), cx) == Some(true);
                let listed =
                    journal.record().pods[&it.uid].target(id, &it.target).filter(|_| is_taken).cloned();
                listed
                    .into_iter()
                    .for_each(|listed| journal.list_target(&it.uid, PodTarget { is_out: true, ..listed }));
                !is_taken
            });
        }
        self.unproved.retain(|uid| {
            let entry = &journal.record().pods[uid];
            let Some((due, it)) = proof_due(entry) else { return false };
            if entry.progress == PodProgress::Gone {
                let (pod, balancer, needs) = (entry.name.clone(), it.balancer.clone(), it.needs_seconds);
                journal.warn(Warning::ShortLife { pod, balancer, needs });
                return false;
            }
            viewed < Some(due)
        });
        self.zoned.retain(|id| {
            let Some(known) = cx.inventory.balancers.get(id) else { return false };
            let is_unknown = known.crossing().fresh().is_none() && known.crossing().failure().is_none();
            if let Some(zone) =
                cx.inventory.zone(journal.instance()).filter(|_| !is_unknown && !known.crosses_zones())
            {
                journal.warn(Warning::LastInZone { balancer: id.clone(), zone: zone.to_owned() });
            }
            is_unknown
        });
    }

    /// Done once every pod that has stopped has been seen out.
    pub(crate) fn progress(&self, record: &Record, cx: &Context<'_>) -> Progress {
        let mut why = self.backstop(record, cx).blockers();
        why.extend(self.zoned.iter().map(|id| Blocker::Unread { balancer: id.clone(), failure: None }));
        why.extend(
            self.unproved
                .iter()
                .map(|uid| Blocker::Pod { pod: record.pods[uid].name.clone(), failure: None }),
        );
        wait_on_any(why)
    }

    fn settle_doubts(
        &mut self,
        pods: &Pods,
        viewed: Option<Timestamp>,
        journal: &mut Journal,
        cx: &Context<'_>,
    ) {
        for (uid, sighting) in std::mem::take(&mut self.doubted) {
            let (entry, it) = (&journal.record().pods[&uid], sighting.listed());
            let listed = entry.target(&it.balancer, &it.target);
            let is_back = self
                .open
                .get(&it.balancer)
                .is_some_and(|all| all.iter().any(|open| open.target == it.target));
            if is_back || listed.is_some_and(|it| it.is_out) {
                continue;
            }
            if !entry.has_stopped() && viewed < sighting.read() {
                self.doubted.push((uid, sighting));
            } else if entry.has_stopped() || listed.is_some() {
                journal.list_target(&uid, it.clone());
                self.unproved.extend(note_stop(&uid, pods, journal, cx.now));
                self.judge(&uid, &sighting, journal, cx);
            }
        }
    }

    /// Tells the other departures which target groups have just lost a pod.
    pub(crate) fn tell(&self, pods: &Pods, record: &Record, pace: &mut Throttle, now: Timestamp) {
        for (uid, entry) in record.pods.iter().filter(|(_, it)| !it.targets.is_empty()) {
            let is_asking = || pods.all().iter().any(|it| it.is_being_asked() && it.pod().id.uid == *uid);
            match entry.stopped_at {
                Some(at) => entry.targets.iter().for_each(|it| pace.note_stop(&it.balancer, at)),
                None if is_asking() => {
                    entry.targets.iter().for_each(|it| pace.note_request(&it.balancer, now))
                }
                None => {}
            }
        }
        self.uncovered.iter().for_each(|(id, starting)| _ = starting.map(|at| pace.note_stop(id, at)));
    }

    /// The target groups that the pod's eviction bears on, each with whether no healthy target stays in it.
    pub(crate) fn groups<'a>(&'a self, uid: &str, record: &'a Record) -> Vec<(&'a BalancerId, bool)> {
        let targets = record.pods.get(uid).into_iter().flat_map(|it| &it.targets).filter(|it| !it.is_out);
        targets.map(|it| (&it.balancer, self.uncovered.contains_key(&it.balancer))).collect()
    }

    /// The target groups in which a read could let the next pod go.
    pub(crate) fn paced_reads<'a>(&'a self, cx: &'a Context<'a>) -> impl Iterator<Item = &'a BalancerId> {
        let is_old = |it: &BalancerState| it.read().is_older_than(LOOK_AGAIN, cx.now);
        self.uncovered.keys().filter(move |id| cx.inventory.balancers.get(id).is_some_and(is_old))
    }

    pub(crate) fn needs(&self, record: &Record, cx: &Context<'_>) -> Vec<Need> {
        let backstop = self.backstop(record, cx);
        let proofs = self.unproved.iter().filter_map(|uid| Some(proof_due(&record.pods[uid])?.0));
        let view = proofs.filter(|at| *at <= cx.now).max().max(backstop.view_needed());
        let mut needs = Vec::from_iter(view.map(Need::View));
        needs.extend(
            backstop.in_doubt().map(|address| Need::Lookup(Query::Holders([address].into()), cx.now)),
        );
        needs
    }

    /// The target groups whose pods are evicted one at a time.
    pub(crate) fn paced(&self) -> impl Iterator<Item = &BalancerId> {
        self.uncovered.keys()
    }
}

/// Notes when the pod began to stop, if that is news. Gives it back if it then has a delay to prove.
fn note_stop(uid: &str, pods: &Pods, journal: &mut Journal, now: Timestamp) -> Option<String> {
    let entry = journal.record().pods.get(uid).filter(|it| it.stopped_at.is_none())?;
    let pod = pods.all().iter().find(|it| it.pod().id.uid == uid);
    // A deletion timestamp has whole seconds, and is the end of the grace.
    let told = pod.and_then(|it| Some(it.pod().due? - it.pod().grace() + seconds(1)));
    let seen = entry.has_stopped().then(|| told.or(journal.unwatched_since()).unwrap_or(now).min(now));
    let is_unknown = entry.targets.iter().any(|it| it.delay_seconds.is_none());
    journal.note_stop(uid, pod.and_then(WatchedPod::asked).or(seen)?);
    is_unknown.then(|| uid.to_owned())
}

/// From when a view that still shows the pod proves that its unknown delay was long enough. A view takes a moment.
fn proof_due(entry: &PodEntry) -> Option<(Timestamp, &PodTarget)> {
    let it =
        entry.targets.iter().filter(|it| it.delay_seconds.is_none()).max_by_key(|it| it.needs_seconds)?;
    Some((entry.stopped_at? + it.delay() - seconds(2), it))
}

fn whole(time: SignedDuration) -> u32 {
    time.as_secs().try_into().unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests {
    use offramp_model::node::{Node, Pod};

    use super::*;
    use crate::{
        cases::{at, hook},
        departure::fixture::{Scene, id, pod, timing},
    };

    #[test]
    fn a_target_is_ours_to_deregister_only_by_a_late_read_and_a_later_view_of_its_stopping_pod() {
        let (mut scene, mut targets) = (Scene::new(&["api"]), IpTargets::default());
        let mut leaver = scene.leaver(hook("a", 0));
        let mut api =
            Pod { stop_delays: StopDelays::uniform(StopDelay::of_sleep(15), seconds(30)), ..pod("api") };
        let seen =
            [(Target { address: api.addresses.first().copied(), ..Target::default() }, Health::Healthy)];
        for (state, read, viewed, removals) in [
            (PodState::Live, 10, 10, 0),
            (PodState::Terminating, 20, 20, 0),
            (PodState::Terminating, 24, 24, 0),
            (PodState::Terminating, 25, 24, 0),
            (PodState::Terminating, 25, 25, 1),
        ] {
            api.state = state;
            scene.view(&mut leaver, Node::default(), vec![api.clone()], viewed);
            targets.on_view(&leaver.pods, leaver.journal.record(), at(viewed));
            scene.inventory.balancers.on_read(&id("api"), Ok(Vec::new()), timing(read));
            let cx = scene.at(read);
            targets.on_read(
                cx.inventory.balancers.get(&id("api")).unwrap(),
                &seen,
                HealthyTargets::default(),
                &mut leaver.journal,
                &cx,
            );
            targets.update(&leaver.pods, Some(at(viewed)), &mut leaver.journal, &cx);
            assert_eq!(
                targets.backstop(leaver.journal.record(), &cx).removals(Some(at(viewed))).count(),
                removals,
                "at {read}"
            );
        }
    }
}
