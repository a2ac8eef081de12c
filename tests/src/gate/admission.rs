//! For the stand-in API server on the paused clock: the webhook's calls, and a Node's finalizers.

use std::{sync::Arc, time::Duration};

use http::{Method, Request, Response};
use kube::{Client, client::Body};
use offramp_model::marks::{EXCLUDE_LABEL, KARPENTERS_EXCLUSION};
use serde_json::{Value, json};

use super::{Gate, eviction, update};
use crate::{sim::Sim, stack::Stack};

const WEBHOOK_TIMEOUT: Duration = Duration::from_secs(5);

/// What a tool asks for, where a webhook has a say.
pub enum Question {
    /// Of the pod with this name.
    Eviction(String),
    /// The update with which Karpenter begins to terminate a Node.
    Termination,
}

/// Says at once whether to allow it.
type Reviewer = Arc<dyn Fn(&Question) -> bool + Send + Sync>;

#[derive(Clone)]
enum Webhook {
    None,
    Gate(Gate),
    Other(Reviewer),
}

impl Gate {
    /// A client of the stack's stand-in API server for anyone but drain, whose requests the gate reviews.
    pub fn client(&self) -> Client {
        client(&self.stack, Webhook::Gate(self.clone()))
    }
}

/// The same in a cluster that has no gate.
pub fn ungated_client(stack: &Stack) -> Client {
    client(stack, Webhook::None)
}

/// The same with another webhook in the gate's place.
pub fn reviewed_client(stack: &Stack, reviewer: Reviewer) -> Client {
    client(stack, Webhook::Other(reviewer))
}

fn client(stack: &Stack, webhook: Webhook) -> Client {
    let (sim, server) = (stack.sim.clone(), stack.api_server());
    let service = tower::service_fn(move |sent| admit(webhook.clone(), sim.clone(), server.clone(), sent));
    Client::new(service, "default")
}

impl Webhook {
    /// The `Status` with which it refuses.
    async fn refusal(&self, question: &Question, review: &Value) -> Option<Value> {
        match self {
            Self::None => None,
            Self::Gate(gate) => {
                let response = tokio::time::timeout(WEBHOOK_TIMEOUT, gate.review(review)).await.ok()?;
                (response["allowed"] == false).then(|| response["status"].clone())
            }
            Self::Other(allows) if allows(question) => None,
            Self::Other(_) => {
                let code = if let Question::Termination = question { 409 } else { 429 };
                Some(json!({"status": "Failure", "code": code, "message": "not yet"}))
            }
        }
    }
}

async fn admit(
    webhook: Webhook,
    sim: Sim,
    server: Client,
    sent: Request<Body>,
) -> kube::Result<Response<Body>> {
    let (mut head, body) = sent.into_parts();
    let mut body: Value = serde_json::from_slice(&body.collect_bytes().await?).unwrap_or_default();
    let path = head.uri.path().to_owned();
    let asked = match (head.method.as_str(), &Vec::from_iter(path.split('/').skip(3))[..]) {
        ("POST", ["namespaces", "default", "pods", pod, "eviction"]) => {
            Some((Question::Eviction((*pod).into()), eviction(pod)))
        }
        ("PATCH", ["nodes", node]) if body["metadata"]["labels"][EXCLUDE_LABEL] == KARPENTERS_EXCLUSION => {
            let node = json!({"metadata": {"name": node, "labels": body["metadata"]["labels"]}});
            Some((Question::Termination, update(&node)))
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
    if let Some((question, review)) = asked
        && let Some(status) = webhook.refusal(&question, &review).await
    {
        let code = status["code"].as_u64().expect("a code") as u16;
        let refusal = Body::from(status.to_string().into_bytes());
        return Ok(Response::builder().status(code).body(refusal).expect("a response"));
    }
    server.send(Request::from_parts(head, Body::from(body.to_string().into_bytes()))).await
}
