//! `make demo`: the real function binaries on the simulated AWS and a real control plane, with real HTTP traffic.

use offramp_model::drain::Record;
use offramp_tests::{
    gate::{LiveCluster, Party},
    ip_app::{IpApp, STOP_DELAY, install_stop_delay_policy},
    lone_apps::{APPS, LoneApps, ask_for_surges, install_surge},
    sleep,
    stack::Stack,
    traffic::{Serves, Tally, Traffic},
    until,
};
use serde_json::json;

/// An odd number, so that every node gets its share of the slow requests, which are one in four.
const NODES: usize = 7;
const SLOW_REQUEST: f64 = 2.0;
const DELAY: i64 = 8;

// On one thread, so that no stand-in outlives the cluster.
#[tokio::main(flavor = "current_thread")]
async fn main() {
    println!(
        "Offramp's real binaries, on a simulated AWS and a real Kubernetes API server. No account is used."
    );
    println!(
        "{NODES} Nodes serve an ALB, each from its own pods, which have no preStop delay. Waits are cut to seconds."
    );
    let it = LiveCluster::start(NODES, DELAY).await;
    let serves = it.run_app().await;

    println!("\n1. Auto Scaling scales in, without Offramp's hook");
    let hooks = std::mem::take(&mut it.stack.world().workers().hooks);
    let unhooked = scale_in(&it, 0, &serves).await;
    it.stack.world().workers().hooks = hooks;
    println!("\n2. The same, with the hook");
    let hooked = scale_in(&it, 1, &serves).await;

    println!("\n3. kubectl drain, without Offramp's gate");
    let ungated = kubectl_drain(&it, 2, &serves).await;
    it.install_webhook().await;
    println!("\n4. The same, with the gate");
    let gated = kubectl_drain(&it, 3, &serves).await;

    println!("\n5. Another app's pods are ip targets, with no stop delay");
    let app = IpApp::deploy(&it).await;
    let undelayed = drain_and_roll_out(&app).await;
    println!("\n6. The same, restarted under Offramp's admission policy, which gives them {STOP_DELAY} s");
    install_stop_delay_policy(&it.cluster).await;
    app.restart().await;
    let delayed = drain_and_roll_out(&app).await;

    drop(app);
    drop(it);
    let [unsurged, surged] = lose_a_lone_replicas_node().await;
    println!("\n9. Sweep leaked ENIs from among look-alikes");
    let freed = sweep().await;
    for (change, without, with) in [
        ("a scale-in", unhooked, hooked),
        ("kubectl drain", ungated, gated),
        ("a drain of ip targets", undelayed[0], delayed[0]),
        ("a rollout", undelayed[1], delayed[1]),
        ("a lone replica's drain", unsurged, surged),
    ] {
        assert!(with.failed == 0, "{change} lost requests with Offramp");
        assert!(without.failed > 0, "{change} lost no request without Offramp, so it shows nothing");
    }
    assert!(freed > 0, "sweep freed no address");
}

/// In a cluster of its own, so that each app's one pod is known to be on the node that leaves.
async fn lose_a_lone_replicas_node() -> [Tally; 2] {
    println!("\n7. Three apps have one replica each, with a stop delay. Our hook drains their node");
    let live = LiveCluster::start(3, 0).await;
    live.stack.world().balancers.remove("web");
    live.cluster.start_controller_manager();
    install_surge(&live.cluster).await;
    let apps = LoneApps::deploy(&live, &[0, 1, 2]).await;
    let lose = async |node: usize| {
        let (instance, name) = &live.nodes[node];
        apps.cordon(node + 1, false).await;
        let leave = async {
            live.stack.world().scale_in(instance);
            let (_, record) = live.stack.departed(instance).await;
            live.cluster.send("DELETE", &format!("/api/v1/nodes/{name}"), json!({})).await;
            record
        };
        let (record, tallies) = apps.under_traffic(leave).await;
        timeline(&record);
        for (app, tally) in APPS.iter().zip(&tallies) {
            println!("          {app}: {} of {} requests failed", tally.failed, tally.sent);
        }
        tallies.into_iter().max_by_key(|tally| tally.failed).unwrap_or_default()
    };
    let without = lose(0).await;
    println!("\n8. The same, in a namespace labelled offramp/surge=true: each replacement starts first");
    ask_for_surges(&live.cluster, true).await;
    [without, lose(1).await]
}

