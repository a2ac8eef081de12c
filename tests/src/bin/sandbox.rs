//! `make sandbox`: the simulated AWS with a sample cluster, left running for the command and the functions.

use std::path::Path;

use offramp_model::seconds;
use offramp_tests::{
    kubernetes::{Kubernetes, sample_workloads},
    process::{repository, tool},
    sim::{Hook, Kind, STACK},
    sleep,
    stack::Stack,
};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

const ENV_FILE: &str = ".sandbox.env";

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let (mut interrupted, mut terminated) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let stack = Stack::of_binaries().await;
    let (cluster, leaving, staying) = tokio::select! {
        sample = populate(&stack) => sample,
        _ = interrupted.recv() => return Ok(()),
    };
    // As drain's first run would, so that `--stack` is enough.
    offramp_drain::store_settings(&stack.offramp("drain"), Vec::new())
        .await
        .map_err(std::io::Error::other)?;
    let file = repository().join(ENV_FILE);
    let exports: String =
        stack.env("operator").iter().map(|(name, value)| format!("export {name}={value}\n")).collect();
    // Last on the path, so that the commands need not be installed, and any that is comes first.
    let programs = [std::env::current_exe()?, tool("kubernetes/bin/kubectl")];
    let folders = programs.map(|program| quoted(&program.with_file_name(""))).join(":");
    let kubeconfig = quoted(&cluster.folder().join("admin.json"));
    let paths = format!("export PATH=\"$PATH\":{folders}\nexport KUBECONFIG={kubeconfig}\n");
    std::fs::write(&file, format!("unset AWS_PROFILE AWS_SESSION_TOKEN\n{exports}{paths}"))?;

    println!(
        "The simulated AWS is at {}, with a real Kubernetes control plane. In another terminal:\n",
        stack.endpoint()
    );
    println!(
        "  . ./{ENV_FILE}\n  offramp errors\n  offramp doctor\n  offramp plan {staying}\n  offramp subnets\n  kubectl get pods -o wide\n"
    );
    println!("The last two weeks are made up: scale-ins cause errors in web, and batch-runner causes none.");
    println!("{leaving} waits in our hook, for events/terminate.json. Ctrl-C stops everything.");
    loop {
        tokio::select! {
            _ = interrupted.recv() => break,
            _ = terminated.recv() => break,
            // Nothing here delivers events or reads the log of calls.
            () = sleep(10.0) => {
                let mut world = stack.world();
                world.outbox.clear();
                world.calls.clear();
            }
        }
    }
    std::fs::remove_file(file)
}

/// As one word for a shell.
fn quoted(path: &Path) -> String {
    format!("'{}'", path.display().to_string().replace('\'', r"'\''"))
}

/// Gives the cluster, the instance that is being terminated, and one that is in service.
async fn populate(stack: &Stack) -> (Kubernetes, String, String) {
    stack.world().subnets.clear();
    stack.world().add_subnet("10.0.0.0/23", "us-east-1a");
    stack.world().add_subnet("10.0.8.0/24", "us-east-1b");
    stack.world().nlb_lag = seconds(5);
    stack.set("NLB_SETTLE_SECONDS", 10).set("SWEEP_GRACE_SECONDS", 5);

    let cluster = Kubernetes::start(stack).await;
    let (leaving, _) = cluster.add_node().await;
    let (staying, node) = cluster.add_node().await;
    let oversized = json!({"status": {"allocatable": {"pods": "110"}}, "metadata": {"labels": {"topology.kubernetes.io/zone": "us-east-1b"}}});
    let (third, third_node) = cluster.add_node_with(oversized).await;
    let nodes = [(staying.clone(), node.clone()), (third.clone(), third_node.clone())];
    sample_workloads::add(stack, &cluster, &nodes).await;
    cluster.start_controller_manager();
    cluster.start_kubelets();
    cluster.set_cni(&[]).await;
    cluster.add_daemon_set("log-agent", json!({}), &node).await;
    cluster.add_pod("web", &node, json!({"terminationGracePeriodSeconds": 30})).await;
    cluster.add_pod("coredns", &node, json!({"priorityClassName": "system-cluster-critical"})).await;
    cluster.add_pod("db", &third_node, json!({})).await;
    cluster.add_budget("db", "db", 1).await;

    let mut world = stack.world();
    for (name, kind, delay, port) in
        [("web", Kind::Alb, 10, 30080), ("mqtt", Kind::Nlb, 0, 31883), ("legacy", Kind::Classic, 0, 80)]
    {
        let balancer = world.add_balancer(name, kind, delay);
        [&leaving, &staying, &third].into_iter().for_each(|instance| _ = balancer.register(instance, port));
    }
    world.make_up_a_history(&["web"]);
    world.leak_among_look_alikes(&staying);
    let scattered = |blocks: std::ops::Range<u32>| {
        Vec::from_iter(blocks.map(|block| format!("10.0.8.{}", block * 16 + 7)))
    };
    let gone = world.forgotten_instance();
    for (owner, addresses) in [(&third, scattered(1..10)), (&gone, scattered(10..14))] {
        let eni = world
            .add_eni_at(&format!("aws-K8S-{owner}"), &Vec::from_iter(addresses.iter().map(String::as_str)));
        eni.attached = (*owner == third).then(|| (third.clone(), 1));
    }
    let second_subnet = world.subnets.keys().last().cloned().unwrap_or_default();
    let primary = world.primary_eni(&third);
    (primary.subnet, primary.addresses) = (second_subnet, vec![[10, 0, 8, 4].into()]);
    // Long enough for a first build of the functions.
    world.workers().hooks.insert(STACK.into(), Hook { heartbeat_seconds: 7200, ..Hook::SOUND });
    world.scale_in(&leaving);
    (cluster, leaving, staying)
}
