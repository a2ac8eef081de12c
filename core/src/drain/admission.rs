//! From notices to departures: which are new, which go on from a record, and which start nothing.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};

use super::{
    Action, Board, Cause, Notice, Outcome, Record, Stage, Step,
    departure::{Departure, Errand},
};
use crate::{
    ids::InstanceId,
    scaling::{Hook, MAX_DRAIN_TAG},
    seconds,
    settings::{Settings, whole_number},
};

/// Left before the hook's global timeout: enough for a crash and the next minute's invocation.
const GLOBAL_TIMEOUT_MARGIN: SignedDuration = seconds(120);
/// A heartbeat is also how we learn that an action ended without us.
const LONGEST_HEARTBEAT_GAP: SignedDuration = seconds(60);
/// How long after a spot deadline a hook still belongs to that departure.
const HOOK_AFTER_SPOT: SignedDuration = seconds(600);

/// What a group's settings mean for its departures.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Terms {
    pub hook: Option<Hook>,
    /// The value of the group's `offramp/max-drain-seconds` tag.
    pub max_drain_tag: Option<String>,
}

#[derive(Debug, Clone)]
pub enum Previous {
    None,
    Unreadable { id: String, why: String },
    Record { record: Box<Record>, revision: u64 },
}

#[derive(Debug, Clone)]
pub struct Arrival {
    pub live: Vec<Notice>,
    /// Notices of lifecycle actions that have ended.
    pub dead: Vec<Notice>,
    pub previous: Previous,
    pub terms: Terms,
}

impl Terms {
    pub(super) fn deadline(&self, notice: &Notice, settings: &Settings) -> Timestamp {
        let tagged = self.max_drain_tag.as_deref().and_then(|tag| whole_number(tag, 1));
        let ours = notice.at + tagged.map_or(settings.max_drain, seconds);
        match (&notice.cause, self.hook) {
            (Cause::Spot { reclaim_at, .. }, _) => ours.min(*reclaim_at),
            // The action is live, so it began at most one heartbeat timeout before the notice.
            (Cause::Hook(_), Some(hook)) => {
                let left = seconds(hook.global_seconds.saturating_sub(hook.heartbeat_seconds));
                ours.min(notice.at + left - GLOBAL_TIMEOUT_MARGIN.min(left / 10))
            }
            _ => ours,
        }
    }
}

/// One instance's notices in the table.
#[derive(Debug, Default)]
pub(super) struct Mail {
    pub notices: Vec<Notice>,
    /// Keys of the notices that only await deletion.
    pub spent: BTreeSet<String>,
    pub errand: Errand,
    /// When its last departure left the board. An admission from before then saw a world that is gone.
    pub vacated: Option<Timestamp>,
}

impl Board {
    pub(super) fn deliver(&mut self, notices: Vec<Notice>) {
        let mut by_instance: BTreeMap<InstanceId, Vec<Notice>> = BTreeMap::new();
        for notice in notices {
            by_instance.entry(notice.instance.clone()).or_default().push(notice);
        }
        self.mail.values_mut().for_each(|mail| mail.notices.clear());
        for (instance, notices) in by_instance {
            self.mail.entry(instance).or_default().notices = notices;
        }
    }

    pub(super) fn plan_admissions(&mut self, now: Timestamp, actions: &mut Vec<Action>) {
        for (instance, mail) in self.mail.iter_mut().filter(|(_, mail)| !mail.notices.is_empty()) {
            let departure = self.departures.get(instance);
            let unheld = |notice: &&Notice| departure.is_none_or(|it| !it.record.holds(notice));
            let (spent, new): (Vec<_>, Vec<_>) =
                mail.notices.iter().filter(unheld).cloned().partition(|it| mail.spent.contains(&it.key()));
            let admits = !new.is_empty() && departure.is_none_or(Departure::is_working);
            if mail.errand.start(admits || !spent.is_empty(), now) {
                let instance = instance.clone();
                actions.push(match admits {
                    true => Action::Admit { instance, notices: new },
                    false => Action::Discard { instance, notices: spent },
                });
            }
        }
    }

