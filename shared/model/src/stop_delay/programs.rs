//! The programs that most clusters put behind a load balancer, and how long each takes requests once it is stopped.
//!
//! Each is read from what its chart or its injector puts in the pod, by its own setting or that setting's default.

use jiff::SignedDuration;

use super::{
    ContainerSpec, Hook, PodSpec, StopDelay,
    hook::{file_name, sleep_of},
};
use crate::{seconds, settings::whole_number};

/// The defaults of `minDrainDuration` and of `terminationDrainDuration`.
const ENVOY_GATEWAY_DRAINS: SignedDuration = seconds(10);
const ISTIO_DRAINS: SignedDuration = seconds(5);
const LINKERD_WAIT: &str = "config.alpha.linkerd.io/proxy-wait-before-exit-seconds";
const TRAEFIK_GRACE: &str = "transport.lifecycle.requestacceptgracetimeout";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Program {
    IngressNginx,
    Kong,
    Traefik,
    EnvoyGateway,
    Istio,
    Linkerd,
}

impl Program {
    pub fn name(self) -> &'static str {
        match self {
            Self::IngressNginx => "ingress-nginx",
            Self::Kong => "Kong",
            Self::Traefik => "Traefik",
            Self::EnvoyGateway => "Envoy Gateway",
            Self::Istio => "istio-proxy",
            Self::Linkerd => "linkerd-proxy",
        }
    }

    /// What makes it go on taking requests for that many seconds.
    pub fn setting(self, seconds: u32) -> String {
        match self {
            Self::IngressNginx => format!("the argument --shutdown-grace-period={seconds}"),
            Self::Kong => format!("the preStop `kong quit --wait={seconds}`"),
            Self::Traefik => {
                format!("transport.lifeCycle.requestAcceptGraceTimeout={seconds}s on each entry point")
            }
            Self::EnvoyGateway => format!("shutdown.minDrainDuration: {seconds}s in its EnvoyProxy"),
            Self::Istio => {
                format!("terminationDrainDuration: {seconds}s in the pod's annotation proxy.istio.io/config")
            }
            Self::Linkerd => format!("the pod's annotation {LINKERD_WAIT}: \"{seconds}\""),
        }
    }

    /// Whether every request to the pod passes through it, whichever container serves the port.
    pub fn is_mesh_proxy(self) -> bool {
        matches!(self, Self::Istio | Self::Linkerd)
    }

    pub(super) fn of(container: &ContainerSpec<'_>) -> Option<Self> {
        let steps = container.pre_stop.as_ref().map(Hook::steps).unwrap_or_default();
        let stopped_by_its_hook = |program: Self| steps.iter().any(|step| program.is_stopped_by(step));
        let runs = |name: &str| container.command.first().is_some_and(|first| file_name(first) == name);
        let image = file_name(container.image).split([':', '@']).next().unwrap_or_default();
        if container.name == "istio-proxy" {
            Some(Self::Istio)
        } else if container.name == "linkerd-proxy" {
            Some(Self::Linkerd)
        } else if runs("nginx-ingress-controller") || stopped_by_its_hook(Self::IngressNginx) {
            Some(Self::IngressNginx)
        } else if matches!(image, "kong" | "kong-gateway") || stopped_by_its_hook(Self::Kong) {
            Some(Self::Kong)
        } else if image == "traefik" || !entry_point_settings(container).is_empty() {
            Some(Self::Traefik)
        } else if container.pre_stop == Some(Hook::Get("/shutdown/ready"))
            || stopped_by_its_hook(Self::EnvoyGateway)
        {
            Some(Self::EnvoyGateway)
        } else {
            None
        }
    }

    /// Whether the command is the one by which its chart stops it.
    fn is_stopped_by(self, step: &[&str]) -> bool {
        let Some((command, arguments)) = step.split_first() else { return false };
        match (self, file_name(command)) {
            (Self::IngressNginx, "wait-shutdown") => true,
            (Self::Kong, "kong") => arguments.starts_with(&["quit"]),
            (Self::EnvoyGateway, "envoy-gateway") => arguments.starts_with(&["envoy", "shutdown"]),
            _ => false,
        }
    }

    /// Its whole delay on a port, preStop included. `None` if the pod does not show it, so that the program is
    /// treated as any other.
    pub(super) fn delay(
        self,
        container: &ContainerSpec<'_>,
        pod: &PodSpec<'_>,
        port: Option<u16>,
    ) -> Option<SignedDuration> {
        let (slept, stop) = self.read_hook(container.pre_stop.as_ref())?;
        let own = match self {
            Self::IngressNginx => whole_seconds(flag(&container.command, "--shutdown-grace-period"))?,
            Self::Kong => whole_seconds(flag(&stop, "--wait").or_else(|| flag(&stop, "-w")))?,
            Self::Traefik => traefik_grace(container, port)?,
            Self::EnvoyGateway => envoy_gateway_drain(pod)?,
            Self::Istio => istio_drain(container, pod)?,
            // The injector turns the annotation into the preStop, so the two do not add up.
            Self::Linkerd => return Some(slept.max(whole_seconds(pod.annotation(LINKERD_WAIT))?)),
        };
        Some(slept.saturating_add(own))
    }

    /// How long the hook sleeps, and the program's own command to stop if that follows. `None` if it does more.
    fn read_hook<'a>(self, hook: Option<&Hook<'a>>) -> Option<(SignedDuration, Vec<&'a str>)> {
        let mut slept = SignedDuration::ZERO;
        let Some(hook) = hook else { return Some((slept, Vec::new())) };
        if let Hook::Get(_) = hook {
            return (self == Self::EnvoyGateway).then_some((slept, Vec::new()));
        }
        let steps = hook.steps();
        if steps.len() <= 1
            && let StopDelay::Known(time) = hook.delay()
        {
            return Some((time, Vec::new()));
        }
        for step in &steps {
            if self.is_stopped_by(step) {
                return Some((slept, step.clone()));
            }
            slept = slept.saturating_add(sleep_of(step)?);
        }
        (!steps.is_empty()).then_some((slept, Vec::new()))
    }
}

