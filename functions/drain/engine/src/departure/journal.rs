//! A departure's record, and how much of it the table has. Every change to it is one of these.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{
        BalancerId, Listing, MOST_REMARKS, Membership, Notice, PodEntry, PodProgress, PodService, PodTarget,
        Reason, Record, Sightings, Step, Terms, Warning,
    },
    ids::InstanceId,
    node::PodId,
    rate::Urgency,
    seconds,
    settings::Settings,
    surge::Surged,
    verdict::{Evidence, Gap, Lags, Verdict, judge},
};

use super::Supply;
use crate::{
    action::{Action, Failure},
    policy::Policy,
    recurring::{Recurring, Timing},
    rules::deadline::{self, Timetable, patience},
};

/// Progress that nothing waits for is stored this often. A store is also how we learn of `offramp extend`.
const CHECKPOINT: SignedDuration = seconds(15);
/// And of `offramp restore`, which someone is waiting for.
const CHECKPOINT_BY_HAND: SignedDuration = seconds(4);

#[derive(Debug)]
pub(crate) struct Journal {
    record: Record,
    keep_last: bool,
    policy: Policy,
    /// The revision in the table when it was loaded.
    loaded: u64,
    /// Counts changes to the record; `saved` is the count that the table has.
    version: u32,
    saved: u32,
    /// The version that a step is waiting to see stored, and the one that cannot wait for others to gather.
    awaited: u32,
    pressing: u32,
    /// The version that lists its pods, and when that was written.
    listed: Option<(u32, Timestamp)>,
    /// The version with the latest sighting that an eviction would make impossible to repeat, and since when an eviction has
    /// waited for it.
    perishable: u32,
    perishable_awaited: Option<Timestamp>,
    lags: Lags,
    supply: Supply,
    save: Recurring,
    /// When this invocation took the departure on. Earlier reads say nothing of it.
    joined: Timestamp,

    checkpoint: Timestamp,
    decided_at: Option<Timestamp>,
    /// The overrides in the record whose DELETE has yet to be sent.
    intended: BTreeSet<String>,
}

impl Journal {
    pub(crate) fn new(mut record: Record, loaded: u64, keep_last: bool, lags: Lags, now: Timestamp) -> Self {
        if record.outcome.is_none() && record.noted.is_empty() && !record.warnings.is_empty() {
            // Before 0.3.0, a warning was only a line of text.
            record.warn(Warning::Gap(Gap::EarlierWarning));
        }
        Self {
            keep_last,
            policy: Policy::of(&record.notices, record.deadline, keep_last),
            loaded,
            version: 1,
            saved: 0,
            awaited: 1,
            pressing: 0,
            listed: None,
            perishable: 0,
            perishable_awaited: None,
            lags,
            supply: Supply::default(),
            save: Recurring::default(),
            joined: now,

            checkpoint: now,
            decided_at: record.outcome.is_some().then_some(now),
            intended: BTreeSet::new(),
            record,
        }
    }

    pub(crate) fn record(&self) -> &Record {
        &self.record
    }

    /// What was done, without what was only intended.
    pub(crate) fn into_record(self) -> Record {
        Record { overridden: &self.record.overridden - &self.intended, ..self.record }
    }

    pub(crate) fn instance(&self) -> &InstanceId {
        &self.record.instance
    }

    pub(crate) fn policy(&self) -> &Policy {
        &self.policy
    }

    pub(crate) fn times(&self) -> Timetable {
        Timetable::of(&self.record)
    }

    pub(crate) fn joined(&self) -> Timestamp {
        self.joined
    }

    /// Orders departures: those of spot warnings first, and then those that have waited longest.
    pub(crate) fn priority(&self) -> (Urgency, Timestamp) {
        (self.policy.urgency, self.record.noticed())
    }

    pub(crate) fn supply(&self) -> Supply {
        self.supply
    }

    pub(crate) fn note_supply(&mut self, supply: Supply) {
        self.supply = supply;
        if supply >= Supply::GroupClosed && !self.record.is_teardown {
            self.edit().is_teardown = true;
        }
    }

