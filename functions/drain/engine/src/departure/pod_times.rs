//! Writes down when each pod was told to stop, and when it ended.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Before, Listing, PodEntry, PodProgress},
    node::{Pod, PodKind, PodState},
    seconds,
};

use super::{Journal, WatchedPod};
use crate::recurring::Timing;

/// A pod that stops this soon after a view showed it unready has not served in between.
const AT_ONCE: SignedDuration = seconds(2);

/// Takes in a view.
pub(super) fn on_view(pods: &[WatchedPod], journal: &mut Journal, timing: Timing) {
    let previous_view = journal.record().seen.viewed_at;
    for watched in pods {
        let pod = watched.pod();
        let is_listed =
            !watched.came_back() && pod.kind != PodKind::Mirror && pod.state != PodState::Finished;
        if is_listed && !journal.record().pods.contains_key(watched.uid()) {
            let is_idle = is_idle_at_first(pod, journal);
            watched.entry(journal).is_idle = is_idle;
        }
    }
    let shown: BTreeMap<&str, &WatchedPod> = pods.iter().map(|watched| (watched.uid(), watched)).collect();
    let policy = *journal.policy();
    let mut overdue = Vec::new();
    for (uid, entry) in journal.pods_mut().filter(|(_, entry)| entry.progress != PodProgress::Gone) {
        let watched = shown.get(uid.as_str());
        match watched.filter(|watched| watched.pod().state == PodState::Live) {
            Some(watched) => on_running(entry, watched, policy.will_stop(watched.pod())),
            None => {
                let was_running = entry.progress == PodProgress::Running;
                on_stopping(entry, watched.copied(), previous_view, timing);
                if was_running && entry.delete_at.take().is_some_and(|time| time <= timing.now) {
                    overdue.push(entry.name.clone());
                }
            }
        }
    }
    let is_first_view = previous_view < Some(journal.joined());
    if is_first_view && journal.record().overridden.is_empty() {
        // The invocation before us may have deleted them while the table was down.
        for name in overdue {
            let line = format!("pod {name} may have been deleted although its eviction was refused");
            journal.intend_override(&line);
            journal.confirm_override(&line);
        }
    }
    journal.seen().viewed_at = Some(timing.began);
}

/// One that was stopping already is the departure's concern only if the tool that began it may have evicted it.
fn is_idle_at_first(pod: &Pod, journal: &Journal) -> bool {
    if pod.state == PodState::Live {
        return !pod.ready;
    }
    let record = journal.record();
    let is_untouched = matches!(record.seen.listing, Some(Listing::Pods { before: Before::Nobody, .. }));
    is_untouched && pod.told_to_stop().is_some_and(|told| told + seconds(1) <= record.began())
}

fn on_running(entry: &mut PodEntry, watched: &WatchedPod, will_be_stopped: bool) {
    entry.is_idle &= !watched.pod().ready;
    entry.stays = !will_be_stopped;
    if watched.asked().is_none() {
        // Its eviction may have been turned into a dry run.
        entry.running_at = None;
        entry.stopped_at = None;
    }
}

/// `watched`: the pod, if the view still shows it.
fn on_stopping(
    entry: &mut PodEntry,
    watched: Option<&WatchedPod>,
    previous_view: Option<Timestamp>,
    timing: Timing,
) {
    if entry.progress == PodProgress::Running {
        if entry.stopped_at.is_none() {
            on_stop(entry, previous_view, previous_view, timing.now);
        }
        if let Some(told) = watched.and_then(|watched| watched.pod().told_to_stop()) {
            narrow(entry, told, previous_view);
        }
        entry.is_idle |= watched.is_some_and(WatchedPod::has_run_to_its_end);
    }
    if watched.is_some_and(|watched| watched.pod().state == PodState::Terminating) {
        entry.progress = PodProgress::Stopping;
        entry.present_at = Some(timing.began);
    } else {
        entry.progress = PodProgress::Gone;
        entry.gone_at = Some(timing.now);
    }
}

/// It was told to stop between `running_at` and now.
pub(super) fn on_stop(
    entry: &mut PodEntry,
    running_at: Option<Timestamp>,
    viewed_at: Option<Timestamp>,
    now: Timestamp,
) {
    entry.running_at = running_at;
    entry.stopped_at = Some(now);
    let was_viewed_with_it = entry.searched_at.is_some() || entry.tied_to.is_some();
    if was_viewed_with_it && viewed_at.is_none_or(|viewed| now > viewed + AT_ONCE) {
        // It may have become Ready since.
        entry.is_idle = false;
    }
}

/// That second is believed only where our own looks allow it: the grace may have been cut, or the clocks may differ.
fn narrow(entry: &mut PodEntry, told: Timestamp, previous_view: Option<Timestamp>) {
    let by = told + seconds(1);
    if Some(told) > entry.stopped_at || Some(by) < previous_view {
        return;
    }
    entry.running_at = if entry.running_at > Some(by) {
        // Someone else had evicted it before our own call.
        previous_view.max(Some(told))
    } else {
        entry.running_at.max(Some(told))
    };
    entry.stopped_at = entry.stopped_at.min(Some(by));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cases::at;

    #[test]
    fn a_deletion_timestamp_narrows_our_own_looks_and_never_contradicts_them() {
        for (running, stopped, told, expected) in [
            (10, 30, 20, (20, 21)),
            (10, 30, 5, (10, 30)),
            (10, 30, 31, (10, 30)),
            // Our own eviction, of a pod that another had evicted at 20.
            (25, 25, 20, (20, 21)),
            (25, 25, 25, (25, 25)),
        ] {
            let mut entry = PodEntry {
                running_at: Some(at(running)),
                stopped_at: Some(at(stopped)),
                ..PodEntry::default()
            };
            narrow(&mut entry, at(told), Some(at(10)));
            assert_eq!(
                (entry.running_at, entry.stopped_at),
                (Some(at(expected.0)), Some(at(expected.1))),
                "{told}"
            );
        }
    }
}
