//! Starts the replacement of a pod that is the last to serve, and waits for it, in the namespaces that ask for that.
//!
//! While this step waits, no later one takes the node out or lets a pod go. What it has done is written on the pod, so
//! any invocation can carry on. Once the departure has ended, the minute's run sees to a pod that is still released.

pub(crate) mod foreseen;
mod outlook;
mod wait;

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{BalancerId, NodeEvent, Record, Warning},
    node::Pod,
    seconds,
    surge::{Change, Changed, Surged},
};

use self::outlook::Outlook;
use crate::{
    action::{Action, Failure, Report},
    departure::{Context, Journal, LOOK_AGAIN, Leaver, Throttle},
    inventory::Query,
    recurring::{Recurring, Timing},
    wait::{Need, Progress},
};

/// How often to look at a released pod once the node has gone on. A rollout may end meanwhile.
const WATCH_RELEASED: SignedDuration = seconds(30);
/// A namespace's label is taken as read for this long, so that a stream of departures shares one listing.
const LABELS_LIFE: SignedDuration = seconds(10);
/// So that the rate limit can allow them all at once. Each is a read and a patch.
const MOST_AT_ONCE: usize = 10;

/// A change to make to a pod.
#[derive(Debug, Clone)]
pub struct PodChange {
    pub pod: Pod,
    pub change: Change,
    pub why: String,
}

#[derive(Debug, Default)]
pub(crate) struct Surge {
    /// Of the load balancers that lead here: whether the latest read showed a serving target that stays.
    covered: BTreeMap<BalancerId, bool>,
    /// The pods that may need a surge, or have had one.
    pods: Vec<(Pod, Outlook)>,
    /// The departure has gone on. A pod that becomes the last after that is left to the departure which made it so.
    is_over: bool,
    wanted: Vec<PodChange>,
    call: Recurring,
    changed_at: Timestamp,
    events: Vec<NodeEvent>,
}

pub(super) fn advance(leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
    leaver.surge.follow_released(&mut leaver.journal, cx.now);
    if !leaver.surge.is_over {
        wait::for_replacements(leaver, cx)?;
        leaver.surge.go_on(&mut leaver.journal, cx.now);
    }
    Ok(())
}

/// Works out the outlook of each pod that concerns it. A plan does this too.
pub(crate) fn assess(leaver: &mut Leaver, cx: &Context<'_>) {
    let (surge, asking) = (&leaver.surge, cx.inventory.surge_namespaces.answer());
    let mut pods = Vec::new();
    if !asking.is_empty() || !leaver.record().surges.is_empty() {
        let may_begin = !surge.is_over && !leaver.policy().is_urgent();
        for pod in leaver.pods.residents() {
            let is_candidate = may_begin && pod.is_evictable() && asking.contains(&pod.id.namespace);
            let state = surge.state(pod, leaver.record());
            let was_released = matches!(state, Some(Surged::Started | Surged::Replaced | Surged::Unfinished));
            if (is_candidate && pod.is_serving()) || was_released || pod.release.is_some() {
                pods.extend(outlook::of(pod, leaver, cx));
            }
        }
    }
    leaver.surge.pods = pods;
    leaver.surge.wanted.clear();
}

impl Surge {
    fn state(&self, pod: &Pod, record: &Record) -> Option<Surged> {
        record.surges.get(&pod.id.to_string()).copied()
    }

    fn is_covered(&self, id: &BalancerId) -> Option<bool> {
        self.covered.get(id).copied()
    }

    fn oldest_listing(&self, journal: &Journal) -> Timestamp {
        self.changed_at.max(journal.joined())
    }

    pub(crate) fn needs(&self, journal: &Journal, cx: &Context<'_>) -> Vec<Need> {
        let mut needs = Vec::new();
        if !self.is_over && !journal.policy().is_urgent() {
            needs.push(Need::Lookup(Query::SurgeNamespaces, journal.joined() - LABELS_LIFE));
        }
        let oldest = self.oldest_listing(journal);
        let again = oldest
            .max(cx.now - if self.is_over { WATCH_RELEASED } else { journal.times().patience(LOOK_AGAIN) });
        for (pod, outlook) in &self.pods {
            let namespace = || pod.id.namespace.clone();
            match outlook {
                Outlook::Unknown | Outlook::Covered => {
                    needs.push(Need::Lookup(Query::Pods(namespace()), oldest))
                }
                Outlook::Coming(_) => needs.push(Need::Lookup(Query::Pods(namespace()), again)),
                Outlook::Last | Outlook::Release(_) | Outlook::Never(_) | Outlook::Released { .. } => {
                    needs.push(Need::Lookup(Query::Pods(namespace()), again));
                    needs.push(Need::Lookup(Query::Owners(namespace()), again));
                    needs.push(Need::Lookup(Query::Budgets, journal.joined()));
                }
            }
        }
        needs
    }

