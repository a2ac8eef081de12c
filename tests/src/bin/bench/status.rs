//! How `offramp status` grows with the table.

use std::{
    process::{Output, Stdio},
    time::Instant,
};

use offramp_model::{
    drain::{Cause, HookAction, Membership, Notice, Outcome, Record, Step},
    seconds,
};
use offramp_tests::{process, sim::dummy_env, sleep, stack::Stack};

use crate::{header, verdict};

const BALANCERS: usize = 100;
/// Between looks at the command's peak memory.
const POLL: f64 = 0.005;

pub(crate) async fn table() -> bool {
    let rows = [("", "None"), ("--json", "`--json`, which prints them all")];
    let (stack, mut stored, mut peaks) = (Stack::of_binaries().await, 0, Vec::new());
    let mut cells = [Vec::new(), Vec::new()];
    for count in [2_000, 20_000] {
        store(&stack, stored..count).await;
        stored = count;
        for ((flags, _), cells) in rows.iter().zip(&mut cells) {
            let (output, seconds, mebibytes) =
                measure(&stack, &format!("status --stack offramp {flags}")).await;
            assert!(output.status.success(), "status failed");
            cells.push(format!("{seconds:.1} s, {mebibytes:.0} MiB"));
            if flags.is_empty() {
                peaks.push(mebibytes);
            }
        }
    }
    header("The command", &["Flags", "2,000 records", "20,000 records"]);
    for ((_, name), cells) in rows.iter().zip(cells) {
        println!("| {name} | {} |", cells.join(" | "));
    }
    let met = peaks[1] < peaks[0] * 1.25;
    println!(
        "\nTen times the records, for the same 30 rows, take under a quarter more memory: {}",
        verdict(met)
    );
    met
}

/// A drain a minute, of which one in a thousand is forced.
async fn store(stack: &Stack, numbers: std::ops::Range<u32>) {
    let (offramp, origin) = (stack.offramp("drain"), stack.world().origin);
    let records = offramp.store().expect("a table").records();
    let save = async |number: u32| {
        let (instance, at) =
            (format!("i-{number:017x}").parse().expect("an id"), origin - seconds(60 * (number + 10)));
        let cause = Cause::Hook(HookAction { group: "workers".into(), token: None });
        let mut record = Record::new(Notice::new(instance, at, cause), None, at + seconds(1800));
        record.steps.insert(Step::Completed, at + seconds(300));
        record.outcome = Some(if number.is_multiple_of(1000) { Outcome::Forced } else { Outcome::Clean });
        for index in 0..BALANCERS {
            let arn = format!(
                "arn:aws:elasticloadbalancing:us-east-1:111122223333:targetgroup/k8s-shop-web-{index:010}/{index:016x}"
            );
            record.balancers.insert(arn.into(), membership());
        }
        records.save(&record, "bench", 0, 1).await.expect("the table takes it");
    };
    for batch in Vec::from_iter(numbers).chunks(500) {
        futures::future::join_all(batch.iter().map(|number| save(*number))).await;
    }
}

fn membership() -> Membership {
    let time = "2026-12-01T10:00:00Z";
    let it = serde_json::json!({
        "targets": [{"port": 30080}], "stage": "draining", "since": time, "read": time, "ours": true,
        "settles": false, "delay": 300, "removals": 1, "last_healthy": false,
    });
    serde_json::from_value(it).expect("a membership as format 1 has it")
}

/// Runs the command, and gives its output, seconds and peak MiB.
pub(crate) async fn measure(stack: &Stack, arguments: &str) -> (Output, f64, f64) {
    let mut command = process::command(process::built("offramp"), &dummy_env("operator", stack.endpoint()));
    command.args(arguments.split_whitespace()).stdout(Stdio::piped());
    let (started, child, mut peak) = (Instant::now(), command.spawn().expect("the command starts"), 0.0);
    let id = child.id().expect("it runs").to_string();
    let watch = async {
        while let Some(now) = process::memory(&id, "VmHWM") {
            peak = now;
            sleep(POLL).await;
        }
    };
    let (output, ()) = tokio::join!(child.wait_with_output(), watch);
    (output.expect("the command ends"), started.elapsed().as_secs_f64(), peak)
}
