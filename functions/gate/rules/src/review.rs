//! An `AdmissionReview` of `admission.k8s.io/v1`: what it asks, and the form of our answer.

use offramp_model::{
    drain::Hold,
    marks::{EXCLUDE_LABEL, KARPENTERS_EXCLUSION},
    node::Labels,
    text::clip,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Pass, probe};

/// A review of a Node holds it twice, and a large Node is some 30 KB.
pub const MOST_BYTES: usize = 1 << 20;
/// The API server writes the request's id first.
const HEAD_BYTES: usize = 256;
/// Drain's Kubernetes group. It evicts only once traffic has moved.
pub const DRAIN_GROUP: &str = "offramp-drain";

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("this is no admission review: {0}")]
pub struct Junk(String);

/// The step that another party wants to take.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ask {
    Evict,
    /// Karpenter's first update of a Node that it is ending.
    Terminate,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Subject {
    /// Of [`Ask::Evict`].
    Pod { namespace: String, name: String },
    /// Of [`Ask::Terminate`].
    Node(String),
    /// `offramp doctor`'s dry run.
    Probe,
    /// It is allowed on sight.
    Nothing(Pass),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Review {
    uid: String,
    subject: Subject,
}

impl Review {
    /// Of one past [`MOST_BYTES`], it reads only the id that the answer must carry.
    pub fn parse(body: &[u8]) -> Result<Self, Junk> {
        if body.len() > MOST_BYTES {
            let head = String::from_utf8_lossy(&body[..HEAD_BYTES]);
            let uid = head.split('"').skip_while(|part| *part != "uid").nth(2).unwrap_or_default();
            return Ok(Self { uid: uid.to_owned(), subject: Subject::Nothing(Pass::TooLarge) });
        }
        let Envelope { request } =
            serde_json::from_slice(body).map_err(|error| Junk(clip(&error.to_string())))?;
        Ok(Self { subject: request.subject(), uid: request.uid })
    }

    pub fn subject(&self) -> &Subject {
        &self.subject
    }

    /// The client is shown each warning.
    pub fn allow(&self, warnings: &[String]) -> Value {
        answer(json!({"uid": self.uid, "allowed": true, "warnings": warnings}))
    }

    /// Each party tries again after these codes. With `retryAfterSeconds`, its HTTP client would do so in silence.
    pub fn not_yet(&self, hold: &Hold) -> Value {
        let (code, reason) = match self.subject {
            Subject::Node(_) => (409, "Conflict"),
            _ => (429, "TooManyRequests"),
        };
        let message = format!(
            "Offramp is waiting for {} to leave its load balancers, until {:.0} at the latest",
            hold.node(),
            hold.cap()
        );
        let status = json!({"status": "Failure", "code": code, "reason": reason, "message": message});
        answer(json!({"uid": self.uid, "allowed": false, "status": status}))
    }
}

fn answer(response: Value) -> Value {
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
}

#[derive(Deserialize)]
struct Envelope {
    request: Request,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    uid: String,
    operation: String,
    resource: Resource,
    sub_resource: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
    dry_run: Option<bool>,
    user_info: Option<User>,
    object: Option<Object>,
}

#[derive(Deserialize)]
struct Resource {
    resource: String,
}

#[derive(Deserialize)]
struct User {
    groups: Option<Vec<String>>,
}

/// An Eviction, or a Node as it would become.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Object {
    metadata: Option<Metadata>,
    delete_options: Option<DeleteOptions>,
}

#[derive(Deserialize)]
struct Metadata {
    labels: Option<Labels>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct DeleteOptions {
    dry_run: Option<Vec<String>>,
}

impl Request {
    fn subject(&self) -> Subject {
        let [part, namespace, name] =
            [&self.sub_resource, &self.namespace, &self.name].map(|it| it.as_deref().unwrap_or_default());
        match (self.operation.as_str(), self.resource.resource.as_str(), part) {
            _ if self.is_dry_run() && name == probe::POD => Subject::Probe,
            _ if self.is_dry_run() => Subject::Nothing(Pass::DryRun),
            _ if self.is_drains() => Subject::Nothing(Pass::Drains),
            ("CREATE", "pods", "eviction") if is_name(namespace) && is_name(name) => {
                Subject::Pod { namespace: namespace.to_owned(), name: name.to_owned() }
            }
            ("UPDATE", "nodes", "") if is_name(name) && self.exclusion() == Some(KARPENTERS_EXCLUSION) => {
                Subject::Node(name.to_owned())
            }
            _ => Subject::Nothing(Pass::OtherRequest),
        }
    }

    fn is_dry_run(&self) -> bool {
        let own = self.object.as_ref().and_then(|it| it.delete_options.as_ref()?.dry_run.as_ref());
        self.dry_run == Some(true) || own.is_some_and(|stages| !stages.is_empty())
    }

