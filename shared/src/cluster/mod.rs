//! The EKS cluster. Every deletion has a UID precondition.

mod budgets;
mod connection;
pub mod convert;
mod error;
mod patch;
mod services;
mod session;
mod surges;
mod token;
mod transport;
mod workloads;

use std::collections::{BTreeMap, BTreeSet};

use aws_config::SdkConfig;
use k8s_openapi::api::{
    admissionregistration::v1::ValidatingWebhookConfiguration,
    apps::v1::DaemonSet,
    authorization::v1::{
        ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec, SubjectAccessReview,
        SubjectAccessReviewSpec,
    },
    core::v1::{self as api, PersistentVolumeClaim},
    storage::v1::VolumeAttachment,
};
use kube::{
    Api, Client,
    api::{
        ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams,
        PostParams,
    },
};
use offramp_model::{
    ids::VpcId,
    node::{Node, Pod},
    protection::Replica,
    token::GATE_WEBHOOK,
};

use self::connection::no_answer;
pub use self::{connection::Connection, error::unless_gone};
pub use self::{error::ClusterError, surges::Surges, workloads::Workloads};
use crate::Clock;

/// Kubelets and controllers write to Nodes too, so a patch can lose a race or two.
const PATCH_ATTEMPTS: u32 = 5;

/// A verb, an API group, and a resource with its subresource after a slash.
pub type Permission = (&'static str, &'static str, &'static str);

pub struct Cluster {
    connection: Connection,
}

impl Cluster {
    pub fn new(name: String, sdk: &SdkConfig, clock: &Clock) -> Self {
        Self { connection: Connection::new(name, sdk, clock) }
    }

    /// For calls that only one job makes.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// Uses a client that is already signed in, and never asks EKS.
    pub fn connect_with(&mut self, client: Client) {
        self.connection.connect_with(client);
    }

    pub fn name(&self) -> &str {
        self.connection.name()
    }

    /// Asks EKS for the cluster, unless it has lately.
    pub async fn reach(&self) -> Result<(), ClusterError> {
        self.vpc().await.map(drop)
    }

    /// The VPC that EKS says it is in.
    pub async fn vpc(&self) -> Result<Option<VpcId>, ClusterError> {
        self.connection.vpc().await
    }

    /// How EKS says that the control plane reaches a webhook, as it spells it.
    pub async fn egress_mode(&self) -> Result<Option<String>, ClusterError> {
        Ok(self.connection.session().await?.egress_mode)
    }

    /// All, or those that match a label selector.
    pub async fn nodes(&self, selector: Option<&str>) -> Result<Vec<Node>, ClusterError> {
        let params = ListParams { label_selector: selector.map(Into::into), ..ListParams::default() };
        let mut nodes = Vec::new();
        self.connection.list("list Nodes", Api::all, params, |node| nodes.push(convert::node(node))).await?;
        Ok(nodes)
    }

    pub async fn node(&self, name: &str) -> Result<Option<Node>, ClusterError> {
        let get = |client| async move { Api::<api::Node>::all(client).get_opt(name).await };
        Ok(self.connection.call(&format!("read the Node {name}"), get).await?.map(convert::node))
    }

    /// Patches the Node to what `change` makes of it, if nobody has written to it since it was read. If
    /// somebody has, and it is still the same instance's, `change` is applied to it as it is now.
    pub async fn change_node(&self, node: &Node, change: impl Fn(&Node) -> Node) -> Result<(), ClusterError> {
        let (name, mut current, mut attempts) = (node.name.as_str(), node.clone(), 0);
        loop {
            let wanted = change(&current);
            if wanted == current {
                return Ok(());
            }
            let patch = Patch::Merge(patch::difference(&current, &wanted));
            let send = |client| async move {
                Api::<api::Node>::all(client).patch(name, &PatchParams::default(), &patch).await
            };
            attempts += 1;
            match self.connection.call(&format!("patch the Node {name}"), send).await {
                Err(error) if error.code() == Some(409) && attempts < PATCH_ATTEMPTS => {}
                // A webhook can refuse with a 404 too.
                Err(error) if error.code() != Some(404) || error.to_string().contains("webhook") => {
                    return Err(error);
                }
                _ => return Ok(()),
            }
            match self.node(name).await? {
                Some(now) if (&now.uid, &now.instance) == (&node.uid, &node.instance) => current = now,
                _ => return Ok(()),
            }
        }
    }

    /// Says whether this call deleted it.
    pub async fn delete_node(&self, node: &Node) -> Result<bool, ClusterError> {
        let delete =
            |client| async move { Api::<api::Node>::all(client).delete(&node.name, &only(&node.uid)).await };
        found(self.connection.call(&format!("delete the Node {}", node.name), delete).await)
    }

    pub async fn pods_on(&self, node: &str) -> Result<Vec<Pod>, ClusterError> {
        let (mut pods, params) = (Vec::new(), ListParams::default().fields(&format!("spec.nodeName={node}")));
        self.connection
            .list(&format!("list the pods on {node}"), Api::all, params, |pod| pods.push(convert::pod(pod)))
            .await?;
        Ok(pods)
    }

    pub async fn each_pod(&self, mut each: impl FnMut(Pod)) -> Result<(), ClusterError> {
        self.connection
            .list("list pods", Api::all, ListParams::default(), |pod| each(convert::pod(pod)))
            .await
    }

    /// Never with a grace of 0, which would force it. Says whether the pod was there.
    pub async fn delete_gracefully(&self, pod: &Pod) -> Result<bool, ClusterError> {
        self.delete_pod(pod, only(&pod.id.uid).grace_period(pod.grace_seconds.max(1))).await
    }

    /// Only for a pod whose instance is known to be terminated.
    pub async fn force_delete(&self, pod: &Pod) -> Result<bool, ClusterError> {
        self.delete_pod(pod, only(&pod.id.uid).grace_period(0)).await
    }

    async fn delete_pod(&self, pod: &Pod, params: DeleteParams) -> Result<bool, ClusterError> {
        let delete = |client| async move {
            Api::<api::Pod>::namespaced(client, &pod.id.namespace).delete(&pod.id.name, &params).await
        };
        found(self.connection.call(&format!("delete the pod {}", pod.id), delete).await)
    }

    /// The persistent volumes attached to each Node.
    pub async fn attachments(&self) -> Result<BTreeMap<String, BTreeSet<String>>, ClusterError> {
        let mut attached: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
        self.connection
            .list("list volume attachments", Api::all, ListParams::default(), |it: VolumeAttachment| {
                attached.entry(it.spec.node_name).or_default().extend(it.spec.source.persistent_volume_name);
            })
            .await?;
        Ok(attached)
    }

    pub async fn volume_of(&self, namespace: &str, claim: &str) -> Result<Option<String>, ClusterError> {
        let get = |client| async move {
            Api::<PersistentVolumeClaim>::namespaced(client, namespace).get_opt(claim).await
        };
        Ok(self
            .connection
            .call(&format!("read the claim {namespace}/{claim}"), get)
            .await?
            .and_then(|it| it.spec?.volume_name))
    }

    /// Hands every pod to `each`, with its workload.
    pub(crate) async fn each_replica(&self, mut each: impl FnMut(Replica)) -> Result<(), ClusterError> {
        self.connection
            .list("list pods", Api::all, ListParams::default(), |pod| each(convert::replica(pod)))
            .await
    }

    /// As in 1.34. EKS writes it `34+`.
    pub(crate) async fn minor_version(&self) -> Result<Option<u32>, ClusterError> {
        let get = |client: Client| async move { client.apiserver_version().await };
        Ok(self
            .connection
            .call("read the cluster's version", get)
            .await?
            .minor
            .trim_end_matches('+')
            .parse()
            .ok())
    }

    /// On every object, or on the one with this namespace and name.
    pub async fn may(
        &self,
        permission: Permission,
        object: Option<(&str, &str)>,
    ) -> Result<bool, ClusterError> {
        let spec = SelfSubjectAccessReviewSpec {
            resource_attributes: Some(attributes(permission, object)),
            ..Default::default()
        };
        let review = SelfSubjectAccessReview { spec, ..Default::default() };
        let ask = |client| async move { Api::all(client).create(&PostParams::default(), &review).await };
        Ok(self
            .connection
            .call("check our Kubernetes rights", ask)
            .await?
            .status
            .is_some_and(|status| status.allowed))
    }

    /// On every object, whoever asks.
    pub async fn drain_may(&self, permission: Permission) -> Result<bool, ClusterError> {
        let spec = SubjectAccessReviewSpec {
            groups: Some(vec!["offramp-drain".into()]),
            resource_attributes: Some(attributes(permission, None)),
            ..Default::default()
        };
        let review = SubjectAccessReview { spec, ..Default::default() };
        let ask = |client| async move { Api::all(client).create(&PostParams::default(), &review).await };
        let answer = self.connection.call("check drain's Kubernetes rights", ask).await?;
        Ok(answer.status.is_some_and(|status| status.allowed))
    }

    /// The configuration holds the gate's token, and goes no further than this.
    pub async fn has_gate_webhook(&self) -> Result<bool, ClusterError> {
        let get = |client| async move {
            Api::<ValidatingWebhookConfiguration>::all(client).get_opt(GATE_WEBHOOK).await
        };
        let found =
            self.connection.call(&format!("read the webhook configuration {GATE_WEBHOOK}"), get).await?;
        Ok(found
            .and_then(|configuration| configuration.webhooks)
            .is_some_and(|webhooks| !webhooks.is_empty()))
    }

    /// The spec of its pods. `None` in a cluster that does not run the VPC CNI.
    pub async fn aws_node(&self) -> Result<Option<api::PodSpec>, ClusterError> {
        let get = |client| async move {
            Api::<DaemonSet>::namespaced(client, "kube-system").get_opt("aws-node").await
        };
        Ok(self
            .connection
            .call("read the DaemonSet aws-node", get)
            .await?
            .and_then(|it| it.spec?.template.spec))
    }

    /// Each ENIConfig's subnet, by its name.
    pub async fn eni_configs(&self) -> Result<BTreeMap<String, String>, ClusterError> {
        let resource =
            ApiResource::from_gvk(&GroupVersionKind::gvk("crd.k8s.amazonaws.com", "v1alpha1", "ENIConfig"));
        let mut configs = BTreeMap::new();
        let each = |it: DynamicObject| {
            let subnet = it.data["spec"]["subnet"].as_str().unwrap_or_default().to_owned();
            configs.insert(it.metadata.name.unwrap_or_default(), subnet);
        };
        match self
            .connection
            .list("list ENIConfigs", |client| Api::all_with(client, &resource), ListParams::default(), each)
            .await
        {
            // With no such resource defined, there are none.
            Err(error) if error.code() != Some(404) => Err(error),
            _ => Ok(configs),
        }
    }
}

/// Says whether a call with a UID precondition found its object: 409 means that another has the name now.
fn found<T>(result: Result<T, ClusterError>) -> Result<bool, ClusterError> {
    match result {
        Err(error) if matches!(error.code(), Some(404 | 409)) => Ok(false),
        other => other.map(|_| true),
    }
}

fn only(uid: &str) -> DeleteParams {
    let preconditions = kube::api::Preconditions { uid: Some(uid.to_owned()), resource_version: None };
    DeleteParams::default().preconditions(preconditions)
}

fn attributes((verb, group, resource): Permission, object: Option<(&str, &str)>) -> ResourceAttributes {
    let mut parts = resource.split('/').map(str::to_owned);
    ResourceAttributes {
        verb: Some(verb.into()),
        group: Some(group.into()),
        resource: parts.next(),
        subresource: parts.next(),
        namespace: object.map(|(namespace, _)| namespace.into()),
        name: object.map(|(_, name)| name.into()),
        ..ResourceAttributes::default()
    }
}
