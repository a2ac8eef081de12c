//! `status`.

mod read;

use jiff::Timestamp;
use offramp_cli_rules::{
    history::{Filter, Hold, Listing, Moment, Pod, Stalled, Summary},
    times::{Window, spoken},
};
use offramp_model::{
    drain::{Outcome, PodProgress, Reason, State},
    node::Sign,
};
use offramp_shared::Error;

use self::read::Status;
use crate::{
    Failure,
    args::StatusQuery,
    output::{BAD, GOOD, HEADING, NOTE, labelled, line, note, styled, table},
    session::Session,
};

/// Of past drains, in the table for people.
const MOST_SHOWN: usize = 30;

pub(crate) async fn run(
    session @ Session { offramp, out, .. }: &Session,
    query: StatusQuery,
) -> Result<bool, Failure> {
    let (now, deployment, node) = (offramp.clock.now(), session.stack.deployment(), query.node.as_ref());
    let window = Window::new(query.since, query.until, now).map_err(|bad| Failure::Usage(bad.to_string()))?;
    let filter = Filter::new(window, query.balancer.as_deref(), query.outcome);
    let shows_all = out.is_json() || node.is_some() || query.since.is_some();
    let limit = query.limit.unwrap_or(if shows_all { usize::MAX } else { MOST_SHOWN });
    out.progress("reading the table");
    if query.observed {
        return Ok(super::observed::run(session, node, &filter, limit).await?);
    }
    let status = Status::read(offramp, deployment, node, &filter, limit).await?;

    let is_unrecorded = node.is_some() && status.on_record == 0 && status.failures.is_empty();
    let whole = (is_unrecorded && out.is_json())
        || out.result(&status.drains.all(), &status.failures, || {
            status.stalled.iter().for_each(|it| show_stalled(it, session));
            for it in &status.new_holds {
                styled(HEADING, format!("{} ({}): drain has yet to take it on", it.instance(), it.node()));
                show_hold(it.sign(), it.cap(), now);
            }
            match node {
                Some(_) if is_unrecorded => {}
                Some(_) if status.drains.total() > 0 => {
                    status.drains.all().into_iter().for_each(|it| timeline(it, now))
                }
                _ => overview(&status.drains, &filter, now),
            }
        });
    out.pause();
    // The list is of records, each with a deadline and a timeline, and programs count on that.
    status
        .stalled
        .iter()
        .filter(|_| out.is_json())
        .for_each(|it| out.warn(format!("{}: {}", stalled(it), session.pasteable(&it.cause))));
    if let Some(it) = deployment.filter(|it| it.is_silent(now)) {
        out.warn(format!("drain should run every minute, and last did at {:.0}", it.stored_at()));
    }
    if let Some(first) = status.unchecked.first() {
        note(format!("only the records are sure to be shown: {first}"));
    }
    match node.filter(|_| is_unrecorded) {
        Some(node) => {
            Err(Error::Refused(format!("{node} has no drain on record; records are kept for 30 days")).into())
        }
        None => Ok(whole),
    }
}

fn stalled(Stalled { instance, group, .. }: &Stalled) -> String {
    format!("{instance} waits in a lifecycle hook of {group}, with no drain")
}

fn show_stalled(it: &Stalled, session: &Session) {
    styled(BAD, stalled(it));
    labelled(NOTE, "  cause:", session.pasteable(&it.cause));
    labelled(NOTE, "  to let it go undrained:", session.suggest(format_args!("release {}", it.instance)));
}

fn overview(drains: &Listing, filter: &Filter, now: Timestamp) {
    let is_filtered = *filter != Filter::default();
    if drains.running().len() == 0 && !is_filtered {
        line("No drain is under way.");
    }
    for drain in drains.running() {
        styled(HEADING, format!("{}: {}", title(drain), drain.trigger));
        show_waits(drain, now);
        show_pod_counts(&drain.pods);
    }
    if drains.past().len() > 0 {
        if drains.running().len() > 0 || !is_filtered {
            line("");
        }
        let rows = drains.past().map(|it| {
            [
                format!("{:.0}", it.started),
                it.instance.to_string(),
                it.node.clone().unwrap_or("-".into()),
                it.trigger.to_string(),
                it.state.to_string(),
                took(it),
                remark(it),
            ]
        });
        table(["STARTED", "INSTANCE", "NODE", "TRIGGER", "OUTCOME", "TOOK", "REMARK"], rows);
    }
    if drains.left_out() > 0 {
        line(format!("and {} older; --since, --limit or --json shows more", drains.left_out()));
    }
    if is_filtered || drains.left_out() > 0 {
        line(tally(drains, filter));
    }
}

/// Says back what was asked, so that a time which was read in another zone or on another day shows.
fn tally(drains: &Listing, filter: &Filter) -> String {
    let (window, counts) =
        (filter.window(), Vec::from_iter(drains.counts().map(|(state, count)| format!("{count} {state}"))));
    let asked = [
        filter.balancer().map(|name| format!(" from {name}")),
        window.since().map(|time| format!(" since {time:.0}")),
        window.until().map(|time| format!(" until {time:.0}")),
    ];
    let counts = if counts.is_empty() { "none matches".to_owned() } else { counts.join(", ") };
    format!("Drains{}: {counts}.", String::from_iter(asked.into_iter().flatten()))
}

