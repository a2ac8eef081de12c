//! Why a call to the cluster failed.

use kube::core::Status;

use crate::aws::AwsError;

#[derive(Debug, Clone, thiserror::Error)]
pub enum ClusterError {
    #[error("EKS has no cluster named {0} in this account and region")]
    Gone(String),
    #[error(transparent)]
    Aws(#[from] AwsError),
    #[error("cannot {attempt}: the cluster is unreachable: {cause}")]
    Unreachable { attempt: String, cause: String },
    #[error("cannot {attempt}: the API server answered {code}: {message}{}", advice(*.code, .message))]
    Answered { attempt: String, code: u16, message: String },
}

fn advice(code: u16, message: &str) -> &'static str {
    match code {
        401 => "; the role needs an EKS access entry",
        // A webhook or a policy can answer 403 too.
        403 if message.contains("User ") && message.contains(" cannot ") => "; apply deploy/rbac.yaml",
        _ => "",
    }
}

impl ClusterError {
    pub(super) fn answered(attempt: &str, status: &Status) -> Self {
        Self::Answered { attempt: attempt.to_owned(), code: status.code, message: status.message.clone() }
    }

    pub(super) fn unreachable(attempt: &str, cause: impl Into<String>) -> Self {
        Self::Unreachable { attempt: attempt.to_owned(), cause: cause.into() }
    }

    /// What would let the caller in.
    pub fn fix(&self) -> String {
        match self {
            Self::Gone(_) => "check the region, and ClusterName (OFFRAMP_CLUSTER_NAME, --cluster)".to_owned(),
            Self::Aws(error) => format!("allow {}, and a route to EKS's API", error.action),
            Self::Answered { code: 401, .. } => {
                "give the role an access entry with its group in deploy/rbac.yaml".to_owned()
            }
            Self::Answered { code: 403, .. } => "run `offramp manifests | kubectl apply -f -`".to_owned(),
            _ => "for a private or restricted endpoint, set SubnetIds and SecurityGroupIds".to_owned(),
        }
    }

    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Answered { code, .. } => Some(*code),
            _ => None,
        }
    }
}

/// `None` if EKS says that the cluster is gone, which is not the same as failing to reach it.
pub fn unless_gone<T>(result: Result<T, ClusterError>) -> Result<Option<T>, ClusterError> {
    match result {
        Err(ClusterError::Gone(_)) => Ok(None),
        other => other.map(Some),
    }
}
