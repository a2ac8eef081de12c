//! AWS's wire protocols: form-encoded requests with XML answers, JSON, and CBOR.

use std::{collections::BTreeMap, fmt::Display};

use serde_json::{Value, json};

use super::cbor;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Service {
    Ec2,
    ElbV2,
    Classic,
    Scaling,
    Sts,
    DynamoDb,
    Eks,
    Lambda,
    CloudWatch,
    CloudTrail,
    Unknown,
}

impl Service {
    /// Whether it answers in JSON, or in CBOR of the same shape.
    pub(super) fn is_json(self) -> bool {
        matches!(self, Self::DynamoDb | Self::Eks | Self::Lambda | Self::CloudWatch | Self::CloudTrail)
    }
}

#[derive(Debug)]
pub struct Request {
    /// The access key id.
    pub role: String,
    pub(super) service: Service,
    /// Without its service, as in `DeregisterTargets`.
    pub operation: String,
    /// As IAM names it.
    pub action: String,
    pub(super) params: BTreeMap<String, String>,
    pub json: Value,
}

#[derive(Debug)]
pub(super) struct Refusal {
    pub status: u16,
    pub code: &'static str,
    pub message: String,
}

pub(super) type Answer = Result<String, Refusal>;

pub(super) fn refuse<T>(code: &'static str, message: impl Display) -> Result<T, Refusal> {
    Err(Refusal { status: 400, code, message: message.to_string() })
}

impl Request {
    pub(super) fn parse<'a>(path: &str, header: impl Fn(&str) -> Option<&'a str>, body: &[u8]) -> Self {
        let credential =
            header("authorization").and_then(|it| it.split("Credential=").nth(1)).unwrap_or_default();
        let scope: Vec<&str> = credential.split('/').collect();
        let signed_for = scope.get(3).copied().unwrap_or_default();
        let (mut params, mut json) = (BTreeMap::new(), Value::Null);
        let operation = match (signed_for, header("x-amz-target")) {
            ("eks", _) => path.strip_prefix("/clusters/").map(|name| {
                params.insert("name".to_owned(), name.to_owned());
                "DescribeCluster".to_owned()
            }),
            ("lambda", _) => super::lambda::operation(path).map(|(operation, name)| {
                params.insert("name".to_owned(), name.to_owned());
                operation.to_owned()
            }),
            ("monitoring", _) => {
                json = cbor::to_json(body);
                path.rsplit_once("/operation/").map(|(_, operation)| operation.to_owned())
            }
            (_, Some(target)) => {
                json = serde_json::from_slice(body).unwrap_or_default();
                target.rsplit('.').next().map(str::to_owned)
            }
            _ => {
                params = form_urlencoded::parse(body).into_owned().collect();
                params.remove("Action")
            }
        };
        let service = match signed_for {
            "ec2" => Service::Ec2,
            "elasticloadbalancing" if params.get("Version").is_some_and(|it| it == "2012-06-01") => {
                Service::Classic
            }
            "elasticloadbalancing" => Service::ElbV2,
            "autoscaling" => Service::Scaling,
            "sts" => Service::Sts,
            "dynamodb" => Service::DynamoDb,
            "eks" => Service::Eks,
            "lambda" => Service::Lambda,
            "monitoring" => Service::CloudWatch,
            "cloudtrail" => Service::CloudTrail,
            _ => Service::Unknown,
        };
        let signed_for = if service == Service::CloudWatch { "cloudwatch" } else { signed_for };
        let operation = operation.unwrap_or_default();
        Self {
            role: scope[0].to_owned(),
            service,
            action: format!("{signed_for}:{operation}"),
            operation,
            params,
            json,
        }
    }

    /// Whether any parameter contains the text.
    pub fn mentions(&self, text: &str) -> bool {
        self.params.values().any(|value| value.contains(text))
            || (!self.json.is_null() && self.json.to_string().contains(text))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.params.get(name).map(String::as_str)
    }

    pub(super) fn need(&self, name: &str) -> Result<&str, Refusal> {
        self.get(name).map_or_else(|| refuse("MissingParameter", name), Ok)
    }

    /// `<prefix>.1<suffix>`, `<prefix>.2<suffix>` and so on.
    pub fn list(&self, prefix: &str, suffix: &str) -> Vec<&str> {
        (1..).map_while(|index| self.get(&format!("{prefix}.{index}{suffix}"))).collect()
    }

    pub(super) fn page_size(
        &self,
        name: &str,
        allowed: std::ops::RangeInclusive<usize>,
    ) -> Result<Option<usize>, Refusal> {
        match self.get(name).map(str::parse) {
            None => Ok(None),
            Some(Ok(size)) if allowed.contains(&size) => Ok(Some(size)),
            Some(_) => refuse("InvalidParameterValue", format!("{name} is out of range")),
        }
    }

    pub(super) fn unknown<T>(&self) -> Result<T, Refusal> {
        refuse("InvalidAction", format!("{} is not simulated", self.action))
    }

    /// The page, with a token that never changes in place of its own.
    pub(super) fn with_stuck_token(&self, page: String) -> String {
        let element = match self.service {
            Service::DynamoDb => {
                let mut page: Value = serde_json::from_str(&page).expect("JSON");
                let pk = self.json["ExpressionAttributeValues"].get(":pk").cloned();
                page["LastEvaluatedKey"] = json!({"pk": pk.unwrap_or(json!({"S": "0"})), "sk": {"S": "0"}});
                return page.to_string();
            }
            Service::Ec2 => "nextToken",
            Service::ElbV2 | Service::Classic => "NextMarker",
            _ => "NextToken",
        };
        without(element, &page) + &text(element, "0")
    }

    pub(super) fn frame(&self, answer: Answer) -> (u16, Vec<u8>) {
        let operation = &self.operation;
        let (status, body) = match (answer, self.service) {
            (Ok(body), service) if service.is_json() => (200, body),
            (Ok(body), Service::Ec2) => (200, node(&format!("{operation}Response"), body)),
            (Ok(body), _) => {
                (200, node(&format!("{operation}Response"), node(&format!("{operation}Result"), body)))
            }
            (Err(Refusal { status, code, message }), service) => {
                let error = node("Error", text("Code", code) + &text("Message", &message));
                let body = match service {
                    _ if service.is_json() => json!({"__type": code, "message": message}).to_string(),
                    Service::Ec2 => node("Response", node("Errors", error)),
                    _ => node("ErrorResponse", error),
                };
                (status, body)
            }
        };
        (status, if self.service == Service::CloudWatch { cbor::from_json(&body) } else { body.into() })
    }
}

