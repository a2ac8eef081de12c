//! What a surge must know of a namespace, beside its pods.

use std::collections::BTreeSet;

use super::HASH_LABEL;
use crate::{node::Pod, selector::Requirement};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Deployment {
    pub name: String,
    pub uid: String,
    /// Its strategy is neither `Recreate` nor `maxSurge: 0`.
    pub allows_surge: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ReplicaSet {
    pub uid: String,
    /// Its controller's UID.
    pub controller: Option<String>,
    pub selector: Vec<Requirement>,
    pub replicas: u32,
    /// The message of its condition `ReplicaFailure`.
    pub failure: Option<String>,
}

/// Objects that are being deleted are left out.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Owners {
    pub deployments: Vec<Deployment>,
    pub replica_sets: Vec<ReplicaSet>,
    /// The claims that only one node or one pod can mount, and that a pod's replacement would share with it.
    pub exclusive_claims: BTreeSet<String>,
}

impl Owners {
    /// The ReplicaSet that has the pod, or that would adopt it if it were put back.
    pub fn replica_set_of(&self, pod: &Pod) -> Option<&ReplicaSet> {
        let Some(release) = &pod.release else {
            return self.replica_sets.iter().find(|set| pod.controller.as_ref() == Some(&set.uid));
        };
        let mut labels = pod.labels.clone();
        labels.insert(HASH_LABEL.into(), release.hash.clone());
        self.replica_sets
            .iter()
            .find(|set| set.selector.iter().all(|term| term.is_met_by(&pod.id.name, &labels)))
    }

    pub(super) fn deployment_of(&self, set: &ReplicaSet) -> Option<&Deployment> {
        self.deployments.iter().find(|deployment| set.controller.as_ref() == Some(&deployment.uid))
    }

    /// Whether its Deployment wants pods of another version, or none of this one.
    pub(super) fn is_rolling_out(&self, set: &ReplicaSet) -> bool {
        let is_rival = |other: &ReplicaSet| other.controller == set.controller && other.uid != set.uid;
        set.replicas == 0 || self.replica_sets.iter().any(|other| is_rival(other) && other.replicas > 0)
    }
}
