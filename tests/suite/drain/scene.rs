//! What the tests with pods on the paused clock share.

use offramp_model::drain::{Outcome, Record};
use offramp_tests::{
    kubernetes::paused::{ApiServer, Stop},
    stack::Stack,
};

use super::two_nodes;

/// As [`two_nodes`], in a cluster. One invocation outlasts any drain, so no handover blurs the times.
pub(super) fn two_kubernetes_nodes() -> (Stack, ApiServer, String, String) {
    let (stack, leaving, staying) = two_nodes();
    stack.set_timeout(3600);
    let cluster = ApiServer::serve(&stack);
    (stack, cluster, leaving, staying)
}

#[track_caller]
pub(super) fn stop_of(cluster: &ApiServer, pod: &str) -> Stop {
    cluster.pod(pod).stop.unwrap_or_else(|| panic!("{pod} was never asked to stop"))
}

/// How many requests there have been to evict pods whose names start so.
pub(super) fn evictions(cluster: &ApiServer, name: &str) -> usize {
    cluster.state().requests.iter().filter(|it| it.is_eviction() && it.name.starts_with(name)).count()
}

pub(super) fn deletions(cluster: &ApiServer) -> usize {
    cluster.state().requests.iter().filter(|it| it.deletes_a_pod()).count()
}

pub(super) async fn only_record(stack: &Stack, instance: &str) -> Record {
    let mut records = stack.records(instance).await;
    assert_eq!(records.len(), 1, "{records:#?}");
    records.remove(0)
}

/// Its blockers and its warnings.
pub(super) fn remarks(record: &Record) -> String {
    format!("{:?} {:?}", record.blockers, record.warnings)
}

#[track_caller]
pub(super) fn assert_ended(stack: &Stack, instance: &str, outcome: Outcome, reason: &str) {
    let stored = stack.stored_record(instance);
    let found = (stored["outcome"].as_str(), stored["reason"].as_str());
    assert_eq!(found, (Some(outcome.to_string().as_str()), Some(reason)), "{}", stored["blockers"]);
}

/// The promise of `clean` did not hold, and the record says so, with each of these names.
#[track_caller]
pub(super) fn assert_owns_up(record: &Record, names: &[&str]) {
    let named = names.iter().all(|name| remarks(record).contains(name));
    assert!(named && record.outcome != Some(Outcome::Clean), "{:?}: {}", record.outcome, remarks(record));
}

/// As the parameter, the variable or the tag.
#[track_caller]
pub(super) fn assert_names_the_deadline_setting(text: &str) {
    assert!(
        text.to_lowercase().replace(['-', '_'], "").contains("maxdrainseconds"),
        "no setting is named in {text}"
    );
}
