//! A deployed stack on the simulated AWS: EventBridge's rules and schedule, and Lambda's retries and timeouts.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use jiff::Timestamp;
use offramp_engine::board::Board;
use offramp_model::{
    drain::{Previous, Record},
    seconds,
    settings::{GATE_MODE, GATE_TOKEN, MODE, Settings},
};
use offramp_shared::Offramp;
use serde_json::{Value, json};
use tokio::{
    sync::mpsc,
    task::{AbortHandle, JoinHandle},
};

use crate::{
    lambda::{Environment, Log, Outcome},
    meter, process,
    sim::{CLUSTER, Release, STACK, Sim, VPC, World, dummy_env},
    sleep, template,
};

/// Lambda's waits before it retries a failed asynchronous invocation.
const RETRIES: [f64; 2] = [60.0, 120.0];
/// Lambda polls a table's stream four times a second.
const STREAM_POLL: f64 = 0.25;

enum Warm {
    InProcess(Box<(Offramp, offramp_gate::Recent, offramp_reap::Memory)>),
    Binary(Box<Environment>),
}

#[derive(Default)]
struct State {
    settings: BTreeMap<String, String>,
    timeout: Option<u32>,
    api_server: Option<kube::Client>,
    warm: BTreeMap<&'static str, Vec<Warm>>,
    running: Vec<AbortHandle>,
    errors: Vec<String>,
}

#[derive(Clone)]
pub struct Stack {
    pub sim: Sim,
    /// Set when the functions are real binaries.
    endpoint: Option<String>,
    state: Arc<Mutex<State>>,
    log: Log,
}

pub fn scheduled() -> Value {
    json!({"source": "aws.events", "detail-type": "Scheduled Event", "detail": {}})
}

impl Stack {
    /// The functions' code runs in this process, so it can run on the paused clock.
    pub fn in_process() -> Self {
        Self::on(Sim::at_fixed_date(), None)
    }

    pub async fn of_binaries() -> Self {
        let sim = Sim::in_real_time();
        let endpoint = sim.serve().await;
        Self::on(sim, Some(endpoint))
    }

    fn on(sim: Sim, endpoint: Option<String>) -> Self {
        let stack = Self { sim, endpoint, state: Arc::default(), log: Log::default() };
        stack.set("VPC_ID", VPC).set("TABLE", STACK);
        stack
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no panic while it was held")
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        self.sim.world()
    }

    /// A time, in seconds since the simulation began.
    pub fn seconds(&self, at: Timestamp) -> f64 {
        self.world().seconds(at)
    }

    pub fn endpoint(&self) -> &str {
        self.endpoint.as_deref().expect("a stack of binaries")
    }

    /// Sets `OFFRAMP_<name>`, for the invocations from now on.
    pub fn set(&self, name: &str, value: impl ToString) -> &Self {
        let mut state = self.state();
        state.settings.insert(format!("OFFRAMP_{name}"), value.to_string());
        state.warm.clear();
        self
    }

    /// In place of the template's.
    pub fn set_timeout(&self, seconds: u32) {
        self.state().timeout = Some(seconds);
    }

    /// For functions in this process: the cluster, in place of the one that EKS describes.
    pub fn set_api_server(&self, client: kube::Client) {
        self.state().api_server = Some(client);
    }

    pub fn api_server(&self) -> kube::Client {
        self.state().api_server.clone().expect("an API server in this process")
    }

    pub fn env(&self, role: &str) -> Vec<(String, String)> {
        dummy_env(role, self.endpoint()).into_iter().chain(self.settings(role)).collect()
    }

    /// The gate has a mode of its own while drain acts, and nobody else has its token.
    fn settings(&self, role: &str) -> BTreeMap<String, String> {
        let mut settings = self.state().settings.clone();
        match settings.get(GATE_MODE).cloned().filter(|_| role == "gate") {
            Some(_) if settings.get(MODE).is_some_and(|drains| drains == "observe") => None,
            Some(mode) => settings.insert(MODE.into(), mode),
            None => settings.remove(GATE_TOKEN),
        };
        settings
    }

    /// The product's clients, in this process.
    pub fn offramp(&self, role: &str) -> Offramp {
        let (variables, state) = (self.settings(role), self.state());
        let settings = Settings::read(|name| variables.get(name).cloned()).expect("good settings");
        let mut offramp = Offramp::new(settings, &meter::sdk(&self.sim, role));
        offramp
            .cluster
            .iter_mut()
            .filter(|cluster| cluster.name() == CLUSTER)
            .zip(state.api_server.clone())
            .for_each(|(cluster, client)| cluster.connect_with(client));
        offramp
    }

