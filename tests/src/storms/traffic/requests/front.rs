//! One load balancer: where it sends its requests, and what has become of them.

use std::collections::BTreeMap;

use super::{
    Blame, Cause, DNS_LIFE, Key, Loss, REQUESTS_A_SECOND,
    behind::Behind,
    flights::{Flight, Path},
    health::Checker,
};
use crate::{
    kubernetes::paused::State,
    sim::{Kind, World},
    storms::HealthChecks,
};

/// A target that is registered, or still gets requests.
struct Target {
    key: Key,
    behind: Behind,
    /// Empty if the load balancer crosses zones.
    zone: &'static str,
    /// It gets new requests while any target does by right.
    is_chosen: bool,
    state: &'static str,
}

/// The targets that can stand in for each other: all of them, or those of one zone.
#[derive(Default)]
struct Pool {
    /// Since when it has had no healthy target.
    empty_since: Option<f64>,
    /// The instances that have its healthy targets, or had the last.
    last_healthy: Vec<String>,
}

/// A part of the requests that has one fate.
struct Flow {
    a_second: f64,
    fate: Result<Path, Blame>,
}

pub(super) struct Front {
    name: String,
    checker: Checker,
    pools: BTreeMap<&'static str, Pool>,
    /// As they have been since the last look.
    flows: Vec<Flow>,
    looked: f64,
    flights: Vec<Flight>,
    dark: f64,
}

impl Front {
    pub(super) fn new(name: &str, health_checks: HealthChecks) -> Self {
        Self {
            name: name.into(),
            checker: Checker::new(health_checks),
            pools: BTreeMap::new(),
            flows: Vec::new(),
            looked: 0.0,
            flights: Vec::new(),
            dark: 0.0,
        }
    }

    /// Gives what was lost since the last look.
    pub(super) fn look(&mut self, cluster: &State, world: &mut World) -> Vec<Loss> {
        let mut losses = self.count_flows(cluster.now());
        losses.extend(self.land_flights(cluster, world));
        let targets = self.check_health(cluster, world);
        self.note_pools(&targets, cluster.now());
        self.flows = self.share_out(&targets, cluster, world);
        self.looked = cluster.now();
        losses
    }

    /// The times at which its flows may change although nothing is done.
    pub(super) fn turning_points(&self, world: &World) -> Vec<f64> {
        let balancer = &world.balancers[&self.name];
        let mut times = Vec::from_iter(self.checker.turning_points());
        times.extend(self.pools.values().filter_map(|pool| pool.empty_since).map(|since| since + DNS_LIFE));
        for target in balancer.targets.values() {
            times.push(world.seconds(target.initial_until));
            if let Some(deregistered) = target.deregistered {
                times.push(world.seconds(deregistered + balancer.lag(world.nlb_lag)));
                times.push(world.seconds(deregistered) + balancer.delay as f64);
            }
        }
        times
    }

    pub(super) fn is_failing(&self) -> bool {
        self.flows.iter().any(|flow| flow.fate.is_err())
    }

    pub(super) fn dark(&self) -> f64 {
        self.dark
    }

    fn count_flows(&mut self, now: f64) -> Vec<Loss> {
        let (from, mut losses) = (self.looked, Vec::new());
        if now <= from || self.flows.is_empty() {
            return losses;
        }
        if self.flows.iter().all(|flow| flow.fate.is_err()) {
            self.dark += now - from;
        }
        for Flow { a_second, fate } in std::mem::take(&mut self.flows) {
            match fate {
                Ok(path) => self.flights.push(Flight { path, from, until: now, a_second }),
                Err(blame) => {
                    let requests = a_second * (now - from);
                    losses.push(Loss { from, until: now, balancer: self.name.clone(), blame, requests });
                }
            }
        }
        losses
    }

    /// Ends the slow requests that are over, or whose way has broken.
    fn land_flights(&mut self, cluster: &State, world: &World) -> Vec<Loss> {
        let (now, mut losses) = (cluster.now(), Vec::new());
        for flight in std::mem::take(&mut self.flights) {
            let requests = flight.under_way(now);
            // Less is a rounding error in the times.
            if requests < 1e-9 {
                continue;
            }
            match flight.path.breakage(&world.balancers[&self.name], cluster, world) {
                Some(blame) => {
                    losses.push(Loss { from: now, until: now, balancer: self.name.clone(), blame, requests });
                }
                None => self.flights.push(flight),
            }
        }
        losses
    }

