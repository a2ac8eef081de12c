//! The API's paths.

use std::collections::BTreeMap;

use kube::client::Body;
use offramp_model::surge::{NAMESPACE_LABEL, REPLACED_LABEL};
use serde_json::{Value, json};

use super::{
    How, State, Webhook, deployments, eviction, services,
    status::{self, Answer},
};
use crate::{kubernetes::merge, sim::World};

#[derive(Debug, Clone, Default)]
pub struct Request {
    pub method: String,
    /// With its subresource, as in `pods/eviction`.
    pub resource: String,
    /// Empty for a listing.
    pub name: String,
    /// In the log: when it arrived, and the answer's code if there was one.
    pub at: f64,
    pub code: Option<u16>,
    namespace: String,
    query: BTreeMap<String, String>,
    body: Value,
}

impl Request {
    pub(super) async fn read(sent: http::Request<Body>) -> Self {
        let (head, body) = sent.into_parts();
        let path = Vec::from_iter(head.uri.path().split('/').skip(1));
        let after_version = path.get(if path[0] == "api" { 2 } else { 3 }..).unwrap_or_default();
        let (namespace, rest) = match after_version {
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (*namespace, rest),
            rest => ("", rest),
        };
        let (resource, name) = match rest {
            [resource] => ((*resource).to_owned(), ""),
            [resource, name] => ((*resource).to_owned(), *name),
            [resource, name, part] => (format!("{resource}/{part}"), *name),
            _ => (head.uri.path().to_owned(), ""),
        };
        Self {
            method: head.method.to_string(),
            resource,
            name: name.into(),
            namespace: namespace.into(),
            query: form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes())
                .into_owned()
                .collect(),
            body: serde_json::from_slice(&body.collect_bytes().await.expect("a body")).unwrap_or_default(),
            ..Self::default()
        }
    }

    pub fn is_eviction(&self) -> bool {
        self.resource == "pods/eviction"
    }

    pub fn spends_a_budget(&self) -> bool {
        self.resource == "poddisruptionbudgets/status"
    }

    pub fn patches_a_pod(&self) -> bool {
        self.method == "PATCH" && self.resource == "pods"
    }

    pub fn deletes_a_pod(&self) -> bool {
        self.method == "DELETE" && self.resource == "pods"
    }

    /// In the log: whether it was answered with the Node's pods of every namespace. Only Offramp asks for those.
    pub fn listed_all_pods_on(&self, node: &str) -> bool {
        let asked_for =
            self.get("fieldSelector").and_then(|selector| selector.strip_prefix("spec.nodeName="));
        self.resource == "pods"
            && self.namespace.is_empty()
            && asked_for == Some(node)
            && self.code == Some(200)
    }

    pub(super) fn logged_at(&self, at: f64) -> Self {
        let (method, resource, name) = (self.method.clone(), self.resource.clone(), self.name.clone());
        let (namespace, query) = (self.namespace.clone(), self.query.clone());
        Self { method, resource, name, at, namespace, query, ..Self::default() }
    }

    fn get(&self, parameter: &str) -> Option<&str> {
        self.query.get(parameter).map(String::as_str).filter(|value| !value.is_empty())
    }
}

/// The webhook that will refuse the request.
pub(super) fn webhook_for(state: &State, request: &Request) -> Option<Webhook> {
    let webhook = match (request.method.as_str(), request.resource.as_str()) {
        ("PATCH", "nodes") => &state.node_webhook,
        (_, "pods/eviction") => &state.pods()[state.find(&request.namespace, &request.name)?].webhook,
        _ => &None,
    };
    webhook.clone().filter(|webhook| state.now() < webhook.until)
}

