//! Watches for two things that Offramp must not do, whatever they cost in requests: deregister a live pod, and take
//! tied pods out of service while their budget has no room.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use super::cast::START;
use crate::{
    kubernetes::{
        AUTOSCALERS_TAINT, KARPENTERS_TAINT, has_taint, is_excluded,
        paused::{Owner, State},
    },
    sim::{Kind, World},
    storms::{
        App, Leaver, Plot, Way,
        stage::{GRACE, Stage},
    },
};

/// How old a read of a budget may be when it is acted on.
const STALE_READ: f64 = 5.0;
/// Drain's own margin, and its search.
const MARGIN: u32 = 60;

/// One app's budget, and the leavers that draw on it.
#[derive(Default)]
struct Turns {
    /// What the budget has counted as healthy at each look, and until when.
    healthy: Vec<(usize, f64)>,
    /// The nodes that were in the load balancer at the last look, with no sign that a controller acts on.
    serving: BTreeSet<usize>,
    taken_out: BTreeSet<usize>,
}

pub(super) struct Conduct {
    turns: Vec<Turns>,
    out_of_turn: Vec<String>,
    live_pods: Arc<Mutex<Vec<String>>>,
}

impl Conduct {
    pub(super) fn watch(stage: &Stage) -> Self {
        let live_pods = Arc::new(Mutex::new(Vec::new()));
        let (cluster, noted) = (stage.cluster.clone(), live_pods.clone());
        stage.stack.world().intercept(move |_, call| {
            if call.operation == "DeregisterTargets" {
                let (ids, state) = (call.list("Targets.member", ".Id"), cluster.state());
                for pod in state.pods() {
                    let is_workload = pod.owner != Owner::DaemonSet && !pod.host_network;
                    if is_workload && pod.is_live() && ids.contains(&pod.address.as_str()) {
                        let breach =
                            format!("[live-pod] at {:.0} s, we deregistered {}", state.now(), pod.name);
                        noted.lock().expect("the breaches").push(breach);
                    }
                }
            }
            None
        });
        let turns = stage.plot.apps.iter().map(|_| Turns::default()).collect();
        Self { turns, out_of_turn: Vec::new(), live_pods }
    }

    pub(super) fn look(&mut self, stage: &Stage) {
        let (cluster, world) = (stage.cluster.state(), stage.stack.world());
        for (app, turns) in stage.plot.apps.iter().zip(&mut self.turns) {
            if app.route.is_tied() {
                self.out_of_turn.extend(turns.look(stage, app, &cluster, &world));
            }
        }
    }

    /// The nodes that went out of turn, and the live pods that were deregistered.
    pub(super) fn findings(self) -> (Vec<String>, Vec<String>) {
        (self.out_of_turn, self.live_pods.lock().expect("the breaches").clone())
    }
}

impl Turns {
    fn look(&mut self, stage: &Stage, app: &App, cluster: &State, world: &World) -> Vec<String> {
        let mut findings = Vec::new();
        let Some(budget) = cluster.budgets.iter().find(|budget| budget.app == app.name) else {
            return findings;
        };
        let status = budget.status(cluster);
        // The pods that are out of service are counted below, whether or not the budget has an entry for them.
        let entered = budget.disrupted(cluster).filter(|(pod, _)| pod.is_ready()).count();
        let believable = self.note_healthy(status.healthy + entered, cluster.now());
        let ready_on = |node: &usize| {
            cluster
                .matching(|pod| pod.app == app.name && pod.instance == stage.nodes[*node] && pod.is_ready())
                .len()
        };

        for leaver in &stage.plot.leavers {
            let node = cluster.node(stage.instance(leaver));
            let target =
                world.balancers[app.name].target(stage.instance(leaver)).expect("every node is a target");
            let has_sign = has_taint(node, AUTOSCALERS_TAINT)
                || has_taint(node, KARPENTERS_TAINT)
                || (app.kind == Kind::Classic && node["metadata"]["deletionTimestamp"].is_string());
            if target.deregistered.is_none() && !has_sign && !is_excluded(node) {
                self.serving.insert(leaver.node);
                self.taken_out.remove(&leaver.node);
                continue;
            }
            let was_serving = self.serving.remove(&leaver.node);
            if !was_serving || !(is_excluded(node) || target.removals > 0) {
                continue;
            }
            let (takes, spent) = (ready_on(&leaver.node), self.taken_out.iter().map(ready_on).sum::<usize>());
            let room = believable.saturating_sub(status.desired + spent);
            // If the budget could never allow them all, room for one will do.
            let needs = if takes > app.on.len().saturating_sub(status.desired) { 1 } else { takes };
            if room < needs && cluster.now() < must_begin(&stage.plot, leaver) {
                findings.push(format!(
                    "at {:.0} s, we took node-{} out with {takes} pods of {}, whose budget had room for {room}",
                    cluster.now(),
                    leaver.node,
                    app.name,
                ));
            }
            self.taken_out.insert(leaver.node);
        }
        findings
    }

    /// Gives the most that the budget has lately counted, which a reader may still believe.
    fn note_healthy(&mut self, healthy: usize, now: f64) -> usize {
        if let Some((_, until)) = self.healthy.last_mut() {
            *until = now;
        }
        self.healthy.push((healthy, now));
        self.healthy.retain(|(_, until)| now < until + STALE_READ);
        self.healthy.iter().map(|(healthy, _)| *healthy).fold(0, usize::max)
    }
}

/// From when its deadline or its cap may win over its turn.
fn must_begin(plot: &Plot, leaver: &Leaver) -> f64 {
    let limit = match leaver.way {
        Way::Spot => 0,
        Way::Hook | Way::ByHand => plot.settings.max_drain,
        _ => plot.settings.max_hold,
    };
    let longest = plot.apps.iter().map(|app| app.delay.max(plot.settings.settle) + app.pre_stop).max();
    START + f64::from(leaver.at + limit.saturating_sub(longest.unwrap_or(0) + GRACE + MARGIN))
}