    /// `stays`: the load balancer has a serving target that nobody is draining.
    pub(crate) fn on_read(&mut self, id: &BalancerId, stays: bool, cx: &Context<'_>) {
        let nobody_asks = cx.inventory.surge_namespaces.known().is_some_and(|asking| asking.is_empty());
        if !nobody_asks && !self.is_over {
            self.covered.insert(id.clone(), stays);
        }
    }

    /// Notes whose replacement serves, and undoes what cannot wait, at whichever step the departure is.
    fn follow_released(&mut self, journal: &mut Journal, now: Timestamp) {
        for (pod, outlook) in self.pods.clone() {
            let Outlook::Released { standing, is_last } = outlook else { continue };
            let state = self.state(&pod, journal.record());
            if state == Some(Surged::Refused) {
                continue;
            }
            if let Some((change, why)) = standing.remedy() {
                self.wanted.push(PodChange { pod, change, why });
            } else if !is_last && matches!(state, None | Some(Surged::Started)) {
                self.note(&pod, Surged::Replaced, "its replacement serves", journal, now);
            } else if state.is_none() {
                journal.note_surge(&pod.id, Surged::Started);
            }
        }
    }

    fn go_on(&mut self, journal: &mut Journal, now: Timestamp) {
        self.is_over = true;
        self.covered.clear();
        self.wanted.retain(|wanted| !matches!(wanted.change, Change::Release(_)));
        for (pod, outlook) in self.pods.clone() {
            match (self.state(&pod, journal.record()), outlook) {
                (Some(Surged::Started), _) => {
                    self.note(
                        &pod,
                        Surged::Unfinished,
                        "the drain goes on before its replacement serves",
                        journal,
                        now,
                    );
                }
                (None, Outlook::Never(never)) => self.refuse(&pod, &never.to_string(), journal, now),
                _ => {}
            }
        }
    }

    fn refuse(&mut self, pod: &Pod, why: &str, journal: &mut Journal, now: Timestamp) {
        self.note(
            pod,
            Surged::Refused,
            &format!("its replacement is not started first, since {why}"),
            journal,
            now,
        );
    }

    fn note(&mut self, pod: &Pod, state: Surged, words: &str, journal: &mut Journal, now: Timestamp) {
        journal.note_surge(&pod.id, state);
        let (message, warning) =
            (format!("pod {}: {words}", pod.id), !matches!(state, Surged::Started | Surged::Replaced));
        if warning {
            journal.warn(Warning::Surge(message.clone()));
        }
        if let Some(node) = journal.record().node.clone() {
            self.events.push(NodeEvent {
                node,
                at: now,
                reason: state.event_reason().into(),
                message,
                warning,
            });
        }
    }

    pub(crate) fn calls(&mut self, journal: &Journal, throttle: &mut Throttle) -> Vec<Action> {
        let mut calls =
            Vec::from_iter(self.events.drain(..).map(|event| Action::Report(Report::Event(event))));
        self.wanted.truncate(MOST_AT_ONCE);
        let requests = 2 * self.wanted.len() as u32;
        if requests > 0 && throttle.start(&mut self.call, requests, journal.policy().urgency).is_ok() {
            let changes = std::mem::take(&mut self.wanted);
            calls.push(Action::ChangePods { instance: journal.instance().clone(), changes });
        }
        calls
    }

    pub(crate) fn on_changed(
        &mut self,
        results: Vec<(PodChange, Result<Changed, Failure>)>,
        journal: &mut Journal,
        timing: Timing,
    ) {
        let (mut outcome, now) = (Ok(()), timing.now);
        for (PodChange { pod, change, why }, result) in results {
            match (change, result) {
                (_, Err(failure)) => outcome = Err(failure),
                (Change::Release(_), Ok(Changed::Done)) => {
                    self.note(
                        &pod,
                        Surged::Started,
                        &format!("its replacement is started first, since {why}"),
                        journal,
                        now,
                    );
                }
                (Change::Release(_), Ok(Changed::Refused(refusal))) => {
                    self.refuse(&pod, &refusal, journal, now)
                }
                (_, Ok(Changed::Done)) => {
                    self.note(
                        &pod,
                        Surged::Undone,
                        &format!("its surge is undone, since {why}"),
                        journal,
                        now,
                    );
                }
                (_, Ok(Changed::Refused(refusal))) => {
                    self.note(
                        &pod,
                        Surged::Refused,
                        &format!("its surge cannot be undone: {refusal}"),
                        journal,
                        now,
                    );
                }
            }
        }
        // A call that failed may still have worked.
        self.changed_at = now;
        self.call.finish(outcome, timing);
    }
}
