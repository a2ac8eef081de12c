//! For the stand-in API server on the paused clock: the webhook's calls, and a Node's finalizers.

use std::time::Duration;

use http::{Method, Request, Response};
use kube::{Client, client::Body};
use offramp_model::marks::{EXCLUDE_LABEL, KARPENTERS_EXCLUSION};
use serde_json::{Value, json};

use super::{Gate, eviction, update};
use crate::{sim::Sim, stack::Stack};

const WEBHOOK_TIMEOUT: Duration = Duration::from_secs(5);

impl Gate {
    /// A client of the stack's stand-in API server for anyone but drain, whose requests the gate reviews.
    pub fn client(&self) -> Client {
        client(&self.stack, Some(self.clone()))
    }
}

/// The same in a cluster that has no gate.
pub fn ungated_client(stack: &Stack) -> Client {
    client(stack, None)
}

fn client(stack: &Stack, gate: Option<Gate>) -> Client {
    let (sim, server) = (stack.sim.clone(), stack.api_server());
    Client::new(
        tower::service_fn(move |sent| admit(gate.clone(), sim.clone(), server.clone(), sent)),
        "default",
    )
}

async fn admit(
    gate: Option<Gate>,
    sim: Sim,
    server: Client,
    sent: Request<Body>,
) -> kube::Result<Response<Body>> {
    let (mut head, body) = sent.into_parts();
    let mut body: Value = serde_json::from_slice(&body.collect_bytes().await?).unwrap_or_default();
    let path = head.uri.path().to_owned();
    let review = match (head.method.as_str(), &Vec::from_iter(path.split('/').skip(3))[..]) {
        ("POST", ["namespaces", "default", "pods", pod, "eviction"]) => Some(eviction(pod)),
        ("PATCH", ["nodes", node]) if body["metadata"]["labels"][EXCLUDE_LABEL] == KARPENTERS_EXCLUSION => {
            Some(update(&json!({"metadata": {"name": node, "labels": body["metadata"]["labels"]}})))
        }
        // Only Karpenter deletes a Node here, and its finalizer keeps the object.
        ("DELETE", ["nodes", _]) => {
            head.method = Method::PATCH;
            body = json!({"metadata": {"deletionTimestamp": format!("{:.0}", sim.world().now)}});
            None
        }
        ("PATCH", ["nodes", _]) if body["metadata"].get("finalizers").is_some_and(Value::is_null) => {
            head.method = Method::DELETE;
            None
        }
        _ => None,
    };
    if let Some((gate, review)) = gate.zip(review)
        && let Ok(response) = tokio::time::timeout(WEBHOOK_TIMEOUT, gate.review(&review)).await
        && response["allowed"] == false
    {
        let code = response["status"]["code"].as_u64().expect("a code") as u16;
        let refusal = Body::from(response["status"].to_string().into_bytes());
        return Ok(Response::builder().status(code).body(refusal).expect("a response"));
    }
    server.send(Request::from_parts(head, Body::from(body.to_string().into_bytes()))).await
}
