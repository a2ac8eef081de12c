//! Deployments, their rollouts, and their ReplicaSets' side of a surge.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{
    How, Pod, ReplicaSet, State,
    status::{self, Answer},
};
use crate::{kubernetes::merge, sim::World};

const HASH_LABEL: &str = "pod-template-hash";
const FIRST_RETRY: f64 = 0.1;

/// What a [`ReplicaSet`] has if a Deployment owns it. It then stands for the ReplicaSets of all its revisions.
#[derive(Debug, Clone, Default)]
pub struct Deployment {
    /// Raise it for a rollout, which stops an old pod once a new one is Ready.
    pub revision: u32,
    /// `Null` for the server's default.
    pub strategy: Value,
    /// The most pods that a quota lets it have, stopping ones included.
    pub quota: Option<usize>,
    /// An emptied ReplicaSet is deleted, as with `revisionHistoryLimit: 0`.
    pub keeps_no_history: bool,

    // The stand-in fills in the rest.
    /// The earlier revisions that are down to no replica.
    pub emptied: BTreeSet<u32>,
    /// Since when the quota has refused a pod, and when that is tried again.
    pub failing: Option<(f64, f64)>,
}

pub(super) fn hash(revision: u32) -> String {
    format!("r{revision}")
}

fn owned(state: &State, app: &str, revision: u32) -> Vec<usize> {
    state.matching(|pod| pod.app == app && pod.revision == Some(revision) && pod.is_live() && !pod.released)
}

/// The `replicas` of that revision's ReplicaSet. The oldest that is not empty keeps those that the newest lacks.
fn replicas(state: &State, set: &ReplicaSet, deployment: &Deployment, revision: u32) -> usize {
    if revision == deployment.revision {
        return set.replicas;
    }
    if (0..deployment.revision).find(|old| !deployment.emptied.contains(old)) != Some(revision) {
        return 0;
    }
    let newest = owned(state, &set.template.app, deployment.revision);
    set.replicas.saturating_sub(newest.iter().filter(|index| state.pods()[**index].is_ready()).count())
}

/// Deletes each revision's surplus, and gives a template for each pod that is missing.
pub(super) fn reconcile(state: &mut State, world: &World, place: usize) -> Vec<Pod> {
    let set = state.replica_sets[place].clone();
    let Some(mut deployment) = set.deployment.clone() else { return Vec::new() };
    let (app, now, mut missing) = (&set.template.app, state.now(), Vec::new());
    for revision in 0..=deployment.revision {
        let wanted = replicas(state, &set, &deployment, revision);
        if wanted == 0 && revision < deployment.revision {
            deployment.emptied.insert(revision);
        }
        // An unready pod goes first. Among the others the real controller's choice is all but random.
        let mut pods = owned(state, app, revision);
        pods.sort_by_key(|index| (!state.pods()[*index].is_ready(), (index + now as usize) % 2));
        for index in pods.iter().skip(wanted) {
            state.stop(*index, How::Deleted, None, world);
        }
        missing
            .extend((pods.len()..wanted).map(|_| Pod { revision: Some(revision), ..set.template.clone() }));
    }

    let present = state.matching(|pod| pod.app == *app && pod.ended.is_none()).len();
    let room = deployment.quota.map_or(usize::MAX, |quota| quota.saturating_sub(present));
    match deployment.failing {
        Some((_, retry)) if now < retry && !missing.is_empty() => missing.clear(),
        _ if missing.len() > room => {
            let since = deployment.failing.map_or(now, |(since, _)| since);
            deployment.failing = Some((since, now + (now - since).max(FIRST_RETRY)));
            missing.truncate(room);
        }
        _ => deployment.failing = None,
    }
    state.replica_sets[place].deployment = Some(deployment);
    missing
}

fn all(state: &State) -> impl Iterator<Item = (&ReplicaSet, &Deployment)> {
    state.replica_sets.iter().filter_map(|set| Some((set, set.deployment.as_ref()?)))
}

pub(super) fn deployments(state: &State) -> impl Iterator<Item = Value> {
    all(state).map(|(set, deployment)| {
        let app = &set.template.app;
        json!({
            "metadata": {"name": app, "namespace": "default", "uid": app},
            "spec": {"replicas": set.replicas, "selector": {}, "template": {}, "strategy": deployment.strategy},
        })
    })
}

pub(super) fn replica_sets(state: &State) -> Vec<Value> {
    let mut objects = Vec::new();
    for (set, deployment) in all(state) {
        let app = &set.template.app;
        for revision in 0..=deployment.revision {
            if deployment.keeps_no_history && deployment.emptied.contains(&revision) {
                continue;
            }
            let (name, replicas) =
                (format!("{app}-{}", hash(revision)), replicas(state, set, deployment, revision));
            let owner = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": app, "uid": app, "controller": true});
            let has = owned(state, app, revision).len();
            let mut status = json!({"replicas": has});
            if deployment.failing.is_some() && has < replicas {
                let message = format!("pods \"{name}-x\" is forbidden: exceeded quota: pods");
                status["conditions"] =
                    json!([{"type": "ReplicaFailure", "status": "True", "message": message}]);
            }
            objects.push(json!({
                "metadata": {"name": name, "namespace": "default", "uid": name, "ownerReferences": [owner]},
                "spec": {"replicas": replicas, "selector": {"matchLabels": {"app": app, HASH_LABEL: hash(revision)}}},
                "status": status,
            }));
        }
    }
    objects
}

/// A merge patch of a pod's metadata. A ReplicaSet counts the pod while it has that ReplicaSet's hash.
pub(super) fn patch_pod(state: &mut State, world: &mut World, index: usize, patch: &Value) -> Answer {
    let pod: Value = serde_json::from_str(state.render(index)).expect("our own JSON");
    let (name, version) = (state.pods()[index].name.clone(), &patch["metadata"]["resourceVersion"]);
    if !version.is_null() && *version != pod["metadata"]["resourceVersion"] {
        return status::modified("", "pods", &name);
    }
    let metadata = merge(pod["metadata"].clone(), patch["metadata"].clone());
    let labelled = metadata["labels"][HASH_LABEL].as_str();
    let has_a_controller = metadata["ownerReferences"][0]["controller"] == true;
    let is_adopted = labelled.is_some() && labelled == state.pods()[index].revision.map(hash).as_deref();
    if is_adopted == has_a_controller {
        world
            .complaints
            .push(format!("the pod {name} is left with no owner that would remove it: {metadata}"));
    }
    let written = json!({
        "labels": patch["metadata"]["labels"], "annotations": patch["metadata"]["annotations"],
        "ownerReferences": metadata["ownerReferences"],
    });
    state.edit(index, |pod| {
        pod.released = !is_adopted;
        pod.patched = if is_adopted { None } else { Some(written) };
    });
    Answer::new(200, state.render(index))
}
