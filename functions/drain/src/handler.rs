//! The drain function: store the departure, then work on all of them if nobody else is.

use futures::FutureExt;
use jiff::Timestamp;
use offramp_engine::{
    action::Finished,
    rules::intake::{self, SpotOwner},
};
use offramp_model::{
    deployment::RunFailure,
    drain::{Cause, Notice},
    ids::InstanceId,
    settings::Mode,
};
use offramp_shared::{
    Error, Offramp,
    cluster::{Workloads, unless_gone},
    deadline::within,
    doctor,
    error::note,
    events::{self, BadPayload, Event},
    hooks,
    lambda::closing_time,
    telemetry,
};
use serde::Serialize;
use serde_json::{Value, json};
use tracing::info;

use crate::{
    lease,
    upkeep::{self, store_settings},
};

#[derive(Debug, Default, Serialize)]
struct Response {
    #[serde(skip_serializing_if = "Option::is_none")]
    ignored: Option<&'static str>,
    adopted: Vec<InstanceId>,
    /// The departures that this invocation saw to their end, whoever stored them.
    finished: Vec<Finished>,
}

pub async fn handle(offramp: &Offramp, payload: Value, deadline: Timestamp) -> Result<Value, Error> {
    let now = offramp.clock.now();
    let work = async || {
        Ok(json!(Response { finished: lease::work(offramp, deadline).await?, ..Response::default() }))
    };
    if events::is_from_the_table(&payload) {
        // The gate has stored a hold. Only the table says what it is.
        return work().await;
    }
    let keeps_instance = events::keeps_instance(&payload);
    let notice = match Event::parse(payload)? {
        Event::Doctor => return doctor::handle(offramp, doctor::Job::Drain, deadline).await,
        Event::Scheduled => return Ok(json!(tick(offramp, deadline).await?)),
        Event::Terminating { instance, hook, action } if hook == offramp.settings.hook => {
            let mut notice = Notice::new(instance, now, Cause::Hook(action));
            notice.keeps_instance = keeps_instance;
            Ok(notice)
        }
        Event::Terminating { .. } => Err("the event is for another hook"),
        Event::Launching => Err("the event is for a launch"),
        Event::SpotWarning { instance, time } => spot_notice(offramp, instance, time, now).await?,
        Event::StateChange { .. } => {
            return Err(
                BadPayload::expected("a lifecycle action, a spot warning or a scheduled event").into()
            );
        }
    };
    let reason = match notice {
        Ok(notice) if store(offramp, &notice).await? => return work().await,
        other => other.err().unwrap_or("the lifecycle action has ended"),
    };
    info!(reason, "ignored an event");
    Ok(json!(Response { ignored: Some(reason), ..Response::default() }))
}

/// The notice, or why the warning is not for us.
async fn spot_notice(
    offramp: &Offramp,
    instance: InstanceId,
    sent: Option<Timestamp>,
    now: Timestamp,
) -> Result<Result<Notice, &'static str>, Error> {
    let Some(reclaim_at) = intake::reclaim_at(sent, now) else {
        return Ok(Err("the warning's two minutes are over"));
    };
    let member = offramp.scaling.member(&instance).await?;
    let hooked = match &member {
        Some(member) => offramp.scaling.has_our_hook(&member.group).await?,
        None => false,
    };
    let group = match intake::spot_owner(member, hooked) {
        SpotOwner::Hooked(group) => Some(group),
        SpotOwner::Left => return Ok(Err("the instance has already left")),
        _ if is_the_gates(offramp, &instance).await? => None,
        _ => return Ok(Err("the instance is in no group that has our hook")),
    };
    Ok(Ok(Notice::new(instance, now, Cause::Spot { group, reclaim_at })))
}

