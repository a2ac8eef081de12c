//! A pool of Nodes that is drained by hand at a pace, on the paused clock, at AWS's rate limits.

use offramp_drain::fleet::{self, Drained, Fleet};
use offramp_engine::{board::Board, fleet::Pace};
use offramp_model::ids::InstanceId;

use crate::{
    kubernetes::paused::{ApiServer, Pod},
    sim::Kind,
    sleep,
    stack::Stack,
    storms::{HealthChecks, traffic::requests::Requests},
};

/// How long each pod takes to stop.
pub const GRACE: u32 = 30;

pub struct Pool {
    pub stack: Stack,
    pub cluster: ApiServer,
    /// Those to drain.
    pub nodes: Vec<String>,
}

pub struct Run {
    pub drained: Drained,
    pub seconds: f64,
    pub most_under_way: usize,
}

impl Pool {
    /// These Nodes and `others` are in each target group, of which the first is `web-0`. Each has a pod behind that.
    pub fn new(nodes: usize, others: usize, groups: u16, delay: i64) -> Self {
        let stack = Stack::in_process();
        let mut all = Vec::from_iter((0..nodes + others).map(|_| stack.world().launch()));
        let cluster = ApiServer::serve(&stack);
        for index in 0..groups {
            let mut world = stack.world();
            let group = world.add_balancer(&format!("web-{index}"), Kind::Alb, delay).tagged();
            all.iter().for_each(|node| _ = group.register(node, 30_000 + index));
        }
        cluster.state().add_service("web", 30_000);
        for node in &all {
            cluster.add_pod(node, Pod { name: format!("web-{node}"), ..Pod::slow("web", GRACE) });
        }
        all.truncate(nodes);
        Self { stack, cluster, nodes: all }
    }

    /// As `offramp drain` with these flags, of which an empty one is not given. Ctrl-C comes after `stop` seconds.
    pub async fn drain(&self, max_unavailable: &str, keep_healthy: &str, stop: Option<f64>) -> Run {
        let nodes = Vec::from_iter(self.nodes.iter().map(String::as_str));
        drain(&self.stack, &nodes, Pace::new(max_unavailable.parse().ok(), keep_healthy.parse().ok()), stop)
            .await
    }

    /// Does the work under the model of requests, and gives how many were lost meanwhile.
    pub async fn under_requests<T>(&self, work: impl Future<Output = T>) -> (T, f64) {
        let mut requests = Requests::new(HealthChecks::QUICK);
        let clients = async {
            loop {
                let next_look = requests.look(&self.cluster.state(), &mut self.stack.world());
                self.cluster.next_change(next_look).await;
            }
        };
        let result = tokio::select! { biased; result = work => result, never = clients => never };
        requests.look(&self.cluster.state(), &mut self.stack.world());
        (result, requests.lost())
    }

    /// In `web-0`.
    pub fn healthy(&self) -> usize {
        self.stack
            .world()
            .balancer("web-0")
            .targets
            .values()
            .filter(|it| it.healthy && it.deregistered.is_none())
            .count()
    }

    /// The pods that were told to stop while a load balancer could still reach them.
    pub fn stopped_in_traffic(&self) -> usize {
        let state = self.cluster.state();
        state.pods().iter().filter_map(|it| it.stop.as_ref()).filter(|it| !it.in_traffic.is_empty()).count()
    }
}

pub async fn drain(stack: &Stack, nodes: &[&str], pace: Pace, stop: Option<f64>) -> Run {
    let (offramp, began) = (stack.offramp("operator"), tokio::time::Instant::now());
    let instances: Vec<InstanceId> = nodes.iter().map(|it| it.parse().expect("an id")).collect();
    let pool = fleet::Pool::read(&offramp, &instances).await.expect("EC2 answers");
    let fleet = Fleet::read(&offramp, &pool, pace).await.expect("the reads work");
    let mut board = Board::new(offramp.settings.clone());
    board.keep_last();
    let cancelled = async {
        match stop {
            Some(seconds) => sleep(seconds).await,
            None => std::future::pending().await,
        }
    };
    // By the table, and not by the rota's own count.
    let mut most_under_way = 0;
    let count = |_: &Board, _| {
        let world = stack.world();
        let turns = world
            .table
            .range(("by-hand".to_owned(), String::new())..)
            .take_while(|((pk, _), _)| pk == "by-hand");
        most_under_way = most_under_way.max(turns.count());
    };
    let drained =
        fleet::drain(&offramp, fleet, board, cancelled, count, |_| {}).await.expect("the drain ends");
    Run { drained, seconds: began.elapsed().as_secs_f64(), most_under_way }
}
