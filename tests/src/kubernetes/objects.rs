//! Short ways to make the objects that tests need. Pods are in the namespace `default`.

use offramp_model::marks::EXCLUDE_LABEL;
use serde_json::{Value, json};

use super::Kubernetes;
use crate::{sim::Instance, until};

pub(super) const PODS: &str = "/api/v1/namespaces/default/pods";

pub const AUTOSCALERS_TAINT: &str = "ToBeDeletedByClusterAutoscaler";
pub const KARPENTERS_TAINT: &str = "karpenter.sh/disrupted";
pub const CORDONS_TAINT: &str = "node.kubernetes.io/unschedulable";
/// On a NodeClaim that has a `terminationGracePeriod`, once it is deleted.
pub const CLAIMS_DEADLINE: &str = "karpenter.sh/nodeclaim-termination-timestamp";
pub const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";

/// Applies a JSON merge patch.
pub fn merge(mut object: Value, patch: Value) -> Value {
    let Value::Object(fields) = patch else { return patch };
    if !object.is_object() {
        object = json!({});
    }
    for (name, value) in fields {
        match value {
            Value::Null => _ = object.as_object_mut().and_then(|it| it.remove(&name)),
            value => object[&name] = merge(object[&name].take(), value),
        }
    }
    object
}

/// A ready m5.large, named for its DNS name.
pub fn node_object(instance: &Instance) -> Value {
    let labels =
        json!({"node.kubernetes.io/instance-type": "m5.large", "topology.kubernetes.io/zone": instance.zone});
    json!({
        "metadata": {"name": instance.dns_name(), "labels": labels},
        "spec": {"providerID": format!("aws:///{}/{}", instance.zone, instance.id)},
        "status": {
            "addresses": [{"type": "InternalIP", "address": instance.address}],
            "conditions": [{"type": "Ready", "status": "True"}],
            "allocatable": {"pods": "29"},
        },
    })
}

pub fn is_excluded(node: &Value) -> bool {
    node["metadata"]["labels"][EXCLUDE_LABEL] == "true"
}

/// Whether the load balancer controller keeps the Node out of its target groups.
pub fn is_kept_out(node: &Value) -> bool {
    !node["metadata"]["labels"][EXCLUDE_LABEL].is_null()
        || has_taint(node, AUTOSCALERS_TAINT)
        || has_taint(node, KARPENTERS_TAINT)
        || !is_ready(node)
}

pub fn has_taint(node: &Value, key: &str) -> bool {
    node["spec"]["taints"].as_array().is_some_and(|taints| taints.iter().any(|it| it["key"] == key))
}

pub fn is_ready(node: &Value) -> bool {
    node["status"]["conditions"][0]["status"] == "True"
}

pub(super) fn instance_of(node: &Value) -> &str {
    node["spec"]["providerID"].as_str().and_then(|it| it.rsplit('/').next()).unwrap_or_default()
}

fn template(app: &str, spec: Value) -> Value {
    let spec = merge(
        json!({"containers": [{"name": app, "image": "none"}], "terminationGracePeriodSeconds": 2}),
        spec,
    );
    json!({"metadata": {"labels": {"app": app}}, "spec": spec})
}

impl Kubernetes {
    /// Launches an instance and joins it. Gives its id and its Node's name.
    pub async fn add_node(&self) -> (String, String) {
        self.add_node_with(json!({})).await
    }

    pub async fn add_node_with(&self, patch: Value) -> (String, String) {
        let instance = {
            let mut world = self.stack.world();
            let id = world.launch();
            world.instance(&id).tags.insert("eks:cluster-name".into(), crate::sim::CLUSTER.into());
            world.instances[&id].clone()
        };
        let node = self.create("/api/v1/nodes", merge(node_object(&instance), patch)).await;
        (instance.id, node["metadata"]["name"].as_str().expect("a name").to_owned())
    }

    pub async fn node(&self, name: &str) -> Value {
        self.get(&format!("/api/v1/nodes/{name}")).await
    }

    pub async fn patch_node(&self, name: &str, patch: Value) {
        self.send("PATCH", &format!("/api/v1/nodes/{name}"), patch).await;
    }

    /// A running pod with the label `app=<name>`. Gives its address.
    pub async fn add_pod(&self, name: &str, node: &str, spec: Value) -> String {
        let pod =
            merge(template(name, spec), json!({"metadata": {"name": name}, "spec": {"nodeName": node}}));
        self.create(PODS, pod).await;
        let address = self.stack.world().next_address().to_string();
        self.run_pod(name, &address).await.expect("the pod runs");
        address
    }

    pub async fn run_pod(&self, name: &str, address: &str) -> kube::Result<Value> {
        let status = json!({"phase": "Running", "podIP": address, "podIPs": [{"ip": address}], "conditions": [{"type": "Ready", "status": "True"}]});
        self.try_send("PATCH", &format!("{PODS}/{name}/status"), json!({"status": status})).await
    }

    pub async fn pod(&self, name: &str) -> Value {
        self.get(&format!("{PODS}/{name}")).await
    }

    /// Whether it exists and has no deletion timestamp.
    pub async fn is_live(&self, pod: &str) -> bool {
        let pod = self.pod(pod).await;
        !pod.is_null() && pod["metadata"]["deletionTimestamp"].is_null()
    }

