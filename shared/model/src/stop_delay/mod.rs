//! How long a pod goes on serving a port once it has been told to stop.
//!
//! Those who send it requests hear of that only afterwards, so this is all the time that its traffic has to move.

mod hook;
mod programs;

use jiff::SignedDuration;

pub use self::{hook::Hook, programs::Program};
use crate::{seconds, settings::whole_number};

/// Speaks for a program that delays its own stop, unless the pod shows that program's own setting.
pub const ANNOTATION: &str = "offramp/stop-delay-seconds";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StopDelay {
    /// Zero with no preStop.
    Known(SignedDuration),
    /// A preStop that we cannot read.
    Unknown,
}

impl StopDelay {
    pub const NONE: Self = Self::Known(SignedDuration::ZERO);

    /// Of a native `sleep`.
    pub fn of_sleep(seconds: i64) -> Self {
        Self::Known(SignedDuration::from_secs(seconds.max(0)))
    }

    /// As a record stores it: `None` if it is unknown.
    pub fn seconds(self) -> Option<u32> {
        match self {
            Self::Known(delay) => Some(delay.as_secs().try_into().unwrap_or(u32::MAX)),
            Self::Unknown => None,
        }
    }

    pub fn of_seconds(stored: Option<u32>) -> Self {
        stored.map_or(Self::Unknown, |whole| Self::Known(seconds(whole)))
    }

    /// From the least that can be relied on to the most.
    fn rank(self) -> (SignedDuration, bool) {
        match self {
            Self::Known(delay) => (delay, false),
            Self::Unknown => (SignedDuration::ZERO, true),
        }
    }

    pub fn or_shorter(self, other: Self) -> Self {
        std::cmp::min_by_key(self, other, |delay| delay.rank())
    }

    fn or_longer(self, other: Self) -> Self {
        std::cmp::max_by_key(self, other, |delay| delay.rank())
    }
}

/// What a pod's spec says of how it stops.
#[derive(Debug, Clone, Default)]
pub struct PodSpec<'a> {
    /// With its native sidecars.
    pub containers: Vec<ContainerSpec<'a>>,
    pub annotations: Vec<(&'a str, &'a str)>,
    pub grace: SignedDuration,
}

impl PodSpec<'_> {
    fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.iter().find(|(name, _)| *name == key).map(|(_, value)| *value)
    }
}

#[derive(Debug, Clone, Default)]
pub struct ContainerSpec<'a> {
    pub name: &'a str,
    pub image: &'a str,
    /// With its arguments.
    pub command: Vec<&'a str>,
    /// Those whose values are in the spec.
    pub variables: Vec<(&'a str, &'a str)>,
    /// Each with its name, which may be empty.
    pub ports: Vec<(u16, &'a str)>,
    pub pre_stop: Option<Hook<'a>>,
    pub sidecar: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Container {
    pub name: String,
    /// What its preStop alone shows.
    pub pre_stop: Option<StopDelay>,
    /// That preStop is a native `sleep`.
    pub sleeps_natively: bool,
    /// A native sidecar, which is stopped only once the other containers have ended.
    pub sidecar: bool,
    pub program: Option<Program>,
    /// Those that it declares, with their names. It may listen on others.
    ports: Vec<(u16, String)>,
    /// The whole delay that its program's setting gives it: on some ports, and then on any other.
    by_setting: Vec<(Option<u16>, SignedDuration)>,
}

impl Container {
    fn of(spec: &ContainerSpec<'_>, pod: &PodSpec<'_>) -> Self {
        let program = Program::of(spec);
        let mut by_setting = Vec::new();
        if let Some(program) = program {
            for port in programs::entry_point_ports(spec).into_iter().map(Some).chain([None]) {
                by_setting.extend(program.delay(spec, pod, port).map(|delay| (port, delay)));
            }
        }
        Self {
            name: spec.name.to_owned(),
            pre_stop: spec.pre_stop.as_ref().map(Hook::delay),
            sleeps_natively: matches!(spec.pre_stop, Some(Hook::Sleep(_))),
            sidecar: spec.sidecar,
            program,
            ports: spec.ports.iter().map(|(port, name)| (*port, (*name).to_owned())).collect(),
            by_setting,
        }
    }

    /// Whether the pod shows its program's own setting, or that setting's absence.
    pub fn shows_setting(&self) -> bool {
        !self.by_setting.is_empty()
    }

    fn is_mesh_proxy(&self) -> bool {
        self.program.is_some_and(Program::is_mesh_proxy)
    }

    /// The less, the likelier it is to be the one that serves the port.
    fn doubt(&self, port: Option<u16>) -> Option<(bool, bool, bool)> {
        let declares = self.ports.iter().any(|(declared, _)| Some(*declared) == port);
        let declares_others = port.is_some() && !self.ports.is_empty();
        if declares { None } else { Some((self.is_mesh_proxy(), self.sidecar, declares_others)) }
    }
}

/// One pod's. The default has no delay on any port.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct StopDelays {
    containers: Vec<Container>,
    annotated: SignedDuration,
    grace: SignedDuration,
}

impl StopDelays {
    pub fn of(pod: &PodSpec<'_>) -> Self {
        // One that is no whole number says nothing.
        let annotated = pod.annotation(ANNOTATION).and_then(|text| whole_number(text, 0));
        Self {
            containers: pod.containers.iter().map(|container| Container::of(container, pod)).collect(),
            annotated: seconds(annotated.unwrap_or(0)),
            grace: pod.grace,
        }
    }

