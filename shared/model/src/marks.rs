//! Our changes to a Node, and the annotation that lists them.
//!
//! A change and its entry in the annotation go in one patch. Only listed changes are ever undone, so a
//! cordon or label that was there before us stays.

mod annotation;

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    ids::InstanceId,
    node::{AUTOSCALERS_TAINT, KARPENTERS_TAINT, Node, Sign, Taint},
};

pub const EXCLUDE_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
pub const LEAVING_TAINT: &str = "offramp/leaving";
pub const MARKS_ANNOTATION: &str = "offramp/marks";
/// Lets the API server find marked Nodes for us: annotations cannot be selected on.
pub const MARKED_LABEL: &str = "offramp/marked";

/// The exclusion label's value once Karpenter has begun to terminate the Node.
pub const KARPENTERS_EXCLUSION: &str = "karpenter";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mark {
    Cordon,
    Exclude,
    Taint,
}

/// Why a Node is marked, which decides when that is undone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Why {
    /// Undone if the instance is in service again.
    Leaving,
    /// The same, but not before this time: the instance reads `InService` until it is reclaimed.
    SpotUntil(Timestamp),
    /// Undone by `offramp restore`.
    Manual,
    /// The same, while the command evicts. It does so with its operator's credentials, which the gate must let through.
    ManualEvicting,
    /// Undone when the operator uncordons it.
    Cordoned,
    /// A hold brought the label, which stays for as long as the Node has a sign.
    Held(Sign),
}

impl Why {
    pub fn sign(self) -> Option<Sign> {
        match self {
            Self::Held(sign) => Some(sign),
            _ => None,
        }
    }

    /// Whether the marks follow another tool's cordon, taint or deletion.
    pub fn follows_another(self) -> bool {
        matches!(self, Self::Cordoned | Self::Held(_))
    }

