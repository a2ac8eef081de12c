//! The account and the cluster that a storm passes over.

use fastrand::Rng;
use offramp_model::seconds;

use super::{SPOT_NOTICE, Weather, weather::Outage};
use crate::{
    kubernetes::paused::{ApiServer, Budget, Owner, Pod, Webhook},
    sim::{Hook, Kind},
    stack::Stack,
};

/// In an outage, every notice comes within this many seconds.
pub(super) const NOTICES_BEFORE_OUTAGE: u32 = 5;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    Hook,
    /// With no hook after it, the instance is reclaimed.
    Spot {
        hook_after: Option<u32>,
    },
    ByHand,
}

#[derive(Debug, Clone)]
pub(super) struct Leaver {
    pub instance: String,
    pub way: Way,
    /// In seconds from the storm's start.
    pub at: u32,
    pub lonely: Option<Lonely>,
}

/// A group whose only target is one leaver.
#[derive(Debug, Clone)]
pub(super) struct Lonely {
    pub group: String,
    /// The second at which it gets another.
    pub relieved: Option<u32>,
}

impl Leaver {
    pub(super) fn last_cue(&self) -> u32 {
        match self.way {
            Way::Spot { hook_after } => self.at + hook_after.unwrap_or(SPOT_NOTICE),
            _ => self.at,
        }
    }

    pub(super) fn is_spot(&self) -> bool {
        matches!(self.way, Way::Spot { .. })
    }
}

pub(super) struct Scene {
    pub stack: Stack,
    pub cluster: Option<ApiServer>,
    pub leavers: Vec<Leaver>,
    pub staying: Vec<String>,
    /// When the storm starts, in the simulation's seconds, and how long its faults last.
    pub start: f64,
    pub length: u32,
    pub max_drain: u32,
    pub last_target_wait: u32,
    /// Of any group that there has been.
    pub longest_wait: u32,
    settle: u32,
    /// The app behind each group of instances, and its port.
    apps: Vec<(String, u16)>,
    rng: Rng,
}

impl Scene {
    pub(super) async fn build(mut rng: Rng, weather: Weather) -> Self {
        let stack = Stack::in_process();
        let (settle, max_drain, last_target_wait) = (rng.u32(0..40), rng.u32(60..200), rng.u32(0..60));
        stack
            .set("NLB_SETTLE_SECONDS", settle)
            .set("MAX_DRAIN_SECONDS", max_drain)
            .set("LAST_TARGET_WAIT_SECONDS", last_target_wait);
        stack.set_timeout(if weather == Weather::Faults && rng.bool() { 90 } else { 900 });
        stack.world().nlb_lag = seconds(settle);
        if rng.u8(..8) == 0 {
            drain_from_other_groups(&stack).await;
        }
        if rng.bool() {
            let theirs = Hook { heartbeat_seconds: 200, ..Hook::SOUND };
            stack.world().workers().hooks.insert("Terminate-LC-Hook".into(), theirs);
        }

        let outage = matches!(weather, Weather::Outage(_));
        let length = if outage { NOTICES_BEFORE_OUTAGE + max_drain } else { rng.u32(20..90) };
        let leaver = |_| {
            let way = match rng.u8(..8) {
                0 if !outage => Way::ByHand,
                1 => Way::Spot { hook_after: None },
                2 if !outage => Way::Spot { hook_after: Some(rng.u32(1..SPOT_NOTICE + 40)) },
                _ => Way::Hook,
            };
            let at = rng.u32(0..if outage { NOTICES_BEFORE_OUTAGE } else { length });
            Leaver { instance: stack.world().launch(), way, at, lonely: None }
        };
        let leavers = Vec::from_iter((0..fastrand::usize(1..4)).map(leaver));
        let staying = Vec::from_iter((0..2).map(|_| stack.world().launch()));
        let needs_pods = weather == Weather::Outage(Outage::SlowEvictions);
        let cluster = (rng.bool() || needs_pods).then(|| ApiServer::serve(&stack));
        let now = stack.world().now;
        let (start, apps) = (stack.seconds(now), Vec::new());
        let mut scene = Self {
            stack,
            cluster,
            leavers,
            staying,
            start,
            length,
            max_drain,
            last_target_wait,
            longest_wait: 0,
            settle,
            apps,
            rng,
        };

        (0..scene.rng.usize(1..5)).for_each(|_| scene.add_group(None));
        if scene.rng.u8(..3) == 0 {
            scene.add_lonely_group();
        }
        if let Some(cluster) = scene.cluster.clone() {
            cluster.start_controller();
            scene.add_wrong_hints(&cluster);
            for leaver in scene.leavers.clone() {
                scene.add_pods(&cluster, &leaver);
            }
            if scene.rng.u8(..4) == 0 {
                scene.add_ingress(&cluster);
            }
        }
        scene
    }

    /// An empty group, which the cluster may manage and a Service may explain. Gives its name and its port.
    fn new_group(&mut self, may_be_by_ip: bool) -> (String, u16) {
        let (rng, number) = (&mut self.rng, self.apps.len());
        let (name, app) = (format!("group-{:08x}", rng.u32(..)), format!("app-{number:02}"));
        let port = 30_000 + 2 * number as u16;
        let kind = [Kind::Alb, Kind::Nlb, Kind::Classic][rng.usize(..3)];
        let delay = [0, 0, 15, 30, 90][rng.usize(..5)];
        self.longest_wait = self.longest_wait.max(delay).max(if kind == Kind::Nlb { self.settle } else { 0 });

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

    fn add_pods(&mut self, cluster: &ApiServer, leaver: &Leaver) {
        let rng = &mut self.rng;
        for _ in 0..rng.usize(0..4) {
            let name = format!("pod-{:03}", cluster.state().pods().len());
            let grace = [5, 30, 30, 1800][rng.usize(..4)];
            let mut pod =
                Pod { grace, stops_in: rng.u32(1..25), critical: rng.u8(..8) == 0, ..Pod::new(&name) };
            let (app, port) = self.apps[rng.usize(..self.apps.len())].clone();
            let relents = self.start + f64::from(leaver.at + rng.u32(0..2 * self.max_drain));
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
        // A controller takes a NotReady Node out, which would leave the guard nothing to keep.
        if rng.u8(..12) == 0 && leaver.lonely.is_none() {
            cluster.state().lose_kubelet(&leaver.instance);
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
