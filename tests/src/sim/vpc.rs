//! The VPC's security groups and route tables, which only the command reads.

use std::collections::BTreeMap;

use super::{
    Request, VPC, World,
    ec2::{Filters, tags},
    wire::{Answer, each, text},
};

#[derive(Debug, Clone, Default)]
pub struct SecurityGroup {
    pub id: String,
    pub name: String,
    pub description: String,
    pub tags: BTreeMap<String, String>,
}

#[derive(Debug, Clone)]
pub struct RouteTable {
    /// With none, it is the VPC's main table.
    pub subnets: Vec<String>,
    /// Where 0.0.0.0/0 leads: `igw-…`, `nat-…` or `tgw-…`.
    pub default_route: Option<&'static str>,
}

impl World {
    pub fn add_security_group(&mut self, name: &str) -> &mut SecurityGroup {
        let group = SecurityGroup { id: self.next_id("sg"), name: name.into(), ..SecurityGroup::default() };
        self.security_groups.entry(group.id.clone()).or_insert(group)
    }

    pub fn add_route_table(&mut self, subnets: &[&str], default_route: Option<&'static str>) {
        let subnets = subnets.iter().map(ToString::to_string).collect();
        let id = self.next_id("rtb");
        self.route_tables.insert(id, RouteTable { subnets, default_route });
    }

    pub(super) fn describe_security_groups(&self, request: &Request) -> Answer {
        let ours = Filters::of(request, &["vpc-id"])?.admit(|_| Some(VPC.into()));
        let (groups, token) = self.page(&self.security_groups, request, |_| ours)?;
        let items = groups.into_iter().map(|group| {
            text("groupId", &group.id)
                + &text("groupName", &group.name)
                + &text("groupDescription", &group.description)
                + &tags(&group.tags)
        });
        Ok(each("securityGroupInfo", "item", items) + &token)
    }

    pub(super) fn describe_route_tables(&self, request: &Request) -> Answer {
        request.page_size("MaxResults", 5..=100)?;
        let ours = Filters::of(request, &["vpc-id"])?.admit(|_| Some(VPC.into()));
        let (tables, token) = self.page(&self.route_tables, request, |_| ours)?;
        Ok(each("routeTableSet", "item", tables.into_iter().map(route_table)) + &token)
    }
}

fn route_table(table: &RouteTable) -> String {
    let mut associations =
        Vec::from_iter(table.subnets.iter().map(|subnet| text("subnetId", subnet) + &text("main", false)));
    if associations.is_empty() {
        associations.push(text("main", true));
    }
    let route = |destination: &str, target: &str| {
        let element = match target.split('-').next() {
            Some("nat") => "natGatewayId",
            Some("tgw") => "transitGatewayId",
            _ => "gatewayId",
        };
        text("destinationCidrBlock", destination) + &text(element, target) + &text("state", "active")
    };
    let mut routes = vec![route("10.0.0.0/16", "local")];
    routes.extend(table.default_route.map(|target| route("0.0.0.0/0", target)));
    each("associationSet", "item", associations) + &each("routeSet", "item", routes)
}
