//! The loop between the board and the world.
//!
//! Every action runs as its own future, so a heartbeat never queues behind a load balancer call. None is
//! spawned: dropping the worker stops them all, just as a kill would.

use std::pin::pin;

use futures::{FutureExt, Stream, StreamExt, future::BoxFuture};
use jiff::{SignedDuration, Timestamp};
use offramp_engine::{
    action::{Action, Finished, Observation, Report},
    board::Board,
};
use offramp_model::{drain::Outcome, seconds};
use offramp_shared::{Error, telemetry};
use tracing::{info, warn};

use crate::{
    node_events::NodeEvents,
    runner::{Runner, Running},
};

pub(super) const LOOK_FOR_NOTICES: SignedDuration = seconds(2);

pub(super) struct Worker<'a> {
    runner: &'a Runner<'a>,
    /// When to stop starting new work.
    closing: Timestamp,
    cancelled: BoxFuture<'a, ()>,
}

impl<'a> Worker<'a> {
    pub(super) fn new(runner: &'a Runner<'a>, closing: Timestamp) -> Self {
        Self { runner, closing, cancelled: std::future::pending().boxed() }
    }

    /// Once `cancelled` is ready, every departure ends where it stands.
    pub(super) fn until(self, cancelled: BoxFuture<'a, ()>) -> Self {
        Self { cancelled, ..self }
    }

    /// Works until the board is empty or it is closing time. `first` and `later` are looks at who is leaving.
    pub(super) async fn run(
        self,
        board: &mut Board,
        first: Observation,
        later: impl Stream<Item = Observation>,
        mut watch: impl FnMut(&Board, Vec<Report>),
    ) -> Result<(), Error> {
        let Self { runner, mut closing, cancelled } = self;
        let (offramp, clock) = (runner.offramp(), &runner.offramp().clock);
        let (mut later, mut cancelled) = (pin!(later), cancelled.fuse());
        let (mut running, mut events) = (Running::new(), NodeEvents::new(offramp));
        board.observe(first, clock.now(), clock.now());
        loop {
            let now = clock.now();
            if now >= closing {
                board.wind_down(now);
            }
            let decision = board.decide(offramp.elb.budgets(), now);
            let (mut reports, mut calls) = (Vec::new(), Vec::new());
            for action in decision.actions {
                match action {
                    Action::Report(Report::Event(event)) => events.push(event),
                    Action::Report(report) => reports.push(report),
                    call => calls.push(call),
                }
            }
            runner.start(calls, now, &mut running);
            for report in &reports {
                log(report, now);
            }
            watch(board, reports);

            if running.is_empty() && events.is_empty() && (board.is_empty() || now >= closing) {
                return Error::if_any(board.failures().cloned().chain(runner.undiscarded()).collect());
            }
            let rested = now + board.rest();
            let mut wake = decision.wake.max(rested);
            loop {
                tokio::select! {
                    biased;
                    Some(done) = running.next() => {
                        if let Some((observation, began)) = done {
                            board.observe(observation, began, clock.now());
                        }
                    }
                    Some(inbox) = later.next() => board.observe(inbox, now, clock.now()),
                    Some(()) = events.next() => if !events.is_empty() { continue },
                    () = &mut cancelled => {
                        closing = clock.now();
                        board.cancel(closing);
                    }
                    () = clock.sleep_until(wake) => break,
                }
                wake = rested;
            }
        }
    }
}

fn log(report: &Report, now: Timestamp) {
    match report {
        Report::Step { instance, step } => info!(%instance, "{step}"),
        Report::PastHalfItsDeadline { instance, blockers } => {
            warn!(%instance, blockers = blockers.join("; "), "past half its deadline");
            telemetry::count(now, "DrainsPastHalfDeadline");
        }
        Report::Finished(Finished {
            instance,
            outcome,
            reason,
            trigger,
            seconds,
            balancers,
            blockers,
            warnings,
            counts,
            counts_as_at_risk,
        }) => {
            let (blockers, warnings) =
                (blockers.join("; "), Vec::from_iter(warnings.iter().cloned()).join("; "));
            let reason = serde_json::json!(reason);
            info!(%instance, %outcome, reason = reason.as_str(), %trigger, seconds, balancers, blockers, warnings, "finished");
            let metric = match outcome {
                Outcome::Clean => "DrainsClean",
                Outcome::Forced => "DrainsForced",
                Outcome::Interrupted => "DrainsInterrupted",
                Outcome::Gone => "DrainsGone",
            };
            if *counts_as_at_risk {
                telemetry::count(now, "DrainsAtRisk");
            }
            if *counts {
                telemetry::metrics(now, &[(metric, 1.0), ("DrainSeconds", *seconds)]);
            }
        }
        Report::Event(_) => {}
    }
}
