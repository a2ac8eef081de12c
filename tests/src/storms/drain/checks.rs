//! What must hold after any storm. Each check has a name, which a failure prints.

use jiff::Timestamp;
use offramp_model::{
    drain::{Outcome, Reason, Record, Step, Warning},
    verdict::{Gap, Risk},
};

use super::{Scene, Way, Weather, scene::Subject, weather::Outage};
use crate::{
    kubernetes::paused::{How, Owner, Pod},
    sim::{Release, STACK},
};

/// A killed holder's lease, the minute until the next invocation, and its first calls.
const LATENESS: f64 = 90.0;
/// How much sooner than planned a step may come.
const TOLERANCE: f64 = 2.0;

type Check = Result<(), String>;

/// Gives what the storm came to.
pub(super) async fn judge(
    scene: &Scene,
    weather: Weather,
    last_fault: Timestamp,
) -> Result<Vec<String>, String> {
    let stack = &scene.stack;
    let mut seen = Vec::new();
    for leaver in &scene.leavers {
        let (instance, mut records) = (&leaver.instance, stack.records(&leaver.instance).await);
        ensure!("one-record", records.len() <= 1, "{leaver:?} has {} records", records.len());
        let release =
            stack.world().releases.iter().find(|it| it.instance == *instance && it.hook == STACK).cloned();
        let mut pods = scene.cluster.as_ref().map(|it| it.state().pods().to_vec()).unwrap_or_default();
        pods.retain(|pod| pod.instance == *instance);
        let departure = Departure { scene, weather, leaver, record: records.pop(), release, pods };
        departure.check(stack.seconds(last_fault)).map_err(|broken| format!("{broken}: {leaver:?}"))?;
        seen.extend(departure.tally());
    }
    let mut world = stack.world();
    ensure!("complaints", world.complaints.is_empty(), "{:?}", world.complaints);
    for instance in &scene.staying {
        let addresses = Vec::from_iter(world.primary_eni(instance).addresses.iter().map(ToString::to_string));
        let removed = |id: &String| world.balancers.values_mut().any(|it| it.removals(id) > 0);
        ensure!(
            "bystanders",
            !addresses.iter().chain([instance]).any(removed),
            "{instance} was deregistered"
        );
    }
    drop(world);
    let pods = scene.cluster.as_ref().map(|it| it.state().pods().to_vec()).unwrap_or_default();
    let stopped = pods.iter().find(|pod| scene.staying.contains(&pod.instance) && !pod.is_live());
    ensure!("bystanders", stopped.is_none(), "a pod of a Node that stays was stopped: {stopped:?}");
    Ok(seen)
}

/// All times are in the simulation's seconds.
struct Departure<'a> {
    scene: &'a Scene,
    weather: Weather,
    leaver: &'a Subject,
    /// A table that is down does not hold a hook, so a badly timed kill can cost the record or its end.
    record: Option<Record>,
    release: Option<Release>,
    pods: Vec<Pod>,
}

