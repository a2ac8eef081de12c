//! Walks every node's routes, and gathers what they show for each workload.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use jiff::SignedDuration;

use super::{
    Estate, Reading, Replica, Shortfall, Tool, Workload,
    concern::{Concern, Safeguard},
    estate::{Host, Layout},
    exit::Exit,
    lone,
    rules::{self, Fate},
    shortfall::Short,
};
use crate::{
    drain::{BalancerId, DisruptionBudget},
    node::Pod,
    routes::{Coverage, Route, Service, coverage},
};

#[derive(Debug, Default)]
pub(super) struct Row<'a> {
    pub pods: usize,
    pub balancers: BTreeSet<&'a str>,
    pub referrers: BTreeSet<&'a str>,
    pub concerns: BTreeSet<Concern>,
    pub safeguards: BTreeSet<Safeguard>,
    pub shortfall: Option<Shortfall>,
    pub has_unknown_delay: bool,
    /// The longest stop delay that any of its routes needs.
    pub needs: SignedDuration,
    /// A target group in which it has no readiness gate, and whether its node is EKS Auto Mode's.
    pub ungated: Option<(&'a BalancerId, bool)>,
}

impl Row<'_> {
    fn meets(&mut self, fate: Fate) {
        match fate {
            Ok(safeguard) => _ = self.safeguards.insert(safeguard),
            Err(concern) => _ = self.concerns.insert(concern),
        }
    }
}

/// Pods that stand in for each other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Pool<'a> {
    Balancer(&'a BalancerId),
    Service { namespace: &'a str, name: &'a str },
}

#[derive(Debug, Clone, Copy)]
struct Member<'a> {
    replica: &'a Replica,
    is_tied: bool,
    exit: Exit,
}

pub(super) struct Survey<'a> {
    estate: &'a Estate<'a>,
    layout: &'a Layout<'a>,
    readings: HashMap<&'a BalancerId, &'a Reading>,
    budgets: HashMap<&'a str, Vec<&'a DisruptionBudget>>,
    pools: BTreeMap<Pool<'a>, Vec<Member<'a>>>,

    pub rows: BTreeMap<&'a Workload, Row<'a>>,
    /// What befalls the nodes as targets, whatever is behind them, by load balancer.
    pub of_nodes: BTreeMap<Concern, BTreeSet<&'a str>>,
    /// Those that send to a port that no Service and no pod explains, on any node.
    pub unexplained: BTreeSet<&'a str>,
}

impl<'a> Survey<'a> {
    pub(super) fn take(estate: &'a Estate<'a>, layout: &'a Layout<'a>) -> Self {
        let mut survey = Self {
            estate,
            layout,
            readings: estate.balancers.iter().map(|reading| (&reading.balancer.id, reading)).collect(),
            budgets: HashMap::new(),
            pools: BTreeMap::new(),
            rows: BTreeMap::new(),
            of_nodes: BTreeMap::new(),
            unexplained: BTreeSet::new(),
        };
        for budget in estate.budgets {
            survey.budgets.entry(&budget.namespace).or_default().push(budget);
        }
        let mut unexplained = BTreeSet::new();
        for host in &layout.hosts {
            let routes = layout.routes(host, estate.services);
            unexplained.extend(routes.unexplained);
            survey.visit(host, &routes.all);
        }
        // A host port's pod need not be on every node.
        unexplained.retain(|balancer| !survey.pools.contains_key(&Pool::Balancer(balancer)));
        survey.unexplained = unexplained.into_iter().map(BalancerId::name).collect();
        survey.find_lone_pods();
        survey.find_lone_zones();
        survey
    }