pub(super) fn route(state: &mut State, world: &mut World, request: &Request) -> Answer {
    let (name, now) = (request.name.as_str(), state.now());
    match (request.method.as_str(), request.resource.as_str(), name) {
        ("GET", "nodes", "") => {
            let selected = state.nodes().iter().filter(|(_, node)| selects(request, node));
            page(request, selected.collect(), Value::to_string)
        }
        ("GET" | "PATCH" | "DELETE", "nodes", _) => node(state, request),
        ("GET", "pods", "") => {
            let node = request.get("fieldSelector").and_then(|it| it.strip_prefix("spec.nodeName="));
            let address = request.get("fieldSelector").and_then(|it| it.strip_prefix("status.podIP="));
            let mut present = state.present(node);
            present.retain(|index| address.is_none_or(|it| it == state.pods()[*index].address));
            if let Some(name) = request.get("fieldSelector").and_then(|field| field.strip_prefix("metadata.name=")) {
                present.retain(|index| state.pods()[*index].name == name);
            }
            if request.get("labelSelector") == Some(REPLACED_LABEL) {
                let is_labelled = |patched: &Value| !patched["labels"][REPLACED_LABEL].is_null();
                present.retain(|index| state.pods()[*index].patched.as_ref().is_some_and(is_labelled));
            }
            let placed = state.pods().len();
            if request.get("fieldSelector").or(request.get("labelSelector")).is_none() {
                present.extend(placed..placed + state.unplaced.len());
            }
            let keyed = present.into_iter().map(|index| (format!("{index:08}"), index));
            page(request, keyed.collect(), |index| match index.checked_sub(placed) {
                Some(place) => state.unplaced[place].object("", state.origin).to_string(),
                None => state.render(index).to_owned(),
            })
        }
        ("GET" | "DELETE", "pods", _) | ("POST", "pods/eviction", _) => pod(state, world, request),
        ("GET", "poddisruptionbudgets", "") => {
            let name = request.get("fieldSelector").and_then(|field| field.strip_prefix("metadata.name="));
            let asked_for = state.budgets.iter().filter(|budget| name.is_none_or(|name| name == budget.name));
            list(request, asked_for.map(|budget| budget.object(state)))
        }
        ("PATCH", "poddisruptionbudgets/status", _) => eviction::patch_status(state, name, &request.body),
        ("PATCH", "pods", _) => match state.find(&request.namespace, name) {
            Some(index) => deployments::patch_pod(state, world, index, &request.body),
            None => status::not_found("pods", name),
        },
        ("GET", "namespaces", "") => {
            let labels = json!({NAMESPACE_LABEL: state.asks_for_surges.then_some("true")});
            let default = json!({"metadata": {"name": "default", "labels": merge(json!({}), labels)}});
            list(request, [default].into_iter().filter(|namespace| selects(request, namespace)))
        }
        ("GET", "deployments", "") => list(request, deployments::deployments(state)),
        ("GET", "replicasets", "") => list(request, deployments::replica_sets(state).into_iter()),
        ("GET", "persistentvolumeclaims", "") => {
            let with_volumes = state.pods().iter().filter(|pod| pod.detaches_in.is_some());
            let spec = json!({"accessModes": ["ReadWriteOnce"]});
            list(request, with_volumes.map(|pod| json!({"metadata": {"name": pod.name}, "spec": spec})))
        }
        ("GET", "services", "") => list(request, services::services(state)),
        ("GET", "ingresses", "") => list(request, state.ingresses.iter().map(|app| services::ingress(app))),
        ("GET", "httproutes", "") => match &state.http_routes {
            None => Answer::new(404, "404 page not found\n"),
            Some(apps) => list(request, apps.iter().map(|app| services::http_route(app))),
        },
        ("GET", "volumeattachments", "") => list(request, state.pods().iter().filter_map(|pod| {
            let detached = pod.detaches_in? + pod.ended.unwrap_or(f64::INFINITY);
            (now < detached).then(|| {
                let spec = json!({"attacher": "ebs.csi.aws.com", "nodeName": state.node_name(&pod.instance), "source": {"persistentVolumeName": pod.name}});
                json!({"metadata": {"name": pod.uid}, "spec": spec})
            })
        })),
        ("GET", "nodeclaims", _) => {
            state.node_claim(name).map_or_else(|| status::not_found("nodeclaims", name), |it| Answer::new(200, it))
        }
        ("GET", "persistentvolumeclaims", _) => {
            Answer::new(200, json!({"metadata": {"name": name}, "spec": {"volumeName": name}}))
        }
        ("GET", "targetgroupbindings", "") => match &state.bindings {
            None => Answer::new(404, "404 page not found\n"),
            Some(arns) => list(request, arns.iter().map(|arn| {
                let metadata = json!({"name": arn.split('/').nth(1), "namespace": "default"});
                let mut spec = json!({"targetGroupARN": arn, "serviceRef": {"name": metadata["name"], "port": 80}});
                if let Some(app) = state.foreign_bindings.get(arn) {
                    spec["iamRoleArnToAssume"] = json!("arn:aws:iam::210987654321:role/edge");
                    spec["serviceRef"] = json!({"name": app, "port": 80});
                }
                json!({"apiVersion": "elbv2.k8s.aws/v1beta1", "kind": "TargetGroupBinding", "metadata": metadata, "spec": spec})
            })),
        },
        ("GET", "validatingwebhookconfigurations", "offramp-gate") if state.gate_webhook_removed => {
            status::not_found("validatingwebhookconfigurations", name)
        }
        ("GET", "validatingwebhookconfigurations", "offramp-gate") => {
            let webhook = json!({"name": "evictions.gate.offramp", "failurePolicy": "Ignore"});
            Answer::new(200, json!({"metadata": {"name": name}, "webhooks": [webhook]}))
        }
        ("GET", "/version", "") => Answer::new(200, json!({"major": "1", "minor": "34+"})),
        ("POST", "events", "") => {
            state.events.push(request.body.clone());
            state.event_times.push(now);
            Answer::new(201, &request.body)
        }
        ("POST", "selfsubjectaccessreviews", "") => {
            Answer::new(201, json!({"metadata": {}, "spec": request.body["spec"], "status": {"allowed": true}}))
        }
        (method, resource, _) => {
            world.complaints.push(format!("the stand-in API server does not serve {method} {resource}"));
            status::failure(404, "NotFound", "the server could not find the requested resource")
        }
    }
}

