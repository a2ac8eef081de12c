//! `make demo`: the real function binaries on the simulated AWS, with real HTTP traffic.

use std::sync::Arc;

use offramp_core::{drain::Record, seconds};
use offramp_tests::{
    sim::Kind,
    sleep,
    stack::Stack,
    traffic::{Tally, Traffic},
};
use serde_json::json;

const SLOW_REQUEST: f64 = 3.0;
const DELAY: i64 = 5;

#[tokio::main]
async fn main() {
    println!("Offramp's real binaries on a simulated AWS. No account is used, and waits are cut to seconds.");
    println!(
        "Three nodes serve an ALB, an NLB and a Classic ELB. One request in four takes {SLOW_REQUEST} s."
    );
    println!("\n1. Scale in without Offramp");
    let without = scale_in(false).await;
    println!("\n2. Scale in with Offramp");
    let with = scale_in(true).await;
    println!("\n3. Sweep leaked ENIs from among look-alikes");
    let freed = sweep().await;
    assert!(without.failed > 0 && with.failed == 0 && freed > 0, "the demo did not go as it should");
}

async fn scale_in(with_offramp: bool) -> Tally {
    let stack = Stack::of_binaries().await;
    let nodes = [(); 3].map(|()| stack.world().launch());
    for (name, kind) in [("web", Kind::Alb), ("mqtt", Kind::Nlb), ("legacy", Kind::Classic)] {
        stack.world().add_balancer(name, kind, DELAY).with(&nodes.each_ref().map(String::as_str));
    }
    stack.world().nlb_lag = seconds(2);
    stack.set("NLB_SETTLE_SECONDS", 7).route_events("drain");
    if !with_offramp {
        stack.world().workers().hooks.clear();
    }
    let traffic = Traffic::start(&stack.sim, SLOW_REQUEST, Arc::new(|_| true)).await;
    sleep(2.0).await;

    stack.world().scale_in(&nodes[0]);
    if with_offramp {
        println!("   0.0 s  Auto Scaling picks {}, and our hook holds it", nodes[0]);
        let (release, record) = stack.departed(&nodes[0]).await;
        timeline(&record);
        println!(
            "{:6.1} s  it shuts down, and is in {} load balancers",
            release.seconds,
            release.still_serving.len()
        );
    } else {
        let serving = stack.world().still_serving(&nodes[0]).join(", ");
        println!("   0.0 s  Auto Scaling shuts {} down while it is in {serving}", nodes[0]);
    }
    sleep(2.0).await;
    let tally = traffic.stop().await;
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
