//! What the ideal drainer decides, from the world as it is.

use std::collections::BTreeSet;

use crate::{
    kubernetes::{
        is_kept_out,
        paused::{Pod, State},
    },
    sim::{Target, World},
    storms::{App, Plot, Route, traffic::requests::SLOW},
};

/// A zone, or `None` for all of them.
type Zone = Option<&'static str>;

/// What to do about a pod of a leaving node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Wait,
    Go,
    /// Requests will be lost, but only its eviction can start its replacement.
    GoFirst,
    Surge(Zone),
    /// Offramp's surge, in which the scheduler picks the zone.
    Release,
}

pub(super) struct Sight<'a> {
    pub plot: &'a Plot,
    pub cluster: &'a State,
    pub world: &'a World,
    pub can_surge: bool,
    /// The instances that get a spot warning, for which Offramp starts no replacement first.
    pub reclaimed: Vec<&'a str>,
    pub leaving: BTreeSet<String>,
    /// The pods that are about to be evicted.
    pub going: BTreeSet<usize>,
    pub booting: Vec<&'static str>,
}

impl Sight<'_> {
    pub(super) fn verdict(&self, index: usize) -> Verdict {
        let pod = &self.cluster.pods()[index];
        let app = self.plot.apps.iter().find(|app| app.name == pod.app).expect("its app");
        if !pod.ready {
            Verdict::Go
        } else if app.route.is_tied() {
            self.verdict_on_tied(app, pod)
        } else if !self.serves(app, index) {
            Verdict::Go
        } else {
            let others = Vec::from_iter(self.serving(app).filter(|other| other.uid != pod.uid));
            self.verdict_on_last(app, &pod.instance, &others).unwrap_or(Verdict::Go)
        }
    }

    fn verdict_on_tied(&self, app: &App, pod: &Pod) -> Verdict {
        if self.is_registered(app, &pod.instance) {
            if !self.is_healthy(app, &pod.instance) || self.is_out(&pod.instance) {
                return Verdict::Wait;
            }
            let others = Vec::from_iter(self.serving(app).filter(|other| other.instance != pod.instance));
            return self.verdict_on_last(app, &pod.instance, &others).unwrap_or(Verdict::Wait);
        }
        let stops_answering = self.cluster.now() + f64::from(pod.stop_delay());
        let last_request = self.last_request(app, &pod.instance);
        // While nothing serves in its place, each second of waiting costs more than the slow requests do.
        let zone = self.zone_of_pods(app, &pod.instance);
        if !self.serving(app).any(|other| self.is_in(zone, &other.instance))
            && stops_answering >= last_request
        {
            return Verdict::GoFirst;
        }
        if stops_answering >= last_request && stops_answering + f64::from(pod.stops_in) >= last_request + SLOW
        {
            Verdict::Go
        } else {
            Verdict::Wait
        }
    }

    /// For a pod that serves. `None` if it is not the last that its load balancer or its zone can count on.
    fn verdict_on_last(&self, app: &App, instance: &str, others: &[&Pod]) -> Option<Verdict> {
        let zone = self.zone_of_pods(app, instance);
        if others.iter().any(|other| self.is_in(zone, &other.instance)) {
            None
        } else if self.is_pod_starting(app, zone) {
            Some(Verdict::Wait)
        } else if self.can_surge {
            Some(Verdict::Surge(zone))
        } else if !others.is_empty() {
            // Its zone will be empty whenever it goes.
            None
        } else if self.is_pod_coming(app)
            || self.pods_of(app).any(|(_, pod)| pod.released && pod.is_live() && pod.instance == instance)
        {
            Some(Verdict::Wait)
        } else if self.plot.asks_for_surges && !self.reclaimed.contains(&instance) {
            Some(Verdict::Release)
        } else {
            Some(Verdict::GoFirst)
        }
    }

    /// Whether the node is a last target, and something is to be gained by keeping it.
    pub(super) fn must_stay(&self, instance: &str) -> bool {
        let keeps = |app: &App| match app.route {
            Route::Ip => false,
            Route::Cluster => self.is_last_forwarder(app, instance),
            Route::Local | Route::HostPort => {
                let answers = |pod: &Pod| pod.instance == instance && pod.answers(self.cluster.now());
                let others = Vec::from_iter(self.serving(app).filter(|other| other.instance != instance));
                self.pods_of(app).any(|(_, pod)| answers(pod))
                    && self.verdict_on_last(app, instance, &others).is_some()
            }
        };
        !self.is_out(instance)
            && self.plot.apps.iter().any(|app| self.is_healthy(app, instance) && keeps(app))
    }

    /// Whether no other node forwards for its zone, and one soon will.
    fn is_last_forwarder(&self, app: &App, instance: &str) -> bool {
        let zone = (!app.crosses_zones).then(|| self.world.zone_of(instance));
        let mut is_one_coming = self.booting.iter().any(|booting| zone.is_none_or(|zone| zone == *booting));
        for other in self.world.instances.keys() {
            if other == instance || !self.is_in(zone, other) || self.is_out(other) {
                continue;
            }
            if self.is_healthy(app, other) {
                return false;
            }
            is_one_coming |= !self.leaving.contains(other);
        }
        is_one_coming
    }

    /// Whether the instance can end with no harm.
    pub(super) fn is_done(&self, instance: &str) -> bool {
        let has_pods = self.cluster.pods().iter().any(|pod| pod.instance == instance && pod.ended.is_none());
        !has_pods && self.is_quiet(instance)
    }

    /// Whether its own targets have answered their last request.
    pub(super) fn is_quiet(&self, instance: &str) -> bool {
        self.plot.apps.iter().all(|app| self.cluster.now() >= self.last_request(app, instance) + SLOW)
    }

    /// From its deregistration until a node is quiet.
    pub(super) fn time_to_leave(&self) -> f64 {
        let by_instance = self.plot.apps.iter().filter(|app| app.route != Route::Ip);
        by_instance.map(|app| self.lag(app)).fold(0.0, f64::max) + SLOW
    }

    /// The load balancers and addresses of its pods that have been told to stop, and are still registered.
    pub(super) fn stopping_targets(&self, instance: &str) -> Vec<(&'static str, String)> {
        let mut targets = Vec::new();
        for app in self.plot.apps.iter().filter(|app| app.route == Route::Ip) {
            for (_, pod) in self.pods_of(app) {
                let is_stopping = pod.instance == instance && pod.stop.is_some() && pod.ended.is_none();
                if is_stopping && self.is_registered(app, &pod.address) {
                    targets.push((app.name, pod.address.clone()));
                }
            }
        }
        targets
    }

    /// Whether the pod gets requests, and will go on getting them if nothing is done.
    fn serves(&self, app: &App, index: usize) -> bool {
        let pod = &self.cluster.pods()[index];
        let is_reached = match app.route {
            Route::Local | Route::HostPort => {
                self.is_healthy(app, &pod.instance) && !self.is_out(&pod.instance)
            }
            Route::Ip => self.is_healthy(app, &pod.address),
            Route::Cluster => true,
        };
        pod.is_live() && pod.ready && !self.going.contains(&index) && is_reached
    }

    fn serving(&self, app: &App) -> impl Iterator<Item = &Pod> {
        self.pods_of(app).filter(move |(index, _)| self.serves(app, *index)).map(|(_, pod)| pod)
    }

    /// Whether a pod that does not serve yet is on a node that stays.
    fn is_pod_starting(&self, app: &App, zone: Zone) -> bool {
        self.pods_of(app).any(|(index, pod)| {
            let is_placed = self.is_in(zone, &pod.instance) && !self.leaving.contains(&pod.instance);
            pod.is_live() && is_placed && !self.is_out(&pod.instance) && !self.serves(app, index)
        })
    }

    /// Whether any replica is missing or does not serve. Either way, a pod will come to serve in its place.
    fn is_pod_coming(&self, app: &App) -> bool {
        self.serving(app).count() < app.on.len()
    }

    fn pods_of(&self, app: &App) -> impl Iterator<Item = (usize, &Pod)> {
        let name = app.name;
        self.cluster.pods().iter().enumerate().filter(move |(_, pod)| pod.app == name)
    }

    /// When the target gets, or got, its last request.
    fn last_request(&self, app: &App, id: &str) -> f64 {
        match self.target(app, id).map(|target| target.deregistered) {
            None => f64::NEG_INFINITY,
            Some(None) => f64::INFINITY,
            Some(Some(at)) => self.world.seconds(at) + self.lag(app),
        }
    }

    fn lag(&self, app: &App) -> f64 {
        self.world.balancers[app.name].lag(self.world.nlb_lag).as_secs_f64()
    }

    fn target(&self, app: &App, id: &str) -> Option<&Target> {
        self.world.balancers[app.name].target(id)
    }

    pub(super) fn is_registered(&self, app: &App, id: &str) -> bool {
        self.target(app, id).is_some_and(|target| target.deregistered.is_none())
    }

    fn is_healthy(&self, app: &App, id: &str) -> bool {
        self.target(app, id).is_some_and(|target| target.is_healthy(self.world.now))
    }

    /// Whether a controller has taken the node out, or is about to.
    fn is_out(&self, instance: &str) -> bool {
        self.world.instances[instance].state != "running" || is_kept_out(self.cluster.node(instance))
    }

    /// Where the pods are that can stand in for one on this instance. Under `Cluster`, any zone's can.
    fn zone_of_pods(&self, app: &App, instance: &str) -> Zone {
        let has_zones = !app.crosses_zones && app.route != Route::Cluster;
        has_zones.then(|| self.world.zone_of(instance))
    }

    fn is_in(&self, zone: Zone, instance: &str) -> bool {
        zone.is_none_or(|zone| zone == self.world.zone_of(instance))
    }
}
