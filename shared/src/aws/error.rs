//! AWS's error codes, in our own terms.

use std::{error::Error, fmt};

use aws_credential_types::provider::error::CredentialsError;
use aws_smithy_runtime_api::client::{orchestrator::HttpResponse, result::SdkError};
use aws_smithy_types::error::metadata::ProvideErrorMetadata;
use offramp_model::text::clip;

use crate::cause::root_cause;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// What the call named does not exist.
    Gone,
    InUse,
    /// A conditional write lost.
    Conflict,
    /// Something in the request is not acceptable.
    Invalid,
    Denied,
    NoCredentials,
    /// Refused before it had any effect.
    Throttled,
    /// A timeout or a server error. The call may have had its effect.
    Transient,
    Other,
}

#[derive(Debug, Clone)]
pub struct AwsError {
    pub fault: Fault,
    /// The IAM action.
    pub action: &'static str,
    attempt: String,
    message: String,
}

impl AwsError {
    pub(super) fn new<E>(action: &'static str, attempt: &str, error: &SdkError<E, HttpResponse>) -> Self
    where
        E: ProvideErrorMetadata + Error + 'static,
    {
        let status = error.raw_response().map_or(0, |response| response.status().as_u16());
        let mut causes = std::iter::successors(error.source(), |cause| (*cause).source());
        let (fault, message) = match (error, error.code()) {
            (_, Some(code)) => {
                let message = error.message().unwrap_or_default();
                // EC2 ends a denial with a kilobyte that only STS can decode.
                let readable =
                    message.split(" Encoded authorization failure message").next().unwrap_or(message);
                (meaning(code, message, status), clip(&format!("{code}: {readable}")))
            }
            (SdkError::TimeoutError(_), _) => (Fault::Transient, "timed out".to_owned()),
            (SdkError::ServiceError(_), _) => (meaning("", "", status), format!("HTTP {status}")),
            _ if causes.any(|cause| cause.is::<CredentialsError>()) => {
                (Fault::NoCredentials, root_cause(error))
            }
            (SdkError::ConstructionFailure(_), _) => (Fault::Other, root_cause(error)),
            _ => (Fault::Transient, root_cause(error)),
        };
        Self { fault, action, attempt: attempt.to_owned(), message }
    }

    /// For an answer that lacks what we asked for.
    pub(super) fn incomplete(action: &'static str, attempt: String, message: &str) -> Self {
        Self { fault: Fault::Other, action, attempt, message: message.to_owned() }
    }

    pub(super) fn out_of_time(action: &'static str, attempt: String) -> Self {
        Self { fault: Fault::Transient, action, attempt, message: crate::deadline::PASSED.to_owned() }
    }

    /// EC2 answers a dry run that would have worked with an error.
    pub(super) fn is_dry_run_success(&self) -> bool {
        self.message.starts_with("DryRunOperation:")
    }

    pub(crate) fn is_explicit_deny(&self) -> bool {
        self.message.contains("explicit deny")
    }

    /// Whether AWS says that the caller's own policies lack the right. Otherwise, adding it may change nothing.
    pub(crate) fn blames_role(&self) -> bool {
        self.fault == Fault::Denied && self.message.contains("no identity-based policy allows")
    }
}

/// No two services give one code different meanings, so one table serves them all.
fn meaning(code: &str, message: &str, status: u16) -> Fault {
    match code {
        "TargetGroupNotFound"
        | "LoadBalancerNotFound"
        | "InvalidNetworkInterfaceID.NotFound"
        | "InvalidLaunchTemplateId.NotFound"
        | "InvalidSubnetID.NotFound"
        | "ResourceNotFoundException" => Fault::Gone,
        "InvalidNetworkInterface.InUse" => Fault::InUse,
        "InvalidParameterValue" if message.contains("currently in use") => Fault::InUse,
        "ConditionalCheckFailedException" => Fault::Conflict,
        "InvalidTarget" | "InvalidInstance" | "InvalidInstanceType" | "ValidationError" => Fault::Invalid,
        "AccessDenied" | "AccessDeniedException" | "UnauthorizedOperation" => Fault::Denied,
        "AuthFailure"
        | "ExpiredToken"
        | "ExpiredTokenException"
        | "InvalidClientTokenId"
        | "UnrecognizedClientException" => Fault::NoCredentials,
        "Throttling"
        | "DependencyThrottle"
        | "RequestThrottled"
        | "ThrottlingException"
        | "RequestLimitExceeded"
        | "ProvisionedThroughputExceededException" => Fault::Throttled,
        _ if status == 429 => Fault::Throttled,
        _ if status >= 500 => Fault::Transient,
        _ => Fault::Other,
    }
}

impl fmt::Display for AwsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { fault, action, attempt, message } = self;
        match fault {
            _ if self.blames_role() => {
                write!(f, "cannot {attempt}: access denied; the role needs {action} ({message})")
            }
            Fault::Denied => write!(f, "cannot {attempt}: access denied to {action} ({message})"),
            Fault::NoCredentials => write!(f, "cannot {attempt}: no valid AWS credentials ({message})"),
            _ => write!(f, "cannot {attempt}: {message}"),
        }
    }
}

impl Error for AwsError {}

/// Turns one expected fault into `None`.
pub fn unless<T>(fault: Fault, result: Result<T, AwsError>) -> Result<Option<T>, AwsError> {
    match result {
        Err(error) if error.fault == fault => Ok(None),
        other => other.map(Some),
    }
}
