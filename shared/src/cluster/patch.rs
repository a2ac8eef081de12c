//! From two states of a Node to the patch between them.

use offramp_model::node::{Labels, Node};
use serde_json::{Map, Value, json};

/// A JSON merge patch that holds only while the Node is at `from`'s version.
pub(super) fn difference(from: &Node, to: &Node) -> Value {
    let changed = |from: &Labels, to: &Labels| -> Map<String, Value> {
        let keys = from.keys().chain(to.keys()).filter(|key| from.get(*key) != to.get(*key));
        keys.map(|key| (key.clone(), json!(to.get(key)))).collect()
    };
    let mut spec = Map::new();
    if from.cordoned != to.cordoned {
        spec.insert("unschedulable".into(), json!(to.cordoned.then_some(true)));
    }
    if from.taints != to.taints {
        spec.insert("taints".into(), json!(to.taints));
    }
    let (labels, annotations) =
        (changed(&from.labels, &to.labels), changed(&from.annotations, &to.annotations));
    json!({"metadata": {"resourceVersion": from.resource_version, "labels": labels, "annotations": annotations}, "spec": spec})
}
