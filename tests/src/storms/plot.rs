//! A cluster, its apps, and the nodes that leave it: written out by a test, or made from a seed.

use fastrand::Rng;

use crate::{
    kubernetes::paused::{Keeps, PreStop},
    sim::Kind,
    template,
};

/// The stop delay that a pod needs if other nodes forward requests to it.
const FORWARDED_STOP_DELAY: u32 = 5;

/// How a load balancer reaches an app's pods.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// A node port, with `externalTrafficPolicy: Local`.
    Local,
    Cluster,
    HostPort,
    Ip,
}

impl Route {
    pub fn is_tied(self) -> bool {
        matches!(self, Self::Local | Self::HostPort)
    }
}

/// A ReplicaSet, with a load balancer of the same name that the controller manages.
#[derive(Debug, Clone)]
pub struct App {
    pub name: &'static str,
    pub route: Route,
    /// The node of each replica at the start.
    pub on: Vec<usize>,
    pub budget: Option<Keeps>,
    /// The seconds that its preStop names, and what sort of preStop that is.
    pub pre_stop: u32,
    pub pre_stop_kind: PreStop,
    /// Seconds until a replacement answers, and then for which a new target is `initial`.
    pub starts_in: u32,
    pub warm_up: u32,
    pub readiness_gate: bool,
    pub reuses_addresses: bool,
    pub kind: Kind,
    /// 0 is a Classic ELB with connection draining off.
    pub delay: u32,
    pub crosses_zones: bool,
}

impl App {
    pub fn new(name: &'static str, route: Route, on: &[usize]) -> Self {
        Self {
            name,
            route,
            on: on.to_vec(),
            budget: None,
            pre_stop: 0,
            pre_stop_kind: PreStop::Sleep,
            starts_in: 5,
            warm_up: 10,
            readiness_gate: false,
            reuses_addresses: false,
            kind: Kind::Alb,
            delay: 60,
            crosses_zones: true,
        }
    }