pub(crate) fn title(Summary { instance, node, .. }: &Summary) -> String {
    node.as_ref().map_or(instance.to_string(), |node| format!("{instance} ({node})"))
}

fn took(drain: &Summary) -> String {
    spoken(drain.last_active(drain.started).duration_since(drain.started))
}

fn why(drain: &Summary) -> Option<String> {
    drain.reason.filter(|it| it.outcome() != Outcome::Clean).map(|it| it.to_string())
}

fn remark(drain: &Summary) -> String {
    let first = drain.blockers.first().or(drain.warnings.first()).cloned();
    Vec::from_iter(why(drain).into_iter().chain(first)).join("; ")
}

fn when(time: Timestamp, now: Timestamp) -> String {
    let gap = spoken(time.duration_since(now).abs());
    if time < now { format!("{time:.0}, {gap} ago") } else { format!("{time:.0}, in {gap}") }
}

fn show_waits(drain: &Summary, now: Timestamp) {
    let age = spoken(now.duration_since(drain.started));
    line(format!("  under way for {age}; its deadline is {}", when(drain.deadline, now)));
    if let Some(Hold { sign, until, .. }) = drain.hold.filter(|it| now < it.until && !drain.has_hook) {
        show_hold(sign, until, now);
    }
    drain.blockers.iter().for_each(|blocker| labelled(NOTE, "  waits:", blocker));
}

fn show_hold(sign: Sign, until: Timestamp, now: Timestamp) {
    let party = match sign {
        Sign::Autoscaler => "Cluster Autoscaler",
        Sign::Deletion => "whoever deleted the Node",
        _ => "whoever cordoned the Node",
    };
    labelled(NOTE, "  hold:", format!("the gate has {party} wait, at most until {}", when(until, now)));
}

fn progress(pod: &Pod) -> &'static str {
    match pod.progress {
        PodProgress::Stopping => "stopping",
        PodProgress::Gone => "gone",
        _ => "running",
    }
}

fn show_pod_counts(pods: &[Pod]) {
    let mut states: Vec<&str> = pods.iter().map(progress).collect();
    states.sort_by(|a, b| b.cmp(a));
    let counts =
        Vec::from_iter(states.chunk_by(|a, b| a == b).map(|alike| format!("{} {}", alike.len(), alike[0])));
    if !counts.is_empty() {
        line(format!("  pods: {}", counts.join(", ")));
    }
}

fn timeline(drain: &Summary, now: Timestamp) {
    styled(HEADING, format!("{}: {}, {:.0}", title(drain), drain.trigger, drain.started));
    for Moment { at, step, .. } in &drain.timeline {
        line(format!("{:>8.1} s  {step}", at.duration_since(drain.started).as_secs_f64()));
    }
    if !drain.balancers.is_empty() {
        line(format!("load balancers: {}", drain.balancers.join(", ")));
    }
    if !drain.pods.is_empty() {
        let delete_at = |pod: &Pod| pod.delete_at.map(|at| when(at, now)).unwrap_or_default();
        let rows = drain.pods.iter().map(|pod| [pod.name.clone(), progress(pod).to_owned(), delete_at(pod)]);
        table(["POD", "STATE", "WILL BE DELETED"], rows);
    }
    for pod in drain.pods.iter().filter(|it| !it.target_groups.is_empty()) {
        let groups = Vec::from_iter(pod.target_groups.iter().map(String::as_str)).join(", ");
        line(format!("pod {} is an ip target of {groups}", pod.name));
    }
    for pod in &drain.pods {
        if let Some(surge) = pod.surge {
            line(format!("pod {}: {}", pod.name, surge.describe()));
        }
    }
    if drain.state == State::Running {
        styled(NOTE, "running");
        show_waits(drain, now);
        drain.warnings.iter().for_each(|warning| labelled(NOTE, "warning:", warning));
    } else {
        conclusion(drain);
    }
    line("");
}

/// Of a drain that is over.
pub(crate) fn conclusion(drain: &Summary) {
    let why = why(drain).map(|why| format!(": {why}")).unwrap_or_default();
    match drain.outcome {
        Some(Outcome::Clean) => labelled(GOOD, "clean", format!("in {}", took(drain))),
        // These count as forced, but a drain by hand forces nothing.
        Some(_) if matches!(drain.reason, Some(Reason::Unfinished | Reason::KeptLastTarget)) => {
            labelled(BAD, "stopped", format!("after {}{why}", took(drain)));
        }
        Some(outcome) => labelled(BAD, &outcome.to_string(), format!("after {}{why}", took(drain))),
        None => labelled(NOTE, "unfinished:", "nothing is working on it any more"),
    }
    drain.blockers.iter().for_each(|blocker| labelled(BAD, "blocker:", blocker));
    drain.warnings.iter().for_each(|warning| labelled(NOTE, "warning:", warning));
}
