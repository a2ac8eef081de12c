//! Looks at a stopping pod as its delay ends, since a preStop can fail.

use offramp_model::drain::PodProgress;

use super::Wanted;
use crate::{departure::Leaver, wait::Need};

pub(super) fn wanted(leaver: &Leaver) -> Vec<Wanted> {
    let mut all = Vec::new();
    if leaver.node.is_absent() {
        return all;
    }
    for pod in leaver.record().pods.values() {
        let Some(due) = pod.look_due() else { continue };
        if pod.progress != PodProgress::Gone && pod.present_at < Some(due) {
            all.push(Wanted {
                due,
                need: Some(Need::View(due)),
                shows: "that a pod lasts for its stop delay",
            });
        }
        let has_lasted = pod.progress != PodProgress::Gone || pod.present_at >= Some(due);
        if has_lasted && pod.live_targets().any(|target| target.is_out && target.still_out_at < Some(due)) {
            all.push(Wanted { due, need: None, shows: "that a stopping pod was not registered again" });
        }
    }
    all
}
