//! The sweep: list the VPC's ENIs, judge each, then mark, unmark and delete. It never detaches.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use offramp_model::{
    ec2::{Eni, EniStatus},
    ids::{EniId, InstanceId},
    settings::Mode,
};
use offramp_shared::{
    Error, Offramp,
    aws::{AwsError, Ec2, Fault},
    deadline::within,
    doctor::{self, Job},
    error::note,
    events,
    lambda::{closing_time, last_answer_time},
    telemetry,
};
use serde::Serialize;
use serde_json::{Value, json};
use tracing::{info, warn};

use crate::rule::{Evidence, Judgement, Lookups, Outlook, Verdict, instances_named, judge, owner};

/// Read again together, and deleted within seconds of that.
const DELETE_BATCH: usize = 20;
const TAG_BATCH: usize = 200;

/// One look at the VPC.
pub struct Survey {
    pub enis: Vec<Eni>,
    /// For every `available` ENI, and any other that needs something done.
    pub judgements: BTreeMap<EniId, Judgement>,
    pub failures: Vec<String>,
}

/// What became of an ENI that was to be changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Effect {
    Marked,
    Unmarked,
    Deleted,
    /// It was attached, or another cleaner deleted it, after the listing.
    Skipped,
    Refused,
    /// Left for the next run: past the limit on deletions, out of time, or its second look failed.
    Deferred,
}

#[derive(Debug, Clone, Serialize)]
pub struct Entry {
    pub eni: EniId,
    pub description: String,
    pub addresses: u64,
    pub verdict: Verdict,
    pub reason: String,
    pub leaked: bool,
    pub due: Option<Timestamp>,
    pub effect: Option<Effect>,
    #[serde(skip)]
    pub is_leaked_but_kept: bool,
    #[serde(skip)]
    pub is_unowned: bool,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub mode: Mode,
    pub verdicts: BTreeMap<Verdict, usize>,
    pub effects: BTreeMap<Effect, usize>,
    /// By the leaked ENIs that remain.
    pub addresses_held: u64,
    pub addresses_freed: u64,
    /// Their kind is off, or they have an Elastic IP.
    pub leaked_enis_kept: usize,
    /// Unattached, and of no known owner.
    pub unowned_enis: usize,
    pub addresses_unowned: u64,
    pub failures: Vec<String>,
    #[serde(skip)]
    pub entries: Vec<Entry>,
}

/// Sweeps on any payload but the doctor's.
pub async fn handle(offramp: &Offramp, payload: Value, deadline: Timestamp) -> Result<Value, Error> {
    if events::asks_for_the_doctor(payload)? {
        return doctor::handle(offramp, Job::Sweep, deadline).await;
    }
    let now = offramp.clock.now();
    telemetry::count(now, "ScheduledRuns");
    let sweep = run(offramp, offramp.settings.mode, None, closing_time(now, deadline));
    let report = within(&offramp.clock, last_answer_time(now, deadline), sweep).await?;
    let count = |effect| report.effects.get(&effect).copied().unwrap_or(0) as f64;
    let mut metrics = vec![
        ("OrphansDeleted", count(Effect::Deleted)),
        ("OrphansStuck", count(Effect::Refused)),
        ("AddressesHeld", report.addresses_held as f64),
        ("AddressesFreed", report.addresses_freed as f64),
        ("AddressesUnowned", report.addresses_unowned as f64),
    ];
    // After a failed read, a zero would clear the alarm on no evidence.
    if report.failures.is_empty() || report.leaked_enis_kept > 0 {
        metrics.push(("LeakedEnisKept", report.leaked_enis_kept as f64));
    }
    telemetry::metrics(offramp.clock.now(), &metrics);
    let response = json!(report);
    info!(%response, "swept");
    Error::if_any(report.failures).map(|()| response)
}

pub async fn survey(offramp: &Offramp) -> Result<Survey, Error> {
    let vpc = offramp.settings.vpc()?;
    offramp.ec2.require_vpc(vpc).await?;
    let account = offramp.ec2.account().await?;
    let enis = offramp.ec2.enis_in(vpc).await?;
    let mut failures = Vec::new();
    let lookups = look_up(&offramp.ec2, instances_named(&enis), &mut failures).await;

    let (evidence, now) = (Evidence::new(account, &enis, &lookups), offramp.clock.now());
    let judged = enis.iter().map(|eni| (eni, judge(eni, &evidence, &offramp.settings, now)));
    let of_interest =
        judged.filter(|(eni, it)| eni.status == EniStatus::Available || it.verdict != Verdict::Keep);
    let judgements = of_interest.map(|(eni, judgement)| (eni.id.clone(), judgement)).collect();
    Ok(Survey { enis, judgements, failures })
}

