//! One term of a Kubernetes selector, for Nodes and pods alike.

use crate::node::Labels;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Requirement {
    /// `None` is the object's name, the only field that can be selected on.
    label: Option<String>,
    operator: String,
    values: Vec<String>,
}

impl Requirement {
    /// On a label or, with `None`, on the object's name.
    pub fn new(label: Option<String>, operator: String, values: Vec<String>) -> Self {
        Self { label, operator, values }
    }

    pub fn is_met_by(&self, name: &String, labels: &Labels) -> bool {
        let value = self.label.as_ref().map_or(Some(name), |label| labels.get(label));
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
