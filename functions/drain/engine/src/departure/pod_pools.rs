//! The pools that pods are taken from one by one: the target groups that have them by address, and the Services through which
//! others forward to them.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use offramp_model::{
    drain::PodEntry,
    ids::InstanceId,
    node::{Pod, PodState},
    routes::Service,
};

use super::{Context, LOOK_AGAIN, Leaver, Supply};
use crate::{
    blocker::Blocker,
    inventory::Query,
    rules::{
        deadline::patience,
        queue::{Admit, Pool, Stock, admit},
    },
    wait::Need,
};

/// A pod that a pool cannot do without.
#[derive(Debug, Clone)]
pub(super) struct Shortage {
    pub pod: Pod,
    pub pool: Pool,
    pub admit: Admit,
}

impl Shortage {
    pub(super) fn blocker(&self) -> Blocker {
        let pod = self.pod.id.to_string();
        let pool = match &self.pool {
            _ if self.admit == Admit::Unknown => {
                return Blocker::Kept { pod, why: "its namespace's pods are yet to be listed" };
            }
            Pool::Balancer(id) => id.to_string(),
            Pool::Service(name) => format!("the Service {name}"),
            Pool::Budget(id) => format!("the budget {id}"),
        };
        Blocker::LastPod { pod, pool, is_coming: self.admit == Admit::AwaitReplacement }
    }
}

#[derive(Debug, Default)]
pub(crate) struct PodPools {
    /// By UID: since when each pod has been due to stop.
    due: BTreeMap<String, Timestamp>,
    /// Those that a pool keeps, as of this decision.
    kept: Vec<Shortage>,
}

impl PodPools {
    pub(super) fn begin_decision(&mut self) {
        self.kept.clear();
    }

    pub(super) fn note_due(&mut self, pod: &Pod, now: Timestamp) -> Timestamp {
        *self.due.entry(pod.id.uid.clone()).or_insert(now)
    }

    pub(super) fn keep(&mut self, shortage: Shortage) {
        self.kept.push(shortage);
    }

    pub(super) fn kept(&self) -> &[Shortage] {
        &self.kept
    }

    /// The pools that only a read of a load balancer can refill.
    pub(crate) fn awaited(&self) -> impl Iterator<Item = &Pool> {
        self.kept.iter().map(|shortage| &shortage.pool)
    }

    pub(super) fn needs(&self, cx: &Context<'_>) -> Vec<Need> {
        let namespaces = BTreeSet::from_iter(self.kept.iter().map(|shortage| &shortage.pod.id.namespace));
        namespaces
            .into_iter()
            .map(|namespace| Need::Lookup(Query::Pods(namespace.clone()), cx.now - LOOK_AGAIN / 2))
            .collect()
    }
}

/// Those that count the pod, by the latest read.
pub(super) fn pools_of(uid: &str, entry: &PodEntry, leaver: &Leaver) -> Vec<Pool> {
    let healthy = entry.targets.iter().filter(|target| leaver.ip_targets.is_healthy(uid, &target.balancer));
    let mut pools = Vec::from_iter(healthy.map(|target| Pool::Balancer(target.balancer.clone())));
    pools.extend(entry.services.iter().map(|service| Pool::Service(service.name.clone())));
    pools.dedup();
    pools
}

/// The worst answer of the pod's pools, unless all can do without it. `going`: the node's pods that go in this decision too.
/// `due`: since when it could have gone.
pub(super) fn shortage(
    pod: &Pod,
    going: &[&Pod],
    due: Timestamp,
    leaver: &Leaver,
    cx: &Context<'_>,
) -> Option<Shortage> {
    let entry = leaver.record().pods.get(&pod.id.uid)?;
    if !pod.is_serving() || leaver.journal.supply() >= Supply::GroupClosed {
        return None;
    }
    let listing = cx.inventory.pods.get(&pod.id.namespace);
    let listed =
        listing.and_then(|listing| listing.call().fresh()).filter(|listed| *listed >= due - LOOK_AGAIN * 2);
    let case = Case {
        pod,
        services: cx.inventory.services.answer().selecting(pod),
        going,
        listed: listed.zip(listing.map(|listing| &listing.answer()[..])),
        leaver,
        cx,
    };
    let answers = pools_of(&pod.id.uid, entry, leaver).into_iter().map(|pool| (case.answer(&pool), pool));
    let (admit, pool) = answers.max()?;
    let patience = if leaver.policy().is_urgent() { patience::QUICK_SEARCH } else { patience::CLUSTER };
    let is_patient = cx.now < due + leaver.times().patience(patience);
    match admit {
        Admit::Go => None,
        Admit::Unknown if !is_patient => None,
        _ => Some(Shortage { pod: pod.clone(), pool, admit }),
    }
}

