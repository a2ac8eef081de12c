//! What `offramp errors` reads from the services that the functions call too. The command has the others.

use std::collections::{BTreeMap, BTreeSet};

use aws_config::SdkConfig;
use aws_sdk_autoscaling::types::{AutoScalingGroup, Filter};
use aws_sdk_elasticloadbalancing::types::LoadBalancerDescription;
use aws_sdk_elasticloadbalancingv2::types as v2;
use aws_smithy_types::DateTime;
use jiff::{SignedDuration, Timestamp};
use offramp_cli_rules::errors::{Activity, BalancerKind, Departure, LoadBalancer, Period};
use offramp_model::{
    drain::TargetType,
    ids::VpcId,
    rate::{Budget, Call, Quota, Urgency},
};
use offramp_shared::{
    Clock,
    aws::{AwsError, BALANCERS_PAGE, Ec2, Limiter, Request, SLOW, configure},
};

const SCALING_PAGE: i32 = 100;
/// An activity that began this long before the period may still end in it.
const LONG_ACTIVITY: SignedDuration = SignedDuration::from_hours(2);

pub(crate) struct History {
    v2: (aws_sdk_elasticloadbalancingv2::Client, Limiter),
    classic: (aws_sdk_elasticloadbalancing::Client, Limiter),
    scaling: (aws_sdk_autoscaling::Client, Limiter),
}

fn read<'a>(action: &'static str, attempt: &str, limiter: &'a Limiter) -> Request<'a> {
    Request::new(action, attempt).limited(limiter, Call::Read, Urgency::Ordinary).patient()
}

impl History {
    pub(crate) fn new(sdk: &SdkConfig, share_percent: u32, clock: &Clock) -> Self {
        let sdk = configure(sdk, SLOW);
        let limiter = |quota| Limiter::new(Budget::new(quota, share_percent), clock);
        Self {
            v2: (aws_sdk_elasticloadbalancingv2::Client::new(&sdk), limiter(Quota::ELB_CALLS)),
            classic: (aws_sdk_elasticloadbalancing::Client::new(&sdk), limiter(Quota::ELB_CALLS)),
            scaling: (aws_sdk_autoscaling::Client::new(&sdk), limiter(Quota::AUTO_SCALING)),
        }
    }

    /// The VPC's ALBs and NLBs, without their target groups.
    pub(crate) async fn balancers(&self, vpc: &VpcId) -> Result<Vec<LoadBalancer>, AwsError> {
        let (client, limiter) = &self.v2;
        let request = read("elasticloadbalancing:DescribeLoadBalancers", "list ALBs and NLBs", limiter);
        let call = client.describe_load_balancers().page_size(BALANCERS_PAGE);
        let send = |marker| call.clone().set_marker(marker).send();
        let all =
            request.pages(send, |page| page.next_marker(), |page| page.load_balancers.unwrap_or_default());
        Ok(all
            .await?
            .into_iter()
            .filter(|it| it.vpc_id() == Some(vpc.as_str()))
            .filter_map(balancer)
            .collect())
    }

    /// Each target group's name and type, by the ARN of its load balancer.
    pub(crate) async fn target_groups(
        &self,
    ) -> Result<BTreeMap<String, Vec<(String, TargetType)>>, AwsError> {
        let (client, limiter) = &self.v2;
        let request = read("elasticloadbalancing:DescribeTargetGroups", "list target groups", limiter);
        let call = client.describe_target_groups().page_size(BALANCERS_PAGE);
        let send = |marker| call.clone().set_marker(marker).send();
        let all =
            request.pages(send, |page| page.next_marker(), |page| page.target_groups.unwrap_or_default());
        let mut by_balancer = BTreeMap::<_, Vec<_>>::new();
        for group in all.await? {
            let targets = match group.target_type() {
                Some(v2::TargetTypeEnum::Instance) => TargetType::Instance,
                Some(v2::TargetTypeEnum::Ip) => TargetType::Ip,
                _ => continue,
            };
            for arn in group.load_balancer_arns() {
                let name = group.target_group_name().unwrap_or_default();
                by_balancer.entry(arn.clone()).or_default().push((name.to_owned(), targets));
            }
        }
        Ok(by_balancer)
    }

