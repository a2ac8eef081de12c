//! Which pods does a load balancer send traffic to?

use std::{collections::BTreeMap, net::IpAddr};

use offramp_model::{
    drain::{Service, Target},
    node::{Pod, PodState},
};

/// Where one of the instance's targets leads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Route {
    address: Option<IpAddr>,
    port: Option<u16>,
}

impl Route {
    /// `listeners` are a Classic ELB's instance ports.
    pub(crate) fn of(target: &Target, listeners: &[u16]) -> Vec<Self> {
        match target.port {
            None if !listeners.is_empty() => {
                listeners.iter().map(|port| Self { address: None, port: Some(*port) }).collect()
            }
            port => vec![Self { address: target.address, port }],
        }
    }

    /// Whether the target is this very pod, which its controller keeps registered for as long as it lives.
    pub(crate) fn is(&self, it: &Pod) -> bool {
        self.address.is_some_and(|address| it.addresses.contains(&address))
            && (!it.host_network || self.is_host_port_of(it))
    }

    fn is_host_port_of(&self, it: &Pod) -> bool {
        self.port.is_some_and(|port| it.host_ports.contains(&port))
    }

    pub(crate) fn service<'a>(&self, services: &'a Services) -> Option<&'a Service> {
        services.get(&self.port?).filter(|it| !it.selector.is_empty())
    }

    /// The pods that it leads to, which may be none, and whether it is their only way in. `None`: nothing explains
    /// it, so it could be any.
    pub(crate) fn pods<'a>(&self, pods: &[&'a Pod], services: &Services) -> Option<(Vec<&'a Pod>, bool)> {
        let matching =
            |leads: &dyn Fn(&Pod) -> bool| Vec::from_iter(pods.iter().copied().filter(|it| leads(it)));
        let directly = |pods: Vec<&'a Pod>| (!pods.is_empty()).then_some((pods, true));
        let through = |service: &Service| (matching(&|it| service.selects(it)), !service.forwards);
        directly(matching(&|it| self.is(it)))
            .or_else(|| self.service(services).map(through))
            .or_else(|| directly(matching(&|it| self.is_host_port_of(it))))
    }
}

/// By each of their node ports.
pub(crate) type Services = BTreeMap<u16, Service>;

pub(crate) fn by_port(services: &[Service]) -> Services {
    services.iter().flat_map(|it| it.node_ports.iter().map(|port| (*port, it.clone()))).collect()
}

/// The pods whose only way in is one of these routes.
pub(crate) fn tied<'a>(routes: &[Route], pods: &[&'a Pod], services: &Services) -> Option<Vec<&'a Pod>> {
    let each = routes
        .iter()
        .map(|route| route.pods(pods, services).map(|(pods, tied)| if tied { pods } else { Vec::new() }));
    each.collect::<Option<Vec<_>>>().filter(|each| !each.is_empty()).map(|each| each.concat())
}

/// Whether a pod on another node would take this one's place.
pub(crate) fn replaces(new: &Pod, old: &Pod, routes: &[Route], services: &Services) -> bool {
    let is_alike = |route: &Route| match route.service(services) {
        Some(service) => service.selects(new),
        None => route.is_host_port_of(new),
    };
    new.node != old.node && new.state == PodState::Live && routes.iter().any(is_alike)
}

/// The pods that any of a load balancer's routes leads to.
pub(crate) fn behind<'a>(routes: &[Route], pods: &[&'a Pod], services: &Services) -> Option<Vec<&'a Pod>> {
    let each: Option<Vec<_>> = routes.iter().map(|route| Some(route.pods(pods, services)?.0)).collect();
    each.filter(|each| !each.is_empty()).map(|each| each.concat())
}

#[cfg(test)]
mod tests {
    use offramp_model::node::{Pod, PodId};

    use super::*;

    fn pod(namespace: &str, name: &str, last: u8, host_ports: &[u16]) -> Pod {
        let pod = Pod {
            id: PodId { namespace: namespace.into(), name: name.into(), uid: String::new() },
            labels: [("app".into(), name.into())].into(),
            addresses: vec![[10, 0, 0, last].into()],
            host_network: last == 1,
            ..Pod::default()
        };
        Pod { host_ports: host_ports.to_vec(), ready: true, ..pod }
    }

    fn service(port: u16, app: Option<&str>) -> Service {
        let selector = app.map(|app| ("app".into(), app.into())).into_iter().collect();
        Service { namespace: "shop".into(), selector, node_ports: vec![port], ..Service::default() }
    }

    #[test]
    fn a_target_leads_through_a_node_port_a_host_port_or_an_address() {
        let pods = [
            pod("shop", "web", 5, &[]),
            pod("other", "web", 6, &[]),
            pod("shop", "mqtt", 7, &[1883]),
            pod("shop", "ingress", 1, &[443]),
            pod("shop", "proxy", 1, &[]),
        ];
        let services = [service(30080, Some("web")), service(30081, Some("elsewhere")), service(30082, None)];
        for (address, port, listeners, expected) in [
            (None, Some(30080), &[][..], Some("shop/web")),
            (None, Some(30081), &[], Some("")),
            (None, Some(30082), &[], None),
            (None, Some(1883), &[], Some("shop/mqtt")),
            (None, Some(9), &[], None),
            (Some(6), Some(30080), &[], Some("other/web")),
            (Some(1), Some(443), &[], Some("shop/ingress")),
            (Some(1), Some(30080), &[], Some("shop/web")),
            (None, None, &[30080, 1883], Some("shop/web shop/mqtt")),
            (None, None, &[30080, 9], None),
            (None, None, &[], None),
        ] {
            let target =
                Target { address: address.map(|last| [10, 0, 0, last].into()), port, placement: None };
            let found = behind(&Route::of(&target, listeners), &Vec::from_iter(&pods), &by_port(&services));
            let names = found.map(|pods| Vec::from_iter(pods.iter().map(|it| it.id.to_string())).join(" "));
            assert_eq!(names.as_deref(), expected, "{target:?} {listeners:?}");
        }
    }
}
