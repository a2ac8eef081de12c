//! A run as lines to read: each change to a node, a pod or a target, and each of Offramp's Events.

use std::collections::BTreeMap;

use offramp_model::marks::EXCLUDE_LABEL;
use serde_json::Value;

use super::{Run, stage::Stage};

#[derive(Default)]
pub(super) struct Story {
    states: BTreeMap<String, String>,
    events_told: usize,
    lines: Vec<(f64, String)>,
}

impl Story {
    pub(super) fn step(&mut self, stage: &Stage) {
        let (cluster, world) = (stage.cluster.state(), stage.stack.world());
        let mut states = Vec::new();
        for (id, it) in &world.instances {
            let hook = if world.is_held(id) { ", in the hook" } else { "" };
            states
                .push((id.clone(), format!("{} in {}{hook}{}", it.state, it.zone, signs(cluster.node(id)))));
        }
        for pod in cluster.pods() {
            let state = match &pod.stop {
                _ if pod.ended.is_some() => "ended".into(),
                Some(stop) => format!("{:?}", stop.how).to_lowercase(),
                None if pod.pending => "pending".into(),
                None if pod.is_ready() => format!("ready at {}", pod.address),
                None => format!("unready at {}", pod.address),
            };
            states.push((format!("pod {} on {}", pod.name, pod.instance), state));
        }
        for group in world.balancers.values() {
            for ((id, _), it) in &group.targets {
                let state = if group.holds(it, world.now) { it.state(world.now) } else { "gone" };
                let by = if it.deregistered.is_some() && it.removals > 0 { ", by Offramp" } else { "" };
                states.push((format!("target {id} of {}", group.name), format!("{state}{by}")));
            }
        }
        for (subject, state) in states {
            if self.states.insert(subject.clone(), state.clone()).as_ref() != Some(&state) {
                self.lines.push((cluster.now(), format!("{subject}: {state}")));
            }
        }
        for event in &cluster.events[std::mem::replace(&mut self.events_told, cluster.events.len())..] {
            let [node, message] = [&event["involvedObject"]["name"], &event["message"]].map(text);
            self.lines.push((cluster.now(), format!("Offramp, of {node}: {message}")));
        }
    }

    /// Instances and their Nodes are called `node-<index>`.
    pub(super) fn tell(mut self, stage: &Stage, run: &Run) -> String {
        for it in run.requests.losses() {
            let (requests, cause, instances) = (it.requests, it.cause, it.instances.join(", "));
            let line = format!(
                "LOST {requests:.0} to {} until {:.1} s: {cause:?}, {instances}",
                it.balancer, it.until
            );
            self.lines.push((it.from, line));
        }
        self.lines.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut story = String::from_iter(self.lines.iter().map(|(at, line)| format!("{at:7.1}  {line}\n")));
        for instance in &stage.nodes {
            let record = stage.stack.stored_record(instance);
            if !record.is_null() {
                let [outcome, reason] = [&record["outcome"], &record["reason"]].map(text);
                story += &format!(
                    "{instance}: {outcome} {reason} {} {}\n",
                    record["blockers"], record["warnings"]
                );
            }
        }
        story.extend(stage.stack.errors().iter().map(|error| format!("an invocation failed: {error}\n")));
        stage.stack.world().instances.values().enumerate().fold(story, |story, (index, it)| {
            let name = format!("node-{index}");
            story.replace(&it.id, &name).replace(&it.dns_name(), &name)
        })
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or("none")
}

fn signs(node: &Value) -> String {
    let (metadata, spec) = (&node["metadata"], &node["spec"]);
    let shown = [
        node.is_null().then(|| "no Node".to_owned()),
        (spec["unschedulable"] == true).then(|| "cordoned".into()),
        metadata["deletionTimestamp"].is_string().then(|| "deleted".into()),
        metadata["labels"][EXCLUDE_LABEL].as_str().map(|value| format!("excluded={value}")),
    ];
    let taints = spec["taints"].as_array().into_iter().flatten().map(|it| text(&it["key"]).to_owned());
    shown.into_iter().flatten().chain(taints).map(|sign| format!(", {sign}")).collect()
}
