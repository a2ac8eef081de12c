//! Everything else that we read from the cluster: volumes, Services, the CNI's settings and our own rights.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::{
    apps::v1::DaemonSet,
    authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec},
    core::v1::{PersistentVolumeClaim, Service},
    storage::v1::VolumeAttachment,
};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, PostParams},
};
use offramp_core::{audit::Cni, node::Labels};

use super::{Cluster, ClusterError};
use crate::Error;

/// A verb, an API group, and a resource with its subresource after a slash.
pub type Permission = (&'static str, &'static str, &'static str);

impl Cluster {
    /// The persistent volumes attached to each Node.
    pub async fn attachments(&self) -> Result<BTreeMap<String, BTreeSet<String>>, ClusterError> {
        let mut attached: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
        self.list("list volume attachments", Api::all, ListParams::default(), |it: VolumeAttachment| {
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
            .call(&format!("read the claim {namespace}/{claim}"), get)
            .await?
            .and_then(|it| it.spec?.volume_name))
    }

    /// The namespace and selector of each Service that a load balancer can reach through a node port.
    pub async fn balanced_selectors(&self) -> Result<Vec<(String, Labels)>, ClusterError> {
        let selector = |it: Service| {
            let spec =
                it.spec.filter(|spec| matches!(spec.type_.as_deref(), Some("LoadBalancer" | "NodePort")))?;
            Some((it.metadata.namespace?, spec.selector.filter(|selector| !selector.is_empty())?))
        };
        let mut selectors = Vec::new();
        self.list("list Services", Api::all, ListParams::default(), |it| selectors.extend(selector(it)))
            .await?;
        Ok(selectors)
    }

    /// `None` in a cluster that does not run the VPC CNI.
    pub async fn cni(&self) -> Result<Option<Cni>, Error> {
        let get = |client| async move {
            Api::<DaemonSet>::namespaced(client, "kube-system").get_opt("aws-node").await
        };
        let pod = self.call("read the DaemonSet aws-node", get).await?.and_then(|it| it.spec?.template.spec);
        let Some(container) = pod.and_then(|pod| pod.containers.into_iter().find(|it| it.name == "aws-node"))
        else {
            return Ok(None);
        };
        let env = container.env.unwrap_or_default();
        let indirect =
            env.iter().find(|it| it.value_from.is_some() && Cni::VARIABLES.contains(&it.name.as_str()));
        let source = indirect
            .map(|it| it.name.as_str())
            .or(container.env_from.filter(|it| !it.is_empty()).map(|_| "envFrom"));
        if let Some(source) = source {
            return Err(Error::Refused(format!(
                "cannot tell aws-node's settings: {source} refers to another object"
            )));
        }
        Ok(Some(Cni::from_env(&env.into_iter().map(|it| (it.name, it.value.unwrap_or_default())).collect())))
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
            .list("list ENIConfigs", |client| Api::all_with(client, &resource), ListParams::default(), each)
            .await
        {
            // With no such resource defined, there are none.
            Err(error) if error.code() != Some(404) => Err(error),
            _ => Ok(configs),
        }
    }

    pub async fn may(&self, (verb, group, resource): Permission) -> Result<bool, ClusterError> {
        let mut parts = resource.split('/').map(str::to_owned);
        let attributes = ResourceAttributes {
            verb: Some(verb.into()),
            group: Some(group.into()),
            resource: parts.next(),
            subresource: parts.next(),
            ..ResourceAttributes::default()
        };
        let spec =
            SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() };
        let review = SelfSubjectAccessReview { spec, ..Default::default() };
        let ask = |client| async move { Api::all(client).create(&PostParams::default(), &review).await };
        Ok(self.call("check our Kubernetes rights", ask).await?.status.is_some_and(|status| status.allowed))
    }
}
