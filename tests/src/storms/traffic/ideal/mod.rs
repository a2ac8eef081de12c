//! The ideal drainer, which shows how little could have been lost.
//!
//! It reads the simulated world directly, acts in no time, and meets no fault. It knows which pods really serve and
//! how long each load balancer really lags, but not which nodes will leave later. It is a good drainer and no proof
//! of the optimum: it follows the few rules in `rules.rs`.

mod rules;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard},
};

use offramp_model::marks::EXCLUDE_LABEL;
use serde_json::json;

use self::rules::{Sight, Verdict};
use crate::{
    gate::{Question, reviewed_client},
    kubernetes::{KARPENTERS_TAINT, has_taint, paused::State},
    sim::World,
    storms::{Plot, Route, Way, stage::Stage},
};

/// How often it looks while nothing changes.
const GAP: f64 = 1.0;
/// An eviction that it has allowed takes effect within this.
const ADMISSION: f64 = 0.2;
/// Enough connection draining for the slow requests.
const SOME_DRAINING: u32 = 10;

/// What it may do beyond what Offramp can. With none, it has a hook, the gate's hold if the plot has a gate, the
/// cordon, the label, deregistration, eviction and, if the plot asks for it, Offramp's surge, each within Offramp's deadlines.
#[derive(Debug, Clone, Copy, Default)]
pub struct Powers {
    /// It starts a last pod's replacement first, in the zone that needs it.
    pub surge: bool,
    /// Every pod has the stop delay that it needs, and every load balancer drains its connections.
    pub stop_delays: bool,
    /// Nobody taints, evicts or reclaims a node before it has drained it, however long that takes.
    pub others_wait: bool,
}

impl Powers {
    pub const ALL: Self = Self { surge: true, stop_delays: true, others_wait: true };

    /// The plot as these powers leave it.
    pub(super) fn prepare(self, plot: &Plot) -> Plot {
        let mut prepared = plot.clone();
        if self.stop_delays {
            prepared = prepared.with_stop_delays();
            for app in &mut prepared.apps {
                app.delay = app.delay.max(SOME_DRAINING);
            }
        }
        prepared
    }
}

/// What it may do about a pod whose eviction is refused.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Refused {
    DeleteInTheEnd,
    Leave,
}

#[derive(Default)]
struct Memory {
    /// The instances that it knows to be leaving.
    leaving: BTreeSet<String>,
    /// Those that it has held, each with its cap.
    caps: BTreeMap<String, f64>,
    /// When it last let another tool evict each pod.
    allowed: BTreeMap<usize, f64>,
    /// The zone of each node that has been launched, and is not Ready yet.
    booting: Vec<&'static str>,
}

pub(super) struct Ideal {
    stage: Arc<Stage>,
    pub powers: Powers,
    memory: Mutex<Memory>,
}

impl Ideal {
    pub(super) fn new(stage: &Arc<Stage>, powers: Powers) -> Arc<Self> {
        Arc::new(Self { stage: stage.clone(), powers, memory: Mutex::default() })
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock().expect("no panic while it was held")
    }

    pub(super) fn note_launch(&self, zone: &'static str) {
        self.memory().booting.push(zone);
    }

    pub(super) fn note_join(&self, zone: &'static str) {
        let booting = &mut self.memory().booting;
        let index = booting.iter().position(|booting| *booting == zone).expect("it was launched");
        booting.remove(index);
    }

    /// Drains the node itself. Says whether the instance could end with no harm within `limit` seconds.
    pub(super) async fn drain(&self, instance: &str, limit: f64, refused: Refused) -> bool {
        let deadline = self.stage.cluster.state().now() + limit;
        self.memory().leaving.insert(instance.into());
        self.stage.cluster.state().patch_node(instance, json!({"spec": {"unschedulable": true}}));
        loop {
            let now = {
                let (mut cluster, mut world) = (self.stage.cluster.state(), self.stage.stack.world());
                self.stop_pods(instance, deadline, refused, &mut cluster, &mut world);
                self.leave_balancers(instance, deadline, true, &mut cluster, &mut world);
                if self.sight(&cluster, &world).is_done(instance) {
                    return true;
                }
                cluster.now()
            };
            if now >= deadline {
                return false;
            }
            self.stage.cluster.next_change(Some(deadline.min(now + GAP))).await;
        }
    }

    /// A client for the tool that drains this node, whose requests it reviews as the gate would.
    pub(super) fn gate(self: &Arc<Self>, instance: &str, way: Way) -> kube::Client {
        let (ideal, instance) = (self.clone(), instance.to_owned());
        reviewed_client(&self.stage.stack, Arc::new(move |question| ideal.allows(&instance, way, question)))
    }

    fn allows(self: &Arc<Self>, instance: &str, way: Way, question: &Question) -> bool {
        let cap = self.begin_hold(instance, way);
        let (cluster, world) = (self.stage.cluster.state(), self.stage.stack.world());
        let sight = self.sight(&cluster, &world);
        if cluster.now() >= cap {
            return true;
        }
        let on_node = cluster.matching(|pod| pod.instance == instance && pod.is_live());
        match question {
            // Karpenter ends the instance as soon as its pods have gone.
            Question::Termination => {
                sight.is_quiet(instance) || on_node.iter().any(|pod| sight.verdict(*pod) == Verdict::GoFirst)
            }
            Question::Eviction(name) => {
                let Some(pod) = on_node.into_iter().find(|pod| cluster.pods()[*pod].name == *name) else {
                    return true;
                };
                let may_go = matches!(sight.verdict(pod), Verdict::Go | Verdict::GoFirst);
                if may_go {
                    self.memory().allowed.insert(pod, cluster.now());
                }
                may_go
            }
        }
    }

