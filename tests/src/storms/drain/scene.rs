//! The plot of drain's storm, and the load balancers and pods that this storm adds to it.

use fastrand::Rng;
use offramp_model::seconds;

use super::{SPOT_NOTICE, Weather, weather::Outage};
use crate::{
    kubernetes::paused::{ApiServer, Budget, Owner, Pod, Webhook},
    sim::{Hook, Kind},
    stack::Stack,
    storms::{Plot, Way, plot::one_in, stage::Stage},
};

/// In an outage, every notice comes within this many seconds.
pub(super) const NOTICES_BEFORE_OUTAGE: u32 = 5;
const STAYING: usize = 2;
/// A longer one would end most of these short drains at their deadline.
const LONGEST_DELAY: u32 = 90;

/// One of the plot's leavers, and what this storm does to it.
#[derive(Debug, Clone)]
pub(super) struct Subject {
    pub instance: String,
    pub way: Way,
    /// In seconds from the storm's start.
    pub at: u32,
    /// How long after that its hook fires. With none after a spot warning, the instance is reclaimed.
    pub hook_after: Option<u32>,
    pub lonely: Option<Lonely>,
    pub has_kubelet: bool,
}

/// A group whose only target is one leaver.
#[derive(Debug, Clone)]
pub(super) struct Lonely {
    pub group: String,
    /// The second at which it gets another.
    pub relieved: Option<u32>,
}

impl Subject {
    pub(super) fn last_cue(&self) -> u32 {
        self.at + self.hook_after.unwrap_or(if self.is_spot() { SPOT_NOTICE } else { 0 })
    }

    pub(super) fn is_spot(&self) -> bool {
        self.way == Way::Spot
    }
}

pub(super) struct Scene {
    pub stage: Stage,
    pub stack: Stack,
    /// `None` if the stack is not told of it.
    pub cluster: Option<ApiServer>,
    pub leavers: Vec<Subject>,
    pub staying: Vec<String>,
    /// When the storm starts, in the simulation's seconds, and how long its faults last.
    pub start: f64,
    pub length: u32,
    /// Of any group that there has been.
    pub longest_wait: u32,
    /// The app behind each group of instances, and its port.
    apps: Vec<(String, u16)>,
    rng: Rng,
}

/// The seed's plot, with short deadlines and only the ways in which drain empties a node itself. Also gives how
/// long the faults last.
fn recast(seed: u64, weather: Weather, rng: &mut Rng) -> (Plot, u32) {
    let mut plot = Plot::of_seed(seed).with_apps_aside(STAYING);
    plot.has_gate = false;
    // So few nodes are mostly their zone's last, which is never `clean`, and these checks need `clean` departures.
    if !seed.is_multiple_of(4) {
        plot.zones = 1;
    }
    plot.settings.settle = rng.u32(0..40);
    plot.settings.max_drain = rng.u32(60..200);
    plot.settings.last_target_wait = rng.u32(0..60);
    for app in &mut plot.apps {
        app.delay = app.delay.min(LONGEST_DELAY);
    }

    let outage = matches!(weather, Weather::Outage(_));
    let length = if outage { NOTICES_BEFORE_OUTAGE + plot.settings.max_drain } else { rng.u32(20..90) };
    for leaver in &mut plot.leavers {
        leaver.way = match rng.u8(..8) {
            0 if !outage => Way::ByHand,
            1 => Way::Spot,
            2 if !outage => Way::Spot,
            _ => Way::Hook,
        };
        leaver.at = rng.u32(0..if outage { NOTICES_BEFORE_OUTAGE } else { length });
    }
    (plot, length)
}

