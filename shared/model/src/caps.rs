//! How long may a hold last?

use jiff::SignedDuration;

use crate::node::Sign;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Caps {
    any: SignedDuration,
    /// Cluster Autoscaler gives a node up if its evictions take too long.
    autoscaler: SignedDuration,
}

impl Caps {
    pub fn new(any: SignedDuration, autoscaler: SignedDuration) -> Self {
        Self { any, autoscaler: autoscaler.min(any) }
    }

    pub fn of(&self, sign: Sign) -> SignedDuration {
        if sign == Sign::Autoscaler { self.autoscaler } else { self.any }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seconds;

    #[test]
    fn the_autoscalers_cap_is_never_the_longer() {
        let of = |any| {
            [Sign::Cordon, Sign::Autoscaler].map(|it| Caps::new(seconds(any), seconds(90)).of(it).as_secs())
        };
        assert_eq!([420, 60].map(of), [[420, 90], [60, 60]]);
    }
}
