//! `plan`.

use jiff::Timestamp;
use offramp_cli_rules::forecast;
use offramp_drain::{
    by_hand,
    fleet::{Fleet, Pool},
    plans,
};
use offramp_engine::fleet::Pace;
use offramp_model::{
    drain::{Plan, PlannedBalancer, PodTarget, Stage, Target},
    ids::InstanceId,
};
use offramp_shared::Error;
use serde_json::{Value, json};

use super::pace::{Forecast, warn_of_exodus};
use crate::{
    args::Nodes,
    output::{BAD, HEADING, NOTE, labelled, line, one_or_all, styled, table},
    session::Session,
};

pub(crate) async fn run(session: &Session, nodes: &Nodes, pace: Pace, strict: bool) -> Result<bool, Error> {
    let pool = session.pool(nodes).await?;
    let (fleet, previews) = (fleet(session, &pool, pace).await?, read(session, pool.present()).await?);
    let turns = fleet.as_ref().map(|fleet| Forecast::new(session, fleet, &previews));
    let settings = &session.offramp.settings;
    let forecast = |it: &Plan| forecast::forecast(it, settings.gate_mode(), settings);
    let entry = |it: &Plan| {
        let mut entry = json!(it);

        entry["pod_targets"] = it.pod_targets.iter().map(pod_target_entry).collect();
        entry["gate"] = json!(forecast(it));
        turns.iter().for_each(|turns| entry["turn"] = turns.of(&it.instance));
        entry
    };
    let value = one_or_all(nodes.is_one(), previews.iter().map(entry));
    let whole = session.out.result(&value, &failures(&previews), || {
        show_all(&previews, forecast);
        turns.iter().for_each(Forecast::show);
    });
    warn_of_exodus(session, pool.present(), pace, Timestamp::MAX).await;
    session.out.pause();
    session.note_if_no_cluster();
    let is_sound = |plan: &Plan| {
        plan.estimated_seconds <= plan.deadline_seconds
            && plan.pods.iter().all(|pod| pod.blocking_budgets.is_empty())
            && (plan.risks.is_empty() || !strict)
    };
    Ok(whole && previews.iter().all(is_sound) && turns.iter().all(Forecast::drains_all))
}

/// `None` if the nodes go at no pace.
pub(crate) async fn fleet(session: &Session, pool: &Pool, pace: Pace) -> Result<Option<Fleet>, Error> {
    if !pace.is_set() {
        return Ok(None);
    }
    if session.offramp.store().is_err() {
        session.out.warn("what earlier drains have done is not counted: pass --stack");
    }
    session.out.progress("reading earlier drains and healthy targets");
    Fleet::read(&session.offramp, pool, pace).await.map(Some)
}

/// In the order of the instances.
pub(crate) async fn read(
    Session { offramp, out, .. }: &Session,
    instances: &[InstanceId],
) -> Result<Vec<Plan>, Error> {
    let mut notices = Vec::new();
    for instance in instances {
        notices.push(by_hand::notice(offramp, instance).await?);
    }
    let progress = |(read, all)| out.progress(format!("read {read} of {all} load balancers"));
    let mut previews = plans::preview(offramp, &notices, progress).await?;
    previews.sort_by_cached_key(|it| instances.iter().position(|instance| *instance == it.instance));
    Ok(previews)
}

pub(crate) fn failures(previews: &[Plan]) -> Vec<String> {
    previews.iter().flat_map(|it| it.failures.clone()).collect()
}

/// `remark` gives a last line for a node.
pub(crate) fn show_all(previews: &[Plan], remark: impl Fn(&Plan) -> Option<String>) {
    for (index, preview) in previews.iter().enumerate() {
        if index > 0 {
            line("");
        }
        show(preview);
        remark(preview).into_iter().for_each(line);
    }
}

fn show(plan: &Plan) {
    let Plan { cautions, pod_targets, .. } = plan;
    let node = plan.node.as_ref().map(|node| format!(", the Node {node}")).unwrap_or_default();
    styled(HEADING, format!("{}{node}", plan.instance));
    line("");
    match (plan.balancers.is_empty(), pod_targets.is_empty()) {
        (true, true) => line("It was found in no load balancer."),
        (true, false) => line("The node itself is in no load balancer, but its pods are."),
        (false, _) => {
            table(["LOAD BALANCER", "TARGETS", "WAIT", "NOTE"], plan.balancers.iter().map(balancer_row))
        }
    }
    if !pod_targets.is_empty() {
        line("");
        table(["TARGET GROUP", "POD", "STOP DELAY", "NEEDS", "NOTE"], pod_targets.iter().map(pod_target_row));
    }
    if !plan.pods.is_empty() {
        line("");
        let rows = plan.pods.iter().map(|pod| {
            [
                pod.name.clone(),
                pod.action.into(),
                format!("{} s", pod.grace_seconds),
                pod.blocking_budgets.join(", "),
            ]
        });
        table(["POD", "ACTION", "GRACE", "BLOCKED BY"], rows);
    }
    line("");
    line(format!(
        "A drain would take about {} s; its deadline is {} s.",
        plan.estimated_seconds, plan.deadline_seconds
    ));
    if plan.estimated_seconds > plan.deadline_seconds {
        labelled(BAD, "problem:", "the deadline could come first");
    }
    if plan.pods.iter().any(|pod| !pod.blocking_budgets.is_empty()) {
        labelled(
            BAD,
            "problem:",
            "a PodDisruptionBudget that does not yield holds the drain until near its deadline",
        );
    }
    for risk in &plan.risks {
        labelled(BAD, "at risk:", risk);
    }
    for warning in plan.warnings.iter().chain(cautions).filter(|warning| !plan.risks.contains(warning)) {
        labelled(NOTE, "warning:", warning);
    }
}

fn balancer_row(balancer: &PlannedBalancer) -> [String; 4] {
    let target = |target: &Target| match (target.address, target.port) {
        (Some(address), Some(port)) => std::net::SocketAddr::new(address, port).to_string(),
        (_, Some(port)) => format!("port {port}"),
        (_, None) => "the instance".to_owned(),
    };
    let note = match balancer.stage {
        Stage::Registered if balancer.last_healthy => "last healthy target",
        Stage::Registered => "",
        _ => "already draining",
    };
    let targets = Vec::from_iter(balancer.targets.iter().map(target)).join(", ");
    [balancer.name.clone(), targets, format!("{} s", balancer.wait_seconds), note.to_owned()]
}

fn pod_target_row((pod, it): &(String, PodTarget)) -> [String; 5] {
    let delay = it.delay_seconds.map_or("unknown".to_owned(), |seconds| format!("{seconds} s"));
    let note = if it.is_short() { "too short" } else { "" };
    [it.balancer.name().into(), pod.clone(), delay, format!("{} s", it.needs_seconds), note.into()]
}

fn pod_target_entry((pod, it): &(String, PodTarget)) -> Value {
    json!({
        "pod": pod, "balancer": it.balancer.name(), "target": it.target,
        "delay_seconds": it.delay_seconds, "needs_seconds": it.needs_seconds,
    })
}
