//! The VPC CNI's settings.

use std::collections::BTreeMap;

use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{NodeSelectorRequirement, NodeSelectorTerm, PodSpec},
};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
};
use offramp_core::audit::{Cni, Placement, Requirement};

use super::{Cluster, ClusterError};

/// A setting of `aws-node` comes from a ConfigMap or a Secret, which we may not read.
#[derive(Debug, thiserror::Error)]
#[error("cannot tell aws-node's settings: {0} refers to another object")]
pub(crate) struct Indirect(String);

impl Cluster {
    /// `None` in a cluster that does not run the VPC CNI.
    pub(crate) async fn aws_node(&self) -> Result<Option<Result<Cni, Indirect>>, ClusterError> {
        let get = |client| async move {
            Api::<DaemonSet>::namespaced(client, "kube-system").get_opt("aws-node").await
        };
        Ok(self
            .call("read the DaemonSet aws-node", get)
            .await?
            .and_then(|it| settings(it.spec?.template.spec?)))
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
}

fn settings(pod: PodSpec) -> Option<Result<Cni, Indirect>> {
    let container = pod.containers.into_iter().find(|it| it.name == "aws-node")?;
    let env = container.env.unwrap_or_default();
    if let Some(variable) = env.iter().find(|it| it.value_from.is_some() && Cni::reads(&it.name)) {
        return Some(Err(Indirect(variable.name.clone())));
    }
    if container.env_from.is_some_and(|sources| !sources.is_empty()) {
        return Some(Err(Indirect("envFrom".into())));
    }
    let affinity =
        pod.affinity.and_then(|it| it.node_affinity?.required_during_scheduling_ignored_during_execution);
    let terms = affinity.map(|it| it.node_selector_terms.into_iter().map(requirements).collect());
    let cni = Cni::from_env(&env.into_iter().map(|it| (it.name, it.value.unwrap_or_default())).collect());
    Some(Ok(cni.placed(Placement::new(pod.node_selector.unwrap_or_default(), terms))))
}

fn requirements(term: NodeSelectorTerm) -> Vec<Requirement> {
    let on_label = |it: NodeSelectorRequirement| {
        Requirement::new(Some(it.key), it.operator, it.values.unwrap_or_default())
    };
    let on_name =
        |it: NodeSelectorRequirement| Requirement::new(None, it.operator, it.values.unwrap_or_default());
    let labels = term.match_expressions.into_iter().flatten().map(on_label);
    labels.chain(term.match_fields.into_iter().flatten().map(on_name)).collect()
}
