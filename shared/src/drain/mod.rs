//! The drain function: store the departure, then work on all of them if nobody else is.

mod lease;
pub mod manual;
mod nodes;
mod perform;
pub mod preview;
mod upkeep;
mod worker;

use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    drain::{Cause, Finished, HookAction, Notice},
    ids::InstanceId,
    scaling::{Lifecycle, Member},
    seconds,
    settings::Mode,
};
use serde::Serialize;
use serde_json::{Value, json};
use tracing::info;

use crate::{
    Error, Offramp, doctor,
    error::note,
    events::{BadPayload, Event},
    hooks,
    lambda::closing_time,
    telemetry,
};

/// From a spot warning to the reclaim.
const SPOT_NOTICE: SignedDuration = seconds(120);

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
    let notice = match Event::parse(payload)? {
        Event::Doctor => return Ok(json!(doctor::examine(offramp, closing_time(now, deadline)).await?)),
        Event::Scheduled => return Ok(json!(tick(offramp, deadline).await?)),
        Event::Terminating { instance, hook, action } if hook == offramp.settings.hook => {
            Ok(Notice { instance, at: now, cause: Cause::Hook(action) })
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
    let response = match notice {
        Ok(notice) if store(offramp, &notice).await? => {
            Response { finished: lease::work(offramp, deadline).await?, ..Response::default() }
        }
        other => {
            let reason = other.err().unwrap_or("the lifecycle action has ended");
            info!(reason, "ignored an event");
            Response { ignored: Some(reason), ..Response::default() }
        }
    };
    Ok(json!(response))
}

/// The notice, or why the warning is not for us.
async fn spot_notice(
    offramp: &Offramp,
    instance: InstanceId,
    sent: Option<Timestamp>,
    now: Timestamp,
) -> Result<Result<Notice, &'static str>, Error> {
    let reclaim_at = sent.unwrap_or(now).min(now) + SPOT_NOTICE;
    if reclaim_at <= now {
        return Ok(Err("the warning's two minutes are over"));
    }
    Ok(match offramp.scaling.member(&instance).await? {
        Some(Member { state: Lifecycle::Released, .. }) => Err("the instance has already left"),
        Some(Member { group, .. }) if offramp.scaling.has_our_hook(&group).await? => {
            Ok(Notice { instance, at: now, cause: Cause::Spot { group, reclaim_at } })
        }
        _ => Err("the instance is in no group that has our hook"),
    })
}

/// Says whether there is work to do for the notice.
async fn store(offramp: &Offramp, notice: &Notice) -> Result<bool, Error> {
    if let (Mode::Observe, Some(action)) = (offramp.settings.mode, notice.action())
        && !offramp.scaling.complete(&notice.instance, action).await?
    {
        return Ok(false);
    }
    offramp.table()?.store_notice(notice).await?;
    info!(instance = %notice.instance, group = notice.group(), mode = %offramp.settings.mode, "stored a notice");
    Ok(true)
}

/// The minute's invocation. Its parts run side by side, so that none can hold up a drain.
async fn tick(offramp: &Offramp, deadline: Timestamp) -> Result<Response, Error> {
    let clock = &offramp.clock;
    telemetry::count(clock.now(), "ScheduledRuns");
    let closing = closing_time(clock.now(), deadline);
    let (mut failures, mut upkeep_failures) = (Vec::new(), Vec::new());
    let adopt_and_work = async {
        let adopted = clock.before(closing, adopt(offramp, &mut failures)).await.unwrap_or_default();
        let finished = if adopted.is_empty() { Ok(Vec::new()) } else { lease::work(offramp, deadline).await };
        (adopted, finished)
    };
    let upkeep = clock.before(closing, upkeep::run(offramp, &mut upkeep_failures));
    let (resumed, (adopted, finished), _) =
        tokio::join!(biased; lease::work(offramp, deadline), adopt_and_work, upkeep);

    let finished =
        [resumed, finished].into_iter().filter_map(|it| note(&mut failures, it)).flatten().collect();
    failures.extend(upkeep_failures);
    Error::if_any(failures)?;
    Ok(Response { ignored: None, adopted, finished })
}

/// Events are best effort: stores a notice for each instance that waits in our hook without one.
async fn adopt(offramp: &Offramp, failures: &mut Vec<String>) -> Vec<InstanceId> {
    let waiting = hooks::waiting(offramp, failures).await;
    let mut adopted = Vec::new();
    if waiting.is_empty() {
        return adopted;
    }
    let Some(notices) = note(failures, async { Ok::<_, Error>(offramp.table()?.notices().await?) }.await)
    else {
        return adopted;
    };
    for Member { instance, group, .. } in waiting {
        let known = notices.iter().any(|notice| notice.instance == instance && notice.action().is_some());
        let action = HookAction { group, token: None };
        // In observe mode, completing the hook shows as much as a heartbeat would.
        let observes = offramp.settings.mode == Mode::Observe;
        if known
            || !(observes
                || note(failures, offramp.scaling.heartbeat(&instance, &action).await) == Some(true))
        {
            continue;
        }
        let notice = Notice { instance, at: offramp.clock.now(), cause: Cause::Hook(action) };
        if note(failures, store(offramp, &notice).await) == Some(true) {
            telemetry::count(notice.at, "DrainsAdopted");
            adopted.push(notice.instance);
        }
    }
    adopted
}
