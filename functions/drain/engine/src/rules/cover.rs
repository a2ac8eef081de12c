//! Who else would take a load balancer's traffic?

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Health, Look, Others},
    seconds,
};

/// A Node that is this old has had time to pass even AWS's default health checks.
const ESTABLISHED_AFTER: SignedDuration = seconds(300);

/// A departure's place among those that are leaving one load balancer.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Place {
    /// Among the drains by hand.
    pub by_hand: Option<u64>,
    /// Among this board's departures, if it can still wait for an earlier one.
    pub on_board: Option<usize>,
}

/// One target of a read.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Seen<'a> {
    pub health: Health,
    /// It has yet to pass or fail its first health checks.
    pub starting: bool,
    pub zone: Option<&'a str>,
    /// It is an instance, and so in one zone, but newer than our listings.
    pub unplaced: bool,
    /// Of its Node, if it is one.
    pub created: Option<Timestamp>,
    /// `None` if nobody is draining it.
    pub leaving: Option<Place>,
}

/// The zones of some targets. One whose zone is unknown may be in any.
#[derive(Debug, Default)]
struct Zones<'a>(BTreeSet<Option<&'a str>>);

impl Zones<'_> {
    fn may_have(&self, zone: &str) -> bool {
        self.0.iter().any(|it| it.is_none_or(|it| it == zone))
    }
}

/// What one read shows of all targets together.
#[derive(Debug, Default)]
pub(crate) struct Cover<'a> {
    healthy: Zones<'a>,
    /// Of those that nobody is draining.
    staying: Zones<'a>,
    starting: Zones<'a>,
    has_unhealthy: bool,
    /// One that stays is healthy, and counts for no zone.
    has_unplaced: bool,
    /// The latest among the healthy ones that are leaving.
    last: Place,
    all: Servers,
    by_zone: BTreeMap<Option<&'a str>, Servers>,
}

/// The healthy targets of a load balancer, or of a zone of it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Servers {
    /// When the oldest that stays was made. One that is no Node counts as old.
    oldest_staying: Option<Timestamp>,
    leaving: usize,
}

impl Servers {
    fn and(self, other: Self) -> Self {
        let oldest_staying = self.oldest_staying.into_iter().chain(other.oldest_staying).min();
        Self { oldest_staying, leaving: self.leaving + other.leaving }
    }

    fn beside(self, own: usize) -> Others {
        if self.oldest_staying.is_some() {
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
    /// It can count on another healthy target.
    pub covered: bool,
    /// And on one that nobody is draining.
    pub stays: bool,
    /// A later departure is healthy there, and would wait for this one's replacement.
    pub followed: bool,
    /// No target is healthy.
    pub dark: bool,
    /// No target that stays is failing its health checks.
    pub alone: bool,
    pub starting: bool,
    /// Other zones have a healthy target, and none stays in its own.
    pub zone_uncovered: bool,
    /// Unless a target whose zone we have yet to learn is there.
    pub zone_unsure: bool,
    pub zone_starting: bool,
    /// One of its own targets may get requests at any moment: it is starting, or a zonal shift may end.
    pub is_own_starting: bool,
    pub all: Servers,
    /// `None` if its zone is unknown, or no other has a healthy target.
    pub in_zone: Option<Servers>,
}

impl HealthyTargets {
    /// What else serves, beside so many healthy targets of the departure's own.
    pub(crate) fn beside(&self, own: usize) -> Look {
        let zone = match self.in_zone.map(|servers| servers.beside(own)) {
            Some(Others::Leaving | Others::Nothing) if self.zone_unsure => Others::Unplaced,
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
    pub(crate) fn add(&mut self, Seen { health, starting, zone, unplaced, created, leaving }: Seen<'a>) {
        if health == Health::Healthy {
            let oldest_staying = if leaving.is_none() { Some(created.unwrap_or_default()) } else { None };
            let this = Servers { oldest_staying, leaving: usize::from(leaving.is_some()) };
            self.all = self.all.and(this);
            if !unplaced {
                let in_zone = self.by_zone.entry(zone).or_default();
                *in_zone = in_zone.and(this);
            }
        }
        self.healthy.0.extend((health == Health::Healthy).then_some(zone));
        match (health, leaving) {
            (Health::Healthy, None) if unplaced => self.has_unplaced = true,
            (Health::Healthy, None) => _ = self.staying.0.insert(zone),
            (Health::Healthy, Some(Place { by_hand, on_board })) => {
                self.last = Place {
                    by_hand: by_hand.max(self.last.by_hand),
                    on_board: on_board.max(self.last.on_board),
                };
            }
            (Health::Registered, None) if starting => _ = self.starting.0.insert(zone),
            (Health::Registered, None) => self.has_unhealthy = true,
            _ => {}
        }
    }

    /// Drains by hand take turns: a later one counts the earlier as gone, so the earlier can count on it.
    pub(crate) fn for_one(
        &self,
        by_hand: Option<u64>,
        on_board: usize,
        zone: Option<&'a str>,
    ) -> HealthyTargets {
        let stays = self.has_unplaced || !self.staying.0.is_empty();
        let serves_elsewhere =
            |zone: &str| self.has_unplaced || self.healthy.0.iter().flatten().any(|it| *it != zone);
        let servers = |zone| self.by_zone.get(&zone).copied().unwrap_or_default();
        let in_zone =
            zone.filter(|zone| serves_elsewhere(zone)).map(|zone| servers(Some(zone)).and(servers(None)));
        let zone = zone.filter(|zone| serves_elsewhere(zone) && !self.staying.may_have(zone));
        HealthyTargets {
            stays,
            is_own_starting: false,
            all: self.all,
            in_zone,
            covered: stays || by_hand.is_some_and(|ours| self.last.by_hand > Some(ours)),
            followed: self.last.on_board > Some(on_board),
            dark: self.healthy.0.is_empty(),
            alone: !self.has_unhealthy,
            starting: !self.starting.0.is_empty(),
            zone_uncovered: zone.is_some(),
            zone_unsure: zone.is_some() && self.has_unplaced,
            zone_starting: zone.is_some_and(|zone| self.starting.may_have(zone)),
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
        leaving: None,
    };

    fn cover<'a>(targets: &[Seen<'a>]) -> Cover<'a> {
        let mut cover = Cover::default();
        targets.iter().for_each(|it| cover.add(*it));
        cover
    }

    #[test]
    fn of_drains_by_hand_the_last_waits_and_the_function_counts_on_none_of_them() {
        let turn = |by_hand| Seen { leaving: Some(Place { by_hand, on_board: None }), ..STAYS };
        let unhealthy = Seen { health: Health::Registered, ..STAYS };
        for (healthy, covered) in [
            ([turn(Some(1)), turn(Some(2)), unhealthy], [true, false, false]),
            ([turn(Some(1)), turn(None), unhealthy], [false, false, false]),
            ([turn(Some(2)), STAYS, unhealthy], [true, true, true]),
        ] {
            let covers = |by_hand| cover(&healthy).for_one(by_hand, 0, None).covered;
            assert_eq!([Some(1), Some(2), None].map(covers), covered, "{healthy:?}");
        }
    }

    #[test]
    fn a_zone_is_covered_only_by_a_target_that_stays_there_or_serves_every_zone() {
        let ours = Seen { zone: Some("a"), leaving: Some(Place::default()), ..STAYS };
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
            let it = cover(&targets).for_one(None, 0, Some("a"));
            assert_eq!([it.zone_uncovered, it.zone_starting], expected, "{targets:?}");
        }
    }
}
