//! A host for the Lambda Runtime API: one execution environment, running a real function binary.

use std::{
    process::Stdio,
    sync::{Arc, Mutex},
};

use axum::{
    Router,
    body::Bytes,
    extract::{Path, State},
    routing::{get, post},
};
use jiff::Timestamp;
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Child,
    sync::{Mutex as AsyncMutex, mpsc},
};

use crate::{process, sim::listen};

/// A response, or the error's message.
pub type Outcome = Result<Value, String>;
/// Every line that a function printed. Each must be JSON.
pub type Log = Arc<Mutex<Vec<Value>>>;

pub struct Environment {
    child: Child,
    invocations: mpsc::Sender<(Value, Timestamp)>,
    outcomes: mpsc::Receiver<Outcome>,
    lines: tokio::io::Lines<BufReader<tokio::process::ChildStdout>>,
    log: Log,
}

#[derive(Clone)]
struct Api {
    invocations: Arc<AsyncMutex<mpsc::Receiver<(Value, Timestamp)>>>,
    outcomes: mpsc::Sender<Outcome>,
}

impl Environment {
    pub async fn start(function: &str, env: &[(String, String)], log: Log) -> Self {
        let ((invocations, pending), (answers, outcomes)) = (mpsc::channel(1), mpsc::channel(1));
        let next = async |State(api): State<Api>| {
            let Some((payload, deadline)) = api.invocations.lock().await.recv().await else {
                return std::future::pending().await;
            };
            let headers = [
                ("lambda-runtime-aws-request-id", format!("{:032x}", fastrand::u128(..))),
                ("lambda-runtime-deadline-ms", deadline.as_millisecond().to_string()),
            ];
            (headers, payload.to_string())
        };
        let answer = async |State(api): State<Api>, Path((_, kind)): Path<(String, String)>, body: Bytes| {
            let body: Value = serde_json::from_slice(&body).expect("a JSON response");
            let failure = || body["errorMessage"].as_str().unwrap_or_default().to_owned();
            api.outcomes.send(if kind == "error" { Err(failure()) } else { Ok(body) }).await.ok();
            http::StatusCode::ACCEPTED
        };
        let router = Router::new()
            .route("/2018-06-01/runtime/invocation/next", get(next))
            .route("/2018-06-01/runtime/invocation/{id}/{kind}", post(answer))
            .with_state(Api { invocations: Arc::new(AsyncMutex::new(pending)), outcomes: answers });

        let mut child = process::command(process::built(&format!("offramp-{function}")), env)
            .env("AWS_LAMBDA_RUNTIME_API", listen(router).await.trim_start_matches("http://"))
            .env("AWS_LAMBDA_FUNCTION_NAME", format!("offramp-{function}"))
            .env("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", "512")
            .env("AWS_LAMBDA_FUNCTION_VERSION", "$LATEST")
            .stdout(Stdio::piped())
            .spawn()
            .expect("the function starts");
        let lines = BufReader::new(child.stdout.take().expect("a pipe")).lines();
        Self { child, invocations, outcomes, lines, log }
    }

    /// A process that exits fails with its last line's error.
    pub async fn invoke(&mut self, payload: Value, deadline: Timestamp) -> Outcome {
        self.invocations.send((payload, deadline)).await.expect("the API is up");
        let (mut outcome, mut last_error) = (None, String::new());
        loop {
            tokio::select! {
                biased;
                line = self.lines.next_line() => {
                    let Ok(Some(line)) = line else { return Err(format!("it exited: {last_error}")) };
                    let line: Value = serde_json::from_str(&line).unwrap_or_else(|_| panic!("not JSON: {line}"));
                    last_error = line["error"].as_str().unwrap_or_default().to_owned();
                    self.log.lock().expect("the log").push(line);
                }
                answer = self.outcomes.recv(), if outcome.is_none() => outcome = answer,
                // Lines printed before the response are in the pipe by now: let the reactor see them.
                () = crate::sleep(0.002), if outcome.is_some() => return outcome.expect("an outcome"),
            }
        }
    }

    /// In MiB.
    pub fn peak_memory(&self) -> Option<f64> {
        process::memory(&self.child.id()?.to_string(), "VmHWM")
    }
}
