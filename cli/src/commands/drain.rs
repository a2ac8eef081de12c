//! `drain` and `extend`.

use std::{cell::RefCell, collections::BTreeSet};

use jiff::{SignedDuration, Timestamp};
use offramp_cli_rules::{history::Summary, names::NodeName, times::spoken};
use offramp_drain::{
    by_hand,
    fleet::{self, Drained, Fleet},
};
use offramp_engine::{
    action::Report,
    board::Board,
    fleet::{Pace, Progress, Rota},
};
use offramp_model::{
    drain::{ByHand, Outcome, Plan, Reason, Record, Step},
    ids::InstanceId,
    seconds,
};
use offramp_shared::Error;
use serde_json::json;

use super::{
    pace::{Forecast, warn_of_exodus},
    plan, refusals, status,
};
use crate::{
    args::{Nodes, Pacing, Permits},
    interrupt, nodes,
    output::{BAD, HEADING, can_ask, labelled, line, note, one_or_all, styled},
    session::{Session, note_left_out},
};

/// How long a drain that asks nobody may be put off for the sake of a warning.
const COUNT_FOR: SignedDuration = seconds(10);

/// Gives a record for each node.
pub(crate) async fn run(
    session: &Session,
    nodes: &Nodes,
    pacing: &Pacing,
    permits: &Permits,
) -> Result<Vec<Record>, Error> {
    let Session { offramp, out, .. } = session;
    let (pace, keep_last, consent) = (pacing.pace(nodes), pacing.keep_last, permits.consent());
    let pool = session.pool(nodes).await?;
    session.note_if_no_cluster();
    let instances = pool.present();
    refusals::keep_pods(session, instances, consent).await?;

    let asks = !permits.yes && can_ask() && !instances.is_empty();
    // Of several nodes, the pace leaves such a one untouched and lets the others go.
    let may_refuse = keep_last && nodes.is_one();
    let previews = if asks || may_refuse { plan::read(session, instances).await? } else { Vec::new() };
    if may_refuse {
        for preview in &previews {
            refusals::keep_last_target(session, preview).await?;
        }
    }
    let fleet = plan::fleet(session, &pool, pace).await?.map(|fleet| fleet.with_consent(consent));
    let mut narrator = Narrator::new(session, !nodes.is_one());
    if asks {
        narrator.cautioned = ask(session, instances, previews, fleet.as_ref(), keep_last).await?;
        // The answer may have taken minutes.
        refusals::keep_pods(session, instances, consent).await?;
    } else {
        warn_of_exodus(session, instances, pace, offramp.clock.now() + COUNT_FOR).await;
    }

    let mut board = Board::new(offramp.settings.clone());
    if keep_last {
        board.keep_last();
    }
    let drained = carry_out(session, instances, fleet, board, &mut narrator).await;
    out.pause();
    if drained.is_err() {
        undo(session, &narrator.began).into_iter().for_each(note);
    }
    let Drained { records, untouched, absent } = drained?;
    absent.iter().for_each(|(instance, why)| note_left_out(instance, *why));

    let all = Vec::from_iter(instances.iter().filter_map(|it| records.get(it).or(untouched.get(it))));
    let mut advice = Vec::from_iter(undo(session, instances.iter().filter(|it| records.contains_key(it))));
    if pace.is_set() && interrupt::was_caught() {
        advice.push("To go on from here, run the same command again.".into());
    }
    let summary = |record: &Record| Summary::new(record.clone(), &ByHand::default(), offramp.clock.now());
    let value = one_or_all(nodes.is_one(), all.iter().map(|record| json!(summary(record))));
    out.result(&value, &[], || {
        for record in all.iter().filter(|it| records.contains_key(&it.instance)) {
            if !nodes.is_one() {
                styled(HEADING, status::title(&summary(record)));
            }
            status::conclusion(&summary(record));
            left_as(record).into_iter().for_each(line);
        }
        for Record { instance, blockers, .. } in untouched.values() {
            let why = blockers.first().map_or("the command was stopped before its turn", String::as_str);
            labelled(BAD, "not drained:", format!("{instance} was not touched: {why}"));
        }
        advice.iter().for_each(line);
    });
    if out.is_json() && interrupt::was_caught() {
        records.values().filter_map(left_as).chain(advice).for_each(note);
    }
    Ok(all.into_iter().cloned().collect())
}

