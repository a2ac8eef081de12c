//! Who else would take a load balancer's traffic?

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Health, Look, Others},
    seconds,
};

/// A Node or a pod that is this old has had time to pass even AWS's default health checks.
pub(crate) const ESTABLISHED_AFTER: SignedDuration = seconds(300);

/// One target of a read.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Seen<'a> {
    pub health: Health,
    /// It has yet to pass or fail its first health checks.
    pub starting: bool,
    /// `None` may be any.
    pub zone: Option<&'a str>,
    /// It is an instance, and so in one zone, but newer than our listings.
    pub unplaced: bool,
    /// Of its Node, if it is one.
    pub created: Option<Timestamp>,
    pub is_leaving: bool,
}

/// What one read shows of all targets together.
#[derive(Debug, Default)]
pub(crate) struct Cover<'a> {
    all: Servers,
    by_zone: BTreeMap<Option<&'a str>, Servers>,
    /// The zones in which a target that stays is starting.
    starting: BTreeSet<Option<&'a str>>,
    has_unhealthy: bool,
    /// One that stays is healthy, and counts for no zone.
    has_unplaced: bool,
}

/// The healthy targets of a load balancer, or of a zone of it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Servers {
    staying: usize,
    leaving: usize,
    /// When the oldest that stays was made. One that is no Node counts as old.
    oldest_staying: Option<Timestamp>,
}

impl Servers {
    #[cfg(test)]
    pub(crate) fn staying(count: usize) -> Self {
        Self { staying: count, leaving: 0, oldest_staying: (count > 0).then_some(Timestamp::UNIX_EPOCH) }
    }

    pub(crate) fn count(self) -> usize {
        self.staying + self.leaving
    }

    fn and(self, other: Self) -> Self {
        Self {
            staying: self.staying + other.staying,
            leaving: self.leaving + other.leaving,
            oldest_staying: self.oldest_staying.into_iter().chain(other.oldest_staying).min(),
        }
    }

    fn beside(self, own: usize) -> Others {
        if self.staying > 0 {
            Others::Staying
        } else if self.leaving > own {
            Others::Leaving
        } else {
            Others::Nothing
        }
    }

    fn was_established_by(self, time: Timestamp) -> bool {
        self.oldest_staying.is_some_and(|created| created + ESTABLISHED_AFTER <= time)
    }
}

/// What that means for one departure.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct HealthyTargets {
    pub all: Servers,
    /// `None` if its zone is unknown, or no other has a healthy target.
    pub in_zone: Option<Servers>,
    /// Of the targets that stay: whether one is failing its health checks, is starting, or is starting in its zone.
    pub has_unhealthy: bool,
    pub starting: bool,
    pub zone_starting: bool,
    /// A healthy target that stays is in a zone that we have yet to learn.
    pub has_unplaced: bool,
    /// One of its own targets may get requests at any moment: it is starting, or a zonal shift may end.
    pub is_own_starting: bool,
}

impl HealthyTargets {
    /// For a target group that no load balancer uses, and that so misses nobody.
    pub(crate) fn not_needed() -> Self {
        let all =
            Servers { staying: usize::MAX / 2, leaving: 0, oldest_staying: Some(Timestamp::UNIX_EPOCH) };
        Self { all, ..Self::default() }
    }

    /// Whether one that nobody is draining is healthy.
    pub(crate) fn stays(&self) -> bool {
        self.all.staying > 0
    }

    pub(crate) fn is_dark(&self) -> bool {
        self.all.count() == 0
    }

    /// Whether other zones have a healthy target, and none is known to stay in its own.
    pub(crate) fn lacks_its_zone(&self) -> bool {
        self.in_zone.is_some_and(|servers| servers.staying == 0)
    }

    /// What else serves, beside so many healthy targets of the departure's own.
    pub(crate) fn beside(&self, own: usize) -> Look {
        let zone = match self.in_zone.map(|servers| servers.beside(own)) {
            Some(Others::Leaving | Others::Nothing) if self.has_unplaced => Others::Unplaced,
            zone => zone.unwrap_or(Others::Staying),
        };
        Look { all: self.all.beside(own), zone }
    }

    /// For a closing that we did not see: what must have been serving by then, since it is on Nodes that are older.
    pub(crate) fn established_by(&self, time: Timestamp) -> Option<Look> {
        let is_zone_established = self.in_zone.is_none_or(|servers| servers.was_established_by(time));
        let zone = if is_zone_established { Others::Staying } else { Others::Leaving };
        self.all.was_established_by(time).then_some(Look { all: Others::Staying, zone })
    }
}

impl<'a> Cover<'a> {
    pub(crate) fn add(&mut self, target: Seen<'a>) {
        match target.health {
            Health::Healthy => self.add_healthy(target),
            Health::Registered if target.is_leaving => {}
            Health::Registered if target.starting => {
                self.starting.insert(target.zone);
            }
            Health::Registered => self.has_unhealthy = true,
            Health::Draining => {}
        }
    }

    fn add_healthy(&mut self, target: Seen<'a>) {
        let one = if target.is_leaving {
            Servers { leaving: 1, ..Servers::default() }
        } else {
            Servers { staying: 1, leaving: 0, oldest_staying: Some(target.created.unwrap_or_default()) }
        };
        self.all = self.all.and(one);
        if target.unplaced {
            self.has_unplaced |= !target.is_leaving;
        } else {
            let in_zone = self.by_zone.entry(target.zone).or_default();
            *in_zone = in_zone.and(one);
        }
    }

    pub(crate) fn for_zone(&self, zone: Option<&'a str>) -> HealthyTargets {
        let servers = |zone| self.by_zone.get(&zone).copied().unwrap_or_default();
        let serves_elsewhere =
            self.has_unplaced || self.by_zone.keys().any(|other| other.is_some() && *other != zone);
        let is_zoned = zone.is_some() && serves_elsewhere;
        let in_zone = if is_zoned { Some(servers(zone).and(servers(None))) } else { None };
        HealthyTargets {
            all: self.all,
            in_zone,
            has_unhealthy: self.has_unhealthy,
            starting: !self.starting.is_empty(),
            zone_starting: self.starting.contains(&zone) || self.starting.contains(&None),
            has_unplaced: self.has_unplaced,
            is_own_starting: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STAYS: Seen<'_> = Seen {
        health: Health::Healthy,
        starting: false,
        zone: Some("b"),
        unplaced: false,
        created: None,
        is_leaving: false,
    };

    #[test]
    fn a_zone_is_covered_only_by_a_target_that_stays_there_or_serves_every_zone() {
        let ours = Seen { zone: Some("a"), is_leaving: true, ..STAYS };
        let starting = |zone| Seen { health: Health::Registered, starting: true, zone, ..STAYS };
        for (targets, expected) in [
            (vec![ours, STAYS], [true, false]),
            (vec![ours, Seen { zone: Some("b"), ..ours }], [true, false]),
            (vec![ours, STAYS, starting(Some("a"))], [true, true]),
            (vec![ours, STAYS, starting(Some("b"))], [true, false]),
            (vec![ours, Seen { zone: Some("a"), ..STAYS }], [false; 2]),
            (vec![ours, Seen { zone: None, ..STAYS }], [false; 2]),
            (vec![ours, Seen { zone: None, unplaced: true, ..STAYS }], [true, false]),
            (vec![ours], [false; 2]),
        ] {
            let mut cover = Cover::default();
            targets.iter().for_each(|target| cover.add(*target));
            let healthy = cover.for_zone(Some("a"));
            assert_eq!([healthy.lacks_its_zone(), healthy.zone_starting], expected, "{targets:?}");
        }
    }
}