async fn drain_and_roll_out(app: &IpApp<'_>) -> [Tally; 2] {
    let (record, drained) = app.lose_a_node().await;
    let ending = record.outcome.zip(record.reason).map(|(outcome, reason)| format!("{outcome}, {reason}"));
    println!("          our hook drains a node that has one of them: {}", ending.unwrap_or_default());
    report(drained);
    println!("          a plain rollout replaces them all");
    [drained, report(app.roll_out().await)]
}

async fn scale_in(it: &LiveCluster, node: usize, serves: &Serves) -> Tally {
    let (stack, (instance, name)) = (&it.stack, &it.nodes[node]);
    let traffic = Traffic::start(&stack.sim, SLOW_REQUEST, serves.clone()).await;
    // Until just after a health check.
    sleep(SLOW_REQUEST + 0.2).await;
    stack.world().scale_in(instance);
    if stack.world().is_held(instance) {
        println!("          Auto Scaling picks {name}, and our hook holds it");
        timeline(&stack.departed(instance).await.1);
    } else {
        let serving = stack.world().still_serving(instance).join(", ");
        println!("          Auto Scaling shuts {name} down while it is still a target of {serving}");
    }
    sleep(SLOW_REQUEST).await;
    report(traffic.stop().await)
}

async fn kubectl_drain(it: &LiveCluster, node: usize, serves: &Serves) -> Tally {
    let (instance, name) = &it.nodes[node];
    let (seen, tally) = it.drain_under_traffic(Party::Kubectl, node, serves).await;
    if let Some((_, refusal)) = seen.refusals.first() {
        println!(
            "          kubectl is told: {}",
            refusal.rsplit("denied the request: ").next().unwrap_or(refusal)
        );
        let ended = async || it.stack.records(instance).await.pop().filter(|record| record.outcome.is_some());
        until("the hold has ended", async || ended().await.is_some()).await;
        ended().await.iter().for_each(timeline);
        println!("          only now does kubectl evict {}", seen.evicted.join(", "));
    } else {
        let (pods, serving) = (seen.evicted.join(", "), seen.still_serving.join(", "));
        println!("          kubectl evicts {pods} while {name} is still a target of {serving}");
    }
    // A node with no pod fails its health checks in the end. The simulated load balancer makes none.
    let now = it.stack.world().now;
    it.stack.world().balancer("web").deregister(instance, now);
    it.cluster.send("DELETE", &format!("/api/v1/nodes/{name}"), json!({})).await;
    report(tally)
}

fn report(tally: Tally) -> Tally {
    println!("          {} of {} requests failed", tally.failed, tally.sent);
    tally
}

fn timeline(record: &Record) {
    let mut steps = Vec::from_iter(&record.steps);
    steps.sort_by_key(|(_, at)| **at);
    for (step, at) in steps {
        println!("{:6.1} s  {step}", at.duration_since(record.noticed()).as_secs_f64());
    }
    record.outcome.into_iter().for_each(|outcome| println!("          outcome: {outcome}"));
}

async fn sweep() -> u64 {
    let stack = Stack::of_binaries().await;
    let live = stack.world().launch();
    stack.world().leak_among_look_alikes(&live);
    stack.set("SWEEP_GRACE_SECONDS", 1);

    stack.invoke("sweep", json!({})).await.expect("a first run");
    let mut verdicts = stack.logged("judged");
    verdicts.sort_by_key(|line| line["verdict"].to_string());
    for line in verdicts {
        let [eni, verdict, reason] =
            ["eni", "verdict", "reason"].map(|field| line[field].as_str().unwrap_or_default());
        println!("   {eni}  {verdict}  {reason}");
    }
    sleep(1.0).await;
    let response = stack.invoke("sweep", json!({})).await.expect("a second run");
    let freed = response["addresses_freed"].as_u64().unwrap_or(0);
    println!(
        "   After the grace, a second run deleted {} ENIs and freed {freed} addresses.",
        stack.world().deleted_enis.len()
    );
    freed
}
