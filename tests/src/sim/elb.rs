//! Target groups and Classic ELBs.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use super::{
    ACCOUNT, CLUSTER, REGION, Request, VPC, World,
    wire::{Answer, Refusal, each, maybe, node, page, refuse, text},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Alb,
    Nlb,
    Classic,
}

#[derive(Debug, Clone)]
pub struct Balancer {
    pub name: String,
    pub kind: Kind,
    pub vpc: &'static str,
    pub by_ip: bool,
    /// 0 is a Classic ELB with connection draining off.
    pub delay: i64,
    /// A Classic ELB's instances have no port of their own: its listener names one.
    pub instance_port: u16,
    pub classic_protocol: &'static str,
    pub tags: BTreeMap<String, String>,
    /// A paged listing can skip a group while others come and go. It is still found by its ARN.
    pub listed: bool,
    /// How long a target is `initial` once it is [enrolled](Self::enroll).
    pub warm_up: i64,
    /// How long an ALB goes on sending new requests to a draining target.
    pub alb_lag: i64,
    /// The target group's own attribute. `None` leaves it to the load balancer's.
    pub cross_zone: Option<bool>,
    pub balancer_cross_zone: bool,
    /// Whether its `ip` targets are described with their zones. An instance never is.
    pub tells_zones: bool,
    pub selects: Selects,
    /// A load balancer uses the target group.
    pub attached: bool,
    /// By id and port. Those that have left stay here, as history.
    pub targets: BTreeMap<(String, u16), Target>,
}

/// What a controller that manages it keeps registered.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Selects {
    /// The Nodes that have ever been in it, as a node selector would have it.
    ItsNodes,
    EveryNode(u16),
    /// Those with this label `app`, by address.
    Pods(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Target {
    /// What its health checks say, once it is no longer `initial`.
    pub healthy: bool,
    pub initial_until: Timestamp,
    pub deregistered: Option<Timestamp>,
    /// How many calls to the API have deregistered it.
    pub removals: u8,
    /// A zonal shift has moved traffic away from it.
    pub shifted: bool,
}

impl Target {
    /// Whether it is described as `healthy`.
    pub fn is_healthy(&self, now: Timestamp) -> bool {
        self.state(now) == "healthy"
    }

    pub fn state(&self, now: Timestamp) -> &'static str {
        match self.deregistered {
            Some(_) => "draining",
            None if now < self.initial_until => "initial",
            None if self.healthy => "healthy",
            None => "unhealthy",
        }
    }
}

const CROSS_ZONE: &str = "load_balancing.cross_zone.enabled";
/// Stands for the port in the key of a Classic ELB's instance.
const CLASSIC_PORT: u16 = 80;
const MOST_TAGGED: usize = 20;

impl Balancer {
    /// As if long ago.
    pub fn register(&mut self, id: &str, port: u16) -> &mut Self {
        let port = if self.kind == Kind::Classic { CLASSIC_PORT } else { port };
        let target = self.targets.entry((id.into(), port)).or_insert(Target {
            healthy: true,
            initial_until: Timestamp::UNIX_EPOCH,
            deregistered: None,
            removals: 0,
            shifted: false,
        });
        target.deregistered = None;
        self.by_ip |= !id.starts_with("i-");
        self
    }

    /// Registers it now, so that it is `initial` for a while. One that is registered stays as it is.
    pub fn enroll(&mut self, id: &str, port: u16, now: Timestamp) {
        let key = (id.to_owned(), if self.kind == Kind::Classic { CLASSIC_PORT } else { port });
        if self.targets.get(&key).is_none_or(|it| it.deregistered.is_some()) {
            let until = now + SignedDuration::from_secs(self.warm_up);
            self.register(id, port).targets.entry(key).and_modify(|it| it.initial_until = until);
        }
    }

    pub fn crosses_zones(&self) -> bool {
        self.cross_zone.unwrap_or(self.balancer_cross_zone)
    }

