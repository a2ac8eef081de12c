//! A load balancer, and the errors that are its own rather than an application's.

use std::ops::Range;

use jiff::Timestamp;
use offramp_model::drain::TargetType;

use super::Period;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BalancerKind {
    Application,
    Network,
    /// By the listeners that it has.
    Classic {
        http: bool,
        tcp: bool,
    },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LoadBalancer {
    pub name: String,
    /// Its ARN, or a Classic ELB's name.
    pub id: String,
    pub kind: BalancerKind,
    /// Each with its name.
    pub target_groups: Vec<(String, TargetType)>,
}

/// Where CloudWatch has a load balancer's figures.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Metrics<'a> {
    pub namespace: &'static str,
    pub dimension: (&'static str, &'a str),
    /// These are added up.
    pub errors: &'static [&'static str],
    pub traffic: &'static str,
}

impl LoadBalancer {
    pub fn metrics(&self) -> Metrics<'_> {
        let by_arn = ("LoadBalancer", self.id.split_once(":loadbalancer/").map_or(&*self.id, |(_, it)| it));
        let (namespace, dimension, traffic) = match self.kind {
            BalancerKind::Application => ("AWS/ApplicationELB", by_arn, "RequestCount"),
            BalancerKind::Network => ("AWS/NetworkELB", by_arn, "NewFlowCount"),
            BalancerKind::Classic { .. } => ("AWS/ELB", ("LoadBalancerName", &*self.id), "RequestCount"),
        };
        let errors: &[_] = match self.kind {
            BalancerKind::Application => &["HTTPCode_ELB_5XX_Count"],
            BalancerKind::Network => &["TCP_ELB_Reset_Count", "TCP_Target_Reset_Count"],
            // Connection errors count health checks too, so they serve only where there is nothing better.
            BalancerKind::Classic { tcp: false, .. } => &["HTTPCode_ELB_5XX"],
            BalancerKind::Classic { http: false, .. } => &["BackendConnectionErrors"],
            BalancerKind::Classic { .. } => &["HTTPCode_ELB_5XX", "BackendConnectionErrors"],
        };
        Metrics { namespace, dimension, errors, traffic }
    }

    /// By its name or ARN, or by one of its target groups, which is how `offramp status` knows it.
    pub fn is_called(&self, text: &str) -> bool {
        let group = text.split_once(":targetgroup/").and_then(|(_, rest)| rest.split('/').next());
        let mut names = [&self.name, &self.id].into_iter().chain(self.target_groups.iter().map(|it| &it.0));
        names.any(|name| name.eq_ignore_ascii_case(group.unwrap_or(text).trim()))
    }

    /// Whether it may send to this kind of target. With no target group known, it may send to either.
    pub fn may_have(&self, targets: TargetType) -> bool {
        match self.kind {
            BalancerKind::Classic { .. } => targets == TargetType::Instance,
            _ => self.target_groups.is_empty() || self.target_groups.iter().any(|it| it.1 == targets),
        }
    }
}

/// A load balancer's errors in each minute of a period. CloudWatch has no point for a minute with none.
#[derive(Debug, Clone, PartialEq)]
pub struct ErrorCounts {
    period: Period,
    by_minute: Vec<u32>,
    /// For each minute, whether there was traffic or an error.
    is_live: Vec<bool>,
}

impl ErrorCounts {
    pub fn new(period: Period) -> Self {
        Self { period, by_minute: vec![0; period.minutes()], is_live: vec![false; period.minutes()] }
    }

    pub fn add(&mut self, time: Timestamp, errors: f64) {
        if let Some(minute) = self.period.minute_of(time) {
            self.by_minute[minute] = self.by_minute[minute].saturating_add(errors.round() as u32);
            self.is_live[minute] |= errors > 0.0;
        }
    }

    /// Takes the traffic of so many `minutes` from `start`.
    pub fn add_traffic(&mut self, start: Timestamp, minutes: usize, amount: f64) {
        if let Some(first) = self.period.minute_of(start).filter(|_| amount > 0.0) {
            self.is_live[first..self.period.minutes().min(first + minutes)].fill(true);
        }
    }

    /// Without any sign of life, an absence of errors says nothing.
    pub(super) fn is_live(&self, minutes: Range<usize>) -> bool {
        self.is_live[minutes].contains(&true)
    }

    pub(super) fn by_minute(&self) -> &[u32] {
        &self.by_minute
    }

    pub(super) fn totals(&self) -> Totals {
        let running = self.by_minute.iter().scan(0, |sum, errors| {
            *sum += u64::from(*errors);
            Some(*sum)
        });
        Totals([0].into_iter().chain(running).collect())
    }
}

/// The errors before each minute, so that those of any run of minutes take one subtraction.
pub(super) struct Totals(Vec<u64>);

impl Totals {
    /// `None` if the minutes end after the period.
    pub(super) fn within(&self, minutes: Range<usize>) -> Option<u64> {
        Some(self.0.get(minutes.end)? - self.0[minutes.start])
    }
}

#[cfg(test)]
mod tests {
    use super::{super::cases::*, *};

    const ARN: &str = "arn:aws:elasticloadbalancing:us-east-1:1:loadbalancer/app/shop/50dc";

    #[test]
    fn answers_to_its_name_its_arn_and_its_target_groups() {
        let target_groups = vec![("web".into(), TargetType::Ip)];
        let it = LoadBalancer {
            name: "shop".into(),
            id: ARN.into(),
            kind: BalancerKind::Application,
            target_groups,
        };
        for name in [" SHOP ", ARN, "Web", "arn:aws:elasticloadbalancing:us-east-1:1:targetgroup/web/73e2"] {
            assert!(it.is_called(name), "{name}");
        }
        assert!(!it.is_called("sho") && !it.may_have(TargetType::Instance));
        assert_eq!(it.metrics().dimension, ("LoadBalancer", "app/shop/50dc"));
    }

    #[test]
    fn takes_any_point_without_overflow_and_drops_those_outside_the_period() {
        let mut counts = ErrorCounts::new(days(1));
        for (minute, errors) in
            [(0, 2.0), (0, 3.0), (1, f64::NAN), (2, -1.0), (3, 1e30), (3, 1.0), (DAY, 9.0)]
        {
            counts.add(at(minute), errors);
        }
        assert_eq!(counts.totals().within(0..DAY), Some(5 + u64::from(u32::MAX)));
    }
}