impl Departure<'_> {
    fn check(&self, last_fault: f64) -> Check {
        self.the_hook_is_completed_in_time(last_fault)?;
        self.an_outage_delays_nothing_that_matters()?;
        let Some(record) = &self.record else { return Ok(()) };
        self.no_pod_is_overridden_before_its_time(record)?;
        self.the_guard_holds(record)?;
        self.no_pod_is_evicted_in_traffic_without_cause(record)?;
        if record.outcome == Some(Outcome::Clean) {
            self.traffic_had_moved(record)?;
        }
        if matches!(record.reason, Some(Reason::Finished | Reason::TrafficAtRisk | Reason::Unproved)) {
            self.each_pod_that_stopped_in_traffic_is_owned_up_to(record)?;
            self.every_pod_had_its_time(record)?;
        }
        Ok(())
    }

    fn the_hook_is_completed_in_time(&self, last_fault: f64) -> Check {
        if self.leaver.hook_after.is_none() {
            return Ok(());
        }
        let Some(release) = &self.release else {
            return Err("[hook-completed] it was never released".into());
        };
        ensure!("hook-completed", release.completed, "its hook timed out");
        // A lost event is made up for by the next run of the schedule.
        let able = (self.seconds(release.at) - release.seconds).max(last_fault);
        let deadline = self.record.as_ref().map(|record| self.seconds(record.deadline));
        let latest = able + LATENESS + f64::from(self.scene.stage.plot.settings.max_drain);
        ensure!(
            "deadline-kept",
            deadline.is_none_or(|it| it <= latest),
            "its deadline slipped to {deadline:?}"
        );
        let due = deadline.map_or(latest, |deadline| deadline.max(able) + LATENESS);
        ensure!("hook-in-time", self.seconds(release.at) <= due, "it was completed late: {release:?}");
        Ok(())
    }

    /// With time to spare, it leaves its groups and its pods are told to stop, whatever the outcome is called.
    fn an_outage_delays_nothing_that_matters(&self) -> Check {
        let (Some(release), Way::Hook) = (&self.release, self.leaver.way) else { return Ok(()) };
        if self.weather == Weather::Faults {
            return Ok(());
        }
        let (longest_wait, max_drain) = (self.scene.longest_wait, self.scene.stage.plot.settings.max_drain);
        let left = release.still_serving.is_empty() || 2 * longest_wait > max_drain;
        ensure!("leaves-in-time", left, "it was still in {:?}", release.still_serving);
        // An override waits for its record.
        let unrecorded = matches!(self.weather, Weather::Outage(Outage::Table | Outage::Records));
        let budgets = self.scene.cluster.as_ref().map(|it| it.state().budgets.clone()).unwrap_or_default();
        let protected = |pod: &Pod| pod.webhook.is_some() || budgets.iter().any(|it| it.app == pod.app);
        let mut owed =
            self.originals().filter(|pod| pod.owner != Owner::DaemonSet && !(unrecorded && protected(pod)));
        let untold = owed.find(|pod| pod.stop.as_ref().is_none_or(|stop| stop.at > self.end()));
        ensure!("told-in-time", untold.is_none(), "{:?} was not told to stop", untold.map(describe));
        Ok(())
    }

    fn no_pod_is_overridden_before_its_time(&self, record: &Record) -> Check {
        let span = record.span().as_secs_f64();
        for pod in &self.pods {
            let Some(stop) = pod.stop.as_ref().filter(|stop| stop.how == How::Overridden) else { continue };
            ensure!(
                "by-hand-never-overrides",
                self.leaver.way != Way::ByHand,
                "{} was deleted",
                describe(pod)
            );
            let its_time =
                self.seconds(record.deadline) - (f64::from(pod.grace) + margin(span)).min(span / 2.0);
            let at = stop.at;
            ensure!(
                "override-not-early",
                at >= its_time - TOLERANCE,
                "{} was deleted at {at}, not {its_time}",
                describe(pod)
            );
            ensure!(
                "clean-overrides-nothing",
                record.outcome != Some(Outcome::Clean),
                "{} was deleted",
                describe(pod)
            );
        }
        Ok(())
    }

    /// A warning would keep such a drain within the promise of `clean`, but not within the rules.
    fn no_pod_is_evicted_in_traffic_without_cause(&self, record: &Record) -> Check {
        let span = record.span().as_secs_f64();
        if self.leaver.is_spot() || self.leaver.lonely.is_some() || record.reached(Step::Guarded) {
            return Ok(());
        }
        for pod in self.originals() {
            let Some(stop) =
                pod.stop.as_ref().filter(|stop| stop.how == How::Evicted && !stop.in_traffic.is_empty())
            else {
                continue;
            };
            let its_time =
                self.seconds(record.deadline) - (f64::from(pod.grace) + margin(span)).min(span / 2.0);
            ensure!(
                "evicted-with-cause",
                stop.at >= its_time - TOLERANCE
                    || stop.in_traffic.iter().any(|it| self.left_dark(it, record)),
                "{} was in traffic, and the record says {:?}",
                describe(pod),
                record.warnings
            );
        }
        Ok(())
    }

    /// Whether nothing was left to protect: no instance that stays is in that group, which the record says, or none
    /// is in the node's zone of one that does not cross zones.
    fn left_dark(&self, group: &str, record: &Record) -> bool {
        let mut world = self.scene.stack.world();
        let zone = world.zone_of(&self.leaver.instance);
        let neighbours = Vec::from_iter(self.scene.staying.iter().filter(|it| world.zone_of(it) == zone));
        let Some(balancer) = world.balancers.get_mut(group) else { return false };
        let is_named = |it: &Warning| matches!(it, Warning::Risk(Risk::LastTarget(id)) if id.name() == group);
        let is_zonal = !balancer.crosses_zones();
        let mut is_absent = |instance: &String| balancer.of(instance).next().is_none();
        (record.noted.iter().any(is_named) && self.scene.staying.iter().all(&mut is_absent))
            || (is_zonal && neighbours.into_iter().all(is_absent))
    }

    /// Whether we took the last target out ourselves, or had a controller do it by our label.
    fn the_guard_holds(&self, record: &Record) -> Check {
        let Some(lonely) = self.leaver.lonely.as_ref().filter(|_| !self.leaver.is_spot()) else {
            return Ok(());
        };
        let Some(removed) = self.scene.stage.removed_from(&self.leaver.instance, &lonely.group) else {
            return Ok(());
        };
        let (scene, span) = (self.scene, record.span().as_secs_f64());
        let began = scene.start + f64::from(self.leaver.at);
        let ends = [
            Some(began + f64::from(scene.stage.plot.settings.last_target_wait)),
            Some(self.seconds(record.deadline) - f64::from(scene.longest_wait) - margin(span)),
            lonely.relieved.map(|second| scene.start + f64::from(second)),
            self.leads_nowhere_from(&lonely.group),
            (self.weather == Weather::Faults).then(|| began + (span / 10.0).min(60.0)),
        ];
        let end = ends.into_iter().flatten().fold(f64::INFINITY, f64::min);
        ensure!("guard-holds", removed >= end - TOLERANCE, "its last target went at {removed}, not {end}");
        Ok(())
    }

    /// For the target of a `Local` Service: when the last pod behind it was told to stop, if all were.
    fn leads_nowhere_from(&self, group: &str) -> Option<f64> {
        let port = self.scene.stack.world().balancers.get(group)?.instance_port;
        let state = self.scene.cluster.as_ref()?.state();
        let service = state.services.iter().find(|service| service.local && service.node_port == port)?;
        let mut behind = self.originals().filter(|pod| pod.app == service.app);
        behind.try_fold(0.0, |latest: f64, pod| Some(latest.max(pod.stop.as_ref()?.at)))
    }

    /// A spot drain labels at once, and cannot know of a target that a controller removes before its first read.
    fn knowable<'a>(&self, groups: impl IntoIterator<Item = &'a String>, record: &Record) -> Vec<&'a String> {
        let is_knowable =
            |group: &&String| !self.leaver.is_spot() || record.balancers.keys().any(|id| id.name() == *group);
        groups.into_iter().filter(is_knowable).collect()
    }

    fn traffic_had_moved(&self, record: &Record) -> Check {
        let serving = self.still_serving(record);
        let serving = self.knowable(&serving, record);
        ensure!("clean-has-left", serving.is_empty(), "it was called clean while in {serving:?}");
        Ok(())
    }

    /// No warning excuses `clean`.
    fn each_pod_that_stopped_in_traffic_is_owned_up_to(&self, record: &Record) -> Check {
        for pod in &self.pods {
            let mut groups = self.knowable(pod.stop.iter().flat_map(|stop| &stop.in_traffic), record);
            groups.retain(|group| !self.had_the_short_wait(pod, group));
            let is_clean = record.outcome == Some(Outcome::Clean);
            ensure!(
                "clean-traffic-moved",
                groups.is_empty() || !is_clean,
                "{} was stopped while behind {groups:?}",
                describe(pod)
            );
            let names_it = |warning: &Warning| match warning {
                Warning::Risk(Risk::StoppedEarly { pod: name, .. } | Risk::ShortDelay { pod: name, .. })
                | Warning::Gap(Gap::StopUnseen { pod: name, .. } | Gap::Unwatched { pod: name }) => {
                    is_named(pod, name)
                }
                Warning::Gap(Gap::LeftUnseen(id)) => groups.iter().any(|group| *group == id.name()),
                // A record cannot name a pod that went, with its target, before anything was stored.
                Warning::Gap(Gap::PodsUnlisted) => !record.pods.values().any(|it| is_named(pod, &it.name)),
                _ => false,
            };
            ensure!(
                "risk-is-named",
                groups.is_empty() || record.noted.iter().any(names_it),
                "{} was stopped while behind {groups:?}",
                describe(pod)
            );
        }
        Ok(())
    }

    fn had_the_short_wait(&self, pod: &Pod, group: &str) -> bool {
        let stage = &self.scene.stage;
        pod.stop.as_ref().is_some_and(|stop| stage.had_the_short_wait(&self.leaver.instance, group, stop))
    }

    fn every_pod_had_its_time(&self, record: &Record) -> Check {
        for pod in self.originals() {
            let asked = pod.stop.as_ref().filter(|stop| stop.at <= self.end());
            // A warning excuses a pod that was not asked. Only a dead kubelet excuses one that was cut short.
            ensure!(
                "clean-pods-asked",
                asked.is_some() || is_left_alone(pod, record),
                "{} was not asked to stop",
                describe(pod)
            );
            let done = asked.is_none_or(|stop| {
                let needed = pod.grace.min(pod.stops_in);
                stop.grace >= needed && stop.at + f64::from(needed) <= self.end() + 0.01
            });
            ensure!(
                "clean-pods-had-time",
                done || !self.leaver.has_kubelet,
                "{} was cut short at {}",
                describe(pod),
                self.end()
            );
        }
        Ok(())
    }

    fn tally(&self) -> Vec<String> {
        let record = self.record.as_ref();
        let outcome = record
            .map_or("unrecorded".into(), |it| it.outcome.map_or("unfinished".into(), |it| it.to_string()));
        let reason = record.and_then(|record| record.reason);
        let stopped = |how| self.pods.iter().any(|pod| pod.stop.as_ref().is_some_and(|stop| stop.how == how));
        let traits = [
            ("by hand", self.leaver.way == Way::ByHand),
            ("spot", self.leaver.is_spot()),
            ("at risk", reason == Some(Reason::TrafficAtRisk)),
            ("unproved", reason == Some(Reason::Unproved)),
            ("guarded", record.is_some_and(|it| it.reached(Step::Guarded))),
            ("in an outage", matches!(self.weather, Weather::Outage(_))),
            ("with an eviction", stopped(How::Evicted)),
            ("with an override", stopped(How::Overridden)),
            ("with a pod that came back", self.pods.iter().any(|pod| pod.is_copy)),
        ];
        traits
            .into_iter()
            .filter(|(_, holds)| *holds)
            .map(|(what, _)| what.to_owned())
            .chain([outcome])
            .collect()
    }

    fn seconds(&self, at: Timestamp) -> f64 {
        self.scene.stack.seconds(at)
    }

    /// The pods that were there before the drain. Those that came back are asked once, and not awaited.
    fn originals(&self) -> impl Iterator<Item = &Pod> {
        self.pods.iter().filter(|pod| !pod.is_copy)
    }

    fn ended(&self) -> Timestamp {
        let completed = || self.record.as_ref()?.at(Step::Completed);
        self.release
            .as_ref()
            .map(|it| it.at)
            .or_else(completed)
            .unwrap_or_else(|| self.scene.stack.world().now)
    }

    fn end(&self) -> f64 {
        self.seconds(self.ended())
    }

    /// The groups that could reach the instance or its DaemonSet pods when the drain ended.
    fn still_serving(&self, record: &Record) -> Vec<String> {
        let at = self.ended();
        let mut world = self.scene.stack.world();
        let own = [self.leaver.instance.clone(), world.instance(&self.leaver.instance).address.clone()];
        let of_pods = self.pods.iter().filter(|pod| !is_left_alone(pod, record)).map(|pod| &pod.address);
        let ids = Vec::from_iter(own.iter().filter(|_| self.release.is_none()).chain(of_pods));
        let serving =
            world.balancers.values().filter(|it| ids.iter().any(|id| it.serves(id, None, world.nlb_lag, at)));
        let at_release = self.release.iter().flat_map(|release| release.still_serving.clone());
        serving.map(|it| it.name.clone()).chain(at_release).collect()
    }
}

/// What drain leaves after its last planned wait.
fn margin(span: f64) -> f64 {
    (span / 10.0).min(30.0)
}

fn is_named(pod: &Pod, name: &str) -> bool {
    name.split_once('/') == Some((pod.namespace, &pod.name))
}

/// Whether the record says that the pod was not ours to stop, or to wait for.
fn is_left_alone(pod: &Pod, record: &Record) -> bool {
    record.noted.iter().any(|warning| match warning {
        Warning::NotAwaited { pod: name, .. }
        | Warning::NotRetired { pod: name }
        | Warning::CameBack { pod: name } => is_named(pod, name),
        _ => false,
    })
}

fn describe(pod: &Pod) -> String {
    let Pod { name, owner, grace, webhook, stop, .. } = pod;
    format!(
        "{name} ({owner:?}, {grace} s of grace, webhook {:?}, {stop:?})",
        webhook.as_ref().map(|it| it.code)
    )
}
