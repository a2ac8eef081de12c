//! What drain reads from the cluster.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use crate::{
    ids::InstanceId,
    marks::Mark,
    node::{Node, Pod, Sign},
};

/// The cluster's EC2 Nodes. It takes them one at a time, so that they need not all be in memory.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NodeIndex {
    names: BTreeMap<InstanceId, String>,
    zones: BTreeMap<InstanceId, String>,
    created: BTreeMap<InstanceId, Timestamp>,
    /// Those that would serve if none were leaving, and those of them that are leaving.
    serving: BTreeSet<InstanceId>,
    excluded: BTreeSet<InstanceId>,
    /// Those that are Ready, each with whether nobody is draining it.
    ready: BTreeMap<InstanceId, bool>,
    /// Those whose label of ours has outlived its sign.
    stale: BTreeMap<InstanceId, String>,
}

impl NodeIndex {
    pub fn add(&mut self, node: Node) {
        // A kubelet that came back under another name leaves its old Node behind.
        let Some(instance) = node.instance.clone().filter(|it| node.ready || !self.names.contains_key(it))
        else {
            return;
        };
        let ours = node.marks().filter(|it| it.marks.contains(&Mark::Exclude)).map(|it| it.why);
        let is_leaving = Sign::on(&node).is_some() || node.is_taken_out();
        let is_stale = !is_leaving
            && ours.is_some_and(|it| it.follows_another() && !it.sign().is_some_and(Sign::is_final));
        // Some Nodes are labelled for good, and never serve.
        if node.ready && (!node.has(Mark::Exclude) || ours.is_some() || is_leaving) {
            self.serving.insert(instance.clone());
            self.excluded.extend(
                (!is_stale && (node.has(Mark::Exclude) || node.is_taken_out())).then(|| instance.clone()),
            );
        }
        self.stale.extend(is_stale.then(|| (instance.clone(), node.name.clone())));
        self.zones.extend(node.zone().map(|zone| (instance.clone(), zone.to_owned())));
        if node.ready {
            self.ready.insert(instance.clone(), !is_leaving);
        }
        self.created.insert(instance.clone(), node.created);
        self.names.insert(instance, node.name);
    }

    pub fn name(&self, instance: &InstanceId) -> Option<&str> {
        self.names.get(instance).map(String::as_str)
    }

    pub fn into_names(self) -> BTreeMap<InstanceId, String> {
        self.names
    }

    pub fn remove(&mut self, instance: &InstanceId) {
        self.names.remove(instance);
        self.serving.remove(instance);
        self.ready.remove(instance);
    }

    pub fn is_ready(&self, instance: &InstanceId) -> bool {
        self.ready.contains_key(instance)
    }

    /// Those that are Ready, with no sign that anybody is draining them.
    pub fn open(&self) -> impl Iterator<Item = &InstanceId> {
        self.ready.iter().filter(|(_, is_open)| **is_open).map(|(instance, _)| instance)
    }

    pub fn zone(&self, instance: &InstanceId) -> Option<&str> {
        self.zones.get(instance).map(String::as_str)
    }

    pub fn created(&self, instance: &InstanceId) -> Option<Timestamp> {
        self.created.get(instance).copied()
    }

    pub fn stale(&self) -> &BTreeMap<InstanceId, String> {
        &self.stale
    }

    pub fn forget_stale(&mut self, instance: &InstanceId) {
        self.stale.remove(instance);
    }

    pub fn excluded(&self) -> impl Iterator<Item = &InstanceId> {
        self.excluded.iter()
    }

    /// How many Nodes would be excluded with this one, of how many. `labelled` may not show as such yet.
    pub fn census<'a>(
        &'a self,
        with: &InstanceId,
        labelled: impl Iterator<Item = &'a InstanceId>,
    ) -> (usize, usize) {
        let excluded =
            BTreeSet::from_iter(labelled.chain(&self.excluded).filter(|it| self.serving.contains(it)));
        // It costs nothing to label a Node that is out already.
        (
            if excluded.contains(with) || !self.serving.contains(with) { 0 } else { excluded.len() + 1 },
            self.serving.len(),
        )
    }
}