    /// Gives the hold's cap. Like the gate, it hears of a node only when it is first asked.
    fn begin_hold(self: &Arc<Self>, instance: &str, way: Way) -> f64 {
        let now = self.stage.cluster.state().now();
        let mut memory = self.memory();
        if let Some(cap) = memory.caps.get(instance) {
            return *cap;
        }
        let cap = now + f64::from(self.stage.plot.settings.cap(way));
        memory.caps.insert(instance.into(), cap);
        memory.leaving.insert(instance.into());
        tokio::spawn(self.clone().hold(instance.to_owned(), way, cap));
        cap
    }

    async fn hold(self: Arc<Self>, instance: String, way: Way, cap: f64) {
        loop {
            let now = {
                let (mut cluster, mut world) = (self.stage.cluster.state(), self.stage.stack.world());
                if cluster.now() >= cap || self.sight(&cluster, &world).is_done(&instance) {
                    return;
                }
                if way.is_karpenters() && cluster.node(&instance)["spec"]["unschedulable"] == json!(null) {
                    patch_if_there(&mut cluster, &instance, json!({"spec": {"unschedulable": true}}));
                }
                for index in cluster.matching(|pod| pod.instance == instance && pod.is_live()) {
                    if self.sight(&cluster, &world).verdict(index) == Verdict::Release {
                        cluster.release(index);
                    }
                }
                // A cordon or a taint may be taken back, so only a controller takes such a node out.
                self.leave_balancers(&instance, cap, way.is_karpenters(), &mut cluster, &mut world);
                let node = cluster.node(&instance);
                // Its taint has Karpenter launch the replacement.
                if way.is_karpenters() && is_labelled(node) && !has_taint(node, KARPENTERS_TAINT) {
                    let taint = json!({"key": KARPENTERS_TAINT, "effect": "NoSchedule"});
                    cluster.patch_node(&instance, json!({"spec": {"taints": [taint]}}));
                }
                cluster.now()
            };
            self.stage.cluster.next_change(Some(now + GAP)).await;
        }
    }

    fn sight<'a>(&'a self, cluster: &'a State, world: &'a World) -> Sight<'a> {
        let memory = self.memory();
        let just_allowed = memory.allowed.iter().filter(|(_, at)| cluster.now() < **at + ADMISSION);
        Sight {
            plot: &self.stage.plot,
            cluster,
            world,
            can_surge: self.powers.surge,
            reclaimed: self
                .stage
                .plot
                .leavers
                .iter()
                .filter(|leaver| leaver.way == Way::Spot)
                .map(|leaver| self.stage.instance(leaver))
                .collect(),
            leaving: memory.leaving.clone(),
            going: just_allowed.map(|(pod, _)| *pod).collect(),
            booting: memory.booting.clone(),
        }
    }

    fn stop_pods(
        &self,
        instance: &str,
        deadline: f64,
        refused: Refused,
        cluster: &mut State,
        world: &mut World,
    ) {
        for index in cluster.matching(|pod| pod.instance == instance && pod.is_live()) {
            let pod = &cluster.pods()[index];
            let is_last_call = cluster.now() + f64::from(pod.stop_delay() + pod.stops_in) + GAP >= deadline;
            let verdict = self.sight(cluster, world).verdict(index);
            if is_last_call || matches!(verdict, Verdict::Go | Verdict::GoFirst) {
                let is_evicted = cluster.evict(index, world);
                if !is_evicted && is_last_call && refused == Refused::DeleteInTheEnd {
                    cluster.delete(index, world);
                }
            } else if let Verdict::Surge(zone) = verdict {
                cluster.surge(index, zone, world);
            } else if verdict == Verdict::Release {
                cluster.release(index);
            }
        }
    }

    /// Takes out the node's pods that are stopping, and the node itself unless it must stay.
    fn leave_balancers(
        &self,
        instance: &str,
        deadline: f64,
        deregisters_node: bool,
        cluster: &mut State,
        world: &mut World,
    ) {
        let sight = self.sight(cluster, world);
        let is_last_call = cluster.now() + sight.time_to_leave() + GAP >= deadline;
        let leaves = is_last_call || !sight.must_stay(instance);
        let mut doomed = sight.stopping_targets(instance);
        if leaves && deregisters_node {
            let by_instance = self.stage.plot.apps.iter().filter(|app| app.route != Route::Ip);
            let holding = by_instance.filter(|app| sight.is_registered(app, instance));
            doomed.extend(holding.map(|app| (app.name, instance.to_owned())));
        }
        if leaves && !is_labelled(cluster.node(instance)) {
            patch_if_there(cluster, instance, json!({"metadata": {"labels": {EXCLUDE_LABEL: "true"}}}));
        }
        let now = world.now;
        for (balancer, target) in doomed {
            world.balancer(balancer).deregister(&target, now);
        }
    }
}

fn is_labelled(node: &serde_json::Value) -> bool {
    !node["metadata"]["labels"][EXCLUDE_LABEL].is_null()
}

fn patch_if_there(cluster: &mut State, instance: &str, patch: serde_json::Value) {
    if !cluster.node(instance).is_null() {
        cluster.patch_node(instance, patch);
    }
}
