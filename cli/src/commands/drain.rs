//! `plan`, `drain` and `restore`.

use offramp_core::{
    drain::{Outcome, Plan, PlannedBalancer, Report, Stage, Target},
    ids::InstanceId,
};
use offramp_shared::{
    Error, Offramp,
    drain::{manual, preview},
};

use super::status;
use crate::output::{BAD, HEADING, NOTE, Output, labelled, line, styled, table};

pub async fn plan(offramp: &Offramp, out: &Output, instance: &InstanceId) -> Result<bool, Error> {
    let notice = manual::notice(offramp, instance).await?;
    let progress = |(read, all)| out.progress(format!("read {read} of {all} load balancers"));
    let mut well = true;
    for plan in preview::plans(offramp, &[notice], progress).await? {
        well &= out.result(&plan, &plan.failures, || show(&plan));
        well &= plan.estimated_seconds <= plan.deadline_seconds;
        well &= plan.pods.iter().all(|pod| pod.blocking_budgets.is_empty());
    }
    Ok(well)
}

fn show(plan: &Plan) {
    let node = plan.node.as_ref().map(|node| format!(", the Node {node}")).unwrap_or_default();
    styled(HEADING, format!("{}{node}", plan.instance));
    line("");
    if plan.balancers.is_empty() {
        line("It was found in no load balancer.");
    } else {
        table(["LOAD BALANCER", "TARGETS", "WAIT", "NOTE"], plan.balancers.iter().map(balancer_row));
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
        labelled(BAD, "problem:", "it could be forced");
    }
    if plan.pods.iter().any(|pod| !pod.blocking_budgets.is_empty()) {
        labelled(BAD, "problem:", "a budget that does not yield holds the drain until near its deadline");
    }
    plan.warnings.iter().for_each(|warning| labelled(NOTE, "warning:", warning));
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

pub async fn drain(offramp: &Offramp, out: &Output, instance: &InstanceId) -> Result<bool, Error> {
    out.progress("checking our rights");
    let record = manual::drain(offramp, instance, |board, reports| {
        let now = offramp.clock.now();
        for report in reports {
            if let Report::Step { step, .. } = report {
                out.milestone(format!("{} {step}", now.strftime("%T")));
            }
        }
        board.blockers(now).first().into_iter().for_each(|blocker| out.progress(blocker));
    })
    .await?;
    out.result(&status::Summary::of(&record), &[], || {
        status::conclusion(&record);
        line(format!("To undo it: offramp restore {instance}"));
    });
    Ok(record.outcome == Some(Outcome::Clean))
}

pub async fn restore(offramp: &Offramp, out: &Output, instance: &InstanceId) -> Result<bool, Error> {
    out.progress("restoring");
    let restored = manual::restore(offramp, instance).await?;
    Ok(out.result(&restored, &restored.failures, || {
        restored.node.iter().for_each(|node| line(format!("Undid our marks on the Node {node}.")));
        restored
            .balancers
            .iter()
            .for_each(|balancer| line(format!("Registered {instance} with {balancer}.")));
        if restored.node.is_none() && restored.balancers.is_empty() {
            line("Nothing was changed.");
        }
    }))
}
