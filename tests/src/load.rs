//! Many nodes leaving many groups, on the paused clock, at AWS's rate limits.

use std::sync::{Arc, Mutex};

use offramp_model::{
    drain::{Api, Health, Outcome, Removal},
    ids::InstanceId,
    rate::Urgency,
};
use offramp_shared::{Offramp, aws::AwsError};
use tokio::sync::Semaphore;

use crate::{
    kubernetes::paused::{ApiServer, Budget, Pod},
    sim::Kind,
    sleep,
    stack::Stack,
};

pub const DELAY: i64 = 300;
/// How long a pod takes to stop, and a budget to yield once an eviction has met it.
const POD_STOP: u32 = 30;
const BUDGET_WAIT: u32 = 20;
const STOP_DELAY: u32 = 15;
const RIVAL_GAP: f64 = 1.0 / 3.0;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cluster {
    None,
    Nodes,
    /// Its controller deregisters labelled Nodes while we do.
    WithController,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Load {
    pub nodes: usize,
    /// Those that the nodes are in.
    pub groups: usize,
    pub all_groups: usize,
    pub kind: Kind,
    /// On each node, a tenth of them under a budget.
    pub pods: usize,
    /// The groups' targets are those pods, which have a stop delay and no budget.
    pub by_ip: bool,
    /// Seconds from one notice to the next.
    pub gap: f64,
    /// Seconds from the first notice to the schedule's next run.
    pub phase: f64,
    pub cluster: Cluster,
}

#[derive(Debug, Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Measured {
    /// The worst node's, from notice to completion.
    pub seconds: f64,
    pub elb_calls: usize,
    pub clean: usize,
    pub forced: usize,
    /// Hooks that timed out, and drains called clean that were not.
    pub lost: usize,
    /// Of a second client's three calls a second.
    pub rival_throttled_percent: f64,
    /// The most target group calls in any minute.
    pub busiest_minute: usize,
    /// To the API server: all of them, and the most in any second.
    pub api_calls: usize,
    pub busiest_api_second: usize,
    pub table_calls: usize,
    pub largest_item: usize,
}

pub struct Run {
    pub stack: Stack,
    pub nodes: Vec<String>,
    pub cluster: Option<ApiServer>,
    load: Load,
    rival: Arc<Mutex<Vec<bool>>>,
}

impl Load {
    pub fn new(nodes: usize, groups: usize, gap: f64) -> Self {
        Self {
            nodes,
            groups,
            all_groups: groups,
            kind: Kind::Alb,
            pods: 0,
            by_ip: false,
            gap,
            phase: 30.0,
            cluster: Cluster::None,
        }
    }

    /// Two more nodes stay in every group. In a cluster, the groups that the leaving nodes are in are tagged as its own.
    pub fn set_up(self) -> Run {
        let stack = Stack::in_process();
        let mut nodes: Vec<String> = (0..self.nodes + 2).map(|_| stack.world().launch()).collect();
        let mut names = fastrand::Rng::with_seed(1);
        for index in 0..self.all_groups {
            let members =
                if index % (self.all_groups / self.groups) == 0 { &nodes[..] } else { &nodes[self.nodes..] };
            // As long, and as hard to compress, as the names that the controller makes.
            let name =
                format!("k8s-{:08x}-{:08x}-{:010x}", names.u32(..), names.u32(..), names.u64(..1 << 40));
            let mut world = stack.world();
            let group = world.add_balancer(&name, self.kind, DELAY);
            if members.len() > 2 && self.cluster != Cluster::None {
                group.tagged();
            }
            members
                .iter()
                .filter(|_| !self.by_ip)
                .for_each(|node| _ = group.register(node, 30_000 + index as u16));
        }
        let staying = nodes.split_off(self.nodes);

        let (sim, rival) = (stack.sim.clone(), Arc::new(Mutex::new(Vec::new())));
        let answers = rival.clone();
        tokio::spawn(async move {
            loop {
                answers.lock().expect("the answers").push(sim.world().rival_call("DescribeTargetHealth"));
                sleep(RIVAL_GAP).await;
            }
        });
        let cluster = (self.cluster != Cluster::None).then(|| ApiServer::serve(&stack));
        if let Some(cluster) = &cluster {
            if self.by_ip {
                let groups = Vec::from_iter(stack.world().balancers.keys().cloned());
                add_target_pods(cluster, &groups, &nodes, self.pods);
                add_target_pods(cluster, &groups, &staying, groups.len());
                groups.iter().for_each(|group| cluster.bind_pods(group, group));
            } else if self.pods > 0 {
                add_pods(cluster, &nodes, self.pods);
            }
            if self.cluster == Cluster::WithController {
                cluster.start_controller();
            }
        }
        Run { stack, nodes, load: self, cluster, rival }
    }
}