/// Whether it took every step, even if it put requests at risk.
pub(crate) fn has_finished(record: &Record) -> bool {
    record.outcome == Some(Outcome::Clean)
        || matches!(record.reason, Some(Reason::TrafficAtRisk | Reason::Unproved))
}

async fn carry_out(
    Session { offramp, out, .. }: &Session,
    instances: &[InstanceId],
    fleet: Option<Fleet>,
    mut board: Board,
    narrator: &mut Narrator<'_>,
) -> Result<Drained, Error> {
    out.progress("checking our rights");
    let cancelled = async {
        interrupt::caught().await;
        out.milestone("stopping; press Ctrl-C again to leave at once");
    };
    let Some(fleet) = fleet else {
        let watch = |board: &Board, reports: Vec<Report>| narrator.tell(board, &reports);
        let records = by_hand::drain(offramp, instances, &mut board, cancelled, watch).await?;
        let records = records.into_iter().map(|it| (it.instance.clone(), it)).collect();
        return Ok(Drained { records, ..Drained::default() });
    };
    let narrator = RefCell::new(narrator);
    let watch = |board: &Board, reports: Vec<Report>| narrator.borrow_mut().tell(board, &reports);
    fleet::drain(offramp, fleet, board, cancelled, watch, |rota| narrator.borrow_mut().count(rota)).await
}

fn undo<'a>(session: &Session, instances: impl IntoIterator<Item = &'a InstanceId>) -> Option<String> {
    let ids = Vec::from_iter(instances.into_iter().map(InstanceId::as_str)).join(" ");
    (!ids.is_empty()).then(|| format!("To undo it: {}", session.suggest(format_args!("restore {ids}"))))
}

/// Shows the plan, and fails unless the operator agrees. Gives the cautions that were shown.
async fn ask(
    session: &Session,
    instances: &[InstanceId],
    previews: Vec<Plan>,
    fleet: Option<&Fleet>,
    keep_last: bool,
) -> Result<BTreeSet<String>, Error> {
    session.out.pause();
    plan::show_all(&previews, |_| None);
    match fleet {
        Some(fleet) => Forecast::new(session, fleet, &previews).show(),
        None => warn_of_exodus(session, instances, Pace::default(), Timestamp::MAX).await,
    }
    session.out.pause();
    BTreeSet::from_iter(plan::failures(&previews))
        .iter()
        .for_each(|it| session.out.warn(format!("this plan is partial: {it}")));
    if previews.iter().flat_map(|it| &it.balancers).any(|it| it.last_healthy) {
        let wait = spoken(session.offramp.settings.last_target_wait);
        let then = if keep_last { "stays in its load balancers" } else { "leaves all the same" };
        session.out.warn(format!(
            "a load balancer's last healthy target waits up to {wait} for another, and then {then}"
        ));
    }
    line("");
    let subject =
        if let [one] = instances { one.to_string() } else { format!("these {} nodes", instances.len()) };
    if !session.out.confirm(format!("Drain {subject}?")) {
        return Err(Error::Refused("nothing was changed".into()));
    }
    Ok(previews.into_iter().flat_map(|it| it.cautions).collect())
}

/// Tells each step as it is reached, and what is being waited for.
struct Narrator<'a> {
    session: &'a Session,
    several: bool,
    cautioned: BTreeSet<String>,
    began: BTreeSet<InstanceId>,
    /// Of a paced drain.
    progress: Option<Progress>,
}

impl<'a> Narrator<'a> {
    fn new(session: &'a Session, several: bool) -> Self {
        Self { session, several, cautioned: BTreeSet::new(), began: BTreeSet::new(), progress: None }
    }

