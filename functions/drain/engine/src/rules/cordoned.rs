//! Which cordoned Nodes may get the label of `ExcludeCordoned`? Nobody has asked to evict their pods, so that label never
//! takes the last of a Service's tied pods out of service.

use std::collections::BTreeSet;

use offramp_model::{
    marks::Mark,
    node::{Node, Pod},
    routes::Services,
};

use super::queue::{Admit, Stock, admit};

/// Admits Nodes one after the other.
#[derive(Debug)]
pub struct Cordoned<'a> {
    services: &'a Services,
    /// By name: those that are out of their load balancers, or have been admitted.
    out: BTreeSet<&'a str>,
}

impl<'a> Cordoned<'a> {
    pub fn new(nodes: &'a [Node], services: &'a Services) -> Self {
        let out = nodes.iter().filter(|node| !node.ready || node.has(Mark::Exclude) || node.is_taken_out());
        Self { services, out: out.map(|node| node.name.as_str()).collect() }
    }

    /// The namespaces whose pods [`Self::admit`] needs, for a Node with these.
    pub fn namespaces(&self, pods: &[Pod]) -> BTreeSet<String> {
        pods.iter()
            .filter(|pod| may_be_tied(pod, self.services))
            .map(|pod| pod.id.namespace.clone())
            .collect()
    }

    /// Says whether the Node may be labelled, and if so counts it as out from now on.
    pub fn admit(&mut self, node: &'a str, pods: &[Pod]) -> bool {
        let is_here = |pod: &Pod| pod.node.as_deref() == Some(node);
        let is_out = |pod: &Pod| pod.node.as_deref().is_some_and(|other| self.out.contains(other));
        for tied in pods.iter().filter(|pod| is_here(pod) && may_be_tied(pod, self.services)) {
            let pool = Vec::from_iter(pods.iter().filter(|pod| pod.is_serving() && self.is_peer(tied, pod)));
            let takes = pool.iter().filter(|pod| is_here(pod)).count();
            let taken = pool.iter().filter(|pod| is_out(pod)).count();
            if admit(takes, taken, Some(&Stock::keeping_one(pool.len(), false))) != Admit::Go {
                return false;
            }
        }
        self.out.insert(node);
        true
    }

    /// Whether the load balancer that leads to the one would lead to the other.
    fn is_peer(&self, tied: &Pod, other: &Pod) -> bool {
        let mut local = self.services.selecting(tied);
        local.retain(|service| service.is_local());
        if local.is_empty() {
            tied.id.namespace == other.id.namespace && tied.host_ports == other.host_ports
        } else {
            local.iter().all(|service| service.selects(other))
        }
    }
}

/// Whether it serves through a `Local` Service or a host port, if any load balancer leads there.
pub(crate) fn may_be_tied(pod: &Pod, services: &Services) -> bool {
    let is_local = || services.selecting(pod).iter().any(|service| service.is_local());
    pod.is_serving() && (!pod.host_ports.is_empty() || is_local())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_node_with_a_tied_pod_stays_and_one_with_none_goes() {
        let proxy =
            |node: &str| Pod { node: Some(node.into()), ready: true, host_ports: vec![80], ..Pod::default() };
        let (services, pods) = (Services::default(), [proxy("a"), proxy("b")]);
        let mut cordoned = Cordoned::new(&[], &services);
        assert_eq!(["a", "b", "c"].map(|node| cordoned.admit(node, &pods)), [true, false, true]);
    }
}
