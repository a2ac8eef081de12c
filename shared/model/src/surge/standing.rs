//! What has come of a release, and when it is undone.

use jiff::{SignedDuration, Timestamp};

use super::{Change, Owners};
use crate::{
    drain::{Health, Sighting},
    ids::InstanceId,
    node::{Pod, PodState},
};

/// How long the other tool has to evict a released pod once our departure has ended.
const LEFT_TO_OTHERS: SignedDuration = SignedDuration::from_mins(2);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Standing {
    /// Its ReplicaSet has gone, so nothing would adopt it.
    Orphaned,
    /// A rollout or a scale to 0 has emptied its ReplicaSet.
    Unwanted,
    /// Its ReplicaSet cannot create the replacement, and tries ever less often.
    Failed(String),
    /// There is no replacement yet.
    Missing,
    /// The replacement tolerates the cordon, and is on the same node.
    Futile,
    /// One of its ReplicaSet's pods is not Ready. If the pod is put back, that is the one which is deleted.
    Starting,
    /// All are Ready. If the pod is put back, any one is deleted.
    Ready,
}

impl Standing {
    /// `pods` and `owners` are those of the released pod's namespace, as read after its release.
    pub fn of(pod: &Pod, pods: &[Pod], owners: &Owners) -> Self {
        let Some(set) = owners.replica_set_of(pod) else { return Self::Orphaned };
        let is_owned =
            |other: &&Pod| other.state == PodState::Live && other.controller.as_ref() == Some(&set.uid);
        let owned = Vec::from_iter(pods.iter().filter(is_owned));
        if set.replicas == 0 {
            Self::Unwanted
        } else if owned.len() < set.replicas as usize {
            set.failure.clone().map_or(Self::Missing, Self::Failed)
        } else if owned.iter().all(|other| other.node == pod.node) {
            Self::Futile
        } else if owned.iter().all(|other| other.ready) {
            Self::Ready
        } else {
            Self::Starting
        }
    }

    /// What cannot wait, whoever is draining the node, with the reason.
    pub fn remedy(&self) -> Option<(Change, String)> {
        match self {
            Self::Orphaned => Some((Change::Evict, "its ReplicaSet has gone".into())),
            Self::Unwanted => Some((Change::PutBack, "its ReplicaSet has been scaled to 0".into())),
            Self::Failed(why) => Some((Change::PutBack, format!("its ReplicaSet cannot create pods: {why}"))),
            Self::Missing | Self::Futile | Self::Starting | Self::Ready => None,
        }
    }
}

/// A released pod on a node that no departure of ours is at work on.
#[derive(Debug, Clone, Copy)]
pub struct Abandoned {
    /// The Node is still cordoned, tainted or deleted.
    pub is_node_leaving: bool,
    /// When a departure last did something there.
    pub since: Timestamp,
    /// A load balancer has no healthy target but the pod's.
    pub is_needed: bool,
}

impl Abandoned {
    pub fn remedy(&self, standing: &Standing, now: Timestamp) -> Option<(Change, String)> {
        if let Some(remedy) = standing.remedy() {
            return Some(remedy);
        }
        let may_be_deleted = matches!(standing, Standing::Ready | Standing::Futile);
        if may_be_deleted && self.is_needed {
            None
        } else if !self.is_node_leaving {
            Some((Change::PutBack, "its node's departure was called off".into()))
        } else if now.duration_since(self.since) >= LEFT_TO_OTHERS {
            Some((Change::PutBack, "nobody has evicted it".into()))
        } else {
            None
        }
    }
}

/// Whether the load balancer has a healthy target, and each leads to this pod or its instance.
pub fn serves_only_through(pod: &Pod, instance: &InstanceId, targets: &[Sighting]) -> bool {
    let is_the_pods = |sighting: &Sighting| {
        sighting.instance.as_ref() == Some(instance)
            || sighting.target.address.is_some_and(|address| pod.addresses.contains(&address))
    };
    let mut healthy =
        targets.iter().filter(|target| target.health == Health::Healthy && !target.shifted).peekable();
    healthy.peek().is_some() && healthy.all(is_the_pods)
}

#[cfg(test)]
mod tests {
    use super::{super::cases::*, *};
    use crate::drain::Target;

    #[test]
    fn a_release_stands_by_its_replica_set_and_that_sets_pods() {
        use Standing::*;
        let ready = Pod { node: Some("other".into()), ..pod("new") };
        let stopping = Pod { state: PodState::Terminating, ..ready.clone() };
        let failing = super::super::ReplicaSet { failure: Some("quota".into()), ..replica_set("one", 1) };
        // One that was made anew has another UID, and adopts the pod all the same.
        let remade = super::super::ReplicaSet { uid: "remade".into(), ..replica_set("one", 1) };
        for (set, new, expected) in [
            (replica_set("one", 1), ready.clone(), Ready),
            (replica_set("one", 1), Pod { ready: false, ..ready.clone() }, Starting),
            (replica_set("one", 1), pod("beside-it"), Futile),
            (replica_set("one", 1), stopping.clone(), Missing),
            (replica_set("one", 2), ready.clone(), Missing),
            (remade, ready.clone(), Missing),
            (failing.clone(), stopping, Failed("quota".into())),
            (failing, ready.clone(), Ready),
            (replica_set("one", 0), ready.clone(), Unwanted),
            (replica_set("two", 1), ready, Orphaned),
        ] {
            let owners = Owners { replica_sets: vec![set], ..owners() };
            assert_eq!(Standing::of(&released(), &[released(), new], &owners), expected);
        }
    }

    #[test]
    fn an_abandoned_pod_is_put_back_once_nobody_will_evict_it_and_no_request_needs_it() {
        use Standing::*;
        for (standing, is_node_leaving, is_needed, second, expected) in [
            (Starting, true, true, 119, None),
            (Starting, true, true, 120, Some(Change::PutBack)),
            (Starting, false, true, 0, Some(Change::PutBack)),
            (Ready, false, true, 9999, None),
            (Ready, false, false, 0, Some(Change::PutBack)),
            (Failed(String::new()), true, true, 0, Some(Change::PutBack)),
            (Unwanted, true, true, 0, Some(Change::PutBack)),
            (Orphaned, true, true, 0, Some(Change::Evict)),
        ] {
            let remedy = Abandoned { is_node_leaving, since: at(0), is_needed }.remedy(&standing, at(second));
            assert_eq!(remedy.map(|(change, _)| change), expected, "{standing:?} at {second}");
        }
    }

    #[test]
    fn a_pod_is_needed_only_while_its_target_is_the_only_healthy_one() {
        let (own, other) = ("10.0.0.1".parse().unwrap(), "10.0.0.2".parse().unwrap());
        let pod = Pod { addresses: vec![own], ..released() };
        let is_needed = |healths: [Health; 2]| {
            let sighting = |(address, health)| Sighting {
                instance: None,
                target: Target { address: Some(address), ..Target::default() },
                health,
                starting: false,
                shifted: false,
            };
            let targets = Vec::from_iter([own, other].into_iter().zip(healths).map(sighting));
            serves_only_through(&pod, &"i-0000000000000000a".parse().unwrap(), &targets)
        };
        let (healthy, unhealthy) = (Health::Healthy, Health::Registered);
        assert_eq!([[healthy, unhealthy], [healthy; 2], [unhealthy; 2]].map(is_needed), [true, false, false]);
    }
}
