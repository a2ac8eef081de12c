//! Which nodes a DaemonSet runs on, by its node selector and its required affinity.

use offramp_model::{
    node::{Labels, Node},
    selector::Requirement,
};

/// The default is everywhere.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Placement {
    selector: Labels,
    terms: Option<Vec<Vec<Requirement>>>,
}

impl Placement {
    /// A node must match the selector and, if there is an affinity, every requirement of one of its terms.
    pub fn new(selector: Labels, terms: Option<Vec<Vec<Requirement>>>) -> Self {
        Self { selector, terms }
    }

    pub(super) fn includes(&self, node: &Node) -> bool {
        let matches = |term: &Vec<Requirement>| {
            !term.is_empty() && term.iter().all(|it| it.is_met_by(&node.name, &node.labels))
        };
        self.selector.iter().all(|(key, value)| node.labels.get(key) == Some(value))
            && self.terms.as_ref().is_none_or(|terms| terms.iter().any(matches))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_operator_means_what_it_does_to_the_scheduler() {
        let node = Node { name: "a".into(), labels: [("size".into(), "4".into())].into(), ..Node::default() };
        for (label, operator, value, expected) in [
            (Some("size"), "In", "4", true),
            (Some("size"), "NotIn", "4", false),
            (Some("other"), "NotIn", "4", true),
            (Some("other"), "Exists", "", false),
            (Some("other"), "DoesNotExist", "", true),
            (Some("size"), "Gt", "3", true),
            (Some("size"), "Lt", "4", false),
            (None, "In", "a", true),
        ] {
            let term = vec![Requirement::new(label.map(Into::into), operator.into(), vec![value.into()])];
            let placement = Placement::new(Labels::new(), Some(vec![vec![], term]));
            assert_eq!(placement.includes(&node), expected, "{label:?} {operator} {value}");
        }
    }
}
