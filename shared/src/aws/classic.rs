//! Classic ELBs, which tell a draining instance from a serving one only in a sentence.

use aws_sdk_elasticloadbalancing::types::{
    Instance, InstanceState, LoadBalancerAttributes, LoadBalancerDescription,
};
use offramp_model::{
    drain::{Balancer, BalancerId, Health, Sighting, Target, TargetType},
    ids::{InstanceId, VpcId},
    rate::{Call, Urgency},
};

use super::{AwsError, BALANCERS_PAGE, Fault, Request, count, limiter::Limiter};

pub(super) struct Classic {
    pub client: aws_sdk_elasticloadbalancing::Client,
    pub limiter: Limiter,
}

impl Classic {
    fn request(&self, action: &'static str, attempt: String, call: Call, urgency: Urgency) -> Request<'_> {
        Request::new(action, attempt).limited(&self.limiter, call, urgency)
    }

    pub(super) async fn list(&self, vpc: &VpcId, urgency: Urgency) -> Result<Vec<Balancer>, AwsError> {
        let action = "elasticloadbalancing:DescribeLoadBalancers";
        let request = self.request(action, "list Classic ELBs".into(), Call::Read, urgency);
        let call = self.client.describe_load_balancers().page_size(BALANCERS_PAGE);
        let send = |marker| call.clone().set_marker(marker).send();
        let all = request.pages(
            send,
            |page| page.next_marker(),
            |page| page.load_balancer_descriptions.unwrap_or_default(),
        );
        let ours = all.await?.into_iter().filter(|it| it.vpc_id() == Some(vpc.as_str()));
        let listed = |it: LoadBalancerDescription| {
            let id = it.load_balancer_name()?.to_owned().into();

            let ports = it
                .listener_descriptions()
                .iter()
                .filter_map(|it| it.listener()?.instance_port().try_into().ok());
            Some(Balancer {
                id,
                targets: TargetType::Instance,
                settles: false,
                ports: ports.collect(),
                attached: true,
                in_other_vpc: false,
            })
        };
        Ok(ours.filter_map(listed).collect())
    }

    /// Asks for all instances, and then by id for the departing ones that were left out: a draining one may be.
    pub(super) async fn read(
        &self,
        id: &BalancerId,
        departing: &[InstanceId],
        urgency: Urgency,
    ) -> Result<Vec<Sighting>, AwsError> {
        let mut sightings = self.health(id, &[], urgency).await?;
        let unseen =
            |instance: &&InstanceId| !sightings.iter().any(|it| it.instance.as_ref() == Some(instance));
        let missing: Vec<InstanceId> = departing.iter().filter(unseen).cloned().collect();
        let mut batches: Vec<&[InstanceId]> = missing.chunks(200).collect();
        while let Some(batch) = batches.pop() {
            match self.health(id, batch, urgency).await {
                Ok(found) => sightings.extend(found),
                // One instance that it does not know fails the whole call.
                Err(error) if error.fault == Fault::Invalid => {
                    batches.extend(batch.chunks(1).filter(|_| batch.len() > 1))
                }
                Err(error) => return Err(error),
            }
        }
        Ok(sightings)
    }

    async fn health(
        &self,
        id: &BalancerId,
        of: &[InstanceId],
        urgency: Urgency,
    ) -> Result<Vec<Sighting>, AwsError> {
        let instances = (!of.is_empty()).then(|| of.iter().map(instance).collect());
        let call =
            self.client.describe_instance_health().load_balancer_name(id.as_str()).set_instances(instances);
        let request = self.request(
            "elasticloadbalancing:DescribeInstanceHealth",
            format!("read {id}"),
            Call::Read,
            urgency,
        );
        Ok(request
            .send(|| call.clone().send())
            .await?
            .instance_states()
            .iter()
            .filter_map(sighting)
            .collect())
    }

    pub(super) async fn delay(&self, id: &BalancerId, urgency: Urgency) -> Result<u32, AwsError> {
        let attributes = self.attributes(id, format!("read the delay of {id}"), urgency).await?;
        let draining = attributes.and_then(|it| it.connection_draining);
        Ok(count(draining.filter(|it| it.enabled()).and_then(|it| it.timeout())))
    }

    pub(super) async fn crosses_zones(&self, id: &BalancerId, attempt: String) -> Result<bool, AwsError> {
        let attributes = self.attributes(id, attempt, Urgency::Ordinary).await?;
        Ok(attributes.and_then(|it| it.cross_zone_load_balancing).is_some_and(|it| it.enabled()))
    }

    async fn attributes(
        &self,
        id: &BalancerId,
        attempt: String,
        urgency: Urgency,
    ) -> Result<Option<LoadBalancerAttributes>, AwsError> {
        let request =
            self.request("elasticloadbalancing:DescribeLoadBalancerAttributes", attempt, Call::Read, urgency);
        let call = self.client.describe_load_balancer_attributes().load_balancer_name(id.as_str());
        Ok(request.send(|| call.clone().send()).await?.load_balancer_attributes)
    }

    pub(super) async fn deregister(
        &self,
        id: &BalancerId,
        instances: impl Iterator<Item = &InstanceId>,
        attempt: String,
        urgency: Urgency,
    ) -> Result<(), AwsError> {
        let call = self.client.deregister_instances_from_load_balancer().load_balancer_name(id.as_str());
        let call = call.set_instances(Some(instances.map(instance).collect()));
        let action = "elasticloadbalancing:DeregisterInstancesFromLoadBalancer";
        self.request(action, attempt, Call::Write, urgency)
            .at_most_once()
            .send(|| call.clone().send())
            .await
            .map(drop)
    }

    pub(super) async fn register(
        &self,
        id: &BalancerId,
        which: &InstanceId,
        attempt: String,
    ) -> Result<(), AwsError> {
        let call = self
            .client
            .register_instances_with_load_balancer()
            .load_balancer_name(id.as_str())
            .instances(instance(which));
        let action = "elasticloadbalancing:RegisterInstancesWithLoadBalancer";
        self.request(action, attempt, Call::Write, Urgency::Ordinary)
            .send(|| call.clone().send())
            .await
            .map(drop)
    }
}

fn instance(id: &InstanceId) -> Instance {
    Instance::builder().instance_id(id.as_str()).build()
}

fn sighting(state: &InstanceState) -> Option<Sighting> {
    let says = |words| state.description().is_some_and(|description| description.contains(words));
    let health = match state.state() {
        _ if says("deregistration currently in progress") => Health::Draining,
        Some("InService") => Health::Healthy,
        Some("OutOfService") if says("not currently registered") => return None,
        _ => Health::Registered,
    };
    let instance = Some(state.instance_id()?.parse().ok()?);
    Some(Sighting {
        instance,
        target: Target::default(),
        health,
        starting: says("registration is still in progress"),
        shifted: false,
    })
}
