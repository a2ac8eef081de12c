//! Seeded simulations. A seed builds a world and a storm of faults, and the same seed replays the same run.

use std::collections::BTreeMap;

use fastrand::Rng;
use jiff::{SignedDuration, Timestamp};
use offramp_core::{drain::Outcome, seconds};
use serde_json::json;

use crate::{
    kubernetes::paused::ApiServer,
    on_paused_clock,
    sim::{Fault, Hook, Kind, STACK, World},
    sleep,
    stack::{Stack, scheduled},
};

/// What the seeds came to, to show that they exercise something.
pub type Tally = BTreeMap<String, usize>;

/// Prints each seed that breaks an invariant, and panics at the end if any did.
pub fn run(
    seeds: impl IntoIterator<Item = u64>,
    simulation: fn(u64) -> Result<Vec<String>, String>,
) -> Tally {
    const MOST_FAILURES: usize = 10;
    let (mut tally, mut failed) = (Tally::new(), Vec::new());
    for seed in seeds {
        match std::panic::catch_unwind(|| simulation(seed)).unwrap_or_else(|_| Err("a panic".into())) {
            Ok(seen) => seen.into_iter().for_each(|what| *tally.entry(what).or_default() += 1),
            Err(broken) => {
                eprintln!("seed {seed}: {broken}");
                failed.push(seed);
            }
        }
        if failed.len() == MOST_FAILURES {
            break;
        }
    }
    assert!(failed.is_empty(), "these seeds failed: {failed:?}; the rest came to {tally:?}");
    tally
}

macro_rules! ensure {
    ($holds:expr, $($why:tt)+) => {
        if !$holds {
            return Err(format!($($why)+));
        }
    };
}

/// Fails a random part of all calls until `calm`.
fn disturb(world: &mut World, mut rng: Rng, calm: Timestamp) {
    const FAULTS: [Fault; 5] =
        [Fault::Throttled, Fault::ServerError, Fault::ServerErrorAfter, Fault::Hang, Fault::HangAfter];
    let rate = [0.0, 0.03, 0.15, 0.4][rng.usize(..4)];
    // Some storms hit one operation hard, which outlasts the retries of a single call.
    let victim =
        ["", "DescribeTargetHealth", "DeregisterTargets", "PutItem", "DescribeInstances", "Complete"]
            [rng.usize(..6)];
    world.intercept(move |world, request| {
        let rate = if !victim.is_empty() && request.operation.starts_with(victim) { 0.85 } else { rate };
        (world.now < calm && rng.f64() < rate).then(|| FAULTS[rng.usize(..FAULTS.len())])
    });
}

/// In every fourth storm the instances are Nodes, and a controller acts on our label.
pub fn drain(seed: u64) -> Result<Vec<String>, String> {
    fastrand::seed(seed);
    on_paused_clock(async {
        let storm = DrainStorm::new(Rng::with_seed(seed));
        if seed.is_multiple_of(4) {
            ApiServer::serve(&storm.stack).start_controller();
        }
        storm.run().await
    })
}

struct DrainStorm {
    rng: Rng,
    stack: Stack,
    leaving: Vec<String>,
    staying: Vec<String>,
    max_drain: u32,
}

impl DrainStorm {
    fn new(mut rng: Rng) -> Self {
        let stack = Stack::in_process();
        let (settle, max_drain) = (rng.u32(0..40), rng.u32(60..400));
        stack
            .set("NLB_SETTLE_SECONDS", settle)
            .set("MAX_DRAIN_SECONDS", max_drain)
            .set("LAST_TARGET_WAIT_SECONDS", rng.u32(0..30));
        stack.set_timeout([90, 900][rng.usize(..2)]);
        stack.world().nlb_lag = seconds(settle);
        if rng.bool() {
            stack
                .world()
                .workers()
                .hooks
                .insert("Terminate-LC-Hook".into(), Hook { heartbeat_seconds: 200, ..Hook::SOUND });
        }
        let launch = |count| Vec::from_iter((0..count).map(|_| stack.world().launch()));
        let (leaving, staying) = (launch(rng.usize(1..5)), launch(2));
        let mut storm = Self { rng, stack, leaving, staying, max_drain };
        (0..storm.rng.usize(1..7)).for_each(|_| storm.add_group());
        storm
    }

    /// A new group holds only instances that are in service.
    fn add_group(&mut self) {
        let (rng, mut world) = (&mut self.rng, self.stack.world());
        let kind = [Kind::Alb, Kind::Nlb, Kind::Classic][rng.usize(..3)];
        let by_ip = kind != Kind::Classic && rng.u8(..4) == 0;
        let in_service = world.instances.values().filter(|it| matches!(it.group, Some((_, "InService"))));
        let ids: Vec<String> =
            in_service.map(|it| if by_ip { it.address.clone() } else { it.id.clone() }).collect();
        let group = world.add_balancer(
            &format!("group-{:08x}", rng.u32(..)),
            kind,
            [0, 0, 15, 45, 120][rng.usize(..5)],
        );
        group.tagged().by_ip = by_ip;
        for id in ids {
            (0..rng.u16(0..3)).for_each(|port| _ = group.register(&id, 8000 + port));
        }
    }

