//! Who may refuse an eviction, and in which words.

use serde_json::{Value, json};

use super::{
    Pod, State,
    status::{self, Answer},
};

/// A PodDisruptionBudget.
#[derive(Debug, Clone)]
pub struct Budget {
    pub name: String,
    pub app: String,
    /// It allows nothing before this time, and everything from then on.
    pub yields_at: f64,
    /// `unhealthyPodEvictionPolicy: AlwaysAllow`.
    pub always_allow: bool,
    /// Until this time, an eviction that it allows loses the race to update its status.
    pub contended_until: f64,
}

impl Budget {
    /// One that never yields.
    pub fn over(app: &str) -> Self {
        Self::until(app, f64::INFINITY)
    }

    pub fn until(app: &str, yields_at: f64) -> Self {
        Self {
            name: format!("{app}-budget"),
            app: app.into(),
            yields_at,
            always_allow: false,
            contended_until: 0.0,
        }
    }

    pub(super) fn object(&self, now: f64) -> Value {
        let allowed = i32::from(now >= self.yields_at);
        let mut spec = json!({"maxUnavailable": 1, "selector": {"matchLabels": {"app": self.app}}});
        if self.always_allow {
            spec["unhealthyPodEvictionPolicy"] = json!("AlwaysAllow");
        }
        json!({
            "metadata": {"name": self.name, "namespace": "default", "generation": 1},
            "spec": spec,
            "status": {"observedGeneration": 1, "disruptionsAllowed": allowed, "currentHealthy": 1 + 2 * allowed, "desiredHealthy": 2, "expectedPods": 3},
        })
    }
}

/// An admission webhook that refuses.
#[derive(Debug, Clone)]
pub struct Webhook {
    pub code: u16,
    pub message: String,
    /// How long its answer takes.
    pub takes: f64,
    /// From this time on, it allows.
    pub until: f64,
}

impl Webhook {
    pub fn refusing(code: u16, words: &str) -> Self {
        let message = format!("admission webhook \"policy.example.com\" denied the request: {words}");
        Self { code, message, takes: 0.0, until: f64::INFINITY }
    }

    /// One that fails closed, and whose server is gone.
    pub fn dead() -> Self {
        let message = "Internal error occurred: failed calling webhook \"policy.example.com\": failed to call webhook: context deadline exceeded";
        Self { code: 500, message: message.into(), takes: 9.0, until: f64::INFINITY }
    }

    pub(super) fn refusal(&self) -> Answer {
        status::failure(self.code, "", &self.message)
    }
}

/// The namespace's lifecycle is checked at admission, before the pod is looked up.
pub(super) fn namespace_refusal(state: &State, namespace: &str, name: &str) -> Option<Answer> {
    state.terminating_namespaces.contains(&namespace).then(|| {
        let message = format!(
            "pods {name:?} is forbidden: unable to create new content in namespace {namespace} because it is being terminated"
        );
        let cause = json!({"reason": "NamespaceTerminating", "message": format!("namespace {namespace} is being terminated"), "field": "metadata.namespace"});
        status::detailed(403, "Forbidden", &message, json!({"name": name, "kind": "pods", "causes": [cause]}))
    })
}

/// What the pod's budgets say against its eviction now.
pub(super) fn budget_refusal(state: &State, pod: &Pod) -> Option<Answer> {
    let covers = |budget: &&Budget| pod.is_live() && pod.namespace == "default" && budget.app == pod.app;
    match Vec::from_iter(state.budgets.iter().filter(covers))[..] {
        [] => None,
        [budget] if budget.always_allow && !pod.ready => None,
        [budget] if state.now() < budget.yields_at => {
            let cause =
                format!("The disruption budget {} needs 2 healthy pods and has 1 currently", budget.name);
            let message = "Cannot evict pod as it would violate the pod's disruption budget.";
            let details = json!({"causes": [{"reason": "DisruptionBudget", "message": cause}]});
            Some(status::detailed(429, "TooManyRequests", message, details))
        }
        [budget] => (state.now() < budget.contended_until)
            .then(|| status::modified("policy", "poddisruptionbudgets", &budget.name)),
        _ => {
            let message = "This pod has more than one PodDisruptionBudget, which the eviction subresource does not support.";
            Some(status::failure(500, "", message))
        }
    }
}
