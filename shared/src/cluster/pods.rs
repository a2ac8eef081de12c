//! Pods, and the disruption budgets that protect them. Every deletion has a UID precondition.

use k8s_openapi::api::{core::v1 as api, policy::v1::PodDisruptionBudget};
use kube::{
    Api,
    api::{DeleteParams, EvictParams, ListParams},
    core::{Selector, SelectorExt},
};
use offramp_core::node::Pod;

use super::{Cluster, ClusterError, convert, found, only};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Eviction {
    /// Accepted, or the pod was already gone.
    Done,
    /// A budget forbids it, or the pod is under two.
    Protected,
    NamespaceTerminating,
}

struct Budget {
    namespace: String,
    name: String,
    selector: Selector,
    allows_disruption: bool,
}

#[derive(Default)]
pub struct Budgets(Vec<Budget>);

impl Budgets {
    fn over<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Budget> {
        self.0.iter().filter(|it| it.namespace == pod.id.namespace && it.selector.matches(&pod.labels))
    }

    pub fn covering(&self, pod: &Pod) -> Vec<String> {
        self.over(pod).map(|it| format!("{}/{}", it.namespace, it.name)).collect()
    }

    /// Those that would refuse the pod's eviction now. Any two do, whatever they allow.
    pub fn blocking(&self, pod: &Pod) -> Vec<String> {
        let blocked = self.over(pod).count() > 1 || self.over(pod).any(|it| !it.allows_disruption);
        if blocked { self.covering(pod) } else { Vec::new() }
    }
}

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

    pub async fn budgets(&self) -> Result<Budgets, ClusterError> {
        let budget = |it: PodDisruptionBudget| {
            Some(Budget {
                namespace: it.metadata.namespace?,
                name: it.metadata.name?,
                selector: it.spec?.selector?.try_into().ok()?,
                allows_disruption: it.status.is_some_and(|status| status.disruptions_allowed > 0),
            })
        };
        let mut budgets = Vec::new();
        self.list("list disruption budgets", Api::all, ListParams::default(), |it| {
            budgets.extend(budget(it))
        })
        .await?;
        Ok(Budgets(budgets))
    }

    pub async fn evict(&self, pod: &Pod) -> Result<Eviction, ClusterError> {
        let params = EvictParams { delete_options: Some(only(&pod.id.uid)), ..EvictParams::default() };
        let evict = |client| async move {
            Api::<api::Pod>::namespaced(client, &pod.id.namespace).evict(&pod.id.name, &params).await
        };
        let Err(error) = found(self.call(&format!("evict {}", pod.id), evict).await) else {
            return Ok(Eviction::Done);
        };
        let ClusterError::Answered { code, message, .. } = &error else { return Err(error) };
        // The same codes also mean rate limiting, a server fault and missing RBAC.
        match code {
            429 if message.contains("disruption budget") => Ok(Eviction::Protected),
            500 if message.contains("PodDisruptionBudget") => Ok(Eviction::Protected),
            403 if message.contains("being terminated") => Ok(Eviction::NamespaceTerminating),
            _ => Err(error),
        }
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
