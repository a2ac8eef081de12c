//! The storm whose judge is the traffic. Each [`Plot`] is played twice, with Offramp and without, and the
//! [requests] that the two runs lose are compared.

mod conduct;
mod plot;
pub mod requests;
mod stage;
mod story;

use std::{cell::Cell, collections::BTreeMap};

pub use plot::{App, Leaver, Plot, Route, Trouble, Way};

use self::{
    conduct::Conduct,
    requests::{Cause, REQUESTS_A_SECOND, Requests, STEP},
    stage::Stage,
    story::Story,
};
use super::Tally;
use crate::{on_paused_clock, sleep};

/// How much longer a load balancer may be dark with Offramp than without.
pub const MOST_EXTRA_DARK: f64 = 25.0;
/// For the last replacement to become healthy, and for a run of drain's schedule.
const AFTERMATH: f64 = 70.0;
const LONGEST_RUN: f64 = 1500.0;

#[derive(Default)]
pub struct Run {
    pub requests: Requests,
    /// By instance, the reason of each of its records, or `clean`.
    pub endings: BTreeMap<String, Vec<String>>,
    /// By instance, when Offramp first had notice of it.
    noticed: BTreeMap<String, f64>,
    /// When the last party was done.
    pub took: f64,
    /// Empty unless it was asked for.
    pub story: String,
    breaches: Vec<String>,
    length: f64,
}

pub struct Trial {
    pub plot: Plot,
    pub with: Run,
    pub without: Run,
}

impl Trial {
    pub fn of(plot: Plot) -> Self {
        Self::play(plot, false)
    }

    /// Slower, as it keeps each run's story.
    pub fn told(plot: Plot) -> Self {
        Self::play(plot, true)
    }

    fn play(plot: Plot, told: bool) -> Self {
        let with = run(&plot, None, told);
        Self { without: run(&plot, Some(with.length), told), with, plot }
    }

    /// Each begins with the name of its check.
    pub fn breaches(&self) -> Vec<String> {
        let Self { plot, with, without } = self;
        let mut breaches = with.breaches.clone();
        let is_clean = |instance: &String| {
            with.endings
                .get(instance)
                .is_some_and(|all| !all.is_empty() && all.iter().all(|it| it == "clean"))
        };
        // Under `Cluster` every node forwards to a pod, whatever becomes of the pod's own.
        let ours = with.requests.losses().iter().filter(|it| it.cause != Cause::ForwardedPod);
        breaches.extend(ours.filter(|it| it.instances.iter().all(is_clean)).map(|it| {
            // It began before Offramp had heard of the node, as when a taint took that out or the gate failed open.
            let is_unheard = it
                .instances
                .iter()
                .any(|instance| with.noticed.get(instance).is_none_or(|at| it.from <= *at));
            let check = if is_unheard { "unheard" } else { "clean" };
            format!(
                "[{check}] {:?} at {:.0} s: {} lost {:.0} requests",
                it.cause, it.from, it.balancer, it.requests
            )
        }));
        for App { name, .. } in plot.apps.iter().filter(|_| plot.trouble.is_none()) {
            let (with, without) = (with.requests.dark(name), without.requests.dark(name));
            if with > without + MOST_EXTRA_DARK {
                breaches.push(format!(
                    "[dark] {name} was dark for {with:.0} s, against {without:.0} s without Offramp"
                ));
            }
        }
        breaches
    }
}

impl std::fmt::Display for Trial {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        writeln!(f, "{:?}", self.plot)?;
        for (title, run) in [("Without Offramp", &self.without), ("With Offramp", &self.with)] {
            let dark = self
                .plot
                .apps
                .iter()
                .map(|it| format!(", {} dark for {} s", it.name, run.requests.dark(it.name)));
            writeln!(f, "\n{title}: {:.0} requests lost{}", run.requests.lost(), String::from_iter(dark))?;
            f.write_str(&run.story)?;
        }
        self.breaches().iter().try_for_each(|breach| writeln!(f, "{breach}"))
    }
}

