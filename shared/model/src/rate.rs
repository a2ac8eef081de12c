//! Our share of AWS's rate limits, as token buckets.
//!
//! Over any span of time, ordinary calls stay within the share's burst plus its refill. Urgent calls
//! may go up to the whole limit, and crowd ordinary ones out while they do.
//!
//! A [`Budget`] is a plain value rather than a limiter that callers queue on, so that drain can plan on
//! a copy and spend each token on the call that matters most at that moment.

use jiff::{SignedDuration, Timestamp};

/// A limit that AWS sets per account and region.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Quota {
    burst: f64,
    per_second: f64,
}

impl Quota {
    pub const ELB_CALLS: Self = Self { burst: 40.0, per_second: 10.0 };
    pub const ELB_REGISTRATIONS: Self = Self { burst: 20.0, per_second: 4.0 };
    pub const EC2_DESCRIBE: Self = Self { burst: 100.0, per_second: 20.0 };
    pub const EC2_DELETE: Self = Self { burst: 100.0, per_second: 5.0 };
    pub const EC2_TAG: Self = Self { burst: 100.0, per_second: 10.0 };
    /// AWS does not publish it. This assumes that of EC2's describes, and throttling slows us further.
    pub const AUTO_SCALING: Self = Self { burst: 100.0, per_second: 20.0 };
    /// CloudWatch limits points, to as few as 90,000 a second. We ask for up to 43,200 a call, so half of this fits.
    pub const METRIC_READS: Self = Self { burst: 4.0, per_second: 4.0 };
    pub const TRAIL_LOOKUPS: Self = Self { burst: 2.0, per_second: 2.0 };
    /// Not AWS's: what we allow ourselves of a cluster's API server. With Events, no second has over 200 calls.
    pub const API_SERVER: Self = Self { burst: 33.0, per_second: 163.0 };
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Call {
    Read,
    /// Also counts against the API's lower limit for writes, if it has one.
    Write,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// For a spot interruption, or a call on which a hook depends.
    Urgent,
    Ordinary,
    /// Worth making only while half of our burst is unspent.
    Spare,
}

/// When AWS throttles us it is throttling others too, so for a while we take only this much of our share.
const SLOWED: f64 = 0.6;
const SLOWED_FOR: SignedDuration = crate::seconds(60);

#[derive(Debug, Clone, Copy)]
struct Bucket {
    quota: Quota,
    tokens: f64,
    at: Timestamp,
    /// It refills at [`SLOWED`] of its rate until then.
    slowed_until: Timestamp,
}

impl Bucket {
    fn full(quota: Quota, percent: u32) -> Self {
        let part = f64::from(percent) / 100.0;
        let quota = Quota { burst: (quota.burst * part).max(1.0), per_second: quota.per_second * part };
        Self { quota, tokens: quota.burst, at: Timestamp::UNIX_EPOCH, slowed_until: Timestamp::UNIX_EPOCH }
    }

    fn level(&self, now: Timestamp) -> f64 {
        let until = |end: Timestamp| end.duration_since(self.at).as_secs_f64().max(0.0);
        let elapsed = until(now) - until(now.min(self.slowed_until)) * (1.0 - SLOWED);
        (self.tokens + elapsed * self.quota.per_second).min(self.quota.burst)
    }

    fn wait_for(&self, tokens: f64, now: Timestamp) -> SignedDuration {
        let rate = self.quota.per_second * if now < self.slowed_until { SLOWED } else { 1.0 };
        let seconds = (tokens - self.level(now)) / rate;
        SignedDuration::from_millis((seconds * 1000.0).ceil().max(0.0) as i64)
    }

    fn take(&mut self, tokens: f64, now: Timestamp) {
        self.tokens = (self.level(now) - tokens).max(0.0);
        self.at = now;
    }
}

#[derive(Debug, Clone, Copy)]
struct Allowance {
    share: Bucket,
    whole: Bucket,
}

impl Allowance {
    fn new(quota: Quota, percent: u32) -> Self {
        Self { share: Bucket::full(quota, percent), whole: Bucket::full(quota, percent.max(100)) }
    }

    fn wait(&self, urgency: Urgency, now: Timestamp) -> SignedDuration {
        let of_share = match urgency {
            Urgency::Urgent => 0.0,
            Urgency::Ordinary => 1.0,
            Urgency::Spare => (self.share.quota.burst / 2.0).max(1.0),
        };
        self.share.wait_for(of_share, now).max(self.whole.wait_for(1.0, now))
    }

