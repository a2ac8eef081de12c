//! Checks new notices against the table and Auto Scaling.

use std::sync::Arc;

use futures::{
    FutureExt,
    future::{BoxFuture, Shared, join_all},
};
use jiff::{SignedDuration, Timestamp};
use offramp_engine::action::{Action, Checked, Failure, Proof};
use offramp_model::{
    drain::{HookAction, Notice},
    ids::InstanceId,
    scaling::Member,
};
use offramp_shared::{Offramp, aws::Fault, deadline::within};
use tokio::sync::Semaphore;
use tracing::warn;

use super::{logged, stored};

/// One read of Auto Scaling, for all the instances that are checked together. It is made only if one awaits it.
pub(super) type Members<'a> = Shared<BoxFuture<'a, Result<Arc<Vec<Member>>, Failure>>>;

pub(super) fn members<'a>(offramp: &'a Offramp, actions: &[Action]) -> Members<'a> {
    let mut hooked = Vec::new();
    for action in actions {
        if let Action::Check { instance, notices, .. } = action
            && notices.iter().any(|notice| notice.action().is_some())
        {
            hooked.push(instance.clone());
        }
    }
    async move { logged(offramp.scaling.members(&hooked).await).map(Arc::new) }.boxed().shared()
}

/// A spot warning waits neither for its turn among the `checks` nor long for its hook's heartbeat.
pub(super) async fn check(
    offramp: &Offramp,
    checks: &Semaphore,
    instance: &InstanceId,
    notices: Vec<Notice>,
    patience: SignedDuration,
    members: Members<'_>,
) -> Checked {
    let clock = &offramp.clock;
    let is_spot = notices.iter().any(|notice| notice.reclaim_at().is_some());
    let turn = if is_spot { None } else { checks.acquire().await.ok() };
    // The record first: if another holder has closed it, the heartbeats that follow find the action over.
    let latest = stored(offramp, |store| store.records().latest(instance));
    let previous = within(clock, clock.now() + patience, latest).await;
    drop(turn);

    let until = clock.now() + patience;
    let prove = async |notice: Notice| {
        let proof = match notice.action() {
            Some(action) => prove(offramp, instance, action, is_spot, until, members.clone()).await,
            None => Proof::NotNeeded,
        };
        (notice, proof)
    };
    Checked { previous, proofs: join_all(notices.into_iter().map(prove)).await }
}

async fn prove(
    offramp: &Offramp,
    instance: &InstanceId,
    action: &HookAction,
    is_spot: bool,
    until: Timestamp,
    members: Members<'_>,
) -> Proof {
    let clock = &offramp.clock;
    let heartbeat = async {
        let call = offramp.scaling.heartbeat(instance, action);
        if is_spot { within(clock, until, call).await } else { call.await }
    };
    match tokio::join!(biased; heartbeat, clock.before(until, members)) {
        (Ok(true), None) => Proof::Beats(Err("no answer".into())),
        (Ok(true), Some(members)) => Proof::Beats(members.map(|members| {
            members.iter().find(|member| member.instance == *instance).map(|member| member.state)
        })),
        (Ok(false), _) => Proof::Ended,
        (Err(error), _) => {
            warn!(%error, "a call failed");
            match error.fault {
                Fault::Other | Fault::Denied => Proof::Refused(error.to_string()),
                _ => Proof::Unanswered(error.to_string()),
            }
        }
    }
}