fn add_pods(cluster: &ApiServer, nodes: &[String], each: usize) {
    for node in nodes {
        cluster.state().budgets.push(Budget::over(node));
        for index in 0..each {
            let pod = Pod::slow(&format!("{node}-{index}"), POD_STOP);
            cluster.add_pod(node, if index % 10 == 0 { Pod { app: node.clone(), ..pod } } else { pod });
        }
    }
    cluster.state().intercept(|state, request| {
        let yields_at = state.now() + f64::from(BUDGET_WAIT);
        let met =
            state.budgets.iter_mut().find(|it| request.is_eviction() && request.name.starts_with(&it.app))?;
        met.yields_at = met.yields_at.min(yields_at);
        None
    });
}

/// Deals them out to the groups in turn, so that every node is in as many as it can be.
fn add_target_pods(cluster: &ApiServer, groups: &[String], nodes: &[String], each: usize) {
    let places = nodes.iter().flat_map(|node| (0..each).map(move |index| (node, index)));
    for ((node, index), app) in places.zip(groups.iter().cycle().cloned()) {
        let pod = Pod::slow(&format!("{node}-{index}"), POD_STOP);
        cluster.add_pod(node, Pod { app, pre_stop: STOP_DELAY, grace: STOP_DELAY + POD_STOP, ..pod });
    }
}

impl Run {
    /// Whether one of the node's pods was still a registered target at the end of its stop delay.
    fn stopped_a_target(&self, node: &str) -> bool {
        let Some(state) = self.cluster.as_ref().filter(|_| self.load.by_ip).map(ApiServer::state) else {
            return false;
        };
        let mut world = self.stack.world();
        let origin = world.origin;
        state.pods().iter().filter(|pod| pod.instance == node).any(|pod| {
            let left = world.balancer(&pod.app).of(&pod.address).next().and_then(|it| it.deregistered);
            let left = left.map(|at| at.duration_since(origin).as_secs_f64());
            left.zip(pod.stop.as_ref()).is_none_or(|(left, stop)| left > stop.at + f64::from(STOP_DELAY))
        })
    }

    pub async fn with_offramp(&self) -> Measured {
        self.stack.route_events("drain");
        self.stack.run_schedule(self.load.phase);
        self.scale_in(|_| {}).await;
        let mut measured = self.measure().await;
        for node in &self.nodes {
            let (release, record) = self.stack.departed(node).await;
            measured.clean += usize::from(record.outcome == Some(Outcome::Clean));
            measured.forced += usize::from(record.outcome == Some(Outcome::Forced));
            measured.lost += usize::from(
                record.outcome == Some(Outcome::Clean)
                    && (!release.still_serving.is_empty() || self.stopped_a_target(node)),
            );
        }
        measured
    }

