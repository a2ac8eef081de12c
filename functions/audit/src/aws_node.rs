//! The VPC CNI's settings, from its DaemonSet.

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm, PodSpec};
use offramp_model::selector::Requirement;

use crate::rules::{Cni, Placement};

/// A setting of `aws-node` comes from a ConfigMap or a Secret, which we may not read.
#[derive(Debug, thiserror::Error)]
#[error("cannot tell aws-node's settings: {0} refers to another object")]
pub(crate) struct Indirect(String);

pub(crate) fn settings(pod: PodSpec) -> Option<Result<Cni, Indirect>> {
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
    let cni = cni.of_image(&container.image.unwrap_or_default());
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
