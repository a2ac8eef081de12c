//! Load balancers: target groups here, Classic ELBs in `classic.rs`, behind one face.

use aws_config::SdkConfig;
use aws_sdk_elasticloadbalancingv2::types::{TagDescription, TargetDescription, TargetHealthDescription};
use offramp_model::{
    drain::{
        Api, Balancer, BalancerId, Health, Placement, RateLimits, Removal, Sighting, Target, TargetType,
    },
    ec2::Tags,
    ids::{InstanceId, VpcId},
    rate::{Budget, Call, Urgency},
};

use super::{
    AwsError, BALANCERS_PAGE, Fault, Request, STEADY, classic::Classic, configure, limiter::Limiter, unless,
};
use crate::Clock;

const MOST_TARGETS: usize = 200;

pub struct Elb {
    client: aws_sdk_elasticloadbalancingv2::Client,
    limiter: Limiter,
    classic: Classic,
}

impl Elb {
    pub fn new(sdk: &SdkConfig, share_percent: u32, clock: &Clock) -> Self {
        let sdk = configure(sdk, STEADY);
        let limiter = || Limiter::new(Budget::elb(share_percent), clock);
        Self {
            client: aws_sdk_elasticloadbalancingv2::Client::new(&sdk),
            limiter: limiter(),
            classic: Classic { client: aws_sdk_elasticloadbalancing::Client::new(&sdk), limiter: limiter() },
        }
    }

    pub fn budgets(&self) -> RateLimits {
        [*self.limiter.budget(), *self.classic.limiter.budget()]
    }

    fn request(&self, action: &'static str, attempt: String, call: Call, urgency: Urgency) -> Request<'_> {
        Request::new(action, attempt).limited(&self.limiter, call, urgency)
    }

    /// Those in the VPC that an instance can be in, whoever made them.
    pub async fn list(&self, api: Api, vpc: &VpcId, urgency: Urgency) -> Result<Vec<Balancer>, AwsError> {
        let mut balancers = self.list_with_other_vpcs(api, vpc, urgency).await?;
        balancers.retain(|balancer| !balancer.in_other_vpc);
        Ok(balancers)
    }

    /// And the `ip` target groups of other VPCs, which a TargetGroupBinding can name. It takes no more calls.
    pub async fn list_with_other_vpcs(
        &self,
        api: Api,
        vpc: &VpcId,
        urgency: Urgency,
    ) -> Result<Vec<Balancer>, AwsError> {
        if api == Api::Classic {
            return self.classic.list(vpc, urgency).await;
        }
        let action = "elasticloadbalancing:DescribeTargetGroups";
        let request = self.request(action, "list target groups".into(), Call::Read, urgency);
        let call = self.client.describe_target_groups().page_size(BALANCERS_PAGE);
        let send = |marker| call.clone().set_marker(marker).send();
        let groups =
            request.pages(send, |page| page.next_marker(), |page| page.target_groups.unwrap_or_default());
        let mut balancers = Vec::new();
        for group in groups.await? {
            let in_other_vpc = group.vpc_id() != Some(vpc.as_str());
            if in_other_vpc && group.target_type().is_none_or(|kind| kind.as_str() != "ip") {
                continue;
            }
            let arn = group.target_group_arn().ok_or_else(|| request.incomplete("one has no ARN"))?;
            let id = BalancerId::from(arn.to_owned());
            let targets = match group.target_type().map(|kind| kind.as_str()) {
                Some("instance") => Some(TargetType::Instance),
                Some("ip") => Some(TargetType::Ip),
                Some("alb" | "lambda") => None,
                _ => self.type_by_targets(&id, urgency).await?,
            };
            let Some(targets) = targets else { continue };
            let settles = !matches!(group.protocol().map(|it| it.as_str()), Some("HTTP" | "HTTPS"));
            let attached = !group.load_balancer_arns().is_empty();
            balancers.push(Balancer { id, targets, settles, ports: Vec::new(), attached, in_other_vpc });
        }
        Ok(balancers)
    }

    /// For a target group whose type is missing, or new to us. `None` if it holds no instance and no address.
    async fn type_by_targets(
        &self,
        id: &BalancerId,
        urgency: Urgency,
    ) -> Result<Option<TargetType>, AwsError> {
        let type_of = |it: &Sighting| {
            it.instance.as_ref().map(|_| TargetType::Instance).or(it.target.address.map(|_| TargetType::Ip))
        };
        Ok(self.read(id, &[], urgency).await?.iter().flatten().find_map(type_of))
    }

    /// Of up to 20 target groups. One that has been deleted fails the call.
    pub async fn tags(&self, groups: &[BalancerId]) -> Result<Vec<(BalancerId, Tags)>, AwsError> {
        let action = "elasticloadbalancing:DescribeTags";
        let request = self.request(action, "read target groups' tags".into(), Call::Read, Urgency::Ordinary);
        let call = self
            .client
            .describe_tags()
            .set_resource_arns(Some(groups.iter().map(|id| id.as_str().into()).collect()));
        let tagged = |it: &TagDescription| {
            let tags = it
                .tags()
                .iter()
                .filter_map(|tag| Some((tag.key()?.into(), tag.value().unwrap_or("").into())));
            Some((it.resource_arn()?.to_owned().into(), tags.collect()))
        };
        Ok(request.send(|| call.clone().send()).await?.tag_descriptions().iter().filter_map(tagged).collect())
    }

    /// Every target that is registered or draining. `None` if the balancer has been deleted.
    pub async fn read(
        &self,
        id: &BalancerId,
        departing: &[InstanceId],
        urgency: Urgency,
    ) -> Result<Option<Vec<Sighting>>, AwsError> {
        if id.api() == Api::Classic {
            return unless(Fault::Gone, self.classic.read(id, departing, urgency).await);
        }
        let request = self.request(
            "elasticloadbalancing:DescribeTargetHealth",
            format!("read {id}"),
            Call::Read,
            urgency,
        );
        let answer =
            request.send(|| self.client.describe_target_health().target_group_arn(id.as_str()).send()).await;
        let sightings = |it: Vec<TargetHealthDescription>| it.into_iter().filter_map(sighting).collect();
        Ok(unless(Fault::Gone, answer)?
            .map(|it| sightings(it.target_health_descriptions.unwrap_or_default())))
    }

    /// The deregistration delay in seconds: 0 for a Classic ELB with connection draining off.
    pub async fn delay(&self, id: &BalancerId, urgency: Urgency) -> Result<u32, AwsError> {
        if id.api() == Api::Classic {
            return self.classic.delay(id, urgency).await;
        }
        let request = self.attributes_request(format!("read the delay of {id}"), urgency);
        let delay = self.attribute(id, "deregistration_delay.timeout_seconds", &request).await?;
        delay.and_then(|it| it.parse().ok()).ok_or_else(|| request.incomplete("it shows none"))
    }

    fn attributes_request(&self, attempt: String, urgency: Urgency) -> Request<'_> {
        self.request("elasticloadbalancing:DescribeTargetGroupAttributes", attempt, Call::Read, urgency)
    }

