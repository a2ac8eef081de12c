//! The two reads of Lambda's API that the command makes.

use std::collections::BTreeMap;

use serde_json::json;

use super::{
    Request, World,
    wire::{Answer, Refusal},
};

#[derive(Debug, Clone)]
pub struct Lambda {
    pub unreserved_concurrency: u32,
    /// By the function's name.
    pub urls: BTreeMap<String, String>,
}

impl Default for Lambda {
    fn default() -> Self {
        Self { unreserved_concurrency: 1000, urls: BTreeMap::new() }
    }
}

/// The operation at this path, and the function that it names.
pub(super) fn operation(path: &str) -> Option<(&'static str, &str)> {
    match Vec::from_iter(path.split('/'))[..] {
        ["", "2016-08-19", "account-settings"] => Some(("GetAccountSettings", "")),
        ["", "2021-10-31", "functions", name, "url"] => Some(("GetFunctionUrlConfig", name)),
        _ => None,
    }
}

impl World {
    pub(super) fn lambda(&self, request: &Request) -> Answer {
        match request.operation.as_str() {
            "GetAccountSettings" => {
                let limit = json!({"UnreservedConcurrentExecutions": self.lambda.unreserved_concurrency});
                Ok(json!({"AccountLimit": limit}).to_string())
            }
            "GetFunctionUrlConfig" => match self.lambda.urls.get(request.need("name")?) {
                Some(url) => Ok(json!({"FunctionUrl": url, "AuthType": "NONE"}).to_string()),
                None => Err(Refusal {
                    status: 404,
                    code: "ResourceNotFoundException",
                    message: "The resource you requested does not exist.".into(),
                }),
            },
            _ => request.unknown(),
        }
    }
}
