//! Did `plan` and `doctor` foretell the risks that the records found?

use std::collections::BTreeSet;

use offramp_drain::{by_hand, plans};
use offramp_model::{drain::Plan, protection::Protection, verdict::Risk};
use offramp_shared::doctor;

use super::{Departure, cast::START, requests::Requests};
use crate::{
    sleep,
    storms::{App, Plot, Route, seeded, stage::Stage},
};

/// A risk that the plot held from its start.
struct Knowable<'a> {
    node: usize,
    app: &'a App,
    risk: Risk,
    /// Doctor must fail one of these for the app.
    checks: &'static [&'static str],
}

/// Asks both in a world where no node has left, and gives each risk that could be known there and that one of them missed.
pub(super) fn unforetold(plot: &Plot, departures: &[Departure]) -> Vec<String> {
    let mut all = Vec::new();
    for departure in departures {
        for warning in departure.record["noted"].as_array().into_iter().flatten() {
            let risk = serde_json::from_value(warning.clone()).ok();
            all.extend(risk.and_then(|risk| knowable(risk, departure.node, plot)));
        }
    }
    if all.is_empty() {
        return Vec::new();
    }
    seeded(plot.seed, async {
        let stage = Stage::build(plot);
        stage.deploy_offramp();
        // This makes the load balancers' health checks.
        Requests::new(plot.health_checks).look(&stage.cluster.state(), &mut stage.stack.world());
        sleep(START).await;
        let offramp = stage.stack.offramp("operator");
        let protection = doctor::foresee(&offramp, &mut Vec::new()).await.expect("doctor reads the cluster");
        let mut missed = Vec::new();
        for node in BTreeSet::from_iter(all.iter().map(|knowable| knowable.node)) {
            let instance = stage.nodes[node].parse().expect("an id");
            let notice = by_hand::notice(&offramp, &instance).await.expect("the instance runs");
            let plan = plans::preview(&offramp, &[notice], drop).await.expect("a plan").remove(0);
            for knowable in all.iter().filter(|knowable| knowable.node == node) {
                missed.extend(knowable.missed_by(&plan, &protection));
            }
        }
        missed
    })
}

/// The others depend on timing, on what else leaves, or on a pod that came later.
fn knowable(risk: Risk, node: usize, plot: &Plot) -> Option<Knowable<'_>> {
    let named = |name: &str| plot.apps.iter().find(|app| name.rsplit('/').next() == Some(app.name));
    let is_first = |pod: &str| {
        let (app, index) = pod.rsplit_once('-').unwrap_or_default();
        named(app).zip(index.parse::<usize>().ok()).is_some_and(|(app, index)| index < app.on.len())
    };
    let serving = |app: &App| -> BTreeSet<usize> {
        if app.route == Route::Cluster { (0..plot.nodes).collect() } else { app.on.iter().copied().collect() }
    };
    let only_this_node = BTreeSet::from([node]);
    let (app, checks): (_, &[_]) = match &risk {
        Risk::ShortDelay { pod, balancer, .. } if is_first(pod) && pod.contains(balancer.name()) => {
            (named(balancer.name())?, &["no-prestop-delay"])
        }
        Risk::ForwardedShortDelay { pod, service, .. } if is_first(pod) => {
            (named(service)?, &["no-prestop-delay"])
        }
        Risk::NoDraining(balancer) => {
            (named(balancer.name()).filter(|app| serving(app).contains(&node))?, &["classic-draining-off"])
        }
        Risk::LastTarget(balancer) => {
            (named(balancer.name()).filter(|app| serving(app) == only_this_node)?, &["lone-replica"])
        }
        Risk::LastPod(service) => {
            (named(service).filter(|app| app.on.iter().all(|on| *on == node))?, &["lone-replica"])
        }
        Risk::LastInZone { balancer, .. } => {
            let app = named(balancer.name())?;
            let in_zone = serving(app).into_iter().filter(|other| other % plot.zones == node % plot.zones);
            if in_zone.collect::<BTreeSet<_>>() != only_this_node {
                return None;
            }
            (app, &["alone-in-zone", "lone-replica"])
        }
        _ => return None,
    };
    Some(Knowable { node, app, risk, checks })
}

impl Knowable<'_> {
    fn missed_by(&self, plan: &Plan, protection: &Protection) -> Option<String> {
        // A load balancer that is left with nothing has nothing in any zone.
        let whole = match &self.risk {
            Risk::LastInZone { balancer, .. } => Risk::LastTarget(balancer.clone()),
            other => other.clone(),
        };
        let row = protection.workloads.iter().filter(|row| row.workload.name == self.app.name);
        let mut remedies = row.flat_map(|row| &row.grounds).filter_map(|ground| ground.remedy.as_ref());
        // A plan is of our own drain, which evicts a node's last pods one at a time. Another tool does not.
        let caution = match &whole {
            Risk::LastTarget(balancer) => Some(format!("{balancer} has no healthy target that stays")),
            Risk::LastPod(service) => Some(format!("the Service {service} has no Ready pod that stays")),
            _ => None,
        };
        let is_cautioned =
            caution.is_some_and(|caution| plan.cautions.iter().any(|line| line.starts_with(&caution)));
        let who = if !is_cautioned
            && ![&self.risk, &whole].iter().any(|risk| plan.risks.contains(&risk.forecast()))
        {
            "plan"
        } else if !remedies.any(|(check, _)| self.checks.contains(check)) {
            "doctor"
        } else {
            return None;
        };
        Some(format!("{who} did not foretell, for node-{}, that {}", self.node, self.risk))
    }
}
