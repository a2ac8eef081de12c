//! Who left when. Up to three services remember one departure, and it is counted once.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Outcome, Record, Step},
    ids::InstanceId,
    text::clip,
};
use serde_json::Value;

use super::{Period, verdict::ENOUGH_TO_CLEAR};

/// Between our record of a departure and another service's, as when a drained node waits to be terminated.
const SAME_DEPARTURE: SignedDuration = SignedDuration::from_hours(1);
/// An activity ends when the instance is gone, about this long after it stopped serving.
const SHUTDOWN: SignedDuration = SignedDuration::from_mins(1);

/// Through whom an instance left. Of two that remember it, the earlier here knows more.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// By the outcome of our record.
    Offramp(String),
    Group(String),
    /// The Auto Scaling groups that have too few departures to be judged alone.
    SmallGroups,
    Spot,
    /// The role or user that called `TerminateInstances`.
    Caller(String),
}

impl Source {
    pub fn is_ours(&self) -> bool {
        matches!(self, Self::Offramp(_))
    }

    pub fn is_clean(&self) -> bool {
        *self == Self::Offramp(Outcome::Clean.to_string())
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Offramp(outcome) => write!(f, "offramp/{outcome}"),
            Self::Group(name) => write!(f, "asg/{name}"),
            Self::SmallGroups => f.write_str("other-asgs"),
            Self::Spot => f.write_str("spot"),
            Self::Caller(name) => write!(f, "caller/{name}"),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Departure {
    source: Source,
    instance: InstanceId,
    /// When its pods may have begun to stop.
    began: Timestamp,
    /// When the instance stopped. A lifecycle hook can put that much later.
    ended: Timestamp,
}

/// One of Auto Scaling's activities, as it describes it.
#[derive(Debug, Clone, Copy)]
pub struct Activity<'a> {
    pub group: &'a str,
    pub description: &'a str,
    pub status: &'a str,
    /// JSON, which usually names the subnet.
    pub details: &'a str,
    pub start: Timestamp,
    pub end: Option<Timestamp>,
}

impl Departure {
    pub fn new(source: Source, instance: InstanceId, at: Timestamp) -> Self {
        Self { source, instance, began: at, ended: at }
    }

    /// `None` unless it terminated an instance in the VPC. Only the subnet places a group that has been deleted.
    pub fn of_activity(
        it: Activity<'_>,
        subnets: &BTreeSet<String>,
        groups: &BTreeSet<String>,
    ) -> Option<Self> {
        let instance =
            it.description.strip_prefix("Terminating EC2 instance: ")?.split_whitespace().next()?;
        let details: Value = serde_json::from_str(it.details).unwrap_or_default();
        let is_in_vpc =
            details["Subnet ID"].as_str().map_or(groups.contains(it.group), |id| subnets.contains(id));
        let ended = it.end.and_then(|end| end.checked_sub(SHUTDOWN).ok()).unwrap_or(it.start).max(it.start);
        let departure = Self::new(Source::Group(clip(it.group)), instance.parse().ok()?, it.start);
        (is_in_vpc && !matches!(it.status, "Failed" | "Cancelled")).then_some(Self { ended, ..departure })
    }

    /// `None` until it has an outcome.
    pub fn of_record(record: &Record) -> Option<Self> {
        let source = Source::Offramp(record.outcome?.to_string());
        let ended = record.at(Step::Completed).unwrap_or(record.noticed());
        let began = record.at(Step::Evicting).unwrap_or(ended);
        Some(Self { began, ..Self::new(source, record.instance.clone(), ended) })
    }

    /// The minutes of the period in which it could have cut a request.
    pub(super) fn minutes(&self, period: Period) -> impl Iterator<Item = usize> {
        [self.began, self.ended].into_iter().filter_map(move |time| period.minute_of(time))
    }

