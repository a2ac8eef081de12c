//! The VPC CNI's settings, read from `aws-node`'s environment as the CNI itself reads them.

use std::collections::{BTreeMap, BTreeSet};

use offramp_model::{ec2::Tags, ids::SubnetId, node::Node};

use super::{Networking, Placement};

const EXTERNAL_CONFIG_LABEL: &str = "vpc.amazonaws.com/externalEniConfig";
const DISCOVERY: &str = "ENABLE_SUBNET_DISCOVERY";
pub(super) const ROLE_TAG: &str = "kubernetes.io/role/cni";
/// Followed by a cluster's name. A subnet with such tags is discovered only by those clusters.
const CLUSTER_TAG: &str = "cni.networking.k8s.aws/cluster/";
const OS_LABEL: &str = "kubernetes.io/os";
const DEFAULT_CONFIG_KEY: &str = "k8s.amazonaws.com/eniConfig";
/// The first minor version that is sure to be from late 2025 or after.
const SPARES_THE_TRUNK_SLOT: (u32, u32) = (1, 21);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cni {
    pub networking: Networking,
    /// Then addresses set no limit on pods.
    pub ipv6: bool,
    config_annotation: String,
    config_label: String,
    placement: Placement,
    version: Option<(u32, u32)>,
    discovers: bool,
    /// The subnets that discovery adds for the nodes of their zone, and those that it keeps pods out of.
    discovered: BTreeSet<SubnetId>,
    excluded: BTreeSet<SubnetId>,
}

impl Cni {
    /// The variables for addresses and ENIConfigs. [`Self::reads`] knows them all.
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
        let off = |value: &str| matches!(value, "0" | "f" | "F" | "false" | "False" | "FALSE");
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
            placement: Placement::default(),
            version: None,
            discovers: !env.get(DISCOVERY).is_some_and(|value| off(value)),
            discovered: BTreeSet::new(),
            excluded: BTreeSet::new(),
        }
    }

    /// Whether [`Self::from_env`] reads this variable.
    pub fn reads(variable: &str) -> bool {
        variable == DISCOVERY || Self::VARIABLES.contains(&variable)
    }

    pub fn placed(self, placement: Placement) -> Self {
        Self { placement, ..self }
    }

    /// Takes its version from the tag of its image, if that has one.
    pub fn of_image(self, image: &str) -> Self {
        let version = || {
            let (_, tag) = image.split('@').next()?.rsplit_once(':')?;
            let mut numbers = tag.trim_start_matches('v').split(['.', '-']).map(str::parse);
            Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
        };
        Self { version: version(), ..self }
    }

    /// Whether, with pod ENIs on, it may keep an ENI for the trunk on a type that takes none.
    pub fn may_keep_a_trunk_slot(&self) -> bool {
        self.version.is_none_or(|it| it < SPARES_THE_TRUNK_SLOT)
    }

    /// Applies subnet discovery, if that is on, to the tags of the VPC's subnets.
    pub fn discovering(mut self, cluster: &str, subnets: &BTreeMap<SubnetId, Tags>) -> Self {
        for (id, tags) in subnets.iter().filter(|_| self.discovers) {
            let clusters = Vec::from_iter(tags.keys().filter_map(|key| key.strip_prefix(CLUSTER_TAG)));
            match tags.get(ROLE_TAG).map(String::as_str) {
                Some("0") => self.excluded.insert(id.clone()),
                Some(_) if clusters.is_empty() || clusters.contains(&cluster) => {
                    self.discovered.insert(id.clone())
                }
                _ => false,
            };
        }
        self
    }

    /// A node in one of these gives pods no address from its primary ENI.
    pub fn excluded_subnets(&self) -> &BTreeSet<SubnetId> {
        &self.excluded
    }

    pub(super) fn discovered_subnets(&self) -> &BTreeSet<SubnetId> {
        &self.discovered
    }

    /// Its settings say nothing of any other node.
    pub(super) fn runs_on(&self, node: &Node) -> bool {
        node.labels.get(OS_LABEL).is_none_or(|os| os == "linux") && self.placement.includes(node)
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
    fn only_an_image_known_to_be_recent_spares_the_trunks_slot() {
        for (image, keeps) in [
            ("registry.example:5000/amazon-k8s-cni:v1.18.3-eksbuild.1", true),
            ("amazon-k8s-cni:v1.21.1@sha256:0123", false),
            ("amazon-k8s-cni@sha256:22", true),
            ("amazon-k8s-cni:latest", true),
        ] {
            assert_eq!(cni("", "").of_image(image).may_keep_a_trunk_slot(), keeps, "{image}");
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
