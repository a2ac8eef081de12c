//! Which nodes a DaemonSet runs on, by its node selector and its required affinity.

use crate::node::{Labels, Node};

/// The default is everywhere.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Placement {
    selector: Labels,
    terms: Option<Vec<Vec<Requirement>>>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Requirement {
    /// `None` is the Node's name, the only field that can be selected on.
    label: Option<String>,
    operator: String,
    values: Vec<String>,
}

impl Placement {
    /// A node must match the selector and, if there is an affinity, every requirement of one of its terms.
    pub fn new(selector: Labels, terms: Option<Vec<Vec<Requirement>>>) -> Self {
        Self { selector, terms }
    }

    pub(super) fn includes(&self, node: &Node) -> bool {
        let matches = |term: &Vec<Requirement>| !term.is_empty() && term.iter().all(|it| it.is_met_by(node));
        self.selector.iter().all(|(key, value)| node.labels.get(key) == Some(value))
            && self.terms.as_ref().is_none_or(|terms| terms.iter().any(matches))
    }
}

impl Requirement {
    /// On a label or, with `None`, on the Node's name.
    pub fn new(label: Option<String>, operator: String, values: Vec<String>) -> Self {
        Self { label, operator, values }
    }

    fn is_met_by(&self, node: &Node) -> bool {
        let value = self.label.as_ref().map_or(Some(&node.name), |label| node.labels.get(label));
        let is_listed = value.is_some_and(|value| self.values.contains(value));
        let number = |text: Option<&String>| text?.parse::<i64>().ok();
        let numbers = number(value).zip(number(self.values.first()));
        match self.operator.as_str() {
            "In" => is_listed,
            "NotIn" => !is_listed,
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => numbers.is_some_and(|(value, bound)| value > bound),
            "Lt" => numbers.is_some_and(|(value, bound)| value < bound),
            _ => false,
        }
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