    fn is_same_as(&self, other: &Self) -> bool {
        let follows = |a: &Self, b: &Self| a.began.duration_since(b.ended) > SAME_DEPARTURE;
        !(follows(self, other) || follows(other, self) || (self.source.is_ours() && other.source.is_ours()))
    }
}

/// The period's departures, by source. Those without Offramp come first.
#[derive(Debug, Clone)]
pub struct Sources(Vec<(Source, Vec<Departure>)>);

impl Sources {
    pub fn new(mut departures: Vec<Departure>, period: Period) -> Self {
        departures.sort_by(|a, b| (&a.instance, &a.source, a.began).cmp(&(&b.instance, &b.source, b.began)));
        let mut by_source = BTreeMap::<Source, Vec<Departure>>::new();
        for of_instance in departures.chunk_by(|a, b| a.instance == b.instance) {
            for (index, it) in of_instance.iter().enumerate() {
                let is_repeat = of_instance[..index].iter().any(|better| better.is_same_as(it));
                if !is_repeat && it.minutes(period).next().is_some() {
                    by_source.entry(it.source.clone()).or_default().push(it.clone());
                }
            }
        }
        let is_small = |source: &Source, all: &[Departure]| {
            matches!(source, Source::Group(_)) && all.len() < ENOUGH_TO_CLEAR
        };
        if by_source.iter().filter(|(source, all)| is_small(source, all)).count() > 1 {
            let pooled = by_source.extract_if(.., |source, all| is_small(source, all));
            let pooled = pooled.flat_map(|(_, all)| all).collect();
            by_source.insert(Source::SmallGroups, pooled);
        }
        let mut sources = Vec::from_iter(by_source);
        sources.sort_by_key(|(source, _)| source.is_ours());
        Self(sources)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Source, &[Departure])> {
        self.0.iter().map(|(source, departures)| (source, departures.as_slice()))
    }
}

#[cfg(test)]
mod tests {
    use super::{super::cases::*, *};

    fn tally(departures: Vec<Departure>) -> String {
        let sources = Sources::new(departures, days(1));
        Vec::from_iter(sources.iter().map(|(source, all)| format!("{} {source}", all.len()))).join(", ")
    }

    #[test]
    fn a_departure_counts_once_for_the_source_that_knows_most() {
        let [ours, group, caller] = [
            Source::Offramp("clean".into()),
            Source::Group("web".into()),
            Source::Caller("karpenter".into()),
        ];
        let one = |source: &Source, minute| {
            Departure::new(source.clone(), "i-0123abcd".parse().unwrap(), at(minute))
        };
        for (departures, expected) in [
            (vec![one(&caller, 15), one(&group, 10), one(&ours, 14)], "1 offramp/clean"),
            (vec![one(&caller, 15), one(&group, 10)], "1 asg/web"),
            (vec![one(&caller, 15), one(&caller, 16)], "1 caller/karpenter"),
            (vec![one(&ours, 10), one(&ours, 20), one(&group, 600)], "1 asg/web, 2 offramp/clean"),
            (vec![one(&group, 2 * DAY)], ""),
        ] {
            assert_eq!(tally(departures), expected);
        }
    }

    #[test]
    fn groups_with_few_departures_are_pooled() {
        let big = leaving("big", &Vec::from_iter(0..10));
        let all = [big, leaving("a", &[1, 2]), leaving("bb", &[3])].concat();
        assert_eq!(tally(all), "10 asg/big, 3 other-asgs");
    }

    #[test]
    fn an_activity_is_a_departure_only_if_it_terminated_an_instance_in_the_vpc() {
        let (subnets, groups) = (["subnet-0a".to_owned()].into(), ["web".to_owned()].into());
        let description = "Terminating EC2 instance: i-0123abcd - Waiting For ELB Connection Draining.";
        let (start, end) = (at(10), Some(at(20)));
        let usual = Activity { group: "web", description, status: "Successful", details: "", start, end };
        for (activity, expected) in [
            (usual, &[10, 19][..]),
            (Activity { end: None, ..usual }, &[10, 10]),
            (Activity { group: "deleted", details: r#"{"Subnet ID":"subnet-0a"}"#, ..usual }, &[10, 19]),
            (Activity { details: r#"{"Subnet ID":"subnet-0b"}"#, ..usual }, &[]),
            (Activity { group: "elsewhere", details: "[", ..usual }, &[]),
            (Activity { status: "Cancelled", ..usual }, &[]),
            (Activity { description: "Launching a new EC2 instance: i-0123abcd", ..usual }, &[]),
        ] {
            let found = Departure::of_activity(activity, &subnets, &groups);
            assert_eq!(
                Vec::from_iter(found.iter().flat_map(|it| it.minutes(days(1)))),
                expected,
                "{activity:?}"
            );
        }
    }
}
