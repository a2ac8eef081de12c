//! A stand-in API server in the test's process, for what a real one cannot be made to do on the paused clock:
//! shed load, drop a connection, or hold 10,000 pods at no cost. It stores no change, and allows everything.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    sync::{Arc, Mutex, MutexGuard},
};

use http::{Method, Request, Response};
use kube::client::Body;
use serde_json::{Value, json};

use super::CLUSTER;
use crate::{sleep, stack::Stack};

const LATENCY: f64 = 0.01;

#[derive(Debug, Clone)]
pub enum ApiFault {
    /// 429 in plain text, with this `Retry-After`.
    Sheds(u32),
    /// A `Status` with this code and message.
    Refuses(u16, String),
    Drops,
    Hangs,
    RepeatsToken,
}

#[derive(Default)]
pub struct State {
    /// By resource, as in `pods`.
    pub objects: BTreeMap<&'static str, Vec<Value>>,
    /// Each request takes the first.
    pub faults: VecDeque<ApiFault>,
    /// Each as its method and path.
    pub requests: Vec<String>,
}

#[derive(Clone, Default)]
pub struct ApiServer(Arc<Mutex<State>>);

impl ApiServer {
    /// Makes this the stack's cluster.
    pub fn serve(stack: &Stack) -> Self {
        let server = Self::default();
        let served = server.clone();
        let service = tower::service_fn(move |request| served.clone().answer(request));
        stack.set("CLUSTER_NAME", CLUSTER).set_api_server(kube::Client::new(service, "default"));
        server
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("no panic while it was held")
    }

    pub fn add(&self, resource: &'static str, object: Value) {
        self.state().objects.entry(resource).or_default().push(object);
    }

    async fn answer(self, request: Request<Body>) -> io::Result<Response<Body>> {
        let (request, _) = request.into_parts();
        self.state().requests.push(format!("{} {}", request.method, request.uri.path()));
        let fault = self.state().faults.pop_front();
        sleep(LATENCY).await;
        let status = |code| Response::builder().status::<u16>(code);
        let (head, body) = match fault {
            None => (status(200), self.read(&request.method, request.uri.path()).to_string()),
            Some(ApiFault::Sheds(seconds)) => {
                (status(429).header("retry-after", seconds), "Too many requests".into())
            }
            Some(ApiFault::Refuses(code, message)) => {
                (status(code), json!({"status": "Failure", "code": code, "message": message}).to_string())
            }
            Some(ApiFault::RepeatsToken) => {
                (status(200), json!({"metadata": {"continue": "0"}, "items": []}).to_string())
            }
            Some(ApiFault::Drops) => return Err(io::ErrorKind::ConnectionReset.into()),
            Some(ApiFault::Hangs) => std::future::pending().await,
        };
        Ok(head.body(Body::from(body.into_bytes())).expect("a response"))
    }

    fn read(&self, method: &Method, path: &str) -> Value {
        if method == Method::POST {
            return json!({"metadata": {}, "spec": {}, "status": {"allowed": true}});
        }
        let (state, last) = (self.state(), path.rsplit('/').next().unwrap_or_default());
        let named = state.objects.values().flatten().find(|it| it["metadata"]["name"] == last);
        let listing = || json!({"metadata": {}, "items": state.objects.get(last).unwrap_or(&Vec::new())});
        named.cloned().unwrap_or_else(listing)
    }
}
