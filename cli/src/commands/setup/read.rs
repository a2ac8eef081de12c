//! The reads behind `setup`. Only the cluster and the VPC are a must: any other that fails leaves the advice partial.

use std::collections::BTreeSet;

use aws_config::SdkConfig;
use aws_sdk_eks::types::AuthenticationMode;
use offramp_cli_rules::setup::{Account, Candidate, Cluster, Endpoint, Network, groups_to_hook};
use offramp_model::{
    drain::Api,
    ec2::{self, Instance},
    ids::VpcId,
    protection::Protection,
    rate::Urgency,
};
use offramp_shared::{
    Error, Offramp,
    aws::{AwsError, Fault, Request, SLOW, configure, unless},
    cluster::ClusterError,
    doctor,
    error::note,
    hooks,
};

const EVERYWHERE: &str = "0.0.0.0/0";

/// As far as EKS describes it.
pub(super) async fn cluster(sdk: &SdkConfig, name: &str) -> Result<(VpcId, Cluster), Error> {
    let call = aws_sdk_eks::Client::new(&configure(sdk, SLOW)).describe_cluster().name(name);
    let request = Request::new("eks:DescribeCluster", format!("look up the cluster {name}"));
    let answer = unless(Fault::Gone, request.send(|| call.clone().send()).await)?;
    let found =
        answer.and_then(|answer| answer.cluster).ok_or_else(|| ClusterError::Gone(name.to_owned()))?;
    let in_no_vpc = || Error::Refused(format!("EKS shows no VPC for the cluster {name}"));
    let network = found.resources_vpc_config().ok_or_else(in_no_vpc)?;
    let vpc = network.vpc_id().and_then(|id| id.parse().ok()).ok_or_else(in_no_vpc)?;

    let admits_all = network.public_access_cidrs().iter().any(|range| range == EVERYWHERE);
    let endpoint = if network.endpoint_public_access() && admits_all {
        Endpoint::OpenToAll
    } else if network.endpoint_private_access() {
        Endpoint::Private
    } else {
        Endpoint::Restricted
    };
    let mode = found.access_config().and_then(|access| access.authentication_mode());
    let cluster = Cluster {
        name: name.to_owned(),
        minor: found.version().and_then(|version| version.strip_prefix("1.")?.parse().ok()),
        endpoint,
        subnets: network.subnet_ids().iter().filter_map(|id| id.parse().ok()).collect(),
        security_group: network.cluster_security_group_id().map(str::to_owned),
        only_aws_auth: mode.is_none_or(|mode| *mode == AuthenticationMode::ConfigMap),
        egress_mode: network.control_plane_egress_mode().map(ToString::to_string),
        network: None,
        protection: Protection::default(),
        has_gate: false,
    };
    Ok((vpc, cluster))
}

pub(super) async fn account(
    offramp: &Offramp,
    sdk: &SdkConfig,
    mut cluster: Option<Cluster>,
    failures: &mut Vec<String>,
) -> Result<Account, Error> {
    let (ec2, vpc) = (&offramp.ec2, offramp.settings.vpc()?);
    let owner = ec2.vpc_owner(vpc).await?;
    let ours = note(failures, ec2.account().await);
    let vpc_owner = owner.filter(|owner| ours.is_some_and(|ours| ours != owner));

    let (mut unreserved_concurrency, mut other_clusters) = (None, BTreeSet::new());
    let groups = if let Some(cluster) = &mut cluster {
        unreserved_concurrency = note(failures, unreserved(sdk).await).flatten();
        if cluster.endpoint != Endpoint::OpenToAll {
            let subnets = note(failures, ec2.subnets(vpc).await);
            let route_tables = note(failures, ec2.route_tables(vpc).await);
            cluster.network =
                subnets.zip(route_tables).map(|(subnets, route_tables)| Network { subnets, route_tables });
        }
        let foreseen = doctor::foresee(offramp, failures).await;
        cluster.protection = note(failures, foreseen).unwrap_or_default();
        let wanted = note(failures, hooks::wanted(offramp).await).unwrap_or_default();
        wanted.into_iter().map(|group| group.name).collect()
    } else {
        let instances = note(failures, ec2.instances_in(vpc).await).unwrap_or_default();
        other_clusters
            .extend(instances.iter().flat_map(|instance| ec2::clusters(&instance.tags)).map(str::to_owned));
        note(failures, plain_groups(offramp, &instances).await).unwrap_or_default()
    };

    let mut leaked_enis = 0;
    if let Some(survey) = note(failures, offramp_sweep::survey(offramp).await) {
        let leaked = survey.judgements.into_iter().filter(|(_, judgement)| judgement.leaked());
        leaked_enis = leaked.filter(|(_, judgement)| !judgement.is_leaked_but_kept()).count();
        failures.extend(survey.failures);
    }
    Ok(Account {
        vpc: vpc.clone(),
        vpc_owner,
        cluster,
        unreserved_concurrency,
        groups,
        other_clusters: other_clusters.into_iter().collect(),
        leaked_enis,
        is_whole: failures.is_empty(),
    })
}

async fn unreserved(sdk: &SdkConfig) -> Result<Option<u32>, AwsError> {
    let call = aws_sdk_lambda::Client::new(&configure(sdk, SLOW)).get_account_settings();
    let request = Request::new("lambda:GetAccountSettings", "read the account's Lambda concurrency");
    let limit = request.send(|| call.clone().send()).await?.account_limit;
    Ok(limit.and_then(|limit| limit.unreserved_concurrent_executions?.try_into().ok()))
}

async fn plain_groups(offramp: &Offramp, instances: &[Instance]) -> Result<Vec<String>, Error> {
    let Offramp { elb, scaling, settings, .. } = offramp;
    let groups = scaling.all_groups().await?.into_iter().filter(|listed| listed.operator.is_none());
    let candidates =
        Vec::from_iter(groups.map(|listed| Candidate { group: listed.group, attached: listed.attached }));
    let mut balancers = Vec::new();
    for api in Api::BOTH {
        for balancer in elb.list(api, settings.vpc()?, Urgency::Ordinary).await? {
            if balancer.attached {
                let targets = elb.read(&balancer.id, &[], Urgency::Ordinary).await?.unwrap_or_default();
                balancers.push((balancer.id, targets));
            }
        }
    }
    Ok(groups_to_hook(&candidates, instances, &balancers))
}