    pub(super) fn arrive(
        &mut self,
        instance: &InstanceId,
        arrival: Arrival,
        began: Timestamp,
        now: Timestamp,
    ) {
        let Arrival { mut live, dead, previous, terms } = arrival;
        let mail = self.mail.entry(instance.clone()).or_default();
        if mail.vacated.is_some_and(|vacated| vacated >= began) {
            return;
        }
        live.sort_by_key(|notice| notice.at);
        if !self.departures.contains_key(instance) {
            if let Previous::Record { record, .. } = &previous
                && record.reached(Step::Completed)
            {
                let repeats = |notice: &mut Notice| notice.action().is_none() && record.holds(notice);
                mail.spent.extend(live.extract_if(.., repeats).map(|notice| notice.key()));
            }
            if let Some((record, loaded)) = open(previous, &live, &dead, &terms, &self.settings, now) {
                self.seat(Departure::new(record, loaded, self.has_cluster, now));
            }
        }
        let mail = self.mail.entry(instance.clone()).or_default();
        mail.spent.extend(dead.iter().map(Notice::key));
        if let Some(departure) = self.departures.get_mut(instance) {
            departure.take_notices(live, &dead, &terms, &self.settings, began, now);
        }
    }
}

/// The record that these notices go on from or begin, and its revision in the table.
fn open(
    previous: Previous,
    live: &[Notice],
    dead: &[Notice],
    terms: &Terms,
    settings: &Settings,
    now: Timestamp,
) -> Option<(Record, u64)> {
    let begin = |after: Option<&str>| {
        let first = live.first()?;
        Some(Record::new(first.clone(), after, terms.deadline(first, settings)))
    };
    let (mut last, revision) = match previous {
        Previous::None => return Some((begin(None)?, 0)),
        Previous::Unreadable { id, why } => {
            let mut record = begin(Some(&id))?;
            record.blind_since = Some(now);
            record.warn(format!("drained afresh, as its earlier record cannot be read: {why}"));
            return Some((record, 0));
        }
        Previous::Record { record, revision } => (*record, revision),
    };
    // Notices are deleted only once their record is closed, so an open record is ours if they remain.
    if !last.reached(Step::Completed) && live.iter().chain(dead).any(|notice| last.holds(notice)) {
        return Some((last, revision));
    }
    let follows_spot = |at: Timestamp| last.reclaim_at().is_some_and(|end| at <= end + HOOK_AFTER_SPOT);
    if last.action().is_none() && live.iter().any(|it| it.action().is_some() && follows_spot(it.at)) {
        last.steps.remove(&Step::Completed);
        last.outcome = None;
        return Some((last, revision));
    }
    let mut record = begin(Some(&last.id))?;
    if last.is_restorable() {
        // An NLB that `offramp drain` left may still be settling, and `restore` needs every target.
        record.balancers = last.balancers;
        for membership in record.balancers.values_mut().filter(|it| it.stage == Stage::Gone) {
            (membership.stage, membership.ours, membership.removals) = (Stage::Draining, false, 0);
        }
    }
    Some((record, 0))
}

impl Departure {
    fn take_notices(
        &mut self,
        live: Vec<Notice>,
        dead: &[Notice],
        terms: &Terms,
        settings: &Settings,
        began: Timestamp,
        now: Timestamp,
    ) {
        let token = self.record.action().and_then(|action| action.token.clone());
        let is_later_action = |notice: &Notice| {
            let its = notice.action().and_then(|action| action.token.as_ref());
            token.is_some() && its.is_some() && its != token.as_ref()
        };
        if dead.iter().any(|notice| self.record.holds(notice)) || live.iter().any(is_later_action) {
            return self.conclude(Outcome::Gone, now);
        }
        if let Some(hook) = terms.hook {
            self.heartbeat_every = (seconds(hook.heartbeat_seconds) / 4).min(LONGEST_HEARTBEAT_GAP);
        }
        if let Some(tag) = terms.max_drain_tag.as_deref().filter(|tag| whole_number(tag, 1).is_none()) {
            self.record.warn(format!("ignored the tag {MAX_DRAIN_TAG}={tag:?}: not a whole number from 1"));
        }
        for notice in live {
            if notice.action().is_some() && !self.heartbeat.busy {
                self.heartbeat.finish(Ok(()), began, now);
            }
            if !self.record.holds(&notice) {
                self.record.deadline = self.record.deadline.min(terms.deadline(&notice, settings));
                self.record.notices.push(notice);
                self.touch();
            }
        }
    }
}
