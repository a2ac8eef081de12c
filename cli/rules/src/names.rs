//! Which instance does an operator mean?

use std::{collections::BTreeSet, fmt, net::IpAddr, str::FromStr};

use offramp_model::{ids::InstanceId, node::Node, shell::BadInput};

const LONGEST_NAME: usize = 253;

/// A node, as it was typed. A parsed one holds no wildcard, so it is safe in an EC2 filter.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum NodeName {
    Instance(InstanceId),
    Address(IpAddr),
    /// A Node's name, or its part before the first dot.
    Name(String),
}

impl FromStr for NodeName {
    type Err = BadInput;

    fn from_str(text: &str) -> Result<Self, BadInput> {
        let text = text.trim().to_ascii_lowercase();
        if text.contains("://") {
            let instance = InstanceId::from_provider_id(&text).map(Self::Instance);
            return instance.ok_or_else(|| BadInput::new("this provider id names no EC2 instance"));
        }
        let name =
            ["node/", "nodes/", "no/"].iter().find_map(|kind| text.strip_prefix(kind)).unwrap_or(&text);
        let is_dns = |c: char| c.is_ascii_alphanumeric() || "-.".contains(c);
        if let Ok(address) = name.parse() {
            Ok(Self::Address(address))
        } else if name.starts_with("i-") && !name.contains('.') {
            name.parse().map(Self::Instance).map_err(BadInput::new)
        } else if (1..=LONGEST_NAME).contains(&name.len()) && name.chars().all(is_dns) {
            Ok(Self::Name(name.to_owned()))
        } else {
            Err(BadInput::new("expected an instance id, a Node's name, a provider id or a private address"))
        }
    }
}

impl fmt::Display for NodeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Instance(id) => id.fmt(f),
            Self::Address(address) => address.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

impl NodeName {
    pub fn instance(&self) -> Option<&InstanceId> {
        if let Self::Instance(id) = self { Some(id) } else { None }
    }

    /// Whether it means the Node of this name, which may be long gone. EC2 names a host for its address.
    pub fn fits(&self, node: &str) -> bool {
        let host = node.split('.').next().unwrap_or(node);
        match self {
            Self::Instance(_) => false,
            Self::Address(address) => host == format!("ip-{address}").replace('.', "-"),
            Self::Name(name) => name == node || name == host,
        }
    }

    /// The instance of the one Node that it means. `None` if no Node fits.
    pub fn among(&self, nodes: &[Node]) -> Result<Option<InstanceId>, BadInput> {
        let exact = |node: &&Node| match self {
            Self::Instance(id) => node.instance.as_ref() == Some(id),
            Self::Address(address) => node.addresses.contains(address),
            Self::Name(name) => *name == node.name,
        };
        let mut found: Vec<&Node> = nodes.iter().filter(exact).collect();
        if found.is_empty() && matches!(self, Self::Name(_)) {
            found.extend(nodes.iter().filter(|node| self.fits(&node.name)));
        }
        match found.iter().find(|node| node.instance.is_none()) {
            Some(node) => Err(BadInput::new(format!("the Node {} is no EC2 instance", node.name))),
            None => self.one_of(found.iter().filter_map(|node| node.instance.clone())),
        }
    }

    /// Refuses to guess between instances that it could equally mean.
    pub fn one_of(
        &self,
        found: impl IntoIterator<Item = InstanceId>,
    ) -> Result<Option<InstanceId>, BadInput> {
        let mut found = BTreeSet::from_iter(found);
        if found.len() > 1 {
            let ids = Vec::from_iter(found.iter().map(InstanceId::as_str)).join(" or ");
            return Err(BadInput::new(format!("{self} could be {ids}: name it by its instance id")));
        }
        Ok(found.pop_first())
    }
}

#[cfg(test)]
mod tests {
    use super::{super::cases::instance, *};

    #[test]
    fn reads_each_way_to_name_a_node_in_any_case() {
        let name = |text: &str| NodeName::Name(text.into());
        for (text, expected) in [
            (" I-0000000A\n", NodeName::Instance(instance(10))),
            ("node/i-0000000a", NodeName::Instance(instance(10))),
            ("AWS:///us-east-1a/i-0000000a", NodeName::Instance(instance(10))),
            ("10.0.1.17", NodeName::Address([10, 0, 1, 17].into())),
            ("FD00::1", NodeName::Address("fd00::1".parse().unwrap())),
            ("Node/IP-10-0-1-17.ec2.internal", name("ip-10-0-1-17.ec2.internal")),
            ("i-0000000a.ec2.internal", name("i-0000000a.ec2.internal")),
        ] {
            assert_eq!(text.parse(), Ok(expected), "{text}");
        }
        for (text, cause) in [
            ("i-nope", "not an instance id"),
            ("aws:///us-east-1a/0f3e/fargate-ip-10-0-0-1", "no EC2 instance"),
            ("ip-10-*", "expected"),
            ("pod/web", "expected"),
            (" ", "expected"),
            (&"a".repeat(254), "expected"),
        ] {
            assert!(text.parse::<NodeName>().unwrap_err().to_string().contains(cause), "{text}");
        }
    }

    #[test]
    fn means_one_node_or_says_why_not() {
        let node = |(name, number, last): (&str, Option<u8>, u8)| Node {
            name: name.into(),
            instance: number.map(instance),
            addresses: vec![[10, 0, 0, last].into()],
            ..Node::default()
        };
        let nodes = [
            ("web", Some(1), 1),
            ("web.b", Some(2), 2),
            ("db.a", Some(3), 3),
            ("db.b", Some(4), 3),
            ("cache.a", Some(5), 5),
            ("fargate", None, 6),
        ]
        .map(node);
        for (text, expected) in [
            ("web", Ok(Some(1))),
            ("cache", Ok(Some(5))),
            ("10.0.0.2", Ok(Some(2))),
            ("we", Ok(None)),
            ("db", Err("db could be i-00000003 or i-00000004: name it by its instance id")),
            ("10.0.0.3", Err("10.0.0.3 could be i-00000003 or i-00000004: name it by its instance id")),
            ("fargate", Err("the Node fargate is no EC2 instance")),
        ] {
            let expected = expected.map(|number| number.map(instance)).map_err(BadInput::new);
            assert_eq!(text.parse::<NodeName>().unwrap().among(&nodes), expected);
        }
    }

    #[test]
    fn fits_a_node_that_is_gone_by_its_name_or_the_address_in_it() {
        for (text, fits) in
            [("10.0.1.17", true), ("ip-10-0-1-17", true), ("10.0.1.1", false), ("ip-10-0-1-1", false)]
        {
            assert_eq!(text.parse::<NodeName>().unwrap().fits("ip-10-0-1-17.ec2.internal"), fits, "{text}");
        }
    }
}
