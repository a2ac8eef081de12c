//! Watches for two things that Offramp must never do, whatever they cost in requests.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::{Arc, Mutex},
};

use super::{
    plot::{App, Leaver, Way},
    requests::STEP,
    stage::{GRACE, MAX_DRAIN, START, Stage},
};
use crate::{
    kubernetes::{
        AUTOSCALERS_TAINT, KARPENTERS_TAINT, has_taint, is_excluded,
        paused::{Owner, Pod},
    },
    sim::Kind,
    template::TEMPLATE,
};

/// How old a read of a budget may be when it is acted on.
const STALE_READ: f64 = 5.0;
/// Drain's own margin, and its search.
const MARGIN: u32 = 60;

#[derive(Default)]
struct Turns {
    /// The most that a budget has lately counted as healthy is what a reader may believe.
    healthy: VecDeque<usize>,
    /// The nodes that were in the load balancer a step ago, with no sign that a controller acts on.
    serving: BTreeSet<usize>,
    taken_out: BTreeSet<usize>,
}

pub(super) struct Conduct {
    turns: Vec<Turns>,
    breaches: Arc<Mutex<Vec<String>>>,
}

impl Conduct {
    pub(super) fn watch(stage: &Stage) -> Self {
        let breaches = Arc::new(Mutex::new(Vec::new()));
        let (cluster, noted) = (stage.cluster.clone(), breaches.clone());
        stage.stack.world().intercept(move |_, call| {
            if call.operation == "DeregisterTargets" {
                let (ids, state) = (call.list("Targets.member", ".Id"), cluster.state());
                let is_workload =
                    |pod: &&Pod| pod.is_live() && pod.owner != Owner::DaemonSet && !pod.host_network;
                let hit =
                    state.pods().iter().filter(is_workload).filter(|pod| ids.contains(&pod.address.as_str()));
                let told = hit
                    .map(|pod| format!("[live-pod] at {:.0} s, we deregistered {}", state.now(), pod.name));
                noted.lock().expect("the breaches").extend(told);
            }
            None
        });
        Self { turns: stage.plot.apps.iter().map(|_| Turns::default()).collect(), breaches }
    }

    pub(super) fn step(&mut self, stage: &Stage) {
        for (app, turns) in stage.plot.apps.iter().zip(&mut self.turns).filter(|(app, _)| app.route.is_tied())
        {
            self.breaches.lock().expect("the breaches").extend(turns.step(stage, app));
        }
    }

    pub(super) fn breaches(&self) -> Vec<String> {
        self.breaches.lock().expect("the breaches").clone()
    }
}

impl Turns {
    fn step(&mut self, stage: &Stage, app: &App) -> Option<String> {
        let (cluster, mut world) = (stage.cluster.state(), stage.stack.world());
        let budget = cluster.budgets.iter().find(|it| it.app == app.name)?.status(&cluster);
        self.healthy.push_front(budget.healthy);
        self.healthy.truncate((STALE_READ / STEP) as usize);
        let ready_on = |node: &usize| {
            cluster
                .matching(|pod| pod.app == app.name && pod.instance == stage.nodes[*node] && pod.is_ready())
                .len()
        };

        let mut breach = None;
        for leaver in &stage.plot.leavers {
            let (instance, group) = (&stage.nodes[leaver.node], world.balancer(app.name));
            let node = cluster.node(instance);
            let is_ours = is_excluded(node) || group.removals(instance) > 0;
            let is_registered = group.of(instance).any(|it| it.deregistered.is_none());
            let has_sign = [AUTOSCALERS_TAINT, KARPENTERS_TAINT].iter().any(|key| has_taint(node, key))
                || (app.kind == Kind::Classic && node["metadata"]["deletionTimestamp"].is_string());
            let was_serving = self.serving.remove(&leaver.node);
            if is_registered && !has_sign && !is_excluded(node) {
                self.serving.insert(leaver.node);
                self.taken_out.remove(&leaver.node);
            } else if was_serving && is_ours {
                let (its, spent) =
                    (ready_on(&leaver.node), self.taken_out.iter().map(ready_on).sum::<usize>());
                let room = self.healthy.iter().max()?.saturating_sub(budget.desired + spent);
                let needs = if its > app.on.len().saturating_sub(budget.desired) { 1 } else { its };
                if room < needs && cluster.now() < must_begin(stage, leaver) {
                    breach = Some(format!(
                        "[turns] at {:.0} s, we took node {} out with {its} pods of {}, whose budget had room for {room}",
                        cluster.now(),
                        leaver.node,
                        app.name,
                    ));
                }
                self.taken_out.insert(leaver.node);
            }
        }
        breach
    }
}

/// From when its deadline or its cap may win over its turn.
fn must_begin(stage: &Stage, leaver: &Leaver) -> f64 {
    let limit = match leaver.way {
        Way::Spot => 0,
        Way::Hook | Way::ByHand => MAX_DRAIN,
        _ => TEMPLATE["Parameters"]["GateMaxHoldSeconds"]["Default"]
            .as_str()
            .and_then(|it| it.parse().ok())
            .expect("a default"),
    };
    let longest =
        stage.plot.apps.iter().map(|it| it.delay.max(stage.plot.settle) + it.pre_stop).max().unwrap_or(0);
    START + f64::from(leaver.at + limit.saturating_sub(longest + GRACE + MARGIN))
}
