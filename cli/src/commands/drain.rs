//! `drain` and `extend`.

use std::collections::BTreeSet;

use jiff::SignedDuration;
use offramp_core::{
    command::{ByHand, NodeName, Summary, spoken},
    drain::{
        board::Board,
        model::{Outcome, Reason, Record, Report, Step},
    },
    ids::InstanceId,
};
use offramp_shared::{Error, command, drain::by_hand};
use serde_json::json;

use super::{plan, status};
use crate::{
    args::Nodes,
    interrupt,
    output::{HEADING, can_ask, line, note, one_or_all, styled},
    session::Session,
};

pub async fn run(session: &Session, nodes: &Nodes, keep_last: bool, yes: bool) -> Result<bool, Error> {
    let Session { offramp, out, .. } = session;
    let (instances, keep_last) = (session.instances(nodes).await?, keep_last || !nodes.is_one());
    out.pause();
    session.note_if_no_cluster();
    let mut narrator =
        Narrator { session, several: !nodes.is_one(), cautioned: BTreeSet::new(), began: false };
    if !yes && can_ask() {
        narrator.cautioned = ask(session, &instances, keep_last).await?;
    }

    let mut board = Board::new(offramp.settings.clone());
    if keep_last {
        board.keep_last();
    }
    out.progress("checking our rights");
    let cancelled = async {
        interrupt::caught().await;
        out.milestone("stopping; press Ctrl-C again to leave at once");
    };
    let drained = by_hand::drain(offramp, &instances, board, cancelled, |board, reports| {
        narrator.tell(board, &reports)
    })
    .await;
    out.pause();
    let ids = Vec::from_iter(instances.iter().map(InstanceId::as_str)).join(" ");
    let undo = format!("To undo it: {}", session.suggest(format_args!("restore {ids}")));
    if drained.is_err() && narrator.began {
        note(&undo);
    }
    let records = drained?;

    let summary = |record: &Record| Summary::new(record.clone(), &ByHand::default(), offramp.clock.now());
    let value = one_or_all(nodes.is_one(), records.iter().map(|record| json!(summary(record))));
    out.result(&value, &[], || {
        for record in &records {
            if !nodes.is_one() {
                styled(HEADING, status::title(&summary(record)));
            }
            status::conclusion(&summary(record));
            left_as(record).into_iter().for_each(line);
        }
        line(&undo);
    });
    if out.is_json() && interrupt::was_caught() {
        records.iter().filter_map(left_as).chain([undo]).for_each(note);
    }
    Ok(records.iter().all(|record| record.outcome == Some(Outcome::Clean)))
}

/// Shows the plan, and fails unless the operator agrees. Gives the cautions that were shown.
async fn ask(
    session: &Session,
    instances: &[InstanceId],
    keep_last: bool,
) -> Result<BTreeSet<String>, Error> {
    let previews = plan::read(session, instances).await?;
    session.out.pause();
    plan::show_all(&previews, |_| None);
    BTreeSet::from_iter(plan::failures(&previews))
        .iter()
        .for_each(|it| session.out.warn(format!("this plan is partial: {it}")));
    if previews.iter().flat_map(|it| &it.plan.balancers).any(|it| it.last_healthy) {
        let wait = spoken(session.offramp.settings.last_target_wait);
        let then = if keep_last {
            "stays in its load balancers"
        } else {
            "leaves all the same; --keep-last would keep it"
        };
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
    began: bool,
}

impl Narrator<'_> {
    fn tell(&mut self, board: &Board, reports: &[Report]) {
        let (out, now) = (&self.session.out, self.session.offramp.clock.now());
        let whose =
            |instance: &InstanceId| if self.several { format!("{instance}: ") } else { String::new() };
        let mut pods_are_known = false;
        for report in reports {
            if let Report::Step { instance, step } = report {
                out.milestone(format!("{} {}{step}", now.strftime("%T"), whose(instance)));
                self.began = true;
                pods_are_known |= matches!(step, Step::Cordoned | Step::Found | Step::Evicting);
            }
        }
        if pods_are_known {
            let cautions = board.previews(now).into_iter().flat_map(|it| it.cautions);
            cautions.filter(|it| self.cautioned.insert(it.clone())).for_each(|it| out.warn(it));
        }
        let first = board
            .blockers(now)
            .into_iter()
            .find_map(|(instance, all)| Some((instance, all.into_iter().next()?)));
        first
            .into_iter()
            .for_each(|(instance, blocker)| out.progress(format!("{}{blocker}", whose(instance))));
    }
}

/// The state of a node whose drain stopped short.
fn left_as(record: &Record) -> Option<String> {
    if record.outcome == Some(Outcome::Clean) || record.reason == Some(Reason::CalledOff) {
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

pub async fn extend(
    Session { offramp, out, .. }: &Session,
    node: NodeName,
    by: SignedDuration,
) -> Result<bool, Error> {
    let instance = command::resolve(offramp, &[node]).await?.remove(0);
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
