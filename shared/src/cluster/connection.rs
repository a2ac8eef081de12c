//! Calls to the API server. Each has a timeout, and verifies the server against the CA that EKS gives.

use std::{collections::HashSet, fmt::Debug, time::Duration};

use aws_config::SdkConfig;
use backon::{ExponentialBuilder, Retryable};
use kube::{Api, Client, api::ListParams, core::Status};
use offramp_model::{ids::VpcId, text::clip};
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::{
    ClusterError,
    session::{Session, Sessions},
};
use crate::{Clock, cause::root_cause, deadline};

const TIMEOUT: Duration = Duration::from_secs(10);
/// A connection that was pooled while the function was frozen is often dead, and so are a replaced server's.
const RECONNECTS: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(Duration::from_millis(100)).with_max_times(2).with_jitter();
/// Lets one timeout be retried, since a dead connection may only be silent.
const LAST_RECONNECT: Duration = Duration::from_secs(12);
/// Objects are converted page by page, so memory follows this and not the cluster's size.
const PAGE: u32 = 250;

/// What the API server said: a result, or its refusal.
type Answer<T> = Result<T, Box<Status>>;

pub struct Connection {
    name: String,
    sessions: Sessions,
}

impl Connection {
    pub fn new(name: String, sdk: &SdkConfig, clock: &Clock) -> Self {
        Self { name, sessions: Sessions::new(sdk, clock) }
    }

    /// Uses a client that is already signed in, and never asks EKS.
    pub(super) fn connect_with(&mut self, client: Client) {
        self.sessions.use_client(client);
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The VPC that EKS says it is in.
    pub async fn vpc(&self) -> Result<Option<VpcId>, ClusterError> {
        Ok(self.session().await?.vpc)
    }

    pub(super) async fn session(&self) -> Result<Session, ClusterError> {
        let session = deadline::bounded(self.sessions.current(&self.name)).await;
        let late =
            || ClusterError::unreachable(&format!("look up the cluster {}", self.name), deadline::PASSED);
        session.ok_or_else(late)?
    }

    /// Makes a call that is safe to repeat, through load shedding and dead connections.
    pub async fn call<T, Sent>(
        &self,
        attempt: &str,
        send: impl FnOnce(Client) -> Sent + Clone,
    ) -> Result<T, ClusterError>
    where
        Sent: Future<Output = kube::Result<T>>,
    {
        let began = Instant::now();
        let exchange = || {
            let send = send.clone();
            self.exchange(attempt, move |session| send(session.patient))
        };
        let retried = exchange.retry(RECONNECTS).when(|error| {
            matches!(error, ClusterError::Unreachable { .. }) && began.elapsed() < LAST_RECONNECT
        });
        in_time(attempt, retried).await?.map_err(|status| ClusterError::answered(attempt, &status))
    }

    /// Sends one request, once. A refusal keeps its reason and its causes.
    pub(super) async fn call_once<T, Sent>(
        &self,
        attempt: &str,
        send: impl FnOnce(Client) -> Sent,
    ) -> Result<Answer<T>, ClusterError>
    where
        Sent: Future<Output = kube::Result<T>>,
    {
        in_time(attempt, self.exchange(attempt, |session| send(session.plain))).await
    }

    async fn exchange<T, Sent>(
        &self,
        attempt: &str,
        send: impl FnOnce(Session) -> Sent,
    ) -> Result<Answer<T>, ClusterError>
    where
        Sent: Future<Output = kube::Result<T>>,
    {
        let session = self.sessions.current(&self.name).await?;
        let failure = match tokio::time::timeout(TIMEOUT, Box::pin(send(session.clone()))).await {
            Ok(Ok(answer)) => return Ok(Ok(answer)),
            Ok(Err(kube::Error::Api(status))) if status.code != 401 => return Ok(Err(clipped(status))),
            Ok(Err(kube::Error::Api(status))) => Ok(Err(clipped(status))),
            Ok(Err(error)) => Err(ClusterError::unreachable(attempt, root_cause(&error))),
            Err(_) => Err(ClusterError::unreachable(attempt, no_answer())),
        };
        // The token may have been revoked, the connections dead, or the cluster deleted.
        self.sessions.end(&session);
        failure
    }

    /// Hands each object of a paged listing to `each`.
    pub async fn list<K>(
        &self,
        attempt: &str,
        api: impl Fn(Client) -> Api<K>,
        params: ListParams,
        mut each: impl FnMut(K),
    ) -> Result<(), ClusterError>
    where
        K: Clone + DeserializeOwned + Debug,
    {
        let (mut params, mut tokens) = (params.limit(PAGE), HashSet::new());
        loop {
            let (api, sent) = (&api, &params);
            let page = self.call(attempt, |client| async move { api(client).list(sent).await }).await?;
            page.items.into_iter().for_each(&mut each);
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            let Some(token) = &params.continue_token else { return Ok(()) };
            if !tokens.insert(token.clone()) {
                let message = "it gave the same page token twice".to_owned();
                return Err(ClusterError::Answered { attempt: attempt.to_owned(), code: 200, message });
            }
        }
    }
}

pub(super) fn no_answer() -> String {
    format!("no answer in {} s", TIMEOUT.as_secs())
}

async fn in_time<T>(
    attempt: &str,
    call: impl Future<Output = Result<T, ClusterError>>,
) -> Result<T, ClusterError> {
    deadline::bounded(call).await.unwrap_or_else(|| Err(ClusterError::unreachable(attempt, deadline::PASSED)))
}

/// A webhook can put any amount of anything into a refusal.
fn clipped(mut status: Box<Status>) -> Box<Status> {
    const MOST_CAUSES: usize = 10;
    (status.message, status.reason) = (clip(&status.message), clip(&status.reason));
    if let Some(details) = &mut status.details {
        details.causes.truncate(MOST_CAUSES);
        for cause in &mut details.causes {
            (cause.message, cause.reason) = (clip(&cause.message), clip(&cause.reason));
        }
    }
    status
}
