//! The VPC CNI's settings, read from `aws-node`'s environment as the CNI itself reads them.

use std::collections::BTreeMap;

use super::Networking;
use crate::node::Node;

const EXTERNAL_CONFIG_LABEL: &str = "vpc.amazonaws.com/externalEniConfig";
const DEFAULT_CONFIG_KEY: &str = "k8s.amazonaws.com/eniConfig";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cni {
    pub networking: Networking,
    /// Then addresses set no limit on pods.
    pub ipv6: bool,
    config_annotation: String,
    config_label: String,
}

impl Cni {
    /// The variables that [`Self::from_env`] reads.
    pub const VARIABLES: [&str; 7] = [
        "AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG",
        "ENABLE_PREFIX_DELEGATION",
        "ENABLE_POD_ENI",
        "ENABLE_IPv6",
        "MAX_ENI",
        "ENI_CONFIG_ANNOTATION_DEF",
        "ENI_CONFIG_LABEL_DEF",
    ];

    pub fn from_env(env: &BTreeMap<String, String>) -> Self {
        let [custom, prefixes, pod_eni, ipv6, max_eni, annotation, label] =
            Self::VARIABLES.map(|name| env.get(name).map_or("", String::as_str));
        // Go's `strconv.ParseBool`.
        let on = |value: &str| matches!(value, "1" | "t" | "T" | "true" | "True" | "TRUE");
        let key = |value: &str| if value.is_empty() { DEFAULT_CONFIG_KEY } else { value }.to_owned();
        Self {
            networking: Networking {
                custom: on(custom),
                prefixes: on(prefixes),
                pod_eni: on(pod_eni),
                max_eni: max_eni.parse().ok(),
            },
            ipv6: on(ipv6),
            config_annotation: key(annotation),
            config_label: key(label),
        }
    }

    /// The name of the ENIConfig that a node uses under custom networking.
    pub fn eni_config<'a>(&self, node: &'a Node) -> &'a str {
        (node.labels.get(EXTERNAL_CONFIG_LABEL))
            .or_else(|| node.annotations.get(&self.config_annotation))
            .or_else(|| node.labels.get(&self.config_label))
            .map_or("default", String::as_str)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cni(name: &str, value: &str) -> Cni {
        Cni::from_env(&[(name.into(), value.into())].into())
    }

    #[test]
    fn booleans_parse_as_in_go() {
        for (value, on) in
            [("1", true), ("t", true), ("True", true), ("yes", false), (" true", false), ("tRUE", false)]
        {
            assert_eq!(cni("ENABLE_POD_ENI", value).networking.pod_eni, on, "{value:?}");
        }
    }

    #[test]
    fn the_external_label_beats_the_annotation_which_beats_the_label() {
        let cni = cni("ENI_CONFIG_LABEL_DEF", "zone");
        let mut node = Node::default();
        assert_eq!(cni.eni_config(&node), "default");
        node.labels.insert("zone".into(), "a".into());
        assert_eq!(cni.eni_config(&node), "a");
        node.annotations.insert(DEFAULT_CONFIG_KEY.into(), "b".into());
        assert_eq!(cni.eni_config(&node), "b");
        node.labels.insert(EXTERNAL_CONFIG_LABEL.into(), "c".into());
        assert_eq!(cni.eni_config(&node), "c");
    }
}