/// Whether the gate acts, and the instance is one of its Nodes.
async fn is_the_gates(offramp: &Offramp, instance: &InstanceId) -> Result<bool, Error> {
    let Some(cluster) = offramp.cluster.as_ref().filter(|_| offramp.settings.gate_mode() == Some(Mode::Act))
    else {
        return Ok(false);
    };
    Ok(unless_gone(Workloads(cluster).index().await)?.is_some_and(|nodes| nodes.name(instance).is_some()))
}

/// Says whether there is work to do for the notice.
async fn store(offramp: &Offramp, notice: &Notice) -> Result<bool, Error> {
    if let (Mode::Observe, Some(action)) = (offramp.settings.mode, notice.action())
        && !offramp.scaling.complete(&notice.instance, action).await?
    {
        return Ok(false);
    }
    offramp.store()?.notices().store(notice).await?;
    info!(instance = %notice.instance, group = notice.group(), mode = %offramp.settings.mode, "stored a notice");
    Ok(true)
}

/// The minute's invocation. Its parts run side by side, so that none can hold up a drain.
async fn tick(offramp: &Offramp, deadline: Timestamp) -> Result<Response, Error> {
    let clock = &offramp.clock;
    // The alarms on the last three need a value to recover on.
    telemetry::metrics(
        clock.now(),
        &[
            ("ScheduledRuns", 1.0),
            ("DrainsAtRisk", 0.0),
            ("DrainsForced", 0.0),
            ("DrainsPastHalfDeadline", 0.0),
            ("DrainsAtRisk", 0.0),
            ("ClusterUnreachable", 0.0),
        ],
    );
    let closing = closing_time(clock.now(), deadline);
    let adoption = async {
        let mut failures = Vec::new();
        let adopted = within(clock, closing, adopt(offramp, &mut failures)).await;
        (adopted, failures)
    }
    .shared();
    let adopt_and_work = async {
        let (adopted, _) = adoption.clone().await;
        let finished = if adopted.is_empty() { Ok(Vec::new()) } else { lease::work(offramp, deadline).await };
        (adopted, finished)
    };
    // It does not wait for the drains, which can take the whole invocation.
    let chores = within(clock, closing, async {
        let mut failures = Vec::new();
        let unreached = upkeep::run(offramp, &mut failures).await;
        failures.extend(adoption.clone().await.1);
        let for_doctor =
            unreached.into_iter().chain(failures.iter().map(|error| RunFailure::new(error, None)));
        let stored = store_settings(offramp, for_doctor.collect()).await;
        note(&mut failures, stored);
        failures
    });
    let (resumed, (adopted, finished), chore_failures) =
        tokio::join!(biased; lease::work(offramp, deadline), adopt_and_work, chores);

    let mut failures = Vec::new();
    let finished =
        [resumed, finished].into_iter().filter_map(|it| note(&mut failures, it)).flatten().collect();
    failures.extend(chore_failures);
    failures.dedup();
    Error::if_any(failures)?;
    Ok(Response { ignored: None, adopted, finished })
}

/// Events are best effort: stores a notice for each instance that waits in our hook without one.
async fn adopt(offramp: &Offramp, failures: &mut Vec<String>) -> Vec<InstanceId> {
    let (waiting, mut adopted) = (hooks::waiting(offramp, failures).await, Vec::new());
    if waiting.is_empty() {
        return adopted;
    }
    let Some(notices) =
        note(failures, async { Ok::<_, Error>(offramp.store()?.notices().all().await?) }.await)
    else {
        return adopted;
    };
    for (instance, action) in intake::unnoticed(waiting, &notices.items) {
        // Only a heartbeat shows that the hook is ours. In observe mode, completing it shows as much.
        let observes = offramp.settings.mode == Mode::Observe;
        if observes || note(failures, offramp.scaling.heartbeat(&instance, &action).await) == Some(true) {
            let notice = Notice::new(instance, offramp.clock.now(), Cause::Hook(action));
            if note(failures, store(offramp, &notice).await) == Some(true) {
                telemetry::count(notice.at, "DrainsAdopted");
                adopted.push(notice.instance);
            }
        }
    }
    adopted
}