    fn count(&mut self, rota: &Rota) {
        let (out, progress) = (&self.session.out, rota.progress());
        if self.progress.replace(progress) != Some(progress) {
            out.milestone(format!("{} {progress}", self.session.offramp.clock.now().strftime("%T")));
        }
        let obstacle = rota.waiting().iter().find_map(|it| Some((it, rota.obstacle(it)?)));
        if let Some((instance, obstacle)) = obstacle.filter(|_| rota.under_way().is_empty()) {
            out.progress(format!("{progress}; {instance}: {obstacle}"));
        }
    }

    fn tell(&mut self, board: &Board, reports: &[Report]) {
        let (out, now) = (&self.session.out, self.session.offramp.clock.now());
        let whose =
            |instance: &InstanceId| if self.several { format!("{instance}: ") } else { String::new() };
        let mut pods_are_known = false;
        for report in reports {
            if let Report::Step { instance, step } = report {
                out.milestone(format!("{} {}{step}", now.strftime("%T"), whose(instance)));
                self.began.insert(instance.clone());
                pods_are_known |= matches!(step, Step::Cordoned | Step::Found | Step::Evicting);
            }
        }
        if pods_are_known {
            let cautions = board.plans(now).into_iter().flat_map(|it| it.cautions);
            cautions.filter(|it| self.cautioned.insert(it.clone())).for_each(|it| out.warn(it));
        }
        let first = board
            .blockers(now)
            .into_iter()
            .find_map(|(instance, all)| Some((instance, all.into_iter().next()?)));
        let count = self.progress.map(|it| format!("{it}; ")).unwrap_or_default();
        first
            .into_iter()
            .for_each(|(instance, blocker)| out.progress(format!("{count}{}{blocker}", whose(instance))));
    }
}

/// The state of a node whose drain stopped short.
fn left_as(record: &Record) -> Option<String> {
    if has_finished(record) || record.reason == Some(Reason::CalledOff) {
        return None;
    }
    let cordon = record.reached(Step::Cordoned).then_some("it is cordoned");
    let traffic =
        match [Step::LeftBalancers, Step::Deregistered, Step::Excluded].map(|step| record.reached(step)) {
            [true, ..] => "it has left its load balancers",
            [_, true, _] | [.., true] => "it is leaving its load balancers",
            _ => "it is still in its load balancers",
        };
    // A last healthy target's pods are evicted early, so that their replacements can start.
    let may_have_evicted = record.reached(Step::Evicting) || record.reached(Step::Guarded);
    let pods = record.node.as_ref().map(|_| match (record.reached(Step::Evicted), may_have_evicted) {
        (true, _) => "its pods are gone",
        (_, true) => "some of its pods may have been evicted",
        _ => "no pod was evicted",
    });
    let parts = Vec::from_iter([cordon, Some(traffic), pods].into_iter().flatten());
    Some(format!("{} is left as it stands: {}.", record.instance, parts.join("; ")))
}

pub(crate) async fn extend(
    Session { offramp, out, .. }: &Session,
    node: NodeName,
    by: SignedDuration,
) -> Result<bool, Error> {
    let instance = nodes::resolve(offramp, &[node]).await?.remove(0);
    let (before, Record { deadline, .. }) = by_hand::extend(offramp, &instance, by).await?;
    let added = deadline.duration_since(before);
    out.result(
        &json!({"instance": instance, "deadline": deadline, "previous_deadline": before}),
        &[],
        || {
            let left = spoken(deadline.duration_since(offramp.clock.now()));
            line(format!(
                "Gave {instance} {} more. Its deadline is now {deadline:.0}, in {left}.",
                spoken(added)
            ));
        },
    );
    if added < by {
        out.warn(format!(
            "that is less than {}: Auto Scaling lets its lifecycle hook hold it no longer",
            spoken(by)
        ));
    }
    Ok(true)
}