/// The last value of `--name=value` or `--name value`.
fn flag<'a>(words: &[&'a str], name: &str) -> Option<&'a str> {
    let mut value = None;
    for (index, word) in words.iter().enumerate() {
        match word.split_once('=') {
            Some((key, given)) if key == name => value = Some(given),
            None if *word == name => value = words.get(index + 1).copied(),
            _ => {}
        }
    }
    value
}

/// Of a setting whose default is 0. `None` for a value that we cannot read, such as `$(DELAY)`.
fn whole_seconds(value: Option<&str>) -> Option<SignedDuration> {
    whole_number(value.unwrap_or("0"), 0).map(seconds)
}

/// As Go writes one, or in bare seconds.
fn duration(text: &str) -> Option<SignedDuration> {
    let time = whole_number(text, 0).map(seconds).or_else(|| text.trim().parse().ok())?;
    Some(time.max(SignedDuration::ZERO))
}

/// Each as its entry point, its key in lower case, and its value.
fn entry_point_settings<'a>(container: &ContainerSpec<'a>) -> Vec<(String, String, &'a str)> {
    let arguments = container.command.iter().enumerate().filter_map(|(index, word)| {
        let word = word.strip_prefix("--")?;
        let next = container.command.get(index + 1).copied().unwrap_or_default();
        let (key, value) = word.split_once('=').unwrap_or((word, next));
        Some((key.to_owned(), value))
    });
    let variables = container
        .variables
        .iter()
        .filter_map(|(name, value)| Some((name.strip_prefix("TRAEFIK_")?.replace('_', "."), *value)));
    let setting = |(key, value): (String, &'a str)| {
        let key = key.to_ascii_lowercase();
        let (entry_point, key) = key.strip_prefix("entrypoints.")?.split_once('.')?;
        Some((entry_point.to_owned(), key.to_owned(), value))
    };
    variables.chain(arguments).filter_map(setting).collect()
}

/// The ports on which its delay may differ from the rest.
pub(super) fn entry_point_ports(container: &ContainerSpec<'_>) -> Vec<u16> {
    let settings = entry_point_settings(container);
    settings.iter().filter(|(_, key, _)| key == "address").filter_map(|(.., value)| port_of(value)).collect()
}

/// Of an address such as `:8000/tcp`.
fn port_of(address: &str) -> Option<u16> {
    address.rsplit(':').next()?.split('/').next()?.parse().ok()
}

