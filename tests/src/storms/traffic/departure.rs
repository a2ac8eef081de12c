//! What a record says of a departure, beside what really happened.

use serde_json::Value;

use super::requests::Requests;
use crate::storms::stage::Stage;

#[derive(Debug, Clone)]
pub struct Departure {
    /// Its place in the plot.
    pub node: usize,
    /// As it is stored.
    pub record: Value,
    /// The requests that were lost on any route to the instance or its pods, or because they were the last that served.
    pub lost: f64,
    /// Offramp listed its pods before any was told to stop, and each had the stop delay that it needs.
    pub was_provable: bool,
}

impl Departure {
    pub(super) fn all(stage: &Stage, requests: &Requests) -> Vec<Self> {
        let mut departures = Vec::new();
        for leaver in &stage.plot.leavers {
            let instance = stage.instance(leaver);
            let records = stage.stack.stored_records(instance);
            // Every loss falls to one record. The first answers for all before it, whenever Offramp heard of the node.
            let mut from = f64::NEG_INFINITY;
            for (index, record) in records.iter().enumerate() {
                let until = records.get(index + 1).map_or(f64::INFINITY, |next| noticed(next, stage));
                let mut lost = 0.0;
                for loss in requests.losses() {
                    if loss.blame.instances.iter().any(|id| id == instance)
                        && (from..until).contains(&loss.from)
                    {
                        lost += loss.requests;
                    }
                }
                let was_provable = was_listed_in_time(instance, stage) && had_stop_delays(instance, stage);
                departures.push(Self { node: leaver.node, record: record.clone(), lost, was_provable });
                from = until;
            }
        }
        departures
    }

    pub fn is_clean(&self) -> bool {
        self.record["outcome"] == "clean"
    }

    /// `clean`, or else the stored name of its reason.
    pub fn ending(&self) -> &str {
        if self.is_clean() { "clean" } else { self.record["reason"].as_str().unwrap_or("no outcome") }
    }
}

fn noticed(record: &Value, stage: &Stage) -> f64 {
    let at = record["steps"]["noticed"].as_str().and_then(|text| text.parse().ok());
    stage.stack.seconds(at.expect("a record says when it was noticed"))
}

fn was_listed_in_time(instance: &str, stage: &Stage) -> bool {
    let node = stage.stack.world().instances[instance].dns_name();
    let cluster = stage.cluster.state();
    let Some(listing) = cluster.requests.iter().find(|request| request.listed_all_pods_on(&node)) else {
        return false;
    };
    let on_node = cluster.pods().iter().filter(|pod| pod.instance == instance);
    on_node.filter_map(|pod| pod.stop.as_ref()).all(|stop| stop.at > listing.at)
}

fn had_stop_delays(instance: &str, stage: &Stage) -> bool {
    let cluster = stage.cluster.state();
    stage.plot.apps.iter().all(|app| {
        let mut pods = cluster.pods().iter().filter(|pod| pod.instance == instance && pod.app == app.name);
        pods.all(|pod| pod.stop_delay() >= app.needed_stop_delay(&stage.plot.settings))
    })
}