    pub(crate) fn is_working(&self) -> bool {
        self.record.outcome.is_none()
    }

    /// The change will be stored before long.
    fn edit(&mut self) -> &mut Record {
        self.version += 1;
        &mut self.record
    }

    /// Has the changes so far stored soon. Gives the version to look for with [`Self::has_stored`].
    pub(crate) fn store_soon(&mut self) -> u32 {
        self.awaited = self.version;
        self.version
    }

    pub(crate) fn has_stored(&self, version: u32) -> bool {
        self.saved >= version
    }

    pub(crate) fn is_stored(&self) -> bool {
        self.has_stored(self.version)
    }

    pub(crate) fn saving(&self) -> &Recurring {
        &self.save
    }

    pub(crate) fn reach(&mut self, step: Step, now: Timestamp) {
        if !self.record.reached(step) {
            self.edit().steps.insert(step, now);
        }
    }

    pub(crate) fn warn(&mut self, warning: Warning) {
        let is_new = self.record.warn(warning);
        if is_new {
            self.version += 1;
        }
    }

    /// Another invocation may have worked on it, and stopped pods that it had no time to list.
    pub(crate) fn inherit(&mut self, now: Timestamp) {
        if self.record.seen.listing.is_none() && self.record.pods.is_empty() && !self.record.is_hold_only() {
            self.record.pods_unlisted_until = Some(now);
        }
    }

    pub(crate) fn name_node(&mut self, name: &str) {
        self.edit().node = Some(name.to_owned());
    }

    pub(crate) fn note_blockers(&mut self, blockers: Vec<String>) {
        self.edit().blockers = blockers;
    }

    /// Says whether that is news.
    pub(crate) fn note_absence(&mut self, from: &BalancerId) -> bool {
        self.edit().absent_from.insert(from.fingerprint())
    }

    pub(crate) fn keep_absences(&mut self, keeps: impl Fn(&u64) -> bool) {
        self.edit().absent_from.retain(keeps);
    }

    /// It may have left that NLB just now, unseen.
    pub(crate) fn note_blindness(&mut self, of: &BalancerId, now: Timestamp) {
        self.edit().blind_since = Some(now);
        self.seen().left_unseen = Some(of.clone());
    }

    pub(crate) fn add_membership(&mut self, id: BalancerId, membership: Membership) {
        self.edit().balancers.insert(id, membership);
    }

    pub(crate) fn membership(&mut self, id: &BalancerId) -> Option<&mut Membership> {
        self.edit().balancers.get_mut(id)
    }

    /// The pods behind it have been picked to go first.
    pub(crate) fn explain(&mut self, id: BalancerId) {
        self.edit().explained.insert(id);
        self.store_soon();
    }

    pub(crate) fn claim_addresses(&mut self, addresses: BTreeSet<IpNet>) {
        self.edit().addresses = addresses;
    }

    pub(crate) fn retire_address(&mut self, address: IpAddr, now: Timestamp) {
        self.edit().retired_addresses.insert(address, now);
        self.store_soon();
    }

    pub(crate) fn pod(&mut self, uid: &str) -> &mut PodEntry {
        self.edit().pods.entry(uid.to_owned()).or_default()
    }

    /// What a pod was tied to when it stopped stays.
    pub(crate) fn tie(&mut self, uid: &str, mut ids: BTreeSet<BalancerId>, mut has_more: bool) {
        let Some(entry) = self.record.pods.get(uid) else { return };
        if entry.progress != PodProgress::Running {
            ids.extend(entry.tied_to.iter().flatten().cloned());
            has_more |= entry.has_more_ties;
        }
        if entry.tied_to.as_ref() != Some(&ids) || entry.has_more_ties != has_more {
            let entry = self.pod(uid);
            (entry.tied_to, entry.has_more_ties) = (Some(ids), has_more);
        }
    }

    pub(crate) fn pods_mut(&mut self) -> impl Iterator<Item = (&String, &mut PodEntry)> {
        self.edit().pods.iter_mut()
    }

