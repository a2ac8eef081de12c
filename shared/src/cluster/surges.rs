//! What a surge reads of the cluster, and its one change to a pod.

use std::collections::BTreeSet;

use jiff::Timestamp;
use k8s_openapi::{
    api::{apps::v1 as apps, core::v1 as api},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{
    Api,
    api::{ListParams, ObjectMeta, Patch, PatchParams},
};
use offramp_model::{
    drain::Answer,
    node::Pod,
    surge::{
        Change, Changed, Deployment, HASH_LABEL, LABELS_ANNOTATION, NAMESPACE_LABEL, Owners, REPLACED_LABEL,
        Release, ReplicaSet,
    },
};
use serde_json::{Value, json};

use super::{Cluster, ClusterError, PATCH_ATTEMPTS, Workloads, convert};

#[derive(Clone, Copy)]
pub struct Surges<'a>(pub &'a Cluster);

impl Surges<'_> {
    /// Those that ask for surges.
    pub async fn namespaces(self) -> Result<BTreeSet<String>, ClusterError> {
        let (mut asking, params) =
            (BTreeSet::new(), ListParams::default().labels(&format!("{NAMESPACE_LABEL}=true")));
        let each = |namespace: api::Namespace| asking.extend(namespace.metadata.name);
        match self.0.connection.list("list namespaces", Api::all, params, each).await {
            // The RBAC of an earlier release does not grant it, and allows no surge either.
            Err(error) if error.code() != Some(403) => Err(error),
            _ => Ok(asking),
        }
    }

    /// `None` if we may not read them.
    pub async fn owners(self, namespace: &str) -> Result<Option<Owners>, ClusterError> {
        let (connection, mut owners) = (&self.0.connection, Owners::default());
        let attempts =
            ["Deployments", "ReplicaSets", "claims"].map(|kind| format!("list the {kind} of {namespace}"));
        let listed = futures::try_join!(
            connection.list(
                &attempts[0],
                |client| Api::namespaced(client, namespace),
                ListParams::default(),
                |listed| owners.deployments.extend(deployment(listed)),
            ),
            connection.list(
                &attempts[1],
                |client| Api::namespaced(client, namespace),
                ListParams::default(),
                |listed| owners.replica_sets.extend(replica_set(listed)),
            ),
            connection.list(
                &attempts[2],
                |client| Api::namespaced(client, namespace),
                ListParams::default(),
                |listed| owners.exclusive_claims.extend(exclusive_claim(listed)),
            ),
        );
        match listed {
            Ok(_) => Ok(Some(owners)),
            Err(error) if error.code() == Some(403) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// In every namespace, since one may have stopped asking.
    pub async fn released(self) -> Result<Vec<Pod>, ClusterError> {
        let (mut pods, params) = (Vec::new(), ListParams::default().labels(REPLACED_LABEL));
        self.0
            .connection
            .list("list the released pods", Api::all, params, |pod| pods.push(convert::pod(pod)))
            .await?;
        Ok(pods)
    }

    /// Does nothing if the pod has stopped, or is no longer released or controlled as `pod` shows it.
    pub async fn change(self, pod: &Pod, change: &Change, now: Timestamp) -> Result<Changed, ClusterError> {
        let id = &pod.id;
        let mut attempts = 0;
        loop {
            let Some(current) = self.read(pod).await? else { return Ok(Changed::Done) };
            let patch = match change {
                Change::Release(deployment) => release(&current, deployment, now),
                Change::PutBack => pod.release.as_ref().map(|release| put_back(&current, release)),
                Change::Evict => return self.evict(pod).await,
            };
            let Some(patch) = &patch.map(Patch::Merge) else { return Ok(Changed::Done) };
            let send = |client| async move {
                Api::<api::Pod>::namespaced(client, &id.namespace)
                    .patch(&id.name, &PatchParams::default(), patch)
                    .await
            };
            attempts += 1;
            let Err(error) = self.0.connection.call(&format!("patch the pod {id}"), send).await else {
                return Ok(Changed::Done);
            };
            match error.code() {
                Some(404 | 409) if attempts < PATCH_ATTEMPTS => {}
                Some(403) if !error.to_string().contains("denied") => {
                    return Ok(Changed::Refused(offramp_model::surge::Never::NoRights.to_string()));
                }
                Some(400 | 403 | 404 | 422) => return Ok(Changed::Refused(error.to_string())),
                _ => return Err(error),
            }
        }
    }

    /// A listing needs no right to `get`.
    async fn read(self, pod: &Pod) -> Result<Option<ObjectMeta>, ClusterError> {
        let (id, mut found) = (&pod.id, None);
        let each = |listed: api::Pod| {
            let metadata = listed.metadata.clone();
            let now = convert::pod(listed);
            if (&now.id, now.state, &now.controller, &now.release)
                == (id, pod.state, &pod.controller, &pod.release)
            {
                found = Some(metadata);
            }
        };
        let named = ListParams::default().fields(&format!("metadata.name={}", id.name));
        let api = |client| Api::namespaced(client, &id.namespace);
        self.0.connection.list(&format!("read the pod {id}"), api, named, each).await?;
        Ok(found)
    }

    async fn evict(self, pod: &Pod) -> Result<Changed, ClusterError> {
        Ok(match Workloads(self.0).evict(pod).await? {
            Answer::Accepted => Changed::Done,
            Answer::Refused(refusal) => Changed::Refused(refusal.clause(&[])),
        })
    }
}

fn release(pod: &ObjectMeta, deployment: &Deployment, now: Timestamp) -> Option<Value> {
    let release = Release { hash: pod.labels.as_ref()?.get(HASH_LABEL)?.clone(), at: now };
    let mut owners = other_owners(pod);
    owners.push(OwnerReference {
        api_version: "apps/v1".into(),
        kind: "Deployment".into(),
        name: deployment.name.clone(),
        uid: deployment.uid.clone(),
        controller: Some(true),
        block_owner_deletion: None,
    });
    Some(json!({"metadata": {
        "resourceVersion": pod.resource_version,
        "labels": {HASH_LABEL: null, REPLACED_LABEL: release.label()},
        "annotations": {LABELS_ANNOTATION: release.annotation()},
        "ownerReferences": owners,
    }}))
}

/// It names no ReplicaSet. If that has been made anew, the old reference would have the garbage collector delete the pod.
fn put_back(pod: &ObjectMeta, release: &Release) -> Value {
    json!({"metadata": {
        "resourceVersion": pod.resource_version,
        "labels": {HASH_LABEL: release.hash, REPLACED_LABEL: null},
        "annotations": {LABELS_ANNOTATION: null},
        "ownerReferences": other_owners(pod),
    }})
}

fn other_owners(pod: &ObjectMeta) -> Vec<OwnerReference> {
    pod.owner_references.iter().flatten().filter(|owner| owner.controller != Some(true)).cloned().collect()
}

fn controller(object: &ObjectMeta) -> Option<&OwnerReference> {
    object.owner_references.iter().flatten().find(|owner| owner.controller == Some(true))
}

fn deployment(listed: apps::Deployment) -> Option<Deployment> {
    if listed.metadata.deletion_timestamp.is_some() {
        return None;
    }
    let strategy = listed.spec?.strategy.unwrap_or_default();
    let max_surge = strategy.rolling_update.and_then(|rolling| rolling.max_surge);
    Some(Deployment {
        name: listed.metadata.name?,
        uid: listed.metadata.uid?,
        allows_surge: strategy.type_.as_deref() != Some("Recreate")
            && !max_surge.as_ref().is_some_and(convert::is_zero),
    })
}

fn replica_set(listed: apps::ReplicaSet) -> Option<ReplicaSet> {
    if listed.metadata.deletion_timestamp.is_some() {
        return None;
    }
    let (spec, conditions) = (listed.spec?, listed.status.and_then(|status| status.conditions));
    let failure = conditions
        .into_iter()
        .flatten()
        .find(|shown| shown.type_ == "ReplicaFailure" && shown.status == "True");
    Some(ReplicaSet {
        controller: controller(&listed.metadata).map(|owner| owner.uid.clone()),
        uid: listed.metadata.uid?,
        selector: convert::requirements(spec.selector),
        replicas: spec.replicas.unwrap_or(1).try_into().ok()?,
        failure: failure.map(|failure| offramp_model::text::clip(&failure.message.unwrap_or_default())),
    })
}

/// A claim that a pod owns is an ephemeral volume, of which the replacement gets its own.
fn exclusive_claim(listed: api::PersistentVolumeClaim) -> Option<String> {
    let is_shared = listed.spec?.access_modes.iter().flatten().any(|mode| mode.ends_with("Many"));
    let is_ephemeral = controller(&listed.metadata).is_some_and(|owner| owner.kind == "Pod");
    if is_shared || is_ephemeral { None } else { listed.metadata.name }
}
