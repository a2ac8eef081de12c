//! The gate function: a validating admission webhook behind a Lambda function URL.
//!
//! It reads the cluster and stores holds, and changes nothing else. After any failure it allows.

use std::sync::{Mutex, MutexGuard, PoisonError};

use futures::future::OptionFuture;
use http::StatusCode;
use jiff::{SignedDuration, Timestamp};
use offramp_gate_rules::{Ask, Leaving, MOST_BYTES, Memory, Pass, Review, Subject, Verdict};
use offramp_model::{
    drain::{Hold, Record},
    ids::InstanceId,
    observed::Observed,
    seconds,
    settings::{CLUSTER_NAME, Mode, SettingError, Settings},
};
use offramp_shared::{Error, Offramp, deadline::within, lambda::closing_time, telemetry};
use serde_json::{Value, json};
use tracing::{info, warn};

use crate::{admission::Admission, doctor, url};

/// The API server waits 5 s, and a cold start comes out of those.
const PATIENCE: SignedDuration = seconds(3);
/// The reviews of a node's pods come together, and one of them stores its hold first.
const ATTEMPTS: usize = 3;
const NO_CLUSTER: SettingError =
    SettingError::Missing { name: CLUSTER_NAME, allowed: "the name of the EKS cluster" };

/// The settings that the gate cannot start without.
pub fn require(settings: &Settings) -> Result<(), SettingError> {
    settings.gate_token()?;
    settings.table()?;
    settings.cluster.as_ref().map(drop).ok_or(NO_CLUSTER)
}

/// Fails only for a payload that is not a function URL's.
pub async fn handle(
    offramp: &Offramp,
    recent: &Recent,
    payload: Value,
    deadline: Timestamp,
) -> Result<Value, Error> {
    let (request, clock) = (url::Request::of(&payload)?, &offramp.clock);
    let is_current = offramp.settings.gate_token()?.is(request.path());
    if !is_current && !offramp.settings.gate_previous_token().is_some_and(|it| it.is(request.path())) {
        warn!("refused a request with the wrong token");
        return Ok(url::respond(StatusCode::NOT_FOUND, &json!({"message": "Not Found"})));
    }
    let review = match Review::parse(&request.body()) {
        Ok(review) => review,
        Err(junk) => {
            // The cause can quote the request, which only its sender should see.
            warn!("refused a request that is no admission review");
            return Ok(url::respond(StatusCode::BAD_REQUEST, &json!({"message": junk.to_string()})));
        }
    };
    let closing = closing_time(clock.now(), deadline).min(clock.now() + PATIENCE);
    let answer = within(clock, closing, answer(offramp, recent, &review, is_current)).await;
    telemetry::metrics(clock.now(), &[("GateFailures", answer.is_err().into())]);
    let answer = answer.unwrap_or_else(|error| {
        warn!(%error, subject = ?review.subject(), "allowed after a failure");
        review.allow(&[])
    });
    Ok(url::respond(StatusCode::OK, &answer))
}

/// `is_current`: the request came with the token, and not with the previous one.
async fn answer(
    offramp: &Offramp,
    recent: &Recent,
    review: &Review,
    is_current: bool,
) -> Result<Value, Error> {
    let hold = match review.subject() {
        Subject::Nothing(Pass::TooLarge) => {
            return Err(Error::Refused(format!("the review is over {MOST_BYTES} bytes")));
        }
        Subject::Nothing(_) => None,
        Subject::Probe => return Ok(review.allow(&doctor::reply(offramp, is_current).await?)),
        Subject::Node(node) => hold_on(offramp, recent, node, Ask::Terminate).await?,
        Subject::Pod { namespace, name } => match cluster(offramp)?.node_of(namespace, name).await? {
            Some(node) => recalled_or_read(offramp, recent, &node).await?,
            None => None,
        },
    };
    Ok(match (hold, offramp.settings.mode) {
        (Some(hold), Mode::Act) => review.not_yet(&hold),
        (Some(hold), Mode::Observe) => {
            info!(instance = %hold.instance(), node = hold.node(), sign = hold.sign().name(), subject = ?review.subject(), "would hold");
            review.allow(&[])
        }
        (None, _) => review.allow(&[]),
    })
}

