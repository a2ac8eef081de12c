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

use super::{dice, disturb};
use crate::{
    gate::{Drainer, Gate, Party, Sequence},
    kubernetes::paused::{ApiServer, How, Pod},
    on_paused_clock,
    sim::Kind,
    sleep,
    stack::{Stack, scheduled},
};

/// A hold begins within this of the request that brought it.
const LONGEST_REVIEW: f64 = 3.0;
/// For a killed holder's lease, a hook's drain, and two runs of the schedule.
const AFTERMATH: f64 = 420.0;
const STAYING: usize = 4;

#[derive(Debug, Clone)]
struct Leaver {
    instance: String,
    party: Party,
    /// In seconds from the storm's start.
    at: f64,
    /// How long after that the party takes its sign back.
    relents: Option<f64>,
    /// It is the only target of the group `lonely`.
    is_last: bool,
}

struct Storm {
    stack: Stack,
    cluster: ApiServer,
    gate: Gate,
    leavers: Vec<Leaver>,
    staying: Vec<String>,
    fair: bool,
    caps: [u32; 2],
    longest_wait: u32,
    /// The instances for which anyone has tried to store a hold.
    held: Arc<Mutex<BTreeSet<String>>>,
}

pub fn gate(seed: u64) -> Result<Vec<String>, String> {
    fastrand::seed(seed);
    on_paused_clock(async {
        let mut rng = Rng::with_seed(seed);
        let storm = Storm::build(&mut rng);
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

impl Storm {
    fn build(rng: &mut Rng) -> Self {
        let (stack, fair) = (Stack::in_process(), rng.u8(..3) == 0);
        let (caps, settle) = ([rng.u32(20..240), rng.u32(20..100)], rng.u32(0..40));
        stack.set("GATE_MAX_HOLD_SECONDS", caps[0]).set("GATE_AUTOSCALER_HOLD_SECONDS", caps[1]);
        stack.set("NLB_SETTLE_SECONDS", settle).set("MAX_DRAIN_SECONDS", 200).world().nlb_lag =
            seconds(settle);
        stack.set_timeout(if !fair && rng.bool() { 90 } else { 900 });

        let leaver = |index| {
            let party = Party::ALL[rng.usize(..3)];
            let relents = (party != Party::Karpenter && rng.u8(..4) == 0).then(|| rng.f64() * 90.0);
            Leaver {
                instance: stack.world().launch(),
                party,
                at: rng.f64() * 60.0,
                relents,
                is_last: index == 0 && rng.u8(..5) == 0,
            }
        };
        let leavers = Vec::from_iter((0..fastrand::usize(1..=STAYING)).map(leaver));
        let staying = Vec::from_iter((0..STAYING).map(|_| stack.world().launch()));
        let all = Vec::from_iter(leavers.iter().map(|it| &it.instance).chain(&staying).map(String::as_str));

        let (cluster, mut longest_wait) = (ApiServer::serve(&stack), 0);
        for number in 0..rng.usize(1..4) {
            let (kind, delay) =
                ([Kind::Alb, Kind::Nlb, Kind::Classic][rng.usize(..3)], [0, 15, 30, 90][rng.usize(..4)]);
            longest_wait = longest_wait.max(delay).max(if kind == Kind::Nlb { settle } else { 0 });
            let mut world = stack.world();
            let group = world.add_balancer(&format!("group-{number}"), kind, delay.into()).with(&all);
            if number == 0 || rng.u8(..3) > 0 {
                group.tagged().instance_port = 80;
            }
        }
        if leavers[0].is_last {
            stack.world().add_balancer("lonely", Kind::Alb, 30).tagged().with(&all[..1]);
        }
        cluster.state().add_service("web", 80);
        for instance in &all {
            cluster.add_pod(instance, Pod { name: format!("logs-on-{instance}"), ..Pod::daemon("logs") });
            for number in 0..rng.usize(..3) + 1 {
                cluster.add_pod(
                    instance,
                    Pod { name: format!("web-{number}-on-{instance}"), ..Pod::new("web") },
                );
            }
        }
        cluster.start_controller();
        stack.route_events("drain");
        stack.run_schedule(rng.f64() * 60.0);

        let held = Arc::new(Mutex::new(BTreeSet::new()));
        let written = held.clone();
        stack.world().intercept(move |_, call| {
            let instance =
                call.json["Item"]["sk"]["S"].as_str().filter(|_| call.json["Item"]["pk"]["S"] == "hold");
            written.lock().expect("the instances").extend(instance.map(str::to_owned));
            None
        });
        Self {
            gate: Gate::deploy(&stack, "act"),
            stack,
            cluster,
            leavers,
            staying,
            fair,
            caps,
            longest_wait,
            held,
        }
    }

    fn drainer(&self, party: Party, instance: &str) -> Drainer {
        Drainer::new(party, self.gate.client(), &self.stack.sim, instance)
    }

    async fn drain(&self, leaver: &Leaver) -> Sequence {
        let drainer = self.drainer(leaver.party, &leaver.instance);
        sleep(leaver.at).await;
        let Some(wait) = leaver.relents else { return drainer.run().await };
        drainer.give_sign().await;
        let asked = self.stack.world().now;
        let refusal = drainer.evict(&format!("web-0-on-{}", leaver.instance)).await.err();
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
            let answer = self.drainer(Party::Kubectl, instance).evict(&format!("web-0-on-{instance}")).await;
            refusals.extend(answer.err().map(|it| it.1).filter(|message| is_the_gates(message)));
        }
        refusals
    }

    async fn blow(&self, mut rng: Rng, length: u32) {
        if self.fair {
            return;
        }
        let (stack, calm) = (&self.stack, self.stack.world().now + seconds(length));
        disturb(&mut stack.world(), rng.fork(), calm);
        let (mut roll, calm) = (dice(rng.fork(), &["pods", "nodes"]), stack.seconds(calm));
        self.cluster.state().intercept(move |state, it| roll(&it.resource).filter(|_| state.now() < calm));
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
    fn judge(&self, leaver: &Leaver, seen: &Sequence) -> Result<Vec<String>, String> {
        let (instance, record) = (&leaver.instance, self.stack.stored_record(&leaver.instance));
        let cap =
            if leaver.party == Party::Autoscaler { self.caps[0].min(self.caps[1]) } else { self.caps[0] };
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
        let by_autoscaler =
            leaver.party == Party::Autoscaler && daemon.stop.iter().all(|it| it.how == How::Evicted);
        ensure!("stops-no-pod", hooked || by_autoscaler || daemon.is_live(), "{daemon:?}");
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
    fn it_was_protected(&self, leaver: &Leaver, cap: u32, record: &Value) -> Result<(), String> {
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
        let is_ours = |group: &&String| {
            leaver.party == Party::Karpenter || self.stack.world().balancer(group).is_tagged()
        };
        let behind = Vec::from_iter(stops.flat_map(|stop| &stop.in_traffic).filter(is_ours));
        ensure!("traffic-moved", behind.is_empty(), "a pod was stopped while behind {behind:?}");
        Ok(())
    }
}

fn is_the_gates(refusal: &str) -> bool {
    refusal.contains("Offramp")
}
