//! Does a pod's stop delay cover what its route needs?

use jiff::SignedDuration;

use crate::{seconds, stop_delay::StopDelay};

/// The stop delay of a pod that others forward to: the time for kube-proxy and ingress controllers to drop it.
pub const FORWARDED_NEEDS: SignedDuration = seconds(5);

/// From the worst to the best.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Coverage {
    TooShort {
        has: SignedDuration,
    },
    /// It has a preStop that we cannot read.
    Unknown,
    Enough,
}

/// The one rule for `doctor`, `plan` and the record. `needs` is from [`Route::stop_delay`](super::Route::stop_delay).
pub fn coverage(delay: StopDelay, needs: SignedDuration) -> Coverage {
    match delay {
        StopDelay::Known(has) if has < needs => Coverage::TooShort { has },
        StopDelay::Unknown if needs.is_positive() => Coverage::Unknown,
        _ => Coverage::Enough,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_delay_covers_only_a_route_that_needs_none() {
        for (delay, needs, expected) in [
            (StopDelay::of_sleep(15), 15, Coverage::Enough),
            (StopDelay::of_sleep(14), 15, Coverage::TooShort { has: seconds(14) }),
            (StopDelay::Unknown, 1, Coverage::Unknown),
            (StopDelay::Unknown, 0, Coverage::Enough),
        ] {
            assert_eq!(coverage(delay, seconds(needs)), expected, "{delay:?} {needs}");
        }
    }
}
