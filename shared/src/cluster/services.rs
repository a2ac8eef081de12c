//! Lists the Services, with the Ingresses and HTTPRoutes that name them.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::{core::v1 as api, networking::v1::Ingress},
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
};
use offramp_model::routes::{Referrer, Service, Services, TargetPort};
use serde_json::Value;

use super::{ClusterError, Connection};

/// An Ingress's or an HTTPRoute's mention of a Service.
#[derive(Debug, PartialEq)]
struct Backend {
    referrer: String,
    /// The Service's namespace and name.
    service: (String, String),
    /// One of the Service's own ports.
    port: Option<IntOrString>,
}

pub(super) async fn list(connection: &Connection) -> Result<Services, ClusterError> {
    let (mut listed, mut by_ingress, mut by_route) = (Vec::new(), Vec::new(), Vec::new());
    let http_route = GroupVersionKind::gvk("gateway.networking.k8s.io", "v1", "HTTPRoute");
    let (http_route, all) = (ApiResource::from_gvk(&http_route), ListParams::default);
    let (services, ingresses, routes) = futures::join!(
        connection.list("list Services", Api::all, all(), |service| listed.extend(trimmed(service))),
        connection.list("list Ingresses", Api::all, all(), |ingress| by_ingress.extend(of_ingress(ingress))),
        connection.list(
            "list HTTPRoutes",
            |client| Api::all_with(client, &http_route),
            all(),
            |route| by_route.extend(of_http_route(&route))
        ),
    );
    services?;
    // With no such resource defined, there are none.
    let routes = routes.or_else(|error| if error.code() == Some(404) { Ok(()) } else { Err(error) });
    let mut ingresses_unknown = false;
    for listing in [ingresses, routes] {
        match listing {
            // The RBAC of an earlier release grants neither, and a drain needs its Services all the same.
            Err(error) if error.code() == Some(403) => ingresses_unknown = true,
            other => other?,
        }
    }
    let mut services = Services::new(join(listed, by_ingress.into_iter().chain(by_route)));
    services.ingresses_unknown = ingresses_unknown;
    Ok(services)
}

/// A Service, and the ports by which others can name it.
fn trimmed(service: api::Service) -> Option<(Service, Vec<api::ServicePort>)> {
    let spec = service.spec?;
    let ports = spec.ports.unwrap_or_default();
    let on_node = |port: &api::ServicePort| Some((port.node_port?.try_into().ok()?, target_port(port)?));
    let target_ports: BTreeMap<u16, TargetPort> = ports.iter().filter_map(on_node).collect();
    let service = Service {
        namespace: service.metadata.namespace?,
        name: service.metadata.name?,
        selector: spec.selector.unwrap_or_default(),
        node_ports: target_ports.keys().copied().collect(),
        target_ports,
        forwards: spec.external_traffic_policy.as_deref() != Some("Local"),
        is_load_balancer: spec.type_.as_deref() == Some("LoadBalancer"),
        named_by: Vec::new(),
    };
    Some((service, ports))
}

fn target_port(port: &api::ServicePort) -> Option<TargetPort> {
    match port.target_port.clone().unwrap_or(IntOrString::Int(port.port)) {
        IntOrString::Int(number) => number.try_into().ok().map(TargetPort::Number),
        IntOrString::String(name) => Some(TargetPort::Name(name)),
    }
}

fn join(
    listed: Vec<(Service, Vec<api::ServicePort>)>,
    backends: impl Iterator<Item = Backend>,
) -> Vec<Service> {
    let mut by_service: BTreeMap<_, Vec<Backend>> = BTreeMap::new();
    for backend in backends {
        by_service.entry(backend.service.clone()).or_default().push(backend);
    }
    let mut services = Vec::new();
    for (mut service, ports) in listed {
        let key = (service.namespace.clone(), service.name.clone());
        for backend in by_service.remove(&key).unwrap_or_default() {
            let referrer = |port| Referrer { name: backend.referrer.clone(), port };
            service.named_by.extend(ports_meant(&backend, &ports).into_iter().map(referrer));
        }
        service.named_by.sort();
        service.named_by.dedup();
        services.push(service);
    }
    services
}

/// If it names none of the Service's ports, controllers differ in what they do, so it could mean any.
fn ports_meant(backend: &Backend, ports: &[api::ServicePort]) -> Vec<TargetPort> {
    let is_named = |port: &&api::ServicePort| match &backend.port {
        Some(IntOrString::Int(number)) => port.port == *number,
        Some(IntOrString::String(name)) => port.name.as_ref() == Some(name),
        None => false,
    };
    match ports.iter().find(is_named) {
        Some(port) => target_port(port).into_iter().collect(),
        None => ports.iter().filter_map(target_port).collect(),
    }
}

fn of_ingress(ingress: Ingress) -> Vec<Backend> {
    let (namespace, spec) =
        (ingress.metadata.namespace.unwrap_or_default(), ingress.spec.unwrap_or_default());
    let referrer = format!("ingress/{}", ingress.metadata.name.unwrap_or_default());
    let paths = spec.rules.into_iter().flatten().filter_map(|rule| rule.http).flat_map(|http| http.paths);
    let mut backends = Vec::new();
    for named in paths.map(|path| path.backend).chain(spec.default_backend).filter_map(|to| to.service) {
        let port = named.port.unwrap_or_default();
        backends.push(Backend {
            referrer: referrer.clone(),
            service: (namespace.clone(), named.name),
            port: port.number.map(IntOrString::Int).or(port.name.map(IntOrString::String)),
        });
    }
    backends
}

fn of_http_route(route: &DynamicObject) -> Vec<Backend> {
    fn items(list: &Value) -> impl Iterator<Item = &Value> {
        list.as_array().into_iter().flatten()
    }
    let own_namespace = route.metadata.namespace.as_deref().unwrap_or_default();
    let referrer = format!("httproute/{}", route.metadata.name.as_deref().unwrap_or_default());
    let mut backends = Vec::new();
    for named in items(&route.data["spec"]["rules"]).flat_map(|rule| items(&rule["backendRefs"])) {
        let text = |field: &str, default| named[field].as_str().unwrap_or(default);
        if (text("group", ""), text("kind", "Service")) == ("", "Service") {
            backends.push(Backend {
                referrer: referrer.clone(),
                service: (text("namespace", own_namespace).to_owned(), text("name", "").to_owned()),
                port: named["port"].as_i64().and_then(|port| port.try_into().ok()).map(IntOrString::Int),
            });
        }
    }
    backends
}
