//! The doctor. It tests the rights and the network of whoever runs it, and looks for what would defeat a drain.

mod balancers;
pub mod checks;
mod probes;
pub(crate) mod rights;
mod set_up;
mod workloads;

use std::collections::HashSet;

use jiff::Timestamp;
use offramp_model::{
    caps::Caps,
    finding::Finding,
    protection::{Assessment, Guards},
    settings::{Mode, Settings},
    shell::with_flags,
};
pub use probes::NotProved;
use probes::Probes;
pub use rights::Job;
use serde::Serialize;
use serde_json::{Value, json};
pub use set_up::foresee;

use crate::{Error, Offramp, deadline::within, lambda::closing_time};

/// More than this say nothing new.
const MOST_FAILURES: usize = 20;

/// Whose credentials the set-up is checked with.
#[derive(Debug, Clone, Copy)]
enum Examiner {
    Drain,
    Person,
}

#[derive(Debug, Serialize)]
pub struct Examination {
    /// The worst first. A function leaves them out of its answer, which must stay small.
    #[serde(skip)]
    pub workloads: Vec<Assessment>,
    pub findings: Vec<Finding>,
    /// Rights that were not denied, and not shown to be granted either.
    pub not_proved: Vec<NotProved>,
    /// Checks that could not be made.
    pub failures: Vec<String>,
}

/// A function's answer to `{"action": "doctor"}`.
pub async fn handle(offramp: &Offramp, job: Job, deadline: Timestamp) -> Result<Value, Error> {
    let mut found = examine_for(offramp, &[job], closing_time(offramp.clock.now(), deadline)).await?;
    if let Ok(stack) = offramp.settings.table() {
        let flags = format!("--stack {stack}");
        found.findings.iter_mut().for_each(|it| it.fix = with_flags(&it.fix, "offramp hooks", &flags));
    }
    Ok(json!(found))
}

/// Checks all that these jobs need, and stops at `closing` with what it has.
pub async fn examine_for(offramp: &Offramp, jobs: &[Job], closing: Timestamp) -> Result<Examination, Error> {
    let mut probes = Probes::new(offramp);
    within(&offramp.clock, closing, probes.all_for(jobs)).await?;
    let guards = Guards { drain: offramp.settings.mode, gate: gate_of(&offramp.settings) };
    conclude(offramp, probes, jobs.contains(&Job::Drain).then_some(Examiner::Drain), guards, closing).await
}

/// Checks every job. A missing right is a problem only if a drain needs it.
pub async fn examine_for_operator(offramp: &Offramp, guards: Guards) -> Result<Examination, Error> {
    let mut probes = Probes::new(offramp);
    probes.all_for_an_operator().await?;
    conclude(offramp, probes, Some(Examiner::Person), guards, Timestamp::MAX).await
}

/// The gate's caps, if these settings have it act.
pub fn gate_of(settings: &Settings) -> Option<Caps> {
    (settings.gate_mode() == Some(Mode::Act) && settings.mode == Mode::Act).then(|| settings.gate_caps())
}

/// With no `examiner`, it checks only rights and routes.
async fn conclude(
    offramp: &Offramp,
    probes: Probes<'_>,
    examiner: Option<Examiner>,
    guards: Guards,
    closing: Timestamp,
) -> Result<Examination, Error> {
    let (findings, not_proved) = probes.finish();
    let mut found = Examination { workloads: Vec::new(), findings, not_proved, failures: Vec::new() };
    if let Some(examiner) = examiner {
        let checks = Box::pin(set_up::check(offramp, examiner, guards, &mut found));
        if offramp.clock.before(closing, checks).await.transpose()?.is_none() {
            found.failures.push("ran out of time before every load balancer and pod was read".into());
        }
    }
    let Examination { workloads, findings, not_proved, mut failures } = found;
    // A check that failed for want of a right or a route is already a finding.
    let cause = |text: &str| text.split_once(": ").map_or(text, |(_, cause)| cause).to_owned();
    let mut told: HashSet<String> = findings.iter().map(|finding| cause(&finding.detail)).collect();
    let is_denial =
        |failure: &str| findings.iter().any(|it| it.check == "iam" && failure.contains(&it.subject));
    failures.retain(|failure| !is_denial(failure) && told.insert(cause(failure)));
    failures.truncate(MOST_FAILURES);
    Ok(Examination { workloads, findings: checks::condense(findings), not_proved, failures })
}

/// The rights and routes that any drain needs, one by hand included.
pub async fn access(offramp: &Offramp) -> Result<Vec<Finding>, Error> {
    let mut probes = Probes::new(offramp);
    probes.any_drain().await?;
    probes.cluster(&rights::TO_DRAIN.map(|permission| (permission, None))).await;
    Ok(probes.finish().0)
}
