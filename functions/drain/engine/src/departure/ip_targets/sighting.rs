//! What one read showed of a pod's `ip` target, and whether that put requests at risk.

use jiff::Timestamp;
use offramp_model::drain::{Health, PodEntry, PodTarget, Warning};

use super::backstop::{CONTROLLERS_TIME, Open};
use crate::{inventory::BalancerState, rules::cover::HealthyTargets};

#[derive(Debug)]
pub(super) struct Sighting {
    listed: PodTarget,
    health: Option<Health>,
    was_healthy: bool,
    settles: bool,
    /// The read before, which showed it registered, and this one.
    read_before: Option<Timestamp>,
    read: Option<Timestamp>,
    /// When we deregistered it between the two.
    removed: Option<Timestamp>,
    outlook: HealthyTargets,
}

impl Sighting {
    pub(super) fn new(
        open: &Open,
        listed: PodTarget,
        health: Option<Health>,
        known: &BalancerState,
        outlook: HealthyTargets,
    ) -> Self {
        Self {
            listed,
            health,
            was_healthy: open.was_healthy || health == Some(Health::Healthy),
            settles: known.settles(),
            read_before: open.read,
            read: known.read().fresh(),
            removed: known.removal().fresh().filter(|at| open.read.is_some_and(|read| read <= *at)),
            outlook,
        }
    }

    pub(super) fn listed(&self) -> &PodTarget {
        &self.listed
    }

    pub(super) fn read(&self) -> Option<Timestamp> {
        self.read
    }

    pub(super) fn is_in(&self) -> bool {
        matches!(self.health, Some(Health::Healthy | Health::Registered))
    }

    /// What the record should say of the target now, if that differs.
    pub(super) fn change(&self) -> Option<PodTarget> {
        let (is_out, is_uncovered) = (!self.is_in(), self.is_in() && !self.outlook.stays);
        Some(PodTarget { is_out, is_uncovered, ..self.listed.clone() }).filter(|it| *it != self.listed)
    }

    pub(super) fn has_served(&self, pod: &PodEntry) -> bool {
        self.was_healthy || (pod.has_stopped() && self.health == Some(Health::Draining))
    }

    /// Whether it left its zone, and no more, without a healthy target.
    pub(super) fn has_emptied_its_zone(&self, pod: &PodEntry) -> bool {
        self.has_served(pod) && pod.has_stopped() && !self.outlook.dark && self.outlook.zone_uncovered
    }

    pub(super) fn warnings(&self, entry: &PodEntry) -> Vec<Warning> {
        if !self.has_served(entry) {
            return Vec::new();
        }
        let Self { listed, read, removed, .. } = self;
        let (pod, balancer) = (entry.name.clone(), listed.balancer.clone());
        // When it was last known to be registered, and first known not to be.
        let (last_in, first_out) = if self.is_in() { (*read, None) } else { (*removed, removed.or(*read)) };
        let is_late =
            |at| last_in >= Some(at + listed.spare(self.settles)) || first_out > Some(at + listed.delay());
        let was_unwatched = |at| {
            listed.is_uncovered && self.read_before < Some(at) && *read > Some(at + CONTROLLERS_TIME * 2)
        };
        let last = (entry.has_stopped() && self.outlook.dark).then(|| Warning::LastTarget(balancer.clone()));
        let timing = match (listed.delay_seconds, listed.needs_seconds) {
            (Some(has), needs) if has < needs => Some(Warning::ShortDelay { pod, balancer, has, needs }),
            _ if entry.stopped_at.is_some_and(is_late) => Some(Warning::DrainedLate { pod, balancer }),
            // It may have been the last, and its replacement healthy by now.
            _ => entry.stopped_at.is_some_and(was_unwatched).then_some(Warning::Unwatched { pod }),
        };
        timing.into_iter().chain(last).collect()
    }
}

#[cfg(test)]
mod tests {
    use offramp_model::drain::Target;

    use super::*;
    use crate::{cases::at, departure::fixture::id};

    #[test]
    fn a_target_must_be_known_to_be_out_before_its_pods_delay_ends() {
        let pod = PodEntry { stopped_at: Some(at(100)), ..PodEntry::default() };
        for (health, read, removed, is_late) in [
            (Health::Healthy, 105, None, false),
            (Health::Healthy, 112, None, true),
            (Health::Draining, 115, None, false),
            (Health::Draining, 116, None, true),
            (Health::Draining, 200, Some(106), false),
            (Health::Draining, 200, Some(112), true),
        ] {
            let it = Sighting {
                listed: PodTarget {
                    balancer: id("api"),
                    target: Target::default(),
                    delay_seconds: Some(15),
                    needs_seconds: 15,
                    is_out: false,
                    is_uncovered: false,
                },
                health: Some(health),
                was_healthy: true,
                settles: false,
                read_before: Some(at(90)),
                read: Some(at(read)),
                removed: removed.map(at),
                outlook: HealthyTargets::default(),
            };
            let late = Warning::DrainedLate { pod: String::new(), balancer: id("api") };
            assert_eq!(it.warnings(&pod), Vec::from_iter(is_late.then_some(late)), "{health:?} at {read}");
        }
    }
}
