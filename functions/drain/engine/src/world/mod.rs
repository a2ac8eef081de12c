//! For tests: a small world that drives the [`Board`](super::board::Board), a second at a time and with no SDK.
//!
//! It has load balancers, a cluster with its controllers, the gate, the table and the tools that drain nodes.
//! Every call is answered at once. Rate limits, latency and real programs are for the `tests` crate.

pub(crate) mod balancers;
pub(crate) mod cluster;
pub(crate) mod operator;
pub(crate) mod runner;

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Reason, Record, Service, Terms},
    ec2::Tags,
    ids::InstanceId,
    node::Pod,
    seconds,
    settings::Settings,
};

use self::{
    balancers::Group,
    cluster::Cluster,
    runner::{Run, Table},
};
use crate::{
    action::{Action, Finished},
    cases::{at, settings},
};

/// Well after the epoch, which some clocks take for "never".
pub(crate) const START: u32 = 86_400;

type Picks = Box<dyn Fn(&Action) -> bool>;

pub(crate) struct World {
    pub now: Timestamp,
    pub settings: Settings,
    pub cluster: Cluster,
    pub groups: BTreeMap<String, Group>,
    pub table: Table,
    pub instance_tags: Tags,
    /// Of the Auto Scaling group, which is the cluster's only one.
    pub terms: Terms,
    /// How many seconds it takes to list a namespace's pods.
    pub pods_take: u32,
    /// The function's invocation, and each `offramp drain`.
    pub function: Option<Run>,
    pub commands: Vec<Run>,
    /// The turn of the latest drain by hand.
    pub turns: u64,
    /// A killed invocation's lease lasts until then.
    pub lease_free: Timestamp,
    pub fails: Option<Picks>,
    pub kills: Option<Picks>,
    /// Every call that was made.
    pub calls: Vec<Action>,
    /// The outcomes that the metrics counted.
    pub finished: Vec<Finished>,
}

/// Setting the scene.
impl World {
    pub(crate) fn new(nodes: &[&str]) -> Self {
        let mut settings = settings();
        settings.cluster = Some("prod".into());
        Self {
            now: at(START),
            settings,
            cluster: Cluster::new(nodes),
            groups: BTreeMap::new(),
            table: Table::default(),
            instance_tags: Tags::new(),
            function: None,
            commands: Vec::new(),
            turns: 0,
            terms: Terms::default(),
            pods_take: 0,
            lease_free: at(0),
            fails: None,
            kills: None,
            calls: Vec::new(),
            finished: Vec::new(),
        }
    }

    /// Nodes `a` to `d` in the target group `web`, with a pod of its `Local` Service on `a` and on `b`.
    pub(crate) fn web(delay: u32) -> Self {
        Self::new(&["a", "b", "c", "d"]).service("web", delay).pod("web", "a").pod("web", "b")
    }

    pub(crate) fn set(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        self
    }

    /// A target group that no controller manages, on a port that nothing in the cluster explains.
    pub(crate) fn target_group(mut self, name: &str, delay: u32, nodes: &[&str]) -> Self {
        let mut group = Group::new(name, delay, 30_000 + u16::try_from(self.groups.len()).unwrap());
        nodes.iter().for_each(|node| group.register(node, at(0)));
        self.groups.insert(name.into(), group);
        self
    }

    /// A `Local` Service for the pods of that name, and the controller's target group of every Node.
    pub(crate) fn service(self, name: &str, delay: u32) -> Self {
        let nodes = Vec::from_iter(self.cluster.hosts.keys().cloned());
        let mut world = self.target_group(name, delay, &Vec::from_iter(nodes.iter().map(String::as_str)));
        let group = world.groups.get_mut(name).unwrap();
        group.managed = true;
        world.cluster.services.push(Service {
            selector: [("app".into(), name.into())].into(),
            node_ports: vec![group.port],
            ..Service::default()
        });
        world
    }

    /// The controller's target group of that app's pods, as they are now.
    pub(crate) fn ip_group(self, app: &str, delay: u32) -> Self {
        let mut world = self.target_group(app, delay, &[]);
        let group = world.groups.get_mut(app).unwrap();
        (group.managed, group.app) = (true, Some(app.into()));
        group.tick(&world.cluster, at(0));
        group.dark = 0;
        world
    }

    pub(crate) fn with_group(mut self, name: &str, change: impl FnOnce(&mut Group)) -> Self {
        change(self.groups.get_mut(name).unwrap());
        self
    }

    /// It is named `<app>-<node>`, and its ReplicaSet replaces it.
    pub(crate) fn pod(self, app: &str, node: &str) -> Self {
        self.pod_that(app, node, |_| ())
    }

    pub(crate) fn pod_that(mut self, app: &str, node: &str, change: impl FnOnce(&mut Pod)) -> Self {
        change(self.cluster.add_pod(app, node, at(0)));
        self
    }

