//! The gate's storm: other parties drain nodes, or begin to, while calls fail and invocations are killed.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use fastrand::Rng;
use futures::future::join_all;
use jiff::Timestamp;
use offramp_model::{drain::HoldState, seconds};
use serde_json::{Value, json};

use super::{
    Plot, Way,
    plot::{one_in, pick},
    seeded,
    stage::Stage,
};
use crate::{
    gate::{Drainer, Gate, Party, Sequence},
    kubernetes::paused::{ApiServer, How, Pod, Stop},
    sim::Kind,
    sleep,
    stack::{Stack, scheduled},
};

/// A hold begins within this of the request that brought it.
const LONGEST_REVIEW: f64 = 3.0;
/// For a killed holder's lease, a hook's drain, and two runs of the schedule.
const AFTERMATH: f64 = 420.0;
/// As many as can leave, so that the limit of half the cluster is reached and never passed.
const STAYING: usize = 3;
const LONGEST_DELAY: u32 = 90;

/// One of the plot's leavers, and what this storm does to it.
#[derive(Debug, Clone)]
struct Subject {
    instance: String,
    party: Party,
    /// In seconds from the storm's start.
    at: f64,
    cap: u32,
    /// How long after that the party takes its sign back.
    relents: Option<f64>,
    /// It is the only target of the group `lonely`.
    is_last: bool,
}

struct Storm {
    stage: Stage,
    stack: Stack,
    cluster: ApiServer,
    gate: Gate,
    leavers: Vec<Subject>,
    staying: Vec<String>,
    fair: bool,
    longest_wait: u32,
    /// The instances for which anyone has tried to store a hold.
    held: Arc<Mutex<BTreeSet<String>>>,
}

pub(super) fn play(seed: u64) -> Result<Vec<String>, String> {
    seeded(seed, async {
        let mut rng = Rng::with_seed(!seed);
        let storm = Storm::build(seed, &mut rng);
        let length = rng.u32(30..150);
        let drains = join_all(storm.leavers.iter().map(|it| storm.drain(it)));
        let (seen, refused, ()) =
            tokio::join!(biased; drains, storm.deschedule(rng.fork(), length), storm.blow(rng, length));
        sleep(AFTERMATH).await;

        storm.nodes_that_stay_are_left_alone(refused)?;
        let mut tally = Vec::new();
        for (leaver, seen) in storm.leavers.iter().zip(&seen) {
            tally.extend(
                storm
                    .judge(leaver, seen)
                    .map_err(|broken| format!("{broken}: {leaver:?}, fair: {}", storm.fair))?,
            );
        }
        Ok(tally)
    })
}

/// The seed's plot, with short caps and only the ways that the gate holds.
fn recast(seed: u64, rng: &mut Rng) -> Plot {
    let mut plot = Plot::of_seed(seed).with_apps_aside(STAYING);
    plot.has_gate = true;
    plot.settings.max_hold = rng.u32(20..240);
    plot.settings.autoscaler_hold = rng.u32(20..100);
    plot.settings.settle = rng.u32(0..40);
    plot.settings.max_drain = 200;
    for app in &mut plot.apps {
        app.delay = app.delay.min(LONGEST_DELAY);
    }
    for leaver in &mut plot.leavers {
        leaver.way = pick(rng, [Way::Kubectl, Way::Autoscaler, Way::Expiry]);
    }
    plot
}

/// Puts every node behind some more load balancers, with pods of its own. Gives their longest wait.
fn furnish(stage: &Stage, rng: &mut Rng) -> u32 {
    let (all, mut longest_wait) = (Vec::from_iter(stage.nodes.iter().map(String::as_str)), 0);
    for number in 0..rng.usize(1..4) {
        let (kind, delay) =
            (pick(rng, [Kind::Alb, Kind::Nlb, Kind::Classic]), pick(rng, [0, 15, 30, LONGEST_DELAY]));
        longest_wait = longest_wait.max(stage.plot.settings.wait(kind, delay));
        let mut world = stage.stack.world();
        let group = world.add_balancer(&format!("group-{number}"), kind, delay.into()).with(&all);
        if number == 0 || !one_in(3, rng) {
            group.tagged();
        }
    }
    stage.cluster.state().add_service("shop", 80);
    for instance in all {
        stage.cluster.add_pod(instance, Pod { name: format!("logs-on-{instance}"), ..Pod::daemon("logs") });
        for number in 0..rng.usize(1..=3) {
            stage
                .cluster
                .add_pod(instance, Pod { name: format!("shop-{number}-on-{instance}"), ..Pod::new("shop") });
        }
    }
    longest_wait
}

