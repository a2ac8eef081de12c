//! Each binary in the zips of `make dist`: its size, time to its first response, and peak memory.

use std::{path::PathBuf, time::Instant};

use offramp_model::drain::Outcome;
use offramp_tests::{
    kubernetes::{Kubernetes, node_object},
    process::{built, repository},
    sim::Kind,
    stack::{Stack, scheduled},
    template,
};
use serde_json::json;

use crate::{conclude, header, verdict};

const COLD_STARTS: usize = 9;
const MOST_MILLIS: f64 = 150.0;
const MOST_MEBIBYTES: f64 = 40.0;

pub(crate) async fn table() -> bool {
    header("Binaries", &["Function", "Binary", "Zip", "First response", "Peak memory"]);
    let stack = Stack::of_binaries().await;
    let cluster = Kubernetes::start(&stack).await;
    cluster.set_cni(&[]).await;
    let ((leaving, _), (staying, _)) = (cluster.add_node().await, cluster.add_node().await);
    ["a", "b", "c"]
        .into_iter()
        .for_each(|name| _ = stack.world().add_balancer(name, Kind::Alb, 1).with(&[&leaving, &staying]));
    stack.world().leak_among_look_alikes(&staying);

    let mut missed = Vec::new();
    for function in template::FUNCTIONS {
        let mut millis = Vec::new();
        for _ in 0..COLD_STARTS {
            // A change of settings ends the warm processes.
            stack.set("MODE", "act");
            let started = Instant::now();
            stack.invoke(function, scheduled()).await.expect("a good run");
            millis.push(started.elapsed().as_secs_f64() * 1000.0);
        }
        if function == "drain" {
            let event = stack.world().scale_in(&leaving).remove(0);
            stack.invoke(function, event).await.expect("a drain");
            let (_, record) = stack.departed(&leaving).await;
            assert_eq!(record.outcome, Some(Outcome::Clean), "{record:#?}");
        }
        millis.sort_by(f64::total_cmp);
        let (median, peak) = (millis[COLD_STARTS / 2], stack.peak_memory(function).unwrap_or(f64::MAX));
        let [binary, zip] = sizes(function);
        println!("| {function} | {binary} | {zip} | {median:.0} ms | {peak:.0} MiB |");
        if median >= MOST_MILLIS || peak >= MOST_MEBIBYTES {
            missed.push(function.to_owned());
        }
    }
    conclude(&missed) & large_cluster(&stack, &cluster).await
}

/// Of the function's binary, and of its zip.
pub(crate) fn sizes(function: &str) -> [String; 2] {
    let size = |path: PathBuf| match path.metadata() {
        Ok(file) => format!("{:.0} MB", file.len() as f64 / 1e6),
        Err(_) => "not built".to_owned(),
    };
    [built(&format!("offramp-{function}")), repository().join(format!("dist/offramp-{function}.zip"))]
        .map(size)
}

/// 50 departures from 2,000 Nodes, each as heavy as a real one with its list of images.
async fn large_cluster(stack: &Stack, cluster: &Kubernetes) -> bool {
    let images = Vec::from_iter((0..50).map(|image| json!({"names": [format!("images.example/team/app-{image}@sha256:{image:064}")], "sizeBytes": 1})));
    let instances = Vec::from_iter((0..2000).map(|_| stack.world().launch()));
    for instance in &instances {
        let mut node = node_object(stack.world().instance(instance));
        node["status"]["images"] = json!(images);
        cluster.create("/api/v1/nodes", node).await;
    }
    instances[..50].iter().for_each(|instance| _ = stack.world().scale_in(instance));
    stack.set("MODE", "act").invoke("drain", scheduled()).await.expect("50 drains");
    let peak = stack.peak_memory("drain").unwrap_or(f64::MAX);
    let met = template::resource("drain", "Function")["MemorySize"].as_f64() > Some(peak);
    println!("\nDrain's peak memory with 50 departures from 2,000 Nodes: {peak:.0} MiB: {}", verdict(met));
    met
}
