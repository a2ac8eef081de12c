//! When something happened, as far as two looks can tell.

use std::ops::Add;

use jiff::{SignedDuration, Timestamp};

/// It had not happened at `after`, and had by `by`. Either look may be missing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Between {
    pub after: Option<Timestamp>,
    pub by: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Order {
    InTime,
    TooLate,
    Unknown,
}

impl Between {
    /// Whether this happened before that. It takes the worse end of each, and an unknown time proves nothing.
    pub(super) fn before(self, that: Self) -> Order {
        match (self, that) {
            (Self { by: Some(done), .. }, Self { after: Some(not_yet), .. }) if done <= not_yet => {
                Order::InTime
            }
            (Self { after: Some(not_yet), .. }, Self { by: Some(done), .. }) if done < not_yet => {
                Order::TooLate
            }
            _ => Order::Unknown,
        }
    }

    /// Whichever of the two came first.
    pub(super) fn or_sooner(self, other: Self) -> Self {
        let after = self.after.zip(other.after).map(|(one, other)| one.min(other));
        Self { after, by: self.by.into_iter().chain(other.by).min() }
    }
}

impl Add<SignedDuration> for Between {
    type Output = Self;

    fn add(self, later: SignedDuration) -> Self {
        Self { after: self.after.map(|time| time + later), by: self.by.map(|time| time + later) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cases::at;

    #[test]
    fn only_looks_that_do_not_overlap_give_an_order() {
        let between = |after: Option<u32>, by: Option<u32>| Between { after: after.map(at), by: by.map(at) };
        let stop = between(Some(10), Some(20));
        for (closing, expected) in [
            (between(None, Some(10)), Order::InTime),
            (between(Some(0), Some(11)), Order::Unknown),
            (between(Some(20), None), Order::Unknown),
            (between(Some(21), None), Order::TooLate),
            (between(None, None), Order::Unknown),
        ] {
            assert_eq!(closing.before(stop), expected, "{closing:?}");
        }
        assert_eq!(between(None, Some(0)).before(between(None, Some(20))), Order::Unknown);
    }
}