    async fn run(mut self) -> Result<Vec<String>, String> {
        let (stack, length) = (self.stack.clone(), self.rng.u32(20..150));
        let calm = stack.world().now + seconds(length);
        disturb(&mut stack.world(), self.rng.fork(), calm);
        stack.run_schedule(self.rng.f64() * 60.0);
        let mut notices: Vec<(u32, String)> =
            self.leaving.iter().map(|it| (self.rng.u32(0..length), it.clone())).collect();
        for second in 0..length {
            for (_, instance) in notices.extract_if(.., |(at, _)| *at == second).collect::<Vec<_>>() {
                self.scale_in(&instance, length - second);
            }
            self.mischief(calm);
            sleep(1.0).await;
        }
        // A call that hung in the storm's last moment is a fault until it times out.
        self.check(calm + seconds(10)).await
    }

    /// Each event is delivered up to three times, on time or late, and to us even if it is another hook's.
    fn scale_in(&mut self, instance: &str, latest: u32) {
        let events = self.stack.world().scale_in(instance);
        for event in events {
            for _ in 0..self.rng.u8(0..4) {
                let (stack, event) = (self.stack.clone(), event.clone());
                let late = if self.rng.bool() { 0.0 } else { self.rng.f64() * f64::from(latest + 200) };
                tokio::spawn(async move {
                    sleep(late).await;
                    stack.deliver("drain", event);
                });
            }
        }
    }

    fn mischief(&mut self, calm: Timestamp) {
        let stack = self.stack.clone();
        match self.rng.u8(..100) {
            // At once, or just before or after the effect of a call: any call, or one of those that matter most.
            0 => stack.kill_all(),
            1..=3 => {
                let (operation, within) = [("", 12), ("Deregister", 2), ("Complete", 1)][self.rng.usize(..3)];
                let mut countdown = self.rng.i32(0..within);
                let fault = [Fault::Hang, Fault::HangAfter][self.rng.usize(..2)];
                let victim = stack.clone();
                stack.world().intercept(move |world, request| {
                    let counts = request.operation.starts_with(operation) && world.now < calm;
                    countdown -= i32::from(counts);
                    (counts && countdown == -1).then(|| victim.kill_all()).map(|()| fault)
                });
            }
            // A holder that stalls past its lease makes two.
            4 | 5 => {
                stack.world().table.remove(&("lease".into(), "lease".into()));
                stack.deliver("drain", scheduled());
            }
            6 => self.add_group(),
            7 => {
                let victim = self.rng.choice(stack.world().balancers.keys().cloned());
                victim.map(|name| stack.world().balancers.remove(&name));
            }
            _ => {}
        }
    }

    async fn check(self, last_fault: Timestamp) -> Result<Vec<String>, String> {
        const LATENESS: SignedDuration = seconds(90);
        let stack = &self.stack;
        let busy = |world: &World| {
            self.leaving.iter().any(|it| world.is_held(it))
                || world.table.keys().any(|(pk, _)| pk == "notice")
        };
        while stack.world().now < last_fault || busy(&stack.world()) {
            ensure!(stack.world().now < last_fault + seconds(1500), "it never ends: {:?}", stack.errors());
            sleep(1.0).await;
        }
        let mut outcomes = Vec::new();
        for instance in &self.leaving {
            let records = stack.records(instance).await;
            let world = stack.world();
            let release = world
                .releases
                .iter()
                .find(|it| it.instance == *instance && it.hook == STACK)
                .ok_or("no release")?;
            ensure!(release.completed, "the hook of {instance} timed out");
            // A lost event is made up for by the next run of the schedule.
            let scaled_in = release.at - SignedDuration::from_secs_f64(release.seconds);
            let latest_deadline = scaled_in.max(last_fault) + LATENESS + seconds(self.max_drain);
            ensure!(records.len() <= 1, "one departure of {instance} has {} records", records.len());
            // A table that is down does not hold a hook, so a badly timed kill can cost the record or its end.
            let deadline = records.first().map_or(last_fault, |record| record.deadline);
            outcomes.extend(records.is_empty().then(|| "unrecorded".to_owned()));
            ensure!(deadline <= latest_deadline, "the deadline of {instance} slipped to {deadline}");
            ensure!(
                release.at <= deadline.max(last_fault) + LATENESS,
                "{instance} was completed late: {release:?}"
            );
            for outcome in records.iter().map(|record| record.outcome) {
                let early = outcome == Some(Outcome::Clean) && !release.still_serving.is_empty();
                ensure!(!early, "{instance} was called clean while in {:?}", release.still_serving);
                outcomes.push(outcome.map_or("unfinished".to_owned(), |outcome| outcome.to_string()));
            }
        }
        let mut world = stack.world();
        ensure!(world.complaints.is_empty(), "{:?}", world.complaints);
        for instance in &self.staying {
            let address = world.instance(instance).address.clone();
            let removed =
                world.balancers.values_mut().any(|it| it.removals(instance) + it.removals(&address) > 0);
            ensure!(!removed, "{instance} was deregistered, and is not leaving");
        }
        // The closure that kills holds the stack, which holds the world.
        world.heal();
        Ok(outcomes)
    }
}