/// That of the entry point on the port, or else the least of all. With none in the pod, they are in a file.
fn traefik_grace(container: &ContainerSpec<'_>, port: Option<u16>) -> Option<SignedDuration> {
    let settings = entry_point_settings(container);
    let value = |entry_point: &str, wanted: &str| {
        let found = settings.iter().rfind(|(name, key, _)| name == entry_point && key == wanted);
        found.map(|(.., value)| *value)
    };
    let mut entry_points = Vec::from_iter(settings.iter().map(|(name, ..)| name.as_str()));
    let listens = |name: &&str| port.is_some() && value(name, "address").and_then(port_of) == port;
    if entry_points.iter().any(listens) {
        entry_points.retain(listens);
    }
    let graces = entry_points.iter().map(|name| duration(value(name, TRAEFIK_GRACE).unwrap_or("0")));
    graces.collect::<Option<Vec<_>>>()?.into_iter().min()
}

/// Envoy's own hook only waits for the container beside it, whose hook has the setting.
fn envoy_gateway_drain(pod: &PodSpec<'_>) -> Option<SignedDuration> {
    let hooks = pod.containers.iter().filter_map(|container| container.pre_stop.as_ref());
    let shutdown = hooks.flat_map(Hook::steps).find(|step| Program::EnvoyGateway.is_stopped_by(step))?;
    flag(&shutdown, "--min-drain-duration").map_or(Some(ENVOY_GATEWAY_DRAINS), duration)
}

/// The injector merges the mesh's setting into `PROXY_CONFIG`, and the proxy reads the annotation over that.
fn istio_drain(container: &ContainerSpec<'_>, pod: &PodSpec<'_>) -> Option<SignedDuration> {
    let variable = container.variables.iter().find(|(name, _)| *name == "PROXY_CONFIG");
    let configs = [pod.annotation("proxy.istio.io/config"), variable.map(|(_, value)| *value)];
    let stated =
        configs.into_iter().flatten().find_map(|config| value_in(config, "terminationDrainDuration"));
    stated.map_or(Some(ISTIO_DRAINS), duration)
}

/// The plain value of a key, in JSON or YAML.
fn value_in<'a>(config: &'a str, key: &str) -> Option<&'a str> {
    let mut lines = config.lines().filter_map(|line| line.split('#').next());
    let (_, rest) = lines.find_map(|line| line.split_once(key))?;
    rest.trim_start_matches(['"', '\'', ':', ' ']).split(['"', '\'', ',', '}', ' ']).next()
}

#[cfg(test)]
mod tests {
    use super::{StopDelay::Unknown, *};
    use crate::stop_delay::{ANNOTATION, StopDelays};

    fn known(count: i64) -> StopDelay {
        StopDelay::of_sleep(count)
    }