struct Case<'a> {
    pod: &'a Pod,
    /// Those that select it.
    services: Vec<&'a Service>,
    going: &'a [&'a Pod],
    /// When its namespace was listed, and what that showed.
    listed: Option<(Timestamp, &'a [Pod])>,
    leaver: &'a Leaver,
    cx: &'a Context<'a>,
}

impl Case<'_> {
    fn answer(&self, pool: &Pool) -> Admit {
        let mut taken = BTreeSet::from_iter(self.cx.inventory.queue.taken(pool).map(|(_, pod)| &pod.id.uid));
        let record = self.leaver.record();
        let is_in_pool = |uid: &String| {
            record.pods.get(uid).is_some_and(|entry| pools_of(uid, entry, self.leaver).contains(pool))
        };
        taken.extend(self.going.iter().map(|pod| &pod.id.uid).filter(|uid| is_in_pool(uid)));
        taken.remove(&self.pod.id.uid);
        let (serving, taken, is_starting) = match pool {
            Pool::Balancer(id) => {
                let healthy = self.leaver.ip_targets.healthy(id);
                let Some(elsewhere) = self.going_elsewhere() else { return Admit::Unknown };
                (healthy.all.count(), taken.len() + elsewhere, healthy.starting)
            }
            Pool::Service(name) => {
                let Some((serving, taken)) = self.count_endpoints(name, &taken) else {
                    return Admit::Unknown;
                };
                (serving, taken, false)
            }
            Pool::Budget(_) => return Admit::Go,
        };
        match admit(1, taken, Some(&Stock::keeping_one(serving, is_starting))) {
            Admit::Short => self.look_for_replacement(pool),
            answer => answer,
        }
    }

    /// The Service's Ready pods, and how many of those are taken.
    fn count_endpoints(&self, name: &str, taken: &BTreeSet<&String>) -> Option<(usize, usize)> {
        let (_, pods) = self.listed?;
        let service = self.services.iter().find(|service| service.to_string() == name);
        // One that has been deleted leads nowhere.
        let Some(service) = service else { return Some((usize::MAX, 0)) };
        let (mut serving, mut gone) = (1, 0);
        for other in pods
            .iter()
            .filter(|other| other.id != self.pod.id && other.is_serving() && service.selects(other))
        {
            serving += 1;
            if !taken.contains(&other.id.uid) && !self.goes_first_elsewhere(other) {
                // More would change nothing.
                break;
            }
            gone += 1;
        }
        Some((serving, gone))
    }

    /// Whether another process is draining the pod's node, and goes before this one.
    fn goes_first_elsewhere(&self, pod: &Pod) -> bool {
        let instance = pod.node.as_deref().and_then(|node| self.cx.inventory.leaving_instance(node));
        instance.is_some_and(|other| self.is_ahead(other))
    }

    fn is_ahead(&self, other: &InstanceId) -> bool {
        let inventory = self.cx.inventory;
        inventory.queue.claim(other).is_none() && inventory.goes_first(other, self.leaver.instance())
    }

    /// How many pods like this one such nodes have, which a read may still show as healthy. `None` until a listing shows that.
    fn going_elsewhere(&self) -> Option<usize> {
        if !self.cx.inventory.balancers.leaving().keys().any(|other| self.is_ahead(other)) {
            return Some(0);
        }
        let (_, pods) = self.listed?;
        Some(
            pods.iter()
                .filter(|other| {
                    other.state != PodState::Finished
                        && self.is_alike(other)
                        && self.goes_first_elsewhere(other)
                })
                .count(),
        )
    }

    fn is_alike(&self, other: &Pod) -> bool {
        other.id != self.pod.id
            && (other.labels == self.pod.labels || self.services.iter().any(|service| service.selects(other)))
    }

    fn look_for_replacement(&self, pool: &Pool) -> Admit {
        let (inventory, now) = (self.cx.inventory, self.cx.now);
        let Some((listed, pods)) = self.listed else { return Admit::Unknown };
        let is_new = |other: &Pod| {
            let is_staying = other.node.as_deref().is_none_or(|node| !inventory.is_leaving(node));
            other.state == PodState::Live
                && is_staying
                && now < other.created + self.cx.settings.last_target_wait
        };
        let is_going =
            self.leaver.policy().empties_the_node() && self.going.iter().any(|other| self.is_alike(other));
        let is_owed =
            inventory.queue.owing(pool, listed).next().is_some() || self.going_elsewhere() > Some(0);
        if is_going || is_owed || pods.iter().any(|other| self.is_alike(other) && is_new(other)) {
            Admit::AwaitReplacement
        } else {
            Admit::Short
        }
    }
}