    /// Invokes a function once. It runs whether or not the handle is awaited.
    pub fn spawn(&self, function: &'static str, payload: Value) -> JoinHandle<Outcome> {
        let stack = self.clone();
        let task = tokio::spawn(async move {
            let timeout = stack.state().timeout.unwrap_or_else(|| template::timeout_seconds(function));
            let run = tokio::time::timeout(
                Duration::from_secs(timeout.into()),
                meter::invocation(stack.run(function, payload, timeout)),
            );
            let outcome = run.await.unwrap_or_else(|_| {
                stack.world().complaints.push(format!("{function} ran into its timeout"));
                Err("timed out".into())
            });
            stack.state().errors.extend(outcome.clone().err());
            outcome
        });
        let running = &mut self.state().running;
        running.retain(|task| !task.is_finished());
        running.push(task.abort_handle());
        task
    }

    pub async fn invoke(&self, function: &'static str, payload: Value) -> Outcome {
        self.spawn(function, payload).await.unwrap_or_else(|error| {
            if error.is_panic() {
                self.world().complaints.push(format!("{function} panicked"));
            }
            Err("killed".into())
        })
    }

    async fn run(&self, function: &'static str, payload: Value, timeout: u32) -> Outcome {
        let deadline = self.world().now + seconds(timeout);
        let warm = self.state().warm.entry(function).or_default().pop();
        let mut warm = match (warm, &self.endpoint) {
            (Some(warm), _) => warm,
            (None, None) => {
                Warm::InProcess(Box::new((self.offramp(function), Default::default(), Default::default())))
            }
            (None, Some(_)) => Warm::Binary(Box::new(
                Environment::start(function, &self.env(function), self.log.clone()).await,
            )),
        };
        let outcome = match &mut warm {
            Warm::Binary(environment) => environment.invoke(payload, deadline).await,
            Warm::InProcess(process) => {
                let (offramp, recent, memory) = &**process;
                match function {
                    "drain" => offramp_drain::handle(offramp, payload, deadline).await,
                    "sweep" => offramp_sweep::handle(offramp, payload, deadline).await,
                    "reap" => offramp_reap::handle(offramp, memory, payload, deadline).await,
                    "gate" => offramp_gate::handle(offramp, recent, payload, deadline).await,
                    _ => offramp_audit::handle(offramp, payload, deadline).await,
                }
                .map_err(|error| error.to_string())
            }
        };
        self.state().warm.entry(function).or_default().push(warm);
        outcome
    }

    /// Invokes as EventBridge does: without waiting, and with Lambda's retries.
    pub fn deliver(&self, function: &'static str, event: Value) {
        let stack = self.clone();
        tokio::spawn(async move {
            let mut retries = RETRIES.into_iter();
            while stack.invoke(function, event.clone()).await.is_err() {
                let Some(wait) = retries.next() else { return };
                sleep(wait).await;
            }
        });
    }

    /// From now on, delivers to `function` each event that its rules match.
    pub fn route_events(&self, function: &'static str) {
        let (stack, mail) = (self.clone(), self.world().mail.clone());
        tokio::spawn(async move {
            loop {
                let events = std::mem::take(&mut stack.world().outbox);
                for event in events.into_iter().filter(|event| template::routes(event).contains(&function)) {
                    stack.deliver(function, event);
                }
                mail.notified().await;
            }
        });
    }

    /// From now on, the changes to the table that pass the template's filter invoke drain: one batch at a time,
    /// and with no retries.
    pub fn follow_stream(&self) {
        let (stack, (sender, mut stream)) = (self.clone(), mpsc::unbounded_channel());
        self.world().stream = Some(sender);
        let oldest =
            template::resource("drain", "HoldStream")["MaximumRecordAgeInSeconds"].as_i64().expect("an age");
        tokio::spawn(async move {
            let mut batch = Vec::new();
            while stream.recv_many(&mut batch, usize::MAX).await > 0 {
                let since = stack.world().now.as_second() - oldest;
                batch.retain(|it| it["dynamodb"]["ApproximateCreationDateTime"].as_i64() >= Some(since));
                if !batch.is_empty() {
                    sleep(STREAM_POLL).await;
                    stack.invoke("drain", json!({"Records": std::mem::take(&mut batch)})).await.ok();
                }
            }
        });
    }

    /// Starts drain's schedule, whose first run is in `first` seconds.
    pub fn run_schedule(&self, first: f64) {
        let stack = self.clone();
        tokio::spawn(async move {
            sleep(first).await;
            loop {
                stack.deliver("drain", scheduled());
                sleep(60.0).await;
            }
        });
    }

    /// Kills every invocation at whatever it is waiting for.
    pub fn kill_all(&self) {
        self.state().running.drain(..).for_each(|task| task.abort());
    }

    pub fn is_idle(&self) -> bool {
        self.state().running.iter().all(AbortHandle::is_finished)
    }

    pub fn errors(&self) -> Vec<String> {
        self.state().errors.clone()
    }