    /// The pods of `app` on a node that are running and have no deletion timestamp.
    pub async fn live_pods(&self, app: &str, node: &str) -> Vec<Value> {
        let mut pods = self
            .list(&format!("{PODS}?labelSelector=app%3D{app}&fieldSelector=spec.nodeName%3D{node}"))
            .await;
        pods.retain(|pod| {
            pod["metadata"]["deletionTimestamp"].is_null() && pod["status"]["phase"] == "Running"
        });
        pods
    }

    /// Needs the controller manager and [`Self::start_kubelets`]. Gives its pod on `node`, once that runs.
    pub async fn add_daemon_set(&self, app: &str, spec: Value, node: &str) -> Value {
        self.add_controller("daemonsets", app, json!({"template": template(app, spec)})).await;
        until("the DaemonSet's pod runs", async || !self.live_pods(app, node).await.is_empty()).await;
        self.live_pods(app, node).await.remove(0)
    }

    pub async fn add_replica_set(&self, app: &str, replicas: u32) {
        self.add_workload("replicasets", app, replicas as usize, json!({})).await;
    }

    /// `resource` is `replicasets` or `deployments`, and `spec` is its pods'.
    pub async fn add_workload(&self, resource: &str, app: &str, replicas: usize, spec: Value) {
        self.add_controller(resource, app, json!({"replicas": replicas, "template": template(app, spec)}))
            .await;
    }

    /// It selects the label `app=<name>`, unless `spec` says otherwise.
    pub async fn add_service(&self, name: &str, spec: Value) {
        let spec = merge(json!({"selector": {"app": name}, "ports": [{"port": 80}]}), spec);
        self.create("/api/v1/namespaces/default/services", json!({"metadata": {"name": name}, "spec": spec}))
            .await;
    }

    async fn add_controller(&self, resource: &str, app: &str, spec: Value) {
        let object = json!({"metadata": {"name": app}, "spec": merge(spec, json!({"selector": {"matchLabels": {"app": app}}}))});
        self.create(&format!("/apis/apps/v1/namespaces/default/{resource}"), object).await;
    }

    /// Needs the controller manager, which works out what it allows.
    pub async fn add_budget(&self, name: &str, app: &str, min_available: u32) {
        let path = "/apis/policy/v1/namespaces/default/poddisruptionbudgets";
        let spec = json!({"minAvailable": min_available, "selector": {"matchLabels": {"app": app}}});
        self.create(path, json!({"metadata": {"name": name}, "spec": spec})).await;
        until("the budget has a status", async || {
            self.get(&format!("{path}/{name}")).await["status"]["observedGeneration"] == 1
        })
        .await;
    }

    /// The VPC CNI's DaemonSet, with these settings in place of any earlier ones.
    pub async fn set_cni(&self, env: &[(&str, &str)]) {
        let path = "/apis/apps/v1/namespaces/kube-system/daemonsets";
        let env: Vec<_> = env.iter().map(|(name, value)| json!({"name": name, "value": value})).collect();
        let pod = json!({"containers": [{"name": "aws-node", "image": "none", "env": env}]});
        let spec =
            json!({"selector": {"matchLabels": {"app": "aws-node"}}, "template": template("aws-node", pod)});
        self.try_send("DELETE", &format!("{path}/aws-node"), Value::Null).await.ok();
        self.create(path, json!({"metadata": {"name": "aws-node"}, "spec": spec})).await;
    }

    pub async fn add_eni_config(&self, name: &str, subnet: &str) {
        let config = json!({"metadata": {"name": name}, "spec": {"subnet": subnet}});
        self.add_custom("crd.k8s.amazonaws.com", "v1alpha1", "ENIConfig", config).await;
    }

    /// Makes a NodeClaim the Node's owner, as Karpenter does.
    pub async fn add_node_claim(&self, node: &str, claim: Value) {
        let claim = self.add_custom("karpenter.sh", "v1", "NodeClaim", claim).await;
        let (name, uid) = (&claim["metadata"]["name"], &claim["metadata"]["uid"]);
        let owner = json!({"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "name": name, "uid": uid});
        self.patch_node(node, json!({"metadata": {"ownerReferences": [owner]}})).await;
    }

    /// An object of a cluster-wide kind, which this defines if need be.
    async fn add_custom(&self, group: &str, version: &str, kind: &str, object: Value) -> Value {
        let plural = format!("{}s", kind.to_lowercase());
        let schema =
            json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let definition = json!({
            "metadata": {"name": format!("{plural}.{group}")},
            "spec": {
                "group": group, "scope": "Cluster", "names": {"plural": plural, "kind": kind},
                "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
            },
        });
        self.try_send("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
            .await
            .ok();
        let object = merge(object, json!({"apiVersion": format!("{group}/{version}"), "kind": kind}));
        let (path, mut made) = (format!("/apis/{group}/{version}/{plural}"), None);
        until("the kind is served", async || {
            made = self.try_send("POST", &path, object.clone()).await.ok();
            made.is_some()
        })
        .await;
        made.unwrap_or_default()
    }
}
