//! A function URL's events, which are API Gateway's version 2.0.

use std::borrow::Cow;

use base64::{Engine, engine::general_purpose::STANDARD};
use http::StatusCode;
use offramp_shared::events::BadPayload;
use serde_json::{Value, json};

/// It has no `Debug`: its path is the token.
pub(super) struct Request<'a> {
    path: &'a str,
    body: &'a str,
    is_encoded: bool,
}

impl<'a> Request<'a> {
    pub(super) fn of(event: &'a Value) -> Result<Self, BadPayload> {
        Ok(Self {
            path: event["rawPath"]
                .as_str()
                .ok_or_else(|| BadPayload::expected("requests to its function URL"))?,
            body: event["body"].as_str().unwrap_or_default(),
            is_encoded: event["isBase64Encoded"] == true,
        })
    }

    pub(super) fn path(&self) -> &'a str {
        self.path
    }

    /// Lambda encodes a body whose content type is not one of text.
    pub(super) fn body(&self) -> Cow<'a, [u8]> {
        match self.is_encoded {
            true => STANDARD.decode(self.body).unwrap_or_default().into(),
            false => self.body.as_bytes().into(),
        }
    }
}

pub(super) fn respond(status: StatusCode, body: &Value) -> Value {
    json!({
        "statusCode": status.as_u16(),
        "headers": {"content-type": "application/json"},
        // Lambda can do without them, and `cargo lambda watch` cannot.
        "cookies": [],
        "body": body.to_string(),
    })
}