    /// The lines of the binaries' logs that have this message.
    pub fn logged(&self, message: &str) -> Vec<Value> {
        self.log().into_iter().filter(|line| line["message"] == message).collect()
    }

    pub fn log(&self) -> Vec<Value> {
        self.log.lock().expect("the log").clone()
    }

    /// In MiB, of the function's binaries that are idle.
    pub fn peak_memory(&self, function: &str) -> Option<f64> {
        let peak = |warm: &Warm| if let Warm::Binary(it) = warm { it.peak_memory() } else { None };
        self.state().warm.get(function)?.iter().filter_map(peak).reduce(f64::max)
    }

    /// The instance's readable records, oldest first.
    pub async fn records(&self, instance: &str) -> Vec<Record> {
        let offramp = self.offramp("operator");
        let history = offramp.store().expect("a table").records().of(&instance.parse().expect("an id")).await;
        let readable =
            |stored| if let Previous::Record { record, .. } = stored { Some(*record) } else { None };
        history.expect("the table answers").into_iter().rev().filter_map(readable).collect()
    }

    /// The instance's records as they are stored, oldest first.
    pub fn stored_records(&self, instance: &str) -> Vec<Value> {
        let world = self.world();
        world.table.iter().filter(|((pk, _), _)| pk == instance).map(|(_, item)| open_body(item)).collect()
    }

    /// The instance's latest record as it is stored, or `Null`.
    pub fn stored_record(&self, instance: &str) -> Value {
        let world = self.world();
        world
            .table
            .iter()
            .rfind(|((pk, _), _)| pk == instance)
            .map_or(Value::Null, |(_, item)| open_body(item))
    }

    /// Changes the instance's latest record where it is stored.
    pub fn edit_record(&self, instance: &str, edit: impl FnOnce(&mut Value)) {
        let (mut record, mut body) = (self.stored_record(instance), Vec::new());
        edit(&mut record);
        serde_json::to_writer(GzEncoder::new(&mut body, Compression::fast()), &record)
            .expect("a Vec takes it");
        let mut world = self.world();
        let (_, item) = world.table.iter_mut().rfind(|((pk, _), _)| pk == instance).expect("a record");
        item["body"] = json!({"B": STANDARD.encode(body)});
    }

    /// Drains the instance as `offramp drain` does. It runs whether or not the handle is awaited.
    pub fn drain_by_hand(&self, instance: &str) -> JoinHandle<Result<Record, String>> {
        let (offramp, instance) = (self.offramp("operator"), instance.parse().expect("an id"));
        tokio::spawn(async move {
            let board = &mut Board::new(offramp.settings.clone());
            let records = offramp_drain::by_hand::drain(
                &offramp,
                &[instance],
                board,
                std::future::pending(),
                |_, _| {},
            )
            .await;
            records.map(|mut it| it.remove(0)).map_err(|error| error.to_string())
        })
    }

    /// Waits for the end of the instance's wait in our hook, and of the work on it.
    pub async fn departed(&self, instance: &str) -> (Release, Record) {
        let has_notice =
            |world: &World| world.table.keys().any(|(pk, sk)| pk == "notice" && sk.starts_with(instance));
        let limit = self.world().now + seconds(if self.endpoint.is_some() { 150 } else { 20_000 });
        while Some(self.world())
            .is_some_and(|world| (world.is_held(instance) || has_notice(&world)) && world.now < limit)
        {
            sleep(0.25).await;
        }
        let record = self.records(instance).await.pop();
        let world = self.world();
        assert_eq!(world.complaints, [""; 0]);
        assert!(world.now < limit, "{instance} never left: {record:#?} {:?}", self.errors());
        let release = world.releases.iter().rfind(|it| it.instance == instance && it.hook == STACK);
        (release.expect("a release").clone(), record.expect("a record"))
    }

    /// Runs the `offramp` command as an operator, with no setting in its environment.
    pub async fn cli(&self, arguments: &str) -> Printed {
        Printed::run(&dummy_env("operator", self.endpoint()), arguments).await
    }
}

fn open_body(item: &Value) -> Value {
    let body = STANDARD.decode(item["body"]["B"].as_str().expect("a body")).expect("base64");
    serde_json::from_reader(GzDecoder::new(&body[..])).expect("gzipped JSON")
}

#[derive(Debug)]
pub struct Printed {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Printed {
    pub async fn run(env: &[(String, String)], arguments: &str) -> Self {
        Self::of(process::command(process::built("offramp"), env).args(arguments.split_whitespace())).await
    }

    pub async fn of(command: &mut tokio::process::Command) -> Self {
        let output = command.output().await.expect("the command starts");
        let text = |bytes| String::from_utf8(bytes).expect("UTF-8");
        Self { code: output.status.code().unwrap_or(-1), out: text(output.stdout), err: text(output.stderr) }
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }
}
