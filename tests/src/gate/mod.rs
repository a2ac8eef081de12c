//! The gate as it is deployed, and those whom it has wait.

mod admission;
mod choice;
mod flood;
mod live;
mod parties;
mod tls;

use std::sync::{Arc, Mutex, MutexGuard};

pub use admission::{Question, reviewed_client, ungated_client};
pub use flood::{Flood, flood};
pub use live::LiveCluster;
use offramp_model::drain::{Hold, stored};
pub use parties::{Drainer, Party, Sequence};
use serde_json::{Value, json};

use crate::{stack::Stack, template};

pub const TOKEN: &str = "the-token-of-the-gate-in-tests-0123456789";

#[derive(Debug, Clone, Default)]
pub struct Usage {
    pub requests: usize,
    pub throttled: usize,
    pub most_at_once: usize,
    /// The seconds of all invocations together.
    pub busy: f64,
    at_once: usize,
    /// Its reserved concurrency.
    pub limit: usize,
}

/// The function's URL.
#[derive(Clone)]
pub struct Gate {
    stack: Stack,
    usage: Arc<Mutex<Usage>>,
}

impl Gate {
    /// As with `GateMode=<mode>`, which also has the table's stream wake drain.
    pub fn deploy(stack: &Stack, mode: &str) -> Self {
        stack.set("GATE_MODE", mode).set("GATE_TOKEN", TOKEN).follow_stream();
        let limit = template::default_number("GateReservedConcurrency") as usize;
        Self { stack: stack.clone(), usage: Arc::new(Mutex::new(Usage { limit, ..Usage::default() })) }
    }

    pub fn usage(&self) -> MutexGuard<'_, Usage> {
        self.usage.lock().expect("no panic while it was held")
    }

    pub fn reserve(&self, concurrency: usize) {
        self.usage().limit = concurrency;
    }

    /// Gives the status and the body.
    pub async fn post(&self, path: &str, body: &str) -> (u16, String) {
        {
            let mut usage = self.usage();
            usage.requests += 1;
            if usage.at_once >= usage.limit {
                usage.throttled += 1;
                return (429, json!({"Message": "Rate Exceeded."}).to_string());
            }
            usage.at_once += 1;
            usage.most_at_once = usage.most_at_once.max(usage.at_once);
        }
        let event = json!({
            "version": "2.0", "rawPath": path, "rawQueryString": "timeout=5s", "body": body, "isBase64Encoded": false,
            "headers": {"content-type": "application/json"}, "requestContext": {"http": {"method": "POST", "path": path}},
        });
        // The invocation goes on if the caller hangs up.
        let this = self.clone();
        let invocation = tokio::spawn(async move {
            let began = tokio::time::Instant::now();
            let outcome = this.stack.invoke("gate", event).await;
            let mut usage = this.usage();
            usage.at_once -= 1;
            usage.busy += began.elapsed().as_secs_f64();
            outcome
        });
        let response =
            |it: Value| Some((it["statusCode"].as_u64()?.try_into().ok()?, it["body"].as_str()?.to_owned()));
        let outcome = invocation.await.expect("no panic");
        outcome.ok().and_then(response).unwrap_or((502, "Internal Server Error".into()))
    }

    /// The review's `response`, or `Null` if none came.
    pub async fn review(&self, review: &Value) -> Value {
        let (_, body) = self.post(&format!("/{TOKEN}"), &review.to_string()).await;
        serde_json::from_str::<Value>(&body).unwrap_or_default()["response"].clone()
    }

    /// Those in the table.
    pub fn holds(&self) -> Vec<Hold> {
        use base64::{Engine, engine::general_purpose::STANDARD};
        let open = |item: &Value| {
            let body = STANDARD.decode(item["body"]["B"].as_str().expect("a body")).expect("base64");
            stored::decode_hold(stored::FORMAT, &body).expect("a hold")
        };
        self.stack
            .world()
            .table
            .iter()
            .filter(|((pk, _), _)| pk == "hold")
            .map(|(_, item)| open(item))
            .collect()
    }
}

/// The review of a pod's eviction from the namespace `default`.
pub fn eviction(pod: &str) -> Value {
    let object = json!({"kind": "Eviction", "apiVersion": "policy/v1", "metadata": {"name": pod, "namespace": "default"}});
    review(json!({
        "operation": "CREATE", "resource": {"group": "", "version": "v1", "resource": "pods"}, "subResource": "eviction",
        "namespace": "default", "name": pod, "object": object,
    }))
}

/// The review of an update that would make a Node this.
pub fn update(node: &Value) -> Value {
    let resource = json!({"group": "", "version": "v1", "resource": "nodes"});
    review(
        json!({"operation": "UPDATE", "resource": resource, "name": node["metadata"]["name"], "object": node}),
    )
}

fn review(mut request: Value) -> Value {
    request["uid"] = json!("705ab4f5-6393-11e8-b7cc-42010a800002");
    request["userInfo"] = json!({"username": "admin", "groups": ["system:masters"]});
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request})
}
