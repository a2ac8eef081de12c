//! Live traffic: clients, load balancers and backends that really speak HTTP on loopback.
//!
//! A load balancer sends each request to a target as the simulated AWS has it at that moment, and cuts it when
//! that target's draining ends. A backend dies with its instance, and health checks take a while to notice.

use std::{
    collections::BTreeSet,
    io,
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::Instant,
};

use crate::{
    sim::{Kind, Sim},
    sleep,
};

const REQUEST_GAP: f64 = 0.05;
const HEALTH_CHECK_GAP: f64 = 1.0;
const WATCH_GAP: f64 = 0.05;

/// Whether anything answers at a target: an instance that is running, or an address.
pub type Serves = Arc<dyn Fn(&str) -> bool + Send + Sync>;

#[derive(Debug, Clone, Copy, Default)]
pub struct Tally {
    pub sent: usize,
    pub failed: usize,
    /// The longest run of requests that all failed, in seconds.
    pub dark: f64,
}

pub struct Traffic {
    clients: JoinSet<()>,
    requests: Arc<Mutex<JoinSet<(Instant, bool)>>>,
    _servers: JoinSet<()>,
}

impl Traffic {
    /// Sends requests through every balancer. One in four takes `slow` seconds to answer.
    pub async fn start(sim: &Sim, slow: f64, serves: Serves) -> Self {
        let all = Vec::from_iter(sim.world().balancers.keys().cloned());
        Self::through(sim, &Vec::from_iter(all.iter().map(String::as_str)), slow, serves).await
    }

    pub async fn through(sim: &Sim, balancers: &[&str], slow: f64, serves: Serves) -> Self {
        let answers: Serves = {
            let sim = sim.clone();
            Arc::new(move |id| {
                sim.world().instances.get(id).is_none_or(|it| it.state == "running") && serves(id)
            })
        };
        let (mut servers, mut clients) = (JoinSet::new(), JoinSet::new());
        let backends = accept(&mut servers, move |client| backend(client, answers.clone())).await;

        let requests = Arc::new(Mutex::new(JoinSet::new()));
        for name in balancers.iter().map(|it| it.to_string()) {
            check_health(sim, &name, backends).await;
            let (checked, group) = (sim.clone(), name.clone());
            servers.spawn(async move {
                loop {
                    sleep(HEALTH_CHECK_GAP).await;
                    check_health(&checked, &group, backends).await;
                }
            });
            let (sim, requests) = (sim.clone(), requests.clone());
            let turns = AtomicUsize::new(0);
            let front = accept(&mut servers, move |client| {
                balance(client, sim.clone(), name.clone(), backends, turns.fetch_add(1, Ordering::Relaxed))
            })
            .await;
            clients.spawn(async move {
                for seconds in [slow, 0.0, 0.0, 0.0].into_iter().cycle() {
                    requests.lock().expect("the requests").spawn(async move {
                        (Instant::now(), get(TcpStream::connect(front), seconds).await)
                    });
                    sleep(REQUEST_GAP).await;
                }
            });
        }
        Self { clients, requests, _servers: servers }
    }

    /// Sends no more, and waits for those in flight.
    pub async fn stop(mut self) -> Tally {
        self.clients.shutdown().await;
        let requests = std::mem::take(&mut *self.requests.lock().expect("the requests"));
        let mut answers = requests.join_all().await;
        answers.sort();
        let outages = answers.split(|(_, ok)| *ok).filter_map(|run| Some(run.last()?.0 - run.first()?.0));
        let (failed, dark) =
            (answers.iter().filter(|(_, ok)| !ok).count(), outages.max().unwrap_or_default());
        Tally { sent: answers.len(), failed, dark: dark.as_secs_f64() }
    }
}

async fn accept<F>(servers: &mut JoinSet<()>, serve: impl Fn(TcpStream) -> F + Send + 'static) -> SocketAddr
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    let listener = TcpListener::bind("127.0.0.1:0").await.expect("a free port");
    let address = listener.local_addr().expect("an address");
    servers.spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(serve(client));
        }
    });
    address
}

/// One listener plays every backend, and is told first which.
async fn connect(backends: SocketAddr, target: &str) -> io::Result<TcpStream> {
    let mut server = TcpStream::connect(backends).await?;
    server.write_all(format!("{target}\n").as_bytes()).await.map(|()| server)
}

async fn get(connection: impl Future<Output = io::Result<TcpStream>>, seconds: f64) -> bool {
    let exchange = async {
        let (mut server, mut response) = (connection.await?, String::new());
        server.write_all(format!("GET /{seconds} HTTP/1.0\r\n\r\n").as_bytes()).await?;
        server.read_to_string(&mut response).await.map(|_| response)
    };
    exchange.await.is_ok_and(|response| response.starts_with("HTTP/1.0 200"))
}

async fn lasts(holds: impl Fn() -> bool) {
    while holds() {
        sleep(WATCH_GAP).await;
    }
}

async fn backend(client: TcpStream, answers: Serves) -> io::Result<()> {
    let (mut client, mut target, mut line) = (BufReader::new(client), String::new(), String::new());
    client.read_line(&mut target).await?;
    client.read_line(&mut line).await?;
    let seconds = line.split([' ', '/']).nth(2).and_then(|it| it.parse().ok()).unwrap_or(0.0);
    tokio::select! {
        biased;
        () = lasts(|| answers(target.trim_end())) => Ok(()),
        () = sleep(seconds) => client.write_all(b"HTTP/1.0 200 OK\r\n\r\nhello").await,
    }
}

async fn balance(
    mut client: TcpStream,
    sim: Sim,
    name: String,
    backends: SocketAddr,
    turn: usize,
) -> io::Result<()> {
    let chosen = {
        let world = sim.world();
        let balancer = &world.balancers[&name];
        let open: Vec<_> = balancer
            .targets
            .iter()
            .filter(|(_, it)| balancer.sends_to(it, world.nlb_lag, world.now))
            .collect();
        // With no healthy target, all of them get traffic.
        let any_healthy = open.iter().any(|(_, it)| it.healthy);
        let pool = Vec::from_iter(open.into_iter().filter(|(_, it)| it.healthy || !any_healthy));
        // An NLB hashes each flow. The others go round their targets.
        let pick = if balancer.kind == Kind::Nlb { fastrand::usize(..) } else { turn };
        pick.checked_rem(pool.len()).map(|index| pool[index].0.clone())
    };
    let Some(key) = chosen else {
        return client.write_all(b"HTTP/1.0 503 Service Unavailable\r\n\r\n").await;
    };
    let mut server = connect(backends, &key.0).await?;
    let in_group = || {
        let world = sim.world();
        let balancer = &world.balancers[&name];
        // An NLB leaves open connections alone.
        balancer.kind == Kind::Nlb || balancer.holds(&balancer.targets[&key], world.now)
    };
    tokio::select! {
        copied = tokio::io::copy_bidirectional(&mut client, &mut server) => copied.map(drop),
        () = lasts(in_group) => client.write_all(b"HTTP/1.0 502 Bad Gateway\r\n\r\n").await,
    }
}

async fn check_health(sim: &Sim, name: &str, backends: SocketAddr) {
    let ids = BTreeSet::from_iter(sim.world().balancer(name).targets.keys().map(|(id, _)| id.clone()));
    for id in ids {
        let healthy = get(connect(backends, &id), 0.0).await;
        sim.world().balancer(name).of(&id).for_each(|target| target.healthy = healthy);
    }
}