    /// One worker for each node, as other tools do it. It is given every advantage: no Lambda timeout, no
    /// deadline, an equal part of our share with no call wasted on throttling, and only one confirming read.
    /// Its pods cost it no call, only their time.
    pub async fn with_baseline(&self) -> Measured {
        let shared = Arc::new((self.stack.offramp("operator"), Semaphore::new(4)));
        self.stack
            .world()
            .workers()
            .hooks
            .values_mut()
            .for_each(|hook| hook.heartbeat_seconds = i64::from(i32::MAX));
        let pods = if self.load.pods > 0 { BUDGET_WAIT + POD_STOP } else { 0 };
        self.scale_in(|node| {
            let (stack, shared, node) = (self.stack.clone(), shared.clone(), node.to_owned());
            tokio::spawn(async move {
                lone_worker(&shared.0, &shared.1, node.parse().expect("an id")).await.expect("no call fails");
                sleep(pods.into()).await;
                stack.world().complete_by_hand(&node);
            });
        })
        .await;
        self.measure().await
    }

    async fn scale_in(&self, then: impl Fn(&str)) {
        for node in &self.nodes {
            self.stack.world().scale_in(node);
            then(node);
            if self.load.gap > 0.0 {
                sleep(self.load.gap).await;
            }
        }
    }

    async fn measure(&self) -> Measured {
        while self.stack.world().releases.len() < self.nodes.len() {
            sleep(1.0).await;
        }
        let api_calls =
            self.cluster.as_ref().map(|it| Vec::from_iter(it.state().requests.iter().map(|it| it.at)));
        let api_calls = api_calls.unwrap_or_default();
        let (world, rival) = (self.stack.world(), self.rival.lock().expect("the answers"));
        // Tags count against the target groups' limit too. No load has a Classic ELB, whose limit is apart.
        let is_v2 =
            |action: &str| action.starts_with("elasticloadbalancing:") && !action.ends_with("LoadBalancers");
        let v2_calls = world.calls.iter().filter(|call| is_v2(&call.action));
        let v2_calls =
            Vec::from_iter(v2_calls.map(|call| call.at.duration_since(world.origin).as_secs_f64()));
        Measured {
            seconds: world.releases.iter().map(|release| release.seconds).fold(0.0, f64::max),
            elb_calls: world.count("elasticloadbalancing:"),
            lost: world.releases.iter().filter(|release| !release.completed).count(),
            rival_throttled_percent: 100.0 * rival.iter().filter(|passed| !**passed).count() as f64
                / rival.len() as f64,
            busiest_minute: busiest(&v2_calls, 60.0),
            api_calls: api_calls.len(),
            busiest_api_second: busiest(&api_calls, 1.0),
            table_calls: world.count("dynamodb:"),
            largest_item: world.largest_item,
            ..Measured::default()
        }
    }
}

/// The most of these times, which are in order, that fall within any `window` seconds.
fn busiest(times: &[f64], window: f64) -> usize {
    // Keeps rounding from counting a call that is exactly a window later.
    let within =
        |(index, first): (usize, &f64)| times[index..].partition_point(|at| *at < first + window - 1e-6);
    times.iter().enumerate().map(within).max().unwrap_or(0)
}

/// `turns` has the workers queue for the rate limit, group by group.
async fn lone_worker(offramp: &Offramp, turns: &Semaphore, instance: InstanceId) -> Result<(), AwsError> {
    let (elb, urgency) = (&offramp.elb, Urgency::Ordinary);
    let mut left = Vec::new();
    for group in elb.list(Api::V2, offramp.settings.vpc().expect("a VPC"), urgency).await? {
        let _turn = turns.acquire().await;
        let sightings = elb.read(&group.id, &[], urgency).await?.unwrap_or_default();
        let its = sightings
            .into_iter()
            .filter(|it| it.instance.as_ref() == Some(&instance) && it.health != Health::Draining);
        let targets: Vec<_> = its.map(|it| it.target).collect();
        if !targets.is_empty() {
            elb.deregister(&group.id, &[Removal { instance: instance.clone(), targets }], urgency)
                .await
                .1
                .map_or(Ok(()), Err)?;
            left.push(group.id);
        }
    }
    if let Some(last) = left.last() {
        sleep(elb.delay(last, urgency).await?.into()).await;
        elb.read(last, &[], urgency).await?;
    }
    Ok(())
}