    fn check_health(&mut self, cluster: &State, world: &mut World) -> Vec<Target> {
        let balancer = &world.balancers[&self.name];
        let (mut targets, mut changed) = (Vec::new(), Vec::new());
        for (key, registered) in &balancer.targets {
            if !balancer.sends_to(registered, world.nlb_lag, world.now) {
                continue;
            }
            let behind = Behind::of(balancer, key, cluster, world);
            let is_initial = world.now < registered.initial_until;
            let mut target = *registered;
            target.healthy =
                self.checker.check(key, registered, is_initial, behind.passes_checks, cluster.now());
            if target != *registered {
                changed.push((key.clone(), target));
            }
            targets.push(Target {
                key: key.clone(),
                behind,
                zone: if balancer.crosses_zones() { "" } else { world.zone_of(&key.0) },
                is_chosen: target.healthy && target.deregistered.unwrap_or(world.now) >= target.initial_until,
                state: target.state(world.now),
            });
        }
        if !changed.is_empty() {
            world.balancer(&self.name).targets.extend(changed);
        }
        targets
    }

    fn note_pools(&mut self, targets: &[Target], now: f64) {
        let mut healthy = BTreeMap::<_, Vec<String>>::new();
        for target in targets.iter().filter(|target| target.state == "healthy") {
            healthy.entry(target.zone).or_default().push(target.behind.instance.clone());
        }
        for pool in self.pools.values_mut() {
            pool.empty_since.get_or_insert(now);
        }
        for (zone, mut last_healthy) in healthy {
            last_healthy.sort();
            last_healthy.dedup();
            self.pools.insert(zone, Pool { empty_since: None, last_healthy });
        }
    }

    fn share_out(&self, targets: &[Target], cluster: &State, world: &World) -> Vec<Flow> {
        let kind = world.balancers[&self.name].kind;
        let is_in_dns = |pool: &Pool| {
            kind == Kind::Alb || pool.empty_since.is_none_or(|since| cluster.now() < since + DNS_LIFE)
        };
        // With no healthy zone, DNS names them all.
        let any_in_dns = self.pools.values().any(is_in_dns);
        let pools = Vec::from_iter(self.pools.iter().filter(|(_, pool)| is_in_dns(pool) || !any_in_dns));
        let any_healthy = targets.iter().any(|target| target.state == "healthy");
        let lack = if any_healthy { Cause::EmptyZone } else { Cause::NoHealthyTarget };

        let mut flows = Vec::new();
        for (zone, pool) in &pools {
            let to_pool = REQUESTS_A_SECOND / pools.len() as f64;
            let unserved = || Blame { cause: lack, instances: pool.last_healthy.clone() };
            let in_zone = || targets.iter().filter(|target| target.zone == **zone);
            let mut chosen = Vec::from_iter(in_zone().filter(|target| target.is_chosen));
            // With none healthy, a target group tries the unhealthy ones.
            if chosen.is_empty() && kind != Kind::Classic {
                chosen.extend(in_zone().filter(|target| target.state == "unhealthy"));
            }
            if chosen.is_empty() {
                flows.push(Flow { a_second: to_pool, fate: Err(unserved()) });
            }
            for Target { key, behind, is_chosen, .. } in &chosen {
                let ways = behind.ways();
                let a_second = to_pool / (chosen.len() * ways.len()) as f64;
                for pod in ways {
                    let fate = match behind.failure(pod, cluster, world) {
                        Some(blame) if *is_chosen => Err(blame),
                        Some(_) => Err(unserved()),
                        None => Ok(Path {
                            target: key.clone(),
                            via: behind.instance.clone(),
                            pod,
                            cause: behind.cause,
                        }),
                    };
                    flows.push(Flow { a_second, fate });
                }
            }
        }
        flows
    }
}
