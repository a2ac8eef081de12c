//! The connection to the API server.

use std::time::Duration;

use http::{Request, Response};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt, retry::RetryPolicy},
};
use tokio::time::{Instant, Sleep, sleep_until};
use tower::{BoxError, ServiceBuilder, retry::Policy};

const SHORTEST_WAIT: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(2);
const RETRIES: u32 = 4;
/// How long a server that sheds load is waited for. Within a call's timeout, so that its answer is the error.
const PATIENCE: Duration = Duration::from_secs(8);

/// kube's own stack leaves Nagle's algorithm on, which holds each connection's first request for 40 ms. It
/// also retries a 429, which from an eviction is an answer.
pub(super) fn connect(config: Config) -> kube::Result<Client> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let https = legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build(config.rustls_https_connector_with_connector(tcp)?);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .map_err(BoxError::from)
        .service(https);
    Ok(Client::new(service, config.default_namespace))
}

/// The same connections, with retries of 429, 503 and 504 that honour `Retry-After`.
pub(super) fn patient(client: Client) -> Client {
    let namespace = client.default_namespace().to_owned();
    // With no span between its waits, kube adds no jitter of its own.
    let policy =
        RetryPolicy::new(SHORTEST_WAIT, SHORTEST_WAIT, RETRIES, true).expect("the waits are in order");
    let send = move |request| {
        let client = client.clone();
        async move { client.send(request).await.map_err(BoxError::from) }
    };
    Client::new(
        ServiceBuilder::new().retry(Bounded { policy, ends: None, backoff: SHORTEST_WAIT }).service_fn(send),
        namespace,
    )
}

/// kube's policy, but never past our patience, and never for an eviction. The backoff is ours, since kube's jitter
/// cannot be seeded and a simulation must replay.
#[derive(Clone)]
struct Bounded {
    policy: RetryPolicy,
    ends: Option<Instant>,
    /// The least that the next retry waits.
    backoff: Duration,
}

impl Policy<Request<Body>, Response<Body>, BoxError> for Bounded {
    type Future = Sleep;

    fn retry(
        &mut self,
        request: &mut Request<Body>,
        result: &mut Result<Response<Body>, BoxError>,
    ) -> Option<Sleep> {
        let ends = *self.ends.get_or_insert_with(|| Instant::now() + PATIENCE);
        let is_eviction =
            request.method() == http::Method::POST && request.uri().path().ends_with("/eviction");
        let asked_for = self.policy.retry(request, result)?.deadline();
        let jittered = self.backoff.mul_f64(1.0 + 2.0 * fastrand::f64()).min(LONGEST_WAIT);
        self.backoff *= 2;
        let at = asked_for.max(Instant::now() + jittered);
        if is_eviction || at > ends { None } else { Some(sleep_until(at)) }
    }

    fn clone_request(&mut self, request: &Request<Body>) -> Option<Request<Body>> {
        Policy::<_, Response<Body>, _>::clone_request(&mut self.policy, request)
    }
}