    pub fn with(&mut self, ids: &[&str]) -> &mut Self {
        ids.iter().fold(self, |balancer, id| balancer.register(id, 80))
    }

    /// Tags it as the cluster's controllers do.
    pub fn tagged(&mut self) -> &mut Self {
        let (key, value) = self.cluster_tag();
        self.tags.insert(key, value.into());
        self
    }

    pub fn is_tagged(&self) -> bool {
        let (key, value) = self.cluster_tag();
        self.tags.get(&key).is_some_and(|it| it == value)
    }

    fn cluster_tag(&self) -> (String, &'static str) {
        match self.kind {
            Kind::Classic => (format!("kubernetes.io/cluster/{CLUSTER}"), "owned"),
            _ => ("elbv2.k8s.aws/cluster".into(), CLUSTER),
        }
    }

    /// The instance's or address's target with the lowest port.
    pub fn target(&self, id: &str) -> Option<&Target> {
        let mut targets = self.targets.range((id.to_owned(), 0)..=(id.to_owned(), u16::MAX));
        targets.next().map(|(_, target)| target)
    }

    pub fn of(&mut self, id: &str) -> impl Iterator<Item = &mut Target> {
        self.targets.range_mut((id.to_owned(), 0)..=(id.to_owned(), u16::MAX)).map(|(_, target)| target)
    }

    /// As another client would.
    pub fn deregister(&mut self, id: &str, now: Timestamp) {
        self.of(id).for_each(|target| _ = target.deregistered.get_or_insert(now));
    }

    /// As a zonal shift does to each target in its zone.
    pub fn shift_away_from(&mut self, id: &str) -> &mut Self {
        self.of(id).for_each(|target| target.shifted = true);
        self
    }

    pub fn removals(&mut self, id: &str) -> u8 {
        self.of(id).map(|target| target.removals).sum()
    }

    pub(super) fn drop_instance(&mut self, id: &str) {
        self.of(id).for_each(|target| _ = target.deregistered.get_or_insert(Timestamp::UNIX_EPOCH));
    }

    /// Whether the target is registered or draining.
    pub fn holds(&self, target: &Target, now: Timestamp) -> bool {
        target.deregistered.is_none_or(|since| now < since + SignedDuration::from_secs(self.delay))
    }

    /// How long it goes on sending new connections to a target that was deregistered.
    pub fn lag(&self, nlb_lag: SignedDuration) -> SignedDuration {
        match self.kind {
            Kind::Nlb => nlb_lag,
            Kind::Alb => SignedDuration::from_secs(self.alb_lag.min(self.delay)),
            Kind::Classic => SignedDuration::ZERO,
        }
    }

    /// Whether the target may get a new connection.
    pub fn sends_to(&self, target: &Target, nlb_lag: SignedDuration, now: Timestamp) -> bool {
        let is_chosen = target.deregistered.is_none_or(|since| now < since + self.lag(nlb_lag));
        self.attached && !target.shifted && is_chosen
    }

    /// Whether it could send traffic to the instance or address, or has some in flight. `None` is any port.
    pub fn serves(&self, id: &str, port: Option<u16>, nlb_lag: SignedDuration, now: Timestamp) -> bool {
        let reached = |keyed: u16| if self.kind == Kind::Classic { self.instance_port } else { keyed };
        self.targets.range((id.to_owned(), 0)..=(id.to_owned(), u16::MAX)).any(|((_, keyed), it)| {
            port.is_none_or(|port| port == reached(*keyed))
                && self.attached
                && (self.holds(it, now) || self.sends_to(it, nlb_lag, now))
        })
    }

    pub fn arn(&self) -> String {
        // FNV-1a. Fixtures hold ARNs, and the standard library's hash may change.
        let mix = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        format!(
            "arn:aws:elasticloadbalancing:{REGION}:{ACCOUNT}:targetgroup/{}/{:016x}",
            self.name,
            self.name.bytes().fold(0xcbf2_9ce4_8422_2325, mix)
        )
    }

