//! Looks at departures without acting on them: observe mode, and `offramp plan`.

use futures::StreamExt;
use jiff::{SignedDuration, Timestamp};
use offramp_engine::board::Board;
use offramp_model::{
    drain::{Notice, Plan},
    observed::Observed,
};
use offramp_shared::{Error, Offramp, clock::sleep, cluster::ClusterError, error::note};
use serde_json::json;
use tracing::info;

use crate::runner::{Runner, Running};

/// How often to see whether the rate limiter allows more reads.
const PACE: SignedDuration = SignedDuration::from_millis(200);

/// One for each instance, in the order of their ids. They share the guard, as they would if drained together.
/// `progress` is told how many load balancers have been read, of how many.
pub async fn preview(
    offramp: &Offramp,
    notices: &[Notice],
    mut progress: impl FnMut((usize, usize)),
) -> Result<Vec<Plan>, Error> {
    let (runner, clock) = (Runner::new(offramp, "")?, &offramp.clock);
    let mut board = Board::new(offramp.settings.clone());
    for notice in notices {
        board.suppose(notice.clone(), clock.now());
    }
    let mut running = Running::new();
    while let Some(actions) = board.survey(offramp.elb.budgets(), clock.now()) {
        runner.start(actions, clock.now(), &mut running);
        progress(board.progress());
        tokio::select! {
            biased;
            Some(Some((observation, began))) = running.next() => board.observe(observation, began, clock.now()),
            () = sleep(PACE) => {}
        }
    }
    let mut plans = board.plans(clock.now());
    if let Some(cluster) = &offramp.cluster
        && plans.iter().any(|plan| plan.node.is_none())
        && let Err(gone @ ClusterError::Gone(_)) = cluster.reach().await
    {
        // To a drain this means "no Kubernetes steps". Someone who reads a plan may have mistyped the name.
        for plan in &mut plans {
            plan.failures.push(gone.to_string());
        }
    }
    Ok(plans)
}

/// Logs and stores what a drain would do for each notice. Their hooks are complete by then, so it races the instances.
pub(super) async fn observe(
    offramp: &Offramp,
    notices: Vec<Notice>,
    closing: Timestamp,
) -> Result<(), Error> {
    let runner = Runner::new(offramp, "")?;
    for notice in &notices {
        // A drain may have been under way when the mode changed.
        if let Some(action) = notice.action() {
            offramp.scaling.complete(&notice.instance, action).await?;
        }
        runner.discard(notice).await?;
    }
    let mut unstored = Vec::new();
    let late = || Error::Refused("ran out of time before every load balancer was read".into());
    for plan in offramp.clock.before(closing, preview(offramp, &notices, drop)).await.ok_or_else(late)?? {
        if let Some(observed) = Observed::new(&plan, &notices) {
            note(&mut unstored, offramp.store()?.observations().save(&observed).await);
        }
        let Plan { instance, node, balancers, pods, estimated_seconds, warnings, failures, .. } = plan;
        if let Some(node) = node {
            info!(%instance, node, "would cordon, label and taint");
        }
        for balancer in balancers {
            info!(%instance, balancer = balancer.id, targets = %json!(balancer.targets), wait_seconds = balancer.wait_seconds, last_healthy = balancer.last_healthy, "would deregister");
        }
        for pod in pods.iter().filter(|pod| pod.action != "stay") {
            info!(%instance, pod = pod.name, blocking_budgets = pod.blocking_budgets.join(" "), "would {}", pod.action);
        }
        info!(%instance, estimated_seconds, warnings = warnings.join("; "), failures = failures.join("; "), "observed");
    }
    Error::if_any(unstored)
}
