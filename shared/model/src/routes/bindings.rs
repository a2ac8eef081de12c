//! TargetGroupBindings, by which a cluster puts its pods in target groups that we would not otherwise read.

use std::collections::BTreeSet;

use super::{Service, Services};
use crate::{
    drain::{Balancer, BalancerId},
    ec2::Tags,
};

/// Whether a target group's tags say that the cluster manages it, with a binding or without. These are the load
/// balancer controller's, EKS Auto Mode's and the in-tree provider's.
pub fn is_tagged_for(cluster: &str, tags: &Tags) -> bool {
    let names_it = |key: &str| tags.get(key).is_some_and(|value| value == cluster);
    names_it("elbv2.k8s.aws/cluster")
        || names_it("eks:eks-cluster-name")
        || tags.contains_key(&format!("kubernetes.io/cluster/{cluster}"))
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Binding {
    /// Its ARN, or else its name.
    pub target_group: String,
    pub namespace: String,
    pub service: String,
    /// The controller assumes a role to reach it, so it may be in another account.
    pub by_another_role: bool,
}

/// One listing of them.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Bindings {
    target_groups: BTreeSet<String>,
    /// By namespace and name.
    services: BTreeSet<(String, String)>,
    by_another_role: Vec<Binding>,
}

impl Bindings {
    pub fn add(&mut self, binding: Binding) {
        self.target_groups.insert(binding.target_group.clone());
        self.services.insert((binding.namespace.clone(), binding.service.clone()));
        if binding.by_another_role {
            self.by_another_role.push(binding);
        }
    }

    /// Whether a request from outside can reach the Service's pods, in any way.
    pub fn has_a_route(&self, service: &Service) -> bool {
        let is_exposed =
            service.is_load_balancer || !service.node_ports.is_empty() || !service.named_by.is_empty();
        is_exposed || self.services.contains(&(service.namespace.clone(), service.name.clone()))
    }

    pub fn name(&self, id: &BalancerId) -> bool {
        self.target_groups.contains(id.as_str()) || self.target_groups.contains(id.name())
    }

    /// Whether its targets can be routes to our nodes. In another VPC, an address may be anybody's.
    pub fn can_reach_us(&self, balancer: &Balancer) -> bool {
        balancer.attached && (!balancer.in_other_vpc || self.name(&balancer.id))
    }

    /// The target groups of other accounts, each with the Service whose pods it has. We cannot read them, so nothing
    /// can be proved of those pods. `listed` are all of this account's.
    pub fn unreadable<'a>(
        &'a self,
        listed: &[&BalancerId],
        services: &'a Services,
    ) -> Vec<(BalancerId, &'a Service)> {
        let mut unreadable = Vec::new();
        for binding in &self.by_another_role {
            if !listed.iter().any(|id| id.as_str() == binding.target_group)
                && let Some(service) = services.named(&binding.namespace, &binding.service)
            {
                unreadable.push((binding.target_group.clone().into(), service));
            }
        }
        unreadable
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::drain::TargetType;

    fn id(name: &str) -> BalancerId {
        format!("arn:targetgroup/{name}/1").into()
    }

    fn bindings(of: &[(&str, bool)]) -> Bindings {
        let mut bindings = Bindings::default();
        for &(target_group, by_another_role) in of {
            let (namespace, service) = ("shop".into(), "web".into());
            bindings.add(Binding { target_group: target_group.into(), namespace, service, by_another_role });
        }
        bindings
    }

    #[test]
    fn a_target_group_reaches_us_if_a_load_balancer_uses_it_and_it_is_in_our_vpc_or_bound() {
        let bindings = bindings(&[(id("by-arn").as_str(), false), ("by-name", false)]);
        for (name, attached, in_other_vpc, reaches) in [
            ("any", true, false, true),
            ("any", true, true, false),
            ("by-arn", true, true, true),
            ("by-name", true, true, true),
            ("by-arn", false, false, false),
        ] {
            let (id, targets) = (id(name), TargetType::Ip);
            let balancer =
                Balancer { id, targets, settles: false, ports: Vec::new(), attached, in_other_vpc };
            assert_eq!(bindings.can_reach_us(&balancer), reaches, "{balancer:?}");
        }
    }

    #[test]
    fn only_a_target_group_of_another_account_is_unreadable() {
        let [ours, deleted, theirs] = ["ours", "deleted", "theirs"].map(id);
        let bindings = bindings(&[(ours.as_str(), true), (deleted.as_str(), false), (theirs.as_str(), true)]);
        let web = Service { namespace: "shop".into(), name: "web".into(), ..Service::default() };
        let services = Services::new(vec![web.clone()]);
        assert_eq!(bindings.unreadable(&[&ours], &services), [(theirs, &web)]);
    }
}