    pub(crate) fn list_target(&mut self, uid: &str, target: PodTarget) {
        self.pod(uid).targets.push(target);
        self.note_perishable();
    }

    /// All the pod's routes are known. What was seen of a Service stays.
    pub(crate) fn note_routes(&mut self, uid: &str, mut services: Vec<PodService>, now: Timestamp) {
        let Some(entry) = self.record.pods.get(uid) else { return };
        if entry.has_stopped() && entry.searched_at.is_some() {
            return;
        }
        for service in &mut services {
            if let Some(known) = entry.services.iter().find(|known| known.name == service.name) {
                service.cover = known.cover;
            }
        }
        if entry.searched_at.is_none() || entry.services != services {
            let entry = self.pod(uid);
            entry.services = services;
            entry.searched_at.get_or_insert(now);
            self.note_perishable();
        }
    }

    pub(crate) fn note_surge(&mut self, pod: &PodId, state: Surged) {
        self.edit().surges.insert(pod.to_string(), state);
        self.store_soon();
    }

    pub(crate) fn seen(&mut self) -> &mut Sightings {
        &mut self.edit().seen
    }

    pub(crate) fn note_listing(&mut self, listing: Listing) {
        self.seen().listing = Some(listing);
    }

    /// The table should have the list before the Node is cordoned: a cordon of ours with no list shows lost work.
    pub(crate) fn note_first_list(&mut self, now: Timestamp) {
        self.listed = Some((self.version, now));
        self.pressing = self.version;
    }

    pub(crate) fn has_stored_list(&self) -> bool {
        self.listed.is_some_and(|(version, _)| self.has_stored(version))
    }

    /// Whether the list is stored, or the table has had its time.
    pub(crate) fn is_past_list(&self, now: Timestamp) -> bool {
        let is_overdue = |(_, written)| now >= written + self.times().patience(patience::TABLE);
        self.has_stored_list() || self.listed.is_some_and(is_overdue)
    }

    pub(crate) fn note_alive(&mut self, at: Timestamp) {
        if self.is_working() && self.record.seen.alive_at < Some(at) && self.record.seen.ended_by.is_none() {
            self.seen().alive_at = Some(at);
        }
    }

    pub(crate) fn note_ended(&mut self, by: Timestamp) {
        if self.is_working() && self.record.seen.ended_by.is_none() {
            self.seen().ended_by = Some(by);
        }
    }

    /// What the record says now could not be seen again once a pod has gone.
    pub(crate) fn note_perishable(&mut self) {
        self.perishable = self.version;
    }

    /// Has that stored, since a pod is to be evicted.
    pub(crate) fn press_for_eviction(&mut self, now: Timestamp) {
        self.pressing = self.pressing.max(self.perishable);
        if self.has_stored(self.perishable) {
            self.perishable_awaited = None;
        } else {
            self.perishable_awaited.get_or_insert(now);
        }
    }

    pub(crate) fn may_evict(&self, now: Timestamp) -> bool {
        self.perishable_awaited.is_none_or(|since| now >= since + self.times().patience(patience::TABLE))
    }

    pub(crate) fn lags(&self) -> Lags {
        self.lags
    }

    /// Gives the version to look for with [`Self::has_stored`].
    pub(crate) fn intend_override(&mut self, line: &str) -> u32 {
        let overridden = &self.record.overridden;
        if overridden.len() < MOST_REMARKS && !overridden.contains(line) {
            self.edit().overridden.insert(line.to_owned());
            self.intended.insert(line.to_owned());
        }
        self.pressing = self.version;
        self.version
    }

    /// Its DELETE has been sent.
    pub(crate) fn confirm_override(&mut self, line: &str) {
        self.intended.remove(line);
    }

    pub(crate) fn withdraw_override(&mut self, line: &str) {
        if let Some(line) = self.intended.take(line) {
            self.edit().overridden.remove(&line);
        }
    }