    fn is_drains(&self) -> bool {
        self.user_info.iter().flat_map(|it| it.groups.iter().flatten()).any(|group| group == DRAIN_GROUP)
    }

    fn exclusion(&self) -> Option<&str> {
        self.object.as_ref()?.metadata.as_ref()?.labels.as_ref()?.get(EXCLUDE_LABEL).map(String::as_str)
    }
}

/// Whether a pod, a namespace or a Node could have it. It goes into the path of our own request.
fn is_name(text: &str) -> bool {
    const LONGEST: usize = 253;
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    text.len() <= LONGEST
        && text.starts_with(is_plain)
        && text.chars().all(|c| is_plain(c) || "-.".contains(c))
}

#[cfg(test)]
mod tests {
    use offramp_model::{
        cases::{at, instance},
        node::Sign,
    };

    use super::*;

    /// An eviction, with these fields in place of its own.
    fn review(fields: Value) -> Review {
        let mut request = json!({
            "uid": "7", "operation": "CREATE", "resource": {"resource": "pods"}, "subResource": "eviction",
            "namespace": "shop", "name": "web-0", "dryRun": false, "userInfo": {"groups": ["ops"]}, "object": {},
        });
        fields.as_object().unwrap().iter().for_each(|(name, value)| request[name] = value.clone());
        Review::parse(json!({"request": request}).to_string().as_bytes()).unwrap()
    }

    fn update(exclusion: &str) -> Value {
        let node = json!({"metadata": {"labels": {EXCLUDE_LABEL: exclusion}}});
        json!({"operation": "UPDATE", "resource": {"resource": "nodes"}, "subResource": null, "name": "a.b", "object": node})
    }

    #[test]
    fn only_an_eviction_or_karpenters_update_is_looked_into() {
        use Pass::*;
        use Subject::Nothing;
        let pod = Subject::Pod { namespace: "shop".into(), name: "web-0".into() };
        for (fields, expected) in [
            (json!({}), pod.clone()),
            (json!({"object": {"deleteOptions": {"dryRun": []}}, "userInfo": {}}), pod),
            (update("karpenter"), Subject::Node("a.b".into())),
            (update("true"), Nothing(OtherRequest)),
            (json!({"dryRun": true}), Nothing(DryRun)),
            (json!({"object": {"deleteOptions": {"dryRun": ["All"]}}}), Nothing(DryRun)),
            (json!({"dryRun": true, "name": probe::POD}), Subject::Probe),
            (json!({"userInfo": {"groups": ["system:authenticated", "offramp-drain"]}}), Nothing(Drains)),
            (json!({"operation": "DELETE", "subResource": null, "object": null}), Nothing(OtherRequest)),
            (json!({"name": "../secrets/x"}), Nothing(OtherRequest)),
            (json!({"name": "web?watch=1"}), Nothing(OtherRequest)),
            (json!({"namespace": ".."}), Nothing(OtherRequest)),
            (json!({"name": "a".repeat(254)}), Nothing(OtherRequest)),
        ] {
            assert_eq!(review(fields.clone()).subject, expected, "{fields}");
        }
    }

    #[test]
    fn anything_but_a_review_is_junk() {
        for body in ["", "null", "[]", "{}", r#"{"request": {"uid": 7}}"#, &"[".repeat(100_000)] {
            assert!(Review::parse(body.as_bytes()).is_err(), "{body}");
        }
    }

    #[test]
    fn past_the_limit_it_is_allowed_by_its_id_and_the_rest_is_not_read() {
        let mut body = br#"{"kind":"AdmissionReview","request":{"uid": "70-5a", not JSON"#.to_vec();
        body.resize(MOST_BYTES, 0xff);
        assert!(Review::parse(&body).is_err());
        body.push(0xff);
        let review = Review::parse(&body).unwrap();
        assert_eq!(review, Review { uid: "70-5a".into(), subject: Subject::Nothing(Pass::TooLarge) });
    }

    #[test]
    fn each_party_is_refused_in_the_way_that_has_it_try_again() {
        let hold = Hold::new(instance(1), "a.b".into(), Sign::Cordon, at(420), at(0));
        for (fields, code, reason) in
            [(json!({}), 429, "TooManyRequests"), (update("karpenter"), 409, "Conflict")]
        {
            let message = "Offramp is waiting for a.b to leave its load balancers, until 1970-01-01T00:07:00Z at the latest";
            let status = json!({"status": "Failure", "code": code, "reason": reason, "message": message});
            assert_eq!(
                review(fields).not_yet(&hold)["response"],
                json!({"uid": "7", "allowed": false, "status": status})
            );
        }
    }
}