    /// Each target group has a load balancer of its own, with the same name.
    pub fn balancer_arn(&self) -> String {
        let kind = if self.kind == Kind::Nlb { "net" } else { "app" };
        self.arn().replace(":targetgroup/", &format!(":loadbalancer/{kind}/"))
    }

    /// A repeat restarts the delay, and a target that is not there is no error.
    fn remove(&mut self, id: &str, port: u16, now: Timestamp) {
        let key = (id.to_owned(), port);
        if let Some(target) = self.targets.get(&key).filter(|target| self.holds(target, now)) {
            self.targets
                .insert(key, Target { deregistered: Some(now), removals: target.removals + 1, ..*target });
        }
    }
}

impl World {
    pub fn add_balancer(&mut self, name: &str, kind: Kind, delay: i64) -> &mut Balancer {
        let balancer = Balancer {
            name: name.into(),
            kind,
            vpc: VPC,
            by_ip: false,
            delay,
            instance_port: 80,
            classic_protocol: "TCP",
            tags: BTreeMap::new(),
            listed: true,
            warm_up: 0,
            alb_lag: 0,
            cross_zone: None,
            balancer_cross_zone: kind == Kind::Alb,
            tells_zones: true,
            selects: Selects::ItsNodes,
            attached: true,
            targets: BTreeMap::new(),
        };
        self.balancers.entry(name.into()).insert_entry(balancer).into_mut()
    }

    /// To change it.
    pub fn balancer(&mut self, name: &str) -> &mut Balancer {
        self.note_change();
        self.balancers.get_mut(name).expect("the balancer exists")
    }

    /// The balancers that could still send the instance traffic, or have some in flight to it.
    pub fn still_serving(&self, instance: &str) -> Vec<String> {
        let ids = [instance, &self.instances[instance].address];
        let serves = |it: &&Balancer| it.serves(ids[usize::from(it.by_ip)], None, self.nlb_lag, self.now);
        self.balancers.values().filter(serves).map(|balancer| balancer.name.clone()).collect()
    }

    fn listing(
        &self,
        request: &Request,
        list: &str,
        classic: bool,
        item: impl Fn(&Balancer) -> String,
    ) -> Answer {
        let named =
            self.named(request, if classic { "LoadBalancerNames" } else { "TargetGroupArns" }, classic)?;
        if !named.is_empty() {
            return Ok(each(list, "member", named.into_iter().map(item)));
        }
        let size = request.page_size("PageSize", 1..=400)?.unwrap_or(400);
        let (found, marker) = page(&self.balancers, request.get("Marker"), size, |it| {
            it.listed && (it.kind == Kind::Classic) == classic
        });
        Ok(each(list, "member", found.into_iter().map(item)) + &maybe("NextMarker", marker))
    }

    /// Those that a list parameter names. One that does not exist fails the whole call.
    fn named(&self, request: &Request, parameter: &str, classic: bool) -> Result<Vec<&Balancer>, Refusal> {
        let find = |id: &str| {
            let found = self.balancers.get(id.split('/').nth(1).unwrap_or(id));
            let found =
                found.filter(|it| (it.kind == Kind::Classic) == classic && (classic || it.arn() == id));
            found.map_or_else(
                || refuse(if classic { "LoadBalancerNotFound" } else { "TargetGroupNotFound" }, id),
                Ok,
            )
        };
        request.list(&format!("{parameter}.member"), "").into_iter().map(find).collect()
    }

    fn describe_tags(&self, request: &Request, classic: bool) -> Answer {
        let parameter = if classic { "LoadBalancerNames" } else { "ResourceArns" };
        if !(1..=MOST_TAGGED).contains(&request.list(&format!("{parameter}.member"), "").len()) {
            return refuse("ValidationError", format!("1 to {MOST_TAGGED} resources"));
        }
        let item = |it: &Balancer| {
            let id = if classic { text("LoadBalancerName", &it.name) } else { text("ResourceArn", it.arn()) };
            id + &each(
                "Tags",
                "member",
                it.tags.iter().map(|(key, value)| text("Key", key) + &text("Value", value)),
            )
        };
        Ok(each("TagDescriptions", "member", self.named(request, parameter, classic)?.into_iter().map(item)))
    }

