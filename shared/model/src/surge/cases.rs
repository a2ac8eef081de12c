//! A Deployment `web` with one replica.

use jiff::Timestamp;

use super::{Deployment, HASH_LABEL, Owners, Release, ReplicaSet};
use crate::{
    node::{Pod, PodId},
    selector::Requirement,
};

pub(super) fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

pub(super) fn has(label: &str, value: &str) -> Requirement {
    Requirement::new(Some(label.into()), "In".into(), vec![value.into()])
}

pub(super) fn pod(name: &str) -> Pod {
    Pod {
        id: PodId { namespace: "shop".into(), name: name.into(), uid: name.into() },
        labels: [("app".into(), "web".into()), (HASH_LABEL.into(), "one".into())].into(),
        controller: Some("web-one".into()),
        ready: true,
        ..Pod::default()
    }
}

pub(super) fn released() -> Pod {
    Pod {
        labels: [("app".into(), "web".into())].into(),
        controller: Some("web".into()),
        release: Some(Release { hash: "one".into(), at: at(0) }),
        ..pod("old")
    }
}

pub(super) fn replica_set(hash: &str, replicas: u32) -> ReplicaSet {
    ReplicaSet {
        uid: format!("web-{hash}"),
        controller: Some("web".into()),
        selector: vec![has("app", "web"), has(HASH_LABEL, hash)],
        replicas,
        failure: None,
    }
}

pub(super) fn owners() -> Owners {
    Owners {
        deployments: vec![Deployment { name: "web".into(), uid: "web".into(), allows_surge: true }],
        replica_sets: vec![replica_set("one", 1), replica_set("earlier", 0)],
        exclusive_claims: ["data".into()].into(),
    }
}