    /// What Offramp asks of its pods.
    pub fn needed_stop_delay(&self, settings: &Settings) -> u32 {
        match self.route {
            Route::Local | Route::HostPort => 0,
            Route::Cluster => FORWARDED_STOP_DELAY,
            Route::Ip if self.kind == Kind::Nlb => settings.settle,
            Route::Ip => template::default_number("StopDelaySeconds"),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    /// Without Offramp, a plain drainer has the hook: it evicts under the budgets, and lets go.
    Hook,
    /// Without Offramp, that drainer evicts at the warning.
    Spot,
    /// `offramp drain`, or else `kubectl drain`. If that succeeds, the instance is terminated.
    ByHand,
    /// The node stays, cordoned.
    Kubectl,
    /// As `Kubectl`, and then Auto Scaling scales it in.
    Upgrade,
    Autoscaler,
    /// Karpenter deletes the Node with no taint before.
    Expiry,
    /// Karpenter taints the Node, and deletes it once its replacement is Ready.
    Drift,
}

impl Way {
    pub const ALL: [Self; 8] = [
        Self::Hook,
        Self::Spot,
        Self::ByHand,
        Self::Kubectl,
        Self::Upgrade,
        Self::Autoscaler,
        Self::Expiry,
        Self::Drift,
    ];

    pub fn is_karpenters(self) -> bool {
        matches!(self, Self::Expiry | Self::Drift)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Leaver {
    pub node: usize,
    pub way: Way,
    /// In seconds from the start.
    pub at: u32,
}

/// What goes wrong, for the first so many seconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trouble {
    /// Calls to AWS and to the API server fail, and invocations are killed.
    Faults(u32),
    SlowController(u32),
    ControllerDown(u32),
}

/// The seconds that health checks take to change their verdict.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct HealthChecks {
    pub fail_in: u32,
    pub pass_in: u32,
}

impl HealthChecks {
    pub const QUICK: Self = Self { fail_in: 10, pass_in: 10 };
    /// A target group's defaults: a check every 30 s, of which two must fail or five pass.
    pub const AWS_DEFAULTS: Self = Self { fail_in: 60, pass_in: 150 };
}

/// The stack's, in seconds.
#[derive(Debug, Clone, Copy)]
pub struct Settings {
    /// `NlbSettleSeconds`.
    pub settle: u32,
    pub max_drain: u32,
    pub last_target_wait: u32,
    /// The gate's caps.
    pub max_hold: u32,
    pub autoscaler_hold: u32,
}

impl Settings {
    pub fn defaults() -> Self {
        Self {
            settle: template::default_number("NlbSettleSeconds"),
            max_drain: template::default_number("MaxDrainSeconds"),
            last_target_wait: template::default_number("LastTargetWaitSeconds"),
            max_hold: template::default_number("GateMaxHoldSeconds"),
            autoscaler_hold: template::default_number("GateAutoscalerHoldSeconds"),
        }
    }

    /// For load balancers that are quicker than AWS's defaults make them.
    fn quick(settle: u32) -> Self {
        Self { settle, max_drain: 600, ..Self::defaults() }
    }

    /// From a target's deregistration until it has left.
    pub(super) fn wait(&self, kind: Kind, delay: u32) -> u32 {
        if kind == Kind::Nlb { delay.max(self.settle) } else { delay }
    }

    /// The longest that the gate holds a node which leaves this way.
    pub fn cap(&self, way: Way) -> u32 {
        if way == Way::Autoscaler { self.autoscaler_hold.min(self.max_hold) } else { self.max_hold }
    }
}

#[derive(Debug, Clone)]
pub struct Plot {
    /// It picks the faults, and the phase of drain's schedule.
    pub seed: u64,
    /// They are dealt out to the zones in turn.
    pub nodes: usize,
    pub zones: usize,
    pub apps: Vec<App>,
    pub leavers: Vec<Leaver>,
    /// Seconds from when a leaver's replacement is launched until it is Ready.
    pub boots_in: u32,
    /// Without it, a pod's replacement has to wait for a new node.
    pub has_room: bool,
    pub health_checks: HealthChecks,
    pub settings: Settings,
    pub has_gate: bool,
    /// The apps are Deployments, in a namespace with the label `offramp/surge=true`.
    pub asks_for_surges: bool,
    pub trouble: Option<Trouble>,
}

impl Plot {
    /// `leavers` are each a node, its way and its time.
    pub fn new(nodes: usize, apps: &[App], leavers: &[(usize, Way, u32)]) -> Self {
        Self {
            seed: 0,
            nodes,
            zones: 1,
            apps: apps.to_vec(),
            leavers: leavers.iter().map(|&(node, way, at)| Leaver { node, way, at }).collect(),
            boots_in: 45,
            has_room: true,
            health_checks: HealthChecks::QUICK,
            settings: Settings::quick(40),
            has_gate: true,
            asks_for_surges: false,
            trouble: None,
        }
    }

    pub fn of_seed(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let nodes = rng.usize(3..=6);
        let mut plot = Self {
            seed,
            nodes,
            zones: rng.usize(1..=3),
            apps: Vec::new(),
            leavers: leavers(nodes, rng),
            boots_in: rng.u32(30..70),
            has_room: !one_in(6, rng),
            health_checks: HealthChecks::QUICK,
            settings: Settings::quick(pick(rng, [20, 40])),
            has_gate: !one_in(6, rng),
            asks_for_surges: false,
            trouble: trouble(rng),
        };
        if one_in(6, rng) {
            (plot.health_checks, plot.settings) = (HealthChecks::AWS_DEFAULTS, Settings::defaults());
            plot.boots_in = rng.u32(60..150);
        }
        for name in ["web", "api"].into_iter().take(rng.usize(1..=2)) {
            let app = app(name, &plot, rng);
            plot.apps.push(app);
        }
        plot
    }

    /// Every pod has the stop delay that it needs.
    pub fn with_stop_delays(mut self) -> Self {
        for app in &mut self.apps {
            app.pre_stop = app.pre_stop.max(app.needed_stop_delay(&self.settings));
            app.pre_stop_kind = PreStop::Sleep;
        }
        self
    }

    /// The stop delays, and surges too.
    pub fn with_both_labels(self) -> Self {
        Self { asks_for_surges: true, ..self.with_stop_delays() }
    }

    /// For a storm that gives the leavers pods of its own. So many nodes stay, and have all the apps' pods. The
    /// leavers are still targets of the apps' load balancers.
    pub(super) fn with_apps_aside(mut self, staying: usize) -> Self {
        self.nodes = self.leavers.len() + staying;
        for app in &mut self.apps {
            app.on = (self.leavers.len()..self.nodes).take(app.on.len()).collect();
        }
        self
    }

    /// The longest that a node has to wait for the apps' load balancers.
    pub(super) fn longest_wait(&self) -> u32 {
        let by_instance = self.apps.iter().filter(|app| app.route != Route::Ip);
        by_instance.map(|app| self.settings.wait(app.kind, app.delay)).max().unwrap_or(0)
    }

    pub fn has_aws_defaults(&self) -> bool {
        self.health_checks == HealthChecks::AWS_DEFAULTS
    }
}

pub(super) fn pick<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}

pub(super) fn one_in(count: u8, rng: &mut Rng) -> bool {
    rng.u8(..count) == 0
}

/// The first nodes. A fleet mostly loses its nodes in one way, and often close together.
fn leavers(nodes: usize, rng: &mut Rng) -> Vec<Leaver> {
    let (usual, span) = (pick(rng, Way::ALL), pick(rng, [1, 20, 120]));
    let mut leavers = Vec::new();
    for node in 0..rng.usize(1..nodes.min(4)) {
        let way = if one_in(4, rng) { pick(rng, Way::ALL) } else { usual };
        leavers.push(Leaver { node, way, at: rng.u32(..span) });
    }
    leavers
}

fn trouble(rng: &mut Rng) -> Option<Trouble> {
    let length = rng.u32(30..180);
    match rng.u8(..8) {
        0 | 1 => Some(Trouble::Faults(length)),
        2 => Some(Trouble::SlowController(length)),
        3 => Some(Trouble::ControllerDown(length)),
        _ => None,
    }
}

fn app(name: &'static str, plot: &Plot, rng: &mut Rng) -> App {
    let route =
        pick(rng, [Route::Local, Route::Local, Route::Cluster, Route::HostPort, Route::Ip, Route::Ip]);
    let mut app = App::new(name, route, &placement(route, plot.nodes, rng));
    app.kind = pick(rng, [Kind::Alb, Kind::Alb, Kind::Nlb, Kind::Classic]);
    if route == Route::Ip && app.kind == Kind::Classic {
        app.kind = Kind::Nlb;
    }
    app.crosses_zones = app.kind == Kind::Alb || rng.bool();
    (app.delay, app.warm_up) = if plot.has_aws_defaults() {
        (300, rng.u32(30..90))
    } else {
        (pick(rng, [10, 30, 60]), rng.u32(5..25))
    };
    // As Kubernetes makes them.
    if app.kind == Kind::Classic && one_in(4, rng) {
        app.delay = 0;
    }

    app.budget = pick(rng, [None, Some(Keeps::MinAvailable(1)), Some(Keeps::MaxUnavailable(1))]);
    // One that keeps the only replica would block every drain for good.
    if app.on.len() == 1 && app.budget == Some(Keeps::MinAvailable(1)) {
        app.budget = None;
    }
    app.starts_in = rng.u32(3..20);
    app.readiness_gate = route == Route::Ip && rng.bool();
    app.reuses_addresses = one_in(3, rng);

    let enough = app.needed_stop_delay(&plot.settings);
    app.pre_stop = pick(rng, if route.is_tied() { [0, 0, 0, 0, 15] } else { [0, 2, enough, enough, enough] });
    app.pre_stop_kind = match (app.pre_stop, rng.u8(..8)) {
        (0, 0 | 1) => PreStop::WaitShutdown,
        (1.., 0) => PreStop::MissingSleep,
        (1.., 1) => PreStop::ExecSleep,
        _ => PreStop::Sleep,
    };
    app
}

/// The first nodes are those that leave, so most apps have a pod there.
fn placement(route: Route, nodes: usize, rng: &mut Rng) -> Vec<usize> {
    let mut on = Vec::from_iter(0..nodes);
    if one_in(3, rng) {
        rng.shuffle(&mut on);
    }
    on.truncate(rng.usize(1..=nodes.min(4)));
    if route != Route::HostPort && one_in(4, rng) {
        on.push(on[0]);
    }
    on
}