    async fn attribute(
        &self,
        id: &BalancerId,
        key: &str,
        request: &Request<'_>,
    ) -> Result<Option<String>, AwsError> {
        let call = self.client.describe_target_group_attributes().target_group_arn(id.as_str());
        let all = request.send(|| call.clone().send()).await?.attributes.unwrap_or_default();
        Ok(all.into_iter().find(|it| it.key() == Some(key)).and_then(|it| it.value))
    }

    /// A target group may leave that to its load balancer. An ALB always does cross them, and so needs no call.
    pub async fn crosses_zones(&self, id: &BalancerId) -> Result<bool, AwsError> {
        const KEY: &str = "load_balancing.cross_zone.enabled";
        let (attempt, urgency) = (format!("read whether {id} crosses zones"), Urgency::Ordinary);
        if id.api() == Api::Classic {
            return self.classic.crosses_zones(id, attempt).await;
        }
        let own = self.attribute(id, KEY, &self.attributes_request(attempt.clone(), urgency)).await?;
        if let Some(crosses) = own.and_then(|it| it.parse().ok()) {
            return Ok(crosses);
        }
        let request = |action| self.request(action, attempt.clone(), Call::Read, urgency);
        let call = self.client.describe_target_groups().target_group_arns(id.as_str());
        let groups =
            request("elasticloadbalancing:DescribeTargetGroups").send(|| call.clone().send()).await?;
        let mut arns = groups.target_groups().iter().flat_map(|it| it.load_balancer_arns());
        let Some(arn) = arns.find(|it| !it.contains(":loadbalancer/app/")) else { return Ok(true) };
        let call = self.client.describe_load_balancer_attributes().load_balancer_arn(arn);
        let answer = request("elasticloadbalancing:DescribeLoadBalancerAttributes")
            .send(|| call.clone().send())
            .await?;
        Ok(answer.attributes().iter().any(|it| (it.key(), it.value()) == (Some(KEY), Some("true"))))
    }