    /// A PodDisruptionBudget that keeps so many of the app's pods.
    pub(crate) fn budget(mut self, app: &str, keeps: u32) -> Self {
        self.cluster.budgets.insert(app.into(), keeps);
        self
    }

    /// From now on, these calls fail.
    pub(crate) fn fail(&mut self, picks: impl Fn(&Action) -> bool + 'static) -> &mut Self {
        self.fails = Some(Box::new(picks));
        self
    }

    pub(crate) fn heal(&mut self) -> &mut Self {
        self.fails = None;
        self
    }

    /// The function is killed once, just after such a call.
    pub(crate) fn kill_after(&mut self, picks: impl Fn(&Action) -> bool + 'static) -> &mut Self {
        self.kills = Some(Box::new(picks));
        self
    }
}

/// Letting time pass, and looking at what happened. Times are seconds from the start.
impl World {
    pub(crate) fn wait(&mut self, length: u32) -> &mut Self {
        for _ in 0..length {
            self.now = Timestamp::from_second(self.now.as_second() + 1).unwrap();
            self.cluster.tick(self.now);
            self.groups.values_mut().for_each(|group| group.tick(&self.cluster, self.now));
            self.run_drainers();
            if self.now.as_second() % 60 == 30 {
                self.run_upkeep();
            }
            self.run_boards();
        }
        self
    }

    #[track_caller]
    pub(crate) fn until(&mut self, happened: impl Fn(&Self) -> bool) -> &mut Self {
        while !happened(self) {
            assert!(self.second() < 9000, "it never happened: {:#?}", self.table);
            self.wait(1);
        }
        self
    }

    /// Until nobody has anything left to do.
    #[track_caller]
    pub(crate) fn rest(&mut self) -> &mut Self {
        self.wait(1).until(|it| {
            let is_drained = it.cluster.hosts.values().any(|host| host.drainer.is_some());
            !is_drained && it.function.is_none() && it.commands.is_empty() && it.table.inbox().is_empty()
        })
    }

    pub(crate) fn second(&self) -> i64 {
        Self::since_start(self.now)
    }

    pub(crate) fn since_start(time: Timestamp) -> i64 {
        time.duration_since(at(START)).as_secs()
    }

    pub(crate) fn instance(&self, node: &str) -> InstanceId {
        self.cluster.hosts[node].instance.clone()
    }

    pub(crate) fn node(&self, name: &str) -> &offramp_model::node::Node {
        &self.cluster.hosts[name].node
    }

    pub(crate) fn records(&self, node: &str) -> Vec<&Record> {
        self.table.records.get(&self.instance(node)).into_iter().flatten().map(|(it, _)| it).collect()
    }

    #[track_caller]
    pub(crate) fn record(&self, node: &str) -> &Record {
        self.records(node).pop().expect("it has a record")
    }

    pub(crate) fn reason(&self, node: &str) -> Option<Reason> {
        let record = self.records(node).pop()?;
        // A story that fails shows this.
        println!("{node}: {:?}, {:?}, {:?}", record.reason, record.warnings, record.blockers);
        record.reason
    }

    /// Whether one of its warnings has all of these words.
    pub(crate) fn warns(&self, node: &str, words: &[&str]) -> bool {
        self.record(node).warnings.iter().any(|line| words.iter().all(|word| line.contains(word)))
    }

    /// When its hook was completed.
    pub(crate) fn released(&self, node: &str) -> Option<i64> {
        self.cluster.hosts[node].released.as_ref().map(|(at, _)| Self::since_start(*at))
    }

    /// The target groups that could reach it when its hook was completed.
    pub(crate) fn released_while_in(&self, node: &str) -> &[String] {
        self.cluster.hosts[node].released.as_ref().map_or(&[], |(_, groups)| groups)
    }

    /// When the pod was told to stop.
    pub(crate) fn stopped(&self, pod: &str) -> Option<i64> {
        self.cluster.stops.get(pod).map(|stop| Self::since_start(stop.at))
    }

    /// The pods that were told to stop while their node's target still led to them.
    pub(crate) fn cut(&self) -> Vec<String> {
        self.cluster.stops.iter().filter(|(_, stop)| stop.in_traffic).map(|(pod, _)| pod.clone()).collect()
    }

    /// For how many seconds the target group had no healthy target.
    pub(crate) fn dark(&self, group: &str) -> u32 {
        self.groups[group].dark
    }

    pub(crate) fn count(&self, picks: impl Fn(&Action) -> bool) -> usize {
        self.calls.iter().filter(|it| picks(it)).count()
    }

    pub(crate) fn reaching(&self, node: &str) -> Vec<String> {
        let reaches = |group: &&Group| group.reaches(node, self.settle(), self.now);
        self.groups.values().filter(reaches).map(|group| group.id.name().to_owned()).collect()
    }

    /// An NLB lags for a little less than we allow it.
    pub(crate) fn settle(&self) -> SignedDuration {
        self.settings.nlb_settle - seconds(1)
    }
}