/// Sweeps while a CNI creates, attaches, detaches and deletes ENIs, nodes come and go, and lookups lag.
pub fn sweep(seed: u64) -> Result<Vec<String>, String> {
    fastrand::seed(seed);
    on_paused_clock(async {
        let (mut rng, stack) = (Rng::with_seed(seed), Stack::in_process());
        stack
            .set("SWEEP_GRACE_SECONDS", [0, 0, 30][rng.usize(..3)])
            .set("SWEEP_KINDS", "cni,trunk,branch,primary");
        let calm = stack.world().now + seconds(400);
        disturb(&mut stack.world(), rng.fork(), calm);
        let mut cni = rng.fork();
        stack.world().intercept(move |world, request| {
            if world.now < calm {
                (0..cni.u8(0..3)).for_each(|_| churn(world, &mut cni));
            }
            let doomed = request.get("NetworkInterfaceId").and_then(|id| world.enis.get(id));
            let owner = doomed.and_then(|eni| world.instances.get(eni.tags.get(TRUE_OWNER)?));
            if let Some(owner) = owner.filter(|owner| owner.state != "terminated") {
                world
                    .complaints
                    .push(format!("it tried to delete an ENI of {}, which is {}", owner.id, owner.state));
            }
            None
        });
        while stack.world().now < calm {
            (0..rng.u8(0..20)).for_each(|_| churn(&mut stack.world(), &mut rng));
            // Runs overlap, and some are killed.
            stack.spawn("sweep", json!({}));
            sleep(rng.f64() * 60.0).await;
            if rng.u8(..6) == 0 {
                stack.kill_all();
            }
        }
        stack.kill_all();
        for _ in 0..2 {
            sleep(LONGEST_LAG.into()).await;
            stack.invoke("sweep", json!({})).await?;
        }
        let world = stack.world();
        ensure!(world.complaints.is_empty(), "{:?}", world.complaints);
        let is_dead = |id: &String| world.instances[id].state == "terminated";
        let missed = world
            .enis
            .values()
            .find(|eni| eni.is_available() && eni.tags.get(TRUE_OWNER).is_some_and(is_dead));
        ensure!(missed.is_none(), "an orphan outlived the storm: {missed:?}");
        Ok(world.deleted_enis.iter().map(|_| "deleted".to_owned()).collect())
    })
}

/// A tag for the invariant alone. The product does not know it.
const TRUE_OWNER: &str = "test/owner";
const LONGEST_LAG: u32 = 120;

/// One step of a cluster's life.
fn churn(world: &mut World, rng: &mut Rng) {
    let running =
        Vec::from_iter(world.instances.values().filter(|it| it.state == "running").map(|it| it.id.clone()));
    let Some(node) = rng.choice(running).filter(|_| rng.u8(..8) > 0) else {
        let node = world.launch();
        world.instance(&node).shown_from = world.now + seconds(rng.u32(0..LONGEST_LAG));
        world.instance(&node).managed = rng.u8(..5) == 0;
        world
            .primary_eni(&node)
            .tag(TRUE_OWNER, &node)
            .tag(crate::sample::INSTANCE_TAG, &node)
            .delete_on_termination = rng.u8(..4) > 0;
        return;
    };
    let its = |eni: &&crate::sim::Eni| {
        eni.tags.get(TRUE_OWNER) == Some(&node) && eni.attached != Some((node.clone(), 0))
    };
    let trunk = world.enis.values().filter(its).find(|eni| eni.kind == "trunk").map(|eni| eni.id.clone());
    let any = rng.choice(Vec::from_iter(world.enis.values().filter(its).map(|eni| eni.id.clone())));
    match (rng.u8(..12), any, trunk) {
        (0..=2, ..) => _ = world.add_cni_eni(&node).tag(TRUE_OWNER, &node),
        (3, _, None) => _ = world.add_trunk(&node).tag(TRUE_OWNER, &node),
        (3 | 4, _, Some(trunk)) => _ = world.add_branch(&trunk).tag(TRUE_OWNER, &node),
        (5..=8, Some(id), _) if world.eni(&id).kind != "branch" => {
            let eni = world.eni(&id);
            eni.attached = eni.attached.is_none().then_some((node, 1));
        }
        (9, Some(id), _) if world.eni(&id).kind != "trunk" && world.eni(&id).is_available() => {
            _ = world.enis.remove(&id)
        }
        (10, ..) => world.terminate(&node),
        (11, ..) if rng.u8(..4) == 0 => world.set_state(&node, "stopped"),
        _ => {}
    }
}