impl Scene {
    pub(super) async fn build(seed: u64, mut rng: Rng, weather: Weather) -> Self {
        let (mut plot, length) = recast(seed, weather, &mut rng);
        let has_cluster = rng.bool() || weather == Weather::Outage(Outage::SlowEvictions);
        if !has_cluster {
            plot.apps.clear();
        }
        let stage = Stage::build(&plot);
        stage.deploy_offramp();
        let stack = stage.stack.clone();
        if !has_cluster {
            stack.set("CLUSTER_NAME", "");
        }
        stack.set_timeout(if weather == Weather::Faults && rng.bool() { 90 } else { 900 });
        // These checks know no slow request, so the NLB takes all of its time.
        stack.world().nlb_lag = seconds(plot.settings.settle);
        if one_in(8, &mut rng) {
            drain_from_other_groups(&stack).await;
        }
        if rng.bool() {
            let theirs = Hook { heartbeat_seconds: 200, ..Hook::SOUND };
            stack.world().workers().hooks.insert("Terminate-LC-Hook".into(), theirs);
        }

        let mut leavers = Vec::new();
        for leaver in &plot.leavers {
            let hook_after = match leaver.way {
                Way::Hook => Some(0),
                Way::Spot if !matches!(weather, Weather::Outage(_)) && rng.bool() => {
                    Some(rng.u32(1..SPOT_NOTICE + 40))
                }
                _ => None,
            };
            let instance = stage.instance(leaver).to_owned();
            leavers.push(Subject {
                instance,
                way: leaver.way,
                at: leaver.at,
                hook_after,
                lonely: None,
                has_kubelet: true,
            });
        }
        let start = stage.cluster.state().now();
        let mut scene = Self {
            stack,
            cluster: has_cluster.then(|| stage.cluster.clone()),
            staying: stage.nodes[leavers.len()..].to_vec(),
            leavers,
            start,
            length,
            longest_wait: plot.longest_wait(),
            apps: Vec::new(),
            rng,
            stage,
        };
        scene.furnish();
        scene
    }

    fn furnish(&mut self) {
        for _ in 0..self.rng.usize(1..5) {
            self.add_group(None);
        }
        if one_in(3, &mut self.rng) {
            self.add_lonely_group();
        }
        let Some(cluster) = self.cluster.clone() else { return };
        self.add_wrong_hints(&cluster);
        for leaver in self.leavers.clone() {
            self.add_pods(&cluster, &leaver);
        }
        for leaver in &mut self.leavers {
            // A controller takes a NotReady Node out, which would leave the guard nothing to keep.
            if one_in(12, &mut self.rng) && leaver.lonely.is_none() {
                cluster.state().lose_kubelet(&leaver.instance);
                leaver.has_kubelet = false;
            }
        }
        if one_in(4, &mut self.rng) {
            self.add_ingress(&cluster);
        }
    }

    /// An empty group, which the cluster may manage and a Service may explain. Gives its name and its port.
    fn new_group(&mut self, may_be_by_ip: bool) -> (String, u16) {
        let (rng, number) = (&mut self.rng, self.apps.len());
        let (name, app) = (format!("group-{:08x}", rng.u32(..)), format!("app-{number:02}"));
        let port = 30_000 + 2 * number as u16;
        let kind = [Kind::Alb, Kind::Nlb, Kind::Classic][rng.usize(..3)];
        let delay = [0, 0, 15, 30, 90][rng.usize(..5)];
        self.longest_wait = self.longest_wait.max(self.stage.plot.settings.wait(kind, delay));

        let mut cluster = self.cluster.as_ref().map(ApiServer::state);
        let mut world = self.stack.world();
        let group = world.add_balancer(&name, kind, delay.into());
        (group.by_ip, group.instance_port) =
            (may_be_by_ip && kind != Kind::Classic && rng.u8(..4) == 0, port);
        if let Some(cluster) = &mut cluster {
            match rng.u8(..4) {
                0 => {}
                1 if kind != Kind::Classic => cluster.bind(&group.arn()),
                _ => _ = group.tagged(),
            }
            if rng.u8(..4) > 0 {
                cluster.add_service(&app, port);
            }
        }
        self.apps.push((app, port));
        (name, port)
    }

    /// One that is made during the storm holds only the instances that have yet to begin leaving.
    pub(super) fn add_group(&mut self, second: Option<u32>) {
        let (name, port) = self.new_group(true);
        let in_service = self.leavers.iter().filter(|it| Some(it.at) > second).map(|it| &it.instance);
        let mut world = self.stack.world();
        for instance in in_service.chain(&self.staying) {
            let address = world.instance(instance).address.clone();
            let group = world.balancer(&name);
            let id = if group.by_ip { &address } else { instance };
            (0..self.rng.u16(0..3)).for_each(|offset| _ = group.register(id, port + offset));
        }
    }