    /// Gives the instances that were removed, and why any other was not.
    pub async fn deregister(
        &self,
        id: &BalancerId,
        removals: &[Removal],
        urgency: Urgency,
    ) -> (Vec<InstanceId>, Option<AwsError>) {
        let all: Vec<_> = removals
            .iter()
            .flat_map(|it| it.targets.iter().map(|target| (it.instance.clone(), target.clone())))
            .collect();
        let mut batches: Vec<&[(InstanceId, Target)]> = all.chunks(MOST_TARGETS).rev().collect();
        let (mut failed, mut failure) = (Vec::new(), None);
        while let Some(batch) = batches.pop() {
            match self.deregister_batch(id, batch, urgency).await {
                Ok(()) => {}
                // One invalid target can fail the call, and must not keep the others in.
                Err(error) if error.fault == Fault::Invalid && batch.len() > 1 => {
                    batches.extend(batch.chunks(batch.len().div_ceil(2)));
                }
                Err(error) => {
                    failed.extend(batch.iter().map(|(instance, _)| instance));
                    failure = Some(error);
                }
            }
        }
        let removed = removals.iter().map(|it| &it.instance).filter(|instance| !failed.contains(instance));
        (removed.cloned().collect(), failure)
    }

    async fn deregister_batch(
        &self,
        id: &BalancerId,
        batch: &[(InstanceId, Target)],
        urgency: Urgency,
    ) -> Result<(), AwsError> {
        let attempt = match batch {
            [(instance, _)] => format!("deregister {instance} from {id}"),
            _ => format!("deregister {} targets from {id}", batch.len()),
        };
        if id.api() == Api::Classic {
            return self
                .classic
                .deregister(id, batch.iter().map(|(instance, _)| instance), attempt, urgency)
                .await;
        }
        let targets = batch.iter().map(|(instance, target)| description(instance, target)).collect();
        let call = self.client.deregister_targets().target_group_arn(id.as_str()).set_targets(Some(targets));
        // Repeating it may restart the delay.
        let request = self
            .request("elasticloadbalancing:DeregisterTargets", attempt, Call::Write, urgency)
            .at_most_once();
        request.send(|| call.clone().send()).await.map(drop)
    }

    pub async fn register(
        &self,
        id: &BalancerId,
        instance: &InstanceId,
        targets: &[Target],
    ) -> Result<(), AwsError> {
        let attempt = format!("register {instance} with {id}");
        if id.api() == Api::Classic {
            return self.classic.register(id, instance, attempt).await;
        }
        let request =
            self.request("elasticloadbalancing:RegisterTargets", attempt, Call::Write, Urgency::Ordinary);
        for batch in targets.chunks(MOST_TARGETS) {
            let targets = batch.iter().map(|target| description(instance, target)).collect();
            let call =
                self.client.register_targets().target_group_arn(id.as_str()).set_targets(Some(targets));
            request.send(|| call.clone().send()).await?;
        }
        Ok(())
    }
}

fn sighting(described: TargetHealthDescription) -> Option<Sighting> {
    let state = described.target_health.as_ref();
    let starting = state.and_then(|it| it.state()).is_some_and(|it| it.as_str() == "initial");
    let health =
        match (state.and_then(|it| it.state()).map(|it| it.as_str()), state.and_then(|it| it.reason())) {
            (Some("healthy"), _) => Health::Healthy,
            (Some("draining"), _) => Health::Draining,
            (Some("unused"), Some(why)) if why.as_str() == "Target.NotRegistered" => return None,
            _ => Health::Registered,
        };
    let moved_by = described.administrative_override.as_ref().and_then(|moved| moved.state());
    let shifted = moved_by.is_some_and(|state| state.as_str().starts_with("zonal_shift_"));
    let TargetDescription { id, port, availability_zone: zone, quic_server_id, .. } = described.target?;
    let id = id?;
    let placement =
        (zone.is_some() || quic_server_id.is_some()).then(|| Box::new(Placement { zone, quic_server_id }));
    let target =
        Target { address: id.parse().ok(), port: port.and_then(|port| port.try_into().ok()), placement };
    Some(Sighting { instance: id.parse().ok(), target, health, starting, shifted })
}

/// The target as it was read. With a field missing, a deregistration succeeds and does nothing.
fn description(instance: &InstanceId, target: &Target) -> TargetDescription {
    let Placement { zone, quic_server_id } = target.placement.as_deref().cloned().unwrap_or_default();
    TargetDescription::builder()
        .id(target.address.map_or_else(|| instance.to_string(), |address| address.to_string()))
        .set_port(target.port.map(i32::from))
        .set_availability_zone(zone)
        .set_quic_server_id(quic_server_id)
        .build()
}