pub(super) fn node(name: &str, inner: impl Display) -> String {
    format!("<{name}>{inner}</{name}>")
}

pub(super) fn text(name: &str, value: impl Display) -> String {
    node(name, value.to_string().replace('&', "&amp;").replace('<', "&lt;"))
}

pub(super) fn without(element: &str, xml: &str) -> String {
    let whole = regex_lite::Regex::new(&node(element, ".*?")).expect("a plain name");
    whole.replace_all(xml, "").into_owned()
}

pub(super) fn maybe(name: &str, value: Option<impl Display>) -> String {
    value.map(|value| text(name, value)).unwrap_or_default()
}

/// EC2 calls each element `item`, and the other services `member`.
pub(super) fn each(name: &str, element: &str, items: impl IntoIterator<Item = String>) -> String {
    node(name, items.into_iter().map(|item| node(element, item)).collect::<String>())
}

/// A page of `size` matching entries after the key in `token`, and the next page's token.
pub(super) fn page<'a, T>(
    entries: &'a BTreeMap<String, T>,
    token: Option<&str>,
    size: usize,
    matches: impl Fn(&T) -> bool,
) -> (Vec<&'a T>, Option<&'a str>) {
    use std::ops::Bound::{Excluded, Unbounded};
    let mut rest =
        entries.range::<str, _>((token.map_or(Unbounded, Excluded), Unbounded)).filter(|(_, it)| matches(it));
    let found: Vec<_> = rest.by_ref().take(size).collect();
    let token = rest.next().and(found.last()).map(|(key, _)| key.as_str());
    (found.into_iter().map(|(_, entry)| entry).collect(), token)
}