/// A Node and its pods.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NodeView {
    pub node: Node,

    pub pods: Vec<Pod>,
    /// The volumes of the pods that stay, which will not detach.
    pub staying_volumes: BTreeSet<String>,
}

impl NodeView {
    pub fn sign(&self) -> Option<Sign> {
        Sign::on(&self.node)
    }
}

/// What the API server said to an eviction.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Answer {
    /// Or the pod was already gone.
    Accepted,
    Refused(Refusal),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Refusal {
    /// A PodDisruptionBudget forbids it, or the pod is under two.
    Budget,
    /// The namespace's controller will delete the pod, whatever its budget says.
    NamespaceTerminating,
    /// A clause that quotes whoever refused.
    Other(String),
}

impl Refusal {
    /// Why the pod cannot be evicted. `budgets` are those that cover it, as far as we know.
    pub fn clause(&self, budgets: &[String]) -> String {
        match (self, budgets) {
            (Self::Other(clause), _) => clause.clone(),
            (Self::NamespaceTerminating, _) => "its namespace is being deleted".into(),
            (Self::Budget, []) => "a disruption budget forbids it".into(),
            (Self::Budget, [name]) => format!("the budget {name} forbids it"),
            (Self::Budget, names) => format!("it is under more than one budget ({})", names.join(", ")),
        }
    }
}

/// A line of `kubectl describe node`.
#[derive(Debug, Clone)]
pub struct NodeEvent {
    pub node: String,
    pub at: Timestamp,
    /// One word in camel case, as Kubernetes has them.
    pub reason: String,
    pub message: String,
    pub warning: bool,
}

impl Answer {
    /// What an error from the Eviction API means. `None`: the API server has not judged the eviction.
    pub fn of_error(code: u16, message: &str) -> Option<Answer> {
        let says = |words| message.contains(words);
        let quoted =
            || Refusal::Other(format!("the API server answered {code}: {}", crate::text::clip(message)));
        Some(Answer::Refused(match code {
            // A webhook or a policy can refuse with any code.
            _ if says("admission webhook")
                || says("calling webhook")
                || says("ValidatingAdmissionPolicy") =>
            {
                quoted()
            }
            404 => return Some(Answer::Accepted),
            // Another pod has the name now. Any other conflict is over the budget's status.
            409 if says("UID in the precondition") || says("UID in precondition") => {
                return Some(Answer::Accepted);
            }
            429 if says("disruption budget") => Refusal::Budget,
            500 if says("PodDisruptionBudget") => Refusal::Budget,
            403 if says("being terminated") => Refusal::NamespaceTerminating,
            401 | 429 | 502..=504 => return None,
            _ => quoted(),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_answer_but_gone_or_busy_is_a_refusal() {
        for (code, message, expected) in [
            (404, r#"pods "web" not found"#, "Accepted"),
            (404, r#"admission webhook "guard.example" denied the request"#, "guard.example"),
            (409, "the UID in the precondition (a) does not match the UID in record (b)", "Accepted"),
            (409, "Precondition failed: UID in precondition: a, UID in object meta: b", "Accepted"),
            (409, r#"Operation cannot be fulfilled on poddisruptionbudgets.policy "db""#, "answered 409"),
            (429, "Cannot evict pod as it would violate the pod's disruption budget.", "Budget"),
            (429, "Too many requests, please try again later.", "None"),
            (429, r#"admission webhook "guard.example" denied the request"#, "guard.example"),
            (500, "This pod has more than one PodDisruptionBudget", "Budget"),
            (500, r#"Internal error occurred: failed calling webhook "dead.example""#, "dead.example"),
            (403, "namespace doomed because it is being terminated", "NamespaceTerminating"),
            (422, "ValidatingAdmissionPolicy 'keep' denied request", "keep"),
            (503, "apiserver is shutting down", "None"),
            (401, "Unauthorized", "None"),
        ] {
            assert!(format!("{:?}", Answer::of_error(code, message)).contains(expected), "{code} {message}");
        }
        assert!(format!("{:?}", Answer::of_error(500, &"x".repeat(667_000))).len() < 1200);
    }
}
