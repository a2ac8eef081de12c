//! The verdict on a drain that has not begun: the same judge, given the sightings that it would have if all went to plan.

use jiff::{SignedDuration, Timestamp};

use super::{Evidence, Lags, Verdict, judge};
use crate::{
    drain::{Cover, Look, Others, PodProgress, Reason, Record, Stage},
    seconds,
};

/// Between the stages of the supposed drain. No wait is as long.
const LONG: SignedDuration = seconds(86_400);

/// `record` has the routes that were found, and the looks at what else serves.
pub fn foresee(mut record: Record, lags: Lags, now: Timestamp) -> Verdict {
    let (stop, end) = (now + LONG, now + LONG * 2);
    for membership in record.balancers.values_mut() {
        membership.stage = Stage::Draining;
        membership.since = now;
        suppose_closed(&mut membership.cover);
    }
    for pod in record.pods.values_mut() {
        pod.is_idle |= pod.has_stopped();
        if pod.stays {
            continue;
        }
        pod.progress = PodProgress::Gone;
        pod.running_at = Some(stop);
        pod.stopped_at = Some(stop);
        pod.present_at = Some(end);
        for target in pod.targets.iter_mut().filter(|target| !target.is_out) {
            target.out_at = Some(stop + SignedDuration::from_nanos(1));
            target.still_out_at = Some(end);
            suppose_closed(&mut target.cover);
        }
        for service in &mut pod.services {
            suppose_closed(&mut service.cover);
        }
    }
    record.seen.left_at = Some(now);
    record.seen.viewed_at = Some(end);
    record.seen.alive_at = Some(end);
    record.seen.left_unseen = None;
    judge(&Evidence::new(&record, Reason::Finished, lags, end))
}

/// What is leaving too goes one at a time, each once a replacement serves. But that may start in any zone.
fn suppose_closed(cover: &mut Cover) {
    if let Some(Look { all, zone }) = cover.after.or(cover.before) {
        let all = if all == Others::Nothing { Others::Nothing } else { Others::Staying };
        let zone =
            if matches!(zone, Others::Nothing | Others::Leaving) { Others::Nothing } else { Others::Staying };
        let look = Some(Look { all, zone });
        *cover = Cover { before: look, after: look, is_prompt: true, emptied_zone: false };
    }
}
