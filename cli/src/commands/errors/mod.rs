//! `errors`. Its own services' SDK crates are here, so that no function carries them.

mod cloudtrail;
mod cloudwatch;
mod history;
mod report;
mod view;

use std::{cell::Cell, time::Duration};

use futures::{StreamExt, stream};
use offramp_cli_rules::{
    errors::{Comparison, Departure, LoadBalancer, Period, Sources},
    times::Window,
};
use offramp_model::drain::Previous;
use offramp_shared::{
    Error,
    aws::{AwsError, Fault, configure},
};

use self::{
    cloudtrail::CloudTrail,
    cloudwatch::CloudWatch,
    report::{Judged, Report},
};
use crate::{Failure, args::ErrorsQuery, commands::errors::history::History, output::note, session::Session};

/// For a page of 100,800 points.
const TIMEOUT: Duration = Duration::from_secs(30);
/// Enough to use our share of CloudWatch's limit. Each holds a page in memory.
const READS_AT_ONCE: usize = 4;

pub(crate) async fn run(
    session @ Session { offramp, out, .. }: &Session,
    query: ErrorsQuery,
) -> Result<bool, Failure> {
    let (clock, share) = (&offramp.clock, offramp.settings.api_share_percent);
    let period = Window::new(query.since, query.until, clock.now())
        .and_then(|window| Period::new(window, clock.now()))
        .map_err(|bad| Failure::Usage(bad.to_string()))?;
    if period.is_cut() {
        note(format!(
            "CloudWatch keeps minutes for 15 days, so all before {:.0} is left out",
            period.start()
        ));
    }
    let sdk = configure(&session.sdk, TIMEOUT);
    let (history, mut failures) = (History::new(&sdk, share, clock), Vec::new());
    out.progress("listing the load balancers");
    let balancers = balancers(session, &history, query.balancer.as_deref(), &mut failures).await?;
    if balancers.is_empty() {
        let say = || view::no_balancers(failures.is_empty());
        return Ok(out.result(&Report::new(&[], &failures), &failures, say));
    }

    let (cloudwatch, cloudtrail) = (CloudWatch::new(&sdk, share, clock), CloudTrail::new(&sdk, share, clock));
    let (balancers_read, events_read) = (Cell::new(0), Cell::new(0));
    let count = |counter: &Cell<usize>, more: usize| {
        counter.set(counter.get() + more);
        let (read, all, events) = (balancers_read.get(), balancers.len(), events_read.get());
        out.progress(format_args!(
            "read {read} of {all} load balancers' errors, and {events} of CloudTrail's events"
        ));
    };
    count(&balancers_read, 0);
    let errors = stream::iter(&balancers).map(|it| cloudwatch.errors(it, period)).buffered(READS_AT_ONCE);
    let (errors, scale_ins, terminations, records) = tokio::join!(
        errors.inspect(|_| count(&balancers_read, 1)).collect::<Vec<_>>(),
        history.scale_ins(&offramp.ec2, offramp.settings.vpc().map_err(Error::from)?, period),
        cloudtrail.departures(period, |events| count(&events_read, events)),
        records(session),
    );

    let (mut departures, mut unread) = (Vec::new(), Vec::new());
    let scale_ins = scale_ins.map(|all| all.into_iter().map(Ok).collect());
    for (sources, read) in [("asg/*", scale_ins), ("caller/*", terminations), ("offramp/*", records)] {
        let before = failures.len();
        for departure in keep(&mut failures, read).into_iter().flatten() {
            departures.extend(departure.map_err(|why| failures.push(why)));
        }
        unread.extend((failures.len() > before).then_some(sources));
    }
    out.progress("comparing");
    let sources = Sources::new(departures, period);
    let comparison = Comparison::new(&sources, period, balancers.len());
    let judged =
        Vec::from_iter(balancers.iter().zip(errors).map(|(balancer, errors)| {
            Judged::new(balancer, keep(&mut failures, errors), &comparison, &unread)
        }));
    let show = || view::show(session, period, &sources, &judged);
    Ok(out.result(&Report::new(&judged, &failures), &failures, show) && !judged.iter().any(Judged::follows))
}

/// The VPC's, or those with this name.
async fn balancers(
    Session { offramp, .. }: &Session,
    history: &History,
    name: Option<&str>,
    failures: &mut Vec<String>,
) -> Result<Vec<LoadBalancer>, Error> {
    let vpc = offramp.settings.vpc()?;
    let (current, classic, groups) =
        tokio::join!(history.balancers(vpc), history.classic_balancers(vpc), history.target_groups());
    let mut all = Vec::from_iter([current, classic].into_iter().flat_map(|it| keep(failures, it)).flatten());
    let mut groups = keep(failures, groups).unwrap_or_default();
    all.iter_mut().for_each(|it| it.target_groups = groups.remove(&it.id).unwrap_or_default());
    all.retain(|it| name.is_none_or(|name| it.is_called(name)));
    all.sort_by(|a, b| a.name.cmp(&b.name));
    if all.is_empty() && failures.is_empty() {
        offramp.ec2.require_vpc(vpc).await?;
        if let Some(name) = name {
            return Err(Error::Refused(format!(
                "{vpc} has no load balancer called {name:?}, or with such a target group"
            )));
        }
    }
    Ok(all)
}

/// The departures in the stack's table, or why one cannot be read. With no stack there are none.
async fn records(Session { offramp, .. }: &Session) -> Result<Vec<Result<Departure, String>>, AwsError> {
    let Ok(store) = offramp.store() else { return Ok(Vec::new()) };
    let departure = |instance, stored| match stored {
        Previous::Record { record, .. } => Departure::of_record(&record).map(Ok),
        Previous::Unreadable { id, why } => {
            Some(Err(format!("cannot read the record {id} of {instance}: {why}")))
        }
        Previous::None => None,
    };
    store.records().scan(departure).await
}

/// Keeps a failure for the report. Only a denial names its right by itself.
fn keep<T>(failures: &mut Vec<String>, read: Result<T, AwsError>) -> Option<T> {
    let describe = |error: AwsError| match error.fault {
        Fault::Denied => error.to_string(),
        _ => format!("{error} (calling {})", error.action),
    };
    read.map_err(|error| failures.push(describe(error))).ok()
}
