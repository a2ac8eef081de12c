//! Everything else that we read from the cluster: volumes, Services and our own rights.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::{
    authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec},
    core::v1::{self as api, PersistentVolumeClaim, Service},
    storage::v1::VolumeAttachment,
};
use kube::{
    Api,
    api::{ListParams, PostParams},
};
use offramp_core::{
    doctor::Workload,
    node::{Labels, Pod},
};

use super::{Cluster, ClusterError, convert};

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

    /// Hands every pod to `each`, with its workload and its containers' names.
    pub(crate) async fn each_pod_of_workload(
        &self,
        mut each: impl FnMut(&Pod, &Workload, &[String]),
    ) -> Result<(), ClusterError> {
        self.list("list pods", Api::all, ListParams::default(), |it: api::Pod| {
            let controller = it
                .metadata
                .owner_references
                .iter()
                .flatten()
                .find(|owner| owner.controller == Some(true))
                .cloned();
            let containers =
                Vec::from_iter(it.spec.iter().flat_map(|spec| &spec.containers).map(|it| it.name.clone()));
            let pod = convert::pod(it);
            each(
                &pod,
                &Workload::of(&pod, controller.as_ref().map(|it| (&*it.kind, &*it.name))),
                &containers,
            );
        })
        .await
    }

    pub async fn may(&self, permission: Permission) -> Result<bool, ClusterError> {
        self.may_on(permission, None).await
    }

    /// On every object, or on the one with this namespace and name.
    pub(crate) async fn may_on(
        &self,
        (verb, group, resource): Permission,
        object: Option<(&str, &str)>,
    ) -> Result<bool, ClusterError> {
        let mut parts = resource.split('/').map(str::to_owned);
        let attributes = ResourceAttributes {
            verb: Some(verb.into()),
            group: Some(group.into()),
            resource: parts.next(),
            subresource: parts.next(),
            namespace: object.map(|(namespace, _)| namespace.into()),
            name: object.map(|(_, name)| name.into()),
            ..ResourceAttributes::default()
        };
        let spec =
            SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() };
        let review = SelfSubjectAccessReview { spec, ..Default::default() };
        let ask = |client| async move { Api::all(client).create(&PostParams::default(), &review).await };
        Ok(self.call("check our Kubernetes rights", ask).await?.status.is_some_and(|status| status.allowed))
    }
}