    /// An instance that does not exist, or is terminated, fails the whole call.
    fn check_instances(&self, ids: &[&str], code: &'static str) -> Result<(), Refusal> {
        let invalid = |id: &&&str| {
            id.starts_with("i-") && self.instances.get(**id).is_none_or(|it| it.state == "terminated")
        };
        ids.iter().find(invalid).map_or(Ok(()), |id| refuse(code, id))
    }

    pub(super) fn elb(&mut self, request: &Request) -> Answer {
        if request.operation == "DescribeTags" {
            return self.describe_tags(request, false);
        }
        if request.operation == "DescribeLoadBalancers" {
            return self.listing(request, "LoadBalancers", false, |it| {
                text("LoadBalancerArn", it.balancer_arn())
                    + &text("LoadBalancerName", &it.name)
                    + &text("VpcId", it.vpc)
                    + &text("Type", if it.kind == Kind::Alb { "application" } else { "network" })
            });
        }
        if request.operation == "DescribeTargetGroups" {
            return self.listing(request, "TargetGroups", false, |it| {
                text("TargetGroupArn", it.arn())
                    + &text("TargetGroupName", &it.name)
                    + &text("VpcId", it.vpc)
                    + &text("Protocol", if it.kind == Kind::Alb { "HTTP" } else { "TCP" })
                    + &text("TargetType", if it.by_ip { "ip" } else { "instance" })
                    + &each("LoadBalancerArns", "member", it.attached.then(|| it.balancer_arn()))
            });
        }
        if request.operation == "DescribeLoadBalancerAttributes" {
            let arn = request.need("LoadBalancerArn")?;
            let found = arn.split('/').nth(2).and_then(|name| self.balancers.get(name));
            return match found.filter(|it| it.kind != Kind::Classic && it.balancer_arn() == arn) {
                Some(it) => Ok(attributes([(CROSS_ZONE, it.balancer_cross_zone.to_string())])),
                None => refuse("LoadBalancerNotFound", arn),
            };
        }
        let (now, arn) = (self.now, request.need("TargetGroupArn")?);
        let name = arn.split('/').nth(1).unwrap_or_default();
        let Some(group) = self.balancers.get(name).filter(|it| it.arn() == arn) else {
            return refuse("TargetGroupNotFound", name);
        };
        match request.operation.as_str() {
            "DescribeTargetGroupAttributes" => Ok(attributes([
                ("deregistration_delay.timeout_seconds", group.delay.to_string()),
                (
                    CROSS_ZONE,
                    group.cross_zone.map_or("use_load_balancer_configuration".into(), |it| it.to_string()),
                ),
            ])),
            "DescribeTargetHealth" => {
                let items = group.targets.iter().filter(|(_, it)| group.holds(it, now)).map(|((id, port), it)| {
                    let zone = maybe("AvailabilityZone", (group.by_ip && group.tells_zones).then(|| self.zone_of(id)));
                    let health = match it.state(now) {
                        state if group.attached || state == "draining" => text("State", state),
                        _ => text("State", "unused") + &text("Reason", "Target.NotInUse"),
                    };
                    let shift = if it.shifted { node("AdministrativeOverride", text("State", "zonal_shift_active")) } else { String::new() };
                    format!("<Target><Id>{id}</Id><Port>{port}</Port>{zone}</Target><TargetHealth>{health}</TargetHealth>{shift}")
                });
                Ok(each("TargetHealthDescriptions", "member", items))
            }
            "DeregisterTargets" | "RegisterTargets" => {
                let ids = request.list("Targets.member", ".Id");
                if !(1..=200).contains(&ids.len()) {
                    return refuse("ValidationError", "1 to 200 targets");
                }
                self.check_instances(&ids, "InvalidTarget")?;
                let group = self.balancer(name);
                for (index, id) in ids.into_iter().enumerate() {
                    let field = |name: &str| request.get(&format!("Targets.member.{}.{name}", index + 1));
                    let port = field("Port").and_then(|port| port.parse().ok()).unwrap_or(80);
                    if request.operation == "RegisterTargets" {
                        group.enroll(id, port, now);
                    } else if field("AvailabilityZone").is_some() == (group.by_ip && group.tells_zones) {
                        group.remove(id, port, now);
                    }
                }
                Ok(String::new())
            }
            _ => request.unknown(),
        }
    }

