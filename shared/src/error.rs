//! Why a job failed.

use offramp_model::{settings::SettingError, setup::WrongSetUp};

use crate::{aws::AwsError, cluster::ClusterError, events::BadPayload};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Setting(#[from] SettingError),
    #[error(transparent)]
    Payload(#[from] BadPayload),
    #[error(transparent)]
    Aws(#[from] AwsError),
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    /// What was asked for does not exist, or cannot be done in its present state.
    #[error("{0}")]
    Refused(String),
    /// All that could safely be done was done.
    #[error("{}", first_of(.0))]
    Partial(Vec<String>),
}

impl From<WrongSetUp> for Error {
    fn from(wrong: WrongSetUp) -> Self {
        Self::Refused(wrong.to_string())
    }
}

impl Error {
    /// Fails if anything did.
    pub fn if_any(failures: Vec<String>) -> Result<(), Self> {
        if failures.is_empty() { Ok(()) } else { Err(Self::Partial(failures)) }
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Setting(_) => "BadSetting",
            Self::Payload(_) => "BadPayload",
            Self::Aws(_) => "AwsCallFailed",
            Self::Cluster(_) => "ClusterCallFailed",
            Self::Refused(_) => "Refused",
            Self::Partial(_) => "PartlyFailed",
        }
    }
}

fn first_of(failures: &[String]) -> String {
    match failures {
        [] => String::new(),
        [only] => only.clone(),
        [first, rest @ ..] => format!("{first} (and {} more failures)", rest.len()),
    }
}

/// Keeps a failure for the report, so that the work can go on without the value.
pub fn note<T>(failures: &mut Vec<String>, result: Result<T, impl ToString>) -> Option<T> {
    result.map_err(|error| failures.push(error.to_string())).ok()
}