    fn take(&mut self, tokens: f64, now: Timestamp) {
        self.share.take(tokens, now);
        self.whole.take(tokens, now);
    }
}

/// What we may still spend on one API.
#[derive(Debug, Clone, Copy)]
pub struct Budget {
    calls: Allowance,
    writes: Option<Allowance>,
}

impl Budget {
    pub fn new(quota: Quota, share_percent: u32) -> Self {
        Self { calls: Allowance::new(quota, share_percent), writes: None }
    }

    /// Either version of the load balancer API: each has a limit of its own.
    pub fn elb(share_percent: u32) -> Self {
        let writes = Some(Allowance::new(Quota::ELB_REGISTRATIONS, share_percent));
        Self { writes, ..Self::new(Quota::ELB_CALLS, share_percent) }
    }

    /// Pays for one call, or says how long it is until that could succeed.
    pub fn spend(&mut self, call: Call, urgency: Urgency, now: Timestamp) -> Result<(), SignedDuration> {
        let wait = self.limits(call).map(|limit| limit.wait(urgency, now)).max().unwrap_or_default();
        if wait.is_positive() {
            return Err(wait);
        }
        self.limits(call).for_each(|limit| limit.take(1.0, now));
        Ok(())
    }

    /// The least time that so many reads and writes take, from a full burst.
    pub fn time_for(&self, reads: usize, writes: usize) -> SignedDuration {
        let time = |limit: &Allowance, calls: usize| limit.share.wait_for(calls as f64, Timestamp::MAX);
        time(&self.calls, reads + writes)
            .max(self.writes.map(|limit| time(&limit, writes)).unwrap_or_default())
    }

    /// AWS throttled a call, so others have spent the burst that we thought was ours, and want more than is left.
    pub fn throttled(&mut self, call: Call, now: Timestamp) {
        self.limits(call).last().into_iter().for_each(|limit| limit.take(f64::INFINITY, now));
        for limit in self.limits(call) {
            limit.take(0.0, now);
            limit.share.slowed_until = now + SLOWED_FOR;
        }
    }

    fn limits(&mut self, call: Call) -> impl Iterator<Item = &mut Allowance> {
        std::iter::once(&mut self.calls).chain(self.writes.as_mut().filter(|_| call == Call::Write))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Calls made in ten seconds by a caller that never rests.
    fn greedy(mut budget: Budget, call: Call, urgency: Urgency) -> usize {
        let mut made = 0;
        for millis in 0..=10_001 {
            let now = Timestamp::from_millisecond(1_800_000_000_000 + millis).unwrap();
            while budget.spend(call, urgency, now).is_ok() {
                made += 1;
            }
        }
        made
    }

    #[test]
    fn ordinary_calls_get_our_share_and_urgent_ones_the_whole_limit() {
        assert_eq!(greedy(Budget::elb(50), Call::Read, Urgency::Ordinary), 20 + 50);
        assert_eq!(greedy(Budget::elb(50), Call::Write, Urgency::Ordinary), 10 + 20);
        assert_eq!(greedy(Budget::elb(50), Call::Write, Urgency::Urgent), 20 + 40);
        assert_eq!(greedy(Budget::elb(200), Call::Read, Urgency::Urgent), 80 + 200);
    }

    #[test]
    fn being_throttled_slows_ordinary_calls_for_a_minute() {
        for (seconds_before, urgency, expected) in [
            (0, Urgency::Ordinary, 30),
            (55, Urgency::Ordinary, 20 + 15 + 25),
            (60, Urgency::Ordinary, 20 + 50),
            (0, Urgency::Urgent, 100),
        ] {
            let mut budget = Budget::elb(50);
            budget.throttled(Call::Read, Timestamp::from_second(1_800_000_000 - seconds_before).unwrap());
            assert_eq!(greedy(budget, Call::Read, urgency), expected, "{seconds_before} s before");
        }
    }

    #[test]
    fn spare_calls_leave_half_the_burst() {
        assert_eq!(greedy(Budget::elb(50), Call::Read, Urgency::Spare), 11 + 50);
    }

    #[test]
    fn the_smallest_share_still_makes_progress() {
        assert_eq!(greedy(Budget::elb(1), Call::Read, Urgency::Ordinary), 2);
    }
}