    pub(super) fn classic(&mut self, request: &Request) -> Answer {
        if request.operation == "DescribeTags" {
            return self.describe_tags(request, true);
        }
        if request.operation == "DescribeLoadBalancers" {
            return self.listing(request, "LoadBalancerDescriptions", true, |it| {
                let listener = text("Protocol", it.classic_protocol)
                    + &text("LoadBalancerPort", 80)
                    + &text("InstancePort", it.instance_port);
                text("LoadBalancerName", &it.name)
                    + &text("VPCId", it.vpc)
                    + &each("ListenerDescriptions", "member", [node("Listener", listener)])
            });
        }
        let (now, name, ids) =
            (self.now, request.need("LoadBalancerName")?, request.list("Instances.member", ".InstanceId"));
        let Some(elb) = self.balancers.get(name).filter(|it| it.kind == Kind::Classic) else {
            return refuse("LoadBalancerNotFound", name);
        };
        self.check_instances(&ids, "InvalidInstance")?;
        match request.operation.as_str() {
            "DescribeLoadBalancerAttributes" => {
                let timeout = if elb.delay > 0 { elb.delay } else { 300 };
                Ok(node(
                    "LoadBalancerAttributes",
                    node("ConnectionDraining", text("Enabled", elb.delay > 0) + &text("Timeout", timeout))
                        + &node("CrossZoneLoadBalancing", text("Enabled", elb.balancer_cross_zone)),
                ))
            }
            "DescribeInstanceHealth" => {
                // A draining instance shows only when it is asked for by id.
                let registered = elb
                    .targets
                    .iter()
                    .filter(|(_, it)| it.deregistered.is_none())
                    .map(|((id, _), _)| id.as_str());
                let asked = if ids.is_empty() { registered.collect() } else { ids };
                let items = asked.into_iter().map(|id| {
                    let (state, description) = match elb.targets.get(&(id.to_owned(), CLASSIC_PORT)).filter(|it| elb.holds(it, now)) {
                        None => ("OutOfService", "Instance is not currently registered with the LoadBalancer."),
                        Some(Target { deregistered: Some(_), .. }) => ("InService", "Instance deregistration currently in progress."),
                        Some(it) if now < it.initial_until => ("OutOfService", "Instance registration is still in progress."),
                        Some(Target { healthy: true, .. }) => ("InService", "N/A"),
                        Some(_) => ("OutOfService", "Instance has failed at least the UnhealthyThreshold number of health checks consecutively."),
                    };
                    text("InstanceId", id) + &text("State", state) + &text("Description", description)
                });
                Ok(each("InstanceStates", "member", items))
            }
            "DeregisterInstancesFromLoadBalancer" => {
                ids.into_iter().for_each(|id| self.balancer(name).remove(id, CLASSIC_PORT, now));
                Ok(String::new())
            }
            "RegisterInstancesWithLoadBalancer" => {
                ids.into_iter().for_each(|id| self.balancer(name).enroll(id, CLASSIC_PORT, now));
                Ok(String::new())
            }
            _ => request.unknown(),
        }
    }
}

fn attributes<const N: usize>(all: [(&str, String); N]) -> String {
    each("Attributes", "member", all.map(|(key, value)| text("Key", key) + &text("Value", value)))
}
