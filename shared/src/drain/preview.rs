//! Looks at departures without acting on them: observe mode, and `offramp plan`.

use futures::{FutureExt, StreamExt};
use jiff::SignedDuration;
use offramp_core::drain::{Board, Notice, Plan};
use serde_json::json;
use tracing::info;

use super::{perform::Hands, worker::Running};
use crate::{
    Error, Offramp,
    clock::sleep,
    cluster::{ClusterError, unless_gone},
    error::note,
};

/// How often to see whether the rate limiter allows more reads.
const PACE: SignedDuration = SignedDuration::from_millis(200);

/// `progress` is told how many groups have been read, of how many.
pub async fn plans(
    offramp: &Offramp,
    notices: &[Notice],
    mut progress: impl FnMut((usize, usize)),
) -> Result<Vec<Plan>, Error> {
    let (hands, clock) = (Hands::new(offramp, "")?, &offramp.clock);
    let mut board = Board::new(offramp.settings.clone());
    let mut failures = Vec::new();
    for notice in notices {
        let terms = note(&mut failures, hands.terms(notice.group()).await).unwrap_or_default();
        board.suppose(notice.clone(), terms, clock.now());
    }
    if let Some(cluster) = &offramp.cluster
        && let Err(gone @ ClusterError::Gone(_)) = cluster.reach().await
    {
        // To a drain this means "no Kubernetes steps". Someone who reads a plan may have mistyped the name.
        failures.push(gone.to_string());
    }
    let mut running = Running::new();
    while let Some(actions) = board.survey(offramp.elb.budgets(), clock.now()) {
        running.extend(actions.into_iter().map(|action| hands.start(action, clock.now()).boxed()));
        progress(board.progress());
        tokio::select! {
            biased;
            Some(Some((observation, began))) = running.next() => board.observe(observation, began, clock.now()),
            () = sleep(PACE) => {}
        }
    }
    let budgets = match &offramp.cluster {
        Some(cluster) if board.pods().next().is_some() => {
            note(&mut failures, unless_gone(cluster.budgets().await)).flatten()
        }
        _ => None,
    };
    let budgets = budgets.unwrap_or_default();
    let mut plans = board.plans(|pod| budgets.blocking(pod));
    plans.iter_mut().for_each(|plan| plan.failures.extend(failures.iter().cloned()));
    Ok(plans)
}

/// Logs what a drain would do for each notice. Their hooks are complete by then, so it races the instances.
pub(super) async fn observe(offramp: &Offramp, notices: Vec<Notice>) -> Result<(), Error> {
    for notice in &notices {
        // A drain may have been under way when the mode changed.
        if let Some(action) = notice.action() {
            offramp.scaling.complete(&notice.instance, action).await?;
        }
        offramp.table()?.discard(notice).await?;
    }
    for Plan { instance, node, balancers, pods, estimated_seconds, warnings, failures, .. } in
        plans(offramp, &notices, drop).await?
    {
        if let Some(node) = node {
            info!(%instance, node, "would cordon, label and taint");
        }
        for it in balancers {
            info!(%instance, balancer = it.id, targets = %json!(it.targets), it.wait_seconds, it.last_healthy, "would deregister");
        }
        for it in pods.iter().filter(|pod| pod.action != "stay") {
            info!(%instance, pod = it.name, blocking_budgets = it.blocking_budgets.join(" "), "would {}", it.action);
        }
        info!(%instance, estimated_seconds, warnings = warnings.join("; "), failures = failures.join("; "), "observed");
    }
    Ok(())
}