async fn recalled_or_read(offramp: &Offramp, recent: &Recent, node: &str) -> Result<Option<Hold>, Error> {
    let now = offramp.clock.now();
    if let Some(hold) = recent.lock().recall(node, now) {
        return Ok(Some(hold.clone()));
    }
    Ok(hold_on(offramp, recent, node, Ask::Evict)
        .await?
        .inspect(|hold| recent.lock().keep(hold.clone(), now)))
}

/// The hold that is in force on the Node, which this stores if need be. In observe mode it stores only that it would have.
async fn hold_on(offramp: &Offramp, recent: &Recent, name: &str, ask: Ask) -> Result<Option<Hold>, Error> {
    let (cluster, store, clock) = (cluster(offramp)?, offramp.store()?, &offramp.clock);
    let read_table = async |instance: &InstanceId| {
        tokio::try_join!(store.holds().of(instance), async { Ok(store.notices().of(instance).await?) })
    };
    // A Node that was held lately most likely still is, so the table's reads need not wait for the cluster's.
    let likely = recent.lock().lately_held(name, clock.now()).cloned();
    let (seen, ahead) =
        tokio::join!(cluster.node(name), OptionFuture::from(likely.as_ref().map(&read_table)));
    let Some(seen) = seen? else { return Ok(None) };
    let leaving = match Leaving::of(&seen.node, ask, clock.now()) {
        Ok(leaving) => leaving,
        Err(Pass::Stays) => return Ok(None),
        Err(pass) => return Ok(allowed(name, pass)),
    };
    let (instance, holds) = (leaving.instance(), store.holds());
    let table = async {
        match ahead.filter(|_| likely.as_ref() == Some(instance)) {
            Some(read) => read,
            None => read_table(instance).await,
        }
    };
    let ((mut stored, notices), deadline) =
        tokio::try_join!(table, async { Ok(cluster.karpenters_deadline(&seen).await?) })?;
    for _ in 0..ATTEMPTS {
        let (earlier, revision) = stored.unzip();
        let hold = match leaving.verdict(
            earlier.as_ref(),
            &notices,
            deadline,
            offramp.settings.gate_caps(),
            clock.now(),
        ) {
            Verdict::Allow(pass) => return Ok(allowed(name, pass)),
            Verdict::Wait(hold) => return Ok(Some(hold)),
            Verdict::Store(hold) => hold,
        };
        let acts = offramp.settings.mode == Mode::Act;
        if acts && !holds.save(&hold, revision).await? {
            stored = holds.of(instance).await?;
            continue;
        }
        if acts {
            info!(%instance, node = name, sign = hold.sign().name(), cap = %hold.cap(), "stored a hold");
        } else if let Some(observed) = Observed::of_hold(&hold).filter(|_| likely.is_none()) {
            store.observations().save(&observed).await?;
        }
        return Ok(Some(hold).filter(|it| it.is_in_force(clock.now())));
    }
    Err(Error::Refused(format!("the hold on {instance} keeps changing")))
}

/// For a Node that is leaving. Those that stay would fill the log.
fn allowed(node: &str, pass: Pass) -> Option<Hold> {
    info!(node, reason = ?pass, "allowed");
    None
}

/// Lets the other party's evictions through now. Says whether the node was held.
pub async fn release(offramp: &Offramp, instance: &InstanceId) -> Result<bool, Error> {
    let store = offramp.store()?;
    let was_held = store.holds().end(instance).await?;
    if was_held {
        // Or drain would find the hold gone, and record that it had lapsed.
        let call_off = |it: &Record| Ok(it.called_off(offramp.clock.now()).filter(|_| it.is_hold_only()));
        store.records().amend(instance, call_off).await?;
    }
    Ok(was_held)
}

pub(crate) fn cluster(offramp: &Offramp) -> Result<Admission<'_>, SettingError> {
    offramp.cluster.as_ref().map(Admission).ok_or(NO_CLUSTER)
}

/// What one process of the gate keeps between reviews.
#[derive(Default)]
pub struct Recent(Mutex<Memory>);

impl Recent {
    fn lock(&self) -> MutexGuard<'_, Memory> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
