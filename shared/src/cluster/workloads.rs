//! What a drain reads of the cluster, and its requests that pods stop.

use std::{collections::BTreeSet, net::IpAddr};

use k8s_openapi::{api::core::v1 as api, apimachinery::pkg::apis::meta::v1::Time};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, EvictParams, GroupVersionKind, ListParams, ObjectMeta, PostParams},
};
use offramp_model::{
    drain::{Answer, DisruptionBudget, NodeEvent, NodeIndex, NodeView, Refusal, Spend, Spent},
    node::{Pod, PodKind, PodState},
    routes::{Binding, Bindings, Services},
    text::clip,
};
use serde_json::Value;

use super::{Cluster, ClusterError, budgets, convert, no_answer, only};

#[derive(Clone, Copy)]
pub struct Workloads<'a>(pub &'a Cluster);

impl Workloads<'_> {
    /// `spec.providerID` is no field selector, so this takes a whole listing.
    pub async fn index(self) -> Result<NodeIndex, ClusterError> {
        let mut index = NodeIndex::default();
        self.0
            .connection
            .list("list Nodes", Api::all, ListParams::default(), |node| index.add(convert::node(node)))
            .await?;
        Ok(index)
    }

    pub async fn inspect(self, name: &str) -> Result<Option<Box<NodeView>>, ClusterError> {
        let Some(node) = self.0.node(name).await? else { return Ok(None) };
        let pods = self.0.pods_on(name).await?;
        let mut staying_volumes = BTreeSet::new();
        for pod in pods.iter().filter(|pod| pod.kind != PodKind::Workload) {
            for claim in &pod.claims {
                staying_volumes.extend(self.0.volume_of(&pod.id.namespace, claim).await?);
            }
        }
        Ok(Some(Box::new(NodeView { node, pods, staying_volumes })))
    }

    pub async fn pods_of(self, namespace: &str) -> Result<Vec<Pod>, ClusterError> {
        let (mut pods, attempt) = (Vec::new(), format!("list the pods of {namespace}"));
        let each = |pod| pods.push(convert::pod(pod));
        self.0
            .connection
            .list(&attempt, |client| Api::namespaced(client, namespace), ListParams::default(), each)
            .await?;
        Ok(pods)
    }

    pub async fn pods_with_host_ports(self) -> Result<Vec<Pod>, ClusterError> {
        let mut pods = Vec::new();
        let each = |pod| pods.extend(Some(convert::pod(pod)).filter(|pod| !pod.host_ports.is_empty()));
        self.0.connection.list("list the pods", Api::all, ListParams::default(), each).await?;
        Ok(pods)
    }

    /// Whether a live pod has that address.
    pub async fn has_pod_at(self, address: IpAddr) -> Result<bool, ClusterError> {
        let (mut has, params) = (false, ListParams::default().fields(&format!("status.podIP={address}")));
        let each = |pod| has |= convert::pod(pod).state == PodState::Live;
        self.0.connection.list(&format!("look for a pod at {address}"), Api::all, params, each).await?;
        Ok(has)
    }

    pub async fn services(self) -> Result<Services, ClusterError> {
        super::services::list(&self.0.connection).await
    }

    pub async fn bindings(self) -> Result<Bindings, ClusterError> {
        let resource =
            ApiResource::from_gvk(&GroupVersionKind::gvk("elbv2.k8s.aws", "v1beta1", "TargetGroupBinding"));
        let mut bindings = Bindings::default();
        let each = |object: DynamicObject| bindings.add(binding(&object));
        match self
            .0
            .connection
            .list(
                "list TargetGroupBindings",
                |client| Api::all_with(client, &resource),
                ListParams::default(),
                each,
            )
            .await
        {
            // With no such resource defined, there are none.
            Err(error) if error.code() != Some(404) => Err(error),
            _ => Ok(bindings),
        }
    }

    pub async fn budgets(self) -> Result<Vec<DisruptionBudget>, ClusterError> {
        budgets::list(&self.0.connection).await
    }

    /// Enters pods in a budget's status, renews their entries, or gives them back, all in one write.
    pub async fn spend(self, spend: &Spend) -> Result<Spent, ClusterError> {
        budgets::spend(&self.0.connection, spend).await
    }

    /// It is sent once: the caller decides when to ask again.
    pub async fn evict(self, pod: &Pod) -> Result<Answer, ClusterError> {
        let params = EvictParams { delete_options: Some(only(&pod.id.uid)), ..EvictParams::default() };
        let evict = |client| async move {
            Api::<api::Pod>::namespaced(client, &pod.id.namespace).evict(&pod.id.name, &params).await
        };
        let attempt = format!("evict {}", pod.id);
        match self.0.connection.call_once(&attempt, evict).await {
            Ok(Ok(_)) => Ok(Answer::Accepted),
            Ok(Err(status)) => Answer::of_error(status.code, &status.message)
                .ok_or_else(|| ClusterError::answered(&attempt, &status)),
            // A dead webhook is given as long by default as we give the whole call, so its refusal never arrives.
            Err(ClusterError::Unreachable { cause, .. }) if cause == no_answer() => {
                Ok(Answer::Refused(Refusal::Other(format!("its eviction got {cause}"))))
            }
            Err(error) => Err(error),
        }
    }

    pub async fn tell(self, it: &NodeEvent) -> Result<(), ClusterError> {
        let node = Some(it.node.clone());
        let event = api::Event {
            // kubectl orders the Events of one second by name.
            metadata: ObjectMeta {
                generate_name: Some(format!("offramp.{:x}.", it.at.as_nanosecond())),
                ..ObjectMeta::default()
            },
            // As the kubelet does it, the name stands for the UID: `kubectl describe node` looks for that.
            involved_object: api::ObjectReference {
                kind: Some("Node".into()),
                name: node.clone(),
                uid: node,
                ..Default::default()
            },
            source: Some(api::EventSource { component: Some("offramp".into()), host: None }),
            type_: Some(if it.warning { "Warning" } else { "Normal" }.into()),
            reason: Some(it.reason.clone()),
            message: Some(clip(&it.message)),
            first_timestamp: Some(Time(it.at)),
            last_timestamp: Some(Time(it.at)),
            count: Some(1),
            ..api::Event::default()
        };
        let create = |client| async move {
            Api::<api::Event>::namespaced(client, "default").create(&PostParams::default(), &event).await
        };
        let attempt = format!("write an Event on the Node {}", it.node);
        self.0
            .connection
            .call_once(&attempt, create)
            .await?
            .map(drop)
            .map_err(|status| ClusterError::answered(&attempt, &status))
    }
}

fn binding(object: &DynamicObject) -> Binding {
    let spec = &object.data["spec"];
    let text = |value: &Value| value.as_str().filter(|text| !text.is_empty()).map(clip);
    Binding {
        target_group: text(&spec["targetGroupARN"]).or(text(&spec["targetGroupName"])).unwrap_or_default(),
        namespace: object.metadata.namespace.clone().unwrap_or_default(),
        service: text(&spec["serviceRef"]["name"]).unwrap_or_default(),
        by_another_role: text(&spec["iamRoleArnToAssume"]).is_some(),
    }
}
