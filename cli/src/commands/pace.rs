//! What `plan` and `drain` foretell of several nodes together.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use offramp_cli_rules::times::spoken;
use offramp_drain::fleet::{self, Fleet};
use offramp_engine::fleet::{Pace, Rota};
use offramp_model::{drain::Plan, ids::InstanceId};
use serde_json::{Value, json};

use crate::{
    output::{BAD, labelled, line},
    session::Session,
};

/// Warns if nodes that go at no pace would take most of a load balancer with them.
pub(super) async fn warn_of_exodus(
    session: &Session,
    instances: &[InstanceId],
    pace: Pace,
    until: Timestamp,
) {
    if instances.len() > 1 && !pace.is_set() {
        session.out.progress("counting healthy targets");
        fleet::exodus(&session.offramp, instances, until)
            .await
            .into_iter()
            .for_each(|it| session.out.warn(it));
    }
}

/// A paced drain, played through on the plans' estimates.
pub(super) struct Forecast<'a> {
    fleet: &'a Fleet,
    rota: Rota,
    starts: BTreeMap<InstanceId, i64>,
    seconds: i64,
}

impl<'a> Forecast<'a> {
    pub(super) fn new(session: &Session, fleet: &'a Fleet, previews: &[Plan]) -> Self {
        let estimates = BTreeMap::from_iter(previews.iter().map(|it| (&it.instance, it.estimated_seconds)));
        let mut rota = fleet.rota(&session.offramp);
        let (starts, seconds) =
            rota.rehearse(fleet.start().clone(), |it| estimates.get(it).copied().unwrap_or(0));
        Self { fleet, rota, starts, seconds }
    }

    pub(super) fn drains_all(&self) -> bool {
        self.rota.waiting().is_empty()
    }

    pub(super) fn of(&self, instance: &InstanceId) -> Value {
        json!({
            "starts_after_seconds": self.starts.get(instance),
            "already_drained": self.fleet.drained().contains_key(instance),
            "stays": self.rota.obstacle(instance),
        })
    }

    pub(super) fn show(&self) {
        line("");
        let (all, done) = (self.fleet.to_drain().len(), self.fleet.drained().len());
        let earlier =
            if done > 0 { format!(" An earlier run has drained {done} more.") } else { String::new() };
        let time = spoken(SignedDuration::from_secs(self.seconds));
        line(format!(
            "At this pace, {} of {all} nodes would be drained, in about {time}.{earlier}",
            self.starts.len()
        ));
        for instance in self.rota.waiting() {
            let why = self.rota.obstacle(instance).unwrap_or_default();
            labelled(BAD, "problem:", format!("{instance} would stay, unless another target appears: {why}"));
        }
    }
}
