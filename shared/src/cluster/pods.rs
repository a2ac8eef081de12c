//! Pods. Every deletion has a UID precondition.

use k8s_openapi::api::core::v1 as api;
use kube::{
    Api,
    api::{DeleteParams, ListParams},
};
use offramp_core::node::Pod;

use super::{Cluster, ClusterError, convert, found, only};

impl Cluster {
    pub async fn pods_on(&self, node: &str) -> Result<Vec<Pod>, ClusterError> {
        let (mut pods, params) = (Vec::new(), ListParams::default().fields(&format!("spec.nodeName={node}")));
        self.list(&format!("list the pods on {node}"), Api::all, params, |pod| pods.push(convert::pod(pod)))
            .await?;
        Ok(pods)
    }

    pub async fn each_pod(&self, mut each: impl FnMut(Pod)) -> Result<(), ClusterError> {
        self.list("list pods", Api::all, ListParams::default(), |pod| each(convert::pod(pod))).await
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
        found(self.call(&format!("delete the pod {}", pod.id), delete).await)
    }
}
