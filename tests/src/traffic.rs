//! Live traffic: clients, load balancers and backends that really speak HTTP on loopback.
//!
//! A load balancer sends each request to a target as the simulated AWS has it at that moment, and cuts it when
//! that target's draining ends. A backend dies with its instance, and health checks take a while to notice.

use std::{
    collections::BTreeMap,
    io,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use crate::{sim::Sim, sleep};

const REQUEST_GAP: f64 = 0.05;
const HEALTH_CHECK_GAP: f64 = 1.0;
const WATCH_GAP: f64 = 0.05;

/// Whether anything on the instance answers, given that it is running.
pub type Serves = Arc<dyn Fn(&str) -> bool + Send + Sync>;

#[derive(Debug, Clone, Copy, Default)]
pub struct Tally {
    pub sent: usize,
    pub failed: usize,
}

pub struct Traffic {
    clients: JoinSet<()>,
    requests: Arc<Mutex<JoinSet<bool>>>,
    _servers: JoinSet<()>,
}

impl Traffic {
    /// Sends requests through every balancer. One in four takes `slow` seconds to answer.
    pub async fn start(sim: &Sim, slow: f64, serves: Serves) -> Self {
        let (instances, balancers): (Vec<String>, Vec<String>) = {
            let world = sim.world();
            (world.instances.keys().cloned().collect(), world.balancers.keys().cloned().collect())
        };
        let answers: Serves = {
            let sim = sim.clone();
            Arc::new(move |id| sim.world().instances[id].state == "running" && serves(id))
        };
        let (mut servers, mut clients, mut backends) = (JoinSet::new(), JoinSet::new(), BTreeMap::new());
        for instance in instances {
            let answers = answers.clone();
            backends.insert(
                instance.clone(),
                accept(&mut servers, move |client| backend(client, instance.clone(), answers.clone())).await,
            );
        }
        servers.spawn(check_health(sim.clone(), backends.clone()));

        let requests = Arc::new(Mutex::new(JoinSet::new()));
        for name in balancers {
            let (sim, backends, requests) = (sim.clone(), backends.clone(), requests.clone());
            let front = accept(&mut servers, move |client| {
                balance(client, sim.clone(), name.clone(), backends.clone())
            })
            .await;
            clients.spawn(async move {
                for seconds in [slow, 0.0, 0.0, 0.0].into_iter().cycle() {
                    requests.lock().expect("the requests").spawn(get(front, seconds));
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
        let answers = requests.join_all().await;
        Tally { sent: answers.len(), failed: answers.iter().filter(|ok| !**ok).count() }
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

async fn get(address: SocketAddr, seconds: f64) -> bool {
    let exchange = async {
        let (mut server, mut response) = (TcpStream::connect(address).await?, String::new());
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

async fn backend(client: TcpStream, instance: String, answers: Serves) -> io::Result<()> {
    let (mut client, mut line) = (BufReader::new(client), String::new());
    client.read_line(&mut line).await?;
    let seconds = line.split([' ', '/']).nth(2).and_then(|it| it.parse().ok()).unwrap_or(0.0);
    tokio::select! {
        biased;
        () = lasts(|| answers(&instance)) => Ok(()),
        () = sleep(seconds) => client.write_all(b"HTTP/1.0 200 OK\r\n\r\nhello").await,
    }
}

async fn balance(
    mut client: TcpStream,
    sim: Sim,
    name: String,
    backends: BTreeMap<String, SocketAddr>,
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
        fastrand::choice(Vec::from_iter(open.into_iter().filter(|(_, it)| it.healthy || !any_healthy)))
            .map(|(key, _)| key.clone())
    };
    let Some(key) = chosen else {
        return client.write_all(b"HTTP/1.0 503 Service Unavailable\r\n\r\n").await;
    };
    let mut server = TcpStream::connect(backends[&key.0]).await?;
    let in_group = || {
        let world = sim.world();
        let balancer = &world.balancers[&name];
        // An NLB leaves open connections alone.
        balancer.kind == crate::sim::Kind::Nlb || balancer.holds(&balancer.targets[&key], world.now)
    };
    tokio::select! {
        copied = tokio::io::copy_bidirectional(&mut client, &mut server) => copied.map(drop),
        () = lasts(in_group) => client.write_all(b"HTTP/1.0 502 Bad Gateway\r\n\r\n").await,
    }
}

async fn check_health(sim: Sim, backends: BTreeMap<String, SocketAddr>) {
    loop {
        sleep(HEALTH_CHECK_GAP).await;
        for (instance, address) in &backends {
            let healthy = get(*address, 0.0).await;
            sim.world()
                .balancers
                .values_mut()
                .flat_map(|it| it.of(instance))
                .for_each(|target| target.healthy = healthy);
        }
    }
}