/// What is left to delete in the VPC, and what else would block its teardown.
pub async fn outlook(offramp: &Offramp) -> Result<Outlook, Error> {
    let Offramp { ec2, settings, clock, .. } = offramp;
    let (account, enis) = (ec2.account().await?, ec2.enis_in(settings.vpc()?).await?);
    let (mut instances, mut failures) = (instances_named(&enis), Vec::new());
    instances.extend(enis.iter().filter_map(Eni::instance).cloned());
    let lookups = look_up(ec2, instances, &mut failures).await;
    Error::if_any(failures)?;
    Ok(crate::rule::outlook(account, &enis, &lookups, settings, clock.now()))
}

/// A batch that fails is left out, so its instances are unknown.
async fn look_up(ec2: &Ec2, instances: BTreeSet<InstanceId>, failures: &mut Vec<String>) -> Lookups {
    let mut lookups = Lookups::new();
    for batch in Vec::from_iter(instances).chunks(Ec2::MOST_VALUES) {
        if let Some(found) = note(failures, ec2.instances_by_id(batch).await) {
            lookups.extend(batch.iter().map(|id| (id.clone(), None)));
            lookups.extend(found.into_iter().map(|instance| (instance.id, Some(instance.state))));
        }
    }
    lookups
}

/// Sweeps the VPC, or `only` one ENI of it, and starts nothing after `closing`.
pub async fn run(
    offramp: &Offramp,
    mode: Mode,
    only: Option<&EniId>,
    closing: Timestamp,
) -> Result<Report, Error> {
    let Survey { enis, mut judgements, failures } = survey(offramp).await?;
    if let Some(id) = only.filter(|id| !judgements.contains_key(id)) {
        let vpc = offramp.settings.vpc()?;
        let exists = enis.iter().any(|eni| eni.id == *id);
        return Err(Error::Refused(if exists {
            format!("{id} is in use")
        } else {
            format!("{vpc} has no ENI {id}")
        }));
    }
    let (mut entries, mut doomed) = (Vec::new(), Vec::new());
    for eni in enis.into_iter().filter(|eni| only.is_none_or(|id| eni.id == *id)) {
        let Some(judgement) = judgements.remove(&eni.id) else { continue };
        let (Judgement { verdict, due, .. }, reason) = (&judgement, judgement.reason.to_string());
        info!(eni = %eni.id, %verdict, reason, %mode, "judged");
        entries.push(Entry {
            eni: eni.id.clone(),
            description: eni.description.clone(),
            addresses: eni.ipv4_held(),
            verdict: *verdict,
            reason,
            leaked: judgement.leaked(),
            due: *due,
            effect: None,
            is_leaked_but_kept: judgement.is_leaked_but_kept(),
            is_unowned: judgement.is_unowned(),
        });
        if *verdict == Verdict::Delete {
            if mode == Mode::Observe {
                info!(eni = %eni.id, evidence = %judgement.reason, was = %json!(eni), "would delete");
            }
            doomed.push(eni);
        }
    }

    let mut sweeper = Sweeper { offramp, effects: BTreeMap::new(), failures };
    if mode == Mode::Act {
        let with = |verdict| {
            Vec::from_iter(entries.iter().filter(|it| it.verdict == verdict).map(|it| it.eni.clone()))
        };
        // Tagging gets half the time at most, so that ENIs which refuse their mark cannot starve deletion.
        let now = offramp.clock.now();
        let halfway = now + closing.duration_since(now) / 2;
        sweeper.tag(with(Verdict::Unmark), Effect::Unmarked, halfway).await;
        sweeper.tag(with(Verdict::Mark), Effect::Marked, halfway).await;
        sweeper.delete(doomed, closing).await;
        for entry in entries.iter_mut().filter(|it| !matches!(it.verdict, Verdict::Keep | Verdict::Wait)) {
            entry.effect = Some(sweeper.effects.remove(&entry.eni).unwrap_or(Effect::Deferred));
        }
    }
    Ok(Report::new(mode, entries, sweeper.failures))
}

impl Report {
    pub fn new(mode: Mode, entries: Vec<Entry>, failures: Vec<String>) -> Self {
        let (mut verdicts, mut effects) = (BTreeMap::new(), BTreeMap::new());
        let (mut addresses_held, mut addresses_freed) = (0, 0);
        for entry in &entries {
            *verdicts.entry(entry.verdict).or_default() += 1;
            entry.effect.into_iter().for_each(|effect| *effects.entry(effect).or_default() += 1);
            match entry.effect {
                Some(Effect::Deleted) => addresses_freed += entry.addresses,
                Some(Effect::Skipped) => {}
                _ if entry.leaked => addresses_held += entry.addresses,
                _ => {}
            }
        }
        let unowned = || entries.iter().filter(|entry| entry.is_unowned);
        Self {
            mode,
            verdicts,
            effects,
            addresses_held,
            addresses_freed,
            leaked_enis_kept: entries.iter().filter(|entry| entry.is_leaked_but_kept).count(),
            unowned_enis: unowned().count(),
            addresses_unowned: unowned().map(|entry| entry.addresses).sum(),
            failures,
            entries,
        }
    }
}

