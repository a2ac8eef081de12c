//! Do the stack's settings fit this instance?
//!
//! With the wrong VPC a drain finds no load balancer, and with the wrong cluster no Node. Both look just like
//! an instance with nothing to drain.

use offramp_model::{
    ec2::{self, Instance},
    settings::Settings,
};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Facts<'a> {
    /// As EC2 shows it, if it has.
    pub instance: Option<&'a Instance>,
    /// A load balancer in the stack's VPC has it by its id, which no other VPC's instance can be.
    pub registered_by_id: bool,
    /// No Node was found for it, or EKS does not know the cluster.
    pub no_node: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Setup {
    Fits,
    Unknown,
    /// With a blocker that names the setting.
    Wrong(String),
}

impl Setup {
    pub(crate) fn why_wrong(&self) -> Option<&String> {
        if let Self::Wrong(why) = self { Some(why) } else { None }
    }
}

pub(crate) fn vpc(facts: Facts<'_>, settings: &Settings) -> Setup {
    match (facts.instance.and_then(|it| it.vpc.as_ref()), settings.vpc()) {
        _ if facts.registered_by_id => Setup::Fits,
        (Some(its), Ok(ours)) if its != ours => Setup::Wrong(format!(
            "it is in {its}, and VpcId (OFFRAMP_VPC_ID) is {ours}, so its load balancers were not searched"
        )),
        (Some(_), _) => Setup::Fits,
        (None, _) => Setup::Unknown,
    }
}

/// A cluster that was really deleted is still the one that its instances' tags name.
pub(crate) fn cluster(facts: Facts<'_>, settings: &Settings) -> Setup {
    let Some(ours) = settings.cluster.as_deref().filter(|_| facts.no_node) else { return Setup::Fits };
    let Some(instance) = facts.instance else { return Setup::Unknown };
    let named: Vec<&str> = ec2::clusters(&instance.tags).collect();
    match named.first().filter(|_| !named.contains(&ours)) {
        Some(its) => Setup::Wrong(format!(
            "its tags name the cluster {its:?}, and ClusterName (OFFRAMP_CLUSTER_NAME) is {ours}, so its pods were not evicted"
        )),
        None => Setup::Fits,
    }
}

#[cfg(test)]
mod tests {
    use offramp_model::ec2::InstanceState;

    use super::*;
    use crate::cases::{instance, settings};

    fn shown(vpc: &str, clusters: &[&str]) -> Option<Instance> {
        let tags =
            clusters.iter().map(|name| (format!("kubernetes.io/cluster/{name}"), "owned".into())).collect();
        let state = InstanceState::Alive;
        Some(Instance { id: instance(1), state, vpc: vpc.parse().ok(), address: None, dns_name: None, tags })
    }

    #[test]
    fn nothing_to_drain_is_believed_only_of_an_instance_that_belongs() {
        let mut settings = settings();
        settings.cluster = Some("prod".into());
        for (instance, registered_by_id, no_node, expected) in [
            (None, true, false, ["Fits", "Fits"]),
            (None, false, true, ["Unknown", "Unknown"]),
            (shown("", &[]), false, true, ["Unknown", "Fits"]),
            (shown("vpc-0000aaaa", &["prod"]), false, true, ["Fits", "Fits"]),
            (shown("vpc-0000aaaa", &["old", "prod"]), false, true, ["Fits", "Fits"]),
            (shown("vpc-0000aaaa", &["other"]), false, false, ["Fits", "Fits"]),
            (shown("vpc-0000bbbb", &["other"]), false, true, ["VpcId", "ClusterName"]),
        ] {
            let facts = Facts { instance: instance.as_ref(), registered_by_id, no_node };
            for (setup, word) in [vpc(facts, &settings), cluster(facts, &settings)].iter().zip(expected) {
                assert!(format!("{setup:?}").contains(word), "{facts:?}: {setup:?}");
            }
        }
    }
}
