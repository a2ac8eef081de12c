//! What an operator does to a drain: run one by hand, undo it, or give one more time.
//!
//! A drain by hand has a record but no notice in the table and no lease, so the function never carries it on, and
//! it never takes the function's work.

use futures::{FutureExt, StreamExt, future::join_all, stream};
use jiff::{SignedDuration, Timestamp};
use offramp_engine::{
    action::Report,
    board::Board,
    rules::{deadline, restore},
};
use offramp_model::{
    drain::{ByHand, Cause, Notice, Previous, Record, State, Step},
    ids::InstanceId,
    marks::MARKED_LABEL,
    node::Node,
};
use offramp_shared::{
    Error, Offramp,
    aws::{Fault, unless},
    clock::sleep,
    cluster::{Workloads, unless_gone},
    error::note,
    table::Turns,
};
use serde::Serialize;
use tokio::sync::Notify;
use tracing::warn;

use crate::{
    inbox::Inbox,
    runner::{Runner, addresses},
    worker::{LOOK_FOR_NOTICES, Worker},
};

/// Of the looks for notices, which come every two seconds.
const RENEW_TURNS_EVERY: usize = 3;

/// Refuses an instance that EC2 does not show in the VPC.
pub async fn notice(offramp: &Offramp, instance: &InstanceId) -> Result<Notice, Error> {
    let vpc = offramp.settings.vpc()?;
    match offramp.ec2.instances_by_id(std::slice::from_ref(instance)).await?.pop() {
        None => Err(Error::Refused(format!("EC2 has no instance {instance} in this account and region"))),
        Some(found) if found.vpc.as_ref() != Some(vpc) => {
            Err(Error::Refused(format!("{instance} is not in {vpc}")))
        }
        Some(mut found) => {
            let cause = Cause::Manual { group: found.tags.remove("aws:autoscaling:groupName") };
            Ok(Notice::new(instance.clone(), offramp.clock.now(), cause))
        }
    }
}

pub(super) fn refuse_if_leaving(inbox: &Inbox, instance: &InstanceId) -> Result<(), Error> {
    let why = match inbox.for_the_function().iter().find(|notice| notice.instance == *instance) {
        Some(notice) if notice.is_hold() => "is held by the gate for another party",
        Some(_) => "is being terminated",
        None => return Ok(()),
    };
    Err(Error::Refused(format!("{instance} {why}, and the function is draining it")))
}

/// Drains the instances together, on a board that the caller has made from the same settings, and gives their
/// records in the same order. An earlier instance goes before a later one, if a load balancer cannot lose both.
///
/// `watch` is called after each decision, with the steps that were reached. Once `cancelled` is ready, each drain
/// that is still running ends as `interrupted`.
pub async fn drain(
    offramp: &Offramp,
    instances: &[InstanceId],
    board: &mut Board,
    cancelled: impl Future<Output = ()> + Send,
    watch: impl FnMut(&Board, Vec<Report>),
) -> Result<Vec<Record>, Error> {
    let store = offramp.store()?;
    let mut notices = Vec::new();
    for instance in instances {
        notices.push(notice(offramp, instance).await?);
    }
    let before = Inbox::read(store).await?;
    instances.iter().try_for_each(|instance| refuse_if_leaving(&before, instance))?;
    // The function would wait out a missing permission. A person should hear of it now, before any change.
    Error::if_any(
        offramp_shared::doctor::access(offramp).await?.into_iter().map(|finding| finding.detail).collect(),
    )?;

    let writer = format!("manual-{:016x}", fastrand::u64(..));
    let runner = &Runner::new(offramp, &writer)?;
    for notice in &notices {
        take_on(runner, notice).await?;
    }
    let result = work(runner, board, &Notify::new(), cancelled, watch).await;
    end_turns(runner).await;
    result?;

    let mut records = Vec::new();
    for notice in &notices {
        let lost = || Error::Refused(format!("the record of {} cannot be read back", notice.instance));
        records.push(record_of(offramp, notice).await?.ok_or_else(lost)?);
    }
    Ok(records)
}

async fn take_on(runner: &Runner<'_>, notice: &Notice) -> Result<(), Error> {
    let turn = runner.offramp().store()?.turns().take(&notice.instance).await?;
    runner.by_hand().insert(notice.instance.clone(), (notice.clone(), turn));
    Ok(())
}

