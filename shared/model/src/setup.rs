//! A `VpcId` or `ClusterName` that is wrong. Either makes a job find nothing to do, which looks like success.

use std::collections::BTreeSet;

use crate::{
    ec2::{self, Instance},
    ids::VpcId,
    text::clip,
};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum WrongSetUp {
    #[error("{subject} is in {actual}, but VpcId (OFFRAMP_VPC_ID) is {configured}")]
    Vpc { subject: String, actual: VpcId, configured: VpcId },
    #[error(
        "EKS has no cluster named {configured}, and the VPC's instances are tagged for {tagged}: \
         check ClusterName (OFFRAMP_CLUSTER_NAME)"
    )]
    Cluster { configured: String, tagged: String },
}

/// For something that is known to be ours, and is in the VPC `actual` if that is known.
pub fn check_vpc(
    subject: impl ToString,
    actual: Option<&VpcId>,
    configured: &VpcId,
) -> Result<(), WrongSetUp> {
    match actual {
        Some(actual) if actual != configured => Err(WrongSetUp::Vpc {
            subject: subject.to_string(),
            actual: actual.clone(),
            configured: configured.clone(),
        }),
        _ => Ok(()),
    }
}

/// For a cluster that EKS does not know. It was really deleted, unless the VPC's instances name only others.
pub fn check_missing_cluster(configured: &str, instances: &[Instance]) -> Result<(), WrongSetUp> {
    let tagged: BTreeSet<&str> = instances.iter().flat_map(|it| ec2::clusters(&it.tags)).collect();
    if tagged.is_empty() || tagged.contains(configured) {
        return Ok(());
    }
    Err(WrongSetUp::Cluster {
        configured: configured.to_owned(),
        tagged: clip(&Vec::from_iter(tagged).join(", ")),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ec2::InstanceState;

    #[test]
    fn a_missing_cluster_is_a_mistake_only_if_the_instances_name_others_alone() {
        let instance = |cluster: &&str| Instance {
            id: "i-00000001".parse().unwrap(),
            state: InstanceState::Alive,
            vpc: None,
            addresses: Vec::new(),
            dns_name: None,
            tags: [("eks:cluster-name".into(), (*cluster).into())].into(),
        };
        for (tags, sound) in
            [(&[][..], true), (&["prod"], true), (&["prod", "test"], true), (&["Prod"], false)]
        {
            let instances = Vec::from_iter(tags.iter().map(instance));
            assert_eq!(check_missing_cluster("prod", &instances).is_ok(), sound, "{tags:?}");
        }
    }
}