    pub(crate) async fn classic_balancers(&self, vpc: &VpcId) -> Result<Vec<LoadBalancer>, AwsError> {
        let (client, limiter) = &self.classic;
        let request = read("elasticloadbalancing:DescribeLoadBalancers", "list Classic ELBs", limiter);
        let call = client.describe_load_balancers().page_size(BALANCERS_PAGE);
        let all = request.pages(
            |marker| call.clone().set_marker(marker).send(),
            |page| page.next_marker(),
            |page| page.load_balancer_descriptions.unwrap_or_default(),
        );
        Ok(all.await?.iter().filter(|it| it.vpc_id() == Some(vpc.as_str())).filter_map(classic).collect())
    }

    /// The instances in the VPC that Auto Scaling terminated. It lists the whole account's activities, since that
    /// alone finds a group that has been deleted, as an old node group is after a rotation.
    pub(crate) async fn scale_ins(
        &self,
        ec2: &Ec2,
        vpc: &VpcId,
        period: Period,
    ) -> Result<Vec<Departure>, AwsError> {
        let subnets = BTreeSet::from_iter(ec2.subnets_and_tags(vpc).await?.1.keys().map(ToString::to_string));
        let (groups, (client, limiter)) = (self.groups_in(&subnets).await?, &self.scaling);
        let bound = |name, time: Timestamp| Filter::builder().name(name).values(format!("{time:.0}")).build();
        let call =
            (client.describe_scaling_activities().max_records(SCALING_PAGE).include_deleted_groups(true))
                .filters(bound("StartTimeLowerBound", period.start() - LONG_ACTIVITY))
                .filters(bound("StartTimeUpperBound", period.end()));
        let time = |time: Option<&DateTime>| Timestamp::from_second(time?.secs()).ok();
        let departure = |it: &aws_sdk_autoscaling::types::Activity| {
            let activity = Activity {
                group: it.auto_scaling_group_name()?,
                description: it.description()?,
                status: it.status_code().map_or("", |status| status.as_str()),
                details: it.details().unwrap_or_default(),
                start: time(it.start_time())?,
                end: time(it.end_time()),
            };
            Departure::of_activity(activity, &subnets, &groups)
        };
        read("autoscaling:DescribeScalingActivities", "read Auto Scaling's activities", limiter)
            .pages(
                |token| call.clone().set_next_token(token).send(),
                |page| page.next_token(),
                |page| page.activities().iter().filter_map(departure).collect(),
            )
            .await
    }

    async fn groups_in(&self, subnets: &BTreeSet<String>) -> Result<BTreeSet<String>, AwsError> {
        let (client, limiter) = &self.scaling;
        let request = read("autoscaling:DescribeAutoScalingGroups", "read Auto Scaling groups", limiter);
        let call = client.describe_auto_scaling_groups().max_records(SCALING_PAGE);
        let name = |it: &AutoScalingGroup| {
            let is_ours = it.vpc_zone_identifier()?.split(',').any(|subnet| subnets.contains(subnet.trim()));
            it.auto_scaling_group_name.clone().filter(|_| is_ours)
        };
        let names = request.pages(
            |token| call.clone().set_next_token(token).send(),
            |page| page.next_token(),
            |page| page.auto_scaling_groups().iter().filter_map(name).collect(),
        );
        Ok(names.await?.into_iter().collect())
    }
}

/// A Gateway Load Balancer serves no requests.
fn balancer(it: v2::LoadBalancer) -> Option<LoadBalancer> {
    let kind = match it.r#type? {
        v2::LoadBalancerTypeEnum::Application => BalancerKind::Application,
        v2::LoadBalancerTypeEnum::Network => BalancerKind::Network,
        _ => return None,
    };
    Some(LoadBalancer {
        name: it.load_balancer_name?,
        id: it.load_balancer_arn?,
        kind,
        target_groups: Vec::new(),
    })
}

fn classic(it: &LoadBalancerDescription) -> Option<LoadBalancer> {
    let listeners = it.listener_descriptions().iter().filter_map(|it| it.listener());
    let is_http = Vec::from_iter(listeners.map(|it| it.protocol().to_ascii_uppercase().starts_with("HTTP")));
    let kind = BalancerKind::Classic { http: is_http.contains(&true), tcp: is_http.contains(&false) };
    let name = it.load_balancer_name()?;
    Some(LoadBalancer { name: name.into(), id: name.into(), kind, target_groups: Vec::new() })
}