    /// What it becomes once we have begun to evict.
    pub fn evicting(self) -> Self {
        if self == Self::Manual { Self::ManualEvicting } else { self }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Marks {
    pub instance: Option<InstanceId>,
    pub why: Why,
    pub marks: BTreeSet<Mark>,
    /// The exclusion label's value before we made it `true`.
    label_was: Option<String>,
}

impl Node {
    pub fn instance_type(&self) -> Option<&str> {
        self.labels.get("node.kubernetes.io/instance-type").map(String::as_str)
    }

    pub fn zone(&self) -> Option<&str> {
        self.labels.get("topology.kubernetes.io/zone").map(String::as_str)
    }

    /// `None` too for an annotation that we cannot read: then nothing is known to be ours.
    pub fn marks(&self) -> Option<Marks> {
        annotation::read(self.annotations.get(MARKS_ANNOTATION)?)
    }

    /// Whether it has an annotation of ours that we cannot read, such as a newer version's. That is kept
    /// whole, so nothing that we mark now can be listed, or undone.
    pub fn has_foreign_marks(&self) -> bool {
        self.annotations.contains_key(MARKS_ANNOTATION) && self.marks().is_none()
    }

    pub fn leaving_taint(&self) -> Option<&Taint> {
        self.taints.iter().find(|taint| taint.key == LEAVING_TAINT)
    }

    /// Whether the mark is in effect, whoever made it.
    pub fn has(&self, mark: Mark) -> bool {
        match mark {
            Mark::Cordon => self.cordoned,
            Mark::Exclude => matches!(self.exclusion(), Some("true" | KARPENTERS_EXCLUSION)),
            Mark::Taint => self.leaving_taint().is_some(),
        }
    }

    /// Whether an autoscaler's taint, or Karpenter's label, has a controller take it out of its load balancers.
    pub fn is_taken_out(&self) -> bool {
        self.is_ended_by_karpenter()
            || self.taints.iter().any(|it| [AUTOSCALERS_TAINT, KARPENTERS_TAINT].contains(&&*it.key))
    }

    pub fn is_ended_by_karpenter(&self) -> bool {
        self.exclusion() == Some(KARPENTERS_EXCLUSION)
    }

    /// Karpenter taints a deleted Node at once, and a controller may act on that before we look again.
    pub fn may_be_taken_out(&self) -> bool {
        self.deleted || self.is_taken_out()
    }

    /// Karpenter launches replacements when it sees its taint, but the gate refuses the update that carries that. So
    /// a deleted Node gets it along with our label. It is never taken off: nothing undoes a deletion.
    pub fn lacks_karpenters_taint(&self, why: Why) -> bool {
        why == Why::Held(Sign::Deletion)
            && self.has(Mark::Exclude)
            && self.labels.contains_key("karpenter.sh/nodepool")
            && !self.taints.iter().any(|it| it.key == KARPENTERS_TAINT)
    }

    fn exclusion(&self) -> Option<&str> {
        self.labels.get(EXCLUDE_LABEL).map(String::as_str)
    }

    /// This Node with the wanted marks in effect, and those that were missing listed as ours.
    pub fn marked(&self, wanted: &[Mark], why: Why, now: Timestamp) -> Self {
        let mut node = self.clone();
        let (marks, label_was) = self.marks().map(|ours| (ours.marks, ours.label_was)).unwrap_or_default();
        let mut ours = Marks { instance: self.instance.clone(), why, marks, label_was };
        let taint = |key: &str| Taint {
            key: key.into(),
            effect: "NoSchedule".into(),
            value: None,
            time_added: Some(now),
        };
        for &mark in wanted.iter().filter(|mark| !self.has(**mark)) {
            ours.marks.insert(mark);
            match mark {
                Mark::Cordon => node.cordoned = true,
                Mark::Exclude => ours.label_was = node.labels.insert(EXCLUDE_LABEL.into(), "true".into()),
                Mark::Taint => node.taints.push(taint(LEAVING_TAINT)),
            }
        }
        if node.lacks_karpenters_taint(why) {
            node.taints.push(taint(KARPENTERS_TAINT));
        }
        if (why == Why::ManualEvicting || !ours.marks.is_empty() || self.marks().is_some())
            && !self.has_foreign_marks()
        {
            node.list(ours);
        }
        node
    }

    /// This Node without our label. The empty list that stays keeps the label off for as long as the cordon lasts.
    pub fn spared(&self) -> Self {
        let mut node = self.unmarked();
        let (instance, marks) = (self.instance.clone(), BTreeSet::new());
        node.list(Marks { instance, why: Why::Held(Sign::Cordon), marks, label_was: None });
        node
    }

    fn list(&mut self, ours: Marks) {
        self.labels.insert(MARKED_LABEL.into(), "true".into());
        self.annotations.insert(MARKS_ANNOTATION.into(), annotation::write(ours));
    }

    /// This Node without the marks that are listed as ours.
    pub fn unmarked(&self) -> Self {
        let mut node = self.clone();
        let Some(ours) = self.marks() else { return node };
        for mark in ours.marks {
            match (mark, &ours.label_was) {
                (Mark::Cordon, _) => node.cordoned = false,
                (Mark::Exclude, _) if self.exclusion() == Some(KARPENTERS_EXCLUSION) => {}
                (Mark::Exclude, None) => drop(node.labels.remove(EXCLUDE_LABEL)),
                (Mark::Exclude, Some(was)) => drop(node.labels.insert(EXCLUDE_LABEL.into(), was.clone())),
                (Mark::Taint, _) => node.taints.retain(|taint| taint.key != LEAVING_TAINT),
            }
        }
        node.labels.remove(MARKED_LABEL);
        node.annotations.remove(MARKS_ANNOTATION);
        node
    }
}

/// What became of the instance for which a Node was marked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    /// In service, with no departure under way.
    InService,
    /// Another, live instance has the Node's name or address.
    Replaced,
    /// Leaving, gone or unknown.
    Other,
}

/// Whether a departure's marks have outlived it.
pub fn outlived(node: &Node, marks: &Marks, fate: Fate, now: Timestamp) -> bool {
    if fate == Fate::Replaced || marks.instance != node.instance {
        return true;
    }
    match marks.why {
        Why::Leaving => fate == Fate::InService,
        Why::SpotUntil(reclaimed) => fate == Fate::InService && now > reclaimed,
        Why::Manual | Why::ManualEvicting | Why::Cordoned | Why::Held(_) => false,
    }
}

/// What `OFFRAMP_EXCLUDE_CORDONED` changes, as pairs of a Node and what it should become.
///
/// With half the cluster or more cordoned, the rest could not carry the traffic, so our labels come off.
pub fn exclude_cordoned(nodes: &[Node], enabled: bool, now: Timestamp) -> Vec<(&Node, Node)> {
    let cordoned = nodes.iter().filter(|node| node.cordoned).count();
    let excluding = enabled && cordoned * 2 < nodes.len();
    let change = |node: &Node| match (node.marks().map(|marks| marks.why), excluding && node.cordoned) {
        (None, true) if !node.has(Mark::Exclude) && !node.has_foreign_marks() => {
            Some(node.marked(&[Mark::Exclude], Why::Cordoned, now))
        }
        (Some(Why::Cordoned), false) => Some(node.unmarked()),
        _ => None,
    };
    nodes.iter().filter_map(|node| Some((node, change(node)?))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL: [Mark; 3] = [Mark::Cordon, Mark::Exclude, Mark::Taint];
    const NOW: Timestamp = Timestamp::UNIX_EPOCH;

    #[test]
    fn unmarking_restores_whatever_was_there() {
        for cordoned in [false, true] {
            for label in [None, Some("true"), Some("false"), Some("")] {
                let labels = label.map(|value| (EXCLUDE_LABEL.into(), value.into())).into_iter().collect();
                let node = Node { cordoned, labels, ..Node::default() };
                let marked = node.marked(&ALL[..2], Why::Leaving, NOW).marked(&ALL, Why::Leaving, NOW);
                assert!(ALL.iter().all(|mark| marked.has(*mark)));
                assert_eq!(marked.unmarked(), node);
            }
        }
    }

    #[test]
    fn opens_format_1_and_leaves_a_newer_one_alone() {
        let annotated = |text: &str| Node {
            cordoned: true,
            annotations: [(MARKS_ANNOTATION.into(), text.into())].into(),
            ..Node::default()
        };
        let stored = r#"{"format":1,"instance":"i-0123abcd","why":"leaving","marks":["cordon"]}"#;
        assert!(!annotated(stored).unmarked().cordoned);
        let newer = annotated(&stored.replace(":1", ":2"));
        assert!(newer.unmarked().cordoned);
        let marked = newer.marked(&ALL, Why::Leaving, NOW);
        assert!(marked.has(Mark::Taint) && marked.annotations == newer.annotations);
        assert_eq!(exclude_cordoned(&[newer, Node::default(), Node::default()], true, NOW), []);
    }

    #[test]
    fn a_label_that_is_now_karpenters_stays_as_it_is() {
        let mut node = Node::default().marked(&[Mark::Exclude], Why::Held(Sign::Deletion), NOW);
        node.labels.insert(EXCLUDE_LABEL.into(), KARPENTERS_EXCLUSION.into());
        for changed in [node.marked(&ALL, Why::Leaving, NOW), node.unmarked()] {
            assert_eq!(changed.exclusion(), Some(KARPENTERS_EXCLUSION));
        }
    }

    #[test]
    fn a_holds_label_is_not_the_cordon_settings_to_remove() {
        let cordoned = Node { cordoned: true, ..Node::default() };
        let held = [cordoned.marked(&[Mark::Exclude], Why::Held(Sign::Cordon), NOW)];
        assert_eq!(exclude_cordoned(&held, false, NOW), []);
    }

    #[test]
    fn a_spot_node_stays_marked_while_it_reads_in_service() {
        let until = NOW + crate::seconds(120);
        let node = Node::default().marked(&ALL, Why::SpotUntil(until), NOW);
        let marks = node.marks().unwrap();
        assert!(!outlived(&node, &marks, Fate::InService, NOW));
        assert!(outlived(&node, &marks, Fate::InService, until + crate::seconds(1)));
    }
}
