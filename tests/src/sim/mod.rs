//! A simulated AWS that speaks the wire protocols, so that the real SDK and binaries run on it unchanged.
//!
//! It models only the calls that we make, and refuses any other. Where AWS's behaviour is unconfirmed, it
//! takes the reading that is harder on us. A call with a function's credentials is checked against that
//! function's role in `template.yaml`.

mod api_server;
mod cbor;
mod cloudwatch;
mod dynamodb;
mod ec2;
mod eks;
mod elb;
mod lambda;
mod network;
mod past;
mod scaling;
mod vpc;
mod wire;
mod world;

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, SystemTime},
};

pub use api_server::{ApiFault, ApiServer};
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_credential_types::{Credentials, provider::SharedCredentialsProvider};
use aws_smithy_async::{rt::sleep::TokioSleep, time::TimeSource};
use aws_smithy_runtime_api::client::{
    http::{HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn},
    orchestrator::{HttpRequest, HttpResponse},
    stalled_stream_protection::StalledStreamProtectionConfig,
};
use axum::{Json, Router, body::Bytes, extract::State, routing::post};
pub use cloudwatch::Metrics;
pub use eks::EksCluster;
pub use elb::{Balancer, Kind, Selects, Target};
use http::{HeaderMap, StatusCode, Uri};
use jiff::{SignedDuration, Timestamp};
pub use network::{Eni, Instance, Subnet};
pub use past::Past;
pub use scaling::{Group, Hook, Release};
use tokio::{net::TcpListener, time::Instant};
pub use wire::Request;
pub use world::{Call, Fault, Quirk, World};

pub const ACCOUNT: &str = "111122223333";
pub const REGION: &str = "us-east-1";
pub const ZONES: [&str; 3] = ["us-east-1a", "us-east-1b", "us-east-1c"];
pub const VPC: &str = "vpc-0123456789abcdef0";
/// It exists, and holds nothing until a test moves something there.
pub const OTHER_VPC: &str = "vpc-0fedcba9876543210";
/// The stack's name, and so the hook's and the table's.
pub const STACK: &str = "offramp";
pub const CLUSTER: &str = "prod";
const SECRET: &str = "dummy";

/// Each way of an in-process call.
const HALF_LATENCY: Duration = Duration::from_millis(25);

#[derive(Clone)]
pub struct Sim {
    world: Arc<Mutex<World>>,
    started: Instant,
}

impl std::fmt::Debug for Sim {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Sim")
    }
}

impl Sim {
    /// For the paused clock, where a run should not depend on the date.
    pub fn at_fixed_date() -> Self {
        Self::starting("2026-12-01T10:00:00Z".parse().expect("a time"))
    }

    /// For real processes, which read the machine's clock.
    pub fn in_real_time() -> Self {
        Self::starting(Timestamp::now())
    }

    fn starting(origin: Timestamp) -> Self {
        Self { world: Arc::new(Mutex::new(World::new(origin))), started: Instant::now() }
    }

    /// The world as it is now.
    pub fn world(&self) -> MutexGuard<'_, World> {
        let mut world = self.world.lock().unwrap_or_else(PoisonError::into_inner);
        world.advance(SignedDuration::try_from(self.started.elapsed()).expect("a short run"));
        world
    }

    /// An SDK configuration whose calls come straight here, as `role`.
    pub fn sdk(&self, role: &str) -> SdkConfig {
        let connector = SharedHttpConnector::new(self.clone());
        (dummy_sdk(role, "http://127.0.0.1:9").into_builder())
            .http_client(http_client_fn(move |_, _| connector.clone()))
            // This connector never streams a request, so the SDK would end every hang early, as a stalled upload.
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
            .time_source(self.clone())
            .sleep_impl(TokioSleep::new())
            .build()
    }

    /// Serves on loopback for as long as the runtime lasts, and gives the URL.
    pub async fn serve(&self) -> String {
        let call = async |State(sim): State<Self>, uri: Uri, headers: HeaderMap, body: Bytes| {
            let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
            let (status, body) = sim.answer(&Request::parse(uri.path(), header, &body)).await;
            (StatusCode::from_u16(status).expect("a status"), body)
        };
        let review = async |State(sim): State<Self>, Json(review)| Json(sim.world().review_token(&review));
        listen(Router::new().route("/token-review", post(review)).fallback(call).with_state(self.clone()))
            .await
    }

    async fn answer(&self, request: &Request) -> (u16, Vec<u8>) {
        let answer = self.world().handle(request);
        match answer {
            Some(answer) => answer,
            None => std::future::pending().await,
        }
    }
}

/// Serves on a free loopback port, and gives its URL.
pub async fn listen(router: Router) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.expect("a free port");
    let url = format!("http://{}", listener.local_addr().expect("an address"));
    tokio::spawn(axum::serve(listener, router).into_future());
    url
}

/// The access key id is the role's name.
pub fn dummy_sdk(role: &str, endpoint: &str) -> SdkConfig {
    SdkConfig::builder()
        .behavior_version(BehaviorVersion::latest())
        .region(Region::new(REGION))
        .endpoint_url(endpoint)
        .credentials_provider(SharedCredentialsProvider::new(Credentials::new(
            role, SECRET, None, None, "sim",
        )))
        .build()
}

/// The same for a process, and with no way to find real credentials.
pub fn dummy_env(role: &str, endpoint: &str) -> Vec<(String, String)> {
    let variables = [
        ("AWS_ENDPOINT_URL", endpoint),
        ("AWS_REGION", REGION),
        ("AWS_ACCESS_KEY_ID", role),
        ("AWS_SECRET_ACCESS_KEY", SECRET),
        ("AWS_EC2_METADATA_DISABLED", "true"),
        ("AWS_CONFIG_FILE", "/dev/null"),
        ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null"),
    ];
    variables.map(|(name, value)| (name.to_owned(), value.to_owned())).into()
}

impl TimeSource for Sim {
    fn now(&self) -> SystemTime {
        let origin = self.world.lock().unwrap_or_else(PoisonError::into_inner).origin;
        SystemTime::from(origin) + self.started.elapsed()
    }
}

impl HttpConnector for Sim {
    fn call(&self, sent: HttpRequest) -> HttpConnectorFuture {
        let uri: Uri = sent.uri().parse().expect("a URI");
        let request = Request::parse(
            uri.path(),
            |name| sent.headers().get(name),
            sent.body().bytes().unwrap_or_default(),
        );
        let sim = self.clone();
        HttpConnectorFuture::new(async move {
            tokio::time::sleep(HALF_LATENCY).await;
            let (status, body) = sim.answer(&request).await;
            tokio::time::sleep(HALF_LATENCY).await;
            Ok(HttpResponse::new(status.try_into().expect("a status"), body.into()))
        })
    }
}
