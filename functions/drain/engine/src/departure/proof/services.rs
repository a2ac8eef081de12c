//! Looks at a Service's other pods, on either side of the stop of one that others forward to.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Look, Others, PodEntry},
    node::{Pod, PodState},
    routes::{Coverage, FORWARDED_NEEDS, Service},
};

use super::{Wanted, zones};
use crate::{
    departure::{Context, Journal, LOOK_AGAIN, Leaver},
    inventory::Query,
    wait::Need,
};

#[derive(Debug, Default)]
pub(crate) struct ServiceLooks {
    /// By the pod's UID: when the latest listing that showed it running was asked for.
    looked: BTreeMap<String, Timestamp>,
}

impl ServiceLooks {
    pub(super) fn wanted(&self, leaver: &Leaver, cx: &Context<'_>) -> Vec<Wanted> {
        let joined = leaver.journal.joined();
        let mut all = Vec::new();
        for pod in leaver.record().pods.values().filter(|pod| lacks_a_look(pod)) {
            let query = Query::Pods(namespace(pod).to_owned());
            let shows = "what other pods a Service has";
            if let Some(stopped) = pod.stopped_at {
                for due in [stopped, stopped + lingers(pod)] {
                    all.push(Wanted { due, need: Some(Need::Lookup(query.clone(), due)), shows });
                }
            } else if !pod.stays && (leaver.dry_run || leaver.is_near_evictions(cx.now)) {
                let oldest = joined.max(cx.now - LOOK_AGAIN * 2);
                all.push(Wanted { due: joined, need: Some(Need::Lookup(query, oldest)), shows });
            }
        }
        all
    }

    pub(super) fn take_in(&mut self, journal: &mut Journal, cx: &Context<'_>) {
        let pods = journal.record().pods.iter().filter(|(_, pod)| lacks_a_look(pod));
        for uid in Vec::from_iter(pods.map(|(uid, _)| uid.clone())) {
            let entry = &journal.record().pods[&uid];
            let Some(listing) = cx.inventory.pods.get(namespace(entry)) else { continue };
            let (Some(listed), looked) = (listing.call().fresh(), self.looked.get(&uid).copied()) else {
                continue;
            };
            if looked == Some(listed) {
                continue;
            }
            let open_until = entry.running_at.map(|running| running + lingers(entry));
            let has_stopped = entry.stopped_at.is_some_and(|stopped| stopped <= listed);
            let has_closed = entry.stopped_at.is_some_and(|stopped| stopped + lingers(entry) <= listed);
            let is_running =
                listing.answer().iter().any(|pod| pod.id.uid == uid && pod.state == PodState::Live);
            if !is_running && !has_stopped {
                continue;
            }
            for route in &mut journal.pod(&uid).services {
                let name = route.name.split_once('/');
                let service =
                    name.and_then(|(namespace, name)| cx.inventory.services.answer().named(namespace, name));
                // A Service that has been deleted leads nowhere.
                let all =
                    service.map_or(Others::Staying, |service| others(service, &uid, listing.answer(), cx));
                let look = Look { all, ..Look::COVERED };
                if is_running {
                    route.cover.on_open(look);
                } else if has_closed || all == Others::Nothing {
                    zones::close(&mut route.cover, look, looked, open_until, cx.now);
                }
            }
            if is_running {
                self.looked.insert(uid, listed);
            }
        }
    }
}

fn lacks_a_look(pod: &PodEntry) -> bool {
    !pod.is_idle && pod.services.iter().any(|service| service.cover.after.is_none())
}

/// For how long after its stop the pod is counted on to answer. Another that stops meanwhile was no cover for it.
fn lingers(pod: &PodEntry) -> SignedDuration {
    let has_a_delay = pod.services.iter().all(|service| service.coverage() == Coverage::Enough);
    if has_a_delay { FORWARDED_NEEDS } else { SignedDuration::ZERO }
}

fn namespace(pod: &PodEntry) -> &str {
    pod.name.split_once('/').map_or("", |(namespace, _)| namespace)
}

fn others(service: &Service, but: &str, pods: &[Pod], cx: &Context<'_>) -> Others {
    let mut others = Others::Nothing;
    for pod in pods.iter().filter(|pod| pod.id.uid != but && pod.is_serving() && service.selects(pod)) {
        if !pod.node.as_deref().is_some_and(|node| cx.inventory.is_leaving(node)) {
            return Others::Staying;
        }
        others = Others::Leaving;
    }
    others
}