/// The run with Offramp lasts until all is over, and gives its `length` to the one without.
fn run(plot: &Plot, length: Option<f64>, told: bool) -> Run {
    fastrand::seed(plot.seed);
    on_paused_clock(async {
        let stage = Stage::build(plot, length.is_none());
        let (mut run, mut conduct, mut story) = (Run::default(), Conduct::watch(&stage), Story::default());
        let (now, took) = (|| stage.cluster.state().now(), Cell::new(LONGEST_RUN));
        let parties = async {
            stage.play().await;
            took.set(now());
            std::future::pending().await
        };
        let clients = async {
            while now() < length.unwrap_or(took.get() + AFTERMATH) {
                run.requests.step(&stage.cluster.state(), &mut stage.stack.world());
                conduct.step(&stage);
                if told {
                    story.step(&stage);
                }
                sleep(STEP).await;
            }
        };
        tokio::select! { biased; () = clients => {}, () = parties => {} }
        (run.took, run.length, run.breaches) = (took.get(), now(), conduct.breaches());

        // The watcher holds the cluster, which holds the world.
        stage.stack.world().heal();
        run.breaches.extend(stage.stack.world().complaints.iter().map(|it| format!("[complaints] {it}")));
        if run.took == LONGEST_RUN {
            run.breaches.push("[it-ends] a party was still at work when the run ended".into());
        }
        for instance in plot.leavers.iter().map(|it| &stage.nodes[it.node]).filter(|_| length.is_none()) {
            let records = stage.stack.records(instance).await;
            let ending = |record| match serde_json::json!(record) {
                it if it["outcome"] == "clean" => "clean".to_owned(),
                it => it["reason"].as_str().unwrap_or("unfinished").to_owned(),
            };
            run.noticed
                .extend(records.first().map(|it| (instance.clone(), stage.stack.seconds(it.noticed()))));
            run.endings.insert(instance.clone(), records.iter().map(ending).collect());
        }
        if told {
            run.story = story.tell(&stage, &run);
        }
        run
    })
}

/// What many trials came to.
#[derive(Debug, Default)]
pub struct Verdict {
    /// By seed.
    pub breaches: BTreeMap<u64, Vec<String>>,
    pub endings: Tally,
    /// The requests that were lost without Offramp and with it: in the seeds with no trouble, and in the others.
    pub fair: [f64; 2],
    pub troubled: [f64; 2],
    /// The same, by whether the seed had trouble and by the cause.
    pub by_cause: BTreeMap<(bool, Cause), [f64; 2]>,
    /// The seeds that lost over a second's requests fewer with Offramp, and those that lost so many more.
    pub better_and_worse: [usize; 2],
}

impl Verdict {
    pub fn of(seeds: impl IntoIterator<Item = u64>) -> Self {
        let mut verdict = Self::default();
        for seed in seeds {
            let Ok(trial) = std::panic::catch_unwind(|| Trial::of(Plot::of_seed(seed))) else {
                verdict.breaches.insert(seed, vec!["[panic]".into()]);
                continue;
            };
            let lost = if trial.plot.trouble.is_some() { &mut verdict.troubled } else { &mut verdict.fair };
            *lost = [lost[0] + trial.without.requests.lost(), lost[1] + trial.with.requests.lost()];
            let gain = trial.without.requests.lost() - trial.with.requests.lost();
            verdict.better_and_worse[usize::from(gain < 0.0)] += usize::from(gain.abs() > REQUESTS_A_SECOND);
            for (side, run) in [&trial.without, &trial.with].into_iter().enumerate() {
                for it in run.requests.losses() {
                    verdict.by_cause.entry((trial.plot.trouble.is_some(), it.cause)).or_default()[side] +=
                        it.requests;
                }
            }
            for endings in trial.with.endings.values() {
                *verdict
                    .endings
                    .entry(endings.last().map_or("unrecorded", String::as_str).into())
                    .or_default() += 1;
            }
            verdict.breaches.extend(Some((seed, trial.breaches())).filter(|(_, all)| !all.is_empty()));
        }
        verdict
    }

    pub fn is_met(&self) -> bool {
        self.breaches.is_empty() && self.troubled[1] < self.troubled[0]
    }
}