fn node(state: &mut State, request: &Request) -> Answer {
    let name = &request.name;
    let Some(node) = state.nodes().get(name) else { return status::not_found("nodes", name) };
    let (metadata, version) = (&node["metadata"], &request.body["metadata"]["resourceVersion"]);
    if let Some(refusal) =
        precondition(&request.body, "Node", name, metadata["uid"].as_str().unwrap_or_default())
    {
        return refusal;
    }
    match request.method.as_str() {
        "PATCH" if !version.is_null() && *version != metadata["resourceVersion"] => {
            return status::modified("", "nodes", name);
        }
        "PATCH" => state.patch_named(name, request.body.clone()),
        "DELETE" => {
            state.remove_node(name);
            return status::success(200);
        }
        _ => {}
    }
    Answer::new(200, &state.nodes()[name])
}

fn pod(state: &mut State, world: &World, request: &Request) -> Answer {
    let (namespace, name, evicts) = (&request.namespace, &request.name, request.is_eviction());
    if let Some(refusal) = eviction::namespace_refusal(state, namespace, name).filter(|_| evicts) {
        return refusal;
    }
    let Some(index) = state.find(namespace, name) else { return status::not_found("pods", name) };
    if request.method == "GET" {
        return Answer::new(200, state.render(index));
    }
    let (pod, options) =
        (&state.pods()[index], if evicts { &request.body["deleteOptions"] } else { &request.body });
    let how = match eviction::budget_refusal(state, pod) {
        Some(refusal) if evicts => return refusal,
        None if evicts => How::Evicted,
        None if pod.webhook.as_ref().is_none_or(|webhook| state.now() >= webhook.until) => How::Deleted,
        _ => How::Overridden,
    };
    if let Some(refusal) = precondition(options, "Pod", name, &pod.uid) {
        return refusal;
    }
    if evicts && pod.dry_runs > 0 {
        state.edit(index, |pod| pod.dry_runs -= 1);
        return status::success(201);
    }
    let answer = if evicts { status::success(201) } else { Answer::new(200, state.render(index)) };
    let grace = options["gracePeriodSeconds"].as_u64().and_then(|it| it.try_into().ok());
    state.stop(index, how, grace, world);
    answer
}

fn precondition(options: &Value, kind: &str, name: &str, uid: &str) -> Option<Answer> {
    let wanted = options["preconditions"]["uid"].as_str()?;
    (wanted != uid).then(|| status::namesake(kind, name, wanted, uid))
}

/// Selectors of the forms `key`, `!key` and `key=value`.
fn selects(request: &Request, object: &Value) -> bool {
    let labels = &object["metadata"]["labels"];
    let holds = |term: &str| match (term.split_once('='), term.strip_prefix('!')) {
        (Some((key, value)), _) => labels[key] == value,
        (None, Some(key)) => labels[key].is_null(),
        (None, None) => !labels[term].is_null(),
    };
    request.get("labelSelector").is_none_or(|selector| selector.split(',').all(holds))
}

fn list(request: &Request, objects: impl Iterator<Item = Value>) -> Answer {
    let key = |it: &Value| format!("{}{}", it["metadata"]["name"], it["spec"]);
    page(request, objects.map(|it| (key(&it), it)).collect(), |it| it.to_string())
}

/// The page that `limit` and `continue` ask for. The token is the last key of the page before.
fn page<K: AsRef<str>, T>(
    request: &Request,
    all: BTreeMap<K, T>,
    mut render: impl FnMut(T) -> String,
) -> Answer {
    let limit = request.get("limit").and_then(|it| it.parse().ok()).unwrap_or(usize::MAX);
    let mut rest = all.into_iter().filter(|(key, _)| Some(key.as_ref()) > request.get("continue"));
    let (keys, items): (Vec<K>, Vec<String>) =
        rest.by_ref().take(limit).map(|(key, it)| (key, render(it))).unzip();
    let metadata = json!({"continue": rest.next().and(keys.last()).map_or("", K::as_ref)});
    Answer::new(200, format!(r#"{{"metadata":{metadata},"items":[{}]}}"#, items.join(",")))
}
