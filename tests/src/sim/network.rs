//! Instances, ENIs and subnets: their state, and how a test sets them up.

use std::{collections::BTreeMap, net::Ipv4Addr};

use ipnet::Ipv4Net;
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::{ACCOUNT, VPC, World, ZONES};

const SHUTDOWN: SignedDuration = SignedDuration::from_secs(4);

#[derive(Debug, Clone, Default)]
pub struct Instance {
    pub id: String,
    pub state: &'static str,
    pub vpc: String,
    pub address: String,
    pub ipv6_address: Option<String>,
    pub zone: &'static str,
    pub tags: BTreeMap<String, String>,
    /// Its Auto Scaling group and lifecycle state.
    pub group: Option<(String, &'static str)>,
    /// A new instance may not show yet.
    pub shown_from: Timestamp,
    /// The state that reads still show, and until when.
    pub stale: Option<(&'static str, Timestamp)>,
    /// Shown only with `IncludeManagedResources`.
    pub managed: bool,
}

impl Instance {
    pub fn dns_name(&self) -> String {
        format!("ip-{}.ec2.internal", self.address.replace('.', "-"))
    }
}

#[derive(Debug, Clone, Default)]
pub struct Eni {
    pub id: String,
    pub vpc: String,
    pub subnet: String,
    pub account: String,
    pub description: String,
    pub kind: &'static str,
    /// An instance and a device index.
    pub attached: Option<(String, u32)>,
    /// A live branch ENI is in use with no attachment.
    pub in_use: bool,
    pub delete_on_termination: bool,
    pub addresses: Vec<Ipv4Addr>,
    pub prefixes: Vec<Ipv4Net>,
    /// On its last address.
    pub elastic_ip: bool,
    pub requester_managed: bool,
    pub operator_managed: bool,
    pub tags: BTreeMap<String, String>,
    /// `Timestamp::MAX` for another participant's ENI in a shared subnet.
    pub shown_from: Timestamp,
}

impl Eni {
    pub fn tag(&mut self, key: &str, value: &str) -> &mut Self {
        self.tags.insert(key.into(), value.into());
        self
    }

    pub fn is_available(&self) -> bool {
        self.attached.is_none() && !self.in_use
    }
}

#[derive(Debug, Clone)]
pub struct Subnet {
    pub id: String,
    pub cidr: Ipv4Net,
    pub zone: String,
    /// Each with its type: `prefix` or `explicit`.
    pub reservations: Vec<(Ipv4Net, &'static str)>,
    pub tags: BTreeMap<String, String>,
    next: u32,
}

impl World {
    /// ENIs are made in the first subnet until they are moved.
    pub fn add_subnet(&mut self, cidr: &str, zone: &str) -> String {
        let id = format!("subnet-0a{:015x}", self.subnets.len() + 1);
        let subnet = Subnet {
            id: id.clone(),
            cidr: cidr.parse().expect("a CIDR"),
            zone: zone.into(),
            reservations: Vec::new(),
            tags: BTreeMap::new(),
            next: 4,
        };
        self.subnets.insert(id.clone(), subnet);
        id
    }

    pub fn next_address(&mut self) -> Ipv4Addr {
        let subnet = self.subnets.values_mut().next().expect("a subnet");
        subnet.next += 1;
        (u32::from(subnet.cidr.network()) + subnet.next - 1).into()
    }

    /// An unattached ENI with one address.
    pub fn add_eni(&mut self, description: &str) -> &mut Eni {
        let eni = Eni {
            id: self.next_id("eni"),
            vpc: VPC.into(),
            subnet: self.subnets.keys().next().expect("a subnet").clone(),
            account: ACCOUNT.into(),
            description: description.into(),
            kind: "interface",
            addresses: vec![self.next_address()],
            ..Eni::default()
        };
        self.enis.entry(eni.id.clone()).or_insert(eni)
    }

    /// An unattached ENI with these addresses, in the subnet that holds them.
    pub fn add_eni_at(&mut self, description: &str, addresses: &[&str]) -> &mut Eni {
        let addresses: Vec<Ipv4Addr> = addresses.iter().map(|it| it.parse().expect("an address")).collect();
        let subnet =
            self.subnets.values().find(|it| it.cidr.contains(&addresses[0])).expect("its subnet").id.clone();
        let eni = self.add_eni(description);
        (eni.subnet, eni.addresses) = (subnet, addresses);
        eni
    }

    pub fn eni(&mut self, id: &str) -> &mut Eni {
        self.enis.get_mut(id).expect("the ENI exists")
    }

    pub fn primary_eni(&mut self, instance: &str) -> &mut Eni {
        self.enis.values_mut().find(|eni| eni.attached == Some((instance.into(), 0))).expect("a primary ENI")
    }

    pub fn instance(&mut self, id: &str) -> &mut Instance {
        self.instances.get_mut(id).expect("the instance exists")
    }

    /// A running instance of the group `workers`, with its primary ENI.
    pub fn launch(&mut self) -> String {
        self.launch_in(ZONES[0])
    }

    /// Its addresses are from the first subnet all the same.
    pub fn launch_in(&mut self, zone: &'static str) -> String {
        let id = format!("i-{:017x}", self.instances.len() + 1);
        let eni = self.add_eni("");
        (eni.attached, eni.delete_on_termination) = (Some((id.clone(), 0)), true);
        let instance = Instance {
            id: id.clone(),
            state: "running",
            address: eni.addresses[0].to_string(),
            zone,
            vpc: VPC.into(),
            tags: [("aws:autoscaling:groupName".into(), "workers".into())].into(),
            group: Some(("workers".into(), "InService")),
            ..Instance::default()
        };
        self.zones.extend([(id.clone(), zone), (instance.address.clone(), zone)]);
        self.instances.insert(id.clone(), instance);
        id
    }

    /// Gives the instance a pod's address: a new one, or this one, which any other instance then loses.
    pub fn assign_address(&mut self, instance: &str, address: Option<String>) -> String {
        let reused = address.is_some();
        let address = address.unwrap_or_else(|| self.next_address().to_string());
        if let Ok(v4) = address.parse::<Ipv4Addr>() {
            self.enis.values_mut().filter(|_| reused).for_each(|eni| eni.addresses.retain(|it| *it != v4));
            self.primary_eni(instance).addresses.push(v4);
        }
        self.zones.insert(address.clone(), self.instances[instance].zone);
        address
    }

    /// Of an instance or an address.
    pub fn zone_of(&self, id: &str) -> &'static str {
        self.zones.get(id).unwrap_or(&ZONES[0])
    }

    /// The id of an instance that EC2 has long forgotten.
    pub fn forgotten_instance(&mut self) -> String {
        self.next_id("i")
    }

    /// As `TerminateInstances` or a spot reclaim does it: no hook is asked.
    pub fn terminate(&mut self, id: &str) {
        self.set_state(id, "shutting-down");
        self.dying.push((self.now + SHUTDOWN, id.into()));
    }

    pub fn set_state(&mut self, id: &str, state: &'static str) {
        self.note_change();
        let shown_from = self.now + self.read_lag;
        let instance = self.instance(id);
        instance.stale = Some((std::mem::replace(&mut instance.state, state), shown_from));
        self.emit(
            "aws.ec2",
            "EC2 Instance State-change Notification",
            json!({"instance-id": id, "state": state}),
        );
        if state == "terminated" {
            self.instance(id).group = None;
            self.waits.retain(|wait| wait.instance != id);
            self.balancers.values_mut().for_each(|balancer| balancer.drop_instance(id));
            self.enis.retain(|_, eni| {
                let detached = eni.attached.take_if(|(instance, _)| instance == id).is_some();
                !(detached && eni.delete_on_termination)
            });
        }
    }

    pub fn warn_of_spot_interruption(&mut self, id: &str) -> serde_json::Value {
        let detail = json!({"instance-id": id, "instance-action": "terminate"});
        self.emit("aws.ec2", "EC2 Spot Instance Interruption Warning", detail)
    }

    pub fn warn_of_capacity_reclaim(&mut self, id: &str) -> serde_json::Value {
        let detail = json!({"instance-id": id, "instance-action": "terminate"});
        self.emit("aws.ec2", "EC2 Capacity Reservation Instance Interruption Warning", detail)
    }

    pub(super) fn finish_shutdowns(&mut self) {
        let now = self.now;
        for (_, id) in self.dying.extract_if(.., |(at, _)| *at <= now).collect::<Vec<_>>() {
            self.set_state(&id, "terminated");
        }
    }

    /// EC2's `AvailableIpAddressCount`, which a reservation lowers even while it is empty.
    pub fn free_addresses(&self, subnet: &Subnet) -> usize {
        let all = |network: &Ipv4Net| u32::from(network.network())..=u32::from(network.broadcast());
        let mut used: std::collections::HashSet<u32> =
            all(&subnet.cidr).take(4).chain([subnet.cidr.broadcast().into()]).collect();
        for eni in self.enis.values().filter(|eni| eni.subnet == subnet.id) {
            used.extend(
                eni.addresses
                    .iter()
                    .map(|address| u32::from(*address))
                    .chain(eni.prefixes.iter().flat_map(all)),
            );
        }
        used.extend(subnet.reservations.iter().flat_map(|(network, _)| all(network)));
        all(&subnet.cidr).count() - used.len()
    }
}