impl Storm {
    fn build(seed: u64, rng: &mut Rng) -> Self {
        let (plot, fair) = (recast(seed, rng), one_in(3, rng));
        let stage = Stage::build(&plot);
        let stack = stage.stack.clone();
        // These checks know no slow request, so the NLB takes all of its time.
        stack.world().nlb_lag = seconds(plot.settings.settle);
        stack.set_timeout(if !fair && rng.bool() { 90 } else { 900 });

        let mut leavers = Vec::new();
        for leaver in &plot.leavers {
            let party = match leaver.way {
                Way::Autoscaler => Party::Autoscaler,
                Way::Expiry => Party::Karpenter,
                _ => Party::Kubectl,
            };
            leavers.push(Subject {
                instance: stage.instance(leaver).into(),
                party,
                at: f64::from(leaver.at) + rng.f64(),
                cap: plot.settings.cap(leaver.way),
                relents: (party != Party::Karpenter && one_in(4, rng)).then(|| rng.f64() * 90.0),
                is_last: leaver.node == 0 && one_in(5, rng),
            });
        }
        let longest_wait = furnish(&stage, rng).max(plot.longest_wait());
        if leavers[0].is_last {
            stack.world().add_balancer("lonely", Kind::Alb, 30).tagged().with(&[&leavers[0].instance]);
        }
        let gate = stage.deploy_offramp().expect("the plot has a gate");
        stack.route_events("drain");
        stage.start_schedule();

        let held = Arc::new(Mutex::new(BTreeSet::new()));
        let written = held.clone();
        stack.world().intercept(move |_, call| {
            let item = &call.json["Item"];
            if let (Some("hold"), Some(instance)) = (item["pk"]["S"].as_str(), item["sk"]["S"].as_str()) {
                written.lock().expect("the instances").insert(instance.to_owned());
            }
            None
        });
        let (cluster, staying) = (stage.cluster.clone(), stage.nodes[leavers.len()..].to_vec());
        Self { stage, stack, cluster, gate, leavers, staying, fair, longest_wait, held }
    }

    fn drainer(&self, party: Party, instance: &str) -> Drainer {
        Drainer::new(party, self.gate.client(), &self.stack.sim, instance)
    }

    async fn drain(&self, leaver: &Subject) -> Sequence {
        let drainer = self.drainer(leaver.party, &leaver.instance);
        sleep(leaver.at).await;
        let Some(wait) = leaver.relents else { return drainer.run().await };
        drainer.give_sign().await;
        let asked = self.stack.world().now;
        let refusal = drainer.evict(&format!("shop-0-on-{}", leaver.instance)).await.err();
        sleep(wait).await;
        drainer.take_sign_back().await;
        Sequence {
            gave_up: true,
            refusals: Vec::from_iter(refusal.map(|it| (asked, it.1))),
            ..Sequence::default()
        }
    }

    /// Evicts a pod from each node that stays. Gives the gate's refusals.
    async fn deschedule(&self, mut rng: Rng, length: u32) -> Vec<String> {
        let mut refusals = Vec::new();
        for instance in &self.staying {
            sleep(rng.f64() * f64::from(length) / 2.0).await;
            let answer = self.drainer(Party::Kubectl, instance).evict(&format!("shop-0-on-{instance}")).await;
            refusals.extend(answer.err().map(|it| it.1).filter(|message| is_the_gates(message)));
        }
        refusals
    }

    async fn blow(&self, mut rng: Rng, length: u32) {
        if self.fair {
            return;
        }
        let stack = &self.stack;
        self.stage.disturb(&mut rng, length);
        for _ in 0..length {
            match rng.u8(..200) {
                0..=3 => stack.kill_all(),
                // A holder that stalls past its lease makes two.
                4..=6 => {
                    stack.world().table.remove(&("lease".into(), "lease".into()));
                    stack.deliver("drain", scheduled());
                }
                7 => stack.world().stream = None,
                _ => {}
            }
            sleep(1.0).await;
        }
    }

    fn nodes_that_stay_are_left_alone(&self, refused: Vec<String>) -> Result<(), String> {
        ensure!(
            "complaints",
            self.stack.world().complaints.is_empty(),
            "{:?}",
            self.stack.world().complaints
        );
        ensure!("stays-unheld", refused.is_empty(), "{refused:?}");
        for instance in &self.staying {
            ensure!(
                "stays-unheld",
                !self.held.lock().expect("the instances").contains(instance),
                "{instance} had a hold"
            );
            let removed = self
                .stack
                .world()
                .balancers
                .values_mut()
                .any(|it| it.of(instance).any(|it| it.deregistered.is_some()));
            ensure!(
                "bystanders",
                !removed && !self.cluster.excluded().contains(instance),
                "{instance} was taken out"
            );
        }
        Ok(())
    }

