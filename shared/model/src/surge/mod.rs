//! Starting a pod's replacement before the pod stops, which we call a surge.
//!
//! One patch **releases** the pod. It loses the label by which its ReplicaSet counts it, so that starts another, while the
//! pod keeps every other label and goes on serving. All that it takes to undo this is written on the pod itself.

#[cfg(test)]
mod cases;
mod never;
mod owners;
mod standing;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use self::{
    never::{Never, Surroundings, allowed},
    owners::{Deployment, Owners, ReplicaSet},
    standing::{Abandoned, Standing, serves_only_through},
};
use crate::node::Labels;

/// A namespace asks for surges with this label, set to `true`.
pub const NAMESPACE_LABEL: &str = "offramp/surge";
pub const HASH_LABEL: &str = "pod-template-hash";
/// Finds the released pods. Its value is the time of the release, in seconds since 1970.
pub const REPLACED_LABEL: &str = "offramp/replaced";
/// The labels that a released pod has lost, as JSON.
pub const LABELS_ANNOTATION: &str = "offramp/labels";

/// What a released pod says of itself.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Release {
    pub hash: String,
    pub at: Timestamp,
}

impl Release {
    pub fn read(labels: &Labels, annotations: &Labels) -> Option<Self> {
        let second = labels.get(REPLACED_LABEL)?.parse().ok();
        let mut lost: Labels = serde_json::from_str(annotations.get(LABELS_ANNOTATION)?).ok()?;
        // Any other time counts as long ago, so that the pod is still put back.
        let at = second.and_then(|second: u32| Timestamp::from_second(second.into()).ok());
        Some(Self { hash: lost.remove(HASH_LABEL)?, at: at.unwrap_or_default() })
    }

    pub fn label(&self) -> String {
        self.at.as_second().to_string()
    }

    /// The admission policy compares it letter by letter.
    pub fn annotation(&self) -> String {
        serde_json::json!({HASH_LABEL: self.hash}).to_string()
    }
}

/// What can be done to a pod. Each is safe to repeat.
#[derive(Debug, Clone, PartialEq, Eq, strum::Display)]
pub enum Change {
    /// The Deployment becomes its controller, so that `kubectl drain` and garbage collection still know it.
    #[strum(to_string = "released a pod from its ReplicaSet")]
    Release(Deployment),
    /// It gets its label back and no controller, so that its ReplicaSet adopts it.
    #[strum(to_string = "put a released pod back")]
    PutBack,
    /// For a released pod whose ReplicaSet has gone.
    #[strum(to_string = "evicted a released pod")]
    Evict,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Changed {
    /// Or the pod has gone.
    Done,
    /// By RBAC, a policy, a webhook or a budget, in their words.
    Refused(String),
}

/// How a pod's surge has gone, as its departure's record keeps it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Surged {
    Started,
    /// Its replacement serves.
    Replaced,
    /// The departure went on before that.
    Unfinished,
    Undone,
    Refused,
}

impl Surged {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Started => "its replacement is starting first",
            Self::Replaced => "its replacement served first",
            Self::Unfinished => "its replacement was started first, and did not serve in time",
            Self::Undone => "its surge was undone",
            Self::Refused => "it got no surge",
        }
    }

    /// The reason of its Event on the Node, by which people filter.
    pub fn event_reason(self) -> &'static str {
        match self {
            Self::Started => "SurgeStarted",
            Self::Replaced => "SurgeReplaced",
            Self::Unfinished => "SurgeUnfinished",
            Self::Undone => "SurgeUndone",
            Self::Refused => "SurgeRefused",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(label: &str, annotation: &str) -> Option<Release> {
        let labels = [(REPLACED_LABEL.into(), label.into())].into();
        Release::read(&labels, &[(LABELS_ANNOTATION.into(), annotation.into())].into())
    }

    #[test]
    fn a_release_is_read_back_from_the_pod_and_an_odd_time_does_not_hide_it() {
        let release = Release { hash: "7d9f".into(), at: cases::at(90) };
        assert_eq!(release.annotation(), r#"{"pod-template-hash":"7d9f"}"#);
        assert_eq!(read(&release.label(), &release.annotation()), Some(release.clone()));
        for odd in ["true", "253402207200"] {
            assert_eq!(read(odd, &release.annotation()).unwrap().at, Timestamp::UNIX_EPOCH);
        }
        assert_eq!([read("90", "{}"), read("90", "7d9f")], [None, None]);
    }
}