    fn container<'a>(name: &'a str, command: &[&'a str], hook: &[&'a str]) -> ContainerSpec<'a> {
        let pre_stop = (!hook.is_empty()).then(|| Hook::Exec(hook.to_vec()));
        ContainerSpec { name, command: command.to_vec(), pre_stop, ..ContainerSpec::default() }
    }

    fn delays(containers: &[ContainerSpec<'_>], annotations: &[(&str, &str)]) -> StopDelays {
        let (containers, annotations) = (containers.to_vec(), annotations.to_vec());
        StopDelays::of(&PodSpec { containers, annotations, grace: seconds(300) })
    }

    fn app() -> ContainerSpec<'static> {
        ContainerSpec { ports: vec![(80, "http")], ..container("app", &[], &["sleep", "18"]) }
    }

    #[test]
    fn ingress_nginx_and_kong_take_requests_for_as_long_as_their_settings_say() {
        let (nginx, stop) = ("/nginx-ingress-controller", "/wait-shutdown");
        for (command, hook, delay) in [
            (&[nginx][..], &[stop][..], known(0)),
            (&[], &[stop], known(0)),
            (&[nginx, "--shutdown-grace-period=18"], &[stop], known(18)),
            (&[nginx, "--shutdown-grace-period", "18"], &[], known(18)),
            (&[nginx, "--shutdown-grace-period=18"], &["sh", "-c", "sleep 5; /wait-shutdown"], known(23)),
            (&[nginx, "--shutdown-grace-period=18"], &["sh", "-c", "sleep 5; nginx -s quit"], known(5)),
            (&[nginx, "--shutdown-grace-period=18"], &["/drain.sh"], Unknown),
            (&[nginx, "--shutdown-grace-period=$(DELAY)"], &[stop], Unknown),
            (&[], &["kong", "quit", "--wait=15"], known(15)),
            (&[], &["/bin/sh", "-c", "/bin/sleep 15 && kong quit --wait 5"], known(20)),
            (&[], &["kong", "quit"], known(0)),
        ] {
            assert_eq!(delays(&[container("it", command, hook)], &[]).on(80), delay, "{command:?} {hook:?}");
        }
    }

    #[test]
    fn traefik_has_a_delay_for_each_entry_point() {
        let grace = "--entryPoints.web.transport.lifeCycle.requestAcceptGraceTimeout=20s";
        let command = ["--entryPoints.web.address=:8000/tcp", "--entrypoints.tls.address=:8443", grace];
        let both = delays(&[container("it", &command, &[])], &[]);
        assert_eq!([8000, 8443, 9].map(|port| both.on(port)), [known(20), known(0), known(0)]);
        assert_eq!(delays(&[container("it", &[grace], &["sleep", "3"])], &[]).on(80), known(23));

        let variable = ("TRAEFIK_ENTRYPOINTS_WEB_TRANSPORT_LIFECYCLE_REQUESTACCEPTGRACETIMEOUT", "42");
        let by_variable = ContainerSpec { variables: vec![variable], ..ContainerSpec::default() };
        assert_eq!(delays(&[by_variable], &[]).on(80), known(42));
    }

    #[test]
    fn envoy_gateway_has_the_least_drain_of_the_container_beside_it() {
        let envoy = ContainerSpec {
            pre_stop: Some(Hook::Get("/shutdown/ready")),
            ports: vec![(10080, "")],
            ..container("envoy", &[], &[])
        };
        let stop = ["envoy-gateway", "envoy", "shutdown", "--min-drain-duration=2m0s"];
        for (words, delay) in [(3, known(10)), (4, known(120))] {
            let delays = delays(&[envoy.clone(), container("shutdown-manager", &[], &stop[..words])], &[]);
            assert_eq!([delays.on(10080), delays.on(10443)], [delay; 2]);
        }
        assert_eq!(delays(&[envoy], &[]).on(10080), Unknown);
    }

    #[test]
    fn a_request_passes_through_a_meshs_proxy_unless_that_outlives_the_program() {
        let (linkerd, istio) = (container("linkerd-proxy", &[], &[]), container("istio-proxy", &[], &[]));
        let config = vec![("PROXY_CONFIG", r#"{"terminationDrainDuration":"12s","concurrency":2}"#)];
        let configured = ContainerSpec { variables: config, ..istio.clone() };
        for (proxy, annotation, delay) in [
            (linkerd.clone(), None, known(0)),
            (linkerd.clone(), Some((ANNOTATION, "20")), known(0)),
            (container("linkerd-proxy", &[], &["/bin/sleep", "10"]), Some((LINKERD_WAIT, "10")), known(10)),
            (container("linkerd-proxy", &[], &["/bin/sleep", "30"]), None, known(18)),
            (ContainerSpec { sidecar: true, ..linkerd }, None, known(18)),
            (istio.clone(), None, known(5)),
            (istio.clone(), Some(("proxy.istio.io/config", "# terminationDrainDuration: 9s")), known(5)),
            (configured.clone(), None, known(12)),
            (configured, Some(("proxy.istio.io/config", "terminationDrainDuration: 16s\n")), known(16)),
            (ContainerSpec { sidecar: true, ..istio }, None, known(18)),
        ] {
            let found = delays(&[app(), proxy.clone()], annotation.as_slice()).on(80);
            assert_eq!(found, delay, "{proxy:?} {annotation:?}");
        }
    }

    #[test]
    fn a_meshs_proxy_never_stands_in_for_the_program_behind_it() {
        let app = ContainerSpec { ports: vec![(9090, "")], ..container("app", &[], &[]) };
        let proxy = container("linkerd-proxy", &[], &["sleep", "30"]);
        assert_eq!(delays(&[app, proxy], &[]).on(80), known(0));
        assert_eq!(delays(&[container("istio-proxy", &[], &[])], &[]).on(8080), known(5));
    }

    #[test]
    fn the_annotation_speaks_only_where_the_pod_does_not_show_the_programs_setting() {
        let traefik =
            ContainerSpec { image: "docker.io/traefik:v3", ..container("it", &["--configFile=a"], &[]) };
        for (container, delay) in [
            (container("it", &[], &["/wait-shutdown"]), known(0)),
            (container("it", &["/nginx-ingress-controller"], &["/drain.sh"]), known(20)),
            (traefik, known(20)),
        ] {
            assert_eq!(delays(&[container], &[(ANNOTATION, "20")]).on(80), delay);
        }
    }
}
