//! The load balancers of which the judge will want to know more. A large drain is in thousands, and few are in doubt.

use std::collections::BTreeSet;

use offramp_model::{
    drain::{BalancerId, Cover, Look, Record},
    verdict::doubts_the_zone,
};

#[derive(Debug, Default)]
pub(crate) struct Doubts {
    covers: BTreeSet<BalancerId>,
    zones: BTreeSet<BalancerId>,
}

impl Doubts {
    pub(super) fn new(record: &Record) -> Self {
        let mut doubts = Self::default();
        for (id, membership) in &record.balancers {
            doubts.on_membership(id, membership.cover);
        }
        for target in record.pods.values().flat_map(|pod| &pod.targets) {
            doubts.on_pod_target(&target.balancer, target.cover);
        }
        doubts
    }

    /// Those in which nothing that stays was serving, and that have not been read since the node began to leave them.
    pub(crate) fn covers(&self) -> impl Iterator<Item = &BalancerId> {
        self.covers.iter()
    }

    /// Those in which its zone may have had nothing else.
    pub(crate) fn zones(&self) -> impl Iterator<Item = &BalancerId> {
        self.zones.iter()
    }

    pub(super) fn on_membership(&mut self, id: &BalancerId, cover: Cover) {
        if cover.after.is_none() && cover.before != Some(Look::COVERED) {
            self.covers.insert(id.clone());
        } else {
            self.covers.remove(id);
        }
        self.on_pod_target(id, cover);
    }

    pub(super) fn on_pod_target(&mut self, id: &BalancerId, cover: Cover) {
        if doubts_the_zone(cover) {
            self.zones.insert(id.clone());
        }
    }
}