    fn add_lonely_group(&mut self) {
        let (group, port) = self.new_group(false);
        let leaver = &mut self.leavers[0];
        self.stack.world().balancer(&group).register(&leaver.instance, port);
        leaver.lonely =
            Some(Lonely { group, relieved: self.rng.bool().then(|| self.rng.u32(0..self.length)) });
    }

    /// Gives a lonely group its second target, when that is due.
    pub(super) fn relieve(&self, second: u32) {
        for lonely in self.leavers.iter().flat_map(|it| &it.lonely).filter(|it| it.relieved == Some(second)) {
            if let Some(group) = self.stack.world().balancers.get_mut(&lonely.group) {
                group.register(&self.staying[0], group.instance_port);
            }
        }
    }

    /// A tag on a group that holds no leaver, and a binding for a group that is gone.
    fn add_wrong_hints(&mut self, cluster: &ApiServer) {
        if self.rng.u8(..4) == 0 {
            self.stack.world().add_balancer("decoy", Kind::Alb, 0).tagged().with(&[&self.staying[0]]);
            let gone = self.stack.world().add_balancer("gone", Kind::Alb, 0).arn();
            self.stack.world().balancers.remove("gone");
            cluster.state().bind(&gone);
        }
    }

    fn add_pods(&mut self, cluster: &ApiServer, leaver: &Subject) {
        let rng = &mut self.rng;
        for _ in 0..rng.usize(0..4) {
            let name = format!("pod-{:03}", cluster.state().pods().len());
            let grace = [5, 30, 30, 1800][rng.usize(..4)];
            let mut pod =
                Pod { grace, stops_in: rng.u32(1..25), critical: rng.u8(..8) == 0, ..Pod::new(&name) };
            let (app, port) = self.apps[rng.usize(..self.apps.len())].clone();
            let relents =
                self.start + f64::from(leaver.at + rng.u32(0..2 * self.stage.plot.settings.max_drain));
            match rng.u8(..10) {
                0 => pod.owner = Owner::Pinning,
                1 => pod.owner = Owner::DaemonSet,
                2 => pod.host_port = Some(port + 1),
                3 | 4 => cluster.state().budgets.push(Budget::until(&name, relents)),
                5 => {
                    let code = [400, 403, 429, 500][rng.usize(..4)];
                    (pod.app, pod.webhook) =
                        (app, Some(Webhook { until: relents, ..Webhook::refusing(code, "no") }));
                }
                _ => pod.app = app,
            }
            cluster.add_pod(&leaver.instance, pod);
        }
    }

    /// A DaemonSet whose pods are `ip` targets, which a controller may keep registered.
    fn add_ingress(&mut self, cluster: &ApiServer) {
        const DELAY: u32 = 15;
        self.longest_wait = self.longest_wait.max(DELAY);
        self.stack.world().add_balancer("edge", Kind::Alb, DELAY.into()).tagged();
        for instance in self.leavers.iter().map(|it| &it.instance).chain(&self.staying[..1]) {
            let pod = Pod { name: format!("ingress-on-{instance}"), ..Pod::daemon("ingress") };
            let address = cluster.add_pod(instance, pod);
            self.stack.world().balancer("edge").register(&address, 8080);
        }
        if self.rng.bool() {
            cluster.start_ip_controller("edge", "ingress");
        }
    }
}

/// Leaves a record whose groups hold none of the storm's leavers, and one of which is gone.
async fn drain_from_other_groups(stack: &Stack) {
    let [earlier, other] = [(); 2].map(|()| stack.world().launch());
    for name in ["stale", "deleted"] {
        stack.world().add_balancer(name, Kind::Alb, 0).with(&[&earlier, &other]);
    }
    let event = stack.world().scale_in(&earlier).remove(0);
    stack.invoke("drain", event).await.expect("a drain with no fault");
    stack.world().balancers.remove("deleted");
}
