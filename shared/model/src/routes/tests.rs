use super::*;
use crate::{
    drain::Target,
    node::PodId,
    seconds,
    stop_delay::{ContainerSpec, Hook, PodSpec, StopDelays},
};

/// The address that ends in 1 is the node's own.
fn pod(namespace: &str, name: &str, last: u8, host_ports: &[u16]) -> Pod {
    Pod {
        id: PodId { namespace: namespace.into(), name: name.into(), uid: String::new() },
        labels: [("app".into(), name.into())].into(),
        addresses: vec![[10, 0, 0, last].into()],
        host_network: last == 1,
        host_ports: host_ports.to_vec(),
        ready: true,
        ..Pod::default()
    }
}

/// A `Local` one.
fn service(port: u16, app: Option<&str>) -> Service {
    let selector = app.map(|app| ("app".into(), app.into())).into_iter().collect();
    let (namespace, name) = ("shop".into(), app.unwrap_or("bare").into());
    Service { namespace, name, selector, node_ports: vec![port], ..Service::default() }
}

fn entry(last: Option<u8>, port: u16) -> Entry {
    Entry { address: last.map(|last| [10, 0, 0, last].into()), port: Some(port) }
}

/// Load balancers send to the node ports below 31000.
fn found(entries: &[Entry], pods: &[Pod], services: &[Service]) -> String {
    let (balancer, services) = (BalancerId::from("lb".to_owned()), Services::new(services.to_vec()));
    let routes = find([(&balancer, entries)], &Vec::from_iter(pods), &services, |port| port < 31000);
    let shown = |delay: StopDelay| match delay {
        StopDelay::Known(delay) => delay.as_secs().to_string(),
        StopDelay::Unknown => "?".into(),
    };
    let described = routes.all.iter().map(|route| match *route {
        Route::Instance { .. } => "instance".to_owned(),
        Route::Tied { pod, .. } => format!("tied {}", pod.id.name),
        Route::IpTarget { pod, delay, .. } => format!("ip {} {}", pod.id.name, shown(delay)),
        Route::Forwarded { service, delay, .. } => format!("forwarded {service} {}", shown(delay)),
    });
    let unexplained = routes.unexplained.iter().map(|_| "unexplained".to_owned());
    Vec::from_iter(described.chain(unexplained)).join(", ")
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
    for (address, port, listeners, expected, routes) in [
        (None, Some(30080), &[][..], Some("shop/web"), "instance, tied web"),
        (None, Some(30081), &[], Some(""), "instance"),
        (None, Some(30082), &[], None, "instance, unexplained"),
        (None, Some(1883), &[], Some("shop/mqtt"), "instance, tied mqtt"),
        (None, Some(9), &[], None, "instance, unexplained"),
        (Some(6), Some(30080), &[], Some("other/web"), "ip web 0"),
        (Some(1), Some(443), &[], Some("shop/ingress"), "ip ingress 0, instance"),
        (Some(1), Some(30080), &[], Some("shop/web"), "instance, tied web"),
        (None, None, &[30080, 1883], Some("shop/web shop/mqtt"), "instance, tied mqtt, tied web"),
        (None, None, &[30080, 30080], Some("shop/web shop/web"), "instance, tied web"),
        (None, None, &[30080, 9], None, "instance, tied web, unexplained"),
        (None, None, &[], None, "instance, unexplained"),
    ] {
        let target = Target { address: address.map(|last| [10, 0, 0, last].into()), port, placement: None };
        let entries = Entry::of(&target, listeners);
        let behind = behind(&entries, &Vec::from_iter(&pods), &Services::new(services.to_vec()));
        let names = behind.map(|pods| Vec::from_iter(pods.iter().map(|pod| pod.id.to_string())).join(" "));
        assert_eq!(names.as_deref(), expected, "{target:?} {listeners:?}");
        assert_eq!(found(&entries, &pods, &services), routes, "{target:?} {listeners:?}");
    }
}

#[test]
fn others_forward_to_a_pod_behind_a_cluster_service_or_an_ingress_unless_it_is_tied() {
    let cluster = |port| Service { forwards: true, ..service(port, Some("web")) };
    let named_by = vec![Referrer { name: "ingress/shop".into(), port: TargetPort::Number(80) }];
    let named = Service { named_by, ..service(30080, Some("web")) };
    let target = [entry(None, 30080)];
    for (entries, service, routes) in [
        (&target[..], cluster(30080), "instance, forwarded shop/web 0"),
        (&[], cluster(30080), "forwarded shop/web 0"),
        (&[], cluster(31080), ""),
        (&[], Service { is_load_balancer: true, ..cluster(31080) }, "forwarded shop/web 0"),
        (&[], Service { is_load_balancer: true, ..service(30080, Some("web")) }, ""),
        (&[], named.clone(), "forwarded shop/web 0"),
        (&target, named, "instance, tied web"),
    ] {
        let finished = Pod { state: PodState::Finished, ..pod("shop", "web", 8, &[]) };
        let pods = [pod("shop", "web", 5, &[]), pod("other", "web", 6, &[]), finished];
        assert_eq!(found(entries, &pods, std::slice::from_ref(&service)), routes, "{service:?}");
    }
}

#[test]
fn a_forwarded_route_has_the_least_delay_of_the_ports_that_get_requests() {
    let container =
        |port, pre_stop| ContainerSpec { ports: vec![port], pre_stop, ..ContainerSpec::default() };
    let containers =
        vec![container((8080, "http"), Some(Hook::Sleep(7))), container((9090, "metrics"), None)];
    let stop_delays = StopDelays::of(&PodSpec { containers, grace: seconds(30), ..PodSpec::default() });
    let pods = [Pod { stop_delays, ..pod("shop", "web", 5, &[]) }];
    let name = |name: &str| TargetPort::Name(name.into());
    for (ports, routes) in [
        (vec![name("http")], "forwarded shop/web 7"),
        (vec![TargetPort::Number(8080), name("metrics")], "forwarded shop/web 0"),
        (vec![name("grpc")], ""),
    ] {
        let named_by = ports.into_iter().map(|port| Referrer { name: String::new(), port }).collect();
        assert_eq!(found(&[], &pods, &[Service { named_by, ..service(31080, Some("web")) }]), routes);
    }
    let unstated = Service { forwards: true, ..service(30080, Some("web")) };
    let stated = Service { target_ports: [(30080, name("http"))].into(), ..unstated.clone() };
    assert_eq!(found(&[], &pods, &[unstated, stated]), "forwarded shop/web 0, forwarded shop/web 7");
}

#[test]
fn an_address_is_the_live_pods_and_not_that_of_one_that_is_stuck_stopping() {
    let stuck = Pod { state: PodState::Terminating, ..pod("shop", "old", 5, &[]) };
    assert_eq!(found(&[entry(Some(5), 80)], &[stuck.clone(), pod("shop", "new", 5, &[])], &[]), "ip new 0");
    assert_eq!(found(&[entry(Some(5), 80)], &[stuck], &[]), "ip old 0");
}