    fn visit(&mut self, host: &Host<'a>, routes: &[Route<'a>]) {
        for route in routes {
            if let Route::Instance { balancer } = *route
                && !host.entries[balancer].iter().all(|entry| host.is_a_pod(entry))
                && let Err(concern) = rules::node_leaves(self.estate, host.exit, self.readings[balancer])
            {
                self.of_nodes.entry(concern).or_default().insert(balancer.name());
            }
        }
        for &replica in &host.replicas {
            let Replica { pod, workload, .. } = replica;
            let own =
                Vec::from_iter(routes.iter().filter(|route| route.pod().is_some_and(|to| to.id == pod.id)));
            let unreadable = Vec::from_iter(self.estate.unreadable.iter().filter(|(_, by)| by.selects(pod)));
            if own.is_empty() && unreadable.is_empty() {
                continue;
            }
            let mut row = self.rows.remove(workload).unwrap_or_default();
            row.pods += 1;
            for route in own {
                self.follow(route, replica, host.exit, &mut row);
            }
            for (balancer, _) in unreadable {
                row.balancers.insert(balancer.name());
                row.concerns.insert(Concern::InAnotherAccount);
            }
            for budget in self.budgets_of(pod).filter(|budget| budget.most_room == 0) {
                row.concerns.insert(Concern::BudgetNeverAllows(budget.name.clone()));
            }
            self.rows.insert(workload, row);
        }
    }

    fn follow(&mut self, route: &Route<'a>, replica: &'a Replica, exit: Exit, row: &mut Row<'a>) {
        let (estate, pod) = (self.estate, &replica.pod);
        let pool = match *route {
            Route::Instance { .. } => return,
            Route::Tied { balancer, .. } => {
                self.pass_through(balancer, exit, row);
                if let Some(fate) = rules::tied_pod_waits(estate, exit, pod, self.readings[balancer]) {
                    row.meets(fate);
                }
                Pool::Balancer(balancer)
            }
            Route::IpTarget { balancer, target, .. } => {
                row.balancers.insert(balancer.name());
                if !replica.has_readiness_gate && !pod.host_network {
                    row.ungated.get_or_insert((balancer, exit == Exit::Unheld(Tool::AutoMode)));
                }
                let can_do_alone = rules::ends_abruptly(estate, exit, pod).is_none()
                    && self.coverage(route).is_some_and(|(covers, _)| covers == Coverage::Enough);
                if rules::is_taken_out_first(estate, exit, pod) && !can_do_alone {
                    self.pass_through(balancer, exit, row);
                } else {
                    self.rely_on_stop_delay(route, target.port, replica, exit, row);
                }
                Pool::Balancer(balancer)
            }
            Route::Forwarded { service, port, .. } => {
                row.referrers.extend(service.named_by.iter().map(|referrer| referrer.name.as_str()));
                for (balancer, exit) in self.forwarding_nodes(service) {
                    self.pass_through(balancer, exit, row);
                }
                self.rely_on_stop_delay(route, port, replica, exit, row);
                Pool::Service { namespace: &service.namespace, name: &service.name }
            }
        };
        let is_tied = matches!(route, Route::Tied { .. });
        self.pools.entry(pool).or_default().push(Member { replica, is_tied, exit });
    }

    /// The workload's requests pass through a node that is a target, and that leaves in this way.
    fn pass_through(&self, balancer: &'a BalancerId, exit: Exit, row: &mut Row<'a>) {
        let reading = self.readings[balancer];
        row.balancers.insert(balancer.name());
        row.meets(rules::node_leaves(self.estate, exit, reading));
        if reading.cuts_requests() {
            row.concerns.insert(Concern::DrainingOff);
        }
    }

    /// Under `Cluster`, every node that is a target carries requests for all the Service's pods.
    fn forwarding_nodes(&self, service: &Service) -> Vec<(&'a BalancerId, Exit)> {
        if !service.forwards {
            return Vec::new();
        }
        service
            .node_ports
            .iter()
            .filter_map(|port| self.layout.on_port.get(port))
            .flatten()
            .copied()
            .collect()
    }

    fn coverage(&self, route: &Route<'a>) -> Option<(Coverage, SignedDuration)> {
        let lag =
            |balancer: &BalancerId| self.estate.settings.stop_delay(self.readings[balancer].balancer.settles);
        let (delay, needs) = route.stop_delay(lag)?;
        Some((coverage(delay, needs), needs))
    }

    fn rely_on_stop_delay(
        &self,
        route: &Route<'a>,
        port: Option<u16>,
        replica: &Replica,
        exit: Exit,
        row: &mut Row<'a>,
    ) {
        let Some((covers, needs)) = self.coverage(route) else { return };
        row.concerns.extend(rules::ends_abruptly(self.estate, exit, &replica.pod));
        row.needs = row.needs.max(needs);
        match covers {
            Coverage::Enough => row.meets(Ok(Safeguard::StopDelay)),
            Coverage::Unknown => row.has_unknown_delay = true,
            Coverage::TooShort { has } => {
                let short = Short { port, has, needs, is_target: matches!(route, Route::IpTarget { .. }) };
                row.shortfall.get_or_insert_default().add(replica, short, self.estate.minor);
            }
        }
    }

    fn budgets_of(&self, pod: &Pod) -> impl Iterator<Item = &'a DisruptionBudget> {
        let in_namespace = self.budgets.get(pod.id.namespace.as_str()).into_iter().flatten().copied();
        in_namespace.filter(move |budget| pod.is_evictable() && budget.covers(pod))
    }

    fn find_lone_pods(&mut self) {
        for (pool, members) in std::mem::take(&mut self.pools) {
            if matches!(pool, Pool::Balancer(balancer) if self.layout.served_elsewhere.contains(balancer)) {
                continue;
            }
            let ready = || members.iter().map(|member| &member.replica.pod).filter(|pod| pod.ready);
            let pods = BTreeSet::from_iter(ready().map(|pod| &pod.id)).len();
            let nodes = BTreeSet::from_iter(ready().map(|pod| &pod.node)).len();
            for member in &members {
                let concern = match (pods, nodes) {
                    (0 | 1, _) => Concern::LoneReplica,
                    (_, 1) => Concern::OnOneNode,
                    _ => continue,
                };
                let surge = lone::surge(self.estate, member.replica, member.is_tied, member.exit);
                self.rows
                    .entry(&member.replica.workload)
                    .or_default()
                    .meets(surge.map(Safeguard::Surge).map_err(concern));
            }
        }
    }

    fn find_lone_zones(&mut self) {
        let zonal = self.layout.thin_in_a_zone().filter(|balancer| !self.readings[balancer].crosses_zones);
        let names = BTreeSet::from_iter(zonal.map(BalancerId::name));
        for row in self.rows.values_mut().filter(|row| !row.balancers.is_disjoint(&names)) {
            row.concerns.insert(Concern::AloneInZone);
        }
    }
}
