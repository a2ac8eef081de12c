//! Who may refuse an eviction, and in which words.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
};

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    Pod, State,
    status::{self, Answer},
};

/// The controller drops an entry of `disruptedPods` this long after its time.
const ENTRIES_LAPSE: f64 = 120.0;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keeps {
    MinAvailable(usize),
    MaxUnavailable(usize),
}

/// What the disruption controller works out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BudgetStatus {
    pub expected: usize,
    pub desired: usize,
    pub healthy: usize,
}

impl BudgetStatus {
    pub fn allowed(self) -> usize {
        self.healthy.saturating_sub(self.desired)
    }
}

/// A PodDisruptionBudget.
#[derive(Debug, Clone)]
pub struct Budget {
    pub name: String,
    pub app: String,
    /// With this, its status follows its pods. Without, it follows `yields_at`.
    pub keeps: Option<Keeps>,
    /// It allows nothing before this time, and everything from then on.
    pub yields_at: f64,
    /// `unhealthyPodEvictionPolicy: AlwaysAllow`.
    pub always_allow: bool,
    /// Until this time, an eviction that it allows loses the race to update its status.
    pub contended_until: f64,
    /// What was written to `disruptedPods`: the time of each entry, by its pod's place in [`State::pods`].
    pub written: BTreeMap<usize, f64>,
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
            keeps: None,
            yields_at,
            always_allow: false,
            contended_until: 0.0,
            written: BTreeMap::new(),
        }
    }

    pub fn keeping(app: &str, keeps: Keeps) -> Self {
        Self { keeps: Some(keeps), ..Self::until(app, 0.0) }
    }

    /// The entries that the controller keeps: those that have not lapsed, of pods that nobody has told to stop.
    pub fn disrupted<'a>(&self, state: &'a State) -> impl Iterator<Item = (&'a Pod, f64)> {
        let entries = self.written.iter().map(|(index, at)| (&state.pods()[*index], *at));
        entries.filter(|(pod, at)| pod.is_live() && state.now() < at + ENTRIES_LAPSE)
    }

    pub fn status(&self, state: &State) -> BudgetStatus {
        let entered = self.disrupted(state).filter(|(pod, _)| pod.is_ready()).count();
        let Some(keeps) = self.keeps else {
            return BudgetStatus {
                expected: 3,
                desired: 2,
                healthy: usize::saturating_sub(if state.now() < self.yields_at { 1 } else { 3 }, entered),
            };
        };
        let its = || state.pods().iter().filter(|pod| pod.app == self.app && pod.namespace == "default");
        let (expected, desired) = match keeps {
            // For a plain number the controller counts the pods that exist, and asks their owner nothing.
            Keeps::MinAvailable(least) => (its().filter(|pod| pod.ended.is_none()).count(), least),
            Keeps::MaxUnavailable(most) => {
                let set = state.replica_sets.iter().find(|it| it.template.app == self.app);
                let scale = set.map_or_else(|| its().filter(|pod| !pod.is_copy).count(), |it| it.replicas);
                (scale, scale.saturating_sub(most))
            }
        };
        BudgetStatus {
            expected,
            desired,
            healthy: its().filter(|pod| pod.is_ready()).count().saturating_sub(entered),
        }
    }

    pub(super) fn object(&self, state: &State) -> Value {
        let (status, mut spec) =
            (self.status(state), json!({"selector": {"matchLabels": {"app": self.app}}}));
        match self.keeps.unwrap_or(Keeps::MaxUnavailable(1)) {
            Keeps::MinAvailable(least) => spec["minAvailable"] = json!(least),
            Keeps::MaxUnavailable(most) => spec["maxUnavailable"] = json!(most),
        }
        if self.always_allow {
            spec["unhealthyPodEvictionPolicy"] = json!("AlwaysAllow");
        }
        let entries = self.disrupted(state).map(|(pod, at)| (&pod.name, state.timestamp(at)));
        let status = json!({
            "observedGeneration": 1, "disruptionsAllowed": status.allowed(), "currentHealthy": status.healthy,
            "desiredHealthy": status.desired, "expectedPods": status.expected,
            "disruptedPods": BTreeMap::from_iter(entries),
        });
        // The status is worked out when it is read, so its version is too.
        let mut version = DefaultHasher::new();
        status.to_string().hash(&mut version);
        let version = version.finish().to_string();
        let metadata =
            json!({"name": self.name, "namespace": "default", "generation": 1, "resourceVersion": version});
        json!({"metadata": metadata, "spec": spec, "status": status})
    }
}

/// A merge patch of a budget's status. The controller at once works out all but the entries anew.
pub(super) fn patch_status(state: &mut State, name: &str, patch: &Value) -> Answer {
    let Some(place) = state.budgets.iter().position(|budget| budget.name == name) else {
        return status::not_found("poddisruptionbudgets", name);
    };
    let (budget, version) = (&state.budgets[place], &patch["metadata"]["resourceVersion"]);
    let is_outdated = !version.is_null() && *version != budget.object(state)["metadata"]["resourceVersion"];
    if is_outdated || state.now() < budget.contended_until {
        return status::modified("policy", "poddisruptionbudgets", name);
    }
    for (pod, time) in patch["status"]["disruptedPods"].as_object().into_iter().flatten() {
        let Some(index) = state.find("default", pod) else { continue };
        match time.as_str().and_then(|time| time.parse::<Timestamp>().ok()) {
            Some(time) => {
                let at = time.duration_since(state.timestamp(0.0)).as_secs_f64();
                state.budgets[place].written.insert(index, at);
                state.wake_at(at + ENTRIES_LAPSE, index);
            }
            None => _ = state.budgets[place].written.remove(&index),
        }
    }
    state.wake();
    Answer::new(200, state.budgets[place].object(state))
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
    let covers = |budget: &&Budget| {
        pod.is_live() && !pod.pending && pod.namespace == "default" && budget.app == pod.app
    };
    let covering = state.budgets.iter().filter(covers).map(|budget| (budget, budget.status(state)));
    match Vec::from_iter(covering)[..] {
        [] => None,
        [(budget, it)]
            if !pod.is_ready() && (budget.always_allow || (1..=it.healthy).contains(&it.desired)) =>
        {
            None
        }
        [(budget, it)] if it.allowed() == 0 => {
            let cause = format!(
                "The disruption budget {} needs {} healthy pods and has {} currently",
                budget.name, it.desired, it.healthy
            );
            let message = "Cannot evict pod as it would violate the pod's disruption budget.";
            let details = json!({"causes": [{"reason": "DisruptionBudget", "message": cause}]});
            Some(status::detailed(429, "TooManyRequests", message, details))
        }
        [(budget, _)] => (state.now() < budget.contended_until)
            .then(|| status::modified("policy", "poddisruptionbudgets", &budget.name)),
        _ => {
            let message = "This pod has more than one PodDisruptionBudget, which the eviction subresource does not support.";
            Some(status::failure(500, "", message))
        }
    }
}
