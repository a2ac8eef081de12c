//! How many pods an instance can give an address to.

use offramp_model::ec2::InstanceType;
use serde::Serialize;

/// `aws-node` and `kube-proxy`, which need no address.
const HOST_NETWORK_PODS: u32 = 2;
pub(super) const ADDRESSES_PER_PREFIX: u32 = 16;

/// The CNI's settings that bear on capacity.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Networking {
    pub custom: bool,
    pub prefixes: bool,
    pub pod_eni: bool,
    /// Ignored below 1.
    pub max_eni: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Capacity {
    pub instance_type: String,
    pub pod_ips: u32,
    pub max_pods: u32,
    /// `max_pods`, or the cap that AWS recommends if that is lower. The cap is policy, not a limit.
    pub recommended: u32,
    #[serde(skip)]
    pub arithmetic: String,
}

impl Capacity {
    pub fn of(kind: &InstanceType, networking: Networking, takes_trunk: bool) -> Self {
        Self::work_out(kind, networking, takes_trunk, networking.custom.then_some("custom networking"))
    }

    /// For a node whose own subnet is kept free of pods. That costs the primary ENI, as custom networking does.
    pub fn in_excluded_subnet(kind: &InstanceType, networking: Networking, takes_trunk: bool) -> Self {
        Self::work_out(kind, networking, takes_trunk, Some("a subnet tagged kubernetes.io/role/cni=0"))
    }

    /// `no_primary` is the reason, if there is one, why the primary ENI gives pods no address.
    fn work_out(
        kind: &InstanceType,
        networking: Networking,
        takes_trunk: bool,
        no_primary: Option<&str>,
    ) -> Self {
        let (mut enis, mut sum) = match networking.max_eni.filter(|most| (1..kind.enis).contains(most)) {
            Some(most) => (most, format!("{most} ENIs by MAX_ENI")),
            None => (kind.enis, format!("{} ENIs", kind.enis)),
        };
        for reason in no_primary.into_iter().chain((networking.pod_eni && takes_trunk).then_some("the trunk"))
        {
            enis = enis.saturating_sub(1);
            sum += &format!(" - 1 for {reason}");
        }
        let (per_slot, times) = match networking.prefixes && kind.takes_prefixes {
            true => (ADDRESSES_PER_PREFIX, " x 16 a prefix"),
            false => (1, ""),
        };
        let pod_ips = enis.saturating_mul(kind.addresses_per_eni.saturating_sub(1)).saturating_mul(per_slot);
        let max_pods = pod_ips.saturating_add(HOST_NETWORK_PODS);
        Self {
            instance_type: kind.name.clone(),
            pod_ips,
            max_pods,
            recommended: max_pods.min(if kind.vcpus > 30 { 250 } else { 110 }),
            arithmetic: format!(
                "({sum}) x ({} addresses - 1){times} + 2 = {max_pods}",
                kind.addresses_per_eni
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_the_cni_for_every_combination() {
        for (name, enis, addresses_per_eni, takes_prefixes, expected) in [
            ("m5.large", 3, 10, true, [29, 20, 20, 11, 434, 290]),
            ("t3.medium", 3, 6, true, [17, 12, 17, 12, 242, 162]),
            ("m4.large", 2, 10, false, [20, 11, 20, 11, 20, 11]),
            ("m5.metal", 15, 50, true, [737, 688, 688, 639, 11762, 10978]),
            ("p5.48xlarge", 2, 50, true, [100, 51, 51, 2, 1570, 786]),
        ] {
            let kind = InstanceType { name: name.into(), enis, addresses_per_eni, vcpus: 2, takes_prefixes };
            let found =
                [(0, 0, 0), (1, 0, 0), (0, 1, 0), (1, 1, 0), (0, 0, 1), (1, 0, 1)].map(|(c, e, p)| {
                    let networking =
                        Networking { custom: c == 1, pod_eni: e == 1, prefixes: p == 1, max_eni: None };
                    Capacity::of(&kind, networking, kind.likely_takes_trunk()).max_pods
                });
            assert_eq!(found, expected, "{name}");
        }
    }

    #[test]
    fn max_eni_only_lowers_and_never_below_no_addresses() {
        let kind = InstanceType {
            name: "trn1.2xlarge".into(),
            enis: 4,
            addresses_per_eni: 15,
            vcpus: 8,
            takes_prefixes: true,
        };
        assert!(kind.likely_takes_trunk());
        let pods = |most, custom| {
            let networking = Networking { max_eni: Some(most), custom, pod_eni: custom, prefixes: false };
            Capacity::of(&kind, networking, true).max_pods
        };
        assert_eq!([pods(0, false), pods(2, false), pods(9, false), pods(1, true)], [58, 30, 58, 2]);
    }
}
