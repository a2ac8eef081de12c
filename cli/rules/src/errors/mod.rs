//! `offramp errors`: do a load balancer's errors follow departures?
//!
//! | File | Decides |
//! |---|---|
//! | `period` | Which minutes are looked at |
//! | `balancer` | Which metrics are a load balancer's own errors, and what would stop them |
//! | `trail`, `sources` | Who left when, and through whom |
//! | `episodes`, `score` | The method: which minutes are compared, and how likely their errors are by chance |
//! | `verdict` | What that allows us to say |
//! | `chart` | The picture |

mod balancer;
mod chart;
mod episodes;
mod period;
mod score;
mod sources;
mod trail;
mod verdict;

pub use balancer::{BalancerKind, ErrorCounts, LoadBalancer, Metrics};
pub use chart::Chart;
pub use period::Period;
pub use sources::{Activity, Departure, Source, Sources};
pub use trail::{TRAIL_EVENTS, departures_in};
pub use verdict::{Comparison, Doubt, Finding, Verdict, excess_per_departure};

#[cfg(test)]
mod cases {
    use jiff::{SignedDuration, Timestamp};

    use super::*;
    use crate::times::{When, Window};

    pub(super) const DAY: usize = 24 * 60;

    /// In each minute.
    pub(super) type Errors = fn(usize) -> usize;

    /// Minutes after a Monday's midnight.
    pub(super) fn at(minute: usize) -> Timestamp {
        "2026-11-16T00:00:00Z".parse::<Timestamp>().unwrap() + SignedDuration::from_mins(minute as i64)
    }

    pub(super) fn days(count: usize) -> Period {
        let now = at(count * DAY + 60);
        let window = Window::new(Some(When::At(at(0))), Some(When::At(at(count * DAY))), now);
        Period::new(window.unwrap(), now).unwrap()
    }

    /// One departure of the Auto Scaling group in each of these minutes.
    pub(super) fn leaving(group: &str, minutes: &[usize]) -> Vec<Departure> {
        let one = |&minute: &usize| {
            let instance = format!("i-{:04x}{minute:013x}", group.len()).parse().unwrap();
            Departure::new(Source::Group(group.into()), instance, at(minute))
        };
        minutes.iter().map(one).collect()
    }

    pub(super) fn counts(period: Period, errors: impl Fn(usize) -> usize) -> ErrorCounts {
        let mut counts = ErrorCounts::new(period);
        counts.add_traffic(period.start(), period.minutes(), 1.0);
        (0..period.minutes()).for_each(|minute| counts.add(at(minute), errors(minute) as f64));
        counts
    }
}
