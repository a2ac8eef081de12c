//! What the gate reads of the cluster, and what doctor asks of its webhook.

use http::{StatusCode, header::WARNING};
use jiff::Timestamp;
use k8s_openapi::api::{admissionregistration::v1::ValidatingWebhookConfiguration, core::v1 as api};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, EvictParams, GroupVersionKind, PostParams},
    client::Body,
    core::{Request, Status},
};
use offramp_gate_rules::{
    NodeClaim,
    probe::{WEBHOOK, Webhook},
};
use offramp_model::node::Node;
use offramp_shared::cluster::{Cluster, ClusterError, convert};

const TERMINATION_ANNOTATION: &str = "karpenter.sh/nodeclaim-termination-timestamp";

#[derive(Clone, Copy)]
pub(crate) struct Admission<'a>(pub &'a Cluster);

pub(crate) struct SeenNode {
    pub node: Node,
    pub deleted: Option<Timestamp>,
    /// The name of the NodeClaim that owns it.
    claim: Option<String>,
}

impl Admission<'_> {
    /// The name of the pod's Node. `None` if it has none, or there is no such pod.
    pub(crate) async fn node_of(self, namespace: &str, pod: &str) -> Result<Option<String>, ClusterError> {
        let get = |client| async move { Api::<api::Pod>::namespaced(client, namespace).get_opt(pod).await };
        Ok(self
            .0
            .connection()
            .call(&format!("read the pod {namespace}/{pod}"), get)
            .await?
            .and_then(|it| it.spec?.node_name))
    }

    pub(crate) async fn node(self, name: &str) -> Result<Option<SeenNode>, ClusterError> {
        let get = |client| async move { Api::<api::Node>::all(client).get_opt(name).await };
        Ok(self.0.connection().call(&format!("read the Node {name}"), get).await?.map(|it| {
            let mut owners = it.metadata.owner_references.iter().flatten();
            let claim = owners
                .find(|owner| owner.kind == "NodeClaim" && owner.api_version.starts_with("karpenter.sh/"));
            SeenNode {
                claim: claim.map(|owner| owner.name.clone()),
                deleted: it.metadata.deletion_timestamp.as_ref().map(|time| time.0),
                node: convert::node(it),
            }
        }))
    }

    /// Makes a call only for a deleted Node of Karpenter's.
    pub(crate) async fn karpenters_deadline(
        self,
        seen: &SeenNode,
    ) -> Result<Option<Timestamp>, ClusterError> {
        let (Some(name), Some(deleted)) = (&seen.claim, seen.deleted) else { return Ok(None) };
        Ok(self.node_claim(name).await?.and_then(|DynamicObject { metadata, data, .. }| {
            let claim = NodeClaim {
                terminates: metadata
                    .annotations
                    .as_ref()
                    .and_then(|it| it.get(TERMINATION_ANNOTATION))
                    .map(String::as_str),
                grace: data["spec"]["terminationGracePeriod"].as_str(),
                deleted: metadata.deletion_timestamp.map_or(deleted, |time| time.0),
            };
            claim.deadline()
        }))
    }

    pub(crate) async fn node_claim(self, name: &str) -> Result<Option<DynamicObject>, ClusterError> {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("karpenter.sh", "v1", "NodeClaim"));
        let get = |client| async move { Api::all_with(client, &resource).get(name).await };
        match self.0.connection().call(&format!("read the NodeClaim {name}"), get).await {
            // Also where no such resource is defined.
            Err(error) if error.code() == Some(404) => Ok(None),
            other => other.map(Some),
        }
    }

    /// Its URL holds the token, and goes no further than this.
    pub(crate) async fn webhook(self) -> Result<Webhook, ClusterError> {
        let get =
            |client| async move { Api::<ValidatingWebhookConfiguration>::all(client).get_opt(WEBHOOK).await };
        let found =
            self.0.connection().call(&format!("read the webhook configuration {WEBHOOK}"), get).await?;
        Ok(match found.and_then(|it| it.webhooks) {
            None => Webhook::Absent,
            Some(all) if all.iter().all(|it| it.failure_policy.as_deref() == Some("Ignore")) => {
                Webhook::FailsOpen
            }
            Some(_) => Webhook::FailsClosed,
        })
    }

    /// The warnings for a dry run of an eviction from the namespace `default`. Webhooks are called before the pod
    /// is looked for.
    pub(crate) async fn try_eviction(self, pod: &str) -> Result<Vec<String>, ClusterError> {
        let params = EvictParams {
            post_options: PostParams { dry_run: true, ..PostParams::default() },
            ..EvictParams::default()
        };
        let send = |client: Client| async move {
            let request = Request::new("/api/v1/namespaces/default/pods")
                .evict(pod, &params)
                .map_err(kube::Error::BuildRequest)?;
            let (head, body) = client.send(request.map(Body::from)).await?.into_parts();
            let warnings =
                Vec::from_iter(head.headers.get_all(WARNING).iter().filter_map(|it| warning(it.as_bytes())));
            if !warnings.is_empty() || head.status.is_success() || head.status == StatusCode::NOT_FOUND {
                return Ok(warnings);
            }
            let status: Status = serde_json::from_slice(&body.collect_bytes().await?).unwrap_or_default();
            Err(kube::Error::Api(Box::new(Status { code: head.status.as_u16(), ..status })))
        };
        self.0.connection().call("test the gate's webhook with a dry run of an eviction", send).await
    }
}

/// The text in `299 - "text"`, which is quoted as JSON would have it.
fn warning(header: &[u8]) -> Option<String> {
    serde_json::from_slice(header.splitn(3, |byte| *byte == b' ').nth(2)?).ok()
}
