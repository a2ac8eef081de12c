//! Do the stack's settings fit this instance?
//!
//! With the wrong VPC a drain finds no load balancer, and with the wrong cluster no Node. Both look just like
//! an instance with nothing to drain.

use offramp_model::{
    ec2::{self, Instance},
    settings::Settings,
};

use super::{Context, Leaver};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Setup {
    pub vpc: Fit,
    pub cluster: Fit,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Fit {
    Fits,
    Unknown,
    /// With a blocker that names the setting.
    Wrong(String),
}

impl Setup {
    pub(crate) fn of(leaver: &Leaver, cx: &Context<'_>) -> Self {
        let instance = cx.inventory.instances.answer().get(leaver.instance());
        Self {
            vpc: vpc(instance, leaver.memberships.is_registered_by_id(), cx.settings),
            cluster: cluster(instance, leaver.node.is_absent(), cx.settings),
        }
    }

    pub(crate) fn is_unknown(&self) -> bool {
        self.vpc.is_unknown() || self.cluster.is_unknown()
    }

    pub(crate) fn why_wrong(&self) -> impl Iterator<Item = &String> {
        self.vpc.why_wrong().into_iter().chain(self.cluster.why_wrong())
    }
}

impl Fit {
    pub(super) fn is_unknown(&self) -> bool {
        *self == Self::Unknown
    }

    pub(super) fn why_wrong(&self) -> Option<&String> {
        match self {
            Self::Wrong(why) => Some(why),
            _ => None,
        }
    }
}

/// `registered_by_id`: a load balancer in the stack's VPC has it by its id, which no other VPC's instance can be.
fn vpc(instance: Option<&Instance>, registered_by_id: bool, settings: &Settings) -> Fit {
    if registered_by_id {
        return Fit::Fits;
    }
    match (instance.and_then(|instance| instance.vpc.as_ref()), settings.vpc()) {
        (Some(theirs), Ok(ours)) if theirs != ours => Fit::Wrong(format!(
            "it is in {theirs}, and VpcId (OFFRAMP_VPC_ID) is {ours}, so its load balancers were not searched"
        )),
        (Some(_), _) => Fit::Fits,
        (None, _) => Fit::Unknown,
    }
}

/// A cluster that was really deleted is still the one that its instances' tags name.
fn cluster(instance: Option<&Instance>, has_no_node: bool, settings: &Settings) -> Fit {
    let (Some(ours), true) = (settings.cluster.as_deref(), has_no_node) else { return Fit::Fits };
    let Some(instance) = instance else { return Fit::Unknown };
    let named: Vec<&str> = ec2::clusters(&instance.tags).collect();
    match named.first() {
        Some(theirs) if !named.contains(&ours) => Fit::Wrong(format!(
            "its tags name the cluster {theirs:?}, and ClusterName (OFFRAMP_CLUSTER_NAME) is {ours}, so its pods were not evicted"
        )),
        _ => Fit::Fits,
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
        Some(Instance {
            id: instance(1),
            state,
            vpc: vpc.parse().ok(),
            addresses: Vec::new(),
            dns_name: None,
            tags,
        })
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
            let shown = instance.as_ref();
            let fits = [vpc(shown, registered_by_id, &settings), cluster(shown, no_node, &settings)];
            for (fit, word) in fits.iter().zip(expected) {
                assert!(format!("{fit:?}").contains(word), "{instance:?}: {fit:?}");
            }
        }
    }
}
