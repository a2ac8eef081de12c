//! Which nodes and pods the autoscalers choose.

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use crate::kubernetes::{DO_NOT_DISRUPT, KARPENTERS_TAINT};

/// That of `system-cluster-critical`.
const CRITICAL_PRIORITY: i64 = 2_000_000_000;
/// Karpenter no longer waits for a pod that has outlasted its grace by this much.
const STUCK_AFTER: SignedDuration = SignedDuration::from_mins(1);

pub(super) fn is_daemon(pod: &Value) -> bool {
    pod["metadata"]["ownerReferences"][0]["kind"] == "DaemonSet"
}

pub(super) fn is_stopping(pod: &Value) -> bool {
    pod["metadata"]["deletionTimestamp"].is_string()
}

/// Whether the PodDisruptionBudget stands in the way of the pod's eviction.
pub(super) fn keeps(budget: &Value, pod: &Value) -> bool {
    let mut wanted = budget["spec"]["selector"]["matchLabels"].as_object().into_iter().flatten();
    let is_covered = wanted.all(|(label, value)| pod["metadata"]["labels"][label] == *value);
    is_covered && budget["status"]["disruptionsAllowed"] == 0 && !is_stopping(pod) && !is_daemon(pod)
}

/// The pods that Karpenter is emptying the node of now: ordinary ones, then DaemonSets', and then the critical ones
/// in the same order. Each round must have gone before the next begins.
pub(super) fn karpenters_round(mut pods: Vec<Value>, now: Timestamp) -> Vec<Value> {
    let is_stuck =
        |pod: &Value| time(&pod["metadata"]["deletionTimestamp"]).is_some_and(|at| now > at + STUCK_AFTER);
    pods.retain(|pod| !tolerates_karpenters_taint(pod) && !is_stuck(pod));
    let round = |pod: &Value| (pod["spec"]["priority"].as_i64() >= Some(CRITICAL_PRIORITY), is_daemon(pod));
    let first = pods.iter().map(round).min();
    pods.retain(|pod| Some(round(pod)) == first);
    pods
}

/// Such a pod would only be put back, so Karpenter lets it end with the instance.
pub(super) fn tolerates_karpenters_taint(pod: &Value) -> bool {
    pod["spec"]["tolerations"].as_array().into_iter().flatten().any(|toleration| {
        let is_for_any_key = toleration["key"].is_null() && toleration["operator"] == "Exists";
        let is_for_effect = toleration["effect"].is_null() || toleration["effect"] == "NoSchedule";
        is_for_effect && (is_for_any_key || toleration["key"] == KARPENTERS_TAINT)
    })
}

/// The annotation is `true`, or says for how long after its start the pod is to be left alone.
pub(super) fn is_not_to_be_disrupted(pod: &Value, now: Timestamp) -> bool {
    let Some(value) = pod["metadata"]["annotations"][DO_NOT_DISRUPT].as_str() else { return false };
    match (value.parse::<SignedDuration>(), time(&pod["metadata"]["creationTimestamp"])) {
        (Ok(duration), Some(started)) => now < started + duration,
        _ => value == "true",
    }
}

fn time(value: &Value) -> Option<Timestamp> {
    value.as_str()?.parse().ok()
}