/// Works until the drains that the runner has taken on are over. `joined` says that it has taken on more.
pub(super) async fn work<'a>(
    runner: &'a Runner<'a>,
    board: &mut Board,
    joined: &Notify,
    cancelled: impl Future<Output = ()> + Send + 'a,
    watch: impl FnMut(&Board, Vec<Report>),
) -> Result<(), Error> {
    let store = runner.offramp().store()?;
    let ours = move || Vec::from_iter(runner.by_hand().values().cloned());
    let look = async move || {
        let inbox = Inbox::read(store).await?;
        let with_holds = |(notice, _): (Notice, u64)| {
            Vec::from_iter(inbox.holds_on(&notice.instance)).into_iter().chain([notice])
        };
        Ok::<_, Error>(inbox.observation(ours().into_iter().flat_map(with_holds).collect()))
    };
    let later = stream::iter(1..).filter_map(move |count: usize| async move {
        tokio::time::timeout(LOOK_FOR_NOTICES.unsigned_abs(), joined.notified()).await.ok();
        let due = if count.is_multiple_of(RENEW_TURNS_EVERY) { ours() } else { Vec::new() };
        let renewals =
            join_all(due.iter().map(|(notice, turn)| store.turns().renew(&notice.instance, *turn))).await;
        for error in renewals.into_iter().filter_map(Result::err) {
            warn!(%error, "cannot renew a turn");
        }
        look().await.inspect_err(|error| warn!(%error, "cannot look for other drains")).ok()
    });
    let worker = Worker::new(runner, Timestamp::MAX).until(cancelled.boxed());
    worker.run(board, look().await?, later, watch).await
}

/// A turn that cannot be ended lapses.
pub(super) async fn end_turns(runner: &Runner<'_>) {
    let ours = Vec::from_iter(runner.by_hand().values().cloned());
    join_all(ours.iter().map(|(notice, _)| runner.discard(notice))).await;
}

/// An earlier drain's record would tell of another outcome.
pub(super) async fn record_of(offramp: &Offramp, notice: &Notice) -> Result<Option<Record>, Error> {
    let history = offramp.store()?.records().of(&notice.instance).await?;
    Ok(history.into_iter().filter_map(by_hand).find(|record| record.holds(notice)))
}

fn by_hand(stored: Previous) -> Option<Record> {
    match stored {
        Previous::Record { record, .. } if restore::applies(&record) => Some(*record),
        _ => None,
    }
}

#[derive(Debug, Default, Serialize)]
pub struct Restored {
    pub node: Option<String>,
    pub balancers: Vec<String>,
    /// If there is any, running it again finishes the work.
    pub failures: Vec<String>,
    /// On each target that was left out.
    #[serde(skip)]
    pub notes: Vec<String>,
}