    /// The same on every port.
    pub fn uniform(pre_stop: StopDelay, grace: SignedDuration) -> Self {
        let containers = vec![Container { pre_stop: Some(pre_stop), ..Container::default() }];
        Self { containers, annotated: SignedDuration::ZERO, grace }
    }

    /// The shortest among the containers that a request to the port passes through.
    pub fn on(&self, port: u16) -> StopDelay {
        self.least(Some(port))
    }

    /// With `None`, on whichever port has the least.
    pub fn least(&self, port: Option<u16>) -> StopDelay {
        let delays = self.passed(port).map(|(_, delay)| delay);
        delays.reduce(StopDelay::or_shorter).unwrap_or(StopDelay::NONE)
    }

    /// The containers that a request to the port may pass through, each with its delay.
    ///
    /// Those that declare the port serve it, or else the main containers that declare none, or else all of them.
    pub fn passed(&self, port: Option<u16>) -> impl Iterator<Item = (&Container, StopDelay)> {
        let least_doubt = self.containers.iter().map(|container| container.doubt(port)).min();
        let is_passed = move |container: &&Container| {
            Some(container.doubt(port)) == least_doubt || (container.is_mesh_proxy() && !container.sidecar)
        };
        self.containers
            .iter()
            .filter(is_passed)
            .map(move |container| (container, self.delay(container, port)))
    }

    /// The container's index in its workload's manifest, which has no mesh's proxy: an injector adds that.
    pub fn place_in_manifest(&self, container: &Container) -> usize {
        let before = self.containers.iter().take_while(|other| other.name != container.name);
        before.filter(|other| !other.is_mesh_proxy()).count()
    }

    /// The number of the port that a container declares by this name.
    pub fn port_named(&self, name: &str) -> Option<u16> {
        let mut ports = self.containers.iter().flat_map(|container| &container.ports);
        ports.find(|(_, declared)| declared == name).map(|(port, _)| *port)
    }

    fn delay(&self, container: &Container, port: Option<u16>) -> StopDelay {
        let mut delay = self.own_delay(container, port);
        if container.sidecar {
            for outlived in self.containers.iter().filter(|other| !other.sidecar) {
                delay = delay.or_longer(self.own_delay(outlived, None));
            }
        }
        match delay {
            StopDelay::Known(delay) => StopDelay::Known(delay.min(self.grace)),
            StopDelay::Unknown => StopDelay::Unknown,
        }
    }

    fn own_delay(&self, container: &Container, port: Option<u16>) -> StopDelay {
        match container.by_setting.iter().find(|(on, _)| on.is_none() || *on == port) {
            Some((_, delay)) => StopDelay::Known(*delay),
            None => container.pre_stop.unwrap_or(StopDelay::NONE).or_longer(StopDelay::Known(self.annotated)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{StopDelay::Unknown, *};

    const NONE: StopDelay = StopDelay::NONE;

    fn known(count: i64) -> StopDelay {
        StopDelay::of_sleep(count)
    }

    fn main(ports: &[u16], pre_stop: StopDelay) -> ContainerSpec<'static> {
        let hook = match pre_stop {
            StopDelay::Known(delay) => Hook::Sleep(delay.as_secs()),
            Unknown => Hook::Other,
        };
        let ports = ports.iter().map(|port| (*port, "")).collect();
        ContainerSpec { ports, pre_stop: Some(hook), ..ContainerSpec::default() }
    }

    fn sidecar(ports: &[u16], pre_stop: StopDelay) -> ContainerSpec<'static> {
        ContainerSpec { sidecar: true, ..main(ports, pre_stop) }
    }

    fn delays(containers: Vec<ContainerSpec<'_>>, annotation: Option<&str>) -> StopDelays {
        let annotations = annotation.map(|text| (ANNOTATION, text)).into_iter().collect();
        StopDelays::of(&PodSpec { containers, annotations, grace: seconds(30) })
    }

    #[test]
    fn the_delay_is_that_of_the_container_that_serves_the_port() {
        for (containers, delay) in [
            (vec![], NONE),
            (vec![main(&[80], known(15)), main(&[], NONE)], known(15)),
            (vec![main(&[80], NONE), main(&[], known(15))], NONE),
            (vec![main(&[80], NONE), sidecar(&[], known(15))], NONE),
            (vec![main(&[80], Unknown), main(&[], known(15))], Unknown),
            (vec![main(&[], known(15)), main(&[9090], NONE), sidecar(&[], NONE)], known(15)),
            (vec![main(&[], known(15)), main(&[], known(5))], known(5)),
            (vec![main(&[], known(15)), main(&[], Unknown)], Unknown),
            (vec![main(&[81], Unknown), main(&[82], NONE)], NONE),
            (vec![main(&[], known(15)), sidecar(&[80], NONE)], known(15)),
            (vec![main(&[], NONE), sidecar(&[80], known(20))], known(20)),
        ] {
            assert_eq!(delays(containers.clone(), None).on(80), delay, "{containers:?}");
        }
    }

    #[test]
    fn the_annotation_speaks_for_the_program_and_nothing_outlasts_the_grace() {
        for (pre_stop, annotation, delay) in [
            (NONE, Some(" 20 "), known(20)),
            (Unknown, Some("20"), known(20)),
            (known(25), Some("20"), known(25)),
            (NONE, Some("soon"), NONE),
            (Unknown, Some("-1"), Unknown),
            (NONE, Some("600"), known(30)),
            (known(600), None, known(30)),
        ] {
            let delays = delays(vec![main(&[], pre_stop)], annotation);
            assert_eq!(delays.on(80), delay, "{pre_stop:?} {annotation:?}");
        }
    }
}