    /// Gives what it came to.
    fn judge(&self, leaver: &Subject, seen: &Sequence) -> Result<Vec<String>, String> {
        let (instance, record) = (&leaver.instance, self.stack.stored_record(&leaver.instance));
        let cap = leaver.cap;
        let refused = || seen.refusals.iter().filter(|it| is_the_gates(&it.1)).map(|it| it.0);
        // After a hold that gave way, an eviction is judged anew, and its hold has a cap of its own.
        let gave_way = ["last_target", "half_excluded"].map(|it| json!({"earlier_hold": it}));
        let gave_way =
            record["noted"].as_array().is_some_and(|all| gave_way.iter().any(|it| all.contains(it)));
        let holds = record["notices"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|it| gave_way && it["cause"]["hold"].is_object());
        let begun = Vec::from_iter(holds.filter_map(|it| it["at"].as_str()?.parse::<Timestamp>().ok()));
        let into_its_hold = |at: Timestamp| {
            let start = begun
                .iter()
                .copied()
                .filter(|it| *it <= at + seconds(LONGEST_REVIEW as u32))
                .max()
                .max(refused().min());
            at.duration_since(start.unwrap_or(at)).as_secs_f64()
        };
        let held_for = refused().map(into_its_hold).fold(0.0, f64::max);
        ensure!(
            "within-cap",
            held_for < f64::from(cap) + LONGEST_REVIEW,
            "it was held for {held_for} s, not {cap}"
        );

        let hold = self.gate.holds().into_iter().find(|it| it.instance().as_str() == instance);
        ensure!("released", hold.as_ref().is_none_or(|it| it.state() == HoldState::Released), "{hold:?}");
        // A table that is down does not keep a hold, so a badly timed kill leaves the record open while the sign stays.
        let may_be_open = record.is_null() || (!self.fair && hold.is_some());
        ensure!("record-ends", may_be_open || !record["outcome"].is_null(), "{record}");
        let hooked = leaver.party == Party::Autoscaler && !seen.gave_up;
        let daemon = self.cluster.pod(&format!("logs-on-{instance}"));
        // Both autoscalers evict a DaemonSet's pod. Only a hook's drain may delete one.
        let by_its_party = |stop: &Stop| leaver.party != Party::Kubectl && stop.how == How::Evicted;
        ensure!("stops-no-pod", hooked || daemon.stop.as_ref().is_none_or(by_its_party), "{daemon:?}");
        // A hold whose label could not be put on protects nothing, and someone should know.
        let unlabelled = !self.fair && record["reason"] == "node_refused";
        ensure!("alarms-nobody", hooked || unlabelled || record["outcome"] != "forced", "{record}");
        if seen.gave_up {
            let labelled = self.cluster.excluded().contains(instance);
            ensure!("called-off", !labelled && hold.is_none(), "labelled: {labelled}, {hold:?}");
        }
        if self.fair && leaver.relents.is_none() {
            self.it_was_protected(leaver, cap, &record)?;
        }
        let reason = record["reason"].as_str().unwrap_or("unrecorded");
        Ok(vec![reason.to_owned(), format!("{:?}", leaver.party)])
    }

    /// From the load balancers that its party's sign lets us take it out of, given time.
    fn it_was_protected(&self, leaver: &Subject, cap: u32, record: &Value) -> Result<(), String> {
        const SEARCH: u32 = 15;
        // `lonely` leads to the same pods. Once it is dark, a tainted node may as well have been taken out of it unseen.
        let lonely = self.stack.world().balancers.get("lonely").map(|it| json!({"last_target": it.arn()}));
        let left_it_dark = lonely.zip(record["noted"].as_array()).is_some_and(|(it, all)| all.contains(&it));
        if leaver.is_last
            || (left_it_dark && leaver.party == Party::Autoscaler)
            || self.longest_wait + SEARCH > cap
        {
            return Ok(());
        }
        let pods = self.cluster.state().pods().to_vec();
        let stops = pods.iter().filter(|pod| pod.instance == leaver.instance).flat_map(|pod| &pod.stop);
        let is_ours =
            |group: &str| leaver.party == Party::Karpenter || self.stack.world().balancer(group).is_tagged();
        let mut behind = Vec::new();
        for stop in stops {
            let is_too_soon = |group: &&String| !self.stage.had_the_short_wait(&leaver.instance, group, stop);
            behind.extend(stop.in_traffic.iter().filter(|group| is_ours(group)).filter(is_too_soon));
        }
        ensure!("traffic-moved", behind.is_empty(), "a pod was stopped while behind {behind:?}");
        Ok(())
    }
}

fn is_the_gates(refusal: &str) -> bool {
    refusal.contains("Offramp")
}
