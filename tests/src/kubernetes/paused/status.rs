//! Answers, with the real server's `Status` bodies.

use jiff::{Timestamp, fmt::rfc2822::DateTimePrinter};
use kube::client::Body;
use serde_json::{Value, json};

pub(super) struct Answer {
    code: u16,
    body: String,
    retry_after: Option<u32>,
}

impl Answer {
    pub(super) fn new(code: u16, body: impl ToString) -> Self {
        Self { code, body: body.to_string(), retry_after: None }
    }

    pub(super) fn code(&self) -> u16 {
        self.code
    }

    pub(super) fn into_response(self, now: Timestamp) -> http::Response<Body> {
        let date = DateTimePrinter::new().timestamp_to_rfc9110_string(&now).expect("a date");
        let response = http::Response::builder().status(self.code).header("date", date);
        let response = self.retry_after.into_iter().fold(response, |it, wait| it.header("retry-after", wait));
        response.body(Body::from(self.body.into_bytes())).expect("a response")
    }
}

pub(super) fn success(code: u16) -> Answer {
    Answer::new(
        code,
        json!({"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Success", "code": code}),
    )
}

pub(super) fn failure(code: u16, reason: &str, message: &str) -> Answer {
    detailed(code, reason, message, Value::Null)
}

pub(super) fn detailed(code: u16, reason: &str, message: &str, details: Value) -> Answer {
    let mut status = json!({"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure", "message": message, "code": code});
    if !reason.is_empty() {
        status["reason"] = json!(reason);
    }
    if !details.is_null() {
        status["details"] = details;
    }
    Answer::new(code, status)
}

pub(super) fn not_found(kind: &str, name: &str) -> Answer {
    detailed(404, "NotFound", &format!("{kind} {name:?} not found"), json!({"name": name, "kind": kind}))
}

/// Somebody wrote to the object first. `group` is empty for the core group.
pub(super) fn modified(group: &str, kind: &str, name: &str) -> Answer {
    let resource = if group.is_empty() { kind.to_owned() } else { format!("{kind}.{group}") };
    let message = format!(
        "Operation cannot be fulfilled on {resource} {name:?}: the object has been modified; please apply your changes to the latest version and try again"
    );
    detailed(409, "Conflict", &message, json!({"name": name, "group": group, "kind": kind}))
}

/// Another object has the name now.
pub(super) fn namesake(kind: &str, name: &str, wanted: &str, found: &str) -> Answer {
    let message = format!(
        "Operation cannot be fulfilled on {kind} {name:?}: the UID in the precondition ({wanted}) does not match the UID in record ({found}). The object might have been deleted and then recreated"
    );
    detailed(409, "Conflict", &message, json!({"name": name, "kind": kind}))
}

/// This comes from a filter in front of the API, so it is plain text.
pub(super) fn load_shed() -> Answer {
    Answer { retry_after: Some(1), ..Answer::new(429, "Too many requests, please try again later.\n") }
}

pub(super) fn unavailable() -> Answer {
    failure(503, "ServiceUnavailable", "the server is currently unable to handle the request")
}
