//! Signing in to the cluster, and keeping the result for as long as it is good.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use aws_config::SdkConfig;
use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::{SignedDuration, Timestamp};
use kube::Client;
use offramp_model::ids::VpcId;
use tokio::sync::OnceCell;

use super::{ClusterError, token, transport};
use crate::{
    Clock,
    aws::{Fault, QUICK, Request, configure, unless},
    cause::root_cause,
};

/// A token is good for 15 minutes.
const RENEW_AFTER: SignedDuration = SignedDuration::from_mins(10);

#[derive(Clone)]
pub(super) struct Session {
    /// Sends each request once.
    pub plain: Client,
    /// Sends it again while the server sheds load.
    pub patient: Client,
    pub vpc: Option<VpcId>,
    pub egress_mode: Option<String>,
    renew_at: Timestamp,
}

impl Session {
    fn new(plain: Client, vpc: Option<VpcId>, now: Timestamp) -> Self {
        Self {
            patient: transport::patient(plain.clone()),
            plain,
            vpc,
            egress_mode: None,
            renew_at: now + RENEW_AFTER,
        }
    }
}

/// Callers that come together share one sign-in, and its failure too: none queues for a turn of its own.
type SignIn = Arc<OnceCell<Result<Session, ClusterError>>>;

pub(super) struct Sessions {
    sdk: SdkConfig,
    eks: aws_sdk_eks::Client,
    clock: Clock,
    given: Option<Client>,
    latest: Mutex<SignIn>,
}

impl Sessions {
    pub(super) fn new(sdk: &SdkConfig, clock: &Clock) -> Self {
        let eks = aws_sdk_eks::Client::new(&configure(sdk, QUICK));
        Self { sdk: sdk.clone(), eks, clock: clock.clone(), given: None, latest: Mutex::default() }
    }

    pub(super) fn use_client(&mut self, client: Client) {
        (self.given, self.latest) = (Some(client), Mutex::default());
    }

    pub(super) async fn current(&self, cluster: &str) -> Result<Session, ClusterError> {
        let now = self.clock.now();
        let sign_in =
            self.latest_unless(|result| result.as_ref().map_or(true, |it| now >= it.renew_at)).clone();
        sign_in.get_or_init(|| Box::pin(self.sign_in(cluster, now))).await.clone()
    }

    /// The next call asks EKS again, and opens new connections.
    pub(super) fn end(&self, session: &Session) {
        drop(self.latest_unless(|result| result.as_ref().is_ok_and(|it| it.renew_at == session.renew_at)));
    }

    fn latest_unless(
        &self,
        is_over: impl Fn(&Result<Session, ClusterError>) -> bool,
    ) -> MutexGuard<'_, SignIn> {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        if latest.get().is_some_and(is_over) {
            *latest = SignIn::default();
        }
        latest
    }

    async fn sign_in(&self, name: &str, now: Timestamp) -> Result<Session, ClusterError> {
        if let Some(client) = &self.given {
            return Ok(Session::new(client.clone(), None, now));
        }
        let request = Request::new("eks:DescribeCluster", format!("look up the cluster {name}"));
        let answer = request.send(|| self.eks.describe_cluster().name(name).send()).await;
        let answer = unless(Fault::Gone, answer)?.ok_or_else(|| ClusterError::Gone(name.to_owned()))?;
        let cluster = answer.cluster();

        let unusable = |cause: &str| ClusterError::unreachable(&format!("sign in to {name}"), cause);
        let endpoint = cluster.and_then(|it| it.endpoint()).filter(|url| url.starts_with("https://"));
        let endpoint = endpoint
            .and_then(|url| url.parse().ok())
            .ok_or_else(|| unusable("EKS shows no HTTPS endpoint"))?;
        let authority = cluster.and_then(|it| it.certificate_authority()?.data());
        let authority = authority.and_then(|data| pem::parse_many(STANDARD.decode(data).ok()?).ok());
        let authority = authority
            .filter(|it| !it.is_empty())
            .ok_or_else(|| unusable("EKS shows no certificate authority"))?;

        let mut config = kube::Config::new(endpoint);
        config.root_cert = Some(authority.into_iter().map(pem::Pem::into_contents).collect());
        let token =
            token::presign(&self.sdk, name, now).await.map_err(|error| unusable(&root_cause(&*error)))?;
        config.auth_info.token = Some(token.into());
        let client = transport::connect(config).map_err(|error| unusable(&root_cause(&error)))?;
        let vpc = cluster.and_then(|it| it.resources_vpc_config()?.vpc_id()?.parse().ok());
        let egress_mode =
            cluster.and_then(|it| Some(it.resources_vpc_config()?.control_plane_egress_mode()?.to_string()));
        Ok(Session { egress_mode, ..Session::new(client, vpc, now) })
    }
}
