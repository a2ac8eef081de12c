//! Nodes.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1 as api;
use kube::{
    Api,
    api::{ListParams, Patch, PatchParams},
};
use offramp_core::{
    ids::InstanceId,
    marks::MARKED_LABEL,
    node::{Labels, Node},
};
use serde_json::{Map, Value, json};

use super::{Cluster, ClusterError, Workloads, convert, found, only};

/// Kubelets and controllers write to Nodes too, so a patch can lose a race or two.
const PATCH_ATTEMPTS: u32 = 5;

impl Cluster {
    pub async fn nodes(&self) -> Result<Vec<Node>, ClusterError> {
        self.nodes_where(ListParams::default()).await
    }

    pub async fn marked_nodes(&self) -> Result<Vec<Node>, ClusterError> {
        self.nodes_where(ListParams::default().labels(MARKED_LABEL)).await
    }

    async fn nodes_where(&self, params: ListParams) -> Result<Vec<Node>, ClusterError> {
        let mut nodes = Vec::new();
        self.list("list Nodes", Api::all, params, |node| nodes.push(convert::node(node))).await?;
        Ok(nodes)
    }

    /// Node names by instance. It takes a whole listing.
    pub async fn node_names(&self) -> Result<BTreeMap<InstanceId, String>, ClusterError> {
        Ok(Workloads(self).index().await?.into_names())
    }

    pub async fn node(&self, name: &str) -> Result<Option<Node>, ClusterError> {
        Ok(Workloads(self).node(name).await?.map(|(node, _)| node))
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
            let patch = Patch::Merge(difference(&current, &wanted));
            let send = |client| async move {
                Api::<api::Node>::all(client).patch(name, &PatchParams::default(), &patch).await
            };
            attempts += 1;
            match self.call(&format!("patch the Node {name}"), send).await {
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
        found(self.call(&format!("delete the Node {}", node.name), delete).await)
    }
}

/// A JSON merge patch that holds only while the Node is at `from`'s version.
fn difference(from: &Node, to: &Node) -> Value {
    let changed = |from: &Labels, to: &Labels| -> Map<String, Value> {
        let keys = from.keys().chain(to.keys()).filter(|key| from.get(*key) != to.get(*key));
        keys.map(|key| (key.clone(), json!(to.get(key)))).collect()
    };
    let mut spec = Map::new();
    if from.cordoned != to.cordoned {
        spec.insert("unschedulable".into(), json!(to.cordoned.then_some(true)));
    }
    if from.taints != to.taints {
        spec.insert("taints".into(), json!(to.taints));
    }
    let (labels, annotations) =
        (changed(&from.labels, &to.labels), changed(&from.annotations, &to.annotations));
    json!({"metadata": {"resourceVersion": from.resource_version, "labels": labels, "annotations": annotations}, "spec": spec})
}
