//! How sweep and the audit grow with the number of ENIs.

use std::time::Instant;

use offramp_tests::{stack::Stack, template};
use serde_json::json;

use crate::{header, isolated, verdict};

/// Calls, seconds and MiB.
type Cost = (usize, f64, f64);

pub(crate) fn table() -> bool {
    let [few, many]: [[Cost; 3]; 2] = [5_000, 50_000].map(|count| isolated("sweep-case", count));
    let cell =
        |(calls, seconds, mebibytes): Cost| format!("{calls} calls, {seconds:.2} s, {mebibytes:.0} MiB");
    header("Sweep and audit", &["Run", "5,000 ENIs", "50,000 ENIs"]);
    for (index, name) in ["A sweep that marks", "A sweep that deletes 40", "An audit"].iter().enumerate() {
        println!("| {name} | {} | {} |", cell(few[index]), cell(many[index]));
    }
    // Timings on a shared machine are noisy, so time gets a quarter's slack.
    let linear = few
        .iter()
        .zip(many)
        .all(|(few, many)| many.0 <= few.0 * 10 && many.1 <= few.1 * 12.5 && many.2 <= few.2 * 10.0);
    let fits = template::resource("sweep", "Function")["MemorySize"].as_f64() > Some(many[1].2);
    println!("\nGrowth no faster than the count, within the template's memory: {}", verdict(linear && fits));
    linear && fits
}

/// One ENI in ten is leaked, each by another node, in one /16. The binaries are real, and so is the clock.
pub(crate) fn case(count: usize) {
    tokio::runtime::Runtime::new().expect("a runtime").block_on(async {
        let stack = Stack::of_binaries().await;
        // Within the whole limit's burst, so that time is work and not waiting.
        stack.set("SWEEP_GRACE_SECONDS", 0).set("SWEEP_MAX_DELETES", 40).set("API_SHARE_PERCENT", 100);
        for _ in 0..count / 10 {
            let mut world = stack.world();
            let node = world.launch();
            (1..9).for_each(|device| world.add_cni_eni(&node).attached = Some((node.clone(), device)));
            world.leak();
        }
        let mut costs: Vec<Cost> = Vec::new();
        for function in ["sweep", "sweep", "audit"] {
            stack.world().calls.clear();
            let started = Instant::now();
            stack.invoke(function, json!({})).await.expect("a good run");
            costs.push((
                stack.world().calls.len(),
                started.elapsed().as_secs_f64(),
                stack.peak_memory(function).unwrap_or(f64::MAX),
            ));
            // For the rate limits to refill.
            offramp_tests::sleep(5.0).await;
        }
        println!("{}", json!(costs));
    });
}
