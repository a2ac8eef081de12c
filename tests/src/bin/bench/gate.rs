//! The gate's binary: how long a review takes, as a whole round trip to its URL's host. Then a flood of them.

use std::time::Instant;

use offramp_tests::{
    gate::{Flood, Gate, eviction, flood},
    kubernetes::Kubernetes,
    on_paused_clock,
    stack::Stack,
};
use serde_json::json;

use crate::{binaries::sizes, conclude, grouped, header};

const REVIEWS: usize = 21;
const MOST_WARM_MILLIS: f64 = 50.0;
const MOST_COLD_MILLIS: f64 = 500.0;

pub(crate) async fn reviews() -> bool {
    header("The gate", &["Review", "Median", "Slowest", "AWS calls"]);
    let stack = Stack::of_binaries().await;
    let cluster = Kubernetes::start(&stack).await;
    let gate = Gate::deploy(&stack, "act");
    // Drain would share the machine, and the holds must stay as they are.
    stack.world().stream = None;

    let mut missed = Vec::new();
    for (row, (title, cordoned, cold, same_node)) in [
        ("Cold, storing a hold", true, true, false),
        ("Warm, storing a hold", true, false, false),
        ("Warm, of a node that is held", true, false, true),
        ("Warm, of a node that stays", false, false, true),
    ]
    .into_iter()
    .enumerate()
    {
        let (mut millis, mut node, calls) = (Vec::new(), None, stack.world().calls.len());
        for index in 0..REVIEWS {
            if node.is_none() || !same_node {
                node = Some(cluster.add_node_with(json!({"spec": {"unschedulable": cordoned}})).await.1);
            }
            let pod = format!("pod-{row}-{index}");
            cluster.add_pod(&pod, node.as_deref().expect("a Node"), json!({})).await;
            if cold {
                // A change of settings ends the warm process.
                stack.set("GATE_MODE", "act");
            }
            let started = Instant::now();
            let response = gate.review(&eviction(&pod)).await;
            millis.push(started.elapsed().as_secs_f64() * 1000.0);
            assert_eq!(response["allowed"], !cordoned);
        }
        millis.sort_by(f64::total_cmp);
        let (median, slowest) = (millis[REVIEWS / 2], millis[REVIEWS - 1]);
        let calls = (stack.world().calls.len() - calls) as f64 / REVIEWS as f64;
        println!("| {title} | {median:.0} ms | {slowest:.0} ms | {} |", (calls * 10.0).round() / 10.0);
        if median >= if cold { MOST_COLD_MILLIS } else { MOST_WARM_MILLIS } {
            missed.push(title.to_owned());
        }
    }
    let ([binary, zip], peak) = (sizes("gate"), stack.peak_memory("gate").unwrap_or(f64::MAX));
    println!("\nThe binary is {binary}, its zip {zip}, and its peak memory {peak:.0} MiB.");
    let to_balancers = stack.world().count("elasticloadbalancing");
    if to_balancers > 0 {
        missed.push(format!("{to_balancers} load balancer calls"));
    }
    conclude(&missed)
}

/// Every simulated call takes 50 ms here.
pub(crate) fn floods() -> bool {
    header(
        "A flood of reviews",
        &["`GateReservedConcurrency`", "Most at once", "Mean review", "Reviews", "Throttled", "Holds stored"],
    );
    let mut missed = Vec::new();
    for reserved in [None, Some(50)] {
        let Flood { usage, holds_stored, let_through } = on_paused_clock(flood(100, reserved));
        let name = format!("{}{}", usage.limit, if reserved.is_none() { ", the default" } else { "" });
        let mean = 1000.0 * usage.busy / (usage.requests - usage.throttled) as f64;
        let (reviews, throttled) = (grouped(usage.requests as f64), grouped(usage.throttled as f64));
        println!(
            "| {name} | {} | {mean:.0} ms | {reviews} | {throttled} | {holds_stored} |",
            usage.most_at_once
        );
        if holds_stored != 50 || let_through != reserved.map_or(0, |_| usage.throttled) {
            missed.push(name);
        }
    }
    conclude(&missed)
}
