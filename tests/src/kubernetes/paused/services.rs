//! Services, and the Ingresses and HTTPRoutes that name them. Each is named for its app.

use serde_json::{Value, json};

use super::State;

fn metadata(app: &str) -> Value {
    json!({"name": app, "namespace": "default"})
}

pub(super) fn services(state: &State) -> impl Iterator<Item = Value> {
    let balanced = state.services.iter().map(|service| {
        let ports = json!([{"port": 80, "targetPort": 8080, "nodePort": service.node_port}]);
        let policy = if service.local { "Local" } else { "Cluster" };
        let spec = json!({
            "type": "LoadBalancer", "externalTrafficPolicy": policy, "selector": {"app": service.app}, "ports": ports,
        });
        json!({"metadata": metadata(&service.app), "spec": spec})
    });
    let has_no_other = |app: &&String| state.services.iter().all(|service| service.app != **app);
    let inner = state.inner_services.iter().filter(has_no_other).map(|app| {
        let ports = json!([{"name": "http", "port": 80, "targetPort": 8080}]);
        json!({"metadata": metadata(app), "spec": {"type": "ClusterIP", "selector": {"app": app}, "ports": ports}})
    });
    balanced.chain(inner)
}

pub(super) fn ingress(app: &str) -> Value {
    let backend = json!({"service": {"name": app, "port": {"name": "http"}}});
    let paths = json!([{"path": "/", "pathType": "Prefix", "backend": backend}]);
    json!({"metadata": metadata(app), "spec": {"rules": [{"http": {"paths": paths}}]}})
}

pub(super) fn http_route(app: &str) -> Value {
    let spec = json!({"rules": [{"backendRefs": [{"name": app, "port": 80}]}]});
    json!({"apiVersion": "gateway.networking.k8s.io/v1", "kind": "HTTPRoute", "metadata": metadata(app), "spec": spec})
}
