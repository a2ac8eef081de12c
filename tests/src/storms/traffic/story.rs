//! A run as lines to read: each change to a node, a pod or a target, each of Offramp's Events, and its records.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
};

use offramp_model::marks::EXCLUDE_LABEL;
use serde_json::Value;

use super::{departure::Departure, requests::Requests};
use crate::{
    kubernetes::{CORDONS_TAINT, paused::Pod},
    storms::stage::Stage,
};

#[derive(Default)]
pub(super) struct Story {
    /// What was last said of each subject.
    states: BTreeMap<String, String>,
    lines: Vec<(f64, String)>,
}

impl Story {
    pub(super) fn look(&mut self, stage: &Stage) {
        let (cluster, world) = (stage.cluster.state(), stage.stack.world());
        let now = cluster.now();
        for (id, instance) in &world.instances {
            let hook = if world.is_held(id) { ", in the hook" } else { "" };
            let state = format!("{} in {}{hook}{}", instance.state, instance.zone, signs(cluster.node(id)));
            self.note(id.clone(), state, now);
        }
        for pod in cluster.pods() {
            self.note(format!("pod {} on {}", pod.name, pod.instance), pods_state(pod), now);
        }
        for balancer in world.balancers.values() {
            for ((id, _), target) in &balancer.targets {
                let state = if balancer.holds(target, world.now) { target.state(world.now) } else { "gone" };
                let by =
                    if target.deregistered.is_some() && target.removals > 0 { ", by Offramp" } else { "" };
                self.note(format!("target {id} of {}", balancer.name), format!("{state}{by}"), now);
            }
        }
    }

    fn note(&mut self, subject: String, state: String, now: f64) {
        if self.states.get(&subject) != Some(&state) {
            self.lines.push((now, format!("{subject}: {state}")));
            self.states.insert(subject, state);
        }
    }

    /// Instances and their Nodes are called `node-<index>`.
    pub(super) fn tell(mut self, stage: &Stage, requests: &Requests, departures: &[Departure]) -> String {
        let cluster = stage.cluster.state();
        for (event, at) in cluster.events.iter().zip(&cluster.event_times) {
            let (node, message) = (text(&event["involvedObject"]["name"]), text(&event["message"]));
            self.lines.push((*at, format!("Offramp, of {node}: {message}")));
        }
        drop(cluster);
        for loss in requests.losses() {
            let (cause, instances) = (loss.blame.cause, loss.blame.instances.join(", "));
            let what = format!("LOST {:.1} to {} until {:.2} s", loss.requests, loss.balancer, loss.until);
            self.lines.push((loss.from, format!("{what}: {cause:?}, {instances}")));
        }
        self.lines.sort_by(|first, second| first.0.total_cmp(&second.0));

        let mut story = String::new();
        for (at, line) in &self.lines {
            story += &format!("{at:8.2}  {line}\n");
        }
        for departure in departures {
            let Departure { node, record, lost, .. } = departure;
            story += &format!(
                "node-{node}: {}, and {lost:.1} were lost through it: {record}\n",
                departure.ending()
            );
        }
        for error in stage.stack.errors() {
            story += &format!("an invocation failed: {error}\n");
        }
        story += &calls(stage);
        for (index, instance) in stage.stack.world().instances.values().enumerate() {
            let name = format!("node-{index}");
            story = story.replace(&instance.id, &name).replace(&instance.dns_name(), &name);
        }
        story
    }
}

/// Two runs that differ in any call, or in its time, differ in this line.
fn calls(stage: &Stage) -> String {
    let (cluster, world) = (stage.cluster.state(), stage.stack.world());
    let mut digest = DefaultHasher::new();
    format!("{:?} {:?}", world.calls, cluster.requests).hash(&mut digest);
    let (to_aws, to_cluster) = (world.calls.len(), cluster.requests.len());
    format!(
        "{to_aws} calls to AWS and {to_cluster} to the API server, whose digest is {:016x}\n",
        digest.finish()
    )
}

fn pods_state(pod: &Pod) -> String {
    match &pod.stop {
        _ if pod.ended.is_some() => "ended".into(),
        Some(stop) => format!("{:?}", stop.how).to_lowercase(),
        None if pod.pending => "pending".into(),
        None if pod.is_ready() => format!("ready at {}", pod.address),
        None => format!("unready at {}", pod.address),
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or("none")
}

fn signs(node: &Value) -> String {
    let mut signs = String::new();
    if node.is_null() {
        signs += ", no Node";
    }
    if node["spec"]["unschedulable"] == true {
        signs += ", cordoned";
    }
    if node["metadata"]["deletionTimestamp"].is_string() {
        signs += ", deleted";
    }
    if let Some(value) = node["metadata"]["labels"][EXCLUDE_LABEL].as_str() {
        signs += &format!(", excluded={value}");
    }
    for taint in node["spec"]["taints"].as_array().into_iter().flatten() {
        if taint["key"] != CORDONS_TAINT {
            signs += &format!(", {}", text(&taint["key"]));
        }
    }
    signs
}
