//! The reads that tell a wrong `VpcId` or `ClusterName` from a job that has nothing to do.

use offramp_model::{
    ids::VpcId,
    setup::{check_missing_cluster, check_vpc},
};

use crate::{Error, aws::Ec2, cluster::Cluster};

/// Fails if EKS has no such cluster, or has it in another VPC.
pub async fn require_cluster_in(cluster: &Cluster, vpc: &VpcId) -> Result<(), Error> {
    Ok(check_vpc(format!("the cluster {}", cluster.name()), cluster.vpc().await?.as_ref(), vpc)?)
}

/// For a cluster that EKS does not know. Fails if it looks mistyped, rather than deleted.
pub async fn require_deleted(cluster: &Cluster, vpc: &VpcId, ec2: &Ec2) -> Result<(), Error> {
    Ok(check_missing_cluster(cluster.name(), &ec2.instances_in(vpc).await?)?)
}
