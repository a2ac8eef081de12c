//! Looks at a Service's other pods, on either side of the stop of one that others forward to.

use std::collections::BTreeMap;

use jiff::Timestamp;
use offramp_model::{
    drain::{Look, Others, PodEntry},
    node::{Pod, PodState},
    routes::Service,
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
                all.push(Wanted { due: stopped, need: Some(Need::Lookup(query, stopped)), shows });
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
            let (running_at, stopped_at) = (entry.running_at, entry.stopped_at);
            let is_running =
                listing.answer().iter().any(|pod| pod.id.uid == uid && pod.state == PodState::Live);
            if !is_running && stopped_at.is_none_or(|stopped| listed < stopped) {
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
                } else {
                    zones::close(&mut route.cover, look, looked, running_at, cx.now);
                }
            }
            self.looked.insert(uid, listed);
        }
    }
}

fn lacks_a_look(pod: &PodEntry) -> bool {
    !pod.is_idle && pod.services.iter().any(|service| service.cover.after.is_none())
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