    /// An outcome that was already decided stands. Any departure is judged, and only one that finished can be `clean`.
    pub(crate) fn decide(&mut self, reason: Reason, now: Timestamp) {
        if !self.is_working() {
            return;
        }
        let has_finished = reason == Reason::Finished;
        let (warnings, judged) = match judge(&Evidence::new(&self.record, reason, self.lags, now)) {
            Verdict::AtRisk(risks) => (risks.into_iter().map(Warning::Risk).collect(), Reason::TrafficAtRisk),
            Verdict::Unproved(gaps) if has_finished => {
                (gaps.into_iter().map(Warning::Gap).collect(), Reason::Unproved)
            }
            Verdict::Unproved(_) | Verdict::Clean => (Vec::new(), reason),
        };
        for warning in warnings {
            self.warn(warning);
        }
        self.edit().decide(if has_finished { judged } else { reason });
        self.decided_at = Some(now);
    }

    /// Whether the outcome is decided, and safe from a crash. A table that is down must not hold a hook.
    pub(crate) fn is_settled(&self, now: Timestamp) -> bool {
        let Some(decided_at) = self.decided_at else { return false };
        self.is_stored() || now >= decided_at + self.times().patience(patience::TABLE)
    }

    pub(crate) fn decided_at(&self) -> Option<Timestamp> {
        self.decided_at
    }

    pub(crate) fn on_notice(&mut self, notice: Notice, settings: &Settings) {
        let was_hold_only = self.record.is_hold_only();
        // A hold stays a little past its cap, to see its pods out, and a hook can come meanwhile.
        if was_hold_only && notice.at >= self.record.deadline && !self.record.reached(Step::LeftBalancers) {
            self.warn(Warning::EarlierHold(Reason::HoldCapped));
        }
        let record = self.edit();
        let (reclaim_at, has_group) = (notice.reclaim_at(), notice.group().is_some());
        record.notices.push(notice);
        if was_hold_only {
            record.deadline = deadline::of(&record.notices, &Terms::default(), settings);
            record.terms_pending = has_group;
        }
        if let Some(reclaim_at) = reclaim_at {
            record.deadline = record.deadline.min(reclaim_at);
        }
        self.replan();
    }

    pub(crate) fn on_terms(&mut self, terms: &Terms, settings: &Settings) {
        if self.record.terms_pending {
            let record = self.edit();
            record.deadline = deadline::of(&record.notices, terms, settings);
            record.terms_pending = false;
            if let Some(line) = deadline::bad_tag(terms) {
                self.warn(Warning::Other(line));
            }
            self.replan();
        }
    }

    fn replan(&mut self) {
        self.store_soon();
        self.policy = Policy::of(&self.record.notices, self.record.deadline, self.keep_last);
    }

    /// `gap` is the least time between two stores of a record on this board.
    pub(crate) fn is_due_for_checkpoint(&self, gap: SignedDuration, now: Timestamp) -> bool {
        let every = if self.policy.doomed { CHECKPOINT } else { CHECKPOINT_BY_HAND };
        self.is_working() && now >= self.checkpoint + gap.max(self.times().patience(every))
    }

    pub(crate) fn checkpoint(&mut self, blockers: Vec<String>, now: Timestamp) {
        self.checkpoint = now;
        self.note_blockers(blockers);
        self.store_soon();
    }

    /// `gap` is the least time between two stores of a record on this board.
    pub(crate) fn store(&mut self, gap: SignedDuration, closing: bool, now: Timestamp) -> Option<Action> {
        let gap = if self.policy.is_urgent() { gap.min(seconds(1)) } else { gap };
        let is_awaited = !self.has_stored(self.awaited) && self.save.is_older_than(gap, now);
        let is_last = closing || !self.is_working();
        let due = if is_last { !self.is_stored() } else { is_awaited || !self.has_stored(self.pressing) };
        if !due || !self.save.is_free(now) {
            return None;
        }
        self.save.start();
        Some(Action::Save {
            record: Box::new(self.record.clone()),
            loaded: self.loaded,
            version: self.version,
        })
    }

    pub(crate) fn on_save(&mut self, version: u32, result: Result<(), Failure>, timing: Timing) {
        if result.is_ok() {
            self.saved = version;
        }
        self.save.finish(result, timing);
    }
}