/// Ends the drain if it is still running, removes our marks from the Node, and registers its targets again.
pub async fn restore(offramp: &Offramp, instance: &InstanceId) -> Result<Restored, Error> {
    let (store, clock) = (offramp.store()?, &offramp.clock);
    let nothing = || Error::Refused(format!("{instance} has no drain by hand to undo"));
    let record = restore::latest(store.records().of(instance).await?).ok_or_else(nothing)?;
    let is_terminated = |notice: &Notice| notice.instance == *instance && !notice.is_hold();
    if Inbox::read(store).await?.all().iter().any(is_terminated) {
        return Err(Error::Refused(format!(
            "{instance} is being terminated, and the function is draining it"
        )));
    }
    // The drain itself, or a hold that its cordon has brought since.
    let is_undone = |latest: &Record| latest.id == record.id || latest.is_hold_only();
    let call_off =
        |latest: &Record| if is_undone(latest) { Ok(latest.called_off(clock.now())) } else { Err(nothing()) };
    let latest = store.records().amend(instance, call_off).await?;
    let record = latest.filter(|latest| latest.id == record.id).unwrap_or(record);
    await_end(offramp, instance).await?;

    let mut restored = Restored::default();
    let failures = &mut restored.failures;
    // The label goes first, or the controller would deregister it again.
    if let Some(cluster) = &offramp.cluster {
        let marked = note(failures, unless_gone(cluster.nodes(Some(MARKED_LABEL)).await))
            .flatten()
            .unwrap_or_default();
        for node in marked.iter().filter(|node| node.instance.as_ref() == Some(instance)) {
            if node.has_foreign_marks() {
                failures.push(format!(
                    "cannot undo the marks on the Node {}: another version of Offramp listed them",
                    node.name
                ));
            } else {
                restored.node = note(failures, cluster.change_node(node, Node::unmarked).await)
                    .map(|()| node.name.clone());
            }
        }
    } else if let Some(node) = &record.node {
        failures.push(format!("cannot undo our marks on the Node {node}: no cluster is named"));
    }

    let addresses = addresses(offramp, vec![instance.clone()]).await?.remove(instance).unwrap_or_default();
    let view = match offramp.cluster.as_ref().zip(record.node.as_ref()) {
        Some((cluster, node)) => {
            note(failures, unless_gone(Workloads(cluster).inspect(node).await)).flatten().flatten()
        }
        None => None,
    };
    let (registrations, notes) = restore::registrations(&record, &addresses, view.as_deref());
    for (id, targets) in registrations {
        let registered = unless(Fault::Gone, offramp.elb.register(id, instance, &targets).await);
        restored.balancers.extend(note(failures, registered).flatten().map(|()| id.to_string()));
    }
    restored.balancers.sort();
    if let Some(node) = record.node.as_deref().filter(|_| !record.surges.is_empty()) {
        crate::surges::undo_abandoned(offramp, Some(node), &mut restored.failures).await;
    }
    if restored.failures.is_empty() {
        let finish = |latest: &Record| {
            if latest.reached(Step::Restored) {
                return Ok(None);
            }
            let mut restored = latest.clone();
            restored.steps.insert(Step::Restored, clock.now());
            Ok(Some(restored))
        };
        note(&mut restored.failures, store.records().amend_one(instance, Some(&record.id), finish).await);
    }
    Ok(Restored { notes, ..restored })
}

/// Until a running drain or hold has seen that it was called off, it could undo what we restore.
async fn await_end(offramp: &Offramp, instance: &InstanceId) -> Result<(), Error> {
    const PACE: SignedDuration = SignedDuration::from_millis(500);
    let limit = offramp.clock.now() + Turns::TERM * 2;
    loop {
        let (inbox, is_late) = (Inbox::read(offramp.store()?).await?, offramp.clock.now() >= limit);
        match (inbox.is_by_hand(instance), is_late) {
            (true, true) => {
                let advice = "stop it, and try again";
                return Err(Error::Refused(format!(
                    "`offramp drain` is still at work on {instance}: {advice}"
                )));
            }
            // A hold that nobody ends has nobody working on it.
            (false, _) if is_late || inbox.holds_on(instance).next().is_none() => return Ok(()),
            _ => sleep(PACE).await,
        }
    }
}

/// Moves a running drain's deadline `by` later, or as far as its hook allows. Gives the deadline before, and the record.
pub async fn extend(
    offramp: &Offramp,
    instance: &InstanceId,
    by: SignedDuration,
) -> Result<(Timestamp, Record), Error> {
    let (store, now) = (offramp.store()?, offramp.clock.now());
    let (records, turns) = (store.records(), store.turns().running().await?);
    let nothing = || Error::Refused(format!("{instance} has no drain to extend"));
    let Previous::Record { record, .. } = records.latest(instance).await? else { return Err(nothing()) };
    if State::of(&record, &ByHand::seen(turns.into_iter().map(|(instance, _)| instance), now), now)
        == State::Unfinished
    {
        return Err(Error::Refused(format!(
            "cannot give {instance} more time: its drain is no longer running"
        )));
    }
    let hook = match record.action() {
        Some(action) => offramp.scaling.hook(&action.group).await?,
        None => None,
    };
    let extend = |latest: &Record| {
        deadline::extended(latest, hook, by)
            .map(Some)
            .map_err(|why| Error::Refused(format!("cannot give {instance} more time: {why}")))
    };
    Ok((record.deadline, records.amend(instance, extend).await?.ok_or_else(nothing)?))
}
