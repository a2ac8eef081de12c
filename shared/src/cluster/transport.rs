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
use tokio::time::{Instant, Sleep};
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
    let policy =
        RetryPolicy::new(SHORTEST_WAIT, LONGEST_WAIT, RETRIES, true).expect("the waits are in order");
    let send = move |request| {
        let client = client.clone();
        async move { client.send(request).await.map_err(BoxError::from) }
    };
    Client::new(ServiceBuilder::new().retry(Bounded { policy, ends: None }).service_fn(send), namespace)
}

/// kube's policy, but never past our patience, and never for an eviction.
#[derive(Clone)]
struct Bounded {
    policy: RetryPolicy,
    ends: Option<Instant>,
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
        self.policy.retry(request, result).filter(|wait| !is_eviction && wait.deadline() <= ends)
    }

    fn clone_request(&mut self, request: &Request<Body>) -> Option<Request<Body>> {
        Policy::<_, Response<Body>, _>::clone_request(&mut self.policy, request)
    }
}