struct Sweeper<'a> {
    offramp: &'a Offramp,
    effects: BTreeMap<EniId, Effect>,
    failures: Vec<String>,
}

impl Sweeper<'_> {
    async fn tag(&mut self, mut enis: Vec<EniId>, effect: Effect, closing: Timestamp) {
        let Offramp { ec2, clock, .. } = self.offramp;
        // In a new order each run, so that those which refuse cannot always come first.
        fastrand::shuffle(&mut enis);
        let mut batches: Vec<&[EniId]> = enis.chunks(TAG_BATCH).collect();
        while let Some(batch) = batches.pop().filter(|_| clock.now() < closing) {
            let mark = (effect == Effect::Marked).then(|| clock.now().to_string());
            match (ec2.set_mark(batch, mark.as_deref()).await, batch) {
                (Ok(()), _) => self.effects.extend(batch.iter().map(|id| (id.clone(), effect))),
                (Err(error), _) if matches!(error.fault, Fault::Throttled | Fault::Transient) => {
                    self.failures.push(error.to_string())
                }
                (Err(error), [id]) => self.refused(id, &error, effect == Effect::Marked).await,
                // One ENI that has vanished, or has no room for a tag, fails the whole call.
                (Err(_), _) => batches.extend(batch.chunks(batch.len().div_ceil(2))),
            }
        }
    }

    async fn delete(&mut self, mut doomed: Vec<Eni>, closing: Timestamp) {
        let Offramp { ec2, clock, settings, .. } = self.offramp;
        fastrand::shuffle(&mut doomed);
        let mut allowed = settings.sweep_max_deletes;
        for batch in doomed.chunks(DELETE_BATCH) {
            if allowed == 0 || clock.now() >= closing {
                return;
            }
            let Some((account, enis, lookups)) = self.look_again(batch).await else { continue };
            let evidence = Evidence::new(&account, &enis, &lookups);
            for id in batch.iter().map(|eni| &eni.id) {
                if allowed == 0 || clock.now() >= closing {
                    return;
                }
                let judged = evidence.eni(id).map(|eni| (eni, judge(eni, &evidence, settings, clock.now())));
                let Some((eni, Judgement { verdict: Verdict::Delete, reason, .. })) = judged else {
                    info!(eni = %id, "skipped: it has changed since the listing");
                    self.effects.insert(id.clone(), Effect::Skipped);
                    continue;
                };
                // Before the call, so that no crash can leave a deletion unexplained.
                info!(eni = %id, evidence = %reason, was = %json!(eni), "deleting");
                match ec2.delete_eni(id).await {
                    Ok(()) => {
                        allowed -= 1;
                        self.effects.insert(id.clone(), Effect::Deleted);
                    }
                    Err(error) => {
                        // It may have worked all the same.
                        allowed -= u32::from(error.fault == Fault::Transient);
                        self.refused(id, &error, true).await;
                    }
                }
            }
        }
    }

    /// The whole proof again, for a few ENIs: the listing can be minutes old.
    async fn look_again(&mut self, batch: &[Eni]) -> Option<(String, Vec<Eni>, Lookups)> {
        let ec2 = &self.offramp.ec2;
        let trunks = batch.iter().filter_map(|eni| owner(eni).ok()?.trunk);
        let ids: BTreeSet<EniId> = batch.iter().map(|eni| eni.id.clone()).chain(trunks).collect();
        let mut enis = note(&mut self.failures, ec2.enis_by_id(&Vec::from_iter(ids)).await)?;
        let owners = instances_named(&enis);
        enis.extend(note(&mut self.failures, ec2.enis_attached_to(&Vec::from_iter(owners.clone())).await)?);
        let failed = self.failures.len();
        let lookups = look_up(ec2, owners, &mut self.failures).await;
        let account = note(&mut self.failures, ec2.account().await)?.to_owned();
        (self.failures.len() == failed).then_some((account, enis, lookups))
    }

    /// A call on an ENI that has vanished can read as denied, so only a second look tells trouble from a race.
    async fn refused(&mut self, id: &EniId, error: &AwsError, if_available: bool) {
        let matters = |eni: &Eni| !if_available || eni.status == EniStatus::Available;
        let raced = error.fault == Fault::Gone
            || self
                .offramp
                .ec2
                .enis_by_id(std::slice::from_ref(id))
                .await
                .is_ok_and(|found| !found.iter().any(matters));
        if !raced {
            warn!(eni = %id, %error, "refused");
            // A refusal that is about the ENI itself counts as stuck, which has an alarm of its own.
            let failed = matches!(
                error.fault,
                Fault::Denied | Fault::NoCredentials | Fault::Throttled | Fault::Transient
            );
            self.failures.extend(failed.then(|| error.to_string()));
        }
        self.effects.insert(id.clone(), if raced { Effect::Skipped } else { Effect::Refused });
    }
}
